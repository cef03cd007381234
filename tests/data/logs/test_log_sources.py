"""JSON, Parquet, archives, data frames, D4RL and Minari."""

import json
import sys
import tracemalloc
import uuid
import zipfile
from decimal import Decimal

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from minari.data_collector import EpisodeBuffer

from dropac.data.logs.read import read_log
from dropac.data.logs.table import MAX_ROWS
from dropac.errors import InputError

RECORDS = [
    {"id": "b", "t": 1, "state": {"pos": [3, 4.5], 'it\'s "x"': "on"}, "choice": {"up": 1}, "reward": 3},
    {"id": "a", "t": 0, "state": {"pos": [0, 0], 'it\'s "x"': "off"}, "choice": {"down": 1}, "reward": 1},
    {"id": "b", "t": 0, "state": {"pos": [1, 2], 'it\'s "x"': "on"}, "choice": {"up": 1}, "reward": 2.5},
]
NESTED = {"columns": {"episode": "id", "step": "t", "action": "choice"}, "obs": "state.*", "time_limit": 2}
LINES = "".join(f"{json.dumps(record)}\n\n" for record in RECORDS)


def nested_source(kind, folder):
    path = folder / f"log.{kind}"
    if kind == "frame":
        return pd.DataFrame(RECORDS).set_index(["id", "t"])
    if kind == "polars":
        return pl.DataFrame(RECORDS, strict=False)
    if kind == "arrow":
        return pa.Table.from_pylist(RECORDS)
    if kind == "parquet":
        choices = pa.array([record["choice"] for record in RECORDS], pa.map_(pa.string(), pa.int8()))
        pq.write_table(pa.Table.from_pylist(RECORDS).set_column(3, "choice", choices), path)
    else:
        path.write_text(LINES.replace("2.5", '"2.5"') if kind == "jsonl" else json.dumps(RECORDS, indent=1))
    return path


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "frame", "polars", "arrow"])
def test_nested_fields_and_sparse_one_hot_actions(kind, tmp_path):
    log = read_log(nested_source(kind, tmp_path), **NESTED)
    values = log.schema.cells(log.values)
    assert values["state_pos_1"].tolist() == [0, 2, 4.5]
    assert values['state_it\'s_"x"'].tolist() == ["off", "on", "on"]
    assert (log.schema.action_labels, log.actions.tolist()) == (("down", "up"), [0, 1, 1])
    assert (log.episode_ids.tolist(), log.returns(1).tolist()) == (["a", "b"], [1, 5.5])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 2]", "[1]", "Row 5, column 'state_pos_1', is empty. Its list is shorter"),
        ("2.5", '"high"', "Row 5, column 'reward', holds 'high'"),
        ("2.5}", "2.5", "Row 5, character"),
        ("2.5}", '2.5, "reward": 1}', "Row 5 has two fields"),
        ("2.5}", "2.5}\n7", "Row 6 holds '7'"),
        ('{"down": 1}', '{"down": 1, "up": 1}', "Row 3, columns .* not a one-hot action"),
    ],
)
def test_bad_json_is_refused_with_its_line(tmp_path, old, new, message):
    (tmp_path / "log.jsonl").write_text(LINES.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_log(tmp_path / "log.jsonl", **NESTED)


def test_a_data_frame_with_a_missing_action_is_refused():
    frame = pd.DataFrame({"action": pd.array(["a", None], "string"), "obs_0": [0, 1], "reward": [0, 1]})
    with pytest.raises(InputError, match=r"Row 1 .*'action', is empty"):
        read_log(frame, one_step=True)


def write_json_lines(folder, records):
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "log.jsonl"


def test_json_text_stays_as_written(tmp_path):
    records = [{"obs_0": "10115", "action": "09:30", "reward": 1}, {"obs_0": "80331", "action": "14:00", "reward": 0}]
    schema = read_log(write_json_lines(tmp_path, records), one_step=True).schema
    assert (schema.feature_names, schema.action_labels) == (("obs_0=10115", "obs_0=80331"), ("09:30", "14:00"))


def test_json_that_quotes_all_its_numbers_holds_numbers(tmp_path):
    records = [{"obs_0": "31", "action": "1", "reward": "0.5", "loss": float("nan")}]
    log = read_log(write_json_lines(tmp_path, records), one_step=True)
    assert (log.observations.tolist(), log.rewards.tolist()) == ([[31]], [0.5])


def test_a_json_array_may_be_laid_out_in_any_way(tmp_path):
    (tmp_path / "log.json").write_text("[" + "\n,\n".join(map(json.dumps, RECORDS)) + "]")
    assert read_log(tmp_path / "log.json", **NESTED).rewards.tolist() == [1, 2.5, 3]


def test_unused_json_fields_whose_keys_differ_by_row_take_little_memory(tmp_path):
    records = [{"obs_0": 0, "action": 0, "reward": 1, "info": {f"k{row}": row}} for row in range(12_000)]
    path = write_json_lines(tmp_path, records)
    tracemalloc.start()
    log = read_log(path, one_step=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert log.notes == ("Unused columns: info.",)
    assert peak < 20e6


@pytest.mark.parametrize("kind", ["pandas", "parquet", "polars"])
def test_a_categorical_of_numbers_holds_categories(tmp_path, kind):
    source = pd.DataFrame({"obs_0": pd.Categorical([10115, 80331, 10115]), "action": [0, 1, 0], "reward": 1})
    if kind == "parquet":
        source.to_parquet(source := tmp_path / "log.parquet")
    elif kind == "polars":
        source = pl.from_pandas(source.astype({"obs_0": str})).cast({"obs_0": pl.Categorical})
    log = read_log(source, one_step=True)
    assert (log.schema.feature_names, log.values.ravel().tolist()) == (("obs_0=10115", "obs_0=80331"), [0, 1, 0])


def test_a_json_field_that_is_always_null_is_an_empty_column(tmp_path):
    path = write_json_lines(tmp_path, [{"obs": [1, None], "action": 0, "reward": 1}])
    np.testing.assert_equal(read_log(path, one_step=True).values, [[1, np.nan]])


def test_the_types_of_a_database_export(tmp_path):
    ids = [uuid.UUID(int=2**127 + number) for number in (1, 1, 2)]
    columns = {
        "episode": pa.array([each.bytes for each in ids], pa.uuid()),
        "step": pa.array([86_400, 5, 7], pa.timestamp("s", "Europe/Oslo")),
        "obs": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "action": pa.array(["b", "a", "b"]).dictionary_encode(),
        "reward": [Decimal("0.10"), Decimal("2.35"), Decimal("3.00")],
    }
    pq.write_table(pa.table(columns), tmp_path / "log.parquet", row_group_size=2)
    log = read_log(tmp_path / "log.parquet", ends="terminated")
    assert log.episode_ids.tolist() == [str(ids[0]), str(ids[2])]
    assert (log.rewards.tolist(), log.actions.tolist()) == ([2.35, 0.1, 3], [0, 1, 1])
    assert log.values.tolist() == [[3, 4], [1, 2], [5, 6]]


D4RL = {
    "observations": np.arange(10, dtype=np.float32).reshape(5, 2),
    "actions": np.linspace(-1, 1, 5)[:, None],
    "rewards": np.ones((5, 1)),
    "terminals": np.array([0, 1, 0, 0, 0], bool),
}


@pytest.mark.parametrize("optional", [False, True])
def test_d4rl_with_and_without_its_optional_arrays(tmp_path, optional):
    extra = {"timeouts": np.arange(5) == 2, "next_observations": D4RL["observations"] + 2} if optional else {}
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(D4RL | extra | {"metadata/algorithm": "SAC", "metadata/bias": np.zeros(256)})
    log = read_log(tmp_path / "log.hdf5")
    assert log.lengths.tolist() == ([2, 1, 2] if optional else [2, 3])
    assert (log.truncated[-1], log.has_next[-1]) == (True, optional)
    assert log.notes[-1] == "Unused columns: metadata_algorithm, metadata_bias."


def test_the_file_of_a_tianshou_buffer_is_refused_even_with_its_columns_named(tmp_path):
    with h5py.File(tmp_path / "buffer.hdf5", "w") as file:
        file.attrs["maxsize"] = 5
        file.create_group("_meta").update(obs=np.zeros((5, 2)), act=np.zeros(5), rew=np.zeros(5))
    columns = {"obs": "_meta_obs", "action": "_meta_act", "reward": "_meta_rew"}
    with pytest.raises(InputError, match="Tianshou replay buffer"):
        read_log(tmp_path / "buffer.hdf5", columns=columns, one_step=True)


@pytest.mark.parametrize("unit", ["ms", "ns"])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_a_duration_is_its_seconds_in_any_unit(convert, unit):
    spans = pd.to_timedelta([1.5, 120], unit="s").as_unit(unit)
    log = read_log(convert(pd.DataFrame({"obs_0": spans, "action": [0, 1], "reward": spans})), one_step=True)
    assert log.rewards.tolist() == log.values.ravel().tolist() == [1.5, 120]


def test_a_lazy_frame_is_refused():
    with pytest.raises(InputError, match="A LazyFrame is not a log"):
        read_log(pl.LazyFrame({"reward": [1]}))


def test_npz_is_read_and_never_unpickled(tmp_path):
    objects = np.array([{}] * 5)
    np.savez_compressed(tmp_path / "log.npz", **D4RL, infos=objects)
    assert read_log(tmp_path / "log.npz").observations.tolist() == D4RL["observations"].tolist()
    np.savez(tmp_path / "objects.npz", **D4RL | {"rewards": objects})
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        read_log(tmp_path / "objects.npz")


def test_an_archive_over_the_limit_is_refused_from_its_headers(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (MAX_ROWS + 1,)}
    with zipfile.ZipFile(tmp_path / "log.npz", "w") as archive:
        for name in D4RL:
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="limit of 50,000,000 rows"):
        read_log(tmp_path / "log.npz")


@pytest.mark.parametrize("name", ["a.parquet", "a.npz", "a.hdf5", "a.csv.gz", "a.csv.zst", "a.pkl", "a.json"])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name):
    (tmp_path / name).write_text("[something else")
    with pytest.raises(InputError, match=name):
        read_log(tmp_path / name)


