"""Reads an observation, in any form that a policy takes, as one float32 value for each of its columns."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dropac.errors import InputError
from dropac.inference.encoder import Encoder, values_of_one_hot
from dropac.inference.fields import (
    UNKNOWN_CATEGORY,
    Column,
    LogSchema,
    column_key,
    column_name,
    order_by_element,
    order_by_name,
)
from dropac.inference.preparation import Preparation

_FAR_FROM_ZERO = 16.0
"""Below this size, float32 keeps differences of a millionth, and a column needs no origin."""


@dataclass(frozen=True)
class Part:
    """One array of an environment's observation."""

    path: tuple[str | int, ...]
    """The keys and indices that lead to it through Dict and Tuple spaces."""
    shape: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...] | None = None
    """For integers that name categories: each element's first value and number of values."""
    precise: bool = field(default=False, compare=False)
    """Whether its type holds more digits than float32."""

    @property
    def name(self) -> str:
        return ".".join(map(str, ("observation", *self.path)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def columns(self) -> Iterator[Column]:
        """Yields a column for each element, named as a log names it."""
        stem = "_".join(map(column_name, ("obs", *self.path)))
        for i in range(self.size):
            name = f"{stem}_{i}" if self.shape or not self.path else stem
            yield Column(name, range(self.ranges[i][0], sum(self.ranges[i])) if self.ranges else None)

    def flatten(self, observation: Any) -> np.ndarray:
        """Returns this part's numbers, as [size] for one observation and [n, size] for a batch."""
        try:
            for key in self.path:
                observation = observation[key]
            numbers = np.asarray(observation, np.float64)
        except (LookupError, TypeError, ValueError) as error:
            if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
                raise InputError("This is the (observation, info) that reset returns. Give its first item.") from None
            raise InputError(f"Cannot read {self.name} as its space describes it: {error!r}.") from error
        batch = numbers.shape[: numbers.ndim - len(self.shape)]
        if numbers.shape[len(batch) :] != self.shape or len(batch) > 1:
            raise _wrong_shape(self.name, numbers.shape, self.shape)
        return numbers.reshape(*batch, self.size)


@dataclass(eq=False)
class ObservationLayout:
    """The columns that a policy reads, and where an observation holds them."""

    parts: tuple[Part, ...]
    """The arrays of an environment's observation. Empty for a policy that knows only a log's columns."""
    schema: LogSchema | None = None
    """For a policy trained on a log: that log's names, in the order of the parts if there are any."""
    origin: np.ndarray | None = None
    """What is subtracted from each value before the cast to float32, so that 1e9 and 1e9 + 1 stay apart.

    It is None until `centre_on` has seen data, and never changes afterwards.
    """
    normalised: bool = False
    """Whether a wrapper normalises the observations. A policy that was trained so cannot act without one."""

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        own = tuple(column for part in self.parts for column in part.columns())
        if self.schema is None:
            return own
        named = self.schema.observation_columns
        if not own:
            return named
        return tuple(replace(a, categories=b.categories, groups=None) for a, b in zip(named, own, strict=True))

    @cached_property
    def preparation(self) -> Preparation:
        return Preparation(self.columns)

    @cached_property
    def categories(self) -> tuple[int, ...]:
        """The number of categories in each value, which is 0 for a number. Flags of gaps follow the columns."""
        return self.preparation.categories

    @cached_property
    def size(self) -> int:
        """The number of features that a network reads."""
        return sum(max(count, 1) for count in self.categories)

    @cached_property
    def row_size(self) -> int:
        """The number of features in a row of `Log.observations`."""
        return sum(column.width for column in self.columns)

    @cached_property
    def first_categories(self) -> np.ndarray:
        """The integer at which each column of a Discrete space starts; 0 for any other column."""
        return np.array([each.categories.start if isinstance(each.categories, range) else 0 for each in self.columns])

    def unscaled_encoder(self) -> Encoder:
        """Returns the encoder that gives each number back as it was written."""
        encoder = Encoder.identity(self.categories)
        if self.origin is None:
            return encoder
        return encoder._replace(mean=0 - np.repeat(self.origin, np.maximum(self.categories, 1)).astype(np.float32))

    def centre_on(self, typical: np.ndarray) -> None:
        """Takes the origin from a typical value of each column, unless there is an origin already."""
        if self.origin is None:
            typical = np.pad(typical, (0, len(self.categories) - len(typical)))
            for place in np.flatnonzero(np.isnan(typical)):
                typical[place] = self.columns[place].typical or 0
            self.origin = np.where(np.isfinite(typical) & (np.abs(typical) >= _FAR_FROM_ZERO), typical, 0.0)
            self.origin[np.flatnonzero(self.categories)] = 0
            self.__post_init__()

    def __post_init__(self) -> None:
        self._shifted = self.origin is not None and bool(self.origin.any())
        is_vector = len(self.parts) <= 1 and all(len(part.shape) == 1 and not part.path for part in self.parts)
        self.is_plain = not any(self.categories) and not self._shifted and self.preparation.only_fills
        """Whether values are the numbers as they were written."""
        self._plain_shape = (self.size,) if is_vector and self.is_plain else None

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Returns [..., columns] values as the buffer and the networks take them: with no gaps, from the origin."""
        return self._from_origin(self.preparation(values))

    def encode(self, observation: Any) -> np.ndarray:
        """Returns fresh values: [columns] for one observation, [n, columns] for a batch."""
        if type(observation) is np.ndarray and observation.shape == self._plain_shape:
            return observation.astype(np.float32)
        observation = _as_columns(observation)
        cells = self._named_cells(observation)
        if cells is not None:
            return self._from_cells(cells)
        if self.parts:
            return self.from_numbers(self.flatten(observation))
        return self._from_row(observation)

    def features(self, table: Any) -> np.ndarray:
        """Returns named columns as [n, row_size] rows of the training log's `observations`."""
        cells = self._named_cells(_as_columns(table))
        if cells is None:
            raise InputError(f"A {type(table).__name__} has no named columns. Give a data frame, a dict or records.")
        values = np.atleast_2d(self._values_of(cells))
        return Encoder.identity([column.n_one_hot for column in self.columns]).one_hot(values)

    def flatten(self, observation: Any) -> np.ndarray:
        """Returns a copy of the parts' numbers, side by side."""
        flat = [part.flatten(observation) for part in self.parts]
        if len({numbers.shape[:-1] for numbers in flat}) > 1:
            raise InputError("The parts of this batch of observations differ in length.")
        return np.concatenate(flat, -1)

    def from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the values of [..., columns] numbers, in which a category is the integer that names it."""
        if not any(self.categories):
            return self._from_array(numbers)
        if not self.parts:
            columns = zip(self.columns, np.moveaxis(numbers, -1, 0), strict=True)
            return self._from_array(np.stack([self._encoded(c, x) if c.categories else x for c, x in columns], -1))
        return self._from_array(self._inside(numbers, self.first_categories, 0))

    def _inside(self, numbers: np.ndarray, first: np.ndarray | int, lowest: int) -> np.ndarray:
        """Returns `numbers - first`, and raises if that is not the index of a category where there should be one."""
        values = numbers - first
        counts = np.array([column.n_categories for column in self.columns])
        outside = (counts > 0) & ~((values >= lowest) & (values < counts) & (values == np.rint(values)))
        if outside.any():
            place = tuple(np.argwhere(outside)[0].tolist())
            raise InputError(f"{self._element_name(place[-1])} is {numbers[place]:g}, which is outside its space.")
        return values

    def order_in(self, env: "ObservationLayout") -> list[int] | None:
        """Returns the place of each of these columns among an environment's, or None if they do not match."""
        if self.schema is None and set(self.parts) != set(env.parts):
            return None
        own = ObservationLayout(self.parts) if set(self.parts) == set(env.parts) else self
        if len(env.parts) > 1:
            return order_by_element(_names(env.columns), _names(own.columns))
        # The name of a single array says nothing about its elements.
        return order_by_element([str(i) for i in range(len(env.columns))], _names(own.columns))

    def reads(self, env: "ObservationLayout") -> bool:
        """Whether an environment's observations fit: column by column, or as a log's one-hot features."""
        is_one_hot = not self.parts and self.row_size == len(env.columns) > len(self.columns)
        return is_one_hot or self.order_in(env) is not None

    def reader_of(self, env: "ObservationLayout") -> Callable[[Any], np.ndarray]:
        """Returns the function from an observation of the environment to these values."""
        order = self.order_in(env)
        same_parts = set(self.parts) == set(env.parts)
        takes_gaps = any(column.has_gaps for column in self.columns)

        def read(observation: Any) -> np.ndarray:
            if takes_gaps and (fault := env.first_non_finite(env.flatten(observation))):
                raise InputError(f"The environment's {fault}. Only a log may have gaps, so fix the environment.")
            if self.origin is None:
                precise = np.repeat([part.precise for part in self.parts], [part.size for part in self.parts])
                self.centre_on(np.atleast_2d(self.flatten(observation))[0] * precise)
            if same_parts:
                return self.encode(observation)
            numbers = env.flatten(observation)
            return self._from_row(numbers) if order is None else self.from_numbers(numbers[..., order])

        return read

    def first_non_finite(self, values: np.ndarray) -> str | None:
        """Returns words such as 'observation[2] is nan', or None if every value is finite."""
        # One dot product clears nearly every observation, at a third of the cost of `isfinite`.
        if math.isfinite(np.vdot(values, values)) or np.isfinite(values).all():
            return None
        place = tuple(np.argwhere(~np.isfinite(values))[0].tolist())
        return f"{self._element_name(place[-1])} is {values[place]}"

    def to_tree(self) -> dict[str, Any]:
        parts = [(part.path, part.shape, part.ranges, part.precise) for part in self.parts]
        schema = self.schema and self.schema.to_json()
        return {"parts": parts, "schema": schema, "origin": self.origin, "normalised": self.normalised}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "ObservationLayout":
        parts = tuple(Part(*part) for part in tree["parts"])
        schema = tree["schema"] and LogSchema.from_json(tree["schema"])
        return cls(parts, schema, tree["origin"], tree.get("normalised", False))

    def __str__(self) -> str:
        if self.schema is None:
            return ", ".join(f"{part.name} of shape {part.shape}" for part in self.parts)
        shown = ", ".join(_names(self.columns[:12])) + (", …" if len(self.columns) > 12 else "")
        return f"{len(self.columns)} observation columns ({shown})"

    def _from_origin(self, values: np.ndarray) -> np.ndarray:
        return (values - self.origin if self._shifted else values).astype(np.float32, copy=False)

    def _from_array(self, values: np.ndarray) -> np.ndarray:
        """An array may come from a sensor, so a NaN in it is a fault unless its column had gaps in training."""
        if self.preparation.only_fills:
            return self._from_origin(values)
        if fault := self.first_non_finite(np.where(np.isnan(values) & [c.has_gaps for c in self.columns], 0, values)):
            raise InputError(f"Cannot act: {fault}.")
        return self.centred(values)

    def _element_name(self, index: int) -> str:
        for part in self.parts:
            if index < part.size:
                return f"{part.name}[{', '.join(map(str, np.unravel_index(index, part.shape or (1,))))}]"
            index -= part.size
        return f"observation[{index}]"

    def _named_cells(self, observation: Any) -> list[Any] | None:
        """Returns each column's cells, if the observation names its columns and is not in the form of the parts."""
        if isinstance(observation, Mapping | tuple) and self._has_the_parts(observation):
            return None
        named = _by_name(observation, nested_tuple=not self.parts and self._has_tuple_columns)
        if named is None:
            return None
        named = _split_arrays(named, [column.key for column in self.columns])
        if self.schema is not None:
            order: list[int] | None = order_by_name(named, self._sources)
        else:
            order = order_by_element(list(named), _names(self.columns))
        if order is None:
            raise InputError(f"The policy reads {self}, but the observation has {', '.join(named)}.")
        cells = list(named.values())
        return [cells[place] for place in order]

    def _has_the_parts(self, observation: Mapping[Any, Any] | tuple[Any, ...]) -> bool:
        path = self.parts[0].path if self.parts else ()
        return bool(path) and (isinstance(observation, tuple) or path[0] in observation)

    @cached_property
    def _sources(self) -> list[Column]:
        """For each column, the one that holds its cells. The parts of a date share one."""
        return [Column(column.source) for column in self.columns]

    @cached_property
    def _has_tuple_columns(self) -> bool:
        return any(re.match(r"\d+_", column.key) for column in self.columns)

    def _from_cells(self, cells: Sequence[Any]) -> np.ndarray:
        return self.centred(self._values_of(cells))

    def _values_of(self, cells: Sequence[Any]) -> np.ndarray:
        arrays = list(map(np.asarray, cells))
        if len({each.shape for each in arrays}) > 1 or arrays[0].ndim > 1:
            raise InputError("The observation columns differ in length. Give each one value a row.")
        values = [self._encoded(column, each) for column, each in zip(self.columns, arrays, strict=True)]
        return np.ascontiguousarray(np.array(values).T)

    def _encoded(self, column: Column, cells: np.ndarray) -> np.ndarray:
        """Returns a column's values, and reports a category or a gap that training never showed."""
        values = column.encode(cells)
        if column.categories is not None and np.count_nonzero(unknown := values == UNKNOWN_CATEGORY):
            label = cells[unknown].tolist()[0]
            if self.parts:
                raise InputError(f"Column {column.name!r} holds {label!r}, which is outside its space.")
            warnings.warn(
                f"The policy never saw {label!r} in column {column.name!r}, and takes it as none of the categories.",
                stacklevel=8,
            )
        if column.fills_unseen_gaps and np.count_nonzero(np.isnan(values)):
            warnings.warn(column.unseen_gap_note(), stacklevel=8)
        return values

    def _from_row(self, observation: Any) -> np.ndarray:
        """Reads a log's row that has no names: a cell for each column, or the features of `Log.observations`."""
        row = np.asarray(observation)
        if row.ndim == 0:
            row = row[None]
        holds_numbers = row.dtype.kind in "biuf"
        widths = (self.row_size, len(self.columns)) if holds_numbers else (len(set(self._sources)),)
        if row.ndim > 2 or row.shape[-1] not in widths:
            raise _wrong_shape("observation", np.shape(observation), widths[-1:])
        if not holds_numbers:
            cells = dict(zip(dict.fromkeys(self._sources), np.moveaxis(row, -1, 0), strict=True))
            return self._from_cells([cells[source] for source in self._sources])
        if row.shape[-1] == self.row_size and any(self.categories):
            values = values_of_one_hot(row.astype(np.float64), [column.n_one_hot for column in self.columns])
            return self._from_array(
                values if self.preparation.only_fills else self._inside(values, 0, UNKNOWN_CATEGORY)
            )
        return self.from_numbers(row.astype(np.float64))


def _as_columns(observation: Any) -> Any:
    """Returns a list of records as a dict of columns, and a lazy Polars frame as a full one."""
    if isinstance(observation, list) and observation and all(isinstance(each, Mapping) for each in observation):
        names = dict.fromkeys(name for record in observation for name in record)
        return {name: [record.get(name) for record in observation] for name in names}
    return observation.collect() if type(observation).__name__ == "LazyFrame" else observation


def _by_name(observation: Any, nested_tuple: bool) -> dict[str, Any] | None:
    """Returns the fields of a mapping, data frame, row of a frame or record by name; None for anything else."""
    if hasattr(observation, "_asdict"):
        observation = observation._asdict()
    elif isinstance(observation, tuple) and nested_tuple:
        observation = dict(enumerate(observation))
    names = getattr(getattr(observation, "dtype", None), "names", None)
    names = names or getattr(observation, "column_names", None) or getattr(observation, "columns", None)
    if names is None and hasattr(observation, "keys"):
        names = observation.keys()
        # A pandas Series with no labels of its own is a plain vector.
        if not isinstance(observation, Mapping) and not any(isinstance(name, str) for name in names):
            return None
    if names is None:
        return None
    fields: dict[str, Any] = {}
    for name in names:
        cell = observation[name]
        inner = _by_name(cell, nested_tuple) if isinstance(cell, Mapping | tuple) else None
        fields |= {str(name): cell} if inner is None else {f"{name}_{key}": inner[key] for key in inner}
    return fields


def _split_arrays(named: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Returns the fields with each array, such as `pos`, split into the columns `pos_0`, `pos_1` that are wanted."""
    wanted = set(keys)
    fields: dict[str, Any] = {}
    for name, cell in named.items():
        stem = "" if column_name(name) == "obs" else f"{column_key(name)}_"
        elements = [] if stem[:-1] in wanted else [key for key in keys if _is_element(key, stem)]
        shape = np.shape(cell) if elements else ()
        is_batch = len(elements) == math.prod(shape[1:]) and shape != (1,)
        if is_batch or len(elements) == math.prod(shape):
            flat = np.reshape(cell, (*shape[:1], -1) if is_batch else -1)
            fields |= dict(zip(elements, np.moveaxis(flat, -1, 0), strict=True))
        else:
            fields[name] = cell
    return fields


def _is_element(key: str, stem: str) -> bool:
    return key.startswith(stem) and re.fullmatch(r"\d+(_\d+)*", key.removeprefix(stem)) is not None


def _names(columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns]


def _wrong_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> InputError:
    return InputError(f"{name} has shape {shape}. Its space asks for {expected}, with one more first axis in a batch.")
