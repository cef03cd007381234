"""Keeps a run folder up to date: metrics, checkpoints, the last policy and the best."""

import json
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

from dropac.errors import DropacError, InputError
from dropac.inference.archive import write_archive
from dropac.inference.policy import load
from dropac.runs.folder import RunFolder
from dropac.training.records import Record

if TYPE_CHECKING:
    from dropac.runs.session import Session

CHECKPOINT_SECONDS = 30.0
_PERIOD_IN_SAVES = 100
"""Waiting this many times the length of the last save keeps checkpoints to about 1% of a run."""


class Recorder:
    def __init__(
        self, folder: RunFolder, session: "Session", lengths: Sequence[int] = (0, 0), seconds: float = 0.0
    ) -> None:
        # Weak, so that dropping an agent closes its environments at once.
        self.folder, self.session, self.loop = folder, weakref.proxy(session), session.loop
        self.lengths = list(lengths)
        """The bytes of the metrics and of the timings that belong to this run's history."""
        self.seconds, self.saving_seconds = seconds, 0.0
        self.shortest_period = CHECKPOINT_SECONDS
        self._checkpoint_seen = self._checkpoint_identity()
        self._files: list[BinaryIO] = []

    @contextmanager
    def recording(self) -> Iterator[Callable[[list[Record]], None]]:
        with self.folder.locked(), self._appending():
            self.folder.write_manifest(self.session.manifest())
            self._best = load(self.folder.best).training.get("score") if self.folder.best.exists() else None
            self._clock = self._saved_at = time.monotonic()
            self._saved_step, self._period = self.loop.steps, self.shortest_period
            yield self._record

    def save_between_runs(self) -> None:
        with self.recording():
            self.save()

    def save(self) -> None:
        # This waits for the device, and in a population for other members, which is no cost of saving.
        self.loop.policy()
        started = time.monotonic()
        for file in self._files:
            os.fsync(file.fileno())
        own = {"lengths": self.lengths, "seconds": self._elapsed()}
        write_archive(self.folder.checkpoint, "checkpoint", self.session.to_tree() | {"recorder": own})
        self._checkpoint_seen = self._checkpoint_identity()
        self.loop.policy().save(self.folder.policy)
        if self._best is None:
            self.loop.policy().save(self.folder.best)
        self._saved_at, self._saved_step = time.monotonic(), self.loop.steps
        self.saving_seconds += self._saved_at - started
        self._period = max(self.shortest_period, _PERIOD_IN_SAVES * (self._saved_at - started))

    def _record(self, records: list[Record]) -> None:
        for record in records:
            self._append(0, record)
            if record["kind"] != "episode":
                # Apart from the metrics, which are then the same to the byte however a run was interrupted.
                self._append(1, {"step": record["step"], "seconds": round(self._elapsed(), 3)})
            if record["kind"] == "eval":
                self._keep_if_best(record)
        if self._checkpoint_due():
            self.save()

    def _checkpoint_due(self) -> bool:
        if every := self.loop.config.checkpoint_every:
            return self.loop.steps // every > self._saved_step // every
        return time.monotonic() > self._saved_at + self._period

    def _keep_if_best(self, record: Record) -> None:
        # The score lives in the file, which may be newer than the checkpoint that a run resumes from.
        policy, estimated = self.loop.policy(), "logged_mean" in record
        # An estimate from a log says nothing beside a return, nor does one environment's beside another's.
        scale = "log" if estimated else f"{'evaluation' if 'mean' in record else 'training'} in {policy.env_id}"
        if self._best is None or scale != self._best["scale"] or record["observed_mean"] > self._best["value"]:
            self._best = {"value": record["observed_mean"], "scale": scale}
            seen = policy.seen + ([self.session.validation.marks] if estimated else [])
            replace(policy, seen=seen, training=policy.training | {"score": self._best}).save(self.folder.best)

    def _append(self, index: int, record: Record) -> None:
        line = (json.dumps(record) + "\n").encode()
        try:
            if self._files[index].write(line) < len(line):
                raise OSError("the disk is full")
        except OSError as error:
            raise DropacError(
                f"Could not write {self._files[index].name}: {error}. Free some space, then resume the run."
            ) from error
        self.lengths[index] += len(line)

    @contextmanager
    def _appending(self) -> Iterator[None]:
        if self._checkpoint_identity() != self._checkpoint_seen:
            raise InputError(f"Another agent has since written the run in {self.folder.path}. Resume it again.")
        with self.folder.metrics.open("ab", 0) as metrics, self.folder.timing.open("ab", 0) as timing:
            self._files = [metrics, timing]
            for index, file in enumerate(self._files):
                # What follows the checkpoint will happen again.
                self.lengths[index] = file.truncate(min(self.lengths[index], file.tell()))
            yield

    def _elapsed(self) -> float:
        now = time.monotonic()
        self.seconds, self._clock = self.seconds + now - self._clock, now
        return self.seconds

    def _checkpoint_identity(self) -> tuple[int, int] | None:
        status = self.folder.checkpoint.stat() if self.folder.checkpoint.exists() else None
        return status and (status.st_mtime_ns, status.st_size)
