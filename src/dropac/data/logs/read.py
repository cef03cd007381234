"""`read_log`: from any source to a checked log."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dropac.data.logs.actions import read_actions, read_log_propensities
from dropac.data.logs.arrays import frame_table, hdf5_table, mapping_table, npz_table, parquet_table
from dropac.data.logs.cells import NEEDS_VALUE, Cells
from dropac.data.logs.episodes import TOLERATED_SHARE, Episodes, find_episodes
from dropac.data.logs.log import Log
from dropac.data.logs.minari_data import MinariDataset, dataset_table, find_minari_folder, folder_table
from dropac.data.logs.observations import read_observations
from dropac.data.logs.roles import (
    PROPENSITY_ROLES,
    ActionKind,
    DecimalMark,
    Ends,
    ReadOptions,
    Roles,
    assign_roles,
    listed,
    looks_like_propensity,
)
from dropac.data.logs.table import Table
from dropac.data.logs.text_files import CsvTable, json_table
from dropac.errors import InputError
from dropac.inference.fields import LogSchema, column_name

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_TEXT_FORMATS = {".csv": "csv", ".tsv": "tsv", ".txt": "csv", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_BINARY_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".npz": "npz", ".hdf5": "hdf5", ".h5": "hdf5"}
_MOST_UNUSED_COLUMNS_KEPT = 20
_SAMPLE_ROWS = 2000
_NAME_OF_A_TIME = re.compile(
    r"t|ts|date|datetime|(event_)?time(_?stamp)?|created_at|sequence_number|(time_?)?step(_?(id|idx|index|num|number))?"
)
_NAME_OF_AN_EPISODE = re.compile(
    r"(episode|ep|trajectory|traj|rollout|run|game|mdp|session|user|customer|patient|subject|(icu_?)?stay)"
    r"(_?(id|idx|index|num|number))?"
)


class DataFrame(Protocol):
    """A pandas or Polars data frame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


LogSource = str | os.PathLike[str] | Mapping[str, Any] | DataFrame | MinariDataset | Log


def read_log(
    source: LogSource,
    *,
    columns: Mapping[str, str] | None = None,
    obs: str | Sequence[str] | None = None,
    categorical: str | Sequence[str] | None = None,
    one_step: bool = False,
    ends: Ends | None = None,
    time_limit: int | None = None,
    actions: ActionKind | None = None,
    decimal: DecimalMark | None = None,
    encoding: str | None = None,
    late_rewards: bool = False,
) -> Log:
    """Reads a log with one row for each step.

    Args:
        source: A CSV, Parquet, JSON Lines, .npz or HDF5 file; a Minari dataset, its folder or its id;
            a mapping of arrays; a data frame; or a `Log`, which is returned as it is.
        columns: The log's own names for the standard columns, as in `{"reward": "click"}`. An empty name leaves
            a column unread.
        obs: Names or patterns of the observation columns, if they are not `obs_0`, `obs_1` and so on.
        categorical: Names or patterns of columns whose numbers are categories.
        one_step: Whether each row is an episode of its own.
        ends: How episodes with no flag ended: the task ended them, or a time limit cut them.
        time_limit: Episodes of this many steps with no flag reached a time limit.
        actions: The kind of action, where the values would suggest the other kind.
        decimal: The decimal mark of a CSV file whose numbers leave it open.
        encoding: The encoding of a text file that is not UTF-8, such as "cp1252" or "utf-16".
        late_rewards: Whether an empty reward cell means that nothing was paid at that step.

    Returns:
        The log, sorted by episode and step. Its `notes` list the unused columns and whatever was assumed.

    Raises:
        InputError: The log cannot be read, or is ambiguous. The message gives the row, the column and the remedy.
    """
    options = ReadOptions(
        columns={column_name(role): name for role, name in (columns or {}).items()},
        obs=_as_tuple(obs),
        categorical=_as_tuple(categorical),
        one_step=one_step,
        ends=ends,
        time_limit=time_limit,
        actions=actions,
        decimal=decimal,
        encoding=encoding,
        late_rewards=late_rewards,
    )
    if isinstance(source, Log):
        if options != ReadOptions(late_rewards=late_rewards):
            raise InputError("This log has been read already. Give the options with its file, frame or arrays.")
        return source
    with _open_table(source, options) as table:
        return _assemble(table, options)


