"""One job on a node of a Ray cluster, and the file sync that lets the node do without a shared disk."""

import platform
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax

import dropac
from dropac.errors import TrainingError, fault_in_words
from dropac.executors.executor import Died, Ended, Message, Report, redirect_output, run_task
from dropac.executors.processes import claim_free_core
from dropac.inference.archive import write_atomically
from dropac.runs.folder import RunFolder
from dropac.runs.jobs import Job, Outcome, finish
from dropac.training.loop import Record

Files = dict[str, bytes]
"""Contents by relative path, with forward slashes."""

_STATUS_SECONDS = 1.0

# They are written in this order, so that nothing is lost wherever the writing is cut off: first the copies of what will
# be replaced, a checkpoint after its records, policies after their checkpoint, and last the summary.
_RUN_FILES = (
    r"set-aside/\w[\w.-]*",
    r"metrics\.jsonl",
    r"timing\.jsonl",
    r"tensorboard/events\.[\w.-]+",
    r"checkpoint\.safetensors",
    r"policy\.safetensors",
    r"best\.safetensors",
    r"config\.json",
    r"summary\.json",
)


class Status(NamedTuple):
    """What has happened in a worker since it was last asked."""

    messages: list[Message]
    files: Files
    """The run's files that have changed, if there has been a checkpoint."""


class RayWorker:
    """A Ray actor. It trains in a thread, so that it can answer at any time."""

    def __init__(self, on_gpu: bool) -> None:
        if not on_gpu:
            jax.config.update("jax_platforms", "cpu")
            # Ray counts cores but pins nothing, and XLA would start a thread for every core in every worker.
            claim_free_core()
        self._stop = False
        self._terminated = threading.Event()
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._status = Status([], {})

    def version(self) -> str:
        return dropac.__version__

    def start(self, index: int, job: Job, run_files: Files, modules: Files) -> Status:
        redirect_output(self._send)
        signal.signal(signal.SIGTERM, lambda *_: self._terminated.set())
        task = partial(self._finish_in_scratch_folder, job, run_files, modules)
        threading.Thread(target=run_task, args=(index, task, self._send), daemon=True).start()
        return self.status(stop=False)

    def status(self, stop: bool) -> Status:
        self._stop = stop
        self._ended.wait(_STATUS_SECONDS)
        with self._lock:
            status = self._status
            self._status = Status([], {})
        return status

    def _send(self, message: Message) -> bool:
        if self._terminated.is_set() and isinstance(message, Ended) and message.outcome is None:
            # The node is probably shutting down. The run has saved, and another worker should continue it.
            message = Died(message.job, "SIGTERM")
        with self._lock:
            self._status.messages.append(message)
        if isinstance(message, Ended | Died):
            self._ended.set()
        return not (self._stop or self._terminated.is_set())

    def _finish_in_scratch_folder(self, job: Job, run_files: Files, modules: Files, report: Report) -> Outcome:
        try:
            with tempfile.TemporaryDirectory(prefix="dropac-") as scratch:
                _install_modules(modules, Path(scratch, "modules"))
                folder = RunFolder(Path(scratch, "run"))
                write_run_files(run_files, folder.path)
                run_files.clear()
                return self._finish(replace(job, folder=folder), report)
        except BaseException as error:
            # SystemExit too: it would end only this thread, and the executor would wait for ever.
            raise TrainingError(f"On {platform.node()}: {fault_in_words(error)}") from error

    def _finish(self, job: Job, report: Report) -> Outcome:
        tracker = ChangeTracker(job.folder.path)
        tracker.changed_files()

        def sync_and_report(record: Record) -> bool:
            # This thread also writes the folder, so between steps its files agree with one another.
            if tracker.has_changed(job.folder.checkpoint):
                self._send_files(tracker.changed_files())
            return report(record)

        try:
            return finish(job, sync_and_report)
        finally:
            self._send_files(tracker.changed_files())

    def _send_files(self, files: Files) -> None:
        with self._lock:
            self._status.files.update(files)


class ChangeTracker:
    """Finds the files of a run that have changed since it last read them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps: dict[Path, tuple[int, int]] = {}

    def has_changed(self, path: Path) -> bool:
        return path.exists() and self._stamps.get(path) != _stamp(path)

    def changed_files(self) -> Files:
        """Returns all of the run's files the first time."""
        paths = {path.relative_to(self._folder).as_posix(): path for path in self._folder.rglob("*")}
        changed = {name: paths[name] for name in _in_writing_order(paths) if self.has_changed(paths[name])}
        self._stamps |= {path: _stamp(path) for path in changed.values()}
        return {name: path.read_bytes() for name, path in changed.items()}


def write_run_files(files: Files, folder: Path) -> None:
    """Writes `files` into `folder`, or nothing at all if any name is not that of a run's file."""
    names = _in_writing_order(files)
    if unknown := files.keys() - names:
        raise TrainingError(
            f"A worker sent {min(unknown)!r}, which is not a file of a run. Install the same dropac on every node."
        )
    for name in names:
        write_atomically(folder / name, partial(Path.write_bytes, data=files[name]))


def user_modules() -> Files:
    """Returns the source of each module that has been imported from the working folder."""
    sources = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "dropac" or name.startswith("__"):
            continue
        # Asking a lazy module for an attribute would import it.
        file = getattr(module, "__dict__", {}).get("__file__")
        stem = name.replace(".", "/")
        for relative in (f"{stem}.py", f"{stem}/__init__.py"):
            if file == str(Path.cwd() / relative):
                sources[relative] = Path(file).read_bytes()
    return sources


def _install_modules(sources: Files, folder: Path) -> None:
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)
    # Last, because the originals have their data files beside them, on a node that can reach them.
    sys.path.append(str(folder))


def _in_writing_order(names: Mapping[str, object]) -> list[str]:
    """Returns those names that belong to a run."""
    return [name for pattern in _RUN_FILES for name in names if re.fullmatch(pattern, name)]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
