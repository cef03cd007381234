import numpy as np
import pytest
from report_runs import results_of, write_monitor, write_run
from scipy import stats

from dropac.studies.report.statistics import (
    aggregates,
    binned,
    group_curve,
    improvements,
    interquartile_mean,
    mean,
    probability_of_improvement,
    scales,
    unfinished_curves,
)


def tasks(*rows):
    return [np.array(row, float) for row in rows]


def test_mean_has_students_interval():
    assert mean(np.array([1.0, 2.0, 3.0])) == pytest.approx((2, 2 - 2.484138, 2 + 2.484138))


def test_interquartile_mean_ignores_the_outer_quarters():
    assert interquartile_mean(tasks([-1000, 1, 2, 3], [4, 5, 6, 1000])).value == 3.5


def test_bootstrap_never_trades_one_tasks_seeds_for_anothers():
    assert interquartile_mean(tasks([0, 0, 0, 0], [1, 1, 1, 1])) == (0.5, 0.5, 0.5)


def test_interval_of_the_interquartile_mean_covers_the_truth():
    rng = np.random.default_rng(0)
    found = [interquartile_mean(list(rng.normal([[-1], [0], [1]], 1, (3, 5)))) for _ in range(200)]
    assert 0.9 <= np.mean([each.low < 0 < each.high for each in found]) < 0.99


def test_probability_of_improvement_weighs_tasks_equally_and_halves_ties():
    # 3.5 of the 4 pairs on one task, and 1 of the 6 on the other.
    found = probability_of_improvement(tasks([2, 3], [0, 0, 5]), tasks([1, 2], [4, 6]))
    assert found.value == pytest.approx((3.5 / 4 + 1 / 6) / 2)


def test_two_seeds_that_do_not_overlap_prove_nothing():
    # At 0.385636, (1 - p)² = 1.96² p (1 - p) (1 + (1 - p) / (2 - p) + p / (1 + p)) / 4.
    assert probability_of_improvement(tasks([3, 4]), tasks([1, 2])) == pytest.approx((1, 0.385636, 1), abs=1e-6)


@pytest.mark.parametrize("shift", [0.0, 2.0])
def test_interval_of_the_probability_covers_the_truth(shift):
    rng, truth = np.random.default_rng(0), stats.norm.cdf(shift / 2**0.5)
    found = [probability_of_improvement(rng.normal(shift, 1, (3, 5)), rng.normal(0, 1, (3, 5))) for _ in range(300)]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.92


def test_one_seed_on_any_task_gives_no_interval():
    assert mean(np.array([4.0])) == (4, None, None)
    assert interquartile_mean(tasks([1], [2, 3])) == (2, None, None)
    assert probability_of_improvement(tasks([1], [2, 3]), tasks([0, 0], [0, 0])) == (1, None, None)


def test_bins_average_and_gaps_are_interpolated():
    values = binned(np.array([15, 20, 40, 99]), np.array([1.0, 3.0, 6.0, 50.0]), np.array([10.0, 20, 30, 40, 50]))
    np.testing.assert_array_equal(values, [np.nan, 2, 4, 6, 6])


def test_curve_is_the_mean_of_the_finished_seeds_clean_returns(tmp_path):
    for seed in range(3):
        write_run(tmp_path, seed, returns=[0, 10 + seed])
    write_run(tmp_path, 3, returns=[500, 500], stop=500)
    (group,) = results_of(tmp_path).groups
    by_steps, by_time = group_curve(group, "steps"), group_curve(group, "seconds")
    assert (by_steps.runs, by_steps.edges[0], by_steps.edges[-1], by_time.edges[-1]) == (3, 500, 1000, 10)
    assert by_steps.points[-1] == by_time.points[-1] == pytest.approx((11, 8.515862, 13.484138))
    assert [curve.points[-1] for curve in unfinished_curves(group, "steps")] == [(500, None, None)]


def test_with_no_finished_seed_the_curve_ends_with_the_shortest(tmp_path):
    write_run(tmp_path, 0, stop=300)
    write_run(tmp_path, 1, stop=800)
    (group,) = results_of(tmp_path).groups
    curve = group_curve(group, "steps")
    assert (curve.runs, curve.edges[-1], unfinished_curves(group, "steps")) == (2, 300, [])


def test_negative_returns_are_normalised_from_the_start_to_the_best(tmp_path):
    for seed in range(2):
        write_run(tmp_path / "a", seed, returns=[-1200, -200], score=-200)
        write_run(tmp_path / "b", seed, returns=[-1200, -700], score=-700, target="td")
    groups = results_of(tmp_path).scored_groups
    assert scales(groups) == {"Task-v0": (-1200, -200)}
    assert {str(row.method): row.estimate.value for row in aggregates(groups)} == {"SAC td": 0.5, "SAC dr": 1.0}


def test_a_method_that_lacks_a_task_has_no_interquartile_mean(tmp_path):
    for target, env in [("td", "A-v0"), ("td", "B-v0"), ("dr", "A-v0"), ("dr", "B-v0"), ("peng", "A-v0")]:
        write_run(tmp_path / target / env, env=env, target=target)
    groups = results_of(tmp_path).scored_groups
    assert [str(row.method) for row in aggregates(groups) if row.estimate is None] == ["SAC peng"]
    assert {str(row.method): len(row.tasks) for row in improvements(groups)} == {"SAC dr": 2, "SAC peng": 1}


def pairs(path):
    return [f"{row.method} > {row.baseline}" for row in improvements(results_of(path).scored_groups)]


def test_targets_are_compared_with_td_at_the_same_settings(tmp_path):
    for at, (algo, gamma) in enumerate([("sac", 0.99), ("sac", 0.9), ("td3", 0.99)]):
        for target in ("td", "dr-separate"):
            write_run(tmp_path / f"{at}{target}", algo=algo, gamma=gamma, target=target)
    assert pairs(tmp_path) == [
        "SAC td, gamma=0.9 > SAC td, gamma=0.99",
        "SAC dr-separate, gamma=0.99 > SAC td, gamma=0.99",
        "SAC dr-separate, gamma=0.9 > SAC td, gamma=0.9",
        "TD3 dr-separate, gamma=0.99 > TD3 td, gamma=0.99",
    ]


def test_lone_algorithms_meet_each_other_and_their_old_runs(tmp_path):
    for at, algo in enumerate(["sac", "td3"]):
        write_run(tmp_path / algo, algo=algo)
        write_monitor(tmp_path / "old" / algo / "monitor.csv", np.arange(10) + at)
    assert pairs(tmp_path) == ["SAC dr > SB3 sac", "TD3 dr > SAC dr", "TD3 dr > SB3 td3", "SB3 td3 > SB3 sac"]
