"""Many learners as one vectorised program, with their buffers beside it on the device."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dropac.config import Config
from dropac.data.replay import Replay, RowLayout
from dropac.inference.encoder import Encoder
from dropac.learner.devices import compiled
from dropac.learner.engine import BatchIndices, BlockResult, example_replay, noise_shape, run_block, sample_indices
from dropac.learner.learner import Learner
from dropac.learner.state import LearnerState, RunningStats
from dropac.maths.arrays import Array
from dropac.maths.streams import Purpose, derived_seed

_ROWS_PER_WRITE = 64
"""For each member. Every write has this size, so that there is one compilation."""
_NOWHERE = np.iinfo(np.int32).max
"""A write to this place is dropped."""


class Inputs(NamedTuple):
    stats: RunningStats
    indices: BatchIndices
    """Without noise, which the device draws: it would be most of what the host computes and sends for a block."""
    block: Array

    @classmethod
    def of(cls, learner: Learner, stats: RunningStats, replay: Replay, block: int) -> "Inputs":
        return cls(stats, sample_indices(learner, replay, block, with_noise=False), np.uint32(block))


class NewRows(NamedTuple):
    positions: np.ndarray
    rows: np.ndarray

    def fill(self, write: "NewRows") -> "NewRows | None":
        """Puts as many of these rows as fit into one member's part of a write. Returns the rest, if there are any."""
        count = min(len(self.rows), len(write.rows))
        write.positions[:count] = self.positions[:count]
        write.positions[count:] = _NOWHERE
        write.rows[:count] = self.rows[:count]
        return NewRows(self.positions[count:], self.rows[count:]) if count < len(self.rows) else None


def program_of(config: Config, layout: RowLayout) -> Hashable:
    """Returns a key that is equal for learners that can be members of one population."""
    return layout, config.program_key()


class Population:
    """Inputs, results and the state have a leading axis of members. `capacity` is the rows of one buffer."""

    def __init__(self, configs: Sequence[Config], layout: RowLayout, capacity: int, device: Any) -> None:
        self.members = len(configs)
        self.device = device
        self.learner = Learner.of(configs[0], layout)
        traced = [config.traced_values() for config in configs]
        values = {name: [each[name] for each in traced] for name in traced[0]}
        self._settings = {name: np.array(each, np.float32) for name, each in values.items() if len(set(each)) > 1}
        self._rows_shape = (self.members, capacity, self.learner.layout.width)
        stats = RunningStats(Encoder.identity(layout.categories), *np.ones(len(RunningStats._fields) - 1, np.float32))
        self._seeds = np.array([noise_seed(config) for config in configs], np.uint32)
        self.inputs: Inputs = self._stacked_shapes(Inputs.of(self.learner, stats, example_replay(self.learner), 0))
        self._state = self._stacked_shapes(self.learner.initial_state())
        rows = jax.ShapeDtypeStruct(self._rows_shape, np.float32)
        self._arguments = (self._state, self._settings, self._seeds, rows, self.inputs)
        self._program = jax.jit(jax.vmap(partial(_member_block, self.learner)))
        with jax.enable_x64(False):
            self.results: BlockResult = jax.eval_shape(self._program, *self._arguments)[1]

    def compile(self) -> None:
        self._run = compiled(self._program, self.device, *self._arguments)
        self._rows = jnp.zeros(self._rows_shape, np.float32, device=self.device)
        self._write = compiled(jax.vmap(_write_rows), self.device, self._rows, self.blank_write())

    def set_states(self, states: Sequence[LearnerState]) -> None:
        self._state = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *states), self.device)
        self._fetched: LearnerState | None = None

    def state_of(self, member: int) -> LearnerState:
        if self._fetched is None:
            self._fetched = jax.tree.map(np.array, self._state)
        return jax.tree.map(lambda leaf: np.asarray(leaf[member]), self._fetched)

    def blank_write(self) -> NewRows:
        """Returns a write that changes nothing."""
        shape = (self.members, _ROWS_PER_WRITE)
        return NewRows(np.full(shape, _NOWHERE, np.int32), np.zeros((*shape, self.learner.layout.width), np.float32))

    def write(self, write: NewRows, more: dict[int, NewRows]) -> None:
        """Brings the buffers up to date with one write, and with any number of `more` rows of some members."""
        self._rows = self._write(self._rows, write)
        while more:
            write = self.blank_write()
            rests = {at: new.fill(NewRows(write.positions[at], write.rows[at])) for at, new in more.items()}
            more = {member: rest for member, rest in rests.items() if rest is not None}
            self._rows = self._write(self._rows, write)

    def run(self, inputs: Inputs) -> BlockResult:
        self._state, results = self._run(self._state, self._settings, self._seeds, self._rows, inputs)
        self._fetched = None
        return jax.device_get(results)

    def _stacked_shapes(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.members, *x.shape), x.dtype), tree)


def noise_seed(config: Config) -> int:
    return derived_seed(config.seed, Purpose.SAMPLING)


def block_noise(learner: Learner, seed: Array, block: Array) -> Array:
    """Draws a member's noise for a block. It depends only on the seed and the block's number."""
    return jax.random.normal(jax.random.fold_in(jax.random.key(seed), block), noise_shape(learner), np.float32)


def _write_rows(buffer: Array, write: NewRows) -> Array:
    return buffer.at[write.positions].set(write.rows, mode="drop")


def _member_block(
    learner: Learner, state: LearnerState, settings: dict[str, Array], seed: Array, rows: Array, inputs: Inputs
) -> tuple[LearnerState, BlockResult]:
    config = learner.config.with_traced(settings)
    indices = inputs.indices._replace(noise=block_noise(learner, seed, inputs.block))
    return run_block(Learner.of(config, learner.layout), state, inputs.stats, indices.gathered(rows))
