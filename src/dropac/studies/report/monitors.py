"""Reads the files of Stable-Baselines3's `Monitor` and `VecMonitor`.

They name neither the algorithm nor the seed, so their paths must say which runs belong together.
"""

import csv
import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dropac.errors import InputError

SUFFIX = "monitor.csv"
_COLUMNS = ("r", "l", "t")
_DELIMITERS = ",;\t|"
_VERSIONED_ID = re.compile(r"(?<![A-Za-z0-9])[A-Z][A-Za-z0-9]*-v\d+")
_SEED = re.compile(r"(?:^|[-_. ])(?:seed|run)[-_=. ]?\d+(?=$|[-_. ])|^\d+$", re.IGNORECASE)
_NUMBERED_ALGORITHM = re.compile(r"^(a2c|crossq|ddpg|dqn|ppo|sac|td3|tqc|trpo)[-_]\d+$", re.IGNORECASE)


class MonitorFile(NamedTuple):
    """The episodes of one copy of an environment."""

    path: Path
    env: str
    """Empty if neither the file nor its path names one."""
    start: float
    returns: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray
    """When each episode ended, on the same clock as `start`."""


def is_monitor(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIX)


def group_by_name(paths: Sequence[Path]) -> list[list[Path]]:
    """Returns sets of files that may be one vector environment's: they share a folder, and differ only in a rank."""
    sets = defaultdict(list)
    for path in paths:
        ranked = re.fullmatch(r"((?:env|rank|worker)[-_]?)?\d+", _stem(path), re.IGNORECASE)
        sets[(path.parent, ranked[1], "") if ranked else (path.parent, "", _stem(path))].append(path)
    return list(sets.values())


def read_by_run(paths: Sequence[Path]) -> list[list[MonitorFile]]:
    """Returns the files of each run: those of one environment that were written at the same time."""
    runs: list[list[MonitorFile]] = []
    for file in sorted(map(_read, paths), key=lambda file: (file.env, file.start)):
        if runs and _overlaps(runs[-1], file):
            runs[-1].append(file)
        else:
            runs.append([file])
    return runs


def method_path(files: Sequence[MonitorFile]) -> Path:
    """Returns a run's path without the parts that name its seed or environment. A number as in batch_64 stays."""
    first = files[0]
    parts = [*first.path.absolute().parent.parts, _stem(first.path) if len(files) == 1 else ""]
    if first.env:
        environment = re.compile(rf"(?:^|[-_. ]){re.escape(first.env.rpartition('/')[2])}(?:_\d+$)?", re.IGNORECASE)
        parts = [environment.sub("", part) for part in parts]
    # Only the innermost folder and the file's name can hold the seed. A file's bare number is a seed or a rank.
    innermost = max(
        index for index, part in enumerate(parts) if part and (index < len(parts) - 1 or not part.isdigit())
    )
    parts[innermost:] = [_NUMBERED_ALGORITHM.sub(r"\1", _SEED.sub("", part)) for part in parts[innermost:]]
    return Path(*(part.strip("-_ ") for part in parts))


def _stem(path: Path) -> str:
    return path.name[: -len(SUFFIX)].rstrip("-_. ")


def _overlaps(earlier: Sequence[MonitorFile], file: MonitorFile) -> bool:
    ends = np.concatenate([each.ends for each in earlier])
    return file.env == earlier[0].env and (not len(ends) or file.start < ends.max())


def _read(path: Path) -> MonitorFile:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
        titles_at, delimiter = _find_titles(lines)
        env, start = _read_header(lines[:titles_at], delimiter)
        returns, lengths, seconds = _read_episodes(lines, titles_at, delimiter).T
    except InputError as error:
        raise InputError(f"Cannot read the monitor file {path}. {error}") from error
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise InputError(f"Cannot read the monitor file {path} ({error}). Use it as written, in UTF-8.") from error
    # `VecMonitor` records no id, but the path often holds it.
    ids = _VERSIONED_ID.findall(path.absolute().as_posix())
    return MonitorFile(path, env or (ids[-1] if ids else ""), start, returns, lengths, start + seconds)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_titles(lines: Sequence[str]) -> tuple[int, str]:
    """Returns the index of the line of column titles, and its delimiter, which a spreadsheet may have changed."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if all(_cells(line.lower(), delimiter).count(name) == 1 for name in _COLUMNS):
                return index, delimiter
    raise InputError(
        "It needs a line that names the columns r, l and t, once each. "
        "A Monitor with override_existing=False writes none: copy the first two lines of another monitor file."
    )


def _read_header(lines: Sequence[str], delimiter: str) -> tuple[str | None, float]:
    """Returns the environment's id and the time at which the file was started."""
    for line in lines:
        # A spreadsheet splits the line's JSON into cells at its commas, and quotes them.
        text = ",".join(_cells(line, delimiter)) if line.startswith('"') else line
        if "{" in text and "t_start" in text:
            header, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
            env = str(header.get("env_id"))
            return None if env == "None" else env, float(header.get("t_start"))
    raise InputError('It lacks the first line, #{"t_start": ..., "env_id": ...}. Put that line back.')


def _read_episodes(lines: Sequence[str], titles_at: int, delimiter: str) -> np.ndarray:
    """Returns each episode's return, length and seconds, as the rows of an array."""
    reader = csv.reader(lines[titles_at:], delimiter=delimiter, skipinitialspace=True)
    titles = [title.strip().lower() for title in next(reader)]
    rows = {}
    for cells in reader:
        number = titles_at + reader.line_num
        if "".join(cells[len(titles) :]).strip():
            raise InputError(f"Row {number} has more cells than there are columns. Fix or remove the row.")
        if "".join(cells).strip():
            by_title = dict(zip(titles, cells, strict=False))
            rows[number] = [by_title.get(name, "").strip() for name in _COLUMNS]
    # Beside a decimal point, a comma would separate thousands.
    decimal = "." if any("." in cell for cells in rows.values() for cell in cells) else ","
    episodes: list[list[float]] = []
    for number, cells in rows.items():
        episodes.append(_episode(number, cells, decimal, episodes[-1][-1] if episodes else 0))
    return np.reshape(episodes, (-1, len(_COLUMNS)))


def _episode(row: int, cells: Sequence[str], decimal: str, earliest: float) -> list[float]:
    def require(holds: object, column: str, rule: str) -> None:
        if not holds:
            raise InputError(f"Row {row}, column {column!r} holds {cells[_COLUMNS.index(column)]!r}. {rule}")

    values = [_number(cell.replace(decimal, ".")) for cell in cells]
    for column, value in zip(_COLUMNS, values, strict=True):
        require(math.isfinite(value), column, "It must be a finite number, with no unit or thousands separator.")
    require(re.fullmatch(r"[1-9]\d*([.,]00?)?", cells[1]), "l", "A length is a whole number, 1 or more, in digits.")
    require(values[2] >= earliest, "t", "Time runs backwards here, as when a second Monitor appends. Split the file.")
    return values


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
