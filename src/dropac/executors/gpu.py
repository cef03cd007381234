"""Finishes many runs as populations: the updates in this process, and the environments in one process a core."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import Pipe
from typing import Any, NamedTuple

import jax
import psutil

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.envs.source import opened, stored_id
from dropac.errors import DropacError
from dropac.executors.processes import Report, portable, run_jobs, usable_cores
from dropac.executors.remote_learner import Seat, SeatEngine, SharedTree, serve
from dropac.learner.population import Population, program_of
from dropac.runs.jobs import Job, Outcome, finish

_MOST_A_CORE = 32
"""More gain no speed, and would overfill the pipe through which a new process is given them."""
_MEMORY_SHARE = 0.6
_BYTES_BESIDE_THE_BUFFER = 40_000_000
_CHECKPOINT_SECONDS = 600
"""A member's checkpoint holds up all the others."""


class Member(NamedTuple):
    number: int
    """The job's place among those given."""
    job: Job
    config: Config
    layout: RowLayout
    capacity: int


def members_among(jobs: dict[int, Job]) -> list[Member]:
    """Those that can join a population: a run from a log cannot, nor one whose fault should be reported alone."""
    known: dict[str, tuple[RowLayout, int]] = {}
    members = []
    for number, job in jobs.items():
        try:
            manifest = job.folder.manifest()
            config = manifest.config.resumed_with(job.changes)
            if manifest.from_log or "custom" in (config.target, config.schedule):
                continue
            env = (job.code.env or stored_id(manifest.env), config.env_kwargs, None, config.n_envs)
            if repr(env) not in known:
                with opened(*env) as stepper:
                    known[repr(env)] = RowLayout.of(stepper.spaces), stepper.count
        except DropacError:
            continue
        layout, streams = known[repr(env)]
        capacity = min(config.buffer_size, job.goal) if streams == 1 else max(config.buffer_size, streams)
        members.append(Member(number, job, config, layout, capacity))
    return members


def grouped(members: Sequence[Member]) -> list[list[Member]]:
    groups: dict[Hashable, list[Member]] = defaultdict(list)
    for member in members:
        groups[program_of(member.config, member.layout)].append(member)
    return list(groups.values())


def finish_members(members: Sequence[Member], device: Any, on_progress: Callable[[Any], Any]) -> dict[int, Outcome]:
    """By the jobs' numbers. `on_progress` gets a job's number and its latest record."""
    if hasattr(psutil, "RLIMIT_NOFILE"):
        # Each member takes two open files here, and the usual soft limit is 1,024.
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_NOFILE, (process.rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    outcomes: dict[int, Outcome] = {}
    for wave in _waves(members, device):
        outcomes |= _finish_wave(wave, device, on_progress)
        if None in outcomes.values():
            break
    return outcomes


def _stepping_cores() -> int:
    """One core is left to feed the device."""
    return max(len(usable_cores()) - 1, 1)


def _waves(members: Sequence[Member], device: Any) -> Iterator[list[Member]]:
    """As many at a time as the memory of both the host and the device holds."""
    host = psutil.virtual_memory().available
    budget = _MEMORY_SHARE * min(host, (device.memory_stats() or {}).get("bytes_limit", host))
    wave: list[Member] = []
    used = 0
    for group in grouped(members):
        size = 4 * group[0].layout.width * max(member.capacity for member in group) + _BYTES_BESIDE_THE_BUFFER
        for member in group:
            if wave and (used + size > budget or len(wave) == _MOST_A_CORE * _stepping_cores()):
                yield wave
                wave, used = [], 0
            wave.append(member)
            used += size
    if wave:
        yield wave


def _finish_wave(wave: list[Member], device: Any, on_progress: Callable[[Any], Any]) -> dict[int, Outcome]:
    groups, served = grouped(wave), []
    seated: list[tuple[Member, Seat]] = []
    with ThreadPoolExecutor(len(groups)) as threads:

        def leave_seats_to_members() -> None:
            for _, seat in seated:
                seat.pipe.close()

        try:
            for group in groups:
                seats, server = _seated(group, device)
                seated += zip(group, seats, strict=True)
                served.append(threads.submit(server))
            count = min(len(wave), _stepping_cores())
            crews = [seated[first::count] for first in range(count)]
            results = run_jobs([partial(_finish_crew, crew) for crew in crews], on_progress, leave_seats_to_members)
        finally:
            leave_seats_to_members()
    outcomes = {
        member.number: result[place] if isinstance(result, list) else result
        for crew, result in zip(crews, results, strict=True)
        for place, (member, _) in enumerate(crew)
    }
    for group, future in zip(groups, served, strict=True):
        if isinstance(fault := future.exception(), Exception):
            outcomes |= {member.number: fault for member in group if isinstance(outcomes[member.number], Exception)}
    return outcomes


def _seated(group: list[Member], device: Any) -> tuple[list[Seat], Callable[[], None]]:
    """The members' seats, and the function that serves them."""
    capacity = max(member.capacity for member in group)
    population = Population([member.config for member in group], group[0].layout, capacity, device)
    shared = SharedTree(population.inputs), SharedTree(population.results)
    near_ends, far_ends = zip(*(Pipe() for _ in group), strict=True)

    def server() -> None:
        try:
            serve(population, near_ends, *shared)
        finally:
            for pipe in near_ends:
                pipe.close()

    return [Seat(member, capacity, pipe, *shared) for member, pipe in enumerate(far_ends)], server


def _finish_crew(crew: list[tuple[Member, Seat]], report: Report) -> list[Outcome]:
    """The members of one process. Each is a thread, and they take turns."""
    jax.config.update("jax_platforms", "cpu")
    turn = threading.Lock()

    def finish_member(member: Member, seat: Seat) -> Outcome:
        code = member.job.code._replace(engine=partial(SeatEngine, seat, turn))
        job = replace(member.job, code=code, checkpoint_seconds=_CHECKPOINT_SECONDS)
        with turn, seat.pipe:
            try:
                return finish(job, lambda record: report((member.number, record)))
            except Exception as error:
                return portable(error)

    with ThreadPoolExecutor(len(crew)) as threads:
        return list(threads.map(finish_member, *zip(*crew, strict=True)))
