"""CSV files as people save them give one result; the rest are refused with their row and column."""

import bz2
import gzip
import lzma
import re

import duckdb
import numpy as np
import pyarrow
import pytest

from dropac.data.logs import limits
from dropac.data.logs.read import read_log
from dropac.errors import InputError

CLEAN = """\
episode,step,obs_0,obs_1,action,reward,terminated,truncated,action_prob
7,0,0.5,dark red,1,1.25,false,false,0.25
7,1,-1.5,blue,0,2,true,false,0.75
9,0,3,blue,1,-0.5,false,true,0.5
"""
HEADER, *ROWS = CLEAN.splitlines()


def joined(*lines):
    return "\n".join(lines) + "\n"


def quoted(text):
    return re.sub(r"[^,\n]+", r'"\g<0>"', text)


@pytest.fixture
def read(tmp_path):
    def read_text(content, name="log.csv", **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(path, **options)

    return read_text


def assert_is_the_clean_log(log):
    assert log.schema.feature_names == ("obs_0", "obs_1=blue", "obs_1=dark red")
    assert log.observations.tolist() == [[0.5, 0, 1], [-1.5, 1, 0], [3, 1, 0]]
    assert log.actions.tolist() == [1, 0, 1]
    assert log.rewards.tolist() == [1.25, 2, -0.5]
    assert (log.terminated.tolist(), log.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])
    assert log.episode_ids.tolist() == [7, 9]
    np.testing.assert_allclose(np.exp(log.log_propensities), [0.25, 0.75, 0.5])


