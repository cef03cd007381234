"""Trains jobs as populations: their updates together in this process, and their environments in worker processes."""

import os
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import psutil

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.envs.goals import why_no_goals
from dropac.envs.source import opened, stored_id
from dropac.envs.stepping import Stepper
from dropac.executors.executor import Died, Ended, Message, Report, Task
from dropac.executors.processes import ProcessExecutor
from dropac.executors.remote_learner import Channel, MaskedMemberError, PopulationServer, RemoteEngine
from dropac.executors.turns import Turns
from dropac.inference.history import History
from dropac.learner.population import Population, program_of
from dropac.resources import available_memory, core_count
from dropac.runs.folder import Manifest
from dropac.runs.jobs import Job, Outcome, finish

_MAX_MEMBERS_PER_WORKER = 32
"""More gain no speed, and would overfill the pipe that passes them to a new process."""
_MEMORY_SHARE = 0.6
_BYTES_BESIDES_BUFFER = 40_000_000
_CHECKPOINT_SECONDS = 600
"""Long, because all members wait while one of them saves."""

_RUNNING = Turns()
"""Held by the one member of a worker that is running, so that environments need not be safe for threads."""


class Member(NamedTuple):
    """A job that can join a population."""

    job: int
    config: Config
    layout: RowLayout
    capacity: int
    """The rows that its replay buffer needs."""


class _EnvTraits(NamedTuple):
    """What an environment shows of itself."""

    layout: RowLayout
    n_envs: int
    has_goals: bool
    has_masks: bool

    @classmethod
    def of(cls, stepper: Stepper) -> "_EnvTraits":
        if stepper.spaces.actions.discrete:
            stepper.reset(0)
        return cls(RowLayout.of(stepper.spaces), stepper.count, not why_no_goals(stepper), stepper.masks is not None)


class PopulationExecutor(ProcessExecutor):
    """Trains in waves, each with as many members as fit in memory. The other jobs then get a process each.

    So do the members of a worker that died, because one of them may be the cause, and a member whose masks show late.

    Args:
        jobs: The runs to finish.
        device: Where the populations' updates run.
        on_device: The indices of the jobs that may use that device.
    """

    def __init__(self, jobs: Sequence[Job], device: jax.Device, on_device: Sequence[int]) -> None:
        super().__init__(jobs)
        self.description = f"on the GPU, {device.device_kind}"
        self._device = device
        self._on_device = on_device
        self._waves: deque[list[Member]] | None = None
        self._servers: dict[int, PopulationServer] = {}
        """The server of each job in the current wave."""

    def close(self) -> None:
        super().close()
        for index, server in self._servers.items():
            server.remove(index)
        while self._servers:
            self._servers.popitem()[1].join()

    def _start_waiting_jobs(self) -> None:
        if self._waves is None:
            self._waves = deque(_waves(find_members(self.jobs, self._on_device), self._device))
        if self._servers:
            if self._is_busy():
                return
            self.close()
        if self._waves:
            self._start_wave(self._waves.popleft())
        else:
            super()._start_waiting_jobs()

    def _receive(self, stop: bool) -> list[Message]:
        messages = super()._receive(stop)
        for position, message in enumerate(messages):
            if isinstance(message, Ended | Died) and (server := self._servers.get(message.job)):
                server.remove(message.job)
                # A member only sees that its server has gone, and not why.
                if server.error and isinstance(message, Ended) and isinstance(message.outcome, Exception):
                    messages[position] = Ended(message.job, server.error)
        masked = [each for each in messages if isinstance(each, Ended) and isinstance(each.outcome, MaskedMemberError)]
        self._waiting.extend(each.job for each in masked)
        return [each for each in messages if each not in masked]

    def _start_wave(self, wave: list[Member]) -> None:
        _allow_many_open_files()
        tasks: list[tuple[int, Task]] = []
        with ExitStack() as worker_ends:
            for group in by_program(wave):
                for index, channel in self._serve(group).items():
                    worker_ends.enter_context(channel.pipe)
                    self._waiting.remove(index)
                    tasks.append((index, partial(_finish_member, self.jobs[index], channel)))
            workers = min(len(tasks), _stepping_cores())
            with _one_blas_thread():
                for first in range(workers):
                    self._add_worker(dict(tasks[first::workers]))

    def _serve(self, group: list[Member]) -> dict[int, Channel]:
        """Starts the group's population, and returns each job's channel to it."""
        capacity = max(member.capacity for member in group)
        population = Population([member.config for member in group], group[0].layout, capacity, self._device)
        server = PopulationServer(population, [member.job for member in group], capacity)
        server.start()
        self._servers |= dict.fromkeys(server.channels, server)
        return server.channels


