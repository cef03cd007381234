"""How much of the reward model's residual to keep: the rule for η.

A residual is noise, which should go, plus misfit, which is real reward and should stay. The rule finds the
largest noise, white or autoregressive, that is consistent with the rewards and residuals, and treats the rest as
misfit. It reads consecutive transitions, on which the model was scored before it trained on them.
"""

import math

import numpy as np

HISTORY = 4096
"""How many recent transitions the rule reads."""
NEIGHBOUR_ROWS = 1024
_CORRELATED_ROWS = 16_384
_CORRELATED_CELLS = 2**21
_FEWEST_TRANSITIONS = 64
_UNSEEN_MISFIT = 0.15
"""Misfit that looks like noise is taken to be this share of the variance that the model explains."""
_MISFIT_WEIGHT = 2.0
"""Misfit is a bias, which more samples do not average away as they do noise."""
_STRONGEST_CORRELATION = 0.95
"""Slower noise than this cannot be told from misfit."""
_CONVINCING_Z = 5.0
"""High, because the test is repeated after every block."""
_CORRELATED_Z = 3.5
"""Lower, because that test is repeated seldom, and on mostly the same rows."""
_SQUARED_NORMAL_QUANTILES = {0.5: 0.6745**2, 0.9: 1.645**2}


def adapted_eta(
    rewards: np.ndarray, residuals: np.ndarray, reward_variance: float, most_noise: float = math.inf
) -> float:
    """Returns misfit over noise, up to 1.

    `reward_variance` is that of all rewards so far, and `most_noise` is a limit from `noise_between_neighbours`.
    """
    if len(rewards) < _FEWEST_TRANSITIONS:
        return 1.0
    unexplained = _mean_square(residuals)
    unseen = _UNSEEN_MISFIT * max(reward_variance - unexplained, 0)
    if unseen >= unexplained:
        return 1.0
    noise = noise_variance(rewards, residuals, most_noise)
    misfit = _MISFIT_WEIGHT * (unexplained - noise) + unseen
    return 1.0 if misfit >= noise else misfit / noise


def noise_variance(rewards: np.ndarray, residuals: np.ndarray, most_white: float = math.inf) -> float:
    """Returns the largest variance of noise that these consecutive rewards and residuals allow."""
    white = min(_white_noise(rewards, residuals), most_white)
    return min(max(white, _autoregressive_noise(rewards, residuals)), _mean_square(residuals))


def noise_between_neighbours(inputs: np.ndarray, rewards: np.ndarray) -> float:
    """Returns a limit on the variance of white noise: with more, rows with nearly equal inputs would differ more.

    It needs no model, so it also sees a reward that is too sharp for the reward model to learn.
    """
    distances = (inputs**2).sum(1) - 2 * inputs @ inputs.T
    np.fill_diagonal(distances, np.inf)
    # Noise alone gives a mean square of twice its variance. The margin is for heavy tails.
    return 2 * _mean_square(rewards - rewards[distances.argmin(1)])


def predicts_rewards(rewards: np.ndarray, residuals: np.ndarray) -> bool:
    """Whether the model's predictions go with the rewards more closely than chance allows."""
    predicted = rewards - residuals
    predicted = predicted - predicted.mean()
    return bool(predicted @ rewards > _CONVINCING_Z * rewards.std() * np.sqrt(predicted @ predicted))


def follows_an_input(inputs: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether the rewards go with one of the inputs, or with its square, more closely than chance allows.

    Under heavy noise, this shows a dense reward long before the model's predictions do.
    """
    slopes, errors = reward_slopes(np.hstack([inputs, inputs**2]), rewards)
    return bool((np.abs(slopes) > _CORRELATED_Z * errors).any())


def reward_slopes(inputs: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the slope of the rewards on each column of `inputs` alone, and its standard error if it is truly 0."""
    centred = inputs - inputs.mean(0)
    sizes = np.linalg.norm(centred, axis=0) + 1e-12
    return (rewards - rewards.mean()) @ centred / sizes**2, rewards.std() / sizes


def rows_to_correlate(inputs: int) -> int:
    """Returns how many rows to give `follows_an_input`. Wide ones are fewer, to limit its memory."""
    return min(_CORRELATED_ROWS, max(_CORRELATED_CELLS // inputs, _FEWEST_TRANSITIONS))


def unexplained_share(rewards: np.ndarray, residuals: np.ndarray, reward_variance: float) -> float | None:
    """Returns the share of the reward's variance that the model misses; None while there is none to explain."""
    if len(rewards) < _FEWEST_TRANSITIONS or reward_variance == 0:
        return None
    return min(1.0, _mean_square(residuals) / max(reward_variance, float(rewards.var())))


def _white_noise(rewards: np.ndarray, residuals: np.ndarray) -> float:
    """White noise adds its variance to the residual, and twice that to each step-to-step change."""
    changes = np.diff(rewards)
    # Rare large rewards leave most changes small, as noise would not. Not halving it allows for heavy tails.
    typical = _normal_variance(changes, 0.9)
    return min(_mean_square(np.diff(residuals)) / 2, _mean_square(changes) / 2, typical)


def _autoregressive_noise(rewards: np.ndarray, residuals: np.ndarray) -> float:
    """Taking out what each step carries over from the last leaves white noise."""
    changes = np.diff(residuals)
    # White noise on top of smooth misfit is correlated too, but each of its changes tends to undo the last.
    by_changes = 1 + 2 * _correlation(changes)
    error = 2 / np.sqrt(len(changes))
    if by_changes < 3 * error:
        return 0.0
    correlation = min(_correlation(residuals), by_changes + 2 * error, _STRONGEST_CORRELATION)
    fresh_changes = (np.diff(series[1:] - correlation * series[:-1]) for series in (rewards, residuals))
    # By the median too, because misfit comes in bursts.
    least = min(min(_mean_square(each), _normal_variance(each, 0.5)) for each in fresh_changes)
    return least / 2 / (1 - correlation**2)


def _normal_variance(values: np.ndarray, quantile: float) -> float:
    """Returns the variance of the centred normal distribution whose square has the same quantile."""
    rank = int(quantile * len(values))
    return float(np.partition(values**2, rank)[rank]) / _SQUARED_NORMAL_QUANTILES[quantile]


def _correlation(values: np.ndarray) -> float:
    return float(values[1:] @ values[:-1]) / (float(values @ values) or 1.0)


def _mean_square(values: np.ndarray) -> float:
    return float(values @ values) / len(values)
