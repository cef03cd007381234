import warnings

import gymnasium as gym
import numpy as np
import pytest
from probes import SMALL, TINY, Probe, same_weights

import dropac
from dropac.data.logs.rows import faulty_rewards
from dropac.data.outliers import ReadingFilter, RewardSizes
from dropac.maths.stretch import slope_at, stretched

GRID = np.random.default_rng(0).uniform(-1, 1, (100, 3))


def aiming(reward_fault=lambda env: 0.0, reading_fault=lambda env: 0.0):
    """The best action is half the first feature."""
    return Probe(
        lambda env: reward_fault(env) - float(env.action[0] - np.clip(env.observation[0], -1, 1) / 2) ** 2,
        lambda env: np.float32(env.np_random.uniform(-1, 1, 3) + np.eye(3)[0] * reading_fault(env)),
        length=7,
    )


def aiming_error(agent):
    return np.abs(agent.predict(GRID)[0][:, 0] - GRID[:, 0] / 2).mean()


def test_marks_stay_out_of_the_statistics_and_are_reported_once():
    readings, values = ReadingFilter(), np.random.default_rng(0).uniform(0, 5, (3000, 2))
    values[7::50, 1] = -9999
    tamed, found = zip(*(readings.tamed(part, (0, 0), 3000) for part in np.split(values, 3)), strict=True)
    assert found == ([(7, -9999, 1)], [], [])
    assert np.min(tamed) >= 0 and (np.concatenate(tamed) != values).sum() == 60


@pytest.mark.parametrize(
    "column", [1.01 ** np.arange(2000), np.arange(2000) % 40 == 0, np.arange(2000) + 1e6 * (np.arange(2000) > 1500)]
)
def test_growth_a_rare_flag_and_a_lasting_jump_are_real(column):
    readings = ReadingFilter()
    for part in np.split(column.astype(float)[:, None], 20):
        tamed, _ = readings.tamed(part, (0,), 2000)
    assert np.array_equal(tamed, part)


@pytest.mark.parametrize(("offset", "wild", "again"), [(0, -1e6, -3e5), (0, -9999, -9999), (1000, 0, 0)])
def test_a_wild_reward_counts_once_it_recurs(offset, wild, again):
    sizes, usual, going_on = RewardSizes(), offset + np.linspace(-1, 1, 50), np.zeros(51, bool)
    sizes.sort(usual, going_on[1:])
    counts, _, found = sizes.sort(np.append(usual, wild), going_on)
    assert found[:2] == (50, wild) and counts.sum() == 50
    assert sizes.sort(usual, going_on[1:])[2] is None and sizes.limit < abs(wild - offset)
    counts, is_usual, found = sizes.sort(np.append(usual, again), going_on)
    assert found is None and counts.all() and is_usual.sum() == 50 and sizes.limit == np.inf


def test_a_first_prize_that_ends_its_episode_counts():
    counts, is_usual, found = RewardSizes().sort(np.append(np.linspace(-0.1, 0, 50), 100), np.arange(51) == 50)
    assert found is None and counts.all() and not is_usual[-1]


def test_a_goal_that_has_seldom_changed_is_not_wild():
    assert ReadingFilter().tamed(np.repeat([1.0, 1.02, 1.01, -1.0], [300, 300, 300, 50])[:, None], (0,), 950)[1] == []


def test_the_stretch_is_the_identity_at_0_and_has_the_stated_slope():
    outputs = np.linspace(-20, 20, 9)
    assert np.array_equal(stretched(outputs, 0.0), outputs) and stretched(np.float32(2), 0.0).dtype == np.float32
    slopes = (stretched(outputs + 1e-6, 0.2) - stretched(outputs, 0.2)) / 1e-6
    np.testing.assert_allclose(slope_at(stretched(outputs, 0.2), 0.2), slopes, rtol=1e-4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"reward_fault": lambda env: -1e6 * (env.steps == 300)}, "The reward at step 300 is -1e"),
        ({"reward_fault": lambda env: 1000 * (env.steps != 300)}, "The reward at step 300 is -"),
        ({"reading_fault": lambda env: 1e6 * (env.steps == 300)}, "obs_0 is 1e.06 at step 301"),
    ],
)
def test_one_wild_value_is_named_and_does_not_stop_learning(fault, message):
    with pytest.warns(UserWarning, match=message):
        assert aiming_error(dropac.SAC(aiming(**fault), gamma=0.5, **SMALL).learn(2500)) < 0.1


def test_a_rare_fine_counts_at_its_mean_and_leaves_other_values_precise(tmp_path):
    env = aiming(lambda env: -1000.0 * (env.observation[1] > 0.8 and env.np_random.random() < 0.5))
    policy = dropac.load(dropac.SAC(env, gamma=0.0, eta=1.0, **SMALL).learn(5000).save(tmp_path / "policy"))
    safe = GRID[GRID[:, 1] < 0.3]
    assert np.abs(policy.q_value(safe, safe[:, :1] / 2)).mean() < 1
    fined = GRID * [1, 0, 1] + [0, 0.9, 0]
    assert policy.q_value(fined, fined[:, :1] / 2).mean() == pytest.approx(-500, rel=0.35)


class Faulty(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.steps = 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        reward -= 1e8 * (self.steps == 90) + 2000 * (self.steps % 60 == 0)
        return observation + 1e5 * (self.steps in (95, 195)), reward, *rest

    def checkpoint_state(self):
        return self.steps

    def restore_checkpoint_state(self, state):
        self.steps = state


def test_a_run_resumes_exactly_past_wild_values(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        dropac.SAC(Faulty(), out=tmp_path, **TINY).learn(150)
        assert same_weights(dropac.resume(tmp_path, env=Faulty()).learn(150), dropac.SAC(Faulty(), **TINY).learn(300))


def test_a_log_names_its_marks_by_row_and_keeps_a_fine_that_ends_an_episode():
    rewards, readings = np.random.default_rng(0).normal(size=(2, 400))
    rewards[[12, 33, 99]] = -9999
    readings[20] = -9999
    columns = {"obs_level": readings, "action": np.arange(400) % 2, "terminated": np.arange(400) % 10 == 9}
    log = dropac.read_log(columns | {"reward": rewards, "action_prob": np.full(400, 0.5)})
    assert np.flatnonzero(faulty_rewards(log)[0]).tolist() == [12, 33]
    with pytest.warns(UserWarning) as caught:
        agent = dropac.EnergyAC.from_log(log, holdout=0)
    messages = " ".join(str(each.message) for each in caught)
    assert "-9999 in 2 rows, first in data row 13" in messages and "level is -9999 in data row 21" in messages
    assert 1 / agent.policy.encoder.inverse_spread[0] == pytest.approx(1, abs=0.2)


def test_a_number_that_is_mostly_zero_is_scaled_by_its_spikes_and_the_others_by_their_spread():
    def observe(env):
        return np.float32([7 * (env.steps % 50 == 1), 7 * (env.steps % 10 == 1), env.np_random.normal(0, 7)])

    agent = dropac.SAC(Probe(observe=observe, length=1000), **TINY).learn(1000)
    assert agent.policy.encoder(np.float32([7, 7, 7])) == pytest.approx([1.4, 1.4, 1], abs=0.12)
