"""The environments of one agent: which it may open, evaluate on and close."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dropac.config import Config
from dropac.envs.source import is_instance, opened, opened_for_evaluation
from dropac.envs.stepping import Stepper
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.inference.spaces import Spaces
from dropac.training import rollouts


class Environments:
    def __init__(self, config: Config, env: Any, eval_env: Any) -> None:
        self.config, self.env, self.eval_env = config, env, eval_env
        self.stepper: Stepper | None = None
        """The training environments, while they are open."""
        self._opened = ExitStack()
        weakref.finalize(self, self._opened.close)

    def open(self) -> Stepper:
        if self.stepper is None:
            config = self.config
            self.stepper = self._opened.enter_context(opened(self.env, config.env_kwargs, config.noise, config.n_envs))
        return self.stepper

    def close(self) -> None:
        self.stepper = None
        self._opened.close()

    @contextmanager
    def closed_on_fault(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def evaluate(self, policy: Policy, episodes: int, seed: int, stochastic: bool = False) -> dict[str, Any] | None:
        """None if there is no environment that may be evaluated on."""
        with self.for_evaluation(policy.spaces) as stepper:
            return rollouts.evaluate(policy, stepper, episodes, seed, stochastic) if stepper else None

    @contextmanager
    def for_evaluation(self, spaces: Spaces) -> Iterator[Stepper | None]:
        """`eval_env`, or a second copy of an id or a function. An instance may be hardware, so it gives None."""
        config, asked = self.config, self.eval_env is not None
        if not asked and (config.eval_episodes == 0 or self.env is None or is_instance(self.env)):
            yield None
            return
        env, kwargs = (self.eval_env, {}) if asked else (self.env, config.env_kwargs)
        with opened_for_evaluation(env, kwargs, config.noise, config.eval_time_limit, self.stepper) as stepper:
            if stepper is not None:
                stepper.serve(spaces)
            elif asked:
                raise InputError("eval_env is the training environment. Give a second one, or none.")
            yield stepper


def id_of(env: Any) -> str | None:
    return env if isinstance(env, str) else None
