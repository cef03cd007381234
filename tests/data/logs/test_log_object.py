"""What a `Log` and its schema do, and how a log is written."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dropac.data.logs.fingerprints import episode_fingerprints
from dropac.data.logs.read import read_log
from dropac.data.logs.write import write_log
from dropac.errors import InputError
from dropac.inference.fields import Column, LogSchema

ARRAYS = [
    "observations",
    "actions",
    "rewards",
    "terminated",
    "truncated",
    "next_observations",
    "has_next",
    "log_propensities",
    "starts",
    "episode_ids",
    "unfinished",
]
AWKWARD = ["=1+1", "-", "@x", "007", "true", "'=quoted", "'tis", 'a,"b";c', "é"]


def shop(**changes):
    columns = {
        "episode": ["a", "a", "b", "c"],
        "age": [30, 31, 40, 50],
        "town": ["Oslo", "Rome", "Oslo", "Bern"],
        "action": ["mail", "call", "mail", "wait"],
        "reward": [1, 2, 0, 4],
    }
    return columns | changes


def read_shop(columns, obs=("age", "town")):
    return read_log(columns, obs=obs, ends="terminated")


def test_returns_and_selection():
    log = read_shop(shop())
    assert log.returns(0.5).tolist() == [2, 0, 4]
    chosen = log.select([2, 0])
    assert (chosen.rewards.tolist(), chosen.starts.tolist()) == ([4, 1, 2], [0, 1, 3])
    assert chosen.episode_ids.tolist() == ["c", "a"]
    assert log.select([False, True, False]).rewards.tolist() == [0]
    assert log.select([]).returns(1).size == episode_fingerprints(log.select([])).size == 0
    assert read_log(log) is log
    with pytest.raises(InputError, match="read already"):
        read_log(log, ends="truncated")


def test_fingerprints_depend_on_an_episodes_contents_alone():
    prints = episode_fingerprints(read_shop(shop()))
    fewer = {name: cells[:3] for name, cells in shop(episode=[9, 9, 2, 0]).items()}
    assert episode_fingerprints(read_shop(fewer, obs=("town", "age"))).tolist() == [prints[1], prints[0]]
    for change in (
        {"age": [31, 30, 40, 50]},
        {"reward": [1, 3, 0, 4]},
        {"action": ["call"] * 2 + ["mail", "wait"]},
    ):
        assert (episode_fingerprints(read_shop(shop(**change))) == prints).tolist() == [False, True, True]


def test_fingerprints_stay_what_saved_policies_hold():
    assert episode_fingerprints(read_shop(shop()))[0] == 3135583656557601609


def test_a_later_log_is_matched_by_name():
    trained = read_shop(shop())
    later = {
        "episode": [0, 1],
        "Town": ["rome", "Kyiv"],
        "x": [0, 0],
        "obs_age": [7, 8],
        "action": ["wait", "mail"],
    }
    matched = read_shop(later | {"reward": [0, 0]}, obs="*").matched_to(trained.schema)
    assert matched.observations.tolist() == matched.next_observations.tolist() == [[7, 0, 0, 1], [8, 0, 0, 0]]
    assert matched.actions.tolist() == [2, 1]
    assert "'Kyiv'" in matched.notes[-1]


def test_continuous_actions_are_matched_by_name():
    log = read_log({"obs": [0], "action_y": [0.5], "action_x": [1.5], "reward": [0]}, one_step=True)
    wanted = replace(log.schema, action_columns=("action_x", "action_y"))
    assert log.matched_to(wanted).actions.tolist() == [[1.5, 0.5]]
    with pytest.raises(InputError, match="action columns are action_0"):
        log.matched_to(replace(wanted, action_columns=("action_0",)))


@pytest.mark.parametrize(
    ("changes", "obs", "message"),
    [
        ({}, ["age"], "column 'town', which is missing"),
        ({"action": ["fax"] * 4}, ["age", "town"], "action 'fax'"),
        ({"action": [0.5] * 4}, ["age", "town"], "--actions discrete"),
        ({"age": ["old"] * 4}, ["age", "town"], "numbers in column 'age'"),
    ],
)
def test_a_log_that_does_not_match_is_refused(changes, obs, message):
    with pytest.raises(InputError, match=message):
        read_shop(shop(**changes), obs).matched_to(read_shop(shop()).schema)


def test_a_schema_encodes_cells_and_survives_json():
    age, size = Column("age"), Column("size", ("1", "xl"))
    schema = LogSchema((age, size), action_labels=(3, 5))
    assert LogSchema.from_json(json.loads(json.dumps(schema.to_json()))) == schema
    assert size.encode("XL") == 1
    assert size.encode([1.0, 2.0]).tolist() == [0, -1]
    assert np.isnan(age.encode(None))
    with pytest.raises(InputError, match="'age' holds an infinite"):
        age.encode(np.inf)


def awkward_log(actions):
    rng, rows = np.random.default_rng(0), len(AWKWARD)
    numbers = rng.normal(size=rows) * 10.0 ** rng.integers(-30, 30, rows)
    texts = np.array(AWKWARD, dtype=object)
    given = np.arange(rows) != rows - 1
    columns = {
        "episode": np.repeat(["=a", "b", "c"], 3),
        "obs_0": np.float32([7.038531e-26, *numbers[1:]]),
        "obs_word": texts,
        "next_obs_0": np.where(given, numbers, np.nan),
        "next_obs_word": np.where(given, texts[::-1], None),
        "action": texts if actions == "text" else np.full((rows, 1), 2.0),
        "reward": numbers / 3,
        "action_prob": rng.random(rows),
        "terminated": np.arange(rows) == 2,
    }
    return read_log(columns, categorical=["obs_word", "action"])


@pytest.mark.parametrize("actions", ["text", "continuous"])
@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "tsv.gz", "jsonl.zst", "csv.xz"])
def test_a_written_log_reads_back_exactly(tmp_path, suffix, actions):
    log = awkward_log(actions)
    write_log(log, tmp_path / f"it's [1].{suffix}")
    [path] = tmp_path.iterdir()
    again = read_log(path)
    assert again.schema == log.schema
    for name in ARRAYS:
        np.testing.assert_array_equal(getattr(again, name), getattr(log, name), strict=True)
    assert episode_fingerprints(again).tolist() == episode_fingerprints(log).tolist()


def test_text_in_a_written_csv_is_never_a_formula(tmp_path):
    write_log(awkward_log("text"), tmp_path / "log.csv")
    cells = (tmp_path / "log.csv").read_text().replace("\n", ",").replace('"', "").split(",")
    assert {"'=1+1", "'=a", "'@x", "'-", "'007"} <= set(cells)
    assert not any(cell.startswith(("=", "@")) for cell in cells)


def test_other_names_and_repeated_episodes_are_written_in_the_standard_form(tmp_path):
    log = read_shop(shop()).select([0, 0])
    write_log(log, tmp_path / "log.csv")
    header = (tmp_path / "log.csv").read_text().splitlines()[0]
    assert header == "episode,step,obs_age,obs_town,action,reward,terminated,truncated"
    assert episode_fingerprints(read_log(tmp_path / "log.csv")).tolist() == episode_fingerprints(log).tolist()


@pytest.mark.parametrize(("name", "message"), [("old.csv", "already exists"), ("new.npz", "End its name")])
def test_a_refused_write_changes_nothing(tmp_path, name, message):
    (tmp_path / "old.csv").write_text("kept")
    with pytest.raises(InputError, match=message):
        write_log(read_shop(shop()), tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_parquet_keeps_what_no_row_shows(tmp_path):
    chosen = read_shop(shop()).select([0])
    write_log(chosen, tmp_path / "discrete.parquet")
    again = read_log(tmp_path / "discrete.parquet")
    assert again.schema.action_labels == ("call", "mail", "wait")
    assert again.schema.observation_columns[1].categories == ("Bern", "Oslo", "Rome")
    assert (again.actions.tolist(), again.values.tolist()) == ([1, 0], [[30, 1], [31, 2]])

    bounded = replace(read_shop(shop(action=[0.5] * 4)), action_bounds=(np.array([-2.0]), np.array([3.0])))
    write_log(bounded, tmp_path / "continuous.parquet")
    assert np.array(read_log(tmp_path / "continuous.parquet").action_bounds).tolist() == [[-2], [3]]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_unfinished_episodes_and_large_numbers_survive_writing(tmp_path, suffix):
    columns = shop(episode=[0, 1, 2, 3], age=1e9 + np.arange(4), terminated=[1, 0, 0, 0], truncated=[0, 1, 0, 0])
    write_log(read_log(columns, obs="age"), tmp_path / f"log.{suffix}")
    again = read_log(tmp_path / f"log.{suffix}")
    assert again.unfinished.tolist() == [False, False, True, True]
    assert (again.values.ravel() - 1e9).tolist() == [0, 1, 2, 3]


def test_a_feature_that_is_named_like_a_next_observation_survives_writing(tmp_path):
    write_log(read_shop(shop(next_town=["Rome"] * 4), ["age", "town", "next_town"]), tmp_path / "log.csv")
    names = [column.name for column in read_log(tmp_path / "log.csv").schema.observation_columns]
    assert names == ["obs_age", "obs_town", "obs_next_town"]
