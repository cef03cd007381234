"""Ways to make a task hard for a reward model, for `no-harm.toml`. Each takes the id of the task to change."""

import gymnasium as gym
import numpy as np

from dropac.envs.noise import CLEAN_REWARD

EXTRA_FEATURES = 300


def sparse(task, threshold):
    """Pays 1 where the task's own reward is above `threshold`, and otherwise nothing."""
    return gym.wrappers.TransformReward(gym.make(task), lambda reward: float(reward > threshold))


class Wide(gym.ObservationWrapper):
    """Adds features that are fixed random functions of the observation, each with a sensor's noise."""

    def __init__(self, task):
        super().__init__(gym.make(task))
        size = self.env.observation_space.shape[0]
        self.mixing = np.random.default_rng(0).normal(0, size**-0.5, (size, EXTRA_FEATURES))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size + EXTRA_FEATURES,), np.float64)

    def observation(self, observation):
        return np.concatenate([observation, self.np_random.normal(np.tanh(observation @ self.mixing), 0.1)])


class SharedNoise(gym.Wrapper):
    """One error of a sensor shows in both the reward and the next observation, so R̂(s, a, s′) can reproduce it."""

    def __init__(self, task, std):
        super().__init__(gym.make(task))
        self.std, size = std, self.env.observation_space.shape[0]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size + 1,), np.float64)

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed, options=options)
        return np.append(observation, self.np_random.normal()), info

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        error = self.np_random.normal()
        return np.append(observation, error), reward + self.std * error, terminated, truncated, {CLEAN_REWARD: reward}
