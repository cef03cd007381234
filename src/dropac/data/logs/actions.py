"""Reads a table's actions, deciding whether they are discrete, and their propensities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import NEEDS_VALUE, Cells, Indices, Numbers, all_whole
from dropac.data.logs.options import ReadOptions, listed
from dropac.data.logs.roles import Roles
from dropac.data.logs.table import MAX_CATEGORIES, Declared, Table
from dropac.errors import InputError
from dropac.inference.actions import combination_labels
from dropac.inference.fields import label_key

# Room for a probability of 1 that was computed in float32.
_ROUNDING = 1e-6
_MOST_VALUES_OF_A_MENU = 20
_MOSTLY = 0.9
"""Columns that are one-hot in more than this share of the rows are meant to be so in all."""
_WRITTEN_BY_PROGRAMS_FOR_A_GAP = ("nan", "NaN", "NAN", "NA", "<NA>", "#N/A", "NULL", "\\N")


@dataclass(frozen=True)
class Actions:
    """A log's actions, in the table's order of rows."""

    values: NDArray[Any]
    columns: tuple[str, ...] = ("action",)
    labels: tuple[int | str, ...] | None = None
    bounds: tuple[Numbers, Numbers] | None = None


def read_actions(table: Table, roles: Roles, options: ReadOptions) -> Actions:
    declared = Declared() if "action" in options.columns else table.declared
    kind = options.actions or declared.action_kind
    if kind == "continuous":
        actions = _continuous(table, roles.actions)
    elif len(roles.actions) > 1:
        actions = _from_several_columns(table, roles.actions, kind)
    else:
        actions = _from_one_column(table, roles, kind)
    if actions.labels is None:
        return _with_bounds(actions, declared.action_bounds)
    if declared.action_labels and set(map(str, actions.labels)) <= set(map(str, declared.action_labels)):
        index_of = {str(label): index for index, label in enumerate(declared.action_labels)}
        indices = np.array([index_of[str(label)] for label in actions.labels])
        return replace(actions, values=indices[actions.values], labels=declared.action_labels)
    if isinstance(actions.labels[0], int) and actions.labels != tuple(range(len(actions.labels))):
        shown = ", ".join(map(str, actions.labels[:10])) + (", …" if len(actions.labels) > 10 else "")
        table.notes.add(f"The actions are read as {len(actions.labels):,} discrete choices, in this order: {shown}.")
    return actions


def read_log_propensities(
    table: Table, columns: dict[str, str], actions: Actions, options: ReadOptions
) -> Numbers | None:
    """Returns the logarithm of each row's propensity, or None if the log has none."""
    name = columns.get("action_logp") or columns.get("action_prob")
    if name is None:
        return None
    is_guessed = "action_" not in name and not options.says_which_propensities
    advice = " If the column is something else, give --column action_prob=." if is_guessed else ""
    logs = _logarithms(table, columns, advice)
    if actions.labels is not None:
        remedy = "A discrete action's probability is at most 1. For a density, give --actions continuous."
        table[name].refuse(logs > _ROUNDING, remedy + advice)
    if is_guessed and actions.labels is None and not logs.any():
        table.notes.add(f"Column {name!r} is 1 in every row, so it is taken for a placeholder, not for a density.")
        return None
    if is_guessed:
        _check_whose_probability(name, np.exp(logs), actions)
        table.notes.add(f"Column {name!r} is read as the propensity of the logged action.{advice}")
    return logs


def _logarithms(table: Table, columns: dict[str, str], advice: str) -> Numbers:
    if "action_prob" not in columns:
        return table[columns["action_logp"]].finite_numbers()
    probabilities = table[columns["action_prob"]]
    probabilities.refuse(
        probabilities.finite_numbers() <= 0, f"An action that was taken had a probability above 0.{advice}"
    )
    if "action_logp" not in columns:
        return np.log(probabilities.numbers)
    logs = table[columns["action_logp"]]
    remedy = f"That is not the logarithm of {probabilities.name!r}. Keep one of the two columns."
    logs.refuse(np.abs(logs.finite_numbers() - np.log(probabilities.numbers)) > 0.01, remedy)
    return logs.numbers


def _check_whose_probability(name: str, probabilities: Numbers, actions: Actions) -> None:
    """Raises for a propensity score in the sense of causal inference: the chance of treatment, given or not.

    For each action, the inverse of the true propensity averages 1 over all rows, counting 0 where another was taken.
    """
    if actions.labels is None or len(actions.labels) != 2 or probabilities.max() >= 1:
        return
    for untreated, treatment in enumerate(reversed(actions.labels)):
        taken = actions.values == untreated
        as_given = _standard_errors_from_one(taken / probabilities)
        if as_given > 3 and _standard_errors_from_one(taken / (1 - probabilities)) < min(as_given / 2, 4):
            raise InputError(
                f"Column {name!r} seems to hold the probability of action {treatment!r} in every row. A propensity is "
                "the probability of the action that was taken, so use 1 minus it in the other rows. If it is "
                f"that already, give --column action_prob={name}."
            )


