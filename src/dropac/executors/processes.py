"""Runs several jobs at once, each process pinned to a core of its own."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from dropac.errors import DropacError, TrainingError
from dropac.runs.signals import STOP_SIGNALS, deferred_signals

Report = Callable[[Any], bool]
"""Sends progress to the parent, and returns False once the job should save and stop."""

_CONTEXT = multiprocessing.get_context("spawn")


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [*range(os.cpu_count() or 1)]


def run_jobs(
    jobs: Sequence[Callable[[Report], Any]],
    on_progress: Callable[[Any], Any],
    on_started: Callable[[], None] = lambda: None,
) -> list[Any]:
    """Each job's result, or its fault, or None if a signal came before its turn.

    `on_started` is called once every process has its first job, which alone may hold shared memory.
    """
    results: list[Any] = [None] * len(jobs)
    waiting, stop = deque(range(len(jobs))), _CONTEXT.RawValue("b", False)
    workers: dict[Any, _Worker] = {}

    def hire(core: int | None) -> None:
        worker = _Worker(core, waiting[0], jobs[waiting.popleft()], stop)
        workers[worker.pipe] = worker

    with deferred_signals() as signals:
        try:
            for core in usable_cores()[: len(jobs)]:
                # With cores to spare, the system keeps concurrent runs apart better than a fixed choice would.
                hire(core if len(jobs) >= len(usable_cores()) else None)
            on_started()
            while workers:
                stop.value = stop.value or bool(signals)
                ready = wait(workers, 0.1)
                # A dead worker's pipe stays open while a child that it forked lives.
                for worker in [each for each in workers.values() if each.pipe in ready or not each.process.is_alive()]:
                    if not worker.listen(on_progress, results):
                        continue
                    more = bool(waiting) and not stop.value
                    if more and worker.take(waiting[0], jobs[waiting[0]]):
                        waiting.popleft()
                        continue
                    workers.pop(worker.pipe).pipe.close()
                    if more:
                        hire(worker.core)
        except KeyboardInterrupt:
            # The second Ctrl-C, for an environment that hangs.
            for worker in workers.values():
                worker.process.kill()
            raise
        finally:
            stop.value = True
            for pipe in workers:
                pipe.close()
    return results


def portable(error: Exception) -> Exception:
    """A fault that can cross to another process. One that is not the user's to remedy keeps its traceback."""
    if type(error).__module__.partition(".")[0] in ("dropac", "builtins") and isinstance(error, DropacError | OSError):
        return error
    fault = RuntimeError(f"{type(error).__name__}: {error}")
    fault.add_note("".join(traceback.format_exception(error)))
    return fault


class _Worker:
    def __init__(self, core: int | None, index: int, job: Callable[[Report], Any], stop: Any) -> None:
        self.core, self.index, (self.pipe, far_end) = core, index, _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_work, args=(job, far_end, stop))
        # XLA and BLAS size their thread pools from the affinity that a process starts with.
        with far_end, _pinned(core):
            self.process.start()

    def listen(self, on_progress: Callable[[Any], Any], results: list[Any]) -> bool:
        """Takes one message, and says whether the job is over."""
        try:
            kind, content = self.pipe.recv() if self.pipe.poll() else self._death()
        except (EOFError, OSError):
            kind, content = self._death()
        if kind == "progress":
            on_progress(content)
        elif kind == "warning":
            warnings.warn(content, stacklevel=1)
        else:
            results[self.index] = content
        return kind == "result"

    def take(self, index: int, job: Callable[[Report], Any]) -> bool:
        """Whether it lives to take another job."""
        try:
            self.pipe.send(job)
        except OSError:
            return False
        self.index = index
        return self.process.is_alive()

    def _death(self) -> tuple[str, Any]:
        self.process.join()
        cause = f"A training process died (exit code {self.process.exitcode}), perhaps for lack of memory."
        return "result", TrainingError(f"{cause} Resume the run.")


@contextmanager
def _pinned(core: int | None) -> Iterator[None]:
    if core is None or not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = usable_cores()
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _work(job: Callable[[Report], Any], pipe: Connection, stop: Any) -> None:
    sending = threading.Lock()

    def send(kind: str, content: Any) -> bool:
        try:
            with sending:
                pipe.send((kind, content))
        except OSError:
            return False
        return not stop.value

    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: setattr(stop, "value", True))
    # Standard output is the parent's, for its result.
    sys.stdout = sys.stderr
    warnings.showwarning = lambda message, *_, **__: send("warning", str(message))  # type: ignore[assignment]
    with suppress(EOFError, OSError):
        while True:
            try:
                result = job(lambda message: send("progress", message))
            except Exception as error:
                result = portable(error)
            send("result", result)
            job = pipe.recv()
