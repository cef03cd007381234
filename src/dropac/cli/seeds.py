"""Makes a folder for each seed, takes each seed's run to its end, and prints what they came to."""

import re
import shlex
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NoReturn

from dropac.cli.output import number, print_result, say, with_interval
from dropac.config import Config, Options
from dropac.errors import DropacError, InputError, TrainingError, fault_in_words
from dropac.executors import local_executor
from dropac.inference.archive import unused_path
from dropac.inference.policy import Policy
from dropac.maths.intervals import mean_interval
from dropac.runs import one_step
from dropac.runs.checkpoint import repaired_manifest
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.jobs import Job
from dropac.runs.run import FINAL_EPISODES, Run
from dropac.runs.signals import deferred_signals
from dropac.runs.sinks import progress_bars
from dropac.runs.starting import UserObjects, options_after, require_networks
from dropac.runs.summary import Summary, denoising_in_words, draw_curve, joint_curve_path, outcomes_in_words
from dropac.training.rollouts import OUTCOMES

if TYPE_CHECKING:
    from dropac.data.logs.log import Log


@dataclass(frozen=True)
class NewRuns:
    """The runs that one `dropac train` asks for."""

    options: Options
    seeds: tuple[int, ...]
    steps: int
    objects: UserObjects
    out: Path | None
    start: Policy | None = None
    """The saved policy that they start from."""
    until_done: bool = False
    """Whether runs from a log may stop before `steps`."""

    def require_vacant(self) -> None:
        if self.out is not None:
            for folder in self._folders(self.out):
                folder.require_vacant()

    def train(self, name: str, log: "Log | None", as_json: bool) -> None:
        """Trains every seed. `name` is that of the environment or the log, for a folder that the user did not name."""
        with closing(self._start(self.seeds[0], log)) as first:
            out = self.out or _unused_folder(name, first.config)
            # A signal waits until every seed can be resumed.
            with _resume_hint(out, self.objects), deferred_signals():
                self._make_folders(out, first, log)
        del first  # It may hold a log's whole buffer.
        folders = self._folders(out)
        try:
            finish_runs(out, [Job(folder, self.steps, self.objects) for folder in folders], as_json)
        except Exception:
            # Runs that failed before any of them recorded anything must not block the corrected command.
            if all(folder.is_unused() for folder in folders):
                for folder in folders:
                    folder.discard()
            raise

    def train_until_done(self, name: str, log: "Log", as_json: bool) -> None:
        """As `train`, for a one-step log on which learning stops by itself. Nothing is written until it has."""
        configs = [Config.from_options({**self.options, "seed": seed}, log.discrete, True) for seed in self.seeds]
        policies = [one_step.train_policy(log, config, say) for config in configs]
        out = self.out or _unused_folder(name, configs[0])
        with deferred_signals():
            summaries = list(map(one_step.write_run, self._folders(out), policies))
        _print_one_step_runs(out, summaries, as_json)

    def _folders(self, out: Path) -> list[RunFolder]:
        return [RunFolder.of_seed(out, seed) for seed in self.seeds]

    def _start(self, seed: int, log: "Log | None") -> Run:
        options = {**self.options, "seed": seed}
        if self.start is not None:
            options = options_after(self.start, options, self.objects.env, from_log=log is not None)
        if log is None:
            return Run.online(options, self.objects, self.start)
        run = Run.from_log(options, self.objects, log, self.start)
        run.until_done = self.until_done
        return run

    def _make_folders(self, out: Path, first: Run, log: "Log | None") -> None:
        """Writes every seed's manifest, or none, before any slow work, so that `resume` knows of them all."""
        manifest = replace(first.manifest(), steps=self.steps)
        with ExitStack() as undo:
            for seed, folder in zip(self.seeds, self._folders(out), strict=True):
                folder.create(replace(manifest, config=replace(manifest.config, seed=seed)))
                undo.callback(folder.discard)
            undo.pop_all()
        if not manifest.needs_checkpoint:
            return
        first.record_into(out, self.steps)
        first.close()
        for seed in self.seeds[1:]:
            with closing(self._start(seed, log)) as run:
                run.record_into(out, self.steps)


