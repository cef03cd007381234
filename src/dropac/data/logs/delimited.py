"""CSV and its relatives. Python finds the header and the place of a fault; DuckDB reads the rows."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import duckdb

from dropac.data.logs.escaping import looks_like_number
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.roles import stems
from dropac.data.logs.sql import Connection, SqlTable, literal_path
from dropac.errors import InputError
from dropac.inference.fields import column_name

_SEPARATORS = ",;\t|"
_HEAD = slice(0, 50)
_GROUPED = r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*"


@dataclass(frozen=True)
class Record:
    line: int
    """Where it begins, counting from 1."""
    last_line: int
    cells: list[str]


class DelimitedTable(SqlTable):
    """Reads, and edits, the copy that `plain_text` made."""

    def __init__(self, connection: Connection, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._decimal = options.decimal
        self._separator, self._header, above = _find_header(path, stems("reward", options))
        if above:
            self.notes = (f"Rows above the header, which is row {self._header.line}, are not read.",)
        names = [column_name(cell) or f"unnamed_{at}" for at, cell in enumerate(self._header.cells)]
        _remove_quotes(path, self._header.last_line)
        relation = connection.read_csv(
            literal_path(path),
            auto_detect=False,
            columns={f"c{at}": "VARCHAR" for at in range(len(names))},
            header=False,
            skiprows=self._header.last_line,
            sep=self._separator,
            quotechar='"',
            escapechar='"',
            comment="",
            hive_partitioning=False,
        )
        super().__init__(relation, [(name, f"c{at}") for at, name in enumerate(names)])

    def load(self, names: Sequence[str]) -> int:
        try:
            self._decimal = self._decimal or self._decimal_mark(names)
            return super().load(names)
        except duckdb.InvalidInputException:
            self._refuse_broken_row()
            raise

    def count_rows(self) -> int:
        """An upper bound, at a fraction of the cost of parsing."""
        with self._path.open("rb") as file:
            lines = sum(block.count(b"\n") for block in iter(lambda: file.read(2**22), b""))
        return lines - self._header.last_line

    def place(self, row: int) -> str:
        return f"Row {next(islice(self._body(), row, None)).line}"

    def with_decimal_point(self, text: str) -> str:
        return f"replace(replace({text}, '.', 'x'), ',', '.')" if self._decimal == "," else text

    def _decimal_mark(self, names: Sequence[str]) -> str:
        """The mark that some number proves. 1.234 and 1,234 prove nothing: they may be thousands.

        A number with the other mark is then refused, as is any that stays in doubt.
        """
        if self._proves(".", names):
            return "."
        return "," if self._separator == ";" or self._proves(",", names) else "."

    def _proves(self, mark: str, names: Sequence[str]) -> bool:
        number = rf"\s*[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?\s*"
        # Nobody groups thousands with points in a file that commas separate.
        doubtful = "" if mark == "." and self._separator != ";" else _GROUPED
        tests = [
            f"(regexp_full_match({cell}, '{number}') AND NOT regexp_full_match({cell}, '{doubtful}'))"
            for cell in map(self.expressions.__getitem__, names)
        ]
        return bool(self.relation.filter(f"list_bool_or([{', '.join(tests)}])").limit(1).fetchall())

    def _body(self, strict: bool = False) -> Iterator[Record]:
        return _records(self._path, self._separator, slice(self._header.last_line, None), strict)

    def _refuse_broken_row(self) -> None:
        for record in self._body(strict=True):
            cells, width = len(record.cells), len(self.names)
            if cells < width or any(record.cells[width:]):
                where = f"ends before column {self.names[cells]!r}" if cells < width else "goes past the last column"
                raise InputError(
                    f"Row {record.line} {where}: it has {cells} cells, and the header has {width}. Remove "
                    f"rows that are not steps, and put quotes around cells that hold {self._separator!r}."
                )


def _records(path: Path, separator: str, lines: slice, strict: bool = False) -> Iterator[Record]:
    """The rows in these lines that are not empty."""
    with path.open(encoding="utf-8", newline="") as file:
        part = islice(file, lines.start, lines.stop)
        reader = csv.reader(part, delimiter=separator, skipinitialspace=True, strict=strict)
        line = lines.start + 1
        try:
            for cells in reader:
                if cells:
                    yield Record(line, lines.start + reader.line_num, cells)
                line = lines.start + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"Row {line} is not valid CSV: {error}. Check its quotes.") from error


def _find_header(path: Path, reward_names: tuple[str, ...]) -> tuple[str, Record, list[Record]]:
    """The separator, the header and the rows above it.

    The header is the widest of the first rows that names the reward. Failing that it is the widest of
    them all, which then serves to tell the user what columns there are.
    """
    heads = {separator: list(_records(path, separator, _HEAD)) for separator in _SEPARATORS}
    candidates = [(separator, row) for separator, rows in heads.items() for row in rows]
    if not candidates:
        raise InputError("The log is empty. Give one with a header and a row for each step.")
    named = [pair for pair in candidates if set(map(column_name, pair[1].cells)) & set(reward_names)]
    separator, header = max(named or candidates, key=lambda pair: sum(map(_is_word, pair[1].cells)))
    above = [row for row in heads[separator] if row.line < header.line]
    for row in above if named else ():
        if len(row.cells) == len(header.cells) and sum(map(looks_like_number, row.cells)) > len(row.cells) / 2:
            raise InputError(f"Row {row.line} holds data, but the header is row {header.line}. Put it first.")
    return separator, header, above


def _remove_quotes(path: Path, lines: int) -> None:
    """DuckDB skips rows, not lines, so a line break quoted in a title would cost a row of data."""
    with path.open("r+b") as file:
        head = b"".join(islice(file, lines))
        file.seek(0)
        file.write(head.replace(b'"', b" "))


def _is_word(cell: str) -> bool:
    return bool(re.match(r"\s*[^\W\d]", cell))
