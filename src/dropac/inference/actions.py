"""Between the learner's unit box and the actions that an environment takes."""

from typing import Any

import numpy as np

from dropac.errors import InputError


class BoxActions:
    """Bounded actions of any shape and dtype."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high = low, high
        self.shape, self.size, self.dtype = low.shape, low.size, low.dtype
        self.whole_numbers = not np.issubdtype(self.dtype, np.floating)
        # In float64, so that a narrow range far from zero keeps its resolution.
        self.bounds = np.array([low.ravel(), high.ravel()], np.float64)
        self.centre = self.bounds.mean(0)
        # Half a unit more on each side gives the two end values their fair share after rounding.
        self.radius = (self.bounds[1] - self.bounds[0] + self.whole_numbers) / 2
        self._is_unit_box = self.dtype == np.float32 and low.ndim == 1 and (self.bounds.T == [-1, 1]).all()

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
        values = np.asarray(action, np.float64)
        batch = values.shape[: values.ndim - len(self.shape)]
        if values.shape[len(batch) :] != self.shape or not np.isfinite(values).all():
            raise InputError(f"An action must be finite and of shape {self.shape}, but got {action!r}.")
        offset = values.reshape(*batch, self.size) - self.centre
        return (offset / np.where(self.radius > 0, self.radius, 1)).clip(-1, 1).astype(np.float32)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoxActions) and self.shape == other.shape and np.array_equal(self.bounds, other.bounds)

    def __str__(self) -> str:
        return f"actions from {self.low} to {self.high}"

    def to_tree(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high}
