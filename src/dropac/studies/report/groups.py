"""Sorts runs into groups of seeds, and decides which of them are scored, and on what."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dropac.studies.report.methods import Method, grouped, name_methods
from dropac.studies.report.runs import Noise, Omission, Run

ScoreKind = Literal["evaluation", "training"]


@dataclass(frozen=True, eq=False)
class Group:
    """The seeds of one method on one task under one noise."""

    task: str
    noise: Noise
    method: Method
    runs: list[Run]
    scored: dict[Run, float]

    @property
    def scores(self) -> np.ndarray:
        return np.array(list(self.scored.values()))


@dataclass(frozen=True)
class Results:
    groups: list[Group]
    score_kind: ScoreKind
    shared_settings: list[str]
    omissions: list[Omission]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def scored_groups(self) -> list[Group]:
        return [group for group in self.groups if group.scored]


def gather(runs: Sequence[Run], unreadable: Sequence[Omission]) -> Results:
    methods, shared = name_methods(runs)
    kept, omissions = _without_repeats(methods)
    kind = _score_kind([run for run in kept if run.finished])
    groups = []
    for (task, noise, method), seeds in grouped(kept, lambda run: (run.task, run.noise, methods[run])).items():
        seeds.sort(key=lambda run: (run.seed if run.manifest else 0, run.path))
        scores = {run: run.evaluation if kind == "evaluation" else run.last_fifth for run in seeds if run.finished}
        scored = {run: score for run, score in scores.items() if score is not None}
        omissions += [Omission(run.path, _why_unscored(run)) for run in seeds if run not in scored]
        groups.append(Group(task, noise, method, seeds, scored))
    groups.sort(key=lambda group: (group.noise, group.task, group.method.order))
    return Results(groups, kind, shared, [*unreadable, *omissions])


def _without_repeats(methods: dict[Run, Method]) -> tuple[list[Run], list[Omission]]:
    kept, repeats = [], []
    for same in grouped(methods, lambda run: (run.task, run.noise, methods[run], run.seed)).values():
        best = max(same, key=lambda run: (run.finished, run.reached, run.evaluation is not None))
        kept.append(best)
        reason = f"It repeats the seed and settings of {best.path}, so it is no independent run."
        repeats += [Omission(run.path, reason) for run in same if run is not best]
    return kept, repeats


def _score_kind(finished: Sequence[Run]) -> ScoreKind:
    # A run with neither kind of score has no say in the choice.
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
