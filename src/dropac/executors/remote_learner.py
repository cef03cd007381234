"""The exchange between a population, in the process that holds the device, and its members, in others.

A member is an ordinary run whose engine is a seat. Each block's inputs and results cross in shared memory, which
has room for two blocks; requests, new rows and states cross by a pipe, whose closing gives the seat up.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

import jax
import numpy as np

from dropac.data.replay import Replay
from dropac.errors import InputError, TrainingError
from dropac.learner.engine import BlockResult, Engine, pick
from dropac.learner.learner import Learner
from dropac.learner.population import Inputs, NewRows, Population
from dropac.learner.state import LearnerState, RunningStats

_SLOTS = 2
_ALIGNMENT = 64


class SharedTree:
    """A tree of arrays that a process shares with those it starts."""

    def __init__(self, like: Any) -> None:
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(like)
        self._leaves = [((_SLOTS, *leaf.shape), np.dtype(leaf.dtype)) for leaf in leaves]
        sizes = (math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) for shape, dtype in self._leaves)
        *self._offsets, size = _ALIGNMENT * np.cumsum([0, *sizes])
        self._memory = RawArray("b", int(size))

    def slots(self, member: int | slice = slice(None)) -> list[Any]:
        arrays = [np.ndarray(*leaf, self._memory, at) for leaf, at in zip(self._leaves, self._offsets, strict=True)]
        return [self._structure.unflatten([array[slot, member, ...] for array in arrays]) for slot in range(_SLOTS)]


@dataclass(frozen=True)
class Seat:
    member: int
    capacity: int
    pipe: Connection
    inputs: SharedTree
    results: SharedTree


class _BlockRequest(NamedTuple):
    """None, in its place, asks for the member's state."""

    new: NewRows
    first_state: LearnerState | None


class SeatEngine(Engine):
    """`turn` is held by whichever member of a process is running, and given up only to wait for the population."""

    def __init__(self, seat: Seat, turn: threading.Lock, learner: Learner) -> None:
        self.seat, self.turn, self.learner = seat, turn, learner
        self._inputs, self._results = (shared.slots(seat.member) for shared in (seat.inputs, seat.results))
        self._started = self._finished = 0
        self._sent: list[int] = []
        self._settled: LearnerState | None = learner.initial_state()

    def set_state(self, state: LearnerState) -> None:
        self._settled = state

    def state(self) -> LearnerState:
        if self._settled is None:
            with self._waiting() as pipe:
                pipe.send(None)
                self._settled = pipe.recv()
        return self._settled

    def compile(self, scales: RunningStats) -> None:
        """The population compiles while its members warm up."""

    def start(self, scales: RunningStats, replay: Replay, block: int) -> None:
        # A step also fills in the row before it.
        positions = replay.positions_since([max(added - 1, 0) for added in self._sent or [0] * len(replay.added)])
        if positions.max() >= self.seat.capacity:
            raise InputError("This run's buffer is larger than its settings say. Resume it by itself.")
        self._sent, picks = list(replay.added), pick(self.learner, replay, block)
        jax.tree.map(np.copyto, self._inputs[self._started % _SLOTS], Inputs(scales, picks))
        request = _BlockRequest(NewRows(positions, replay.rows[positions]), None if self._started else self._settled)
        with self._waiting() as pipe:
            pipe.send(request)
        self._started, self._settled = self._started + 1, None

    def finish(self) -> BlockResult:
        with self._waiting() as pipe:
            pipe.recv()
        self._finished += 1
        return jax.tree.map(np.array, self._results[(self._finished - 1) % _SLOTS])

    @contextmanager
    def _waiting(self) -> Iterator[Connection]:
        # Sending can wait too, on a population that in turn waits for another member of this process.
        self.turn.release()
        try:
            yield self.seat.pipe
        except (EOFError, ConnectionError) as error:
            raise TrainingError("The process that held this run's population has ended. Resume the run.") from error
        finally:
            self.turn.acquire()


def serve(population: Population, pipes: Sequence[Connection], inputs: SharedTree, results: SharedTree) -> None:
    """Runs a block whenever every member that is left has asked for one. An empty seat repeats its last."""
    seated, slots = {pipe: member for member, pipe in enumerate(pipes)}, [inputs.slots(), results.slots()]
    population.compile()
    block = 0
    while requests := _gather(population, seated):
        if block == 0:
            stand_in = next(iter(requests.values()))
            population.set_states([requests.get(member, stand_in).first_state for member in range(len(pipes))])
        population.write({member: request.new for member, request in requests.items()})
        jax.tree.map(np.copyto, slots[1][block % _SLOTS], population.run(slots[0][block % _SLOTS]))
        for pipe in seated:
            with suppress(ConnectionError):
                pipe.send(None)
        block += 1


def _gather(population: Population, seated: dict[Any, int]) -> dict[int, Any]:
    requests, awaited = {}, set(seated)
    while awaited:
        ready: list[Any] = wait(awaited)
        for pipe in ready:
            try:
                if (request := pipe.recv()) is None:
                    pipe.send(population.state_of(seated[pipe]))
                    continue
                requests[seated[pipe]] = request
            except (EOFError, OSError):
                del seated[pipe]
            awaited.remove(pipe)
    return requests
