"""How throughput grows with cores and with a GPU. Run it on an idle machine.

python benchmarks/scaling.py cores
python benchmarks/scaling.py learner population    # these need a GPU
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import hardware, print_table, ratio, steps_a_second, wall_seconds

import dropac
from dropac.config import Config
from dropac.executors.local import finish_all, placement
from dropac.executors.processes import usable_cores
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.jobs import Job

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")


def cores(arguments):
    """Whole processes, after one that fills the compilation cache."""

    def speed(count, steps=arguments.steps):
        line = f"train Hopper-v5 --device cpu --steps {steps} --seeds {' '.join(map(str, range(count)))}"
        with tempfile.TemporaryDirectory() as folder:
            return count * steps / wall_seconds(line, folder, cores=usable_cores()[:count])

    speed(1, 2100)
    one, two = np.transpose([(speed(1), speed(2)) for _ in range(arguments.repeats)])
    yield "two seeds on two cores against one on one, steps a second", ratio(two, one), "1.8×"


def learner(arguments):
    agent = dropac.SAC("Hopper-v5", preset="textbook", device="cuda").learn(500)
    speeds = [steps_a_second(agent, 3200) for _ in range(arguments.repeats)]
    measured = f"{np.median(speeds):.0f} ({min(speeds):.0f} to {max(speeds):.0f})"
    yield "one textbook SAC learner on Hopper, steps a second", measured, "1,500"


def population(arguments):
    """Default learners, spread over the tasks. The steady rate is from when all are past warm-up until one ends."""
    steps, config = np.zeros(arguments.members), {"device": "cuda", "eval_every": 0}
    steady = []

    def note(index, record):
        steps[index] = record["step"]
        if steps.min() > Config.learning_starts + 500 and steps.max() < arguments.steps:
            steady.append((time.perf_counter(), steps.sum()))

    with tempfile.TemporaryDirectory() as folder:
        started, jobs = time.perf_counter(), []
        for seed in range(arguments.members):
            jobs.append(Job(RunFolder(Path(folder, str(seed))), arguments.steps, final_episodes=1, curve=False))
            task = arguments.tasks[seed % len(arguments.tasks)]
            jobs[-1].folder.create(Manifest(Config(seed=seed, **config), task, arguments.steps))
        for fault in (outcome for outcome in finish_all(jobs, note) if isinstance(outcome, Exception)):
            raise fault
        whole, name = time.perf_counter() - started, f"{arguments.members} default learners {placement(jobs)}"
    seconds, taken = np.subtract(steady[-1], steady[0])
    yield f"{name}, steps a second in all", f"{taken / seconds:.0f} over {seconds:.0f} s", "60,000"
    yield f"the whole of {arguments.steps:,} steps each, with start-up and saving", f"{whole:.0f} s", ""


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
        print_table((name, "measured", "target"), list(parts[name](arguments)))


if __name__ == "__main__":
    main()
