"""The paper's theorems A.1 and D.1 on tabular tasks, where both sides of each can be computed exactly."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from dropac.envs.exact import TabularMDP
from dropac.learner.actors import energy_target, inverse_temperature
from dropac.maths.recursion import doubly_robust_returns


class Estimation(NamedTuple):
    """The problem of estimating π's value from μ's episodes of a fixed length. Tables are [states, actions].

    Theorem A.1 gives the variance of the estimate X = V̂(s) + ρ (r + γ X′ − Q̂(s, a)).
    """

    mdp: TabularMDP
    policy: np.ndarray
    behaviour: np.ndarray
    model: np.ndarray
    """Q̂, with V̂ = E_π Q̂."""
    noise_std: float
    gamma: float
    horizon: int

    @classmethod
    def random(cls, seed, states=3, actions=2, horizon=3):
        rng = np.random.default_rng([seed, 1])
        policy, behaviour = rng.dirichlet(np.full(actions, 3.0), (2, states))
        mdp = TabularMDP.random(seed, states, actions)
        return cls(mdp, policy, behaviour, rng.normal(1, 1, (states, actions)), 0.5, 0.9, horizon)


def enumerated_moments(problem):
    """Returns the mean and variance of dropac's recursion over every possible episode, with noise of ±`noise_std`."""
    mdp = problem.mdp
    steps = list(np.ndindex(mdp.states, mdp.actions, 2))
    s, a, sign = np.array(list(itertools.product(steps, repeat=problem.horizon))).T
    chance = mdp.start[s[0]] * (problem.behaviour[s, a] / 2).prod(0) * mdp.transitions[s[:-1], a[:-1], s[1:]].prod(0)
    reward = mdp.rewards[s, a] + problem.noise_std * (2 * sign - 1)
    value = (problem.policy * problem.model).sum(-1)
    ratio = problem.policy / problem.behaviour
    # The recursion estimates Q. An extra first step with no reward and no discount turns that into V.
    zero = np.zeros((1, len(chance)))
    next_terms = (np.concatenate([term, zero]) for term in (value[s], problem.model[s, a], ratio[s, a]))
    discount = np.concatenate([zero + 1, np.full_like(reward, problem.gamma)])
    estimate = doubly_robust_returns(np.concatenate([zero, reward]), discount, *next_terms)[0]
    mean = chance @ estimate
    return float(mean), float(chance @ (estimate - mean) ** 2)


def recursive_variance(problem, power=2):
    """Returns Var V(s) + E Var(ρδ | s) + E[ρ^power (Var r + γ² Var X′)]. The paper prints the power 4."""
    mdp, policy, behaviour = problem.mdp, problem.policy, problem.behaviour
    ratio = policy / behaviour
    next_variance = np.zeros_like(policy)
    for steps_left in range(1, problem.horizon + 1):
        q = mdp.q(policy, problem.gamma, steps_left)
        value = (policy * q).sum(-1)
        error = ratio * (problem.model - q)
        at_state = (behaviour * error**2).sum(-1) - (behaviour * error).sum(-1) ** 2
        at_state += (behaviour * ratio**power * (problem.noise_std**2 + problem.gamma**2 * next_variance)).sum(-1)
        arrival = mdp.start if steps_left == problem.horizon else mdp.transitions
        next_variance = arrival @ (at_state + value**2) - (arrival @ value) ** 2
    return float(next_variance)


def optimality_gaps(mdp, gamma, beta, rounds, rule=energy_target):
    """Returns theorem D.1's L(π*) − L(π_k) for k from 0 to K, with exact action values.

    `rule` gives f_{k+1} from f_k, Q_k and k. As in the paper, values are scaled by 1 − γ and averaged over the optimal
    policy's stationary states.
    """
    optimal_q, stationary = _optimum(mdp, gamma)
    energy = np.zeros_like(optimal_q)
    gaps = []
    for k in range(rounds + 1):
        policy = softmax(inverse_temperature(k, beta, rounds) * energy, -1)
        q = (1 - gamma) * mdp.q(policy, gamma)
        gaps.append(stationary @ (optimal_q.max(-1) - (policy * q).sum(-1)))
        energy = rule(energy, q, k)
    return np.array(gaps)


def gap_bound(mdp, gamma, beta, rounds):
    """Returns theorem D.1's bound with no errors of fit. M is twice the mean of max Q*², as rewards are 0 or more."""
    optimal_q, stationary = _optimum(mdp, gamma)
    size = 2 * stationary @ (optimal_q**2).max(-1)
    return float(beta**2 * math.log(mdp.actions) + size) / ((1 - gamma) * beta * math.sqrt(rounds))


def _optimum(mdp, gamma):
    """Returns Q*, and the optimal policy's stationary distribution ν*."""
    optimal_q = (1 - gamma) * mdp.optimal_q(gamma)
    chain = mdp.transitions[np.arange(mdp.states), optimal_q.argmax(-1)]
    return optimal_q, np.linalg.solve(np.eye(mdp.states) - chain.T + 1, np.ones(mdp.states))
