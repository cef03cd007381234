"""A block of updates: what is drawn for it on the host, and what comes back."""

import math
from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dropac.config import Config
from dropac.data.replay import Replay
from dropac.learner.devices import compiled, find_device
from dropac.learner.learner import Learner
from dropac.learner.state import LearnerState, RunningStats, TrainState
from dropac.learner.update import Metrics, Minibatch, update
from dropac.maths.arrays import Array
from dropac.maths.streams import Purpose, stream

_UPDATES = 32
"""Long enough to hide the cost of a call, and short enough that the acting copy of the actor stays fresh."""


class BatchIndices(NamedTuple):
    """A `Minibatch` that names its rows by their places in the buffer. Its leading axes are [cycles, policy_delay]."""

    positions: Array
    noise: Array
    model_positions: Array | None

    def gathered(self, rows: Array) -> Minibatch:
        model_rows = None if self.model_positions is None else rows.take(self.model_positions, axis=0)
        return Minibatch(rows.take(self.positions, axis=0), self.noise, model_rows)


class BlockResult(NamedTuple):
    metrics: Metrics
    acting: LearnerState
    """The parts of the state that the host reads between blocks. The others are None."""


def block_updates(config: Config) -> int:
    return math.ceil(_UPDATES / config.policy_delay) * config.policy_delay


def pick(learner: Learner, replay: Replay, block: int) -> BatchIndices:
    """The inputs of a block, which depend on the seed, the block's number and the buffer alone."""
    config, updates = learner.config, block_updates(learner.config)
    rng, shape = stream(config.seed, Purpose.SAMPLING, block), (-1, config.policy_delay, config.batch_size)
    windows = config.batch_size // config.window
    positions = replay.positions(rng, updates, config.window, windows, config.recency).reshape(shape)
    noise = rng.standard_normal(
        (*positions.shape[:2], 2, config.batch_size, 0 if learner.layout.discrete else learner.layout.actions),
        np.float32,
    )
    if learner.target.models == "none" or config.model_batch == "shared":
        return BatchIndices(positions, noise, None)
    model_rng = stream(config.seed, Purpose.MODEL_SAMPLING, block)
    return BatchIndices(positions, noise, replay.positions(model_rng, updates, 1, config.batch_size).reshape(shape))


def example_indices(learner: Learner) -> BatchIndices:
    """Of the right shapes, and all at position 0."""
    return pick(learner, Replay.holding(learner.layout, np.zeros((1, learner.layout.width), np.float32)), 0)


def run_block(
    learner: Learner, state: LearnerState, scales: RunningStats, draws: Minibatch
) -> tuple[LearnerState, BlockResult]:
    state, metrics = jax.lax.scan(partial(update, learner, scales), state, draws)
    return state, BlockResult(jax.tree.map(jnp.mean, metrics), acting_parts(learner, state))


def acting_parts(learner: Learner, state: LearnerState) -> LearnerState:
    def only(fitted: TrainState, average: bool) -> TrainState:
        adam = fitted.adam._replace(mu=None, nu=None)
        return TrainState(None, fitted.target_params, adam) if average else TrainState(fitted.params, None, adam)

    return LearnerState(
        actor=only(state.actor, learner.rule.acts_with_copy),
        critics=None,  # type: ignore[arg-type]
        log_alpha=state.log_alpha and only(state.log_alpha, False),
        reward_model=state.reward_model and only(state.reward_model, True),
        value_model=None,
    )


class Engine(ABC):
    """Holds a learner's state. One block may wait behind the one that runs, so that the device never idles."""

    @abstractmethod
    def set_state(self, state: LearnerState) -> None:
        """Before the first block only."""

    @abstractmethod
    def state(self) -> LearnerState:
        """A NumPy copy of the state, once every block that was started has been finished."""

    @abstractmethod
    def compile(self, scales: RunningStats) -> None: ...

    @abstractmethod
    def start(self, scales: RunningStats, replay: Replay, block: int) -> None: ...

    @abstractmethod
    def finish(self) -> BlockResult:
        """Waits for the oldest block that has not been finished."""


class SoloEngine(Engine):
    def __init__(self, learner: Learner) -> None:
        self.learner, self.device = learner, find_device(learner.config.device)
        self._results: deque[BlockResult] = deque()
        self._compiled: Any = None
        self.set_state(learner.initial_state())

    def set_state(self, state: LearnerState) -> None:
        # JAX on the CPU may share memory with its inputs, and the update overwrites its state.
        self._state = jax.device_put(jax.tree.map(np.array, state), self.device)
        self._settled: LearnerState | None = state

    def state(self) -> LearnerState:
        if self._settled is None:
            self._settled = jax.tree.map(np.array, self._state)
        return self._settled

    def compile(self, scales: RunningStats) -> None:
        if self._compiled is None:
            draws = example_indices(self.learner).gathered(np.zeros((1, self.learner.layout.width), np.float32))
            draws = draws._replace(rarity=self._no_rarity())
            config, program = self.learner.config, partial(run_block, self.learner)
            size = config.batch_size * max(config.hidden) * max(*config.hidden, self.learner.layout.features)
            self._compiled = compiled(program, self.device, self._state, scales, draws, multiply_adds=size)

    def start(self, scales: RunningStats, replay: Replay, block: int) -> None:
        indices = pick(self.learner, replay, block)
        draws = indices.gathered(replay.rows)
        if (zeros := self._no_rarity()) is not None:
            rarity = replay.rarity(indices.positions)
            draws = draws._replace(rarity=zeros if rarity is None else rarity)
        (self._state, result), self._settled = self._compiled(self._state, scales, draws), None
        self._results.append(jax.copy_to_host_async(result))

    def finish(self) -> BlockResult:
        return jax.tree.map(np.array, self._results.popleft())

    def _no_rarity(self) -> np.ndarray | None:
        config, layout = self.learner.config, self.learner.layout
        shape = (block_updates(config) // config.policy_delay, config.policy_delay, config.batch_size, layout.actions)
        return np.zeros(shape, np.float32) if layout.discrete and config.behaviour_weight else None
