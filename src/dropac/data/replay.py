"""The replay buffer: a ring of packed rows for each environment, sampled in windows of consecutive steps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dropac.errors import InputError
from dropac.inference.history import History
from dropac.inference.spaces import Spaces
from dropac.maths.arrays import Array, namespace
from dropac.resources import available_memory

if TYPE_CHECKING:
    from dropac.data.hindsight import Hindsight

UNKNOWN_LOG_MU = 1e4
"""For an action that was certain, or whose density nobody knows. Its ratio is 0, which cuts the trace."""
_LARGEST_RARITY = 15.0
"""An action that the log never shows counts as e⁻¹⁵ times as likely as the usual one."""


class Rows(NamedTuple):
    """Transitions as they are stored. Observations are values, which `Encoder` turns into features."""

    observation: Array
    next_observation: Array
    action: Array
    """The index of a discrete action, or the latent of a continuous one (see `maths.distributions`)."""
    log_mu: Array
    """The acting policy's log probability of the action, or its log density in the unit box."""
    reward: Array
    terminated: Array
    continues: Array
    """1 once the stream's following row is this episode's next step: 0 at its end and at the buffer's head."""
    constraint: Array
    """How firmly the behaviour constraint applies: 0 unless the row is from a log."""
    next_action: Array
    next_log_mu: Array
    span: Array = 0.0
    """With late rewards: the row's place in its span, and the span's length (see `data.spans`). Otherwise empty."""
    seen: Array = 0.0
    next_seen: Array = 0.0
    """In a sampled row with a delay: what the actor saw when it chose each action. Otherwise empty."""


class Step(NamedTuple):
    """One step of an environment, on its way into the buffer."""

    observation: np.ndarray
    latent: np.ndarray
    log_mu: float
    reward: float
    next_observation: np.ndarray
    terminated: bool
    first: bool
    """Whether it does not follow on from the stream's last row."""
    span: tuple[int, int] | None = None
    masks: np.ndarray | None = None
    """[2, actions]: the discrete actions that were open at the observation, and at the next."""
    guide: np.ndarray | None = None
    """With a safe start: the controller's action, in the unit box or one-hot."""


@dataclass(frozen=True)
class RowLayout:
    """How a transition is packed into one float32 vector, so that a window is one gather."""

    categories: tuple[int, ...]
    """The number of categories in each observation column: 0 for a number."""
    actions: int
    """The number of discrete actions, or of continuous dimensions."""
    discrete: bool = False
    late_rewards: bool = False
    history: History = field(default_factory=History)
    """What is added to a row when it is sampled."""
    delayed: bool = False
    """Whether rows hold `seen` and `next_seen`."""

    @classmethod
    def of(cls, spaces: Spaces, late_rewards: bool = False) -> "RowLayout":
        return cls(spaces.observations.categories, spaces.actions.size, spaces.actions.discrete, late_rewards)

    @cached_property
    def sampled(self) -> "RowLayout":
        """The layout of a minibatch's rows, which have their history."""
        if not self.history:
            return self
        categories = self.history.stacked_categories
        return RowLayout(categories, self.actions, self.discrete, self.late_rewards, delayed=self.history.delay > 0)

    @cached_property
    def features(self) -> int:
        """The number of features that a network reads."""
        return sum(max(count, 1) for count in self.sampled.categories)

    @cached_property
    def columns(self) -> Rows:
        """Where each field lies: a slice for a vector, an index for a number."""
        values = len(self.categories)
        action = 1 if self.discrete else self.actions
        span, seen = 2 * self.late_rewards, values * self.delayed
        widths = Rows(values, values, action, None, None, None, None, None, action, None, span, seen, seen)
        starts = itertools.accumulate((1 if width is None else width for width in widths), initial=0)
        return Rows(*(s if w is None else slice(s, s + w) for s, w in zip(starts, widths, strict=False)))

    @property
    def width(self) -> int:
        return self.columns.next_seen.stop

    def pack(self, rows: Rows) -> np.ndarray:
        packed = np.empty((len(rows.reward), self.width), np.float32)
        for column, values in zip(self.columns, rows, strict=True):
            packed[:, column] = values
        return packed

    def unpack(self, packed: Array) -> Rows:
        return Rows(*(packed[..., column] for column in self.columns))

    def latent(self, action: Array) -> Array:
        """Returns stored actions as the distributions take them, in which a discrete action is one-hot."""
        if not self.discrete:
            return action
        return (action == namespace(action).arange(self.actions)).astype(np.float32)


