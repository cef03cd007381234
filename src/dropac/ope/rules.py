"""Rules as people have them: a column, a constant, a list with one entry for each row, or a function of columns."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from dropac.data.logs.log import Log
from dropac.data.logs.named_columns import pandas_index
from dropac.errors import InputError, did_you_mean
from dropac.inference.actions import Choices, Combinations, choices_of, combination_labels
from dropac.inference.fields import column_key, column_name, label_key
from dropac.ope.decisions import OfRows

COLUMN = "column:"
CONSTANT = "constant:"
BY_POSITION = "log.observations"
_NAMES_OF_A_BATCH = ("obs", "observation", "observations", "state", "states", "context", "features", "s", "x")
"""A single parameter with such a name stands for all the columns, even if one column has that name too."""


@dataclass(frozen=True)
class Listed:
    """A policy that is written out: an action, or every action's probability, for each row of a log."""

    entries: np.ndarray


def is_listed(policy: Any) -> bool:
    """Whether a policy is `column:NAME`, `constant:LABEL`, an array, a Series or a data frame."""
    if isinstance(policy, str):
        return policy.startswith((COLUMN, CONSTANT))
    return isinstance(policy, Listed | list) or (hasattr(policy, "__array__") and np.ndim(policy) > 0)


def listed(policy: Any, log: Log) -> Listed:
    """Returns such a policy's entries, in the order of the log's rows."""
    if isinstance(policy, Listed):
        return policy
    if not isinstance(policy, str):
        return Listed(_in_log_order(policy, log))
    if policy.startswith(COLUMN):
        return Listed(_column(policy.removeprefix(COLUMN), log))
    action = _constant(policy.removeprefix(CONSTANT), log)
    return Listed(np.broadcast_to(action, (len(log), *action.shape)))


def _column(name: str, log: Log) -> np.ndarray:
    found = _spellings(log).get(column_key(name))
    if found is None and column_key(name) in map(column_key, log.column_names):
        raise InputError(f"The column {name!r} is an outcome, which no rule can know before it acts. Name another.")
    if found is None:
        raise InputError(f"The log has no column {name!r}.{did_you_mean(name, log.column_names)}")
    return log.columns([found])[found]


def _constant(text: str, log: Log) -> np.ndarray:
    labels = log.schema.action_labels
    if labels is None:
        try:
            return np.broadcast_to(np.array(text.split(","), float), log.actions.shape[1:])
        except ValueError:
            raise InputError(f"The log's actions are numbers, so write {CONSTANT}0.5 and not {text!r}.") from None
    known = {label_key(label): label for label in labels}
    known |= {"false": 0, "true": 1} if set(labels) <= {0, 1} else {}
    if label_key(text) not in known:
        close = did_you_mean(text, map(str, labels))
        raise InputError(f"The log never takes the action {text!r}. It has the {Choices(labels)}.{close}")
    return np.array(known[label_key(text)])


def _in_log_order(policy: Any, log: Log) -> np.ndarray:
    entries = as_array(policy, log)
    if entries.shape[:1] != (len(log),):
        raise InputError(
            f"The policy has shape {entries.shape}, and the log {len(log):,} rows. Give one entry for each row."
        )
    entries = entries[_table_order(pandas_index(policy), log)]
    if log.source_rows is None or (np.diff(log.source_rows) > 0).all():
        return entries
    if isinstance(policy, np.ndarray | list):
        raise InputError(
            "The log's rows were sorted by episode and step, so it is not clear which order the array follows. "
            "For the table's order, give a Series or a data frame. For that of log.observations, give a function "
            "that returns the array."
        )
    return entries[np.argsort(np.argsort(log.source_rows))]


def _table_order(index: Any, log: Log) -> np.ndarray | slice:
    """Returns the place of each of the table's rows in a pandas index, if that has the same labels in another order."""
    labels = _row_labels(log)
    if index is None or labels is None:
        is_unclear = index is not None and _is_shuffled(index)
    elif index.equals(labels) or not (index.isin(labels).all() and labels.isin(index).all()):
        is_unclear = False
    elif labels.is_unique and not np.array_equal(index, np.arange(len(index))):
        return index.get_indexer(labels)
    else:
        # A Series that was made from an array has the labels 0, 1, 2 whatever the table's order.
        is_unclear = True
    if is_unclear:
        raise InputError(
            "The policy's index has the table's rows in another order, so it is not clear whether to go by index or by "
            "position. Put it in the table's order, as with .loc[table.index] or .sort_index(), or give .to_numpy() "
            "if it is in that order already."
        )
    return slice(None)


def _row_labels(log: Log) -> Any:
    """Returns the labels of the log's rows in the table's order, if the table was a pandas frame."""
    if log.source is None or log.source.row_labels is None or log.source_rows is None:
        return None
    return log.source.row_labels[np.sort(log.source_rows)]


def _is_shuffled(index: Any) -> bool:
    """Whether a pandas index holds the numbers from 0, but not in order."""
    is_unsorted = index.dtype.kind in "iu" and not index.is_monotonic_increasing
    return is_unsorted and np.array_equal(np.sort(index), np.arange(len(index)))


