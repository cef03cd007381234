"""Q and the behaviour policy by counting, for discrete actions in states that recur."""

from typing import NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.ope.episodes import continues, horizon, steps_left

_FEW_STATES = 20
_VISITS_A_STATE = 5
_MOST_CELLS = 2_000_000
_PSEUDO_COUNTS = (1e-6, 0.01, 0.25, 1.0, 4.0, 16.0, 64.0, 256.0)


class Table(NamedTuple):
    """Where each of a log's rows lies in a table of [states, actions]."""

    states: np.ndarray
    actions: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def of(cls, log: Log) -> "Table | None":
        """None if the log calls for a network."""
        if log.schema.action_labels is None:
            return None
        rows = np.ascontiguousarray(log.values + np.float32(0))  # Adding 0 turns −0 into 0.
        distinct, states = np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)
        shape = len(distinct), len(log.schema.action_labels)
        recur = shape[0] <= max(_FEW_STATES, len(log) / _VISITS_A_STATE)
        return cls(states, log.actions, shape) if recur and shape[0] * shape[1] <= _MOST_CELLS else None

    def select(self, rows: np.ndarray | slice) -> "Table":
        return Table(self.states[rows], self.actions[rows], self.shape)

    def sums(self, values: np.ndarray | None = None) -> np.ndarray:
        """Of one value a row in each cell; with no values, the counts."""
        cells = self.states * self.shape[1] + self.actions
        return np.bincount(cells, values, self.shape[0] * self.shape[1]).reshape(self.shape)

    def state_sums(self, values: np.ndarray) -> np.ndarray:
        """Of [rows, actions] in each state."""
        return np.stack([np.bincount(self.states, column, self.shape[0]) for column in values.T], 1)

    def read(self, cells: np.ndarray) -> np.ndarray:
        return cells[self.states, self.actions]


def tabular_q(
    log: Log, table: Table, probabilities: np.ndarray, gamma: float, training: np.ndarray, shrink: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Q̂ and V̂ of every row, by backward induction in the model that the training rows give."""
    policy = table.state_sums(probabilities) / table.sums().sum(1, keepdims=True)
    seen, rewards = table.select(training), log.rewards[training]
    pseudo_count = _best_pseudo_count(seen, rewards, policy) if shrink else _PSEUDO_COUNTS[0]
    reward = _shrunk_means(seen.sums(rewards), seen.sums(), pseudo_count)
    left = steps_left(log)
    # At the time limit, a row does not show whether the task would have gone on.
    moved = training & (left > 1)
    moves, arrivals, alive = table.select(moved), np.roll(table.states, -1)[moved], continues(log)[moved]
    counts, order = moves.sums(), np.argsort(left, kind="stable")
    edges = np.searchsorted(left[order], np.arange(1, horizon(log) + 2))
    q_rows, v_rows = np.empty(len(log)), np.empty(len(log))
    q, gain = np.zeros(table.shape), np.zeros(table.shape)
    for steps in range(1, horizon(log) + 1):
        ahead = moves.sums((policy * q).sum(1)[arrivals] * alive)
        earlier_gain, gain = gain, reward + gamma * _shrunk_means(ahead, counts, min(pseudo_count, 1)) - q
        q = q + gain
        # Once each further step adds the same, the rest of a long horizon needs no more passes.
        steady = np.abs(gain - earlier_gain).max() <= 1e-12 * np.abs(q).max()
        rows = order[edges[steps - 1] : None if steady else edges[steps]]
        here, further = table.select(rows), left[rows] - steps
        q_rows[rows] = here.read(q) + further * here.read(gain)
        v_rows[rows] = (policy * q).sum(1)[here.states] + further * (policy * gain).sum(1)[here.states]
        if steady:
            break
    return q_rows, v_rows


def tabular_behaviour(training: Table) -> np.ndarray:
    """log μ̂ as [states, actions]: each state's frequencies, drawn toward those of the whole log."""
    counts = training.sums()
    visits = counts.sum(1, keepdims=True)
    overall = (counts.sum(0) + 0.5) / (counts.sum() + 0.5 * training.shape[1])

    def leave_one_out_likelihood(pseudo_count: float) -> float:
        others = (np.maximum(counts - 1, 0) + pseudo_count * overall) / (np.maximum(visits - 1, 0) + pseudo_count)
        return float((counts * np.log(others)).sum())

    pseudo_count = max(_PSEUDO_COUNTS[1:], key=leave_one_out_likelihood)
    return np.log((counts + pseudo_count * overall) / (visits + pseudo_count))


def _best_pseudo_count(table: Table, rewards: np.ndarray, policy: np.ndarray) -> float:
    """That under which half of the rows best predict the others' rewards, where the policy acts."""
    first, second = table.select(slice(0, None, 2)), table.select(slice(1, None, 2))
    sums, counts, visits = first.sums(rewards[::2]), first.sums(), table.sums()
    importance = second.read(policy * visits.sum(1, keepdims=True) / np.maximum(visits, 1))

    def error(pseudo_count: float) -> float:
        return float(importance @ np.square(second.read(_shrunk_means(sums, counts, pseudo_count)) - rewards[1::2]))

    return min(_PSEUDO_COUNTS, key=error)


def _shrunk_means(sums: np.ndarray, counts: np.ndarray, pseudo_count: float) -> np.ndarray:
    """Each cell's mean, drawn toward its state's mean plus its action's effect, which an empty cell takes."""
    overall = sums.sum() / max(counts.sum(), 1)
    state = (sums.sum(1, keepdims=True) + pseudo_count * overall) / (counts.sum(1, keepdims=True) + pseudo_count)
    action = (sums - counts * state).sum(0) / (counts.sum(0) + pseudo_count)
    return (sums + pseudo_count * (state + action)) / (counts + pseudo_count)
