"""SAC, TD3, DDPG and EnergyAC: the Python interface to a run, with the habits of Stable-Baselines3."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from dropac.agents import callbacks, keywords
from dropac.agents.buffer import ReplayBuffer
from dropac.agents.callbacks import Callback, StableBaselinesCallback
from dropac.agents.compatible import CompatibleModel
from dropac.agents.keywords import FilePath, Keywords
from dropac.agents.reporting import Display, Reporter
from dropac.checks import Count, Whole, checked
from dropac.config import Config, Options
from dropac.data.replay import Replay, RowLayout
from dropac.envs import wrappers
from dropac.envs.source import EnvSource, is_instance, stored_id
from dropac.envs.stepping import Observation
from dropac.errors import InputError
from dropac.inference.policy import Policy, load
from dropac.runs import one_step
from dropac.runs.checkpoint import repaired_manifest
from dropac.runs.environments import Environments
from dropac.runs.folder import RunFolder
from dropac.runs.run import Run
from dropac.runs.sinks import Watcher, require_tensorboard
from dropac.settings import Algo, describe_settings
from dropac.training.rollouts import Score

if TYPE_CHECKING:
    from dropac.data.logs.log import Log
    from dropac.data.logs.read import LogSource


class Agent(CompatibleModel):
    """Learns a policy in an environment or from a log. Write `SAC(env)`, or `SAC("MlpPolicy", env)`.

    Args:
        policy: Stable-Baselines3's `MlpPolicy` or `MultiInputPolicy`, which may come before the environment.
        env: A Gymnasium id, `module:Id`, a function that makes an environment, or an environment, plain or vector.
    """

    algo: ClassVar[Algo]
    verbose: int
    tensorboard_log: FilePath | None
    _loaded_buffer: ReplayBuffer | None
    """A buffer that waits for the run to start."""
    _log: "Log | None"
    """A one-step log, until `learn` says whether to train the networks on it."""

    def __init__(
        self, *positional: EnvSource, policy: object = None, env: EnvSource = None, **options: Unpack[Keywords]
    ) -> None:
        names_policy, env = keywords.split_policy_and_env([*positional, policy, env])
        self._set_up(options, env)
        self._gives_vec_env = names_policy
        self._start()

    def __init_subclass__(cls) -> None:
        # `help` does not show the docstring of a base class.
        if cls.__module__ == __name__:
            cls.__doc__ = (
                f"{cls.__doc__}\n\n{inspect.getdoc(Agent)}\n\n{inspect.getdoc(Keywords)}\n{describe_settings()}"
            )

    @classmethod
    def from_log(
        cls, log: "LogSource", env: EnvSource = None, start: FilePath | None = None, **options: Unpack[Keywords]
    ) -> Self:
        """Returns an agent that learns from a log. Its steps count updates.

        `learn()` with no number of steps stops by itself. On a one-step log, it fits trees in place of the networks.

        Args:
            log: The result of `dropac.read_log`, or anything that it reads without options.
            env: Gives the action bounds and the evaluations. The agent learns in it only after `set_env`.
            start: A saved policy to go on from, with its settings and its way of reading a log.
            options: As for the constructor.
        """
        from dropac.data.logs.read import read_log

        for name in options.keys() & inspect.signature(read_log).parameters.keys() - {"late_rewards"}:
            raise InputError(f"{name} says how to read the log. Write from_log(dropac.read_log(log, {name}=...)).")
        saved = None if start is None else cls._read_policy(start)
        agent = cls.__new__(cls)
        agent._set_up(options, env, saved)
        agent._arguments.refuse_warmup_policy("an agent from a log")
        late_rewards = options.get("late_rewards", saved is not None and saved.config.late_rewards)
        agent._log = read_log(log, late_rewards=late_rewards, like=saved)
        if saved is None and one_step.stops_by_itself(agent._log, agent._arguments.settings, agent._arguments.objects):
            # Only `learn` tells whether networks are wanted. This refuses bad settings now.
            agent._arguments.config_for(agent._log)
        else:
            agent._start()
            agent._log = agent._saved = None
            agent._reporter.step_offset = 0
        return agent

    @classmethod
    def load(
        cls, path: FilePath, env: EnvSource = None, custom_objects: Options | None = None, **options: Unpack[Keywords]
    ) -> Self:
        """Returns an agent with a saved policy's networks, optimisers and settings, and an empty buffer.

        To go on with a run exactly where it stopped, use `dropac.resume`.

        Args:
            path: A policy file, or a run folder with one policy.
            env: Where to go on learning. Without it, the Gymnasium id that the policy was trained on is used.
            custom_objects: Stable-Baselines3's way to give more keywords.
            options: As for the constructor. They replace the saved settings; those that shape the networks cannot.
        """
        saved = cls._read_policy(path, checked("seed", options.get("seed"), Whole | None))
        agent = cls.__new__(cls)
        agent._set_up({**(custom_objects or {}), **options}, env, saved)
        agent._arguments.refuse_warmup_policy("a loaded agent")
        agent._saved = replace(saved, config=agent.config)
        if env is not None:
            agent._start()
        return agent

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: Callback | Sequence[Callback] | None = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
        env: EnvSource = None,
    ) -> Self:
        """Trains, and returns the agent.

        Args:
            total_timesteps: How many more steps to take. Without it, a resumed run goes to its planned end, and
                learning from a log stops by itself.
            callback: A function that gets each record and ends training by returning False, one of
                Stable-Baselines3's callbacks, or a list of these.
            log_interval: Episodes between the summaries that `verbose`, `tensorboard_log` and `set_logger` show.
            tb_log_name: The run's name, for its TensorBoard folder and progress bar. By default, the class's name.
            reset_num_timesteps: True starts `num_timesteps` at 0, with new episodes and a new TensorBoard folder.
                False continues all three, also after `load`. By default a loaded agent starts at 0, and any other
                continues, though with new episodes if its environment may have changed unseen.
            progress_bar: Shows progress, as `verbose` does.
            env: Short for `set_env(env)` before the call.
        """
        listed = callbacks.as_list(callback)
        if env is not None:
            self.set_env(env)
        if self._saved is not None and self._saved.trees is not None:
            if total_timesteps is not None:
                one_step.warn_of_no_more_steps()
            return self
        if self._log is not None and total_timesteps is None:
            return self._learn_until_done(self._log, listed, progress_bar or self.verbose > 0)
        if self._log is not None:
            one_step.warn_of_steps()
        run = self._run or self._start()
        self._log = None
        if total_timesteps is None and run.goal == 0 and run.progress is not None:
            run.plan_until_done()
        goal = run.goal
        if total_timesteps is not None or goal == 0:
            goal = run.steps + checked("total_timesteps", total_timesteps, Whole)
        display = Display(
            name=tb_log_name or type(self).__name__,
            log_interval=checked("log_interval", log_interval, Count | None),
            verbose=self.verbose > 0,
            progress_bar=progress_bar or self.verbose > 0,
            tensorboard_log=self.tensorboard_log,
            continue_tensorboard=reset_num_timesteps is False,
        )
        self._restart_or_continue(run, goal, reset_num_timesteps)
        with self._watchers(run, goal, listed, display) as watchers:
            run.train(goal, watchers, watched=bool(listed or display.progress_bar or display.tensorboard_log))
        run.finish()
        return self

    def predict(
        self,
        observation: Observation,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, Any]:
        """Returns the action for one observation, or the actions for a batch, and the state for the next call.

        Args:
            observation: As the environment gives it, or a batch of them.
            state: With a history: the state that the last call returned, or None at an episode's start.
            episode_start: Whether each observation is an episode's first, at which its state is wiped.
            deterministic: False samples the action, as exploration does.
            action_masks: Whether each discrete action is open, in the order of `policy.actions`.
        """
        # A policy that was read from a file samples afresh, also if its run had a seed.
        policy = self._saved or self._current_policy()
        return policy.predict(observation, state, episode_start, deterministic, action_masks)

    def q_value(self, observation: Observation, action: ArrayLike, state: Any = None) -> np.ndarray | float:
        """Returns the critics' value of `action` at `observation`, or of a batch of each, in the reward's own units.

        SAC's value includes its entropy bonus. With a history, `state` is as for `predict`.
        """
        return self._current_policy().q_value(observation, action, state)

    def evaluate(self, episodes: int = 10, seed: int = 0, stochastic: bool = False) -> Score:
        """Plays the policy, and returns the fields of `dropac evaluate --json`: `mean`, `interval`, `returns` and more.

        Args:
            episodes: How many episodes to play, in `eval_env` or in a second copy of the environment.
            seed: Seeds the environment, and any sampling.
            stochastic: Samples the actions, in place of the deterministic ones.
        """
        policy = self._current_policy()
        eval_env = self._arguments.objects.eval_env
        if self._run is not None:
            envs = self._run.envs
        else:
            envs = Environments(self.config, stored_id(policy.env_id) if eval_env is None else None, eval_env)
        score = envs.evaluate(policy, checked("episodes", episodes, Count), checked("seed", seed, Whole), stochastic)
        if score is None:
            raise InputError(
                "There is no environment to evaluate on. The training one is never used, and no copy is made of an "
                "instance, of one that records to files, or with eval_episodes=0. Give eval_env=."
            )
        return score

    def save(self, path: FilePath) -> Path:
        """Writes the policy to the file `path`, and returns its path. A name with no extension gets `.safetensors`."""
        return self.policy.save(path)

    def save_replay_buffer(self, path: FilePath) -> Path:
        """Writes the buffer to the file `path`, as `save` writes the policy."""
        return self.replay_buffer.save(Path(path), self._current_policy())

    def load_replay_buffer(self, path: FilePath) -> None:
        """Replaces the buffer with the one in the file `path`. Its transitions count towards `learning_starts`."""
        self._loaded_buffer = ReplayBuffer.load(Path(path), self._current_policy())
        if self._run is not None:
            self._hand_over_buffer(self._run)

    def set_env(self, env: EnvSource) -> None:
        """Learns in `env` from now on. The buffer is kept, and with it any log."""
        if self._log is not None and self._run is None:
            self._start()
        self._log = None
        if self._run is None:
            self._arguments.objects = self._arguments.objects._replace(env=env)
            self._start()
            return
        if is_instance(env) and self._current_policy().steps:
            wrappers.require_statistics(env)
        self._run.switch_to(env)

    def close(self) -> None:
        """Closes the environments that the agent made. An instance that it was given stays open."""
        if self._run is not None:
            self._run.close()

    @property
    def config(self) -> Config:
        """The value of every setting, as attributes."""
        if self._run is None and self._log is not None:
            return self._arguments.config_for(self._log)
        if self._saved is not None and self._saved.trees is not None:
            return self._saved.config
        return self._run.config if self._run else Config.from_options(self._arguments.options(self._saved))

    @property
    def policy(self) -> Policy:
        """The policy as it is now. Later learning does not change it."""
        policy = self._current_policy()
        return policy if policy.steps == self.num_timesteps else replace(policy, steps=self.num_timesteps)

    @property
    def denoising(self) -> dict[str, float | None]:
        """`eta`, and the share of the reward's variance that is `unexplained` by the reward model."""
        return (self._run or self._start()).loop.denoising()

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """The transitions that the agent learns from. `replay_buffer.size()` counts them."""
        # Asking for the policy writes the latest steps into the buffer.
        policy = self._current_policy()
        if self._run is not None:
            return ReplayBuffer(self._run.loop.replay, policy.seen)
        return self._loaded_buffer or ReplayBuffer(
            Replay(RowLayout.of(policy.spaces, policy.config.late_rewards), []), []
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @classmethod
    def _read_policy(cls, path: FilePath, seed: int | None = None) -> Policy:
        saved = load(path, seed)
        if saved.config.algo != cls.algo:
            name = _CLASSES[saved.config.algo].__name__
            raise InputError(f"{path} holds a {name} policy. Use {name}.load, or dropac.load.")
        return saved

    def _set_up(self, options: Mapping[str, Any], env: EnvSource, saved: Policy | None = None) -> None:
        """Does the part of construction that every way of making an agent shares."""
        self._arguments = keywords.sort_keywords(options, self.algo, env)
        self.verbose = self._arguments.verbose
        self.tensorboard_log = self._arguments.tensorboard_log
        if self.tensorboard_log is not None:
            require_tensorboard()
        self._run = None
        self._saved = saved
        """The policy that `load` read, until the first `learn`; or one that stopped by itself."""
        self._log = None
        self._loaded_buffer = None
        self._gives_vec_env = saved is not None
        self._reporter = Reporter(self._arguments.stats_window_size)
        self._reporter.step_offset = saved.steps if saved else 0

    def _current_policy(self) -> Policy:
        if self._run is None and self._saved is not None:
            return self._saved
        return (self._run or self._start()).loop.policy()

    def _learn_until_done(self, log: "Log", listed: list[Callback], show_progress: bool) -> Self:
        if listed or self.tensorboard_log is not None:
            raise InputError("Callbacks and TensorBoard follow the actor-critic's steps. Give learn a number of them.")
        config, out = self._arguments.config_for(log), self._arguments.out
        folder = out and RunFolder.of_seed(out, config.seed)
        if folder:
            folder.require_vacant()
        self._saved = one_step.train_policy(log, config, lambda line: show_progress and print(line, file=sys.stderr))
        self._log = self._run = None
        if folder:
            one_step.write_run(folder, self._saved)
        return self

    def _start(self) -> Run:
        run = self._arguments.new_run(self._saved, self._log)
        with run.envs.closed_on_error():
            if self._saved is not None and self._log is None:
                wrappers.require_statistics(run.envs.open().envs[0])
            self._hand_over_buffer(run)
        if self._arguments.out is not None:
            run.record_into(self._arguments.out)
        self._run = run
        return run

    def _hand_over_buffer(self, run: Run) -> None:
        if self._loaded_buffer is not None:
            run.loop.seen = [*run.loop.seen, *self._loaded_buffer.seen]
            run.replace_replay(self._loaded_buffer.replay)
            self._loaded_buffer = None

    def _restart_or_continue(self, run: Run, goal: int, reset: bool | None) -> None:
        """Applies `reset_num_timesteps` to the count of steps, the episodes, and a schedule that follows the count."""
        if reset or (reset is None and self._saved is not None):
            self._reporter.restart(run)
        self._saved = None
        if run.envs.stepper is not None:
            run.envs.stepper.continue_episodes = None if reset is None else not reset
        if schedule := self._arguments.progress_schedule:
            run.loop.set_schedule(keywords.update_schedule(schedule, run.loop, goal, self._reporter.step_offset))

    @contextmanager
    def _watchers(self, run: Run, goal: int, listed: list[Callback], display: Display) -> Iterator[list[Watcher]]:
        self._gives_vec_env |= any(isinstance(callback, StableBaselinesCallback) for callback in listed)
        variables = {"self": self, "total_timesteps": goal + self._reporter.step_offset, "tb_log_name": display.name}
        with self._reporter.reporting(run, goal, display) as reports, ExitStack() as stack:
            rollout = self._arguments.rollout
            calls = [stack.enter_context(callbacks.watching(each, run, goal, rollout, variables)) for each in listed]
            yield reports + calls


class SAC(Agent):
    """Soft Actor-Critic, for continuous actions."""

    algo = "sac"


class TD3(Agent):
    """Twin Delayed DDPG, for continuous actions."""

    algo = "td3"


class DDPG(Agent):
    """Deep Deterministic Policy Gradient, for continuous actions."""

    algo = "ddpg"


class EnergyAC(Agent):
    """The KL-regularised energy policy, for discrete or continuous actions."""

    algo = "energy"


_CLASSES: dict[str, type[Agent]] = {kind.algo: kind for kind in (SAC, TD3, DDPG, EnergyAC)}


def resume(path: FilePath, env: EnvSource = None, **options: Unpack[Keywords]) -> Agent:
    """Returns the agent of a run folder, at its last checkpoint. `learn()` finishes the run; `learn(n)` adds n steps.

    Args:
        path: The folder of one seed, or a folder that holds exactly one.
        env: The environment again, unless it was given as a Gymnasium id.
        options: What was given as a Python object, again: `eval_env`, `target`, `learning_rate` and `warmup_policy`.
            Also `verbose`, `tensorboard_log`, and the settings that do not change what is learned, such as `device`.
    """
    folder, *others = RunFolder.found_in(Path(path))
    if others:
        raise InputError(f"{path} holds {len(others) + 1} seeds. Name one of them, such as {folder.path}.")
    if options.get("out") is not None:
        raise InputError(
            "out= has no effect: a run stays in its folder. To keep the run as it is, copy the folder and resume that."
        )
    manifest = repaired_manifest(folder)
    kind = _CLASSES[manifest.config.algo]
    agent = kind.__new__(kind)
    agent._set_up(options, env)
    if manifest.one_step and folder.policy.exists():
        agent._saved = one_step.reopen_run(folder)[0]
    else:
        agent._run = Run.resume(folder, agent._arguments.objects, agent._arguments.settings)
    return agent
