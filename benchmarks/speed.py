"""Speed and memory, with the peer timed in the same run. Run it on an idle machine.

python benchmarks/speed.py [equal] [throughput] [rltools] [demo] [capacity] [million]
"""

import argparse
import json
import subprocess
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from harness import COMMAND, hardware, print_table, ratio, run_peer, steps_a_second, wall_seconds
from scipy.stats import gmean

import dropac

HOPPER = "Hopper-v5"
TASKS = ("Pendulum-v1", HOPPER, "Walker2d-v5", "Humanoid-v5")


def warmed(algo, env=HOPPER, **options):
    agent = getattr(dropac, algo)(env, device="cpu", seed=0, **options)
    return agent.learn(agent.config.learning_starts + 320)


def equal(repeats):
    """Textbook SAC against SBX's, which has the same sizes. Repeats are interleaved, after compilation."""
    ratios = []
    for env in TASKS:
        agent = warmed("SAC", env, preset="textbook")
        peer = partial(run_peer, "sb3", "sb3_train", task="throughput", algo="SAC", env=env, warm=420, steps=1600)
        ours, theirs = np.transpose([(steps_a_second(agent, 1600), peer()["steps_a_second"]) for _ in range(repeats)])
        ratios.append(np.median(ours / theirs))
        yield f"{env}, steps a second", ratio(ours, theirs)
    yield "geometric mean", f"{gmean(ratios):.2f}×"


def throughput(repeats):
    """Medians of interleaved repeats, after warm-up and compilation on both sides."""
    agents = {algo: warmed(algo, preset="textbook") for algo in ("SAC", "TD3")}
    agents |= {target: warmed("SAC", target=target) for target in ("dr", "td")}
    ours, peer = {name: [] for name in agents}, {"SAC": [], "TD3": []}
    for _ in range(repeats):
        for algo, runs in peer.items():
            runs.append(run_peer("sb3", "sb3_train", task="throughput", algo=algo, env=HOPPER, warm=420, steps=2400))
            ours[algo].append(steps_a_second(agents[algo], 2400))
        for target in ("dr", "td"):
            ours[target].append(steps_a_second(agents[target], 6400))
    sbx = {algo: [run["steps_a_second"] for run in runs] for algo, runs in peer.items()}
    for algo in sbx:
        yield f"textbook {algo} against SBX, steps a second", ratio(ours[algo], sbx[algo])
    yield "default SAC against SBX's, steps a second", ratio(ours["dr"], sbx["SAC"])
    yield "default SAC, `dr` against `td`, steps a second", ratio(ours["dr"], ours["td"])
    agent, observation = agents["SAC"], np.ones(11)
    our_us = 1000 * min(timeit.repeat(lambda: agent.predict(observation, deterministic=True), number=1000, repeat=5))
    their_us = min(run["predict_us"] for run in peer["SAC"])
    yield "one `predict` at 2×256, against SBX", f"{our_us:.1f} µs against {their_us:.1f}: {their_us / our_us:.1f}×"


def rltools(repeats):
    """At RLtools' own defaults: 2×64 units, batch 100, and every network updated at every step."""
    agent = dropac.SAC("Pendulum-v1", preset="textbook", hidden=(64, 64), batch_size=100, device="cpu", seed=0)
    agent.learn(500)
    # RLtools at its best. Threads slow products this small, and an old OpenBLAS misses a new processor's AVX-512.
    blas = {"OPENBLAS_NUM_THREADS": "1"}
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        blas["OPENBLAS_CORETYPE"] = "SkylakeX"
    peer = partial(run_peer, "rltools", "rltools_sac", blas, warm=500, steps=8000)
    speeds = [(steps_a_second(agent, 8000), peer()["steps_a_second"]) for _ in range(repeats)]
    yield "small SAC on Pendulum against RLtools, steps a second", ratio(*np.transpose(speeds))


def demo(repeats):
    with tempfile.TemporaryDirectory() as folder:
        line = "train Pendulum-v1 --noise gaussian:3 --steps 15000 --eval-every 2500"
        cold, warm = (wall_seconds(line, folder, XDG_CACHE_HOME=folder) for _ in range(2))
        yield "the demo, with a cold and a warm cache", f"{cold:.0f} s, {warm:.0f} s"


def capacity(repeats):
    small, large = (warmed("SAC", buffer_size=size) for size in (1000, 1_000_000))
    speeds = np.array([[steps_a_second(agent, 6400) for agent in (large, small)] for _ in range(repeats)])
    yield "steps a second at capacity 1,000,000 against 1,000", ratio(*speeds.T)


def million(repeats):
    """One whole run from the command line, which goes on for a fifth more once its buffer is full."""
    with tempfile.TemporaryDirectory() as folder:
        line = f"train HalfCheetah-v5 --noise gaussian:3 --steps 1200000 --json --out {folder}"
        process = psutil.Popen([*COMMAND, *line.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        timing, samples = Path(folder, "seed-0", "timing.jsonl"), []
        while process.poll() is None:
            lines = timing.read_text().splitlines()[:-1] if timing.exists() else []
            samples.append((json.loads(lines[-1])["step"] if lines else 0, process.memory_info().rss / 1e6))
            time.sleep(0.1)
        run = json.loads(process.stdout.read())["runs"][0]
    steps, megabytes = np.transpose(samples)
    early, late = (np.median(megabytes[np.abs(steps - at) < 10_000]) for at in (1_015_000, 1_185_000))
    yield "1,200,000 steps of HalfCheetah at σ = 3: peak memory", f"{megabytes.max():.0f} MB"
    yield "its memory at 1,015,000 and 1,185,000 steps", f"{early:.0f} MB, {late:.0f} MB"
    yield "its time in checkpoints", f"{run['checkpoint_seconds'] / run['seconds']:.1%} of {run['seconds']:.0f} s"
    yield "its final score (one seed)", f"{run['mean']:.0f}"


def main():
    parts = {part.__name__: part for part in (equal, throughput, rltools, demo, capacity, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.parts:
        print_table((name, "measured"), list(parts[name](arguments.repeats)))


if __name__ == "__main__":
    main()
