"""`write_log`: a log as a file with the standard column names."""

import csv
import io
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray
from xopen import xopen

from dropac.data.logs.arrays import METADATA_KEY
from dropac.data.logs.cells import Mask, all_whole, escape
from dropac.data.logs.log import Log
from dropac.data.logs.options import AVAILABLE_STEM
from dropac.data.logs.roles import next_step_columns
from dropac.data.logs.sources import file_format
from dropac.data.logs.table import Declared
from dropac.errors import InputError
from dropac.inference.archive import require_new_file

_BLOCK_ROWS = 4096


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Raises for a path that `write_log` would refuse, so that a caller can ask before it gathers the rows."""
    target = Path(path)
    if file_format(target) not in ("csv", "tsv", "json", "parquet"):
        raise InputError(
            f"Cannot write a log named {target.name!r}. End its name with .parquet, or with .csv, .tsv or "
            ".jsonl, which .gz, .bz2, .xz or .zst may follow."
        )
    require_new_file(target)
    return target


def write_log(log: Log, path: str | os.PathLike[str]) -> None:
    """Writes a log that `read_log` reads back with no options. The file appears whole or not at all.

    Args:
        log: The log to write.
        path: A new file, whose name gives the format: .parquet, .csv, .tsv or .jsonl. The text formats may be
            compressed, as in .csv.gz. Only Parquet keeps action bounds, and the labels that no row uses.
    """
    target = check_destination(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".dropac-", dir=target.parent) as folder:
            draft = Path(folder, target.name.lower())
            _write(log, draft)
            # Claims the name, in case another writer took it meanwhile.
            target.touch(exist_ok=False)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}. Choose another place.") from error


def _write(log: Log, path: Path) -> None:
    table = pa.table(_columns(log))
    kind = file_format(path)
    if kind == "parquet":
        with pa.OSFile(str(path), "wb") as file:
            metadata = {METADATA_KEY: msgspec.json.encode(_declared(log))}
            pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), file)
    elif kind == "json":
        with xopen(path, "wb", threads=0) as file:
            for block in table.to_batches(_BLOCK_ROWS):
                file.write(msgspec.json.Encoder().encode_lines(block.to_pylist()))
    else:
        _write_csv(table, path, "\t" if kind == "tsv" else ",")


def _write_csv(table: pa.Table, path: Path, separator: str) -> None:
    header = io.StringIO()
    csv.writer(header, delimiter=separator, lineterminator="\n").writerow(table.column_names)
    cells = pa.table({name: _for_csv(name, table[name]) for name in table.column_names})
    with xopen(path, "wb", threads=0) as file:
        file.write(header.getvalue().encode())
        pyarrow.csv.write_csv(cells, file, pyarrow.csv.WriteOptions(include_header=False, delimiter=separator))


def _for_csv(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray | NDArray[np.str_]:
    if not pa.types.is_floating(column.type):
        return column
    # Arrow writes 2.0 as 2, which would read back as a discrete action.
    if name.startswith("action_") and all_whole(column.to_numpy()):
        return column.to_numpy().astype(str)
    # Text is parsed as float64, and rounding twice can miss a float32 by one bit.
    return column.cast(pa.float64())


def _declared(log: Log) -> Declared:
    columns = log.schema.observation_columns
    return Declared(
        categories={f"obs_{each.key}": list(map(str, each.categories)) for each in columns if each.categories},
        action_kind="discrete" if log.discrete else "continuous",
        action_labels=log.schema.action_labels,
        action_bounds=_finite_bounds(log),
    )


def _finite_bounds(log: Log) -> tuple[list[float], list[float]] | None:
    if log.action_bounds is None or not np.isfinite(np.array(log.action_bounds)).all():
        return None
    low, high = log.action_bounds
    return np.ravel(low).tolist(), np.ravel(high).tolist()


def _columns(log: Log) -> dict[str, Any]:
    # A selection may hold an episode twice, and one id for both would merge them.
    are_distinct = len(set(log.episode_ids.tolist())) == log.n_episodes
    ids = _cells(log.episode_ids.tolist()) if are_distinct else np.arange(log.n_episodes)
    # An unfinished episode is one that has neither flag.
    unfinished = np.repeat(log.unfinished, log.lengths) if log.unfinished is not None else np.False_
    columns = {
        "episode": np.repeat(ids, log.lengths),
        "step": log.steps,
        **_observations(log, "obs", log.values, np.ones(len(log), bool)),
        **_actions(log),
        "reward": log.rewards,
        "terminated": log.terminated,
        "truncated": log.truncated & ~unfinished,
    }
    if _needs_next_observations(log):
        columns |= _observations(log, "next_obs", log.next_values, log.has_next)
    if log.log_propensities is not None:
        columns["action_logp"] = log.log_propensities
    if log.available is not None:
        names = [f"{AVAILABLE_STEM}_{label}" for label in log.schema.action_labels or ()]
        columns |= dict(zip(names, log.available.T, strict=True))
    optional = {"episode_cluster": log.clusters, "subtracted_cost": log.costs}
    return columns | {name: cells for name, cells in optional.items() if cells is not None}


def _needs_next_observations(log: Log) -> bool:
    """Returns whether they say anything that the following rows do not, or a feature could be mistaken for one."""
    inner = ~(log.terminated | log.truncated)
    differs = ~np.isclose(log.next_values[:-1], log.values[1:], rtol=0, atol=0, equal_nan=True).all(axis=1)
    is_misleading = next_step_columns([f"obs_{column.key}" for column in log.schema.observation_columns])
    return bool(log.has_next[~inner].any() or (differs & inner[:-1]).any() or is_misleading)


def _observations(log: Log, stem: str, values: NDArray[np.floating], given: Mask) -> dict[str, pa.Array]:
    columns = {}
    for column, cells in zip(log.schema.observation_columns, values.T, strict=True):
        is_empty = ~given | np.isnan(cells)
        if column.categories is not None:
            cells = _cells([*map(str, column.categories), ""])[cells.astype(int)]
        elif column.date_part == "day":
            cells = np.datetime_as_string(column.decode(cells), "D" if all_whole(cells[~is_empty]) else "us")
        # The other parts of a date follow from it.
        if column.source == column.name:
            columns[f"{stem}_{column.key}"] = pa.array(cells, mask=is_empty)
    return columns


def _actions(log: Log) -> dict[str, NDArray[Any]]:
    if log.schema.action_labels is not None:
        return {"action": _cells(list(log.schema.action_labels))[log.actions]}
    # A bare `action` of whole numbers would read back as discrete.
    names = ["action_0" if name == "action" else name for name in log.schema.action_columns]
    return {f"action_{name.removeprefix('action_')}": cells for name, cells in zip(names, log.actions.T, strict=True)}


def _cells(labels: list[Any]) -> NDArray[Any]:
    if all(isinstance(label, int | np.integer) for label in labels):
        return np.array(labels, np.int64)
    return np.array([escape(str(label)) for label in labels], dtype=object)