def for_rows(log: Log, output: Any, rows: np.ndarray) -> np.ndarray:
    """Returns a user's output for these rows. A function may ignore its input and give one for the whole log."""
    array = as_array(output, log)
    index = pandas_index(output)
    # The frame that a function gets counts its rows from 0. Sorting keeps those labels, and grouping adds a level.
    if index is not None and not index.equals(_row_labels(log)) and _is_shuffled(index.get_level_values(-1)):
        array = array[np.argsort(np.asarray(index.get_level_values(-1)))]
    if log.discrete and array.ndim > 1 and array.dtype.kind in "biu":
        actions = choices_of(log.schema.action_labels or ())
        if isinstance(actions, Combinations) and actions.shape == (array[0].size,):
            array = combination_labels(array.reshape(len(array), -1))
    return array[rows] if array.shape[:1] == (len(log),) and len(rows) < len(log) else array


def as_array(output: Any, log: Log) -> np.ndarray:
    """Returns a user's actions or probabilities. A data frame's columns are matched to the log's by name."""
    try:
        array = np.asarray(output)
    except ValueError as error:
        raise InputError(f"The policy must give an array: {error}.") from error
    names = [label_key(name) for name in getattr(output, "columns", ())]
    wanted = [label_key(name) for name in log.schema.action_labels or log.schema.action_columns]
    if not names or not set(names) <= set(wanted) or (not log.discrete and len(names) < len(wanted)):
        return array
    ordered = np.zeros((len(array), len(wanted)))
    ordered[:, [wanted.index(name) for name in names]] = array
    return ordered


def observations_of(log: Log) -> OfRows:
    """Returns the function that gives some rows of `log.observations`, without building all of them."""
    return lambda rows: log.one_hot(log.values[rows])


def ways_to_call(log: Log, function: Callable[..., Any]) -> Iterator[tuple[str, OfRows]]:
    """Yields the name of each way in which a function may read some rows, and that call, the likeliest first."""
    names = _parameter_columns(log, function)
    observations = observations_of(log)

    def with_keywords(cells: dict[str, Any]) -> Any:
        return function(**{name: cells[column] for name, column in names.items()})

    if names:
        yield from _calls_by_name(log, names.values(), with_keywords, dict)
    if len(names) <= 1:
        yield BY_POSITION, lambda rows: function(observations(rows))
    if not names:
        as_table = partial(data_frame, is_polars=log.source is not None and log.source.is_polars)
        yield from _calls_by_name(log, _spellings(log).values(), function, as_table)


def misspelling(log: Log, function: Callable[..., Any]) -> str:
    """Returns a sentence for a function that failed, if its one parameter is nearly the name of a column."""
    needed = _needed_parameters(function)
    if len(needed) != 1 or _parameter_columns(log, function) or needed[0].lower() in _NAMES_OF_A_BATCH:
        return ""
    close = did_you_mean(column_key(needed[0]), _spellings(log))
    return close and f" Its parameter {needed[0]!r} names no column, so it stood for all of them.{close}"


def _calls_by_name(
    log: Log, names: Iterable[str], call: Callable[[Any], Any], as_table: Callable[[dict[str, Any]], Any]
) -> Iterator[tuple[str, OfRows]]:
    columns = log.columns(names)

    def cells(rows: np.ndarray | int) -> dict[str, Any]:
        return {name: column[rows] for name, column in columns.items()}

    yield "named columns", lambda rows: call(as_table(cells(rows)))
    yield "one row at a time", lambda rows: [call(cells(row)) for row in rows.tolist()]


def _parameter_columns(log: Log, function: Callable[..., Any]) -> dict[str, str]:
    """Returns the column for each parameter that has no default, or nothing if the function takes a whole table."""
    needed = _needed_parameters(function)
    spellings = _spellings(log)
    missing = [name for name in needed if column_key(name) not in spellings]
    if len(needed) == 1 and (missing or needed[0].lower() in _NAMES_OF_A_BATCH):
        return {}
    if missing:
        close = did_you_mean(missing[0], spellings.values())
        raise InputError(f"The function has the parameter {missing[0]!r}, but a rule has no such column.{close}")
    return {name: spellings[column_key(name)] for name in needed}


def _needed_parameters(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [each.name for each in parameters if each.default is each.empty and not str(each).startswith("*")]


def _spellings(log: Log) -> dict[str, str]:
    """Returns the name of each column that a rule may read, by its key. That is all but the reward and the cost."""
    outcomes = {column_key(name) for name in outcome_columns(log).values()}
    return {column_key(name): name for name in log.column_names if column_key(name) not in outcomes}


def outcome_columns(log: Log) -> dict[str, str]:
    """Returns the user's names for the "reward" and "cost" columns, if the log has them."""
    found = log.schema.reading.get("found", {"reward": "reward"})
    spelled = {column_name(name): name for name in log.column_names}
    return {role: spelled.get(found[role], found[role]) for role in ("reward", "cost") if role in found}


def data_frame(columns: Mapping[str, np.ndarray], is_polars: bool = False) -> Any:
    """Returns a pandas frame, or a Polars one if that is asked for or is all there is, or else the columns."""
    if find_spec("pandas") and not is_polars:
        return import_module("pandas").DataFrame(columns)
    if not find_spec("polars"):
        return columns
    cells = {name: _for_polars(column) for name, column in columns.items()}
    return import_module("polars").DataFrame(cells, nan_to_null=True)


def _for_polars(column: np.ndarray) -> np.ndarray | list[object]:
    if column.dtype == object:
        return [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in column]
    return column.astype("datetime64[us]") if column.dtype.kind == "M" else column