class LoggingPolicy(NamedTuple):
    """The fitted μ(·|s) at each row of a log with discrete actions.

    It is kept in factors, because its logits would take rows × actions numbers.
    """

    states: np.ndarray
    """[rows]: each row's place in `table`."""
    table: np.ndarray
    """[states, actions] logits or, with a `head`, [states, units] of the network's last hidden layer."""
    head: tuple[np.ndarray, np.ndarray] | None = None
    """The weight and bias of the network's output layer."""

    def logits(self, rows: np.ndarray) -> np.ndarray:
        found = self.table[self.states[rows]]
        return found if self.head is None else found @ self.head[0] + self.head[1]

    def rarity(self, rows: np.ndarray) -> np.ndarray:
        """Returns log(μ of the likeliest action / μ of each action), as [..., actions]."""
        logits = self.logits(rows)
        return np.minimum(logits.max(-1, keepdims=True) - logits, _LARGEST_RARITY)

    def reordered(self, order: np.ndarray) -> "LoggingPolicy":
        """Returns it over other actions. `order` gives each one's present place, or −1 if it was never logged."""
        never = np.where(order < 0, -np.inf, 0).astype(np.float32)
        if self.head is None:
            return self._replace(table=self.table[:, order] + never)
        return self._replace(head=(self.head[0][:, order], self.head[1][order] + never))


def require_memory(layout: RowLayout, rows: int, remedy: str) -> None:
    needed, available = rows * layout.width * 4, available_memory()
    if needed > available:
        raise InputError(
            f"A buffer of {rows:,} transitions needs {needed / 1e9:,.1f} GB of memory, but only "
            f"{available / 1e9:.1f} GB is free, enough for {rows * available // needed:,}. {remedy}"
        )


