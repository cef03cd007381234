"""What a log's columns mean, kept with a policy so that later rows are encoded as its training rows were."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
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


@dataclass(frozen=True)
class Part:
    """One array of an observation: numbers, or integers that are one-hot encoded."""

    path: tuple[str | int, ...]
    """The keys and indices that lead to it through Dict and Tuple spaces."""
    shape: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...] | None = None
    """For integers that name categories: each element's first value and number of values."""

    @property
    def name(self) -> str:
        return ".".join(map(str, ("observation", *self.path)))

    @property
    def columns(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.columns if self.ranges is None else sum(count for _, count in self.ranges)

    @cached_property
    def categories(self) -> tuple[np.ndarray, np.ndarray]:
        """For each one-hot feature: the element that it reads and the value that switches it on."""
        pairs = [(i, first + k) for i, (first, count) in enumerate(self.ranges or ()) for k in range(count)]
        return np.array([element for element, _ in pairs]), np.array([value for _, value in pairs])

    def flatten(self, observation: Any) -> np.ndarray:
        try:
            for key in self.path:
                observation = observation[key]
            values = np.asarray(observation, np.float32)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"Cannot read {self.name} as its space describes it: {error!r}.") from error
        batch = values.shape[: values.ndim - len(self.shape)]
        if values.shape[len(batch) :] != self.shape or len(batch) > 1:
            raise InputError(
                f"{self.name} has shape {values.shape}, but its space has shape {self.shape}. "
                "Give one observation, or a batch of them along a first axis."
            )
        return values.reshape(*batch, self.columns)

    def expand(self, flat: np.ndarray) -> np.ndarray:
        if self.ranges is None:
            return flat
        elements, switches = self.categories
        one_hot = flat[..., elements] == switches
        if one_hot.sum() != flat.size:
            raise InputError(f"{self.name} is {flat}, which is outside its space.")
        return one_hot.astype(np.float32)


@dataclass(frozen=True)
class ObservationLayout:
    parts: tuple[Part, ...]
    schema: LogSchema | None = None
    """For a policy trained on a log: the names and categories of that log's columns."""

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @cached_property
    def columns(self) -> int:
        return sum(part.columns for part in self.parts)

    @cached_property
    def _vector_shape(self) -> tuple[int, ...] | None:
        return (self.size,) if self.parts == (Part((), (self.size,)),) else None

    def encode(self, observation: Any) -> np.ndarray:
        """Fresh float32 features: [size] for one observation, [n, size] for a batch."""
        if type(observation) is np.ndarray and observation.shape == self._vector_shape:
            return observation.astype(np.float32)
        if self.schema is not None and not self.parts[0].path:
            if isinstance(observation, Mapping) or hasattr(observation, "columns"):
                return self.from_columns(self.schema.features(observation))
            if self._has_categories and np.shape(observation)[-1:] == (len(self.schema.observation_columns),):
                return self.from_columns(np.asarray(observation))
        return self.from_columns(self.flatten(observation))

    def flatten(self, observation: Any) -> np.ndarray:
        """Always a copy, because environments reuse their arrays."""
        flat = [part.flatten(observation) for part in self.parts]
        if len({values.shape[:-1] for values in flat}) > 1:
            raise InputError("The parts of this batch of observations differ in length.")
        return np.concatenate(flat, -1)

    def reader_of(self, env: "ObservationLayout") -> Callable[[Any], np.ndarray]:
        return (lambda observation: self.from_columns(env.flatten(observation))) if self.schema else env.encode

    def reads(self, columns: int) -> bool:
        """Whether `from_columns` can take rows of this width."""
        return columns == self.columns or (self.schema is not None and columns == len(self.schema.observation_columns))

    def from_columns(self, rows: np.ndarray) -> np.ndarray:
        if self.schema is not None and rows.shape[-1] != self.columns:
            rows = self.schema.features({c.name: rows[..., i] for i, c in enumerate(self.schema.observation_columns)})
        if self.size == self.columns and not any(part.ranges for part in self.parts):
            return rows
        edges = itertools.pairwise(itertools.accumulate((part.columns for part in self.parts), initial=0))
        return np.concatenate([part.expand(rows[..., a:b]) for part, (a, b) in zip(self.parts, edges, strict=True)], -1)

    def first_non_finite(self, features: np.ndarray) -> str | None:
        """Words such as 'observation[2] is nan', or None if every feature is finite."""
        # One dot product clears nearly every observation, at a third of the cost of `isfinite`.
        if math.isfinite(np.vdot(features, features)) or np.isfinite(features).all():
            return None
        position = tuple(np.argwhere(~np.isfinite(features))[0])
        index = position[-1]
        for part in self.parts:
            if index < part.size:
                break
            index -= part.size
        element = ", ".join(map(str, np.unravel_index(index, part.shape or (1,))))
        return f"{part.name}[{element}] is {features[position]}"

    @property
    def _has_categories(self) -> bool:
        return self.schema is not None and self.schema.n_features != len(self.schema.observation_columns)

    def to_tree(self) -> dict[str, Any]:
        parts = [(part.path, part.shape, part.ranges) for part in self.parts]
        return {"parts": parts, "schema": self.schema and self.schema.to_json()}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "ObservationLayout":
        return cls(tuple(Part(*part) for part in tree["parts"]), tree["schema"] and LogSchema.from_json(tree["schema"]))
