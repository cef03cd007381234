"""Taking the run in a folder to its end."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from dropac.envs.source import stored_id
from dropac.errors import InputError
from dropac.maths.streams import Purpose, derived_seed
from dropac.runs.folder import RunFolder
from dropac.runs.recorder import CHECKPOINT_SECONDS
from dropac.runs.session import Session, UserObjects
from dropac.runs.summary import draw_curve, summarise
from dropac.training.records import Record

FINAL_EPISODES = 10
_REPORT_SECONDS = 0.5

Summary = dict[str, Any]
Outcome = Summary | Exception | None
"""A finished run's summary, the fault that ended it, or None if it was stopped and saved."""


@dataclass(frozen=True)
class Job:
    """The folder needs only its manifest. The run starts, or goes on from its checkpoint."""

    folder: RunFolder
    goal: int
    code: UserObjects = field(default_factory=UserObjects)
    changes: dict[str, Any] = field(default_factory=dict)
    """Settings that a resumed run may change."""
    online: bool = False
    """Whether a run from a log now goes into its environment."""
    final_episodes: int = FINAL_EPISODES
    curve: bool = True
    checkpoint_seconds: float = CHECKPOINT_SECONDS

    def device(self) -> str:
        return self.changes.get("device") or self.folder.manifest().config.device


def finish(job: Job, report: Callable[[Record], bool]) -> Summary | None:
    """The run's summary, or None if it was stopped short. `report` gets the latest episode, and may say to stop."""
    with closing(Session.resumed(job.folder, job.code, job.changes)) as session:
        assert session.recorder is not None
        loop, goal, session.recorder.shortest_period = session.loop, job.goal, job.checkpoint_seconds
        if goal < min(loop.steps, session.goal):
            raise InputError(f"--steps is the new total, and {job.folder.path} is at step {loop.steps:,}. Give more.")
        if job.online and loop.offline:
            if goal <= loop.steps:
                raise InputError(f"--online needs --steps, with a new total above {loop.steps:,}.")
            session.goal = goal
            session.switch_to(session.code.env or stored_id(None))
        session.run(goal, [_progress(session, goal, report)])
        return None if loop.steps < goal else _concluded(session, job)


def _progress(session: Session, goal: int, report: Callable[[Record], bool]) -> Callable[[list[Record]], bool]:
    loop, reported_at, latest = session.loop, 0.0, {"kind": "start"}

    def watch(records: list[Record]) -> bool:
        nonlocal reported_at, latest
        for record in records:
            latest = record if record["kind"] == "episode" else latest
        if time.monotonic() < reported_at + _REPORT_SECONDS and loop.steps < goal:
            return True
        reported_at = time.monotonic()
        return report(latest | {"step": loop.steps})

    return watch


def _concluded(session: Session, job: Job) -> Summary:
    loop, config = session.loop, session.config
    evaluation = session.envs.evaluate(loop.policy(), job.final_episodes, derived_seed(config.seed, Purpose.EVALUATION))
    if evaluation is None and session.validation and loop.offline:
        evaluation = session.validation.score(loop.policy())
    summary = summarise(session, evaluation)
    if job.curve:
        draw_curve([job.folder], job.folder.curve)
    return summary | {"policy": str(job.folder.policy)}
