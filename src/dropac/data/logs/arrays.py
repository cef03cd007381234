"""Tables of sources that store columns: mappings of arrays, data frames, and Parquet, .npz and HDF5 files."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.lib import format as npy
from numpy.typing import NDArray

from dropac.data.logs.table import (
    Declared,
    Field,
    FieldTable,
    Records,
    Table,
    array_fields,
    arrow_fields,
    check_size,
    nested_name,
)
from dropac.errors import InputError, import_extra
from dropac.inference.fields import column_name

METADATA_KEY = b"dropac"
"""The entry of a Parquet file's metadata that holds a `Declared`, as JSON."""


def mapping_table(arrays: Mapping[Any, Any], declared: Declared | None = None) -> Table:
    """Returns a table of arrays, lists or pandas columns. The mapping may be nested."""
    leaves = list(_leaves("", arrays))
    declared = declared or Declared()
    categories: dict[str, list[str]] = {
        name: [] for name, value in leaves if str(getattr(value, "dtype", "")) == "category"
    }
    fields = [field for name, value in leaves for field in _fields(name, value)]
    return FieldTable(fields, replace(declared, categories=categories | declared.categories), headings=arrays)


def frame_table(frame: Any) -> Table:
    """Returns a table of a pandas or Polars data frame, or an Arrow table. A named pandas index counts as columns."""
    check_size(len(frame))
    if not hasattr(frame, "index"):
        table = pa.table(frame)
        return _arrow_table(table.schema, len(table), table.column)
    if len(set(frame.columns)) < len(frame.columns):
        raise InputError("The data frame has two columns of one name. Rename or remove one.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    arrays = {name: frame.index.get_level_values(name) for name in levels} | dict(frame.items())
    return mapping_table(arrays, Declared(index_columns=tuple(map(column_name, levels))))


@contextmanager
def parquet_table(path: Path) -> Iterator[Table]:
    with pa.OSFile(str(path)) as source:
        file = pyarrow.parquet.ParquetFile(source)
        rows = file.metadata.num_rows
        check_size(rows)
        yield _arrow_table(
            file.schema_arrow, rows, lambda name: file.read([name], use_threads=False)[name], range(1, rows + 1)
        )


@contextmanager
def npz_table(path: Path) -> Iterator[Table]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.namelist() if member.endswith(".npy")]
            yield FieldTable(field for member in members for field in _npy_fields(archive, member))
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Save arrays of numbers or text with np.savez.") from error


@contextmanager
def hdf5_table(path: Path) -> Iterator[Table]:
    h5py = import_extra("h5py", "minari", "Reading HDF5")
    datasets = {}

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            if node.external or node.is_virtual:
                raise InputError(f"{path} keeps {name!r} in other files. Save the data in the file itself.")
            datasets[name.replace("/", "_")] = node

    with h5py.File(path, "r") as file:
        if "_meta" in file and "maxsize" in file.attrs:
            raise InputError(
                f"{path} is a Tianshou replay buffer, which also holds unused rows and may wrap around. Load it, and "
                "save the obs, act, rew, terminated and truncated of buffer.sample(0)[0] with np.savez."
            )
        file.visititems(visit)
        yield mapping_table(datasets)


def _leaves(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(nested_name(name, key), inner)
    else:
        yield name, value


def _fields(name: str, value: Any) -> Iterator[Field]:
    if hasattr(value, "isna") and value.ndim == 1:
        if value.dtype.name in ("str", "string") or getattr(value.dtype, "tz", None):
            column = pa.table([pa.array(value)], [name]).column(0)
            return iter(arrow_fields(name, len(value), column.type, lambda: column))
        value = _pandas_column(value)
    elif isinstance(value, np.ma.MaskedArray):
        value = np.where(np.ma.getmaskarray(value), np.array(None), value.data)
    elif not isinstance(value, list | tuple) and not hasattr(value, "shape"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = np.atleast_1d(value).tolist()
    if isinstance(value, list | tuple):
        return Records.of_column(name, value).fields()
    return array_fields(name, tuple(value.shape), partial(np.asarray, value))


def _pandas_column(column: Any) -> NDArray[Any]:
    # With a missing value, NumPy would turn integer categories into floats.
    cells = np.asarray(column.astype(object) if str(column.dtype) == "category" else column)
    return np.where(column.isna(), np.array(None), cells) if cells.dtype == object else cells


def _npy_fields(archive: zipfile.ZipFile, member: str) -> Iterator[Field]:
    """Takes the array's shape from its header, so that its size is checked before it is unpacked."""
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, _ = read_header(file)

    def read() -> NDArray[Any]:
        with archive.open(member) as file:
            return npy.read_array(file, allow_pickle=False)

    return array_fields(column_name(member.removesuffix(".npy")), shape, read)


def _arrow_table(
    schema: pa.Schema, rows: int, read: Callable[[str], pa.ChunkedArray], row_numbers: range | None = None
) -> Table:
    fields = [
        field
        for column in schema
        for field in arrow_fields(column_name(column.name), rows, column.type, partial(read, column.name))
    ]
    return FieldTable(fields, _declared_in(schema), row_numbers, schema.names)


def _declared_in(schema: pa.Schema) -> Declared:
    """Reads what `write_log`, Arrow and pandas say about the columns."""
    try:
        declared = msgspec.json.decode((schema.metadata or {}).get(METADATA_KEY, b"{}"), type=Declared)
    except msgspec.DecodeError as error:
        raise InputError(f"The log's metadata is damaged ({error}). Write the log again.") from error
    pandas = schema.pandas_metadata or {}
    names = [column.name for column in schema if pa.types.is_dictionary(column.type)]
    names += [column["field_name"] for column in pandas.get("columns", ()) if column["pandas_type"] == "categorical"]
    categories: dict[str, list[str]] = {column_name(name): [] for name in names}
    index = tuple(column_name(name) for name in pandas.get("index_columns", ()) if isinstance(name, str))
    return replace(declared, categories=categories | declared.categories, index_columns=index)