def _standard_errors_from_one(weights: Numbers) -> float:
    return float(abs(weights.mean() - 1) * np.sqrt(len(weights)) / max(float(weights.std()), _ROUNDING))


def _continuous(table: Table, columns: dict[str, str]) -> Actions:
    values = np.stack([table[name].finite_numbers() for name in columns.values()], axis=1)
    if any(suffix and not suffix[0].isdecimal() for suffix in columns):
        table.notes.add(f"Columns read as a continuous action: {listed(columns.values())}.")
    return Actions(values, tuple(f"action_{suffix or 0}" for suffix in columns))


def _with_bounds(actions: Actions, bounds: tuple[list[float], list[float]] | None) -> Actions:
    if bounds is None or {len(bounds[0]), len(bounds[1])} != {len(actions.columns)}:
        return actions
    return replace(actions, bounds=(np.array(bounds[0], float), np.array(bounds[1], float)))


def _from_one_column(table: Table, roles: Roles, kind: str | None) -> Actions:
    [(suffix, name)] = roles.actions.items()
    cells = table[name]
    if name not in roles.categorical and not _holds_labels(cells) and not cells.has_leading_zeros():
        numbers = cells.finite_numbers()
        is_amount = not all_whole(numbers) or (suffix.isdecimal() and _has_decimals(cells))
        if is_amount and kind is None and name not in table.declared.categories:
            if (count := len(np.unique(numbers))) <= min(_MOST_VALUES_OF_A_MENU, len(numbers) / 10):
                table.notes.add(
                    f"Column {name!r} is read as a continuous action, but has only {count} different values. "
                    "If they are choices, such as a few prices, give --actions discrete."
                )
            return _continuous(table, roles.actions)
        if np.abs(numbers).max() < 2**53:
            distinct, codes = np.unique(numbers, return_inverse=True)
            labels = distinct.astype(int).tolist() if all_whole(distinct) else list(map(label_key, distinct.tolist()))
            return _discrete(name, codes, labels, kind)
    text = cells.categories()
    return _discrete(name, text.codes, text.labels, kind)


def _holds_labels(cells: Cells) -> bool:
    """Returns whether the actions are words. "None" may be an action, but NA is a missing one."""
    if not cells.holds_words():
        return False
    advice = f" If that is the name of an action, give --categorical {cells.name}."
    cells.refuse(cells.text.map(_WRITTEN_BY_PROGRAMS_FOR_A_GAP.__contains__), NEEDS_VALUE + advice)
    return True


def _has_decimals(cells: Cells) -> bool:
    """Numbered columns written as 2.0 are a continuous action that happens to be whole numbers."""
    return cells.contains("[.,]")


def _from_several_columns(table: Table, columns: dict[str, str], kind: str | None) -> Actions:
    numbered = all(suffix.isdecimal() for suffix in columns)
    suffixes = list(columns) if numbered else sorted(columns)
    names = [columns[suffix] for suffix in suffixes]
    codes, one_hot, whole = _decode_one_hot(table, names)
    if one_hot.all():
        return _discrete(names[0], codes, [int(suffix) if numbered else suffix for suffix in suffixes], "discrete")
    if kind == "discrete" and whole and one_hot.mean() <= _MOSTLY:
        parts = np.column_stack([table[name].finite_numbers() for name in names])
        distinct, codes = np.unique(parts, axis=0, return_inverse=True)
        return _discrete(names[0], codes.ravel(), combination_labels(distinct).tolist(), kind)
    if kind == "discrete" or (whole and (one_hot.mean() > _MOSTLY or not _has_decimals(table[names[0]]))):
        parts_remedy = "" if kind or one_hot.mean() > _MOSTLY else " If each is a choice, give --actions discrete."
        raise InputError(
            f"{table.place(int(one_hot.argmin()))}, columns {listed(names)}, is not a one-hot action: a "
            f"single 1 among zeros. Put a discrete action in one column, or give --actions continuous.{parts_remedy}"
        )
    return _continuous(table, columns)


def _decode_one_hot(table: Table, names: list[str]) -> tuple[Indices, NDArray[np.bool_], bool]:
    """Returns the column of each row's 1, which rows are one-hot, and whether all the numbers are whole."""
    codes = ones = nonzero = np.zeros(1, np.int64)
    whole = True
    for index, name in enumerate(names):
        # Sparse one-hot fields leave out their zeros.
        numbers = np.nan_to_num(table[name].finite_numbers(may_be_empty=True))
        codes = np.where(numbers == 1, index, codes)
        ones = ones + (numbers == 1)
        nonzero = nonzero + (numbers != 0)
        whole = whole and all_whole(numbers)
    return codes, (ones == 1) & (nonzero == 1), whole


def _discrete(name: str, codes: Indices, labels: Sequence[int | str], kind: str | None) -> Actions:
    if kind is None and len(labels) > MAX_CATEGORIES:
        raise InputError(
            f"Column {name!r} has {len(labels):,} different actions. Give --actions continuous if they "
            "are amounts, or --actions discrete if they are choices."
        )
    return Actions(codes.astype(np.int64), labels=tuple(labels))
