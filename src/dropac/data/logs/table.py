"""What every source becomes: a table of flat, named columns. A nested field `obs.pos[1]` is the column `obs_pos_1`."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dropac.data.logs.cells import Cells, Indices, Values, to_floats
from dropac.data.logs.options import ActionKind
from dropac.errors import InputError
from dropac.inference.fields import column_name

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
MAX_NUMBERS = 2_000_000_000
MAX_CATEGORIES = 1_000

_CONTAINERS = (Mapping, list, tuple, np.ndarray)
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_COLUMNS_SEARCHED_FOR_A_TOTAL = 30


def check_size(rows: int, columns: int = 1) -> None:
    """Raises if a log is over a limit. Callers check before they ask for the memory."""
    if rows > MAX_ROWS:
        raise InputError(f"The log has more than the limit of {MAX_ROWS:,} rows. Use some of its episodes.")
    if columns > MAX_COLUMNS:
        raise InputError(f"The log has more than the limit of {MAX_COLUMNS:,} columns. Leave some out.")
    if rows * columns > MAX_NUMBERS:
        raise InputError(
            f"The log's {rows:,} rows of {columns:,} values are more than the limit of {MAX_NUMBERS:,} "
            "numbers. Use some of its episodes, or fewer columns with --obs."
        )


def refuse_total_row(columns: Iterable[Cells]) -> None:
    """Raises if the last row is a spreadsheet's total, which would pass for a decision with gaps and a huge reward."""
    for cells in islice(columns, _COLUMNS_SEARCHED_FOR_A_TOTAL):
        last = len(cells.values) - 1
        if _TOTAL.fullmatch(cells.written(last)) and (cells.text.codes == cells.text.codes[last]).sum() == 1 < last:
            raise cells.error(last, "It seems to add up the other rows. Remove it.")


@dataclass
class Notes:
    """Sentences for the user about how a log was read."""

    sentences: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Those of the sentences that can make an estimate wrong."""

    def add(self, sentence: str, *, doubt: bool = False) -> None:
        self.sentences.append(sentence)
        if doubt:
            self.doubts.append(sentence)


@dataclass(frozen=True)
class Declared:
    """What a source says about its columns, and its rows cannot show."""

    categories: dict[str, list[str]] = field(default_factory=dict)
    """The columns that hold categories. Each has all of its labels, or none if the source does not list them."""
    index_columns: tuple[str, ...] = ()
    action_kind: ActionKind | None = None
    action_labels: tuple[int | str, ...] | None = None
    action_bounds: tuple[list[float], list[float]] | None = None


class Table(ABC):
    """Columns in the source's order of rows."""

    names: list[str]
    """As `column_name` spells them. A name may occur twice."""
    headings: dict[str, str]
    """The source's own spelling of a name, where it is known."""
    declared: Declared
    notes: Notes
    files: Indices | None = None
    """In a loaded table of several files, each row's index into `file_names`."""
    file_names: Sequence[str] = ()

    @abstractmethod
    def load(self, needed: Sequence[str], optional: Sequence[str]) -> int:
        """Prepares these columns for reading, and returns the number of rows."""

    @abstractmethod
    def length(self, name: str) -> int:
        """Returns the number of cells in a column that `load` has prepared, or 0 if it cannot be read."""

    @abstractmethod
    def __getitem__(self, name: str) -> Cells:
        """Returns a column that `load` has prepared."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Describes where the user finds a row."""


class Selection(Table):
    """Some rows of a table that has been loaded."""

    def __init__(self, table: Table, rows: Indices, total: int) -> None:
        self.names = table.names
        self.headings = table.headings
        self.declared = table.declared
        self.notes = table.notes
        self.files = None if table.files is None else table.files[rows]
        self.file_names = table.file_names
        self._table = table
        self._rows = rows
        self._total = total

    def load(self, needed: Sequence[str], optional: Sequence[str]) -> int:
        return len(self._rows)

    def length(self, name: str) -> int:
        return len(self._rows) if self._table.length(name) == self._total else 0

    def __getitem__(self, name: str) -> Cells:
        cells = self._table[name]
        short_row = None if cells.short_row is None else int(np.searchsorted(self._rows[:-1], cells.short_row))
        return replace(cells.sample(self._rows), place=self.place, short_row=short_row)

    def place(self, row: int) -> str:
        return self._table.place(int(self._rows[row]))


