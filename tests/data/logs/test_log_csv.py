"""CSV files as people save them give one result; the rest are refused with their row and column."""

import bz2
import gzip
import lzma
import re
import tempfile

import numpy as np
import pandas as pd
import pyarrow
import pytest

from dropac.data.logs import table, text_files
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
    "header as a comment": f"# {CLEAN}",
    "separators after the rows only": joined(HEADER, *(f"{row}," for row in ROWS)),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block_cells", [1, 1000])
def test_saved_forms_give_the_same_log(read, monkeypatch, form, block_cells):
    monkeypatch.setattr(text_files, "_CSV_BLOCK_CELLS", block_cells)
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
        ("-1.5", "low", "Row 3, column 'obs_0', holds 'low'"),
        ("-0.5", "n/a", "Row 4, column 'reward', holds 'n/a'"),
        ("-0.5", "", "Row 4, column 'reward', is empty"),
        ("blue,0", "blue,", "Row 3, column 'action', is empty"),
        ("blue,0", "blue,NA", "Row 3, column 'action', holds 'NA'"),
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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_read_once_it_is_named(read, encoding):
    content = CLEAN.replace("blue", "café €").encode(encoding)
    with pytest.raises(InputError, match="--encoding"):
        read(content)
    assert read(content, encoding=encoding).schema.observation_columns[1].categories == ("café €", "dark red")


@pytest.mark.parametrize(("separator", "mark"), [(";", "."), ("\t", ",")])
def test_what_may_be_thousands_needs_the_decimal_mark_named(read, separator, mark):
    text = f"obs_0;action;reward\n1;0;1{mark}234\n2;1;5\n".replace(";", separator)
    with pytest.raises(InputError, match=r"Row 2, column 'reward'.*--decimal"):
        read(text, one_step=True)
    assert read(text, one_step=True, decimal=mark).rewards.tolist() == [1.234, 5]


@pytest.mark.parametrize("cell", ["12%", "$5", "(0.5)", "1.5 kg", "2024-02-31", "tensor(0.14)", '"[1, ..., 2]"'])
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


def test_a_file_over_the_limit_is_refused_before_the_rest_is_parsed(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 2)
    monkeypatch.setattr(text_files, "_CSV_BLOCK_CELLS", 1)
    with pytest.raises(InputError, match="limit of 2 rows"):
        read(CLEAN + "a broken row\n")


@pytest.mark.parametrize("block_cells", [1, 4, 1000])
def test_line_breaks_in_quotes_lose_no_row_and_move_no_line_number(read, monkeypatch, block_cells):
    monkeypatch.setattr(text_files, "_CSV_BLOCK_CELLS", block_cells)
    text = 'obs_0,action,reward,remark\n1,0,1,ok\n2,0,2,"two\n9,9,9,lines"\n3,1,3,5" screen\n4,0,4,ok\n'
    assert read(text, one_step=True).rewards.tolist() == [1, 2, 3, 4]
    with pytest.raises(InputError, match="Row 6, column 'reward'"):
        read(text.replace("4,ok", "x,ok"), one_step=True)
    with pytest.raises(InputError, match="Row 6 is not valid CSV"):
        read(text.replace("4,ok", '4,"ok') + "5,0,5,ok\n", one_step=True)


@pytest.mark.parametrize("separator", [",", " "])
def test_the_file_that_numpy_writes(tmp_path, separator):
    header = separator.join(["obs_0", "obs_1", "action", "reward"])
    np.savetxt(tmp_path / "log.txt", [[1, 2, 0.5, 3]], delimiter=separator, header=header)
    assert read_log(tmp_path / "log.txt", one_step=True).values.tolist() == [[1, 2]]


@pytest.mark.parametrize("vector", [list, tuple, np.array])
def test_vectors_that_pandas_writes_in_one_cell_are_columns(read, vector):
    rows = np.arange(60.0).reshape(2, 30).tolist()
    frame = pd.DataFrame({"obs": map(vector, rows), "action": map(vector, [[0.5, -1], [1e-9, 2]]), "reward": 1})
    log = read(frame.to_csv(), one_step=True)
    assert (log.values.tolist(), log.actions.tolist()) == (rows, [[0.5, -1], [1e-9, 2]])


def test_a_vector_of_another_length_is_refused_and_intervals_can_be_categories(read):
    text = 'obs,action,reward\n"[0,10]",0,1\n"(10,20]",0,1\n'
    assert read(text, one_step=True, categorical="obs").schema.feature_names == ("obs_0=(10,20]", "obs_0=[0,10]")
    for wrong in (text, text.replace("(10,20]", "[1,2,3]")):
        with pytest.raises(InputError, match=r"Row 3, column 'obs'.* list of 2 numbers"):
            read(wrong, one_step=True)


@pytest.mark.parametrize(
    "cells", [("1) $0 - $100", "2) $100 - $200"), ("false", "true", "unknown"), ("01234", "10115"), ("18-25", "<18")]
)
def test_labels_that_hold_digits_or_truth_words_are_categories(read, cells):
    log = read(joined("obs_0,action,reward", *(f"{cell},0,1" for cell in cells)), one_step=True)
    assert log.schema.observation_columns[0].categories == cells


def test_a_printed_tensor_is_not_an_action_label(read):
    with pytest.raises(InputError, match=r"Row 2, column 'action', holds 'tensor\(0.1429\)'.* printed as text"):
        read("obs_0,action,reward\n1,tensor(0.1429),0\n", one_step=True)


def test_leading_zeros_tell_episodes_apart(read):
    text = "episode,obs_0,action,reward\n007,1,0,1\n7,1,0,2\n"
    assert read(text, ends="terminated").episode_ids.tolist() == ["007", "7"]
    assert read(text.replace("\n7", "\n008"), ends="terminated").episode_ids.tolist() == [7, 8]


def test_thousands_of_columns_are_read(read):
    header = ",".join(f"obs_{index}" for index in range(5000))
    row = ",".join(map(str, range(5000)))
    assert read(joined(f"{header},action,reward", f"{row},0,1"), one_step=True).values.tolist() == [[*range(5000)]]


def test_reading_needs_no_temporary_folder(read, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no such folder")
    assert_is_the_clean_log(read(bz2.compress(CLEAN.encode()), "log.csv.bz2"))
