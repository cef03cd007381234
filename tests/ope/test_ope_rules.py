"""Rules as people have them, open actions, clusters, and the page."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import tyro

import dropac
from dropac.cli.ope import Ope
from dropac.errors import InputError
from dropac.ope import evaluate
from dropac.ope.episodes import folds


def mailing(rows=1200):
    """A call pays 1 to the old and a letter to the young, so `plan` is worth 1 and a single action about a half."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"Age": rng.choice([25, 70], rows), "town": rng.choice(["north", "south"], rows)})
    table["plan"] = np.where(table.Age > 50, "call", "letter")
    table["action"] = rng.choice(["call", "letter"], rows)
    return table.assign(reward=1.0 * (table.action == table.plan))


def read(table, **options):
    return dropac.read_log(table, **{"obs": ["Age", "town"], "one_step": True, "propensity": "uniform"} | options)


TABLE = mailing()
CHANCES = pd.DataFrame({"letter": 1.0 * (TABLE.plan == "letter"), "call": 1.0 * (TABLE.plan == "call")})
FORMS = {
    "column": "column:Plan",
    "series": TABLE.plan,
    "polars": pl.Series(TABLE.plan.tolist()),
    "array": TABLE.plan.to_numpy(),
    "list": TABLE.plan.tolist(),
    "probabilities": CHANCES[["call", "letter"]].to_numpy(),
    "named probabilities": CHANCES,
    "frame": lambda table: np.where(table["Age"] > table.Age.mean(), "call", "letter"),
    "parameters": lambda age, town: np.where(age > 50, "call", "letter"),
    "one parameter": lambda age: np.where(age > 50, "call", "letter"),
    "row": lambda row: "call" if row["Age"] > 50 else "letter",
    "cells": lambda age: "call" if age > 50 else "letter",
    "observations": lambda observations: np.where(observations[:, :1] > 50, [1, 0], [0, 1]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_one_rule_has_its_value(form):
    result = evaluate(read(TABLE), FORMS[form])
    assert (result.value, result.verdict) == (pytest.approx(1, abs=1e-3), "better")


def test_a_parameter_gets_its_own_column_and_not_the_only_observation():
    log = read(TABLE.assign(noise=TABLE.index % 2), obs="noise")
    assert evaluate(log, FORMS["one parameter"]).value == pytest.approx(1, abs=1e-3)


def test_a_constant_and_its_cost():
    free, costly = (evaluate(read(TABLE, action_cost=cost), "constant:call").value for cost in (None, {"call": 0.25}))
    assert (free, costly) == pytest.approx(((TABLE.Age > 50).mean(), free - 0.25), abs=1e-3)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("column:plann", "Did you mean 'plan'"),
        ("column:reward", "is an outcome"),
        ("constant:leter", "Did you mean 'letter'"),
        (TABLE.plan[:-1], "one entry for each row"),
        (TABLE.plan.where(TABLE.index != 6), "no action for row 7 "),
        (TABLE.Age / 100, "not indices, scores"),
        (lambda table: table["agee"], "KeyError: 'agee'"),
        (lambda table: table["reward"], "KeyError: 'reward'"),
        (lambda age, twon: age, "Did you mean 'town'"),
        (lambda agee: np.where(agee > 50, "call", "letter"), "parameter 'agee' names no column"),
    ],
)
def test_mistakes_in_a_rule(policy, words):
    with pytest.raises(InputError, match=words):
        evaluate(read(TABLE), policy)


def test_a_series_follows_the_table_when_the_log_is_sorted():
    table = TABLE.assign(episode=np.random.default_rng(0).permutation(len(TABLE)), step=0)
    log = read(table, one_step=False, ends="terminated")
    assert [each.value for each in evaluate(log, [table.plan, "column:plan"]).policies] == pytest.approx(
        [1, 1], abs=1e-3
    )
    with pytest.raises(InputError, match="which order"):
        evaluate(log, table.plan.to_numpy())


