"""Tasks whose action values are known exactly. Importing this module registers their Gymnasium ids."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from dropac.checks import Count, NonNegative, checked
from dropac.envs.noise import CLEAN_REWARD
from dropac.errors import InputError


class ExactEnv(gym.Env, ABC):
    """The base of the tasks below. It adds reward noise and a time limit, and saves the state."""

    state: Any

    def __init__(self, reward_noise: float, time_limit: int | None) -> None:
        self.reward_noise: float = checked("reward_noise", reward_noise, NonNegative)
        self.time_limit: int | None = checked("time_limit", time_limit, Count | None)
        self.state = None
        self.elapsed = 0

    @abstractmethod
    def _start(self) -> Any:
        """Returns an episode's first state."""

    @abstractmethod
    def _move(self, action: Any) -> tuple[Any, float, bool]:
        """Returns the next state, the mean reward, and whether the episode ends."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state = self._start()
        self.elapsed = 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state, mean, terminated = self._move(action)
        self.elapsed += 1
        # Drawn at every level, 0 too, so that one seed gives the same states with noise and without.
        reward = mean + self.reward_noise * self.np_random.standard_normal()
        truncated = not terminated and self.time_limit is not None and self.elapsed >= self.time_limit
        return self._observation(), reward, terminated, truncated, {CLEAN_REWARD: mean}

    def checkpoint_state(self) -> dict[str, Any]:
        return {"state": self.state, "elapsed": self.elapsed}

    def restore_checkpoint_state(self, state: dict[str, Any]) -> None:
        self.state = state["state"]
        self.elapsed = state["elapsed"]

    def _observation(self) -> Any:
        return self.state.astype(np.float32) if isinstance(self.state, np.ndarray) else self.state


class TabularMDP:
    """A finite Markov decision process. Its methods take a `policy` of probabilities [s, a] and a discount `gamma`."""

    def __init__(
        self, transitions: ArrayLike, rewards: ArrayLike, start: ArrayLike, termination: ArrayLike = 0.0
    ) -> None:
        """`transitions` is P[s, a, s′], `rewards` the mean R[s, a], and `start` the first state's distribution.

        `termination` is the probability that a transition ends the episode, broadcast to [s, a, s′]: a number
        applies to every step, and a vector marks terminal states.
        """
        self.transitions = np.array(transitions, float)
        self.rewards = np.array(rewards, float)
        self.start = np.array(start, float)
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
        """Returns an MDP drawn with `seed`: mean rewards uniform on [0, 1], uneven transitions, and a uniform start."""
        rng = np.random.default_rng(seed)
        transitions = rng.dirichlet(np.full(states, 0.5), (states, actions))
        return cls(transitions, rng.random((states, actions)), np.full(states, 1 / states), termination)

    def backup(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """Returns R + γ P V for the state values V."""
        return self.rewards + gamma * self.continuing @ values

    def q(self, policy: np.ndarray, gamma: float, horizon: int | None = None) -> np.ndarray:
        """Returns Q^π, with `horizon` steps left or with no limit."""
        if horizon is None:
            return self.backup(self._solve(policy, gamma), gamma)
        q = np.zeros_like(self.rewards)
        for _ in range(horizon):
            q = self.backup((policy * q).sum(-1), gamma)
        return q

    def v(self, policy: np.ndarray, gamma: float, horizon: int | None = None) -> np.ndarray:
        """Returns V^π, with `horizon` steps left or with no limit."""
        return (policy * self.q(policy, gamma, horizon)).sum(-1)

    def expected_return(self, policy: np.ndarray, gamma: float = 1.0, horizon: int | None = None) -> float:
        """Returns the mean discounted return of an episode that is cut after `horizon` steps."""
        return float(self.start @ self.v(policy, gamma, horizon))

    def optimal_q(self, gamma: float, horizon: int | None = None) -> np.ndarray:
        """Returns Q*, by backward induction or, with no horizon, by policy iteration."""
        if horizon is not None:
            q = np.zeros_like(self.rewards)
            for _ in range(horizon):
                q = self.backup(q.max(-1), gamma)
            return q
        q = self.q(np.full_like(self.rewards, 1 / self.actions), gamma)
        while True:
            previous = q
            q = self.q(np.eye(self.actions)[q.argmax(-1)], gamma)
            if (q - previous).max() <= 1e-12 * np.abs(q).max():
                return q

    def _solve(self, policy: np.ndarray, gamma: float) -> np.ndarray:
        step = gamma * np.einsum("sa,sat->st", policy, self.continuing)
        if gamma >= 1 and np.abs(np.linalg.eigvals(step)).max() > 1 - 1e-12:
            raise InputError("Episodes need not end under this policy. Give a horizon, or a gamma below 1.")
        return np.linalg.solve(np.eye(self.states) - step, (policy * self.rewards).sum(-1))


class TabularEnv(ExactEnv):
    """A `TabularMDP` as a Gymnasium environment."""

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
    """Returns a contextual bandit: a random MDP in which every step ends the episode."""
    return TabularEnv(TabularMDP.random(termination=1.0, **random), reward_noise)


@dataclass(frozen=True, eq=False)
class LinearQuadratic:
    """s′ = A s + B a + process_std · N(0, I), with the reward −(state_cost · |s|² + action_cost · |a|²).

    The closed forms leave out the clipping of actions to ±`action_bound`, so keep policies well inside it.
    A policy is a = `gain` s + `std` · N(0, I).
    """

    dynamics: np.ndarray = field(default_factory=lambda: np.array([[0.9, 0.2], [0.0, 0.8]]))
    """A"""
    control: np.ndarray = field(default_factory=lambda: np.array([[0.1], [0.3]]))
    """B"""
    state_cost: float = 1.0
    action_cost: float = 0.1
    process_std: float = 0.1
    start_std: float = 0.5
    action_bound: float = 5.0

    def reward(self, state: np.ndarray, action: np.ndarray) -> Any:
        """Returns the mean reward of one state and action, or of a batch."""
        return -self.state_cost * (state**2).sum(-1) - self.action_cost * (action**2).sum(-1)

    def mean_next(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Returns the mean next state, A s + B a."""
        return state @ self.dynamics.T + action @ self.control.T

    def cost_to_go(
        self, gain: np.ndarray, std: ArrayLike, gamma: float, horizon: int | None = None
    ) -> tuple[np.ndarray, float]:
        """Returns P and c in V^π(s) = −(sᵀ P s + c), with `horizon` steps left or with no limit."""
        identity = np.eye(len(self.dynamics))
        closed = self.dynamics + self.control @ gain
        variance = np.broadcast_to(np.asarray(std, float) ** 2, len(gain))
        cost = self.state_cost * identity + self.action_cost * gain.T @ gain
        action_cost = self.action_cost * variance
        spread = self.process_std**2 * identity + (self.control * variance) @ self.control.T
        if horizon is None:
            if gamma >= 1 or gamma * np.abs(np.linalg.eigvals(closed)).max() ** 2 >= 1:
                raise InputError("This policy's cost has no limit. Give a horizon, or a lower gamma.")
            lyapunov = np.eye(identity.size) - gamma * np.kron(closed.T, closed.T)
            matrix = np.linalg.solve(lyapunov, cost.ravel()).reshape(cost.shape)
            return matrix, float(action_cost.sum() + gamma * np.trace(matrix @ spread)) / (1 - gamma)
        matrix = np.zeros_like(identity)
        constant = 0.0
        for _ in range(horizon):
            constant = float(action_cost.sum() + gamma * (constant + np.trace(matrix @ spread)))
            matrix = cost + gamma * closed.T @ matrix @ closed
        return matrix, constant

    def q(
        self,
        state: np.ndarray,
        action: np.ndarray,
        gain: np.ndarray,
        std: ArrayLike,
        gamma: float,
        horizon: int | None = None,
    ) -> Any:
        """Returns Q^π of one state and action, or of a batch."""
        matrix, constant = self.cost_to_go(gain, std, gamma, None if horizon is None else horizon - 1)
        mean = self.mean_next(state, action)
        ahead = ((mean @ matrix) * mean).sum(-1) + self.process_std**2 * np.trace(matrix) + constant
        return self.reward(state, action) - gamma * ahead

    def expected_return(
        self, gain: np.ndarray, std: ArrayLike, gamma: float = 1.0, horizon: int | None = None
    ) -> float:
        """Returns the mean discounted return of an episode that is cut after `horizon` steps."""
        matrix, constant = self.cost_to_go(gain, std, gamma, horizon)
        return -float(self.start_std**2 * np.trace(matrix) + constant)