class Replay:
    """Streams of rows, side by side in one array. A log is the first stream, and is never overwritten."""

    def __init__(self, layout: RowLayout, capacities: Sequence[int]) -> None:
        self.layout = layout
        self.capacities = list(capacities)
        self.offsets = np.cumsum([0, *capacities], dtype=int)[:-1]
        self.added = [0] * len(capacities)
        self.logging_policy: LoggingPolicy | None = None
        self.hindsight: Hindsight | None = None
        """Relabels the goals of sampled rows. It calls the environment, so no file holds it."""
        self.closed: np.ndarray | None = None
        """[rows, 2, actions]: the opposite of each step's masks. None until a step has any."""
        self.guides: np.ndarray | None = None
        """[rows, actions]: each step's `guide`, with a safe start. NaN for a row that has none."""
        # The system gives these pages out only as they are written, so unused capacity costs nothing.
        self.rows = np.zeros((sum(capacities), layout.width), np.float32)

    @classmethod
    def holding(cls, layout: RowLayout, rows: np.ndarray, logging_policy: LoggingPolicy | None = None) -> "Replay":
        """Returns a buffer with one full stream of these packed rows."""
        replay = cls(layout, [len(rows)])
        replay.rows = rows
        replay.added = [len(rows)]
        replay.logging_policy = logging_policy
        return replay

    def with_streams(self, capacities: list[int]) -> "Replay":
        """Returns a buffer with these rows, and further empty streams after them."""
        require_memory(self.layout, sum(capacities), "Lower buffer_size.")
        more = {"capacities": self.capacities + capacities, "added": self.added + [0] * len(capacities)}
        return Replay.from_tree(self.layout, self.to_tree() | more)

    @property
    def sizes(self) -> np.ndarray:
        return np.minimum(self.added, self.capacities)

    def extend(self, new: Mapping[int, Sequence[Step]]) -> None:
        """Writes consecutive steps to each of these streams. Many together cost little more than one."""
        steps = [step for each in new.values() for step in each]
        if not steps:
            return
        at = self.layout.columns
        rows = self._packed(steps)
        # Every row is first linked to the one after it, which is right for nearly all.
        rows[:-1, at.continues] = 1
        rows[:-1, at.next_action], rows[:-1, at.next_log_mu] = rows[1:, at.action], rows[1:, at.log_mu]
        link = slice(at.continues, at.span.start)
        for index, step in enumerate(steps):
            if step.first:
                rows[index - 1, link] = 0
        start = 0
        for stream, each in new.items():
            if each:
                rows[start + len(each) - 1, link] = 0
                self._append(stream, rows[start : start + len(each)], each)
                start += len(each)

    def _packed(self, steps: Sequence[Step]) -> np.ndarray:
        """Returns the rows of these steps, with none linked to the next."""
        at, count = self.layout.columns, len(steps)
        fields: Any = Step(*zip(*steps, strict=True))
        latents = np.array(fields.latent).reshape(count, -1)
        rows = np.zeros((count, self.layout.width), np.float32)
        rows[:, at.observation] = np.array(fields.observation).reshape(count, -1)
        rows[:, at.next_observation] = np.array(fields.next_observation).reshape(count, -1)
        rows[:, at.action] = latents.argmax(1)[:, None] if self.layout.discrete else latents
        rows[:, at.log_mu], rows[:, at.reward], rows[:, at.terminated] = fields.log_mu, fields.reward, fields.terminated
        if any(fields.span):
            rows[:, at.span] = [span or (0, 0) for span in fields.span]
        return rows

    def _append(self, stream: int, rows: np.ndarray, steps: Sequence[Step]) -> None:
        """Puts the rows of these steps at a stream's head, and links the stream's last row to them."""
        at, offset = self.layout.columns, int(self.offsets[stream])
        added, capacity = self.added[stream], self.capacities[stream]
        if not steps[0].first:
            previous = self.rows[offset + (added - 1) % capacity]
            previous[at.continues] = 1
            previous[at.next_action], previous[at.next_log_mu] = rows[0, at.action], steps[0].log_mu
        for number, step in enumerate(steps):
            place = offset + (added + number) % capacity
            self.rows[place] = rows[number]
            if step.masks is not None or self.closed is not None:
                self.with_masks()[place] = False if step.masks is None else ~step.masks
            if step.guide is not None:
                self.with_guides()[place] = step.guide
        self.added[stream] += len(steps)

    def with_masks(self) -> np.ndarray:
        """Returns `closed`, which is made if there is none."""
        if self.closed is None:
            self.closed = np.zeros((len(self.rows), 2, self.layout.actions), bool)
        return self.closed

    def with_guides(self) -> np.ndarray:
        """Returns `guides`, which is made if there is none."""
        if self.guides is None:
            self.guides = np.full((len(self.rows), self.layout.actions), np.nan, np.float32)
        return self.guides

    def sample(self, rng: np.random.Generator, batches: int, window: int, windows: int) -> np.ndarray:
        """Returns a fresh array [batches, window, windows, width] of the rows at `positions`."""
        return self.rows.take(self.positions(rng, batches, window, windows), axis=0)

    def positions(
        self, rng: np.random.Generator, batches: int, window: int, windows: int, recency: float = 1
    ) -> np.ndarray:
        """Returns [batches, window, windows] places. Every row is equally likely unless `recency` is above 1.

        A window may run over an episode's end or the ring's head; `continues` is 0 there.
        """
        sizes = self.sizes
        ends = sizes.cumsum()
        first = rng.integers(int(ends[-1]), size=(batches, 1, windows))
        stream = np.searchsorted(ends, first, side="right") if len(ends) > 1 else 0
        if recency != 1:
            age = (sizes[stream] * rng.random(first.shape) ** recency).astype(int)
            # The window ends at that age. One that began there would often run over the head, into the oldest rows.
            first = np.array(self.added)[stream] - window - age
        elif len(ends) > 1:
            first -= (ends - sizes)[stream]
        if window > 1 or recency != 1:
            first = first + np.arange(window)[:, None]
            # The remainder, which NumPy's own operator takes several times as long to find.
            first -= first // sizes[stream] * sizes[stream]
        return (self.offsets[stream] + first).astype(np.int32)

    def rarity(self, positions: np.ndarray) -> np.ndarray:
        """Returns how rarely the log takes each discrete action at these rows: 0 if there is no log."""
        if self.logging_policy is None:
            return np.zeros((*positions.shape, self.layout.actions), np.float32)
        # A row from an environment gets the log's last, which its `constraint` of 0 cancels.
        return self.logging_policy.rarity(np.minimum(positions, len(self.logging_policy.states) - 1))

    def since(self, added: Sequence[int]) -> np.ndarray:
        """Returns the rows that came after the first `added` of each stream and are still held, in order."""
        return self.rows.take(self.positions_since(added), axis=0)

    def newest(self, count: int) -> np.ndarray:
        """Returns the places of at most about `count` rows: an equal number of each stream's newest."""
        return self.positions_since([max(added - math.ceil(count / len(self.added)), 0) for added in self.added])

    def origin_of(self, row: int, added: Sequence[int]) -> tuple[int, int]:
        """Returns the stream of a row of `since(added)`, and its number among all that the stream was given."""
        ends = np.cumsum(np.minimum(np.subtract(self.added, added), self.capacities))
        stream = int(np.searchsorted(ends, row, side="right"))
        return stream, self.added[stream] - int(ends[stream] - row) + 1

    def positions_since(self, added: Sequence[int]) -> np.ndarray:
        indices = [
            offset + np.arange(max(then, now - capacity), now) % capacity
            for offset, then, now, capacity in zip(self.offsets, added, self.added, self.capacities, strict=True)
        ]
        return indices[0] if len(indices) == 1 else np.concatenate(indices)

    def to_tree(self) -> dict[str, Any]:
        return {
            "capacities": self.capacities,
            "added": self.added,
            "rows": self._held(self.rows),
            "closed": self._held(self.closed),
            "guides": self._held(self.guides),
            "logging_policy": self.logging_policy,
        }

    @classmethod
    def from_tree(cls, layout: RowLayout, tree: dict[str, Any]) -> "Replay":
        replay = cls(layout, tree["capacities"])
        replay.added = list(tree["added"])
        replay.logging_policy = tree["logging_policy"] and LoggingPolicy(*tree["logging_policy"])
        for offset, rows in zip(replay.offsets, tree["rows"], strict=False):
            if len(rows) == len(replay.rows):
                # A full buffer may be too large to hold twice.
                replay.rows = rows
            else:
                replay.rows[offset : offset + len(rows)] = rows
        for name, whole in (("closed", replay.with_masks), ("guides", replay.with_guides)):
            for offset, rows in zip(replay.offsets, tree.get(name, ()), strict=False):
                whole()[offset : offset + len(rows)] = rows
        return replay

    def _held(self, array: np.ndarray | None) -> list[np.ndarray]:
        """Returns the part of `array` that each stream has filled."""
        streams = zip(self.offsets, self.sizes, strict=True)
        return [] if array is None else [array[offset : offset + size] for offset, size in streams]
