"""Many learners as one vectorised program, with their buffers beside it on the device."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.inference.encoder import Encoder
from dropac.learner.devices import compiled
from dropac.learner.engine import BatchIndices, BlockResult, example_replay, run_block, sample_indices
from dropac.learner.learner import Learner
from dropac.learner.state import LearnerState, RunningStats
from dropac.maths.arrays import Array

_WRITES_PER_MEMBER = 64


class Inputs(NamedTuple):
    stats: RunningStats
    indices: BatchIndices


class NewRows(NamedTuple):
    positions: np.ndarray
    rows: np.ndarray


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
        indices = sample_indices(self.learner, example_replay(self.learner), 0)
        self.inputs: Inputs = self._stacked_shapes(Inputs(stats, indices))
        self._state = self._stacked_shapes(self.learner.initial_state())
        rows = jax.ShapeDtypeStruct(self._rows_shape, np.float32)
        self._arguments = (self._state, self._settings, rows, self.inputs)
        self._program = jax.jit(jax.vmap(partial(_member_block, self.learner)))
        with jax.enable_x64(False):
            self.results: BlockResult = jax.eval_shape(self._program, *self._arguments)[1]

    def compile(self) -> None:
        self._run = compiled(self._program, self.device, *self._arguments)
        self._rows = jnp.zeros(self._rows_shape, np.float32, device=self.device)
        self._write = compiled(_write_rows, self.device, self._rows, *self._blank_writes())

    def set_states(self, states: Sequence[LearnerState]) -> None:
        self._state = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *states), self.device)
        self._fetched: LearnerState | None = None

    def state_of(self, member: int) -> LearnerState:
        if self._fetched is None:
            self._fetched = jax.tree.map(np.array, self._state)
        return jax.tree.map(lambda leaf: np.asarray(leaf[member]), self._fetched)

    def write(self, new: dict[int, NewRows]) -> None:
        """Brings the members' buffers up to date, in calls of one size so that there is one compilation."""
        owners = np.repeat(list(new), [len(each.rows) for each in new.values()])
        columns = (owners, *map(np.concatenate, zip(*new.values(), strict=True)))
        size = self.members * _WRITES_PER_MEMBER
        for first in range(0, len(owners), size):
            writes = self._blank_writes()
            for blank, column in zip(writes, columns, strict=True):
                blank[: len(owners) - first] = column[first : first + size]
            self._rows = self._write(self._rows, *writes)

    def run(self, inputs: Inputs) -> BlockResult:
        self._state, results = self._run(self._state, self._settings, self._rows, inputs)
        self._fetched = None
        return jax.device_get(results)

    def _stacked_shapes(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.members, *x.shape), x.dtype), tree)

    def _blank_writes(self) -> tuple[np.ndarray, ...]:
        """Returns writes to a member that does not exist, which are dropped."""
        size = self.members * _WRITES_PER_MEMBER
        nobody = np.full(size, self.members, np.int32)
        return nobody, np.zeros(size, np.int32), np.zeros((size, self.learner.layout.width), np.float32)


def _write_rows(buffers: Array, owners: Array, positions: Array, rows: Array) -> Array:
    return buffers.at[owners, positions].set(rows, mode="drop")


def _member_block(
    learner: Learner, state: LearnerState, settings: dict[str, Array], rows: Array, inputs: Inputs
) -> tuple[LearnerState, BlockResult]:
    config = learner.config.with_traced(settings)
    return run_block(Learner.of(config, learner.layout), state, inputs.stats, inputs.indices.gathered(rows))