@dataclass(frozen=True)
class Field:
    """A flat column that is read only if it is used."""

    name: str
    rows: int
    read: Callable[[], Values]
    short_row: int | None = None
    """A row whose list ends before this item. Its other items may have moved, so that is no mere gap."""
    is_too_wide: bool = False

    @classmethod
    def too_wide(cls, name: str, rows: int) -> "Field":
        """Stands for an array such as an image. It is listed as one unused column, and refused if it is used."""

        def refuse() -> Values:
            raise InputError(f"{name!r} has more than the limit of {MAX_COLUMNS:,} columns. Leave it out.")

        return cls(name, rows, refuse, is_too_wide=True)


class FieldTable(Table):
    """A table of any source that stores its columns apart, or that is already in memory."""

    def __init__(
        self,
        fields: Iterable[Field],
        declared: Declared | None = None,
        row_numbers: Sequence[int] | None = None,
        headings: Iterable[object] = (),
    ) -> None:
        fields = list(fields)
        self.names = [each.name for each in fields]
        self.headings = {column_name(heading): str(heading) for heading in headings}
        self.declared = declared or Declared()
        self.notes = Notes()
        self._fields = dict(zip(self.names, fields, strict=True))
        self._row_numbers = row_numbers

    def load(self, needed: Sequence[str], optional: Sequence[str]) -> int:
        first_of_length = {self._fields[name].rows: name for name in reversed(needed)}
        if len(first_of_length) > 1:
            sizes = ", ".join(f"{name} has {rows:,}" for rows, name in first_of_length.items())
            raise InputError(f"The log's arrays differ in length: {sizes}. Give each of them one row a step.")
        [rows] = first_of_length
        check_size(rows, len(needed))
        return rows

    def length(self, name: str) -> int:
        return 0 if self._fields[name].is_too_wide else self._fields[name].rows

    def __getitem__(self, name: str) -> Cells:
        return Cells(name, self._fields[name].read(), self.place, short_row=self._fields[name].short_row)

    def place(self, row: int) -> str:
        return f"Row {row} (counting from 0)" if self._row_numbers is None else f"Row {self._row_numbers[row]}"


def nested_name(parent: str, key: object) -> str:
    return f"{parent}_{column_name(key)}" if parent else column_name(key)


def array_fields(name: str, shape: tuple[int, ...], read: Callable[[], NDArray[Any]]) -> Iterator[Field]:
    """Yields a field for each element of a row of an array. The array is read once, when a field first is."""
    rows = shape[0] if shape else 1
    width = math.prod(shape[1:])
    if width > MAX_COLUMNS:
        yield Field.too_wide(name, rows)
        return
    matrix = cache(lambda: read().reshape(rows, width))

    def column(index: int) -> Values:
        return matrix()[:, index]

    for index in range(width):
        yield Field(f"{name}_{index}" if len(shape) > 1 else name, rows, partial(column, index))


def arrow_fields(name: str, rows: int, kind: pa.DataType, read: Callable[[], pa.ChunkedArray]) -> list[Field]:
    """Returns a field for each leaf of an Arrow column."""
    if isinstance(kind, pa.BaseExtensionType):
        # Such as UUIDs and tensors, which only their Python form makes plain.
        return list(Records.of_column(name, read().to_pylist()).fields())
    if not pa.types.is_nested(kind):
        return [Field(name, rows, lambda: _plain_arrow(read()))]
    read = cache(read)
    if width := _vector_width(kind, read):
        return list(array_fields(name, (rows, width), lambda: to_floats(pc.list_flatten(read()))))
    fields: list[Field] = []
    for key, child_kind, read_child in _arrow_children(kind, read):
        children = arrow_fields(nested_name(name, key), rows, child_kind, read_child)
        short_row = _short_row(read(), key) if hasattr(kind, "value_type") and isinstance(key, int) else None
        fields += children if short_row is None else [replace(child, short_row=short_row) for child in children]
        if len(fields) > MAX_COLUMNS:
            return [Field.too_wide(name, rows)]
    return fields


