"""How throughput grows with cores and with a GPU. Run it on an idle machine.

python benchmarks/scaling.py cores
python benchmarks/scaling.py learner population    # these need a GPU
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import hardware, print_table, ratio, steps_a_second, wall_seconds

import dropac
from dropac.config import Config
from dropac.executors import local_executor
from dropac.resources import allowed_cores
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.jobs import Job

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")


def cores(arguments):
    """Times whole processes, after a first one that fills the compilation cache."""

    def speed(count, steps=arguments.steps):
        line = f"train Hopper-v5 --device cpu --steps {steps} --seeds {' '.join(map(str, range(count)))}"
        with tempfile.TemporaryDirectory() as folder:
            return count * steps / wall_seconds(line, folder, cores=allowed_cores()[:count])

    speed(1, 2100)
    one, two = np.transpose([(speed(1), speed(2)) for _ in range(arguments.repeats)])
    yield "two seeds on two cores against one on one, steps a second", ratio(two, one)


def learner(arguments):
    """Times one learner on the GPU."""
    agent = dropac.SAC("Hopper-v5", preset="textbook", device="cuda").learn(500)
    speeds = [steps_a_second(agent, 3200) for _ in range(arguments.repeats)]
    measured = f"{np.median(speeds):.0f} ({min(speeds):.0f} to {max(speeds):.0f})"
    yield "one textbook SAC learner on Hopper, steps a second", measured


def population(arguments):
    """Times many default learners on the GPU. The rate is from the end of all warm-ups until the first run ends."""
    steps = np.zeros(arguments.members)
    config = Config.from_options({"device": "cuda", "eval_every": 0})
    steady = []

    def note(index, record):
        steps[index] = record["step"]
        if steps.min() > config.learning_starts + 500 and steps.max() < arguments.steps:
            steady.append((time.perf_counter(), steps.sum()))

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        jobs = []
        for seed in range(arguments.members):
            jobs.append(Job(RunFolder(Path(folder, str(seed))), arguments.steps, final_episodes=1, curve=False))
            task = arguments.tasks[seed % len(arguments.tasks)]
            jobs[-1].folder.create(Manifest(replace(config, seed=seed), task, arguments.steps))
        executor = local_executor(jobs, ["cuda"] * len(jobs))
        for outcome in executor.run(note):
            if isinstance(outcome, Exception):
                raise outcome
        whole = time.perf_counter() - started
    name = f"{arguments.members} default learners {executor.description}"
    seconds, taken = np.subtract(steady[-1], steady[0])
    yield f"{name}, steps a second in all", f"{taken / seconds:.0f} over {seconds:.0f} s"
    yield f"the whole of {arguments.steps:,} steps each, with start-up and saving", f"{whole:.0f} s"


def main():
    parts = {part.__name__: part for part in (cores, learner, population)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--members", type=int, default=90)
    parser.add_argument("--steps", type=int, default=30_000)
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.parts:
        print_table((name, "measured"), list(parts[name](arguments)))


if __name__ == "__main__":
    main()
