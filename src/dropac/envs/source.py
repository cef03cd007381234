"""Where environments come from: an id, a function, or an instance that may be real hardware."""

import importlib
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

import dropac.envs.exact  # noqa: F401  (registers the dropac/ tasks)
from dropac.envs.noise import with_noise
from dropac.envs.stepping import PlainStepper, StableBaselinesStepper, Stepper, VectorStepper
from dropac.errors import InputError, missing_extra


def is_instance(env: Any) -> bool:
    return isinstance(env, gym.Env | VectorEnv) or hasattr(type(env), "step_wait")


def stored_id(env_id: str | None, option: str = "--env (in Python, env=)") -> str:
    """The id that a file names, if making it imports nothing on the file's word."""
    if env_id is None or ":" in env_id or not _registered(env_id):
        trained_on = "no environment with an id" if env_id is None else repr(env_id)
        raise InputError(
            f"The file names {trained_on}, and a saved file never causes an import. "
            f"Name the environment again, with {option}."
        )
    return env_id


@contextmanager
def opened(env: Any, env_kwargs: dict[str, Any], noise: str | None, count: int = 1) -> Iterator[Stepper]:
    """A stepper over `count` environments. It closes those that it made, and never an instance it was given."""
    if env_kwargs and is_instance(env):
        raise InputError("env_kwargs needs an id or a function: an environment that exists is used as it is.")
    with ExitStack() as made:
        envs = [_closed_with(made, _make(env, env_kwargs), env) for _ in range(count)]
        if len({id(instance.unwrapped) for instance in envs}) < count:
            raise InputError("n_envs needs an id, or a function that makes a new environment each time.")
        yield _stepper(envs, noise, None)


@contextmanager
def opened_for_evaluation(
    env: Any,
    env_kwargs: dict[str, Any],
    noise: str | None,
    time_limit: int | None,
    in_use: Stepper | None = None,
) -> Iterator[Stepper | None]:
    """As `opened`. Yields None, touching nothing, if `env` turns out to be one that `in_use` is stepping."""
    instance = _make(env, env_kwargs)
    if in_use is not None and _cores(instance) & {core for other in in_use.envs for core in _cores(other)}:
        yield None
        return
    with ExitStack() as made:
        yield _stepper([_closed_with(made, instance, env)], noise, time_limit)


def import_from_working_folder(module: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(module)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(f"Cannot import {module!r}: {error}. Run from the folder that holds it.") from error


def _closed_with(made: ExitStack, instance: Any, source: Any) -> Any:
    if instance is not source:
        made.callback(instance.close)
    return instance


def _cores(env: Any) -> set[int]:
    """The identities of the environments under all wrappers."""
    core = env.unwrapped
    return {id(core), *(id(getattr(inner, "unwrapped", inner)) for inner in vars(core).get("envs", ()))}


def _stepper(envs: list[Any], noise: str | None, time_limit: int | None) -> Stepper:
    if isinstance(envs[0], gym.Env):
        limited = envs if time_limit is None else [TimeLimit(env, time_limit) for env in envs]
        return PlainStepper([with_noise(env, noise) for env in limited])
    if noise is not None or time_limit is not None or len(envs) > 1:
        raise InputError(
            "noise, n_envs and eval_time_limit cannot reach inside a vector environment. "
            "Wrap each of its environments yourself (see dropac.noise), or give an id with n_envs."
        )
    return VectorStepper(envs[0]) if isinstance(envs[0], VectorEnv) else StableBaselinesStepper(envs[0])


def _make(env: Any, env_kwargs: dict[str, Any]) -> Any:
    instance = env
    if isinstance(env, str):
        instance = _make_by_id(env, env_kwargs)
    elif callable(env) and not is_instance(env):
        instance = env(**env_kwargs)
    if not is_instance(instance):
        raise InputError(f"Expected a Gymnasium id, an environment or a function that makes one, but got {instance!r}.")
    return instance


def _registered(name: str) -> list[EnvSpec]:
    """The tasks that `name` stands for, with or without its version."""
    return [spec for known, spec in gym.registry.items() if name in (known, known.removesuffix(f"-v{spec.version}"))]


def _make_by_id(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env:
    module, _, name = env_id.rpartition(":")
    entry = getattr(import_from_working_folder(module), name, None) if module else None
    try:
        if any("gymnasium.envs.mujoco" in str(spec.entry_point) for spec in _registered(name)):
            _take_over_mujoco_warnings()
        if callable(entry) and not _registered(name):
            return entry(**env_kwargs)
        with warnings.catch_warnings():
            # Gymnasium warns of an old version just before it refuses it, in the same words.
            warnings.filterwarnings("ignore", ".*(is out of date|Using the latest versioned)")
            # dropac checks what an environment returns itself, and names the step.
            return gym.make(name, **{"disable_env_checker": True} | env_kwargs)
    except InputError:
        raise
    except Exception as error:
        remedy = "Give a Gymnasium id, or module:Id for your own, with the arguments that it takes."
        raise InputError(
            f"Cannot make the environment {env_id!r}: {type(error).__name__}: {str(error).rstrip('.')}. {remedy}"
        ) from error


def _take_over_mujoco_warnings() -> None:
    """MuJoCo would print them, and leave MUJOCO_LOG.TXT in the working folder."""
    try:
        import mujoco
    except ImportError as error:
        raise missing_extra("This environment", "mujoco") from error
    if mujoco.get_mju_user_warning() is None:
        logger = logging.getLogger("dropac.mujoco")
        mujoco.set_mju_user_warning(
            lambda text: logger.log(logging.DEBUG if "deprecated" in text else logging.WARNING, text)
        )
