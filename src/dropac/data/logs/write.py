"""`write_log`: a log as a file with the standard column names."""

import os
import tempfile
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.escaping import escape
from dropac.data.logs.formats import file_format
from dropac.data.logs.log import Log
from dropac.data.logs.sql import connect
from dropac.errors import InputError
from dropac.inference.fields import column_key

_COPY_OPTIONS = {"csv": "FORMAT csv, HEADER", "json": "FORMAT json", "parquet": "FORMAT parquet"}
_COMPRESSION = {".gz": ", COMPRESSION gzip", ".zst": ", COMPRESSION zstd"}


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuses a path that `write_log` would, so that a caller can ask before it gathers the rows."""
    target = Path(path)
    if file_format(target) not in _COPY_OPTIONS or target.suffix.lower() in (".bz2", ".xz"):
        raise InputError(
            f"Cannot write a log named {target.name!r}. End its name with .parquet, or with .csv, .tsv or "
            ".jsonl, which .gz or .zst may follow."
        )
    if os.path.lexists(target):
        raise InputError(f"{target} already exists. Remove it, or choose another name.")
    return target


def write_log(log: Log, path: str | os.PathLike[str]) -> None:
    """Writes CSV, Parquet or JSON Lines, as the name says. The file appears whole or not at all."""
    target = check_destination(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".dropac-", dir=target.parent) as folder,
            connect() as connection,
        ):
            draft = Path(folder, "log").resolve()
            connection.register("log", _columns(log, file_format(target) != "parquet"))
            connection.execute(f"COPY log TO ? ({_copy_options(target)})", [str(draft)])
            # Claims the name, in case another writer took it meanwhile.
            target.touch(exist_ok=False)
            draft.replace(target)
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"Cannot write {target}: {error}. Choose another place.") from error


def _copy_options(target: Path) -> str:
    options = _COPY_OPTIONS[str(file_format(target))] + _COMPRESSION.get(target.suffix.lower(), "")
    is_tsv = target.name.lower().removesuffix(".gz").removesuffix(".zst").endswith(".tsv")
    return options + (", DELIMITER '\t'" if is_tsv else "")


def _columns(log: Log, as_text: bool) -> dict[str, NDArray[Any]]:
    # A selection may hold an episode twice, and one id for both would merge them.
    distinct = len(set(log.episode_ids.tolist())) == log.n_episodes
    ids = _cells(log.episode_ids.tolist()) if distinct else np.arange(log.n_episodes)
    columns = {
        "episode": np.repeat(ids, log.lengths),
        "step": log.steps,
        **_observations(log, "obs", log.values, np.ones(len(log), bool), as_text),
        **_actions(log),
        "reward": log.rewards,
        "terminated": log.terminated,
        "truncated": log.truncated,
    }
    if _states_next(log):
        columns |= _observations(log, "next_obs", log.next_values, log.has_next, as_text)
    if log.log_propensities is not None:
        columns["action_logp"] = log.log_propensities
    return {name: np.ascontiguousarray(column) for name, column in columns.items()}


def _states_next(log: Log) -> bool:
    """Whether the next observations say anything that the following rows do not."""
    inner = ~(log.terminated | log.truncated)
    differs = (log.next_values[:-1] != log.values[1:]).any(axis=1)
    return bool(log.has_next[~inner].any() or (differs & inner[:-1]).any())


def _observations(
    log: Log, stem: str, source: NDArray[np.floating], given: NDArray[np.bool_], as_text: bool
) -> dict[str, NDArray[Any]]:
    columns = {}
    for name, values in log.schema.cells(source).items():
        if values.dtype == object:
            cells = np.where(given, _cells(values.tolist()), np.array(None))
        else:
            # Text is parsed as float64, and rounding twice can miss a float32 by one bit.
            cells = np.where(given, values, np.nan).astype(np.float64 if as_text else source.dtype)
        columns[f"{stem}_{column_key(name)}"] = cells
    return columns


def _actions(log: Log) -> dict[str, NDArray[Any]]:
    if log.schema.action_labels is not None:
        return {"action": _cells(list(log.schema.action_labels))[log.actions]}
    # A bare `action` of whole numbers would be read back as discrete.
    names = ["action_0" if name == "action" else name for name in log.schema.action_columns]
    return {f"action_{name.removeprefix('action_')}": cells for name, cells in zip(names, log.actions.T, strict=True)}


def _cells(labels: list[Any]) -> NDArray[Any]:
    if all(isinstance(label, int | np.integer) for label in labels):
        return np.array(labels, np.int64)
    escaped = {label: escape(str(label)) for label in set(labels)}
    return np.array([escaped[label] for label in labels], dtype=object)
