"""What an interval allows for beyond resampling, and what it may not include."""

import numpy as np
import pytest
from scipy.stats import binomtest

import dropac
from dropac.ope import evaluate
from dropac.ope.intervals import possible_values


def one_step(**columns):
    rows = max(np.shape(column)[:1] for column in columns.values())[0]
    full = {name: np.full(rows, column) if np.ndim(column) == 0 else column for name, column in columns.items()}
    return dropac.read_log(full, one_step=True)


def second_action(observations):
    return np.tile([0.0, 1.0], (len(observations), 1))


def covers(estimate, truth):
    return estimate.interval[0] <= truth <= estimate.interval[1]


def test_a_rare_reward_gets_a_skewed_interval_like_the_exact_one():
    result = evaluate(
        one_step(obs=0, action=np.arange(2000) % 2, reward=np.arange(2000) < 4, action_prob=0.5), "uniform"
    )
    assert result.interval[1] == pytest.approx(binomtest(4, 2000).proportion_ci().high, rel=0.1)


def test_a_large_weight_and_a_large_loss_that_never_met():
    """In half the rows the policy's action has weight 50, and by luck all 20 such rows were rewarded."""
    state, place = np.divmod(np.arange(2000), 1000)
    action = np.where(state == 0, 1, place < 20)
    reward = action * np.where(state == 0, place % 10 > 0, 1)
    chance = np.where(state == 0, 1, np.where(action, 0.02, 0.98))
    result = evaluate(one_step(obs=state, action=action, reward=reward, action_prob=chance), second_action)
    assert result.value == pytest.approx(0.95, abs=0.01)
    assert covers(result, 0.9)


def test_a_click_rate_stays_between_0_and_1():
    rng = np.random.default_rng(0)
    action = 1 * (np.arange(200) < 4)
    result = evaluate(
        one_step(obs=0, action=action, reward=rng.random(200) < 0.5, action_prob=np.where(action, 0.02, 0.98)),
        second_action,
    )
    for estimate in (result, *result.estimates.values()):
        assert 0 <= estimate.interval[0] <= estimate.value <= estimate.interval[1] <= 1


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 1, 0, 0], (0, 1)),
        ([1, 1, 0, 0], (0, 1.5)),
        ([0, 2.5, 0, 7], (0, np.inf)),
        ([-1, -2, -3, -4], (-np.inf, np.inf)),
    ],
)
def test_only_a_reward_that_recurs_is_a_bound(rewards, expected):
    log = dropac.read_log({"obs": np.zeros(4), "action": np.arange(4) % 2, "reward": np.array(rewards)}, time_limit=2)
    assert possible_values(log, 0.5) == expected


def test_the_error_of_a_policy_that_tosses_one_coin_for_a_whole_batch():
    rng = np.random.default_rng(0)

    class EpsilonGreedy:
        def predict(self, observations, deterministic):
            return np.full(len(observations), int(rng.random() < 0.8))

    action = np.arange(20_000) % 2
    log = one_step(obs=0, action=action, reward=action, action_prob=0.5)
    results = [evaluate(log, EpsilonGreedy(), stochastic=True, seed=seed) for seed in range(6)]
    assert sum(covers(result, 0.8) for result in results) >= 5
    assert np.ptp(results[0].interval) == pytest.approx(3.92 * 0.4 / np.sqrt(6400), rel=0.3)


@pytest.mark.parametrize(("dimensions", "noise", "reliable"), [(1, 1.0, True), (4, 0.1, False)])
def test_a_peak_that_q_misses_and_the_kernel_flattens(dimensions, noise, reliable):
    rng = np.random.default_rng(0)
    action = rng.uniform(-1, 1, (4000, dimensions))
    reward = rng.normal(np.exp(-np.square(action).sum(1) / 0.18), noise)
    log = one_step(obs=0, action=action, reward=reward, action_prob=0.5**dimensions)
    result = evaluate(log, lambda s: np.zeros((len(s), dimensions)), q_function=lambda s, a: np.zeros(len(s)))
    assert result.reliable == reliable
    assert covers(result, 1) if reliable else "rises as the kernel narrows" in result.warnings[0]
    assert result.interval[1] - result.value > 1.3 * (result.value - result.interval[0])
