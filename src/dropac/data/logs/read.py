"""`read_log`: from any source to a checked log."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from dropac.data.logs.arrays import ArrayTable, frame_table, hdf5_table, npz_table
from dropac.data.logs.assemble import assemble
from dropac.data.logs.delimited import DelimitedTable
from dropac.data.logs.formats import file_format
from dropac.data.logs.log import Log
from dropac.data.logs.minari_data import find_minari_folder, read_minari_dataset, read_minari_folder
from dropac.data.logs.nested import JsonTable, parquet_table
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.plain_text import plain_text
from dropac.data.logs.sql import connect
from dropac.data.logs.table import Table
from dropac.errors import InputError
from dropac.inference.fields import column_name


def read_log(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    obs: str | Sequence[str] | None = None,
    categorical: str | Sequence[str] | None = None,
    one_step: bool = False,
    ends: str | None = None,
    time_limit: int | None = None,
    actions: str | None = None,
    decimal: str | None = None,
) -> Log:
    """Reads a log, or raises `InputError` with the row and column that it cannot read.

    Args:
        source: A CSV, Parquet, JSON Lines, .npz or HDF5 file; a Minari dataset, its folder or its id;
            a mapping of arrays; a data frame; or a `Log`, which is returned as it is.
        columns: The log's own names for the standard columns, as in `{"reward": "click"}`.
        obs: Names or patterns of the observation columns.
        categorical: Names or patterns of columns whose numbers are categories.
        one_step: Each row is an episode.
        ends: How episodes with no flag ended: "terminated" or "truncated".
        time_limit: Episodes of this many steps were truncated.
        actions: "discrete" or "continuous", where the values would suggest the other.
        decimal: "." or ",", for a CSV file whose numbers leave it open.
    """
    if isinstance(source, Log):
        return source
    mapped = {column_name(role): name for role, name in (columns or {}).items()}
    options = ReadOptions(mapped, _globs(obs), _globs(categorical), one_step, ends, time_limit, actions, decimal)
    if isinstance(source, str | os.PathLike):
        return _read_path(source, options)
    if isinstance(source, Mapping):
        return assemble(ArrayTable(source), options)
    if hasattr(source, "columns"):
        return assemble(frame_table(source), options)
    if hasattr(source, "iterate_episodes"):
        return read_minari_dataset(source, options)
    raise InputError(
        f"A {type(source).__name__} is not a log. Give a path, a mapping of arrays, a data frame or a Minari dataset."
    )


def _globs(globs: str | Sequence[str] | None) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(() if globs is None else globs)


def _read_path(source: str | os.PathLike[str], options: ReadOptions) -> Log:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown ~user)
    try:
        if path.is_file():
            with _open_table(path, options) as table:
                return assemble(table, options)
        if folder := find_minari_folder(path):
            return read_minari_folder(folder, options)
    except (OSError, RecursionError, duckdb.Error) as error:
        reason = str(error).splitlines()[0].rstrip(". ")
        raise InputError(f"Cannot read {path}: {reason}. Check that it is whole and rightly named.") from error
    if path.is_dir():
        raise InputError(f"The folder {path} is not a Minari dataset. Give the log's file.")
    raise InputError(
        f"There is no file or local Minari dataset {os.fspath(source)!r}. Check the name; nothing is downloaded."
    )


@contextmanager
def _open_table(path: Path, options: ReadOptions) -> Iterator[Table]:
    kind = file_format(path)
    if kind is None:
        raise InputError(
            f"{path} is not named as a log is. Give a .csv, .tsv or .jsonl file, which may be compressed "
            "as .gz, .bz2, .xz or .zst, or a .parquet, .npz or .hdf5 file."
        )
    if kind in ("npz", "hdf5"):
        with (npz_table if kind == "npz" else hdf5_table)(path) as table:
            yield table
        return
    with connect() as connection:
        if kind == "parquet":
            yield parquet_table(connection, path)
            return
        with plain_text(connection, path) as text:
            yield JsonTable(connection, text) if kind == "json" else DelimitedTable(connection, text, options)
