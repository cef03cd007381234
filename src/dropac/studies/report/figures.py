"""The report's two kinds of figure: lines in a grid of algorithms by tasks, and a row of marks for each method."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from dropac.studies.report.drawing import GREY, Palette, extent, fitted, is_leftmost, panel_grid
from dropac.studies.report.estimates import Estimate
from dropac.studies.report.methods import MONITORED, Method


class Line(NamedTuple):
    task: str
    method: Method
    at: np.ndarray
    points: Sequence[Estimate]
    stray: bool = False
    """A single unfinished run."""


class Mark(NamedTuple):
    label: str
    method: Method
    estimate: Estimate
    seeds: Sequence[float] = ()


class Panel(NamedTuple):
    title: str
    marks: Sequence[Mark]


def line_figure(
    lines: Sequence[Line], palette: Palette, title: str, labels: tuple[str, str], at_levels: bool = False
) -> Figure:
    """A row for each algorithm and a column for each task. Monitor files name no algorithm, so they join every row."""
    tasks = sorted({line.task for line in lines})
    algorithms = sorted({line.method.algorithm for line in lines} - {MONITORED}) or [MONITORED]
    figure, grid = panel_grid(len(algorithms), len(tasks), 2.3 if len(algorithms) > 1 else 3.2)
    for algorithm, row in zip(algorithms, grid, strict=True):
        for task, axes, top in zip(tasks, row, grid[0], strict=True):
            if axes is not top:
                axes.sharex(top)
                axes.sharey(top)
            own = [line for line in lines if line.task == task and line.method.algorithm in (algorithm, MONITORED)]
            (_draw_levels if at_levels else _draw_curves)(axes, own, palette)
            only_monitors = own and all(line.method.algorithm == MONITORED for line in own)
            axes.set_title(fitted(task if only_monitors else f"{algorithm} on {task}", 36))
            axes.set(xlabel=labels[0] if row is grid[-1] else "", ylabel=labels[1] if is_leftmost(axes) else "")
            _mark_axes(axes, not own, sorted({x for line in lines for x in line.at}) if at_levels else None)
    figure.suptitle(fitted(title, 60), fontweight="bold")
    palette.add_legend(figure, [line.method for line in lines])
    return figure


def mark_figure(
    rows: Sequence[Sequence[Panel]], palette: Palette, label: str, same_scale: bool, reference: float | None = None
) -> Figure:
    """Every panel has the same lines, one for each label, so that they can be read across."""
    marks = sorted((mark for row in rows for panel in row for mark in panel.marks), key=lambda mark: mark.method.order)
    places = {label: at for at, label in enumerate(dict.fromkeys(mark.label for mark in marks))}
    names = [fitted(label, 64) for label in places]
    margin, spacing = extent(names)
    figure, grid = panel_grid(len(rows), len(rows[0]), len(names) * spacing + 0.9, margin)
    for panels, row in zip(rows, grid, strict=True):
        for panel, axes, top in zip(panels, row, grid[0], strict=True):
            if axes is not (leader := grid[0][0] if same_scale else top):
                axes.sharex(leader)
            _draw_marks(axes, panel.marks, places, palette)
            axes.set_yticks(range(len(names)), names if is_leftmost(axes) else [""] * len(names))
            axes.set(title=fitted(panel.title, 36), ylim=(len(names) - 0.4, -0.6))
            axes.set_xlabel(label if row is grid[-1] else "")
            if reference is not None:
                axes.axvline(reference, color="0.4", linewidth=0.8, linestyle="--")
                axes.set_xlim(-0.04, 1.04)
    return figure


def _arrays(points: Sequence[Estimate]) -> np.ndarray:
    """Values, lows and highs. A missing bound is NaN, which is not drawn."""
    return np.array(points, float).T


def _draw_curves(axes: Axes, lines: Sequence[Line], palette: Palette) -> None:
    for line in lines:
        colour, (values, lows, highs) = palette(line.method), _arrays(line.points)
        if line.stray or colour == GREY:
            axes.plot(line.at, values, ":" if line.stray else "-", color=colour, linewidth=1, zorder=1)
        else:
            axes.plot(line.at, values, "o" if len(values) == 1 else "-", color=colour, linewidth=1.5, markersize=4)
            axes.fill_between(line.at, lows, highs, color=colour, alpha=0.16, linewidth=0)
    means = [point.value for line in lines for point in line.points]
    # The bands of two or three seeds can be so wide as to flatten the lines. Those run off the panel.
    if means and (reach := np.ptp(means) / 2):
        axes.dataLim.intervaly = np.clip(axes.dataLim.intervaly, min(means) - reach, max(means) + reach)


def _draw_levels(axes: Axes, lines: Sequence[Line], palette: Palette) -> None:
    coloured = [line for line in lines if palette(line.method) != GREY]
    for line in lines:
        if palette(line.method) == GREY:
            axes.plot(line.at, _arrays(line.points)[0], ".-", color=GREY, linewidth=1, zorder=1)
    for place, line in enumerate(coloured):
        values, lows, highs = _arrays(line.points)
        # Side by side, or the intervals at one level would hide each other.
        shift = (place - (len(coloured) - 1) / 2) * 0.015 * max(each.at.max() for each in lines)
        errors = [values - lows, highs - values]
        axes.errorbar(line.at + shift, values, errors, fmt="o-", color=palette(line.method), markersize=4, elinewidth=1)


def _mark_axes(axes: Axes, empty: bool, levels: Sequence[float] | None) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if levels is None:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(lambda x, _: EngFormatter(sep="")(x) if x >= 1e4 else f"{x:g}")
        axes.update_datalim([(0, 0)], updatey=False)
        axes.set_xmargin(0.02)
    elif len(levels) <= 6:
        axes.set_xticks(levels, [f"{level:g}" for level in levels])
    if empty:
        axes.text(0.5, 0.5, "no returns", color="0.5", ha="center", transform=axes.transAxes)


def _draw_marks(axes: Axes, marks: Sequence[Mark], places: Mapping[str, int], palette: Palette) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params(axis="y", length=0)
    if not marks:
        return
    rows, colours = [places[mark.label] for mark in marks], [palette(mark.method) for mark in marks]
    values, lows, highs = _arrays([mark.estimate for mark in marks])
    axes.hlines(rows, lows, highs, colours, linewidth=7, alpha=0.35)
    axes.scatter(values, rows, 130, "black", marker="|", linewidths=1.4, zorder=3)
    dots = [(score, places[mark.label], palette(mark.method)) for mark in marks for score in mark.seeds]
    if dots:
        scores, heights, shades = zip(*dots, strict=True)
        axes.scatter(scores, heights, 16, list(shades), edgecolors="white", linewidths=0.4, zorder=2)
