"""Plants as a control engineer meets them, each with the controller that runs it today."""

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


def servo_controller(frames):
    """A PD controller. It reads the last three or more observations, oldest first."""
    error, motor_change = frames[-1, 0], frames[-1, 1] - frames[-3, 1]
    return np.float32([np.clip(26 * error - 200 * motor_change, -VOLTS, VOLTS)])
