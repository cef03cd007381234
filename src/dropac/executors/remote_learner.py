"""How the members of a population, in worker processes, have their updates made by the process that holds the GPU.

A member is an ordinary run with a `RemoteEngine`. The inputs, new buffer rows and results of each block of updates pass
through shared memory. Requests, learner states and the rows that do not fit there pass through a pipe.
"""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.sharedctypes import RawArray
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import numpy as np

from dropac.data.replay import Replay
from dropac.errors import InputError, TrainingError
from dropac.executors.turns import Turns
from dropac.learner.engine import ALIGNMENT, BlockResult, Engine
from dropac.learner.learner import Learner
from dropac.learner.population import Inputs, NewRows, Population
from dropac.learner.state import LearnerState, RunningStats

_SLOTS = 2
"""Shared memory has room for the block that is running and for the next one."""
_POLL_SECONDS = 1.0
_LONGEST_NAP_SECONDS = 0.01

Tree = TypeVar("Tree")


class SharedTree(Generic[Tree]):
    """A tree of arrays that a process shares with the processes that it starts."""

    def __init__(self, like: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self._leaves = [((_SLOTS, *leaf.shape), np.dtype(leaf.dtype)) for leaf in leaves]
        sizes = (math.ceil(math.prod(shape) * dtype.itemsize / ALIGNMENT) for shape, dtype in self._leaves)
        *self._offsets, size = ALIGNMENT * np.cumsum([0, *sizes])
        self._memory = RawArray("b", int(size))

    def slots(self, member: int | slice = slice(None)) -> list[Tree]:
        """Returns a view of each slot, for one member or for all."""
        arrays = [np.ndarray(*leaf, self._memory, at) for leaf, at in zip(self._leaves, self._offsets, strict=True)]
        return [
            jax.tree.unflatten(self._structure, [array[slot, member, ...] for array in arrays])
            for slot in range(_SLOTS)
        ]


class Channel(NamedTuple):
    """One member's connection to its population."""

    member: int
    capacity: int
    pipe: Connection
    inputs: SharedTree[Inputs]
    writes: SharedTree[NewRows]
    results: SharedTree[BlockResult]


class _BlockRequest(NamedTuple):
    """It is sent as None if it holds nothing, as it does for nearly every block."""

    more_rows: NewRows | None = None
    first_state: LearnerState | None = None


_STATE_REQUEST = "state"


class MaskedMemberError(TrainingError):
    """A member's environment has turned out to give masks, which a population's rows lack."""


class RemoteEngine(Engine):
    """A member's engine. The member ends its turn with each block that it starts, and whenever it has to wait."""

    def __init__(self, channel: Channel, turns: Turns, learner: Learner) -> None:
        self.learner = learner
        self._channel = channel
        self._turns = turns
        self._inputs = [jax.tree.leaves(slot) for slot in channel.inputs.slots(channel.member)]
        self._writes = channel.writes.slots(channel.member)
        self._results = channel.results.slots(channel.member)
        self._blocks_started = 0
        self._blocks_finished = 0
        self._rows_sent: list[int] = []
        self._state: LearnerState | None = learner.initial_state()
        """None while the population holds a newer one."""

    def set_state(self, state: LearnerState) -> None:
        self._state = state

    def state(self) -> LearnerState:
        if self._state is None:
            with self._waiting() as pipe:
                pipe.send(_STATE_REQUEST)
                self._state = pipe.recv()
        return self._state

    def compile(self, stats: RunningStats, replay: Replay) -> None:
        """Does nothing: the population compiles while its members warm up."""

    def start(self, stats: RunningStats, replay: Replay, block: int) -> None:
        if replay.closed is not None:
            raise MaskedMemberError("A run with action masks needs a process of its own.")
        slot = self._blocks_started % _SLOTS
        inputs = jax.tree.leaves(Inputs.of(self.learner, stats, replay, block))
        for shared, leaf in zip(self._inputs[slot], inputs, strict=True):
            shared[...] = leaf
        more_rows = self._new_rows(replay).fill(self._writes[slot])
        if self._blocks_started and more_rows is None:
            with self._connected() as pipe:
                pipe.send(None)
            self._turns.pass_on()
        else:
            # A long message can block, on a population that is itself waiting for another member of this worker.
            with self._waiting() as pipe:
                pipe.send(_BlockRequest(more_rows, None if self._blocks_started else self._state))
        self._blocks_started += 1
        self._state = None

    def finish(self) -> BlockResult:
        """The result is a view of shared memory, which holds until the block after the next one starts."""
        with self._connected() as pipe:
            if not pipe.poll():
                with self._waiting():
                    pipe.poll(None)
            pipe.recv_bytes()
        result = self._results[self._blocks_finished % _SLOTS]
        self._blocks_finished += 1
        return result

    def _new_rows(self, replay: Replay) -> NewRows:
        sent = self._rows_sent or [0] * len(replay.added)
        # A step also fills in the row before it, so that row is sent again.
        positions = replay.positions_since([max(count - 1, 0) for count in sent])
        if positions.max() >= self._channel.capacity:
            raise InputError("This run's buffer is larger than its settings say. Resume it by itself.")
        self._rows_sent = list(replay.added)
        return NewRows(positions, replay.rows.take(positions, axis=0))

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        try:
            yield self._channel.pipe
        except (EOFError, ConnectionError) as error:
            raise TrainingError("The process that held this run's population has ended. Resume the run.") from error

    @contextmanager
    def _waiting(self) -> Iterator[Connection]:
        """Lets the worker's other members run meanwhile."""
        self._turns.release()
        try:
            with self._connected() as pipe:
                yield pipe
        finally:
            self._turns.acquire()


class PopulationServer(threading.Thread):
    """Runs a block whenever every remaining member has asked for one. A member that has left repeats its last block."""

    def __init__(self, population: Population, jobs: Sequence[int], capacity: int) -> None:
        super().__init__()
        self.error: Exception | None = None
        self.channels: dict[int, Channel] = {}
        """By the index of each member's job."""
        self._population = population
        self._inputs = SharedTree(population.inputs)
        self._writes = SharedTree(population.blank_write())
        self._results = SharedTree(population.results)
        self._members: dict[Connection, int] = {}
        self._left: set[int] = set()
        for member, job in enumerate(jobs):
            own_end, member_end = Pipe()
            self._members[own_end] = member
            self.channels[job] = Channel(member, capacity, member_end, self._inputs, self._writes, self._results)

    def remove(self, job: int) -> None:
        """Stops waiting for a member. Its pipe may never close, if an environment has forked a process."""
        self._left.add(self.channels[job].member)

    def run(self) -> None:
        try:
            self._population.compile()
            self._serve()
        except Exception as error:
            self.error = error
        finally:
            for pipe in self._members:
                pipe.close()

    def _serve(self) -> None:
        inputs = self._inputs.slots()
        writes = self._writes.slots()
        results = self._results.slots()
        block = 0
        while requests := self._gather_requests():
            if block == 0:
                self._set_first_states(requests)
            slot = block % _SLOTS
            more_rows = {member: request.more_rows for member, request in requests.items() if request.more_rows}
            self._population.write(writes[slot], more_rows)
            jax.tree.map(np.copyto, results[slot], self._population.run(inputs[slot]))
            for pipe in (pipe for pipe, member in self._members.items() if member in requests):
                with suppress(ConnectionError):
                    pipe.send_bytes(b"")
            block += 1

    def _set_first_states(self, requests: dict[int, _BlockRequest]) -> None:
        """A member that left before its first block gets another's state, which nothing will read."""
        stand_in = next(iter(requests.values()))
        states = [requests.get(member, stand_in).first_state for member in self._members.values()]
        self._population.set_states(cast(list[LearnerState], states))

    def _gather_requests(self) -> dict[int, _BlockRequest]:
        """Returns a block request from each remaining member, and meanwhile answers requests for states."""
        requests: dict[int, _BlockRequest] = {}
        awaited = dict(self._members)
        started = time.monotonic()
        while awaited := {pipe: member for pipe, member in awaited.items() if member not in self._left}:
            # Waking costs more than reading a request, so they are left to pile up. The longer the members take, the
            # more time the device has to spare.
            time.sleep(min((time.monotonic() - started) / 2, _LONGEST_NAP_SECONDS))
            for pipe in cast(list[Connection], wait(awaited, _POLL_SECONDS)):
                try:
                    request = pipe.recv() or _BlockRequest()
                    if isinstance(request, _BlockRequest):
                        requests[awaited.pop(pipe)] = request
                    else:
                        pipe.send(self._population.state_of(awaited[pipe]))
                except (EOFError, OSError):
                    self._left.add(awaited[pipe])
        return requests
