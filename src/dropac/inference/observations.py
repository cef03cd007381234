"""How an environment's observations become one vector of features."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dropac.errors import InputError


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
    def size(self) -> int:
        return math.prod(self.shape) if self.ranges is None else sum(count for _, count in self.ranges)

    @cached_property
    def categories(self) -> tuple[np.ndarray, np.ndarray]:
        """For each one-hot feature: the element that it reads and the value that switches it on."""
        pairs = [(i, first + k) for i, (first, count) in enumerate(self.ranges or ()) for k in range(count)]
        return np.array([element for element, _ in pairs]), np.array([value for _, value in pairs])

    def encode(self, observation: Any) -> np.ndarray:
        values = self._values(observation)
        batch = values.shape[: values.ndim - len(self.shape)]
        if values.shape[len(batch) :] != self.shape or len(batch) > 1:
            raise InputError(
                f"{self.name} has shape {values.shape}, but its space has shape {self.shape}. "
                "Give one observation, or a batch of them along a first axis."
            )
        flat = values.reshape(*batch, math.prod(self.shape))
        if self.ranges is None:
            return flat
        elements, switches = self.categories
        one_hot = flat[..., elements] == switches
        if one_hot.sum() != flat.size:
            raise InputError(f"{self.name} is {values}, which is outside its space.")
        return one_hot.astype(np.float32)

    def _values(self, observation: Any) -> np.ndarray:
        try:
            for key in self.path:
                observation = observation[key]
            # Always a copy: environments reuse their arrays.
            return np.array(observation, np.float32 if self.ranges is None else np.float64)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"Cannot read {self.name} as its space describes it: {error!r}.") from error


@dataclass(frozen=True)
class ObservationLayout:
    parts: tuple[Part, ...]

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @cached_property
    def _vector_shape(self) -> tuple[int, ...] | None:
        return (self.size,) if self.parts == (Part((), (self.size,)),) else None

    def encode(self, observation: Any) -> np.ndarray:
        """Fresh float32 features: [size] for one observation, [n, size] for a batch."""
        if type(observation) is np.ndarray and observation.shape == self._vector_shape:
            return observation.astype(np.float32)
        encoded = [part.encode(observation) for part in self.parts]
        if len({features.shape[:-1] for features in encoded}) > 1:
            raise InputError("The parts of this batch of observations differ in length.")
        return np.concatenate(encoded, -1)

    def first_non_finite(self, features: np.ndarray) -> str | None:
        """Words such as 'observation[2] is nan', or None if every feature is finite."""
        if np.isfinite(features).all():
            return None
        position = tuple(np.argwhere(~np.isfinite(features))[0])
        index = position[-1]
        for part in self.parts:
            if index < part.size:
                break
            index -= part.size
        element = ", ".join(map(str, np.unravel_index(index, part.shape or (1,))))
        return f"{part.name}[{element}] is {features[position]}"

    def to_tree(self) -> list[Any]:
        return [(part.path, part.shape, part.ranges) for part in self.parts]

    @classmethod
    def from_tree(cls, tree: list[Any]) -> "ObservationLayout":
        return cls(tuple(Part(*part) for part in tree))
