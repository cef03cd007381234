"""How an observation becomes one vector of features.

On the way it is a row of `columns`: its raw numbers in order, which is also how a log holds it.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dropac.errors import InputError
from dropac.inference.schema import LogSchema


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
