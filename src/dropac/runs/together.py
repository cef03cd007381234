"""Finishes several runs at once: as populations on a GPU, or one process a core."""

from collections.abc import Callable, Sequence
from functools import partial

from dropac.runs.jobs import Job, Summary, finish
from dropac.runs.parallel import Report, run_jobs, usable_cores
from dropac.training.records import Record

Outcome = Summary | Exception | None
"""A finished run's summary, the fault that ended it, or None if it was stopped and saved."""


def placement(jobs: Sequence[Job]) -> str:
    """Where `finish_all` would run these, in words."""
    return f"on the CPU, {min(len(jobs), len(usable_cores()))} at a time"


def finish_all(jobs: Sequence[Job], on_progress: Callable[[int, Record], None]) -> list[Outcome]:
    """One job's fault does not stop the others. `on_progress` gets a job's index and its latest record."""
    if len(jobs) == 1:
        return [_attempt(0, jobs[0], lambda message: on_progress(*message) or True)]
    return run_jobs([partial(_attempt, index, job) for index, job in enumerate(jobs)], lambda m: on_progress(*m))


def _attempt(index: int, job: Job, report: Report) -> Outcome:
    try:
        return finish(job, lambda record: report((index, record)))
    except Exception as error:
        return error