def file_format(path: Path) -> str | None:
    """Returns the format that a file's name says it has, or None if it is not that of a log."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        return _TEXT_FORMATS.get(path.with_suffix("").suffix.lower())
    return (_TEXT_FORMATS | _BINARY_FORMATS).get(suffix)


def _as_tuple(globs: str | Sequence[str] | None) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(() if globs is None else map(str, globs))


def _open_table(source: LogSource, options: ReadOptions) -> AbstractContextManager[Table]:
    if isinstance(source, str | os.PathLike):
        return _open_path(source, options)
    if isinstance(source, Mapping):
        return nullcontext(mapping_table(source))
    if isinstance(source, MinariDataset):
        return nullcontext(dataset_table(source))
    if isinstance(source, Sized) and hasattr(source, "columns"):
        return nullcontext(frame_table(source))
    raise InputError(
        f"A {type(source).__name__} is not a log. Give a path, a mapping of arrays, a data frame or a Minari dataset."
    )


@contextmanager
def _open_path(source: str | os.PathLike[str], options: ReadOptions) -> Iterator[Table]:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown ~user)
    try:
        if path.is_file():
            with _open_file(path, options) as table:
                yield table
        elif folder := find_minari_folder(path):
            yield folder_table(folder)
        elif path.is_dir():
            raise InputError(f"The folder {path} is not a Minari dataset. Give the log's file.")
        else:
            name = os.fspath(source)
            raise InputError(
                f"There is no file or local Minari dataset {name!r}. Check the name; nothing is downloaded."
            )
    except (OSError, RecursionError, pa.ArrowException) as error:
        reason = str(error).splitlines()[0].rstrip(". ")
        raise InputError(f"Cannot read {path}: {reason}. Check that it is whole and rightly named.") from error


def _open_file(path: Path, options: ReadOptions) -> AbstractContextManager[Table]:
    match file_format(path):
        case "csv" | "tsv":
            return nullcontext(CsvTable(path, options))
        case "json":
            return nullcontext(json_table(path, options))
        case "parquet":
            return parquet_table(path)
        case "npz":
            return npz_table(path)
        case "hdf5":
            return hdf5_table(path)
    raise InputError(
        f"{path} is not named as a log is. Give a .csv, .tsv or .jsonl file, which may be compressed "
        "as .gz, .bz2, .xz or .zst, or a .parquet, .npz or .hdf5 file."
    )


def _assemble(table: Table, options: ReadOptions) -> Log:
    roles = assign_roles(table.names, options, table.declared.index_columns)
    spare = _spare_columns(table.names, roles)
    rows = table.load(roles.used, spare)
    if rows == 0:
        raise InputError("The log has no rows. Give one with a row for each step.")
    roles = _without_blank_propensities(table, roles)
    rewards = _rewards(table[roles.single["reward"]], options)
    actions = read_actions(table, roles, options)
    log_propensities = read_log_propensities(table, roles.single, actions, options)
    episodes = find_episodes(table, rows, roles.single, options)
    observations = read_observations(table, roles, episodes)
    overlooked = [*spare, *sorted(roles.swept_up)]
    if not options.one_step and "episode" not in {*roles.single, *options.columns}:
        _check_unused_ids(table, overlooked, rows, episodes)
    if not options.one_step and "step" not in roles.single and "order" not in options.columns:
        _check_unused_times(table, overlooked, rows, episodes)
    _note_unused(table, roles, options)
    order = episodes.order
    # Varying propensities already say what drove the actions.
    needs_unused = log_propensities is None or np.ptp(log_propensities) < 1e-6
    return Log(
        values=observations.current,
        actions=actions.values[order],
        rewards=rewards[order],
        terminated=episodes.on_last_rows(episodes.terminated),
        truncated=episodes.on_last_rows(~episodes.terminated),
        next_values=observations.following,
        has_next=observations.has_next,
        log_propensities=None if log_propensities is None else log_propensities[order],
        starts=episodes.starts,
        episode_ids=episodes.ids,
        schema=LogSchema(observations.columns, actions.columns, actions.labels),
        action_bounds=actions.bounds,
        notes=tuple(table.notes.sentences),
        doubts=tuple(table.notes.doubts),
        unfinished=episodes.unfinished if episodes.unfinished.any() else None,
        unused={name: values[order] for name, values in _unused_values(table, spare, rows)} if needs_unused else {},
        source_rows=order,
    )


def _rewards(cells: Cells, options: ReadOptions) -> NDArray[np.float64]:
    rewards = cells.finite_numbers(may_be_empty=True)
    if options.late_rewards:
        return np.nan_to_num(rewards)
    cells.refuse(np.isnan(rewards), f"{NEEDS_VALUE} If it means that nothing was paid yet, give --late-rewards.")
    return rewards


def _without_blank_propensities(table: Table, roles: Roles) -> Roles:
    """Propensities are optional, so a column of them that was never filled in is merely unused."""
    blank = [role for role in PROPENSITY_ROLES if role in roles.single and table[roles.single[role]].is_blank()]
    return replace(roles, single={role: name for role, name in roles.single.items() if role not in blank})


def _spare_columns(names: list[str], roles: Roles) -> list[str]:
    """Returns a few unused columns to look at: possible episode ids and times first, and parts of arrays last."""

    def rank(name: str) -> tuple[bool, bool]:
        return not (_NAME_OF_AN_EPISODE.fullmatch(name) or _NAME_OF_A_TIME.fullmatch(name)), name[-1:].isdecimal()

    used = set(roles.used)
    spare = [name for name in dict.fromkeys(names) if name not in used and not {"next", "new"} & set(name.split("_"))]
    return sorted(spare, key=rank)[:_MOST_UNUSED_COLUMNS_KEPT]


def _readable(table: Table, names: list[str], rows: int) -> Iterator[Cells]:
    """Yields those of the unused columns that have a cell for each row. The others must not stop the reading."""
    for name in names:
        with suppress(ValueError, TypeError, pa.ArrowException):
            if table.length(name) == rows:
                yield table[name]


def _unused_values(table: Table, names: list[str], rows: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields each column of numbers, and each column of a few categories as indices."""
    for cells in _readable(table, names, rows):
        sample = cells.sample(slice(_SAMPLE_ROWS))
        if np.isinf(sample.numbers).any() and len(sample.text.labels) > len(sample.numbers) / 2:
            continue
        if np.isinf(cells.numbers).any():
            yield cells.name, cells.text.codes
        elif not cells.is_blank():
            yield cells.name, cells.numbers


