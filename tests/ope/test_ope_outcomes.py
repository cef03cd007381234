"""The outcome model of a one-step log, shrunk weights, and what is said about fitted propensities."""

import numpy as np
import pytest
from scipy.special import expit

import dropac
from dropac.errors import InputError
from dropac.ope import evaluate
from dropac.ope.outcomes import Outcomes
from dropac.ope.values import FitOptions


def trial(mean_reward, rows=1500, columns=4):
    rng = np.random.default_rng(0)
    states, action = rng.standard_normal((rows, columns)), rng.integers(2, size=rows)
    states[rng.random(rows) < 0.2, -1] = np.nan
    table = {"obs": states, "action": action, "reward": rng.normal(mean_reward(states, action), 0.3)}
    return dropac.read_log(table, one_step=True, propensity=0.5)


def steps(states, action):
    return 1e9 + np.sign(np.sin(5 * states[:, 0])) + action * np.isnan(states[:, -1])


def slopes(states, action):
    return states[:, :-1].sum(1) * (2 * action - 1) / 3


@pytest.mark.parametrize(("mean_reward", "columns", "name"), [(steps, 4, "trees"), (slopes, 30, "linear")])
def test_cross_validation_finds_the_model_that_suits(mean_reward, columns, name):
    log = trial(mean_reward, columns=columns)
    outcomes = Outcomes(log, FitOptions(0))
    truth = np.column_stack([mean_reward(log.values.astype(float), action) for action in (0, 1)])
    assert outcomes.name == name
    assert np.abs(outcomes.predictions() - truth).mean() < 0.25
    assert outcomes.scores(log.log_propensities).mean(0) == pytest.approx(truth.mean(0), abs=0.04)


def test_the_users_regressor_never_scores_a_row_that_it_saw():
    from sklearn.neighbors import KNeighborsRegressor

    log = trial(lambda states, action: action)
    errors = Outcomes(log, FitOptions(0), KNeighborsRegressor(1)).logged - log.rewards
    assert errors.std() > 0.4
    result = evaluate(log, "constant:1", outcome_model=KNeighborsRegressor())
    assert (result.q_model, result.value) == ("regressor", pytest.approx(1, abs=0.03))
    with pytest.raises(InputError, match="Give auto, trees, linear, network or a regressor"):
        evaluate(log, "uniform", outcome_model="forest")


def test_a_named_model_for_continuous_actions():
    price = np.random.default_rng(0).uniform(0, 10, 500)
    table = {"obs": np.zeros(500), "action": price, "reward": price * (8 - price), "action_prob": np.full(500, 0.1)}
    result = evaluate(dropac.read_log(table, one_step=True), "constant:4", outcome_model="linear")
    assert (result.q_model, result.value) == ("linear", pytest.approx(16, abs=0.1))


def test_the_model_is_corrected_for_what_a_rule_knows():
    rng = np.random.default_rng(0)
    right, action = rng.integers(4, size=(2, 2000))
    table = {"obs": rng.random(2000), "action": action, "reward": 1.0 * (action == right)}
    result = evaluate(dropac.read_log(table, one_step=True, propensity=0.25), right, outcome_model="linear")
    assert result.estimates["dm"].value > 0.97
    assert result.estimates["wdr"].interval[0] > 0.97


def rarely_explored(seed, gap):
    """In a fifth of the rows, action 1 has weight 20 and pays `gap` more. The given Q̂ knows nothing of the gap."""
    rng = np.random.default_rng(seed)
    rare = rng.random(2000) < 0.2
    chance = np.where(rare, 0.05, 0.9)
    action = rng.random(2000) < chance
    table = {"obs": rare, "action": 1 * action, "action_prob": np.where(action, chance, 1 - chance)}
    log = dropac.read_log(table | {"reward": rng.normal(gap * rare)}, one_step=True)
    return evaluate(log, "constant:1", q_function=lambda s, a: 0.0 * a)


def test_shrinking_large_weights_lowers_the_error_where_the_model_is_right():
    results = [rarely_explored(seed, 0) for seed in range(12)]
    shrunk, plain = (np.mean([each.estimates[name].value ** 2 for each in results]) for name in ("dros", "wdr"))
    assert shrunk < 0.85 * plain
    assert {each.estimator for each in results} >= {"dros"}


def test_a_wrong_model_is_not_trusted_with_the_large_weights():
    result = rarely_explored(0, 5)
    assert result.value == pytest.approx(result.estimates["wdr"].value, abs=0.1)
    assert result.interval[0] < 1 < result.interval[1]


def treated(effect, hidden_odds=1.0, rows=6000):
    """The old are treated more often. A hidden cause makes both the treatment and the reward likely."""
    rng = np.random.default_rng(0)
    old, hidden = rng.integers(2, size=(2, rows))
    action = rng.random(rows) < expit(2 * old - 1 + np.log(hidden_odds) * (2 * hidden - 1))
    reward = rng.random(rows) < 0.1 + 0.5 * hidden + effect * action
    table = {"obs_old": old, "obs_coin": rng.integers(2, size=rows), "action": 1 * action, "reward": 1.0 * reward}
    return evaluate(dropac.read_log(table, one_step=True), "constant:1", assume_no_confounding=True)


def test_weighting_balances_the_column_that_drove_the_action():
    old = next(each for each in treated(0.2).balance if "old" in each.column)
    assert old.before == pytest.approx(0.46, abs=0.04) and old.after < 0.02


def test_the_hidden_cause_that_would_undo_a_verdict():
    assert treated(0).hidden_cause == 1
    false = treated(0, hidden_odds=2)
    assert false.verdict == "better" and 1.3 < false.hidden_cause < 2
    # For no difference, the untreated would have to fail in 65% of cases if treated, where the treated fail in 35%.
    assert treated(0.3).hidden_cause == pytest.approx(0.65 / 0.35, abs=0.15)
