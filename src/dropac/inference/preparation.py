"""The step from a log's values to those that the buffer holds and the encoder reads, in NumPy and ONNX."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dropac.errors import InputError
from dropac.inference.fields import UNKNOWN_CATEGORY, Column

if TYPE_CHECKING:
    from dropac.inference.export import Graph


class Preparation:
    """Fills gaps, keeps dates within those of training, and replaces one of very many categories by its group.

    A gap becomes its column's typical value. Each column that had gaps in training also gets a flag, after all the
    columns, so that a network can tell a gap from that value. The learner therefore never sees a NaN.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._typical = np.array([np.nan if column.typical is None else column.typical for column in columns])
        self._flagged = np.flatnonzero([column.has_gaps for column in columns])
        self._spans = {place: column.span for place, column in enumerate(columns) if column.span}
        # An unknown category is −1, which reads the last entry.
        self._groups = {
            place: np.array([*column.groups, UNKNOWN_CATEGORY], np.float64)
            for place, column in enumerate(columns)
            if column.groups
        }
        self.categories = tuple(column.n_groups for column in columns) + (0,) * len(self._flagged)
        """The number of categories in each prepared value: 0 for a number."""
        self.only_fills = not (len(self._flagged) or self._spans or self._groups)
        """Whether values with no gap stay as they are."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Maps [..., columns] values to [..., columns + flags]."""
        gaps = np.isnan(values)
        if self.only_fills and not np.count_nonzero(gaps):
            return values
        prepared = np.concatenate([values, gaps[..., self._flagged]], -1)
        for place in np.flatnonzero(gaps.reshape(-1, len(self._columns)).any(0)).tolist():
            if np.isnan(self._typical[place]):
                raise InputError(
                    f"Column {self._columns[place].name!r} has a gap, and the policy knows no value to put there. "
                    "Fill it in, or train from a log."
                )
            np.copyto(prepared[..., place], self._typical[place], where=gaps[..., place])
        for place, span in self._spans.items():
            prepared[..., place] = prepared[..., place].clip(*span)
        for place, groups in self._groups.items():
            prepared[..., place] = groups[prepared[..., place].astype(int)]
        return prepared

    def to_onnx(self, graph: "Graph", values: str) -> str:
        """Adds the same steps, for [batch, columns] values in float64."""
        gaps = graph.op("IsNaN", values)
        prepared = graph.op("Where", gaps, self._typical, values)
        if self._spans:
            low, high = np.transpose([column.span or (-np.inf, np.inf) for column in self._columns])
            prepared = graph.op("Min", graph.op("Max", prepared, low), high)
        for place, groups in self._groups.items():
            indices = graph.cast(graph.op("Gather", prepared, np.array([place]), axis=1), np.int64)
            is_grouped = np.arange(len(self._columns)) == place
            prepared = graph.op("Where", is_grouped, graph.op("Gather", groups, indices), prepared)
        if not len(self._flagged):
            return prepared
        flags = graph.op("Gather", graph.cast(gaps, np.float64), self._flagged, axis=1)
        return graph.op("Concat", prepared, flags, axis=1)
