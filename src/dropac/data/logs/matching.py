"""Matches a log's features and actions to a policy's, by name."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropac.errors import InputError
from dropac.inference.fields import LogSchema, column_key, label_key, order_by_name, recoded


def values_in(own: LogSchema, wanted: LogSchema, values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Returns a log's values in the columns and categories of another schema."""
    order = order_by_name([column.name for column in own.observation_columns], wanted.observation_columns)
    return recoded(values, own.observation_columns, wanted.observation_columns, order)


def unknown_categories(own: LogSchema, wanted: LogSchema) -> tuple[str, ...]:
    """Returns a note for each column with categories that the policy never saw."""
    known = {column_key(column.name): column.categories for column in wanted.observation_columns}
    notes = []
    for column in own.observation_columns:
        seen = set(map(label_key, known.get(column_key(column.name)) or ()))
        new = [category for category in column.categories or () if label_key(category) not in seen]
        if seen and new:
            notes.append(
                f"Categories of {column.name!r} that the policy never saw count as none of those it "
                f"knows: {len(new)}, such as {new[0]!r}."
            )
    return tuple(notes)


def action_order(own: LogSchema, wanted: LogSchema, actions: NDArray[Any]) -> NDArray[np.int64]:
    """Returns the policy's index of each of the log's labels, or the log's index of each of the policy's columns."""
    if own.discrete != wanted.discrete:
        kind = "discrete" if wanted.discrete else "continuous"
        raise InputError(
            f"The policy's actions are {kind}, but the log's are not. If they are the same actions, "
            f"read the log with --actions {kind}."
        )
    if own.action_labels is None or wanted.action_labels is None:
        return _column_order(own.action_columns, wanted.action_columns)
    known = {label_key(label): index for index, label in enumerate(wanted.action_labels)}
    order = np.array([known.get(label_key(label), -1) for label in own.action_labels])
    unknown = actions[order[actions] < 0]
    if unknown.size:
        raise InputError(
            f"The log has the action {own.action_labels[unknown[0]]!r}, which the policy does not know. "
            "Train on a log that has this action, or leave out the episodes that take it."
        )
    return order


def _column_order(own: tuple[str, ...], wanted: tuple[str, ...]) -> NDArray[np.int64]:
    if len(own) == len(wanted) == 1:
        return np.array([0])
    if set(own) != set(wanted):
        raise InputError(
            f"The policy's action columns are {', '.join(wanted)}, but the log's are {', '.join(own)}. "
            "Use a log of the same task, or name its actions with --column action=NAME."
        )
    return np.array([own.index(name) for name in wanted])
