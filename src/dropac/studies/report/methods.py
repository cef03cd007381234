"""Names each run's method by what sets it apart. Runs of one task and noise are pooled if their methods are equal."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import multimode
from typing import Any, TypeVar

from dropac.config import KINDS_OF_ACTIONS, Config
from dropac.runs.folder import Manifest
from dropac.studies.report.folders import spelled
from dropac.studies.report.runs import UNNAMED, Run

MONITORED = "SB3"
_NOT_OF_THE_METHOD = {
    *("algo", "target", "preset", "noise", "env_kwargs"),
    *("seed", "device", "log_every", "checkpoint_every", "tensorboard"),
    *("eval_every", "eval_episodes", "eval_time_limit"),
}
_TARGET_ORDER = ("td", "reward-model", "dr-separate", "dr", "peng")
_LENGTH_TOLERANCE = 0.05

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Method:
    algorithm: str
    target: str
    """For monitor files, what their path calls them."""
    details: tuple[str, ...] = ()

    @property
    def variant(self) -> str:
        """The label within its algorithm."""
        return str(self) if self.algorithm == MONITORED else ", ".join([self.target, *self.details])

    @property
    def order(self) -> tuple[Any, ...]:
        """The plainest method of an algorithm comes first."""
        rank = _TARGET_ORDER.index(self.target) if self.target in _TARGET_ORDER else len(_TARGET_ORDER)
        details = [_by_value(detail) for detail in self.details]
        return self.algorithm == MONITORED, self.algorithm, rank, self.target, len(details), details

    def __str__(self) -> str:
        return ", ".join([f"{self.algorithm} {self.target}", *self.details])


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def name_methods(runs: Sequence[Run]) -> tuple[dict[Run, Method], list[str]]:
    """Each run's method, and the settings beyond the defaults that all dropac runs share."""
    methods, shared = _by_settings({run: run.manifest for run in runs if run.manifest})
    sources = {run: run.source for run in runs if isinstance(run.source, Path)}
    names = short_names(sources.values())
    methods |= {run: Method(MONITORED, names[source]) for run, source in sources.items()}
    details = [_length_details(runs), _folder_details(methods)]
    for run, method in methods.items():
        methods[run] = replace(method, details=(*method.details, *(each[run] for each in details if run in each)))
    return methods, shared


def short_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Each path without the folders that hold them all."""
    whole = {path: Path(os.path.normpath(path.absolute())) for path in paths}
    root = os.path.commonpath([path.parent for path in whole.values()]) if whole else ""
    return {path: absolute.relative_to(root).as_posix() for path, absolute in whole.items()}


def _by_settings(manifests: dict[Run, Manifest]) -> tuple[dict[Run, Method], list[str]]:
    chosen: dict[Run, dict[str, str]] = {}
    for runs in grouped(manifests, lambda run: run.task).values():
        # No manifest says what the actions are, but they are the same for a whole task.
        readings = [{run: _chosen(manifests[run], *actions) for run in runs} for actions in KINDS_OF_ACTIONS]
        chosen |= min(readings, key=lambda reading: sum(map(len, reading.values())))
    values = [vars(manifest.config) | _flags(manifest) for manifest in manifests.values()]
    names = {name for settings in chosen.values() for name in settings}
    varied = {name for name in names if len({spelled(each[name]) for each in values}) > 1}
    methods = {
        run: Method(
            "Energy" if manifest.config.algo == "energy" else manifest.config.algo.upper(),
            manifest.config.target,
            tuple(words for name, words in chosen[run].items() if name in varied),
        )
        for run, manifest in manifests.items()
    }
    shared = {words for settings in chosen.values() for name, words in settings.items() if name not in varied}
    return methods, sorted(shared)


def _chosen(manifest: Manifest, discrete: bool, actions: int) -> dict[str, str]:
    """In words, each setting that the algorithm, preset, target and kind of data do not imply."""
    config = manifest.config
    kind = (config.algo, config.preset, config.target, discrete and config.algo == "energy", manifest.from_log, actions)
    implied = vars(_implied(*kind)) | {"batch_size": _implied(*kind, window=config.window).batch_size}
    return {name: words for name, words in _flags(manifest).items() if words} | {
        name: f"{name}={spelled(value)}"
        for name, value in config.values().items()
        if name not in _NOT_OF_THE_METHOD and value != implied[name]
    }


def _flags(manifest: Manifest) -> dict[str, str]:
    """What a label says in plain words. Empty where it does not apply."""
    preset = manifest.config.preset
    return {
        "preset": "" if preset == "default" else f"{preset} preset",
        "from_log": "from a log" if manifest.from_log else "",
        "offline": "then online" if manifest.from_log and not manifest.offline else "",
        "warmup_policy": "warm-up policy" if manifest.warmup_policy else "",
    }


@cache
def _implied(
    algo: str, preset: str, target: str, discrete: bool, from_log: bool, actions: int, **options: int
) -> Config:
    return Config.from_options(
        {"algo": algo, "preset": preset, "target": target} | options, discrete, from_log, actions
    )


def _length_details(runs: Sequence[Run]) -> dict[Run, str]:
    """A length other than the one that is usual for its task makes a method of its own."""
    details: dict[Run, str] = {}
    for same_task in grouped((run for run in runs if run.length), lambda run: run.task).values():
        lengths = _nominal_lengths(same_task)
        usual = max(multimode(lengths.values()))
        details |= {run: f"{length:,} steps" for run, length in lengths.items() if length != usual}
    return details


def _nominal_lengths(runs: Sequence[Run]) -> dict[Run, int]:
    """A monitor file ends with its last whole episode, so it takes a length that is near its own."""
    lengths = {run: run.length for run in runs if run.manifest}
    for run in sorted((run for run in runs if not run.manifest), key=lambda run: -run.length):
        nearest = min(lengths.values(), key=lambda length: abs(length - run.length), default=run.length)
        near = abs(nearest - run.length) <= max(run.slack, _LENGTH_TOLERANCE * nearest)
        lengths[run] = nearest if near else run.length
    return lengths


def _folder_details(methods: dict[Run, Method]) -> dict[Run, str]:
    """Runs that rest on code or data which no manifest names are pooled only within their --out."""
    details: dict[Run, str] = {}
    opaque = [run for run in methods if run.manifest and _is_opaque(run, run.manifest)]
    for alike in grouped(opaque, lambda run: (run.task, run.noise, methods[run])).values():
        folders = short_names(run.path.resolve().parent for run in alike)
        if len(folders) > 1:
            details |= {run: f"in {folders[run.path.resolve().parent]}" for run in alike}
    return details


def _is_opaque(run: Run, manifest: Manifest) -> bool:
    own_code = manifest.warmup_policy or "custom" in (manifest.config.target, manifest.config.schedule)
    return own_code or manifest.from_log or run.task.startswith(UNNAMED)


def _by_value(detail: str) -> tuple[str, float, str]:
    name, _, value = detail.partition("=")
    try:
        return name, float(value), value
    except ValueError:
        return name, 0.0, value
