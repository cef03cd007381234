"""Learning curves: returns in bins of steps or seconds, then their mean over seeds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from dropac.studies.report.estimates import Estimate, mean
from dropac.studies.report.groups import Group
from dropac.studies.report.runs import Run

Clock = Literal["steps", "seconds"]
BINS = 50


class Curve(NamedTuple):
    at: np.ndarray
    points: list[Estimate]
    runs: int


def group_curve(group: Group, clock: Clock) -> Curve | None:
    """Over the finished runs or, if there is none, over the others as far as all of them came.

    The same seeds thus stand behind every point, and a curve cannot rise because a poor seed dropped out.
    """
    return mean_curve([run for run in group.runs if run.finished] or group.runs, clock)


def stray_curves(group: Group, clock: Clock) -> list[Curve]:
    """One for each unfinished run that `group_curve` leaves out."""
    strays = [run for run in group.runs if not run.finished]
    curves = [mean_curve([run], clock) for run in strays] if len(strays) < len(group.runs) else []
    return [curve for curve in curves if curve]


def mean_curve(runs: Sequence[Run], clock: Clock) -> Curve | None:
    runs = [run for run in runs if len(run.returns) and getattr(run, clock) is not None]
    if not runs:
        return None
    ends = [run.reached if clock == "steps" else getattr(run, clock)[-1] for run in runs]
    end = max(ends) if runs[0].finished else min(ends)
    edges = np.arange(1, BINS + 1) * end / BINS
    table = np.array([binned(getattr(run, clock), run.returns, edges) for run in runs])
    begun = ~np.isnan(table).any(0)
    return Curve(edges[begun], [mean(column) for column in table.T[begun]], len(runs)) if begun.any() else None


def binned(at: np.ndarray, returns: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The mean return in each bin, given its right edge. An empty bin is interpolated; before the first, NaN."""
    # Rounding in the edges must not push a return that lies on one into the next bin.
    bins = np.searchsorted(edges * (1 + 1e-12), at)
    counts, sums = (np.bincount(bins, weights, len(edges))[: len(edges)] for weights in (None, returns))
    filled = counts > 0
    if not filled.any():
        return np.full(len(edges), np.nan)
    return np.interp(edges, edges[filled], sums[filled] / counts[filled], left=np.nan)
