"""What the defaults learn, over seeds that were not tuned on.

    python benchmarks/learning.py [noise] [eta] [deterministic] [controls] [energy]

A score is the mean clean return of the training episodes in the last fifth of a run.
"""

import argparse
from functools import partial

import numpy as np
from harness import across_cores, hardware, interval, print_table

import dropac
from dropac.runs.summary import last_fifth

NOISY = {"noise": "gaussian:3"}
CHEETAH = "HalfCheetah-v5"
PARTS = {
    "noise": [("SAC", env, NOISY) for env in (CHEETAH, "Hopper-v5", "Walker2d-v5")],
    "eta": [("SAC", CHEETAH, noise | eta) for noise in ({}, NOISY) for eta in ({}, {"eta": 0.0}, {"eta": 1.0})],
    "deterministic": [(algo, CHEETAH, NOISY | target) for algo in ("TD3", "DDPG") for target in ({}, {"target": "td"})],
    "controls": [("SAC", CHEETAH, NOISY | options) for options in ({"target": "td"}, {"target": "reward-model"})],
    "energy": [(algo, env, {}) for env in ("Pendulum-v1", CHEETAH) for algo in ("SAC", "EnergyAC")],
}


def score(algo, env, options, seed, steps):
    records = []
    steps = steps // 5 if env == "Pendulum-v1" else steps
    with getattr(dropac, algo)(env, seed=seed, device="cpu", **options) as agent:
        agent.learn(steps, callback=records.append)
    episodes, etas = [r for r in records if r["kind"] == "episode"], [r["eta"] for r in records if "eta" in r]
    result = last_fifth(episodes, steps)["clean_return"], np.mean(etas), steps
    print(f"{algo} {env} {options} seed {seed}: {result[0]:.0f}, mean η {result[1]:.2f}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100_000, help="Pendulum gets a fifth of them")
    arguments = parser.parse_args()
    cases = list({repr(case): case for part in arguments.parts for case in PARTS[part]}.values())
    calls = [partial(score, *case, seed, arguments.steps) for case in cases for seed in range(arguments.seeds)]
    results = np.reshape(across_cores(calls), (len(cases), arguments.seeds, 3))
    print(hardware())
    rows = [
        (algo, env, options or "defaults", int(runs[0, 2]), interval(runs[:, 0]), f"{runs[:, 1].mean():.2f}")
        for (algo, env, options), runs in zip(cases, results, strict=True)
    ]
    print_table(("algorithm", "task", "options", "steps", "score", "mean η"), rows)
    if "noise" in arguments.parts:
        by_seed = np.mean([results[cases.index(case), :, 0] for case in PARTS["noise"]], 0)
        print(f"SAC at σ = 3, mean of the three tasks: {interval(by_seed)} (target: 2000 or more)")


if __name__ == "__main__":
    main()
