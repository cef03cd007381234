"""The estimators of a policy's value, as pure functions. `intervals` adds their uncertainty.

The plain estimators return one term for each episode, and the estimate is the terms' mean. The self-normalised ones
return bootstrap draws, of which the first is the estimate, because each resample must normalise its own weights.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from dropac.maths.intervals import Bootstrap, simplex_least_squares, typical_size
from dropac.ope.decisions import Decisions
from dropac.ope.episodes import (
    continues,
    corrected_returns,
    discounted_steps,
    episode_sums,
    folds,
    following,
    steps_left,
)
from dropac.ope.values import Values
from dropac.ope.weights import Weights

_DROS_SCALES = (100, 30, 10, 3, 1, 0.5)
"""The choices of λ, over the square of a large weight."""
_MRDR_FOLDS = 5
_MRDR_EPISODES_A_PARAMETER = 15
_MRDR_MOST_PARAMETERS = 18


def importance_sampling(weights: Weights) -> np.ndarray:
    """IS (Precup, Sutton & Singh 2000): w_T · G."""
    return np.exp(weights.log_final) * weights.log.returns(weights.gamma)


def per_decision_importance_sampling(weights: Weights) -> np.ndarray:
    """PDIS (Precup, Sutton & Singh 2000): Σ γᵗ w_t r_t."""
    return episode_sums(weights.log, np.exp(weights.log_weights) * weights.discounts * weights.log.rewards)


def weighted_importance_sampling(weights: Weights, bootstrap: Bootstrap) -> np.ndarray:
    """WIS: IS divided by the mean of w_T."""
    returns = weights.log.returns(weights.gamma)
    return bootstrap.mean(weights.final_shares * returns) / np.maximum(bootstrap.mean(weights.final_shares), 1e-300)


def weighted_per_decision_importance_sampling(weights: Weights, bootstrap: Bootstrap) -> np.ndarray:
    """WPDIS: PDIS with each step's weights divided by their mean."""
    rewards = weights.discounts * weights.log.rewards
    return weights.normalised_sums(rewards, bootstrap, np.array([0, weights.horizon]))[-1]


def direct_method(weights: Weights, values: Values) -> np.ndarray:
    """DM: V̂(s_0)."""
    return values.v[weights.log.starts[:-1]]


def doubly_robust(weights: Weights, values: Values) -> np.ndarray:
    """DR (Jiang & Li 2016): V̂(s_0) + ρ_0 (G_0 − Q̂(s_0, a_0)), where G is the critic's corrected return."""
    ratio = np.exp(weights.log_factors)
    returns = corrected_returns(weights.log, weights.gamma, values.v, values.q, ratio)
    return (values.v + ratio * (returns - values.q))[weights.log.starts[:-1]]


def temporal_differences(weights: Weights, values: Values) -> np.ndarray:
    """Returns γᵗ δ_t for each row, where δ_t = r_t + γ V̂(s_t+1) − Q̂(s_t, a_t)."""
    log = weights.log
    return weights.discounts * (log.rewards + weights.gamma * following(log, values.v) - values.q)


def weighted_doubly_robust(weights: Weights, values: Values, bootstrap: Bootstrap, lengths: np.ndarray) -> np.ndarray:
    """WDR (Thomas & Brunskill 2016): DM + Σ γᵗ w_t δ_t, with each step's weights divided by their mean.

    It returns [lengths, draws], with the sum cut off after each of `lengths`: 0 gives DM, and the horizon WDR itself.
    """
    corrections = weights.normalised_sums(temporal_differences(weights, values), bootstrap, lengths)
    return bootstrap.mean(direct_method(weights, values)) + corrections


def modelled_smoothing(weights: Weights, values: Values, steps: int) -> float:
    """Returns what Q̂ says that a kernel costs over this many steps. The doubly robust estimators put that back."""
    gaps = weights.discounts * (values.v - values.q) * (weights.steps < steps)
    return float(weights.shares @ gaps) if weights.kernel else 0.0


