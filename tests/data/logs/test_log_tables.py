"""Business tables: gaps, dates, workbooks, costs, open actions, clusters, and what a policy remembers of them."""

import json
import shlex
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
import tyro

from dropac.cli.options import LogOptions
from dropac.data.logs.fingerprints import episode_fingerprints
from dropac.data.logs.log import Log
from dropac.data.logs.read import read_log
from dropac.data.logs.write import write_log
from dropac.errors import InputError
from dropac.inference.fields import LogSchema

SHOP = pd.DataFrame(
    {
        "Customer": ["a", "b", "a", "c"],
        "Age": [30.1, None, 50, 20],
        "Town": ["Oslo", None, "Rome", "Oslo"],
        "Joined": pd.to_datetime(["2024-01-31 09:30", "2024-02-01 00:00", None, "2024-03-03 00:00"]),
        "Can Call": [True, False, True, True],
        "Offer": ["call", "No E-Mail", "mail", "call"],
        "Postage": [0, 0, 1, 0],
        "Revenue": [10, 0, 5, 2.5],
    }
)
ROLES = {"columns": {"action": "offer", "reward": "revenue"}, "obs": ["age", "town", "joined"], "one_step": True}
TRIAL = ROLES | {"propensity": "uniform", "cluster": "customer", "available": "can_*", "cost": "postage"}
TRIAL |= {"action_cost": {"Call": 2}}


def assert_same(log, other):
    for name in ("values", "actions", "rewards", "log_propensities", "clusters", "available", "costs"):
        np.testing.assert_array_equal(getattr(log, name), getattr(other, name), name)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([None if pd.isna(cell) else cell for cell in row])
    book.save(path)
    return path


def shop_rows():
    return [list(SHOP), *SHOP.to_numpy().tolist()]


def shop_as(kind, folder):
    path = folder / f"shop.{kind}"
    if kind == "csv":
        SHOP.to_csv(path, index=False)
    elif kind == "parquet":
        SHOP.to_parquet(path)
    elif kind == "jsonl":
        SHOP.to_json(path, orient="records", lines=True, date_format="iso")
    elif kind == "xlsx":
        header, *rows = shop_rows()
        workbook(
            path, notes=[["Revenue"], ["is in euros"]], data=[["Spring", "2024"], [], header, rows[0], [], *rows[1:]]
        )
    else:
        polars = pl.from_pandas(SHOP)
        return {"pandas": SHOP, "nullable": SHOP.convert_dtypes(), "polars": polars, "arrow": polars.to_arrow()}[kind]
    return path


@pytest.mark.parametrize("kind", ["pandas", "nullable", "polars", "arrow", "csv", "parquet", "jsonl", "xlsx"])
def test_a_table_is_the_same_log_in_any_form(kind, tmp_path):
    log = read_log(shop_as(kind, tmp_path), **TRIAL)
    names = ("age", "town=", "town=Oslo", "town=Rome", "joined", "joined:weekday", "joined:month", "joined:hour")
    assert log.schema.feature_names == names
    np.testing.assert_allclose(log.values[0], [30.1, 1, 19753 + 9.5 / 24, 3, 1, 9])
    assert np.isnan(log.values).sum(1).tolist() == [0, 1, 4, 0]
    assert (log.rewards.tolist(), log.costs.tolist()) == ([8, 0, 4, 0.5], [2, 0, 1, 2])
    assert log.available.tolist() == [[1, 1, 1], [1, 0, 1], [1, 1, 1], [1, 1, 1]]
    assert np.exp(log.log_propensities) == pytest.approx([1 / 3, 1 / 2, 1 / 3, 1 / 3])
    assert log.select([3, 2, 0]).episode_clusters.tolist() == [1, 0, 0]
    named = pd.DataFrame(log.select([3, 1]).columns())
    pd.testing.assert_frame_equal(named, SHOP.iloc[[3, 1]].reset_index(drop=True), check_dtype=False, check_exact=True)
    assert [named[name].dtype.kind for name in ("Age", "Joined", "Can Call", "Postage")] == list("fMbi")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_written_table_reads_back_and_its_costs_are_subtracted_once(tmp_path, suffix):
    log = read_log(SHOP, **TRIAL)
    write_log(log, path := tmp_path / f"log.{suffix}")
    for again in (read_log(path), read_log(path, like=log.schema), Log.from_tree(log.to_tree())):
        assert_same(again, log)
        assert episode_fingerprints(again).tolist() == episode_fingerprints(log).tolist()