def test_a_pipeline_gets_gaps_and_exact_numbers():
    class Model:
        feature_names_in_ = ("town", "Age")

        def predict(self, frame):
            assert frame.town.isna().any() and set(frame.Age.dropna()) == {70.1}
            return np.where(frame.Age.isna(), "letter", "call")

    table = TABLE.assign(Age=np.where(TABLE.Age > 50, 70.1, np.nan), town=TABLE.town.where(TABLE.town == "north"))
    result = evaluate(read(table), Model())
    assert [result.value, result.estimates["mrdr"].value] == pytest.approx([1, 1], abs=1e-3)


def test_a_classifier_is_sampled_by_its_probabilities():
    from sklearn.dummy import DummyClassifier

    model = DummyClassifier().fit(TABLE[["Age"]], np.where(TABLE.index % 4, "call", "letter"))
    weights = np.exp(evaluate(read(TABLE), model, stochastic=True).log_weights)
    assert weights == pytest.approx(np.where(TABLE.action == "call", 1.5, 0.5))


def with_closed_calls():
    """In the south nobody can be called."""
    table = TABLE.assign(open_call=TABLE.town == "north", open_letter=True)
    table["action"] = table.action.where(table.open_call, "letter")
    return table.assign(reward=1.0 * (table.action == table.plan))


def test_closed_actions():
    table = with_closed_calls()
    log = read(table, available="open_*")
    first = np.argmax(~table.open_call) + 1
    for policy in ("constant:call", np.full((len(table), 2), 0.5)):
        with pytest.raises(InputError, match=f"'call' in row {first} of the data, where that action was not open"):
            evaluate(log, policy)
    assert evaluate(log, "uniform").value == pytest.approx(table.reward.mean())
    best = evaluate(log, lambda plan, open_call: np.where(open_call, plan, "letter"))
    assert (best.value, best.reliable) == (pytest.approx(0.75, abs=0.03), True)


def test_fitted_propensities_know_the_open_actions():
    table = with_closed_calls()
    result = evaluate(read(table, obs="Age", propensity=None, available="open_*"), "constant:letter")
    assert np.exp(result.log_weights[~table.open_call]) == pytest.approx(1, abs=0.02)


def shops(count, size=40):
    """Each shop takes one action throughout, and has luck of its own."""
    rng = np.random.default_rng(0)
    shop = np.arange(count * size) % count
    reward = rng.normal(size=count)[shop] + rng.normal(0, 0.3, len(shop))
    return pd.DataFrame(
        {"Age": 0, "town": "north", "shop": shop, "action": rng.integers(2, size=count)[shop], "reward": reward}
    )


def test_clusters_are_held_out_and_resampled_together():
    log = read(shops(100), cluster="shop")
    assert not any(set(log.clusters[fold.training]) & set(log.clusters[fold.scored]) for fold in folds(log, 5, 0))
    together, apart = (evaluate(each, "constant:1") for each in (log, replace(log, clusters=None)))
    assert together.reliable and np.ptp(together.interval) > 4 * np.ptp(apart.interval)
    assert evaluate(replace(log, log_propensities=None), "constant:1", assume_no_confounding=True).reliable
    assert "few clusters" in evaluate(read(shops(12), cluster="shop"), "constant:1").warnings[0]


def test_the_page(cli, capsys):
    def ope(line):
        tyro.cli(Ope, args=f"log.csv --one-step --obs Age --propensity 0.5 {line}".split()).run([])
        return capsys.readouterr().out

    TABLE.replace("call", "<script>call").to_csv("log.csv", index=False)
    assert json.loads(ope("--policy column:plan --report out/page.html --json"))["verdict"] == "better"
    page = (cli.folder / "out/page.html").read_text()
    assert "<h1>The rule in column “plan” is better than what was done.</h1>" in page
    assert "Always choosing “&lt;script&gt;call”" in page and "<script" not in page
    assert "beats the best single action" in page and "wdr" not in page.partition("<footer>")[0]
    ope("--policy constant:letter --policy uniform --report out/page.html")
    assert "is not clearly better or worse" in (cli.folder / "out/page.html").read_text()
    (cli.folder / "mine.html").write_text("<p>Mine</p>")
    with pytest.raises(InputError, match="already exists"):
        ope("--policy uniform --report mine.html")


