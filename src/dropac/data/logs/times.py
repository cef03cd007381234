"""Finds a recording's time column, reads it as seconds, and tells its usual interval."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dropac.data.logs.cells import Cells, Indices, Mask, Numbers
from dropac.data.logs.table import Table
from dropac.inference.dates import DateOrder, evident_order

NAME_OF_A_CLOCK = re.compile(
    r"((event|sample|local|utc|unix|epoch|log)?_?(time|time_?stamp|date[_/]?time)|_?ts|unix|date)"
    r"(_?[(\[]?(utc|local|s|sec|seconds|ms|us|ns|min|h|unix|epoch)[)\]]?)?"
)
JITTER = 0.5
"""A step may differ from the usual interval by this share of it. A missing row makes it differ by more."""
_REGULAR_SHARE = 0.7
"""Of events that come at random times, about 35% follow each other at the usual interval."""
_EPOCH_SECONDS = (3e8, 5e9)
"""1979 to 2128."""
_TIME_OF_DAY = r"^\s*\d\d?:\d\d"
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3))


@dataclass(frozen=True)
class Times:
    """When each row of a table was recorded."""

    cells: Cells
    seconds: Numbers
    are_dates: bool
    """If so, the seconds count from 1970. If not, they are the column's own numbers, in an unknown unit."""

    @classmethod
    def of(cls, table: Table, columns: dict[str, str], order: DateOrder | None) -> "Times":
        """Reads the column with the role "time", after that with the role "date" if there is one."""
        cells = table[columns["time"]]
        if "date" in columns:
            cells = _with_days(table[columns["date"]], cells)
        is_text = np.isinf(cells.numbers)
        seconds = _epoch_seconds(cells.numbers)
        are_dates = bool(is_text.mean() > 0.5 or np.isfinite(seconds).mean() > 0.5)
        if not are_dates:
            seconds = cells.numbers
        elif is_text.any():
            seconds = np.where(is_text, _date_seconds(cells, order), seconds)
        cells.refuse(~np.isfinite(seconds), "It must be a time, such as 2024-01-31 09:30:00 or seconds since 1970.")
        return cls(cells, seconds, are_dates)

    def duration_in_words(self, seconds: float) -> str:
        if not self.are_dates:
            return f"{seconds:.3g}"
        unit, size = next((pair for pair in _UNITS if seconds >= 0.995 * pair[1]), _UNITS[-1])
        return f"{round(seconds / size, 2):.3g} {unit}"

    def in_words(self, rows: Indices) -> list[str]:
        if not self.are_dates:
            return [f"{number:.15g}" for number in self.seconds[rows]]
        moments = np.rint(self.seconds[rows] * 1e6).astype("datetime64[us]")
        return [text.removesuffix(".000000") for text in np.datetime_as_string(moments).tolist()]


def time_columns(columns: Sequence[Cells]) -> dict[str, str]:
    """Returns the likeliest of these columns by role: a "time", and a "date" if that holds only times of day."""
    heads = [cells.sample(slice(100)) for cells in columns]
    named = [cells for cells in heads if NAME_OF_A_CLOCK.fullmatch(cells.name)]
    dated = [cells for cells in heads if cells.holds_dates()]
    of_day = [cells for cells in heads if cells.contains(_TIME_OF_DAY)]
    # A time in UTC has no change of the clocks.
    full = sorted((cells for cells in dated if cells.contains(":")), key=lambda each: "utc" not in each.name)
    if dated and of_day and not full:
        return {"time": of_day[0].name, "date": dated[0].name}
    numbers = [cells for cells in named if np.isfinite(cells.numbers).all()]
    found = [*(cells for cells in full if cells in named), *full, *numbers, *dated]
    return {"time": found[0].name} if found else {}


def usual_interval(steps: Numbers) -> float:
    """Returns the median of the times from one row to the next, leaving out repeats. NaN if there is none."""
    steps = steps[steps > 0]
    return float(np.quantile(steps, 0.5, method="lower")) if len(steps) else np.nan


def are_usual(steps: Numbers, interval: float) -> Mask:
    return np.abs(steps - interval) < JITTER * interval


def is_regular(steps: Numbers) -> bool:
    """Returns whether most of these times from one row to the next are about equal, apart from repeats."""
    steps = steps[steps != 0]
    return bool(len(steps) and are_usual(steps, usual_interval(steps)).mean() >= _REGULAR_SHARE)


def _epoch_seconds(numbers: Numbers) -> Numbers:
    """Returns seconds for counts of seconds, milliseconds, microseconds or nanoseconds since 1970, and else NaN."""
    low, high = _EPOCH_SECONDS
    scales = [1.0, 1e3, 1e6, 1e9]
    return numbers / np.select([(low * each < numbers) & (numbers < high * each) for each in scales], scales, np.nan)


def _date_seconds(cells: Cells, stated: DateOrder | None) -> Numbers:
    """Where no date shows whether its day or its month comes first, the order that leaves fewer gaps is right."""

    def gaps(seconds: Numbers) -> tuple[int, float]:
        steps = np.diff(np.unique(seconds[~np.isnan(seconds)]))
        return int((steps > (1 + JITTER) * usual_interval(steps)).sum()), float(steps.sum())

    if cells.sample(slice(100)).contains(r"^\s*\d{4}") and not cells.contains(r"^\D*\d\d?[-/.]"):
        return cells.seconds_of_dates(None)
    if order := stated or evident_order(cells.text.labels):
        return cells.seconds_of_dates(order)
    return min(map(cells.seconds_of_dates, get_args(DateOrder)), key=gaps)


def _with_days(days: Cells, times: Cells) -> Cells:
    # A spreadsheet or a data frame stores a day as its midnight.
    first = [re.sub(r"[T ]00:00:00(\.0+)?$", "", label) for label in days.text.labels]
    texts = pa.array(first).take(days.text.codes), pa.array(times.text.labels).take(times.text.codes)
    return replace(times, values=pa.chunked_array([pc.binary_join_element_wise(*texts, " ")]))
