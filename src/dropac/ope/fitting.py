"""What the networks of off-policy evaluation share: sizes, scaling, and stopping before they overfit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dropac.data.logs.log import Log
from dropac.inference.network import Encoder
from dropac.learner.devices import use_compilation_cache
from dropac.learner.state import TrainState
from dropac.maths.moments import Moments
from dropac.ope.episodes import on_rows

HIDDEN = (64, 64)
BATCH = 256
BLOCK = 32
"""Updates in one compiled call. Its inputs are minibatches, so one program serves logs of any length."""
LEARNING_RATE = 2e-3
AVERAGING = 0.1
_PATIENCE = 6
_MOST_CHECKED_ROWS = 4096
_ROWS_AT_ONCE = 16384


class Split(NamedTuple):
    """Indices of rows to learn from, and of other episodes' rows that say when to stop."""

    learning: np.ndarray
    checking: np.ndarray

    @classmethod
    def of(cls, log: Log, episodes: np.ndarray, rng: np.random.Generator) -> "Split":
        share = min(1 / 6, _MOST_CHECKED_ROWS / log.lengths[episodes].sum())
        count = min(max(round(share * episodes.sum()), 5), episodes.sum() // 6)
        aside = np.zeros(log.n_episodes, bool)
        aside[rng.choice(np.flatnonzero(episodes), count, replace=False)] = True
        learning = np.flatnonzero(on_rows(log, episodes & ~aside))
        checking = np.flatnonzero(on_rows(log, aside)) if count else learning
        return cls(learning, rng.permutation(checking)[:_MOST_CHECKED_ROWS])


def standardised(values: np.ndarray) -> Encoder:
    moments = Moments.empty(values.shape[1]).including(values)
    return Encoder.standardising(moments.mean, moments.spread())


def minibatches(rows: np.ndarray, rng: np.random.Generator, batch: int = BATCH) -> np.ndarray:
    return rows[rng.integers(len(rows), size=(BLOCK, batch))]


def in_chunks(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """`function` of these row indices, without holding the hidden layers of a whole log."""
    return np.concatenate([function(rows[at : at + _ROWS_AT_ONCE]) for at in range(0, len(rows), _ROWS_AT_ONCE)])


def start(params: Any) -> TrainState:
    use_compilation_cache()
    # A copy, because JAX on the CPU may share memory with its inputs, and updates overwrite their state.
    return jax.device_put(jax.tree.map(np.array, TrainState.initial(params, with_target=True)))


def averaged(state: TrainState) -> Any:
    return jax.tree.map(np.array, state.target_params)


def fit_while_improving(
    params: Any, block: Callable[[TrainState, np.float32], TrainState], error: Callable[[Any], float], most_blocks: int
) -> Any:
    """The parameters with the lowest held-out error. The learning rate falls when that stalls."""
    state, best, lowest, stalled, rate = start(params), params, error(params), 0, LEARNING_RATE
    for _ in range(most_blocks):
        state = block(state, np.float32(rate))
        current = averaged(state)
        stalled += 1
        if (found := error(current)) < lowest:
            best, lowest, stalled = current, found, 0
        if stalled == _PATIENCE:
            break
        if stalled == _PATIENCE // 2:
            rate /= 2
    return best