def _check_unused_ids(table: Table, names: list[str], rows: int, episodes: Episodes) -> None:
    """Doubts the episodes that the flags mark if a column that is named like their id changes within them."""
    for cells in _readable(table, list(filter(_NAME_OF_AN_EPISODE.fullmatch, names)), rows):
        changes = np.flatnonzero(np.diff(cells.text.codes[episodes.order]))
        if episodes.are_common(np.setdiff1d(changes, episodes.last_rows, assume_unique=True)):
            table.notes.add(
                f"Column {cells.name!r} changes within episodes, so the rows of several may be mixed. Give "
                f"--column episode={cells.name} to group by it, or --column episode= if it means something else.",
                doubt=True,
            )


def _check_unused_times(table: Table, names: list[str], rows: int, episodes: Episodes) -> None:
    """Doubts the order of the rows if a column that is named like a time runs backwards within episodes."""
    # Parsing times is slow, and rows that are out of order show among the first ones too.
    first = episodes.order[:_SAMPLE_ROWS]
    continues = ~np.isin(np.arange(len(first) - 1), episodes.last_rows)
    for cells in _readable(table, list(filter(_NAME_OF_A_TIME.fullmatch, names)), rows):
        backwards = continues & (np.diff(cells.sample(first).times()) < 0)
        if backwards.sum() > TOLERATED_SHARE * continues.sum():
            table.notes.add(
                f"Column {cells.name!r} runs backwards within episodes, so the rows may be out of order. Give "
                f"--column order={cells.name} to sort by it, or --column order= if they are in order.",
                doubt=True,
            )


def _note_unused(table: Table, roles: Roles, options: ReadOptions) -> None:
    used = set(roles.used)
    unused = [name for name in table.names if name not in used]
    has_propensities = options.says_which_propensities or roles.single.keys() & PROPENSITY_ROLES
    candidates = [name for name in unused if looks_like_propensity(name) and name not in PROPENSITY_ROLES]
    if candidates and not has_propensities:
        table.notes.add(
            f"The log may hold propensities in {listed(candidates)}. If a column is the probability of the logged "
            "action, give --column action_prob=NAME, or action_logp=NAME for its logarithm. If not, give "
            "--column action_prob=.",
            doubt=True,
        )
    if unused:
        table.notes.add(f"Unused columns: {listed(unused)}.")
