"""Long recordings with timestamps and gaps, and several files as one log."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dropac import ope, read_log, write_log
from dropac.data.logs.fingerprints import remember, seen_episodes
from dropac.errors import InputError

MINUTES = np.r_[0:130, 131:200, 500:801]


def plant(minutes=MINUTES, start="2024-02-01 22:00", **columns):
    """The observation is the minute, so a transition is right if it adds 1."""
    times = pd.Timestamp(start) + pd.to_timedelta(minutes, "min")
    base = {"Timestamp": times, "obs_0": minutes + 0.5, "action": minutes % 3, "reward": minutes % 7 / 4}
    return pd.DataFrame(base | columns)


def saved(frame, path):
    path.parent.mkdir(exist_ok=True)
    writers = {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".txt": lambda: frame.to_csv(path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
        ".parquet": lambda: frame.to_parquet(path, index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    }
    writers[path.suffix]()
    return path


def transitions(log):
    """Returns the minutes from which a transition starts."""
    assert ((log.next_values - log.values)[log.has_next, 0] == 1).all()
    return sorted((log.values[log.has_next, 0] - 0.5).tolist())


def followed(minutes):
    return [minute for minute in minutes if minute + 1 in set(minutes)]


JITTER = pd.to_timedelta(np.random.default_rng(0).uniform(-12, 12, len(MINUTES)), "s")
SPELLINGS = {
    "typed": lambda times: times,
    "jitter": lambda times: times + JITTER,
    "day first": lambda times: times.dt.strftime("%d/%m/%Y %H:%M"),
    "month first": lambda times: times.dt.strftime("%m/%d/%Y %I:%M:%S %p"),
    "seconds": lambda times: (times - pd.Timestamp(0)).dt.total_seconds(),
    "milliseconds": lambda times: (times - pd.Timestamp(0)).dt.total_seconds() * 1000,
    "zone": lambda times: times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_transition_crosses_a_gap_and_none_is_lost_at_a_cut(spelling, tmp_path):
    frame = plant()
    frame["Timestamp"] = SPELLINGS[spelling](frame["Timestamp"])
    log = read_log(saved(frame.sample(frac=1, random_state=0), tmp_path / "plant.csv"), obs="*")
    assert transitions(log) == followed(MINUTES)
    assert not log.terminated.any() and not log.doubts and log.values.shape[1] == 1
    assert log.lengths[log.unfinished].tolist() == [10, 9, 1] and set(log.lengths[~log.unfinished]) == {20}
    assert "no transition crosses: 2 (the longest is 5.0" in log.notes[0]


def test_a_day_and_a_time_of_day_in_two_columns():
    frame = plant()
    times = frame.pop("Timestamp").dt
    frame = frame.assign(Datum=times.strftime("%d.%m.%Y"), Zeit=times.strftime("%H:%M:%S"))
    for columns in ({}, {"time": "Zeit"}):
        log = read_log(frame, obs="*", columns=columns)
        assert transitions(log) == followed(MINUTES) and log.values.shape[1] == 1


@pytest.mark.parametrize(("zone", "lost"), [("%z", []), (" %Z", []), ("", range(60, 180))])
def test_clocks_that_go_back(zone, lost):
    frame = plant(np.arange(300), "2024-10-26 23:00Z")
    frame["Timestamp"] = frame["Timestamp"].dt.tz_convert("Europe/Berlin").dt.strftime(f"%Y-%m-%d %H:%M:%S{zone}")
    assert transitions(read_log(frame)) == followed([minute for minute in range(300) if minute not in lost])


def test_repeated_times_and_empty_rows():
    frame = plant(np.arange(100))
    frame.loc[70, ["action", "reward"]] = np.nan
    frame = pd.concat([frame, frame[10:12], frame[50:51].assign(obs_0=-1)])
    log = read_log(frame)
    assert transitions(log) == followed([minute for minute in range(100) if minute not in (50, 70)])
    assert log.columns(["obs_0"])["obs_0"].tolist() == log.values[:, 0].tolist()


def test_interleaved_units():
    both = pd.concat([plant(unit="A"), plant(unit="B", obs_0=MINUTES + 1000.5)]).sort_values("Timestamp")
    expected = followed([*MINUTES, *MINUTES + 1000])
    assert transitions(read_log(both)) == expected
    with pytest.raises(InputError, match="Spell each category in one way"):
        read_log(both.assign(unit=["a", *both["unit"][1:]]))
    both = both.rename(columns={"unit": "kiln"})
    with pytest.raises(InputError, match="--column episode=kiln"):
        read_log(both)
    assert transitions(read_log(both, columns={"episode": "kiln"})) == expected


def test_what_is_no_recording_is_not_taken_for_one():
    with pytest.raises(InputError, match="--one-step"):
        read_log(plant(np.random.default_rng(0).exponential(size=300).cumsum()))
    with pytest.raises(InputError, match="how its episodes end"):
        read_log(plant(episode=MINUTES // 10))
    assert "--column time=timestamp" in read_log(plant(), time_limit=50).doubts[0]
    assert transitions(read_log(plant(), time_limit=50, columns={"time": "timestamp"})) == followed(MINUTES)


def test_a_flag_ends_a_stretch_of_a_recording():
    log = read_log(plant(np.arange(60), terminated=np.arange(60) == 24), columns={"time": "timestamp"})
    assert log.lengths.tolist() == [20, 5, 20, 15] and np.flatnonzero(log.terminated).tolist() == [24]
    assert log.unfinished.tolist() == [False, False, False, True] and not log.has_next[24]


def test_the_proposed_command_keeps_the_time_out_of_the_observations():
    with pytest.raises(InputError) as error:
        read_log(plant().rename(columns={"obs_0": "level", "reward": "profit"}))
    assert error.value.keywords == {"columns": {"reward": "profit"}, "obs": ["level"]}


def test_a_recording_is_written_and_remembered(tmp_path):
    log = read_log(plant())
    write_log(log, tmp_path / "log.csv")
    again = read_log(tmp_path / "log.csv", like=log.schema)
    assert transitions(again) == transitions(log) and again.unfinished.sum() == 3
    assert read_log(plant(np.arange(50_000)), like=log.schema).lengths.max() == 20
    assert "every 300 s" in read_log(plant(MINUTES * 5), like=log.schema).doubts[0]


def test_short_pieces_do_not_lower_a_value():
    rng = np.random.default_rng(0)
    minutes = np.flatnonzero(rng.random(6000) > 0.05)
    actions = rng.integers(2, size=len(minutes))
    log = read_log(plant(minutes, obs_0=0, action=actions, reward=actions + 1.0), propensity="uniform")
    result = ope.evaluate(log, "uniform")
    assert log.returns().mean() < 20 and result.horizon == 20
    assert result.interval[0] < 30 < result.interval[1] and result.value == pytest.approx(30, abs=0.5)


@pytest.mark.parametrize(("first", "last"), [(1000, 3000), (993, 3000), (1507, 2500)])
def test_trained_rows_are_known_however_a_later_export_is_cut(first, last):
    old = read_log(plant(np.arange(1000, 2010)))
    trained = old.select(np.arange(old.n_episodes) % 5 < 2)
    new = read_log(plant(np.arange(first, last)), like=old.schema)
    seen = seen_episodes(new, [remember(trained, old)])
    shares_a_row = np.logical_or.reduceat(np.isin(new.values[:, 0], trained.values), new.starts[:-1])
    assert seen.episodes.tolist() == shares_a_row.tolist() and not seen.doubts


def test_files_of_a_recording_join_up_in_any_format(tmp_path):
    frame = plant()
    saved(frame[300:].rename(columns=str.upper).iloc[:, ::-1], tmp_path / "day1.txt")
    saved(frame[:110], tmp_path / "day2.parquet")
    saved(frame[100:250], tmp_path / "day3.csv")
    saved(frame[250:301], tmp_path / "day10.jsonl")
    saved(frame[:0], tmp_path / "day11.csv")
    whole = read_log(frame)
    for source in (tmp_path, f"{tmp_path}/day*", list(tmp_path.iterdir())):
        log = read_log(source)
        assert log.episode_ids.tolist() == whole.episode_ids.tolist() and transitions(log) == transitions(whole)
        assert log.rewards.tolist() == log.columns(["reward"])["reward"].tolist() == whole.rewards.tolist()


def test_a_file_for_each_unit():
    frames = [plant(), plant(obs_0=MINUTES + 1000.5)]
    with pytest.raises(InputError, match="--column episode=file"):
        read_log(frames)
    assert transitions(read_log(frames, columns={"episode": "file"})) == followed([*MINUTES, *MINUTES + 1000])


def episodes(count, first=0, without=()):
    rows = np.arange(count * 5)
    frame = plant(rows + first, episode=rows // 5, step=rows % 5, terminated=rows % 5 == 4)
    return frame.drop(columns=["Timestamp", *without])


@pytest.mark.parametrize("without", [(), ("step",), ("episode",), ("episode", "step")])
def test_episodes_are_neither_merged_nor_counted_twice(without):
    one, other = episodes(20, without=without), episodes(20, 100, without)
    for parts in ([one, other], [one[:63], one[40:], other, other[:50]], [one[40:], other, one[:63]]):
        log = read_log(parts)
        assert log.lengths.tolist() == [5] * 40 and sorted(log.values[:, 0]) == list(np.arange(200) + 0.5)
        assert len(transitions(log)) == 160 and not log.doubts


@pytest.mark.parametrize("without", [(), ("step",), ("episode",)])
def test_an_episode_goes_on_in_the_next_file(without):
    frame = episodes(20, without=without)
    assert read_log([frame[:42], frame[42:]]).lengths.tolist() == [5] * 20


def test_rows_that_are_equal_by_chance_all_count():
    rng = np.random.default_rng(0)
    coins = [pd.DataFrame(rng.integers(2, size=(300, 3)), columns=["obs_0", "action", "reward"]) for _ in range(3)]
    assert len(read_log(coins, one_step=True)) == 900
    assert len(read_log([each.assign(episode=range(300)) for each in coins], ends="terminated")) == 900
    assert len(read_log([coins[0][:200], coins[0][100:]], one_step=True)) == 300


def test_old_episodes_are_known_among_more_files():
    old = read_log(episodes(50))
    new = read_log([episodes(50, 1000), episodes(50), episodes(50, 2000)])
    seen = seen_episodes(new, [remember(old.select(range(40)), old)])
    assert np.flatnonzero(seen.episodes).tolist() == list(range(50, 90)) and not seen.doubts


def test_errors_name_the_file_and_its_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good = saved(episodes(20), Path("a.csv"))
    faults = {
        r"Row 4 of b\.csv, column 'reward'": episodes(1, 500).assign(reward=[1, 2, "x", 4, 5]),
        r"In b\.csv: There is no column 'action', which a\.csv has": episodes(1, 500, ["action"]),
        r"Row 2 of a\.csv and row 2 of b\.csv": episodes(20).replace({"obs_0": {0.5: 9.5}}),
    }
    for message, frame in faults.items():
        with pytest.raises(InputError, match=message):
            read_log([good, saved(frame, Path("b.csv"))])
    with pytest.raises(InputError, match="No log matches"):
        read_log("*.parquet")
