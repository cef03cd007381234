"""What `cli/seeds.py` calls until it uses `local_executor`."""

from collections.abc import Sequence

from dropac.executors import local_executor
from dropac.executors.executor import OnProgress
from dropac.runs.jobs import Job, Outcome


def placement(jobs: Sequence[Job]) -> str:
    return local_executor(jobs, [job.device() for job in jobs]).description


def finish_all(jobs: Sequence[Job], on_progress: OnProgress) -> list[Outcome]:
    return local_executor(jobs, [job.device() for job in jobs]).run(on_progress)
