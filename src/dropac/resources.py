"""The cores and the memory that this process may use, within the limits of a container or a Slurm job."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEGABYTE = 2**20


class _MemoryFiles(NamedTuple):
    """What one version of cgroups calls its memory figures."""

    limit: str
    usage: str
    cache: tuple[str, str]
    """The entries of `memory.stat` that count cached files. The system frees that memory when it is needed."""


_MEMORY_V2 = _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file"))
_MEMORY_V1 = _MemoryFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)


def allowed_cores() -> list[int]:
    """Returns the ids of the cores that this process may run on. A quota may allow fewer at a time."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count() -> int:
    """Returns how many cores this process can keep busy."""
    slurm = _slurm_number("SLURM_CPUS_PER_TASK") or _slurm_number("SLURM_CPUS_ON_NODE") or math.inf
    quotas = [_cpu_quota(cgroup) for cgroup in _cgroups("cpu")]
    return math.ceil(min(len(allowed_cores()), slurm, *quotas))


def available_memory() -> int:
    """Returns how many more bytes this process can use."""
    in_cgroups = [_memory_left(cgroup, files) for cgroup in _cgroups("memory") for files in (_MEMORY_V1, _MEMORY_V2)]
    return max(int(min(psutil.virtual_memory().available, _slurm_memory_left(), *in_cgroups)), 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of all above it, because the limits of each one apply.

    Some may not exist: a container often has its own cgroup mounted at the root.
    """
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        # Version 2 has one tree for all controllers, and its line names none.
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(name.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / path for path in (own, *own.parents))


def _cpu_quota(cgroup: Path) -> float:
    """Returns the cgroup's share of processor time, in cores."""
    version_1 = [_read(cgroup / "cpu.cfs_quota_us"), _read(cgroup / "cpu.cfs_period_us")]
    quota, period = _read(cgroup / "cpu.max").split() or version_1
    # No limit is written as "max" or -1.
    return int(quota) / int(period) if quota.isdigit() else math.inf


def _memory_left(cgroup: Path, files: _MemoryFiles) -> float:
    limit = _read(cgroup / files.limit)
    if not limit.isdigit():
        return math.inf
    statistics = dict(line.split() for line in _read(cgroup / "memory.stat").splitlines())
    cached = sum(int(statistics.get(name, 0)) for name in files.cache)
    used = int(_read(cgroup / files.usage) or 0)
    return int(limit) - used + cached


def _slurm_memory_left() -> float:
    """Returns what is left of the job's memory, for clusters that enforce it without cgroups."""
    for_cores = _slurm_number("SLURM_MEM_PER_CPU") * _slurm_number("SLURM_CPUS_ON_NODE")
    megabytes = _slurm_number("SLURM_MEM_PER_NODE") or for_cores
    return megabytes * _MEGABYTE - psutil.Process().memory_info().rss if megabytes else math.inf


def _slurm_number(variable: str) -> int:
    """Returns 0 if the variable is not set. For Slurm too, 0 means no limit."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else 0


def _read(path: Path) -> str:
    """Returns the file's text, or nothing on a system that does not have this file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
