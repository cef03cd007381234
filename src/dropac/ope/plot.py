"""A figure of each policy's estimates and importance weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dropac.errors import InputError
from dropac.ope.results import Estimate, Evaluation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE = "#0072b2"
_GREY = "#666666"
_ORANGE = "#d55e00"
PLOT_FORMATS = (".png", ".svg", ".pdf")
TITLE = "dropac off-policy evaluation"
"""It stands in each file's metadata, and tells an earlier plot or page from a file of the user's."""


def check_output_path(path: Path, kind: str, formats: Sequence[str]) -> None:
    """Refuses a format that cannot be written, and an existing file that is not an earlier plot or report."""
    if path.suffix.lower() not in formats:
        raise InputError(f"The {kind}'s name must end in {', '.join(formats)}, unlike {path}.")
    if path.exists() and not (path.is_file() and TITLE.encode() in path.read_bytes()):
        raise InputError(f"{path} already exists. Remove it, or give the {kind} another name.")


def plot(results: Sequence[Evaluation], path: str | Path) -> None:
    """Writes one row for each policy, in the format that the path's extension names."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 2, squeeze=False, width_ratios=[3, 2])
    for result, (left, right) in zip(results, rows, strict=True):
        _draw_estimates(left, result)
        _draw_weights(right, result)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130, metadata={"Title": TITLE})


def _draw_estimates(axes: "Axes", result: Evaluation) -> None:
    shown = {f"value ({result.estimator})": Estimate(result.value, result.interval), **result.estimates}
    # Plain importance sampling can be off by many powers of ten, which would flatten the rest.
    anchors = [result.value, result.logged_value, *(result.interval or ()), *(result.logged_interval or ())]
    margin = np.ptp(anchors) or abs(result.value) or 1
    low, high = min(anchors) - margin, max(anchors) + margin
    for row, estimate in enumerate(shown.values()):
        colour = _BLUE if row else _ORANGE
        if not low <= estimate.value <= high:
            side = "left" if estimate.value < low else "right"
            text = f" {estimate.value:.3g}, off the scale " if np.isfinite(estimate.value) else " overflowed "
            axes.text(low if side == "left" else high, row, text, ha=side, va="center", color=_GREY)
            continue
        axes.plot(np.clip(estimate.interval or [], low, high), [row] * len(estimate.interval or []), color=colour)
        axes.plot(estimate.value, row, "o", color=colour)
    axes.axvline(result.logged_value, color=_GREY, linestyle="--", label="logging policy")
    if result.logged_interval:
        axes.axvspan(*result.logged_interval, color=_GREY, alpha=0.15, linewidth=0)
    axes.set_yticks(range(len(shown)), list(shown))
    axes.set(
        xlim=(low, high), ylim=(len(shown) - 0.5, -1.5), xlabel=f"Mean return, γ = {result.gamma:g}; 95% intervals"
    )
    trust = "reliable" if result.reliable else "not reliable"
    axes.set_title(f"{result.policy}: {result.verdict} ({trust})", parse_math=False)
    axes.legend(loc="upper right", frameon=False)


def _draw_weights(axes: "Axes", result: Evaluation) -> None:
    powers = result.log_weights[np.isfinite(result.log_weights)] / np.log(10)
    if len(powers):
        axes.hist(powers, bins=30, range=(min(powers.min(), -1), max(powers.max(), 1)), color=_BLUE)
    axes.axvline(0, color=_GREY, linestyle="--")
    zeros = f" (weights of 0: {result.episodes - len(powers):,})" if len(powers) < result.episodes else ""
    axes.set(xlabel=f"log₁₀ of an episode's weight{zeros}", ylabel="Episodes")
    axes.set_title(f"Effective sample size {result.effective_sample_size:,.1f} of {result.episodes:,}")
