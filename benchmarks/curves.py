"""One learner's score against steps and seconds, measured in the same way for dropac and for its peers.

    python benchmarks/curves.py '{"learner": "sbx.SAC", "env": "Hopper-v5", "std": 0, "scored_at": [5000], ...}'

It runs in the learner's own environment, and prints one JSON line. The clock starts with the process, and stands still
while a policy is scored.
"""

import importlib
import json
import sys
import time

import gymnasium as gym
import numpy as np

EPISODES = 20


def clean_score(model, env, seed):
    """The mean clean return of the deterministic policy. The episodes run side by side, to call `predict` less."""
    envs = [gym.make(env) for _ in range(EPISODES)]
    running = {copy: copy.reset(seed=10_000 + EPISODES * seed + i)[0] for i, copy in enumerate(envs)}
    batch, total = np.array(list(running.values())), 0.0
    while running:
        # The batch keeps its size, so that a compiled `predict` is compiled once.
        batch[: len(running)] = list(running.values())
        for copy, action in zip(list(running), model.predict(batch, deterministic=True)[0], strict=False):
            running[copy], reward, terminated, truncated, _ = copy.step(action)
            total += float(reward)
            if terminated or truncated:
                del running[copy]
    return total / EPISODES


class PaidLate(gym.Wrapper):
    """Pays the total every so many steps, and when the episode ends."""

    def __init__(self, env, every):
        super().__init__(env)
        self.every = every
        self.unpaid = []

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.unpaid.append(reward)
        if not (terminated or truncated or len(self.unpaid) == self.every):
            return observation, 0.0, terminated, truncated, info
        total, self.unpaid = sum(self.unpaid), []
        return observation, total, terminated, truncated, info


def curve(learner, env, std, seed, scored_at, options, launched, paid_every=None):
    library, algo = learner.split(".")
    rng, training = np.random.default_rng(seed), gym.make(env)
    if std:
        training = gym.wrappers.TransformReward(training, lambda reward: reward + std * rng.normal())
    if paid_every:
        training = PaidLate(training, paid_every)
    model = getattr(importlib.import_module(library), algo)("MlpPolicy", training, seed=seed, **options)
    points, scoring = [], 0.0
    for step in scored_at:
        model.learn(step - model.num_timesteps, reset_num_timesteps=False)
        # Both libraries update in the background, and acting waits for that to end.
        model.predict(training.observation_space.sample())
        paused = time.time()
        points.append({"step": step, "seconds": paused - launched - scoring, "score": clean_score(model, env, seed)})
        scoring += time.time() - paused
    return points


if __name__ == "__main__":
    print(json.dumps(curve(**json.loads(sys.argv[1]))))
