"""Looks inside a stack of wrappers, for those that training or evaluation must treat with care."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from dropac.errors import InputError

AnyEnv = Any
"""A Gymnasium environment, a Gymnasium vector environment or a `VecEnv` of Stable-Baselines3, which is optional."""


def is_vec_env(env: object) -> bool:
    """Returns whether `env` has the interface of Stable-Baselines3's `VecEnv`."""
    return hasattr(type(env), "step_wait") and not isinstance(env, VectorEnv)


def children(env: AnyEnv) -> list[AnyEnv]:
    """Returns the environments in this process that `env` wraps directly."""
    # Some wrappers forward unknown attributes to what they wrap, so `getattr` would skip a layer.
    attributes = vars(env)
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return [attributes["env"]]
    if isinstance(env, gym.Env):
        return []
    return [attributes["venv"]] if "venv" in attributes else list(attributes.get("envs", ()))


def layers(env: AnyEnv) -> Iterator[AnyEnv]:
    """Yields `env`, and then all that it wraps, from the outside in."""
    yield env
    for child in children(env):
        yield from layers(child)


def uses_workers(env: AnyEnv) -> bool:
    """Returns whether `env` steps its environments in other processes."""
    return isinstance(env.unwrapped, AsyncVectorEnv) or (is_vec_env(env) and "remotes" in vars(env.unwrapped))


def writes_files(env: AnyEnv) -> bool:
    """Returns whether `env` records a monitor file or videos, which a second copy of it would overwrite."""
    return any(vars(layer).get("results_writer") or "video_folder" in vars(layer) for layer in layers(env))


def find_vec_normalize(env: AnyEnv) -> AnyEnv | None:
    """Returns Stable-Baselines3's `VecNormalize` wrapper in `env`, if there is one."""
    return next((layer for layer in layers(env) if hasattr(type(layer), "get_original_reward")), None)


def find_method(env: AnyEnv, name: str, of_all: bool = False) -> Callable[..., Any] | None:
    """Returns a method of the task, under any wrappers. For a vector it gives the first result, or `of_all` a list."""
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    core = env.unwrapped
    ask = getattr(core, "env_method" if is_vec_env(env) else "call", None)
    holds_envs = uses_workers(env) or children(core)
    if ask is None or not holds_envs or not all(ask("has_wrapper_attr", name)):
        return None
    if of_all:
        return partial(ask, name)
    return find_method(children(core)[0], name) if children(core) else lambda *arguments: ask(name, *arguments)[0]


def refuse_normalised_rewards(env: AnyEnv) -> None:
    """Refuses Gymnasium's `NormalizeReward`, which keeps no copy of the task's own reward."""
    found = any(isinstance(layer, NormalizeReward | vector.NormalizeReward) for layer in layers(env))
    if found or _workers_have(env, "return_rms"):
        raise InputError(
            "NormalizeReward hides the task's own rewards, so every reported return would be wrong. "
            "Remove it: dropac scales rewards itself (the setting scale_rewards)."
        )


def normalises_observations(env: AnyEnv) -> bool:
    """Returns whether `env` has a `NormalizeObservation` or `VecNormalize` that changes its observations."""
    return bool(_normalisers(env)) or _workers_have(env, "obs_rms")


def require_statistics(env: AnyEnv) -> None:
    """Refuses an environment whose observation normaliser is new, as a trained policy cannot act behind one."""
    if any(map(_has_seen_nothing, _normalisers(env))) or _workers_have(env, "obs_rms"):
        raise InputError(
            "This environment normalises observations, but not with the statistics that the policy was trained with: "
            "a policy's file does not hold a wrapper's statistics. Restore them (VecNormalize.load, or set obs_rms) "
            "in this process, or train without the wrapper: dropac normalises observations itself."
        )


@contextmanager
def frozen_statistics(env: AnyEnv, training_env: AnyEnv | None) -> Iterator[None]:
    """Makes `env` normalise observations as `training_env` does now, and keeps its statistics from changing."""
    normalisers = _normalisers(env)
    trained = [] if training_env is None else _normalisers(training_env)
    if not trained:
        require_statistics(env)
    for layer, source in zip(normalisers, itertools.cycle(trained)):
        layer.obs_rms = copy.deepcopy(source.obs_rms)
    with ExitStack() as stack:
        for layer in normalisers:
            switch = "training" if is_vec_env(layer) else "update_running_mean"
            stack.callback(setattr, layer, switch, getattr(layer, switch))
            setattr(layer, switch, False)
        yield


class CopyLastObservation(gym.Wrapper[Any, Any, Any, Any]):
    """Copies an episode's last observation, so that a reset cannot overwrite it."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def _normalisers(env: AnyEnv) -> list[AnyEnv]:
    found = [layer for layer in layers(env) if isinstance(layer, NormalizeObservation | vector.NormalizeObservation)]
    vec_normalize = find_vec_normalize(env)
    return [vec_normalize, *found] if vec_normalize is not None and vec_normalize.norm_obs else found


def _has_seen_nothing(normaliser: AnyEnv) -> bool:
    statistics = normaliser.obs_rms
    parts = statistics.values() if isinstance(statistics, dict) else [statistics]
    # Statistics that a user has set by hand have a mean or a variance, but often no count.
    return all(part.count < 1 and not part.mean.any() and (part.var == 1).all() for part in parts)


def _workers_have(env: AnyEnv, attribute: str) -> bool:
    if not uses_workers(env):
        return False
    ask = env.unwrapped.env_method if is_vec_env(env) else env.unwrapped.call
    return any(ask("has_wrapper_attr", attribute))
