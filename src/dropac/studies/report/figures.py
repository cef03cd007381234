"""A report's two kinds of figure: lines in a grid of algorithms by tasks, and one interval for each method."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from dropac.studies.report.groups import MONITORED, Method
from dropac.studies.report.statistics import Estimate

_GREY = "#a6a6a6"
# Okabe and Ito's colours, which colour-blind readers can tell apart, with violet in place of their faint yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#222222")
_WIDTHS = (6.0, 8.4, 9.6, 12.4)
"""Inches, by the number of columns."""
_STYLE = {
    # Labels hold the user's text, in which a dollar sign is not mathematics.
    "text.parse_math": False,
    "font.size": 9,
    "figure.dpi": 120,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    # Publishers refuse the default Type 3 fonts.
    "pdf.fonttype": 42,
}


class Line(NamedTuple):
    """One method's estimates on one task, against steps, seconds or the level of noise."""

    task: str
    method: Method
    x: np.ndarray
    points: Sequence[Estimate]
    unfinished: bool = False


class Bar(NamedTuple):
    """One estimate and its interval, with a dot for each seed."""

    label: str
    method: Method
    estimate: Estimate
    seeds: Sequence[float] = ()


class Panel(NamedTuple):
    title: str
    bars: Sequence[Bar]


class Image(NamedTuple):
    """A rendered figure, and its width."""

    png: bytes
    pdf: bytes
    inches: float


class Palette:
    """A colour for each variant, the same in every figure. In a large grid only the first and the best have one."""

    def __init__(self, methods: Sequence[Method], best_first: Sequence[Method]) -> None:
        variants = list(dict.fromkeys(method.variant for method in sorted(methods, key=lambda method: method.order)))
        by_priority = list(dict.fromkeys([variants[0], *(method.variant for method in best_first), *variants]))
        chosen = [variant for variant in variants if variant in by_priority[: len(_COLOURS)]]
        self.colours = dict(zip(chosen, _COLOURS, strict=False))
        self.complete = len(chosen) == len(variants)

    def __call__(self, method: Method) -> str:
        return self.colours.get(method.variant, _GREY)


