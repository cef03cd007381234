"""Trains jobs in processes of this machine, one for each core.

The pools of loky and Pebble do not fit. Neither carries progress or lets a task save before it stops. In loky one death
ends every task, and Pebble's workers are daemons, in which a vector environment cannot start its own processes.
"""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_bool
from functools import cache, partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path

from filelock import BaseFileLock, FileLock

from dropac.executors.executor import Died, Ended, Executor, Message, OnProgress, Task, redirect_output, run_task
from dropac.resources import allowed_cores, available_memory, core_count
from dropac.runs.jobs import Job, Outcome, finish
from dropac.runs.signals import deferred_signals, stop_signals
from dropac.training.loop import Record

_CONTEXT = multiprocessing.get_context("spawn")
_POLL_SECONDS = 0.1
_WORKER_BYTES = 500_000_000
"""Roughly what a worker needs with a small buffer. Most of it is JAX."""

Tasks = Mapping[int, Task]
"""What one worker runs at the same time, by the jobs' indices."""


class ProcessExecutor(Executor):
    """Each worker takes one job after another, so it imports JAX only once."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        slots = min(len(jobs), core_count(), max(available_memory() // _WORKER_BYTES, 1))
        super().__init__(jobs, slots, "on the CPU" + (f", {slots} at a time" if len(jobs) > 1 else ""))
        self._workers: list[_Worker] = []

    def run(self, on_progress: OnProgress) -> list[Outcome]:
        """A single job needs no worker, and runs in this process."""
        if len(self.jobs) > 1:
            return super().run(on_progress)

        def report(record: Record) -> bool:
            on_progress(0, record)
            return True

        try:
            return [finish(self.jobs[0], report)]
        except Exception as error:
            return [error]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _start_waiting_jobs(self) -> None:
        for worker in [worker for worker in self._workers if not worker.jobs]:
            if self._waiting and worker.is_alive():
                worker.give(self._next_task())
            else:
                self._workers.remove(worker)
                worker.close()
        while self._waiting and len(self._workers) < self.slots:
            self._add_worker(self._next_task())

    def _receive(self, stop: bool) -> list[Message]:
        busy = [worker for worker in self._workers if worker.jobs]
        if busy:
            wait([worker.pipe for worker in busy], _POLL_SECONDS)
        return [message for worker in busy for message in worker.receive(stop)]

    def _is_busy(self) -> bool:
        return any(worker.jobs for worker in self._workers)

    def _next_task(self) -> Tasks:
        index = self._waiting.popleft()
        return {index: partial(finish, self.jobs[index])}

    def _add_worker(self, tasks: Tasks) -> None:
        taken = {worker.core for worker in self._workers}
        free = [core for core in allowed_cores() if core not in taken]
        self._workers.append(_Worker(tasks, free[0] if _should_pin(self.slots) else None))


class _Worker:
    """A worker process, as its executor sees it."""

    def __init__(self, tasks: Tasks, core: int | None) -> None:
        self.jobs = set(tasks)
        """The indices of the jobs that it has not finished."""
        self.core = core
        self.pipe, worker_end = _CONTEXT.Pipe()
        self._stop = _CONTEXT.RawValue(c_bool, False)
        # Shared memory can only be passed as the process starts, so the first tasks do not use the pipe.
        self._process = _CONTEXT.Process(target=_work, args=(tasks, worker_end, self._stop))
        with worker_end, _settings_to_inherit(core):
            self._process.start()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def give(self, tasks: Tasks) -> None:
        self.jobs = set(tasks)
        # If it has just died, `receive` says so.
        with suppress(OSError):
            self.pipe.send(tasks)

    def receive(self, stop: bool) -> list[Message]:
        self._stop.value = stop
        # The pipe alone cannot tell: it stays open while any child of a dead worker lives.
        died = not self.is_alive()
        messages: list[Message] = []
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                messages.append(self.pipe.recv())
        self.jobs -= {message.job for message in messages if isinstance(message, Ended)}
        if died:
            messages += [Died(index, f"exit code {self._process.exitcode}") for index in self.jobs]
            self.jobs.clear()
        return messages

    def close(self) -> None:
        """An idle worker exits by itself when its pipe closes."""
        if self.jobs:
            self._process.kill()
            self._process.join()
        self.pipe.close()


def _should_pin(workers: int) -> bool:
    """With cores to spare, or under a quota, the system places workers better than a fixed choice would."""
    return hasattr(os, "sched_setaffinity") and workers >= len(allowed_cores())


@contextmanager
def _settings_to_inherit(core: int | None) -> Iterator[None]:
    """Gives this thread what a new process must have from its first moment."""
    with ExitStack() as undo:
        if core is not None:
            # XLA and BLAS size their thread pools from the affinity that a process starts with.
            undo.callback(os.sched_setaffinity, 0, allowed_cores())
            os.sched_setaffinity(0, {core})
        if hasattr(signal, "pthread_sigmask"):
            # Starting the tracker unblocks signals, so it must come first.
            resource_tracker.ensure_running()
            # Signals wait until the worker can handle them. Ctrl-C would otherwise break off its imports.
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, []))
            signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        yield


def _work(tasks: Tasks, pipe: Connection, stop: c_bool) -> None:
    """The whole life of a worker. It saves and exits on a signal of its own, or if its executor has gone."""
    sending = threading.Lock()

    def send(message: Message) -> bool:
        try:
            with sending:
                pipe.send(message)
        except OSError:
            return False
        return not (stop.value or signals)

    redirect_output(send)
    with suppress(EOFError, OSError, KeyboardInterrupt), deferred_signals() as signals:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
        while not signals:
            (first, first_task), *others = tasks.items()
            # The first stays in the main thread, which some simulators need.
            with ThreadPoolExecutor(len(tasks)) as threads:
                futures = [threads.submit(run_task, index, task, send) for index, task in others]
                run_task(first, first_task, send)
            for future in futures:
                future.result()
            tasks = pipe.recv()


@cache
def claim_free_core() -> BaseFileLock | None:
    """Pins a worker that some other program started to a core that no other such worker has claimed.

    Returns the lock that marks the core as taken. The cache keeps it until the process ends.
    """
    for core in allowed_cores() if _should_pin(core_count()) else ():
        lock = FileLock(Path(tempfile.gettempdir(), f"dropac-{os.getuid()}-core-{core}.lock"), blocking=False)
        # A lock that is already held raises a kind of OSError.
        with suppress(OSError):
            lock.acquire()
            os.sched_setaffinity(0, {core})
            return lock
    return None
