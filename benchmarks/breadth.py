"""The default on nine tasks: at 100,000 steps, under noise, and at a million steps.

    python benchmarks/breadth.py [short] [noisy] [effort] [long] [--tasks Ant-v5 walker-run] [--seeds 3] [--off SETTING]

DeepMind Control needs `pip install 'shimmy[dm-control]'`. As in the published results, each of its actions is repeated
twice, and its steps are counted in frames. Results are kept in build/benchmarks/breadth: delete them after a change.
"""

import argparse
import os
import time
from functools import partial

import gymnasium as gym
import numpy as np
from harness import SCRATCH, across_cores, hardware, interval, kept_in, print_table

import dropac

LOCOMOTION = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
CONTROL_SUITE = ("cheetah-run", "walker-run", "quadruped-run", "acrobot-swingup")
TASKS = (*LOCOMOTION, "Ant-v5", "Humanoid-v5", *CONTROL_SUITE)
NOISY_TASKS = ("Ant-v5", "cheetah-run", "walker-run", "quadruped-run")
FIRST_SEED = 400
FRAMES = 2
SHORT, LONG = 100_000, 1_000_000
EPISODES = 10


def make(task):
    if task not in CONTROL_SUITE:
        return gym.make(task)
    os.environ.setdefault("MUJOCO_GL", "disable")
    return gym.wrappers.RepeatAction(gym.make(f"shimmy:dm_control/{task}-v0"), FRAMES)


def train(task, steps, std, seed, **settings):
    """Returns the last policy's clean score, its mean reward a step, and the run's processor time."""
    started, noise = time.process_time(), f"gaussian:{std}" if std else None
    agent = dropac.SAC(partial(make, task), noise=noise, seed=seed, device="cpu", eval_every=0, **settings)
    agent.learn(steps // FRAMES if task in CONTROL_SUITE else steps)
    seconds, score = time.process_time() - started, agent.evaluate(EPISODES)
    return {"score": score["mean"], "reward": score["mean"] / score["mean_length"], "seconds": seconds}


def kept(*arguments, off=()):
    """Returns the run's result, from its file if it has one. `off` names settings to turn off."""
    file = SCRATCH / "breadth" / "-".join(map(str, (*arguments, *off)))
    return kept_in(file, partial(train, **dict.fromkeys(off, False)), *arguments)


def results(task, steps, options, std=0):
    """Returns each field of the results as an array over the seeds."""
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    runs = across_cores([partial(kept, task, steps, std, seed, off=options.off) for seed in seeds])
    return {field: np.array([run[field] for run in runs]) for field in runs[0]}


def clean(steps, tasks, options):
    runs = {task: results(task, steps, options) for task in options.tasks or tasks}
    rows = [(task, interval(each["score"]), f"{each['seconds'].mean():.0f}") for task, each in runs.items()]
    if runs.keys() >= set(CONTROL_SUITE):
        means = np.mean([runs[task]["score"] for task in CONTROL_SUITE], 0)
        rows.append(("DeepMind Control's mean", interval(means), ""))
    print_table(("Task", f"Score at {steps:,} steps", "Seconds"), rows)


def noisy(options):
    """The noise's standard deviation is twice the mean reward a step of the policies that learned without it."""
    rows = []
    for task in options.tasks or NOISY_TASKS:
        without = results(task, SHORT, options)
        std = round(2 * without["reward"].mean(), 2)
        scores = results(task, SHORT, options, std)["score"]
        rows.append((task, std, interval(scores), f"{scores.mean() / without['score'].mean():.0%}"))
    print_table(("Task", "σ", "Score", "Share of the clean score"), rows)


def effort(options):
    """Pusher gets the effort penalty, and had no part in its design."""
    seeds, rows = range(FIRST_SEED, FIRST_SEED + options.seeds), []
    for is_on in (True, False):
        runs = across_cores([partial(train, "Pusher-v5", 20_000, 0, seed, effort_penalty=is_on) for seed in seeds])
        rows.append((is_on, interval([run["score"] for run in runs], 1)))
    print_table(("Effort penalty", "Pusher's score at 20,000 steps"), rows)


def main():
    parts = {"short": partial(clean, SHORT, TASKS), "noisy": noisy, "effort": effort}
    parts["long"] = partial(clean, LONG, LOCOMOTION)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--off", nargs="+", default=(), choices=("effort_penalty", "reward_pruning"))
    options = parser.parse_args()
    print(hardware())
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
