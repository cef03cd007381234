"""A report's numbers: estimates over seeds, comparisons of methods across tasks, and learning curves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from scipy import optimize, stats

from dropac.maths.intervals import Bootstrap, bootstrap_interval, mean_interval
from dropac.studies.report.groups import MONITORED, Group, Method, grouped
from dropac.studies.report.runs import NoiseSetting, Run

Clock = Literal["steps", "seconds"]
BINS = 50
_Z = float(stats.norm.ppf(0.975))
_ScoresByTask = dict[str, np.ndarray]


class Estimate(NamedTuple):
    """A value and its 95% interval. A single seed gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


class Scale(NamedTuple):
    """The returns that a task's normalised scores 0 and 1 stand for."""

    zero: float
    one: float

    def normalised(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.zero) / ((self.one - self.zero) or 1.0)


class Aggregate(NamedTuple):
    """A method's interquartile mean over tasks."""

    noise: NoiseSetting
    method: Method
    tasks: list[str]
    runs: int
    estimate: Estimate | None
    """None for a method that lacks one of the tasks."""


class Improvement(NamedTuple):
    """The probability that a method beats a baseline."""

    noise: NoiseSetting
    method: Method
    baseline: Method
    tasks: list[str]
    estimate: Estimate


class Curve(NamedTuple):
    """The mean return of some runs, in bins of steps or seconds."""

    edges: np.ndarray
    points: list[Estimate]
    runs: int


def mean(scores: np.ndarray) -> Estimate:
    """Returns the mean, with Student's interval."""
    return Estimate(float(scores.mean()), *(mean_interval(scores.tolist()) or ()))


