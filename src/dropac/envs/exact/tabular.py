"""Finite Markov decision processes, solved exactly. A policy is a table [states, actions] of probabilities."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from dropac.envs.exact.base import ExactEnv
from dropac.errors import InputError


class TabularMDP:
    def __init__(
        self, transitions: ArrayLike, rewards: ArrayLike, start: ArrayLike, termination: ArrayLike = 0.0
    ) -> None:
        """`transitions` is P[s, a, s′], `rewards` the mean R[s, a], and `start` the first state's distribution.

        `termination` is the probability that a transition ends the episode, broadcast to [s, a, s′]: a number
        applies to every step, and a vector marks terminal states.
        """
        self.transitions, self.rewards, self.start = (np.array(x, float) for x in (transitions, rewards, start))
        states = self.start.size
        if self.rewards.ndim != 2 or self.transitions.shape != (states, self.rewards.shape[1], states):
            raise InputError("Give transitions of shape [S, A, S], rewards of shape [S, A] and start of shape [S].")
        self.states, self.actions = self.rewards.shape
        for name, rows in (("transitions", self.transitions), ("start", self.start)):
            if (rows < 0).any() or not np.allclose(rows.sum(-1), 1):
                raise InputError(f"{name} must hold probabilities that sum to 1 over the last axis. Normalise it.")
        self.termination = np.broadcast_to(np.array(termination, float), self.transitions.shape)
        self.continuing = self.transitions * (1 - self.termination)

    @classmethod
    def random(cls, seed: int = 0, states: int = 6, actions: int = 3, termination: ArrayLike = 0.0) -> "TabularMDP":
        """Mean rewards uniform on [0, 1], uneven transitions, and a uniform start."""
        rng = np.random.default_rng(seed)
        transitions = rng.dirichlet(np.full(states, 0.5), (states, actions))
        return cls(transitions, rng.random((states, actions)), np.full(states, 1 / states), termination)

    def backup(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """R + γ P V"""
        return self.rewards + gamma * self.continuing @ values

    def q(self, policy: np.ndarray, gamma: float, horizon: int | None = None) -> np.ndarray:
        """Q^π, with `horizon` steps left or with no limit."""
        if horizon is None:
            return self.backup(self._solve(policy, gamma), gamma)
        q = np.zeros_like(self.rewards)
        for _ in range(horizon):
            q = self.backup((policy * q).sum(-1), gamma)
        return q

    def v(self, policy: np.ndarray, gamma: float, horizon: int | None = None) -> np.ndarray:
        return (policy * self.q(policy, gamma, horizon)).sum(-1)

    def expected_return(self, policy: np.ndarray, gamma: float = 1.0, horizon: int | None = None) -> float:
        """The mean discounted return of an episode that is cut after `horizon` steps."""
        return float(self.start @ self.v(policy, gamma, horizon))

    def optimal_q(self, gamma: float, horizon: int | None = None) -> np.ndarray:
        """Q*, by backward induction or, with no horizon, by policy iteration."""
        if horizon is not None:
            q = np.zeros_like(self.rewards)
            for _ in range(horizon):
                q = self.backup(q.max(-1), gamma)
            return q
        q = self.q(np.full_like(self.rewards, 1 / self.actions), gamma)
        while True:
            previous, q = q, self.q(np.eye(self.actions)[q.argmax(-1)], gamma)
            if (q - previous).max() <= 1e-12 * np.abs(q).max():
                return q

    def _solve(self, policy: np.ndarray, gamma: float) -> np.ndarray:
        step = gamma * np.einsum("sa,sat->st", policy, self.continuing)
        if gamma >= 1 and np.abs(np.linalg.eigvals(step)).max() > 1 - 1e-12:
            raise InputError("Episodes need not end under this policy. Give a horizon, or a gamma below 1.")
        return np.linalg.solve(np.eye(self.states) - step, (policy * self.rewards).sum(-1))


class TabularEnv(ExactEnv):
    def __init__(
        self, mdp: TabularMDP | None = None, reward_noise: float = 0.0, time_limit: int | None = None, **random: Any
    ) -> None:
        """Steps `mdp`, or else `TabularMDP.random(**random)`. `reward_noise` is a standard deviation."""
        super().__init__(reward_noise, time_limit)
        if mdp is not None and random:
            raise InputError(f"Give an mdp or the settings of a random one ({', '.join(random)}), but not both.")
        self.mdp = mdp or TabularMDP.random(**random)
        self.observation_space = gym.spaces.Discrete(self.mdp.states)
        self.action_space = gym.spaces.Discrete(self.mdp.actions)

    def _start(self) -> int:
        return self._draw(self.mdp.start)

    def _move(self, action: Any) -> tuple[int, float, bool]:
        pair = self.state, int(action)
        following = self._draw(self.mdp.transitions[pair])
        terminated = self.np_random.random() < self.mdp.termination[pair][following]
        return following, float(self.mdp.rewards[pair]), bool(terminated)

    def _draw(self, probabilities: np.ndarray) -> int:
        cumulative = probabilities.cumsum()
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], "right"))


def bandit_env(reward_noise: float = 0.0, **random: Any) -> TabularEnv:
    """A contextual bandit: a random MDP in which every step ends the episode."""
    return TabularEnv(TabularMDP.random(termination=1.0, **random), reward_noise)
