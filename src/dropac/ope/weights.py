"""Importance weights, and the kernel that gives weights to a policy with no density."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logsumexp, ndtr

from dropac.data.logs.log import Log
from dropac.maths.arrays import Array, namespace, special
from dropac.maths.distributions import normal_log_density
from dropac.maths.intervals import Bootstrap, effective_sample_size
from dropac.maths.moments import Moments
from dropac.ope.episodes import censoring_weights, episode_sums, horizon, on_rows, running_sums

ENOUGH_EPISODES = 30
"""The effective sample size below which weights are not believed."""
_NEGLIGIBLE_DISCOUNT = 0.005
_KERNEL_WIDTHS = np.geomspace(0.04, 0.6, 9).tolist()
_NARROWER = 0.5**0.5


class Weights:
    """The products of the ratios ρ = π/μ along each episode, with the censoring weights.

    They are kept as logarithms, because such products soon leave the range of a float. A finished episode keeps its
    last weight, so it counts in every later step's total (Thomas & Brunskill 2016).
    """

    def __init__(self, log: Log, log_ratios: np.ndarray, gamma: float, kernel: "Kernel | None" = None) -> None:
        self.log = log
        self.gamma = gamma
        self.kernel = kernel
        self.steps = log.steps
        self.horizon = horizon(log)
        self.discounts = gamma**self.steps
        self.reach = int((gamma ** np.arange(self.horizon) >= _NEGLIGIBLE_DISCOUNT).sum())
        """The number of steps that matter under the discount."""
        self.log_ratios = log_ratios
        with np.errstate(divide="ignore"):
            self.log_factors = log_ratios + np.log(censoring_weights(log))
        self.log_weights = running_sums(log, self.log_factors)
        self.log_final = self.log_weights[log.starts[1:] - 1]
        self._totals = _StepTotals(log, self.log_weights)
        totals = self._totals.of_the_sample(power=1)
        self.shares = self._totals.relative / totals[self.steps]
        """Each row's weight over the total at its step."""
        self.effective_sizes = totals**2 / self._totals.of_the_sample(power=2) * (totals >= 1 - 1e-9)
        """The effective sample size at each step, in episodes."""

    @property
    def effective_size(self) -> float:
        return float(self.effective_sizes[: self.reach].min())

    @property
    def enough(self) -> bool:
        return self.effective_size >= ENOUGH_EPISODES - 1e-6

    @property
    def usable_steps(self) -> int:
        """The steps that pass before too few episodes carry the weight. A single step is always used."""
        too_few = self.effective_sizes < min(ENOUGH_EPISODES, 0.9 * self.log.n_episodes)
        return int(too_few.argmax()) if too_few.any() and self.horizon > 1 else self.horizon

    @property
    def usable_shares(self) -> np.ndarray:
        return self.shares * (self.steps < self.usable_steps)

    @property
    def final_shares(self) -> np.ndarray:
        """Each episode's last weight over the total of them."""
        relative = np.exp(self.log_final - max(self.log_final.max(), -1e300))
        return relative / max(relative.sum(), 1)

    @property
    def rewarded_rows(self) -> float:
        """How many rows, in effect, carry the weighted sum of rewards."""
        return effective_sample_size(self.usable_shares * self.discounts * np.abs(self.log.rewards))

    @property
    def on_policy(self) -> bool:
        return self.kernel is None and bool(np.abs(self.log_ratios).max() < 1e-4)

    def kernel_trend(self, terms: np.ndarray) -> np.ndarray:
        """Returns each episode's part in how the weighted sum of these terms would change if the kernel had no width.

        A kernel's bias grows with its squared width, so a second, narrower kernel gives the whole change.
        """
        change = (self._narrower.shares - self.shares) * terms
        return episode_sums(self.log, change) / (1 - _NARROWER**2)

    @cached_property
    def _narrower(self) -> "Weights":
        assert self.kernel is not None
        return self.kernel._replace(width=_NARROWER * self.kernel.width).weights(self.log, self.gamma)

    def normalised_sums(self, terms: np.ndarray, bootstrap: Bootstrap, lengths: np.ndarray) -> np.ndarray:
        """Returns [lengths, draws]: the sum of shares × terms over the first steps, normalised anew in each resample.

        `lengths` rises from 0 to the horizon.
        """
        totals = self._totals.by_group(bootstrap.group_of, power=1)
        sums = self._totals.by_step(self._totals.relative * terms, bootstrap.group_of)

        def statistic(counts: np.ndarray) -> np.ndarray:
            pieces = np.add.reduceat(sums @ counts / totals(counts), lengths[:-1])
            return np.pad(pieces.cumsum(0), ((1, 0), (0, 0)))

        return bootstrap.draws(statistic, self.horizon)


