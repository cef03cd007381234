"""The exact tasks' closed forms, against hand calculation and against playing them."""

import copy

import gymnasium as gym
import numpy as np
import pytest

from dropac.envs import snapshot
from dropac.envs.exact import LinearQuadratic, LinearQuadraticEnv, TabularEnv, TabularMDP
from dropac.errors import InputError

GAIN, STD = np.array([[-0.5, -1.0]]), 0.4


def assert_plays_to(expected, env, act, gamma):
    env.reset(seed=0)
    returns = np.zeros(2000)
    for episode in range(len(returns)):
        observation, ended, discount = env.reset()[0], False, 1.0
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            returns[episode] += discount * reward
            ended, discount = terminated or truncated, discount * gamma
    assert returns.mean() == pytest.approx(expected, abs=4 * returns.std() / np.sqrt(len(returns)))


def test_a_task_solved_by_hand():
    # In state 0, action 0 pays 1 and stays; action 1 pays 3 and enters the terminal state.
    mdp = TabularMDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 3], [0, 0]], [1, 0], termination=[0, 1])
    even = np.full((2, 2), 0.5)
    assert mdp.q(even, 1.0)[0] == pytest.approx([5, 3])
    assert mdp.expected_return(even, 1.0, horizon=2) == pytest.approx(3)
    assert mdp.optimal_q(0.9)[0] == pytest.approx([10, 3])
    assert mdp.optimal_q(1.0, horizon=3)[0] == pytest.approx([5, 3])
    with pytest.raises(InputError, match="Give a horizon"):
        mdp.q(np.array([[1.0, 0], [1, 0]]), 1.0)


@pytest.mark.parametrize(("gamma", "horizon"), [(1.0, 3), (0.7, None)])
def test_tabular_returns_match_play(gamma, horizon):
    mdp, rng = TabularMDP.random(1, termination=0.3), np.random.default_rng(0)
    policy = rng.dirichlet(np.ones(mdp.actions), mdp.states)
    env = TabularEnv(mdp, reward_noise=0.2, time_limit=horizon)
    assert_plays_to(mdp.expected_return(policy, gamma, horizon), env, lambda s: rng.choice(3, p=policy[s]), gamma)


def test_linear_quadratic_returns_match_play():
    env, rng = LinearQuadraticEnv(LinearQuadratic(process_std=0.3), time_limit=5), np.random.default_rng(0)
    assert_plays_to(env.system.expected_return(GAIN, STD, 0.9, 5), env, lambda s: rng.normal(GAIN @ s, STD), 0.9)


def test_linear_quadratic_q_averages_to_the_return():
    system, rng = LinearQuadratic(), np.random.default_rng(0)
    states = rng.normal(0, system.start_std, (200_000, 2))
    actions = rng.normal(states @ GAIN.T, STD)
    for horizon in (1, 4, None):
        expected = system.expected_return(GAIN, STD, 0.9, horizon or 500)
        assert system.q(states, actions, GAIN, STD, 0.9, horizon).mean() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", ["Tabular", "Bandit", "LinearQuadratic"])
def test_a_restored_task_repeats_itself(name):
    env = gym.make(f"dropac/{name}-v0", reward_noise=1.0)
    env.reset(seed=0)
    assert snapshot.can_restore(env)
    saved, actions = copy.deepcopy(snapshot.capture(env)), [env.action_space.sample() for _ in range(60)]
    first = [env.step(action) for action in actions]
    snapshot.restore(env, saved)
    np.testing.assert_equal([env.step(action) for action in actions], first)
    assert [any(step[2:4]) for step in first].index(True) == (0 if name == "Bandit" else 49)


@pytest.mark.parametrize(
    ("transitions", "message"), [(np.ones((2, 1, 2)), "sum to 1"), (np.full((2, 2), 0.5), r"shape \[S, A, S\]")]
)
def test_bad_tables_are_refused(transitions, message):
    with pytest.raises(InputError, match=message):
        TabularMDP(transitions, np.zeros((2, 1)), [1, 0])
