import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from probes import SMALL, TINY, Probe, aiming, same_weights, stored_rows
from scipy.signal import lfilter

import dropac
from dropac.learner.denoising import adapted_eta


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "EnergyAC"])
def test_learns_pendulum_under_noise(name):
    agent = getattr(dropac, name)("Pendulum-v1", noise="gaussian:3", hidden=(64, 64), seed=0).learn(12_000)
    # A random policy scores about −1200.
    assert agent.evaluate(10)["mean"] > -300
    assert agent.denoising["eta"] < 0.6 and agent.denoising["unexplained"] > 0.2


def test_learns_cartpole_under_noise():
    agent = dropac.EnergyAC("CartPole-v1", noise="gaussian:1", hidden=(64, 64), seed=0).learn(12_000)
    # A random policy scores about 22.
    assert agent.evaluate(10)["mean"] > 100


def test_the_papers_schedule_learns_a_bandit():
    agent = dropac.EnergyAC("dropac/Bandit-v0", rounds=100, kl_weight=1e-3, **SMALL).learn(2000)
    rewards = agent.get_env().unwrapped.mdp.rewards
    states = np.arange(len(rewards))
    # One state's two best actions are 0.01 apart; every other gap is 0.09 or more.
    assert rewards[states, agent.predict(states)[0]] == pytest.approx(rewards.max(1), abs=0.02)


@pytest.mark.parametrize("scale", [1000, 1, 0.001])
def test_any_reward_scale_learns_and_q_is_in_its_units(scale):
    agent = dropac.SAC(aiming(scale), **SMALL).learn(4000)
    observations = np.array([[-0.8, 0, 0], [0.8, 0, 0]])
    assert agent.predict(observations)[0].ravel() == pytest.approx([-0.4, 0.4], abs=0.12)
    assert agent.q_value(observations[1], [-0.1]) / scale == pytest.approx(-0.25, abs=0.08)


def test_awkward_bounds_learn_as_if_rescaled():
    low, high = np.array([[-1, 0], [100, 5]], np.float64), np.array([[1, 0.01], [300, 5]], np.float64)
    best = np.array([[0.5, 0.0025], [250, 5]])

    def reward(env):
        return -float((((env.action - best) / np.maximum(high - low, 1e-9)) ** 2).sum())

    env = Probe(reward, length=1, ends=True, action_space=Box(low, high, dtype=np.float64))
    action, _ = dropac.SAC(env, **SMALL).learn(4000).predict(np.zeros(3))
    assert env.action_space.contains(action)
    assert (np.abs(action - best) <= 0.1 * (high - low)).all()


def test_eta_goes_to_one_on_clean_rewards():
    agent = dropac.SAC("Pendulum-v1", **SMALL).learn(7000)
    assert agent.denoising["eta"] == 1 and agent.denoising["unexplained"] < 0.05


def test_weight_decay_keeps_the_reward_model_from_learning_noise():
    rng = np.random.default_rng(0)
    observations, actions = rng.uniform(-1, 1, (500, 3)), rng.uniform(-1, 1, (500, 1))

    def error(**options):
        agent = dropac.SAC(aiming(), noise="gaussian:5", eta=0, model_lr_scale=3, reward_unit=1, **SMALL, **options)
        agent.learn(3000)
        return np.std(agent.q_value(observations, actions) + (actions[:, 0] - observations[:, 0] / 2) ** 2)

    assert error() < 0.8 * error(reward_decay=0)


def cluttered(features):
    """The reward follows two of the features, and the action's effort."""
    return Probe(
        lambda env: float(env.observation[0] + env.observation[1] / 2 - env.action @ env.action),
        lambda env: env.np_random.normal(size=features).astype(np.float32),
        observation_space=Box(-np.inf, np.inf, (features,), np.float32),
        action_space=Box(-1, 1, (4,), np.float32),
    )


def test_pruning_keeps_the_reward_model_from_learning_noise_from_many_features():
    def unexplained(**options):
        env = cluttered(100)
        return dropac.SAC(env, noise="gaussian:3", **SMALL, **options).learn(8000).denoising["unexplained"]

    # The noise alone is about 0.85 of the rewards' variance.
    assert unexplained() < 0.92 and unexplained(reward_pruning=False) > 0.98


def test_pruning_leaves_a_task_with_few_features_alone():
    agents = [dropac.SAC(cluttered(64), noise="gaussian:3", reward_pruning=on, **TINY) for on in (True, False)]
    assert same_weights(*(agent.learn(200) for agent in agents))


def test_the_policy_is_a_steadier_average_of_an_actor_that_it_leaves_alone():
    observations = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    averaged, plain = (dropac.SAC(aiming(), **SMALL, **options).learn(3000) for options in ({}, {"policy_tau": 1}))
    errors = [
        np.abs(agent.predict(observations)[0][:, 0] - observations[:, 0] / 2).mean() for agent in (averaged, plain)
    ]
    assert errors[0] < 0.8 * errors[1]
    np.testing.assert_allclose(stored_rows(averaged).action[:1000], stored_rows(plain).action[:1000], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "env", "options", "steps"),
    [
        (dropac.SAC, "Pendulum-v1", {}, 2000),
        (dropac.SAC, "HalfCheetah-v5", {}, 5000),
        (dropac.SAC, "HalfCheetah-v5", {"learning_starts": 2000}, 2000),
        (dropac.SAC, "HalfCheetah-v5", {"preset": "textbook"}, 100),
        (dropac.TD3, "HalfCheetah-v5", {}, 5000),
        (dropac.EnergyAC, "HalfCheetah-v5", {}, 2000),
    ],
)
def test_the_warm_up_grows_with_the_action_dimensions(kind, env, options, steps):
    with kind(env, **options) as agent:
        assert agent.config.learning_starts == steps


