"""What a log's columns mean, kept with a policy so that later rows are encoded as its training rows were."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dropac.errors import InputError, did_you_mean


def tidy(text: str) -> str:
    """Text without the differences that a reader cannot see: kinds of space and ways to encode a letter."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def column_name(written: object) -> str:
    """The one spelling of a column's name: lower case, with underscores for spaces and dots."""
    return re.sub(r"[\s.]+", "_", tidy(str(written))).lower()


def column_key(name: object) -> str:
    """What observation columns are matched by, so that `age` is the `obs_age` of a written log."""
    key = column_name(name).removeprefix("obs_")
    return "0" if key == "obs" else key


def label_key(label: object) -> str:
    """What categories and action labels are matched by: 3, 3.0 and "3" agree, as do "Red" and "red"."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return tidy(str(label)).casefold()


@dataclass(frozen=True)
class Column:
    """An observation column: one number, or text that takes one feature for each category."""

    name: str
    categories: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)

    @property
    def feature_names(self) -> tuple[str, ...]:
        if self.categories is None:
            return (self.name,)
        return tuple(f"{self.name}={category}" for category in self.categories)

    def encode(self, values: ArrayLike) -> NDArray[np.float32]:
        """Features of shape (..., width). A category that the column does not know is all zeros."""
        cells = np.asarray(values)
        if self.categories is None:
            return self._numbers(cells)[..., None]
        known = {label_key(category): code for code, category in enumerate(self.categories)}
        flat = cells.ravel().tolist()
        code_of = {cell: known.get(label_key(cell), -1) for cell in set(flat)}
        codes = np.array([code_of[cell] for cell in flat]).reshape(*cells.shape, 1)
        return (codes == np.arange(self.width)).astype(np.float32)

    def decode(self, features: NDArray[np.float32]) -> NDArray[Any]:
        """The inverse of `encode`; an unknown category comes back as empty text."""
        if self.categories is None:
            return features[..., 0]
        codes = np.where(features.any(axis=-1), features.argmax(axis=-1), -1)
        return np.array([*self.categories, ""], dtype=object)[codes]

    def _numbers(self, cells: NDArray[Any]) -> NDArray[np.float32]:
        try:
            with np.errstate(over="ignore"):
                numbers = cells.astype(np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"The policy needs numbers in column {self.name!r}: {error}.") from error
        if not np.isfinite(numbers).all():
            raise InputError(f"Column {self.name!r} holds a missing or infinite value. Give finite numbers.")
        return numbers


@dataclass(frozen=True)
class LogSchema:
    """The observation columns in order, the action columns, and the labels of discrete actions."""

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

    def features(self, values: Mapping[str, ArrayLike]) -> NDArray[np.float32]:
        """Raw values by column name, as features: (F,) for one row, (N, F) for a batch or a data frame."""
        given = {column_key(name): name for name in values}
        parts = []
        for column in self.observation_columns:
            if column_key(column.name) not in given:
                hint = did_you_mean(column.name, map(str, given.values()))
                raise InputError(
                    f"The policy needs the observation column {column.name!r}, which is missing.{hint} "
                    "Give the columns that it was trained on; in a log, --obs selects them."
                )
            parts.append(column.encode(values[given[column_key(column.name)]]))
        if len({part.shape[:-1] for part in parts}) > 1:
            raise InputError("The observation columns differ in length. Give each one value a row.")
        return np.concatenate(parts, axis=-1)

    def values(self, features: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        """The inverse of `features`: raw values by column name."""
        edges = np.cumsum([column.width for column in self.observation_columns])[:-1]
        parts = zip(self.observation_columns, np.split(features, edges, axis=-1), strict=True)
        return {column.name: column.decode(part) for column, part in parts}

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_columns": [
                {"name": column.name, "categories": _list(column.categories)} for column in self.observation_columns
            ],
            "action_columns": list(self.action_columns),
            "action_labels": _list(self.action_labels),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "LogSchema":
        try:
            entries = data["observation_columns"]
            columns = tuple(Column(entry["name"], _tuple(entry["categories"])) for entry in entries)
            return cls(columns, tuple(data["action_columns"]), _tuple(data["action_labels"]))
        except (KeyError, TypeError) as error:
            raise InputError(f"The saved log columns are damaged ({error!r}). Save them again.") from error


def _list(items: tuple[Any, ...] | None) -> list[Any] | None:
    return None if items is None else list(items)


def _tuple(items: list[Any] | None) -> tuple[Any, ...] | None:
    return None if items is None else tuple(items)
