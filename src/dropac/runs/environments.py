"""A run's environments: which ones it may open, evaluate on and close."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dropac.config import Config
from dropac.envs.source import EnvSource, is_instance, opened, opened_for_evaluation, resolved_id
from dropac.envs.stepping import Stepper
from dropac.envs.wrappers import AnyEnv, writes_files
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.inference.spaces import Spaces
from dropac.training import rollouts


class Environments:
    """`env` and `eval_env` are each an id, an instance, a function that makes one, or None."""

    def __init__(self, config: Config, env: EnvSource | None, eval_env: EnvSource | None) -> None:
        self.config = config
        self.env = env
        self.eval_env = eval_env
        self.stepper: Stepper | None = None
        """The training environments, while they are open."""
        self._last_stepper: Stepper | None = None
        """Kept after `close`, because evaluation needs its normaliser's statistics and must spare its files."""
        self._kept_eval_env: AnyEnv | None = None
        self._opened = ExitStack()
        weakref.finalize(self, self._opened.close)

    def open(self) -> Stepper:
        """Returns the training environments, and makes them first if they are not open."""
        if self.stepper is None:
            config = self.config
            self.stepper = self._opened.enter_context(opened(self.env, config.env_kwargs, config.noise, config.n_envs))
            self._last_stepper = self.stepper
        return self.stepper

    def close(self) -> None:
        self.stepper = None
        self._kept_eval_env = None
        self._opened.close()

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def evaluate(self, policy: Policy, episodes: int, seed: int, stochastic: bool = False) -> rollouts.Score | None:
        """Returns the policy's score, or None if there is no environment that may be evaluated on."""
        with self.for_evaluation(policy.spaces) as stepper:
            return rollouts.evaluate(policy, stepper, episodes, seed, stochastic) if stepper else None

    @contextmanager
    def for_evaluation(self, spaces: Spaces) -> Iterator[Stepper | None]:
        """Yields `eval_env`, or a second copy of an id or a function. For an instance, which may be hardware, None."""
        config = self.config
        asked = self.eval_env is not None
        if not asked and (config.eval_episodes == 0 or self.env is None or is_instance(self.env)):
            yield None
            return
        env, kwargs = (self.eval_env, {}) if asked else (self.env, config.env_kwargs)
        if self._kept_eval_env is not None:
            env, kwargs = self._kept_eval_env, {}
        with opened_for_evaluation(env, kwargs, config.noise, config.eval_time_limit, self._last_stepper) as stepper:
            if stepper is not None:
                stepper.serve(spaces)
            elif asked:
                raise InputError("eval_env is the training environment. Give a second one, or none.")
            yield stepper
        if stepper is not None and not is_instance(env) and writes_files(stepper.envs[0]):
            # Each new copy would empty the monitor file, or replace the videos, of the one before it.
            self._kept_eval_env = self._opened.enter_context(opened(env, kwargs, noise=None)).envs[0]


def id_of(env: EnvSource | None) -> str | None:
    """Returns the id to store for an environment, or None if it was given as a Python object."""
    return resolved_id(env) if isinstance(env, str) else None