def magic_blend(partial_wdr: np.ndarray) -> np.ndarray:
    """MAGIC (Thomas & Brunskill 2016): returns the share of each cut-off WDR in the blend of least squared error.

    A cut-off estimate's bias is taken to be its distance from the 90% interval of the whole WDR.
    """
    estimates = partial_wdr[:, 0]
    resampled = partial_wdr[:, 1:]
    bias = estimates - estimates.clip(*np.quantile(resampled[-1], [0.05, 0.95]))
    errors = np.vstack([(resampled.T - resampled.mean(1)) / np.sqrt(resampled.shape[1]), bias])
    return simplex_least_squares(errors)


def doubly_robust_with_shrinkage(weights: Weights, values: Values) -> float:
    """DRos (Su, Dimakopoulou, Krishnamurthy & Dudík 2020), for one step: DR with each weight w as λw / (w² + λ).

    λ has the least estimated squared error. The bias is the distance from the estimate with no shrinkage. It counts
    twice, and with a part of its own noise, so that a bias which the log cannot rule out is not taken to be 0.
    """
    whole = weights.shares * temporal_differences(weights, values)
    squared_sizes = np.square(weights.shares / max(typical_size(weights.shares), 1e-300))
    # A targeted Q̂ has already taken in what the whole weights would add, and with less noise.
    unshrunk = 0.0 if values.targeted else whole.sum()
    choices = [(len(whole) * whole.var(), unshrunk)]
    for scale in _DROS_SCALES:
        terms = whole / (1 + squared_sizes / scale)
        noise = len(terms) * (terms.var() + (whole - terms).var() / 2)
        choices.append((noise + 2 * (terms.sum() - unshrunk) ** 2, terms.sum()))
    _, correction = min(choices)
    return float(direct_method(weights, values).mean() + correction)


def more_robust_doubly_robust(weights: Weights, values: Values, decisions: Decisions, seed: int) -> np.ndarray:
    """MRDR (Farajtabar, Chow & Ghavamzadeh 2018): DR with the model Q̂ + β·φ whose β minimises DR's variance.

    DR is linear in β, so least squares finds it, on other episodes than it scores. A small log gets fewer features
    φ, and a tiny one none, which leaves DR.
    """
    terms = doubly_robust(weights, values)
    count = min(int(weights.effective_size / _MRDR_EPISODES_A_PARAMETER), _MRDR_MOST_PARAMETERS)
    features = islice(_mrdr_features(weights, values, decisions), count)
    controls = np.array([_control_variate(weights, *feature) for feature in features]).T
    if count == 0 or not np.isfinite(np.square(controls)).all():
        return terms
    improved = terms.copy()
    for training, scored in folds(weights.log, _MRDR_FOLDS, seed):
        # The controls are not centred: their mean is known to be 0, and a sample that misses it is a warning.
        inputs = controls[training]
        beta = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ (terms[training] - terms[training].mean()), rcond=1e-10)[0]
        improved[scored] -= controls[scored] @ beta
    return improved


def _mrdr_features(weights: Weights, values: Values, decisions: Decisions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each feature φ at the logged action, and its mean over the policy's actions."""
    log = weights.log
    scale = discounted_steps(steps_left(log), weights.gamma)
    yield values.q, values.v
    yield scale, scale
    if log.discrete:
        for action in np.argsort(-np.bincount(log.actions))[1 : _MRDR_MOST_PARAMETERS // 2]:
            yield log.actions == action, decisions.mean(decisions.actions == action)
    else:
        for dimension in range(min(log.actions.shape[1], _MRDR_MOST_PARAMETERS // 2)):
            yield log.actions[:, dimension], decisions.mean(decisions.actions[:, :, dimension])
    for column, cells in zip(log.schema.observation_columns, log.values.T, strict=True):
        if column.categories is None:
            yield (scale * np.nan_to_num(cells - np.ma.masked_invalid(cells).mean(dtype=float)),) * 2


def _control_variate(weights: Weights, logged: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns what adding a feature to Q̂ adds to DR, Σ γᵗ (w_t−1 E_π φ − w_t φ), scaled to a largest size of 1."""
    log = weights.log
    after = np.exp(weights.log_weights)
    before = np.where(np.roll(continues(log), 1), np.roll(after, 1), 1)
    control = episode_sums(log, weights.discounts * (before * expected - after * logged))
    size = np.abs(control).max()
    # A control that is mere rounding, as on-policy, must not be scaled up into a signal.
    return control / size if size > 1e-6 * np.abs(expected).max() else 0 * control
