"""Runs the user's callbacks: ours, which take a record, and Stable-Baselines3's, which run at every step."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from dropac.agents.keywords import Rollout
from dropac.agents.reporting import Logger, last_infos
from dropac.envs.stepping import Observation
from dropac.errors import InputError
from dropac.runs.run import Run
from dropac.runs.sinks import Watcher
from dropac.training.loop import Record

Variables = dict[str, Any]
"""What Stable-Baselines3's callbacks know as `locals`. Its entry `self` is the agent."""


@runtime_checkable
class StableBaselinesCallback(Protocol):
    """The part of Stable-Baselines3's `BaseCallback` that every such callback must have."""

    def init_callback(self, model: Any) -> None: ...

    def on_training_start(self, locals_: Variables, globals_: Variables) -> None: ...

    def update_locals(self, locals_: Variables) -> None: ...

    def on_step(self) -> bool: ...

    def on_training_end(self) -> None: ...


Callback = Callable[[Record], object] | Callable[[Variables, Variables], object] | StableBaselinesCallback


def as_list(callbacks: Callback | Sequence[Callback] | None) -> list[Callback]:
    """Returns the argument `callback` of `learn` as a list. Refuses what is not a callback."""
    listed = list(callbacks) if isinstance(callbacks, Sequence) else [] if callbacks is None else [callbacks]
    for callback in listed:
        if isinstance(callback, type) or not (callable(callback) or isinstance(callback, StableBaselinesCallback)):
            raise InputError(
                f"A callback is a function of one record, or an instance of Stable-Baselines3's; got {callback!r}."
            )
    return listed


@contextmanager
def watching(callback: Callback, run: Run, goal: int, rollout: Rollout, variables: Variables) -> Iterator[Watcher]:
    """Yields a watcher that calls `callback` while `run` trains to the step `goal`."""
    if isinstance(callback, StableBaselinesCallback):
        callback.init_callback(variables["self"])
        callback.on_training_start(dict(variables), {})
        yield _at_every_step(_with_rollout_hooks(callback, run, goal, rollout), run, variables)
        callback.on_training_end()
    elif _count_required_arguments(callback) == 2:
        yield _at_every_step(callback, run, variables)
    else:
        yield _for_every_record(callback)


def _with_rollout_hooks(
    callback: StableBaselinesCallback, run: Run, goal: int, rollout: Rollout
) -> Callable[[Variables, Variables], bool]:
    """Returns a function that calls `callback` for one step, and its rollout hooks around each `rollout`."""
    on_start = getattr(callback, "on_rollout_start", lambda: None)
    on_end = getattr(callback, "on_rollout_end", lambda: None)
    progress = 0

    def on_step(variables: Variables, _globals: Variables) -> bool:
        nonlocal progress
        callback.update_locals(variables)
        if _says_stop(callback.on_step()):
            return False
        progress += 1 if rollout.unit == "step" else int(variables["dones"].sum())
        if run.steps >= goal:
            on_end()
        elif progress >= rollout.length:
            progress = 0
            on_end()
            on_start()
        return True

    if run.steps < goal:
        on_start()
    return on_step


def _for_every_record(callback: Callable[..., object]) -> Watcher:
    def watch(records: list[Record]) -> bool:
        # The callback sees all of the step's records, also after it has said to stop.
        answers = [callback(record) for record in records]
        return not any(map(_says_stop, answers))

    return watch


def _at_every_step(on_step: Callable[..., object], run: Run, variables: Variables) -> Watcher:
    last_step = run.steps

    def watch(records: list[Record]) -> bool:
        nonlocal last_step
        # A watcher is also called after an evaluation, which is not a step.
        if run.steps == last_step:
            return True
        last_step = run.steps
        answer = on_step(variables | _step_variables(run, records), {})
        logger = variables["self"].logger
        if isinstance(logger, Logger) and (values := logger.take_metrics()):
            records.append(values | {"kind": "callback", "step": last_step})
        return not _says_stop(answer)

    return watch


def _step_variables(run: Run, records: list[Record]) -> Variables:
    """Returns the latest step as a `VecEnv` gives it, with one entry for each environment."""
    if run.collector is None:
        return {"rewards": np.zeros(0), "dones": np.zeros(0, bool), "infos": []}
    stepper = run.collector.episodes.stepper
    transitions = run.collector.episodes.last_transitions
    ended = last_infos(records, run)
    space = stepper.observation_space
    batch: Observation = create_empty_array(space, stepper.count)
    return {
        "actions": stepper.last_actions,
        "new_obs": concatenate(space, stepper.observations, batch),
        "rewards": np.array([transition.reward if transition else 0.0 for transition in transitions]),
        "dones": np.array([index in ended for index in range(stepper.count)]),
        "infos": [ended.get(i, transition.info if transition else {}) for i, transition in enumerate(transitions)],
    }


def _says_stop(answer: object) -> bool:
    return answer is False or answer is np.False_


def _count_required_arguments(function: Callable[..., object]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        # Some built-in functions, such as `print`, have no signature.
        return 1
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
