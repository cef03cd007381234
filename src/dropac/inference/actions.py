"""Converts between the learner's actions and those of an environment or a log.

The learner's actions are vectors: a point of the unit box [-1, 1], or one-hot for a choice among labels.
"""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dropac.errors import InputError

if TYPE_CHECKING:
    from dropac.inference.export import Graph

_ROUNDING = 1e-6
_COMBINATION = re.compile(r"parts( -?\d{1,9})+")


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
        """Maps [..., size] in [-1, 1] to [..., *shape], always inside the bounds."""
        if self._is_unit_box:
            return unit.astype(np.float32)
        action = self.centre + self.radius * unit
        if self.whole_numbers:
            action = np.rint(action)
        action = np.minimum(np.maximum(action, self.bounds[0]), self.bounds[1])
        return action.astype(self.dtype).reshape(unit.shape[:-1] + self.shape)

    def to_unit(self, action: Any) -> np.ndarray:
        """Maps [..., *shape] to float64 [..., size]. An action on a bound or beyond it is exactly ±1."""
        flat = self._flat(action)
        unit = ((flat - self.centre) / np.where(self.radius > 0, self.radius, 1)).clip(-1, 1)
        if self.whole_numbers:
            return unit
        # The ends as this dtype rounds them, which is what `from_unit` gives for ±1.
        low, high = self.from_unit(np.repeat([[-1.0], [1.0]], self.size, 1)).reshape(2, -1)
        return np.where((flat <= low) | (flat >= high), np.sign(unit), unit)

    def reaches(self, action: Any) -> np.ndarray:
        """Returns whether `from_unit` can give each action."""
        distance = np.abs(self._flat(action) - self.centre)
        return (distance <= self.radius + _ROUNDING * (self.radius + np.abs(self.centre))).all(-1)

    @property
    def is_clipped(self) -> bool:
        """Whether the unit box maps to more than the bounds allow, as a log's range can in an environment."""
        middle, half_range = self.bounds.mean(0), (self.bounds[1] - self.bounds[0] + self.whole_numbers) / 2
        return bool((np.abs(self.centre - middle) + self.radius > half_range * (1 + _ROUNDING)).any())

    def log_volume(self, has_density: np.ndarray) -> np.ndarray:
        """Returns what turns a log density in these units into one in the unit box, over the marked dimensions."""
        return (has_density * np.log(np.where(self.radius > 0, self.radius, 1))).sum(-1)

    @property
    def uniform_log_prob(self) -> float:
        """The log density of a uniformly random action, in these units."""
        return -self.size * math.log(2) - float(self.log_volume(np.ones(self.size)))

    def taken_by(self, other: "Actions") -> "BoxActions | None":
        """Returns this mapping with the shape, dtype and limits of `other`; None if that is of another kind."""
        if not isinstance(other, BoxActions) or other.size != self.size:
            return None
        limited = BoxActions(other.low, other.high)
        limited._is_unit_box &= np.array_equal(self.bounds, other.bounds)
        limited.centre, limited.radius = self.centre, self.radius
        return limited

    def covers(self, other: Any) -> bool:
        """Whether this mapping reaches most of the range of `other`, an environment's, in every dimension."""
        return bool((self.radius >= 0.8 * other.radius).all())

    def to_onnx(self, graph: "Graph", head: str) -> None:
        """Adds the steps from the actor's first outputs to the model's `action`."""
        unit = graph.cast(graph.op("Tanh", head), np.float64)
        action = graph.op("Add", graph.op("Mul", unit, self.radius), self.centre)
        if self.whole_numbers:
            action = graph.op("Round", action)
        action = graph.op("Min", graph.op("Max", action, self.bounds[0]), self.bounds[1])
        graph.op("Reshape", graph.cast(action, self.dtype), np.array([-1, *self.shape]), output="action")

    def to_tree(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoxActions) and self.shape == other.shape and np.array_equal(self.bounds, other.bounds)

    def __str__(self) -> str:
        return f"actions from {self.low} to {self.high}"

    def _flat(self, action: Any) -> np.ndarray:
        values = np.asarray(action, np.float64)
        batch = values.shape[: values.ndim - len(self.shape)]
        if values.shape[len(batch) :] != self.shape or not np.isfinite(values).all():
            raise InputError(f"An action must be finite and of shape {self.shape}, but got {action!r}.")
        return values.reshape(*batch, self.size)


