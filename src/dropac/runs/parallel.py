"""Runs several jobs at once, each process pinned to a core of its own."""

import multiprocessing
import os
import queue
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from dropac.errors import TrainingError
from dropac.runs.signals import STOP_SIGNALS, deferred_signals

Report = Callable[[Any], bool]
"""Sends progress to the parent, and returns False once the job should save and stop."""

_worker: dict[str, Any] = {}


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [*range(os.cpu_count() or 1)]


def run_jobs(jobs: Sequence[Callable[[Report], Any]], on_progress: Callable[[Any], None]) -> list[Any]:
    """Each job's result. One job's fault is raised only once the others are done."""
    context = multiprocessing.get_context("spawn")
    cores = usable_cores()[: len(jobs)]
    free_cores, progress, stop = context.Queue(), context.Queue(), context.Event()
    for core in cores:
        # With cores to spare, the system keeps concurrent runs apart better than a fixed choice would.
        free_cores.put(core if len(cores) == len(usable_cores()) else None)
    pool = ProcessPoolExecutor(len(cores), context, _start_worker, (free_cores, progress, stop))
    with deferred_signals() as signals, pool:
        futures = [pool.submit(_run_job, job) for job in jobs]
        while not all(future.done() for future in futures) or not progress.empty():
            if signals:
                stop.set()
            try:
                on_progress(progress.get(timeout=0.1))
            except queue.Empty:
                continue
    try:
        return [future.result() for future in futures]
    except BrokenProcessPool as error:
        raise TrainingError("A training process was killed, perhaps for lack of memory. Resume the run.") from error


def _start_worker(free_cores: Any, progress: Any, stop: Any) -> None:
    # XLA sizes its thread pool from the affinity, and ignores OpenMP's variables.
    if (core := free_cores.get()) is not None and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {core})
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    progress.cancel_join_thread()
    _worker.update(progress=progress, stop=stop)


def _run_job(job: Callable[[Report], Any]) -> Any:
    try:
        return job(_report) if _wanted() else None
    finally:
        if not _parent_lives():
            os._exit(1)


def _report(message: Any) -> bool:
    _worker["progress"].put(message)
    return _wanted()


def _wanted() -> bool:
    return _parent_lives() and not _worker["stop"].is_set()


def _parent_lives() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive()
