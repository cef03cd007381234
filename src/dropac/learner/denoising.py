"""How much of the reward model's residual to keep: the rule for η.

A residual is noise, which should go, plus misfit, which is real reward and should stay. The rule takes the
smallest of several upper bounds on the variance of white noise, and treats the rest as misfit. It reads
consecutive transitions that the model was scored on before it trained on them.
"""

import numpy as np

HISTORY = 4096
"""How many recent transitions the rule reads."""
_FEWEST_TRANSITIONS = 64
_UNSEEN_MISFIT = 0.15
"""Misfit that looks like noise is taken to be this share of the variance that the model explains."""
_MISFIT_WEIGHT = 2.0
"""Misfit is a bias, which more samples do not average away as they do noise."""
_SQUARED_CHANGE_AT_90_PERCENT = 2 * 1.645**2
"""The 90th percentile of the squared difference of two standard normal draws."""


def white_noise_bound(rewards: np.ndarray, residuals: np.ndarray) -> float:
    """White noise adds its variance to the residual, and twice that to each step-to-step change."""
    changes, rank = np.diff(rewards), int(0.9 * (len(rewards) - 1))
    # Rare large rewards leave most changes small, as noise would not. The factor allows for heavy tails.
    typical = 2 * np.partition(changes**2, rank)[rank] / _SQUARED_CHANGE_AT_90_PERCENT
    return min(_mean_square(residuals), _mean_square(np.diff(residuals)) / 2, _mean_square(changes) / 2, float(typical))


def _mean_square(values: np.ndarray) -> float:
    return float(values @ values) / len(values)


def adapted_eta(rewards: np.ndarray, residuals: np.ndarray, reward_variance: float) -> float:
    """Misfit over noise, up to 1. `reward_variance` is that of all rewards so far."""
    if len(rewards) < _FEWEST_TRANSITIONS:
        return 1.0
    noise, unexplained = white_noise_bound(rewards, residuals), _mean_square(residuals)
    misfit = _MISFIT_WEIGHT * (unexplained - noise) + _UNSEEN_MISFIT * max(reward_variance - unexplained, 0)
    return 1.0 if misfit >= noise else misfit / noise


def unexplained_share(rewards: np.ndarray, residuals: np.ndarray, reward_variance: float) -> float | None:
    """The share of the reward's variance that the model misses; None while there is none to explain."""
    if len(rewards) < _FEWEST_TRANSITIONS or reward_variance == 0:
        return None
    return min(1.0, _mean_square(residuals) / max(reward_variance, float(rewards.var())))
