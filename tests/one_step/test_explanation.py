import json

import numpy as np
import pandas as pd
import pytest
from probes import TINY

import dropac
from dropac.one_step.rule import fit_rule, rounded_between, rule_actions


def customers(rows=1200):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "Income EUR": np.where(rng.random(rows) < 0.2, np.nan, 1000 * rng.integers(20, 60, rows)),
            "Region": rng.choice(["North", "South", "East"], rows),
            "Joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(60, size=rows), "D"),
            "action": rng.choice(["call", "mail"], rows),
            "reward": 0,
        }
    )


def read(table, **options):
    return dropac.read_log(table, obs=list(table)[:3], one_step=True, propensity="uniform", **options)


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (lambda t: t["Income EUR"] > 40_000, {"Income EUR > 40,000", "(Income EUR ≤ 40,000 or missing)"}),
        (lambda t: t["Income EUR"].isna(), {"Income EUR is missing", "Income EUR is not missing"}),
        (lambda t: t["Income EUR"].between(31_000, 50_000), {"30,000 < Income EUR ≤ 50,000"}),
        (lambda t: t.Region == "East", {"Region is East", "Region is not East"}),
        (lambda t: t.Joined > "2024-02-10", {"Joined > 2024-02-10"}),
        (lambda t: t.Joined.dt.day_of_week > 4, {"the weekday of Joined > Friday"}),
    ],
)
def test_a_rule_reads_in_the_tables_own_terms(wanted, words):
    table = customers()
    log, actions = read(table), wanted(table).to_numpy(int)
    rule = fit_rule(log, np.arange(len(log)), actions, 2)
    assert (rule_actions(rule, log.values, None, True) == actions).all()
    assert (np.sum([branch.rows(log.values) for branch in rule], 0) == 1).all()
    assert {condition.in_words(log) for branch in rule for condition in branch.conditions} >= words


def test_a_threshold_has_the_fewest_digits():
    pairs = [(0.1234, 0.31), (-0.2, 3), (1999.5, 2003), (0.1, 0.2), (7, 8)]
    assert [rounded_between(*np.float32(pair)) for pair in pairs] == [0.2, 0, 2000, 0.1, 7]


def test_shares_segments_and_rule_from_the_command_line(cli):
    table = customers()
    best = np.where((table.Region == "North") & (table["Income EUR"] > 30_000), "call", "mail")
    table["reward"] = 1 * (np.random.default_rng(1).random(len(table)) < np.where(table.action == best, 0.9, 0.1))
    table.to_csv("log.csv", index=False)
    dropac.EnergyAC.from_log(read(table), out="run").learn()
    found = json.loads(cli("explain run log.csv --json"))
    assert found["actions"]["call"] == pytest.approx(np.mean(best == "call"), abs=0.02)
    assert found["episodes"] == 1200 and found["rule"]["value"] == pytest.approx(0.9, abs=0.05)
    (call,) = [branch for branch in found["rule"]["branches"] if branch["action"] == "call"]
    assert set(call["conditions"]) == {"Region is North", "Income EUR > 30,000"}
    regions = [each for each in found["segments"] if each["column"] == "Region"]
    assert sum(each["share"] * each["value"] for each in regions) == pytest.approx(found["value"])
    assert all(each["difference_interval"][0] > 0.2 for each in regions) and len(regions) == 3
    assert ": call (" in cli("explain run log.csv") and "no policy" in cli.error("explain nothing log.csv")


def test_a_network_is_explained_on_the_episodes_that_it_never_saw():
    log = dropac.collect("uniform", "dropac.envs.exact:dropac/Bandit-v0", episodes=300)
    found = dropac.explain(dropac.EnergyAC.from_log(log, **TINY), log)
    assert found.episodes == 60 and sum(found.actions.values()) == pytest.approx(1)
    assert max(len(branch.conditions) for branch in found.rule.branches) <= 3


def test_a_rule_keeps_to_the_open_actions():
    table = customers(400).assign(can_mail=1)
    table["can_call"] = 1 * ((table.action == "call") | (table.index % 2 == 0))
    log = read(table.assign(reward=1 * (table.action == "call")), available="can_*")
    found = dropac.explain(dropac.EnergyAC.from_log(log).learn(), log)
    assert found.actions["call"] == table.can_call.mean() and found.rule.agreement == 1
    assert [(each.conditions, each.action, each.if_closed) for each in found.rule.branches] == [([], "call", ["mail"])]
