"""Saves and restores the state of a simulator, by value. No action is ever replayed into one.

An environment or wrapper takes part by having `checkpoint_state()`, which returns plain data, and
`restore_checkpoint_state(state)`. Gymnasium's classic control and MuJoCo tasks and its wrappers need neither.
"""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from dropac.envs.wrappers import AnyEnv, children, layers
from dropac.errors import InputError
from dropac.inference.archive import tree_checksum

State = dict[str, Any]

# The modules of classes whose whole state is in attributes that `_is_plain` accepts, or in MuJoCo's data.
_RESTORABLE_MODULES = (
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.mujoco.",
    "gymnasium.envs.toy_text.",
    "gymnasium.wrappers.",
    "gymnasium.vector.sync_vector_env",
    "stable_baselines3.common.monitor",
    "stable_baselines3.common.vec_env.dummy_vec_env",
    "stable_baselines3.common.vec_env.vec_normalize",
    "dropac.envs.",
)
_WRAPPER_ATTRIBUTES = {"env", "_action_space", "_observation_space", "_metadata", "_cached_spec"}
# These describe an environment, or how it was made and is drawn; they are not its state.
_NOT_STATE = {
    "metadata",
    "_metadata",
    "_saved_kwargs",
    "_ezpickle_args",
    "_ezpickle_kwargs",
    "P",
    "render_mode",
    "fullpath",
    "screen",
    "surf",
    "clock",
    "window",
    "isopen",
}
# Tasks read these before they step, when they still hold the values from before the last integration.
_LAGGING_MUJOCO_FIELDS = ("xpos", "xipos", "site_xpos")
_LARGE_ARRAY = 10_000
"""A fingerprint leaves out arrays of this size, which are slow to read and seldom the only state that changes."""


def can_restore(env: AnyEnv) -> bool:
    """Returns whether `capture` sees the whole state of `env` and of all that it wraps."""
    stateless_wrapper = isinstance(env, gym.Wrapper) and vars(env).keys() <= _WRAPPER_ATTRIBUTES
    known = _has_own_snapshot(env) or stateless_wrapper or type(env).__module__.startswith(_RESTORABLE_MODULES)
    return known and all(map(can_restore, children(env)))


def shows_every_change(env: AnyEnv) -> bool:
    """Returns whether `env` cannot change while its `fingerprint` stays the same."""
    # Gymnasium's other simulators, such as Box2D's, change only in a step or a reset, and `TimeLimit` counts those.
    is_simulator = type(env.unwrapped).__module__.startswith("gymnasium.envs.")
    return can_restore(env) or (is_simulator and any(isinstance(layer, TimeLimit) for layer in layers(env)))


def capture(env: AnyEnv) -> State:
    """Returns the state of `env` and of all that it wraps. It shares arrays with them, so write it out at once."""
    own = env.checkpoint_state() if _has_own_snapshot(env) else _capture_attributes(env)
    generator = vars(env).get("_np_random")
    return {
        "class": type(env).__name__,
        "own": own,
        "generator": generator,
        "inner": [*map(capture, children(env))],
    }


def fingerprint(env: AnyEnv) -> int:
    """Returns a number that changes when someone steps or resets `env`, as far as Python can see."""
    attributes = {
        name: value for name, value in _capture_attributes(env).items() if getattr(value, "size", 0) < _LARGE_ARRAY
    }
    own = 0
    if _has_own_snapshot(env):
        # A state that no file can hold is reported when a checkpoint is written.
        with suppress(InputError):
            own = tree_checksum(env.checkpoint_state(), "environment")
    return tree_checksum([own, attributes, *map(fingerprint, children(env))], "environment")


def fits(env: AnyEnv, state: State) -> bool:
    """Returns whether `state` came from the same stack of wrappers."""
    inner = children(env)
    same_layer = state["class"] == type(env).__name__ and len(inner) == len(state["inner"])
    return same_layer and all(map(fits, inner, state["inner"]))


def restore(env: AnyEnv, state: State) -> None:
    """Puts `env` and all that it wraps into a state that `capture` returned."""
    for inner, inner_state in zip(children(env), state["inner"], strict=True):
        restore(inner, inner_state)
    if state["generator"] is not None:
        env._np_random = state["generator"]
    if _has_own_snapshot(env):
        env.restore_checkpoint_state(state["own"])
    else:
        _restore_attributes(env, state["own"])


def capture_statistics(envs: Sequence[AnyEnv]) -> list[State]:
    """Returns the running statistics of the normalisers in `envs`, which matter also if the rest cannot be saved."""
    return [_capture_attributes(statistics) for statistics in _statistics_in(envs)]


def restore_statistics(envs: Sequence[AnyEnv], saved: list[State]) -> None:
    """Puts back what `capture_statistics` returned, if `envs` have the same normalisers as then."""
    current = _statistics_in(envs)
    if len(current) == len(saved):
        for statistics, state in zip(current, saved, strict=True):
            _restore_attributes(statistics, state)


def _statistics_in(envs: Sequence[AnyEnv]) -> list[object]:
    return [value for env in envs for layer in layers(env) for value in vars(layer).values() if _is_statistics(value)]


def _has_own_snapshot(env: AnyEnv) -> bool:
    return hasattr(type(env), "checkpoint_state") and hasattr(type(env), "restore_checkpoint_state")


def _is_plain(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple | deque):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | np.random.Generator)


def _is_mujoco_data(value: object) -> bool:
    return "mujoco" in sys.modules and isinstance(value, sys.modules["mujoco"].MjData)


def _is_statistics(value: object) -> bool:
    """Returns whether `value` is a normaliser's running mean and variance, or a dict of them."""
    if isinstance(value, dict):
        return bool(value) and all(map(_is_statistics, value.values()))
    return type(value).__name__ == "RunningMeanStd"


def _attributes(holder: object) -> State:
    return holder if isinstance(holder, dict) else vars(holder)


def _capture_attributes(holder: Any) -> State:
    state = {}
    for name, value in _attributes(holder).items():
        if _is_mujoco_data(value) and "model" in vars(holder):
            state[name] = _capture_mujoco(holder.model, value)
        elif _is_statistics(value):
            state[name] = _capture_attributes(value)
        elif name not in _NOT_STATE and _is_plain(value):
            state[name] = value
    return state


def _restore_attributes(holder: Any, state: State) -> None:
    for name, saved in state.items():
        current = _attributes(holder).get(name)
        if _is_mujoco_data(current):
            _restore_mujoco(holder.model, current, saved)
        elif _is_statistics(current):
            _restore_attributes(current, saved)
        elif name not in _NOT_STATE and _is_plain(current) and _is_plain(saved):
            vars(holder)[name] = saved


def _capture_mujoco(model: Any, data: Any) -> dict[str, np.ndarray]:
    import mujoco

    integration = np.empty(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION))
    mujoco.mj_getState(model, data, integration, mujoco.mjtState.mjSTATE_INTEGRATION)
    return {"integration": integration} | {name: getattr(data, name).copy() for name in _LAGGING_MUJOCO_FIELDS}


def _restore_mujoco(model: Any, data: Any, state: dict[str, np.ndarray]) -> None:
    import mujoco

    mujoco.mj_setState(model, data, state["integration"], mujoco.mjtState.mjSTATE_INTEGRATION)
    for name in _LAGGING_MUJOCO_FIELDS:
        getattr(data, name)[:] = state[name]
