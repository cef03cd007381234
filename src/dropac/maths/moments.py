"""Running mean and variance."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    total: int
    """The number of values."""
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def empty(cls, *shape: int) -> "Moments":
        return cls(0, np.zeros(shape), np.zeros(shape))

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Returns the moments of `values` along its first axis."""
        # NumPy's `mean` and `var` give the same numbers, and take three times as long on a block's few rows.
        mean = np.add.reduce(values, 0, np.float64) / len(values)
        deviations = values - mean
        return cls(len(values), mean, np.add.reduce(np.square(deviations, out=deviations)) / len(values))

    def merged(self, other: "Moments") -> "Moments":
        """Returns the moments of both sets of values together (Chan et al. 1979)."""
        total = self.total + other.total
        share = other.total / total
        shift = other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        return Moments(total, self.mean + share * shift, within + share * (1 - share) * shift**2)

    def spread(self) -> np.ndarray:
        """Returns the standard deviation, or 1 where the values vary by no more than float32 rounding."""
        std = np.sqrt(self.variance)
        return np.where(std > 1e-7 * np.abs(self.mean) + 1e-20, std, 1.0)
