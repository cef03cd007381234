"""The replay buffer: a ring of rows for each environment's stream, sampled in windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from dropac.data.rows import RowLayout
from dropac.errors import InputError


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