class LinearQuadraticEnv(ExactEnv):
    """A `LinearQuadratic` system as a Gymnasium environment."""

    def __init__(
        self, system: LinearQuadratic | None = None, reward_noise: float = 0.0, time_limit: int | None = None
    ) -> None:
        """`reward_noise` is a standard deviation."""
        super().__init__(reward_noise, time_limit)
        self.system = system or LinearQuadratic()
        features, actions = self.system.control.shape
        bound = self.system.action_bound
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (features,), np.float32)
        self.action_space = gym.spaces.Box(-bound, bound, (actions,), np.float32)

    def _start(self) -> np.ndarray:
        return self.np_random.normal(0, self.system.start_std, len(self.system.dynamics))

    def _move(self, action: Any) -> tuple[np.ndarray, float, bool]:
        system = self.system
        action = np.asarray(action, float).clip(-system.action_bound, system.action_bound)
        following = self.np_random.normal(system.mean_next(self.state, action), system.process_std)
        return following, float(system.reward(self.state, action)), False


gym.register("dropac/Tabular-v0", f"{__name__}:TabularEnv", kwargs={"time_limit": 50})
gym.register("dropac/Bandit-v0", f"{__name__}:bandit_env")
gym.register("dropac/LinearQuadratic-v0", f"{__name__}:LinearQuadraticEnv", kwargs={"time_limit": 50})
