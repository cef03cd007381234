"""A job takes the run in a folder to its end. It is what executors pass to processes and machines."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from dropac.envs.source import stored_id
from dropac.errors import InputError
from dropac.runs.folder import RunFolder
from dropac.runs.recorder import CHECKPOINT_SECONDS
from dropac.runs.run import FINAL_EPISODES, Run
from dropac.runs.sinks import Watcher
from dropac.runs.starting import UserObjects
from dropac.runs.summary import Summary
from dropac.training.loop import Record

_REPORT_SECONDS = 0.5

Outcome = Summary | Exception | None
"""A finished run's summary, the error that ended it, or None if it was stopped and saved."""


@dataclass(frozen=True)
class Job:
    """The folder needs only its manifest. The run starts, or goes on from its checkpoint, until step `goal`."""

    folder: RunFolder
    goal: int
    objects: UserObjects = field(default_factory=UserObjects)
    changes: dict[str, Any] = field(default_factory=dict)
    """New values of settings that a resumed run may change."""
    online: bool = False
    """Whether a run from a log now goes into its environment."""
    final_episodes: int = FINAL_EPISODES
    curve: bool = True
    checkpoint_seconds: float = CHECKPOINT_SECONDS

    def device(self) -> str:
        return self.changes.get("device") or self.folder.manifest().config.device


def finish(job: Job, report: Callable[[Record], bool]) -> Summary | None:
    """Does a job. Returns the run's summary, or None if it was stopped and saved.

    `report` gets the latest episode with the current step about twice a second, and returns False to stop the run.
    """
    with closing(Run.resume(job.folder, job.objects, job.changes)) as run:
        assert run.recorder is not None
        run.recorder.shortest_period = job.checkpoint_seconds
        if job.goal < min(run.steps, run.goal):
            raise InputError(f"--steps is the new total, and {job.folder.path} is at step {run.steps:,}. Give more.")
        if job.online and not run.loop.seen:
            raise InputError(f"--online is for a run from a log, and {job.folder.path} is not one. Leave it out.")
        if job.online and run.collector is None:
            _go_online(run, job.goal)
        run.train(job.goal, [_reporter(run, report)])
        return None if run.steps < run.goal else run.finish(job.final_episodes, job.curve)


def _go_online(run: Run, goal: int) -> None:
    if goal <= run.steps:
        raise InputError(f"--online needs --steps, with a new total above {run.steps:,}.")
    run.goal = goal
    run.switch_to(run.objects.env or stored_id(None))


def _reporter(run: Run, report: Callable[[Record], bool]) -> Watcher:
    reported_at = 0.0
    latest: Record = {"kind": "start"}

    def watch(records: list[Record]) -> bool:
        nonlocal reported_at, latest
        for record in records:
            latest = record if record["kind"] == "episode" else latest
        if time.monotonic() < reported_at + _REPORT_SECONDS and run.steps < run.goal:
            return True
        reported_at = time.monotonic()
        return report(latest | {"step": run.steps})

    return watch
