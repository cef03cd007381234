"""Where runs are trained: in local processes, as populations on a GPU, or on a Ray cluster."""

from collections.abc import Sequence

from dropac.executors.executor import Executor
from dropac.executors.populations import PopulationExecutor
from dropac.executors.processes import ProcessExecutor
from dropac.learner.devices import find_device
from dropac.runs.jobs import Job


def local_executor(jobs: Sequence[Job], devices: Sequence[str]) -> Executor:
    """Returns the executor that suits this machine. It reads and writes nothing until it is run.

    Args:
        jobs: The runs to finish.
        devices: The `device` setting of each job.
    """
    found = {name: find_device(name) for name in set(devices)}
    on_gpu = {index: found[name] for index, name in enumerate(devices) if found[name].platform == "gpu"}
    if not on_gpu:
        return ProcessExecutor(jobs)
    return PopulationExecutor(jobs, on_gpu[min(on_gpu)], list(on_gpu))
