"""Opens any source of a log as a `Table`."""

import os
from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from dropac.data.logs.arrays import frame_table, hdf5_table, mapping_table, npz_table, parquet_table
from dropac.data.logs.minari_data import MinariDataset, dataset_table, find_minari_folder, folder_table
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.table import Table
from dropac.data.logs.text_files import CsvTable, json_table
from dropac.data.logs.workbooks import workbook_table
from dropac.errors import InputError

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_TEXT_FORMATS = {".csv": "csv", ".tsv": "tsv", ".txt": "csv", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_BINARY_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".npz": "npz", ".hdf5": "hdf5", ".h5": "hdf5"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class DataFrame(Protocol):
    """A pandas or Polars data frame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


TableSource = str | os.PathLike[str] | Mapping[str, Any] | DataFrame | MinariDataset


def file_format(path: Path) -> str | None:
    """Returns the format that a file's name says it has, or None if it is not that of a log."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        return _TEXT_FORMATS.get(path.with_suffix("").suffix.lower())
    return "workbook" if suffix in _WORKBOOKS else (_TEXT_FORMATS | _BINARY_FORMATS).get(suffix)


def open_table(source: TableSource, options: ReadOptions) -> AbstractContextManager[Table]:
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
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown ~user)
    try:
        if path.is_file():
            with _open_file(path, options) as table:
                yield table
        elif folder := find_minari_folder(path):
            yield folder_table(folder)
        elif path.is_dir():
            raise InputError(f"The folder {path} is not a Minari dataset. Give the log's file.")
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
