"""A policy's decisions at each row of a log, in a form that never grows as rows × actions."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dropac.data.logs.log import Log
from dropac.errors import InputError
from dropac.inference.actions import Choices
from dropac.inference.fields import label_key
from dropac.ope.episodes import CELLS_AT_ONCE, chunks
from dropac.ope.weights import ActionRange

DRAWS = 8
"""The actions kept for each row, where there are too many to keep them all."""
_ROUNDING = 1e-6
_DISCRETE_SAMPLES = 64
"""How often `predict` is sampled to learn its probabilities."""

Labels: TypeAlias = Sequence[int | str]
OfRows: TypeAlias = Callable[[np.ndarray], Any]
"""A function of some row indices."""


class Decisions(NamedTuple):
    """Some actions at each row, with their probabilities. They are all the actions if those are few, else draws."""

    actions: np.ndarray
    """Discrete: [rows, draws] indices of the log's labels. Continuous: [rows, draws, dimensions]."""
    probabilities: np.ndarray
    """[rows, draws]. An action that the log lacks counts as an average one of those that it has."""
    log_prob: np.ndarray | None
    """[rows], of the logged action. None for continuous actions with no density."""
    unlogged: np.ndarray | float = 0.0
    """[rows], the probability of the discrete actions that the log lacks."""
    notes: tuple[str, ...] = ()
    as_logged: np.ndarray | bool = False
    """[rows], where the policy leaves the decision to the logging policy."""

    @classmethod
    def of_draws(cls, actions: np.ndarray, log_prob: np.ndarray | None = None) -> "Decisions":
        return cls(actions, np.broadcast_to(1 / actions.shape[1], actions.shape[:2]), log_prob)

    def mean(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Returns the policy's mean of [rows, draws] values."""
        return np.einsum("ij,ij->i", self.probabilities[rows], values)


def uniform_decisions(log: Log, rng: np.random.Generator) -> Decisions:
    if (available := log.available) is not None:
        return _uniform_among_open(log, available, rng)
    if (labels := log.schema.action_labels) is not None:
        shape = len(log), len(labels)
        actions = np.broadcast_to(np.arange(len(labels)), shape)
        if not all_actions_fit(log):
            actions = rng.integers(len(labels), size=(len(log), DRAWS), dtype=np.int32)
        return Decisions.of_draws(actions, np.full(len(log), -np.log(len(labels))))
    span = ActionRange.of(log)
    if log.action_bounds is not None and np.isfinite(np.array(log.action_bounds)).all():
        span = span._replace(low=log.action_bounds[0], high=log.action_bounds[1])
    draws = rng.uniform(span.low, span.high, (len(log), DRAWS, len(span.low)))
    inside = ((log.actions >= span.low) & (log.actions <= span.high) & (span.sides(log.actions) == 0))[:, span.varying]
    note = f"The uniform policy acts from {np.round(span.low, 4).tolist()} to {np.round(span.high, 4).tolist()}."
    return Decisions.of_draws(draws, np.where(inside.all(1), -span.log_volume, -np.inf))._replace(notes=(note,))


def _uniform_among_open(log: Log, available: np.ndarray, rng: np.random.Generator) -> Decisions:
    def probabilities(rows: np.ndarray) -> tuple[np.ndarray, Labels]:
        return available[rows] / available[rows].sum(1, keepdims=True), log.schema.action_labels or ()

    return from_probabilities(log, probabilities, chunks(np.arange(len(log)), available.shape[1]), rng)


def single_action(log: Log, action: int) -> Decisions:
    """Returns the decisions of taking one discrete action wherever it is open, and what was logged elsewhere."""
    closed = np.zeros(len(log), bool) if log.available is None else ~log.available[:, action]
    chosen = np.where(closed, log.actions, action)
    return Decisions.of_draws(chosen[:, None], np.where(chosen == log.actions, 0, -np.inf))._replace(as_logged=closed)


def from_continuous_actions(log: Log, act: OfRows, batches: list[np.ndarray], draws: int) -> Decisions:
    actions = np.empty((len(log), draws, log.actions.shape[1]))
    for rows, draw in itertools.product(batches, range(draws)):
        chosen = _finite_numbers(act(rows))
        if chosen.shape[:1] != rows.shape or chosen.size != len(rows) * actions.shape[2]:
            raise InputError(
                f"The policy's actions have shape {chosen.shape}, and the log's {log.actions[rows].shape}. "
                "Use a policy for the log's task, which gives one action for each row."
            )
        actions[rows, draw] = chosen.reshape(len(rows), -1)
    return Decisions.of_draws(actions)


def from_choices(log: Log, act: OfRows, batches: list[np.ndarray], rng: np.random.Generator) -> Decisions:
    """Returns the decisions of a policy that gives one label for each row."""
    given = [label for rows in batches for label in _choices(act, rows).tolist()]
    labels = list(dict.fromkeys(given))
    _refuse_gaps(log, labels, given)
    matcher = _LabelMatcher(log)
    places = dict(zip(labels, matcher.indices(labels).tolist(), strict=True))
    chosen = np.array([places[label] for label in given])
    if log.available is not None:
        closed = np.flatnonzero((chosen >= 0) & ~log.available[np.arange(len(log)), chosen])
        _refuse_closed(log, closed, chosen[closed])
    stand_ins = np.where(chosen < 0, rng.integers(len(matcher.labels), size=len(log)), chosen)
    decisions = Decisions.of_draws(stand_ins[:, None], np.where(chosen == log.actions, 0, -np.inf))
    return decisions._replace(unlogged=1.0 * (chosen < 0), notes=matcher.notes())


def _refuse_gaps(log: Log, labels: list[Any], given: list[Any]) -> None:
    for label in labels:
        if label is None or str(label) in ("", "nan", "<NA>"):
            row = next(row for row, each in enumerate(given) if str(each) == str(label))
            raise InputError(f"The policy gives no action for {_row_name(log, row)}. Give one for every row.")


def _refuse_closed(log: Log, rows: np.ndarray, actions: np.ndarray) -> None:
    """Refuses these choices of closed actions, if there are any. No log can say what they would have earned."""
    if len(rows):
        label = (log.schema.action_labels or ())[actions[0]]
        raise InputError(
            f"The policy takes {label!r} in {_row_name(log, rows[0])}, where that action was not open. Give a rule "
            "that chooses among the open actions. --report shows each single action wherever it is open."
        )


def _row_name(log: Log, row: int) -> str:
    return f"row {1 + (row if log.source_rows is None else log.source_rows[row]):,} of the data"


def from_probabilities(
    log: Log, probabilities_of: OfRows, batches: list[np.ndarray], rng: np.random.Generator
) -> Decisions:
    """Returns the decisions of a policy that gives [rows, own labels] probabilities and its own labels."""
    matcher = _LabelMatcher(log)
    count = len(matcher.labels)
    keeps_all = all_actions_fit(log)
    kept = np.empty((len(log), count)) if keeps_all else np.empty((len(log), DRAWS), np.int32)
    of_logged, unlogged = np.empty((2, len(log)))
    for rows in batches:
        probabilities = matcher.in_log_order(*probabilities_of(rows))
        if log.available is not None:
            places, closed = np.nonzero((probabilities > _ROUNDING) & ~log.available[rows])
            _refuse_closed(log, rows[places], closed)
        of_logged[rows] = probabilities[np.arange(len(rows)), log.actions[rows]]
        unlogged[rows] = np.maximum(1 - probabilities.sum(1), 0)
        probabilities = probabilities + unlogged[rows, None] / count
        kept[rows] = probabilities if keeps_all else _systematic_draws(probabilities, rng)
    with np.errstate(divide="ignore"):
        log_prob = np.log(of_logged)
    if keeps_all:
        return Decisions(np.broadcast_to(np.arange(count), kept.shape), kept, log_prob, unlogged, matcher.notes())
    return Decisions.of_draws(kept, log_prob)._replace(unlogged=unlogged, notes=matcher.notes())


def all_actions_fit(log: Log) -> bool:
    """Whether every discrete action's probability can be kept for every row."""
    return len(log.schema.action_labels or ()) <= max(DRAWS, 2 * CELLS_AT_ONCE // len(log))


def _systematic_draws(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns [rows, draws] indices at evenly spaced quantiles, from a random start in each row."""
    rows, count = probabilities.shape
    offsets = np.arange(rows)[:, None]
    quantiles = offsets + (np.arange(DRAWS) + rng.random((rows, 1))) / DRAWS
    return (probabilities.cumsum().searchsorted(quantiles) - offsets * count).clip(0, count - 1)


class _LabelMatcher:
    """Finds a policy's discrete actions among the log's, and remembers those that it does not find."""

    def __init__(self, log: Log) -> None:
        self.labels = list(log.schema.action_labels or ())
        self.places = {label_key(label): place for place, label in enumerate(self.labels)}
        if set(self.places) <= {"0", "1"}:
            # A log's True and False are read as 1 and 0.
            self.places |= {label_key(key == "1"): place for key, place in self.places.items()}
        self.rows = len(log)
        self.any_found = False
        self.strangers: dict[int | str, None] = {}

    def indices(self, labels: Labels) -> np.ndarray:
        """Returns the place of each label among the log's, or −1."""
        found = np.array([self.places.get(label_key(label), -1) for label in labels])
        self.any_found |= bool((found >= 0).any())
        self.strangers |= dict.fromkeys(label for label, place in zip(labels, found, strict=True) if place < 0)
        return found

    def in_log_order(self, probabilities: np.ndarray, labels: Labels) -> np.ndarray:
        if list(labels) == self.labels:
            self.any_found = True
            return probabilities
        used = np.flatnonzero(probabilities.any(0))
        places = self.indices([labels[i] for i in used.tolist()])
        ordered = np.zeros((len(probabilities), len(self.labels)))
        np.add.at(ordered.T, places[places >= 0], probabilities.T[used[places >= 0]])
        return ordered

    def notes(self) -> tuple[str, ...]:
        """Returns a note on the actions that were not found. Labels of another kind altogether are refused."""
        if not self.strangers:
            return ()
        example = next(iter(self.strangers))
        found = f"The policy gives the action {example!r}, but the log has the {Choices(self.labels)}."
        is_score = isinstance(example, float) and example % 1 != 0
        if is_score or (not self.any_found and isinstance(example, str) != isinstance(self.labels[0], str)):
            raise InputError(
                f"{found} Make the policy give the log's labels, and not indices, scores or names of its own. "
                f"Or give probabilities, of shape ({self.rows}, {len(self.labels)})."
            )
        return (found,)


def _choices(act: OfRows, rows: np.ndarray) -> np.ndarray:
    chosen = act(rows)
    if chosen.size != len(rows):
        raise InputError(f"predict must give one action for each of {len(rows):,} rows, not shape {chosen.shape}.")
    return chosen.ravel()


def frequencies(act: OfRows, rows: np.ndarray) -> tuple[np.ndarray, Labels]:
    """Returns how often each label is drawn. That is unbiased for its probability, and so for its ratio."""
    samples = np.stack([_choices(act, rows) for _ in range(_DISCRETE_SAMPLES)], 1)
    labels, codes = np.unique(samples.ravel(), return_inverse=True)
    cells = np.repeat(np.arange(len(rows)), _DISCRETE_SAMPLES) * len(labels) + codes
    counts = np.bincount(cells, minlength=len(rows) * len(labels)).reshape(len(rows), -1)
    return counts / _DISCRETE_SAMPLES, labels.tolist()


def checked_probabilities(log: Log, output: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, Labels]:
    probabilities = _finite_numbers(output)
    labels = log.schema.action_labels or ()
    width = probabilities.shape[1] if probabilities.ndim == 2 and len(probabilities) == len(rows) else 0
    if width != len(labels) and not all(isinstance(label, int) and 0 <= label < width for label in labels):
        raise InputError(
            f"For discrete actions the policy must give a label for each row, or probabilities of shape "
            f"({len(rows)}, {len(labels)}), a column for each of the {Choices(labels)}. It gave shape "
            f"{probabilities.shape}."
        )
    totals = probabilities.sum(1, keepdims=True)
    if (wrong := (probabilities.min(1) < 0) | (np.abs(totals[:, 0] - 1) > 1e-3)).any():
        raise InputError(
            f"The policy gave {probabilities[wrong.argmax()]} for row {rows[wrong.argmax()]}. "
            "Give probabilities that are 0 or more and sum to 1."
        )
    return probabilities / totals, labels if width == len(labels) else range(width)


def _finite_numbers(output: np.ndarray) -> np.ndarray:
    try:
        numbers = np.asarray(output, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"The policy must give an array of numbers: {error}.") from error
    if not np.isfinite(numbers).all():
        raise InputError("The policy gave NaN or an infinity for some of the log's observations. Give finite numbers.")
    return numbers
