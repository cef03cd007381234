"""Gymnasium wrappers that corrupt rewards on purpose.

Each puts the uncorrupted reward in `info["clean_reward"]`, and draws from a generator of its own, seeded by
`reset(seed=...)`, so the environment's trajectory is the same with the wrapper and without it.
"""

import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np

from dropac.checks import Count, Finite, Fraction, NonNegative, checked
from dropac.errors import InputError, did_you_mean
from dropac.maths.streams import Purpose, stream

if TYPE_CHECKING:
    from dropac.data.logs.log import Log

CLEAN_REWARD = "clean_reward"


def as_reward(value: object, name: str = "reward") -> float:
    """Returns the one number in `value`, which may have any numeric type. An error calls it `name`."""
    if isinstance(value, float):
        return float(value)
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(
            f"The environment's {name} must be one number, but it is {value!r} (shape {array.shape}). "
            "Reduce it to one in the environment or in a wrapper."
        )
    return float(array.item())


class RewardNoise(gym.Wrapper, ABC):
    """The base of the noise wrappers. A subclass implements `corrupt`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.rng = np.random.default_rng()
        # Stacked wrappers get the same seed, and must not draw the same noise.
        self.noise_depth: int = env.get_wrapper_attr("noise_depth") + 1 if env.has_wrapper_attr("noise_depth") else 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.rng = stream(seed, Purpose.REWARD_NOISE, self.noise_depth)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        clean = as_reward(reward)
        # A fault in the environment must surface, also where the reward would have been replaced.
        observed = float(self.corrupt(clean, observation)) if math.isfinite(clean) else clean
        return observation, observed, terminated, truncated, {CLEAN_REWARD: clean} | info

    @abstractmethod
    def corrupt(self, reward: float, observation: Any) -> float:
        """Returns the reward that the agent sees, given the clean `reward` and the next `observation`."""


class _AddedNoise(RewardNoise):
    def __init__(self, env: gym.Env, std: float) -> None:
        super().__init__(env)
        self.std: float = checked("The noise's standard deviation", std, NonNegative)


class _OccasionalNoise(RewardNoise):
    def __init__(self, env: gym.Env, probability: float) -> None:
        super().__init__(env)
        self.probability: float = checked("The noise's probability", probability, Fraction)


class GaussianNoise(_AddedNoise):
    """Adds independent Gaussian noise with the standard deviation `std` and the given `mean`."""

    def __init__(self, env: gym.Env, std: float, mean: float = 0.0) -> None:
        super().__init__(env, std)
        self.mean = checked("The noise's mean", mean, Finite)

    def corrupt(self, reward: float, observation: Any) -> float:
        return reward + self.rng.normal(self.mean, self.std)


class HeavyTailedNoise(_AddedNoise):
    """Adds Student's t noise with three degrees of freedom, scaled to the standard deviation `std`."""

    def corrupt(self, reward: float, observation: Any) -> float:
        return reward + self.std * self.rng.standard_t(3) / math.sqrt(3)


class AutocorrelatedNoise(_AddedNoise):
    """Adds AR(1) noise with the standard deviation `std` and the `correlation` between steps, new in each episode."""

    def __init__(self, env: gym.Env, std: float, correlation: float = 0.9) -> None:
        super().__init__(env, std)
        self.correlation = checked("The noise's correlation", correlation, Fraction)
        self.current = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        result = super().reset(seed=seed, options=options)
        self.current = self.rng.normal()
        return result

    def corrupt(self, reward: float, observation: Any) -> float:
        self.current = self.correlation * self.current + self.rng.normal(0, math.sqrt(1 - self.correlation**2))
        return reward + self.std * self.current


class StateDependentNoise(_AddedNoise):
    """Adds Gaussian noise of standard deviation `std` · (1 + sin x), x being the sum of the observation."""

    def corrupt(self, reward: float, observation: Any) -> float:
        total = np.sum(gym.spaces.flatten(self.observation_space, observation))  # type: ignore[arg-type]
        return reward + self.std * (1 + np.sin(total)) * self.rng.normal()


