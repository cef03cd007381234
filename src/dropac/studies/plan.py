"""From a study to its runs: each one checked, given a folder, and compared with what that folder holds."""

import hashlib
import json
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from dropac.checks import checked
from dropac.config import Config
from dropac.data.logs.rows import spaces_of
from dropac.data.replay import RowLayout
from dropac.envs.noise import with_noise
from dropac.envs.source import opened, resolved_id
from dropac.envs.stepping import Stepper
from dropac.errors import InputError
from dropac.inference.spaces import Spaces
from dropac.learner.learner import Learner
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.jobs import Job
from dropac.runs.run import Run as Training
from dropac.runs.sinks import require_tensorboard
from dropac.runs.starting import UserObjects
from dropac.runs.summary import Summary, final_score
from dropac.studies.logs import StudyLog
from dropac.studies.study import READING_KEYS, Combination, Study

_MAY_CHANGE = ("device", "checkpoint_every", "tensorboard")
"""The settings that change neither learning nor scores, so that a study's runs may differ in them."""
_CHOOSE_WHAT_APPLIES = {"env", "data", "algo", "target", "preset", "variant"}
_NAMED_BY_VALUE = ("env", "data", "algo", "preset", "variant", "target", "noise")
_LONGEST_NAME_BYTES = 120
_TAIL_BYTES = 65_536
_PROBE_STEPS = 100
_PROBE_SECONDS = 0.1


class Task(NamedTuple):
    """What planning needs to know of an environment or a log."""

    spaces: Spaces
    layout: RowLayout
    step_seconds: float
    data: StudyLog | None = None


class Tasks:
    """Opens each environment once, to check it and to time its steps, and reads each log once."""

    def __init__(self) -> None:
        self._known: dict[str, Task] = {}
        self._logs: dict[str, StudyLog] = {}

    def of_log(self, paths: list[str], flags: dict[str, Any], late_rewards: bool, env: Task | None) -> Task:
        key = json.dumps([paths, flags, late_rewards], sort_keys=True)
        if key not in self._logs:
            self._logs[key] = StudyLog.read(paths, flags, late_rewards)
        spaces = spaces_of(self._logs[key].log, env and env.spaces)
        return Task(spaces, RowLayout.of(spaces), env.step_seconds if env else 0.0, self._logs[key])

    def get(self, env: str, env_kwargs: dict[str, Any]) -> Task:
        key = json.dumps([env, env_kwargs], sort_keys=True, default=str)
        if key not in self._known:
            with opened(env, env_kwargs, None) as stepper:
                self._known[key] = Task(stepper.spaces, RowLayout.of(stepper.spaces), _step_seconds(stepper))
        return self._known[key]


@dataclass(frozen=True)
class Run:
    """One seed of one combination, and how far it has come."""

    job: Job
    manifest: Manifest
    task: Task
    steps_done: int = 0
    summary: Summary | None = None
    """Set if the run is finished."""

    @property
    def state(self) -> Literal["finished", "started", "new"]:
        return "finished" if self.summary else "started" if self.steps_done else "new"

    @property
    def steps_left(self) -> int:
        return max(self.job.goal - self.steps_done, 0)

    def prepare(self) -> None:
        """Makes the run's folder, unless it holds the run already."""
        folder, config = self.job.folder, self.manifest.config
        if self.task.data is None:
            if _is_blank(folder):
                folder.create(self.manifest)
        elif _is_blank(folder) or folder.is_unused():
            # From its first checkpoint on, a run holds all that it needs of the log.
            options = config.values() | {"given": config.given}
            with closing(Training.from_log(options, self.job.objects, self.task.data.log)) as run:
                self.task.data.record_in(folder.path.parent)
                run.record_into(folder.path.parent, self.job.goal)


