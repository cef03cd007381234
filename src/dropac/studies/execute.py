"""Takes a study's unfinished runs to their ends, here or on a cluster, behind one progress bar."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dropac.executors import local
from dropac.executors.local import OnProgress
from dropac.executors.processes import usable_cores
from dropac.learner.devices import find_device
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.jobs import Job, Outcome
from dropac.runs.sinks import progress_bars
from dropac.studies.estimate import seconds_on_cpu, seconds_on_gpu
from dropac.studies.plan import Run
from dropac.training.records import Record


class Place(NamedTuple):
    """Where runs are to be trained."""

    words: str
    seconds: float
    """A rough estimate."""
    finish_all: Callable[[Sequence[Job], OnProgress], list[Outcome]]


class _PlannedFolder(RunFolder):
    """Answers for a folder that may not exist yet, because planning writes nothing."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.job.folder.path)
        self._planned = run.manifest

    def manifest(self) -> Manifest:
        return self._planned


def this_machine(runs: Sequence[Run]) -> Place:
    if any(run.manifest.config.device == "cuda" for run in runs):
        find_device("cuda")
    jobs = [replace(run.job, folder=_PlannedFolder(run)) for run in runs]
    estimate = seconds_on_gpu if local.on_gpu(jobs) else seconds_on_cpu
    return Place(local.placement(jobs), estimate(runs, len(usable_cores())), local.finish_all)


def execute(runs: Sequence[Run], place: Place) -> list[Outcome]:
    for run in runs:
        run.prepare()
    name = f"{len(runs)} runs" if len(runs) > 1 else "1 run"
    taken, total = [0] * len(runs), 0
    with progress_bars({name: sum(run.steps_left for run in runs)}) as show:

        def on_progress(index: int, record: Record) -> None:
            nonlocal total
            run = runs[index]
            steps = min(max(record["step"] - run.steps_done, taken[index]), run.steps_left)
            total, taken[index] = total + steps - taken[index], steps
            show(name, {"kind": "study", "step": total})

        return place.finish_all([run.job for run in runs], on_progress)
