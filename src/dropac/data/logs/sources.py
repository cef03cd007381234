"""Opens any source of a log as a `Table`."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from dropac.data.logs.arrays import frame_table, hdf5_table, mapping_table, npz_table, parquet_table
from dropac.data.logs.joined import FILE_COLUMN, JoinedTable, Part
from dropac.data.logs.minari_data import MinariDataset, dataset_table, find_minari_folder, folder_table
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.table import Table
from dropac.data.logs.text_files import CsvTable, json_table
from dropac.data.logs.workbooks import workbook_table
from dropac.errors import InputError

_PATTERN = re.compile(r"[*?\[]")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_TEXT_FORMATS = {".csv": "csv", ".tsv": "tsv", ".txt": "csv", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_BINARY_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".npz": "npz", ".hdf5": "hdf5", ".h5": "hdf5"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class DataFrame(Protocol):
    """A pandas or Polars data frame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


_OneSource = str | os.PathLike[str] | Mapping[str, Any] | DataFrame | MinariDataset
TableSource = _OneSource | Sequence[_OneSource]


def file_format(path: Path) -> str | None:
    """Returns the format that a file's name says it has, or None if it is not that of a log."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        return _TEXT_FORMATS.get(path.with_suffix("").suffix.lower())
    return "workbook" if suffix in _WORKBOOKS else (_TEXT_FORMATS | _BINARY_FORMATS).get(suffix)


def expanded(source: TableSource) -> list[Any]:
    """Returns the sources that a list, a folder or a pattern stands for. A file that is named twice counts once."""
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("No log is given. Name one or more files.")
    if len(sources) > 1 and all(isinstance(each, Mapping) and _is_one_row(each) for each in sources):
        raise InputError("A list of rows is not a log. Give a data frame, or a mapping with an array for each column.")
    found: dict[object, Any] = {}
    for each in sources:
        is_path = isinstance(each, str | os.PathLike)
        for one in _paths(each) if is_path else [each]:
            found.setdefault(os.path.realpath(one) if is_path else id(one), one)
    return list(found.values())


def may_name_logs(word: str) -> bool:
    """Returns whether a word exists as a path or a Minari dataset, or is written like a log's file or a pattern."""
    path = _with_home(word)
    return bool(path.exists() or file_format(path) or find_minari_folder(path) or _PATTERN.search(word))


def _is_one_row(mapping: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, int | float | str) for value in mapping.values())


def _paths(source: str | os.PathLike[str]) -> list[str | os.PathLike[str]]:
    path = _with_home(source)
    if path.is_file() or find_minari_folder(path):
        return [source]
    if path.is_dir():
        files = list(path.iterdir())
        fault = f"The folder {path} holds no log, and is not a Minari dataset. Give the log's file, or a pattern."
    elif _PATTERN.search(str(path)):
        files = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path's takes no absolute pattern)
        fault = f"No log matches the pattern {os.fspath(source)!r}. Check it; nothing is downloaded."
    else:
        return [source]
    # Excel and macOS leave files of their own beside the user's.
    files = [file for file in files if file.is_file() and file_format(file) and not file.name.startswith((".", "~$"))]
    if not files:
        raise InputError(fault)
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def _with_home(source: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown ~user)


def open_table(source: TableSource, options: ReadOptions) -> AbstractContextManager[Table]:
    sources = expanded(source)
    if len(sources) == 1:
        return _open_one(sources[0], options)
    parts = [_part(each, number, options) for number, each in enumerate(sources, 1)]
    return nullcontext(JoinedTable(parts, FILE_COLUMN in options.names_of("episode") + options.names_of("cluster")))


def _part(source: Any, number: int, options: ReadOptions) -> Part:
    is_path = isinstance(source, str | os.PathLike)
    part = Part(os.fspath(source) if is_path else f"table {number}", partial(_open_one, source, options))
    if is_path and file_format(Path(source)) in _BINARY_FORMATS.values():
        return part
    # These keep no file open, and some are slow to parse.
    with part.opened() as table:
        return part._replace(open=lambda: nullcontext(table))


def _open_one(source: object, options: ReadOptions) -> AbstractContextManager[Table]:
    if isinstance(source, str | os.PathLike):
        return _open_path(source, options)
    if isinstance(source, Mapping):
        return nullcontext(mapping_table(source))
    if isinstance(source, MinariDataset):
        return nullcontext(dataset_table(source))
    if isinstance(source, Sized) and hasattr(source, "columns"):
        return nullcontext(frame_table(source))
    raise InputError(
        f"A {type(source).__name__} is not a log. Give a path, a mapping of arrays, a data frame or a Minari dataset."
    )


@contextmanager
def _open_path(source: str | os.PathLike[str], options: ReadOptions) -> Iterator[Table]:
    path = _with_home(source)
    try:
        if path.is_file():
            with _open_file(path, options) as table:
                yield table
        elif folder := find_minari_folder(path):
            yield folder_table(folder)
        else:
            name = os.fspath(source)
            raise InputError(
                f"There is no file or local Minari dataset {name!r}. Check the name; nothing is downloaded."
            )
    except (OSError, RecursionError, pa.ArrowException) as error:
        reason = str(error).splitlines()[0].rstrip(". ")
        raise InputError(f"Cannot read {path}: {reason}. Check that it is whole and rightly named.") from error


def _open_file(path: Path, options: ReadOptions) -> AbstractContextManager[Table]:
    match file_format(path):
        case "csv" | "tsv":
            return nullcontext(CsvTable(path, options))
        case "json":
            return nullcontext(json_table(path, options))
        case "workbook":
            return nullcontext(workbook_table(path, options))
        case "parquet":
            return parquet_table(path)
        case "npz":
            return npz_table(path)
        case "hdf5":
            return hdf5_table(path)
    raise InputError(
        f"{path} is not named as a log is. Give a .csv, .tsv or .jsonl file, which may be compressed "
        "as .gz, .bz2, .xz or .zst, or an .xlsx, .parquet, .npz or .hdf5 file."
    )
