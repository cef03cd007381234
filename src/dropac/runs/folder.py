"""The folder of one seed's run, and the manifest in it."""

import importlib.metadata
import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dropac.config import Config
from dropac.errors import DropacError, InputError
from dropac.inference.archive import FORMAT_VERSION, require_known_version, write_atomically
from dropac.inference.policy import POLICY_FILE

_MANIFEST = "config.json"
_PACKAGES = ("dropac", "jax", "jaxlib", "optax", "numpy", "gymnasium", "mujoco")


@dataclass(frozen=True)
class Manifest:
    """What a run needs in order to start, or to start again."""

    config: Config
    env: str | None
    """The environment's id, or None if it was given as a Python object."""
    steps: int = 0
    """The step that the run is meant to reach."""
    eval_env: str | None = None
    warmup_policy: bool = False
    from_log: bool = False
    offline: bool = False
    """Whether a run from a log has yet to go online."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.policy, self.best = path / POLICY_FILE, path / "best.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics, self.timing = path / "metrics.jsonl", path / "timing.jsonl"
        self.curve, self.summary = path / "curve.png", path / "summary.json"

    @classmethod
    def vacant(cls, out: Path, seed: int) -> "RunFolder":
        path = out / f"seed-{seed}"
        if path.exists():
            raise _taken(path)
        return cls(path)

    @classmethod
    def found_in(cls, path: Path) -> list["RunFolder"]:
        """The run at `path`, or those of its seeds."""
        manifests = [*path.glob(_MANIFEST)] or [*path.glob(f"seed-*/{_MANIFEST}")]
        if not manifests:
            raise InputError(f"There is no run in {path}. Give the folder that training wrote, its --out.")
        return [cls(file.parent) for file in sorted(manifests, key=lambda file: (len(str(file)), file))]

    def create(self, manifest: Manifest) -> None:
        try:
            self.path.mkdir(parents=True)
        except FileExistsError:
            raise _taken(self.path) from None
        except OSError as error:
            raise InputError(f"Cannot create {self.path}: {error.strerror}. Choose another --out.") from error
        self.write_manifest(manifest)

    def is_unused(self) -> bool:
        with self.locked():
            return not self.checkpoint.exists() and not (self.metrics.exists() and self.metrics.stat().st_size)

    def write_manifest(self, manifest: Manifest) -> None:
        fields = asdict(manifest)
        settings = fields.pop("config")
        write_json(
            self.path / _MANIFEST,
            {"format_version": FORMAT_VERSION} | fields | settings | {"versions": _versions()},
        )

    def manifest(self) -> Manifest:
        path = self.path / _MANIFEST
        try:
            fields = json.loads(path.read_text())
            require_known_version(path, fields.pop("format_version"))
            del fields["versions"]
            settings = {name: fields.pop(name) for name in Config.__dataclass_fields__.keys() & fields.keys()}
            return Manifest(Config.from_stored(settings), **fields)
        except DropacError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Use another copy of it.") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its holder dies, so a killed run can always be resumed."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing the run in {self.path}. Stop it, or wait.") from None
        try:
            yield
        finally:
            lock.release()

    def records(self, kind: str) -> list[dict[str, Any]]:
        marker = json.dumps({"kind": kind})[:-1]
        with self.metrics.open() as lines:
            # A killed run may have left half a line.
            return [json.loads(line) for line in lines if line.startswith(marker) and line.endswith("\n")]


def write_json(path: Path, data: Any) -> None:
    write_atomically(path, lambda partial: partial.write_text(json.dumps(data, indent=2) + "\n"))


def _taken(path: Path) -> InputError:
    return InputError(
        f"{path} already exists, and a run is never overwritten. "
        f"Choose another --out, or go on with it: dropac resume {path}"
    )


@cache
def _versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {name: d.version for name, d in found.items() if d}
