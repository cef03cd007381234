"""What the exact tasks share: reward noise, a time limit, and a state that can be saved."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np

from dropac.checks import Count, NonNegative, checked
from dropac.envs.noise import CLEAN_REWARD


class ExactEnv(gym.Env, ABC):
    state: Any

    def __init__(self, reward_noise: float, time_limit: int | None) -> None:
        self.reward_noise: float = checked("reward_noise", reward_noise, NonNegative)
        self.time_limit: int | None = checked("time_limit", time_limit, Count | None)
        self.state, self.elapsed = None, 0

    @abstractmethod
    def _start(self) -> Any: ...

    @abstractmethod
    def _move(self, action: Any) -> tuple[Any, float, bool]:
        """The next state, the mean reward, and whether the episode ends."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, self.elapsed = self._start(), 0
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
        self.state, self.elapsed = state["state"], state["elapsed"]

    def _observation(self) -> Any:
        return self.state.astype(np.float32) if isinstance(self.state, np.ndarray) else self.state
