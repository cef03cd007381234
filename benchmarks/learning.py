"""What TD3, DDPG and the energy policy learn on HalfCheetah. `dropac study noise` measures SAC.

    python benchmarks/learning.py [--reward-decay 0]

A score is the mean clean return of the training episodes in the last fifth of a run.
"""

import argparse
from functools import partial

import numpy as np
from harness import across_cores, hardware, interval, print_table

import dropac
from dropac.config import Config
from dropac.runs.summary import last_fifth

NOISY = {"noise": "gaussian:3"}
CASES = [(algo, NOISY | {"target": target}) for algo in ("TD3", "DDPG") for target in ("dr", "td")] + [("EnergyAC", {})]


def score(algo, options, steps):
    records = []
    with getattr(dropac, algo)("HalfCheetah-v5", device="cpu", **options) as agent:
        agent.learn(steps, callback=records.append)
    return last_fifth([record for record in records if record["kind"] == "episode"], steps)["clean_return"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--reward-decay", type=float, default=Config.reward_decay)
    arguments = parser.parse_args()
    seeded = [{"seed": seed, "reward_decay": arguments.reward_decay} for seed in range(arguments.seeds)]
    calls = [partial(score, algo, options | each, arguments.steps) for algo, options in CASES for each in seeded]
    results = np.reshape(across_cores(calls), (len(CASES), arguments.seeds))
    print(hardware())
    rows = [(algo, options or "defaults", interval(runs)) for (algo, options), runs in zip(CASES, results, strict=True)]
    print_table(("algorithm", "options", "score"), rows)


if __name__ == "__main__":
    main()
