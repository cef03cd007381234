"""Runs the update in compiled blocks, in the background, while the caller steps environments."""

import math
from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dropac.config import Config
from dropac.data.hindsight import CANDIDATES
from dropac.data.replay import Replay
from dropac.data.spans import span_positions
from dropac.learner.devices import compiled, find_device
from dropac.learner.learner import Learner
from dropac.learner.state import LearnerState, Minibatch, RunningStats, TrainState
from dropac.learner.update import Metrics, update
from dropac.maths.arrays import Array
from dropac.maths.streams import Purpose, stream

_BLOCK_UPDATES = 32
"""Long enough to hide the cost of a call, and short enough that the acting copy of the actor stays fresh."""
ALIGNMENT = 64
"""JAX on the CPU copies an input, unless its address is a multiple of this."""


class BatchIndices(NamedTuple):
    """A block's minibatches, with rows as places in the buffer. The leading axes are [cycles, policy_delay]."""

    positions: Array
    noise: Array
    model_positions: Array | None

    def gathered(self, rows: Array) -> Minibatch:
        model_rows = None if self.model_positions is None else rows.take(self.model_positions, axis=0)
        return Minibatch(rows.take(self.positions, axis=0), self.noise, model_rows)


class BlockResult(NamedTuple):
    metrics: Metrics
    """Means over the block."""
    acting: LearnerState
    """The parts of the state that the host reads between blocks. The others are None."""


def block_updates(config: Config) -> int:
    """Returns the number of critic updates in a block, which is a whole number of cycles."""
    return math.ceil(_BLOCK_UPDATES / config.policy_delay) * config.policy_delay


def noise_shape(learner: Learner) -> tuple[int, ...]:
    """Returns the shape of a block's standard normal noise."""
    config, layout = learner.config, learner.layout
    cycles = block_updates(config) // config.policy_delay
    return cycles, config.policy_delay, 2, config.batch_size, 0 if layout.discrete else layout.actions


