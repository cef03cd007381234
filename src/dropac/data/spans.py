"""Late rewards: each one is the total earned over a span of steps, which ends with the row that pays it.

A span enters the buffer once it is paid, with its mean reward in every row. The reward model then learns to match
that mean over each span (randomised return decomposition, Ren et al. 2022), and the critics learn from the model.

An episode's last steps may be unpaid. They earned 0 if the episode terminated, or if it never paid anything. If it was
cut between two payments, nobody knows what they earned, and they are left out.
"""

from typing import Any

import numpy as np

from dropac.data.replay import Replay, Rows, Step

SPANS_PER_BATCH = 8
ROWS_PER_SPAN = 32
_SHORTEST_LATE_SPAN = 5
_FEWEST_PAYMENTS = 4


class OpenSpan:
    """The steps of one environment that have not been paid yet."""

    def __init__(self, steps: Any = (), has_paid: bool = False) -> None:
        self.steps = [Step(*step) for step in steps]
        self.has_paid = has_paid
        """Whether the episode has paid anything so far."""

    def add(self, step: Step, truncated: bool) -> list[Step]:
        """Returns the span's steps if this one closes it, and else none."""
        if step.first:
            self.steps = []
            self.has_paid = False
        self.steps.append(step)
        self.has_paid |= step.reward != 0
        if not (step.reward or step.terminated or (truncated and not self.has_paid)):
            return []
        steps, self.steps = self.steps, []
        mean = step.reward / len(steps)
        return [each._replace(reward=mean, span=(place, len(steps))) for place, each in enumerate(steps)]

    def to_tree(self) -> dict[str, Any]:
        return {"steps": self.steps, "has_paid": self.has_paid}


def with_spans(rows: Rows, ends: np.ndarray, usable: np.ndarray) -> tuple[Rows, np.ndarray]:
    """Does for a whole log what `OpenSpan` does. Returns its rows, and which of them are still usable.

    `ends` marks each episode's last row.
    """
    closes = ends | (rows.reward != 0)
    span = np.cumsum(closes) - closes
    episode = np.cumsum(ends) - ends
    has_paid = np.bincount(episode, rows.reward != 0)[episode] > 0
    is_known = ((rows.reward != 0) | rows.terminated | ~has_paid)[closes]
    usable = usable & is_known[span]
    lengths = np.bincount(span)
    places = np.arange(len(span)) - (np.cumsum(lengths) - lengths)[span]
    return rows._replace(
        reward=(rows.reward[closes] / lengths)[span],
        continues=rows.continues & np.roll(usable, -1),
        span=np.column_stack([places, np.bincount(span, usable)[span]]),
    ), usable


def span_positions(replay: Replay, rng: np.random.Generator, batches: int) -> np.ndarray:
    """Returns [batches, SPANS_PER_BATCH · ROWS_PER_SPAN] places: evenly spread rows of one span after another.

    A span's chance is in proportion to its length.
    """
    chosen = replay.positions(rng, batches, 1, SPANS_PER_BATCH).reshape(batches, -1, 1)
    place, length = np.moveaxis(replay.layout.unpack(replay.rows[chosen]).span.astype(int), -1, 0)
    stream = np.searchsorted(replay.offsets, chosen, side="right") - 1
    offset, size = replay.offsets[stream], replay.sizes[stream]
    # The ring may have overwritten the first rows of its oldest span.
    held_before = np.minimum(place, (chosen - offset - np.array(replay.added)[stream]) % size)
    held = np.maximum(length - place + held_before, 1)
    spread = (held * (np.arange(ROWS_PER_SPAN) + rng.random(chosen.shape)) / ROWS_PER_SPAN).astype(int)
    return (offset + (chosen - offset - held_before + spread) % size).reshape(batches, -1).astype(np.int32)


def look_late(rows: Rows) -> bool:
    """Whether consecutive rows pay varying sums, seldom, and either at regular intervals or when episodes end."""
    paid = np.flatnonzero(rows.reward)
    if len(np.unique(rows.reward[paid])) < max(_FEWEST_PAYMENTS, len(paid) / 2):
        return False
    starts = np.append(0, np.flatnonzero(rows.continues == 0) + 1)
    began = np.maximum(np.append(0, paid[:-1] + 1), starts[np.searchsorted(starts, paid, side="right") - 1])
    lengths = paid - began + 1
    is_on_time = (rows.continues[paid] == 0) | (lengths == np.bincount(lengths).argmax())
    return bool(np.median(lengths) >= _SHORTEST_LATE_SPAN and is_on_time.mean() > 0.9)
