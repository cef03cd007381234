import json
import warnings

import gymnasium as gym
import numpy as np
import pytest
from probes import SMALL, TINY, Probe, same_weights, stored_rows

import dropac
from dropac.data.replay import Replay, RowLayout, Step
from dropac.data.spans import ROWS_PER_SPAN, OpenSpan, span_positions
from dropac.envs.noise import with_noise

OFFLINE = {name: value for name, value in TINY.items() if name != "learning_starts"}
PAID = [0, 0, 6, 0, 4, 0, 0, 0, 3, 0, 0, 0]
"""Three episodes: one cut between two payments, one that terminates unpaid, and one cut with no payment at all."""
LAST = [6, 9, 11]


def aiming_for(length, offset=0.0, ends=False):
    """At every step, the best action is half the first feature."""
    return Probe(
        lambda env: offset - float(env.action[0] - env.observation[0] / 2) ** 2,
        lambda env: env.np_random.uniform(-1, 1, 3).astype(np.float32),
        length,
        ends,
    )


def aiming_error(agent):
    observations = np.random.default_rng(0).uniform(-1, 1, (100, 3))
    return np.abs(agent.predict(observations)[0][:, 0] - observations[:, 0] / 2).mean()


def spans_of(rows):
    return np.column_stack([rows.observation[:, 0], rows.reward, rows.span, rows.continues]).tolist()


def test_the_late_wrapper_pays_totals_of_what_came_before_it():
    env = with_noise(Probe(lambda env: float(env.age), length=5), "gaussian:0:1e+1+late:2")
    env.reset(seed=0)
    steps = [env.step(np.zeros(1, np.float32)) for _ in range(5)]
    assert [step[1] for step in steps] == [0, 23, 0, 27, 15]
    assert [step[4]["clean_reward"] for step in steps] == [1, 2, 3, 4, 5]


def test_a_log_and_an_environment_give_the_same_spans():
    number = np.arange(len(PAID))
    episode = np.searchsorted(LAST, number)
    flags = {"terminated": number == 9, "truncated": np.isin(number, [6, 11])}
    steps = {"obs": number, "next_obs": number + 1, "action": np.sin(number), "reward": [r or np.nan for r in PAID]}
    agent = dropac.TD3.from_log(steps | flags | {"episode": episode}, late_rewards=True, holdout=0, **OFFLINE)
    expected = [[0, 2, 0, 3, 1], [1, 2, 1, 3, 1], [2, 2, 2, 3, 1], [3, 2, 0, 2, 1], [4, 2, 1, 2, 0]]
    expected += [[7, 1.5, 0, 2, 1], [8, 1.5, 1, 2, 1], [9, 0, 0, 1, 0], [10, 0, 0, 2, 1], [11, 0, 1, 2, 0]]
    assert spans_of(stored_rows(agent)) == expected
    replay, span = Replay(RowLayout((0,), 1, late_rewards=True), [20]), OpenSpan()
    for n, reward in enumerate(PAID):
        for step in span.add(Step(n, 0, 0, reward, n + 1, n == 9, n in (0, 7, 10)), n in (6, 11)):
            replay.extend({0: [step]})
    assert spans_of(replay.layout.unpack(replay.since([0]))) == expected


def test_a_sample_spreads_evenly_over_one_span_also_after_the_ring_wraps():
    replay, span = Replay(RowLayout((0,), 1, late_rewards=True), [30, 20]), OpenSpan()
    for n in range(24):
        for step in span.add(Step(n, 0, 0, n % 8 == 7, 0, False, n == 0), False):
            replay.extend({1: [step]})
    numbers = replay.rows[span_positions(replay, np.random.default_rng(0), 20), 0].reshape(-1, ROWS_PER_SPAN)
    spans = [np.repeat(np.arange(4, 8), 8), np.repeat(np.arange(8, 16), 4), np.repeat(np.arange(16, 24), 4)]
    assert np.unique(numbers, axis=0).tolist() == np.array(spans).tolist()


def test_one_reward_an_episode_is_enough():
    """Random actions score about −1200."""
    assert dropac.SAC("Pendulum-v1", noise="late", late_rewards=True).learn(7000).evaluate(5)["mean"] > -300


def test_a_run_stopped_inside_a_span_resumes_exactly(tmp_path):
    options = TINY | {"noise": "gaussian:1+late:70", "late_rewards": True, "n_envs": 2}
    dropac.SAC("Pendulum-v1", out=tmp_path, **options).learn(200)
    resumed = dropac.resume(tmp_path).learn(200)
    assert same_weights(resumed, dropac.SAC("Pendulum-v1", **options).learn(400))
    assert json.loads((tmp_path / "seed-0/config.json").read_text())["eta"] == 0


@pytest.mark.parametrize(
    ("noise", "is_late"), [("late", True), ("late:7", True), ("dropout:0.9", False), (None, False)]
)
def test_rewards_that_look_late_are_pointed_out(noise, is_late):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dropac.SAC(aiming_for(20), noise=noise, **TINY | {"learning_starts": 300}).learn(340)
    assert any("--late-rewards" in str(each.message) for each in caught) == is_late


def test_a_run_that_was_never_paid_says_so():
    env = gym.wrappers.TransformReward(Probe(length=1000), lambda reward: 0.0)
    with pytest.warns(UserWarning, match="until the first reward is paid"):
        dropac.SAC(env, late_rewards=True, **TINY).learn(100)


@pytest.mark.parametrize(("length", "ends", "value"), [(10, False, 2000), (1, True, 1000)])
def test_an_offset_hides_nothing_and_stays_in_the_value(length, ends, value, tmp_path):
    agent = dropac.TD3(aiming_for(length, 1000.0, ends), gamma=0.5, **SMALL).learn(1500)
    assert aiming_error(agent) < 0.1
    policy = dropac.load(agent.save(tmp_path / "policy"))
    assert policy.q_value([0.4, 0, 0], [0.2]) == pytest.approx(value, abs=0.3)


def test_an_offset_still_pays_for_staying_alive():
    class Cliff(Probe):
        """A positive action earns a little more, and ends the episode."""

        def step(self, action):
            observation, _, _, truncated, info = super().step(action)
            return observation, 1000 + float(action[0]), bool(action[0] > 0), truncated, info

    assert dropac.TD3(Cliff(length=50), gamma=0.5, **SMALL).learn(1000).predict([0, 0, 0])[0] < 0
