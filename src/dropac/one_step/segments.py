"""A policy's value in segments of a log: the categories or quarters of a few telling columns."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dropac.data.logs.log import Log
from dropac.maths.intervals import student_quantile
from dropac.one_step.rule import Branch, Condition, rounded_between, spelled
from dropac.ope.results import Evaluation, Fields, Interval

_MOST_JUDGED_ROWS = 50_000
_FEWEST_ROWS = 20
"""A segment with fewer, or with under a hundredth of the rows, is not shown."""
_SEGMENTED_COLUMNS = 3
_MOST_CATEGORIES = 6
_QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Segment(Fields):
    """The episodes whose first row meets one condition."""

    column: str
    condition: str
    share: float
    actions: dict[str, float]
    """The policy's share of each discrete action here, or its mean of each continuous one."""
    value: float
    interval: Interval
    logged_value: float
    difference: float
    difference_interval: Interval


def segments_of(
    log: Log, result: Evaluation, rule: list[Branch], actions_in: Callable[[np.ndarray], dict[str, float]]
) -> Iterator[Segment]:
    """Yields the segments of a few columns. `actions_in` sums up the policy's actions in a mask of the episodes."""
    values, returns = log.values[log.starts[:-1]], log.returns()
    # The recommended estimate may differ a little from the mean of its doubly robust terms.
    earned = result.episode_values + (result.value - result.episode_values.mean())
    fewest = max(_FEWEST_ROWS, len(values) // 100)
    for split in _telling_splits(log, values, earned, rule):
        name = spelled(log, log.schema.observation_columns[split[0].column])
        masks = {condition.in_words(log): condition.holds(values) for condition in split}
        masks[f"{name} is anything else"] = ~np.any(list(masks.values()), 0)
        for words, mask in masks.items():
            if mask.sum() >= fewest:
                value = _mean_and_interval(earned[mask], log.episode_clusters[mask])
                gain = _mean_and_interval(earned[mask] - returns[mask], log.episode_clusters[mask])
                yield Segment(
                    name, words, float(mask.mean()), actions_in(mask), *value, float(returns[mask].mean()), *gain
                )


def _telling_splits(log: Log, values: np.ndarray, earned: np.ndarray, rule: list[Branch]) -> list[list[Condition]]:
    """Returns the splits of the columns that the rule reads, and then of those in which the value varies most."""
    sample = slice(None, None, 1 + len(values) // _MOST_JUDGED_ROWS)
    splits = [
        _quarters(place, values[sample, place])
        if column.categories is None
        else _commonest(place, values[sample, place])
        for place, column in enumerate(log.schema.observation_columns)
    ]
    by_spread = np.argsort([-_explained(split, values[sample], earned[sample]) for split in splits], kind="stable")
    in_rule = [condition.column for branch in rule for condition in branch.conditions]
    places = dict.fromkeys([*in_rule, *by_spread.tolist()])
    return [splits[place] for place in places if len(splits[place]) > 1][:_SEGMENTED_COLUMNS]


def _commonest(place: int, cells: np.ndarray) -> list[Condition]:
    kinds, counts = np.unique(cells, return_counts=True)
    commonest = np.sort(kinds[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]])
    return [Condition(place, index - 1, index) for index in commonest.tolist()]


def _quarters(place: int, cells: np.ndarray) -> list[Condition]:
    """Returns up to four ranges of a column of numbers, and its gaps."""
    known = np.sort(cells[~np.isnan(cells)])
    below_top = known[known < known.max(initial=-np.inf)]
    cuts = set()
    for quartile in _QUARTILES if len(below_top) else ():
        low = below_top[min(int(quartile * len(known)), len(below_top) - 1)]
        # A cut may move up by a fiftieth of the rows, to be a rounder number.
        high = known[min(known.searchsorted(low, "right") + len(known) // 50, len(known) - 1)]
        cuts.add(rounded_between(low, high))
    ranges = [Condition(place, *ends) for ends in itertools.pairwise([-np.inf, *sorted(cuts), np.inf])]
    return ranges + [Condition(place, np.inf, gaps=True)] * (len(known) < len(cells))


def _explained(split: list[Condition], values: np.ndarray, earned: np.ndarray) -> float:
    """Returns the sum of squares between the segments, less what chance would give."""
    parts = [earned[condition.holds(values)] for condition in split]
    return sum(len(part) * (part.mean() - earned.mean()) ** 2 - earned.var() for part in parts if len(part))


def _mean_and_interval(values: np.ndarray, clusters: np.ndarray) -> tuple[float, Interval]:
    mean = float(values.mean())
    sums = np.bincount(np.unique(clusters, return_inverse=True)[1], values - mean)
    if len(sums) < 2:
        return mean, None
    error = np.sqrt(len(sums) * sums.var(ddof=1)) / len(values)
    half_width = float(student_quantile(len(sums) - 1) * error)
    return mean, (mean - half_width, mean + half_width)
