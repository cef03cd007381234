"""Between the learner's actions and those that an environment or a log uses.

The learner's are vectors: a point of the unit box [-1, 1], or one-hot for a choice among labels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dropac.errors import InputError


class BoxActions:
    """Bounded actions of any shape and dtype."""

    discrete = False

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high = low, high
        self.shape, self.size, self.dtype = low.shape, low.size, low.dtype
        self.whole_numbers = not np.issubdtype(self.dtype, np.floating)
        # In float64, so that a narrow range far from zero keeps its resolution.
        self.bounds = np.array([low.ravel(), high.ravel()], np.float64)
        self.centre = self.bounds.mean(0)
        # Half a unit more on each side gives the two end values their fair share after rounding.
        self.radius = (self.bounds[1] - self.bounds[0] + self.whole_numbers) / 2
        self._is_unit_box = self.dtype == np.float32 and low.ndim == 1 and bool((self.bounds.T == [-1, 1]).all())

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """[..., size] in [-1, 1] to [..., *shape], always inside the bounds."""
        if self._is_unit_box:
            return unit.astype(np.float32)
        action = self.centre + self.radius * unit
        if self.whole_numbers:
            action = np.rint(action)
        action = np.minimum(np.maximum(action, self.bounds[0]), self.bounds[1])
        return action.astype(self.dtype).reshape(unit.shape[:-1] + self.shape)

    def to_unit(self, action: Any) -> np.ndarray:
        """In float64. An action on a bound or beyond it is exactly ±1."""
        values = np.asarray(action, np.float64)
        batch = values.shape[: values.ndim - len(self.shape)]
        if values.shape[len(batch) :] != self.shape or not np.isfinite(values).all():
            raise InputError(f"An action must be finite and of shape {self.shape}, but got {action!r}.")
        flat = values.reshape(*batch, self.size)
        unit = ((flat - self.centre) / np.where(self.radius > 0, self.radius, 1)).clip(-1, 1)
        on_bound = (flat <= self.bounds[0]) | (flat >= self.bounds[1])
        return unit if self.whole_numbers else np.where(on_bound, np.sign(unit), unit)

    def log_volume(self, has_density: np.ndarray) -> np.ndarray:
        """What turns a log density in these actions' units into one in the unit box, over the marked dimensions."""
        return (has_density * np.log(np.where(self.radius > 0, self.radius, 1))).sum(-1)

    def taken_by(self, other: "Actions") -> "BoxActions | None":
        """The same mapping, with the shape, dtype and limits of `other`; None if that is of another kind."""
        if not isinstance(other, BoxActions) or other.size != self.size:
            return None
        limited = BoxActions(other.low, other.high)
        limited._is_unit_box &= np.array_equal(self.bounds, other.bounds)
        limited.centre, limited.radius = self.centre, self.radius
        return limited

    def covers(self, other: Any) -> bool:
        """Whether this mapping reaches most of the range of `other`, an environment's, in every dimension."""
        return bool((self.radius >= 0.8 * other.radius).all())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoxActions) and self.shape == other.shape and np.array_equal(self.bounds, other.bounds)

    def __str__(self) -> str:
        return f"actions from {self.low} to {self.high}"

    def to_tree(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high}


class Choices:
    """Discrete actions, each with a label: an environment's integer, or a log's integer or text."""

    discrete = True
    shape = ()

    def __init__(self, labels: Sequence[int | str]) -> None:
        self.labels = np.array(labels)
        self.size, self.dtype = len(labels), self.labels.dtype

    def from_unit(self, one_hot: np.ndarray) -> np.ndarray:
        return self.labels[one_hot.argmax(-1)]

    def to_unit(self, action: Any) -> np.ndarray:
        one_hot = np.asarray(action)[..., None] == self.labels
        if not one_hot.any(-1).all():
            raise InputError(f"{action!r} is not among the {self}.")
        return one_hot.astype(np.float32)

    def taken_by(self, other: "Actions") -> "Choices | None":
        return self if isinstance(other, Choices) and {*self.labels.tolist()} <= {*other.labels.tolist()} else None

    def covers(self, other: Any) -> bool:
        return self.size == other.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choices) and self.labels.tolist() == other.labels.tolist()

    def __str__(self) -> str:
        return f"discrete actions {np.array2string(self.labels, threshold=12)}"

    def to_tree(self) -> dict[str, Any]:
        return {"labels": self.labels.tolist()}


Actions = BoxActions | Choices


def actions_from_tree(tree: dict[str, Any]) -> Actions:
    return Choices(**tree) if "labels" in tree else BoxActions(**tree)
