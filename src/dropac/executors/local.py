"""Finishes several runs at once: as populations on a GPU, or one process a core."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dropac.errors import DropacError
from dropac.executors.gpu import finish_members, members_among
from dropac.executors.processes import Report, run_jobs, usable_cores
from dropac.learner.devices import find_device
from dropac.runs.jobs import Job, Outcome, finish
from dropac.training.records import Record

OnProgress = Callable[[int, Record], None]


def on_gpu(jobs: Sequence[Job]) -> bool:
    return any(map(_gpu_of, jobs))


def placement(jobs: Sequence[Job]) -> str:
    """Where `finish_all` would run these, in words."""
    gpu = next(filter(None, map(_gpu_of, jobs)), None)
    if gpu is not None:
        return f"on the GPU, {gpu.device_kind}"
    return "on the CPU" + (f", {min(len(jobs), len(usable_cores()))} at a time" if len(jobs) > 1 else "")


def finish_all(jobs: Sequence[Job], on_progress: Callable[[int, Record], None]) -> list[Outcome]:
    """One job's fault does not stop the others. `on_progress` gets a job's index and its latest record."""

    def show(message: tuple[int, Record]) -> bool:
        on_progress(*message)
        return True

    if len(jobs) == 1:
        try:
            return [_finish_numbered(0, jobs[0], show)]
        except Exception as error:
            return [error]
    members = members_among({number: job for number, job in enumerate(jobs) if _gpu_of(job)})
    outcomes = finish_members(members, _gpu_of(members[0].job), show) if members else {}
    alone = sorted(set(range(len(jobs))) - {member.number for member in members})
    if None not in outcomes.values():
        outcomes |= zip(alone, run_jobs([partial(_finish_numbered, n, jobs[n]) for n in alone], show), strict=True)
    return [outcomes.get(number) for number in range(len(jobs))]


def _finish_numbered(number: int, job: Job, report: Report) -> Outcome:
    return finish(job, lambda record: report((number, record)))


def _gpu_of(job: Job) -> Any:
    """None also for a job whose settings cannot be met, which fails when its turn comes."""
    try:
        device = find_device(job.device())
    except (DropacError, OSError):
        return None
    return device if device.platform == "gpu" else None
