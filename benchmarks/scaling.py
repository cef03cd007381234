"""How throughput grows with cores and with a GPU. Run it on an idle machine.

python benchmarks/scaling.py cores host
python benchmarks/scaling.py learner population    # these need a GPU
"""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium as gym
import jax
import numpy as np
import psutil
from harness import hardware, print_table, ratio, steps_a_second, wall_seconds

import dropac
from dropac.config import Config
from dropac.executors import local_executor
from dropac.executors.populations import PopulationExecutor
from dropac.learner.engine import run_block
from dropac.resources import allowed_cores
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.jobs import Job
from dropac.runs.starting import UserObjects

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
HOST_STEPS = (1000, 2100, 5100)
"""In `host`: where a member's warm-up ends, and the steps between which it is timed."""


def cores(arguments):
    """Times whole processes, after a first one that fills the compilation cache."""

    def speed(count, steps=arguments.steps):
        line = f"train Hopper-v5 --device cpu --steps {steps} --seeds {' '.join(map(str, range(count)))}"
        with tempfile.TemporaryDirectory() as folder:
            return count * steps / wall_seconds(line, folder, cores=allowed_cores()[:count])

    speed(1, 2100)
    one, two = np.transpose([(speed(1), speed(2)) for _ in range(arguments.repeats)])
    yield "two seeds on two cores against one on one, steps a second", ratio(two, one)


class Timed(gym.Wrapper):
    """Counts the steps and the processor time of all a worker's environments, and notes the clocks twice."""

    steps = 0
    seconds = 0.0

    def __init__(self, task, members, file):
        super().__init__(gym.make(task, disable_env_checker=True))
        self.marks = [members * step for step in HOST_STEPS[1:]]
        self.file = file

    def reset(self, **arguments):
        return self.timed(partial(self.env.reset, **arguments))

    def step(self, action):
        Timed.steps += 1
        if Timed.steps in self.marks:
            server = sum(psutil.Process().parent().cpu_times()[:2])
            with self.file.open("a") as file:
                print(Timed.steps, Timed.seconds, time.process_time() - Timed.seconds, server, file=file)
        return self.timed(self.env.step, action)

    def timed(self, function, *arguments):
        started = time.thread_time()
        result = function(*arguments)
        Timed.seconds += time.thread_time() - started
        return result


def block_without_arithmetic(learner, state, stats, minibatches):
    """Gives the results of a block that changes nothing."""
    result = run_block(learner, state, stats, minibatches)[1]
    with mock.patch("dropac.learner.engine.update", lambda learner, stats, state, _: (state, {})):
        unchanged = run_block(learner, state, stats, minibatches)[1]
    return state, unchanged._replace(metrics=dict.fromkeys(result.metrics, np.float32(0)))


def host(arguments):
    """Measures the processor time of a member's step, in one worker and in the server, with the CPU as the device.

    The device's arithmetic, which is the update and its noise, is left out. So nothing is learned, and episodes stay
    short, which costs the host more than in a real run.
    """
    members, goal = arguments.members_a_worker, HOST_STEPS[-1] + 100
    config = Config.from_options({"device": "cpu", "eval_every": 0, "learning_starts": HOST_STEPS[0]})
    for task in arguments.tasks:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("dropac.learner.population.run_block", block_without_arithmetic),
            mock.patch("dropac.executors.populations._stepping_cores", lambda: 1),
        ):
            clocks = Path(folder, "clocks")
            objects = UserObjects(env=partial(Timed, task, members, clocks))
            jobs = new_jobs(folder, config, [task] * members, goal, objects=objects)
            finish_all(PopulationExecutor(jobs, jax.devices("cpu")[0], range(members)))
            steps, *seconds = np.diff(np.loadtxt(clocks), axis=0)[0]
        env, worker, server = 1e6 * np.array(seconds) / steps
        beyond = f"{worker + server:.0f} ({worker:.0f} in the worker, {server:.0f} in the server)"
        yield f"{task}, {members} members: µs a step beyond the environment's {env:.0f}", beyond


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
        tasks = [arguments.tasks[seed % len(arguments.tasks)] for seed in range(arguments.members)]
        executor = local_executor(new_jobs(folder, config, tasks, arguments.steps), ["cuda"] * len(tasks))
        finish_all(executor, note)
        whole = time.perf_counter() - started
    name = f"{arguments.members} default learners {executor.description}"
    seconds, taken = np.subtract(steady[-1], steady[0])
    yield f"{name}, steps a second in all", f"{taken / seconds:.0f} over {seconds:.0f} s"
    yield f"the whole of {arguments.steps:,} steps each, with start-up and saving", f"{whole:.0f} s"


def new_jobs(folder, config, tasks, steps, **fields):
    """Returns a job for each of `tasks`, each with a seed of its own."""
    jobs = []
    for seed, task in enumerate(tasks):
        jobs.append(Job(RunFolder(Path(folder, str(seed))), steps, final_episodes=1, curve=False, **fields))
        jobs[-1].folder.create(Manifest(replace(config, seed=seed), task, steps))
    return jobs


def finish_all(executor, on_progress=lambda index, record: None):
    for outcome in executor.run(on_progress):
        if isinstance(outcome, Exception):
            raise outcome


def main():
    parts = {part.__name__: part for part in (cores, host, learner, population)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--members", type=int, default=90)
    parser.add_argument("--members-a-worker", type=int, default=12)
    parser.add_argument("--steps", type=int, default=30_000)
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.parts:
        print_table((name, "measured"), list(parts[name](arguments)))


if __name__ == "__main__":
    main()
