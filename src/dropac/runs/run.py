"""A run: how it starts or resumes, trains, and finishes. Python and the command line both go through it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dropac.config import Config, Options
from dropac.data.replay import Replay, RowLayout
from dropac.envs.goals import why_no_goals
from dropac.envs.source import EnvSource
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.learner.learner import Learner
from dropac.maths.streams import Purpose, derived_seed
from dropac.runs.checkpoint import Checkpoint, repaired_manifest
from dropac.runs.environments import Environments, id_of
from dropac.runs.folder import Manifest, RunFolder, write_json
from dropac.runs.recorder import Recorder
from dropac.runs.signals import deferred_signals
from dropac.runs.sinks import Watcher, require_tensorboard, tensorboard
from dropac.runs.starting import UserObjects, objects_to_resume_with, require_nothing_to_lose, resolved_controller
from dropac.runs.summary import Summary, draw_curve, final_score, last_fifth
from dropac.training.exploration import Actor, Anchor
from dropac.training.loop import Loop, Record, Scorer
from dropac.training.rollouts import Episodes, Score
from dropac.training.sources import Collector

if TYPE_CHECKING:
    from dropac.data.logs.log import Log
    from dropac.runs.progress import Progress

FINAL_EPISODES = 10
MOST_UPDATES = 100_000
"""A run that chooses its own number of steps stops here at the latest."""
_SCORE_EVERY = 2048
_RULE_EXCEPTIONS = 0.05
"""A discrete log follows a rule if its clone misses a smaller share of its actions than this."""


class Run:
    """A training loop with its environments and, after `record_into`, its folder.

    Make one with `online`, `from_log` or `resume`. Then call `train` and `finish`, as often as needed.
    """

    def __init__(self, loop: Loop, envs: Environments, objects: UserObjects) -> None:
        if loop.config.tensorboard:
            require_tensorboard()
        self.loop = loop
        self.config = loop.config
        self.envs = envs
        self.objects = objects
        self.progress: Progress | None = None
        """While the run learns from a log."""
        self.recorder: Recorder | None = None
        self.goal = 0
        self.until_done = False
        self.from_policy = False
        self._evaluations_at_finish: int | None = None

    @classmethod
    def online(cls, options: Options, objects: UserObjects, start: Policy | None = None) -> "Run":
        """Starts a run in an environment. With `start`, it goes on from that policy."""
        envs = Environments(Config.from_options(options), objects.env, objects.eval_env)
        with envs.closed_on_error():
            spaces = start.spaces if start else envs.open().spaces
            config = Config.from_options(options, spaces.actions.discrete, actions=spaces.actions.size)
            if config.hindsight is None and not config.late_rewards and why_no_goals(envs.open()) is None:
                config = replace(config, hindsight=True)
            learner = Learner.of(config, RowLayout.of(spaces), objects.target, objects.schedule)
            run = cls(Loop(learner, spaces, Replay(learner.layout, []), None, objects.engine), envs, objects)
            if start is None:
                run.loop.start_from_random()
            else:
                run._start_from(start)
            run._start_collecting(after_log=bool(start and start.seen))
        return run

    @classmethod
    def from_log(cls, options: Options, objects: UserObjects, log: "Log", start: Policy | None = None) -> "Run":
        """Starts a run on a log. An environment gives the evaluations, and the spaces unless `start` does."""
        from dropac.data.logs.rows import for_policy, spaces_of
        from dropac.runs.cloning import fit_clone
        from dropac.runs.offline import prepare_log
        from dropac.runs.progress import Progress

        config = Config.from_options(options, log.discrete, from_log=True)
        envs = Environments(config, objects.env, objects.eval_env)
        with envs.closed_on_error():
            env_spaces = None if objects.env is None else envs.open().spaces
            spaces = start.spaces if start else spaces_of(log, env_spaces)
            if start and env_spaces:
                envs.open().serve(spaces)
            log = for_policy(log, spaces) if start else log
            prepared = prepare_log(log, config, spaces, objects.target, objects.schedule)
            loop = Loop(prepared.learner, spaces, prepared.replay, id_of(objects.env), objects.engine)
            run = cls(loop, envs, objects)
            if start:
                run._start_from(start)
            loop.start_from_log(prepared.fingerprints)
            clone = fit_clone(loop.learner, loop.replay, loop.stats.encoder)
            run.progress = Progress(clone, prepared.held_out)
            loop.statistics.action_spread = clone.spread
            # An actor that was fitted to random discrete choices may never learn to tell states apart.
            if start is None and (not log.discrete or clone.spread < _RULE_EXCEPTIONS):
                loop.act_as(clone.params)
        return run

    @classmethod
    def resume(cls, folder: RunFolder, objects: UserObjects, changes: Options) -> "Run":
        """Returns the run in `folder` at its last checkpoint, or at its start if it has saved none."""
        manifest = repaired_manifest(folder)
        config = manifest.config.resumed_with(changes)
        objects = objects_to_resume_with(objects, manifest)
        with folder.locked():
            if folder.checkpoint.exists():
                run = cls._restored(folder, config, objects)
            else:
                require_nothing_to_lose(folder, manifest)
                run = cls.online(config.values() | {"given": config.given}, objects)
                run.recorder = Recorder(folder, config, 0)
        run.goal = manifest.steps
        run.until_done = manifest.until_done
        run.from_policy = manifest.from_policy
        if manifest.warmup_policy and not objects.warmup_policy and run.loop.warming_up:
            run.close()
            raise InputError(
                "This run is still warming up with your own policy. Pass warmup_policy= (or --warmup-policy) again."
            )
        return run

    @classmethod
    def _restored(cls, folder: RunFolder, config: Config, objects: UserObjects) -> "Run":
        checkpoint = Checkpoint.read_own(folder)
        loop = checkpoint.loop(config, objects.target, objects.schedule, objects.engine)
        run = cls(loop, Environments(config, objects.env, objects.eval_env), objects)
        run.recorder = Recorder(folder, config, run.steps, checkpoint.recorder)
        if checkpoint.collector is None:
            from dropac.runs.progress import Progress

            run.progress = Progress.from_tree(checkpoint.validation or {}, loop)
        else:
            with run.envs.closed_on_error():
                run._restore_collector(checkpoint.collector)
        return run

    @property
    def steps(self) -> int:
        return self.loop.state.steps

    @property
    def collector(self) -> Collector | None:
        """The source that steps the environments. None while the run learns from a log."""
        return self.loop.source if isinstance(self.loop.source, Collector) else None

    def manifest(self) -> Manifest:
        controller = self.objects.warmup_policy
        return Manifest(
            config=self.config,
            env=id_of(self.objects.env),
            steps=self.goal,
            eval_env=id_of(self.objects.eval_env),
            warmup_policy=controller if isinstance(controller, str) else controller is not None,
            from_log=bool(self.loop.seen),
            from_policy=self.from_policy,
            offline=self.collector is None,
            until_done=self.until_done,
        )

    def record_into(self, out: Path, goal: int = 0) -> None:
        """Gives a new run its folder, `out/seed-K`, and the step that it is meant to reach."""
        self.goal = goal
        folder = RunFolder.of_seed(out, self.config.seed)
        with self.envs.closed_on_error():
            folder.create(self.manifest())
            self.recorder = Recorder(folder, self.config, self.steps)
            # The manifest alone can start an untrained run again, but not one from a log or a loaded policy.
            if not self.loop.warming_up:
                self._save_now()

    def switch_to(self, env: EnvSource) -> None:
        """Learns in `env` from now on, keeping all that the buffer holds."""
        envs = Environments(self.config, env, self.objects.eval_env)
        with envs.closed_on_error():
            envs.open().serve(self.loop.spaces)
        self.close()
        if id_of(env) != id_of(self.objects.env):
            # The warm-up judged another task.
            self.loop.statistics.charges_effort = False
        self.envs = envs
        self.objects = self.objects._replace(env=env)
        self._start_collecting(after_log=self.progress is not None)
        self.progress = None
        self.until_done = False
        self._save_now()

    def replace_replay(self, replay: Replay) -> None:
        """Learns from these rows in place of the buffer's. They count towards `learning_starts`."""
        self.loop.replace_replay(replay)
        self._save_now()

    def plan_until_done(self) -> None:
        """Lets a run from a log choose its own number of steps, when `train` is next given its `goal`."""
        self.goal = self.steps + MOST_UPDATES
        self.until_done = True

    def train(self, goal: int, watchers: Sequence[Watcher] = (), watched: bool = False) -> None:
        """Trains until step `goal`, a watcher's False, a signal or an exception. Whichever it is, the run is saved.

        `watched` says that the user sees the records, so that a log's held-out episodes are worth scoring.
        """
        self.until_done &= goal == self.goal
        self.goal = goal
        first_update = self.loop.updates()
        with deferred_signals() as signals, self.envs.closed_on_error(), self._recording() as record:
            # Hardware must not stand reset while the update compiles.
            self.loop.engine.compile(self.loop.stats, self.loop.replay)
            scorer = self._scorer(watched)
            with self._environments_in_use():
                while (self.steps < self.goal or self.loop.evaluation_due) and not signals:
                    if not self._step(scorer, watchers, record):
                        break
            self._save()
        self._warn_if_nothing_was_learned(first_update)

    def finish(self, episodes: int | None = None, curve: bool = True) -> Summary | None:
        """Scores the last policy, which may become the best, and writes the summary and the learning curve.

        Returns the summary. A run with no folder has none, and is not scored. Unless `episodes` is given, the
        policy is scored only if that is due, and otherwise the summary keeps its earlier score.
        """
        if self.recorder is None:
            return None
        recorder, folder = self.recorder, self.recorder.folder
        with recorder.recording(self.manifest()):
            score = final_score(folder.read_summary())
            if episodes or self._final_score_is_due(was_scored=bool(score)):
                score = self._score_last_policy(recorder, episodes or FINAL_EPISODES)
                score = score and score | {"score_step": self.steps}
            summary: Summary = {"seed": self.config.seed, "steps": self.steps, "seconds": round(recorder.seconds, 2)}
            summary["checkpoint_seconds"] = round(recorder.saving_seconds, 2)
            summary |= last_fifth(folder.records("episode"), self.steps) | self.loop.denoising() | score
            write_json(folder.summary, summary)
            if curve:
                draw_curve([folder], folder.curve)
        self._evaluations_at_finish = self.loop.state.evaluations
        return summary | {"policy": str(folder.policy)}

    def close(self) -> None:
        """Closes the environments that the run made. `train` opens them again."""
        self.envs.close()

    def _start_from(self, policy: Policy) -> None:
        self.loop.start_from_policy(policy)
        self.from_policy = True

    def _start_collecting(self, after_log: bool = False) -> Collector:
        stepper = self.envs.open()
        stepper.serve(self.loop.spaces)
        if not stepper.spaces.actions.covers(stepper.own_spaces.actions):
            warnings.warn(
                f"The policy keeps to the {self.loop.spaces.actions} that its log showed. To let it use all of the "
                "environment's, name the environment when training from the log: --env, or from_log(log, env=).",
                stacklevel=4,
            )
        controller = None if self.objects.warmup_policy is None else resolved_controller(self.objects.warmup_policy)
        collector = Collector(stepper, self.loop.learner, self.config.seed, controller)
        if after_log:
            # The policy knows only the states that the log visited, and exploration would take it away from them.
            policy = self.loop.policy()
            anchor = Anchor(Actor(policy.actor, policy.encoder), self.steps + self.config.learning_starts)
            collector.explorer.hold_near(anchor)
        self.loop.collect_with(collector, id_of(self.objects.env))
        return collector

    def _restore_collector(self, tree: dict[str, Any]) -> None:
        collector = self._start_collecting(after_log=bool(tree.get("anchor")))
        # Restoring resets the environment, and hardware must not stand reset while the update compiles.
        self.loop.engine.compile(self.loop.stats, self.loop.replay)
        if not collector.restore(tree):
            warnings.warn(
                f"The environment's state cannot be restored, so step {self.steps + 1} starts a new episode. "
                "Everything else goes on from the checkpoint.",
                stacklevel=5,
            )

    @contextmanager
    def _environments_in_use(self) -> Iterator[None]:
        """Goes on with the episodes under way, if the environments are still as the last `train` left them."""
        collector = self.collector
        if collector is None:
            yield
            return
        if self.envs.stepper is None:
            self.envs.open().serve(self.loop.spaces)
            collector.episodes = Episodes(self.envs.open(), "training")
        episodes = collector.episodes
        # Before its first reset, an environment may have no state to ask for.
        if episodes.running and not episodes.stepper.can_continue():
            episodes.abandon()
        yield
        if episodes.running:
            episodes.stepper.pause()

    @contextmanager
    def _recording(self) -> Iterator[Watcher]:
        """Yields a function that writes each step's records to the folder, and a checkpoint when one is due."""
        recorder = self.recorder
        if recorder is None:
            yield lambda records: None
            return
        with recorder.recording(self.manifest()), ExitStack() as stack:
            events = self.config.tensorboard and stack.enter_context(
                tensorboard(recorder.folder.tensorboard, self.steps)
            )

            def record(records: list[Record]) -> None:
                for each in records:
                    recorder.write(each)
                    if each["kind"] == "eval":
                        self._keep_if_best(recorder, each)
                if events:
                    events(records)
                if self.loop.source.may_pause and recorder.checkpoint_due(self.steps):
                    self._save()

            yield record

    def _step(self, scorer: Scorer | None, watchers: Sequence[Watcher], record: Watcher) -> bool:
        """Takes one step, or makes the evaluation that is due. Returns False if a watcher says to stop."""
        records: list[Record] = []
        try:
            records = self.loop.evaluate(scorer) if self.loop.evaluation_due else self._advance()
            answers = [watcher(records) for watcher in watchers]
        except BaseException as error:
            self._save_after(error, records, record)
            raise
        record(records)
        return False not in answers

    def _advance(self) -> list[Record]:
        records, progress = self.loop.advance(), self.progress
        if self.until_done and progress and (self.steps >= self.goal or progress.has_settled(self.loop)):
            self.goal = self.steps
            progress.conclude(self.loop)
        elif self.until_done and progress and self.steps % _SCORE_EVERY == 0 and self._scores_often():
            records.append({"kind": "eval", "step": self.steps} | progress.score(self.loop))
        return records

    def _scores_often(self) -> bool:
        """A run that stops by itself is short, and a score from its log is cheap."""
        has_env = self.objects.env is not None or self.objects.eval_env is not None
        return self.recorder is not None and not has_env and "eval_every" not in self.config.given

    def _save_after(self, error: BaseException, records: list[Record], record: Watcher) -> None:
        """Saves what came before an error. The outcome becomes a note on the error, so that it never hides it."""
        recorder = self.recorder
        if recorder is None or self.loop.mid_update or (self.steps == recorder.saved_step and not records):
            return
        try:
            record(records)
            self._save()
        except Exception as second_error:
            error.add_note(f"The run would resume from step {recorder.saved_step:,}, as saving failed: {second_error}")
        else:
            error.add_note(f"The run in {recorder.folder.path} is saved at step {self.steps:,}, and can be resumed.")

    def _save_now(self) -> None:
        with self._recording():
            self._save()

    def _save(self) -> None:
        # This also waits for the last block and checks it, so it is needed even with no folder.
        policy = self.loop.policy()
        if self.recorder is not None:
            tree = {
                "manifest": self.manifest().to_tree(),
                "loop": self.loop.to_tree(),
                "collector": self.loop.source.to_tree(),
                "validation": self.progress and self.progress.to_tree(),
            }
            self.recorder.save(tree, policy)

    def _scorer(self, watched: bool) -> Scorer | None:
        """Returns what periodic evaluation scores with. None means the training episodes, which cost nothing."""
        # Evaluation is worth its time only where it is asked for, or where its result is kept or seen.
        asked = watched if self.collector is None else self.objects.eval_env is not None
        if not (self.config.eval_every and (asked or self.recorder or "eval_every" in self.config.given)):
            return None
        # Opened here so that an error in it shows now, and again for each score so that none depends on the last.
        with self.envs.for_evaluation(self.loop.spaces) as stepper:
            if stepper is None or not self.config.eval_episodes:
                return self._log_scorer()
        seed, episodes = self.config.seed, self.config.eval_episodes
        return lambda policy: self.envs.evaluate(policy, episodes, derived_seed(seed, Purpose.EVALUATION, policy.steps))

    def _log_scorer(self) -> Scorer | None:
        progress = self.progress
        return None if progress is None else lambda _: progress.score(self.loop)

    def _final_score_is_due(self, was_scored: bool) -> bool:
        """It is due after a periodic evaluation, and once after a run that had one is resumed.

        So a loop of short `learn` calls plays few episodes, and a program that never evaluates plays none.
        """
        if self.until_done or (self._evaluations_at_finish is None and was_scored):
            return True
        return self.loop.state.evaluations > (self._evaluations_at_finish or 0)

    def _score_last_policy(self, recorder: Recorder, episodes: int) -> Score:
        """Returns the final score, or nothing. The last policy competes for `best` on the periodic kind of score."""
        seed = derived_seed(self.config.seed, Purpose.EVALUATION)
        score = played = self.envs.evaluate(self.loop.policy(), episodes, seed)
        if played is None or not self.config.eval_episodes:
            score = self.loop.score(self._log_scorer())
        has_competed = any(record["step"] == self.steps for record in recorder.folder.records("eval"))
        if score is not None and (not has_competed or self.until_done):
            self._keep_if_best(recorder, score)
        if self.progress is None:
            return played or {}
        clone = self.progress.cloned_policy(self.loop)
        clone.save(recorder.folder.clone)
        if played is None:
            return score or {}
        cloned = self.envs.evaluate(clone, episodes, seed)
        assert cloned is not None
        if self.config.eval_episodes:
            recorder.keep_if_best(clone, cloned)
        return played | {"clone_mean": cloned["mean"]}

    def _keep_if_best(self, recorder: Recorder, score: Score) -> None:
        policy = self.loop.policy()
        if self.progress and "beats_clone" in score:
            policy = self.progress.chosen(policy if score["beats_clone"] else self.progress.cloned_policy(self.loop))
        recorder.keep_if_best(policy, score)

    def _warn_if_nothing_was_learned(self, first_update: int) -> None:
        loop = self.loop
        updates = (first_update, loop.updates())
        if not loop.state.blocks and self.steps >= self.goal > 0:
            first = loop.state.pace.step_of(loop.block_updates)
            event = "an episode ends" if self.config.update_between_episodes else "the first reward is paid"
            until = f"step {first:,}" if first > self.steps else event
            warnings.warn(f"Nothing is learned until {until}. Train for more steps than that.", stacklevel=4)
        elif self.config.schedule and updates[0] < updates[1] and not any(map(loop.learner.schedule, updates)):
            warnings.warn("The schedule has brought the learning rate to 0, so nothing was learned.", stacklevel=4)
