"""Cuts a long recording into episodes: at its gaps, and then into pieces of one length.

Evaluation compares sums of rewards, so its episodes need one length. The shorter piece before a gap is unfinished.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import Cells, Indices, Mask, Numbers
from dropac.data.logs.episodes import Episodes, Recording, cut_every, id_codes
from dropac.data.logs.joined import FILE_COLUMN
from dropac.data.logs.options import FLAG_ROLES, ReadOptions, listed
from dropac.data.logs.overlaps import row_hashes
from dropac.data.logs.roles import Roles
from dropac.data.logs.table import Table
from dropac.data.logs.times import JITTER, Times, are_usual, is_regular, time_columns, usual_interval
from dropac.errors import InputError

NAME_OF_A_UNIT = re.compile(
    r"(unit|machine|line|device|asset|equipment|plant|site|station|reactor|tank|turbine|building|vehicle|robot)"
    r"(_?(id|name|no|number))?"
)
_PIECE_LENGTHS = (20, 50, 100, 200)
_WANTED_PIECES = 1000
"""Training leaves a tenth of them for evaluation, which needs 30 after weighting."""
_FEWEST_ROWS_OF_A_UNIT = 200
"""With fewer rows, an id more likely names an episode, which may have terminated."""
_MOST_CLASHES = 0.1
_HOUR = 3600


def recording_columns(candidates: Iterable[Cells], single: dict[str, str], options: ReadOptions) -> dict[str, str]:
    """Returns the roles of a recording's time and unit that the options leave open, or nothing if it is no recording.

    A log that says anything about its episodes' ends is a recording only if the user names its time.
    """
    says_more = single.keys() & {"step", *FLAG_ROLES} or options.time_limit or options.ends == "terminated"
    if options.one_step or ("time" not in single and (says_more or "time" in options.columns)):
        return {}
    columns = list(candidates)
    if "time" in single:
        found = time_columns([cells for cells in columns if cells.name == single["time"] or _holds_days(cells)])
        found = found if found.get("time") == single["time"] and "date" not in options.columns else {}
    else:
        found = time_columns([cells for cells in columns if cells.name == single.get("order", cells.name)])
        if not found or ("episode" in single and (options.ends or not _are_units(columns, single["episode"], found))):
            return {}
    if "episode" not in {*single, *options.columns}:
        units = [cells.name for cells in columns if NAME_OF_A_UNIT.fullmatch(cells.name) and _may_name_units(cells)]
        found |= {"episode": units[0]} if len(units) == 1 else {}
    return found


def _holds_days(cells: Cells) -> bool:
    return cells.sample(slice(100)).holds_dates()


def _are_units(columns: Sequence[Cells], name: str, found: dict[str, str]) -> bool:
    by_name = {cells.name: cells for cells in columns}
    # A simulator's clock starts at 0 in each episode.
    is_elapsed = np.nanmin(by_name[found["time"]].numbers, initial=np.inf) < 1e4
    is_long = len(by_name[name].values) >= _FEWEST_ROWS_OF_A_UNIT * len(by_name[name].text.labels)
    return bool(NAME_OF_A_UNIT.fullmatch(name) or (is_long and not is_elapsed))


def _may_name_units(cells: Cells) -> bool:
    numbers = cells.numbers_or_gaps
    are_labels = np.isinf(numbers).any() or (numbers == np.rint(numbers)).all()
    return bool(are_labels and 1 < len(cells.text.labels) <= len(numbers) / 5)


def filled_rows(table: Table, roles: Roles, options: ReadOptions) -> Indices | None:
    """Returns the rows that have an action and a reward, or None if all do. A logger that is off may write the rest."""
    names = [*roles.actions.values(), *([] if options.late_rewards else [roles.outcome])]
    is_blank = np.any([_are_blank(table[name]) for name in names], axis=0)
    if not is_blank.any() or is_blank.mean() > 0.5:
        return None
    table.notes.add(
        f"Rows with no action or no reward, which count as gaps: {is_blank.sum():,}. "
        f"{table.place(int(is_blank.argmax()))} is the first."
    )
    return np.flatnonzero(~is_blank)


def _are_blank(cells: Cells) -> Mask:
    # Among words, "none" is an action like any other.
    return np.isnan(cells.numbers if np.isinf(cells.numbers_or_gaps).any() else cells.numbers_or_gaps)


@dataclass(frozen=True)
class _Timeline:
    """Rows sorted by unit and time."""

    order: Indices
    units: Indices
    seconds: Numbers

    @classmethod
    def of(cls, units: Indices, seconds: Numbers) -> "_Timeline":
        order = np.lexsort((seconds, units))
        return cls(order, units[order], seconds[order])

    @property
    def steps(self) -> Numbers:
        """The time from each row to the next, which is NaN on a unit's last row."""
        return np.append(np.where(np.diff(self.units) == 0, np.diff(self.seconds), np.nan), np.nan)

    @property
    def is_regular(self) -> bool:
        return is_regular(self.steps[~np.isnan(self.steps)])

    def without(self, rows: Mask) -> "_Timeline":
        return _Timeline(self.order[~rows], self.units[~rows], self.seconds[~rows])