def read_cells(*cells, **options):
    ones = ["1"] * len(cells)
    return read_log({"obs_0": pd.array(cells, "string"), "action": ones, "reward": ones}, one_step=True, **options)


def test_words_for_a_gap_count_as_one_among_numbers_and_as_categories_among_words():
    assert np.isnan(read_cells("1.5", "NA", "n/a", "NULL", "#N/A", "?", "-", " ").values[1:]).all()
    assert read_cells("EU", "NA", "None", "").schema.observation_columns[0].categories == ("", "EU", "NA", "None")
    assert read_cells("none", "missing").schema.observation_columns[0].categories == ("missing", "none")
    assert read_cells("007", "", "12").schema.observation_columns[0].categories == ("", "007", "12")


def test_next_observations_may_have_gaps():
    columns = {"obs_0": [1, None, 3], "obs_1": list("abb"), "next_obs_0": [None, 3, 4], "next_obs_1": ["b", "b", None]}
    log = read_log(columns | {"action": [0] * 3, "reward": [0] * 3}, time_limit=3)
    np.testing.assert_equal(log.next_values, [[np.nan, 2], [3, 2], [4, 0]])
    assert (log.has_next.all(), log.doubts) == (True, ())


def test_the_order_of_day_and_month_is_proved_or_asked_for():
    assert read_cells("01/02/2024", "13/02/2024").values[:, 2].tolist() == [2, 2]
    assert read_cells("01/02/2024", "01/13/2024").values[:, 2].tolist() == [1, 1]
    assert read_cells("01/02/2024", dates="day-first").values[0, 2] == 2
    with pytest.raises(InputError, match=r"Row 1 .* '01/02/2024'.* --dates day-first"):
        read_cells("01/01/2024", "01/02/2024")
    with pytest.raises(InputError, match=r"Row 1 .* '01/13/2024'.* read day-first"):
        read_cells("13/01/2024", "01/13/2024")


def test_a_pattern_passes_over_ids_and_empty_columns():
    rows = np.arange(2000)
    columns = {"name": [f"n{row}" for row in rows], "blank": rows * np.nan, "age": rows % 7}
    log = read_log(columns | {"action": rows % 2, "reward": rows}, obs="*", one_step=True)
    assert log.schema.feature_names == ("age",)


def test_a_workbook_names_its_own_rows_and_asks_which_sheet(tmp_path):
    broken = shop_rows()
    broken[3][-1] = datetime(2024, 1, 1)
    path = workbook(tmp_path / "two.xlsx", March=shop_rows(), April=[[], *broken])
    with pytest.raises(InputError, match=r"'March' .* 'April' .* --sheet"):
        read_log(path, **ROLES)
    assert len(read_log(path, sheet="march", **ROLES)) == 4
    with pytest.raises(InputError, match="Row 5, column 'revenue'"):
        read_log(path, sheet="April", **ROLES)


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "shop.xlsx", data=shop_rows()))
    book["data"].merge_cells("C2:C3")
    book.save(path)
    assert read_log(path, **ROLES).columns(["Town"])["Town"].tolist() == ["Oslo", "Oslo", "Rome", "Oslo"]


def test_a_total_is_not_taken_for_a_row_with_gaps(tmp_path):
    rows = [*shop_rows(), [None] * 5 + ["Total", 1, 17.5]]
    pd.DataFrame(rows).to_csv(tmp_path / "shop.csv", header=False, index=False)
    for path in (tmp_path / "shop.csv", workbook(tmp_path / "shop.xlsx", data=rows)):
        with pytest.raises(InputError, match="Row 6, column 'offer', holds 'Total'"):
            read_log(path, **ROLES)


