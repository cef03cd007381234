"""Gaussian densities over the range of a log's continuous actions."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtr

from dropac.data.logs.log import Log
from dropac.maths.arrays import Array, namespace, special
from dropac.maths.distributions import normal_log_density
from dropac.maths.moments import Moments


class ActionRange(NamedTuple):
    """Each field has one entry for each dimension of the action."""

    low: np.ndarray
    high: np.ndarray
    spread: np.ndarray
    clipped_low: np.ndarray
    clipped_high: np.ndarray
    """Whether actions pile up on that end. There a propensity is a probability, and not a density."""

    @classmethod
    def of(cls, log: Log) -> "ActionRange":
        low, high = log.actions.min(0), log.actions.max(0)
        clipped = (((log.actions == end).sum(0) > 1) | (low == high) for end in (low, high))
        return cls(low, high, Moments.empty(len(low)).including(log.actions).spread(), *clipped)

    def sides(self, actions: np.ndarray) -> np.ndarray:
        """−1 or 1 for an action that was clipped to the low or the high end, and 0 for any other."""
        on_low, on_high = (actions <= self.low) & self.clipped_low, (actions >= self.high) & self.clipped_high
        return np.select([on_high, on_low], [1, -1]).astype(np.float32)

    @property
    def varying(self) -> np.ndarray:
        return self.high > self.low

    @property
    def log_volume(self) -> float:
        return float(np.log((self.high - self.low)[self.varying]).sum())


def clipped_normal_log_prob(action: Array, side: Array, mean: Array, log_std: Array) -> Array:
    """For each dimension: the density inside the range, and on an end the mass that lies beyond it."""
    xp = namespace(mean)
    beyond = special(mean).log_ndtr(side * (mean - action) * xp.exp(-log_std))
    return xp.where(side == 0, normal_log_density(action, mean, log_std), beyond)


def kernel_log_prob(log: Log, draws: np.ndarray, width: float) -> np.ndarray:
    """Of each logged action, under kernels of `width` spreads around a policy's actions [rows, draws, dimensions].

    Each dimension integrates to 1 over the logged range: a kernel is clipped where the log was, and else cut off.
    """
    span = ActionRange.of(log)
    std, sides = width * span.spread, span.sides(log.actions)

    def around(centre: np.ndarray) -> np.ndarray:
        centre = centre.clip(span.low, span.high)
        lost = (
            ndtr((span.low - centre) / std) * ~span.clipped_low + ndtr((centre - span.high) / std) * ~span.clipped_high
        )
        log_prob = clipped_normal_log_prob(log.actions, sides, centre, np.log(std)) - np.log1p(-lost)
        return log_prob[:, span.varying].sum(1)

    return logsumexp([around(centre) for centre in draws.swapaxes(0, 1)], 0) - np.log(draws.shape[1])