def find_members(jobs: Sequence[Job], indices: Sequence[int]) -> list[Member]:
    """Returns the jobs at `indices` that can join a population."""
    known: dict[str, _EnvTraits] = {}
    members = []
    for index in indices:
        # A job that fails here fails again in a process of its own, which reports the error.
        with suppress(Exception):
            job = jobs[index]
            manifest = job.folder.manifest()
            config = manifest.config.resumed_with(job.changes)
            if _needs_the_host(job, manifest, config):
                continue
            env = (job.objects.env or stored_id(manifest.env), config.env_kwargs, None, config.n_envs)
            if repr(env) not in known:
                with opened(*env) as stepper:
                    known[repr(env)] = _EnvTraits.of(stepper)
            layout, n_envs, has_goals, has_masks = known[repr(env)]
            if has_masks or (has_goals and config.hindsight is None):
                continue
            capacity = min(config.buffer_size, job.goal) if n_envs == 1 else max(config.buffer_size, n_envs)
            members.append(Member(index, config, layout, capacity))
    return members


def _needs_the_host(job: Job, manifest: Manifest, config: Config) -> bool:
    """A population gathers plain rows on its device, updates at a steady pace, and runs none of the user's code."""
    has_controller = manifest.warmup_policy or job.objects.warmup_policy is not None
    builds_rows = manifest.from_log or History.of(config, (), 0) or config.hindsight or has_controller
    return bool(builds_rows or config.update_between_episodes or "custom" in (config.target, config.schedule))


def by_program(members: Sequence[Member]) -> list[list[Member]]:
    """Returns the members in groups that can share one compiled update."""
    groups: dict[Hashable, list[Member]] = defaultdict(list)
    for member in members:
        groups[program_of(member.config, member.layout)].append(member)
    return list(groups.values())


def _waves(members: Sequence[Member], device: jax.Device) -> Iterator[list[Member]]:
    """Yields as many members at a time as the workers, the host's memory and the device's memory can hold."""
    host_bytes = available_memory()
    device_bytes = (device.memory_stats() or {}).get("bytes_limit", host_bytes)
    budget = _MEMORY_SHARE * min(host_bytes, device_bytes)
    max_members = _MAX_MEMBERS_PER_WORKER * _stepping_cores()
    wave: list[Member] = []
    used = 0
    for group in by_program(members):
        size = 4 * group[0].layout.width * max(member.capacity for member in group) + _BYTES_BESIDES_BUFFER
        for member in group:
            if wave and (used + size > budget or len(wave) == max_members):
                yield wave
                wave = []
                used = 0
            wave.append(member)
            used += size
    if wave:
        yield wave


def _stepping_cores() -> int:
    """Returns how many cores step environments. One is left to feed the device."""
    return max(core_count() - 1, 1)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """For the processes that start meanwhile. After each product, BLAS's threads spin on the other workers' cores."""
    name = "OPENBLAS_NUM_THREADS"
    with ExitStack() as undo:
        if name not in os.environ:
            os.environ[name] = "1"
            undo.callback(os.environ.pop, name)
        yield


def _allow_many_open_files() -> None:
    """Each member takes two open files in this process, and the usual soft limit is 1,024."""
    if sys.platform == "linux":
        process = psutil.Process()
        _, hard_limit = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _finish_member(job: Job, channel: Channel, report: Report) -> Outcome:
    """Finishes a job in a worker, with its updates made by its population."""
    objects = job.objects._replace(engine=partial(RemoteEngine, channel, _RUNNING))
    with _RUNNING, channel.pipe:
        jax.config.update("jax_platforms", "cpu")
        return finish(replace(job, objects=objects, checkpoint_seconds=_CHECKPOINT_SECONDS), report)
