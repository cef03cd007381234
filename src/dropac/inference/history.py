"""What a policy remembers: the last observations and its own last actions, and the values that it reads from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dropac.config import Config
from dropac.errors import InputError
from dropac.inference.encoder import Encoder
from dropac.maths.arrays import Array

if TYPE_CHECKING:
    from dropac.inference.export import Graph


class Memory(NamedTuple):
    """The `state` that `predict` carries from one step to the next. The newest entry of each array is first."""

    frames: np.ndarray
    """[observations, ..., columns] values. Before an episode's start, its first observation is repeated."""
    actions: np.ndarray
    """[actions, ..., size], in the unit box or one-hot. Before an episode's start they are 0."""

    def after(self, action: np.ndarray) -> "Memory":
        """Returns the memory once this action has been taken."""
        return Memory(self.frames, np.concatenate([action[None], self.actions], dtype=np.float32)[:-1])


@dataclass(frozen=True)
class History:
    """How far back a policy reads. The default reads the present observation alone."""

    categories: tuple[int, ...] = ()
    """Of one observation's values."""
    action_size: int = 0
    observations: int = 1
    actions: int = 0
    delay: int = 0
    """The steps after which an action takes effect."""

    @classmethod
    def of(cls, config: Config, categories: tuple[int, ...], action_size: int) -> "History":
        """The policy must know the actions that are still on their way, and for smoothness the last one."""
        actions = max(config.history if config.history > 1 else 0, config.action_delay, int(config.smoothness > 0))
        return cls(categories, action_size, config.history, actions, config.action_delay) if actions else cls()

    def __bool__(self) -> bool:
        return self.actions > 0

    @property
    def stacked_categories(self) -> tuple[int, ...]:
        return self.categories * self.observations + (0,) * (self.actions * self.action_size)

    def stacked(self, frames: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Returns the values that networks read: the newest frame, each earlier step's change, and the actions.

        Changes are standardised by their own size, so a speed stands out even where it is tiny beside a position.
        """
        earlier = frames[:-1] - frames[1:]
        if any(self.categories):
            earlier = np.where(self._is_number, earlier, frames[1:])
        return np.concatenate([frames[0], *earlier, *actions], -1, dtype=np.float32)

    def last_action(self, stacked: Array) -> Array:
        first = len(self.categories) * self.observations
        return stacked[..., first : first + self.action_size]

    def seeing(self, memory: Any, values: np.ndarray, starts: Any = None) -> Memory:
        """Returns the memory with [..., columns] values added. It is wiped where `starts` is true, or if it is None."""
        frames = np.broadcast_to(values, (self.observations, *values.shape))
        actions = np.zeros((self.actions, *values.shape[:-1], self.action_size), np.float32)
        if memory is None:
            return Memory(frames, actions)
        if [np.shape(part) for part in memory] != [frames.shape, actions.shape]:
            raise InputError(
                "This state is not what predict returned for the last observation, or batch of this size. "
                "Pass that on, or None to start an episode."
            )
        kept = Memory(np.concatenate([values[None], memory[0][:-1]]), memory[1])
        if starts is None or not np.any(starts):
            return kept
        if np.size(starts) not in (1, values.size // values.shape[-1]):
            raise InputError("episode_start needs one boolean for each observation.")
        wiped = np.reshape(starts, (-1,) * (values.ndim - 1) + (1,))
        return Memory(np.where(wiped, frames, kept.frames), np.where(wiped, actions, kept.actions))

    def along(self, values: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Returns the stacked values at each row of whole episodes. `steps` is each row's place in its episode."""
        rows = np.arange(len(values))
        frames = values[rows - np.minimum(np.arange(self.observations)[:, None], steps)]
        back = np.arange(1, self.actions + 1)[:, None]
        return self.stacked(frames, actions[np.maximum(rows - back, 0)] * (back <= steps)[..., None])

    def unscaled(self, single: Encoder) -> Encoder:
        """Returns the encoder that leaves stacked values as they are, given the one for a single observation."""
        if not self:
            return single
        encoder = Encoder.identity(self.stacked_categories)
        return encoder._replace(mean=np.pad(single.mean, (0, len(encoder.mean) - len(single.mean))))

    @property
    def onnx_state_size(self) -> int:
        return 1 + (self.observations - 1) * len(self._is_number_feature) + self.actions * self.action_size

    def stacked_onnx(self, graph: "Graph", features: str, state: str) -> str:
        """Adds `stacked` for one-hot features. The state is a 1, the earlier frames and the actions; or all 0."""
        width = len(self._is_number_feature)
        end = 1 + (self.observations - 1) * width
        has_started = graph.op("Greater", graph.columns(state, 0, 1), np.zeros((), np.float32))
        parts, newer = [features], features
        for start in range(1, end, width):
            frame = graph.op("Where", has_started, graph.columns(state, start, start + width), features)
            parts.append(graph.op("Where", self._is_number_feature, graph.op("Sub", newer, frame), frame))
            newer = frame
        return graph.op("Concat", *parts, graph.columns(state, end, self.onnx_state_size), axis=1)

    def next_state_onnx(self, graph: "Graph", features: str, state: str, action: str, output: str) -> None:
        """Adds the steps to the state after `action`, which is in the unit box or one-hot."""
        width = len(self._is_number_feature)
        end = 1 + (self.observations - 1) * width
        flag = graph.columns(state, 0, 1)
        has_started = graph.op("Greater", flag, np.zeros((), np.float32))
        older = [graph.columns(state, start, start + width) for start in range(1, end, width)]
        frames = [features, *(graph.op("Where", has_started, frame, features) for frame in older)][:-1]
        actions = [action, graph.columns(state, end, self.onnx_state_size - self.action_size)]
        graph.op("Concat", graph.op("Max", flag, np.ones((), np.float32)), *frames, *actions, axis=1, output=output)

    @cached_property
    def _is_number(self) -> np.ndarray:
        return np.equal(self.categories, 0)

    @cached_property
    def _is_number_feature(self) -> np.ndarray:
        return np.repeat(self._is_number, np.maximum(self.categories, 1))
