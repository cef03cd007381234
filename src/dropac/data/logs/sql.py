"""Tables that DuckDB reads. Its queries refer to columns by position, so no name becomes SQL."""

import glob
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.limits import check_size
from dropac.data.logs.table import TRUTH_WORDS, Table, Text

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation
_NAN = "'nan'::DOUBLE"


@contextmanager
def connect() -> Iterator[Connection]:
    """A database in memory that fetches nothing, and leaves nothing in the working folder."""
    with tempfile.TemporaryDirectory(prefix="dropac-") as spill:
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": spill,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection


def literal_path(path: Path) -> str:
    """A path that DuckDB takes for neither a pattern nor a URL."""
    return glob.escape(str(path.resolve()))


class SqlTable(Table):
    def __init__(self, relation: Relation, fields: Sequence[tuple[str, str]], numeric: Sequence[str] = ()) -> None:
        """`fields` pairs names with expressions; those in `numeric` need no parsing."""
        self.names = [name for name, _ in fields]
        self.relation = relation
        self.expressions = dict(fields)
        self._numeric = set(numeric)
        self._numbers: dict[str, NDArray[np.float64]] = {}
        self._texts: dict[str, Text] = {}

    def load(self, names: Sequence[str]) -> int:
        check_size(self.count_rows(), len(names))
        casts = [f"{self._as_number(self.expressions[name])} AS n{at}" for at, name in enumerate(names)]
        columns = self.relation.project(", ".join(casts)).fetchnumpy().values()
        self._numbers = {name: np.asarray(column) for name, column in zip(names, columns, strict=True)}
        return len(self._numbers[names[0]])

    def count_rows(self) -> int:
        return self.relation.shape[0]

    def numbers(self, name: str) -> NDArray[np.float64]:
        return self._numbers[name]

    def text(self, name: str) -> Text:
        if name not in self._texts:
            cast = f"coalesce(CAST({self.expressions[name]} AS VARCHAR), '') AS cell"
            self._texts[name] = Text.of(self.relation.project(cast).fetchnumpy()["cell"].tolist())
        return self._texts[name]

    def place(self, row: int) -> str:
        return f"Row {row + 1}"

    def with_decimal_point(self, text: str) -> str:
        return text

    def _as_number(self, expression: str) -> str:
        if expression in self._numeric:
            return f"coalesce(CAST({expression} AS DOUBLE), {_NAN})"
        text = f"CAST({expression} AS VARCHAR)"
        words = " ".join(f"WHEN '{word}' THEN {value}" for word, value in TRUTH_WORDS.items())
        word = f"CASE lower(trim(coalesce({text}, ''))) {words} WHEN '' THEN {_NAN} ELSE 'inf'::DOUBLE END"
        number = f"TRY_CAST({self.with_decimal_point(text)} AS DOUBLE)"
        # The cast would read a label such as 1_2 as 12.
        return f"coalesce(CASE WHEN NOT contains({text}, '_') THEN {number} END, {word})"
