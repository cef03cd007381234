"""Q̂ and V̂ of one policy in a one-step log: the outcome model, corrected on the rows where that policy acts.

A policy often knows something that the outcome model does not, so the model is too low on the actions that it
picks. Weights repair that only with noise. Correcting the model first leaves them less to do, and makes it safe to
shrink them. This is the targeting step of van der Laan & Rubin (2006), cross-fitted.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from dropac.maths.moments import Moments
from dropac.ope.decisions import Decisions, all_actions_fit
from dropac.ope.outcomes import Outcomes
from dropac.ope.regressors import is_binary
from dropac.ope.values import Values
from dropac.ope.weights import Weights

_NEWTON_STEPS = 8
_SUREST = 0.997
_SAMPLED_ROWS = 2000


class _Link(NamedTuple):
    """The scale on which predictions are corrected: log odds for rewards of 0 and 1, and else standard units."""

    binary: bool
    centre: float
    spread: float

    @classmethod
    def of(cls, rewards: np.ndarray) -> "_Link":
        if is_binary(rewards):
            return cls(True, 0.0, 1.0)
        return cls(False, float(rewards.mean()), float(Moments.of(rewards).spread()))

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        return (rewards - self.centre) / self.spread

    def forward(self, predictions: np.ndarray) -> np.ndarray:
        # The lower limit follows the mean, so that rare rewards keep their differences.
        lowest = max((1 - _SUREST) * min(10 * predictions.mean(), 1), 1e-9)
        return logit(predictions.clip(lowest, _SUREST)) if self.binary else self.scaled(predictions)

    def mean(self, linear: np.ndarray) -> np.ndarray:
        return expit(linear) if self.binary else linear


def corrected_values(outcomes: Outcomes, decisions: Decisions, weights: Weights) -> Values:
    """Returns the values of each row, from models that were fitted and corrected on the other folds."""
    log = outcomes.log
    if not log.discrete:
        return _uncorrected(outcomes, decisions)
    link = _Link.of(log.rewards)
    own, rival = _inputs(outcomes, decisions, link)
    q, v = np.empty((2, len(log)))
    for fold in range(outcomes.n_folds):
        scored = outcomes.fold_of == fold
        used = ~scored & (weights.shares > 0)
        level, slope, pull = _correction(own[used, 0], rival[used, 0], log.rewards[used], weights.shares[used], link)
        corrected = link.centre + link.spread * link.mean(level + (1 + slope) * own[scored] + pull * rival[scored])
        q[scored] = corrected[:, 0]
        v[scored] = decisions.mean(corrected[:, 1:], scored)
    return Values(q, v, outcomes.name, np.zeros(1), models=outcomes.shares, targeted=True)


def _inputs(outcomes: Outcomes, decisions: Decisions, link: _Link) -> tuple[np.ndarray, np.ndarray]:
    """Returns the predictions for the logged action and then the policy's, and for each the best of the other actions.

    Both are [rows, 1 + draws]. The second is 0 if the actions are too many to predict them all.
    """
    log = outcomes.log
    if not all_actions_fit(log) or len(log.schema.action_labels or ()) < 2:
        of_draws = outcomes.predict(np.arange(len(log)), decisions.actions)
        own = link.forward(np.column_stack([outcomes.logged, of_draws]))
        return own, np.broadcast_to(0.0, own.shape)
    every = link.forward(outcomes.of_every_action)
    own = np.take_along_axis(every, np.column_stack([log.actions, decisions.actions]), 1)
    ranked = np.partition(every, -2)
    second, best = ranked[:, -2:-1], ranked[:, -1:]
    return own, np.where(own >= best, second, best)


def _correction(own: np.ndarray, rival: np.ndarray, rewards: np.ndarray, shares: np.ndarray, link: _Link) -> np.ndarray:
    """Returns the coefficients of 1, `own` and `rival` that a weighted, lightly penalised regression adds to `own`."""
    coefficients = np.zeros(3)
    if not len(rewards):
        return coefficients
    features = np.column_stack([np.ones(len(own)), own, rival])
    relative = shares / shares.max()
    # The weights add up to the effective sample size, so the penalty counts for more where few rows carry them.
    weights = relative * relative.sum() / np.square(relative).sum()
    for _ in range(_NEWTON_STEPS if link.binary else 1):
        means = link.mean(own + features @ coefficients)
        curvature = weights * means * (1 - means) if link.binary else weights
        gradient = features.T @ (weights * (link.scaled(rewards) - means)) - coefficients
        step = np.linalg.solve((features.T * curvature) @ features + np.eye(3), gradient)
        # A long step can overshoot on the flat ends of the logistic curve.
        coefficients += step / (max(np.abs(features @ step).max() / 4, 1) if link.binary else 1)
    return coefficients


def _uncorrected(outcomes: Outcomes, decisions: Decisions) -> Values:
    """A kernel's weights are those of a smoothed policy, and a correction toward it would undo what Q̂ has resolved."""
    rows = np.arange(len(outcomes.log))
    sample = rows[:: 1 + len(rows) // _SAMPLED_ROWS]
    by_fold = [outcomes.predict(sample, decisions.actions[sample], fold) for fold in range(outcomes.n_folds)]
    fold_values = np.array([decisions.mean(each, sample).mean() for each in by_fold])
    v = decisions.mean(outcomes.predict(rows, decisions.actions))
    return Values(outcomes.logged, v, outcomes.name, fold_values, models=outcomes.shares)
