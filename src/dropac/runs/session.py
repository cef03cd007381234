"""One agent's training: its loop, its environments, and its run folder if it has one."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dropac.config import Config
from dropac.data.replay import Replay, RowLayout
from dropac.envs.source import stored_id
from dropac.errors import InputError
from dropac.inference.archive import read_archive
from dropac.inference.policy import Policy
from dropac.learner.engine import SoloEngine
from dropac.learner.learner import Learner
from dropac.learner.targets import CriticTarget
from dropac.maths.streams import Purpose, derived_seed
from dropac.runs.environments import Environments, id_of
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.recorder import Recorder
from dropac.runs.signals import deferred_signals
from dropac.runs.sinks import Watcher, require_tensorboard, tensorboard
from dropac.runs.stored import loop_from_tree
from dropac.training import rollouts
from dropac.training.collector import Collector
from dropac.training.episodes import Episodes
from dropac.training.loop import EngineMaker, Loop, Scorer

if TYPE_CHECKING:
    from dropac.data.logs.log import Log
    from dropac.runs.offline import Validation


class UserObjects(NamedTuple):
    """What the user gives as Python objects. No file holds these, so a resumed run is given them again."""

    env: Any = None
    eval_env: Any = None
    target: CriticTarget | None = None
    schedule: Callable[[Any], Any] | None = None
    warmup_policy: Callable[[Any], Any] | None = None
    engine: EngineMaker = SoloEngine


class Session:
    """Made by `online`, `offline` or `resumed`."""

    loop: Loop

    def __init__(self, config: Config, code: UserObjects) -> None:
        if config.tensorboard:
            require_tensorboard()
        self.config, self.code = config, code
        self.envs = Environments(config, code.env, code.eval_env)
        self.recorder: Recorder | None = None
        self.validation: Validation | None = None
        self.goal = 0

    @classmethod
    def online(cls, options: dict[str, Any], code: UserObjects, start: Policy | None = None) -> "Session":
        session = cls(Config.from_options(options), code)
        with session.envs.closed_on_fault():
            spaces = start.spaces if start else session.envs.open().spaces
            session.config = Config.from_options(options, spaces.actions.discrete, actions=spaces.actions.size)
            learner = Learner.of(session.config, RowLayout.of(spaces), code.target, code.schedule)
            session.loop = Loop(learner, spaces, Replay(learner.layout, []), id_of(code.env), code.engine)
            if start is not None:
                session.loop.start_from(start)
            session._collect()
        return session

    @classmethod
    def offline(cls, options: dict[str, Any], code: UserObjects, log: "Log") -> "Session":
        """An environment, if there is one, gives the spaces and the evaluations; it is not learned from."""
        from dropac.runs.offline import offline_loop

        config = Config.from_options(options, log.discrete, from_log=True)
        session = cls(config, code)
        with session.envs.closed_on_fault():
            spaces = None if code.env is None else session.envs.open().spaces
            prepared = offline_loop(log, config, spaces, id_of(code.env), code.target, code.schedule)
            session.loop, session.validation = prepared
        return session

    @classmethod
    def resumed(cls, folder: RunFolder, code: UserObjects, changes: dict[str, Any]) -> "Session":
        manifest = folder.manifest()
        config = manifest.config.resumed_with(changes)
        if code.env is None and (manifest.env or not manifest.offline):
            code = code._replace(env=stored_id(manifest.env))
        if code.eval_env is None and manifest.eval_env:
            code = code._replace(eval_env=stored_id(manifest.eval_env, "--eval-env (in Python, eval_env=)"))
        with folder.locked():
            if folder.checkpoint.exists():
                session = cls(config, code)
                with session.envs.closed_on_fault(), read_archive(folder.checkpoint, "checkpoint") as tree:
                    session._restore(folder, tree)
            elif folder.policy.exists() or manifest.from_log:
                raise InputError(f"{folder.checkpoint} is missing, so this run cannot be resumed. Start another.")
            else:
                # Stopped before its first checkpoint, it starts again.
                session = cls.online(vars(config), code)
                session.recorder = Recorder(folder, session)
        session.goal = manifest.steps
        if manifest.warmup_policy and not code.warmup_policy and session.loop.warming_up:
            session.close()
            raise InputError("This run is still warming up with your own policy. Pass warmup_policy= again.")
        return session

    def record_into(self, out: Path, goal: int = 0) -> None:
        with self.envs.closed_on_fault():
            folder, self.goal = RunFolder.vacant(out, self.config.seed), goal
            folder.create(self.manifest())
            self.recorder = Recorder(folder, self)
            # What the manifest cannot make again, a log or a loaded policy, is saved at once.
            if not self.loop.random_warmup:
                self.recorder.save_between_runs()

    def manifest(self) -> Manifest:
        code, loop = self.code, self.loop
        envs = {"env": id_of(code.env), "eval_env": id_of(code.eval_env)}
        kinds = {"warmup_policy": bool(code.warmup_policy), "from_log": bool(loop.seen), "offline": loop.offline}
        return Manifest(self.config, steps=self.goal, **envs, **kinds)  # type: ignore[arg-type]

    def switch_to(self, env: Any) -> None:
        """Learns in `env` from now on, keeping all that the buffer holds."""
        envs = Environments(self.config, env, self.code.eval_env)
        with envs.closed_on_fault():
            envs.open().serve(self.loop.spaces)
        self.close()
        self.envs, self.code = envs, self.code._replace(env=env)
        self._collect()
        if self.recorder is not None:
            self.recorder.save_between_runs()

    def run(self, goal: int, watchers: Sequence[Watcher] = ()) -> None:
        """Trains until step `goal`, a watcher's False or a signal, and then saves."""
        self.goal, loop, first_update = goal, self.loop, self.loop.updates()
        with deferred_signals() as signals, self.envs.closed_on_fault(), ExitStack() as stack:
            if self.recorder is not None:
                watchers = [*watchers, *self._recording(self.recorder, stack)]
            # Hardware must not stand reset while the update compiles.
            loop.engine.compile(loop.scales)
            if loop.collector is not None:
                self._take_up(loop.collector, stack)
            scorer = self._scorer(watched=bool(watchers))
            try:
                while (loop.steps < goal or loop.evaluation_due) and not signals:
                    records = loop.evaluate(scorer) if loop.evaluation_due else loop.advance()
                    if False in [watcher(records) for watcher in watchers]:
                        break
            except rollouts.EndlessEpisodeError:
                self._save()
                raise
            self._save()
        self._warn_if_nothing_was_learned(first_update)

    def close(self) -> None:
        self.envs.close()

    def to_tree(self) -> dict[str, Any]:
        collector, validation = self.loop.collector, self.validation
        tree = {"loop": self.loop.to_tree(), "validation": validation and validation.to_tree()}
        return tree | {"collector": collector and collector.to_tree()}

    def _collect(self) -> None:
        stepper = self.envs.open()
        stepper.serve(self.loop.spaces)
        if not stepper.spaces.actions.covers(stepper.own_spaces.actions):
            warnings.warn(
                f"The policy keeps to the {self.loop.spaces.actions} that its log showed. To let it use all of the "
                "environment's, name the environment when training from the log: --env, or from_log(log, env=).",
                stacklevel=4,
            )
        collector = Collector(stepper, self.loop.learner.distribution, self.config.seed, self.code.warmup_policy)
        self.loop.collect_with(collector, id_of(self.code.env))

    def _take_up(self, collector: Collector, stack: ExitStack) -> None:
        if self.envs.stepper is None:
            self.envs.open().serve(self.loop.spaces)
            collector.episodes = Episodes(self.envs.open(), "training")
        collector.episodes.unpause()
        stack.callback(collector.episodes.pause)

    def _recording(self, recorder: Recorder, stack: ExitStack) -> list[Watcher]:
        watchers: list[Watcher] = [stack.enter_context(recorder.recording())]
        if self.config.tensorboard:
            watchers.append(stack.enter_context(tensorboard(recorder.folder.path / "tensorboard", self.loop.steps)))
        return watchers

    def _scorer(self, watched: bool) -> Scorer | None:
        # Periodic evaluation is worth its time only where it is asked for or can be kept.
        wanted = watched if self.loop.offline else self.recorder or self.code.eval_env is not None
        if not (self.config.eval_every and wanted):
            return None
        # Opened here so that a fault in it shows now, and anew for each score so that none depends on the last.
        with self.envs.for_evaluation(self.loop.spaces) as stepper:
            if stepper is None or not self.config.eval_episodes:
                return self.validation.score if self.validation and self.loop.offline else None
        seed, episodes = self.config.seed, self.config.eval_episodes
        return lambda policy: self.envs.evaluate(policy, episodes, derived_seed(seed, Purpose.EVALUATION, policy.steps))

    def _warn_if_nothing_was_learned(self, first_update: int) -> None:
        loop, config, updates = self.loop, self.config, (first_update, self.loop.updates())
        if not loop.blocks and loop.steps >= self.goal > 0:
            warm_up = 0 if loop.offline else loop.offline_steps or config.learning_starts
            first = warm_up + math.ceil(loop.block_updates / (1 if loop.offline else config.updates_per_step))
            warnings.warn(f"Nothing is learned until step {first:,}. Train for more steps than that.", stacklevel=4)
        elif config.schedule and updates[0] < updates[1] and not any(map(loop.learner.schedule, updates)):
            warnings.warn("The schedule has brought the learning rate to 0, so nothing was learned.", stacklevel=4)

    def _save(self) -> None:
        # Asking for the policy also waits for the last block, and checks it.
        self.loop.policy()
        if self.recorder is not None:
            self.recorder.save()

    def _restore(self, folder: RunFolder, tree: dict[str, Any]) -> None:
        self.loop = loop = loop_from_tree(
            tree["loop"], self.config, self.code.target, self.code.schedule, self.code.engine
        )
        self.recorder = Recorder(folder, self, **tree["recorder"])
        if tree["validation"] is not None:
            from dropac.runs.offline import Validation

            self.validation = Validation.from_tree(tree["validation"])
        if loop.offline:
            return
        self._collect()
        assert loop.collector is not None
        loop.engine.compile(loop.scales)
        if not loop.collector.restore(tree["collector"]):
            warnings.warn(
                f"The environment's state cannot be restored, so step {loop.steps + 1} starts a new episode. "
                "Everything else goes on from the checkpoint.",
                stacklevel=4,
            )
