"""What all executors share: one loop that hands jobs to workers and follows them to their ends.

Progress: a worker sends each job's latest record and its warnings, and at last its outcome.
Stopping: after a signal, or an error in this process, no job starts and every worker saves. A second signal kills them.
Death: a job whose worker dies starts again from its checkpoint. No other job is affected.
"""

import os
import sys
import traceback
import warnings
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from dropac.errors import DropacError, TrainingError, fault_in_words
from dropac.runs.jobs import Job, Outcome
from dropac.runs.signals import deferred_signals
from dropac.training.loop import Record

MAX_DEATHS = 3
"""In a row, with no further step reached. After that, the job itself is the likely cause."""

OnProgress = Callable[[int, Record], None]
"""Receives a job's index and its latest record."""
Report = Callable[[Record], bool]
"""Receives a job's latest record. Returns False when the job should save and stop."""
Task = Callable[[Report], Outcome]
"""A job as its worker calls it."""


class Progress(NamedTuple):
    job: int
    record: Record


class Warned(NamedTuple):
    text: str


class Ended(NamedTuple):
    job: int
    outcome: Outcome


class Died(NamedTuple):
    job: int
    cause: str


Message = Progress | Warned | Ended | Died
"""What an executor learns about its workers. `job` is an index into its jobs."""
Send = Callable[[Message], bool]
"""Passes a worker's message to its executor. Returns False when the worker's jobs should save and stop."""


class Executor(ABC):
    """Takes jobs to their ends. A subclass says how its workers are started, heard and ended."""

    def __init__(self, jobs: Sequence[Job], slots: int, description: str) -> None:
        self.jobs = jobs
        self.slots = slots
        """How many cores train at a time."""
        self.description = description
        """Where the jobs run, such as "on the CPU, 2 at a time"."""
        self._waiting = deque(range(len(jobs)))
        self._outcomes: list[Outcome] = [None] * len(jobs)
        self._furthest_step: Counter[int] = Counter()
        self._deaths: Counter[int] = Counter()

    def run(self, on_progress: OnProgress) -> list[Outcome]:
        """Returns each job's outcome. After a signal, it raises KeyboardInterrupt or SystemExit once all have saved.

        Args:
            on_progress: Called with a job's index and its latest record, a few times a second for each job.
        """
        with deferred_signals() as signals, closing(self):
            try:
                while not signals and (self._waiting or self._is_busy()):
                    self._start_waiting_jobs()
                    for message in self._receive(stop=False):
                        self._handle(message, on_progress)
            except Exception:
                self._stop_workers()
                raise
            self._stop_workers()
        return self._outcomes

    @abstractmethod
    def close(self) -> None:
        """Ends all workers. Those that still have a job are killed."""

    @abstractmethod
    def _start_waiting_jobs(self) -> None:
        """Moves jobs from `_waiting` to workers, as far as there is room."""

    @abstractmethod
    def _receive(self, stop: bool) -> list[Message]:
        """Waits briefly, and returns the new messages. With `stop`, it also tells the workers to save and stop."""

    @abstractmethod
    def _is_busy(self) -> bool:
        """Returns whether any worker has a job."""

    def _handle(self, message: Message, on_progress: OnProgress) -> None:
        match message:
            case Progress(index, record):
                if record["step"] > self._furthest_step[index]:
                    self._furthest_step[index] = record["step"]
                    self._deaths[index] = 0
                on_progress(index, record)
            case Warned(text):
                warnings.warn(text, stacklevel=1)
            case Ended(index, outcome):
                self._outcomes[index] = outcome
            case Died(index, cause):
                self._retry_or_fail(index, cause)

    def _retry_or_fail(self, index: int, cause: str) -> None:
        self._deaths[index] += 1
        died = f"The worker of {self.jobs[index].folder.path} died"
        if self._deaths[index] < MAX_DEATHS:
            warnings.warn(f"{died} ({cause}). Another one continues from its last checkpoint.", stacklevel=1)
            self._waiting.appendleft(index)
        else:
            self._outcomes[index] = TrainingError(
                f"{died} {MAX_DEATHS} times in a row ({cause}). "
                "Check for a lack of memory, and for an environment that crashes its process."
            )

    def _stop_workers(self) -> None:
        """Waits until every worker has saved. No outcome will be returned, so a failure becomes a warning."""
        while self._is_busy():
            for message in self._receive(stop=True):
                if isinstance(message, Ended) and isinstance(message.outcome, Exception):
                    path = self.jobs[message.job].folder.path
                    warnings.warn(f"{path} failed while stopping: {fault_in_words(message.outcome)}", stacklevel=1)


def redirect_output(send: Send) -> None:
    """Sends a worker's warnings to its executor, and what it prints to standard error.

    Standard output is kept for the command's result, even if an environment prints from C.
    """
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    warnings.showwarning = lambda message, *_, **__: send(Warned(str(message)))  # type: ignore[assignment]


def run_task(index: int, task: Task, send: Send) -> None:
    """Runs one job in a worker, and sends its progress and its outcome."""
    try:
        outcome = task(lambda record: send(Progress(index, record)))
    except Exception as error:
        outcome = _sendable(error)
    send(Ended(index, outcome))


def _sendable(error: Exception) -> Exception:
    """Returns an error that any process can rebuild, which an instance of the user's own class may not be."""
    package = type(error).__module__.partition(".")[0]
    if package in ("dropac", "builtins") and isinstance(error, DropacError | OSError):
        return error
    plain = RuntimeError(f"{type(error).__name__}: {error}")
    plain.add_note("".join(traceback.format_exception(error)))
    return plain
