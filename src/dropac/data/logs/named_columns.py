"""A table's columns with their own names and types, for rules that were written for that table.

A log keeps only the columns that have a role, as float32. So the table is read again when a rule asks for them.
"""

import os
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import Cells, all_exact_integers, unescape
from dropac.data.logs.log import Source
from dropac.data.logs.observations import types_are_meant
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.roles import Roles
from dropac.data.logs.sources import TableSource, expanded, open_table
from dropac.data.logs.table import Table
from dropac.errors import InputError
from dropac.inference.fields import TRUTH_WORDS


def source_of(source: TableSource, table: Table, roles: Roles, options: ReadOptions) -> Source:
    """Returns the way back to a table that has been loaded."""
    sources = list(map(_pinned, expanded(source)))
    rows = table.length(roles.outcome)
    headings = {name: table.headings.get(name, name) for name in table.names if table.length(name) == rows}
    read = partial(_read_again, sources, roles, options, _checksum(table, roles))
    row_labels = pandas_index(sources[0]) if len(sources) == 1 else None
    return Source(headings, read, type(sources[0]).__module__.startswith("polars"), row_labels)


def _pinned(source: Any) -> Any:
    """Returns the source in a form that a change of the working folder, or of the user's dict, leaves as it is."""
    if isinstance(source, str | os.PathLike) and Path(source).exists():
        return Path(source).absolute()
    return dict(source) if isinstance(source, Mapping) else source


def pandas_index(data: object) -> Any:
    """Returns the index of a pandas frame or Series, and None for anything else."""
    return getattr(data, "index", None) if hasattr(data, "iloc") else None


def _read_again(
    source: TableSource, roles: Roles, options: ReadOptions, checksum: int, names: Sequence[str]
) -> list[NDArray[Any]]:
    with open_table(source, options) as table:
        needed = list(dict.fromkeys([*_witnesses(roles), *names]))
        if not set(needed) <= set(table.names) or not table.load(needed, ()) or _checksum(table, roles) != checksum:
            raise InputError("The log's table has changed since it was read. Read it again.")
        are_meant = types_are_meant(table, roles)
        return [_typed(table[name], name in roles.categorical, are_meant, options) for name in names]


def _witnesses(roles: Roles) -> list[str]:
    """Returns the columns that show whether the table still has the same rows in the same order."""
    return [roles.outcome, next(iter(roles.observations.values()))]


def _checksum(table: Table, roles: Roles) -> int:
    outcome, observation = (table[name] for name in _witnesses(roles))
    first_cells = observation.sample(slice(100)).text
    return zlib.crc32(outcome.amounts.data, zlib.crc32(str(first_cells.labels).encode()))


def _typed(cells: Cells, is_categorical: bool, types_are_meant: bool, options: ReadOptions) -> NDArray[Any]:
    numbers = cells.numbers_or_gaps
    if cells.holds_dates() and not is_categorical:
        try:
            return cells.dates(cells.date_order(options.dates))
        except InputError:
            # The column has no role, so its dates need not be clear.
            return _text(cells)
    if np.isinf(numbers).any() or cells.holds_words() or cells.holds_codes(types_are_meant):
        return _text(cells)
    if not all_exact_integers(numbers):
        return numbers
    return numbers == 1 if cells.sample(slice(1)).text.labels[0].lower() in TRUTH_WORDS else numbers.astype(np.int64)


def _text(cells: Cells) -> NDArray[np.object_]:
    labels = [np.nan if label == "" else unescape(label) for label in cells.text.labels]
    return np.array(labels, dtype=object)[cells.text.codes]
