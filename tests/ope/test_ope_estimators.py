"""The estimators on literal numbers, on exact tasks, and on the traps of other libraries."""

import json
import tracemalloc

import numpy as np
import pytest
from scipy.stats import norm

import dropac
from dropac.envs.exact import LinearQuadratic, TabularEnv, TabularMDP
from dropac.ope import evaluate
from dropac.ope.policies import decide
from dropac.ope.values import FitOptions, Table, cross_fitted_values
from dropac.ope.weights import kernel_log_prob

MDP = TabularMDP.random(seed=3, termination=0.15)
TARGET = 0.7 / 3 + 0.3 * np.eye(3)[MDP.rewards.argmax(1)]


def target(observations):
    return TARGET[observations[:, 0].astype(int)]


def episodes_of(lengths, ends="terminated", **columns):
    episode = np.repeat(np.arange(len(lengths)), lengths)
    columns = {"obs": 0.0, "action": np.arange(len(episode)) % 2, "reward": 1.0, "action_prob": 0.5} | columns
    rows = {name: value * np.ones(len(episode), int) for name, value in columns.items() if value is not None}
    return dropac.read_log({"episode": episode, **rows}, ends=ends)


@pytest.fixture(scope="module")
def tabular_log():
    return dropac.collect("uniform", TabularEnv(MDP, reward_noise=0.3, time_limit=8), episodes=600, seed=0)


def test_each_formula_on_two_episodes_by_hand():
    log = episodes_of([2, 1], action=np.array([0, 1, 1]), reward=np.array([1.0, 2.0, 4.0]))
    policy, q = lambda s: np.tile([0.25, 0.75], (len(s), 1)), lambda s, a: 1.0 + a
    found = {name: each.value for name, each in evaluate(log, policy, 0.5, q_function=q).estimates.items()}
    # The weights are 0.5, 0.75 and 1.5; V̂ is 1.75; the temporal differences are 0.875, 0 and 2.
    assert found["is"] == pytest.approx((0.75 * 2 + 1.5 * 4) / 2)
    assert found["pdis"] == pytest.approx((0.5 + 0.75 + 6) / 2)
    assert found["wis"] == pytest.approx(7.5 / 2.25)
    assert found["wpdis"] == pytest.approx(6.5 / 2 + 0.75 / 2.25)
    assert found["dm"] == pytest.approx(1.75)
    assert found["dr"] == found["wdr"] == pytest.approx(1.75 + (0.5 * 0.875 + 1.5 * 2) / 2)


@pytest.mark.parametrize("gamma", [1.0, 0.8])
def test_every_estimator_targets_the_return_up_to_the_time_limit(tabular_log, gamma):
    result, truth = evaluate(tabular_log, target, gamma), MDP.expected_return(TARGET, gamma, 8)
    assert list(result.estimates) == ["is", "pdis", "wis", "wpdis", "dm", "dr", "wdr", "magic", "mrdr"]
    for estimate in (result, *result.estimates.values()):
        assert estimate.interval[0] < truth < estimate.interval[1]
    assert (result.reliable, result.verdict, result.horizon, result.q_model) == (True, "better", 8, "table")
    assert np.ptp(result.interval) < np.ptp(result.estimates["pdis"].interval)


def test_a_wrong_q_misleads_dm_but_not_the_recommended_value(tabular_log):
    result = evaluate(tabular_log, target, q_function=lambda s, a, steps_left: steps_left * (3.0 + a))
    truth = MDP.expected_return(TARGET, 1, 8)
    assert result.estimates["dm"].interval[0] > 5 * truth
    for estimate in (result, result.estimates["dr"], result.estimates["mrdr"]):
        assert estimate.interval[0] < truth < estimate.interval[1]
    assert result.estimator == "wpdis"
    assert np.ptp(result.estimates["mrdr"].interval) < np.ptp(result.estimates["dr"].interval) / 2


