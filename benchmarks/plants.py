"""Plants as a control engineer meets them, and the controllers that run them today."""

import gymnasium as gym
import numpy as np

VOLTS = 24.0


def _servo_dynamics():
    """Returns A and B of one 20 ms step, for the state (motor angle, its speed, load angle, its speed)."""
    spring = np.array([3, 0.01, -3, -0.01, 0])
    # The fifth entry is the voltage. Each of four substeps changes the speeds, and then the angles.
    speeds = np.eye(5)
    speeds[1] += 0.5 * (np.array([0, -0.02, 0, 0, 0.02]) - spring)
    speeds[3] += 0.25 * spring
    angles = np.eye(5)
    angles[0, 1] = angles[2, 3] = 0.005
    step = np.linalg.matrix_power(angles @ speeds, 4)
    return step[:4, :4], step[:4, 4]


class Servo(gym.Env):
    """A motor turns a load through a spring. It senses only angles, with noise, and acts three steps late.

    The observation is the load's distance from its goal, the motor's angle and the load's. The reward is minus the size
    of that distance, for 100 steps.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-VOLTS, VOLTS, (1,))
    DELAY = 3
    A, B = _servo_dynamics()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(4)
        self.commands = [0.0] * self.DELAY
        self.goal = self.np_random.uniform(-1, 1)
        return self._sensed(), {}

    def step(self, action):
        self.commands.append(float(action[0]))
        self.state = self.A @ self.state + self.B * self.commands[-1 - self.DELAY]
        is_over = len(self.commands) == 100 + self.DELAY
        return self._sensed(), -abs(self.goal - self.state[2]), False, is_over, {}

    def _sensed(self):
        motor, load = self.np_random.normal(self.state[::2], 0.003)
        return np.float32([self.goal - load, motor, load])


class ServoController:
    """A PD controller, which takes the motor's speed from its angle two steps before."""

    def predict(self, observation, state=None, deterministic=True):
        error, angle, _ = observation
        earlier = state or (angle, angle)
        return np.float32([np.clip(26 * error - 200 * (angle - earlier[0]), -VOLTS, VOLTS)]), (earlier[1], angle)


class Reactor(gym.Wrapper):
    """PC-Gym's stirred tank (Bloor et al. 2024). The coolant's temperature makes a concentration follow three steps."""

    def __init__(self):
        from pcgym import make_env

        bounds = {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])}
        settings = {"model": "cstr", "N": 60, "tsim": 26, "x0": np.array([0.8, 330, 0.8]), "o_space": bounds}
        settings |= {"SP": {"Ca": np.repeat([0.85, 0.9, 0.87], 20).tolist()}, "r_scale": {"Ca": 1e3}}
        settings |= {"a_space": {"low": np.array([295]), "high": np.array([302])}, "normalise_a": True}
        super().__init__(make_env(settings | {"normalise_o": True, "noise": True, "noise_percentage": 0.001}))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            # PC-Gym draws its noise from NumPy's global generator.
            np.random.seed(seed)
        return self.env.reset()


class ReactorController:
    """A PI controller with its integral clipped. Its gains are the best of eight pairs."""

    def predict(self, observation, state=None, deterministic=True):
        error = 0.15 * observation[0] - 0.05 * observation[2]
        integral = np.clip((state or 0) + 8 * error, -1, 1)
        return np.float32([np.clip(integral + 30 * error, -1, 1)]), integral


def cheetah_without_speeds():
    positions = gym.spaces.Box(-np.inf, np.inf, (8,), np.float64)
    return gym.wrappers.TransformObservation(gym.make("HalfCheetah-v5"), lambda seen: seen[:8], positions)


class LateCheetah(gym.Wrapper):
    """HalfCheetah, with actions that take effect four steps late."""

    def __init__(self):
        super().__init__(gym.make("HalfCheetah-v5"))

    def reset(self, *, seed=None, options=None):
        self.pending = [np.zeros(6)] * 4
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        self.pending.append(action)
        return self.env.step(self.pending.pop(0))


class Carriage(gym.Env):
    """A carriage on a table, with a goal interface. Each of 50 steps costs 1, unless it ends near the goal."""

    observation_space = gym.spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), gym.spaces.Box(-1, 1, (2,))))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.age = 0
        return self._shown(), {}

    def step(self, action):
        self.place = np.clip(self.place + 0.1 * action, -1, 1)
        self.age += 1
        return self._shown(), float(self.compute_reward(self.place, self.goal, {})), False, self.age == 50, {}

    def _shown(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal}
