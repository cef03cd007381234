"""Saving and restoring the state of a simulator, by value. No action is ever replayed into one.

An environment or wrapper takes part by having `checkpoint_state()`, which returns plain data, and
`restore_checkpoint_state(state)`. Gymnasium's classic control and MuJoCo tasks and its wrappers need neither.
"""

import sys
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from dropac.inference.archive import tree_checksum

# Classes whose whole state is in attributes that `_is_plain` accepts, or in MuJoCo's data.
_TRANSPARENT = (
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.mujoco.",
    "gymnasium.envs.toy_text.",
    "gymnasium.wrappers.",
    "gymnasium.vector.sync_vector_env",
    "stable_baselines3.common.monitor",
    "stable_baselines3.common.vec_env.dummy_vec_env",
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
}
_NOT_STATE |= {"fullpath", "screen", "surf", "clock", "window", "isopen"}
# Tasks read these before they step, when they still hold the values from before the last integration.
_LAGGING_MUJOCO_FIELDS = ("xpos", "xipos", "site_xpos")
_LARGE_ARRAY = 10_000


def can_restore(env: Any) -> bool:
    stateless_wrapper = isinstance(env, gym.Wrapper) and vars(env).keys() <= _WRAPPER_ATTRIBUTES
    known = _has_own_snapshot(env) or stateless_wrapper or type(env).__module__.startswith(_TRANSPARENT)
    return known and all(map(can_restore, _inner(env)))


def capture(env: Any) -> dict[str, Any]:
    """The state of `env` and of all that it wraps. It shares arrays with them, so write it out at once."""
    own = env.checkpoint_state() if _has_own_snapshot(env) else _capture_attributes(env)
    generator = vars(env).get("_np_random")
    return {
        "class": type(env).__name__,
        "own": own,
        "generator": generator,
        "inner": [*map(capture, _inner(env))],
    }


def fingerprint(env: Any) -> int:
    """Changes when someone steps or resets `env`, as far as its attributes show. It calls none of its methods."""
    attributes = {
        name: value for name, value in _capture_attributes(env).items() if getattr(value, "size", 0) < _LARGE_ARRAY
    }
    return tree_checksum([attributes, *map(fingerprint, _inner(env))], "environment")


def fits(env: Any, state: dict[str, Any]) -> bool:
    """Whether `state` came from the same stack of wrappers."""
    inner = _inner(env)
    same_layer = state["class"] == type(env).__name__ and len(inner) == len(state["inner"])
    return same_layer and all(map(fits, inner, state["inner"]))


def restore(env: Any, state: dict[str, Any]) -> None:
    for inner, inner_state in zip(_inner(env), state["inner"], strict=True):
        restore(inner, inner_state)
    if state["generator"] is not None:
        env._np_random = state["generator"]
    if _has_own_snapshot(env):
        env.restore_checkpoint_state(state["own"])
    else:
        _restore_attributes(env, state["own"])


def _has_own_snapshot(env: Any) -> bool:
    return hasattr(type(env), "checkpoint_state") and hasattr(type(env), "restore_checkpoint_state")


def _inner(env: Any) -> list[Any]:
    attributes = vars(env)
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [attributes["env"]]
    return (
        []
        if isinstance(env, gym.Env)
        else list(attributes.get("envs", [attributes["venv"]] if "venv" in attributes else []))
    )


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple | deque):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | np.random.Generator)


def _is_mujoco_data(value: Any) -> bool:
    return "mujoco" in sys.modules and isinstance(value, sys.modules["mujoco"].MjData)


def _capture_attributes(holder: Any) -> dict[str, Any]:
    state = {}
    for name, value in vars(holder).items():
        if _is_mujoco_data(value) and "model" in vars(holder):
            state[name] = _capture_mujoco(holder.model, value)
        elif isinstance(value, RunningMeanStd):
            state[name] = _capture_attributes(value)
        elif name not in _NOT_STATE and _is_plain(value):
            state[name] = value
    return state


def _restore_attributes(holder: Any, state: dict[str, Any]) -> None:
    for name, saved in state.items():
        current = getattr(holder, name, None)
        if _is_mujoco_data(current):
            _restore_mujoco(holder.model, current, saved)
        elif isinstance(current, RunningMeanStd):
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