class _StepTotals:
    """The sum of the weights at each step, over running and finished episodes, relative to the largest of them."""

    def __init__(self, log: Log, log_weights: np.ndarray) -> None:
        self.log = log
        self.log_final = log_weights[log.starts[1:] - 1]
        lengths, self.length_of = np.unique(log.lengths, return_inverse=True)
        self.lengths_passed = np.searchsorted(lengths, np.arange(horizon(log)), "right")
        self.final_peaks = _peaks(self.log_final, self.length_of)
        finished = np.append(-np.inf, np.maximum.accumulate(self.final_peaks))[self.lengths_passed]
        self.peaks = np.maximum(_peaks(log_weights, log.steps), finished)
        self.relative = np.exp(log_weights - self.peaks[log.steps])

    def by_step(self, values: np.ndarray, group_of: np.ndarray) -> csr_array:
        """Returns [steps, groups]: the sums of one value a row over groups of episodes."""
        return csr_array((values, (self.log.steps, on_rows(self.log, group_of))))

    def by_group(self, group_of: np.ndarray, power: int) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from how often each group counts, [groups, draws], to the totals, [steps, draws]."""
        running = self.by_step(self.relative**power, group_of)
        final = np.exp(power * (self.log_final - self.final_peaks[self.length_of]))
        by_length = csr_array((final, (self.length_of, group_of)))

        def totals(counts: np.ndarray) -> np.ndarray:
            with np.errstate(divide="ignore"):
                finished = np.logaddexp.accumulate(np.log(by_length @ counts) + power * self.final_peaks[:, None])
            finished = np.vstack([np.full(counts.shape[1], -np.inf), finished])[self.lengths_passed]
            # Never 0, so that a step with no weight left adds nothing.
            return np.maximum(running @ counts + np.exp(finished - power * self.peaks[:, None]), 1e-100)

        return totals

    def of_the_sample(self, power: int) -> np.ndarray:
        return self.by_group(np.zeros(self.log.n_episodes, int), power)(np.ones((1, 1)))[:, 0]


def _peaks(log_weights: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Returns the largest at each index. It is finite, so that it can be subtracted from the logarithm of 0."""
    peaks = np.full(index.max() + 1, -1e300)
    np.maximum.at(peaks, index, log_weights)
    return peaks


class ActionRange(NamedTuple):
    """The range of a log's continuous actions. Each field has one entry for each dimension."""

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
        return cls(low, high, Moments.of(log.actions).spread(), *clipped)

    def sides(self, actions: np.ndarray) -> np.ndarray:
        """Returns −1 or 1 for an action that was clipped to the low or the high end, and 0 for any other."""
        on_low = (actions <= self.low) & self.clipped_low
        on_high = (actions >= self.high) & self.clipped_high
        return np.select([on_high, on_low], [1, -1]).astype(np.float32)

    @property
    def varying(self) -> np.ndarray:
        return self.high > self.low

    @property
    def log_volume(self) -> float:
        return float(np.log((self.high - self.low)[self.varying]).sum())


def clipped_normal_log_prob(action: Array, side: Array, mean: Array, log_std: Array) -> Array:
    """Returns, for each dimension, the log density inside the range, and on an end the log mass beyond it."""
    xp = namespace(mean)
    beyond = special(mean).log_ndtr(side * (mean - action) * xp.exp(-log_std))
    return xp.where(side == 0, normal_log_density(action, mean, log_std), beyond)


def kernel_log_prob(log: Log, centres: np.ndarray, width: float) -> np.ndarray:
    """Returns the log density of each logged action under Gaussian kernels around [rows, draws, dimensions] centres.

    `width` is in standard deviations of the logged actions. Each dimension integrates to 1 over the logged range:
    a kernel is clipped where the log was, and else cut off.
    """
    span = ActionRange.of(log)
    std = width * span.spread
    sides = span.sides(log.actions)

    def around(centre: np.ndarray) -> np.ndarray:
        centre = centre.clip(span.low, span.high)
        lost_below = ndtr((span.low - centre) / std) * ~span.clipped_low
        lost_above = ndtr((centre - span.high) / std) * ~span.clipped_high
        log_prob = clipped_normal_log_prob(log.actions, sides, centre, np.log(std)) - np.log1p(-lost_below - lost_above)
        return log_prob[:, span.varying].sum(1)

    return logsumexp([around(centre) for centre in centres.swapaxes(0, 1)], 0) - np.log(centres.shape[1])


class Kernel(NamedTuple):
    """What stands in for the density of a continuous policy that has none (Kallus & Zhou 2018)."""

    centres: np.ndarray
    log_propensities: np.ndarray
    width: float

    def weights(self, log: Log, gamma: float) -> Weights:
        return Weights(log, kernel_log_prob(log, self.centres, self.width) - self.log_propensities, gamma, self)


def kernel_weights(log: Log, centres: np.ndarray, log_propensities: np.ndarray, gamma: float) -> Weights:
    """Returns the weights of the narrowest kernel that leaves enough episodes, or else of the one that leaves most."""
    # n^0.8 is the rate at which a kernel's squared bias and its variance balance.
    wanted = max(3 * ENOUGH_EPISODES, log.n_episodes**0.8)
    best: list[Weights] = []
    for width in _KERNEL_WIDTHS:
        weights = Kernel(centres, log_propensities, width).weights(log, gamma)
        if weights.effective_size >= wanted:
            return weights
        best = [max([*best, weights], key=lambda each: each.effective_sizes[: each.reach].mean())]
    return best[0]
