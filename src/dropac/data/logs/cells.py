"""The cells of one column, read as numbers, flags, times or categories. A bad cell is refused with its place."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dropac.errors import InputError
from dropac.inference.dates import DateOrder, Dates, depends_on_order, evident_order, parse_dates
from dropac.inference.fields import GAP_WORDS, TRUTH_WORDS, label_key, tidy

Values: TypeAlias = NDArray[Any] | pa.ChunkedArray
Numbers = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

NEEDS_VALUE = "Fill it in, or leave out its episode."

_FLAGS = {**TRUTH_WORDS, "1": 1, "0": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "t": 1, "f": 0}
# Parsing copies the text, so a long column is parsed in parts.
_PARSED_AT_ONCE = 2**16
_SAMPLE_ROWS = 1000
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_GAP_PATTERN = f"(?i)^({'|'.join(map(re.escape, GAP_WORDS))})$"
_PRINTED_OBJECT = re.compile(r"(tensor|array|np\.\w+|Decimal)\(.*\)|\[.*\]|\{.*\}|\([-+\d.e]+(, ?[-+\d.e]*)+\)")
_FORMATTED_NUMBER = re.compile(
    r"[-+(]?[$€£¥]? ?[-+]?[.,]?\d([\d.,' ]*\d)?([eE][-+]?\d+)? ?[%$€£¥]?[-)]?|[-+]?\d*[.,]\d+ ?\w+"
)
_DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{4})([T ]\d.*)?")
# Stored logs were escaped by this pattern, so it may grow but not shrink.
_CHANGED_BY_SPREADSHEETS = re.compile(
    r"[-+=@].*|[\W_]*\d[\d\W_]*(e[-+]?\d+)?|\d*[.,]\d+\s*\w+|\d{4}-\d\d-\d\d[T ]\d.*|[\[{].*[\]}]"
    r"|nan|inf|infinity|true|false",
    re.DOTALL | re.IGNORECASE,
)


@dataclass(frozen=True)
class Text:
    """A column as its distinct labels and each row's index into them. An empty cell has the label ""."""

    labels: list[str]
    codes: Indices

    def map(self, function: Callable[[str], object]) -> NDArray[Any]:
        """Returns the function's result for each row, and calls it once for each label."""
        return np.array([function(label) for label in self.labels])[self.codes]


