"""95% confidence intervals, the paired bootstrap, and the effective sample size."""

import math
from collections.abc import Callable, Sequence

import numpy as np


def effective_sample_size(weights: np.ndarray) -> float:
    """Returns Kish's (Σw)² / Σw² for weights of 0 or more: how many equal weights would be as precise."""
    largest = weights.max()
    if not 0 < largest < np.inf:
        return 0.0
    scaled = weights / largest
    return float(scaled.sum() ** 2 / np.square(scaled).sum())


def typical_size(terms: np.ndarray) -> float:
    """Returns Σx³ / Σx² of the positive terms: the size of those that make up their variance."""
    largest = terms.max()
    if not 0 < largest < np.inf:
        return 0.0
    scaled = np.maximum(terms, 0) / largest
    return float(largest * (scaled**3).sum() / np.square(scaled).sum())


def simplex_least_squares(errors: np.ndarray) -> np.ndarray:
    """Returns the shares, 0 or more and with a sum of 1, that give a blend of these columns the least norm."""
    from scipy.optimize import nnls

    # Least squares with a row that asks for a sum of 1 has the same direction as the optimum on the simplex.
    system = np.vstack([errors / (np.linalg.norm(errors[:, -1]) or 1), np.ones(errors.shape[1])])
    shares = nnls(system, np.append(np.zeros(len(errors)), 1), maxiter=1000)[0]
    return shares / shares.sum()


def student_quantile(degrees: float) -> float:
    """Returns how many standard errors a 95% interval reaches to each side."""
    # Imported late: it takes longer than NumPy does, and learning through Python never needs it.
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 0.975))


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Returns the 95% interval for the mean, or None for a single value.

    It is Student's, unless the values are successes and failures: each either 0 or one same prize. Student's
    interval is then too narrow, and has no width at all when the values are equal.
    """
    if len(values) < 2:
        return None
    prizes = [value for value in values if value != 0]
    prize = float(prizes[0]) if prizes else 1.0
    if len(set(prizes)) <= 1 and (prize == 1 or len(prizes) > 1):
        ends = [prize * rate + 0.0 for rate in _success_rate_interval(len(prizes), len(values))]
        return min(ends), max(ends)
    half_width = student_quantile(len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values) - half_width), float(np.mean(values) + half_width)


def _success_rate_interval(successes: int, trials: int) -> tuple[float, float]:
    """Returns Clopper and Pearson's exact interval."""
    from scipy.special import betaincinv

    failures = trials - successes
    low = betaincinv(successes, failures + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, failures, 0.975) if failures else 1.0
    return float(low), float(high)


class Bootstrap:
    """Resamples of independent clusters. Statistics that share them are paired, so they can be subtracted.

    A statistic comes back as an array of draws, of which the first is its value on the sample itself.
    """

    RESAMPLES = 1000
    MOST_GROUPS = 2000
    _CELLS_AT_ONCE = 2**20

    def __init__(
        self, units: int, rng: np.random.Generator, most_groups: int = MOST_GROUPS, clusters: np.ndarray | None = None
    ) -> None:
        """`clusters` numbers each unit's cluster, from 0 with no gaps. A cluster's units are drawn together."""
        self.clusters = np.arange(units) if clusters is None else clusters
        count = int(self.clusters.max()) + 1
        # Random groups of clusters are as independent as the clusters, and keep the cost from growing with the sample.
        self.groups = min(count, most_groups)
        self.group_of = rng.permutation(count)[self.clusters] % self.groups
        picks = rng.integers(self.groups, size=(self.RESAMPLES, self.groups))
        resampled = [np.bincount(row, minlength=self.groups) for row in picks]
        self._counts = np.column_stack([np.ones(self.groups), *resampled])

    def draws(self, statistic: Callable[[np.ndarray], np.ndarray], width: int) -> np.ndarray:
        """Returns the draws of a statistic that maps counts [groups, draws] to [..., draws].

        `width` is how many numbers the statistic holds for each draw while it works.
        """
        step = max(1, self._CELLS_AT_ONCE // width)
        chunks = (self._counts[:, first : first + step] for first in range(0, self.RESAMPLES + 1, step))
        return np.concatenate([statistic(np.ascontiguousarray(chunk)) for chunk in chunks], -1)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Returns the draws of the mean of one value a unit."""
        return np.bincount(self.group_of, values) @ self._counts / (np.bincount(self.group_of) @ self._counts)


def bootstrap_interval(draws: np.ndarray, degrees: float) -> tuple[float, float]:
    """Returns the 95% interval that holds both the percentile interval, which follows skew, and Student's."""
    half_width = student_quantile(degrees) * draws[1:].std()
    low, high = np.quantile(draws[1:], [0.025, 0.975])
    return float(min(low, draws[0] - half_width)), float(max(high, draws[0] + half_width))
