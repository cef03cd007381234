"""Reads the files of Stable-Baselines3's `Monitor` and `VecMonitor`.

They name neither algorithm nor seed, so their paths must say which runs belong together.
"""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np

from dropac.data.logs.delimited import DelimitedTable
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.plain_text import plain_text
from dropac.data.logs.sql import Connection
from dropac.data.logs.table import Table
from dropac.errors import InputError
from dropac.studies.report.runs import UNNAMED, Noise, Run

SUFFIX = "monitor.csv"
_COLUMNS = ("r", "l", "t")
_OPTIONS = ReadOptions({"reward": "r"}, (), (), False, None, None, None, None)
_HEAD_LINES = 50
# A spreadsheet splits the first line's JSON into cells and doubles its quotes, so each field is sought alone.
_START = re.compile(r't_start"+\s*:\s*(\d+(?:\.\d+)?)', re.IGNORECASE)
_ENV = re.compile(r'env_id"+\s*:\s*"+((?:[^"\\\n]|\\["\\/bfnrt]|\\u[0-9a-f]{4})+)"', re.IGNORECASE)
_VERSIONED_ID = re.compile(r"(?<![A-Za-z0-9])[A-Z][A-Za-z0-9]*-v\d+")
_SEED = re.compile(r"(?:^|[-_. ])(?:seed|run)[-_=. ]?\d+(?=$|[-_. ])|^\d+$", re.IGNORECASE)
_NUMBERED_ALGORITHM = re.compile(r"^(a2c|crossq|ddpg|dqn|ppo|sac|td3|tqc|trpo)[-_]\d+$", re.IGNORECASE)


class _File(NamedTuple):
    path: Path
    env: str
    start: float
    returns: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray
    """When each episode ended, by the clock of `start`."""


def by_name(paths: Sequence[Path]) -> list[list[Path]]:
    """The files of one folder, in sets that may be one vector environment's: their names differ in a rank alone."""
    sets = defaultdict(list)
    for path in paths:
        stem = _stem(path)
        ranked = re.fullmatch(r"((?:env|rank|worker)[-_]?)?\d+", stem, re.IGNORECASE)
        sets[(ranked[1], "") if ranked else ("", stem)].append(path)
    return list(sets.values())


def read_monitors(connection: Connection, paths: Sequence[Path]) -> list[Run]:
    """Files of one environment that were written at the same time are one run."""
    runs: list[list[_File]] = []
    for file in sorted((_read(connection, path) for path in paths), key=lambda file: (file.env, file.start)):
        if runs and _overlaps(runs[-1], file):
            runs[-1].append(file)
        else:
            runs.append([file])
    return [_merged(files) for files in runs]


def _overlaps(earlier: Sequence[_File], file: _File) -> bool:
    ends = np.concatenate([each.ends for each in earlier])
    return file.env == earlier[0].env and (not len(ends) or file.start < ends.max())


def _read(connection: Connection, path: Path) -> _File:
    try:
        with plain_text(connection, path) as copy:
            env, start = _header(copy)
            returns, lengths, seconds = _columns(DelimitedTable(connection, copy, _OPTIONS))
    except InputError as error:
        raise InputError(f"Cannot read the monitor file {path}. {error}") from error
    except (OSError, duckdb.Error) as error:
        reason = str(error).splitlines()[0].rstrip(". ")
        raise InputError(f"Cannot read the monitor file {path}: {reason}. Use the file as it was written.") from error
    # `VecMonitor` records no id, but the path often holds it.
    named = _VERSIONED_ID.findall(path.absolute().as_posix())
    return _File(path, env or (named[-1] if named else UNNAMED), start, returns, lengths, start + seconds)


def _header(path: Path) -> tuple[str | None, float]:
    with path.open(encoding="utf-8") as file:
        head = "".join(islice(file, _HEAD_LINES))
    start, env = _START.search(head), _ENV.search(head)
    if start is None:
        raise InputError('It lacks the first line, #{"t_start": ..., "env_id": ...}. Put that line back.')
    name = json.loads(f'"{env[1]}"', strict=False) if env else "None"
    return None if name == "None" else name, float(start[1])


def _columns(table: Table) -> list[np.ndarray]:
    if any(table.names.count(name) != 1 for name in _COLUMNS):
        raise InputError(f"It needs the columns r, l and t once each, and has {', '.join(table.names)}. Rename them.")
    table.load(_COLUMNS)
    for name in _COLUMNS:
        remedy = "It must be a finite number, with no unit or thousands separator. Mend or remove the row."
        table.refuse(name, ~np.isfinite(table.numbers(name)), remedy)
    lengths = table.numbers("l")
    table.refuse("l", (lengths < 1) | (lengths % 1 != 0), "An episode's length is a whole number, 1 or more.")
    seconds = table.numbers("t")
    remedy = "Time runs backwards here, as when a run is appended to another. Give each run a file, in order of t."
    table.refuse("t", np.diff(seconds, prepend=0) < 0, remedy)
    return [table.numbers(name) for name in _COLUMNS]


def _merged(files: list[_File]) -> Run:
    first = files[0]
    returns, lengths, ends = (
        np.concatenate([getattr(file, name) for file in files]) for name in ("returns", "lengths", "ends")
    )
    order = np.argsort(ends, kind="stable")
    # The copies step together, so when one has taken n steps, so has each of the others.
    steps = np.concatenate([file.lengths.cumsum() for file in files])[order] * len(files)
    reached = int(steps.max(initial=0))
    return Run(
        path=first.path if len(files) == 1 else first.path.parent,
        task=first.env,
        noise=Noise(),
        source=_method_path(first, named=len(files) == 1),
        seed=zlib.crc32(np.sort(returns).tobytes()) if len(set(returns)) > 2 else first.start,
        length=reached,
        reached=reached,
        finished=reached > 0,
        steps=steps,
        returns=returns[order],
        seconds=ends[order] - first.start,
        slack=int(lengths.max(initial=0)) * len(files),
    )


def _method_path(file: _File, named: bool) -> Path:
    """The path without what names the seed or the environment. A number such as that of batch_64 stays."""
    environment = re.compile(rf"(?:^|[-_. ]){re.escape(file.env.rpartition('/')[2])}(?:_\d+$)?", re.IGNORECASE)
    parts = [*file.path.absolute().parent.parts, _stem(file.path) if named else ""]
    parts = [environment.sub("", part) for part in parts]
    last = max(at for at, part in enumerate(parts) if part and (at < len(parts) - 1 or not part.isdigit()))
    parts[last:] = [_NUMBERED_ALGORITHM.sub(r"\1", _SEED.sub("", part)) for part in parts[last:]]
    return Path(*(part.strip("-_ ") for part in parts))


def _stem(path: Path) -> str:
    return path.name[: -len(SUFFIX)].rstrip("-_. ")
