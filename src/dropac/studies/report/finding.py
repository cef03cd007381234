"""Finds the runs under the user's paths."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from dropac.data.logs.sql import Connection, connect
from dropac.errors import InputError
from dropac.studies.report.folders import read_folder
from dropac.studies.report.monitors import SUFFIX, by_name, read_monitors
from dropac.studies.report.runs import Omission, Run

_Reader = tuple[Path, Callable[[], list[Run]]]


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], list[Omission]]:
    """The runs, and those that cannot be read. One of the latter must not cost the user the whole report."""
    runs: list[Run] = []
    unreadable: list[Omission] = []
    with connect() as connection:
        for path, read in _readers(paths, connection):
            try:
                runs += read()
            except InputError as error:
                unreadable.append(Omission(path, str(error)))
    if not runs:
        raise InputError(unreadable[0].reason if unreadable else "Give at least one folder of runs.")
    return runs, unreadable


def _readers(paths: Sequence[Path], connection: Connection) -> Iterator[_Reader]:
    # By real path, because the user's paths may overlap.
    found: dict[Path, Path] = {}
    for path in paths:
        for file in _files_under(path):
            found.setdefault(file.resolve(), file)
    monitors: dict[Path, list[Path]] = {}
    for file in found.values():
        if _is_monitor(file.name):
            monitors.setdefault(file.parent, []).append(file)
        else:
            yield file, partial(lambda folder: [read_folder(folder)], file)
    for files in monitors.values():
        for named_alike in by_name(files):
            yield named_alike[0], partial(read_monitors, connection, named_alike)


def _files_under(path: Path) -> list[Path]:
    """Run folders and monitor files."""
    if not path.exists():
        raise InputError(f"There is no folder {path}. Give the --out of a training run or of a study.")
    found = [path] if path.is_file() and _is_monitor(path.name) else []
    for folder, names in _walk(path):
        monitors = [folder / name for name in names if _is_monitor(name)]
        # Other libraries also write seed-K/config.json.
        ours = "timing.jsonl" in names or (re.fullmatch(r"seed-\d+", folder.resolve().name) and not monitors)
        found += [folder] if ours and "config.json" in names else monitors
    if not found:
        raise InputError(
            f"There is no run in {path}. Give a folder that holds, at any depth, dropac's seed-K folders or "
            f"Stable-Baselines3's *{SUFFIX} files."
        )
    return found


def _walk(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """Follows links, since people gather runs with them. Hidden folders hold half-written copies."""
    seen = set()
    for name, folders, files in os.walk(path, followlinks=True):
        real = Path(name).resolve()
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        yield Path(name), sorted(file for file in files if not file.startswith("."))


def _is_monitor(name: str) -> bool:
    return name.lower().endswith(SUFFIX)