FORMS = {
    "clean": CLEAN,
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": quoted(CLEAN).replace(".", ","),
    "letter case": joined(HEADER.upper(), *ROWS).replace("true", "TRUE").replace("false", "False"),
    "spaced names": CLEAN.replace("action_prob", "Action Prob"),
    "yes and no": CLEAN.replace("true", "yes").replace("false", "No"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": f"{HEADER}\r\n{ROWS[0]}\r{ROWS[1]}\n{ROWS[2]}",
    "empty rows": joined("", HEADER, "", ROWS[0], ",,,,,,,,", ROWS[1], "  ", ",,", ROWS[2], ""),
    "title": joined("Trial; week 3, reward", "", CLEAN),
    "title of two lines": joined('"Trial\nweek 3",,', CLEAN),
    "title with an inch mark": joined('Trial of the 5" screen', CLEAN),
    "name of two lines": CLEAN.replace("action_prob", '"action\nprob"'),
    "spaces": CLEAN.replace(",", ", ").replace("dark red", "dark\u00a0red"),
    "spaces before quotes": quoted(CLEAN).replace(",", ", "),
    "shuffled": joined(HEADER, *reversed(ROWS)),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_give_the_same_log(read, form):
    assert_is_the_clean_log(read(FORMS[form]))


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_read_unless_cut_short(read, suffix, module):
    packed = module.compress(CLEAN.encode())
    assert_is_the_clean_log(read(packed, f"log.csv.{suffix}"))
    with pytest.raises(InputError, match="cut short"):
        read(packed[:-12], f"log.csv.{suffix}")


def test_zstandard_is_read_unless_cut_short(read):
    packed = pyarrow.compress(FORMS["title"].replace("\n", "\r\n").encode("utf-8-sig"), "zstd", asbytes=True)
    assert_is_the_clean_log(read(packed, "log.csv.zst"))
    rows = "".join(f"{row},{row % 2},1\n" for row in range(60_000))
    packed = pyarrow.compress(f"obs_0,action,reward\n{rows}".encode(), "zstd", asbytes=True)
    with pytest.raises(InputError, match="cut short"):
        read(packed[:-500], "log.csv.zst", one_step=True)


@pytest.mark.parametrize("name", ["reward=9/log[1].csv", "it's *.CSV"])
def test_a_path_is_only_a_path(read, name):
    assert_is_the_clean_log(read(CLEAN, name))


def test_a_column_name_is_only_a_name(read):
    log = read(CLEAN.replace("obs_0", '"x""); select 1; --"'), obs=['x"); select 1; --'])
    assert log.observations.ravel().tolist() == [0.5, -1.5, 3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-1.5", "n/a", "Row 3, column 'obs_0', holds 'n/a'"),
        ("-1.5", "", "Row 3, column 'obs_0', is empty"),
        ("-1.5", "1e39", "Row 3, column 'obs_0', .* too large"),
        ("-1.5", "1_5", "Row 3, column 'obs_0', holds '1_5'"),
        ("-0.5", "NaN", "Row 4, column 'reward', holds 'NaN'"),
        ("-0.5", "inf", "Row 4, column 'reward', holds 'inf'"),
        ("-0.5", '"1,234"', "Row 4, column 'reward', holds '1,234'"),
        ("true,false", "maybe,false", "Row 3, column 'terminated', holds 'maybe'"),
        ("0.75", "0", "Row 3, column 'action_prob'"),
        ("0.75", "75", "Row 3, column 'action_prob', .* at most 1"),
        ("dark red", "Blue", "column 'obs_1', .* Other rows hold"),
        (",0.75", "", "Row 3 ends before column 'action_prob'"),
        ("0.75", "0,75", "Row 3 goes past the last column"),
        ("dark red", '"dark red', "Row 2 is not valid CSV"),
        ("9,0,3,", "\n\n9,0,x,", "Row 6, column 'obs_0'"),
        ("9,0,3,", f"{HEADER}\n9,0,3,", "Row 4, column 'reward', holds 'reward'"),
        ("obs_1", "Reward", "more than one column named 'reward'"),
        ("reward", "rewrd", "no column 'reward'. Did you mean 'rewrd'"),
        (CLEAN, HEADER, "no rows"),
        (CLEAN, "", "empty"),
        (CLEAN, joined(ROWS[0], HEADER, ROWS[1]), "Row 1 holds data"),
    ],
)
def test_faults_are_refused_with_their_place(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN.replace(old, new))


def test_other_encodings_are_refused(read):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(CLEAN.encode("utf-16"))


@pytest.mark.parametrize(("separator", "mark"), [(";", "."), ("\t", ",")])
def test_what_may_be_thousands_needs_the_decimal_mark_named(read, separator, mark):
    text = f"obs_0;action;reward\n1;0;1{mark}234\n2;1;5\n".replace(";", separator)
    with pytest.raises(InputError, match=r"Row 2, column 'reward'.*--decimal"):
        read(text, one_step=True)
    assert read(text, one_step=True, decimal=mark).rewards.tolist() == [1.234, 5]


@pytest.mark.parametrize("cell", ["12%", "$5", "1.5 kg", "2024-01-31", '"[1, 2]"'])
def test_numbers_in_disguise_do_not_become_categories(read, cell):
    with pytest.raises(InputError, match=r"Row 2, column 'obs_0'.*--categorical"):
        read(f"obs_0,action,reward\n{cell},0,1\n", one_step=True)


def test_a_late_decimal_is_not_rounded(read):
    log = read("obs_0\taction\treward\n" + "1\t0\t1\n" * 30_000 + "1\t0\t0,5\n", one_step=True)
    assert (len(log), log.rewards[-1]) == (30_001, 0.5)


def test_long_episode_ids_keep_every_digit(read):
    text = f"episode,obs_0,action,reward\n{2**60},1,0,1\n{2**60 + 1},1,0,1\n"
    assert read(text, ends="terminated").n_episodes == 2


def test_skipped_rows_and_unused_columns_are_noted(read):
    notes = read(FORMS["title"], obs=["obs_0"]).notes
    assert notes == ("Rows above the header, which is row 3, are not read.", "Unused columns: obs_1.")


def test_a_file_over_the_limit_is_refused_before_it_is_parsed(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    monkeypatch.delattr(duckdb.DuckDBPyConnection, "read_csv")
    with pytest.raises(InputError, match="limit of 2 rows"):
        read(CLEAN)
