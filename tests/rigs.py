"""Small environments with masks, goals and actions of several parts, and controllers for them."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


class Doors(gym.Env):
    """Door 2 pays 1, and the others pay a tenth of their number. The observation says whether door 2 is open."""

    observation_space = Discrete(2)
    action_space = Discrete(3)

    def __init__(self, masks_at_reset=True):
        self.masks_at_reset = masks_at_reset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.is_open = 0, 1
        return 1, {"action_mask": np.ones(3, bool)} if self.masks_at_reset else {}

    def step(self, action):
        assert self.is_open or action != 2
        self.age, self.is_open = self.age + 1, int(self.np_random.integers(2))
        info = {"action_mask": np.array([1, 1, self.is_open], np.int8)}
        return self.is_open, [0.0, 0.1, 1.0][action], self.age == 4, False, info


class Switches(gym.Env):
    """One step. It pays for each part that equals its target; the first part's highest value is closed."""

    observation_space = Box(0, 1, (1,))
    action_space = MultiDiscrete([3, 2], start=[1, 0], dtype=np.int32)

    def action_masks(self):
        return np.array([1, 1, 0, 1, 1], bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.integers(2, size=1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action) and action[0] != 3, action
        hits = action == [2, self.shown[0]]
        return self.shown, float(hits.sum()), True, False, {"is_success": hits.all()}


class Reach(gym.Env):
    observation_space = Dict({name: Box(-1, 1, (1,)) for name in ("observation", "achieved_goal", "desired_goal")})
    action_space = Box(-1, 1, (1,))

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired)[..., 0] > 0.1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.goal = 0, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._shown(np.zeros(1, np.float32)), {}

    def step(self, action):
        self.age += 1
        return self._shown(action), float(self.compute_reward(action, self.goal, {})), False, self.age == 5, {}

    def _shown(self, place):
        return {"observation": place, "achieved_goal": place, "desired_goal": self.goal}


class Recall(gym.Env):
    """Shows a random bit at each of four steps, and pays for repeating the one before."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.age = self.np_random.integers(2, size=5).astype(np.float32), 0
        return self.bits[:1], {}

    def step(self, action):
        reward = float(self.age > 0 and action == self.bits[self.age - 1])
        self.age += 1
        return self.bits[self.age : self.age + 1], reward, False, self.age == 4, {}


def damper(observation):
    return -0.2 * observation[2:]
