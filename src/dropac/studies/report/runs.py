"""Finds the runs under the user's paths, and reads what a report needs of each, whichever library made it."""

import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dropac.envs.noise import parse_noises
from dropac.envs.source import resolved_id
from dropac.errors import InputError
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.summary import Summary, last_policy_mean
from dropac.studies.logs import recorded_name
from dropac.studies.report import monitors

UNNAMED = "Unnamed environment"
ESTIMATES = {"observed_mean": "Policy", "logged_mean": "Logging policy", "gain": "Gain over the clone"}


class NoiseSetting(NamedTuple):
    """A run's reward noise. It sorts with no noise first, and then by kind and rising level."""

    kind: str = ""
    arguments: tuple[float, ...] = ()
    level: float = 0.0
    """Infinite where no one number gives it: then `kind` is the whole option."""

    @classmethod
    def of(cls, option: str | None) -> "NoiseSetting":
        if option is None:
            return cls()
        first, *others = parse_noises(option)
        if others or not first.levels:
            return cls("+".join(map(str, [first, *others])), level=math.inf)
        kind, (level, *arguments) = first
        # Further arguments, such as a mean, can corrupt the reward at level 0 too.
        return cls(kind, tuple(arguments), level) if level or arguments else cls()

    def with_level(self, level: str) -> str:
        return ":".join([self.kind, level, *map(value_in_words, self.arguments)])

    def __str__(self) -> str:
        if math.isinf(self.level):
            return self.kind
        return self.with_level(value_in_words(self.level)) if self.kind else "no noise"


@dataclass(frozen=True, eq=False)
class Run:
    """One seed's training."""

    path: Path
    task: str
    noise: NoiseSetting
    source: Manifest | Path
    """A dropac run's manifest. For monitor files, the path that the seeds of their method share."""
    seed: int | float
    """Monitor files record none. A checksum of their returns stands in or, if those barely vary, their start time."""
    length: int
    """The step that it was meant to reach."""
    reached: int
    finished: bool
    steps: np.ndarray
    returns: np.ndarray
    """One for each of `steps`."""
    seconds: np.ndarray | None
    """One for each of `steps`, if the run was timed."""
    evaluation: float | None = None
    """The mean return of the final deterministic evaluation."""
    slack: int = 0
    """Steps that may be missing from `length`, because their episodes never ended."""
    estimates: dict[str, float] = field(default_factory=dict)
    """For a run from a log with no environment: the last rough values on held-out episodes, by their keys."""

    @property
    def manifest(self) -> Manifest | None:
        return self.source if isinstance(self.source, Manifest) else None

    @property
    def last_fifth(self) -> float | None:
        """The mean return over the last fifth of its steps."""
        late = self.returns[self.steps > 0.8 * self.reached]
        return float(late.mean()) if len(late) else None


class Unscored(NamedTuple):
    """A run that has no score in the report."""

    path: Path
    reason: str


def value_in_words(value: object) -> str:
    """Returns a setting's value as a label shows it."""
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], list[Unscored]]:
    """Returns the runs, and those that cannot be read: one damaged file must not cost the whole report."""
    # By real path, because the user's paths may overlap.
    distinct: dict[Path, Path] = {}
    for path in paths:
        for found in _sources_under(path):
            distinct.setdefault(found.resolve(), found)
    folders = [[path] for path in distinct.values() if path.is_dir()]
    runs: list[Run] = []
    unreadable = []
    for sources in folders + monitors.group_by_name([path for path in distinct.values() if not path.is_dir()]):
        try:
            runs += [_read_folder(sources[0])] if sources[0].is_dir() else map(_merged, monitors.read_by_run(sources))
        except InputError as error:
            unreadable.append(Unscored(sources[0], str(error)))
    if not runs:
        raise InputError(unreadable[0].reason if unreadable else "Give at least one folder of runs.")
    return runs, unreadable


def _sources_under(path: Path) -> list[Path]:
    """Returns the run folders and monitor files at any depth under `path`."""
    if not path.exists():
        raise InputError(f"There is no folder {path}. Give the --out of a training run or of a study.")
    found = [path] if path.is_file() and monitors.is_monitor(path) else []
    for folder, names in _walk(path):
        files = [folder / name for name in names if monitors.is_monitor(folder / name)]
        # Other libraries also write seed-K/config.json.
        ours = "timing.jsonl" in names or (re.fullmatch(r"seed-\d+", folder.resolve().name) and not files)
        found += [folder] if ours and "config.json" in names else files
    if not found:
        raise InputError(
            f"There is no run in {path}. Give a folder that holds, at any depth, dropac's seed-K folders or "
            f"Stable-Baselines3's *{monitors.SUFFIX} files."
        )
    return found


