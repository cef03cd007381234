"""The named, typed columns of an observation, and how two sets of them are matched.

An observation takes three forms. Its *cells* are what the user wrote: numbers and labels. Its *values* are one number
for each column, in which a label is its index among the column's categories and a missing number is NaN. Its
*features* are what a network reads, and only `Encoder` makes them.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dropac.errors import InputError, did_you_mean
from dropac.inference.dates import (
    DateOrder,
    DatePart,
    Dates,
    date_numbers,
    dates_of_days,
    depends_on_order,
    evident_order,
    parse_dates,
)

UNKNOWN_CATEGORY = -1
"""The value of a label that a column does not know. Its features are all zero."""
GAP_WORDS = (
    *("", "nan", "na", "n/a", "n.a.", "<na>", "nat", "null", "none", "missing", "\\n", "?", "-", "–", "."),
    *("#n/a", "#div/0!", "#value!", "#num!"),
)
"""How programs and people write a missing value, in lower case. Among other words, each is a category like them."""
TRUTH_WORDS = {"true": 1, "false": 0}

_ELEMENT_NUMBERS = re.compile(r"((^|_)\d+)+$")


def tidy(text: str) -> str:
    """Returns the text without differences that a reader cannot see: kinds of space and ways to encode a letter."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


@lru_cache(maxsize=4096, typed=True)
def column_name(written: Hashable) -> str:
    """Returns the standard spelling of a column's name: lower case, with underscores for spaces and dots."""
    return re.sub(r"[\s.]+", "_", tidy(str(written))).lower()


@lru_cache(maxsize=4096, typed=True)
def column_key(name: Hashable) -> str:
    """Returns the key by which observation columns are matched, so that `age` is the `obs_age` of a written log."""
    key = column_name(name).removeprefix("obs_")
    return "0" if key == "obs" else key