def sample_indices(learner: Learner, replay: Replay, block: int, with_noise: bool = True) -> BatchIndices:
    """Draws a block's rows and noise. They depend only on the seed, the block's number and the buffer."""
    config = learner.config
    updates = block_updates(config)
    shape = (updates // config.policy_delay, config.policy_delay, config.batch_size)
    rng = stream(config.seed, Purpose.SAMPLING, block)
    windows = config.batch_size // config.window * (CANDIDATES if replay.hindsight else 1)
    positions = replay.positions(rng, updates, config.window, windows, config.recency)
    if replay.hindsight:
        positions = replay.hindsight.eventful(replay, positions, rng)
    noise = rng.standard_normal(noise_shape(learner), np.float32) if with_noise else None
    if not learner.models or (config.model_batch == "shared" and not config.late_rewards):
        return BatchIndices(positions.reshape(shape), noise, None)
    model_rng = stream(config.seed, Purpose.MODEL_SAMPLING, block)
    if config.late_rewards:
        model_positions = span_positions(replay, model_rng, updates)
    else:
        model_positions = replay.positions(model_rng, updates, 1, config.batch_size)
    return BatchIndices(positions.reshape(shape), noise, model_positions.reshape(*shape[:2], -1))


def sample_block(learner: Learner, replay: Replay, block: int, spent: Minibatch | None = None) -> Minibatch:
    """Returns a block's minibatches, gathered from the buffer. It may overwrite those of a block that is `spent`."""
    config, indices = learner.config, sample_indices(learner, replay, block)
    rows, chosen_at = _gather(learner, replay, indices.positions, spent and spent.rows)
    model_rows = None
    if indices.model_positions is not None:
        model_rows = _gather(learner, replay, indices.model_positions, spent and spent.model_rows)[0]
    if replay.hindsight is not None:
        rng = stream(config.seed, Purpose.HINDSIGHT, block)
        replay.hindsight.relabel(replay, learner.layout.sampled, rows, indices.positions, config.window, rng)
        if model_rows is not None and indices.model_positions is not None:
            replay.hindsight.relabel(replay, learner.layout.sampled, model_rows, indices.model_positions, 1, rng)
    return Minibatch(
        rows,
        indices.noise,
        model_rows,
        rarity=replay.rarity(chosen_at) if learner.layout.discrete and config.behaviour_weight else None,
        masks=None if replay.closed is None else ~replay.closed[chosen_at],
        guide=None if replay.guides is None else replay.guides[chosen_at],
    )


def _gather(learner: Learner, replay: Replay, positions: np.ndarray, out: Array) -> tuple[np.ndarray, np.ndarray]:
    """As `Learner.gather`. With wide rows, fresh memory and JAX's copy of it would cost twice as much as gathering."""
    if learner.layout.history:
        return learner.gather(replay, positions)
    if out is None:
        size = positions.size * replay.rows[0].nbytes
        memory = np.empty(size + ALIGNMENT, np.uint8)
        out = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(np.float32).reshape(*positions.shape, -1)
    # In its usual mode, `take` writes to a copy first.
    return replay.rows.take(positions, axis=0, out=out, mode="clip"), positions


def example_replay(learner: Learner, like: Replay | None = None) -> Replay:
    """Returns a buffer of one blank row, whose blocks have the shapes to compile for."""
    replay = Replay.holding(learner.layout, np.zeros((1, learner.layout.width), np.float32))
    if like is not None and like.closed is not None:
        replay.with_masks()
    if like is not None and like.guides is not None:
        replay.with_guides()
    return replay


def run_block(
    learner: Learner, state: LearnerState, stats: RunningStats, minibatches: Minibatch
) -> tuple[LearnerState, BlockResult]:
    state, metrics = jax.lax.scan(partial(update, learner, stats), state, minibatches)
    return state, BlockResult(jax.tree.map(jnp.mean, metrics), _acting_parts(learner, state))


def _acting_parts(learner: Learner, state: LearnerState) -> LearnerState:
    """Returns what the host needs in order to act and to score R̂. Copying the rest back would be slow."""

    def weights(network: TrainState, of_target: bool) -> TrainState:
        adam = network.adam._replace(mu=None, nu=None)
        return TrainState(None, network.target_params, adam) if of_target else TrainState(network.params, None, adam)

    return LearnerState(
        actor=weights(state.actor, learner.actor.acts_with_target),
        critics=None,  # type: ignore[arg-type]
        log_alpha=state.log_alpha and weights(state.log_alpha, False),
        models={name: weights(model, True) for name, model in state.models.items() if name == "reward"},
    )


class Engine(ABC):
    """Holds a learner's state. One block may wait behind the one that runs, so that the device never idles."""

    @abstractmethod
    def set_state(self, state: LearnerState) -> None:
        """Replaces the state. No block may be unfinished, and in a population none may have started."""

    @abstractmethod
    def state(self) -> LearnerState:
        """Returns a NumPy copy of the state. Every block that was started must have been finished."""

    @abstractmethod
    def compile(self, stats: RunningStats, replay: Replay) -> None:
        """Prepares the update for this buffer's kind of rows, so that the first block need not wait for it."""

    @abstractmethod
    def start(self, stats: RunningStats, replay: Replay, block: int) -> None:
        """Starts the block of this number, and returns without waiting for it."""

    @abstractmethod
    def finish(self) -> BlockResult:
        """Waits for the oldest block that has not been finished. Its result holds until the second block after it."""


class LocalEngine(Engine):
    """Runs one learner in this process."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.device = find_device(learner.config.device)
        self._unfinished: deque[tuple[Minibatch, BlockResult]] = deque()
        self._spent: list[Minibatch] = []
        self._compiled: Any = None
        self._compiled_for: tuple[bool, bool] | None = None
        self.set_state(learner.initial_state())

    def set_state(self, state: LearnerState) -> None:
        # JAX on the CPU may share memory with its inputs, and the update overwrites its state.
        self._state = jax.device_put(jax.tree.map(np.array, state), self.device)
        self._host_copy: LearnerState | None = state

    def state(self) -> LearnerState:
        if self._host_copy is None:
            self._host_copy = jax.tree.map(np.array, self._state)
        return self._host_copy

    def compile(self, stats: RunningStats, replay: Replay) -> None:
        kind = replay.closed is None, replay.guides is None
        if kind != self._compiled_for:
            config = self.learner.config
            arguments = (self._state, stats, sample_block(self.learner, example_replay(self.learner, replay), 0))
            size = config.batch_size * max(config.hidden) * max(*config.hidden, self.learner.layout.features)
            self._compiled = compiled(partial(run_block, self.learner), self.device, *arguments, multiply_adds=size)
            self._compiled_for = kind

    def start(self, stats: RunningStats, replay: Replay, block: int) -> None:
        # An environment shows only at its first step whether it has masks.
        self.compile(stats, replay)
        minibatches = sample_block(self.learner, replay, block, self._spent.pop() if self._spent else None)
        self._state, result = self._compiled(self._state, stats, minibatches)
        self._host_copy = None
        self._unfinished.append((minibatches, jax.copy_to_host_async(result)))

    def finish(self) -> BlockResult:
        minibatches, result = self._unfinished.popleft()
        result = jax.tree.map(np.array, result)
        # The device reads the minibatches in place, so they are free only once its results have come.
        self._spent.append(minibatches)
        return result
