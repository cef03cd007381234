"""Theorem D.1: how fast the energy policy's rule closes the gap to the optimal policy.

As in the paper, values are scaled by 1 − γ and averaged over the optimal policy's stationary states.
"""

import math
from collections.abc import Callable

import numpy as np

from dropac.envs.exact import TabularMDP
from dropac.learner.actors import energy_target, inverse_temperature
from dropac.maths.distributions import Categorical

Rule = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""f_{k+1} from f_k, Q_k and k."""


def optimality_gaps(mdp: TabularMDP, gamma: float, beta: float, rounds: int, rule: Rule = energy_target) -> np.ndarray:
    """L(π*) − L(π_k) for k from 0 to K, with exact action values."""
    best, stationary = _optimum(mdp, gamma)
    energy, gaps = np.zeros_like(best), []
    for k in range(rounds + 1):
        policy = np.exp(Categorical().log_probs(inverse_temperature(k, beta, rounds) * energy))
        q = (1 - gamma) * mdp.q(policy, gamma)
        gaps.append(stationary @ (best.max(-1) - (policy * q).sum(-1)))
        energy = rule(energy, q, k)
    return np.array(gaps)


def gap_bound(mdp: TabularMDP, gamma: float, beta: float, rounds: int) -> float:
    """The theorem's bound with no errors of fit. M is twice the mean of max Q*², as rewards of 0 or more allow."""
    best, stationary = _optimum(mdp, gamma)
    size = 2 * stationary @ (best**2).max(-1)
    return float(beta**2 * math.log(mdp.actions) + size) / ((1 - gamma) * beta * math.sqrt(rounds))


def _optimum(mdp: TabularMDP, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Q* and ν*."""
    best = (1 - gamma) * mdp.optimal_q(gamma)
    chain = mdp.transitions[np.arange(mdp.states), best.argmax(-1)]
    return best, np.linalg.solve(np.eye(mdp.states) - chain.T + 1, np.ones(mdp.states))
