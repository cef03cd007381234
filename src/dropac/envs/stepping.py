"""One way to step plain environments, Gymnasium's vector environments and Stable-Baselines3's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from dropac.envs.noise import CLEAN_REWARD, as_reward
from dropac.envs.spaces import describe
from dropac.errors import InputError
from dropac.inference.spaces import Spaces


class Transition(NamedTuple):
    next_features: np.ndarray
    """The true next observation, also where the environment has since been reset."""
    reward: float
    clean_reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Stepper(ABC):
    """Steps `count` environments together and resets those whose episode ends."""

    features: np.ndarray
    """[count, size]: what each environment shows now. It is replaced, never edited."""
    observations: list[Any]
    """The same, as the environments gave it."""

    def __init__(self, envs: Sequence[Any], count: int, observation_space: Any, action_space: Any) -> None:
        self.envs, self.count = list(envs), count
        self.observation_space, self.action_space = observation_space, action_space
        self.own_spaces = self.spaces = describe(observation_space, action_space)
        self.serve(self.own_spaces)

    def serve(self, spaces: Spaces) -> None:
        """Gives features and takes actions as a policy with these spaces does. Refuses one that cannot act here."""
        self.spaces = spaces.acting_in(self.own_spaces)
        self._read = spaces.observations.reader_of(self.own_spaces.observations)

    def serve_columns(self) -> None:
        """Gives each observation as its raw numbers, the columns of a log, in place of features."""
        self._read = self.own_spaces.observations.flatten

    @abstractmethod
    def reset(self, seed: int) -> None: ...

    @abstractmethod
    def step(self, actions: np.ndarray) -> Sequence[Transition | None]:
        """A transition for each environment, or None for one that spent this step on a reset."""

    def show(self, observations: Sequence[Any]) -> None:
        self.observations = list(observations)
        self.features = np.array([self._encode(observation) for observation in observations])

    def _encode(self, observation: Any) -> np.ndarray:
        features = self._read(observation)
        if features.ndim != 1:
            raise InputError(f"The environment's observation does not fit its space, {self.observation_space}.")
        return features

    def _transition(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]
    ) -> Transition:
        observed, info = as_reward(reward), info or {}
        clean = as_reward(info.get(CLEAN_REWARD, observed))
        return Transition(self._encode(observation), observed, clean, bool(terminated), bool(truncated), info)


class PlainStepper(Stepper):
    def __init__(self, envs: Sequence[gym.Env]) -> None:
        spaces = (getattr(envs[0], name, None) for name in ("observation_space", "action_space"))
        super().__init__(envs, len(envs), *spaces)

    def reset(self, seed: int) -> None:
        results = [env.reset(seed=seed + index) for index, env in enumerate(self.envs)]
        if not all(isinstance(result, tuple) and len(result) == 2 for result in results):
            raise InputError("The environment's reset must return (observation, info).")
        self.show([observation for observation, _ in results])

    def step(self, actions: np.ndarray) -> Sequence[Transition | None]:
        transitions, observations, features = [], [], []
        for index, env in enumerate(self.envs):
            result = env.step(actions[index] if self.spaces.actions.discrete else actions[index, ...])
            if len(result) != 5:
                raise InputError(
                    "The environment's step must return (observation, reward, terminated, truncated, info)."
                )
            transition = self._transition(*result)
            transitions.append(transition)
            ended = transition.terminated or transition.truncated
            observations.append(env.reset()[0] if ended else result[0])
            features.append(self._encode(observations[-1]) if ended else transition.next_features)
        self.observations, self.features = observations, np.array(features)
        return transitions


class VectorStepper(Stepper):
    def __init__(self, env: VectorEnv) -> None:
        super().__init__([env], env.num_envs, env.single_observation_space, env.single_action_space)
        self.env = env
        # Gymnasium's own vector environments share their metadata with every other of the same task.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.resetting = np.zeros(self.count, bool)

    def reset(self, seed: int) -> None:
        self.resetting = np.zeros(self.count, bool)
        self.show(_unbatched(self.env.reset(seed=seed)[0], self.count))

    def step(self, actions: np.ndarray) -> Sequence[Transition | None]:
        batch, rewards, terminated, truncated, info = self.env.step(actions)
        observations, ended = _unbatched(batch, self.count), np.logical_or(terminated, truncated)
        transitions: list[Transition | None] = []
        for i, observation in enumerate(observations):
            own_info = _info_of(info, i)
            if ended[i] and self.mode is AutoresetMode.SAME_STEP:
                observation, own_info = info["final_obs"][i], own_info.get("final_info", {})
            transition = self._transition(observation, rewards[i], terminated[i], truncated[i], own_info)
            transitions.append(None if self.resetting[i] else transition)
        if self.mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            observations = _unbatched(self.env.reset(options={"reset_mask": ended})[0], self.count)
        self.show(observations)
        return transitions


class StableBaselinesStepper(Stepper):
    def __init__(self, env: Any) -> None:
        super().__init__([env], env.num_envs, env.observation_space, env.action_space)
        self.env = env

    def reset(self, seed: int) -> None:
        self.env.seed(seed)
        self.show(_unbatched(self.env.reset(), self.count))

    def step(self, actions: np.ndarray) -> Sequence[Transition | None]:
        batch, rewards, dones, infos = self.env.step(actions)
        self.show(_unbatched(batch, self.count))
        transitions = []
        for observation, reward, done, info in zip(self.observations, rewards, dones, infos, strict=True):
            last = info["terminal_observation"] if done else observation
            truncated = done and info.get("TimeLimit.truncated", False)
            transitions.append(self._transition(last, reward, done and not truncated, truncated, info))
        return transitions


def _unbatched(batch: Any, count: int) -> list[Any]:
    def item(node: Any, index: int) -> Any:
        if isinstance(node, dict):
            return {key: item(child, index) for key, child in node.items()}
        return tuple(item(child, index) for child in node) if isinstance(node, tuple) else node[index]

    return [item(batch, index) for index in range(count)]


def _info_of(info: dict[str, Any], index: int) -> dict[str, Any]:
    """One environment's share of a vector info, in which `_key` marks those that gave `key`."""
    return {
        key: _info_of(value, index) if isinstance(value, dict) else value[index]
        for key, value in info.items()
        if f"_{key}" in info and info[f"_{key}"][index]
    }
