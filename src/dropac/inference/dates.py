"""Reads dates in the spellings that people use, and turns them into the numbers that a model reads."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

DateOrder = Literal["day-first", "month-first"]
DatePart = Literal["day", "weekday", "month", "hour"]
DATE_PARTS: tuple[DatePart, ...] = get_args(DatePart)
Dates = NDArray[np.datetime64]

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(_MONTHS, 1) for length in (3, 4, 9)}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MICROSECONDS_A_DAY = 86_400_000_000
_NO_DATE = np.iinfo(np.int64).min
"""How NumPy stores NaT."""

_ZONE_HOURS = {
    **{"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3},
    **{"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7},
}
"""The zones of Europe and North America, by their English names."""

_ISO = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d\d:)")
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = (
    r"(?:(?:t|,? (?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
    rf" ?(?P<zone>{'|'.join(_ZONE_HOURS)})?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_SPELLINGS = [
    re.compile(_WEEKDAY + date + _TIME, re.IGNORECASE)
    for date in (
        # With a short year, only slashes or full pairs of digits tell a date from a version such as 1.2.10.
        rf"(?=\d\d?/|\d\d.\d\d.|\d\d?.\d\d?.\d{{4}})(?P<first>\d\d?)(?P<mark>[-/.])(?P<next>\d\d?)(?P=mark){_YEAR}",
        rf"(?P<year>\d{{4}})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark){_DAY}",
        rf"{_DAY}\.?[-/ ]?(?P<month>[a-z]{{3,9}})\.?,?[-/ ]?{_YEAR}",
        rf"(?P<month>[a-z]{{3,9}})\.?[-/ ]{_DAY},?[-/ ]{_YEAR}",
    )
]


def parse_dates(texts: Iterable[str], order: DateOrder) -> Dates:
    """Returns the times in UTC, with NaT for any text that is no date. `order` decides what 01/02/2024 means."""
    return np.fromiter((_microseconds(text, order) for text in texts), np.int64).view("datetime64[us]")


def evident_order(texts: Iterable[str]) -> DateOrder | None:
    """Returns the order that the first date such as 31/01/2024 proves, or None if there is no such date."""
    for match in filter(None, map(_SPELLINGS[0].fullmatch, texts)):
        if int(match["first"]) > 12:
            return "day-first"
        if int(match["next"]) > 12:
            return "month-first"
    return None


def depends_on_order(text: str) -> bool:
    """Returns whether the text is a date whose day and month could be swapped, as in 01/02/2024."""
    match = _SPELLINGS[0].fullmatch(text)
    return match is not None and int(match["first"]) != int(match["next"])


def date_numbers(dates: Dates, part: DatePart) -> NDArray[np.float64]:
    """Returns the days since 1970, the weekday (Monday is 1), the month or the hour. NaT gives NaN."""
    microseconds = dates.astype("datetime64[us]").astype(np.int64)
    numbers: NDArray[np.number]
    match part:
        case "day":
            numbers = microseconds / _MICROSECONDS_A_DAY
        case "weekday":
            # 1970 began on a Thursday.
            numbers = (microseconds // _MICROSECONDS_A_DAY + 3) % 7 + 1
        case "month":
            numbers = dates.astype("datetime64[M]").astype(np.int64) % 12 + 1
        case "hour":
            numbers = microseconds % _MICROSECONDS_A_DAY * 24 // _MICROSECONDS_A_DAY
    return np.where(np.isnat(dates), np.nan, numbers)


def dates_of_days(days: NDArray[np.floating]) -> Dates:
    """The inverse of `date_numbers` for the part "day"."""
    microseconds = np.rint(np.nan_to_num(days).astype(np.float64) * _MICROSECONDS_A_DAY).astype(np.int64)
    return np.where(np.isnan(days), _NO_DATE, microseconds).view("datetime64[us]")


def _microseconds(text: str, order: DateOrder) -> int:
    with suppress(ValueError):
        if _ISO.match(text):
            return _since_epoch(datetime.fromisoformat(text))
    for spelling in _SPELLINGS:
        if match := spelling.fullmatch(text):
            with suppress(ValueError, KeyError):
                fields = match.groupdict("")
                return _since_epoch(_midnight(fields, order) + _time_of_day(fields))
    return _NO_DATE


def _since_epoch(moment: datetime) -> int:
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def _midnight(fields: dict[str, str], order: DateOrder) -> datetime:
    if "first" not in fields:
        day, month = fields["day"], fields["month"]
    elif order == "day-first":
        day, month = fields["first"], fields["next"]
    else:
        month, day = fields["first"], fields["next"]
    year = int(fields["year"])
    if len(fields["year"]) == 2:
        # As Excel does.
        year += 2000 if year < 30 else 1900
    return datetime(year, int(month) if month.isdecimal() else _MONTH_NUMBERS[month.lower()], int(day))


def _time_of_day(fields: dict[str, str]) -> timedelta:
    hours = int(fields["hour"] or 0)
    if fields["half"]:
        hours = hours % 12 + 12 * (fields["half"].lower() == "pm")
    zone = timedelta(hours=int(fields["zone_hours"] or 0), minutes=int(fields["zone_minutes"] or 0))
    time = timedelta(
        hours=hours, minutes=int(fields["minute"] or 0), seconds=float(fields["second"].replace(",", ".") or 0)
    )
    time -= timedelta(hours=_ZONE_HOURS.get(fields["zone"].lower(), 0))
    return time + zone if fields["sign"] == "-" else time - zone