def planned_steps(path: Path) -> dict[RunFolder, int]:
    """Returns each run under `path` with the step that it is meant to reach. Refuses two runs of one seed."""
    manifests = {folder: repaired_manifest(folder) for folder in RunFolder.found_in(path)}
    folder_of_seed: dict[int, RunFolder] = {}
    for folder, manifest in manifests.items():
        other = folder_of_seed.setdefault(manifest.config.seed, folder)
        if other is not folder:
            raise InputError(
                f"{other.manifest_file} and {folder.manifest_file} both have seed {manifest.config.seed}, so they "
                "are not repeats of one run. Move the copy away, or resume each folder by its own path."
            )
    return {folder: manifest.steps for folder, manifest in manifests.items()}


def finish_runs(out: Path, jobs: list[Job], as_json: bool) -> None:
    """Does the jobs behind progress bars, and prints their result."""
    folders = [job.folder for job in jobs]
    if all(folder.policy.exists() and folder.manifest().one_step for folder in folders):
        return _show_again(out, jobs, as_json)
    executor = local_executor(jobs, [job.device() for job in jobs])
    if all(map(_has_finished, jobs)):
        say("Training has already finished. To train for longer, give a higher total with --steps.")
    else:
        early = " It stops by itself, usually well before the last step." if folders[0].manifest().until_done else ""
        say(f"Training {executor.description}.{early}")
    with (
        _resume_hint(out, jobs[0].objects),
        progress_bars({job.folder.path.name: job.goal for job in jobs}) as show,
    ):
        outcomes = executor.run(lambda index, record: show(folders[index].path.name, record))
    failed = {folder: each for folder, each in zip(folders, outcomes, strict=True) if isinstance(each, Exception)}
    if failed:
        if len(folders) > 1:
            say(f"{len(failed)} of {len(folders)} runs failed: {', '.join(str(folder.path) for folder in failed)}")
        _raise_explained(next(iter(failed.values())))
    summaries = [outcome for outcome in outcomes if isinstance(outcome, dict)]
    if len(summaries) < len(jobs):
        raise InputError(f"A training process was told to stop. To go on: {_resume_command(out, jobs[0].objects)}")
    result: dict[str, Any] = {"out": str(out), "curve": None, "mean": None, "interval": None, "runs": summaries}
    if len(folders) == 1:
        result |= _overall_score(summaries) | {"curve": str(folders[0].curve)}
    elif _are_repeats([folder.manifest() for folder in folders]):
        curve = joint_curve_path(out)
        draw_curve(folders, curve)
        result |= _overall_score(summaries) | {"curve": str(curve)}
    else:
        say(f"These runs differ in more than their seed, so they are not pooled. To compare them: dropac report {out}")
    return print_result(result, _in_words(result), as_json)


def _has_finished(job: Job) -> bool:
    return not job.online and job.folder.read_summary().get("steps", -1) >= job.goal


def _show_again(out: Path, jobs: list[Job], as_json: bool) -> None:
    """Resumes runs that stopped by themselves, which have nothing left to do."""
    policies, summaries = zip(*(one_step.reopen_run(job.folder) for job in jobs), strict=True)
    if jobs[0].online:
        require_networks(policies[0])
    if jobs[0].goal:
        one_step.warn_of_no_more_steps()
    _print_one_step_runs(out, list(summaries), as_json)


def _print_one_step_runs(out: Path, summaries: list[Summary], as_json: bool) -> None:
    lines = []
    for run in summaries:
        lines += [
            f"Seed {run['seed']}: stopped by itself after {run['seconds']:.0f} s. Policy: {run['policy']}",
            f"  Held-out mean reward: {number(run['observed_mean'])}, against a logged {number(run['logged_mean'])}.",
            "" if run["trust"] else "  The policy is the best single action: the log shows nothing better.",
        ]
    lines.append("For an interval and a verdict, run dropac ope. For who gets what, run dropac explain.")
    print_result({"out": str(out), "curve": None, "mean": None, "interval": None, "runs": summaries}, lines, as_json)


