"""Each estimator's 95% interval, and the choice of the estimator to recommend.

Resampling episodes shows the noise that the log holds. An interval also allows for what resampling cannot show:
large terms too rare to be well represented, the error of fitting Q̂, and the bias of a kernel.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.maths.intervals import Bootstrap, bootstrap_interval, effective_sample_size, student_quantile, typical_size
from dropac.maths.streams import Purpose, stream
from dropac.ope import estimators
from dropac.ope.decisions import Decisions
from dropac.ope.episodes import censoring_weights, continues, discounted_steps, episode_sums, horizon
from dropac.ope.results import Estimate
from dropac.ope.values import Values
from dropac.ope.weights import Weights

_Z = 1.96
_MAGIC_LENGTHS = 12
_CLEARLY_SMALLER = 0.8
_MANY_REWARDS = 100
_UNEVEN = 1.1
"""Weights are uneven if the largest is this many times their weighted mean."""


class Sides(NamedTuple):
    """Two distances from an estimate, each 0 or more."""

    below: float = 0.0
    above: float = 0.0

    @classmethod
    def toward(cls, shift: float) -> "Sides":
        return cls(max(-shift, 0), max(shift, 0))

    def plus(self, other: "Sides") -> "Sides":
        return Sides(self.below + other.below, self.above + other.above)


_NOTHING = Sides()


@dataclass(frozen=True)
class Draws:
    """An estimate with all that is known about its error."""

    values: np.ndarray
    """The estimate, then its value in each resample of episodes."""
    degrees: float
    """The degrees of freedom of its variance: few, when few episodes make up that variance."""
    large_term: Sides = _NOTHING
    """How far one more large term would move it."""
    bias: Sides = _NOTHING

    @property
    def error(self) -> float:
        return float(self.values[1:].std())

    def centred_on(self, value: float) -> "Draws":
        """Returns an estimate that leans more on Q̂, with these resamples, so that its interval holds if Q̂ is wrong."""
        return replace(self, values=np.append(value, self.values[1:]))

    def __sub__(self, other: "Draws") -> "Draws":
        large_term = Sides(*np.maximum(self.large_term, other.large_term[::-1]))
        # Two equal values differ by rounding, in the same way in every resample.
        rounding = 1e-12 * abs(float(self.values[0]))
        bias = self.bias.plus(Sides(*other.bias[::-1])).plus(Sides(rounding, rounding))
        return Draws(self.values - other.values, min(self.degrees, other.degrees), large_term, bias)

    def estimate(self, possible: tuple[float, float] = (-math.inf, math.inf)) -> Estimate:
        """Returns the value and its interval, both kept within the possible values."""
        value = float(self.values[0])
        if not math.isfinite(value):
            return Estimate(value, None)
        with np.errstate(over="ignore", invalid="ignore"):
            ends = self._interval()
        low, high, value = np.clip([*ends, value], *possible).tolist()
        return Estimate(value, (low, high) if self.degrees >= 1 and np.isfinite(ends).all() else None)

    def _interval(self) -> tuple[float, float]:
        low, high = bootstrap_interval(self.values, self.degrees)
        below, above = (_score_reach(self.error, size) for size in self.large_term)
        return min(low, self.values[0] - below) - self.bias.below, max(high, self.values[0] + above) + self.bias.above


def _score_reach(error: float, large_term: float) -> float:
    """Returns how far the truth may lie from an estimate that drew too few terms of this size.

    Missing terms that add up to d are also missing a multiple of d from the variance, so d² = z² error² + 3 d · size.
    This is a score interval, like Wilson's for a count. With no such term in the log, it is the rule of three.
    """
    shift = 3 * large_term / 2
    return shift + math.hypot(shift, _Z * error)


def _large_term(shares: np.ndarray, surprises: np.ndarray) -> Sides:
    """Returns a large weight times a large surprise, to each side, whether or not the two have met in this log."""
    weight = typical_size(shares)
    return Sides(weight * typical_size(-surprises), weight * typical_size(surprises))


def _degrees_of_freedom(terms: np.ndarray, bootstrap: Bootstrap) -> float:
    """Returns Satterthwaite's degrees of freedom for the variance of a sum of one term an episode."""
    by_cluster = np.bincount(bootstrap.clusters, terms - terms.mean())
    return min(2 * effective_sample_size(np.square(by_cluster)) or np.inf, bootstrap.groups - 1)


