"""Puts a table's rows in order, finds where its episodes end, and decides how each one ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import Cells, Indices, Mask, Numbers, all_exact_integers
from dropac.data.logs.options import FLAG_ROLES, ReadOptions
from dropac.data.logs.overlaps import Merged, Steps, merge_episodes, merge_rows, row_hashes
from dropac.data.logs.table import Notes, Table
from dropac.errors import InputError

Flags = dict[str, Mask]
"""Whichever of "terminated", "truncated" and "done" the log has."""

TOLERATED_SHARE = 0.01
"""Damage to a smaller share of a log gets a note, and is no doubt."""


class Recording(NamedTuple):
    """What is known of episodes that are the pieces of a recording."""

    times: Numbers
    """One for each row of the log."""
    goes_on: Mask
    """The episodes after whose last row the next one begins, with no gap."""
    length: int
    interval: float | None
    """In seconds, or None if the time's unit is not known."""


@dataclass(frozen=True)
class Episodes:
    order: Indices
    """The table's row for each row of the log."""
    starts: Indices
    ids: NDArray[Any]
    terminated: Mask
    unfinished: Mask
    """One of each for every episode. An episode that is neither reached a time limit."""
    recording: Recording | None = None

    @property
    def has_next_row(self) -> Mask:
        """Marks the log's rows whose next step is the row after them."""
        return ~self.on_last_rows(~self.recording.goes_on if self.recording else np.ones(len(self.ids), bool))

    @property
    def last_rows(self) -> Indices:
        return self.starts[1:] - 1

    def on_last_rows(self, marks: Mask) -> Mask:
        """Returns a mask of the log's rows that marks the last row of each marked episode."""
        rows = np.zeros(len(self.order), bool)
        rows[self.last_rows] = marks
        return rows

    def are_common(self, rows: Indices) -> bool:
        """Returns whether these rows of the log lie in enough of the episodes to change an estimate."""
        return len(np.unique(np.searchsorted(self.starts, rows, "right"))) > TOLERATED_SHARE * len(self.ids)


def find_episodes(
    table: Table, rows: int, columns: dict[str, str], contents: Sequence[str], options: ReadOptions
) -> Episodes:
    """Returns the episodes of a table.

    `columns` gives the table's name for each role that it has. Rows of two files are equal if their `contents` are.
    """
    if options.one_step:
        order = np.arange(rows) if table.files is None else merge_rows(table, row_hashes(table, contents), None).order
        each = np.arange(len(order) + 1)
        terminated = np.full(len(order), options.ends != "truncated")
        return Episodes(order, each, each[:-1], terminated, np.zeros(len(order), bool))
    ids, codes = id_codes(table[columns["episode"]]) if "episode" in columns else (None, None)
    clock = _Clock.of(table, columns, options)
    flags = {role: table[name].flags() for role, name in columns.items() if role in FLAG_ROLES}
    if table.files is None:
        order = _sorted_rows(rows, codes, clock)
        groups = np.zeros(rows, np.int64) if codes is None else codes[order]
    else:
        order, groups, ids = _merged_files(table, ids, codes, clock, flags, contents)
    if codes is None and clock is None:
        kept = _drop_rows_after_the_goal({role: marks[order] for role, marks in flags.items()}, len(order), table.notes)
        order, groups = order[kept], groups[kept]
    flags = {role: marks[order] for role, marks in flags.items()}
    last = stops = np.append(np.diff(groups) != 0, True)
    if codes is None:
        steps = clock.times[order] if clock and clock.counts_steps else None
        last = _ends_without_ids(stops, flags, steps, options.time_limit)
    for role, marks in flags.items():
        if (early := order[marks & ~last]).size:
            remedy = "Its episode goes on after it. Check this flag, the episode column and the order of the rows."
            raise table[columns[role]].error(int(early[0]), remedy)
    starts = np.concatenate([[0], np.flatnonzero(last) + 1])
    if clock:
        clock.check(order, last, table.notes)
    elif codes is None:
        _check_direction(flags, starts, table.notes)
    _check_lengths(table, order, starts, options.time_limit)
    flags = {role: marks[last] for role, marks in flags.items()}
    terminated, unfinished = _endings(flags, np.diff(starts), stops[last] & (codes is None), options, table.notes)
    return Episodes(order, starts, np.arange(len(starts) - 1) if ids is None else ids, terminated, unfinished)