def test_spellings_of_one_category_are_merged_among_very_many():
    log = read_cells(*[f"job {number}" for number in range(1500)] * 2, "JOB 7")
    assert (log.schema.observation_columns[0].n_categories, log.values[-1]) == (1500, log.values[7])


def test_a_cost_alone_is_minimised():
    log = read_log(SHOP, columns={"action": "offer"}, cost="Revenue", obs=["age"], one_step=True)
    assert log.rewards.tolist() == [-10, 0, -5, -2.5]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"propensity": 0.5}, "each of 3 actions"),
        ({}, {"propensity": "even"}, "Give uniform, or a number"),
        ({}, {"action_cost": {"cal": 1}}, "Did you mean 'call'"),
        ({}, {"cluster": "patient"}, "no column 'patient'.* --cluster NAME"),
        ({"Can Call": False}, {}, "Row 0 .* took the action 'call'"),
        ({"can_phone": True}, {}, "cannot tell the action of can_phone"),
        ({"Postage": [0, None, 0, 0]}, {}, "Row 1 .*'postage', is empty"),
        ({"Customer": ["a", None, "b", "c"]}, {}, "Row 1 .*'customer', is empty"),
        ({}, {"one_step": False, "time_limit": 2}, "Row 1 .* began in another cluster"),
    ],
)
def test_conditions_that_cannot_hold_are_refused(changes, options, message):
    with pytest.raises(InputError, match=message):
        read_log(SHOP.assign(**changes), **TRIAL | options)


def test_a_stated_propensity_is_doubted_if_the_counts_contradict_it():
    rows = np.arange(900)
    columns = {"obs_0": rows, "reward": rows % 7}
    assert read_log(columns | {"action": rows % 3}, propensity="1/3", one_step=True).doubts == ()
    [doubt] = read_log(columns | {"action": rows % 3 // 2}, propensity="uniform", one_step=True).doubts
    assert "about 450 rows" in doubt


def test_a_policy_reads_a_later_log_as_its_own_unless_told_otherwise():
    log = read_log(SHOP, **TRIAL | {"obs": "*"})
    stored = LogSchema.from_json(json.loads(json.dumps(log.schema.to_json())))
    assert_same(read_log(SHOP.assign(later=1), like=stored), log)
    assert read_log(SHOP, like=stored, action_cost={"mail": 1}, cost="").rewards.tolist() == [10, 0, 4, 2.5]
    assert read_log(SHOP.assign(visit=1), like=stored, columns={"reward": "visit"}).costs is None
    assert read_log(SHOP.assign(action_prob=1), like=stored).log_propensities.tolist() == [0] * 4
    with pytest.raises(InputError, match=r"no column 'postage'.* policy remembers"):
        read_log(SHOP.drop(columns="Postage"), like=stored)


def test_columns_are_not_taken_from_a_table_that_has_changed(tmp_path):
    log = read_log(path := shop_as("csv", tmp_path), **ROLES)
    SHOP[::-1].to_csv(path, index=False)
    with pytest.raises(InputError, match="has changed"):
        log.columns(["Postage"])


def test_the_proposed_command_reads_the_table(tmp_path):
    SHOP.assign(Visit=1).to_csv(path := tmp_path / "my shop.csv")
    with pytest.raises(InputError, match="no column 'reward'") as refusal:
        LogOptions().read(path, False, arguments=["ope", str(path)])
    dropac, command, named, *flags = shlex.split(str(refusal.value).splitlines()[-1])
    assert (dropac, command, named) == ("dropac", "ope", str(path))
    log = tyro.cli(LogOptions, args=flags).read(path, False)
    assert log.schema.reading["found"] == {"reward": "revenue", "action": "offer", "cluster": "customer"}
    assert log.schema.reading["obs"] == ["age", "town", "joined", "can_call", "postage"]
