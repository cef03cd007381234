"""Q̂ and V̂ at each row of a log: from a table or a network that never saw the row's episode, or from the user."""

import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from dropac.data.logs.log import Log
from dropac.errors import InputError
from dropac.maths.streams import Purpose, stream
from dropac.ope.decisions import Decisions
from dropac.ope.episodes import censoring_weights, chunks, continues, folds, horizon, on_rows, steps_left
from dropac.ope.results import QSource
from dropac.ope.rules import for_rows, observations_of

PSEUDO_COUNTS = (1e-6, 0.01, 0.25, 1.0, 4.0, 16.0, 64.0, 256.0)
"""The strengths with which a table may draw its cells together."""
_FEW_STATES = 20
_VISITS_A_STATE = 5
_VISITS_A_CELL = 100
_MOST_CELLS = 2_000_000
_CELL_UPDATES_A_ROW = 1000
_LONG_HORIZON = 1000


class FitOptions(NamedTuple):
    seed: int
    device: str = "auto"
    updates: int | None = None
    """Gradient steps for each fitted Q network. If None, they follow the horizon and the log's size."""


class Values(NamedTuple):
    q: np.ndarray
    """Q̂ of each row's logged action."""
    v: np.ndarray
    """The mean of Q̂ over the policy's actions."""
    source: QSource
    fold_values: np.ndarray
    """The policy's value by each fold's model. Their spread is the error of the fit."""
    shrinkage: float = 0.0
    """How far a table's value was moved by drawing its cells together, which the folds do not show."""
    models: dict[QSource, float] | None = None
    """Each outcome model's share, if they are a blend."""
    targeted: bool = False
    """Whether Q̂ was corrected so that its importance-weighted errors average 0."""


class Table(NamedTuple):
    """Where each of a log's rows lies in a table of [states, actions]."""

    states: np.ndarray
    actions: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def of(cls, log: Log) -> "Table | None":
        """Returns the table of a log with discrete actions in states that recur. Any other calls for a network."""
        if log.schema.action_labels is None:
            return None
        rows = np.ascontiguousarray(log.values + np.float32(0))  # Adding 0 turns −0 into 0.
        distinct, states = np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)
        shape = len(distinct), len(log.schema.action_labels)
        cells = shape[0] * shape[1]
        recur = shape[0] <= max(_FEW_STATES, len(log) / _VISITS_A_STATE)
        # Backward induction updates every cell at every step, which must stay in proportion to the log.
        is_quick = cells * horizon(log) <= _CELL_UPDATES_A_ROW * max(len(log), 10**5)
        return cls(states, log.actions, shape) if recur and cells <= _MOST_CELLS and is_quick else None

    @classmethod
    def of_one_state(cls, log: Log) -> "Table":
        return cls(np.zeros(len(log), int), log.actions, (1, len(log.schema.action_labels or ())))

    @property
    def is_well_filled(self) -> bool:
        """Whether counting leaves little for a model that generalises across states to add."""
        return self.shape[0] <= _FEW_STATES or len(self.states) >= _VISITS_A_CELL * self.shape[0] * self.shape[1]

    @property
    def cells(self) -> np.ndarray:
        return self.states * self.shape[1] + self.actions

    def select(self, rows: np.ndarray | slice) -> "Table":
        return Table(self.states[rows], self.actions[rows], self.shape)

    def sums(self, values: np.ndarray | None = None) -> np.ndarray:
        """Returns each cell's sum of one value a row, or with no values its count of rows."""
        return np.bincount(self.cells, values, self.shape[0] * self.shape[1]).reshape(self.shape)

    def expected_counts(self, decisions: Decisions) -> np.ndarray:
        """Returns how often the policy would take each action, over the log's visits to each state."""
        draws = Table(self.states[:, None], decisions.actions, self.shape)
        size = self.shape[0] * self.shape[1]
        return np.bincount(draws.cells.ravel(), decisions.probabilities.ravel(), size).reshape(self.shape)

    def read(self, table: np.ndarray) -> np.ndarray:
        """Returns each row's entry of a [states, actions] array."""
        return table[self.states, self.actions]


