"""Sums, recursions and folds over a log's episodes, with one value a row and no padding to the longest."""

from collections.abc import Iterator

import numpy as np

from dropac.data.logs.log import Log
from dropac.maths.recursion import doubly_robust_returns
from dropac.maths.streams import Purpose, stream


def horizon(log: Log) -> int:
    """The log says nothing about later steps than its longest episode has."""
    return int(log.lengths.max())


def steps_left(log: Log) -> np.ndarray:
    """Before the time limit, this row included. A truncated episode shows its own limit; others get the horizon."""
    limits = np.where(log.truncated[log.starts[1:] - 1], log.lengths, horizon(log))
    return on_rows(log, limits) - log.steps


def discounted_steps(count: np.ndarray, gamma: float) -> np.ndarray:
    """1 + γ + … over `count` steps."""
    return count.astype(float) if gamma == 1 else (1 - gamma**count) / (1 - gamma)


def continues(log: Log) -> np.ndarray:
    return ~(log.terminated | log.truncated)


def on_rows(log: Log, by_episode: np.ndarray) -> np.ndarray:
    return np.repeat(by_episode, log.lengths)


def by_episode(log: Log, values: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, log.starts[:-1])


def following(log: Log, values: np.ndarray) -> np.ndarray:
    """The next row's value, or 0 on an episode's last row."""
    return np.where(continues(log), np.roll(values, -1), 0)


def running_sum(log: Log, values: np.ndarray) -> np.ndarray:
    sums = np.empty(len(log))
    for rows, inside in _blocks(log):
        sums[rows[inside]] = values[rows].cumsum(0)[inside]
    return sums


def corrected_returns(
    log: Log, gamma: float, rewards: np.ndarray, v: np.ndarray, q: np.ndarray, ratio: np.ndarray
) -> np.ndarray:
    """Each row's doubly robust estimate of Q, by the critic's recursion."""
    terms = [rewards, gamma * continues(log), *(following(log, values) for values in (v, q, ratio))]
    returns = np.empty(len(log))
    for rows, inside in _blocks(log):
        returns[rows[inside]] = doubly_robust_returns(*(term[rows] for term in terms))[inside]
    return returns


def returns_to_go(log: Log, gamma: float) -> np.ndarray:
    zero = np.zeros(len(log))
    return corrected_returns(log, gamma, log.rewards, zero, zero, zero + 1)


def _blocks(log: Log) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows as [time, episodes], for episodes within a factor of two in length. Padding repeats the last row."""
    lengths = log.lengths
    octaves = np.ceil(np.log2(lengths))
    for octave in np.unique(octaves):
        chosen = np.flatnonzero(octaves == octave)
        time = np.arange(lengths[chosen].max())[:, None]
        yield log.starts[chosen] + np.minimum(time, lengths[chosen] - 1), time < lengths[chosen]


def folds(log: Log, count: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Masks of the episodes to fit on and to score. With one fold, or one episode, they are the same."""
    count = min(count, log.n_episodes)
    fold_of = stream(seed, Purpose.FOLDS).permutation(log.n_episodes) % count
    return [((fold_of != fold) | (count == 1), fold_of == fold) for fold in range(count)]