def test_q_of_an_episode_ignores_that_episodes_rewards(tabular_log):
    first = slice(*tabular_log.starts[:2])
    changed = tabular_log.select(np.arange(tabular_log.n_episodes))
    changed.rewards[first] += 100
    decisions = decide(tabular_log, target, False, None)
    before, after = (
        cross_fitted_values(log, Table.of(log), decisions, 1.0, FitOptions(0)).q for log in (tabular_log, changed)
    )
    assert np.array_equal(before[first], after[first])
    assert not np.allclose(before, after)


@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_episodes_of_1_3_and_7_steps(ends):
    result = evaluate(episodes_of([1, 3, 7], ends), "uniform")
    for name in ("is", "pdis", "wis", "wpdis"):
        assert result.estimates[name].value == pytest.approx(11 / 3)
    assert (result.value, result.difference) == pytest.approx((11 / 3, 0))
    assert result.verdict == "cannot tell"


def test_fitted_q_counts_the_steps_remaining():
    result = evaluate(episodes_of([5] * 40, "truncated"), "uniform", gamma=0.9)
    assert [each.value for each in result.estimates.values()] == pytest.approx([4.0951] * 9)


def test_rounding_is_never_a_difference():
    log = episodes_of([3] * 400, reward=0.1)
    for share in np.linspace(0.3, 0.7, 8):
        result = evaluate(log, lambda s, share=share: np.tile([share, 1 - share], (len(s), 1)), gamma=0.9)
        assert result.difference_interval[0] < 0 < result.difference_interval[1]


def test_a_thousand_steps_of_density_one_twentieth_have_weight_one():
    log = episodes_of([1000], action=np.linspace(-10, 10, 1000), action_prob=0.05)
    result = evaluate(log, "uniform", q_function=lambda s, a: np.zeros(len(s)))
    assert result.log_weights == pytest.approx([0], abs=1e-9)
    assert (result.estimates["is"].value, result.interval, result.reliable) == (pytest.approx(1000), None, False)


def test_weights_beyond_the_range_of_a_float_leave_a_value_and_strict_json():
    actions = np.repeat([1, 1, 0, 0], 1500)
    result = evaluate(episodes_of([1500] * 4, action=actions), lambda s: np.tile([0.0, 1.0], (len(s), 1)))
    assert result.value == pytest.approx(1500)
    assert result.estimates["wpdis"].value == pytest.approx(1500)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["estimates"]["is"]["value"] is None


def test_one_very_long_episode_costs_no_padding():
    log = episodes_of([2] * 10_000 + [10_000])
    tracemalloc.start()
    result = evaluate(log, "uniform")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.value == pytest.approx(30_000 / 10_001)
    assert peak < 150e6  # One padded array would take 800 MB.


def test_fitted_q_follows_the_policy_from_a_to_b():
    at_b, actions = np.arange(2000) % 2, np.random.default_rng(0).uniform(-1, 1, 2000)
    log = episodes_of([2] * 1000, obs=at_b, action=actions, reward=at_b * actions, action_prob=0.5)
    result = evaluate(log, lambda s: 0.5 - s, gamma=0.9)
    assert (result.estimates["dm"].value, result.value) == pytest.approx((-0.45, -0.45), abs=0.02)
    assert result.kernel_width > 0
    assert any("kernel" in warning for warning in result.warnings)


def test_fitted_q_matches_the_linear_quadratic_value_with_no_overlap_left():
    system, gain, rng = LinearQuadratic(), np.array([[-0.8, -0.9]]), np.random.default_rng(0)
    states, actions = [rng.normal(0, 0.5, (200, 2))], rng.normal(0, 0.7, (20, 200, 1))
    for action in actions[:-1]:
        states.append(rng.normal(system.mean_next(states[-1], action), system.process_std))
    states, actions = (np.swapaxes(values, 0, 1).reshape(4000, -1) for values in (states, actions))
    rows = {"obs": states, "action": actions, "action_prob": norm.pdf(actions[:, 0], 0, 0.7)}
    log = dropac.read_log(rows | {"reward": system.reward(states, actions)}, time_limit=20)
    result, truth = evaluate(log, lambda s: s @ gain.T), system.expected_return(gain, 0, 1, 20)
    assert result.value == pytest.approx(truth, abs=0.1 * (truth - result.logged_value))
    assert result.interval[0] < truth < result.interval[1]
    assert (result.reliable, result.verdict) == (False, "cannot tell")