@dataclass(frozen=True)
class Plan:
    """A study's runs in the folder `out`."""

    study: Study
    out: Path
    runs: list[Run]

    @classmethod
    def of(cls, study: Study, out: Path, tasks: Tasks) -> "Plan":
        """Returns the plan, and writes nothing. Combinations that come to the same settings are run once."""
        experiments = [_experiment(study, combination, tasks) for combination in study.combinations()]
        _require_every_setting_used(study, experiments)
        distinct: dict[str, _Experiment] = {}
        for experiment in experiments:
            data = experiment.task.data
            distinct.setdefault(repr((experiment.manifest, data and (data.name, data.checksum))), experiment)
        names = folder_names([experiment.combination.labels for experiment in distinct.values()])
        by_folder = zip(names, distinct.values(), strict=True)
        return cls(study, out, [run for name, experiment in by_folder for run in _runs(study, out / name, experiment)])


def shard_of(plans: Sequence[Plan], shard: str) -> list[Plan]:
    """Returns share I of N, for `shard` written as I/N. 0/N is N/N, so that an array of jobs may count from 0 or 1."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
    if not match or int(match[1]) > int(match[2]) or not int(match[2]):
        raise InputError(f"Write --shard as I/N, with I from 1 to N or from 0 to N-1, such as 2/8; not {shard!r}.")
    first, count = int(match[1]) - 1, int(match[2])
    shares = []
    # Every N-th run, finished or not, so that shards agree whenever each of them starts.
    for plan in plans:
        shares.append(replace(plan, runs=plan.runs[first % count :: count]))
        first -= len(plan.runs)
    return shares


def folder_names(all_labels: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns names such as Hopper-v5_sac_dr_gaussian-3. Those that are long or would coincide end in a hash."""
    names = [_folder_name(labels) for labels in all_labels]
    uses = Counter(name.casefold() for name in names)
    return [
        name if uses[name.casefold()] == 1 and len(name.encode()) < _LONGEST_NAME_BYTES else _with_hash(name, labels)
        for name, labels in zip(names, all_labels, strict=True)
    ]


def path_part(text: str) -> str:
    """Returns `text` as one part of a path that is safe on any file system."""
    return re.sub(r"[^\w.-]+", "-", re.sub(r"\.{2,}", "-", text)).strip(".-") or "x"


def label_of(value: Any) -> str:
    """Returns a value from a study's file as plans and folder names show it."""
    if isinstance(value, list):
        return ("+" if all(isinstance(item, str) for item in value) else "x").join(map(label_of, value))
    if isinstance(value, dict):
        return " ".join(f"{name}={label_of(item)}" for name, item in sorted(value.items())) or "none"
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _folder_name(labels: Mapping[str, Any]) -> str:
    """The order is fixed, so that rearranging the study's file moves no run."""
    labels = {name: value for name, value in labels.items() if value or name != "env"}
    parts = [label_of(labels[name] or "clean") for name in _NAMED_BY_VALUE if name in labels]
    parts += [f"{name}-{label_of(labels[name])}" for name in sorted(labels.keys() - _NAMED_BY_VALUE)]
    return "_".join(map(path_part, parts))


