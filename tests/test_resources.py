import os
from types import SimpleNamespace

import psutil
import pytest

from dropac import resources

GB = 2**30


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A host with 64 cores and 500 GB free. Returns a function that writes its cgroup files."""
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "allowed_cores", lambda: list(range(64)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GB))
    for variable in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(variable)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


NO_LIMIT_V1 = {
    "own": "4:memory:/\n1:cpu:/",
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100_000,
    "memory/memory.limit_in_bytes": 9223372036854771712,
    "memory/memory.usage_in_bytes": GB,
}
NO_LIMIT_V2 = {"own": "0::/", "cpu.max": "max 100000", "memory.max": "max", "memory.current": GB}
DOCKER_V1 = {
    "own": "9:name=systemd:/docker/abc\n4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n0::/",
    "cpu,cpuacct/cpu.cfs_quota_us": 50_000,
    "cpu,cpuacct/cpu.cfs_period_us": 100_000,
    "memory/memory.limit_in_bytes": 8 * GB,
    "memory/memory.usage_in_bytes": 7 * GB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GB}\ntotal_active_file {GB}",
}
DOCKER_V2 = {
    "own": "0::/",
    "cpu.max": "250000 100000",
    "memory.max": 4 * GB,
    "memory.current": 3 * GB,
    "memory.stat": f"anon {2 * GB}\ninactive_file {GB}\nactive_file 0",
}
LIMIT_ON_A_PARENT = {
    "own": "0::/slurm/job_7/step_0",
    "slurm/job_7/step_0/cpu.max": "800000 100000",
    "slurm/job_7/step_0/memory.max": "max",
    "slurm/job_7/cpu.max": "400000 100000",
    "slurm/job_7/memory.max": 16 * GB,
    "slurm/job_7/memory.current": 6 * GB,
    "slurm/job_8/memory.max": GB,
}
OVER_THE_LIMIT = {"own": "0::/", "memory.max": GB, "memory.current": GB + 4096}


@pytest.mark.parametrize(
    ("files", "cores", "gigabytes"),
    [
        ({}, 64, 500),
        (NO_LIMIT_V1, 64, 500),
        (NO_LIMIT_V2, 64, 500),
        (DOCKER_V1, 1, 4),
        (DOCKER_V2, 3, 2),
        (LIMIT_ON_A_PARENT, 4, 10),
        (OVER_THE_LIMIT, 64, 0),
    ],
)
def test_the_tightest_cgroup_limit_applies(system, files, cores, gigabytes):
    system(files)
    assert (resources.core_count(), resources.available_memory()) == (cores, gigabytes * GB)


@pytest.mark.parametrize(
    ("variables", "cores", "gigabytes"),
    [
        ({"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 8, "MEM_PER_NODE": 16_384}, 4, 15),
        ({"CPUS_ON_NODE": 8, "MEM_PER_CPU": 1024}, 8, 7),
        ({"CPUS_ON_NODE": 128, "MEM_PER_NODE": 0}, 64, 500),
    ],
)
def test_slurm_s_limits_apply_without_cgroups(system, monkeypatch, variables, cores, gigabytes):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (resources.core_count(), resources.available_memory()) == (cores, gigabytes * GB)
