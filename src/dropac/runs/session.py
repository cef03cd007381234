"""One agent's training: its loop, the environments that it opened, and its run folder if it has one."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dropac.config import Config
from dropac.data.replay import Replay
from dropac.data.rows import RowLayout
from dropac.envs.source import is_instance, opened, opened_for_evaluation, stored_id
from dropac.envs.stepping import Stepper
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.learner.parts import Learner
from dropac.learner.targets import CriticTarget
from dropac.maths.streams import Purpose, derived_seed
from dropac.runs.folder import Manifest, RunFolder, write_json
from dropac.runs.recorder import Recorder
from dropac.runs.signals import deferred_signals
from dropac.runs.sinks import Watcher, require_tensorboard, tensorboard
from dropac.runs.summary import draw_curve, last_fifth
from dropac.training import rollouts
from dropac.training.collector import Collector
from dropac.training.episodes import Episodes
from dropac.training.loop import Loop, Scorer


class Code(NamedTuple):
    """What the user gives as Python objects. No file holds these, so a resumed run is given them again."""

    env: Any = None
    eval_env: Any = None
    target: CriticTarget | None = None
    schedule: Callable[[Any], Any] | None = None
    warmup_policy: Callable[[Any], Any] | None = None


class Session:
    def __init__(self, config: Config, code: Code, start: Policy | None = None) -> None:
        self.config, self.code = config, code
        self.recorder: Recorder | None = None
        self.goal = 0
        self._envs = ExitStack()
        self._open = False
        weakref.finalize(self, self._envs.close)
        if config.tensorboard:
            require_tensorboard()
        with self._closed_on_fault():
            stepper = self._open_envs()
            layout = RowLayout.of(stepper.spaces)
            learner = Learner.of(config, layout, code.target, code.schedule)
            replay = Replay(layout, [max(config.buffer_size // stepper.count, 1)] * stepper.count)
            self.loop = Loop(learner, stepper.spaces, replay, _id_of(code.env))
            self.collector = Collector(stepper, learner.distribution, config.seed, code.warmup_policy)
            self.loop.collector = self.collector
            if start is not None:
                self.loop.start_from(start)

    @classmethod
    def resumed(cls, folder: RunFolder, code: Code, changes: dict[str, Any]) -> "Session":
        manifest = folder.manifest()
        config = manifest.config.resumed_with(changes)
        env = stored_id(manifest.env) if code.env is None else code.env
        eval_env = stored_id(manifest.eval_env) if code.eval_env is None and manifest.eval_env else code.eval_env
        with folder.locked():
            session = cls(config, code._replace(env=env, eval_env=eval_env))
            session.goal, session.recorder = manifest.steps, Recorder(folder, session.loop, session._to_tree)
            with session._closed_on_fault():
                session.recorder.restore(session._restore)
                if manifest.warmup_policy and not code.warmup_policy and session.loop.warming_up:
                    raise InputError("This run is still warming up with your own policy. Pass warmup_policy= again.")
        return session

    def record_into(self, out: Path, goal: int = 0) -> RunFolder:
        with self._closed_on_fault():
            folder = RunFolder.vacant(out, self.config.seed)
            folder.create(self.manifest(goal))
        self.goal, self.recorder = goal, Recorder(folder, self.loop, self._to_tree)
        return folder

    def manifest(self, goal: int) -> Manifest:
        code = self.code
        return Manifest(self.config, _id_of(code.env), goal, _id_of(code.eval_env), code.warmup_policy is not None)

    def run(self, goal: int, watchers: Sequence[Watcher] = ()) -> None:
        """Trains until step `goal`, a watcher's False or a signal, and then saves."""
        self.goal, loop = goal, self.loop
        with deferred_signals() as signals, self._closed_on_fault(), ExitStack() as stack:
            if self.recorder is not None:
                watchers = [stack.enter_context(self.recorder.recording(goal)), *watchers]
                if self.config.tensorboard:
                    events = tensorboard(self.recorder.folder.path / "tensorboard", loop.steps)
                    watchers.append(stack.enter_context(events))
            # Hardware must not stand reset while the update compiles.
            loop.engine.compile(loop.scales)
            if not self._open:
                self.collector.episodes = Episodes(self._open_envs(), "training")
            scorer = self._scorer(stack)
            try:
                while (loop.steps < goal or loop.evaluation_due) and not signals:
                    records = loop.evaluate(scorer) if loop.evaluation_due else loop.advance()
                    if False in [watcher(records) for watcher in watchers]:
                        break
            except rollouts.EndlessEpisodeError:
                self._save()
                raise
            self._save()

    def evaluate(self, episodes: int, seed: int, stochastic: bool = False) -> dict[str, Any] | None:
        """None if there is no environment that may be evaluated on."""
        with self._evaluation_envs() as stepper:
            return stepper and rollouts.evaluate(self.loop.policy(), stepper, episodes, seed, stochastic)

    def summarise(self, evaluation: dict[str, Any] | None = None) -> dict[str, Any]:
        """Writes the run folder's summary and curve."""
        assert self.recorder is not None
        folder, steps = self.recorder.folder, self.loop.steps
        summary = {"seed": self.config.seed, "steps": steps, "seconds": round(self.recorder.seconds, 2)}
        summary |= {"checkpoint_seconds": round(self.recorder.saving_seconds, 2)}
        summary |= last_fifth(folder.records("episode"), steps) | self.loop.denoising() | (evaluation or {})  # type: ignore[operator]
        write_json(folder.summary, summary)
        draw_curve([folder], folder.curve)
        return summary

    def close(self) -> None:
        self._open = False
        self._envs.close()

    def _open_envs(self) -> Stepper:
        config = self.config
        stepper = self._envs.enter_context(opened(self.code.env, config.env_kwargs, config.noise, config.n_envs))
        self._open = True
        return stepper

    @contextmanager
    def _closed_on_fault(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _evaluation_envs(self) -> Iterator[Stepper | None]:
        config, code = self.config, self.code
        if config.eval_episodes == 0 or (code.eval_env is None and is_instance(code.env)):
            yield None
            return
        env, kwargs = (code.env, config.env_kwargs) if code.eval_env is None else (code.eval_env, {})
        in_use = self.collector.episodes.stepper
        with opened_for_evaluation(env, kwargs, config.noise, config.eval_time_limit, in_use) as stepper:
            if stepper is None and code.eval_env is not None:
                raise InputError("eval_env is the training environment. Give a second one, or none.")
            if stepper is not None:
                stepper.serve(self.loop.spaces)
            yield stepper

    def _scorer(self, stack: ExitStack) -> Scorer | None:
        """Periodic evaluation is worth its time only where it is asked for or can be kept."""
        wanted = self.config.eval_every > 0 and (self.recorder is not None or self.code.eval_env is not None)
        stepper = stack.enter_context(self._evaluation_envs()) if wanted else None
        if stepper is None:
            return None

        def score(policy: Policy) -> dict[str, Any]:
            seed = derived_seed(self.config.seed, Purpose.EVALUATION, policy.steps)
            return rollouts.evaluate(policy, stepper, self.config.eval_episodes, seed)

        return score

    def _save(self) -> None:
        # Asking for the policy also waits for the last block, and checks it.
        self.loop.policy()
        if self.recorder is not None:
            self.recorder.save()

    def _to_tree(self) -> dict[str, Any]:
        collector = self.collector
        return {
            "loop": self.loop.to_tree(),
            "exploration": collector.rng,
            "episodes": collector.episodes.to_tree(),
        }

    def _restore(self, tree: dict[str, Any]) -> None:
        self.loop.restore(tree["loop"])
        self.collector.rng = tree["exploration"]
        if self.loop.steps and not self.collector.episodes.restore(tree["episodes"]):
            warnings.warn(
                f"The environment's state cannot be restored, so step {self.loop.steps + 1} starts a new "
                "episode. Everything else goes on from the checkpoint.",
                stacklevel=2,
            )


def _id_of(env: Any) -> str | None:
    return env if isinstance(env, str) else None