class QModel(Protocol):
    def fit(self, episodes: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Fits on the episodes that a mask marks, and returns Q̂ and V̂ at these rows."""


def fold_count(log: Log, table: Table | None) -> int:
    """A table costs next to nothing to fit again, unless episodes are very long."""
    return 3 if table is None or horizon(log) > _LONG_HORIZON else 10


def q_model(log: Log, table: Table | None, decisions: Decisions, gamma: float, options: FitOptions) -> QModel:
    if table is not None:
        return TabularQ(log, table, decisions, gamma)
    # Importing JAX would be most of the time that a tabular log takes.
    from dropac.ope.networks import FittedQ

    return FittedQ(log, decisions, gamma, options.device, options.updates)


def cross_fitted_values(
    log: Log, table: Table | None, decisions: Decisions, gamma: float, options: FitOptions
) -> Values:
    """Returns each row's values from a model that was fitted on the other folds."""
    model = q_model(log, table, decisions, gamma, options)
    q, v = np.empty((2, len(log)))
    fold_values = []
    is_first = log.steps == 0
    for place, fold in enumerate(folds(log, fold_count(log, table), options.seed)):
        scored = on_rows(log, fold.scored)
        rows = np.flatnonzero(scored | is_first)
        fold_q, fold_v = model.fit(fold.training, rows, stream(options.seed, Purpose.FITTED_Q, place))
        q[scored] = fold_q[scored[rows]]
        v[scored] = fold_v[scored[rows]]
        fold_values.append(fold_v[is_first[rows]].mean())
    if not isinstance(model, TabularQ):
        return Values(q, v, "network", np.array(fold_values))
    return Values(q, v, "table", np.array(fold_values), abs(model.unshrunk_value() - float(np.mean(fold_values))))


def given_values(log: Log, decisions: Decisions, q_function: Callable[..., ArrayLike]) -> Values:
    """Returns the values of the user's own Q̂(observations, actions), which may also take `steps_left`."""
    clock = {"steps_left": steps_left(log)} if "steps_left" in inspect.signature(q_function).parameters else {}
    observations = observations_of(log)
    labels = np.array(log.schema.action_labels)

    def q_at(rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        as_logged = labels[actions[rows]] if log.discrete else actions[rows]
        output = q_function(observations(rows), as_logged, **{name: left[rows] for name, left in clock.items()})
        values = for_rows(log, output, rows).astype(float)
        if values.shape not in ((len(rows),), (len(rows), 1)) or not np.isfinite(values).all():
            raise InputError(
                f"q_function must give one finite number for each of {len(rows):,} observations and actions, "
                f"but gave an array of shape {values.shape} with {(~np.isfinite(values)).sum():,} that are not finite."
            )
        return values.ravel()

    def q_of(actions: np.ndarray) -> np.ndarray:
        return np.concatenate([q_at(rows, actions) for rows in chunks(np.arange(len(log)), log.schema.n_features)])

    of_draws = np.column_stack([q_of(draw) for draw in decisions.actions.swapaxes(0, 1)])
    return Values(q_of(log.actions), decisions.mean(of_draws), "given", np.zeros(1))


class TabularQ:
    """Q by backward induction, in the model of rewards and transitions that counting gives."""

    def __init__(self, log: Log, table: Table, decisions: Decisions, gamma: float) -> None:
        self.log = log
        self.table = table
        self.decisions = decisions
        self.gamma = gamma
        self.policy = table.expected_counts(decisions) / table.sums().sum(1, keepdims=True)
        self.steps_left = steps_left(log)
        # At the time limit, a row does not show whether the task would have gone on.
        self.transition_weights = censoring_weights(log) * (self.steps_left > 1)

    def fit(self, episodes: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        training = on_rows(self.log, episodes)
        return self._values(training, rows, self._best_pseudo_count(training))

    def unshrunk_value(self) -> float:
        return float(self._values(np.ones(len(self.log), bool), self.log.starts[:-1], PSEUDO_COUNTS[0])[1].mean())

    def _values(self, training: np.ndarray, rows: np.ndarray, pseudo_count: float) -> tuple[np.ndarray, np.ndarray]:
        left = self.steps_left[rows]
        order = np.argsort(left, kind="stable")
        edges = np.searchsorted(left[order], np.arange(1, left.max() + 2))
        q_rows, v_rows = np.empty((2, len(rows)))
        q, gain = np.zeros((2, *self.table.shape))
        for steps, next_q in zip(range(1, left.max() + 1), self._backups(training, pseudo_count), strict=False):
            # Once each further step adds the same, the rest of a long horizon needs no more passes.
            steady = np.abs(next_q - q - gain).max() <= 1e-12 * np.abs(next_q).max()
            q, gain = next_q, next_q - q
            due = order[edges[steps - 1] : None if steady else edges[steps]]
            q_rows[due], v_rows[due] = self._read(q, rows[due])
            if steady:
                further_q, further_v = (left[due] - steps) * np.array(self._read(gain, rows[due]))
                q_rows[due] += further_q
                v_rows[due] += further_v
                break
        return q_rows, v_rows

    def _backups(self, training: np.ndarray, pseudo_count: float) -> Iterator[np.ndarray]:
        """Yields Q with one step left, then two, and so on."""
        seen, shape = self.table.select(training), self.table.shape
        reward = _shrunk_means(seen.sums(self.log.rewards[training]), seen.sums(), pseudo_count)
        weights = self.transition_weights[training]
        counts = seen.sums(weights)
        arrivals = np.roll(self.table.states, -1)[training]
        transitions = csr_array(
            (weights * continues(self.log)[training], (seen.cells, arrivals)), (reward.size, shape[0])
        )
        q = reward
        while True:
            yield q
            ahead = (transitions @ (self.policy * q).sum(1)).reshape(shape)
            q = reward + self.gamma * _shrunk_means(ahead, counts, min(pseudo_count, 1))

    def _read(self, q: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        here = self.table.select(rows)
        return here.read(q), self.decisions.mean(q[here.states[:, None], self.decisions.actions[rows]], rows)

    def _best_pseudo_count(self, training: np.ndarray) -> float:
        """Returns the one under which half of the rows best predict the others' rewards, where the policy acts."""
        seen, rewards = self.table.select(training), self.log.rewards[training]
        first, second = seen.select(slice(0, None, 2)), seen.select(slice(1, None, 2))
        sums, counts = first.sums(rewards[::2]), first.sums()
        visits = seen.sums()
        importance = second.read(self.policy * visits.sum(1, keepdims=True) / np.maximum(visits, 1))

        def error(pseudo_count: float) -> float:
            return importance @ np.square(second.read(_shrunk_means(sums, counts, pseudo_count)) - rewards[1::2])

        return min(PSEUDO_COUNTS, key=error)


def _shrunk_means(sums: np.ndarray, counts: np.ndarray, pseudo_count: float) -> np.ndarray:
    """Returns each cell's mean, drawn toward its state's mean plus its action's effect, which an empty cell takes."""
    overall = sums.sum() / max(counts.sum(), 1)
    state = (sums.sum(1, keepdims=True) + pseudo_count * overall) / (counts.sum(1, keepdims=True) + pseudo_count)
    action = (sums - counts * state).sum(0) / (counts.sum(0) + pseudo_count)
    return (sums + pseudo_count * (state + action)) / (counts + pseudo_count)
