"""The KL-regularised policy step for discrete actions (the paper's 4.6 to 4.8).

With K rounds, β_k = β√K and τ_k = β√K / k, the policy of round k is softmax(f_k / τ_k), and f_k is the mean of
the k action values so far, each scaled by 1 − γ. That is π_{k+1} ∝ π_k · exp(Q_k / β_k).
"""

import math

from dropac.maths.arrays import Array, namespace


def energy_target(energy: Array, q: Array, k: Array, smallest_step: float = 0.0) -> Array:
    """What f_{k+1} regresses on: (k f_k + Q_k) / (k + 1). A `smallest_step` above 0 forgets old rounds."""
    return energy + namespace(q).maximum(1 / (k + 1), smallest_step) * (q - energy)


def inverse_temperature(k: Array, beta: float, rounds: int) -> Array:
    """1 / τ_k"""
    return k / (beta * math.sqrt(rounds))
