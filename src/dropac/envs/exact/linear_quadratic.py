"""Linear dynamics with quadratic costs, solved exactly for the policies a = gain · s + std · N(0, I)."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from dropac.envs.exact.base import ExactEnv
from dropac.errors import InputError


@dataclass(frozen=True, eq=False)
class LinearQuadratic:
    """s′ = A s + B a + process_std · N(0, I), with the reward −(state_cost · |s|² + action_cost · |a|²).

    The closed forms leave out the clipping of actions to ±`action_bound`, so keep policies well inside it.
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
        return -self.state_cost * (state**2).sum(-1) - self.action_cost * (action**2).sum(-1)

    def mean_next(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        return state @ self.dynamics.T + action @ self.control.T

    def cost_to_go(
        self, gain: np.ndarray, std: ArrayLike, gamma: float, horizon: int | None = None
    ) -> tuple[np.ndarray, float]:
        """P and c in V^π(s) = −(sᵀ P s + c), with `horizon` steps left or with no limit."""
        identity, closed = np.eye(len(self.dynamics)), self.dynamics + self.control @ gain
        variance = np.broadcast_to(np.square(std), len(gain))
        cost, action_cost = self.state_cost * identity + self.action_cost * gain.T @ gain, self.action_cost * variance
        spread = self.process_std**2 * identity + (self.control * variance) @ self.control.T
        if horizon is None:
            if gamma >= 1 or gamma * np.abs(np.linalg.eigvals(closed)).max() ** 2 >= 1:
                raise InputError("This policy's cost has no limit. Give a horizon, or a lower gamma.")
            lyapunov = np.eye(identity.size) - gamma * np.kron(closed.T, closed.T)
            matrix = np.linalg.solve(lyapunov, cost.ravel()).reshape(cost.shape)
            return matrix, float(action_cost.sum() + gamma * np.trace(matrix @ spread)) / (1 - gamma)
        matrix, constant = np.zeros_like(identity), 0.0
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
        """Q^π of one pair or of a batch."""
        matrix, constant = self.cost_to_go(gain, std, gamma, None if horizon is None else horizon - 1)
        mean = self.mean_next(state, action)
        ahead = ((mean @ matrix) * mean).sum(-1) + self.process_std**2 * np.trace(matrix) + constant
        return self.reward(state, action) - gamma * ahead

    def expected_return(
        self, gain: np.ndarray, std: ArrayLike, gamma: float = 1.0, horizon: int | None = None
    ) -> float:
        """The mean discounted return of an episode that is cut after `horizon` steps."""
        matrix, constant = self.cost_to_go(gain, std, gamma, horizon)
        return -float(self.start_std**2 * np.trace(matrix) + constant)


class LinearQuadraticEnv(ExactEnv):
    def __init__(
        self, system: LinearQuadratic | None = None, reward_noise: float = 0.0, time_limit: int | None = None
    ) -> None:
        """`reward_noise` is a standard deviation."""
        super().__init__(reward_noise, time_limit)
        self.system = system or LinearQuadratic()
        (features, actions), bound = self.system.control.shape, self.system.action_bound
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (features,), np.float32)
        self.action_space = gym.spaces.Box(-bound, bound, (actions,), np.float32)

    def _start(self) -> np.ndarray:
        return self.np_random.normal(0, self.system.start_std, len(self.system.dynamics))

    def _move(self, action: Any) -> tuple[np.ndarray, float, bool]:
        system = self.system
        action = np.asarray(action, float).clip(-system.action_bound, system.action_bound)
        following = self.np_random.normal(system.mean_next(self.state, action), system.process_std)
        return following, float(system.reward(self.state, action)), False
