"""Rules as people have them: a column, a constant, a list with one entry for each row, or a function of columns."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from dropac.data.logs.log import Log
from dropac.errors import InputError, did_you_mean
from dropac.inference.actions import Choices
from dropac.inference.fields import Column, column_key, column_name, label_key, order_by_name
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
    if log.source_rows is None or (np.diff(log.source_rows) > 0).all():
        return entries
    if isinstance(policy, np.ndarray | list):
        raise InputError(
            "The log's rows were sorted by episode and step, so it is not clear which order the array follows. "
            "For the table's order, give a Series or a data frame. For that of log.observations, give a function "
            "that returns the array."
        )
    return entries[np.argsort(np.argsort(log.source_rows))]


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
        yield from _calls_by_name(log, _spellings(log).values(), function, _data_frame)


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
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return {}
    needed = [each.name for each in parameters if each.default is each.empty and not str(each).startswith("*")]
    spellings = _spellings(log)
    missing = [name for name in needed if column_key(name) not in spellings]
    if len(needed) == 1 and (missing or needed[0].lower() in _NAMES_OF_A_BATCH):
        return {}
    if missing:
        close = did_you_mean(missing[0], spellings.values())
        raise InputError(f"The function has the parameter {missing[0]!r}, but a rule has no such column.{close}")
    return {name: spellings[column_key(name)] for name in needed}


def _spellings(log: Log) -> dict[str, str]:
    """Returns the name of each column that a rule may read, by its key. That is all but the reward and the cost."""
    outcomes = {column_key(name) for name in outcome_columns(log).values()}
    return {column_key(name): name for name in log.column_names if column_key(name) not in outcomes}


def outcome_columns(log: Log) -> dict[str, str]:
    """Returns the user's names for the "reward" and "cost" columns, if the log has them."""
    found = log.schema.reading.get("found", {"reward": "reward"})
    spelled = {column_name(name): name for name in log.column_names}
    return {role: spelled.get(found[role], found[role]) for role in ("reward", "cost") if role in found}


def model_frames(log: Log, names: list[str]) -> OfRows:
    """Returns the function that gives rows as a data frame with the columns that a scikit-learn model was fitted on.

    A name is that of an observation column, or of one of its categories as `get_dummies` writes it.
    """
    columns = log.schema.observation_columns
    sources: list[tuple[str, int, int | None]] = [
        (f"{column.name}_{category}", place, index)
        for place, column in enumerate(columns)
        for index, category in enumerate(column.categories or ())
    ]
    sources += [(column.name, place, None) for place, column in enumerate(columns)]
    order = order_by_name([name for name, _, _ in sources], [Column(name) for name in names])
    # The log's own numbers are float32, which could fall on the other side of a model's threshold.
    exact = log.columns([sources[i][0] for i in order if columns[sources[i][1]].categories is None])
    labels = [_as_written(column) for column in columns]

    def cells(rows: np.ndarray, name: str, place: int, index: int | None) -> np.ndarray:
        if name in exact:
            return exact[name][rows]
        values = log.values[rows, place].astype(int)
        return labels[place][values] if index is None else values == index

    return lambda rows: _data_frame({name: cells(rows, *sources[i]) for name, i in zip(names, order, strict=True)})


def _as_written(column: Column) -> np.ndarray:
    """Returns a column's categories as a data frame would hold them: integers if all are, and NaN for an empty cell."""
    labels = [str(label) for label in column.categories or ()]
    if all(label.removeprefix("-").isdecimal() and str(int(label)) == label for label in labels if label):
        return np.array([int(label) if label else np.nan for label in labels])
    return np.array([label or np.nan for label in labels], object)


def _data_frame(columns: Mapping[str, np.ndarray]) -> Any:
    """Returns a pandas or Polars frame, whichever is installed, or else the columns as they are."""
    library = next((name for name in ("pandas", "polars") if find_spec(name)), None)
    return import_module(library).DataFrame(columns) if library else columns