@dataclass(frozen=True)
class _Clock:
    """The column that orders an episode's rows: its steps, or any rising number or time."""

    cells: Cells
    times: Numbers
    counts_steps: bool

    @classmethod
    def of(cls, table: Table, columns: dict[str, str], options: ReadOptions) -> "_Clock | None":
        name = columns.get("step") or columns.get("order")
        if name is None:
            return None
        cells = table[name]
        if np.isfinite(cells.numbers).any():
            return cls(cells, cells.finite_numbers(), "step" in columns)
        times = cells.times(options.dates)
        cells.refuse(np.isnan(times), "It must be a number, or a time such as 2024-01-31 09:30:00.")
        return cls(cells, times, counts_steps=False)

    def check(self, order: Indices, last: Mask, notes: Notes) -> None:
        """Raises if a step is repeated or missing, and notes episodes that begin late."""
        times = self.times[order]
        gaps = np.where(last[:-1], 1, np.diff(times))
        self._refuse(order[1:][gaps == 0], "Its episode has another such row. Remove the repeat.")
        if not self.counts_steps:
            return
        self._refuse(
            order[1:][gaps != 1],
            "The step before it is missing. Add that row; shuffled rows need an episode column. If this "
            f"column only puts rows in order, as a time does, give --column order={self.cells.name} step=.",
        )
        first = times[np.roll(last, 1)]
        late = first != first.min()
        if late.any() and (np.diff(times) != 1).any():
            notes.add(
                f"Episodes that begin after step {first.min():.0f}, and may lack their first rows: {late.sum():,}. "
                f"Leave them out, or give --column order={self.cells.name} step= if they are whole.",
                doubt=bool(late.mean() > TOLERATED_SHARE),
            )

    def _refuse(self, rows: Indices, remedy: str) -> None:
        if rows.size:
            raise self.cells.error(int(rows[0]), remedy)


def id_codes(cells: Cells) -> tuple[NDArray[Any], Indices]:
    """Returns the sorted ids, and each row's index into them."""
    if all_exact_integers(cells.numbers):
        ids, codes = np.unique(cells.numbers.astype(np.int64), return_inverse=True)
        if not cells.has_leading_zeros() or len(ids) == len(set(cells.text.labels)):
            return ids, codes
    text = cells.sorted_text()
    return np.array(text.labels, dtype=object), text.codes


def _sorted_rows(rows: int, codes: Indices | None, clock: _Clock | None) -> Indices:
    keys: list[NDArray[Any]] = []
    # Steps start again in each episode, so they cannot sort rows whose episodes are unknown.
    if clock and (codes is not None or not clock.counts_steps):
        keys.append(clock.times)
    if codes is not None:
        keys.append(codes)
    return np.lexsort(keys) if keys else np.arange(rows)


def _merged_files(
    table: Table,
    ids: NDArray[Any] | None,
    codes: Indices | None,
    clock: _Clock | None,
    flags: Flags,
    contents: Sequence[str],
) -> Merged:
    hashes = row_hashes(table, contents)
    if ids is None or codes is None:
        return merge_rows(table, hashes, clock.times if clock and not clock.counts_steps else None)
    ended = np.any(list(flags.values()), axis=0) if flags else None
    steps = Steps(clock.times if clock else None, bool(clock and clock.counts_steps), ended)
    return merge_episodes(table, ids, codes, hashes, steps)


def _drop_rows_after_the_goal(flags: Flags, rows: int, notes: Notes) -> Indices:
    """Returns the rows to keep where recording went on after an episode's end, as in D4RL's mazes.

    There the flag stays on until the time limit. That would mean a run of one-step episodes, the last of which also
    reached the time limit, in a log whose episodes otherwise take many steps.
    """
    every_row = np.arange(rows)
    if not flags.keys() >= {"terminated", "truncated"}:
        return every_row
    terminated = flags["terminated"]
    first = np.append(True, flags["truncated"][:-1])
    repeats = terminated & np.roll(terminated, 1) & ~first
    stays_on = (repeats & flags["truncated"]).any() and repeats.sum() > terminated.sum() / 2
    if not stays_on or terminated[first].mean() > 0.25:
        return every_row
    earlier_flags: Indices = np.cumsum(terminated) - terminated
    is_after = earlier_flags > np.maximum.accumulate(earlier_flags * first)
    notes.add(
        f"The terminated flag stays on until the time limit, so each episode ends at its first flag. Rows after that, "
        f"which are left out: {is_after.sum():,}. To keep them and ignore the flag, give --column terminated=."
    )
    return every_row[~is_after]


