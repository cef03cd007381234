"""Decides from doubly robust scores how far to trust a reward model, and so how far to leave the best single action."""

from typing import NamedTuple

import numpy as np

_LEAST_PRIOR = 0.05
"""The least variance between actions, as a share of the smallest error's. It keeps their order."""


class Evidence(NamedTuple):
    """What held-out rows say about a reward model. A row's doubly robust scores are predictions + corrections."""

    predictions: np.ndarray
    """[rows, actions], each row by a model that never saw it."""
    residuals: np.ndarray
    """[rows]: the reward less its prediction."""
    weights: np.ndarray
    """[rows, actions]: the inverse propensity, at the action that was taken."""
    usable: np.ndarray
    """[rows, actions]: whether the action was open, and the log supports it."""
    clusters: np.ndarray

    def error_of_sum(self, values: np.ndarray) -> float:
        """Returns the standard error of the sum of one value a row."""
        return float(np.sqrt(np.square(np.bincount(self.clusters, values - values.mean())).sum()))

    def action_means(self, values: np.ndarray) -> np.ndarray:
        """Returns each action's mean over the rows in which it is usable."""
        return (values * self.usable).sum(0, dtype=float) / np.maximum(self.usable.sum(0), 1)

    def best(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.usable, values, -np.inf).argmax(1)


def trust_and_offsets(evidence: Evidence, may_trust: bool) -> tuple[float, np.ndarray]:
    """Returns the `trust` and the [actions] `offsets` of a `RewardModel`.

    The trust is 0 unless choosing by the model beats the best single action by a standard error.
    """
    corrections = evidence.weights * evidence.residuals[:, None]
    advantages = evidence.predictions - evidence.predictions.mean(1, keepdims=True)
    mean_correction = evidence.action_means(corrections)
    mean_advantage = evidence.action_means(advantages)
    variances = _variances_of_means(evidence)
    single = _shrunk(mean_advantage + mean_correction, variances)
    if not may_trust:
        return 0.0, single

    trust = _calibration(evidence, advantages - mean_advantage, corrections - mean_correction)
    # A trusted model's own means are steadier than the scores', so they take only a correction that is beyond noise.
    means = mean_advantage + (1 - trust) * mean_correction + trust * _shrunk(mean_correction, variances)
    offsets = _shrunk(means, variances) - trust * mean_advantage
    scores = advantages + corrections
    rows = np.arange(len(scores))
    gains = scores[rows, evidence.best(trust * advantages + offsets)] - scores[rows, evidence.best(single)]
    return (trust, offsets) if gains.sum() > evidence.error_of_sum(gains) else (0.0, single)


def _calibration(evidence: Evidence, effects: np.ndarray, corrections: np.ndarray) -> float:
    """Returns the slope of the scores on the predicted effects, less its standard error, between 0 and 1.

    The slope is the best linear predictor of Chernozhukov, Demirer, Duflo and Fernández-Val (2018).
    """
    usable = evidence.usable
    row_means = (effects * usable).sum(1, keepdims=True) / np.maximum(usable.sum(1, keepdims=True), 1)
    effects = (effects - row_means) * usable
    products = (effects * corrections).sum(1)
    slope = 1 + (products.sum() - evidence.error_of_sum(products)) / (np.square(effects).sum() + 1e-30)
    return float(np.clip(slope, 0, 1))


def _variances_of_means(evidence: Evidence) -> np.ndarray:
    """The residuals' variance is pooled, because a rare action's own few rows may all agree by chance."""
    spread = np.square(evidence.residuals).mean(dtype=float) + 1e-30
    weights = evidence.weights * evidence.usable
    effective_rows = np.square(weights.sum(0, dtype=float)) / (np.square(weights).sum(0, dtype=float) + 1e-30)
    return spread / np.maximum(effective_rows, 0.01)


def _shrunk(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Draws each action's mean towards the others by empirical Bayes, so that a rare action cannot win by luck."""
    centre = np.average(means, weights=1 / variances)
    between = np.average(np.square(means - centre) - variances, weights=1 / variances)
    prior = max(between, _LEAST_PRIOR * variances.min())
    return centre + (means - centre) * prior / (prior + variances)
