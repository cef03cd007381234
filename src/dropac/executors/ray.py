"""Hands runs to Ray workers, brings each checkpoint home, and starts again from it when a worker dies."""

import warnings
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import dropac
from dropac.errors import DropacError, TrainingError
from dropac.executors.file_sync import Packer, own_modules, unpack_run
from dropac.executors.local import OnProgress
from dropac.executors.ray_worker import News, Worker
from dropac.runs.jobs import Job, Outcome
from dropac.runs.signals import deferred_signals

MOST_DEATHS = 3
"""In a row, with no new checkpoint between them. After that the run itself is the likely cause."""
GPU_SHARE = 0.25
_MOST_WAITING = 16
"""Workers asked for beyond those that have started, which is the demand that makes a cluster grow."""
_SAME_DROPAC = f"Every node needs dropac {dropac.__version__}, with the same Python and Ray as here."


@dataclass
class _Attempt:
    index: int
    worker: Any
    started: bool = False
    held: ExitStack = field(default_factory=ExitStack)


def finish_on_ray(ray: Any, jobs: Sequence[Job], on_progress: OnProgress) -> list[Outcome]:
    """As `local.finish_all`."""
    return _Dispatch(ray, jobs, on_progress).run()


class _Dispatch:
    def __init__(self, ray: Any, jobs: Sequence[Job], on_progress: OnProgress) -> None:
        self.ray, self.jobs, self.on_progress = ray, jobs, on_progress
        self.worker_class, self.modules = ray.remote(Worker), own_modules()
        self.queue = deque(range(len(jobs)))
        self.asked: dict[Any, _Attempt] = {}
        """Each attempt, by the answer that is awaited from its worker."""
        self.outcomes: list[Outcome] = [None] * len(jobs)
        self.deaths: Counter[int] = Counter()

    def run(self) -> list[Outcome]:
        with deferred_signals() as signals:
            while self.queue or self.asked:
                if signals:
                    self._withdraw_unstarted()
                self._ask_for_workers()
                for answer in self._answers():
                    self._attend(self.asked.pop(answer), answer, stop=bool(signals))
        return self.outcomes

    def _answers(self) -> list[Any]:
        """The longest awaited comes first, so no worker is starved."""
        return self.ray.wait(list(self.asked), timeout=0.5)[0] if self.asked else []

    def _ask_for_workers(self) -> None:
        waiting = sum(not attempt.started for attempt in self.asked.values())
        for _ in range(min(len(self.queue), _MOST_WAITING - waiting)):
            index = self.queue.popleft()
            on_gpu = self.jobs[index].device() == "cuda"
            worker = self.worker_class.options(num_cpus=1, num_gpus=GPU_SHARE * on_gpu).remote(on_gpu)
            self.asked[worker.version.remote()] = _Attempt(index, worker)

    def _withdraw_unstarted(self) -> None:
        self.queue.clear()
        for answer in [answer for answer, attempt in self.asked.items() if not attempt.started]:
            self._end(self.asked.pop(answer))

    def _attend(self, attempt: _Attempt, answer: Any, stop: bool) -> None:
        try:
            reply = self.ray.get(answer)
            question = self._follow(attempt, reply, stop) if attempt.started else self._start(attempt, reply)
        except self.ray.exceptions.RayError as error:
            question = None
            self._retry_or_fail(attempt.index, error)
        except DropacError as error:
            question, self.outcomes[attempt.index] = None, error
        if question is None:
            self._end(attempt)
        else:
            self.asked[question] = attempt

    def _start(self, attempt: _Attempt, version: str) -> Any:
        if version != dropac.__version__:
            raise TrainingError(f"A worker has dropac {version}. {_SAME_DROPAC}")
        job, attempt.started = self.jobs[attempt.index], True
        attempt.held.enter_context(job.folder.locked())
        return attempt.worker.start.remote(job, Packer(job.folder.path).pack(), self.modules)

    def _follow(self, attempt: _Attempt, news: News, stop: bool) -> Any:
        index, folder = attempt.index, self.jobs[attempt.index].folder
        unpack_run(news.parcel, folder.path)
        if news.parcel:
            self.deaths[index] = 0
        self.on_progress(index, {"kind": "news", "step": news.step})
        if not news.ended:
            return attempt.worker.news.remote(stop)
        outcome = news.outcome
        self.outcomes[index] = outcome | {"policy": str(folder.policy)} if isinstance(outcome, dict) else outcome
        return None

    def _retry_or_fail(self, index: int, error: Exception) -> None:
        self.deaths[index] += 1
        if isinstance(error, self.ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
            cause = str(error).strip().splitlines()[-1]
            self.outcomes[index] = TrainingError(f"A worker could not take the run ({cause}). {_SAME_DROPAC}")
        elif self.deaths[index] >= MOST_DEATHS:
            self.outcomes[index] = TrainingError(
                f"Its worker died {MOST_DEATHS} times in a row. Check the nodes' memory, and whether the environment "
                "crashes its process."
            )
        else:
            path = self.jobs[index].folder.path
            warnings.warn(f"The worker of {path} died. Another goes on from its last checkpoint.", stacklevel=2)
            self.queue.appendleft(index)

    def _end(self, attempt: _Attempt) -> None:
        attempt.held.close()
        self.ray.kill(attempt.worker)
