"""Compares methods across tasks, for each noise setting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dropac.studies.report.estimates import Estimate, interquartile_mean, probability_of_improvement
from dropac.studies.report.groups import Group
from dropac.studies.report.methods import MONITORED, Method, grouped
from dropac.studies.report.runs import Noise

_Scores = dict[Method, dict[str, np.ndarray]]


class Scale(NamedTuple):
    """The returns that a task's normalised scores 0 and 1 stand for."""

    zero: float
    one: float

    def normalised(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.zero) / ((self.one - self.zero) or 1.0)


class Aggregate(NamedTuple):
    noise: Noise
    method: Method
    tasks: list[str]
    runs: int
    estimate: Estimate | None
    """None for a method that lacks one of the tasks."""


class ActorInputs(NamedTuple):
    noise: Noise
    method: Method
    baseline: Method
    tasks: list[str]
    estimate: Estimate


def scales(groups: Sequence[Group]) -> dict[str, Scale]:
    """Differences, not ratios, so that returns may be negative; medians, so that one wild run sets no scale."""
    found = {}
    for task, members in grouped(groups, lambda group: group.task).items():
        medians = [float(np.median(group.scores)) for group in members]
        first = [run.returns[0] for group in members for run in group.scored if len(run.returns)]
        found[task] = Scale(min(*medians, float(np.median(first or medians))), max(medians))
    return found


def ranked(groups: Sequence[Group]) -> list[Method]:
    """The methods that have scores, best first by their mean normalised score."""
    scale = scales(groups)
    merit = {
        method: np.mean([scale[group.task].normalised(group.scores).mean() for group in members])
        for method, members in grouped(groups, lambda group: group.method).items()
    }
    return sorted(merit, key=lambda method: -merit[method])


def aggregates(groups: Sequence[Group]) -> Iterator[Aggregate]:
    scale = scales(groups)
    for noise, scores in _by_noise(groups):
        tasks = _common_tasks(scores)
        for method, own in scores.items():
            if own.keys() >= set(tasks):
                normalised = [scale[task].normalised(own[task]) for task in tasks]
                yield Aggregate(noise, method, tasks, sum(map(len, normalised)), interquartile_mean(normalised))
            else:
                yield Aggregate(noise, method, sorted(own), sum(map(len, own.values())), None)


def improvements(groups: Sequence[Group]) -> Iterator[ActorInputs]:
    for noise, scores in _by_noise(groups):
        for method, baseline in _pairs(list(scores)):
            if tasks := sorted(scores[method].keys() & scores[baseline].keys()):
                ours, theirs = ([scores[each][task] for task in tasks] for each in (method, baseline))
                yield ActorInputs(noise, method, baseline, tasks, probability_of_improvement(ours, theirs))


def _by_noise(groups: Sequence[Group]) -> Iterator[tuple[Noise, _Scores]]:
    for noise, members in grouped(groups, lambda group: group.noise).items():
        by_method = grouped(sorted(members, key=lambda group: group.method.order), lambda group: group.method)
        yield noise, {method: {group.task: group.scores for group in own} for method, own in by_method.items()}


def _common_tasks(scores: _Scores) -> list[str]:
    """Means over different tasks cannot be compared, so take the set of tasks that keeps the most groups."""

    def groups_kept(tasks: list[str]) -> tuple[int, int]:
        return len(tasks) * sum(own.keys() >= set(tasks) for own in scores.values()), len(tasks)

    return max((sorted(own) for own in scores.values()), key=groups_kept)


def _pairs(methods: list[Method]) -> Iterator[tuple[Method, Method]]:
    """Each method, from the plainest on, with at most two baselines, so that a large grid stays readable."""
    families = grouped(methods, lambda method: method.algorithm)
    for method in methods:
        family = families[method.algorithm]
        with_td = replace(method, target="td")
        if with_td != method and with_td in family:
            yield method, with_td
        elif method != family[0]:
            yield method, family[0]
        elif len(family) == 1 and method != methods[0] and method.algorithm != MONITORED:
            yield method, methods[0]
        if MONITORED in families and method.algorithm != MONITORED:
            namesakes = [old for old in families[MONITORED] if method.algorithm.lower() in old.target.lower()]
            yield method, (namesakes or families[MONITORED])[0]
