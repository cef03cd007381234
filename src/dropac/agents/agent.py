"""SAC, TD3, DDPG and EnergyAC, with the habits of Stable-Baselines3."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from dropac.agents.callbacks import Logger, watching
from dropac.agents.keywords import environment_among, settings_and_code
from dropac.checks import Count, Whole, checked
from dropac.config import Algo, Config
from dropac.envs.source import stored_id
from dropac.errors import InputError
from dropac.inference.policy import Policy, load
from dropac.runs.environments import Environments
from dropac.runs.folder import RunFolder
from dropac.runs.run import Run, UserObjects
from dropac.runs.sinks import Watcher, progress_bars, require_tensorboard, tensorboard
from dropac.runs.summary import denoising_in_words

FilePath = str | os.PathLike[str]


class Agent:
    """Learns in an environment, given as an id, an instance or a function that makes one.

    Keywords are the settings of `dropac.config.Config`, and:

    out: a folder for the run's metrics, checkpoints and policies. Without one, nothing is written.
    eval_env: where to evaluate. An id or a function is made a second time unless this is given; an instance
        is never evaluated on.
    warmup_policy: a function from an observation to an action, which replaces random warm-up actions.
    verbose: 1 or more shows progress. tensorboard_log: a folder for TensorBoard's events.
    """

    algo: ClassVar[Algo]
    _code: UserObjects
    _settings: dict[str, Any]

    def __init__(self, *positional: Any, env: Any = None, policy: Any = None, **keywords: Any) -> None:
        self._take(keywords, environment_among(positional, policy, env))
        self._start()

    @classmethod
    def from_log(cls, log: Any, env: Any = None, **keywords: Any) -> Self:
        """An agent that learns from a log, or from anything that `dropac.read_log` reads. Steps count updates.

        `env` gives the action bounds and the evaluations. It is learned from only after `set_env`.
        """
        from dropac.data.logs.read import read_log

        agent = cls.__new__(cls)
        agent._take(keywords, env)
        agent._start(read_log(log))
        return agent

    @classmethod
    def load(cls, path: FilePath, env: Any = None, **keywords: Any) -> Self:
        """A saved policy, which can start a new run, from step 0 and an empty buffer. `resume` goes on with one."""
        saved, agent = load(path), cls.__new__(cls)
        if saved.config.algo != cls.algo:
            name = _CLASSES[saved.config.algo].__name__
            raise InputError(f"{path} holds a {name} policy. Use {name}.load, or dropac.load.")
        agent._take(keywords, env)
        # How the earlier run made and corrupted its environment says nothing about a new one.
        agent._settings = saved.config.reloaded_with(({} if env is None else _NEW_ENVIRONMENT) | agent._settings)
        agent._saved = saved
        Config.from_options(agent._settings)
        if env is not None:
            agent._start()
        return agent

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: Any = None,
        log_interval: int | None = None,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = False,
        progress_bar: bool = False,
        env: Any = None,
    ) -> Self:
        """Trains for this many more steps or, given none, finishes a resumed run.

        A callback, or each of a list, is called with every record and ends training by returning False.
        Stable-Baselines3's callbacks work too. `reset_num_timesteps` starts new episodes, though the count of steps
        goes on, and `log_interval` changes nothing. `env` is short for `set_env(env)`.
        """
        if env is not None:
            self.set_env(env)
        run = self._run or self._start()
        if reset_num_timesteps and run.collector is not None:
            run.collector.episodes.abandon()
        goal = run.goal
        if total_timesteps is not None or goal == 0:
            goal = run.steps + checked("total_timesteps", total_timesteps, Whole)
        callbacks = callback if isinstance(callback, list | tuple) else [] if callback is None else [callback]
        shown = progress_bar or self.verbose > 0
        with ExitStack() as stack:
            watchers = [stack.enter_context(watching(each, self, run, goal)) for each in callbacks]
            if self.tensorboard_log is not None:
                folder = Path(self.tensorboard_log) / (tb_log_name or type(self).__name__)
                watchers.append(stack.enter_context(tensorboard(folder, 0)))
            if shown:
                watchers.append(stack.enter_context(self._progress(goal)))
            run.train(goal, watchers, bool(watchers))
        run.finish()
        if shown and (words := denoising_in_words(**run.loop.denoising())):  # type: ignore[arg-type]
            print(words, file=sys.stderr)
        return self

    @property
    def config(self) -> Config:
        return self._run.config if self._run else Config.from_options(self._settings)

    @property
    def policy(self) -> Policy:
        """The policy as it is now, which later learning leaves unchanged."""
        return self._run.loop.policy() if self._run else self._saved  # type: ignore[return-value]

    @property
    def num_timesteps(self) -> int:
        return self._run.steps if self._run else self.policy.steps

    @property
    def denoising(self) -> dict[str, float | None]:
        """`eta`, and the share of the reward's variance that is `unexplained` by the reward model."""
        return (self._run or self._start()).loop.denoising()

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        """The action for one observation or the actions for a batch, and `state` unchanged."""
        return self.policy.predict(observation, state, episode_start, deterministic)

    def q_value(self, observation: Any, action: Any) -> Any:
        """The critics' estimate, in the reward's own units. SAC's includes its entropy bonus."""
        return self.policy.q_value(observation, action)

    def evaluate(self, episodes: int = 10, seed: int = 0, stochastic: bool = False) -> dict[str, Any]:
        """The fields of `dropac evaluate --json`."""
        if self._run is not None:
            envs = self._run.envs
        else:
            env = stored_id(self.policy.env_id) if self._code.eval_env is None else None
            envs = Environments(self.config, env, self._code.eval_env)
        result = envs.evaluate(
            self.policy, checked("episodes", episodes, Count), checked("seed", seed, Whole), stochastic
        )
        if result is None:
            raise InputError("There is no environment to evaluate on: the training one is never used. Give eval_env=.")
        return result

    def save(self, path: FilePath) -> Path:
        """Writes the policy as one file. A name with no extension gets `.safetensors`."""
        return self.policy.save(path)

    def set_env(self, env: Any) -> None:
        """Learns in this environment from now on. The buffer is kept, and with it any log."""
        if self._run is not None:
            self._run.switch_to(env)
        else:
            self._code, self._settings = self._code._replace(env=env), self._settings | _NEW_ENVIRONMENT
            self._start()

    def get_env(self) -> Any:
        """The training environment, the first if there are several; None while none is open."""
        stepper = self._run and self._run.envs.stepper
        return stepper and stepper.envs[0]

    def get_vec_normalize_env(self) -> Any:
        """Stable-Baselines3's `VecNormalize` around the environment, or None. Its callbacks ask for this."""
        env = self.get_env()
        while hasattr(type(env), "step_wait") and not hasattr(type(env), "normalize_obs"):
            env = vars(env).get("venv")
        return env if hasattr(type(env), "normalize_obs") else None

    def close(self) -> None:
        """Closes the environments that the agent made. An instance that it was given stays open."""
        if self._run is not None:
            self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self, keywords: dict[str, Any], env: Any) -> None:
        """Sorts the keywords into the agent's own, the user's code and the run's settings."""
        settings, code = settings_and_code(keywords, env)
        if settings.setdefault("algo", self.algo) != self.algo:
            raise InputError(f"The class chooses the algorithm: leave algo= out of {type(self).__name__}(...).")
        self._code = code
        self._out: FilePath | None = settings.pop("out", None)
        self.verbose: int = settings.pop("verbose", 0)
        self.tensorboard_log: FilePath | None = settings.pop("tensorboard_log", None)
        if self.tensorboard_log is not None:
            require_tensorboard()
        self.logger = Logger()
        self._run: Run | None = None
        self._saved: Policy | None = None
        self._settings = settings

    def _start(self, log: Any = None) -> Run:
        if self.config.tensorboard and self._out is None:
            raise InputError("tensorboard=True writes into the run folder. Give out=, or use tensorboard_log=.")
        if self._code.env is None and self._saved is not None:
            self._code = self._code._replace(env=stored_id(self._saved.env_id))
        if log is None:
            run = Run.online(self._settings, self._code, self._saved)
        else:
            run = Run.from_log(self._settings, self._code, log)
        if self._out is not None:
            run.record_into(Path(self._out))
        self._run = run
        return run

    @contextmanager
    def _progress(self, goal: int) -> Iterator[Watcher]:
        name = type(self).__name__
        with progress_bars({name: goal}) as show:

            def watch(records: list[Any]) -> None:
                for record in records:
                    show(name, record)

            yield watch
            show(name, {"kind": "end", "step": self.num_timesteps})