@contextmanager
def report_style() -> Iterator[None]:
    """Sets the style in which figures are made and rendered, whatever the user's own is."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The page and the tables still show a name whose letters the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def rendered(figure: Figure) -> Image:
    """Returns the figure as PNG and PDF. The same figure gives the same bytes."""
    png = io.BytesIO()
    figure.savefig(png, format="png")
    # Laying out costs more than drawing, and once is enough.
    figure.set_layout_engine(None)
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Image(png.getvalue(), pdf.getvalue(), figure.get_figwidth())


def line_figure(
    lines: Sequence[Line], palette: Palette, title: str, x_label: str, y_label: str, at_levels: bool = False
) -> Figure:
    """Returns a row of panels for each algorithm, and a column for each task. Monitor files join every row."""
    tasks = sorted({line.task for line in lines})
    algorithms = sorted({line.method.algorithm for line in lines} - {MONITORED}) or [MONITORED]
    levels = sorted({x for line in lines for x in line.x}) if at_levels else None
    figure, grid = _panel_grid(len(algorithms), len(tasks), 2.3 if len(algorithms) > 1 else 3.2)
    for algorithm, row in zip(algorithms, grid, strict=True):
        for task, axes, top in zip(tasks, row, grid[0], strict=True):
            if axes is not top:
                axes.sharex(top)
                axes.sharey(top)
            own = [line for line in lines if line.task == task and line.method.algorithm in (algorithm, MONITORED)]
            _draw_lines(axes, own, palette, levels)
            only_monitors = own and all(line.method.algorithm == MONITORED for line in own)
            axes.set_title(_wrapped(task if only_monitors else f"{algorithm} on {task}", 36))
            axes.set(xlabel=x_label if row is grid[-1] else "", ylabel=y_label if _is_leftmost(axes) else "")
    figure.suptitle(_wrapped(title, 60), fontweight="bold")
    _add_legend(figure, palette, {line.method.variant for line in lines})
    return figure


def bar_figure(
    rows: Sequence[Sequence[Panel]], palette: Palette, label: str, same_scale: bool, reference: float | None = None
) -> Figure:
    """Returns a grid of panels. Each has the same lines, one for each label, so that they can be read across."""
    bars = sorted((bar for row in rows for panel in row for bar in panel.bars), key=lambda bar: bar.method.order)
    heights = {label: height for height, label in enumerate(dict.fromkeys(bar.label for bar in bars))}
    names = [_wrapped(label, 64) for label in heights]
    margin, spacing = _label_size(names)
    figure, grid = _panel_grid(len(rows), len(rows[0]), len(names) * spacing + 0.9, margin)
    for panels, row in zip(rows, grid, strict=True):
        for panel, axes, top in zip(panels, row, grid[0], strict=True):
            if axes is not (leader := grid[0][0] if same_scale else top):
                axes.sharex(leader)
            _draw_bars(axes, panel.bars, heights, palette)
            axes.set_yticks(range(len(names)), names if _is_leftmost(axes) else [""] * len(names))
            axes.set(title=_wrapped(panel.title, 36), ylim=(len(names) - 0.4, -0.6))
            axes.set_xlabel(label if row is grid[-1] else "")
            if reference is not None:
                axes.axvline(reference, color="0.4", linewidth=0.8, linestyle="--")
                axes.set_xlim(-0.04, 1.04)
    return figure


def _draw_lines(axes: Axes, lines: Sequence[Line], palette: Palette, levels: Sequence[float] | None) -> None:
    axes.yaxis.set_major_locator(_few_ticks())
    if levels is None:
        _draw_curves(axes, lines, palette)
    else:
        _draw_levels(axes, lines, palette, levels)
    if not lines:
        axes.text(0.5, 0.5, "no returns", color="0.5", ha="center", transform=axes.transAxes)


def _draw_curves(axes: Axes, lines: Sequence[Line], palette: Palette) -> None:
    for line in lines:
        colour = palette(line.method)
        values, lows, highs = _columns(line.points)
        if line.unfinished or colour == _GREY:
            axes.plot(line.x, values, ":" if line.unfinished else "-", color=colour, linewidth=1, zorder=1)
        else:
            axes.plot(line.x, values, "o" if len(values) == 1 else "-", color=colour, linewidth=1.5, markersize=4)
            axes.fill_between(line.x, lows, highs, color=colour, alpha=0.16, linewidth=0)
    means = [point.value for line in lines for point in line.points]
    # The bands of two or three seeds can be so wide as to flatten the lines, so they may run off the panel.
    if means and (reach := np.ptp(means) / 2):
        axes.dataLim.intervaly = np.clip(axes.dataLim.intervaly, min(means) - reach, max(means) + reach)
    axes.xaxis.set_major_locator(_few_ticks())
    axes.xaxis.set_major_formatter(lambda x, _: EngFormatter(sep="")(x) if x >= 1e4 else f"{x:g}")
    axes.update_datalim([(0, 0)], updatey=False)
    axes.set_xmargin(0.02)


def _draw_levels(axes: Axes, lines: Sequence[Line], palette: Palette, levels: Sequence[float]) -> None:
    for line in lines:
        if palette(line.method) == _GREY:
            axes.plot(line.x, _columns(line.points)[0], ".-", color=_GREY, linewidth=1, zorder=1)
    coloured = [line for line in lines if palette(line.method) != _GREY]
    for index, line in enumerate(coloured):
        values, lows, highs = _columns(line.points)
        # Side by side, or the intervals at one level would hide each other.
        shift = (index - (len(coloured) - 1) / 2) * 0.015 * max(each.x.max() for each in lines)
        errors = [values - lows, highs - values]
        axes.errorbar(line.x + shift, values, errors, fmt="o-", color=palette(line.method), markersize=4, elinewidth=1)
    if len(levels) <= 6:
        axes.set_xticks(levels, [f"{level:g}" for level in levels])


def _draw_bars(axes: Axes, bars: Sequence[Bar], heights: Mapping[str, int], palette: Palette) -> None:
    axes.xaxis.set_major_locator(_few_ticks())
    axes.tick_params(axis="y", length=0)
    if not bars:
        return
    rows = [heights[bar.label] for bar in bars]
    values, lows, highs = _columns([bar.estimate for bar in bars])
    axes.hlines(rows, lows, highs, [palette(bar.method) for bar in bars], linewidth=7, alpha=0.35)
    axes.scatter(values, rows, 130, "black", marker="|", linewidths=1.4, zorder=3)
    if dots := [(score, heights[bar.label], palette(bar.method)) for bar in bars for score in bar.seeds]:
        scores, dot_rows, colours = zip(*dots, strict=True)
        axes.scatter(scores, dot_rows, 16, list(colours), edgecolors="white", linewidths=0.4, zorder=2)


def _add_legend(figure: Figure, palette: Palette, variants: set[str]) -> None:
    entries = [(_wrapped(variant, 56), colour) for variant, colour in palette.colours.items() if variant in variants]
    if others := len(variants - palette.colours.keys()):
        entries.append((f"{others} more", _GREY))
    labels = [label for label, _ in entries]
    width, height = _label_size(labels)
    columns = max(1, int(figure.get_figwidth() / (width + 0.65)))
    figure.set_figheight(figure.get_figheight() + height * math.ceil(len(labels) / columns))
    handles = [Line2D([], [], color=colour, linewidth=2.5) for _, colour in entries]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def _panel_grid(rows: int, columns: int, row_height: float, margin: float = 0.0) -> tuple[Figure, list[list[Axes]]]:
    """Returns a figure, and its axes by row. Columns that do not fit go on below. `margin` is inches for labels."""
    blocks = math.ceil(columns / len(_WIDTHS))
    across = math.ceil(columns / blocks)
    figure = Figure(figsize=(margin + _WIDTHS[across - 1], row_height * rows * blocks + 0.4), layout="constrained")
    cells = figure.subplots(rows * blocks, across, squeeze=False)
    by_row = [[axes for block in cells[row::rows] for axes in block] for row in range(rows)]
    for row in by_row:
        for spare in row[columns:]:
            spare.remove()
    return figure, [row[:columns] for row in by_row]


def _columns(points: Sequence[Estimate]) -> np.ndarray:
    """Returns the values, lows and highs. A missing bound is NaN, which is not drawn."""
    return np.array(points, float).T


def _few_ticks() -> MaxNLocator:
    return MaxNLocator(5, steps=[1, 2, 2.5, 5, 10])


def _is_leftmost(axes: Axes) -> bool:
    position = axes.get_subplotspec()
    return position is None or position.is_first_col()


def _wrapped(name: str, width: int) -> str:
    """Returns `name` on at most three lines, without unprintable characters."""
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…", break_on_hyphens=False)


def _label_size(labels: Sequence[str]) -> tuple[float, float]:
    """Returns roughly the width and height, in inches, that fit any one of the labels."""
    split = [label.split("\n") for label in labels]
    return 0.07 * max(len(line) for lines in split for line in lines), 0.08 + 0.14 * max(map(len, split))