class UniformReplacement(_OccasionalNoise):
    """With the given `probability`, replaces the reward by a uniform draw between `low` and `high`."""

    def __init__(self, env: gym.Env, probability: float, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__(env, probability)
        self.low, self.high = sorted(checked("The noise's bound", bound, Finite) for bound in (low, high))

    def corrupt(self, reward: float, observation: Any) -> float:
        return self.rng.uniform(self.low, self.high) if self.rng.random() < self.probability else reward


class SignFlip(_OccasionalNoise):
    """With the given `probability`, negates the reward."""

    def corrupt(self, reward: float, observation: Any) -> float:
        return -reward if self.rng.random() < self.probability else reward


class RewardDropout(_OccasionalNoise):
    """With the given `probability`, gives 0 in place of the reward."""

    def corrupt(self, reward: float, observation: Any) -> float:
        return 0.0 if self.rng.random() < self.probability else reward


class LateReward(gym.Wrapper):
    """Pays the total so far after every `steps` steps and when an episode ends, and 0 in between."""

    def __init__(self, env: gym.Env, steps: float | None = None) -> None:
        super().__init__(env)
        self.steps = checked("The steps between late rewards", steps, Count | None)
        self.owed = 0.0
        self.waited = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.owed, self.waited = 0.0, 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        earned = as_reward(reward)
        self.owed += earned
        self.waited += 1
        paid = 0.0
        # A fault in the environment must surface at its own step.
        if terminated or truncated or self.waited == self.steps or not math.isfinite(earned):
            paid = self.owed
            self.owed, self.waited = 0.0, 0
        return observation, paid, terminated, truncated, {CLEAN_REWARD: earned} | info


KINDS: dict[str, Callable[..., gym.Wrapper]] = {
    "gaussian": GaussianNoise,
    "heavy-tailed": HeavyTailedNoise,
    "autocorrelated": AutocorrelatedNoise,
    "state-dependent": StateDependentNoise,
    "uniform": UniformReplacement,
    "sign-flip": SignFlip,
    "dropout": RewardDropout,
    "late": LateReward,
}


class Noise(NamedTuple):
    """A noise option such as `gaussian:3`: its kind, and the arguments of that kind's wrapper."""

    kind: str
    levels: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> "Noise":
        """Reads KIND:LEVEL, with any further arguments after more colons. Case and spaces do not matter."""
        kind, *words = (word.strip() for word in text.lower().split(":"))
        kind = kind.replace("_", "-")
        if kind not in KINDS:
            raise InputError(f"Unknown noise {kind!r}.{did_you_mean(kind, KINDS)} Kinds: {', '.join(KINDS)}.")
        signature = inspect.signature(KINDS[kind])
        try:
            levels = tuple(map(float, words))
            signature.bind(None, *levels)
        except (TypeError, ValueError):
            level, *optional = (name.upper() for name in list(signature.parameters)[1:])
            usage = f"{kind}:{level}" + "".join(f"[:{name}]" for name in optional)
            raise InputError(
                f"Cannot read the noise {text!r}. Write {usage}, such as {kind}:{40 if kind == 'late' else 0.5}."
            ) from None
        return cls(kind, levels)

    def wrap(self, env: gym.Env) -> gym.Wrapper:
        """Returns `env` with this noise on its rewards."""
        return KINDS[self.kind](env, *self.levels)

    def __str__(self) -> str:
        return ":".join([self.kind, *(f"{level:.15g}" for level in self.levels)])


def parse_noises(text: str) -> list[Noise]:
    """Reads a noise option, in which + joins kinds, as in `gaussian:3+late:40`. They apply from left to right."""
    return [Noise.parse(part) for part in re.split(r"\+(?=\s*[A-Za-z])", text)]


def with_noise(env: gym.Env, noise: str | None) -> gym.Env:
    """Returns `env` with the noise that the option `noise` names, such as `gaussian:3`, or as it is for None."""
    for each in [] if noise is None else parse_noises(noise):
        env = each.wrap(env)
    return env


def corrupted_rewards(log: "Log", noise: str, seed: int) -> np.ndarray:
    """Returns the rewards of `log` as the wrappers for `noise` would have given them after a reset with `seed`."""
    env = with_noise(_ReplayedLog(log), noise)
    rewards = np.empty(len(log))
    for row, step in enumerate(log.steps):
        if step == 0:
            env.reset(seed=None if row else seed)
        rewards[row] = env.step(None)[1]
    return rewards


class _ReplayedLog(gym.Env):
    """Gives a log's rows one after another, whatever the action."""

    def __init__(self, log: "Log") -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, log.next_values.shape[1:])
        self._rows = zip(log.next_values, log.rewards.tolist(), log.terminated, log.truncated, strict=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        return None, {}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        return *next(self._rows), {}
