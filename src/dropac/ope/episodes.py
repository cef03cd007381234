"""Sums, recursions and folds over a log's episodes, with one value a row and no padding to the longest episode."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.maths.recursion import doubly_robust_returns
from dropac.maths.streams import Purpose, stream

CELLS_AT_ONCE = 2**22
"""The most numbers that a temporary array of [rows, actions] or [rows, features] holds."""


class Fold(NamedTuple):
    """Masks of the episodes that a model is fitted on, and of those that it scores."""

    training: np.ndarray
    scored: np.ndarray


def folds(log: Log, count: int, seed: int) -> list[Fold]:
    """Returns a random split of the episodes, by cluster. With one fold, a model scores what it was fitted on."""
    clusters = log.episode_clusters
    count = min(count, clusters.max() + 1)
    fold_of = stream(seed, Purpose.FOLDS).permutation(clusters.max() + 1)[clusters] % count
    return [Fold((fold_of != fold) | (count == 1), fold_of == fold) for fold in range(count)]


def chunks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    """Splits row indices so that `width` numbers for each row of a chunk fit in little memory."""
    step = max(1, CELLS_AT_ONCE // width)
    return [rows[first : first + step] for first in range(0, len(rows), step)]


def largest_design_effect(log: Log) -> float:
    """Returns the factor by which clusters raise a variance at worst: when each takes one action throughout."""
    return float(np.square(np.bincount(log.episode_clusters)).sum() / log.n_episodes)


def horizon(log: Log) -> int:
    """Returns the length of the longest episode. The log says nothing about later steps."""
    return int(log.lengths.max())


def cut_short(log: Log) -> np.ndarray:
    """Returns a mask of the episodes that went on after their last row, at steps within the horizon."""
    unfinished = np.zeros(log.n_episodes, bool) if log.unfinished is None else log.unfinished
    return unfinished & (log.lengths < horizon(log))


def timed_out(log: Log) -> np.ndarray:
    """Returns a mask of the episodes that a time limit ended."""
    return log.truncated[log.starts[1:] - 1] & ~cut_short(log)


def steps_left(log: Log) -> np.ndarray:
    """Returns each row's steps to its episode's time limit, or else to the horizon. The row itself counts."""
    return on_rows(log, np.where(timed_out(log), log.lengths, horizon(log))) - log.steps


def continues(log: Log) -> np.ndarray:
    """Returns a mask of the rows that are followed by a row of the same episode."""
    return ~(log.terminated | log.truncated)


def cut_rows(log: Log) -> np.ndarray:
    """Returns a mask of the last rows of the episodes that were cut short."""
    return on_rows(log, cut_short(log)) & ~continues(log)


def censoring_weights(log: Log) -> np.ndarray:
    """Returns each row's inverse probability of censoring weight (Robins & Rotnitzky 1992).

    The episodes that the log follows past a step also stand for those that it cuts short at that step. So their
    rows weigh more than 1, and a row after which the episode was cut weighs 0.
    """
    followed = continues(log)
    cut = cut_rows(log)
    odds_of_a_cut = np.bincount(log.steps, cut) / np.maximum(np.bincount(log.steps, followed), 1)
    return np.where(followed, 1 + odds_of_a_cut[log.steps], ~cut)


def discounted_steps(count: np.ndarray, gamma: float) -> np.ndarray:
    """Returns 1 + γ + γ² + … over `count` steps."""
    return count.astype(float) if gamma == 1 else (1 - gamma**count) / (1 - gamma)


def on_rows(log: Log, episode_values: np.ndarray) -> np.ndarray:
    """Repeats each episode's value on its rows."""
    return np.repeat(episode_values, log.lengths)


def rows_in(log: Log, episodes: np.ndarray) -> np.ndarray:
    """Returns the indices of the rows of the episodes that a mask marks."""
    return np.flatnonzero(on_rows(log, episodes))


def episode_sums(log: Log, values: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, log.starts[:-1])


def following(log: Log, values: np.ndarray) -> np.ndarray:
    """Returns the next row's value, or 0 on an episode's last row."""
    return np.where(continues(log), np.roll(values, -1), 0)


def running_sums(log: Log, values: np.ndarray) -> np.ndarray:
    """Returns the sum over each row and the rows before it in its episode."""
    sums = np.empty(len(log))
    for rows, inside in _padded_blocks(log):
        sums[rows[inside]] = values[rows].cumsum(0)[inside]
    return sums


def corrected_returns(log: Log, gamma: float, v: np.ndarray, q: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """Returns each row's doubly robust estimate of Q, by the recursion that the critic uses."""
    terms = [log.rewards, gamma * continues(log), *(following(log, values) for values in (v, q, ratio))]
    returns = np.empty(len(log))
    for rows, inside in _padded_blocks(log):
        returns[rows[inside]] = doubly_robust_returns(*(term[rows] for term in terms))[inside]
    return returns


def returns_to_go(log: Log, gamma: float) -> np.ndarray:
    """Returns the discounted sum of the rewards from each row to its episode's end."""
    zero = np.zeros(len(log))
    return corrected_returns(log, gamma, zero, zero, zero + 1)


def _padded_blocks(log: Log) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields row indices as [time, episodes], for episodes within a factor of two in length, and which are real."""
    lengths = log.lengths
    octaves = np.ceil(np.log2(lengths))
    for octave in np.unique(octaves):
        chosen = np.flatnonzero(octaves == octave)
        time = np.arange(lengths[chosen].max())[:, None]
        yield log.starts[chosen] + np.minimum(time, lengths[chosen] - 1), time < lengths[chosen]
