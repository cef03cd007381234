"""What Stable-Baselines3's callbacks and helpers expect of a model: its environment, logger, counts and settings."""

from abc import ABC, abstractmethod
from collections import deque
from typing import TYPE_CHECKING

from dropac.agents.keywords import Keywords
from dropac.agents.reporting import AnyLogger, Reporter
from dropac.config import Config
from dropac.envs import wrappers
from dropac.envs.stepping import Stepper
from dropac.envs.wrappers import AnyEnv
from dropac.errors import InputError
from dropac.runs.run import Run
from dropac.settings import SETTINGS


class CompatibleModel(ABC):
    """The part of an agent that only shows its state, under Stable-Baselines3's names."""

    _run: Run | None
    _reporter: Reporter
    _gives_vec_env: bool

    @property
    @abstractmethod
    def config(self) -> Config:
        """The value of every setting, as attributes."""

    def get_env(self) -> AnyEnv | None:
        """Returns the training environment, or None while none is open.

        An agent that is used as Stable-Baselines3's are (made with a policy's name or by `load`, or given one of its
        callbacks) returns a `VecEnv` around plain environments. Any other returns the environment as it was given,
        or the first of `n_envs`.
        """
        stepper = self._stepper
        if stepper is None:
            return None
        return stepper.vec_env if self._gives_vec_env else stepper.envs[0]

    def get_vec_normalize_env(self) -> AnyEnv | None:
        """Returns Stable-Baselines3's `VecNormalize` around the training environment, or None."""
        return self._stepper and wrappers.find_vec_normalize(self._stepper.envs[0])

    def set_logger(self, logger: AnyLogger) -> None:
        """Sends the summaries, the learner's metrics and what callbacks record to Stable-Baselines3's `logger`."""
        self._reporter.logger = logger

    def dump_logs(self) -> None:
        """Sends a summary of the recent episodes to the logger's outputs now."""
        self._reporter.dump(self.num_timesteps)

    @property
    def num_timesteps(self) -> int:
        """The steps taken so far. After `load`, those of the saved policy, until `learn` restarts the count."""
        return self._reporter.step_offset + (self._run.steps if self._run else 0)

    @property
    def env(self) -> AnyEnv | None:
        """The result of `get_env()`."""
        return self.get_env()

    @property
    def logger(self) -> AnyLogger:
        """What Stable-Baselines3's callbacks record their values with."""
        return self._reporter.logger

    @property
    def ep_info_buffer(self) -> deque[dict[str, float]]:
        """The return `r` and the length `l` of each recent training episode."""
        return self._reporter.episode_infos

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name == "n_envs" and self._stepper:
                return self._stepper.count
            if name in SETTINGS:
                return getattr(self.config, name)
            if name in ("observation_space", "action_space") and self._stepper:
                return getattr(self._stepper, name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def __setattr__(self, name: str, value: object) -> None:
            if name in Keywords.__optional_keys__ - {"verbose", "tensorboard_log"}:
                raise InputError(
                    f"Setting agent.{name} would have no effect. Save the agent, and load it with {name}=."
                )
            super().__setattr__(name, value)

    @property
    def _stepper(self) -> Stepper | None:
        return self._run.envs.stepper if self._run else None
