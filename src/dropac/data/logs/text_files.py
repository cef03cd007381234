"""CSV and JSON files, which are decompressed, decoded and parsed in one pass."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from xopen import xopen

from dropac.data.logs.cells import Cells, Indices
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.table import Declared, FieldTable, Notes, Records, Table, check_size, list_item, refuse_total_row
from dropac.errors import InputError
from dropac.inference.fields import column_name

_MAX_TEXT_GIB = 32
_HEAD_LINES = 50
_READ_CHARACTERS = 2**16
_CSV_BLOCK_CELLS = 2**19
_JSON_BLOCK_LINES = 512
_JSON_REMEDY = "Put one JSON object on each line, or give one array of objects."
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_MAYBE_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*$"
# A tuple needs a comma, because accountants write a negative number as (0.5).
_LIST = re.compile(r"(?s)^\s*(\[.*\]|\(.*,.*\))\s*$")
_BETWEEN_ITEMS = r"[\[\](),\s]+"


def _read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yields the lines of a text file, which may be compressed."""
    remedy = "Give its encoding, as in --encoding cp1252 or --encoding utf-16, or save it as UTF-8."
    try:
        with xopen(path, "rt", encoding=encoding or "utf-8", threads=0) as file:
            first = file.readline().removeprefix("\ufeff")
            if "\0" in first:
                raise UnicodeError("it holds zero bytes")
            yield first
            size = 0
            while lines := file.readlines(_READ_CHARACTERS):
                size += sum(map(len, lines))
                if size > _MAX_TEXT_GIB * 2**30:
                    raise InputError(
                        f"The log is more than the limit of {_MAX_TEXT_GIB} GiB of text. "
                        "Use some of its episodes, or save it as Parquet."
                    )
                yield from lines
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding or 'UTF-8'} text. {remedy}") from error
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        raise InputError(f"{path} is damaged or cut short ({error}). Copy it again.") from error


@dataclass(frozen=True)
class _Row:
    line: int
    """The line on which it begins, counting from 1."""
    last_line: int
    cells: list[str]


