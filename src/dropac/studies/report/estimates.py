"""Summaries of scores over seeds. Each takes one array of seeds' scores for each task."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from dropac.maths.intervals import Bootstrap, bootstrap_interval, mean_interval

_Z = float(stats.norm.ppf(0.975))


class Estimate(NamedTuple):
    """A value and its 95% interval, which a single seed does not have."""

    value: float
    low: float | None = None
    high: float | None = None


def mean(scores: np.ndarray) -> Estimate:
    return Estimate(float(scores.mean()), *(mean_interval(scores.tolist()) or ()))


def interquartile_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs. The bootstrap redraws the seeds within each task."""
    value = float(stats.trim_mean(np.concatenate(tasks), 0.25))
    if min(map(len, tasks)) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(np.sort(scores), (2 * Bootstrap.RESAMPLES, len(scores))) for scores in tasks])
    draws = np.append(value, stats.trim_mean(resampled, 0.25, axis=1))
    return Estimate(value, *bootstrap_interval(draws, degrees=resampled.shape[1] - len(tasks)))


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that one of our runs beats one of theirs on a task drawn at random. A tie counts half.

    The interval is a score interval with Hanley and McNeil's variance. A bootstrap would claim certainty
    whenever a few seeds happen not to overlap.
    """
    pairs = list(zip(ours, theirs, strict=True))
    value = float(np.mean([(np.sign(np.subtract.outer(x, y)).mean() + 1) / 2 for x, y in pairs]))
    m, n = np.array([(len(x), len(y)) for x, y in pairs]).T
    if min(*m, *n) < 2:
        return Estimate(value)

    def excess(p: float) -> float:
        variances = p * (1 - p) * (1 + ((m + n) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / (m * n)
        return (value - p) ** 2 - _Z**2 * variances.sum() / len(pairs) ** 2

    inside = float(np.clip(value, 1e-9, 1 - 1e-9))
    return Estimate(value, float(optimize.brentq(excess, 0, inside)), float(optimize.brentq(excess, inside, 1)))
