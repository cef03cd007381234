"""Values that lie far from all the others: a faulty reading, a mark for a missing value, or a rare large reward.

They are found by a gap: sorted by size, one value is many times the one before it. A signal that grows step by step
has no gap, however large it gets, and a standard deviation cannot find them because they inflate it.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_READING_GAP = 20
_LARGE_REWARD_GAP = 30
_WILD_GAP = 300
_WILD_ENDING_GAP = 10_000
"""Larger, because real prizes and fines come when an episode terminates."""
_CHANGES_TO_KNOW = 50
"""A column that has changed less often, such as a goal, has not shown its range. It takes a wild gap to be suspect."""
USUAL_SHARE = 0.8
"""At least this share of the values is usual."""
_ROWS_TO_START_FROM = 10_000
_NINES = [round(10**digits - 10**-decimals, 6) for digits in range(3, 16) for decimals in range(7 if digits < 9 else 1)]


class Outlier(NamedTuple):
    row: int
    value: float
    column: int = 0


def largest_usual(sizes: np.ndarray, known: float, gap: float) -> float:
    """Returns the largest of `sizes` below the first gap. `known` is a size that is usual, or 0 if there is none."""
    if not known and sizes.any():
        known = float(np.quantile(sizes[sizes > 0], USUAL_SHARE, method="lower"))
    ladder = np.append(np.float64(known), np.sort(sizes[sizes > known]))
    jumps = np.flatnonzero(ladder[1:] > gap * ladder[:-1])
    return float(ladder[jumps[0] if jumps.size else -1])


class ReadingFilter:
    """Keeps wild readings out of the statistics by which observations are standardised."""

    def __init__(self, centre: Any = None, reach: Any = None, wild: Any = (), changes: Any = 0) -> None:
        self.centre = centre
        self.reach = reach
        """For each column, how far from the centre its usual values lie. A column of categories has no limit."""
        self.wild: dict[int, np.ndarray] = dict(wild)
        """The distinct wild values of each column that has had any."""
        self.changes = changes

    @classmethod
    def trusting(cls, columns: int) -> "ReadingFilter":
        """Returns a filter that lets every value through."""
        return cls(np.zeros(columns), np.full(columns, np.inf))

    def tamed(self, values: np.ndarray, categories: tuple[int, ...], total: int) -> tuple[np.ndarray, list[Outlier]]:
        """Returns [rows, columns] values with the wild ones at their column's centre, and each column's first.

        `total` counts the rows so far, with these.
        """
        if self.centre is None:
            sample = np.ma.masked_invalid(values[:: math.ceil(len(values) / _ROWS_TO_START_FROM)])
            self.centre = np.ma.median(sample, 0).filled(0).astype(float)
            self.reach = np.where(categories, np.inf, 0)
        furthest = np.maximum(np.fmax.reduce(values) - self.centre, self.centre - np.fmin.reduce(values))
        self.changes = self.changes + (values[1:] != values[:-1]).sum(0)
        gaps = np.where(self.changes < _CHANGES_TO_KNOW, _WILD_GAP, _READING_GAP)
        is_suspect = furthest > gaps * self.reach
        self.reach = np.where(is_suspect, self.reach, np.maximum(self.reach, furthest))
        tamed, found = values, []
        for column in np.flatnonzero(is_suspect).tolist():
            is_new = column not in self.wild
            rows = self._wild_rows(values[:, column], column, gaps[column], total)
            if rows.size:
                tamed = values.copy() if tamed is values else tamed
                tamed[rows, column] = self.centre[column]
                found += [Outlier(int(rows[0]), float(values[rows[0], column]), column)] * is_new
        return tamed, found

    def to_tree(self) -> dict[str, Any]:
        return {"centre": self.centre, "reach": self.reach, "wild": list(self.wild.items()), "changes": self.changes}

    def _wild_rows(self, values: np.ndarray, column: int, gap: float, total: int) -> np.ndarray:
        distances = np.nan_to_num(np.abs(values - self.centre[column]))
        self.reach[column] = largest_usual(distances, self.reach[column], gap)
        rows = np.flatnonzero(distances > self.reach[column])
        if not rows.size:
            return rows
        self.wild[column] = np.union1d(self.wild.get(column, []), values[rows])
        # A fault is rare, and a mark is always the same. Many different values mean that the signal has moved.
        if len(self.wild[column]) <= 5 + total / 1000:
            return rows
        self.reach[column] = distances.max()
        return rows[:0]


@dataclass
class RewardSizes:
    """Tells usual rewards from rare large ones, which count in full, and from a wild one, which counts if it recurs."""

    centre: float | None = None
    """Where sizes are measured from: 0, unless the rewards have a large offset."""
    largest: float = 0.0
    """The size of the largest reward that counts."""
    largest_usual: float = 0.0
    wild: float | None = None
    """The size of the wild reward, while there has been only one."""

    @property
    def limit(self) -> float:
        """A reward of a larger size is set aside."""
        return math.inf if self.wild is None else self.wild / 2

    def sort(self, rewards: np.ndarray, terminated: np.ndarray) -> tuple[np.ndarray, np.ndarray, Outlier | None]:
        """Takes in consecutive rewards. Returns which of them count, which are usual, and the one that is set aside."""
        if self.centre is None:
            median = float(np.median(rewards))
            spread = np.quantile(np.abs(rewards - median), USUAL_SHARE)
            self.centre = median if 0 < _LARGE_REWARD_GAP * spread < abs(median) else 0.0
        sizes = np.abs(rewards - self.centre)
        outlier = None
        if sizes.max() > self.largest_usual:
            outlier = self._set_aside(rewards, sizes, terminated)
            self.largest_usual = largest_usual(sizes, self.largest_usual, _LARGE_REWARD_GAP)
        counts = sizes <= self.limit
        self.largest = float(sizes.max(initial=self.largest, where=counts))
        return counts, sizes <= self.largest_usual, outlier

    def _set_aside(self, rewards: np.ndarray, sizes: np.ndarray, terminated: np.ndarray) -> Outlier | None:
        limits = [largest_usual(sizes, self.largest, gap) for gap in (_WILD_ENDING_GAP, _WILD_GAP)]
        is_wild = sizes > np.minimum(np.where(terminated, *limits), self.limit)
        # Every row of a late reward's span holds that one reward.
        firsts = np.flatnonzero(is_wild & (np.diff(rewards, prepend=np.inf) != 0))
        # A reward is not wild if one that ended an episode is as large.
        if len(firsts) == 1 and self.wild is None and sizes[~is_wild].max(initial=0) < sizes[firsts[0]] / 2:
            self.wild = float(sizes[firsts[0]])
            return Outlier(int(firsts[0]), float(rewards[firsts[0]]))
        if len(firsts):
            self.wild = None
        return None


def missing_marks(amounts: np.ndarray) -> np.ndarray:
    """Returns which of a log's amounts are all nines, such as −9999, and far from the rest, however many they are."""
    # Rounding undoes the error of subtracting a cost and adding it again.
    are_nines = np.isin(np.abs(amounts).round(6), _NINES)
    rest = amounts[~are_nines]
    if not are_nines.any() or not rest.any():
        return np.zeros(len(amounts), bool)
    is_far = np.abs(amounts) > _LARGE_REWARD_GAP * largest_usual(np.abs(rest), 0.0, _LARGE_REWARD_GAP)
    # Among sales in the thousands, −9999 is not large, but it is the only large loss.
    return are_nines & (is_far | (amounts < _LARGE_REWARD_GAP * min(rest.min(), 0)))


def describe_reading(name: str, value: float, place: str) -> str:
    return (
        f"{name} is {value:.6g} {place}, far from its other values. It is left out when observations are scaled. "
        "Check the sensor or, if this marks a missing value in a log, leave such cells empty."
    )


def describe_reward(value: float, place: str) -> str:
    return f"The reward {place} is {value:.6g}, far from all the others, and so looks like a fault."
