"""The row that the learner trains on, packed into one float32 vector so that a window is one gather."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dropac.inference.spaces import Spaces
from dropac.maths.arrays import Array

UNKNOWN_LOG_MU = 1e4
"""For an action that was certain, or whose density nobody knows: its ratio is 0, which cuts the trace."""


class Rows(NamedTuple):
    """Raw values. Actions are latents (see `maths.distributions`), with densities in the unit box."""

    observation: Array
    next_observation: Array
    action: Array
    log_mu: Array
    reward: Array
    terminated: Array
    continues: Array
    """1 once the stream's following row is this episode's next step: 0 at its end and at the buffer's head."""
    constraint: Array
    """0 unless the row is from a log. Then how narrow that is or, for each discrete action, how rare."""
    next_action: Array
    next_log_mu: Array


@dataclass(frozen=True)
class RowLayout:
    features: int
    actions: int
    discrete: bool = False

    @classmethod
    def of(cls, spaces: Spaces) -> "RowLayout":
        return cls(spaces.observations.size, spaces.actions.size, spaces.actions.discrete)

    @cached_property
    def columns(self) -> Rows:
        """Where each field lies: a slice for a vector, an index for a number."""
        features, actions, constraint = self.features, self.actions, self.actions if self.discrete else 1
        widths = Rows(features, features, actions, None, None, None, None, constraint, actions, None)
        starts = itertools.accumulate((width or 1 for width in widths), initial=0)
        return Rows(*(slice(s, s + w) if w else s for s, w in zip(starts, widths, strict=False)))

    @property
    def width(self) -> int:
        return self.columns[-1] + 1

    def pack(self, rows: Rows) -> np.ndarray:
        packed = np.empty((len(rows.reward), self.width), np.float32)
        for column, values in zip(self.columns, rows, strict=True):
            packed[:, column] = values
        return packed

    def unpack(self, packed: Array) -> Rows:
        return Rows(*(packed[..., column] for column in self.columns))
