"""The environments of a study, each opened once to check it and to time its steps."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.envs.noise import with_noise
from dropac.envs.source import opened
from dropac.envs.stepping import Stepper
from dropac.inference.spaces import Spaces
from dropac.learner.learner import Learner
from dropac.runs.sinks import require_tensorboard

_PROBE_STEPS = 100
_PROBE_SECONDS = 0.1


@dataclass(frozen=True)
class Task:
    spaces: Spaces
    layout: RowLayout
    step_seconds: float


class Tasks:
    def __init__(self) -> None:
        self._known: dict[str, Task] = {}

    def get(self, env: str, env_kwargs: dict[str, Any]) -> Task:
        key = json.dumps([env, env_kwargs], sort_keys=True, default=str)
        if key not in self._known:
            with opened(env, env_kwargs, None) as stepper:
                self._known[key] = Task(stepper.spaces, RowLayout.of(stepper.spaces), _step_seconds(stepper))
        return self._known[key]

    def require_trainable(self, task: Task, config: Config, eval_env: str | None) -> None:
        """Raises now what the start of the run would raise later."""
        with_noise(gym.Env(), config.noise)
        Learner.of(config, task.layout)
        if eval_env is not None:
            task.spaces.acting_in(self.get(eval_env, {}).spaces)
        if config.tensorboard:
            require_tensorboard()


def _step_seconds(stepper: Stepper) -> float:
    """The median, which neither a slow first step nor a busy machine moves much."""
    times: list[float] = []
    stepper.action_space.seed(0)
    # A fault in a step is left to the runs that meet it, which report it while the others carry on.
    with suppress(Exception):
        stepper.reset(0)
        while len(times) < _PROBE_STEPS and sum(times) < _PROBE_SECONDS:
            actions = np.array([stepper.action_space.sample()] * stepper.count)
            started = time.perf_counter()
            stepper.step(actions)
            times.append((time.perf_counter() - started) / stepper.count)
    return float(np.median(times)) if times else 0.0