def _ends_without_ids(stops: Mask, flags: Flags, steps: Numbers | None, time_limit: int | None) -> Mask:
    """Returns the last rows. `stops` marks those after which a file ends, and no other is known to go on."""
    if not flags and steps is None and time_limit is None:
        raise InputError(
            "The log has no episode column and no flags, so its episodes cannot be told apart. Give "
            "--one-step if each row is a decision of its own, --time-limit N if every episode has N "
            "rows, --column time=NAME if it is one long recording, or --column episode=NAME."
        )
    restarts = stops[:-1] if steps is None else steps[1:] == steps.min()
    last = np.any([np.append(restarts, True), *flags.values()], axis=0)
    return cut_every(time_limit, last) if time_limit is not None and (steps is None or not restarts.any()) else last


def cut_every(length: int, last: Mask) -> Mask:
    """Returns the last rows, with more of them so that no episode is longer than `length`."""
    rows = np.arange(len(last))
    begins = np.maximum.accumulate(np.where(np.roll(last, 1), rows, 0))
    return last | ((rows - begins + 1) % length == 0)


def _check_direction(flags: Flags, starts: Indices, notes: Notes) -> None:
    """Read backwards, a log begins with a flag and ends without one, though it has no other one-step episode."""
    lengths = np.diff(starts)
    is_open = flags and not any(marks[-1] for marks in flags.values())
    if is_open and len(lengths) > 5 and lengths[0] == 1 and lengths[1:-1].min() > 1:
        notes.add(
            "The first row has an end flag and the last has none, so the rows may be newest first. Put them in order, "
            "or give --column order=NAME; if they are in order, remove the first row.",
            doubt=True,
        )


def _check_lengths(table: Table, order: Indices, starts: Indices, time_limit: int | None) -> None:
    if time_limit is not None and (too_long := np.diff(starts) > time_limit).any():
        place = table.place(int(order[starts[too_long.argmax()] + time_limit]))
        raise InputError(f"{place} is past --time-limit {time_limit} in its episode. Give the true limit.")


def _endings(flags: Flags, lengths: Indices, at_stop: Mask, options: ReadOptions, notes: Notes) -> tuple[Mask, Mask]:
    """Returns which episodes terminated and which are unfinished.

    A flag decides first, then the options, and then which kind of flag the log lacks. In a log with no ids,
    `at_stop` marks the episodes with which a file ends.
    """
    if not flags.keys() & {"terminated", "truncated"} and options.ends is None and options.time_limit is None:
        raise InputError(
            "The log does not say how its episodes end. Give --ends terminated if the task ended them, "
            "--ends truncated if a time limit cut them, or --time-limit N if it cut those of N steps; "
            "or name its flags, as in --column terminated=NAME. If they are long recordings, give --column time=NAME."
        )
    none = np.zeros(len(lengths), bool)
    terminated = flags.get("terminated", none)
    unexplained = ~terminated & ~flags.get("truncated", none)
    unexplained &= lengths != (options.time_limit or _evident_time_limit(flags, lengths, options, notes))
    unfinished = unexplained & _may_be_unfinished(flags, unexplained, at_stop, options)
    if options.ends == "terminated" or (options.ends is None and "terminated" not in flags):
        terminated = terminated | (unexplained & ~unfinished)
        if options.ends is None and flags.keys() == {"truncated"} and terminated.any():
            notes.add(f"Episodes with no flag on their last row, taken as terminated: {terminated.sum():,}.")
    if unfinished.any():
        remedy = "--column done= and --ends" if "done" in flags else "--ends or --time-limit"
        notes.add(
            f"Episodes that neither terminated nor reached a time limit, taken as unfinished: {unfinished.sum():,}. "
            f"If they are whole, say how they ended with {remedy}."
        )
    return terminated, unfinished


def _evident_time_limit(flags: Flags, lengths: Indices, options: ReadOptions, notes: Notes) -> int | None:
    """Returns the longest length if several episodes stop there, in a log that has no flag for a time limit."""
    if flags.keys() != {"terminated"} or options.ends is not None:
        return None
    at_limit = ~flags["terminated"] & (lengths == lengths.max())
    if at_limit.sum() < min(2, len(lengths)):
        return None
    notes.add(f"Episodes of {lengths.max():,} steps with no flag, taken as truncated: {at_limit.sum():,}.")
    return int(lengths.max())


def _may_be_unfinished(flags: Flags, unexplained: Mask, at_stop: Mask, options: ReadOptions) -> Mask | bool:
    """Returns whether an episode that no flag or time limit explains was cut short by the export."""
    if "done" in flags:
        return ~flags["done"]
    if options.ends is not None:
        return options.ends == "truncated" and options.time_limit is not None
    # If only the last episode of one long recording is unexplained, the recording stopped there.
    return "terminated" in flags or not (unexplained & ~at_stop).any()
