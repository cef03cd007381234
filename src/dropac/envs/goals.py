"""The goal interface of Gymnasium-Robotics: `achieved_goal` and `desired_goal` in a Dict, and `compute_reward`."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np

from dropac.envs import wrappers
from dropac.envs.stepping import Stepper
from dropac.errors import InputError
from dropac.inference.observations import Part

_GOALS = ("achieved_goal", "desired_goal")


def why_no_goals(stepper: Stepper) -> str | None:
    """Returns what keeps these environments' goals from being relabelled, or None if nothing does."""
    achieved, desired = (_part(stepper, name) for name in _GOALS)
    if achieved is None or desired is None or achieved.shape != desired.shape or achieved.ranges != desired.ranges:
        return "its observation must be a Dict with achieved_goal and desired_goal, of one shape"
    if wrappers.find_method(stepper.envs[0], "compute_reward") is None:
        return "it must have a method compute_reward(achieved_goal, desired_goal, info)"
    if stepper.own_spaces.observations.normalised or wrappers.find_vec_normalize(stepper.envs[0]):
        return "it must not be normalised by a wrapper. Remove that, as dropac normalises by itself"
    return None


def goal_places(stepper: Stepper) -> tuple[slice, slice]:
    """Returns the places of the achieved and the desired goal among an observation's values."""
    places, start = {}, 0
    for part in stepper.spaces.observations.parts:
        places[part.path] = slice(start, start + part.size)
        start += part.size
    return places[_GOALS[:1]], places[_GOALS[1:]]


def goal_reward(stepper: Stepper) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Returns `compute_reward` as a function of goals' values, for a batch."""
    layout = stepper.spaces.observations
    compute = wrappers.find_method(stepper.envs[0], "compute_reward")
    part = _part(stepper, _GOALS[0])
    assert compute is not None and part is not None and layout.origin is not None
    origins = [(layout.origin + layout.first_categories)[places] for places in goal_places(stepper)]

    def reward(*values: np.ndarray) -> np.ndarray:
        count = len(values[0])
        goals = [(each + origin).reshape(count, *part.shape) for each, origin in zip(values, origins, strict=True)]
        try:
            return np.asarray(compute(*goals, np.full(count, {})), float).reshape(count)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"compute_reward must take a batch of goals with empty infos, and return a reward for each ({error!r})."
                " Change it, or give --no-hindsight (in Python, hindsight=False)."
            ) from error

    return reward


def _part(stepper: Stepper, name: str) -> Part | None:
    if not isinstance(stepper.observation_space, gym.spaces.Dict):
        return None
    return next((part for part in stepper.spaces.observations.parts if part.path == (name,)), None)