def possible_values(log: Log, gamma: float) -> tuple[float, float]:
    """Returns the range that the rewards allow a value.

    The lowest or highest reward counts as a bound only if it recurs. Otherwise, a policy may well go beyond it.
    """
    rewards = log.rewards
    if np.isin(rewards, (0, 1)).all():
        bounds = np.array([0.0, 1.0])
    else:
        bounds = np.array([rewards.min(), rewards.max()])
        recurs = [(rewards == bound).sum() > 1 and np.ptp(bounds) > 0 for bound in bounds]
        bounds = np.where(recurs, bounds, [-np.inf, np.inf])
    if horizon(log) == 1:
        return bounds[0], bounds[1]
    paid_steps = discounted_steps(np.array(horizon(log)), gamma) if rewards[continues(log)].any() else 1
    return float(min(bounds[0], 0) * paid_steps), float(max(bounds[1], 0) * paid_steps)


def wpdis_draws(weights: Weights, bootstrap: Bootstrap) -> Draws:
    rewards = weights.discounts * weights.log.rewards
    surprises = rewards - np.bincount(weights.steps, weights.shares * rewards)[weights.steps]
    degrees = _degrees_of_freedom(episode_sums(weights.log, weights.shares * surprises), bootstrap)
    draws = estimators.weighted_per_decision_importance_sampling(weights, bootstrap)
    return Draws(draws, degrees, _large_term(weights.shares, surprises))


