"""From a study to its runs: each one checked, given a folder, and compared with what that folder holds."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from dropac.checks import checked
from dropac.config import Config
from dropac.errors import InputError
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.jobs import Job, Summary
from dropac.runs.run import UserObjects
from dropac.studies.naming import folder_names, in_words
from dropac.studies.study import Combination, Study
from dropac.studies.tasks import Task, Tasks

_LEAVES_RESULTS_ALONE = ("device", "checkpoint_every", "tensorboard")
_TAIL_BYTES = 65_536


@dataclass(frozen=True)
class Run:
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
        folder = self.job.folder
        if not folder.path.exists():
            folder.create(self.manifest)
        elif _is_blank(folder):
            folder.write_manifest(self.manifest)


@dataclass(frozen=True)
class Plan:
    study: Study
    out: Path
    runs: list[Run]

    @classmethod
    def of(cls, study: Study, out: Path, tasks: Tasks) -> "Plan":
        """Writes nothing. Combinations that come to the same settings are run once."""
        distinct: dict[str, tuple[Combination, Manifest, Task]] = {}
        for combination in study.combinations():
            manifest, task = _checked(study, combination, tasks)
            distinct.setdefault(repr(manifest), (combination, manifest, task))
        names = folder_names([combination.marks for combination, _, _ in distinct.values()])
        runs = []
        for name, (_, manifest, task) in zip(names, distinct.values(), strict=True):
            runs += [_run(study, out / name, seed, manifest, task) for seed in study.seeds]
            _require_like_other_seeds(out / name, study.seeds, manifest)
        return cls(study, out, runs)


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def read(cls, text: str) -> "Shard":
        """0/N is N/N, so that an array of tasks may count from 0 or from 1."""
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or int(match[1]) > int(match[2]) or not int(match[2]):
            raise InputError(f"Write --shard as I/N, with I from 1 to N or from 0 to N-1, such as 2/8; not {text!r}.")
        return cls((int(match[1]) - 1) % int(match[2]), int(match[2]))

    def of(self, plans: Sequence[Plan]) -> list[Plan]:
        """Every N-th run, finished or not, so that shards agree whenever each of them starts."""
        shares, before = [], 0
        for plan in plans:
            shares.append(replace(plan, runs=plan.runs[(self.index - before) % self.count :: self.count]))
            before += len(plan.runs)
        return shares


def _checked(study: Study, combination: Combination, tasks: Tasks) -> tuple[Manifest, Task]:
    options = dict(combination.options)
    try:
        env = checked("env", options.pop("env"), str)
        eval_env = checked("eval_env", options.pop("eval_env", None), str | None)
        task = tasks.get(env, checked("env_kwargs", options.get("env_kwargs", {}), dict))
        config = Config.from_options(options, task.layout.discrete, actions=task.layout.actions)
        if not config.eval_episodes and eval_env is None:
            raise InputError("eval_episodes = 0 leaves no final score. For no periodic evaluation, set eval_every = 0.")
        tasks.require_trainable(task, config, eval_env)
    except InputError as error:
        marks = ", ".join(f"{name} {in_words(value)}" for name, value in combination.marks.items())
        raise InputError(f"In {study.name}, with {marks}: {error}") from error
    return Manifest(config, env, study.steps, eval_env), task


def _run(study: Study, parent: Path, seed: int, manifest: Manifest, task: Task) -> Run:
    folder = RunFolder(parent / f"seed-{seed}")
    manifest = replace(manifest, config=replace(manifest.config, seed=seed))
    code = UserObjects(manifest.env, manifest.eval_env)
    job = Job(folder, study.steps, code, final_episodes=study.final_episodes, curve=False)
    if _is_blank(folder):
        return Run(job, manifest, task)
    job = replace(job, changes=_allowed_changes(folder, manifest))
    summary = _summary(folder)
    if summary.get("steps", 0) >= study.steps and "mean" in summary:
        return Run(job, manifest, task, summary["steps"], summary)
    return Run(job, manifest, task, max(summary.get("steps", 0), _last_recorded_step(folder)))


def _require_like_other_seeds(parent: Path, seeds: Sequence[int], planned: Manifest) -> None:
    """Seeds that share a folder are read as repeats of one run, also those that this command leaves out."""
    own = {parent / f"seed-{seed}" for seed in seeds}
    for folder in map(RunFolder, sorted({*parent.glob("seed-*")} - own)):
        if not _is_blank(folder):
            seed = folder.manifest().config.seed
            _allowed_changes(folder, replace(planned, config=replace(planned.config, seed=seed)))


def _is_blank(folder: RunFolder) -> bool:
    """A process that is killed while it makes a run's folder leaves at most a hidden draft in it."""
    return not any(folder.path.glob("[!.]*"))


def _allowed_changes(folder: RunFolder, planned: Manifest) -> dict[str, Any]:
    stored, wanted = (_settings(manifest) for manifest in (folder.manifest(), planned))
    changes = {name: value for name, value in wanted.items() if value != stored[name]}
    if clashes := [name for name in changes if name not in _LEAVES_RESULTS_ALONE]:
        told = "; ".join(
            f"{name} is {json.dumps(stored[name])}, not {json.dumps(wanted[name])}" for name in clashes[:3]
        )
        raise InputError(
            f"{folder.path} holds a run with other settings: its {told}. A run is never overwritten. "
            "Choose another --out, or give the settings that it was started with."
        )
    return changes


def _settings(manifest: Manifest) -> dict[str, Any]:
    own = {name: value for name, value in vars(manifest).items() if name not in ("config", "steps")}
    return own | manifest.config.values()


def _summary(folder: RunFolder) -> Summary:
    """Empty if it is missing or damaged: the run then writes it again from its checkpoint."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads(folder.summary.read_text())
        return summary | {"steps": int(summary["steps"])}
    return {}


def _last_recorded_step(folder: RunFolder) -> int:
    """At or a little after the checkpoint's step, and far quicker to read."""
    with suppress(OSError, ValueError, LookupError):
        if folder.checkpoint.exists():
            with folder.metrics.open("rb") as file:
                file.seek(max(folder.metrics.stat().st_size - _TAIL_BYTES, 0))
                # A killed run may have left half a line.
                return json.loads(file.read().split(b"\n")[-2])["step"]
    return 0