@dataclass(frozen=True, eq=False)
class Cells:
    """One column of a table, in the source's order of rows."""

    name: str
    values: Values
    place: Callable[[int], str]
    """Describes where the user finds a row."""
    decimal: str = "."
    short_row: int | None = None
    """Where the column is an item of lists: a row whose list is too short to have it."""

    @cached_property
    def numbers(self) -> Numbers:
        """NaN for an empty cell, and infinity for a cell that holds anything but a finite number.

        A duration is its seconds, whichever unit the source stores.
        """
        if isinstance(self.values, np.ndarray):
            if self.values.dtype.kind in "biuf":
                return np.ascontiguousarray(self.values, np.float64)
            if self.values.dtype.kind == "m":
                return self.values / np.timedelta64(1, "s")
        elif pa.types.is_duration(self.values.type):
            return replace(self, values=self.values.to_numpy()).numbers
        elif _is_numeric(self.values.type):
            return to_floats(self.values)
        elif self.is_stored_as_text:
            with suppress(pa.ArrowInvalid):
                return _parse_numbers(self.values, self.decimal)
        return self.text.map(self._parse_number)

    @cached_property
    def numbers_or_gaps(self) -> Numbers:
        """As `numbers`, with NaN also for a word such as NA or null."""
        if isinstance(self.values, pa.ChunkedArray) and self.is_stored_as_text:
            for gap_words in (False, True):
                with suppress(pa.ArrowInvalid):
                    return _parse_numbers(self.values, self.decimal, gap_words)
        if not np.isinf(self.numbers).any():
            return self.numbers
        return np.where(self.text.map(_is_gap), np.nan, self.numbers)

    @property
    def amounts(self) -> Numbers:
        """As `numbers`, and 1 and 0 in a column of yes and no."""
        if not np.isinf(self.numbers).any() or not set(map(str.lower, self.text.labels)) <= {*_FLAGS, ""}:
            return self.numbers
        return self.text.map(lambda label: float(_FLAGS.get(label.lower(), math.nan)))

    @cached_property
    def text(self) -> Text:
        cells, codes = _distinct(self.values)
        labels, merged = _factorize(map(_to_text, cells))
        return Text(list(map(tidy, labels)), merged[codes])

    @property
    def is_stored_as_text(self) -> bool:
        if isinstance(self.values, np.ndarray):
            return all(isinstance(cell, str | bytes | None) for cell in self.values)
        return self.values.type in (pa.string(), pa.large_string())

    @property
    def is_stored_as_numbers(self) -> bool:
        if isinstance(self.values, np.ndarray):
            return self.values.dtype.kind in "biufm"
        return _is_numeric(self.values.type) or pa.types.is_duration(self.values.type)

    def is_blank(self) -> bool:
        return bool(np.isnan(self.sample(slice(1)).numbers).all() and np.isnan(self.numbers).all())

    def sample(self, rows: slice | Indices) -> "Cells":
        """Returns some of the cells, for a look that costs less than reading them all."""
        return replace(self, values=self.values[rows] if isinstance(rows, slice) else self.values.take(rows))

    def contains(self, pattern: str) -> bool:
        """Returns whether any cell, as it was written, contains the regular expression."""
        if isinstance(self.values, pa.ChunkedArray) and self.is_stored_as_text:
            return any(pc.match_substring_regex(chunk, pattern).true_count for chunk in self.values.chunks)
        return any(re.search(pattern, label) for label in self.text.labels)

    def has_leading_zeros(self) -> bool:
        """Returns whether a cell is written like 007, as codes are and amounts are not."""
        return self.is_stored_as_text and self.contains(r"^\s*0\d+\s*$")

    def refuse(self, bad: Mask, remedy: str) -> None:
        """Raises `InputError` for the first row that `bad` marks, if there is one."""
        if bad.any():
            raise self.error(int(bad.argmax()), remedy)

    def error(self, row: int, remedy: str) -> InputError:
        cell = self.written(row)
        content = f"holds {cell[:60]!r}" if cell else "is empty"
        return InputError(f"{self.place(row)}, column {self.name!r}, {content}. {remedy}")

    def finite_numbers(self, *, may_be_empty: bool = False, may_say_missing: bool = False) -> Numbers:
        numbers = self.numbers_or_gaps if may_say_missing else self.numbers
        if np.abs(numbers).max() <= _FLOAT32_MAX:
            return numbers
        self._refuse_as_number(np.isinf(numbers))
        self.refuse(np.abs(numbers) > _FLOAT32_MAX, "That is too large for float32. Rescale the column.")
        if not may_be_empty:
            self.refuse(np.isnan(numbers), NEEDS_VALUE)
        return numbers

    def flags(self) -> Mask:
        numbers = self.numbers
        if np.isinf(numbers).any():
            numbers = self.text.map(lambda label: _FLAGS.get(label.lower(), -1))
        self.refuse((numbers != 0) & (numbers != 1), "It must be true or false, or 1 or 0.")
        return numbers == 1

    def times(self, order: DateOrder | None) -> Numbers:
        """Returns the numbers, or else the seconds of dates, with NaN for any other cell."""
        if np.isfinite(self.numbers).any():
            return np.where(np.isinf(self.numbers), np.nan, self.numbers)
        return self.seconds_of_dates(self.date_order(order))

    def seconds_of_dates(self, order: DateOrder | None) -> Numbers:
        """Returns the seconds since 1970, with NaN for a cell that is no date."""
        return (self._parse_dates(order) - np.datetime64(0, "s")) / np.timedelta64(1, "s")

    def holds_dates(self) -> bool:
        """Returns whether most of the first cells that are filled are dates."""
        if not np.isinf(self.numbers_or_gaps).any():
            return False
        sample = self.sample(np.flatnonzero(~np.isnan(self.numbers_or_gaps))[:_SAMPLE_ROWS])
        is_no_date = np.isnat(sample._parse_dates("day-first")) & np.isnat(sample._parse_dates("month-first"))
        return bool(is_no_date.mean() < 0.5)

    def date_order(self, stated: DateOrder | None) -> DateOrder | None:
        """Returns the order of day and month, or None if it does not matter. Raises if the cells leave it open."""
        order = stated or evident_order(self.text.labels)
        if order is None:
            remedy = "Its day and month could be either way round. Give --dates day-first or --dates month-first."
            self.refuse(self.text.map(depends_on_order), remedy)
        return order

    def dates(self, order: DateOrder | None) -> Dates:
        """Returns the dates, with NaT for a gap."""
        dates = self._parse_dates(order)
        how = f", read {order}" if order else ""
        self.refuse(
            np.isnat(dates) & ~np.isnan(self.numbers_or_gaps),
            f"Other rows hold dates{how}, and this is not one. Write it as 2024-01-31, or leave it empty. "
            f"If the column holds categories, give --categorical {self.name}.",
        )
        return dates

    def holds_words(self) -> bool:
        """Returns whether the column holds words. Raises if they may be numbers that were badly written."""
        words = np.isinf(self.numbers_or_gaps)
        if not words.any():
            # With no number beside them, "none" and "missing" are words like any others.
            return bool(np.isnan(self.numbers_or_gaps).all() and np.isinf(self.numbers).any())
        advice = f" If the column holds categories, give --categorical {self.name}."
        truths = self.text.map(lambda label: label.lower() in TRUTH_WORDS)
        if (np.isfinite(self.numbers) & ~truths).any():
            self._refuse_as_number(words, advice)
        disguised = self.text.map(_is_disguised_number)
        if disguised.sum() > words.sum() / 2:
            self._refuse_as_number(disguised, advice)
        return True

    def holds_codes(self, types_are_meant: bool) -> bool:
        """Returns whether whole numbers are labels, like postcodes: stored as text on purpose, or written like 007."""
        numbers = self.numbers_or_gaps
        if not self.is_stored_as_text or not all_whole(np.nan_to_num(numbers[:_SAMPLE_ROWS])):
            return False
        if np.isnan(numbers).all() or not all_whole(np.nan_to_num(numbers)):
            return False
        return self.has_leading_zeros() or (types_are_meant and not self.contains(r"\d\D|\D\d|(?i:true|false)"))

    def sorted_text(self, *, may_be_empty: bool = False) -> Text:
        """Returns the labels in sorted order, so that the order of the rows does not change the codes."""
        if not may_be_empty:
            self.refuse(self.text.map(lambda label: not label), NEEDS_VALUE)
        labels = sorted(set(map(unescape, self.text.labels)))
        codes = {label: code for code, label in enumerate(labels)}
        return Text(labels, self.text.map(lambda label: codes[unescape(label)]))

    def categories(self, *, may_be_empty: bool = False) -> Text:
        """Returns `sorted_text`, and raises if one category is spelled in two ways."""
        text = self.sorted_text(may_be_empty=may_be_empty)
        first_spelling: dict[str, str] = {}
        for code, label in enumerate(text.labels):
            other = first_spelling.setdefault(label_key(label).rstrip(".") or label, label)
            if other != label:
                self.refuse(text.codes == code, f"Other rows hold {other!r}. Spell each category in one way.")
        return text

    def written(self, row: int) -> str:
        """Returns one cell as text."""
        text = self.sample(slice(row, row + 1)).text
        return text.labels[text.codes[0]]

    def _parse_dates(self, order: DateOrder | None) -> Dates:
        return parse_dates(self.text.labels, order or "day-first")[self.text.codes]

    def _parse_number(self, label: str) -> float:
        label = label.replace("\N{MINUS SIGN}", "-")
        if self.decimal == ",":
            label = label.replace(".", "x").replace(",", ".")
        try:
            # Python would read a label such as 1_2 as 12.
            return math.inf if "_" in label else float(TRUTH_WORDS.get(label.lower(), label or "nan"))
        except ValueError:
            return math.inf

    def _refuse_as_number(self, bad: Mask, advice: str = "") -> None:
        if bad.any():
            row = int(bad.argmax())
            raise self.error(row, _number_remedy(self.written(row)) + advice)


