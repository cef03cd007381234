"""Reads a table's actions, deciding whether they are discrete, and their propensities."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import all_exact_integers, all_whole, categories, finite_numbers, holds_text
from dropac.data.logs.limits import MAX_CATEGORIES
from dropac.data.logs.roles import Roles, listed
from dropac.data.logs.table import Table
from dropac.errors import InputError
from dropac.inference.fields import label_key

# Room for a probability of 1 that was computed in float32.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Actions:
    """In the table's order of rows."""

    values: NDArray[Any]
    columns: tuple[str, ...] = ("action",)
    labels: tuple[int | str, ...] | None = None
    notes: tuple[str, ...] = ()


def read_actions(table: Table, roles: Roles, kind: str | None) -> Actions:
    if kind == "continuous":
        return _continuous(table, roles.actions)
    if len(roles.actions) > 1:
        return _from_several_columns(table, roles.actions, kind)
    [(suffix, name)] = roles.actions.items()
    if name in roles.categorical or holds_text(table, name):
        return _from_text(table, name, kind)
    numbers = finite_numbers(table, name)
    if kind is None and (not all_whole(numbers) or (suffix.isdecimal() and _has_decimals(table, name))):
        return _continuous(table, roles.actions)
    if np.abs(numbers).max() >= 2**53:
        return _from_text(table, name, kind)
    distinct, codes = np.unique(numbers, return_inverse=True)
    labels = map(int if all_exact_integers(distinct) else label_key, distinct.tolist())
    return _discrete(name, codes, tuple(labels), kind)


def read_log_propensities(table: Table, columns: dict[str, str], discrete: bool) -> NDArray[np.float64] | None:
    logs = None
    if name := columns.get("action_prob"):
        probabilities = finite_numbers(table, name)
        table.refuse(name, probabilities <= 0, "An action that was taken had a probability above 0.")
        logs = np.log(probabilities)
    if "action_logp" in columns:
        name = columns["action_logp"]
        stated = finite_numbers(table, name)
        if logs is not None:
            remedy = f"That is not the logarithm of {columns['action_prob']!r}. Keep one of the two columns."
            table.refuse(name, np.abs(stated - logs) > 0.01, remedy)
        logs = stated
    if name and logs is not None and discrete:
        remedy = "A discrete action's probability is at most 1. For a density, give --actions continuous."
        table.refuse(name, logs > _ROUNDING, remedy)
    return logs


def _continuous(table: Table, columns: dict[str, str]) -> Actions:
    values = np.stack([finite_numbers(table, name) for name in columns.values()], axis=1)
    named = any(suffix and not suffix[0].isdecimal() for suffix in columns)
    notes = (f"Columns read as a continuous action: {listed(columns.values())}.",) if named else ()
    return Actions(values, tuple(f"action_{suffix or 0}" for suffix in columns), notes=notes)


def _has_decimals(table: Table, name: str) -> bool:
    """Numbered columns written as 2.0 are a continuous action that happens to rest on whole numbers."""
    return any(re.search("[.,]", label) for label in table.text(name).labels)


def _from_text(table: Table, name: str, kind: str | None) -> Actions:
    text = categories(table, name)
    return _discrete(name, text.codes, tuple(text.labels), kind)


def _from_several_columns(table: Table, columns: dict[str, str], kind: str | None) -> Actions:
    numbered = all(suffix.isdecimal() for suffix in columns)
    suffixes = list(columns) if numbered else sorted(columns)
    names = [columns[suffix] for suffix in suffixes]
    # Sparse one-hot fields leave out their zeros.
    cells = np.stack([np.nan_to_num(finite_numbers(table, name, may_be_empty=True)) for name in names], axis=1)
    one_hot = ((cells == 1).sum(axis=1) == 1) & ((cells != 0).sum(axis=1) == 1)
    if one_hot.all():
        return _discrete(names[0], cells.argmax(axis=1), tuple(map(int if numbered else str, suffixes)), "discrete")
    unclear = all_whole(cells) and (one_hot.mean() > 0.9 or not _has_decimals(table, names[0]))
    if kind == "discrete" or unclear:
        raise InputError(
            f"{table.place(int(one_hot.argmin()))}, columns {listed(names)}, is not a one-hot action: a "
            "single 1 among zeros. Put a discrete action in one column, or give --actions continuous."
        )
    return _continuous(table, columns)


def _discrete(name: str, codes: NDArray[np.int64], labels: tuple[Any, ...], kind: str | None) -> Actions:
    if kind is None and len(labels) > MAX_CATEGORIES:
        raise InputError(
            f"Column {name!r} has {len(labels):,} different actions. Give --actions continuous if they "
            "are amounts, or --actions discrete if they are choices."
        )
    notes: tuple[str, ...] = ()
    if isinstance(labels[0], int) and labels != tuple(range(len(labels))):
        shown = ", ".join(map(str, labels[:10])) + (", …" if len(labels) > 10 else "")
        notes = (f"The actions are read as {len(labels):,} discrete choices, in this order: {shown}.",)
    return Actions(codes.astype(np.int64), labels=labels, notes=notes)