def test_the_page_says_when_a_single_action_does_better(tmp_path):
    log = read(TABLE, action_cost={"call": 2})
    for policy, is_beaten in (("column:plan", True), ("constant:letter", False)):
        evaluate(log, policy, report=tmp_path / "page.html")
        assert ("single action" in (tmp_path / "page.html").read_text()) == is_beaten


def test_the_page_of_a_value_that_is_not_reliable(tmp_path):
    evaluate(read(with_closed_calls(), propensity=None, available="open_*"), "uniform", report=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "cannot be judged" in page and "Balance" in page and "was not open" in page


def by_parts(table):
    return pd.concat([pd.Series("call", table.index[table.Age > 50]), pd.Series("letter", table.index[table.Age < 50])])


SHUFFLED = TABLE.sample(frac=1, random_state=0)
NAMED = TABLE.set_axis([f"customer {row}" for row in TABLE.index])


@pytest.mark.parametrize(
    ("table", "policy"),
    [
        (TABLE, by_parts),
        (TABLE, by_parts(TABLE)),
        (TABLE, CHANCES.sort_values("call")),
        (TABLE, lambda table: table.groupby("town").plan.apply(lambda plans: plans)),
        (NAMED, by_parts(NAMED)),
        (SHUFFLED, by_parts),
        (SHUFFLED, by_parts(SHUFFLED)),
        (SHUFFLED, SHUFFLED.plan),
        (SHUFFLED, lambda table: SHUFFLED.plan),
    ],
)
def test_a_series_goes_by_its_index(table, policy):
    assert evaluate(read(table), policy).value == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("table", "policy"), [(SHUFFLED, pd.Series(SHUFFLED.plan.to_numpy())), (dict(TABLE), by_parts(TABLE))]
)
def test_an_index_that_could_mean_either_order_is_refused(table, policy):
    with pytest.raises(InputError, match="by index or by position"):
        evaluate(read(table), policy)


@pytest.mark.parametrize("reading", [{}, {"dtype": str, "keep_default_na": False}])
@pytest.mark.parametrize("labels", [("01234", "99999"), ("None", "gold"), ("TRUE", "FALSE"), (" a", " b"), ("1", "2")])
@pytest.mark.parametrize("imputes", [False, True])
def test_a_pipeline_gets_categories_as_it_was_fitted_on_them(tmp_path, labels, reading, imputes):
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeClassifier

    TABLE.assign(code=np.where(TABLE.Age > 50, *labels)).to_csv(tmp_path / "log.csv", index=False)
    theirs = pd.read_csv(tmp_path / "log.csv", **reading)[["town", "code"]]
    steps = [SimpleImputer(strategy="constant")] if imputes and theirs.code.dtype != bool else []
    encoder = make_column_transformer((make_pipeline(*steps, OneHotEncoder(handle_unknown="ignore")), ["code"]))
    for plan in (TABLE.plan, TABLE.plan.map({"call": "letter", "letter": "call"})):
        model = make_pipeline(encoder, DecisionTreeClassifier()).fit(theirs, plan)
        weights = evaluate(read(tmp_path / "log.csv", obs=["town", "code"]), model).log_weights
        assert np.array_equal(weights > 0, TABLE.action == plan)


def test_a_model_that_fails_is_reported_in_words():
    from sklearn.tree import DecisionTreeClassifier

    model = DecisionTreeClassifier().fit(TABLE[["Age"]].rename(columns={"Age": "town"}), TABLE.plan)
    with pytest.raises(InputError, match=r"The model failed.*could not convert"):
        evaluate(read(TABLE), model)


def test_one_answer_is_for_one_row():
    log = read(TABLE)
    assert evaluate(log, lambda row: "call").value == evaluate(log, "constant:call").value
    assert evaluate(log, lambda row: "call" if "Age" in row and row["Age"] > 50 else "letter").value > 0.999


def test_a_polars_table_gives_rules_a_polars_frame():
    table = pl.from_pandas(TABLE.assign(town=TABLE.town.where(TABLE.Age > 50), day="2024-01-31"))
    assert evaluate(read(table), lambda table: np.where(table["town"].is_null(), "letter", "call")).value > 0.999
