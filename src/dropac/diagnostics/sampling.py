"""Bias and variance from repeated draws, along the first axis, of an estimate and of its reference."""

from typing import NamedTuple

import numpy as np


class Errors(NamedTuple):
    bias: float
    bias_error: float
    rms_bias: float
    variance: float
    mse: float


def variance(draws: np.ndarray) -> np.ndarray:
    """A single draw stands for an exact value."""
    return draws.var(0, ddof=1) if len(draws) > 1 else np.zeros(draws.shape[1:])


def variance_of_mean(draws: np.ndarray) -> np.ndarray:
    return variance(draws) / len(draws)


def errors(estimates: np.ndarray, reference: np.ndarray) -> Errors:
    """Averaged over all axes but the first. Chance alone would inflate the squared bias, so its share comes off."""
    estimates, reference = (draws.reshape(len(draws), -1) for draws in (estimates, reference))
    gap = estimates.mean(0) - reference.mean(0)
    squared_bias = np.maximum(np.mean(gap**2 - variance_of_mean(estimates) - variance_of_mean(reference)), 0)
    bias_error = np.sqrt(variance_of_mean(estimates.mean(1)) + variance_of_mean(reference.mean(1)))
    spread = variance(estimates).mean()
    return Errors(*map(float, (gap.mean(), bias_error, np.sqrt(squared_bias), spread, squared_bias + spread)))