def label_key(label: object) -> str:
    """Returns the key by which labels are matched: 3, 3.0 and "3" agree, as do "Red" and "red"."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return tidy(str(label)).casefold()


@dataclass(frozen=True)
class Column:
    """One element of an observation: a number, or one of several categories."""

    name: str
    categories: tuple[str, ...] | range | None = None
    """A log's labels, or the integers of a Discrete space. An empty cell has the label ""."""
    groups: tuple[int, ...] | None = None
    """The group of each category, if there are too many for a feature each."""
    has_gaps: bool = False
    """Whether some of the log's numbers are missing."""
    date_part: DatePart | None = None
    """Which number of a date it holds. The date `signup` is the columns `signup`, `signup:weekday` and so on."""
    typical: float | None = field(default=None, compare=False)
    """The number that stands in for a missing one."""
    span: tuple[float, float] | None = field(default=None, compare=False)
    """The range of a date's number in the log. A network is not asked about dates beyond it."""
    date_order: DateOrder | None = field(default=None, compare=False)
    """What the log meant by a date such as 01/02/2024."""

    @cached_property
    def key(self) -> str:
        return column_key(self.name)

    @property
    def source(self) -> str:
        """The name of the cells that it is read from."""
        return self.name if self.date_part in (None, "day") else self.name.removesuffix(f":{self.date_part}")

    @property
    def n_categories(self) -> int:
        """0 for a number."""
        return len(self.categories or ())

    @property
    def n_groups(self) -> int:
        """The number of categories that a network tells apart."""
        return self.groups[-1] + 1 if self.groups else self.n_categories

    @property
    def n_one_hot(self) -> int:
        """The length of its one-hot vector in `Log.observations`, or 0 if it keeps its value there."""
        return 0 if self.groups else self.n_categories

    @property
    def width(self) -> int:
        """The number of places that it takes in `Log.observations`."""
        return max(self.n_one_hot, 1)

    @property
    def feature_names(self) -> tuple[str, ...]:
        if self.categories is None or self.groups:
            return (self.name,)
        return tuple(f"{self.name}={category}" for category in self.categories)

    @property
    def fills_unseen_gaps(self) -> bool:
        """Whether a gap would be new to a policy, and get the typical value. A date says so once, for its day."""
        return self.typical is not None and not self.has_gaps and self.source == self.name

    def unseen_gap_note(self) -> str:
        typical = self.decode(np.array([self.typical]))[0]
        shown = np.datetime_as_string(typical, "D") if self.date_part else f"{typical:g}"
        return f"Column {self.name!r} had no gaps in training, so the policy takes a gap there as the median, {shown}."

    def encode(self, cells: ArrayLike) -> NDArray[np.float64]:
        """Returns the values of these cells, in the same shape."""
        cells = np.asarray(cells)
        if self.categories is not None:
            return _map_cells(self.index_of, cells)
        if self.date_part is not None:
            return date_numbers(self._dates(cells), self.date_part)
        numbers = self._numbers(cells)
        if np.count_nonzero(np.isinf(numbers)):
            raise InputError(f"Column {self.name!r} holds an infinite value. Give finite numbers, or leave a gap.")
        return numbers

    def decode(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns the cells of these values. An unknown category comes back as empty text."""
        if self.categories is not None:
            return np.array([*self.categories, ""], dtype=object)[values.astype(int)]
        return dates_of_days(values) if self.date_part == "day" else values

    def index_of(self, label: object) -> int:
        """Returns the value of a label, however its letter case, its number or a gap is spelled."""
        key = "" if label is None else label_key(label)
        return self._indices[key] if key in self._indices else self._indices.get(_loose_key(key), UNKNOWN_CATEGORY)

    def to_json(self) -> dict[str, Any]:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: list(value) if isinstance(value, tuple | range) else value for name, value in given.items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Column":
        given: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in data.items()}
        return cls(**given)

    @cached_property
    def _indices(self) -> dict[str, int]:
        exact = {label_key(category): index for index, category in enumerate(self.categories or ())}
        return {_loose_key(key): index for key, index in exact.items()} | exact

    def _numbers(self, cells: NDArray[Any]) -> NDArray[np.float64]:
        if cells.dtype.kind == "m":
            return cells / np.timedelta64(1, "s")
        with suppress(TypeError, ValueError):
            return cells.astype(np.float64)
        try:
            return _map_cells(_number, cells)
        except (TypeError, ValueError) as error:
            raise InputError(f"The policy needs numbers in column {self.name!r}: {error}.") from error

    def _dates(self, cells: NDArray[Any]) -> Dates:
        if cells.dtype.kind == "M":
            return cells
        written, inverse = np.unique(cells.astype(str), return_inverse=True)
        texts = list(map(tidy, written.tolist()))
        order = self.date_order or evident_order(texts)
        dates = parse_dates(texts, order or "day-first")
        for text, is_no_date in zip(texts, np.isnat(dates), strict=True):
            if text.lower() not in GAP_WORDS and (is_no_date or (order is None and depends_on_order(text))):
                raise InputError(f"Cannot tell the date {text!r} in column {self.source!r}. Write it as 2024-01-31.")
        return dates[inverse].reshape(cells.shape)


@dataclass(frozen=True)
class LogSchema:
    """A log's observation columns in order, its action columns, and the labels of its discrete actions."""

    observation_columns: tuple[Column, ...]
    action_columns: tuple[str, ...] = ("action",)
    action_labels: tuple[int | str, ...] | None = None
    reading: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The keywords with which `read_log` read it, so that a policy can read its next log in the same way."""

    @property
    def discrete(self) -> bool:
        return self.action_labels is not None

    @property
    def n_features(self) -> int:
        return sum(column.width for column in self.observation_columns)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for column in self.observation_columns for name in column.feature_names)

    def cells(self, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Returns the numbers and labels in [..., columns] values, by column name."""
        return {column.name: column.decode(values[..., i]) for i, column in enumerate(self.observation_columns)}

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_columns": [column.to_json() for column in self.observation_columns],
            "action_columns": list(self.action_columns),
            "action_labels": self.action_labels and list(self.action_labels),
            "reading": dict(self.reading),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "LogSchema":
        columns = tuple(map(Column.from_json, data["observation_columns"]))
        labels = data["action_labels"] and tuple(data["action_labels"])
        return cls(columns, tuple(data["action_columns"]), labels, data.get("reading", {}))


def order_by_name(given: Iterable[object], wanted: Sequence[Column]) -> list[int]:
    """Returns the place of each wanted column among the given names, which may hold others too."""
    names = [str(name) for name in given]
    places = {column_key(name): place for place, name in enumerate(names)}
    for column in wanted:
        if column.key not in places:
            raise InputError(
                f"The policy needs the observation column {column.name!r}, which is missing."
                f"{did_you_mean(column.name, names)} Give the columns that it was trained on; "
                "in a log, --obs selects them."
            )
    return [places[column.key] for column in wanted]


def order_by_element(given: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Returns the place of each wanted name among the given ones, or None if they do not match.

    This is for a table that meets an environment, whose arrays have names but whose elements have only numbers. So
    `pos`, `pos_0` and `pos_1` can each be the first element of `pos`. If either side has nothing but numbers, as a
    plain Box has, position is all that there is to go by.
    """
    given_elements, wanted_elements = _elements(given), _elements(wanted)
    places = {element: place for place, element in enumerate(given_elements)}
    if places.keys() >= set(wanted_elements):
        return [places[element] for element in wanted_elements]
    if len(given) != len(wanted):
        return None
    if not any(array for array, _, _ in given_elements):
        return [places["", len(given), rank] for rank in range(len(given))]
    if not any(array for array, _, _ in wanted_elements):
        return [rank for _, _, rank in wanted_elements]
    return None


def recoded(
    values: NDArray[Any], source: Sequence[Column], wanted: Sequence[Column], order: Sequence[int]
) -> NDArray[Any]:
    """Returns [rows, source] values as [rows, wanted] ones. `order` gives the source of each wanted column."""
    result = values if list(order) == list(range(len(source))) else values[:, order]
    changed = [i for i, place in enumerate(order) if source[place].categories != wanted[i].categories]
    if changed:
        result = result.copy()
    for i in changed:
        distinct, inverse = np.unique(result[:, i], return_inverse=True)
        result[:, i] = wanted[i].encode(source[order[i]].decode(distinct))[inverse]
    return result


def _map_cells(function: Callable[[Any], float], cells: NDArray[Any]) -> NDArray[np.float64]:
    """Returns the function's result for each cell, and calls it once for each distinct one."""
    listed = cells.ravel().tolist()
    results = {cell: function(cell) for cell in set(listed)}
    return np.array([results[cell] for cell in listed], float).reshape(cells.shape)


def _number(cell: Any) -> float:
    word = label_key(cell)
    return np.nan if word in GAP_WORDS else float(TRUTH_WORDS.get(word, cell))


def _loose_key(key: str) -> str:
    """A file may spell the category 1 as 1.0, and a gap as NA."""
    return "" if key in GAP_WORDS else re.sub(r"(?<=\d)\.0+$", "", key)


def _elements(names: Sequence[str]) -> list[tuple[str, int, int]]:
    """Returns each name as its array's name, that array's size, and its rank in the array."""
    arrays: dict[str, list[tuple[list[int], int]]] = defaultdict(list)
    for place, key in enumerate(map(column_key, names)):
        array = _ELEMENT_NUMBERS.sub("", key)
        numbers = [int(number) for number in re.findall(r"\d+", key.removeprefix(array))]
        arrays[array].append((numbers, place))
    elements = {
        place: (array, len(members), rank)
        for array, members in arrays.items()
        for rank, (_, place) in enumerate(sorted(members))
    }
    return [elements[place] for place in range(len(names))]