class CsvTable(Table):
    """A delimited file. Arrow parses each regular block of lines, and the `csv` module parses any other block."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._options = options
        head = list(islice(_read_lines(path, options.encoding), _HEAD_LINES))
        self._separator, self._header, rows = _find_header(head, options.outcome_names)
        self._headings = [column_name(cell) or f"unnamed_{at}" for at, cell in enumerate(self._header.cells)]
        self.headings = {column_name(cell): cell.strip() for cell in self._header.cells}
        self.notes = Notes()
        if rows[0].line < self._header.line:
            self.notes.add(f"Rows above the header, which is row {self._header.line}, are not read.")
        first_step = next((row.cells for row in rows if row.line > self._header.line), [])
        self._widths = self._list_widths(first_step)
        sources = list(self._flat_columns())
        self._sources = dict(sources)
        self.names = [name for name, _ in sources]
        self.declared = Declared()
        self._split = lru_cache(maxsize=1)(self._split_lists)

    def load(self, needed: Sequence[str], optional: Sequence[str]) -> int:
        positions = sorted({self._sources[name][0] for name in (*needed, *optional)})
        blocks, line_numbers, rows = [], [], 0
        for block, lines in self._blocks(positions):
            rows += len(lines)
            check_size(rows, len(needed))
            blocks.append(block)
            line_numbers.append(lines)
        if rows:
            self._line_numbers = np.concatenate(line_numbers)
            self._columns = dict(zip(positions, pa.concat_tables(blocks).columns, strict=True))
            self._decimal = self._options.decimal or self._decimal_mark(needed)
            refuse_total_row(Cells(self._headings[at], cells, self.place) for at, cells in self._columns.items())
        return rows

    def length(self, name: str) -> int:
        return len(self._line_numbers)

    def __getitem__(self, name: str) -> Cells:
        position, item = self._sources[name]
        if item is None:
            return Cells(name, self._columns[position], self.place, self._decimal)
        return Cells(name, list_item(self._split(position), item), self.place)

    def place(self, row: int) -> str:
        return f"Row {self._line_numbers[row]}"

    def _list_widths(self, cells: list[str]) -> dict[int, int]:
        """Returns the length of each cell that holds a list of numbers, as pandas writes a vector."""
        widths = {}
        for position, (heading, cell) in enumerate(zip(self._headings, cells, strict=False)):
            items = re.split(_BETWEEN_ITEMS, cell)[1:-1]
            is_list = _LIST.fullmatch(cell) and all(re.fullmatch(_NUMBER, x) for x in items)
            is_category = any(fnmatchcase(heading, column_name(glob)) for glob in self._options.categorical)
            if items and is_list and not is_category:
                widths[position] = len(items)
        return widths

    def _flat_columns(self) -> Iterator[tuple[str, tuple[int, int | None]]]:
        """Yields each name with its position in the file, and its index in a list if the cells there are lists."""
        for position, heading in enumerate(self._headings):
            if position in self._widths:
                yield from ((f"{heading}_{item}", (position, item)) for item in range(self._widths[position]))
            else:
                yield heading, (position, None)

    def _split_lists(self, position: int) -> pa.ChunkedArray:
        cells = Cells(self._headings[position], self._columns[position], self.place)
        lists = pc.split_pattern_regex(pc.utf8_trim(cells.values, "[](), \n"), _BETWEEN_ITEMS)
        width = self._widths[position]
        fits = pc.and_(
            pc.equal(pc.list_value_length(lists), width),
            pc.match_substring_regex(cells.values, _LIST.pattern),
        )
        cells.refuse(
            ~pc.or_(fits, pc.equal(cells.values, "")).to_numpy(),
            f"The first row holds a list of {width} numbers, and so must this one. "
            f"If the column holds categories, give --categorical {cells.name}.",
        )
        return lists

    def _blocks(self, positions: list[int]) -> Iterator[tuple[pa.Table, Indices]]:
        """Yields the columns at these positions as text, a block of rows at a time, with each row's line number."""
        done = self._header.last_line
        lines = islice(_read_lines(self._path, self._options.encoding), done, None)
        while block := list(islice(lines, _CSV_BLOCK_CELLS // len(self._headings) + 1)):
            if (table := self._parse_regular(block, positions)) is not None:
                yield table, np.arange(len(block)) + done + 1
                done += len(block)
                continue
            # A quoted line break may take the last row beyond the block.
            rows = list(_rows(chain(block, lines), self._separator, done, until=done + len(block), strict=True))
            done = rows[-1].last_line
            if steps := [self._checked(row) for row in rows if any(map(str.strip, row.cells))]:
                columns = {str(at): pa.array([row.cells[at] for row in steps], pa.string()) for at in positions}
                yield pa.table(columns), np.array([row.line for row in steps])

    def _parse_regular(self, lines: list[str], positions: list[int]) -> pa.Table | None:
        """Parses lines that are each one whole row. Returns None if any line may be something else."""
        # A quote that is never closed would swallow the extra row, and so show in the count.
        text = "".join([*lines, "\n", lines[0]]).encode()
        if b'"' in text and f'{self._separator} "'.encode() in text:
            return None
        wanted = [str(at) for at in positions]
        names = [str(at) for at in range(len(self._headings))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self._separator),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted),
            )
        except pa.ArrowInvalid:
            return None
        is_full = (pc.min(pc.binary_length(pc.ascii_trim_whitespace(cells))).as_py() for cells in table.itercolumns())
        if len(table) != len(lines) + 1 or not any(is_full):
            return None
        # The parser's buffers take a fifth more memory than these copies.
        columns = [pa.concat_arrays(cells[:-1].chunks, pa.system_memory_pool()) for cells in table.columns]
        return pa.table(columns, wanted)

    def _checked(self, row: _Row) -> _Row:
        count = len(row.cells)
        width = len(self._headings)
        if count < width or any(row.cells[width:]):
            where = f"ends before column {self._headings[count]!r}" if count < width else "goes past the last column"
            raise InputError(
                f"Row {row.line} {where}: it has {count} cells, and the header has {width}. Remove "
                f"rows that are not steps, and put quotes around cells that hold {self._separator!r}."
            )
        return row

    def _decimal_mark(self, names: Sequence[str]) -> str:
        """Returns the mark that some number proves. A number with the other mark is refused later."""
        positions = [position for position, item in map(self._sources.__getitem__, names) if item is None]
        chunks = [chunk for position in positions for chunk in self._columns[position].chunks]
        # Nobody groups thousands with points unless semicolons separate the cells.
        if any(_proves_mark(chunk, ".", may_be_thousands=self._separator == ";") for chunk in chunks):
            return "."
        is_comma = self._separator == ";" or any(_proves_mark(chunk, ",", may_be_thousands=True) for chunk in chunks)
        return "," if is_comma else "."


def _proves_mark(cells: pa.Array, mark: str, *, may_be_thousands: bool) -> bool:
    numbers = cells.filter(pc.match_substring_regex(cells, rf"^\s*[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?\s*$"))
    return len(numbers) > (pc.match_substring_regex(numbers, _MAYBE_THOUSANDS).true_count if may_be_thousands else 0)


