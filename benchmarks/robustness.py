"""What the defaults lose to an offset, one wild value or a rare fine, and whether they find rare rewards.

python benchmarks/robustness.py [harms] [sparse] [car] [lander]
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import awkward_tasks
import gymnasium as gym
import numpy as np
from harness import across_cores, interval, print_table
from plants import Servo

import dropac

SEEDS = range(300, 305)
SPARSE_SEEDS = range(300, 324)
HARMS = ("none", "offset", "wild reward", "wild reading", "rare fine")
WILD_STEP = 2500
FINE = 1000


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    steps: int
    is_fined: Callable[[np.ndarray], bool]
    """A state that a good policy can avoid, and a random one seldom reaches. Entering it costs the fine."""
    algo: str = "SAC"
    from_log: bool = False


def pendulum():
    return gym.make("Pendulum-v1")


def stepped_pendulum():
    return gym.wrappers.DiscretizeAction(pendulum(), bins=5)


def stacked_servo():
    return gym.wrappers.FrameStackObservation(Servo(), 6)


def spins(observation):
    return abs(observation[2]) >= 8


TASKS = {
    "Reacher": Task(partial(gym.make, "Reacher-v5"), 15_000, lambda seen: abs(seen[6]) > 25),
    "Servo": Task(stacked_servo, 15_000, lambda seen: abs(seen[-1, 2]) > 2),
    "Pendulum, 5 torques": Task(stepped_pendulum, 20_000, spins, "EnergyAC"),
    "Pendulum, a log": Task(pendulum, 15_000, spins, "TD3", from_log=True),
}


@cache
def random_play(name):
    return dropac.collect("uniform", TASKS[name].make, episodes=50, seed=0)


class Harmed(gym.Wrapper):
    """Sizes are multiples of the spread under random actions."""

    def __init__(self, name, harm):
        super().__init__(TASKS[name].make())
        self.name = name
        self.harm = harm
        self.steps = 0
        self.was_fined = False

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        usual = random_play(self.name)
        if self.harm == "offset":
            reward += 1000 * usual.rewards.std()
        elif self.harm == "rare fine":
            is_fined = TASKS[self.name].is_fined(observation)
            reward -= FINE * (is_fined and not self.was_fined)
            self.was_fined = is_fined
        elif self.harm == "wild reward" and self.steps == WILD_STEP:
            reward -= 1e6 * usual.rewards.std()
        elif self.harm == "wild reading" and self.steps == WILD_STEP:
            observation = observation.copy()
            observation.flat[0] = 1e6 * usual.values[:, 0].std()
        return observation, reward, terminated, truncated, info


def harmed_score(name, harm, seed):
    """Returns the task's own mean return, without the harm."""
    warnings.simplefilter("ignore")
    task, env = TASKS[name], partial(Harmed, name, harm)
    algo, options = getattr(dropac, task.algo), {"seed": seed, "eval_every": 0, "eval_env": task.make}
    if task.from_log:
        agent = algo.from_log(dropac.collect("uniform", env, episodes=100, seed=seed), env=task.make, **options)
    else:
        agent = algo(env, **options)
    return agent.learn(task.steps).evaluate(30, seed=seed)["mean"]


def harms():
    rows = []
    for name in TASKS:
        scores = across_cores([partial(harmed_score, name, harm, seed) for harm in HARMS for seed in SEEDS])
        unharmed, *harmed = np.reshape(scores, (len(HARMS), -1))
        floor = random_play(name).returns().mean()
        shares = [interval(100 * (each - floor) / (unharmed.mean() - floor)) + "%" for each in harmed]
        rows.append([name, f"{floor:.0f}", interval(unharmed, 1), *shares])
    print_table(["Task", "Random", "Unharmed", *map(str.capitalize, HARMS[1:])], rows)


def final_score(algo, env, steps, seed, **options):
    return getattr(dropac, algo)(env, seed=seed, eval_every=0, **options).learn(steps).evaluate(20)["mean"]


def sparse():
    env = partial(awkward_tasks.sparse, "Pendulum-v1", -0.1)
    scores = across_cores([partial(final_score, "SAC", env, 15_000, seed, noise="gaussian:1") for seed in SPARSE_SEEDS])
    print(f"Sparse Pendulum at σ = 1: {interval(scores)}; {np.less(scores, 100).sum()} of {len(scores)} are below 100")


def car():
    scores = across_cores([partial(final_score, "SAC", "MountainCarContinuous-v0", 20_000, seed) for seed in SEEDS])
    print(f"MountainCarContinuous: {interval(scores, 1)}; the lowest is {min(scores):.1f}")


def steps_to_land(seed):
    """Returns the first check at which 20 episodes average 200, or None."""
    agent = dropac.EnergyAC("LunarLander-v3", seed=seed, noise="late", late_rewards=True, eval_every=0)
    for steps in range(10_000, 300_001, 10_000):
        if agent.learn(10_000).evaluate(20)["mean"] >= 200:
            return steps
    return None


def lander():
    print("LunarLander, paid once an episode, reaches 200 at", across_cores([partial(steps_to_land, s) for s in SEEDS]))


if __name__ == "__main__":
    for part in (harms, sparse, car, lander):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
