"""The named, typed columns of an observation, and how two sets of them are matched.

An observation takes three forms. Its *cells* are what the user wrote: numbers and labels. Its *values* are one number
for each column, in which a label is its index among the column's categories. Its *features* are what a network reads,
and only `Encoder` makes them.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dropac.errors import InputError, did_you_mean

UNKNOWN_CATEGORY = -1
"""The value of a label that a column does not know. Its features are all zero."""

_ELEMENT_NUMBERS = re.compile(r"((^|_)\d+)+$")


def tidy(text: str) -> str:
    """Returns the text without differences that a reader cannot see: kinds of space and ways to encode a letter."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def column_name(written: object) -> str:
    """Returns the standard spelling of a column's name: lower case, with underscores for spaces and dots."""
    return re.sub(r"[\s.]+", "_", tidy(str(written))).lower()


def column_key(name: object) -> str:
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
    """A log's labels, or the integers of a Discrete space."""

    @cached_property
    def key(self) -> str:
        return column_key(self.name)

    @property
    def n_categories(self) -> int:
        """0 for a number."""
        return len(self.categories or ())

    @property
    def width(self) -> int:
        """The number of features that the column takes."""
        return max(self.n_categories, 1)

    @property
    def feature_names(self) -> tuple[str, ...]:
        if self.categories is None:
            return (self.name,)
        return tuple(f"{self.name}={category}" for category in self.categories)

    def encode(self, cells: ArrayLike) -> NDArray[np.float64]:
        """Returns the values of these cells, in the same shape."""
        cells = np.asarray(cells)
        if self.categories is None:
            return self._numbers(cells)
        labels = cells.ravel().tolist()
        index_of = {label: self._indices.get(label_key(label), UNKNOWN_CATEGORY) for label in set(labels)}
        return np.array([index_of[label] for label in labels], float).reshape(cells.shape)

    def decode(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns the cells of these values. An unknown category comes back as empty text."""
        if self.categories is None:
            return values
        return np.array([*self.categories, ""], dtype=object)[values.astype(int)]

    @cached_property
    def _indices(self) -> dict[str, int]:
        exact = {label_key(category): index for index, category in enumerate(self.categories or ())}
        # A file may spell the category 1 as 1.0.
        return {re.sub(r"(?<=\d)\.0+$", "", key): index for key, index in exact.items()} | exact

    def _numbers(self, cells: NDArray[Any]) -> NDArray[np.float64]:
        try:
            numbers = cells.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"The policy needs numbers in column {self.name!r}: {error}.") from error
        if not np.isfinite(numbers).all():
            raise InputError(f"Column {self.name!r} holds a missing or infinite value. Give finite numbers.")
        return numbers


@dataclass(frozen=True)
class LogSchema:
    """A log's observation columns in order, its action columns, and the labels of its discrete actions."""

    observation_columns: tuple[Column, ...]
    action_columns: tuple[str, ...] = ("action",)
    action_labels: tuple[int | str, ...] | None = None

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
            "observation_columns": [
                {"name": column.name, "categories": column.categories and list(column.categories)}
                for column in self.observation_columns
            ],
            "action_columns": list(self.action_columns),
            "action_labels": self.action_labels and list(self.action_labels),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "LogSchema":
        columns = tuple(
            Column(entry["name"], entry["categories"] and tuple(entry["categories"]))
            for entry in data["observation_columns"]
        )
        return cls(columns, tuple(data["action_columns"]), data["action_labels"] and tuple(data["action_labels"]))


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
