"""What all figures share: their style, their colours, a grid of panels and the two file formats."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dropac.studies.report.methods import Method, grouped

GREY = "#a6a6a6"
DPI = 120
# Okabe and Ito's colours, which colour-blind readers can tell apart, with violet in place of their faint yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#222222")
_WIDTHS = (6.0, 8.4, 9.6, 12.4)
"""Inches, by the number of columns."""
_STYLE = {
    # Names are the user's, and a dollar sign in one is a dollar sign.
    "text.parse_math": False,
    "font.size": 9,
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


class Palette:
    """A colour for each variant, the same in every figure. In a large grid only the first and the best have one."""

    def __init__(self, methods: Sequence[Method], best_first: Sequence[Method]) -> None:
        variants = list(grouped(sorted(methods, key=lambda method: method.order), lambda method: method.variant))
        by_merit = list(dict.fromkeys([variants[0], *(method.variant for method in best_first), *variants]))
        chosen = [variant for variant in variants if variant in by_merit[: len(_COLOURS)]]
        self.colours = dict(zip(chosen, _COLOURS, strict=False))
        self.complete = len(chosen) == len(variants)

    def __call__(self, method: Method) -> str:
        return self.colours.get(method.variant, GREY)

    def add_legend(self, figure: Figure, methods: Sequence[Method]) -> None:
        present = {method.variant for method in methods}
        entries = [(fitted(variant, 56), colour) for variant, colour in self.colours.items() if variant in present]
        if others := len(present - self.colours.keys()):
            entries.append((f"{others} more", GREY))
        labels = [label for label, _ in entries]
        width, height = extent(labels)
        columns = max(1, int(figure.get_figwidth() / (width + 0.65)))
        figure.set_figheight(figure.get_figheight() + height * math.ceil(len(labels) / columns))
        handles = [Line2D([], [], color=colour, linewidth=2.5) for _, colour in entries]
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)


@contextmanager
def report_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The page and the tables still hold the name, and a warning for each letter helps nobody.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panel_grid(rows: int, columns: int, row_height: float, margin: float = 0.0) -> tuple[Figure, list[list[Axes]]]:
    """Axes by row and column. Columns that would not fit go on below. `margin` is inches for the rows' labels."""
    blocks = math.ceil(columns / len(_WIDTHS))
    across = math.ceil(columns / blocks)
    size = (margin + _WIDTHS[across - 1], row_height * rows * blocks + 0.4)
    figure = Figure(figsize=size, dpi=DPI, layout="constrained")
    cells = figure.subplots(rows * blocks, across, squeeze=False)
    wrapped = [[axes for block in cells[row::rows] for axes in block] for row in range(rows)]
    for row in wrapped:
        for spare in row[columns:]:
            spare.remove()
    return figure, [row[:columns] for row in wrapped]


def is_leftmost(axes: Axes) -> bool:
    place = axes.get_subplotspec()
    return place is None or place.is_first_col()


def fitted(name: str, width: int) -> str:
    """On at most three lines, and without what a font cannot be asked for."""
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…", break_on_hyphens=False)


def extent(labels: Sequence[str]) -> tuple[float, float]:
    """About the inches of width and of height in which any one of the labels fits."""
    split = [label.split("\n") for label in labels]
    return 0.07 * max(len(line) for lines in split for line in lines), 0.08 + 0.14 * max(map(len, split))


def rendered(figure: Figure) -> tuple[bytes, bytes]:
    """As PNG and as PDF. The same figure gives the same bytes."""
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png")
    # Laying out costs more than drawing, and once is enough.
    figure.set_layout_engine(None)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue()
