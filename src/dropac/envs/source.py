"""Opens environments from an id, a function, or an instance that may be real hardware."""

import importlib
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

import dropac.envs.exact  # noqa: F401  (registers the dropac/ tasks)
from dropac.envs import wrappers
from dropac.envs.noise import with_noise
from dropac.envs.stepping import PlainStepper, StableBaselinesStepper, Stepper, VectorStepper
from dropac.envs.wrappers import AnyEnv
from dropac.errors import InputError, did_you_mean, missing_extra

EnvSource: TypeAlias = str | Callable[..., AnyEnv] | AnyEnv
"""A Gymnasium id, `module:Id`, a function that makes an environment, or the environment itself."""
_Source = TypeVar("_Source")


def is_instance(env: object) -> bool:
    """Returns whether `env` is an environment, and not an id or a function that makes one."""
    return isinstance(env, gym.Env | VectorEnv) or wrappers.is_vec_env(env)


def resolved_id(env: _Source) -> _Source | str:
    """Returns an id with its version: `CartPole` becomes `CartPole-v1`. Anything else is returned as it is."""
    if not isinstance(env, str):
        return env
    module, separator, name = env.rpartition(":")
    if module:
        import_from_working_folder(module)
    spec = _find_spec(name)
    return env if spec is None else module + separator + spec.id


def stored_id(env_id: str | None, option: str = "--env (in Python, env=)") -> str:
    """Returns the id that a file names. Refuses one that needs an import, and tells the user to give `option`."""
    if env_id is None:
        raise InputError(f"The file names no environment with an id. Name one, with {option}.")
    if ":" in env_id or _find_spec(env_id) is None:
        module = "" if ":" in env_id else f" Put the module that registers it first, as in module:{env_id}."
        raise InputError(
            f"The file names {env_id!r}, and a saved file never causes an import. "
            f"Name the environment again, with {option}.{module}"
        )
    return env_id


@contextmanager
def opened(env: EnvSource, env_kwargs: Mapping[str, object], noise: str | None, count: int = 1) -> Iterator[Stepper]:
    """Yields a stepper over `count` environments. Closes those that it made, and never an instance it was given."""
    if env_kwargs and is_instance(env):
        raise InputError("env_kwargs needs an id or a function: an environment that exists is used as it is.")
    with ExitStack() as stack:
        envs = [_close_if_made(stack, _make(env, env_kwargs), env) for _ in range(count)]
        if len({id(instance.unwrapped) for instance in envs}) < count:
            raise InputError("n_envs needs an id, or a function that makes a new environment each time.")
        stepper = _stepper(envs, noise, None)
        stepper.source = env
        yield stepper


@contextmanager
def opened_for_evaluation(
    env: EnvSource,
    env_kwargs: Mapping[str, object],
    noise: str | None,
    time_limit: int | None,
    in_use: Stepper | None = None,
) -> Iterator[Stepper | None]:
    """Yields a stepper over one environment, or None if using it would disturb the training stepper `in_use`."""
    training_envs = [] if in_use is None else in_use.envs
    if in_use is not None and env is in_use.source and wrappers.writes_files(training_envs[0]):
        yield None
        return
    instance = _make(env, env_kwargs)
    if _layer_ids([instance]) & _layer_ids(training_envs):
        yield None
        return
    with ExitStack() as stack:
        _close_if_made(stack, instance, env)
        stack.enter_context(wrappers.frozen_statistics(instance, next(iter(training_envs), None)))
        yield _stepper([instance], noise, time_limit)


def import_from_working_folder(module: str) -> ModuleType:
    """Imports a module of the user's, which need not be installed."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(module)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(f"Cannot import {module!r}: {error}. Run from the folder that holds it.") from error


def names_code(name: str) -> bool:
    """Returns whether `name` is `module:function`, and not a file."""
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None and not Path(name).exists()


def imported(name: str) -> Any:
    """Returns the user's object that `module:function` names."""
    module, _, attribute = name.partition(":")
    if not attribute:
        raise InputError(f"Write {name!r} as module:function.")
    found = vars(import_from_working_folder(module))
    if attribute not in found:
        raise InputError(f"The module {module} has no {attribute!r}.{did_you_mean(attribute, found)}")
    return found[attribute]