def joints(reward, count=8):
    return Probe(
        lambda env: reward(env.action) + env.np_random.normal(0, 0.1),
        lambda env: env.np_random.uniform(-1, 1, 3).astype(np.float32),
        action_space=Box(-1, 1, (count,), np.float32),
    )


def effortful(action):
    return float(action[0] / 5 - action @ action / 4)


@pytest.mark.parametrize(
    ("count", "options", "is_on"), [(7, {}, True), (6, {}, False), (7, {"preset": "textbook"}, False)]
)
def test_the_effort_penalty_is_for_many_action_dimensions(count, options, is_on):
    assert dropac.SAC(joints(effortful, count), **options).config.effort_penalty == is_on


@pytest.mark.parametrize(
    ("reward", "options", "is_held"),
    [
        (effortful, {}, True),
        (effortful, {"noise": "gaussian:1"}, True),
        (lambda action: float(action[0]), {}, False),
        (lambda action: 5 + effortful(action), {}, False),
        (lambda action: effortful(action - 0.5) + 1, {}, False),
        (effortful, {"warmup_policy": lambda seen: np.resize(seen, 8)}, False),
    ],
)
def test_effort_is_penalised_only_where_random_actions_cost_much(reward, options, is_held):
    agent = dropac.SAC(joints(reward), seed=0, log_every=700, **SMALL | {"learning_starts": 600} | options)
    records = []
    agent.learn(700, callback=records.append)
    assert [record["effort_cost"] > 0 for record in records if record["kind"] == "train"] == [is_held]


@pytest.mark.parametrize(("cost", "is_held"), [(0.5, True), (0, False)])
def test_a_loaded_policy_keeps_the_effort_penalty_only_in_its_own_task(cost, is_held, tmp_path):
    dropac.SAC("Ant-v5", env_kwargs={"ctrl_cost_weight": 0.5}, **TINY).learn(1).save(tmp_path / "ant.safetensors")
    loaded = dropac.SAC.load(tmp_path / "ant.safetensors", "Ant-v5", env_kwargs={"ctrl_cost_weight": cost})
    assert loaded.config.effort_penalty == is_held


@pytest.mark.parametrize(
    ("env", "is_held"), [("Ant-v5", True), (lambda: gym.make("Ant-v5", ctrl_cost_weight=0), False)]
)
def test_set_env_keeps_the_effort_penalty_only_in_the_same_task(env, is_held):
    agent = dropac.SAC("Ant-v5", seed=0, log_every=100, **TINY | {"learning_starts": 600}).learn(700)
    records = []
    agent.learn(200, callback=records.append, env=env)
    assert ([record for record in records if record["kind"] == "train"][-1]["effort_cost"] > 0) == is_held


def test_the_effort_penalty_quiets_idle_joints_and_still_finds_the_best_action(tmp_path):
    def actions(agent):
        return agent.predict(np.random.default_rng(0).uniform(-1, 1, (200, 3)), deterministic=True)[0]

    held, free = (dropac.SAC(joints(effortful), seed=0, effort_penalty=on, **SMALL).learn(1000) for on in (True, False))
    assert np.abs(actions(held)[:, 1:]).mean() < 0.8 * np.abs(actions(free)[:, 1:]).mean()
    held.save(tmp_path / "held.safetensors")
    loaded = dropac.SAC.load(tmp_path / "held.safetensors", joints(effortful)).learn(5000)
    assert loaded.policy.training["statistics"]["charges_effort"]
    assert actions(loaded)[:, 0].mean() == pytest.approx(0.4, abs=0.15)


class TestEtaRule:
    rng = np.random.default_rng(0)
    signal, noise = np.sin(np.arange(4096) / 30), rng.normal(size=4096)

    def eta(self, rewards, predicted):
        return adapted_eta(rewards, rewards - predicted, rewards.var())

    def test_white_noise_is_removed(self):
        assert self.eta(self.signal + 3 * self.noise, self.signal) < 0.1

    def test_heavy_tailed_noise_is_removed(self):
        assert self.eta(self.signal + 2 * self.rng.standard_t(3, 4096), self.signal) < 0.15

    @pytest.mark.parametrize("correlation", [0.5, 0.9])
    def test_autocorrelated_noise_is_removed(self, correlation):
        rewards = self.signal + 3 * lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], self.noise)
        assert self.eta(rewards, self.signal) < 0.3

    def test_smooth_misfit_is_not_taken_for_autocorrelated_noise(self):
        assert self.eta(self.signal, 0) == self.eta(np.sin(np.arange(4096) / 2), 0) == 1
        assert self.eta(self.signal + 0.7 * self.noise, 0) == 1

    def test_a_good_model_of_clean_rewards_is_not_used(self):
        assert self.eta(self.signal, self.signal + 0.05 * self.noise) == 1

    def test_a_poor_model_is_not_used(self):
        assert self.eta(self.signal, self.noise) == 1
        assert self.eta(self.signal + 0.3 * self.noise, 0) == 1

    def test_sparse_rewards_are_kept(self):
        assert self.eta(100.0 * (self.noise > 2.3), 1) == 1
