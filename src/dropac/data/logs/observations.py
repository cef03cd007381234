"""Turns a table's observation columns into features, and finds each row's next observation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import NEEDS_VALUE, categories, finite_numbers, holds_text
from dropac.data.logs.episodes import Episodes
from dropac.data.logs.escaping import unescape
from dropac.data.logs.limits import category_limit
from dropac.data.logs.roles import Roles, listed
from dropac.data.logs.table import Table
from dropac.errors import InputError
from dropac.inference.fields import Column

Values = NDArray[np.floating]


@dataclass(frozen=True)
class Observations:
    columns: tuple[Column, ...]
    current: Values
    following: Values
    has_next: NDArray[np.bool_]
    notes: tuple[str, ...]


def read_observations(table: Table, roles: Roles, episodes: Episodes) -> Observations:
    order = episodes.order
    columns = tuple(_column(table, roles, feature, len(order)) for feature in roles.observations)
    current = _values(table, columns, roles.observations, order)
    has_next = np.ones(len(order), bool)
    has_next[episodes.last_rows] = False
    following = current[np.arange(len(order)) + has_next]
    text = [column.name for column in columns if column.categories is not None]
    notes: tuple[str, ...] = (f"Columns read as categories: {listed(text)}.",) if text else ()
    if roles.next_observations:
        given = _rows_with_next(table, list(roles.next_observations.values()))[order]
        stated = _values(table, columns, roles.next_observations, order)
        notes += _breaks(table, stated, following, given & has_next, order)
        current, following = (each.astype(np.result_type(each, stated), copy=False) for each in (current, following))
        np.copyto(following, stated, where=given[:, None])
        has_next |= given
    return Observations(columns, current, following, has_next, notes)


def _column(table: Table, roles: Roles, feature: str, rows: int) -> Column:
    name = roles.observations[feature]
    if name not in roles.categorical and not holds_text(table, name):
        table.refuse(name, np.isnan(table.numbers(name)), NEEDS_VALUE)
        return Column(feature)
    labels = set(categories(table, name).labels)
    if partner := roles.next_observations.get(feature):
        labels |= {unescape(label) for label in table.text(partner).labels if label}
    if len(labels) > category_limit(rows):
        raise InputError(
            f"Column {name!r} has {len(labels):,} different texts, and a log of this length may have "
            f"{category_limit(rows):,} categories in a column. Leave it out with --obs, or group its values."
        )
    return Column(feature, tuple(sorted(labels)))


def _values(table: Table, columns: tuple[Column, ...], names: dict[str, str], order: NDArray[np.int64]) -> Values:
    values: Values = np.empty((len(order), len(columns)), np.float32)
    for at, column in enumerate(columns):
        if column.categories is None:
            numbers = finite_numbers(table, names[column.name], may_be_empty=True)
            if values.dtype == np.float32 and _needs_float64(numbers):
                values = values.astype(np.float64)
            values[:, at] = numbers[order]
        else:
            text = table.text(names[column.name])
            indices = column.encode(np.array([unescape(label) for label in text.labels], dtype=object))
            values[:, at] = indices[text.codes[order]]
    return values


def _needs_float64(numbers: NDArray[np.float64]) -> bool:
    """Whether rounding to float32 would merge whole numbers, or move one by a noticeable share of the range."""
    low, high = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
    tolerated = min(1e-5 * (high - low), 0.5)
    if not 0 < tolerated < np.finfo(np.float32).eps * max(-low, high):
        return False
    return bool(np.nanmax(np.abs(numbers - numbers.astype(np.float32))) > tolerated)


def _rows_with_next(table: Table, names: list[str]) -> NDArray[np.bool_]:
    """A row gives its whole next observation, or none of it."""
    filled = [~np.isnan(table.numbers(name)) for name in names]
    given = np.any(filled, axis=0)
    for name, present in zip(names, filled, strict=True):
        table.refuse(name, given & ~present, f"The row has the rest of its next observation. {NEEDS_VALUE}")
    return given


def _breaks(
    table: Table,
    stated: Values,
    following: Values,
    comparable: NDArray[np.bool_],
    order: NDArray[np.int64],
) -> tuple[str, ...]:
    """Rows out of order and unmarked ends show as next observations that no row continues."""
    rows = np.flatnonzero(comparable & (stated != following).any(axis=1))
    rows = rows[~np.isclose(stated[rows], following[rows], rtol=1e-4, atol=1e-6).all(axis=1)]
    if not rows.size:
        return ()
    return (
        f"Rows whose next observation is not the observation of the step after: {rows.size:,}. "
        f"{table.place(int(order[rows[0]]))} is the first. Check the order of the rows and the end flags.",
    )
