"""Importance weights, kept as logarithms because their products soon leave the range of a float."""

import numpy as np
from scipy.sparse import csr_array

from dropac.data.logs.log import Log
from dropac.ope.draws import effective_count
from dropac.ope.episodes import horizon, on_rows, running_sum
from dropac.ope.kernel import kernel_log_prob
from dropac.ope.policies import Decisions

ENOUGH_EPISODES = 30
"""The effective sample size below which weights are not believed."""
_NEGLIGIBLE_DISCOUNT = 0.005
_KERNEL_WIDTHS = np.geomspace(0.04, 0.6, 9)


class Weights:
    """A finished episode keeps its last weight, so it counts in every later step's total (Thomas & Brunskill 2016)."""

    def __init__(self, log: Log, log_ratios: np.ndarray, gamma: float, kernel_width: float | None = None) -> None:
        self.log, self.log_ratios, self.gamma, self.kernel_width = log, log_ratios, gamma, kernel_width
        self.steps, self.horizon = log.steps, horizon(log)
        self.log_weights = running_sum(log, log_ratios)
        self.log_final = self.log_weights[log.starts[1:] - 1]
        self._lengths, self._length_of = np.unique(log.lengths, return_inverse=True)
        self._lengths_passed = np.searchsorted(self._lengths, np.arange(self.horizon), "right")
        self._final_peaks = _peaks(self.log_final, self._length_of, len(self._lengths))
        finished = np.append(-np.inf, np.maximum.accumulate(self._final_peaks))[self._lengths_passed]
        self._peaks = np.maximum(_peaks(self.log_weights, self.steps, self.horizon), finished)
        self.relative = np.exp(self.log_weights - self._peaks[self.steps])
        """Each row's weight over the largest at its step."""
        totals, squares = (
            Totals(self, np.zeros(log.n_episodes, int), power)(np.ones((1, 1)))[:, 0] for power in (1, 2)
        )
        self.effective_sizes = totals**2 / squares * (totals >= 1 - 1e-9)
        """Kish's, in episodes, at each step."""
        self.shares = self.relative / totals[self.steps]
        self.reach = int((gamma ** np.arange(self.horizon) >= _NEGLIGIBLE_DISCOUNT).sum())
        """The steps that matter under the discount."""

    @classmethod
    def of(cls, log: Log, decisions: Decisions, log_propensities: np.ndarray, gamma: float) -> "Weights":
        """A policy with no density gets the narrowest kernel that leaves enough episodes, or else the most."""
        if decisions.log_prob is not None:
            return cls(log, decisions.log_prob - log_propensities, gamma)
        # n^0.8 is the rate at which a kernel's squared bias and its variance balance.
        wanted = max(3 * ENOUGH_EPISODES, log.n_episodes**0.8)
        best: list[Weights] = []
        for width in _KERNEL_WIDTHS.tolist():
            weights = cls(log, kernel_log_prob(log, decisions.actions, width) - log_propensities, gamma, width)
            if weights.effective_size >= wanted:
                return weights
            best = [max([*best, weights], key=lambda found: found.effective_sizes[: found.reach].mean())]
        return best[0]

    @property
    def effective_size(self) -> float:
        return float(self.effective_sizes[: self.reach].min())

    @property
    def usable_steps(self) -> int:
        """How many steps pass before too few episodes carry the weight. One step's noise cannot pile up."""
        too_few = self.effective_sizes < min(ENOUGH_EPISODES, 0.9 * self.log.n_episodes)
        return int(too_few.argmax()) if too_few.any() and self.horizon > 1 else self.horizon

    @property
    def rewarded_rows(self) -> float:
        """How many rows, in effect, carry the weighted sum of rewards."""
        return effective_count(self.shares * np.abs(self.log.rewards) * self.gamma**self.steps * self.usable)

    @property
    def usable(self) -> np.ndarray:
        return self.steps < self.usable_steps

    @property
    def on_policy(self) -> bool:
        return self.kernel_width is None and bool(np.abs(self.log_ratios).max() < 1e-4)

    def by_step(self, values: np.ndarray, group_of: np.ndarray) -> csr_array:
        """[steps, groups]: sums of one value a row over groups of episodes."""
        return csr_array((values, (self.steps, on_rows(self.log, group_of))))


class Totals:
    """The sum of the relative weights at each step, as a function of how often each group of episodes counts."""

    def __init__(self, weights: Weights, group_of: np.ndarray, power: int = 1) -> None:
        self.running = weights.by_step(weights.relative**power, group_of)
        final = np.exp(power * (weights.log_final - weights._final_peaks[weights._length_of]))
        self.finished = csr_array((final, (weights._length_of, group_of)))
        self.passed, self.final_peaks = weights._lengths_passed, power * weights._final_peaks[:, None]
        self.peaks = power * weights._peaks[:, None]

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        """[groups, draws] to [steps, draws]. Never 0, so that a step with no weight left adds nothing."""
        with np.errstate(divide="ignore"):
            finished = np.logaddexp.accumulate(np.log(self.finished @ counts) + self.final_peaks)
        finished = np.vstack([np.full(counts.shape[1], -np.inf), finished])[self.passed]
        return np.maximum(self.running @ counts + np.exp(finished - self.peaks), 1e-100)


def _peaks(log_weights: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
    """The largest at each index; finite, so that it can be subtracted from the logarithm of 0."""
    peaks = np.full(size, -1e300)
    np.maximum.at(peaks, index, log_weights)
    return peaks