def _close_if_made(stack: ExitStack, instance: AnyEnv, source: EnvSource) -> AnyEnv:
    if instance is not source:
        stack.callback(instance.close)
    return instance


def _layer_ids(envs: list[AnyEnv]) -> set[int]:
    return {id(layer) for env in envs for layer in wrappers.layers(env)}


def _stepper(envs: list[AnyEnv], noise: str | None, time_limit: int | None) -> Stepper:
    wrappers.refuse_normalised_rewards(envs[0])
    if isinstance(envs[0], gym.Env):
        limited = envs if time_limit is None else [TimeLimit(env, time_limit) for env in envs]
        return PlainStepper([with_noise(env, noise) for env in limited])
    if noise is not None or time_limit is not None or len(envs) > 1:
        raise InputError(
            "noise, n_envs and eval_time_limit cannot reach inside a vector environment. "
            "Wrap each of its environments yourself (see dropac.noise), or give an id with n_envs."
        )
    return VectorStepper(envs[0]) if isinstance(envs[0], VectorEnv) else StableBaselinesStepper(envs[0])


def _make(env: EnvSource, env_kwargs: Mapping[str, object]) -> AnyEnv:
    instance = env
    with _no_mujoco_log_file():
        if isinstance(env, str):
            instance = _make_by_id(env, env_kwargs)
        elif callable(env) and not is_instance(env):
            instance = env(**env_kwargs)
    if not is_instance(instance):
        raise InputError(
            f"Expected a Gymnasium id, an environment or a function that makes one, but got {instance!r}. "
            "An environment must derive from gymnasium.Env; Shimmy wraps those of the old Gym library."
        )
    return instance


def _find_spec(name: str) -> EnvSpec | None:
    """Returns the registered task that `gymnasium.make` chooses for `name`: with no version, the latest."""
    versions = [spec for spec in gym.registry.values() if name in (spec.id, spec.id.removesuffix(f"-v{spec.version}"))]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def _make_by_id(env_id: str, env_kwargs: Mapping[str, object]) -> AnyEnv:
    module, _, name = env_id.rpartition(":")
    factory = getattr(import_from_working_folder(module), name, None) if module else None
    spec = _find_spec(name)
    if spec is not None and "gymnasium.envs.mujoco" in str(spec.entry_point):
        _log_mujoco_warnings()
    try:
        if spec is None and callable(factory):
            return factory(**env_kwargs)
        with warnings.catch_warnings():
            # Gymnasium warns of an old version just before it refuses it, in the same words.
            warnings.filterwarnings("ignore", ".*(is out of date|Using the latest versioned)")
            # dropac checks what an environment returns itself, and names the step.
            return gym.make(name, **{"disable_env_checker": True, **env_kwargs})  # type: ignore[arg-type]
    except InputError:
        raise
    except Exception as error:
        remedy = "Give a Gymnasium id, or module:Id if a module registers it, with the arguments that it takes."
        raise InputError(
            f"Cannot make the environment {env_id!r}: {type(error).__name__}: {str(error).rstrip('.?')}. {remedy}"
        ) from error


@contextmanager
def _no_mujoco_log_file() -> Iterator[None]:
    """Keeps MuJoCo from leaving its warnings in the working folder, and does not import it for other tasks."""
    log_file = Path("MUJOCO_LOG.TXT")
    existed = log_file.exists()
    if "mujoco" in sys.modules:
        _log_mujoco_warnings()
    yield
    # The user's function may have imported MuJoCo, and made it warn, before we could step in.
    if "mujoco" in sys.modules:
        _log_mujoco_warnings()
        if not existed:
            log_file.unlink(missing_ok=True)


def _log_mujoco_warnings() -> None:
    """Sends MuJoCo's warnings to Python's logging, unless the user handles them."""
    try:
        import mujoco
    except ImportError as error:
        raise missing_extra("This environment", "mujoco") from error
    if mujoco.get_mju_user_warning() is None:
        logger = logging.getLogger("dropac.mujoco")
        mujoco.set_mju_user_warning(
            lambda text: logger.log(logging.DEBUG if "deprecated" in text else logging.WARNING, text)
        )
