"""The row that the learner trains on, packed into one float32 vector so that a window is one gather."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import psutil

from dropac.errors import InputError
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


def require_memory(layout: RowLayout, rows: int, remedy: str) -> None:
    needed, available = rows * layout.width * 4, psutil.virtual_memory().available
    if needed > available:
        raise InputError(
            f"A buffer of {rows:,} transitions needs {needed / 1e9:,.1f} GB of memory, but only "
            f"{available / 1e9:.1f} GB is free, enough for {rows * available // needed:,}. {remedy}"
        )


class Replay:
    """Its streams are a log, which is never overwritten, and one ring for each environment."""

    def __init__(self, layout: RowLayout, capacities: Sequence[int]) -> None:
        self.layout = layout
        self.capacities = list(capacities)
        self.offsets = np.cumsum([0, *capacities], dtype=int)[:-1]
        self.added = [0] * len(capacities)
        # The system gives these pages out only as they are written, so unused capacity costs nothing.
        self.rows = np.zeros((sum(capacities), layout.width), np.float32)

    @classmethod
    def holding(cls, layout: RowLayout, rows: np.ndarray) -> "Replay":
        """One full stream of these packed rows."""
        replay = cls(layout, [len(rows)])
        replay.rows, replay.added = rows, [len(rows)]
        return replay

    def with_streams(self, capacities: list[int]) -> "Replay":
        """These rows, with further empty streams after them."""
        require_memory(self.layout, sum(capacities), "Lower buffer_size.")
        tree = self.to_tree()
        more = {"capacities": self.capacities + capacities, "added": self.added + [0] * len(capacities)}
        return Replay.from_tree(self.layout, tree | more)

    @property
    def sizes(self) -> np.ndarray:
        return np.minimum(self.added, self.capacities)

    def add(
        self,
        stream: int,
        observation: np.ndarray,
        action: np.ndarray,
        log_mu: float,
        reward: float,
        next_observation: np.ndarray,
        terminated: bool,
        first: bool,
    ) -> None:
        """Appends a step. `first` says that it does not follow on from the stream's last row."""
        at, offset = self.layout.columns, int(self.offsets[stream])
        added, capacity = self.added[stream], self.capacities[stream]
        if not first:
            previous = self.rows[offset + (added - 1) % capacity]
            previous[at.continues], previous[at.next_action], previous[at.next_log_mu] = 1, action, log_mu
        row = self.rows[offset + added % capacity]
        row[at.observation], row[at.next_observation], row[at.action] = observation, next_observation, action
        row[at.log_mu], row[at.reward], row[at.terminated] = log_mu, reward, terminated
        row[at.continues :] = 0
        self.added[stream] += 1

    def sample(self, rng: np.random.Generator, batches: int, window: int, windows: int) -> np.ndarray:
        """A fresh array [batches, window, windows, width] of the rows at `positions`."""
        return self.rows.take(self.positions(rng, batches, window, windows), axis=0)

    def positions(
        self, rng: np.random.Generator, batches: int, window: int, windows: int, recency: float = 1
    ) -> np.ndarray:
        """[batches, window, windows], in which every stored row is equally likely unless `recency` is above 1.

        A window may run over an episode's end or the ring's head; `continues` is 0 there.
        """
        sizes = self.sizes
        ends = np.cumsum(sizes)
        position = rng.integers(ends[-1], size=(batches, 1, windows))
        stream = np.searchsorted(ends, position, side="right") if len(ends) > 1 else 0
        first = position - (ends - sizes)[stream]
        if recency != 1:
            age = (sizes[stream] * rng.random(position.shape) ** recency).astype(int)
            # The window ends at that age. One that began there would often run over the head, into the oldest rows.
            first = np.array(self.added)[stream] - window - age
        within = (first + np.arange(window)[:, None]) % sizes[stream]
        return (self.offsets[stream] + within).astype(np.int32)

    def since(self, added: Sequence[int]) -> np.ndarray:
        """The rows still held of those that came after `added` in each stream, stream by stream in order."""
        return self.rows.take(self.positions_since(added), axis=0)

    def positions_since(self, added: Sequence[int]) -> np.ndarray:
        indices = [
            offset + np.arange(max(then, now - capacity), now) % capacity
            for offset, then, now, capacity in zip(self.offsets, added, self.added, self.capacities, strict=True)
        ]
        return np.concatenate(indices)

    def to_tree(self) -> dict[str, Any]:
        held = [self.rows[offset : offset + size] for offset, size in zip(self.offsets, self.sizes, strict=True)]
        return {"capacities": self.capacities, "added": self.added, "rows": held}

    @classmethod
    def from_tree(cls, layout: RowLayout, tree: dict[str, Any]) -> "Replay":
        replay = cls(layout, tree["capacities"])
        replay.added = list(tree["added"])
        for offset, rows in zip(replay.offsets, tree["rows"], strict=False):
            if len(rows) == len(replay.rows):
                # A full buffer may be too large to hold twice.
                replay.rows = rows
            else:
                replay.rows[offset : offset + len(rows)] = rows
        return replay