class SAC(Agent):
    algo = "sac"


class TD3(Agent):
    algo = "td3"


class DDPG(Agent):
    algo = "ddpg"


class EnergyAC(Agent):
    """The KL-regularised energy policy, for discrete or continuous actions."""

    algo = "energy"


_CLASSES: dict[str, type[Agent]] = {kind.algo: kind for kind in (SAC, TD3, DDPG, EnergyAC)}
_NEW_ENVIRONMENT: dict[str, Any] = {"env_kwargs": {}, "n_envs": 1, "noise": None}


def resume(path: FilePath, env: Any = None, **keywords: Any) -> Agent:
    """The agent of a run folder, at its last checkpoint. `learn()` finishes the run, and `learn(n)` adds n steps.

    Whatever was given as a Python object is given again: the environment, `eval_env`, a custom `target`, a
    schedule as `learning_rate`, and `warmup_policy`.
    """
    folder, *others = RunFolder.found_in(Path(path))
    if others:
        raise InputError(f"{path} holds {len(others) + 1} seeds. Name one of them, such as {folder.path}.")
    kind = _CLASSES[folder.manifest().config.algo]
    agent = kind.__new__(kind)
    agent._take(keywords, env)
    agent._run = Run.resume(folder, agent._code, agent._settings)
    return agent
