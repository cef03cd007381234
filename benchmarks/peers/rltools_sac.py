"""Times RLtools' SAC on Pendulum at its own defaults. It needs a C++ compiler and OpenBLAS. Prints one JSON line."""

import json
import sys
import time

import gymnasium as gym
from rltools import SAC


def pendulum():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)
    env.reset(seed=0)
    return env


def throughput(warm, steps):
    # Without force_blas, a machine with no BLAS would time loops that are ten times slower.
    state = SAC(pendulum, enable_evaluation=False, force_blas=True).State(0)
    for _ in range(warm):
        state.step()
    started = time.perf_counter()
    for _ in range(steps):
        state.step()
    return {"steps_a_second": steps / (time.perf_counter() - started)}


if __name__ == "__main__":
    print(json.dumps(throughput(**json.loads(sys.argv[1]))))
