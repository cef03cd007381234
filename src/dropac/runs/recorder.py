"""Writes a run's files: its history, its checkpoint, and its last and best policies. It replaces no one's work."""

import os
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dropac.config import Config
from dropac.errors import DropacError, InputError
from dropac.inference.archive import write_archive, write_atomically
from dropac.inference.policy import Policy, load
from dropac.runs.folder import Manifest, RunFolder, strict_json
from dropac.training.loop import Record
from dropac.training.rollouts import Score

CHECKPOINT_SECONDS = 30.0
_SAVES_IN_A_PERIOD = 100
"""Waiting this many times as long as the last save took keeps checkpoints to about 1% of a run."""


class Extent(NamedTuple):
    """The part of a history file that a checkpoint counts, with lines that end in a line feed alone."""

    length: int = 0
    checksum: int | None = 0
    """None in checkpoints before format version 4."""
    first_line: str = ""

    def fits(self, text: bytes) -> bool:
        """Returns whether `text` is this part or, as far as can be told, its beginning."""
        if len(text) < self.length or self.checksum is None:
            return not text or (text.startswith(self.first_line.encode()) and text.endswith(b"\n"))
        return zlib.crc32(text) == self.checksum

    def followed_by(self, text: bytes) -> "Extent":
        first_line = self.first_line or text[: text.find(b"\n") + 1].decode()
        return Extent(self.length + len(text), zlib.crc32(text, self.checksum or 0), first_line)


class History:
    """A JSON Lines file of a run, which only grows."""

    _file: BinaryIO

    def __init__(self, folder: RunFolder, path: Path, extent: Extent) -> None:
        self.folder = folder
        self.path = path
        self.extent = extent
        self._checked = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.path.touch()
        if not self._checked or self.path.stat().st_size != self.extent.length:
            self._match_checkpoint()
        with self.path.open("ab", buffering=0) as self._file:
            yield

    def append(self, record: Record) -> None:
        line = (strict_json(record) + "\n").encode()
        try:
            if self._file.write(line) < len(line):
                raise OSError("the disk is full")
        except OSError as error:
            raise DropacError(f"Could not write {self.path}: {error}. Free some space, then resume the run.") from error
        self.extent = self.extent.followed_by(line)

    def sync(self) -> Extent:
        """Waits until the file is on the disk, and returns its extent."""
        os.fsync(self._file.fileno())
        return self.extent

    def _match_checkpoint(self) -> None:
        """Leaves in the file the lines that the checkpoint counts. Later ones, which happen again, are set aside."""
        on_disk = self.path.read_bytes()
        text = on_disk.replace(b"\r\n", b"\n")
        kept = text[: self.extent.length] if len(text) >= self.extent.length else text[: text.rfind(b"\n") + 1]
        if not self.extent.fits(kept):
            raise InputError(
                f"{self.path} does not belong with {self.folder.checkpoint.name}: it was edited, or one of them is "
                f"from another run. Put back the run's own, or move {self.path.name} away to go on without it."
            )
        if len(kept) < self.extent.length:
            warnings.warn(f"{self.path} has lost records. The run goes on, with a gap in its history.", stacklevel=2)
        if later := text[len(kept) :]:
            self.folder.set_aside(self.path.name, later)
        if kept != on_disk:
            write_atomically(self.path, lambda draft: draft.write_bytes(kept))
        self.extent = Extent().followed_by(kept)
        self._checked = True


