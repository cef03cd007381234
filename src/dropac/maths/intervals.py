"""Confidence intervals."""

import math
from collections.abc import Callable, Sequence

import numpy as np


def student_quantile(degrees: float) -> float:
    """How many standard errors a 95% interval reaches to each side."""
    # Imported late: it takes longer than NumPy does, and learning through Python never needs it.
    from scipy.special import stdtrit

    return stdtrit(degrees, 0.975)


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. A single value has none."""
    if len(values) < 2:
        return None
    half_width = student_quantile(len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values) - half_width), float(np.mean(values) + half_width)


class Bootstrap:
    """Resamples of independent units. Statistics that share one are paired, so they can be subtracted.

    A statistic comes back as an array of draws, of which the first is its value on the sample itself.
    """

    RESAMPLES = 1000
    _MOST_GROUPS = 2000
    _CELLS_AT_ONCE = 2**20

    def __init__(self, units: int, rng: np.random.Generator) -> None:
        # Random groups of units are as independent as the units, and keep the cost from growing with the sample.
        self.groups = min(units, self._MOST_GROUPS)
        self.group_of = rng.permutation(units) % self.groups
        picks = rng.integers(self.groups, size=(self.RESAMPLES, self.groups))
        resampled = [np.bincount(row, minlength=self.groups) for row in picks]
        self._counts = np.column_stack([np.ones(self.groups), *resampled])

    def draws(self, statistic: Callable[[np.ndarray], np.ndarray], width: int) -> np.ndarray:
        """`statistic` maps counts [groups, draws] to [..., draws], and holds `width` numbers a draw meanwhile."""
        step = max(1, self._CELLS_AT_ONCE // width)
        chunks = (self._counts[:, first : first + step] for first in range(0, self.RESAMPLES + 1, step))
        return np.concatenate([statistic(np.ascontiguousarray(chunk)) for chunk in chunks], -1)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Draws of the mean of one value a unit."""
        return np.bincount(self.group_of, values) @ self._counts / (np.bincount(self.group_of) @ self._counts)


def bootstrap_interval(draws: np.ndarray, degrees: float) -> tuple[float, float]:
    """The 95% interval that holds both the percentile interval, which follows skew, and Student's."""
    half_width = student_quantile(degrees) * draws[1:].std()
    low, high = np.quantile(draws[1:], [0.025, 0.975])
    return float(min(low, draws[0] - half_width)), float(max(high, draws[0] + half_width))