def all_whole(numbers: Numbers) -> bool:
    return bool((numbers == np.rint(numbers)).all() and np.isfinite(numbers).all())


def all_exact_integers(numbers: Numbers) -> bool:
    """Returns whether all are whole, and small enough that float64 has kept every digit."""
    return all_whole(numbers) and bool(np.abs(numbers).max() < 2**53)


def escape(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would take for a number or a formula."""
    return f"'{text}" if _needs_escape(text) else text


def unescape(text: str) -> str:
    """The inverse of `escape`."""
    return text[1:] if text.startswith("'") and _needs_escape(text[1:]) else text


def _needs_escape(text: str) -> bool:
    # Apostrophes are skipped, so that text which only seems to be escaped survives too.
    return bool(_CHANGED_BY_SPREADSHEETS.fullmatch(text.lstrip("' \t\r\n")))


def _is_disguised_number(label: str) -> bool:
    return any(pattern.fullmatch(label) for pattern in (_FORMATTED_NUMBER, _PRINTED_OBJECT, _DATE))


def _number_remedy(cell: str) -> str:
    if _is_gap(cell):
        return f"That is a missing value. {NEEDS_VALUE}"
    if _PRINTED_OBJECT.fullmatch(cell):
        return "That is a list or an object, printed as text. Save plain numbers, one in each column."
    if _DATE.fullmatch(cell):
        return "That is written like a date. Only an observation, a step or an order may be one, if the day exists."
    if re.fullmatch(r"[-+]?\d*[.,][\d.,]+([eE][-+]?\d+)?", cell):
        return "It must be a number with no thousands separator. If the decimal mark was mistaken, give --decimal."
    return "It must be a finite number, such as -1234.5, with no unit or thousands separator."


def _is_gap(label: str) -> bool:
    return label.lower() in GAP_WORDS


def _to_text(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell)


def _factorize(texts: Iterable[str]) -> tuple[list[str], Indices]:
    code_of: dict[str, int] = {}
    codes = np.fromiter((code_of.setdefault(text, len(code_of)) for text in texts), np.int64)
    return list(code_of), codes


def _distinct(values: Values) -> tuple[list[object], Indices]:
    """Returns the cells without repeats, where that is cheap, and each row's index into them."""
    if isinstance(values, pa.ChunkedArray):
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.large_string())
        encoded = values.dictionary_encode(null_encoding="encode").combine_chunks()
        return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices).astype(np.int64)
    if values.dtype == object:
        return values.tolist(), np.arange(len(values))
    cells, codes = np.unique(values, return_inverse=True)
    return (cells.astype(str) if cells.dtype.kind == "M" else cells).tolist(), codes


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def to_floats(values: pa.ChunkedArray) -> Numbers:
    floats = values.cast(pa.float64(), safe=False)
    if floats.null_count:
        return floats.to_numpy()
    # `to_numpy` imports pandas where it is installed, which takes longer than reading most logs.
    return np.concatenate([np.from_dlpack(chunk) for chunk in floats.chunks if len(chunk)])


def _parse_numbers(text: pa.ChunkedArray, decimal: str, gap_words: bool = False) -> Numbers:
    """Parses plain numbers, empty cells and, if asked, words for a gap, or raises `ArrowInvalid`."""
    parts = []
    # A cast that fails is slow for every bad cell, so a short first part lets a column of words fail early.
    for start, stop in pairwise([0, *range(100, len(text), _PARSED_AT_ONCE), len(text)]):
        part = pc.ascii_trim_whitespace(text[start:stop])
        if gap_words:
            part = pc.replace_substring_regex(part, _GAP_PATTERN, "")
        if decimal == ",":
            part = pc.replace_substring(pc.replace_substring(part, ".", "x"), ",", ".")
        if pc.min(pc.binary_length(part)).as_py() == 0:
            part = pc.if_else(pc.equal(part, ""), "nan", part)
        parts.append(to_floats(part))
    return np.concatenate(parts)
