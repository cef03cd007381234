"""When a value is called reliable, and when propensities are believed."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm

import dropac
from dropac.data.outliers import missing_marks
from dropac.ope import evaluate
from dropac.ope.behaviour import dependence_fault, training_propensities
from dropac.ope.confounding import balance
from dropac.ope.values import FitOptions
from dropac.ope.weights import Weights


def bandit(rows=2000, behaviour=((0.6, 0.3, 0.1), (0.1, 0.3, 0.6)), rates=(0.2, 0.5, 0.8), **changes):
    rng, behaviour = np.random.default_rng(0), np.array(behaviour)
    states = rng.integers(2, size=rows)
    actions = (behaviour[states].cumsum(1) < rng.random((rows, 1))).sum(1)
    rewards = 1.0 * (rng.random(rows) < np.array(rates)[actions])
    columns = {"obs": states, "action": actions, "reward": rewards, "action_prob": behaviour[states, actions]}
    columns |= {name: change and change(columns[name]) for name, change in changes.items()}
    return dropac.read_log({name: value for name, value in columns.items() if value is not None}, one_step=True)


def dosing(stated=None, bound=np.inf):
    """The action is 50 + 10 s + N(0, 10²), and the best is 55."""
    rng = np.random.default_rng(0)
    states = rng.standard_normal(3000)
    actions = rng.normal(50 + 10 * states, 10).clip(max=bound)
    true = np.where(actions < bound, norm.pdf(actions, 50 + 10 * states, 10), norm.sf(bound, 50 + 10 * states, 10))
    columns = {"obs": states, "action": actions, "reward": rng.normal(-(((actions - 55) / 10) ** 2), 0.5)}
    return dropac.read_log(columns | {"action_prob": true if stated is None else stated + 0 * true}, one_step=True)


def always(action, actions=3):
    return lambda observations: np.tile(np.eye(actions)[action], (len(observations), 1))


def for_training(log):
    return training_propensities(log, FitOptions(0))[0]


def fitted_probabilities(log):
    return softmax(training_propensities(log, FitOptions(0))[1].logits(np.arange(len(log))), 1)


def doubted(result, words):
    return not result.reliable and result.verdict == "cannot tell" and any(words in each for each in result.warnings)


def test_a_sound_log_gives_verdicts_and_a_ranking():
    found = evaluate(bandit(), {"low": always(0), "high": always(2), "same": always(1), "high too": always(2)})
    assert [each.verdict for each in found.policies] == ["worse", "better", "cannot tell", "better"]
    assert all(each.reliable and not each.warnings for each in found.policies)
    assert found.ranking == ["high", "high too", "same", "low"]
    twins, *_, last = found.comparisons
    assert (twins.difference, twins.verdict, last.verdict) == (0, "cannot tell", "better")
    assert np.ptp(twins.interval) < np.ptp(found.policies[1].interval) / 2
    assert last.interval[0] < 0.3 < last.interval[1]


def test_a_tiny_effective_sample():
    assert doubted(evaluate(bandit(behaviour=[(0.9, 0.095, 0.005)] * 2), always(2)), "effective sample size")
    assert doubted(evaluate(bandit(rows=20), "uniform"), "effective sample size")


def test_a_few_rewarded_rows():
    assert doubted(evaluate(bandit(rates=(0.002,) * 3), "uniform"), "few rewarded rows")
    assert doubted(evaluate(bandit(rates=(0,) * 3), "uniform"), "few rewarded rows")


def test_no_reward_where_rewards_are_common_is_a_finding():
    result = evaluate(bandit(rates=(0, 0.5, 0.8)), always(0))
    assert (result.value, result.verdict) == (pytest.approx(0, abs=1e-3), "worse")


def test_discrete_actions_outside_the_support():
    never_in_one_state = bandit(behaviour=((0.5, 0.5, 0), (0.1, 0.3, 0.6)))
    assert doubted(evaluate(never_in_one_state, "uniform"), "outside the log's support")
    assert doubted(evaluate(bandit(), lambda s: np.tile([0.32, 0.32, 0.32, 0.04], (len(s), 1))), "4.0% of its actions")


def test_continuous_actions_outside_the_support():
    assert doubted(evaluate(dosing(), lambda s: 150 + 0 * s), "outside the log's support")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (np.ones_like, "dummies"),
        (lambda p: 0 * p + 1 / 3, "disagree"),
        (lambda p: p / 2, "disagree"),
        (np.random.default_rng(1).permutation, "disagree"),
    ],
)
def test_false_propensities_are_replaced_and_named(change, words):
    log = bandit(action_prob=change)
    result = evaluate(log, always(2))
    assert doubted(result, words)
    assert (result.propensities, result.value) == ("fitted", pytest.approx(0.8, abs=0.06))
    assert words in for_training(log).notes[0]


def test_propensities_that_are_too_large():
    assert doubted(evaluate(bandit(action_prob=np.sqrt), always(2)), "should average 1")


def test_true_constant_and_tiny_propensities_are_believed():
    for behaviour in ([(1 / 3,) * 3] * 2, ((0.5, 0.5, 0), (0, 0.5, 0.5)), ((1, 0, 0), (0, 0, 1))):
        assert for_training(bandit(behaviour=behaviour)).notes == ()
    log = bandit()
    log.log_propensities[0] = np.log(1e-5)
    assert for_training(log).notes == ()


def test_missing_propensities_are_fitted_and_labelled():
    log = bandit(behaviour=((0.5, 0.5, 0), (0.1, 0.3, 0.6)), action_prob=None)
    assert doubted(evaluate(log, always(1)), "--assume-no-confounding")
    result = evaluate(log, always(1), assume_no_confounding=True)
    assert (result.reliable, result.propensities) == (True, "fitted")
    assert "no propensities" in result.warnings[0]
    fitted = fitted_probabilities(log)[log.observations[:, 0] == 0][0]
    assert fitted[:2] == pytest.approx(0.5, abs=0.05)
    assert fitted[2] < 1e-3


def test_a_network_fits_discrete_actions_in_continuous_states():
    states = np.random.default_rng(0).standard_normal(2000)
    log = dropac.read_log({"obs": states, "action": 1 * (states > 0), "reward": states}, one_step=True)
    assert fitted_probabilities(log)[states < -0.3, 1].max() < 0.01


def test_a_fitted_density_is_in_the_logs_units_with_mass_on_a_bound():
    log = dosing(bound=65)
    fitted = for_training(replace(log, log_propensities=None)).log_propensities
    errors, on_bound = np.abs(fitted - log.log_propensities), log.actions[:, 0] == 65
    assert max(np.median(errors[on_bound]), np.median(errors[~on_bound])) < 0.15


def test_a_deterministic_continuous_policy_and_dummy_densities():
    result = evaluate(dosing(), lambda s: 55 + 0 * s)
    assert result.verdict == "better"
    assert result.interval[0] < 0 < result.interval[1] < 0.5
    assert doubted(evaluate(dosing(stated=1.0), lambda s: 55 + 0 * s), "dummies")


def test_a_fit_that_has_not_converged():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=4000)
    columns = {"obs": rng.random(4000), "action": actions, "reward": 1.0 * actions, "action_prob": np.full(4000, 0.5)}
    log = dropac.read_log(columns, time_limit=100)
    assert doubted(evaluate(log, always(1, 2), updates=128), "not converged")
    finished = evaluate(log, always(1, 2))
    assert finished.value == pytest.approx(100, abs=5)
    assert not doubted(finished, "not converged")


def treated(cause, rows=3000, **columns):
    """A log with no propensities, in which `cause` makes the treatment likely."""
    rng = np.random.default_rng(1)
    action = 1 * (rng.random(rows) < 0.3 + 0.4 * cause)
    table = {"obs": rng.integers(3, size=rows), "action": action, "reward": rng.normal(size=rows)}
    return evaluate(dropac.read_log(table | columns, one_step=True), always(1, 2), assume_no_confounding=True)


def test_an_unused_column_or_the_row_order_that_predicts_the_action():
    rng = np.random.default_rng(0)
    age, ward = rng.random(3000), rng.integers(300, size=3000)
    assert treated(0.5, age=age, ward=ward).reliable
    assert doubted(treated(age, age=age, ward=ward), "unused column 'age'")
    assert doubted(treated(ward % 2, age=age, ward=ward), "unused column 'ward'")
    assert doubted(treated(np.arange(3000) > 1500), "order of the rows")
    assert doubted(treated(np.arange(3000) // 20 % 2 * 2 - 0.5), "row before")


def test_an_unused_column_that_predicts_a_continuous_action():
    weight, noise, state = np.random.default_rng(0).standard_normal((3, 600))
    log = dropac.read_log({"obs": state, "action": weight + noise, "reward": noise, "kilos": weight}, one_step=True)
    result = evaluate(log, lambda s: 0 * s, q_function=lambda s, a: 0 * s, assume_no_confounding=True)
    assert doubted(result, "unused column 'kilos'")


def test_the_readers_doubts_count_and_its_notes_are_passed_on():
    result = evaluate(replace(bandit(), notes=("Odd.", "Plain."), doubts=("Odd.",)), always(2))
    assert doubted(result, "Odd.") and result.to_json()["notes"] == ["Odd.", "Plain."]


def test_marks_for_missing_rewards_count_against_a_value():
    log = bandit(reward=lambda rewards: np.where(np.arange(2000) % 100, rewards, -9999))
    assert doubted(evaluate(log, always(2)), "mark for a missing value")


def test_a_true_constant_density_against_the_uniform_policy():
    rng = np.random.default_rng(0)
    columns = {"obs": np.zeros(2000), "action": rng.uniform(0, 0.2, (2000, 1)), "reward": rng.random(2000)}
    for limit in (1, 50):
        log = dropac.read_log(columns | {"action_prob": np.full(2000, 5.0)}, time_limit=limit)
        assert evaluate(log, "uniform", q_function=lambda s, a: 0 * s).reliable


def exported(kept_steps, episodes=3000, **options):
    """The first action decides: 1 pays 1 at the third and last step, and 0 pays 0.4 at once."""
    rng = np.random.default_rng(0)
    episode, step = np.divmod(np.arange(3 * episodes), 3)
    waits = rng.integers(2, size=episodes)
    wait = waits[episode]
    columns = {"episode": episode, "obs": 2 * step + wait * (step > 0), "action": wait * (step == 0)}
    columns |= {"reward": np.where(wait, step == 2, 0.4 * (step == 0)), "action_prob": np.where(step == 0, 0.5, 1)}
    columns |= {"terminated": step == 2, "truncated": step < 0}
    kept = step < kept_steps(rng, waits)[episode]
    log = dropac.read_log({name: column[kept] for name, column in columns.items()}, **options)
    return evaluate(log, lambda s: np.where(s == 0, [0, 1.0], [1.0, 0]))


def test_whole_episodes_stand_for_those_that_an_export_cut_short():
    result = exported(lambda rng, waits: rng.integers(1, 4, len(waits)))
    assert (result.value, result.logged_value) == pytest.approx((1, 0.7), abs=0.03)
    assert [each.value for each in result.estimates.values()] == pytest.approx([1] * 9, abs=0.07)
    assert result.verdict == "better" and "Unfinished episodes" in result.warnings[0]


def test_cuts_that_depend_on_what_happened():
    assert doubted(
        exported(lambda rng, waits: 3 - waits * rng.integers(2, size=len(waits))), "predicts where they stop"
    )


def test_a_log_that_never_shows_an_end():
    assert doubted(exported(lambda rng, waits: 2 + 0 * waits), "--time-limit 2")
    result = exported(lambda rng, waits: 2 + 0 * waits, time_limit=2)
    assert (result.value, result.verdict) == (pytest.approx(0, abs=0.01), "worse")


def test_networks_are_fitted_on_the_chosen_device(monkeypatch):
    def refuse(name):
        raise dropac.DropacError(f"asked for {name}")

    monkeypatch.setattr("dropac.ope.networks.find_device", refuse)
    for log in (dosing(), replace(dosing(), log_propensities=None)):
        with pytest.raises(dropac.DropacError, match="asked for cuda"):
            evaluate(log, "uniform", device="cuda")


def trial(assign=lambda x, rng: rng.integers(2, size=len(x)), **changes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 4))
    return {"obs": x, "action": 1 * assign(x, rng), "reward": rng.normal(10, 2, 2000).round(2)} | changes


def of_trial(table, policy="constant:1", **options):
    log = dropac.read_log(table, **{"one_step": True, "propensity": "uniform"} | options)
    return evaluate(log, policy, outcome_model="linear", assume_no_confounding=True)


@pytest.mark.parametrize(
    ("assign", "cause"),
    [
        (lambda x, rng: x[:, 2] > 0, "the column 'obs_2' predicts"),
        (lambda x, rng: rng.random(len(x)) < np.where(x[:, 2] > 0, 0.7, 0.3), "the column 'obs_2' predicts"),
        (lambda x, rng: x[:, 0] * x[:, 1] > 0, "the observations predict"),
    ],
)
def test_a_stated_trial_in_which_the_observations_predict_the_action(assign, cause):
    log = dropac.read_log(trial(assign), one_step=True, propensity="uniform")
    assert cause in dependence_fault(log, None)


def test_such_a_trial_is_not_reliable_and_a_true_one_is():
    assert doubted(of_trial(trial(lambda x, rng: x[:, 2] > 0)), "predicts the action")
    assert of_trial(trial()).reliable


def test_a_dose_that_an_observation_set_is_not_uniform():
    for assign, is_false in ((lambda x, rng: norm.cdf(x[:, 0]), True), (lambda x, rng: rng.random(len(x)), False)):
        assert bool(dependence_fault(dropac.read_log(trial(assign), one_step=True, propensity=1), None)) == is_false


@pytest.mark.parametrize("rows", [50, 1200])
@pytest.mark.parametrize("column", ["reward", "cost"])
def test_marks_are_found_before_costs_are_subtracted(column, rows):
    table = trial(cost=np.linspace(0, 1, 2000) / 3)
    table[column][:rows] = -9999
    result = of_trial(table, cost="cost", action_cost={1: 0.7})
    assert doubted(result, f"The {column} is -9999 in {rows:,} rows")


@pytest.mark.parametrize(
    ("amounts", "marks"),
    [
        ([0, 800, 5000, -9999], 1),
        ([1, 2, -999, -9999], 2),
        ([0, 999], 0),
        ([499, 999, 1999], 0),
        ([-400, -300, 5, -999], 0),
    ],
)
def test_nines_are_marks_only_far_from_the_rest(amounts, marks):
    assert missing_marks(np.array(amounts, float)).sum() == marks


def test_a_large_offset_leaves_the_difference_as_it_is():
    table = trial()
    plain, shifted = (of_trial(table | {"reward": table["reward"] + offset}) for offset in (0, 1e9))
    assert shifted.difference_interval == pytest.approx(plain.difference_interval, abs=0.005)


def test_a_few_gaps_or_flags_are_no_imbalance_but_many_are():
    for rows, is_imbalance in ((5, False), (200, True)):
        is_odd = np.arange(2000) < rows
        table = trial()
        table["obs"] = np.column_stack([np.where(is_odd, np.nan, table["obs"][:, 0]), is_odd])
        weights = Weights(dropac.read_log(table, one_step=True), np.where(is_odd, np.log(10), 0), 1)
        assert [each.after > 0.25 for each in balance(weights, np.zeros(2000))] == [is_imbalance] * 2
