"""The energy policy against Stable-Baselines3's tuned DQN: steps and training time to a score.

Each run has one core. The score is the clean return of the deterministic policy over 20 episodes, checked at
fixed steps; the clock leaves out imports and evaluations, and includes compilation.
"""

import argparse
import time
from functools import partial

from harness import across_cores, hardware, interval, peer_python, print_table, run_peer

from dropac import EnergyAC

EPISODES = 20
# The task, the noise's standard deviation, the score to reach, the steps allowed and the steps between checks.
CASES = [
    ("LunarLander-v3", 0, 200, 300_000, 10_000),
    ("CartPole-v1", 0, 475, 50_000, 2500),
    ("CartPole-v1", 1, 475, 50_000, 2500),
]


def ours(env, std, goal, allowed, every, seed):
    started = time.perf_counter()
    agent = EnergyAC(env, seed=seed, noise=f"gaussian:{std}" if std else None, device="cpu")
    reached, seconds = False, time.perf_counter() - started
    while not reached and agent.num_timesteps < allowed:
        started = time.perf_counter()
        agent.learn(every)
        seconds += time.perf_counter() - started
        reached = agent.evaluate(EPISODES, seed=10_000 + agent.num_timesteps)["mean"] >= goal
    return {"reached": reached, "steps": agent.num_timesteps, "seconds": seconds}


def dqn(env, std, goal, allowed, every, seed):
    return run_peer(
        "sb3", "sb3_train", task="dqn", env=env, std=std, seed=seed, goal=goal, every=every, episodes=EPISODES
    )


def announced(learner, case, seed):
    result = learner(*case, seed)
    print(learner.__name__, case[:2], "seed", seed, result, flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    peer_python("sb3")
    groups = [(learner, case) for case in CASES for learner in (ours, dqn)]
    results = iter(across_cores([partial(announced, *group, seed) for group in groups for seed in seeds]))
    rows = []
    for learner, (env, std, goal, allowed, _) in groups:
        runs = [next(results) for _ in seeds]
        reached = f"{sum(run['reached'] for run in runs)} of {len(runs)}"
        spent = [interval([run[name] for run in runs]) for name in ("steps", "seconds")]
        rows.append((f"{env}, σ = {std}: {goal} within {allowed:,}", learner.__name__, reached, *spent))
    print(hardware())
    print_table(("target", "learner", "reached", "steps", "seconds"), rows)


if __name__ == "__main__":
    main()