def list_item(lists: pa.ChunkedArray, index: int) -> pa.ChunkedArray:
    """Returns one item of each list, or null where the list is too short."""
    return pc.list_element(pc.list_slice(lists, index, index + 1, return_fixed_size_list=True), 0)


def _short_row(lists: pa.ChunkedArray, index: int) -> int | None:
    """Returns the first row whose list has some items, but not this one."""
    lengths = to_floats(pc.list_value_length(lists))
    is_short = (lengths > 0) & (lengths <= index)
    return int(is_short.argmax()) if is_short.any() else None


def _vector_width(kind: pa.DataType, read: Callable[[], pa.ChunkedArray]) -> int:
    """Returns the length of a column's lists if they are floats and all of one length, else 0."""
    if not pa.types.is_floating(getattr(kind, "value_type", pa.null())) or read().null_count:
        return 0
    shortest, longest = pc.min_max(pc.list_value_length(read())).as_py().values()
    return longest if longest and shortest == longest else 0


def _arrow_children(
    kind: pa.DataType, read: Callable[[], pa.ChunkedArray]
) -> Iterator[tuple[object, pa.DataType, Callable[[], pa.ChunkedArray]]]:
    def later(function: Callable[..., pa.ChunkedArray], *arguments: object) -> Callable[[], pa.ChunkedArray]:
        return lambda: function(read(), *arguments)

    if pa.types.is_struct(kind):
        for index, child in enumerate(kind):
            yield child.name, child.type, later(pc.struct_field, [index])
    elif pa.types.is_map(kind):
        keys = pa.chunked_array([chunk.keys for chunk in read().chunks], kind.key_type)
        for key in keys.unique().sort():
            yield key.as_py(), kind.item_type, later(pc.map_lookup, key, "first")
    elif hasattr(kind, "value_type"):
        for index in range(pc.max(pc.list_value_length(read())).as_py() or 0):
            yield index, kind.value_type, later(list_item, index)


