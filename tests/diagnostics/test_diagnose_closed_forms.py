"""The diagnostics against what can be worked out exactly from a run's networks and its task's tables."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from scipy.special import softmax

import dropac
from dropac.data.replay import UNKNOWN_LOG_MU
from dropac.diagnostics import diagnose
from dropac.diagnostics.learners import TargetLearners, fit_behaviour_policy, stored_rows
from dropac.diagnostics.measures import effective_sample_shares, errors, gradient_figures, policy_gradients
from dropac.diagnostics.reference import Pairs, find_reference
from dropac.diagnostics.simulator import Simulator
from dropac.envs.exact import TabularEnv, TabularMDP
from dropac.envs.noise import with_noise
from dropac.envs.stepping import PlainStepper
from dropac.runs.checkpoint import read_snapshot
from dropac.runs.folder import RunFolder

GAMMA, SIGMA = 0.8, 20.0
SMALL = {"hidden": (16,), "reward_hidden": (16,), "batch_size": 32, "learning_starts": 300, "eval_episodes": 0}
# Rewards far from 1 show any mistake in units. Every state is alike, so it does not matter which are drawn.
MDP = TabularMDP(np.full((2, 2, 2), 0.5), [[10.0, 30.0], [10.0, 30.0]], [0.5, 0.5], termination=0.2)
STATES = np.array([[0], [1]], np.float32)


def trained(kind, env, folder, steps, **options):
    with kind(env, out=folder / "run", gamma=GAMMA, **SMALL | options) as agent:
        agent.learn(steps)
    return read_snapshot(RunFolder.found_in(folder / "run")[0])


def index(column):
    return column[:, 0].astype(int)


def simulated(snapshot, env):
    stepper = PlainStepper([env])
    simulator = Simulator(stepper, snapshot.learner, snapshot.actor)
    states = simulator.collect(0, 20, range(0, 20, 3))[1]
    return simulator, states, Pairs.at(np.array([each.values for each in states]), snapshot, np.random.default_rng(0))


def reference_in(snapshot, env, steps):
    simulator, states, pairs = simulated(snapshot, env)
    return find_reference(snapshot, simulator, states, pairs.latents, steps, np.random.default_rng(0))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tabular")
    # A slow target network leaves the critic wrong, so that there is a bias to measure.
    options = {"noise": f"gaussian:{SIGMA}", "eta": 0.5, "window": 2, "tau": 0.002, "target_entropy": 0.6}
    snapshot = trained(dropac.EnergyAC, TabularEnv(MDP), folder, 1500, **options)
    observation, policy = snapshot.stats.encoder(STATES), softmax(snapshot.policy.head(STATES).astype(float), -1)
    return SimpleNamespace(
        snapshot=snapshot,
        policy=policy,
        q=MDP.q(policy, GAMMA),
        critic=snapshot.learner.critic.network.min_q(snapshot.state.critics.target_params, observation, None)
        * snapshot.stats.reward_scale,
        behaviour=softmax(snapshot.policy.network.apply(fit_behaviour_policy(snapshot, 1600)[0], observation), -1),
        found=diagnose(folder / "run", TabularEnv(MDP), targets=["td", "reward-model", "dr-raw", "dr"]),
    )


def test_one_step_bias_and_variance(run):
    value, td = (run.policy * run.critic).sum(-1), run.found.targets["td"]
    bias = MDP.backup(value, GAMMA) - run.q
    assert run.found.reference.kind == "exact"
    assert run.found.reference.mean == pytest.approx(run.q.mean(), rel=0.01)
    assert abs(bias.mean()) > 20 * td.bias_error
    assert td.bias == pytest.approx(bias.mean(), abs=4 * td.bias_error)
    assert td.rms_bias == pytest.approx(np.sqrt(np.mean(bias**2)), abs=4 * td.bias_error)
    ahead = GAMMA**2 * np.mean(MDP.continuing @ value**2 - (MDP.continuing @ value) ** 2)
    assert td.variance == pytest.approx(SIGMA**2 + ahead, rel=0.08)
    assert td.mse == pytest.approx(np.mean(bias**2) + SIGMA**2 + ahead, rel=0.08)
    assert run.found.targets["reward-model"].variance == pytest.approx(SIGMA**2 / 4 + ahead, rel=0.15)


def test_two_step_bias(run):
    value, found = (run.policy * run.critic).sum(-1), run.found.targets["dr-raw"]
    trace = np.minimum(run.policy / run.behaviour, 1) ** run.snapshot.config.ratio_power
    corrected = value + (run.behaviour * trace * (MDP.backup(value, GAMMA) - run.critic)).sum(-1)
    assert found.bias == pytest.approx(np.mean(MDP.backup(corrected, GAMMA) - run.q), abs=4 * found.bias_error)
    assert abs(found.bias) < abs(run.found.targets["td"].bias) - 8 * found.bias_error


def test_noise_gain_trace_length_and_sample_size(run):
    rows, targets = run.snapshot.learner.layout.unpack(stored_rows(run.snapshot.replay)), run.found.targets
    next_ratio = run.policy[index(rows.next_observation), index(rows.next_action)] / np.exp(rows.next_log_mu)
    trace = rows.continues * np.minimum(next_ratio, 1) ** run.snapshot.config.ratio_power
    raw_gain = 1 + np.mean((GAMMA * trace) ** 2)
    assert [target.noise_gain for target in targets.values()] == pytest.approx([1, 0.25, raw_gain, raw_gain / 4], 0.02)
    assert [target.eta for target in targets.values()] == [None, 0.5, 1, 0.5]
    assert [targets[name].trace_length for name in ("td", "dr")] == pytest.approx([1, 1 + trace.mean()], 0.02)
    ratio = run.policy[index(rows.observation), index(rows.action)] / np.exp(rows.log_mu)
    for span, weight in (("step", ratio), ("window", ratio * np.where(rows.continues, next_ratio, 1))):
        assert run.found.effective_sample_size[span] == pytest.approx(weight.mean() ** 2 / np.mean(weight**2), 0.05)


def test_actions_with_no_density_have_no_sample_size(run):
    windows = run.snapshot.replay.sample(np.random.default_rng(0), 1, 2, 10)[0]
    windows[..., run.snapshot.learner.layout.columns.log_mu] = UNKNOWN_LOG_MU
    assert effective_sample_shares(run.snapshot, windows) == {"step": None, "window": None}


def test_the_reward_models_error_and_its_bound(run):
    rows = stored_rows(run.snapshot.replay)
    fields, found = run.snapshot.learner.layout.unpack(rows), run.found.reward_model
    misfit = TargetLearners(run.snapshot, 1)["dr"].predicted_reward(rows) - MDP.rewards[0, index(fields.action)]
    pair = 2 * index(fields.observation) + index(fields.action)
    mean, mean_square = (np.bincount(pair, power) / np.bincount(pair) for power in (misfit, misfit**2))
    largest = np.abs(mean).max()
    assert found.noise_std == pytest.approx(SIGMA, rel=0.05)
    assert found.held_out_rmse == pytest.approx(np.sqrt(SIGMA**2 + mean_square.mean()), rel=0.05)
    assert found.largest_misfit == pytest.approx(largest, rel=0.25)
    assert found.q_bound == pytest.approx(0.5 * largest / (1 - GAMMA), rel=0.25)


def test_the_gradient_is_that_of_the_expected_value(run):
    pairs = Pairs.at(STATES, run.snapshot, np.random.default_rng(0))
    values = (pairs.latents * run.q[:, None]).sum(-1)
    # The last parameters are the biases of the logits, for which the softmax's gradient is π (Q − V).
    expected = np.mean(run.policy * (run.q - (run.policy * run.q).sum(-1, keepdims=True)), 0)
    assert policy_gradients(run.snapshot, pairs, values[None])[0, -2:] == pytest.approx(expected, rel=1e-4)
    assert run.found.targets["dr"].gradient_cosine > 0.9
    assert run.found.targets["reward-model"].gradient_variance < run.found.targets["td"].gradient_variance


def test_gradient_figures_on_literal_numbers():
    figures = gradient_figures(np.array([[0.0, 3.0], [0.0, 5.0]]), np.array([[0.0, -2.0]]), np.ones((1, 2)))
    assert figures == pytest.approx({"gradient_variance": 0.5, "gradient_bias": 35**0.5 / 2, "gradient_cosine": -1})
    assert gradient_figures(np.full((2, 2), np.nan), None, np.ones((1, 2))) == {}


def test_chance_is_not_counted_as_bias():
    rng = np.random.default_rng(0)
    found = errors(rng.normal(1, 3, (4, 50_000)), rng.normal(0, 2, (3, 50_000)))
    assert (found.bias, found.rms_bias, found.variance, found.mse) == pytest.approx((1, 1, 9, 10), rel=0.04)


def test_rollouts_pass_time_limits_and_agree_with_the_exact_values(run):
    # A wrapper that it does not know might change the task, so the tables go unused.
    env = gym.Wrapper(gym.wrappers.TimeLimit(TabularEnv(MDP, time_limit=3), 2))
    rolled, exact = reference_in(run.snapshot, with_noise(env, "gaussian:1:50"), 60_000), run.q[0, ::-1]
    found = errors(rolled.values.mean(1), exact[None])
    assert rolled.kind == "rollouts"
    assert abs(found.bias) < 4 * found.bias_error < 0.1 * exact.mean()


def test_every_continuation_has_noise_of_its_own(run):
    simulator, states, pairs = simulated(run.snapshot, with_noise(TabularEnv(MDP), "autocorrelated:3"))
    drawn = simulator.continuations(states, pairs.latents, 200, 2, np.random.default_rng(0))
    noise = run.snapshot.learner.layout.unpack(drawn.rows[0]).reward - drawn.clean_reward
    assert noise.std(-1).mean() == pytest.approx(3, rel=0.05)


def test_gymnasiums_own_tables_give_the_exact_reference(tmp_path):
    def lake():
        return gym.make("FrozenLake-v1", desc=["SF", "HG"])

    snapshot = trained(dropac.EnergyAC, lake(), tmp_path, 100)
    exact, rolled = reference_in(snapshot, lake(), 1), reference_in(snapshot, gym.Wrapper(lake()), 60_000)
    found = errors(rolled.values, exact.values)
    assert (exact.kind, rolled.kind) == ("exact", "rollouts")
    assert abs(found.bias) < 4 * found.bias_error and found.rms_bias < 0.15 * exact.values.mean()


class Constant(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 10.0, False, False, {}

    def checkpoint_state(self):
        return {}

    def restore_checkpoint_state(self, state):
        """There is only one."""


def test_sacs_reference_holds_its_entropy_bonus_in_reward_units(tmp_path):
    snapshot = trained(dropac.SAC, Constant(), tmp_path, 400, initial_alpha=1.0, target="td", policy_tau=1)
    heads = snapshot.policy.head(np.zeros((100_000, 1), np.float32))
    distribution = snapshot.learner.distribution
    entropy = -distribution.log_prob(heads, distribution.draw(heads, np.random.default_rng(0))).mean()
    bonus = 10 * snapshot.config.reward_unit * float(snapshot.state.alpha) * entropy
    assert bonus > 3
    assert reference_in(snapshot, Constant(), 5000).values.mean() == pytest.approx(
        (10 + GAMMA * bonus) / (1 - GAMMA), 0.03
    )
