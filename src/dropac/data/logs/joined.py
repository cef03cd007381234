"""Several tables as one, with their columns matched by name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dropac.data.logs.cells import Cells, Values
from dropac.data.logs.table import Declared, Notes, Table, check_size
from dropac.errors import InputError

FILE_COLUMN = "file"
"""The name by which an option can ask for each row's file, as if it were a column."""
_FRACTION = r"^\s*[-+]?\d*[.,]\d+([eE][-+]?\d+)?\s*$"


class Part(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[Table]]

    @contextmanager
    def opened(self) -> Iterator[Table]:
        """Yields the table, and adds its name to the message of an error in the block."""
        try:
            with self.open() as table:
                yield table
        except InputError as error:
            if self.name in str(error):
                raise
            raise InputError(f"In {self.name}: {error}") from error


class JoinedTable(Table):
    """The rows of each part in turn. Only one part is open at a time, because there may be thousands."""

    def __init__(self, parts: Sequence[Part], with_file_column: bool) -> None:
        self._parts = parts
        self._names_of_parts: list[list[str]] = []
        self.headings = {}
        self.notes = Notes()
        declared = []
        notes: dict[str, list[str]] = {}
        for part in parts:
            with part.opened() as table:
                self._names_of_parts.append(table.names)
                self.headings = table.headings | self.headings
                declared.append(table.declared)
                for sentence in table.notes.sentences:
                    notes.setdefault(sentence, []).append(part.name)
        self.names = list(dict.fromkeys(name for names in self._names_of_parts for name in names))
        self._adds_file = with_file_column and FILE_COLUMN not in self.names
        self.names += [FILE_COLUMN] * self._adds_file
        self.declared = _declared_by_all(declared)
        shown = [part.name for part in parts]
        shown = shown if len(shown) <= 4 else [*shown[:2], "…", shown[-1]]
        self.notes.add(f"{len(parts):,} files are read as one log: {', '.join(shown)}.")
        for sentence, (first, *others) in notes.items():
            self.notes.add(f"In {first}{f' and {len(others):,} more' if others else ''}: {sentence}")

    def load(self, needed: Sequence[str], optional: Sequence[str]) -> int:
        needed = [name for name in needed if name != FILE_COLUMN or not self._adds_file]
        self._cells: dict[str, list[Cells]] = {name: [] for name in (*needed, *optional)}
        self._places: list[Callable[[int], str]] = []
        lengths = []
        for part in self._parts:
            with part.opened() as table:
                lengths.append(self._load_part(table, needed))
                self._places.append(table.place)
            check_size(sum(lengths), len(needed))
        self._starts = np.cumsum([0, *lengths])
        self.files = np.repeat(np.arange(len(lengths)), lengths)
        self.file_names = [part.name for part in self._parts]
        return len(self.files)

    def length(self, name: str) -> int:
        if name == FILE_COLUMN and self._adds_file:
            return int(self._starts[-1])
        return sum(len(cells.values) for cells in self._cells.get(name, ()))

    def __getitem__(self, name: str) -> Cells:
        if name == FILE_COLUMN and self._adds_file:
            return Cells(name, pa.chunked_array([self.file_names]).take(self.files), self.place)
        pieces = self._cells[name]
        starts = np.cumsum([0, *(len(cells.values) for cells in pieces)])
        short = [
            int(at) + each.short_row for at, each in zip(starts, pieces, strict=False) if each.short_row is not None
        ]
        values, decimal = _joined(pieces)
        return Cells(name, values, self.place, decimal, min(short, default=None))

    def place(self, row: int) -> str:
        index = int(np.searchsorted(self._starts, row, "right")) - 1
        return f"{self._places[index](row - int(self._starts[index]))} of {self._parts[index].name}"

    def _load_part(self, table: Table, needed: Sequence[str]) -> int:
        for name in needed:
            if name not in table.names:
                other = next(at for at, names in enumerate(self._names_of_parts) if name in names)
                raise InputError(
                    f"There is no column {name!r}, which {self._parts[other].name} has. Give the column one name in "
                    "all files. Or leave out the column, or this file, as with a pattern such as 'logs/*.csv'."
                )
            if table.names.count(name) > 1:
                raise InputError(f"There is more than one column named {name!r}. Rename or remove one.")
        optional = [name for name in self._cells if name not in needed and name in table.names]
        rows = table.load(needed, optional)
        for name in needed if rows else ():
            self._cells[name].append(table[name])
        for name in optional if rows else ():
            # An unused column must not stop the reading.
            with suppress(ValueError, TypeError, pa.ArrowException):
                if table.length(name) == rows:
                    self._cells[name].append(table[name])
        return rows


def _declared_by_all(declared: list[Declared]) -> Declared:
    """Returns what the parts declare. Where they disagree, the rows decide."""
    first = declared[0]
    labels: dict[str, set[tuple[str, ...]]] = {}
    for each in declared:
        for name, own in each.categories.items():
            labels.setdefault(name, set()).add(tuple(own))
    agree = len({repr(replace(each, categories={}, index_columns=())) for each in declared}) == 1
    return replace(
        first if agree else Declared(),
        categories={name: list(*found) if len(found) == 1 else [] for name, found in labels.items()},
        index_columns=tuple({name: None for each in declared for name in each.index_columns}),
    )


def _joined(pieces: list[Cells]) -> tuple[Values, str]:
    """Returns the cells of all pieces and their decimal mark. Pieces of unlike types become numbers, or else text."""
    values: list[Any] = [cells.values for cells in pieces]
    kinds = {str(each.dtype if isinstance(each, np.ndarray) else each.type) for each in values}
    is_alike = len(kinds) == len(set(map(type, values))) == len({cells.decimal for cells in pieces}) == 1
    if is_alike and isinstance(values[0], np.ndarray):
        return np.concatenate(values), pieces[0].decimal
    if is_alike:
        return pa.chunked_array([chunk for each in values for chunk in each.chunks]), pieces[0].decimal
    if all(cells.is_stored_as_numbers for cells in pieces):
        return np.concatenate([cells.numbers for cells in pieces]), "."
    return pa.chunked_array([chunk for cells in pieces for chunk in _as_text(cells).chunks]), "."


def _as_text(cells: Cells) -> pa.ChunkedArray:
    """Returns the cells as a CSV file with decimal points would hold them."""
    values: Any = cells.values
    if cells.is_stored_as_numbers:
        kind = values.dtype.name if isinstance(values, np.ndarray) else str(values.type)
        # A float would lose the last digits of a long id.
        numbers = values if "int" in kind else pa.array(cells.numbers, mask=np.isnan(cells.numbers))
        values = numbers if isinstance(numbers, pa.ChunkedArray) else pa.chunked_array([numbers])
    elif isinstance(values, np.ndarray) or not cells.is_stored_as_text:
        values = pa.chunked_array([cells.text.labels], pa.large_string()).take(cells.text.codes)
    text = values.cast(pa.large_string()).fill_null("")
    if cells.decimal == ".":
        return text
    # A point in such a file may separate thousands. As a comma, it is still refused.
    swapped = pc.if_else(
        pc.match_substring(text, ","), pc.replace_substring(text, ",", "."), pc.replace_substring(text, ".", ",")
    )
    return pc.if_else(pc.match_substring_regex(text, _FRACTION), swapped, text)
