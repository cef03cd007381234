"""Labels each run's method, sorts runs into groups of seeds, and decides which are scored and how."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from statistics import multimode
from typing import Literal, TypeVar

import numpy as np

from dropac.config import Config
from dropac.runs.folder import Manifest
from dropac.settings import SETTINGS, Running
from dropac.studies.report.runs import UNNAMED, NoiseSetting, Run, Unscored, value_in_words

MONITORED = "SB3"
"""The algorithm of runs that come from monitor files."""
_SHOWN_ELSEWHERE = ("algo", "target", "preset", "noise", "env_kwargs", "seed")
_METHOD_SETTINGS = [name for name in SETTINGS if name not in (*_SHOWN_ELSEWHERE, *(f.name for f in fields(Running)))]
_TARGET_ORDER = ("td", "reward-model", "dr-separate", "dr", "peng")
_LENGTH_TOLERANCE = 0.05

ScoreKind = Literal["evaluation", "training"]
_Words = Mapping[Run, Mapping[str, str]]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Method:
    """What is compared: an algorithm, its target, and whatever else sets its runs apart."""

    algorithm: str
    target: str
    """For monitor files, what their path calls them."""
    details: tuple[str, ...] = ()
    unusual: int = field(default=0, compare=False)
    """How many of the details are not defaults."""

    @property
    def variant(self) -> str:
        """The label within its algorithm."""
        return str(self) if self.algorithm == MONITORED else ", ".join([self.target, *self.details])

    @property
    def order(self) -> tuple[object, ...]:
        """A sort key that puts an algorithm's simplest method first."""
        rank = _TARGET_ORDER.index(self.target) if self.target in _TARGET_ORDER else len(_TARGET_ORDER)
        details = [_detail_order(detail) for detail in self.details]
        return self.algorithm == MONITORED, self.algorithm, rank, self.target, self.unusual, len(details), details

    def __str__(self) -> str:
        return ", ".join([f"{self.algorithm} {self.target}", *self.details])


@dataclass(frozen=True, eq=False)
class Group:
    """The seeds of one method on one task under one noise."""

    task: str
    noise: NoiseSetting
    method: Method
    runs: list[Run]
    scored: dict[Run, float]

    @property
    def scores(self) -> np.ndarray:
        return np.array(list(self.scored.values()))


@dataclass(frozen=True)
class Results:
    """All that a report shows."""

    groups: list[Group]
    score_kind: ScoreKind
    shared_settings: list[str]
    """In words, the settings that were given and that all dropac runs share."""
    unscored: list[Unscored]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def scored_groups(self) -> list[Group]:
        return [group for group in self.groups if group.scored]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Returns the items that share each key, in their first order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def group_runs(runs: Sequence[Run], unreadable: Sequence[Unscored]) -> Results:
    """Returns the runs in groups of seeds, with their final scores."""
    methods, shared = _methods(runs)
    kept, unscored = _without_repeats(methods)
    kind = _score_kind([run for run in kept if run.finished])
    groups = []
    for (task, noise, method), seeds in grouped(kept, lambda run: (run.task, run.noise, methods[run])).items():
        seeds.sort(key=lambda run: (run.seed if run.manifest else 0, run.path))
        scores = {run: run.evaluation if kind == "evaluation" else run.last_fifth for run in seeds if run.finished}
        scored = {run: score for run, score in scores.items() if score is not None}
        unscored += [Unscored(run.path, _why_unscored(run)) for run in seeds if run not in scored]
        groups.append(Group(task, noise, method, seeds, scored))
    groups.sort(key=lambda group: (group.noise, group.task, group.method.order))
    return Results(groups, kind, shared, [*unreadable, *unscored])


def _methods(runs: Sequence[Run]) -> tuple[dict[Run, Method], list[str]]:
    """Returns each run's method, and the given settings that all dropac runs share."""
    methods, shared = _methods_by_settings({run: run.manifest for run in runs if run.manifest})
    sources = {run: run.source for run in runs if isinstance(run.source, Path)}
    names = _short_names(sources.values())
    methods |= {run: Method(MONITORED, names[source]) for run, source in sources.items()}
    for details in (_length_details(runs), _folder_details(methods)):
        for run, detail in details.items():
            methods[run] = replace(methods[run], details=(*methods[run].details, detail))
    return methods, shared


def _methods_by_settings(manifests: Mapping[Run, Manifest]) -> tuple[dict[Run, Method], list[str]]:
    """A label holds the settings that the user gave and that differ among the runs."""
    words = {run: _settings_in_words(manifest) for run, manifest in manifests.items()}
    varied = _varied(list(words.values()))
    methods = {}
    shared = set()
    for peers in grouped(
        words, lambda run: (run.task, manifests[run].config.algo, manifests[run].config.target)
    ).values():
        given = _given_names({run: manifests[run] for run in peers}, words)
        for run, names in _with_changed_defaults(given, words).items():
            methods[run] = _method(
                manifests[run], {name: words[run][name] for name in words[run] if name in names & varied}
            )
            shared |= {words[run][name] for name in names - varied}
    return methods, sorted(shared)


def _given_names(peers: Mapping[Run, Manifest], words: _Words) -> dict[Run, set[str]]:
    """Giving a default changes nothing, so a name counts only if all runs with the same values were given it."""
    names: dict[Run, set[str]] = {}
    for alike in grouped(peers, lambda run: tuple(words[run].items())).values():
        given = set.intersection(*({*peers[run].config.given} for run in alike))
        names |= {run: {name for name in words[run] if name in given or name not in SETTINGS} for run in alike}
    return names