def _plain_arrow(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns categories as their values, decimals as numbers, and every kind of text in one form."""
    if pa.types.is_dictionary(values.type):
        chunks = [_plain_arrow(pa.chunked_array([chunk.dictionary])).take(chunk.indices) for chunk in values.chunks]
        return pa.chunked_array([each.combine_chunks() for each in chunks])
    if pa.types.is_decimal(values.type):
        # The direct cast is not always the nearest float.
        return values.cast(pa.string()).cast(pa.float64() if values.type.scale else pa.int64())
    is_plain = pa.types.is_primitive(values.type) or "binary" in str(values.type)
    return values if is_plain else values.cast(pa.large_string())


class Records:
    """Gathers Python objects, such as JSON records, into flat columns.

    Only the values that are present are kept, so keys that differ from row to row cost no more than their text.
    """

    def __init__(self) -> None:
        self._rows = 0
        self._pieces: dict[tuple[object, ...], list[tuple[Indices, NDArray[Any]]]] = defaultdict(list)
        self._widths: dict[object, int] = defaultdict(int)
        self._shortest: dict[tuple[object, ...], tuple[int, int]] = {}
        """The length and the row of the shortest list at each path, apart from empty ones."""

    @classmethod
    def of_column(cls, name: str, cells: Sequence[Any]) -> "Records":
        check_size(len(cells))
        records = cls()
        records._rows = len(cells)
        records._add((name,), np.arange(len(cells)), cells)
        return records

    def extend(self, records: Sequence[Mapping[Any, Any]]) -> None:
        rows = np.arange(self._rows, self._rows + len(records))
        self._rows += len(records)
        check_size(self._rows, len(self._widths))
        for key, present, cells in _group_by_key(rows, records):
            self._add((key,), present, cells)

    @property
    def keys(self) -> list[object]:
        return list(self._widths)

    def fields(self) -> Iterator[Field]:
        too_wide = [key for key, width in self._widths.items() if width > MAX_COLUMNS]
        parents = {path[:depth] for path in self._pieces for depth in range(1, len(path))}
        for path, pieces in self._pieces.items():
            if path[0] not in too_wide and (pieces or path not in parents):
                name = "_".join(map(column_name, path))
                yield Field(name, self._rows, partial(self._column, pieces), self._short_row(path))
        yield from (Field.too_wide(column_name(key), self._rows) for key in too_wide)

    def _short_row(self, path: tuple[object, ...]) -> int | None:
        length, row = self._shortest.get(path[:-1], (MAX_COLUMNS, None))
        return row if isinstance(path[-1], int) and path[-1] >= length else None

    def _note_lengths(self, path: tuple[object, ...], rows: Indices, cells: Sequence[Any]) -> None:
        found = [(len(cell), int(row)) for cell, row in zip(cells, rows, strict=False) if _is_list(cell) and len(cell)]
        if found:
            self._shortest[path] = min(*found, self._shortest.get(path, found[0]))

    def _add(self, path: tuple[object, ...], rows: Indices, cells: Sequence[Any]) -> None:
        if self._widths[path[0]] > MAX_COLUMNS:
            return
        types = set(map(type, cells))
        if type(None) in types and types != {type(None)}:
            present = [at for at, cell in enumerate(cells) if cell is not None]
            self._add(path, rows[present], [cells[at] for at in present])
        elif any(issubclass(kind, _CONTAINERS) for kind in types):
            self._add_containers(path, rows, cells)
        else:
            self._widths[path[0]] += path not in self._pieces
            pieces = self._pieces[path]
            if types - {type(None)}:
                pieces.append((rows, _to_array(cells, types)))

    def _add_containers(self, path: tuple[object, ...], rows: Indices, cells: Sequence[Any]) -> None:
        if set(map(type, cells)) == {list} and len(set(map(len, cells))) == 1:
            self._note_lengths(path, rows, cells[:1])
            for index, items in enumerate(zip(*cells, strict=True)):
                self._add((*path, index), rows, items)
            return
        self._note_lengths(path, rows, cells)
        for key, present, inner in _group_by_key(rows, [_as_mapping(cell) for cell in cells]):
            self._add(path if key is None else (*path, key), present, inner)

    def _column(self, pieces: list[tuple[Indices, NDArray[Any]]]) -> NDArray[Any]:
        if not pieces:
            return np.full(self._rows, np.nan)
        values = np.concatenate([values for _, values in pieces])
        if len(values) == self._rows:
            return values
        column = np.full(self._rows, np.nan if values.dtype.kind == "f" else None)
        column[np.concatenate([rows for rows, _ in pieces])] = values
        return column


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or np.ndim(cell) > 0


def _as_mapping(cell: Any) -> Mapping[Any, Any]:
    """Returns a container's items by key or index. Any other value gets the key None."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return dict(enumerate(cell[: MAX_COLUMNS + 1]))
    return cell if isinstance(cell, Mapping) else {None: cell}


def _group_by_key(rows: Indices, records: Sequence[Mapping[Any, Any]]) -> list[tuple[object, Indices, list[Any]]]:
    """Returns each key with the rows that have it, and its values in those rows."""
    if len(set(map(len, records))) == 1:
        try:
            return [(key, rows, list(map(itemgetter(key), records))) for key in records[0]]
        except KeyError:
            pass
    positions = defaultdict(list)
    for position, record in enumerate(records):
        for key in record:
            positions[key].append(position)
    return [(key, rows[found], [records[at][key] for at in found]) for key, found in positions.items()]


def _to_array(cells: Sequence[Any], types: set[type]) -> NDArray[Any]:
    if types != {int} and all(kind is int or issubclass(kind, float | np.floating) for kind in types):
        return np.fromiter(cells, np.float64, len(cells))
    if types == {int} and max(map(abs, cells)) < 2**63:
        return np.fromiter(cells, np.int64, len(cells))
    return np.fromiter(cells, bool if types == {bool} else object, len(cells))
