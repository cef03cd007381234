"""The one step from an observation's values to a network's features, in NumPy, JAX and ONNX."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dropac.inference.fields import UNKNOWN_CATEGORY
from dropac.maths.arrays import Array, namespace
from dropac.maths.moments import Moments

if TYPE_CHECKING:
    from dropac.inference.export import Graph

_STANDARD_DEVIATIONS_KEPT = 10.0
_NUMBER = -2
"""Stands in `Encoder.category` for a feature that is a number. No value of a category, known or not, equals it."""


class Encoder(NamedTuple):
    """Expands categories to one-hot features, then standardises and clips. Every array has one entry a feature.

    It runs on one minibatch at a time, so stored rows never hold a one-hot vector.
    """

    mean: Array
    inverse_spread: Array
    limit: Array
    column: Array | None = None
    """The column that each feature reads. None if every column is a number."""
    category: Array | None = None
    """The value that switches each feature on."""

    @classmethod
    def identity(cls, categories: Sequence[int]) -> "Encoder":
        """Returns an encoder that only expands. `categories` counts those of each column, and is 0 for a number."""
        zeros = np.zeros(np.maximum(categories, 1).sum(), np.float32)
        return cls(zeros, zeros + 1, zeros + np.finfo(np.float32).max, *_expansion(categories))

    @classmethod
    def standardising(cls, mean: np.ndarray, spread: np.ndarray, categories: Sequence[int] = ()) -> "Encoder":
        """Returns an encoder for features of the given mean and standard deviation."""
        scaling = np.array([mean, 1 / spread, np.full_like(mean, _STANDARD_DEVIATIONS_KEPT)], np.float32)
        return cls(*scaling, *_expansion(categories))

    def __call__(self, values: Array) -> Array:
        """Maps [..., columns] values to [..., features]."""
        xp = namespace(values)
        scaled = (self.one_hot(values) - self.mean) * self.inverse_spread
        return xp.minimum(xp.maximum(scaled, -self.limit), self.limit)

    def one_hot(self, values: Array) -> Array:
        """Maps [..., columns] values to [..., features], with no scaling."""
        if self.column is None:
            return values
        repeated = values[..., self.column]
        return namespace(values).where(self.category == _NUMBER, repeated, repeated == self.category)

    def moments(self, values: np.ndarray) -> Moments:
        """Returns the moments of the unscaled features of [rows, columns] values, without making those features."""
        moments = Moments.of(values)
        if self.column is None or self.category is None:
            return moments
        mean, variance = moments.mean[self.column], moments.variance[self.column]
        for column in np.unique(self.column[self.category != _NUMBER]):
            features = slice(*np.searchsorted(self.column, [column, column + 1]))
            indices = values[:, column].astype(int)
            counts = np.bincount(indices[indices != UNKNOWN_CATEGORY], minlength=len(mean[features]))
            mean[features] = counts / len(values)
            variance[features] = mean[features] * (1 - mean[features])
        return Moments(len(values), mean, variance)

    def one_hot_onnx(self, graph: "Graph", values: str) -> str:
        if self.column is None or self.category is None:
            return values
        repeated = graph.op("Gather", values, self.column, axis=1)
        switched_on = graph.cast(graph.op("Equal", repeated, self.category), np.float32)
        return graph.op("Where", self.category == _NUMBER, repeated, switched_on)

    def scaling_onnx(self, graph: "Graph", features: str) -> str:
        scaled = graph.op("Mul", graph.op("Sub", features, self.mean), self.inverse_spread)
        return graph.op("Min", graph.op("Max", scaled, -self.limit), self.limit)


def _expansion(categories: Sequence[int]) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    if not any(categories):
        return None, None
    column = np.repeat(np.arange(len(categories), dtype=np.int32), np.maximum(categories, 1))
    _, category, _ = _blocks(tuple(categories))
    return column, category


def values_of_one_hot(features: np.ndarray, categories: Sequence[int]) -> np.ndarray:
    """The inverse of `Encoder.one_hot`."""
    is_number, category, starts = _blocks(tuple(categories))
    # A feature that is off gives an unknown category, and a NaN stays one.
    values = np.where(is_number, features, np.where(features > 0.5, category, features + UNKNOWN_CATEGORY))
    return np.maximum.reduceat(values, starts, axis=-1)


@lru_cache(maxsize=16)
def _blocks(categories: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns which features are numbers, the category of each other one, and each column's first feature."""
    category = np.concatenate([np.arange(count) if count else [_NUMBER] for count in categories]).astype(np.float32)
    widths = np.maximum(categories, 1)
    return category == _NUMBER, category, np.cumsum(widths) - widths
