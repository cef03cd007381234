"""Runs blocks of updates in the background, compiled, while the caller steps environments."""

from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from typing import Any

import jax
import numpy as np

from dropac.data.replay import Replay
from dropac.learner.blocks import BlockResult, example_picks, pick, run_block
from dropac.learner.devices import compiled, find_device
from dropac.learner.parts import Learner
from dropac.learner.state import LearnerState, Scales


class Engine(ABC):
    """Holds a learner's state. One block may wait behind the one that runs, so that the device never idles."""

    @abstractmethod
    def set_state(self, state: LearnerState) -> None:
        """Before the first block only."""

    @abstractmethod
    def state(self) -> LearnerState:
        """A NumPy copy of the state, once every block that was started has been finished."""

    @abstractmethod
    def compile(self, scales: Scales) -> None: ...

    @abstractmethod
    def start(self, scales: Scales, replay: Replay, block: int) -> None: ...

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

    def compile(self, scales: Scales) -> None:
        if self._compiled is None:
            draws = example_picks(self.learner).gathered(np.zeros((1, self.learner.layout.width), np.float32))
            config, program = self.learner.config, partial(run_block, self.learner)
            size = config.batch_size * max(config.hidden) * max(*config.hidden, self.learner.layout.features)
            self._compiled = compiled(program, self.device, self._state, scales, draws, multiply_adds=size)

    def start(self, scales: Scales, replay: Replay, block: int) -> None:
        draws = pick(self.learner, replay, block).gathered(replay.rows)
        (self._state, result), self._settled = self._compiled(self._state, scales, draws), None
        self._results.append(jax.copy_to_host_async(result))

    def finish(self) -> BlockResult:
        return jax.tree.map(np.array, self._results.popleft())
