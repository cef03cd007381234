"""The estimators of a policy's value, and the choice among them.

IS and its per-decision and weighted forms are from Precup, Sutton & Singh (2000), DR from Jiang & Li (2016),
WDR and MAGIC from Thomas & Brunskill (2016), and MRDR from Farajtabar, Chow & Ghavamzadeh (2018).
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from dropac.maths.intervals import Bootstrap, student_quantile
from dropac.maths.streams import Purpose, stream
from dropac.ope.draws import Draws, degrees_of_freedom
from dropac.ope.episodes import by_episode, corrected_returns, discounted_steps, folds, following, steps_left
from dropac.ope.values import Values
from dropac.ope.weights import Totals, Weights

_MAGIC_LENGTHS = 12
_MRDR_FOLDS = 5
_CLEARLY_SMALLER = 0.8
_MANY_REWARDS = 100


def temporal_differences(weights: Weights, values: Values) -> np.ndarray:
    """γᵗ (r + γ V̂′ − Q̂) of each row. Weighted and added to the first V̂, they are the doubly robust estimate."""
    log, gamma = weights.log, weights.gamma
    return gamma**weights.steps * (log.rewards + gamma * following(log, values.v) - values.q)


def mean_draws(bootstrap: Bootstrap, terms: np.ndarray) -> Draws:
    return Draws(bootstrap.mean(terms), degrees_of_freedom(terms))


class Estimators:
    def __init__(self, weights: Weights, values: Values, bootstrap: Bootstrap, seed: int) -> None:
        self.log, self.weights, self.values, self.bootstrap, self.seed = weights.log, weights, values, bootstrap, seed
        self.first_rows, self.discounts = self.log.starts[:-1], weights.gamma**weights.steps
        self.differences = temporal_differences(weights, values)
        spaced = np.geomspace(1, weights.horizon, _MAGIC_LENGTHS).round().astype(int)
        self.lengths = np.unique([0, weights.usable_steps, *spaced])
        corrections, rewards, smoothing = self._weighted_sums(
            self.differences, self.discounts * self.log.rewards, self.discounts * (values.v - values.q)
        )
        self.partial_values = bootstrap.mean(values.v[self.first_rows]) + corrections
        """[lengths, draws]: WDR over that many steps, with V̂ for the rest."""
        self.weighted_rewards, self.smoothing = rewards[-1], smoothing[:, 0]

    def all(self) -> dict[str, Draws]:
        log, weights, returns = self.log, self.weights, self.log.returns(self.weights.gamma)
        # Plain weights can overflow, and then these estimators have no value.
        with np.errstate(over="ignore", invalid="ignore"):
            per_decision = by_episode(log, np.exp(weights.log_weights) * self.discounts * log.rewards)
            doubly_robust = self._doubly_robust(log.rewards, self.values.v, self.values.q)
            return {
                "is": mean_draws(self.bootstrap, np.exp(weights.log_final) * returns),
                "pdis": mean_draws(self.bootstrap, per_decision),
                "wis": self._wis(returns),
                "wpdis": self._wpdis(),
                "dm": self._partial(0),
                "dr": mean_draws(self.bootstrap, doubly_robust),
                "wdr": self._partial(weights.horizon),
                "magic": self._magic(),
                "mrdr": mean_draws(self.bootstrap, self._more_robust(doubly_robust, per_decision)),
            }

    def recommended(self, estimates: dict[str, Draws], fitted_propensities: bool) -> tuple[str, Draws]:
        """WDR for as many steps as the weights last. With exact weights, Q̂ is dropped if it only adds noise."""
        weights = self.weights
        if weights.on_policy:
            return "wpdis", estimates["wpdis"]
        if weights.usable_steps < weights.horizon:
            return "wdr+dm" if weights.usable_steps else "dm", self._partial(weights.usable_steps)
        if weights.horizon > 1 and 0 < weights.rewarded_rows < _MANY_REWARDS:
            # Q̂ pools a rare reward over the steps and paths that lead to it, which weights cannot. The
            # resamples stay WDR's, so that the interval holds even if Q̂ is wrong.
            wdr = estimates["wdr"]
            return "magic", replace(wdr, values=np.append(estimates["magic"].values[0], wdr.values[1:]))
        exact = not fitted_propensities and weights.kernel_width is None
        name = "wpdis" if exact and estimates["wpdis"].error < _CLEARLY_SMALLER * estimates["wdr"].error else "wdr"
        return name, estimates[name]

    def _weighted_sums(self, *terms: np.ndarray) -> np.ndarray:
        """[terms, lengths, draws]: sums over the first steps, with weights normalised anew in each resample."""
        weights, group_of = self.weights, self.bootstrap.group_of
        totals, sums = Totals(weights, group_of), [weights.by_step(weights.relative * term, group_of) for term in terms]

        def statistic(counts: np.ndarray) -> np.ndarray:
            total = totals(counts)
            pieces = np.stack([np.add.reduceat(by_step @ counts / total, self.lengths[:-1]) for by_step in sums])
            return np.pad(pieces.cumsum(1), ((0, 0), (1, 0), (0, 0)))

        return self.bootstrap.draws(statistic, weights.horizon)

    def _partial(self, steps: int) -> Draws:
        index, weights = int(np.searchsorted(self.lengths, steps)), self.weights
        used = self.differences * (weights.steps < steps)
        terms = self.values.v[self.first_rows] / self.log.n_episodes + by_episode(self.log, weights.shares * used)
        # What Q̂ says the kernel costs is put back, and is as doubtful as it is large.
        bias = abs(self.smoothing[index]) if weights.kernel_width else 0.0
        left_to_the_fit = weights.gamma**steps if steps < weights.horizon else 0.0
        draws = self.partial_values[index] + left_to_the_fit * self._fit_error()
        bias += left_to_the_fit * self.values.shrinkage
        return Draws(draws, degrees_of_freedom(terms), self._unseen(by_episode(self.log, used), steps), bias)

    def _fit_error(self) -> np.ndarray:
        """Draws from the jackknife over folds, which also sees the noise of the optimiser."""
        by_fold = self.values.fold_values
        if (count := len(by_fold)) < 2:
            return np.zeros(1)
        # The same numbers for every policy, so that what their fits share cancels in a difference.
        noise = stream(self.seed, Purpose.BOOTSTRAP, 1).standard_normal((Bootstrap.RESAMPLES, count))
        scale = np.sqrt((count - 1) / count) * student_quantile(count - 1) / 1.96
        return np.append(0, scale * noise @ (by_fold - by_fold.mean()))

    def _unseen(self, surprises: np.ndarray, steps: int) -> tuple[float, float]:
        """The rule of three: the log's largest surprise could befall 3 in n episodes, and not one of these n."""
        size = max(self.weights.effective_sizes[: min(max(steps, 1), self.weights.reach)].min(), 3)
        return float(max(-surprises.min(), 0) * 3 / size), float(max(surprises.max(), 0) * 3 / size)

    def _wis(self, returns: np.ndarray) -> Draws:
        final = np.exp(self.weights.log_final - max(self.weights.log_final.max(), -1e300))
        draws = self.bootstrap.mean(final * returns) / np.maximum(self.bootstrap.mean(final), 1e-300)
        return self._weighted(draws, final * (returns - draws[0]), returns)

    def _wpdis(self) -> Draws:
        rewards, shares, steps = self.discounts * self.log.rewards, self.weights.shares, self.weights.steps
        terms = by_episode(self.log, shares * (rewards - np.bincount(steps, shares * rewards)[steps]))
        return self._weighted(self.weighted_rewards, terms, by_episode(self.log, rewards))

    def _weighted(self, draws: np.ndarray, terms: np.ndarray, returns: np.ndarray) -> Draws:
        return Draws(draws, degrees_of_freedom(terms), self._unseen(returns - draws[0], self.weights.horizon))

    def _magic(self) -> Draws:
        """The blend of partial values with the least variance plus squared distance from WDR's interval."""
        values, resampled = self.partial_values[:, 0], self.partial_values[:, 1:]
        bias = values - values.clip(*np.quantile(resampled[-1], [0.05, 0.95]))
        errors = np.vstack([(resampled.T - resampled.mean(1)) / np.sqrt(resampled.shape[1]), bias])
        # Least squares with a row that asks for a sum of 1 has the same direction as the optimum on the simplex.
        system = np.vstack([errors / (np.linalg.norm(errors[:, -1]) or 1), np.ones(len(values))])
        blend = nnls(system, np.append(np.zeros(len(errors)), 1), maxiter=1000)[0]
        blend /= blend.sum()
        draws = blend @ self.partial_values + (1 - blend[-1]) * self._fit_error()
        wdr = self._partial(self.weights.horizon)
        return replace(wdr, values=draws, bias=wdr.bias + (1 - blend[-1]) * self.values.shrinkage)

    def _doubly_robust(self, rewards: np.ndarray, v: np.ndarray, q: np.ndarray) -> np.ndarray:
        ratio = np.exp(self.weights.log_ratios)
        returns = corrected_returns(self.log, self.weights.gamma, rewards, v, q, ratio)
        return (v + ratio * (returns - q))[self.first_rows]

    def _more_robust(self, doubly_robust: np.ndarray, per_decision: np.ndarray) -> np.ndarray:
        """DR with a Q̂ + b (1 + γ + …) for Q̂, where a and b minimise DR's variance on the other episodes."""
        baseline = discounted_steps(steps_left(self.log), self.weights.gamma)
        controls = np.column_stack(
            [doubly_robust - per_decision, self._doubly_robust(0 * baseline, baseline, baseline)]
        )
        if not np.isfinite(np.square(controls)).all():
            return np.full_like(doubly_robust, np.nan)
        # A control that is mere rounding, as on-policy, must not be scaled up into a signal.
        controls *= np.abs(controls).max(0) > 1e-9 * max(np.abs(doubly_robust).max(), baseline.max())
        terms = doubly_robust.copy()
        for training, scored in folds(self.log, _MRDR_FOLDS, self.seed):
            # The controls are not centred: their mean is known to be 0, and a sample that misses it is a warning.
            excess = doubly_robust[training] - doubly_robust[training].mean()
            terms[scored] -= controls[scored] @ np.linalg.lstsq(controls[training], excess)[0]
        return terms
