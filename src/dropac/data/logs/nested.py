"""Parquet and JSON, whose nested fields become flat columns: `obs.pos[1]` is `obs_pos_1`."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb

from dropac.data.logs.limits import MAX_COLUMNS, check_size
from dropac.data.logs.sql import Connection, Relation, SqlTable, literal_path
from dropac.errors import InputError
from dropac.inference.fields import column_name

_NUMERIC = {"boolean", "tinyint", "smallint", "integer", "bigint", "float", "double"}
# Without these options DuckDB judges types by the first rows, and turns sparse objects into maps.
_READ_JSON = """
    CREATE TABLE records AS FROM read_json(
        $path, format = $format, records = true, sample_size = -1, hive_partitioning = false,
        map_inference_threshold = -1, field_appearance_threshold = 0
    )
"""


class NestedTable(SqlTable):
    def __init__(self, relation: Relation) -> None:
        check_size(relation.shape[0])
        leaves: list[tuple[str, str, Any]] = []
        for at, (name, kind) in enumerate(zip(relation.columns, relation.types, strict=True)):
            leaves += islice(_leaves(relation, column_name(name), f"#{at + 1}", kind), MAX_COLUMNS + 1)
            check_size(1, len(leaves))
        numeric = [expression for _, expression, kind in leaves if kind.id in _NUMERIC]
        super().__init__(relation, [(name, expression) for name, expression, _ in leaves], numeric)


class JsonTable(NestedTable):
    """JSON Lines, or one array of the same objects."""

    def __init__(self, connection: Connection, path: Path) -> None:
        self._path = path
        _, first = next(self._lines(), (0, ""))
        if not first:
            raise InputError("The log is empty. Give one with a line for each step.")
        self._is_array = first.startswith("[")
        layout = "array" if self._is_array else "newline_delimited"
        try:
            connection.execute(_READ_JSON, {"path": literal_path(path), "format": layout})
        except (duckdb.InvalidInputException, duckdb.BinderException):
            if not self._is_array:
                self._refuse_broken_line()
            raise
        super().__init__(connection.table("records"))

    def place(self, row: int) -> str:
        if self._is_array:
            return super().place(row)
        return f"Row {next(islice(self._lines(), row, None))[0]}"

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self._path.open(encoding="utf-8") as file:
            yield from ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())

    def _refuse_broken_line(self) -> None:
        remedy = "Put one JSON object on each line."
        for number, line in self._lines():
            try:
                record = json.loads(line, object_pairs_hook=tuple)
            except json.JSONDecodeError as error:
                raise InputError(f"Row {number}, character {error.colno}: {error.msg}. {remedy}") from error
            if not isinstance(record, tuple):
                raise InputError(f"Row {number} holds {line[:60]!r}. {remedy}")
            if len(dict(record)) < len(record):
                raise InputError(f"Row {number} has two fields of one name. Rename or remove one.")


def parquet_table(connection: Connection, path: Path) -> NestedTable:
    return NestedTable(connection.read_parquet(literal_path(path), hive_partitioning=False))


def _leaves(relation: Relation, name: str, expression: str, kind: Any) -> Iterator[tuple[str, str, Any]]:
    children = _children(relation, expression, kind)
    if not children:
        yield name, f"({expression} ->> '$')" if str(kind) == "JSON" else expression, kind
    for key, inner, inner_kind in children:
        yield from _leaves(relation, f"{name}_{column_name(key)}", inner, inner_kind)


def _children(relation: Relation, expression: str, kind: Any) -> list[tuple[object, str, Any]]:
    if kind.id == "struct":
        fields = enumerate(kind.children, 1)
        return [(key, f"struct_extract_at({expression}, {at})", inner) for at, (key, inner) in fields]
    if kind.id in ("list", "array"):
        [(length,)] = relation.project(f"len({expression}) AS n").aggregate("coalesce(max(n), 0)").fetchall()
        check_size(1, length)
        return [(at, f"{expression}[{at + 1}]", kind.children[0][1]) for at in range(length)]
    if kind.id == "map":
        keys = f"CAST(map_keys({expression}) AS VARCHAR[])"
        found = relation.project(f"unnest({keys}) AS k").distinct().order("k").limit(MAX_COLUMNS + 1).fetchall()
        # In hexadecimal, a key cannot end the string that holds it.
        value = f"map_values({expression})[list_position({keys}, decode(from_hex('%s')))]"
        return [(key, value % key.encode().hex(), kind.children[1][1]) for (key,) in found]
    return []