class Recorder:
    """Keeps a run folder up to date, inside `recording`. `saved` is its own part of the checkpoint."""

    def __init__(self, folder: RunFolder, config: Config, step: int, saved: dict[str, Any] | None = None) -> None:
        self.folder = folder
        self.config = config
        self.metrics = History(folder, folder.metrics, Extent(*saved["metrics"]) if saved else Extent())
        self.timing = History(folder, folder.timing, Extent(*saved["timing"]) if saved else Extent())
        self.seconds: float = saved["seconds"] if saved else 0.0
        """The time spent on training, over all the processes that have worked on the run."""
        self.saving_seconds = 0.0
        self.saved_step = step
        self.shortest_period = CHECKPOINT_SECONDS
        self._period = CHECKPOINT_SECONDS
        self._clock = self._saved_at = time.monotonic()
        self._best_score: dict[str, Any] | None = None
        self._own_checkpoint = self._checkpoint_stamp()

    @contextmanager
    def recording(self, manifest: Manifest) -> Iterator[None]:
        """Locks the folder, checks its files, and runs the clock."""
        with self.folder.locked():
            if self._checkpoint_stamp() != self._own_checkpoint:
                raise InputError(f"Another agent has since written the run in {self.folder.path}. Resume it again.")
            with self.metrics.opened(), self.timing.opened():
                self.folder.write_manifest(manifest)
                self._own_policy(self.folder.policy)
                # The score is kept in the file, which may be newer than the checkpoint.
                best = self._own_policy(self.folder.best)
                self._best_score = best.training.get("score") if best else None
                self._clock = self._saved_at = time.monotonic()
                self._period = self.shortest_period
                yield

    def write(self, record: Record) -> None:
        self.metrics.append(record)
        if record["kind"] != "episode":
            # Times have a file of their own, so that the metrics are the same however a run was interrupted.
            self.timing.append({"step": record["step"], "seconds": round(self._elapsed(), 3)})

    def keep_if_best(self, policy: Policy, score: Score) -> None:
        """Saves the policy as `best` if no earlier one has a higher score of the same kind.

        Estimates from a log come from different critics, and cannot be compared. There the newest policy is saved.
        """
        scale = _scale_of(score, policy)
        best = self._best_score
        if best is not None and scale != best["scale"]:
            # The earlier best may still be the better policy: the two scores cannot tell.
            self.folder.set_aside(self.folder.best.name, self.folder.best.read_bytes())
        elif best is not None and "gain" not in score and score["observed_mean"] <= best["value"]:
            return
        self._best_score = {"value": score.get("observed_mean"), "scale": scale}
        replace(policy, training=policy.training | {"score": self._best_score}).save(self.folder.best)

    def checkpoint_due(self, step: int) -> bool:
        if every := self.config.checkpoint_every:
            return step // every > self.saved_step // every
        return time.monotonic() > self._saved_at + self._period

    def save(self, checkpoint: dict[str, Any], policy: Policy) -> None:
        """Writes the checkpoint, after the history that it counts and before the policies that it holds."""
        started = time.monotonic()
        own = {"metrics": self.metrics.sync(), "timing": self.timing.sync(), "seconds": self._elapsed()}
        write_archive(self.folder.checkpoint, "checkpoint", checkpoint | {"recorder": own})
        self._own_checkpoint = self._checkpoint_stamp()
        self.saved_step = policy.steps
        policy.save(self.folder.policy)
        if self._best_score is None:
            policy.save(self.folder.best)
        self._saved_at = time.monotonic()
        self.saving_seconds += self._saved_at - started
        self._period = max(self.shortest_period, _SAVES_IN_A_PERIOD * (self._saved_at - started))

    def _own_policy(self, path: Path) -> Policy | None:
        """Returns the policy in one of the run's files. Sets aside a file that is damaged or from another run."""
        if not path.exists():
            return None
        try:
            policy = load(path)
        except InputError:
            problem = "cannot be read"
        else:
            differences = self.config.differences(policy.config)
            if not differences:
                return policy
            problem = f"is from a run with another {differences[0]}"
        kept = self.folder.set_aside(path.name, path.read_bytes())
        path.unlink()
        warnings.warn(f"{path} {problem}, so the run will write its own. The file is now {kept}.", stacklevel=2)
        return None

    def _elapsed(self) -> float:
        now = time.monotonic()
        self.seconds += now - self._clock
        self._clock = now
        return self.seconds

    def _checkpoint_stamp(self) -> tuple[int, int] | None:
        status = self.folder.checkpoint.stat() if self.folder.checkpoint.exists() else None
        return status and (status.st_mtime_ns, status.st_size)


def _scale_of(score: Score, policy: Policy) -> str:
    """Returns a name for what a score measures. Only scores with the same name can be compared."""
    if "gain" in score:
        return "gain on a log"
    if "mean" not in score:
        return f"training in {policy.env_id}"
    limit = policy.config.eval_time_limit
    return f"evaluation in {policy.env_id}" + (f", cut at {limit}" if limit else "")
