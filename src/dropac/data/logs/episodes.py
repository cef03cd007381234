"""Puts a table's rows in order, finds where its episodes end, and decides how each one ended."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import all_exact_integers, finite_numbers, flags, sorted_text
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.table import Table
from dropac.errors import InputError

Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Episodes:
    order: Indices
    """The table's row for each row of the log."""
    starts: Indices
    ids: NDArray[Any]
    terminated: Mask
    """One for each episode; the others were truncated."""
    notes: tuple[str, ...] = ()

    @property
    def last_rows(self) -> Indices:
        return self.starts[1:] - 1

    def on_last_rows(self, marks: Mask) -> Mask:
        rows = np.zeros(len(self.order), bool)
        rows[self.last_rows] = marks
        return rows


def find_episodes(table: Table, rows: int, columns: dict[str, str], options: ReadOptions) -> Episodes:
    if options.one_step:
        each = np.arange(rows)
        return Episodes(each, np.arange(rows + 1), each, np.full(rows, options.ends != "truncated"))
    ids, codes = _episode_codes(table, columns["episode"]) if "episode" in columns else (None, None)
    times = _times(table, columns)
    order = _order(rows, codes, times, "step" in columns)
    marks: dict[str, Mask] = {
        role: flags(table, columns[role])[order] for role in ("terminated", "truncated", "done") if role in columns
    }
    if codes is not None:
        last = np.append(np.diff(codes[order]) != 0, True)
    else:
        last = _ends_without_ids(rows, marks, times if "step" in columns else None, options.time_limit)
    for role, marked in marks.items():
        remedy = "Its episode goes on after it. Check this flag and the episode and step columns."
        _refuse(table, columns[role], order[marked & ~last], remedy)
    starts = np.concatenate([[0], np.flatnonzero(last) + 1])
    notes = () if times is None else _check_times(table, columns, times[order], order, last)
    _check_lengths(table, order, starts, options.time_limit)
    terminated, how = _endings({role: marked[last] for role, marked in marks.items()}, np.diff(starts), options)
    return Episodes(order, starts, np.arange(len(starts) - 1) if ids is None else ids, terminated, notes + how)


def _episode_codes(table: Table, name: str) -> tuple[NDArray[Any], Indices]:
    numbers = table.numbers(name)
    if all_exact_integers(numbers):
        return np.unique(numbers.astype(np.int64), return_inverse=True)
    text = sorted_text(table, name)
    return np.array(text.labels, dtype=object), text.codes


def _times(table: Table, columns: dict[str, str]) -> NDArray[np.float64] | None:
    """What sorts an episode's rows: its steps, or else any rising number or time."""
    if "step" in columns:
        return finite_numbers(table, columns["step"])
    if "order" not in columns:
        return None
    name = columns["order"]
    if np.isfinite(table.numbers(name)).any():
        return finite_numbers(table, name)
    text = table.text(name)
    seconds = np.array([_seconds(label) for label in text.labels])[text.codes]
    table.refuse(name, np.isnan(seconds), "It must be a number, or a time such as 2024-01-31 09:30:00.")
    return seconds


def _seconds(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _order(rows: int, codes: Indices | None, times: NDArray[np.float64] | None, are_steps: bool) -> Indices:
    # Steps start again in each episode, so they cannot sort rows whose episodes are unknown.
    keys = [key for key in (None if codes is None and are_steps else times, codes) if key is not None]
    return np.lexsort(keys) if keys else np.arange(rows)


def _ends_without_ids(
    rows: int, marks: dict[str, Mask], steps: NDArray[np.float64] | None, time_limit: int | None
) -> Mask:
    if not marks and steps is None and time_limit is None:
        raise InputError(
            "The log has no episode column and no flags, so its episodes cannot be told apart. Give "
            "--one-step if each row is a decision of its own, --time-limit N if every episode has N "
            "rows, or --column episode=NAME."
        )
    last = np.zeros(rows, bool)
    last[-1] = True
    for marked in marks.values():
        last |= marked
    if steps is not None:
        last[:-1] |= steps[1:] == steps.min()
    if time_limit is not None and (steps is None or not (steps[1:] == steps.min()).any()):
        begins = np.maximum.accumulate(np.where(np.roll(last, 1), np.arange(rows), 0))
        last |= (np.arange(rows) - begins + 1) % time_limit == 0
    return last


def _check_times(
    table: Table, columns: dict[str, str], times: NDArray[np.float64], order: Indices, last: Mask
) -> tuple[str, ...]:
    name = columns.get("step") or columns["order"]
    gaps = np.where(last[:-1], 1, np.diff(times))
    _refuse(table, name, order[1:][gaps == 0], "Its episode has another such row. Remove the repeat.")
    if "step" not in columns:
        return ()
    remedy = (
        "The step before it is missing. Add that row; shuffled rows need an episode column. If this "
        f"column only puts rows in order, as a time does, give --column order={name}."
    )
    _refuse(table, name, order[1:][gaps != 1], remedy)
    first = times[np.roll(last, 1)]
    late = int((first != first.min()).sum())
    if late == 0 or (np.diff(times) == 1).all():
        return ()
    return (f"Episodes that begin after step {first.min():.0f}, and may lack their first rows: {late:,}.",)


def _check_lengths(table: Table, order: Indices, starts: Indices, time_limit: int | None) -> None:
    if time_limit is not None and (too_long := np.diff(starts) > time_limit).any():
        place = table.place(int(order[starts[too_long.argmax()] + time_limit]))
        raise InputError(f"{place} is past --time-limit {time_limit} in its episode. Give the true limit.")


def _endings(marks: dict[str, Mask], lengths: Indices, options: ReadOptions) -> tuple[Mask, tuple[str, ...]]:
    """Whether each episode terminated. A flag decides; then the options; then which flag the log lacks."""
    none = np.zeros(len(lengths), bool)
    terminated = marks.get("terminated", none)
    unsaid = ~terminated & ~marks.get("truncated", none) & (lengths != options.time_limit)
    if options.ends is not None:
        return terminated | (unsaid & (options.ends == "terminated")), ()
    if not marks.keys() & {"terminated", "truncated"} and options.time_limit is None:
        raise InputError(
            "The log does not say how its episodes end. Give --ends terminated if the task ended them, "
            "--ends truncated if they were cut short, or --time-limit N if those of N steps were cut "
            "short; or name its flags, as in --column terminated=NAME."
        )
    ended = none if "terminated" in marks else unsaid & marks.get("done", ~none)
    unflagged = unsaid & ~marks.get("done", none) if marks else none
    kinds = {"terminated": unflagged & ended, "truncated": unflagged & ~ended}
    notes = tuple(
        f"Episodes with no flag on their last row, taken as {kind}: {marked.sum():,}."
        for kind, marked in kinds.items()
        if marked.any()
    )
    return np.logical_or(terminated, ended), notes


def _refuse(table: Table, name: str, bad_rows: Indices, remedy: str) -> None:
    if bad_rows.size:
        raise table.error(name, int(bad_rows[0]), remedy)
