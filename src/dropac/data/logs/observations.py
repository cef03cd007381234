"""Reads a table's observation columns as numbers and categories, and finds each row's next observation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import NEEDS_VALUE, Cells, Indices, Mask, Numbers, all_whole, unescape
from dropac.data.logs.episodes import Episodes
from dropac.data.logs.roles import Roles, listed
from dropac.data.logs.table import MAX_CATEGORIES, MAX_COLUMNS, Table, check_size
from dropac.errors import InputError
from dropac.inference.fields import Column

Values = NDArray[np.floating]

_FEWEST_ROWS_OF_AN_INDEX = 20


@dataclass(frozen=True)
class Observations:
    """A log's observations, in its order of rows. A category is its index."""

    columns: tuple[Column, ...]
    current: Values
    following: Values
    has_next: Mask


def read_observations(table: Table, roles: Roles, episodes: Episodes) -> Observations:
    order = episodes.order
    columns, current = _read_current(table, roles, order)
    has_next = ~episodes.on_last_rows(np.ones(len(episodes.ids), bool))
    following = current.take(np.arange(len(order)) + has_next, axis=0)
    if roles.next_observations:
        stated = _read_next(table, roles, columns, order)
        given = ~np.isnan(stated[:, 0])
        _check_continuity(table, episodes, current, stated, np.flatnonzero(given & has_next))
        following = np.where(given[:, None], stated, following)
        current = current.astype(following.dtype, copy=False)
        has_next |= given
    return Observations(columns, current, following, has_next)


def _read_current(table: Table, roles: Roles, order: Indices) -> tuple[tuple[Column, ...], Values]:
    # Some exports, and every CSV file, store all their numbers as text.
    types_are_meant = not table[roles.single["reward"]].is_stored_as_text
    columns, values = [], []
    for feature, name in roles.observations.items():
        cells = table[name]
        if name in roles.swept_up and len(roles.observations) > 1 and _counts_rows(cells.numbers):
            table.notes.add(f"Column {name!r} counts the rows, so it is no observation. To keep it, name it in --obs.")
            continue
        is_declared = name in roles.categorical or name in table.declared.categories
        if is_declared or cells.holds_words() or _holds_codes(cells, types_are_meant):
            columns.append(Column(feature, _categories(table, cells, roles.next_observations.get(feature))))
        else:
            cells.finite_numbers()
            columns.append(Column(feature))
        values.append(_values(cells, columns[-1])[order])
    if not columns:
        raise InputError("Every column that --obs chooses only counts the rows. Name the observations in full.")
    check_size(1, sum(column.width for column in columns))
    if swept_up := [column.name for column in columns if column.name in roles.swept_up]:
        table.notes.add(
            f"Observations that a pattern chose: {listed(swept_up)}. Leave out any that was not known before the "
            "action, such as another outcome."
        )
    if text := [column.name for column in columns if column.categories is not None]:
        table.notes.add(f"Columns read as categories: {listed(text)}.")
    return tuple(columns), np.stack(values, axis=1)


def _counts_rows(numbers: Numbers) -> bool:
    if len(numbers) < _FEWEST_ROWS_OF_AN_INDEX or not all_whole(numbers):
        return False
    return bool((np.diff(np.sort(numbers)) == 1).all())


def _holds_codes(cells: Cells, types_are_meant: bool) -> bool:
    """Returns whether whole numbers are labels, as postcodes are: stored as text on purpose, or written like 007."""
    if not cells.is_stored_as_text or not all_whole(cells.numbers):
        return False
    return cells.has_leading_zeros() or (types_are_meant and not cells.contains(r"\D"))


def _categories(table: Table, cells: Cells, next_name: str | None) -> tuple[str, ...]:
    labels = set(cells.categories().labels)
    if next_name:
        labels |= {unescape(label) for label in table[next_name].text.labels if label}
    declared = table.declared.categories.get(cells.name, [])
    if labels <= set(declared):
        return tuple(declared)
    # With fewer rows for each category, the column is probably one of names or ids.
    limit = min(max(len(cells.values) // 10, MAX_CATEGORIES), MAX_COLUMNS)
    if len(labels) > limit:
        raise InputError(
            f"Column {cells.name!r} has {len(labels):,} different texts, and a log of this length may have {limit:,} "
            "categories in a column. Leave it out with --obs, group its values, or save amounts as numbers."
        )
    return tuple(sorted(labels))


def _values(cells: Cells, column: Column) -> Values:
    """Returns the numbers or the categories' indices, with NaN for an empty cell."""
    if column.categories is None:
        numbers = cells.finite_numbers(may_be_empty=True)
        return numbers if _needs_float64(numbers) else numbers.astype(np.float32)
    index_of = {category: index for index, category in enumerate(column.categories)}
    return cells.text.map(lambda label: index_of.get(unescape(label), np.nan)).astype(np.float32)


def _needs_float64(numbers: Numbers) -> bool:
    """Returns whether float32 would merge whole numbers, or move a number by a noticeable share of the range."""
    low = np.fmin.reduce(numbers)
    high = np.fmax.reduce(numbers)
    tolerated = min(1e-5 * (high - low), 0.5)
    if not 0 < tolerated < np.finfo(np.float32).eps * max(-low, high):
        return False
    return bool(np.nanmax(np.abs(numbers - numbers.astype(np.float32))) > tolerated)


def _read_next(table: Table, roles: Roles, columns: tuple[Column, ...], order: Indices) -> Values:
    """Returns the next observations that the table states. A row states its whole next observation, or all NaN."""
    names = [roles.next_observations[column.name] for column in columns]
    stated = np.stack([_values(table[name], column)[order] for name, column in zip(names, columns, strict=True)], 1)
    empty = np.isnan(stated)
    if (partial := empty.any(axis=1) & ~empty.all(axis=1)).any():
        row = partial.argmax()
        remedy = f"The row has the rest of its next observation. {NEEDS_VALUE}"
        raise table[names[empty[row].argmax()]].error(int(order[row]), remedy)
    return stated


def _check_continuity(table: Table, episodes: Episodes, current: Values, stated: Values, rows: Indices) -> None:
    """Rows out of order and ends without a flag show as next observations from which no row continues."""
    breaks = rows[_differ(stated[rows], current[rows + 1])]
    if not breaks.size:
        return
    if len(breaks) > max(len(rows) / 2, 2) and _differ(stated[breaks + 1], current[breaks]).mean() < 0.1:
        raise InputError(
            "The rows are in reverse order: each row's next observation is in the row before it. Put the oldest "
            "row first, or name the column that orders them, as in --column order=time."
        )
    table.notes.add(
        f"Rows whose next observation is not the observation of the step after: {breaks.size:,}. "
        f"{table.place(int(episodes.order[breaks[0]]))} is the first. Check the order of the rows and the end flags. "
        "If those are right, give --column next_obs=.",
        doubt=episodes.are_common(breaks),
    )


def _differ(first: Values, second: Values) -> Mask:
    """Returns which rows differ by more than rounding explains."""
    differ = (first != second).any(axis=1)
    differ[differ] = ~np.isclose(first[differ], second[differ], rtol=1e-4, atol=1e-6).all(axis=1)
    return differ
