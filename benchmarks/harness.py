"""What the benchmarks share: cores, intervals, peers in environments of their own, and policies to log from."""

import json
import multiprocessing
import operator
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import dropac
from dropac.executors.processes import claim_free_core
from dropac.maths.intervals import mean_interval
from dropac.resources import core_count

COMMAND = (sys.executable, "-m", "dropac")
HERE = Path(__file__).resolve().parent
SCRATCH = HERE.parent / "build" / "benchmarks"
"""Peers' environments and trained policies are kept here between runs."""
LOGGING_SAC = {"learning_rate": 1e-3, "model_lr_scale": 0.3, "tau": 0.01, "recency": 1, "reward_decay": 0}
LOGGING_SAC |= {"reward_unit": 1, "policy_tau": 1, "action_entropy": -0.5, "learning_starts": 2000}
"""Spelled out, so that the policies which make the logs keep their skill when the defaults improve."""


def across_cores(calls):
    """The results of picklable calls that take no arguments, one process a core."""
    with ProcessPoolExecutor(core_count(), multiprocessing.get_context("spawn"), claim_free_core) as pool:
        return list(pool.map(operator.call, calls))


def kept_in(file, run, *arguments):
    """The result of `run`, which is kept in `file` as JSON, so that a stopped benchmark goes on."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(run(*arguments)))
    return json.loads(file.read_text())


def interval(values, digits=0):
    """The mean ± the half-width of its 95% interval."""
    bounds = mean_interval(list(values))
    return f"{np.mean(values):.{digits}f}" + (f" ± {(bounds[1] - bounds[0]) / 2:.{digits}f}" if bounds else "")


def ratio(ours, theirs):
    """The medians of paired repeats, and the median and range of their ratios."""
    ratios = np.divide(ours, theirs)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{np.median(ours):.0f} against {np.median(theirs):.0f}: {np.median(ratios):.2f}× ({spread})"


def steps_a_second(agent, steps):
    started = time.perf_counter()
    agent.learn(steps)
    return steps / (time.perf_counter() - started)


def wall_seconds(line, folder, cores=None, **variables):
    """Of a whole `dropac` process, on these cores and with these environment variables."""
    pinning = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
    started, command = time.perf_counter(), [*pinning, *COMMAND, *line.split()]
    subprocess.run(command, check=True, capture_output=True, cwd=folder, env=os.environ | variables)
    return time.perf_counter() - started


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    return f"{core_count()} cores of {names[0].split(': ')[1] if names else platform.processor()}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def peer_python(peer):
    """An interpreter with `peers/PEER.txt` installed from PyPI. DROPAC_PEER_PYTHON names one that is ready."""
    if "DROPAC_PEER_PYTHON" in os.environ:
        return os.environ["DROPAC_PEER_PYTHON"]
    folder = SCRATCH / f"venv-{peer}"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-qr", HERE / "peers" / f"{peer}.txt"], check=True)
        (folder / "ready").touch()
    return str(folder / "bin/python")


def run_peer(peer, script, variables=None, **arguments):
    """Runs `peers/SCRIPT.py` with these environment variables and its arguments as JSON. Its last line is JSON."""
    command = [peer_python(peer), HERE / "peers" / f"{script}.py", json.dumps(arguments)]
    SCRATCH.mkdir(parents=True, exist_ok=True)
    environment = os.environ | (variables or {})
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=SCRATCH, env=environment).stdout
    return json.loads(output.splitlines()[-1])


def save_for_d3rlpy(log, folder):
    """Writes the arrays that d3rlpy's MDPDataset takes, and returns the file's path."""
    path = str(Path(folder, "log.npz"))
    arrays = {"observations": log.observations, "actions": log.actions, "rewards": log.rewards}
    arrays |= {"terminals": log.terminated, "timeouts": log.truncated}
    np.savez(path, **{name: array.astype(np.float32) for name, array in arrays.items()})
    return path


def snapshots(env, steps):
    """Policies of rising skill: one SAC run on clean rewards, after each of these step counts."""
    paths = [SCRATCH / "policies" / f"{env}-{count}.safetensors" for count in steps]
    if not all(path.exists() for path in paths):
        with dropac.SAC(env, seed=1000, device="cpu", **LOGGING_SAC) as agent:
            for count, path in zip(steps, paths, strict=True):
                agent.learn(count - agent.num_timesteps).save(path)
    return [dropac.load(path) for path in paths]
