"""Files as plain bytes, so that runs and the user's modules can travel between machines that share no disk."""

import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from dropac.errors import TrainingError
from dropac.inference.archive import write_atomically

Parcel = dict[str, bytes]
"""Contents by path, relative and with forward slashes."""

# In the order of writing, which leaves a run that can be resumed wherever it is cut: a checkpoint after the
# records that it counts, policies after their checkpoint, and the summary, which marks the end, last.
_RUN_FILES = (
    r"metrics\.jsonl",
    r"timing\.jsonl",
    r"tensorboard/events\.[\w.-]+",
    r"checkpoint\.safetensors",
    r"policy\.safetensors",
    r"best\.safetensors",
    r"config\.json",
    r"summary\.json",
)


class Packer:
    """Each `pack` gives the files of a run that have changed since the last."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen: dict[str, tuple[int, int]] = {}

    def is_new(self, path: Path) -> bool:
        return path.exists() and self._seen.get(self._name(path)) != _stamp(path)

    def pack(self) -> Parcel:
        paths = [path for path in self.folder.rglob("*") if _rank(self._name(path)) is not None and self.is_new(path)]
        self._seen |= {self._name(path): _stamp(path) for path in paths}
        return {self._name(path): path.read_bytes() for path in paths}

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def unpack_run(parcel: Mapping[str, bytes], folder: Path) -> None:
    """Writes nothing unless every name is that of a run's file."""
    for name in (name for name in parcel if _rank(name) is None):
        raise TrainingError(f"A worker sent {name!r}, which is no file of a run. Install the same dropac on each node.")
    for name in sorted(parcel, key=lambda name: _rank(name) or 0):
        write_atomically(folder / name, partial(Path.write_bytes, data=parcel[name]))


def own_modules() -> Parcel:
    """The source of each module that has been imported from the working folder."""
    root, parcel = Path.cwd(), {}
    for name, module in list(sys.modules.items()):
        stem, file = name.replace(".", "/"), getattr(module, "__dict__", {}).get("__file__")
        for relative in (f"{stem}.py", f"{stem}/__init__.py"):
            if file == str(root / relative) and not name.startswith(("dropac.", "__")) and name != "dropac":
                parcel[relative] = Path(file).read_bytes()
    return parcel


def install_modules(parcel: Mapping[str, bytes], folder: Path) -> None:
    """Last on the path: where the originals can be reached, they also have their data files beside them."""
    for name, source in parcel.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)
    sys.path.append(str(folder))


def _rank(name: str) -> int | None:
    return next((rank for rank, pattern in enumerate(_RUN_FILES) if re.fullmatch(pattern, name)), None)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
