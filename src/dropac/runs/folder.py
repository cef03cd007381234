"""The folder of one seed's run: its files, its manifest and its lock."""

import importlib.metadata
import json
import math
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dropac.config import Config
from dropac.errors import DropacError, InputError
from dropac.inference.archive import FORMAT_VERSION, require_known_version, unused_path, write_atomically
from dropac.inference.policy import BEST_FILE, POLICY_FILE
from dropac.settings import SETTINGS

_MANIFEST = "config.json"
_CHECKPOINT = "checkpoint.safetensors"
_PACKAGES = ("dropac", "jax", "jaxlib", "optax", "numpy", "gymnasium", "mujoco")
_MAY_BE_UNKNOWN = ("clean_return", "mean")
"""The fields of a record that are NaN where the environment gave NaN as a clean reward."""


@dataclass(frozen=True)
class Manifest:
    """What a run needs in order to start, or to start again: the contents of `config.json`."""

    config: Config
    env: str | None
    """The environment's id, or None if it was given as a Python object."""
    steps: int = 0
    """The step that the run is meant to reach."""
    eval_env: str | None = None
    warmup_policy: bool | str = False
    """Whether it has one, or the name by which it was given."""
    from_log: bool = False
    from_policy: bool = False
    offline: bool = False
    """Whether a run from a log has yet to go online."""
    one_step: bool = False
    """Whether it stopped by itself on a one-step log. It then has no checkpoint."""
    until_done: bool = False
    """Whether a run from a log chooses its own number of steps. `steps` is then the most, until it has."""

    @property
    def needs_checkpoint(self) -> bool:
        """Whether the run starts from something that only a checkpoint holds: a log, or a saved policy."""
        return self.from_log or self.from_policy

    def to_tree(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "config"}
        return own | self.config.to_tree()

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Manifest":
        settings = {name: value for name, value in tree.items() if name in SETTINGS or name == "given"}
        return cls(Config.from_stored(settings), **{name: tree[name] for name in tree.keys() - settings.keys()})


class RunFolder:
    """The paths of a run's files. The folder need not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / _MANIFEST
        self.checkpoint = path / _CHECKPOINT
        self.policy = path / POLICY_FILE
        self.best = path / BEST_FILE
        self.clone = path / "clone.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.timing = path / "timing.jsonl"
        self.summary = path / "summary.json"
        self.curve = path / "curve.png"
        self.tensorboard = path / "tensorboard"
        self._lock = path / ".lock"

    @classmethod
    def of_seed(cls, out: Path, seed: int) -> "RunFolder":
        return cls(out / f"seed-{seed}")

    @classmethod
    def found_in(cls, path: Path) -> list["RunFolder"]:
        """Returns the run at `path`, or else the runs of its seeds, in order."""
        for prefix in ("", "seed-*/"):
            if found := {file.parent for name in (_MANIFEST, _CHECKPOINT) for file in path.glob(prefix + name)}:
                return [cls(each) for each in sorted(found, key=lambda each: (len(each.name), each))]
        raise InputError(f"There is no run in {path}. Give the folder that training wrote, its --out.")

    def require_vacant(self) -> None:
        """Refuses a folder that holds a run, or any other file that a new run could replace."""
        files = {*self.path.glob("[!.]*")}
        if files == {self.manifest_file} and self.manifest().needs_checkpoint:
            # It was killed before its first checkpoint, so it holds nothing and cannot be resumed.
            return
        if files & {self.manifest_file, self.checkpoint}:
            raise InputError(
                f"{self.path} already exists, and a run is never overwritten. "
                f"Choose another --out, or go on with it: dropac resume {self.path}"
            )
        if files:
            raise InputError(f"{self.path} holds {min(files).name}, but no run to resume. Choose another --out.")

    def create(self, manifest: Manifest) -> None:
        """Makes the folder of a new run."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create {self.path}: {error.strerror}. Choose another --out.") from error
        with self.locked():
            self.require_vacant()
            self.write_manifest(manifest)

    def is_unused(self) -> bool:
        """Returns whether the run has saved and recorded nothing."""
        with self.locked():
            return not self.checkpoint.exists() and not (self.metrics.exists() and self.metrics.stat().st_size)

    def discard(self) -> None:
        """Removes what `create` and an unused run have written, and the folder too if that leaves it empty."""
        shutil.rmtree(self.tensorboard, ignore_errors=True)
        for file in (self.manifest_file, self.metrics, self.timing, self._lock):
            file.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def set_aside(self, name: str, contents: bytes) -> Path:
        """Keeps contents that the run would otherwise replace in a new file, and returns its path."""
        # With the suffix, no search for policies or runs finds it.
        path = unused_path(self.path / "set-aside" / f"{name}.old")
        write_atomically(path, lambda draft: draft.write_bytes(contents))
        return path

    def write_manifest(self, manifest: Manifest) -> None:
        tree = {"format_version": FORMAT_VERSION} | manifest.to_tree() | {"versions": _versions()}
        write_json(self.manifest_file, tree)

    def manifest(self) -> Manifest:
        path = self.manifest_file
        try:
            tree = json.loads(path.read_bytes())
            require_known_version(path, tree.pop("format_version"))
            del tree["versions"]
            return Manifest.from_tree(tree)
        except DropacError:
            raise
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
            remedy = f"Restore it with: dropac resume {self.path}" if self.checkpoint.exists() else "Use another copy."
            raise DamagedManifestError(f"{path} is damaged or missing ({error!r}). {remedy}") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out. The system drops the lock when its holder dies, so a killed run can resume."""
        lock = FileLock(self._lock, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing the run in {self.path}. Stop it, or wait.") from None
        try:
            yield
        finally:
            lock.release()

    def read_summary(self) -> dict[str, Any]:
        """Returns `summary.json`, or nothing if it is missing or damaged: finishing the run writes it again."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            summary = json.loads(self.summary.read_bytes())
            return summary | {"steps": int(summary["steps"])}
        return {}

    def records(self, kind: str) -> list[dict[str, Any]]:
        """Returns the records of one kind in `metrics.jsonl`."""
        start = json.dumps({"kind": kind})[:-1].encode()
        with self.metrics.open("rb") as lines:
            try:
                # A killed run may have left half a line.
                records = [json.loads(line) for line in lines if line.startswith(start) and line.endswith(b"\n")]
            except ValueError as error:
                raise InputError(f"{self.metrics} has a damaged line ({error}). Use another copy.") from error
        return [each | {name: math.nan for name in _MAY_BE_UNKNOWN if each.get(name, 0) is None} for each in records]


class DamagedManifestError(InputError):
    """`config.json` cannot be read."""


def strict_json(data: Any, indent: int | None = None) -> str:
    """Returns `data` as JSON, with null for NaN and infinity, which JSON does not have."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, data: Any) -> None:
    write_atomically(path, lambda draft: draft.write_text(strict_json(data, indent=2) + "\n", "utf-8"))


@cache
def _versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {name: package.version for name, package in found.items() if package}
