"""Tables of arrays: mappings, data frames, .npz archives and HDF5 files in D4RL's layout."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dropac.data.logs.limits import MAX_COLUMNS, check_size
from dropac.data.logs.table import TRUTH_WORDS, Table, Text
from dropac.errors import InputError, import_extra
from dropac.inference.fields import column_name


class ArrayTable(Table):
    """Takes anything with a `shape` that `np.asarray` reads, and reads only the arrays that are used."""

    def __init__(self, arrays: Mapping[Any, Any]) -> None:
        self._arrays = list(_leaves("", arrays))
        places = [
            (flat, (index, column))
            for index, (name, array) in enumerate(self._arrays)
            for column, flat in enumerate(_flat_names(name, array.shape[1:]))
        ]
        self.names = [name for name, _ in places]
        self._places = dict(places)
        self._loaded: dict[int, NDArray[Any]] = {}

    def load(self, names: Sequence[str]) -> int:
        used = {index: self._arrays[index] for index, _ in map(self._places.__getitem__, names)}
        lengths = {name: array.shape[0] if array.shape else 1 for name, array in used.values()}
        if len(set(lengths.values())) > 1:
            sizes = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise InputError(f"The log's arrays differ in length: {sizes}. Give each one row a step.")
        rows = max(lengths.values())
        check_size(rows, sum(math.prod(array.shape[1:]) for _, array in used.values()))
        if rows:
            self._loaded = {index: np.asarray(array).reshape(rows, -1) for index, (_, array) in used.items()}
        return rows

    def numbers(self, name: str) -> NDArray[np.float64]:
        cells = self._cells(name)
        if cells.dtype.kind in "biuf":
            return cells.astype(np.float64)
        text = self.text(name)
        return np.array([_number(label) for label in text.labels])[text.codes]

    def text(self, name: str) -> Text:
        cells = self._cells(name)
        if cells.dtype.kind == "M":
            cells = cells.astype(str)
        return Text.of([_plain(cell) for cell in cells.tolist()])

    def _cells(self, name: str) -> NDArray[Any]:
        index, column = self._places[name]
        return self._loaded[index][:, column]


def frame_table(frame: Any) -> ArrayTable:
    """A pandas or Polars data frame, or an Arrow table. A named pandas index counts as columns."""
    if any(name is not None for name in getattr(getattr(frame, "index", None), "names", ())):
        frame = frame.reset_index(drop=all(name in frame.columns for name in frame.index.names))
    names = list(frame.column_names if hasattr(frame, "column_names") else frame.columns)
    check_size(len(frame))
    if len(set(names)) < len(names):
        raise InputError("The data frame has two columns of one name. Rename or remove one.")
    return ArrayTable({name: _frame_column(frame[name]) for name in names})


@contextmanager
def npz_table(path: Path) -> Iterator[Table]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            yield ArrayTable({name.removesuffix(".npy"): _Stored.of(archive, name) for name in members})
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
        file.visititems(visit)
        yield ArrayTable(datasets)


@dataclass(frozen=True)
class _Stored:
    """An array in an .npz archive, whose size is known before it is unpacked."""

    archive: zipfile.ZipFile
    member: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, archive: zipfile.ZipFile, member: str) -> "_Stored":
        with archive.open(member) as file:
            first = npy.read_magic(file) == (1, 0)
            shape, _, _ = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
        return cls(archive, member, shape)

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        with self.archive.open(self.member) as file:
            return npy.read_array(file, allow_pickle=False)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(f"{name}_{column_name(key)}" if name else column_name(key), inner)
    elif isinstance(value, list | tuple):
        yield from _leaves_of_cells(name, list(value))
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from _leaves_of_cells(name, np.atleast_1d(value).tolist())
    elif isinstance(value, np.ma.MaskedArray):
        yield name, np.where(np.ma.getmaskarray(value), np.array(None), value.data)
    else:
        yield name, value if hasattr(value, "shape") else np.asarray(value)


def _leaves_of_cells(name: str, cells: list[Any]) -> Iterator[tuple[str, Any]]:
    """Cells that hold lists or mappings become a column for each item; an item that a row lacks is empty."""
    check_size(len(cells))
    if not any(isinstance(cell, Mapping | list | tuple | np.ndarray) and _fields(cell) for cell in cells):
        yield name, np.fromiter(cells, object, len(cells))
        return
    rows = [_fields(cell) for cell in cells]
    keys = dict.fromkeys(key for row in rows for key in row)
    check_size(len(rows), len(keys))
    yield from _leaves(name, {key: [row.get(key) for row in rows] for key in keys})


def _fields(cell: Any) -> Mapping[Any, Any]:
    if isinstance(cell, Mapping):
        return cell
    is_list = isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)
    return dict(enumerate(cell)) if is_list else {}


def _flat_names(name: str, shape: tuple[int, ...]) -> list[str]:
    # Too wide to use, as images are: one name lists it as unused, and `load` refuses it.
    if not shape or math.prod(shape) > MAX_COLUMNS:
        return [name]
    return [f"{name}_{index}" for index in range(math.prod(shape))]


def _frame_column(column: Any) -> NDArray[Any]:
    cells = np.asarray(column)
    if cells.dtype == object and hasattr(column, "isna"):
        return np.where(column.isna(), np.array(None), cells)
    return cells


def _plain(cell: Any) -> Any:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _number(text: str) -> float:
    try:
        # Python would read a label such as 1_2 as 12.
        return math.inf if "_" in text else float(TRUTH_WORDS.get(text.lower(), text or "nan"))
    except ValueError:
        return math.inf
