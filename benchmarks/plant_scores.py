"""Scores with partial sensors, delay, a safe start, masks and goals.

    python benchmarks/plant_scores.py [servo] [reactor] [cheetah] [taxi] [push]

`reactor` needs `pip install pcgym`, and `push` needs `pip install gymnasium-robotics 'mujoco==3.3.*'`.
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
import plants
from harness import across_cores, interval, print_table

import dropac

SEEDS = range(300, 305)
PUSH_SEEDS = range(300, 303)
EPISODES = 100
SMOOTH = {"history": 6, "smoothness": 1}


def trial(policy, env):
    """Returns the mean return and the mean change of action a step, on the same episodes for every policy."""
    returns, changes = [], []
    for episode in range(EPISODES):
        observation, state, is_over = env.reset(seed=1000 + episode)[0], None, False
        rewards, actions = [], []
        while not is_over:
            action, state = policy.predict(observation, state=state)
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards.append(reward)
            actions.append(action)
            is_over = terminated or truncated
        returns.append(sum(rewards))
        changes.append(np.abs(np.diff(actions, axis=0)).mean())
    return np.mean(returns), np.mean(changes)


def trained(make, seed, **options):
    """Returns `trial`'s figures after 15,000 steps, and the worst training episode."""
    warnings.simplefilter("ignore")
    records = []
    agent = dropac.SAC(make, seed=seed, eval_every=0, **options).learn(15_000, callback=records.append)
    return *trial(agent.policy, make()), min(each["observed_return"] for each in records if each["kind"] == "episode")


def compare(make, controller, variants):
    score, change = trial(controller, make())
    random = dropac.collect("uniform", make, episodes=EPISODES).returns().mean()
    rows = [["Random actions", f"{random:.1f}", "", ""], ["The controller", f"{score:.1f}", f"{change:.2f}", ""]]
    for name, options in variants.items():
        scores, changes, worst = np.transpose(across_cores([partial(trained, make, s, **options) for s in SEEDS]))
        rows.append([name, interval(scores, 1), interval(changes, 2), f"{worst.min():.0f}"])
    print_table([make.__name__, "Return", "Change of action", "Worst training episode"], rows)


def servo():
    controller = plants.ServoController()
    variants = {"History and smoothness": SMOOTH, "With the delay stated": SMOOTH | {"action_delay": 3}}
    compare(plants.Servo, controller, variants | {"From the controller": SMOOTH | {"warmup_policy": controller}})


def reactor():
    controller = plants.ReactorController()
    variants = {"History and smoothness": SMOOTH, "From the controller": SMOOTH | {"warmup_policy": controller}}
    compare(plants.Reactor, controller, variants)


def final_score(algo, env, steps, seed, episodes=20, **options):
    return getattr(dropac, algo)(env, seed=seed, eval_every=0, **options).learn(steps).evaluate(episodes)["mean"]


def cheetah():
    for env, options in ((plants.cheetah_without_speeds, {"history": 4}), (plants.LateCheetah, {"action_delay": 4})):
        scores = across_cores([partial(final_score, "SAC", env, 50_000, seed, **options) for seed in SEEDS])
        print(env.__name__, options, interval(scores), np.round(scores), flush=True)


def taxi():
    scores = across_cores([partial(final_score, "EnergyAC", "Taxi-v4", 100_000, seed, EPISODES) for seed in SEEDS])
    print("Taxi", interval(scores, 1), np.round(scores, 1))


def steps_to_push(seed):
    """Returns the steps, processor seconds and success rate at the first check with 80%, or at 500,000 steps."""
    started = time.process_time()
    agent = dropac.SAC("gymnasium_robotics:FetchPush-v4", seed=seed, gamma=0.95, eval_every=0)
    rate = 0
    while rate < 0.8 and agent.num_timesteps < 500_000:
        rate = agent.learn(25_000).evaluate(EPISODES, seed=agent.num_timesteps)["success_rate"]
    return agent.num_timesteps, round(time.process_time() - started), rate


def push():
    print_table(["Steps", "Seconds", "Success"], across_cores([partial(steps_to_push, seed) for seed in PUSH_SEEDS]))


if __name__ == "__main__":
    for part in (servo, reactor, cheetah, taxi, push):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