def _are_repeats(manifests: list[Manifest]) -> bool:
    tests = {
        (each.env, each.eval_env, each.until_done or each.steps, each.config.eval_time_limit) for each in manifests
    }
    return len(tests) == 1 and all({*each.config.differences(manifests[0].config)} <= {"seed"} for each in manifests)


def _resume_command(out: Path, objects: UserObjects) -> str:
    named = {"--env": objects.env, "--eval-env": objects.eval_env, "--warmup-policy": objects.warmup_policy}
    flags = [word for flag, name in named.items() if name for word in (flag, str(name))]
    return shlex.join(["dropac", "resume", str(out), *flags])


@contextmanager
def _resume_hint(out: Path, objects: UserObjects) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped. To go on from here: {_resume_command(out, objects)}")
        raise


def _raise_explained(error: Exception) -> NoReturn:
    """Raises one message that includes the error's notes. An error in the user's own code keeps its traceback."""
    if isinstance(error, DropacError):
        raise TrainingError(" ".join([str(error), *getattr(error, "__notes__", ())])) from error
    say("".join(traceback.format_exception(error)).rstrip())
    raise TrainingError(f"Training stopped on the exception above, {fault_in_words(error).rstrip(': ')}") from error


def _unused_folder(name: str, config: Config) -> Path:
    stem = re.sub(r"[^\w.-]", "-", f"{name}-{config.algo}-{config.target}")
    return unused_path(Path("runs", stem))


def _overall_score(summaries: list[Summary]) -> dict[str, Any]:
    """Returns the mean final score. One seed's interval is over its episodes, and that of several over the seeds."""
    if not all("mean" in summary for summary in summaries):
        return {}
    means = [summary["mean"] for summary in summaries]
    known = {name: [each[name] for each in summaries if each.get(name) is not None] for name in OUTCOMES}
    outcomes = {name: sum(values) / len(summaries) if values else None for name, values in known.items()}
    return {"mean": fmean(means), "interval": mean_interval(means) or summaries[0]["interval"]} | outcomes


def _in_words(result: dict[str, Any]) -> list[str | None]:
    lines = []
    for run in result["runs"]:
        lines.append(f"Seed {run['seed']}: {run['steps']:,} steps in {run['seconds']:.0f} s. Policy: {run['policy']}")
        details = [_returns_in_words(run), denoising_in_words(run["unexplained"], run["eta"])]
        lines += [f"  {detail}" for detail in details if detail]
    if result["mean"] is not None:
        over = f"{len(result['runs'])} seeds" if len(result["runs"]) > 1 else f"{FINAL_EPISODES} episodes"
        lines.append(f"Final score over {over}: {with_interval(result['mean'], result['interval'])}")
    return [*lines, outcomes_in_words(result), result["curve"] and f"Learning curve: {result['curve']}"]


def _returns_in_words(run: Summary) -> str | None:
    if "clone_mean" in run:
        return f"Score: {number(run['mean'])}. A clone of the log scores {number(run['clone_mean'])}."
    if "beats_clone" in run:
        return _evidence_in_words(run)
    clean, observed = run["clean_return"], run["observed_return"]
    if clean is None:
        return None
    both = number(clean) if clean == observed else f"{number(clean)} clean, {number(observed)} observed"
    return f"Training return in the last fifth: {both}. {outcomes_in_words(run, 'training_')}"


def _evidence_in_words(run: Summary) -> str:
    stopped = "It stopped by itself. " if run.get("stopped_by_itself") else ""
    judges = "The held-out episodes" if "logged_mean" in run else "No episode was held out. The training rows"
    if run["beats_clone"]:
        return f"{stopped}{judges} favour it over a clone of the log, as its critics see them. Only a trial is proof."
    return f"{stopped}{judges} show no gain over a clone of the log, so best.safetensors is that clone."
