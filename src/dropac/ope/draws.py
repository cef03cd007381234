"""An estimate with its bootstrap draws, and with the doubts that resampling cannot see."""

from dataclasses import dataclass

import numpy as np

from dropac.maths.intervals import bootstrap_interval
from dropac.ope.results import Estimate


@dataclass(frozen=True)
class Draws:
    values: np.ndarray
    """The estimate, then its value in each resample of episodes."""
    degrees: float
    """Of freedom: few, when few episodes make up the variance."""
    unseen: tuple[float, float] = (0.0, 0.0)
    """How far below and above an outcome too rare to have been weighted could put the truth."""
    bias: float = 0.0
    """An allowance, added on both sides."""

    @property
    def error(self) -> float:
        return float(self.values[1:].std())

    def __sub__(self, other: "Draws") -> "Draws":
        unseen = max(self.unseen[0], other.unseen[1]), max(self.unseen[1], other.unseen[0])
        # Two equal values differ by rounding, in the same way in every resample.
        bias = self.bias + other.bias + 1e-9 * abs(float(self.values[0]))
        return Draws(self.values - other.values, min(self.degrees, other.degrees), unseen, bias)

    def estimate(self) -> Estimate:
        value = float(self.values[0])
        if self.degrees < 1 or not np.isfinite(self.values).all():
            return Estimate(value, None)
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = bootstrap_interval(self.values, self.degrees)
        low, high = min(low, value - self.unseen[0]) - self.bias, max(high, value + self.unseen[1]) + self.bias
        return Estimate(value, (float(low), float(high)) if np.isfinite([low, high]).all() else None)


def effective_count(sizes: np.ndarray) -> float:
    """(Σx)² / Σx²: how many of these non-negative terms carry their sum."""
    largest = sizes.max()
    return float((sizes / largest).sum() ** 2 / np.square(sizes / largest).sum()) if 0 < largest < np.inf else 0.0


def degrees_of_freedom(terms: np.ndarray) -> float:
    """Satterthwaite's, for the variance of a mean of these terms."""
    return min(2 * effective_count(np.square(terms - terms.mean())) or np.inf, len(terms) - 1)