def _with_changed_defaults(given: Mapping[Run, set[str]], words: _Words) -> dict[Run, set[str]]:
    """Adds the names in which runs differ although they were given the same, because a default changed between them."""
    varied = _varied([words[run] for run in given])
    names: dict[Run, set[str]] = {}
    for same_label in grouped(given, lambda run: frozenset(words[run][name] for name in given[run] & varied)).values():
        differing = _varied([words[run] for run in same_label])
        names |= {run: given[run] | differing for run in same_label}
    return names


def _method(manifest: Manifest, details: Mapping[str, str]) -> Method:
    config = manifest.config
    usual = Config.from_options({"algo": config.algo, "preset": config.preset, "target": config.target})
    unusual = sum(name not in SETTINGS or getattr(config, name) != getattr(usual, name) for name in details)
    algorithm = "Energy" if config.algo == "energy" else config.algo.upper()
    return Method(algorithm, config.target, tuple(details.values()), unusual)


def _settings_in_words(manifest: Manifest) -> dict[str, str]:
    """Returns, by name, the words for all that a label may show of a run."""
    config = manifest.config
    facts = {
        f"{config.preset} preset": config.preset != "default",
        "from a log": manifest.from_log,
        "then online": manifest.from_log and not manifest.offline,
        "from a policy": manifest.from_policy,
        "warm-up policy": bool(manifest.warmup_policy),
    }
    settings = {name: f"{name}={value_in_words(getattr(config, name))}" for name in _METHOD_SETTINGS}
    return {fact: fact for fact, holds in facts.items() if holds} | settings


def _varied(words: Sequence[Mapping[str, str]]) -> set[str]:
    names = {name for each in words for name in each}
    return {name for name in names if len({each.get(name) for each in words}) > 1}


def _short_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Returns each path without the folders that hold them all."""
    absolute = {path: Path(os.path.normpath(path.absolute())) for path in paths}
    root = os.path.commonpath([path.parent for path in absolute.values()]) if absolute else ""
    return {path: whole.relative_to(root).as_posix() for path, whole in absolute.items()}


def _length_details(runs: Sequence[Run]) -> dict[Run, str]:
    """A length other than the most common one for its task makes a method of its own."""
    details: dict[Run, str] = {}
    for same_task in grouped((run for run in runs if run.length), lambda run: run.task).values():
        lengths = _nominal_lengths(same_task)
        usual = max(multimode(lengths.values()))
        details |= {run: f"{length:,} steps" for run, length in lengths.items() if length != usual}
    return details


def _nominal_lengths(runs: Sequence[Run]) -> dict[Run, int]:
    """A monitor file ends with its last whole episode, so it takes another run's length if that is near its own."""
    lengths = {run: run.length for run in runs if run.manifest}
    for run in sorted((run for run in runs if not run.manifest), key=lambda run: -run.length):
        nearest = min(lengths.values(), key=lambda length: abs(length - run.length), default=run.length)
        near = abs(nearest - run.length) <= max(run.slack, _LENGTH_TOLERANCE * nearest)
        lengths[run] = nearest if near else run.length
    return lengths


def _folder_details(methods: Mapping[Run, Method]) -> dict[Run, str]:
    """Runs that depend on code or data which no manifest names are pooled only within their --out."""
    details: dict[Run, str] = {}
    undescribed = [run for run in methods if run.manifest and _depends_on_unnamed_input(run, run.manifest)]
    for alike in grouped(undescribed, lambda run: (run.task, run.noise, methods[run])).values():
        folders = _short_names(run.path.resolve().parent for run in alike)
        if len(folders) > 1:
            details |= {run: f"in {folders[run.path.resolve().parent]}" for run in alike}
    return details


def _depends_on_unnamed_input(run: Run, manifest: Manifest) -> bool:
    own_code = manifest.warmup_policy or "custom" in (manifest.config.target, manifest.config.schedule)
    return bool(own_code) or manifest.needs_checkpoint or run.task.startswith(UNNAMED)


def _detail_order(detail: str) -> tuple[str, float, str]:
    """Sorts window=3 before window=16."""
    name, _, value = detail.partition("=")
    try:
        return name, float(value), value
    except ValueError:
        return name, 0.0, value


def _without_repeats(methods: Mapping[Run, Method]) -> tuple[list[Run], list[Unscored]]:
    kept = []
    repeats = []
    for same in grouped(methods, lambda run: (run.task, run.noise, methods[run], run.seed)).values():
        best = max(same, key=lambda run: (run.finished, run.reached, run.evaluation is not None))
        kept.append(best)
        reason = f"It repeats the seed and settings of {best.path}, so it is not an independent run."
        repeats += [Unscored(run.path, reason) for run in same if run is not best]
    return kept, repeats


def _score_kind(finished: Sequence[Run]) -> ScoreKind:
    """Returns "evaluation" if every run that can be scored has one, and those of each task are comparable."""
    runs = [run for run in finished if run.evaluation is not None or run.last_fifth is not None]
    if any(run.evaluation is None for run in runs):
        return "training"
    manifests = [(run.task, run.manifest) for run in runs if run.manifest]
    tests = {(task, each.eval_env or each.env, each.config.eval_time_limit) for task, each in manifests}
    return "evaluation" if len(tests) == len({run.task for run in runs}) else "training"


def _why_unscored(run: Run) -> str:
    if run.manifest is None:
        return "The monitor file holds no episode."
    if not run.finished:
        where = f"Its records end at step {run.reached:,}" if run.reached else "It recorded no step"
        return f"{where} of {run.length:,}: it failed, was stopped or is still running."
    if run.manifest.from_log:
        return "It learned from a log and was never evaluated in an environment. Score it with dropac ope."
    return "No episode ended in its last fifth."
