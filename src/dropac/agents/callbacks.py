"""The user's callbacks: ours, which take a record, and Stable-Baselines3's, which run at every step."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dropac.errors import InputError
from dropac.runs.run import Run
from dropac.runs.sinks import Watcher
from dropac.training.loop import Record


class Logger:
    """Takes what Stable-Baselines3's callbacks record, and passes it on as records of kind `callback`."""

    def __init__(self) -> None:
        self.name_to_value: dict[str, Any] = {}
        self.unsent: dict[str, Any] = {}

    def record(self, key: str, value: Any, exclude: Any = None) -> None:
        self.name_to_value[key] = value
        if isinstance(value, int | float | np.number):
            self.unsent[key] = float(value)

    def dump(self, step: int = 0) -> None:
        """Recorded values are sent after every step, so there is nothing to wait for."""


@contextmanager
def watching(callback: Any, agent: Any, run: Run, goal: int) -> Iterator[Watcher]:
    variables = {"self": agent, "total_timesteps": goal}
    if hasattr(callback, "init_callback"):
        callback.init_callback(agent)
        callback.on_training_start(variables, {})

        def on_step(step_variables: dict[str, Any], _: dict[str, Any]) -> bool:
            callback.update_locals(step_variables)
            return callback.on_step()

        yield _at_every_step(on_step, variables, run)
        callback.on_training_end()
    elif not callable(callback):
        raise InputError(f"A callback is a function of one record, or one of Stable-Baselines3's; got {callback!r}.")
    elif _required_arguments(callback) == 2:
        yield _at_every_step(callback, variables, run)
    else:
        yield lambda records: not any([_says_stop(callback(record)) for record in records])  # noqa: C419


def _at_every_step(on_step: Callable[..., Any], variables: dict[str, Any], run: Run) -> Watcher:
    last_step, logger = run.steps, variables["self"].logger

    def watch(records: list[Record]) -> bool:
        nonlocal last_step
        if run.steps == last_step:
            return True
        last_step = run.steps
        answer = on_step(variables | _step_variables(run, records), {})
        if logger.unsent:
            records.append({"kind": "callback", "step": last_step} | logger.unsent)
            logger.unsent = {}
        return not _says_stop(answer)

    return watch


def _step_variables(run: Run, records: list[Record]) -> dict[str, Any]:
    if run.collector is None:
        return {"rewards": np.zeros(0), "dones": np.zeros(0, bool), "infos": []}
    episodes = run.collector.episodes
    transitions = [transition for transition in episodes.last_transitions if transition is not None]
    dones = [transition.terminated or transition.truncated for transition in transitions]
    ended = (record for record in records if record["kind"] == "episode")
    infos = [
        transition.info | ({"episode": _monitor_info(next(ended))} if done else {})
        for transition, done in zip(transitions, dones, strict=True)
    ]
    rewards = np.array([transition.reward for transition in transitions])
    return {
        "new_obs": episodes.stepper.features,
        "rewards": rewards,
        "dones": np.array(dones),
        "infos": infos,
    }


def _monitor_info(episode: Record) -> dict[str, float]:
    return {"r": episode["observed_return"], "l": episode["length"]}


def _says_stop(answer: Any) -> bool:
    return answer is False or answer is np.False_


def _required_arguments(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 1
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