def cut_recording(table: Table, roles: Roles, others: Iterable[Cells], options: ReadOptions) -> Episodes:
    """Returns the pieces of a recording. `others` are columns that an error may propose as the unit."""
    columns = roles.single
    times = Times.of(table, columns, options.dates)
    ids, units = id_codes(table[columns["episode"]]) if "episode" in columns else (None, None)
    if ids is not None and ids.dtype == object:
        # Raises for a unit that is spelled in two ways.
        table[columns["episode"]].categories()
    line = _Timeline.of(np.zeros(len(times.seconds), np.int64) if units is None else units, times.seconds)
    line = _without_repeats(table, roles, line)
    interval = usual_interval(line.steps)
    is_close = line.steps <= (1 - JITTER) * interval
    clashes = is_close | np.roll(is_close, 1)
    if _are_too_many(clashes, line, times, interval) or not line.without(clashes).is_regular:
        raise _not_a_recording(table, times, line, others)
    if clashes.any():
        table.notes.add(
            f"Rows that differ but have about the same time, as when clocks go back, are left out: {clashes.sum():,}. "
            f"{table.place(int(line.order[clashes][0]))} is the first."
        )
    line = line.without(clashes)
    # A row that was left out may have stood between two that seem to be one step apart.
    is_skipped = np.roll(clashes, -1)[~clashes]
    terminated, flagged = (marks[line.order] for marks in _flags(table, columns, options))
    is_gap = ~np.isnan(line.steps) & (~are_usual(line.steps, interval) | is_skipped) & ~flagged
    stops = np.isnan(line.steps) | is_gap | flagged
    length = options.time_limit or _piece_length(stops)
    clusters = id_codes(table[columns["cluster"]])[1][line.order] if "cluster" in columns else line.units
    last = cut_every(length, stops | (np.diff(clusters, append=-1) != 0))
    starts = np.concatenate([[0], np.flatnonzero(last) + 1])
    unfinished = (np.diff(starts) < length) & ~terminated[last]
    of_units = f" of {len(ids):,} units in {columns['episode']!r} ({listed(map(str, ids))})" if ids is not None else ""
    gaps = "It has no gaps."
    if is_gap.any():
        longest = times.duration_in_words(line.steps[is_gap].max())
        gaps = f"Gaps, which no transition crosses: {is_gap.sum():,} (the longest is {longest})."
    table.notes.add(
        f"The log is read as a recording{of_units}, with its time in {columns['time']!r} and a row every "
        f"{times.duration_in_words(interval)}. {gaps}"
    )
    table.notes.add(
        f"It is cut into {len(starts) - 1:,} episodes of {length:,} steps, so a value is that of so many steps. "
        f"Shorter ones, which count as unfinished: {unfinished.sum():,}. For another length, give "
        f"--column time={columns['time']} --time-limit N."
    )
    names = _piece_ids(times, line.order[starts[:-1]], None if ids is None else ids[line.units[starts[:-1]]])
    recording = Recording(line.seconds, ~stops[last], length, interval if times.are_dates else None)
    return Episodes(line.order, starts, names, terminated[last], unfinished, recording)


def _without_repeats(table: Table, roles: Roles, line: _Timeline) -> _Timeline:
    """Keeps one of the rows that have the same unit, time, observation and action: the last, which may be corrected."""
    # Formats keep different parts of a second.
    is_tied = line.steps <= min(1.001e-3, 0.01 * np.quantile(np.nan_to_num(line.steps), 0.95))
    tied = np.flatnonzero(is_tied | np.roll(is_tied, 1))
    if not tied.size:
        return line
    names = {*roles.observations.values(), *roles.actions.values()} - {roles.single["time"]}
    hashes = row_hashes(table, names, line.order[tied])
    moments = np.cumsum(~np.roll(is_tied, 1))[tied]
    by_contents = np.lexsort((line.order[tied], hashes, moments))
    is_repeat = np.zeros(len(line.order), bool)
    is_repeat[tied[by_contents[:-1]]] = (np.diff(moments[by_contents]) == 0) & (np.diff(hashes[by_contents]) == 0)
    if is_repeat.any():
        table.notes.add(f"Rows that repeat another, and count once: {is_repeat.sum():,}.")
    return line.without(is_repeat)


