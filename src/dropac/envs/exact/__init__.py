"""Tasks whose action values are known exactly. Importing this registers their Gymnasium ids."""

import gymnasium as gym

from dropac.envs.exact.linear_quadratic import LinearQuadratic, LinearQuadraticEnv
from dropac.envs.exact.tabular import TabularEnv, TabularMDP, bandit_env

__all__ = ["LinearQuadratic", "LinearQuadraticEnv", "TabularEnv", "TabularMDP", "bandit_env"]

gym.register("dropac/Tabular-v0", f"{__name__}:TabularEnv", kwargs={"time_limit": 50})
gym.register("dropac/Bandit-v0", f"{__name__}:bandit_env")
gym.register("dropac/LinearQuadratic-v0", f"{__name__}:LinearQuadraticEnv", kwargs={"time_limit": 50})