class Choices:
    """Discrete actions, each with a label: an environment's integer, or a log's integer or text."""

    discrete = True
    shape: tuple[int, ...] = ()

    def __init__(self, labels: Sequence[int | str]) -> None:
        self.labels = np.array(labels)
        self.size, self.dtype = len(labels), self.labels.dtype
        self.mask_size = self.size
        self._table = self.labels
        """Each choice as the environment takes it."""

    def from_unit(self, one_hot: np.ndarray) -> np.ndarray:
        return self.labels[one_hot.argmax(-1)]

    def to_unit(self, action: Any) -> np.ndarray:
        return (self.indices(action)[..., None] == np.arange(self.size)).astype(np.float32)

    def indices(self, action: Any) -> np.ndarray:
        """Returns the place of each action among the labels."""
        actions = self.labelled(action)
        try:
            return np.array([self._places[label] for label in actions.ravel().tolist()], int).reshape(actions.shape)
        except KeyError as error:
            raise InputError(f"{error} is not among the {self}.") from None

    def reaches(self, action: Any) -> np.ndarray:
        """Returns whether each action is among the labels."""
        return np.isin(self.labelled(action), self.labels)

    def labelled(self, action: Any) -> np.ndarray:
        """Returns the label of each action."""
        return np.asarray(action)

    def open_choices(self, masks: Any) -> np.ndarray:
        """Returns [..., size] masks, given the [..., mask_size] ones of an environment or a user."""
        return np.asarray(masks)

    def users_masks(self, open_choices: np.ndarray) -> np.ndarray:
        """The inverse of `open_choices`, for a batch."""
        return open_choices

    def open_choices_onnx(self, graph: "Graph", masks: str) -> str:
        return masks

    @property
    def uniform_log_prob(self) -> float:
        return -math.log(self.size)

    def taken_by(self, other: "Actions") -> "Choices | None":
        """Returns these choices if `other` has them all, and else None."""
        if not (isinstance(other, Choices) and self._places.keys() <= other._places.keys()):
            return None
        return Combinations(other._table[other.indices(self.labels)]) if isinstance(other, Combinations) else self

    def covers(self, other: Any) -> bool:
        return self.size == other.size

    def to_onnx(self, graph: "Graph", head: str) -> None:
        """Adds the steps from the actor's logits to the model's `action`."""
        graph.op("Gather", self._table, graph.op("ArgMax", head, axis=1, keepdims=0), output="action")

    def to_tree(self) -> dict[str, Any]:
        return {"labels": self.labels.tolist()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choices) and self._table.tolist() == other._table.tolist()

    def __str__(self) -> str:
        return f"discrete actions {np.array2string(self.labels, threshold=12)}"

    @cached_property
    def _places(self) -> dict[int | str, int]:
        return {label: place for place, label in enumerate(self.labels.tolist())}


class Combinations(Choices):
    """Several discrete parts, as in `MultiDiscrete`. Each combination is one choice, labelled as in "parts 1 0 2".

    Its masks have an entry for each value of the first part, then for each of the second, and so on.

    Args:
        table: The [choices, *shape] whole numbers of every combination.
    """

    def __init__(self, table: np.ndarray) -> None:
        parts = table.reshape(len(table), -1).astype(np.int64)
        super().__init__(combination_labels(parts).tolist())
        self._table = table
        self.shape, self.dtype = table.shape[1:], table.dtype
        counts = np.ptp(parts, axis=0) + 1
        self.mask_size = int(counts.sum())
        self._places_in_mask = parts - parts.min(0) + counts.cumsum() - counts

    def from_unit(self, one_hot: np.ndarray) -> np.ndarray:
        # Indexing would give the caller a view of the table.
        return self._table.take(one_hot.argmax(-1), axis=0)

    def labelled(self, action: Any) -> np.ndarray:
        values = np.asarray(action)
        if values.dtype.kind not in "biuf":
            return values
        batch = values.shape[: values.ndim - len(self.shape)]
        if values.shape[len(batch) :] != self.shape or (values % 1 != 0).any():
            raise InputError(f"An action must be whole numbers of shape {self.shape}, but got {action!r}.")
        return combination_labels(values.reshape(*batch, math.prod(self.shape)))

    def open_choices(self, masks: Any) -> np.ndarray:
        """Also takes Gymnasium's tuple of a mask for each part, and masks of whole combinations if their size tells."""
        given = np.concatenate(masks, -1) if isinstance(masks, tuple) and np.ndim(masks[0]) else np.asarray(masks)
        if given.shape[-1:] == (self.mask_size,):
            return given[..., self._places_in_mask].min(-1)
        if given.shape[-1:] != (self.size,):
            raise InputError(
                f"An action mask has shape {given.shape}. Give {self.mask_size} booleans: one for each value of the "
                "action's first part, then for each of the second, and so on."
            )
        return given

    def users_masks(self, open_choices: np.ndarray) -> np.ndarray:
        return np.array([np.isin(np.arange(self.mask_size), self._places_in_mask[row]) for row in open_choices])

    def open_choices_onnx(self, graph: "Graph", masks: str) -> str:
        parts = graph.op("Gather", graph.cast(masks, np.float32), self._places_in_mask, axis=1)
        return graph.cast(graph.op("ReduceMin", parts, axes=[2], keepdims=0), np.bool_)

    def to_tree(self) -> dict[str, Any]:
        return {"table": self._table}


def combination_labels(parts: np.ndarray) -> np.ndarray:
    """Returns the label of each of [..., parts] whole numbers."""
    rows = parts.reshape(-1, parts.shape[-1]).astype(np.int64).tolist()
    return np.array([" ".join(map(str, ["parts", *row])) for row in rows], str).reshape(parts.shape[:-1])


def choices_of(labels: Sequence[Any]) -> Choices:
    """Returns the actions that a log's labels stand for."""
    if all(isinstance(label, str) and _COMBINATION.fullmatch(label) for label in labels):
        rows = [[int(part) for part in label.split()[1:]] for label in labels]
        if len(set(map(len, rows))) == 1 and combination_labels(np.array(rows)).tolist() == list(labels):
            return Combinations(np.array(rows))
    return Choices(labels)


Actions = BoxActions | Choices


def actions_from_tree(tree: dict[str, Any]) -> Actions:
    if "table" in tree:
        return Combinations(**tree)
    return Choices(**tree) if "labels" in tree else BoxActions(**tree)