def _walk(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder and its files. Follows links, since people gather runs with them."""
    seen = set()
    for name, folders, files in os.walk(path, followlinks=True):
        real = Path(name).resolve()
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        # Hidden folders hold half-written copies.
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        yield Path(name), sorted(file for file in files if not file.startswith("."))


def _read_folder(path: Path) -> Run:
    folder = RunFolder(path)
    manifest = folder.manifest()
    manifest = replace(manifest, env=_with_version(manifest.env), eval_env=_with_version(manifest.eval_env))
    try:
        return _folder_run(folder, manifest)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"The run in {path} is damaged ({error!r}). Use another copy of it.") from error


def _with_version(env: str | None) -> str | None:
    """Earlier releases stored an id as it was typed. One with a module is left, since no file may cause an import."""
    return env if env is None or ":" in env else resolved_id(env)


def _folder_run(folder: RunFolder, manifest: Manifest) -> Run:
    summary = json.loads(folder.summary.read_bytes()) if folder.summary.exists() else {}
    # A run that is being extended still holds the summary of its earlier end.
    finished = summary.get("steps", -1) >= manifest.steps
    evaluation = last_policy_mean(summary) if finished else None
    points = _returns_by_step(folder, manifest, {} if evaluation is None else {summary["steps"]: evaluation})
    steps, returns = np.array(points, float).reshape(-1, 2).T
    if not np.isfinite([*returns, evaluation or 0.0]).all():
        raise ValueError("a return is not a finite number")
    clock = _seconds_by_step(folder)
    reached = summary["steps"] if finished else int(max([*steps[-1:], *clock], default=0))
    if finished and "seconds" in summary:
        clock[reached] = summary["seconds"]
    return Run(
        path=folder.path,
        task=_task_name(manifest, recorded_name(folder.path.parent) if manifest.from_log else None),
        noise=NoiseSetting.of(manifest.config.noise),
        source=manifest,
        seed=manifest.config.seed,
        length=max(manifest.steps, reached),
        reached=reached,
        finished=finished,
        steps=steps,
        returns=returns,
        seconds=np.asarray(np.interp(steps, [0, *clock], [0, *clock.values()])) if clock else None,
        evaluation=evaluation,
        estimates=_estimates(folder, summary) if finished and summary.keys() & {"logged_mean", "gain"} else {},
    )


def _estimates(folder: RunFolder, summary: Summary) -> dict[str, float]:
    records = folder.records("eval") if folder.metrics.exists() else []
    latest = (records[-1] if records else {}) | summary
    return {name: float(latest[name]) for name in ESTIMATES if latest.get(name) is not None}


def _task_name(manifest: Manifest, log: str | None) -> str:
    env = manifest.env or (manifest.eval_env if manifest.from_log else None)
    name = " from ".join(filter(None, (env, log))) or UNNAMED
    # Text is quoted, so that "1" and the number 1 stay two tasks.
    arguments = [
        f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value_in_words(value)}"
        for key, value in sorted(manifest.config.env_kwargs.items())
    ]
    return f"{name} ({', '.join(arguments)})" if arguments else name


def _returns_by_step(folder: RunFolder, manifest: Manifest, final: dict[int, float]) -> list[tuple[int, float]]:
    """Returns the clean returns of training episodes or, for a run from a log, of its evaluations."""
    kind, name = ("eval", "mean") if manifest.from_log else ("episode", "clean_return")
    records = folder.records(kind) if folder.metrics.exists() else []
    # NaN stands for a clean return that the environment did not know.
    points = [(record["step"], record[name]) for record in records if not math.isnan(record.get(name, math.nan))]
    return sorted((dict(points) | final).items()) if manifest.from_log else points


def _seconds_by_step(folder: RunFolder) -> dict[int, float]:
    text = folder.timing.read_text() if folder.timing.exists() else ""
    # A killed run may have left half a line after the last line end.
    return {record["step"]: record["seconds"] for record in map(json.loads, text.split("\n")[:-1])}


def _merged(files: Sequence[monitors.MonitorFile]) -> Run:
    """Returns the run whose copies of an environment wrote `files`."""
    first = files[0]
    ends = np.concatenate([file.ends for file in files])
    order = np.argsort(ends, kind="stable")
    returns = np.concatenate([file.returns for file in files])[order]
    # The copies step together, so when one has taken n steps, so has each of the others.
    steps = np.concatenate([file.lengths.cumsum() for file in files])[order] * len(files)
    reached = int(steps.max(initial=0))
    return Run(
        path=first.path if len(files) == 1 else first.path.parent,
        task=first.env or UNNAMED,
        noise=NoiseSetting(),
        source=monitors.method_path(files),
        seed=zlib.crc32(np.sort(returns).tobytes()) if len(set(returns)) > 2 else first.start,
        length=reached,
        reached=reached,
        finished=reached > 0,
        steps=steps,
        returns=returns,
        seconds=ends[order] - first.start,
        slack=int(max(file.lengths.max(initial=0) for file in files)) * len(files),
    )