def _rows(lines: Iterable[str], separator: str, done: int, until: int, *, strict: bool) -> Iterator[_Row]:
    """Yields the rows that follow line `done`, and stops with the row that holds line `until`."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = done + 1
    try:
        while line <= until:
            cells = next(reader)
            yield _Row(line, done + reader.line_num, cells)
            line = done + reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"Row {line} is not valid CSV: {error}. Check its quotes.") from error


def _find_header(head: list[str], reward_names: Sequence[str]) -> tuple[str, _Row, list[_Row]]:
    """Returns the separator, the header, and the rows of the head that are not empty.

    The header is the row with the most words among those that name the reward. If none does, it is the row with the
    most words, which then serves to tell the user what columns there are.
    """
    # NumPy writes its header as a comment.
    lines = [line.removeprefix("#") for line in head]
    rows = {
        separator: [row for row in _rows(lines, separator, 0, len(lines), strict=False) if "".join(row.cells).strip()]
        for separator in ",;\t| "
    }
    candidates = [(separator, row) for separator in rows for row in rows[separator]]
    if not candidates:
        raise InputError("The log is empty. Give one with a header and a row for each step.")
    is_reward = re.compile(rf"\s*({'|'.join(re.escape(name).replace('_', '[_. ]') for name in reward_names)})\s*", re.I)
    named = [pair for pair in candidates if any(map(is_reward.fullmatch, pair[1].cells))]
    # A title has spaces too, so they separate cells only if nothing else does.
    choices = [pair for pair in named if pair[0] != " "] or named or [pair for pair in candidates if pair[0] != " "]
    separator, header = max(choices or candidates, key=lambda pair: _count(r"\s*[^\W\d]", pair[1].cells))
    for row in rows[separator] if named else ():
        is_data = len(row.cells) == len(header.cells) and _count(r"\W*\d|true$|false$", row.cells) > len(row.cells) / 2
        if row.line < header.line and is_data:
            raise InputError(f"Row {row.line} holds data, but the header is row {header.line}. Put the header first.")
    return separator, header, rows[separator]


def _count(pattern: str, cells: list[str]) -> int:
    return sum(map(bool, map(re.compile(pattern, re.IGNORECASE).match, cells)))


def json_table(path: Path, options: ReadOptions) -> Table:
    """Reads JSON Lines, or one array of the same objects."""
    lines = _read_lines(path, options.encoding)
    head = list(islice(lines, _HEAD_LINES))
    first = next(filter(str.strip, head), None)
    if first is None:
        raise InputError("The log is empty. Give one with a line for each step.")
    records = Records()
    if first.lstrip().startswith("["):
        steps = _parse_json("".join(chain(head, lines)), path)
        records.extend([_as_record(step, number) for number, step in enumerate(steps, 1)])
        return FieldTable(records.fields(), row_numbers=range(1, len(steps) + 1), headings=records.keys)
    numbered = ((number, line) for number, line in enumerate(chain(head, lines), 1) if line.strip())
    row_numbers: list[int] = []
    while block := dict(islice(numbered, _JSON_BLOCK_LINES)):
        steps = _parse_regular_json(list(block.values()))
        records.extend(steps or [_as_record(_parse_json(line, path, number), number) for number, line in block.items()])
        row_numbers += block
    return FieldTable(records.fields(), row_numbers=row_numbers, headings=records.keys)


def _parse_regular_json(lines: list[str]) -> list[dict[str, Any]] | None:
    """Parses lines quickly. Returns None if one is not strict JSON, is not an object, or may repeat a key."""
    text = "".join(lines)
    try:
        records = msgspec.json.Decoder(dict[str, Any]).decode_lines(text)
    except msgspec.DecodeError:
        return None
    # A repeated key would replace the first one, and take a colon with it.
    colons = text.count(":")
    is_whole = colons == sum(map(len, records)) or colons == msgspec.json.encode(records).count(b":")
    return records if is_whole and len(records) == len(lines) else None


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parses with the `json` module, which is slower but reads NaN, and says where a fault is."""
    try:
        return json.loads(text.rstrip(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"Row {first_line + error.lineno - 1}, character {error.colno}, of {path}"
        raise InputError(f"{place}: {error.msg}. {_JSON_REMEDY}") from error
    except ValueError as error:
        where = f"An object in {path}" if text.lstrip().startswith("[") else f"Row {first_line}"
        raise InputError(f"{where} {error}") from error


def _as_record(value: object, row: int) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"Row {row} holds {json.dumps(value)[:60]!r}. {_JSON_REMEDY}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("has two fields of one name. Rename or remove one.")
    return record
