"""Small environments whose right answers are known, and settings that train on them quickly."""

import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

TINY = {"hidden": (16, 16), "reward_hidden": (8,), "batch_size": 16, "learning_starts": 50, "buffer_size": 2000}
TINY_FLAGS = "--hidden 16 16 --reward-hidden 8 --batch-size 16 --learning-starts 50 --buffer-size 2000"
SMALL = {"hidden": (32, 32), "reward_hidden": (32, 32), "batch_size": 64, "learning_starts": 200}


class Probe(gym.Env):
    """`reward` and `observe` are functions of the environment, whose `action` and `steps` they may read."""

    def __init__(self, reward=None, observe=None, length=5, ends=False, observation_space=None, action_space=None):
        self.observation_space = observation_space or Box(-np.inf, np.inf, (3,), np.float32)
        self.action_space = action_space or Box(-1, 1, (1,), np.float32)
        self.reward = reward or (lambda env: 1.0)
        self.observe = observe or (lambda env: np.zeros(3, np.float32))
        self.length, self.ends = length, ends
        self.steps = self.age = self.resets = self.closes = 0
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.resets = 0, self.resets + 1
        self.observation = self.observe(self)
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.action, self.steps, self.age = action, self.steps + 1, self.age + 1
        self.actions.append(np.copy(action))
        reward, over = self.reward(self), self.age >= self.length
        self.observation = self.observe(self)
        return self.observation, reward, over and self.ends, over and not self.ends, {}

    def close(self):
        self.closes += 1


def counting(length=5, ends=False):
    """Shows its total steps, its episode's age and its resets, and pays the total steps."""

    def observe(env):
        return np.array([env.steps, env.age, env.resets], np.float32)

    return Probe(lambda env: float(env.steps), observe, length, ends)


def aiming(scale=1.0):
    """One step: the best action is half the first feature."""
    return Probe(
        lambda env: -scale * float(env.action[0] - env.observation[0] / 2) ** 2,
        lambda env: env.np_random.uniform(-1, 1, 3).astype(np.float32),
        length=1,
        ends=True,
    )


def hanging():
    def wait_for_ever(env):
        Path("hung").touch()
        threading.Event().wait()

    return Probe(wait_for_ever)


def breaking(at=137):
    return Probe(observe=lambda env: np.array([0, 0, np.nan if env.steps == at else 0], np.float32), length=50)


def stored_rows(agent):
    replay = agent._run.loop.replay
    return replay.layout.unpack(replay.since([0] * len(replay.added)))


def same_weights(first, second):
    one, other = (getattr(side, "policy", side).training["learner"] for side in (first, second))
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


gym.register("Breaking-v0", breaking)
gym.register("Aiming-v0", aiming)
gym.register("Endless-v0", lambda: Probe(length=np.inf))