def _are_too_many(clashes: Mask, line: _Timeline, times: Times, interval: float) -> bool:
    if clashes.mean() <= _MOST_CLASHES or clashes.sum() <= 2 < len(clashes) / 2:
        return False
    is_one_hour = times.are_dates and abs(np.ptp(line.seconds[clashes]) + interval - _HOUR) <= interval
    return not is_one_hour or bool(clashes.mean() > 0.9)


def _not_a_recording(table: Table, times: Times, line: _Timeline, others: Iterable[Cells]) -> InputError:
    def separates(units: Indices) -> bool:
        apart = _Timeline.of(units[line.order], line.seconds)
        return (
            apart.is_regular and (apart.steps <= (1 - JITTER) * usual_interval(apart.steps)).mean() < _MOST_CLASHES / 2
        )

    candidates = {cells.name: cells.text.codes for cells in others if _may_name_units(cells)}
    candidates |= {} if table.files is None else {FILE_COLUMN: table.files}
    by_size = sorted(candidates, key=lambda name: candidates[name].max())
    unit = next((name for name in by_size if separates(candidates[name])), "NAME")
    name = times.cells.name
    fault = f"The rows are not evenly spaced in {name!r}"
    if (same := np.flatnonzero(line.steps == 0)).size:
        first, second = (table.place(int(row)) for row in line.order[same[0] : same[0] + 2])
        fault = f"{first} and r{second[1:]} differ but have the same {name!r}, as do {same.size - 1:,} more pairs"
    return InputError(
        f"{fault}, so the log is not one recording and its episodes cannot be told apart. If it holds several "
        f"units, give --column episode={unit}. If each row is a decision of its own, give --one-step. Otherwise "
        f"resample it to one interval, or give --column time= order={name} with --time-limit or --ends."
    )


def is_recording(table: Table, columns: dict[str, str], options: ReadOptions) -> bool:
    """Returns whether the times in these columns are evenly spaced, and mostly distinct within each unit."""
    with suppress(InputError):
        seconds = Times.of(table, columns, options.dates).seconds
        units = id_codes(table[columns["episode"]])[1] if "episode" in columns else np.zeros(len(seconds), np.int64)
        line = _Timeline.of(units, seconds)
        return line.is_regular and bool((line.steps == 0).mean() < 0.5)
    return False


def _flags(table: Table, columns: dict[str, str], options: ReadOptions) -> tuple[Mask, Mask]:
    """Returns the rows that terminated, and those that have any end flag."""
    flags = {role: table[name].flags() for role, name in columns.items() if role in FLAG_ROLES}
    if "done" in flags and len(flags) == 1 and options.ends is None:
        raise InputError(f"The log does not say what {columns['done']!r} means. Give --ends terminated or truncated.")
    if options.ends == "terminated" and "done" not in flags:
        raise InputError("A recording does not terminate where it stops. Leave out --ends, or give --column time=.")
    none = np.zeros(table.length(columns["time"]), bool)
    done_terminates = options.ends == "terminated" or (options.ends is None and "terminated" not in flags)
    by_done = flags.get("done", none) & ~flags.get("truncated", none) & done_terminates
    return flags.get("terminated", none) | by_done, np.any([none, *flags.values()], axis=0)


def _piece_length(stops: Mask) -> int:
    """Returns the longest length that gives enough pieces, and that half of the rows' stretches reach."""
    stretches = np.diff(np.flatnonzero(stops), prepend=-1)
    typical = int(np.quantile(np.repeat(stretches, stretches), 0.5, method="lower"))
    fitting = [each for each in _PIECE_LENGTHS if each * _WANTED_PIECES <= 1.25 * len(stops) and each <= typical]
    return max(fitting, default=min(_PIECE_LENGTHS[0], typical))


def _piece_ids(times: Times, first_rows: Indices, units: NDArray[Any] | None) -> NDArray[Any]:
    """Returns each piece's unit and first time, which stay the same when the recording grows."""
    moments = times.in_words(first_rows)
    if units is not None:
        moments = [f"{unit} {moment}" for unit, moment in zip(units, moments, strict=True)]
    return np.array(moments, object)


def check_unused_clock(table: Table, columns: Sequence[Cells], episodes: Episodes, options: ReadOptions) -> None:
    """Doubts episodes that run across the gaps of an otherwise even clock."""
    with suppress(InputError):
        if not (found := time_columns(columns)):
            return
        steps = np.delete(
            np.diff(Times.of(table, found, options.dates).seconds[episodes.order]), episodes.last_rows[:-1]
        )
        if is_regular(steps) and (gaps := (steps >= (1 + JITTER) * usual_interval(steps)).sum()):
            table.notes.add(
                f"Gaps in column {found['time']!r} that lie within episodes: {gaps:,}. Give --column "
                f"time={found['time']} to cut the log there, or --column time= if a step may take that long.",
                doubt=True,
            )
