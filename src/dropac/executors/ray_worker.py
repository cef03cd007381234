"""One run on a node of a cluster: trained in a scratch folder, with each checkpoint handed to whoever asks."""

import os
import platform
import tempfile
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
from filelock import FileLock

import dropac
from dropac.errors import TrainingError, fault_in_words
from dropac.executors.file_sync import Packer, Parcel, install_modules, unpack_run
from dropac.executors.processes import usable_cores
from dropac.runs.folder import RunFolder
from dropac.runs.jobs import Job, Outcome, finish
from dropac.training.records import Record

_NEWS_SECONDS = 1.0


class News(NamedTuple):
    step: int
    parcel: Parcel
    """The files that have changed, if there has been a checkpoint since the last news."""
    ended: bool
    outcome: Outcome


class Worker:
    """A Ray actor. It trains in a thread, so that it can answer meanwhile and the run is never broken off."""

    def __init__(self, on_gpu: bool) -> None:
        if not on_gpu:
            jax.config.update("jax_platforms", "cpu")
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
        self._core = None if on_gpu else _claim_core()
        self._stop, self._ended, self._guard = threading.Event(), threading.Event(), threading.Lock()
        self._step = 0
        self._parcel: Parcel = {}
        self._outcome: Outcome = None

    def version(self) -> str:
        return dropac.__version__

    def start(self, job: Job, run: Parcel, modules: Parcel) -> News:
        threading.Thread(target=self._work, args=(job, run, modules), daemon=True).start()
        return self.news(False)

    def news(self, stop: bool) -> News:
        if stop:
            self._stop.set()
        ended = self._ended.wait(_NEWS_SECONDS)
        with self._guard:
            parcel, self._parcel = self._parcel, {}
        return News(self._step, parcel, ended, self._outcome)

    def _work(self, job: Job, run: Parcel, modules: Parcel) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="dropac-") as scratch:
                install_modules(modules, Path(scratch, "modules"))
                folder = RunFolder(Path(scratch, "run"))
                unpack_run(run, folder.path)
                run.clear()
                self._outcome = self._train(replace(job, folder=folder))
        except BaseException as error:
            # As text, because the user's own exception may not survive the journey.
            self._outcome = TrainingError(f"On {platform.node()}: {fault_in_words(error)}")
        finally:
            self._ended.set()

    def _train(self, job: Job) -> Outcome:
        packer = Packer(job.folder.path)
        packer.pack()

        def report(record: Record) -> bool:
            # Called between steps by the thread that writes the folder, so the files agree with one another.
            self._step = record["step"]
            if packer.is_new(job.folder.checkpoint):
                self._hold(packer.pack())
            return not self._stop.is_set()

        try:
            return finish(job, report)
        finally:
            self._hold(packer.pack())

    def _hold(self, parcel: Parcel) -> None:
        with self._guard:
            self._parcel |= parcel


def _claim_core() -> FileLock | None:
    """Ray counts cores but pins nothing, and XLA would start a thread for every core in every worker."""
    for core in usable_cores() if hasattr(os, "sched_setaffinity") else ():
        # A lock that is held raises a kind of OSError. The system drops it when its holder dies.
        with suppress(OSError):
            lock = FileLock(Path(tempfile.gettempdir(), f"dropac-{os.getuid()}-core-{core}.lock"), blocking=False)
            lock.acquire()
            os.sched_setaffinity(0, {core})
            return lock
    return None
