"""Theorem A.1: the variance of X = V̂(s) + ρ (r + γ X′ − Q̂(s, a)) over an episode of a fixed length."""

import itertools
from typing import NamedTuple

import numpy as np

from dropac.envs.exact import TabularMDP
from dropac.maths.recursion import doubly_robust_returns


class Estimation(NamedTuple):
    """π's value from μ's episodes, in an MDP that never terminates. Tables are [states, actions]."""

    mdp: TabularMDP
    policy: np.ndarray
    behaviour: np.ndarray
    model: np.ndarray
    """Q̂, with V̂ = E_π Q̂."""
    noise_std: float
    gamma: float
    horizon: int

    @classmethod
    def random(cls, seed: int, states: int = 3, actions: int = 2, horizon: int = 3) -> "Estimation":
        rng = np.random.default_rng([seed, 1])
        policy, behaviour = rng.dirichlet(np.full(actions, 3.0), (2, states))
        mdp = TabularMDP.random(seed, states, actions)
        return cls(mdp, policy, behaviour, rng.normal(1, 1, (states, actions)), 0.5, 0.9, horizon)


def enumerated_moments(problem: Estimation) -> tuple[float, float]:
    """The mean and variance of dropac's recursion over every possible episode, with noise of ±`noise_std`."""
    mdp, steps = problem.mdp, list(np.ndindex(problem.mdp.states, problem.mdp.actions, 2))
    s, a, sign = np.array(list(itertools.product(steps, repeat=problem.horizon))).T
    chance = mdp.start[s[0]] * (problem.behaviour[s, a] / 2).prod(0) * mdp.transitions[s[:-1], a[:-1], s[1:]].prod(0)
    reward, zero = mdp.rewards[s, a] + problem.noise_std * (2 * sign - 1), np.zeros((1, len(chance)))
    value, ratio = (problem.policy * problem.model).sum(-1), problem.policy / problem.behaviour
    # The recursion estimates Q. A step of no reward and no discount in front of it makes that V.
    following = (np.concatenate([term, zero]) for term in (value[s], problem.model[s, a], ratio[s, a]))
    discount = np.concatenate([zero + 1, np.full_like(reward, problem.gamma)])
    estimate = doubly_robust_returns(np.concatenate([zero, reward]), discount, *following)[0]
    mean = chance @ estimate
    return float(mean), float(chance @ (estimate - mean) ** 2)


def recursive_variance(problem: Estimation, power: int = 2) -> float:
    """Var V(s) + E Var(ρδ | s) + E[ρ^power (Var r + γ² Var X′)]. The paper prints the power 4."""
    mdp, policy, behaviour = problem.mdp, problem.policy, problem.behaviour
    ratio, ahead = policy / behaviour, np.zeros_like(policy)
    for left in range(1, problem.horizon + 1):
        q = mdp.q(policy, problem.gamma, left)
        value, error = (policy * q).sum(-1), ratio * (problem.model - q)
        at_state = (behaviour * error**2).sum(-1) - (behaviour * error).sum(-1) ** 2
        at_state += (behaviour * ratio**power * (problem.noise_std**2 + problem.gamma**2 * ahead)).sum(-1)
        arrival = mdp.start if left == problem.horizon else mdp.transitions
        ahead = arrival @ (at_state + value**2) - (arrival @ value) ** 2
    return float(ahead)