class Estimates:
    """The draws of every estimator for one policy."""

    def __init__(self, weights: Weights, values: Values, bootstrap: Bootstrap, seed: int) -> None:
        self.weights = weights
        self.values = values
        self.bootstrap = bootstrap
        self.seed = seed
        self.differences = estimators.temporal_differences(weights, values)
        spaced = np.geomspace(1, weights.horizon, _MAGIC_LENGTHS).round().astype(int)
        self.lengths = np.unique([0, weights.usable_steps, *spaced])
        self.partial_wdr = estimators.weighted_doubly_robust(weights, values, bootstrap, self.lengths)

    def by_name(self, decisions: Decisions) -> dict[str, Draws]:
        weights, values = self.weights, self.values
        # Plain weights can overflow, and then their estimators have no value.
        with np.errstate(over="ignore", invalid="ignore"):
            model_free = {
                "is": self._mean(estimators.importance_sampling(weights)),
                "pdis": self._mean(estimators.per_decision_importance_sampling(weights)),
                "wis": self._wis(),
                "wpdis": wpdis_draws(weights, self.bootstrap),
            }
            dr = self._mean(estimators.doubly_robust(weights, values))
            mrdr = self._mean(estimators.more_robust_doubly_robust(weights, values, decisions, self.seed))
        wdr = self._wdr(weights.horizon)
        # With a kernel, an estimator that has no Q̂ estimates the smoothed policy, so it is also off by Q̂'s correction.
        smoothing = wdr.bias.plus(Sides.toward(estimators.modelled_smoothing(weights, values, weights.horizon)))
        found = {
            **{name: replace(draws, bias=smoothing) for name, draws in model_free.items()},
            "dm": self._wdr(0),
            "dr": replace(dr, large_term=wdr.large_term, bias=wdr.bias),
            "wdr": wdr,
            "magic": self._magic(wdr),
            "mrdr": replace(mrdr, large_term=wdr.large_term, bias=wdr.bias),
        }
        if weights.horizon == 1:
            found["dros"] = wdr.centred_on(estimators.doubly_robust_with_shrinkage(weights, values))
        if values.targeted:
            # Such a Q̂ was fitted to the weighted errors, so whatever rests on it has their noise.
            found |= {name: wdr.centred_on(found[name].values[0]) for name in ("dm", "magic")}
        return found

    def recommended(self, draws: dict[str, Draws], fitted_propensities: bool) -> tuple[str, Draws]:
        """Returns WDR for as many steps as the weights last. With exact weights, Q̂ is dropped if it only adds noise."""
        weights = self.weights
        if weights.on_policy:
            return "wpdis", draws["wpdis"]
        if weights.usable_steps < weights.horizon:
            return "wdr+dm" if weights.usable_steps else "dm", self._wdr(weights.usable_steps)
        if weights.horizon > 1 and 0 < weights.rewarded_rows < _MANY_REWARDS:
            # Q̂ pools a rare reward over the steps and paths that lead to it, which weights cannot.
            return "magic", draws["wdr"].centred_on(draws["magic"].values[0])
        exact = not fitted_propensities and weights.kernel is None and weights.effective_size > 1
        name = "wpdis" if exact and draws["wpdis"].error < _CLEARLY_SMALLER * draws["wdr"].error else "wdr"
        if name == "wdr" and self._shrinkage_helps(draws):
            name = "dros"
        return name, draws[name]

    def wdr_terms(self, steps: int) -> np.ndarray:
        """Returns one term for each episode. They add up to WDR over this many steps."""
        weights, log = self.weights, self.weights.log
        corrections = episode_sums(log, weights.shares * (weights.steps < steps) * self.differences)
        return estimators.direct_method(weights, self.values) / log.n_episodes + corrections

    def _shrinkage_helps(self, draws: dict[str, Draws]) -> bool:
        """Whether some weights are large, and DRos found that shrinking them lowers the error."""
        shares = self.weights.shares
        if "dros" not in draws or self.weights.kernel or shares.max() <= _UNEVEN * np.square(shares).sum():
            return False
        return abs(draws["dros"].values[0] - draws["wdr"].values[0]) > 1e-9 * draws["wdr"].error

    def _mean(self, terms: np.ndarray) -> Draws:
        large_term = _large_term(np.array([1 / len(terms)]), terms - terms.mean())
        return Draws(self.bootstrap.mean(terms), _degrees_of_freedom(terms, self.bootstrap), large_term)

    def _wis(self) -> Draws:
        draws = estimators.weighted_importance_sampling(self.weights, self.bootstrap)
        shares = self.weights.final_shares
        surprises = self.weights.log.returns(self.weights.gamma) - draws[0]
        return Draws(draws, _degrees_of_freedom(shares * surprises, self.bootstrap), _large_term(shares, surprises))

    def _wdr(self, steps: int) -> Draws:
        """Returns WDR over this many steps, with Q̂ for the rest."""
        weights, log = self.weights, self.weights.log
        shares = weights.shares * (weights.steps < steps)
        draws = Draws(
            self.partial_wdr[np.searchsorted(self.lengths, steps)],
            _degrees_of_freedom(self.wdr_terms(steps), self.bootstrap),
            _large_term(shares, self.differences * (censoring_weights(log) > 0)),
            self._kernel_bias(steps),
        )
        return self._with_fit_error(draws, weights.gamma**steps if steps < weights.horizon else 0.0)

    def _magic(self, wdr: Draws) -> Draws:
        blend = estimators.magic_blend(self.partial_wdr)
        return self._with_fit_error(replace(wdr, values=blend @ self.partial_wdr), 1 - blend[-1])

    def _with_fit_error(self, draws: Draws, share: float) -> Draws:
        """Adds the error of fitting Q̂ to an estimate of which this share rests on Q̂ alone.

        It comes from the jackknife over folds, which also sees the noise of the optimiser.
        """
        by_fold = self.values.fold_values
        count = len(by_fold)
        if count < 2:
            return draws
        # The same numbers for every policy, so that what their fits share cancels in a difference.
        noise = stream(self.seed, Purpose.BOOTSTRAP, 1).standard_normal((Bootstrap.RESAMPLES, count))
        scale = np.sqrt((count - 1) / count) * student_quantile(count - 1) / _Z
        errors = np.append(0, scale * noise @ (by_fold - by_fold.mean()))
        shrinkage = share * self.values.shrinkage
        return replace(draws, values=draws.values + share * errors, bias=draws.bias.plus(Sides(shrinkage, shrinkage)))

    def _kernel_bias(self, steps: int) -> Sides:
        """Returns how far the kernel may have moved WDR, by Q̂ and by the data.

        A fitted Q̂ is usually smoother than the truth, so the cost may be as large again as Q̂ says, and less often
        smaller. A cost that Q̂ does not see at all shows as a trend when the kernel narrows.
        """
        if self.weights.kernel is None:
            return _NOTHING
        modelled = estimators.modelled_smoothing(self.weights, self.values, steps)
        unseen = self.weights.kernel_trend(self.differences * (self.weights.steps < steps)).sum()
        return Sides.toward(modelled).plus(Sides.toward(-modelled / 2)).plus(Sides.toward(unseen))