@pytest.fixture
def save_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def save(action_space, actions, data_format="hdf5"):
        episodes = [
            EpisodeBuffer(
                id=index,
                observations={
                    "pos": np.arange(2.0 * steps + 2).reshape(-1, 2),
                    "gear": np.ones(steps + 1, int),
                },
                actions=np.array(actions[:steps]),
                rewards=[1.0 + index] * steps,
                terminations=[False] * (steps - 1) + [index == 0],
                truncations=[False] * (steps - 1) + [index == 1],
                infos={"p": [1.0] + [0.25] * steps},
            )
            for index, steps in enumerate([2, 3])
        ]
        space = gym.spaces.Dict(pos=gym.spaces.Box(0, 9, (2,), np.float64), gear=gym.spaces.Discrete(2))
        return minari.create_dataset_from_buffers(
            "toy/walk-v0",
            episodes,
            observation_space=space,
            action_space=action_space,
            data_format=data_format,
        )

    return save


@pytest.mark.filterwarnings("ignore::UserWarning")
class TestMinari:
    @pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
    def test_by_object_folder_and_id(self, save_minari, tmp_path, data_format):
        dataset = save_minari(gym.spaces.Box(0, 100, (1,)), np.float32([[0], [100], [7]]), data_format)
        for source in (dataset, tmp_path / "toy/walk-v0", "toy/walk-v0"):
            log = read_log(source, columns={"action_prob": "infos.p"})
            assert log.schema.cells(log.next_values)["obs_pos_0"].tolist() == [2, 4, 2, 4, 6]
            assert log.actions.ravel().tolist() == [0, 100, 0, 100, 7]
            assert (log.returns(1).tolist(), log.terminated.tolist()) == ([2, 6], [0, 1, 0, 0, 0])
            assert np.array(log.action_bounds).tolist() == [[0], [100]]
            assert log.log_propensities.tolist() == [np.log(0.25)] * 5

    def test_discrete_observations_are_categories(self, save_minari):
        log = read_log(save_minari(gym.spaces.Discrete(2), [0, 1, 0]))
        assert set(log.schema.feature_names) == {"obs_gear=0", "obs_gear=1", "obs_pos_0", "obs_pos_1"}
        assert log.schema.cells(log.next_values)["obs_gear"].tolist() == ["1"] * 5

    def test_actions_that_were_never_taken_keep_their_place(self, save_minari):
        log = read_log(save_minari(gym.spaces.Discrete(4, start=-1), [2, 0, 2]))
        assert (log.schema.action_labels, log.actions.tolist()) == ((-1, 0, 1, 2), [3, 1, 3, 1, 3])

    def test_the_environment_it_names_is_never_imported(self, save_minari, tmp_path, monkeypatch):
        save_minari(gym.spaces.Discrete(2), [0, 1, 0])
        (tmp_path / "named_by_file.py").write_text("")
        monkeypatch.syspath_prepend(tmp_path)
        path = tmp_path / "toy/walk-v0/data/metadata.json"
        metadata = json.loads(path.read_text())
        metadata["env_spec"] = gym.envs.registration.EnvSpec("Toy-v0", "named_by_file:Env").to_json()
        path.write_text(json.dumps(metadata))
        assert len(read_log("toy/walk-v0")) == 5
        del metadata["action_space"]
        path.write_text(json.dumps(metadata))
        with pytest.raises(InputError, match="does not state its spaces"):
            read_log("toy/walk-v0")
        assert "named_by_file" not in sys.modules

    def test_an_absent_dataset_is_not_downloaded(self, save_minari):
        with pytest.raises(InputError, match="nothing is downloaded"):
            read_log("toy/absent-v0")
