"""What can be said about fitted propensities: how well they balance the rows, and what a hidden cause could do."""

import numpy as np
from scipy.optimize import brentq

from dropac.inference.fields import Column
from dropac.ope.results import Balance, Interval
from dropac.ope.values import Values
from dropac.ope.weights import Weights

STRONGEST_CAUSE = 100.0
_LEAST_CATEGORY_SHARE = 0.05


def balance(weights: Weights, log_propensities: np.ndarray) -> list[Balance]:
    """Returns how far the rows that follow the policy differ from all rows in each column, the worst first.

    Weighting by true propensities removes that difference, whatever the policy.
    """
    log = weights.log
    logarithms = weights.log_ratios + log_propensities, weights.log_ratios
    before, after = (np.exp(each - max(each.max(), -1e300)) for each in logarithms)
    found = [
        Balance(column.name, _imbalance(column, values, before), _imbalance(column, values, after))
        for column, values in zip(log.schema.observation_columns, log.values.T, strict=True)
    ]
    return sorted(found, key=lambda each: -each.after)


def _imbalance(column: Column, values: np.ndarray, weights: np.ndarray) -> float:
    """Returns the largest standardised mean difference: of the numbers, of their gaps, or of a common category."""
    if column.categories is None:
        gaps = np.isnan(values)
        filled = np.where(gaps, 0 if gaps.all() else np.nanmean(values, dtype=float), values)
        return max(_standardised_difference(filled, weights), _standardised_difference(gaps, weights))
    categories, counts = np.unique(values, return_counts=True)
    common = categories[counts >= _LEAST_CATEGORY_SHARE * len(values)]
    return max((_standardised_difference(values == category, weights) for category in common), default=0.0)


def _standardised_difference(values: np.ndarray, weights: np.ndarray) -> float:
    # A gap or a flag in a few rows has so small a spread that the weights of those rows would seem a large difference.
    if not weights.any() or (values != np.median(values.astype(float))).mean() < _LEAST_CATEGORY_SHARE:
        return 0.0
    centred = values - values.mean(dtype=float)
    return float(abs(weights @ centred) / weights.sum() / centred.std())


def hidden_cause(weights: Weights, values: Values, log_propensities: np.ndarray, difference: Interval) -> float | None:
    """Returns the least Γ at which a one-step log's interval for the difference could include 0.

    In the marginal sensitivity model (Tan 2006), a hidden cause multiplies or divides the odds of the logged action
    by up to Γ. For continuous actions it does that to the density.
    """
    if difference is None or weights.horizon > 1:
        return None
    margin = max(difference[0], -difference[1])
    if margin <= 0:
        return 1.0
    log = weights.log
    # A weight is π (1 + odds against the action), and only its second part is open to doubt.
    exposed = weights.shares * (-np.expm1(log_propensities) if log.discrete else 1)
    toward_zero = -np.sign(difference[0])
    ranked = [_ranked(toward_zero * terms, exposed) for terms in (log.rewards - values.q, log.rewards)]

    def excess(strength: float) -> float:
        return min(_largest_shift(*each, strength) for each in ranked) - margin

    return STRONGEST_CAUSE if excess(STRONGEST_CAUSE) <= 0 else float(brentq(excess, 1, STRONGEST_CAUSE, xtol=1e-3))


def _ranked(terms: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(terms)
    return terms[order], weights[order]


def _largest_shift(terms: np.ndarray, weights: np.ndarray, strength: float) -> float:
    """Returns how far a weighted sum of rising terms can rise, if the weights change by Γ and keep their total.

    The terms above a quantile get Γ times their weight, and the rest 1/Γ (Dorn & Guo 2023). One quantile for all
    rows overstates the shift, so the result errs toward caution.
    """
    totals = weights.cumsum()
    excess = terms - terms[np.searchsorted(totals, totals[-1] * strength / (1 + strength))]
    return float(weights @ (excess * np.where(excess > 0, strength - 1, 1 / strength - 1)))
