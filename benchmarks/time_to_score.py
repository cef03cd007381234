"""Seconds to a peer's score, and the README's picture.

    python benchmarks/time_to_score.py [sac] [rivals] [--timed 5] [--picture FILE]

`sac` races SBX's default SAC to its score at 100,000 steps. `rivals` races CrossQ and TQC to theirs at 50,000.
Each run is a process on one core. The mean clock of the first `--timed` seeds stands for all, so only they need an
otherwise idle machine. Curves are kept in build/benchmarks/curves: delete dropac's after a change.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from typing import NamedTuple

import numpy as np
from harness import HERE, SCRATCH, across_cores, hardware, interval, peer_python, print_table
from matplotlib.figure import Figure
from scipy.stats import gmean

from dropac.maths.intervals import mean_interval

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
RIVAL_TASKS = ("HalfCheetah-v5", "Walker2d-v5", "Ant-v5")
OURS, SBX, CROSSQ, TQC = "dropac.SAC", "sbx.SAC", "sbx.CrossQ", "sbx.TQC"
SEEDS = {OURS: range(100, 105), SBX: range(100, 105), CROSSQ: range(100, 103), TQC: range(100, 103)}
SCORED_AT = {
    OURS: [*range(5000, 40_000, 5000), *range(40_000, 100_001, 10_000)],
    SBX: range(10_000, 100_001, 10_000),
    CROSSQ: range(5000, 50_001, 5000),
    TQC: range(5000, 50_001, 5000),
}
# CrossQ's own critics are far wider, and so several times slower on a CPU.
OPTIONS = {CROSSQ: {"policy_kwargs": {"net_arch": [256, 256]}}}
HELD = 3


class Case(NamedTuple):
    learner: str
    env: str
    std: int = 0
    steps: int = 100_000

    def file(self, seed):
        return SCRATCH / "curves" / f"{self.learner}-{self.env}-{self.std}-{seed}.json"

    def measure(self, seed):
        python = sys.executable if self.learner == OURS else peer_python("sb3")
        scored_at = [step for step in SCORED_AT[self.learner] if step <= self.steps]
        arguments = {"learner": self.learner, "env": self.env, "std": self.std, "seed": seed, "scored_at": scored_at}
        arguments["options"] = OPTIONS.get(self.learner, {})
        command = [python, HERE / "curves.py", json.dumps(arguments | {"launched": time.time()})]
        self.file(seed).parent.mkdir(parents=True, exist_ok=True)
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=SCRATCH).stdout
        self.file(seed).write_text(output.splitlines()[-1])

    def read(self, field):
        """[seeds, evaluations]"""
        curves = [json.loads(self.file(seed).read_text()) for seed in SEEDS[self.learner]]
        return np.array([[point[field] for point in curve] for curve in curves])

    def clock(self, timed):
        return self.read("seconds")[:timed].mean(0)


def reached_at(scores, goal):
    """The first evaluation from which the seeds' mean holds `goal` three times in a row; None if there is none."""
    held = np.lib.stride_tricks.sliding_window_view(scores.mean(0) >= goal, HELD).all(1)
    return int(held.argmax()) if held.any() else None


def race(theirs, timed, rng=None):
    """The peer's last score, and both learners' seconds to it. With `rng`, of resampled seeds."""
    ours = Case(OURS, theirs.env)
    scores = [case.read("score") for case in (ours, theirs)]
    our_scores, their_scores = (rng.choice(each, len(each)) if rng else each for each in scores)
    goal = their_scores[:, -1].mean()
    our_index, their_index = reached_at(our_scores, goal), reached_at(their_scores, goal)
    our_seconds = np.inf if our_index is None else ours.clock(timed)[our_index]
    return goal, our_seconds, theirs.clock(timed)[-1 if their_index is None else their_index]


def report(peers, timed):
    """The geometric mean is over the tasks, each with the peer that scores highest there."""
    rng = np.random.default_rng(0)
    races = np.array([race(peer, timed) for peer in peers])
    resampled = np.array([[race(peer, timed, rng) for peer in peers] for _ in range(1000)])
    gains = resampled[..., 2] / resampled[..., 1]

    def with_bounds(gain, draws):
        low, high = np.quantile(draws, [0.025, 0.975])
        return f"{gain:.1f}× ({low:.1f} to {high:.1f})"

    rows = [
        (
            *peer[:2],
            interval(peer.read("score")[:, -1]),
            f"{theirs:.0f}",
            f"{ours:.1f}",
            with_bounds(theirs / ours, draws),
        )
        for peer, (_, ours, theirs), draws in zip(peers, races, gains.T, strict=True)
    ]
    by_goal = np.argsort(races[:, 0])
    best = list({peers[index].env: index for index in by_goal}.values())
    overall = with_bounds(gmean(races[best, 2] / races[best, 1]), gmean(gains[:, best], 1))
    print_table(
        ("peer", "task", "goal", "peer, s", "dropac, s", "sooner"), [*rows, ("", "geometric mean", "", "", "", overall)]
    )


def measure(cases, timed):
    missing = [(case, seed) for case in cases for seed in SEEDS[case.learner] if not case.file(seed).exists()]
    # By seed, so that the timed ones run side by side.
    across_cores([partial(case.measure, seed) for case, seed in sorted(missing, key=lambda pair: pair[1])])
    ends = [(*case, f"{case.clock(timed)[-1]:.0f}", interval(case.read("score")[:, -1])) for case in cases]
    print_table(("learner", "task", "σ", "steps", "seconds", "score"), ends)


def draw(path, timed):
    figure = Figure(figsize=(11, 2.9), dpi=130, layout="constrained")
    for axes, (env, std) in zip(figure.subplots(1, 4), [*((env, 0) for env in TASKS), (TASKS[0], 3)], strict=True):
        for learner, name, colour in ((OURS, "dropac", "#0072b2"), (SBX, "SBX", "#d55e00")):
            case = Case(learner, env, std)
            seconds, scores = case.clock(timed), case.read("score")
            axes.plot(seconds, scores.mean(0), color=colour, label=name)
            axes.fill_between(seconds, *np.transpose([*map(mean_interval, scores.T)]), color=colour, alpha=0.15, lw=0)
        axes.set(title=env.removesuffix("-v5") + (f", noise σ = {std}" if std else ""), xlabel="seconds", xlim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("clean return")
    figure.axes[0].legend(frameon=False, loc="upper right")
    figure.savefig(path)


def sac(arguments):
    clean = [Case(learner, env) for env in TASKS for learner in (SBX, OURS)]
    measure([*clean, *(Case(learner, TASKS[0], 3, 50_000) for learner in (SBX, OURS))], arguments.timed)
    report([case for case in clean if case.learner == SBX], arguments.timed)
    draw(arguments.picture, arguments.timed)


def rivals(arguments):
    peers = [Case(learner, env, 0, 50_000) for env in arguments.tasks for learner in (CROSSQ, TQC)]
    measure([*peers, *(Case(OURS, env) for env in arguments.tasks)], arguments.timed)
    report(peers, arguments.timed)


def main():
    parts = {part.__name__: part for part in (sac, rivals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--timed", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", default=RIVAL_TASKS, help="for rivals")
    parser.add_argument("--picture", default=SCRATCH / "time-to-score.png")
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