@pytest.mark.parametrize("clipped", [False, True])
def test_the_kernel_integrates_to_one_in_every_dimension(clipped):
    axis = np.linspace(0, 1, 301)
    grid = np.stack(np.meshgrid(100 * axis, axis), -1).reshape(-1, 2)
    # With a jitter no two actions share an end, so none looks clipped.
    actions = grid + (not clipped) * np.random.default_rng(0).normal(0, 1e-7, grid.shape)
    log = dropac.read_log({"obs": 0 * grid[:, 0], "action": actions, "reward": grid[:, 0]}, one_step=True)
    on_end = (grid == 0) | (grid == [100, 1])
    measure = np.where(on_end, 1 if clipped else np.array([100, 1]) / 600, np.array([100, 1]) / 300).prod(1)
    density = np.exp(kernel_log_prob(log, np.tile([95.0, 0.0], (len(grid), 1, 1)), 0.5))
    assert density @ measure == pytest.approx(1, abs=0.02)


def test_intervals_cover_and_results_repeat():
    def result(seed):
        env = TabularEnv(MDP, reward_noise=0.3, time_limit=3)
        return evaluate(dropac.collect("uniform", env, episodes=100, seed=seed), target)

    truth, results = MDP.expected_return(TARGET, 1, 3), [result(seed) for seed in range(40)]
    assert sum(each.reliable and each.interval[0] < truth < each.interval[1] for each in results) >= 36
    assert result(0) == results[0]


def test_mrdr_is_dr_on_a_tiny_log():
    log = episodes_of([1, 3, 7], reward=np.random.default_rng(0).normal(1, 0.1, 11))
    estimates = evaluate(log, lambda s: np.tile([0.4, 0.6], (len(s), 1))).estimates
    assert estimates["mrdr"] == estimates["dr"]


def test_mrdr_fits_what_q_leaves_out():
    rng = np.random.default_rng(0)
    state, action = rng.standard_normal(2000), rng.integers(2, size=2000)
    log = episodes_of([1] * 2000, obs=state, action=action, reward=state + 5 * action)
    estimates = evaluate(log, lambda s: np.tile([0.1, 0.9], (len(s), 1)), q_function=lambda s, a: 0 * a).estimates
    # A perfect model leaves only the spread of the states.
    assert estimates["mrdr"].value == pytest.approx(state.mean() + 4.5, abs=0.01)
    assert np.ptp(estimates["mrdr"].interval) < np.ptp(estimates["dr"].interval) / 3


def test_memory_does_not_grow_as_rows_times_actions(monkeypatch):
    for module in (dropac.ope.episodes, dropac.ope.decisions):
        monkeypatch.setattr(module, "CELLS_AT_ONCE", 2**16)
    action = np.random.default_rng(0).integers(1000, size=20_000)
    log = episodes_of([1] * 20_000, action=action, reward=action % 2, action_prob=0.001)
    tracemalloc.start()
    result = evaluate(log, lambda s: np.tile([0.0004, 0.0016], (len(s), 500)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.interval[0] < 0.8 < result.interval[1] < result.interval[0] + 0.02
    assert peak < 75e6  # One float32 array of rows × actions would take 80 MB.


def test_a_table_counts_the_steps_left_in_a_cycle():
    hour = np.arange(40 * 50) % 50 % 24
    result = evaluate(episodes_of([50] * 40, "truncated", obs=hour, reward=1.0 * hour), "uniform")
    assert result.estimates["dm"].value == pytest.approx(hour[:50].sum(), rel=1e-3)