def _with_hash(name: str, labels: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(repr(sorted(labels.items())).encode()).hexdigest()[:10]
    return f"{name.encode()[:_LONGEST_NAME_BYTES].decode(errors='ignore')}_{digest}"


class _Experiment(NamedTuple):
    """A combination that has been checked."""

    combination: Combination
    manifest: Manifest
    task: Task
    unused: dict[str, Any]
    """The settings that the study gives it and that do not apply to it, such as TD3's in a grid with SAC."""


def _experiment(study: Study, combination: Combination, tasks: Tasks) -> _Experiment:
    options = dict(combination.options)
    with _naming(study, combination):
        env = checked("env", options.pop("env", None), str | None)
        paths = checked("data", options.pop("data", None), tuple[str, ...] | None)
        flags = {name: checked(name, options.pop(name), kind) for name, kind in READING_KEYS.items() if name in options}
        eval_env = checked("eval_env", options.pop("eval_env", None), str | None)
        task = tasks.get(env, checked("env_kwargs", options.get("env_kwargs", {}), dict)) if env else None
        if from_log := paths is not None:
            task = tasks.of_log(list(paths), flags, bool(options.get("late_rewards")), task)
        if task is None:
            raise InputError("It has neither an environment nor a log. Give env or data.")
        discrete = task.layout.discrete
        unused = {name: options.pop(name) for name in Config.unused_options(options, discrete, from_log)}
        config = Config.from_options(options, discrete, from_log, 1 if from_log else task.layout.actions)
        manifest = Manifest(
            config, resolved_id(env), study.steps, resolved_id(eval_env), from_log=from_log, offline=from_log
        )
        _require_trainable(manifest, task, tasks)
    return _Experiment(combination, manifest, task, unused)


@contextmanager
def _naming(study: Study, combination: Combination) -> Iterator[None]:
    """Adds the combination to the message of an error in the block."""
    try:
        yield
    except InputError as error:
        labels = ", ".join(f"{name} {label_of(value)}" for name, value in combination.labels.items())
        raise InputError(f"In {study.name}, with {labels}: {error}") from error


def _require_trainable(manifest: Manifest, task: Task, tasks: Tasks) -> None:
    """Raises now what the start of the run would raise later."""
    config = manifest.config
    if not config.eval_episodes and manifest.env and manifest.eval_env is None:
        raise InputError("eval_episodes = 0 leaves no final score. For no periodic evaluation, set eval_every = 0.")
    with_noise(gym.Env(), config.noise)
    Learner.of(config, task.layout)
    if manifest.eval_env is not None:
        task.spaces.acting_in(tasks.get(manifest.eval_env, {}).spaces)
    if config.tensorboard:
        require_tensorboard()


def _require_every_setting_used(study: Study, experiments: Sequence[_Experiment]) -> None:
    """Refuses a setting that applies to none of the runs that are given it."""

    def source(experiment: _Experiment, name: str) -> tuple[str, str | None]:
        variant = experiment.combination.labels.get("variant")
        return name, variant if variant and name in study.variants[variant] else None

    used = {source(each, name) for each in experiments for name in each.manifest.config.given}
    # The command line may have left out the runs that the file's own settings are meant for.
    narrowed = study.overridden & _CHOOSE_WHAT_APPLIES
    for each in experiments:
        for name, value in each.unused.items():
            if source(each, name) not in used and (name in study.overridden or not narrowed):
                with _naming(study, each.combination):
                    each.manifest.config.require_applicable(
                        {name: value}, each.task.layout.discrete, each.manifest.from_log
                    )


def _runs(study: Study, parent: Path, experiment: _Experiment) -> list[Run]:
    """Returns the run of each seed. Seeds in one folder are repeats, also those that this command leaves out."""
    folders = [folder for folder in map(RunFolder, sorted(parent.glob("seed-*"))) if not _is_blank(folder)]
    stored = {folder.path: folder.manifest() for folder in folders}
    for path, manifest in stored.items():
        _require_same_run(path, manifest, experiment)
    if stored and experiment.task.data:
        experiment.task.data.require_same_as_in(parent)
    planned = experiment.manifest.config
    # A new seed repeats the earlier ones, even if a default has changed since they ran.
    repeated = next(iter(stored.values()), experiment.manifest).config
    config = replace(repeated, **{name: getattr(planned, name) for name in _MAY_CHANGE}, given=planned.given)
    runs = []
    for seed in study.seeds:
        folder = RunFolder.of_seed(parent, seed)
        manifest = replace(experiment.manifest, config=replace(config, seed=seed))
        runs.append(_run(study, folder, manifest, stored.get(folder.path), experiment.task))
    return runs


def _run(study: Study, folder: RunFolder, planned: Manifest, stored: Manifest | None, task: Task) -> Run:
    job = Job(
        folder,
        study.steps,
        UserObjects(planned.env, planned.eval_env),
        final_episodes=study.final_episodes,
        curve=False,
    )
    if stored is None:
        return Run(job, planned, task)
    if stored.config.seed != planned.config.seed:
        raise InputError(f"{folder.path} holds the run of seed {stored.config.seed}. Move it, or choose another --out.")
    wanted = {name: getattr(planned.config, name) for name in _MAY_CHANGE}
    job = replace(job, changes={name: value for name, value in wanted.items() if value != getattr(stored.config, name)})
    summary = folder.read_summary()
    steps = summary.get("steps", 0)
    if steps < study.steps:
        return Run(job, planned, task, max(steps, _last_recorded_step(folder)))
    score = final_score(summary)
    is_scored = score.get("score_step") == steps and len(score.get("returns", ())) == study.final_episodes
    if is_scored or not (planned.env or planned.eval_env):
        return Run(job, planned, task, steps, summary)
    # Only its final score is left to do.
    return Run(replace(job, goal=max(steps, stored.steps)), planned, task, steps)


def _require_same_run(path: Path, stored: Manifest, experiment: _Experiment) -> None:
    """Compares the settings that were given, then or now. The others may differ, if their defaults have changed."""
    planned = experiment.manifest
    given = {"algo", *stored.config.given, *planned.config.given}
    names = given - {
        "seed",
        *_MAY_CHANGE,
        *planned.config.not_applicable(experiment.task.layout.discrete, planned.from_log),
    }
    old, new = (_comparable(manifest, names) for manifest in (stored, planned))
    # Earlier releases stored an id as it was typed, perhaps without its version.
    as_typed = {name: json.dumps(experiment.combination.options.get(name)) for name in ("env", "eval_env")}
    if clashes := [name for name in new if old[name] not in (new[name], as_typed.get(name))]:
        differences = "; ".join(f"{name} is {old[name]}, not {new[name]}" for name in clashes[:3])
        raise InputError(
            f"{path} holds a run with other settings: its {differences}. A run is never overwritten. "
            "Choose another --out, or give the settings that it was started with."
        )


def _comparable(manifest: Manifest, settings: set[str]) -> dict[str, str]:
    values = {name: value for name, value in vars(manifest).items() if name not in ("config", "steps")}
    values |= {name: value for name, value in manifest.config.values().items() if name in settings}
    return {name: json.dumps(value, sort_keys=True) for name, value in values.items()}


def _is_blank(folder: RunFolder) -> bool:
    """A process that is killed while it makes a run's folder leaves only hidden files in it."""
    return not any(folder.path.glob("[!.]*"))


def _last_recorded_step(folder: RunFolder) -> int:
    """Returns the checkpoint's step or a slightly later one. The metrics are far quicker to read."""
    with suppress(OSError, ValueError, LookupError):
        if folder.checkpoint.exists():
            with folder.metrics.open("rb") as file:
                file.seek(max(folder.metrics.stat().st_size - _TAIL_BYTES, 0))
                # A killed run may have left half a line.
                return json.loads(file.read().split(b"\n")[-2])["step"]
    return 0


def _step_seconds(stepper: Stepper) -> float:
    """Returns the median time of a step, which neither a slow first step nor a busy machine moves much."""
    times: list[float] = []
    stepper.action_space.seed(0)
    # An error in a step is left to the runs that meet it, which report it while the others go on.
    with suppress(Exception):
        stepper.reset(0)
        while len(times) < _PROBE_STEPS and sum(times) < _PROBE_SECONDS:
            actions = np.array([stepper.action_space.sample()] * stepper.count)
            started = time.perf_counter()
            stepper.step(actions)
            times.append((time.perf_counter() - started) / stepper.count)
    return float(np.median(times)) if times else 0.0