def interquartile_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """Returns the mean of the middle half of all tasks' scores. The bootstrap redraws the seeds within each task."""
    value = float(stats.trim_mean(np.concatenate(tasks), 0.25))
    if min(map(len, tasks)) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(np.sort(scores), (2 * Bootstrap.RESAMPLES, len(scores))) for scores in tasks])
    draws = np.append(value, stats.trim_mean(resampled, 0.25, axis=1))
    return Estimate(value, *bootstrap_interval(draws, degrees=resampled.shape[1] - len(tasks)))


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """Returns the chance that one of our runs beats one of theirs, on a task drawn at random. A tie counts half.

    The interval is a score interval with Hanley and McNeil's variance. A bootstrap would claim certainty
    whenever a few seeds happen not to overlap.
    """
    pairs = list(zip(ours, theirs, strict=True))
    value = float(np.mean([(np.sign(np.subtract.outer(x, y)).mean() + 1) / 2 for x, y in pairs]))
    m, n = np.array([(len(x), len(y)) for x, y in pairs]).T
    if min(*m, *n) < 2:
        return Estimate(value)

    def excess(p: float) -> float:
        variances = p * (1 - p) * (1 + ((m + n) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / (m * n)
        return (value - p) ** 2 - _Z**2 * variances.sum() / len(pairs) ** 2

    inside = float(np.clip(value, 1e-9, 1 - 1e-9))
    return Estimate(value, float(optimize.brentq(excess, 0, inside)), float(optimize.brentq(excess, inside, 1)))


def scales(groups: Sequence[Group]) -> dict[str, Scale]:
    """Returns each task's scale. It uses medians, so that one extreme run does not set it."""
    found = {}
    for task, members in grouped(groups, lambda group: group.task).items():
        medians = [float(np.median(group.scores)) for group in members]
        first_returns = [run.returns[0] for group in members for run in group.scored if len(run.returns)]
        found[task] = Scale(min(*medians, float(np.median(first_returns or medians))), max(medians))
    return found


def ranked(groups: Sequence[Group]) -> list[Method]:
    """Returns the methods of scored groups, best first by their mean normalised score."""
    scale = scales(groups)
    means = {
        method: np.mean([scale[group.task].normalised(group.scores).mean() for group in members])
        for method, members in grouped(groups, lambda group: group.method).items()
    }
    return sorted(means, key=lambda method: -means[method])


def aggregates(groups: Sequence[Group]) -> Iterator[Aggregate]:
    """Yields the interquartile mean of each method's normalised scores, for each noise."""
    scale = scales(groups)
    for noise, scores in _scores_by_noise(groups):
        tasks = _common_tasks(list(scores.values()))
        for method, own in scores.items():
            if own.keys() >= set(tasks):
                normalised = [scale[task].normalised(own[task]) for task in tasks]
                yield Aggregate(noise, method, tasks, sum(map(len, normalised)), interquartile_mean(normalised))
            else:
                yield Aggregate(noise, method, sorted(own), sum(map(len, own.values())), None)


def improvements(groups: Sequence[Group]) -> Iterator[Improvement]:
    """Yields each method's probability of improvement over its baselines, for each noise."""
    for noise, scores in _scores_by_noise(groups):
        for method, baseline in _with_baselines(list(scores)):
            if tasks := sorted(scores[method].keys() & scores[baseline].keys()):
                ours, theirs = ([scores[each][task] for task in tasks] for each in (method, baseline))
                yield Improvement(noise, method, baseline, tasks, probability_of_improvement(ours, theirs))


def _scores_by_noise(groups: Sequence[Group]) -> Iterator[tuple[NoiseSetting, dict[Method, _ScoresByTask]]]:
    for noise, members in grouped(groups, lambda group: group.noise).items():
        by_method = grouped(sorted(members, key=lambda group: group.method.order), lambda group: group.method)
        yield noise, {method: {group.task: group.scores for group in own} for method, own in by_method.items()}


def _common_tasks(methods: Sequence[_ScoresByTask]) -> list[str]:
    """Returns the set of tasks that keeps the most groups, since means over different tasks cannot be compared."""

    def groups_kept(tasks: list[str]) -> tuple[int, int]:
        return len(tasks) * sum(own.keys() >= set(tasks) for own in methods), len(tasks)

    return max(map(sorted, methods), key=groups_kept)


def _with_baselines(methods: list[Method]) -> Iterator[tuple[Method, Method]]:
    """Pairs each method with at most two baselines, so that a large grid stays readable."""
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
            same_algorithm = [old for old in families[MONITORED] if method.algorithm.lower() in old.target.lower()]
            yield method, (same_algorithm or families[MONITORED])[0]


def group_curve(group: Group, clock: Clock) -> Curve | None:
    """Returns the curve of the finished runs or, if there is none, of the others as far as all of them came.

    Every point thus has the same seeds, and a curve cannot rise because a poor seed dropped out.
    """
    return _mean_curve([run for run in group.runs if run.finished] or group.runs, clock)


def unfinished_curves(group: Group, clock: Clock) -> list[Curve]:
    """Returns a curve for each unfinished run that `group_curve` leaves out."""
    unfinished = [run for run in group.runs if not run.finished]
    if len(unfinished) == len(group.runs):
        return []
    return [curve for run in unfinished if (curve := _mean_curve([run], clock))]


def _mean_curve(runs: Sequence[Run], clock: Clock) -> Curve | None:
    runs = [run for run in runs if len(run.returns) and getattr(run, clock) is not None]
    if not runs:
        return None
    ends = [run.reached if clock == "steps" else getattr(run, clock)[-1] for run in runs]
    end = max(ends) if runs[0].finished else min(ends)
    edges = np.arange(1, BINS + 1) * end / BINS
    table = np.array([binned(getattr(run, clock), run.returns, edges) for run in runs])
    begun = ~np.isnan(table).any(0)
    return Curve(edges[begun], [mean(column) for column in table.T[begun]], len(runs)) if begun.any() else None


def binned(times: np.ndarray, returns: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Returns the mean return in the bin that ends at each edge. Empty bins are interpolated, or NaN at the start."""
    # Rounding in the edges must not push a return that lies on one into the next bin.
    bins = np.searchsorted(edges * (1 + 1e-12), times)
    counts, sums = (np.bincount(bins, weights, len(edges))[: len(edges)] for weights in (None, returns))
    filled = counts > 0
    if not filled.any():
        return np.full(len(edges), np.nan)
    return np.interp(edges, edges[filled], sums[filled] / counts[filled], left=np.nan)
