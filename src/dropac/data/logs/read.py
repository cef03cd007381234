"""`read_log`: from any source to a checked log."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dropac.data.logs.actions import read_actions, read_log_propensities
from dropac.data.logs.cells import Cells
from dropac.data.logs.conditions import less_costs, read_available, read_clusters, read_rewards, stated_log_propensities
from dropac.data.logs.episodes import TOLERATED_SHARE, Episodes, find_episodes
from dropac.data.logs.log import Log
from dropac.data.logs.named_columns import source_of
from dropac.data.logs.observations import read_observations
from dropac.data.logs.options import (
    FLAG_ROLES,
    PROPENSITY_ROLES,
    ActionKind,
    DecimalMark,
    Ends,
    ReadOptions,
    as_flags,
    listed,
)
from dropac.data.logs.proposal import with_proposal
from dropac.data.logs.recordings import (
    NAME_OF_A_UNIT,
    check_unused_clock,
    cut_recording,
    filled_rows,
    recording_columns,
)
from dropac.data.logs.remembered import Remembering, interval_doubts, reading_of, schema_of, with_remembered
from dropac.data.logs.roles import RoleNotFoundError, Roles, assign_roles, looks_like_propensity
from dropac.data.logs.sources import TableSource, open_table
from dropac.data.logs.table import Selection, Table
from dropac.data.logs.times import NAME_OF_A_CLOCK
from dropac.errors import InputError
from dropac.inference.dates import DateOrder
from dropac.inference.fields import LogSchema

_MOST_UNUSED_COLUMNS_KEPT = 20
_SAMPLE_ROWS = 2000
_NAME_OF_A_TIME = re.compile(
    r"t|ts|date|datetime|(event_)?time(_?stamp)?|created_at|sequence_number|(time_?)?step(_?(id|idx|index|num|number))?"
)
_NAME_OF_AN_EPISODE = re.compile(
    r"(episode|ep|trajectory|traj|rollout|run|game|mdp|session|user|customer|patient|subject|(icu_?)?stay)"
    r"(_?(id|idx|index|num|number))?"
)
_NEW_ROWS = "Rows with no outcome yet need no log: give them to policy.predict, or to dropac.onnx_inputs."

LogSource = TableSource | Log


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
    propensity: float | str | None = None,
    cluster: str | None = None,
    cost: str | None = None,
    action_cost: Mapping[Any, float] | None = None,
    available: str | Sequence[str] | None = None,
    dates: DateOrder | None = None,
    sheet: str | None = None,
    like: Remembering | None = None,
) -> Log:
    """Reads a log with one row for each step.

    Args:
        source: A CSV, Excel, Parquet, JSON Lines, .npz or HDF5 file; a Minari dataset, its folder or its id;
            a mapping of arrays; a data frame; or a `Log`, which is returned as it is. A list of sources, a folder
            of files or a pattern such as "logs/*.csv" is read as one log.
        columns: The log's own names for the standard columns, as in `{"reward": "click"}`. An empty name leaves
            a column unread.
        obs: Names or patterns of the observation columns, if they are not `obs_0`, `obs_1` and so on.
        categorical: Names or patterns of columns whose numbers are categories.
        one_step: Whether each row is an episode of its own.
        ends: How episodes with no flag ended: the task ended them, or a time limit cut them.
        time_limit: Episodes of this many steps with no flag reached a time limit. A long recording is cut into
            episodes of this many steps.
        actions: The kind of action, where the values would suggest the other kind.
        decimal: The decimal mark of a CSV file whose numbers leave it open.
        encoding: The encoding of a text file that is not UTF-8, such as "cp1252" or "utf-16".
        late_rewards: Whether an empty reward cell means that nothing was paid at that step.
        propensity: In a trial, the chance of each action, or "uniform" for equal chances of the open actions.
        cluster: The column, such as a patient's id, whose equal values are held out and resampled together.
        cost: A column to subtract from the reward. If the log has no reward, the cost is minimised.
        action_cost: The cost of each action by its label, to subtract from the reward. Other actions are free.
        available: Names or patterns of the columns that say which discrete actions were open in each row.
        dates: Whether 01/02/2024 is "day-first" or "month-first", where no other date shows it.
        sheet: The sheet of a workbook, if several could be the log.
        like: A policy or an agent that was trained on a log. Options that are not given here are that log's.

    Returns:
        The log, sorted by episode and step. Its `notes` list the unused columns and whatever was assumed.

    Raises:
        InputError: The log cannot be read, or is ambiguous. The message gives the row, the column and the remedy.
    """
    options = ReadOptions.of(
        columns=columns,
        obs=obs,
        categorical=categorical,
        one_step=one_step,
        ends=ends,
        time_limit=time_limit,
        actions=actions,
        decimal=decimal,
        encoding=encoding,
        late_rewards=late_rewards,
        propensity=propensity,
        cluster=cluster,
        cost=cost,
        action_cost=action_cost,
        available=available,
        dates=dates,
        sheet=sheet,
    )
    if isinstance(source, Log):
        if options != ReadOptions(late_rewards=late_rewards):
            raise InputError("This log has been read already. Give the options with its file, frame or arrays.")
        return source
    schema = schema_of(like)
    with open_table(source, with_remembered(options, schema).options) as table:
        options, remembered = with_remembered(options, schema, table.names)
        if remembered:
            table.notes.add(f"Read as the policy's own log was: {as_flags(remembered)}")
        try:
            log = _assemble(source, table, options)
            if schema is None:
                return log
            doubts = interval_doubts(log.schema, schema)
            return replace(log.with_categories_of(schema), notes=log.notes + doubts, doubts=log.doubts + doubts)
        except RoleNotFoundError as error:
            if schema is not None and set(options.outcome_names).isdisjoint(table.names):
                error = RoleNotFoundError(f"{error} {_NEW_ROWS}")
            raise with_proposal(error, table, options) from None
        except InputError as error:
            if remembered:
                raise InputError(f"{error} The policy remembers these options: {as_flags(remembered)}") from error
            raise


def _assemble(source: TableSource, table: Table, options: ReadOptions) -> Log:
    roles = assign_roles(table.names, options, table.declared.index_columns)
    spare = _spare_columns(table.names, roles)
    rows = table.load(roles.used, spare)
    if rows == 0:
        raise InputError("The log has no rows. Give one with a row for each step.")
    if not options.one_step and (found := _recording_columns(table, roles, spare, options)):
        options = replace(options, columns={**options.columns, **found})
        roles = assign_roles(table.names, options, table.declared.index_columns)
    roles = _without_blank_propensities(table, roles)
    spare = [name for name in spare if name not in roles.used]
    filled = filled_rows(table, roles, options) if "time" in roles.single else None
    log = _log_of(table if filled is None else Selection(table, filled, rows), roles, spare, options)
    source_rows = log.source_rows if filled is None else filled[log.source_rows]
    return replace(log, source_rows=source_rows, source=source_of(source, table, roles, options))


def _recording_columns(table: Table, roles: Roles, spare: list[str], options: ReadOptions) -> dict[str, str]:
    # A date among the observations, such as a customer's first day, is the log's time only if it is named like one.
    observed = [name for name in roles.observations.values() if name in roles.swept_up or _says_when_or_who(name)]
    named = [roles.single[role] for role in ("episode", "order", "time") if role in roles.single]
    columns = _readable(table, list(dict.fromkeys([*named, *spare, *observed])), table.length(roles.outcome))
    return recording_columns(columns, roles.single, options)


def _says_when_or_who(name: str) -> bool:
    return bool(NAME_OF_A_CLOCK.fullmatch(name) or NAME_OF_A_UNIT.fullmatch(name))


def _episodes(table: Table, roles: Roles, spare: list[str], options: ReadOptions) -> Episodes:
    rows = table.length(roles.outcome)
    if "time" in roles.single:
        return cut_recording(table, roles, _readable(table, [*spare, *roles.observations.values()], rows), options)
    # End flags stay out, because the earlier of two exports may flag the row at which it stopped.
    contents = [*roles.observations.values(), *roles.actions.values(), roles.outcome]
    return find_episodes(table, rows, roles.single, contents, options)


def _log_of(table: Table, roles: Roles, spare: list[str], options: ReadOptions) -> Log:
    rows = table.length(roles.outcome)
    rewards = read_rewards(table, roles, options)
    actions = read_actions(table, roles, options)
    rewards, costs = less_costs(rewards, table, roles, actions, options)
    log_propensities = read_log_propensities(table, roles.single, actions, options)
    episodes = _episodes(table, roles, spare, options)
    clusters = read_clusters(table, roles, episodes)
    available = read_available(table, roles, actions)
    if options.propensity is not None:
        log_propensities = stated_log_propensities(options.propensity, actions, available, clusters, table.notes)
    observations = read_observations(table, roles, episodes, options)
    _check_overlooked(table, roles, [*spare, *sorted(roles.swept_up)], episodes, options)
    _note_unused(table, roles, options)
    order = episodes.order
    # Varying propensities already say what drove the actions.
    needs_unused = log_propensities is None or np.ptp(log_propensities) < 1e-6
    optional = {"log_propensities": log_propensities, "clusters": clusters, "available": available, "costs": costs}
    by_row: dict[str, Any] = {name: None if cells is None else cells[order] for name, cells in optional.items()}
    reading = reading_of(options, roles, observations.columns, episodes.recording)
    return Log(
        values=observations.current,
        actions=actions.values[order],
        rewards=rewards[order],
        terminated=episodes.on_last_rows(episodes.terminated),
        truncated=episodes.on_last_rows(~episodes.terminated),
        next_values=observations.following,
        has_next=observations.has_next,
        starts=episodes.starts,
        episode_ids=episodes.ids,
        schema=LogSchema(observations.columns, actions.columns, actions.labels, reading),
        action_bounds=actions.bounds,
        notes=tuple(table.notes.sentences),
        doubts=tuple(table.notes.doubts),
        unfinished=episodes.unfinished if episodes.unfinished.any() else None,
        unused={name: values[order] for name, values in _unused_values(table, spare, rows)} if needs_unused else {},
        source_rows=order,
        times=episodes.recording.times if episodes.recording else None,
        **by_row,
    )


def _check_overlooked(table: Table, roles: Roles, names: list[str], episodes: Episodes, options: ReadOptions) -> None:
    rows = table.length(roles.outcome)
    if not options.one_step and "episode" not in {*roles.single, *options.columns}:
        _check_unused_ids(table, names, rows, episodes)
    if options.one_step or roles.single.keys() & {"step", "time"}:
        return
    if "order" not in options.columns:
        _check_unused_times(table, names, rows, episodes, options.dates)
    marks_episodes = "episode" in roles.single and roles.single.keys() & FLAG_ROLES
    if "time" not in options.columns and not marks_episodes:
        clocks = filter(NAME_OF_A_CLOCK.fullmatch, [*names, roles.single.get("order", "")])
        check_unused_clock(table, list(_readable(table, list(clocks), rows)), episodes, options)


def _without_blank_propensities(table: Table, roles: Roles) -> Roles:
    """Propensities are optional, so a column of them that was never filled in is merely unused."""
    blank = [role for role in PROPENSITY_ROLES if role in roles.single and table[roles.single[role]].is_blank()]
    return replace(roles, single={role: name for role, name in roles.single.items() if role not in blank})


def _spare_columns(names: list[str], roles: Roles) -> list[str]:
    """Returns a few unused columns to look at: possible episode ids and times first, and parts of arrays last."""

    def rank(name: str) -> tuple[bool, bool]:
        is_likely = _NAME_OF_AN_EPISODE.fullmatch(name) or _NAME_OF_A_TIME.fullmatch(name) or _says_when_or_who(name)
        return not is_likely, name[-1:].isdecimal()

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


def _check_unused_times(table: Table, names: list[str], rows: int, episodes: Episodes, dates: DateOrder | None) -> None:
    """Doubts the order of the rows if a column that is named like a time runs backwards within episodes."""
    # Parsing times is slow, and rows that are out of order show among the first ones too.
    first = episodes.order[:_SAMPLE_ROWS]
    orders = [dates] if dates else get_args(DateOrder)
    continues = ~np.isin(np.arange(len(first) - 1), episodes.last_rows)
    for cells in _readable(table, list(filter(_NAME_OF_A_TIME.fullmatch, names)), rows):
        sample = cells.sample(first)
        backwards = min((continues & (np.diff(sample.times(order)) < 0)).sum() for order in orders)
        if backwards > TOLERATED_SHARE * continues.sum():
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
