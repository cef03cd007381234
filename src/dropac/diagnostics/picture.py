"""A diagnosis as one picture: a panel for each figure, and a bar for each target."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from dropac.diagnostics.results import Diagnosis
from dropac.inference.archive import write_atomically

_PANELS = {
    "rms_bias": "Target: RMS bias",
    "variance": "Target: variance",
    "mse": "Target: MSE",
    "noise_gain": "Reward noise passed on",
    "gradient_bias": "Gradient: relative bias",
    "gradient_variance": "Gradient: relative variance",
    "gradient_cosine": "Gradient: cosine to reference",
    "trace_length": "Trace length",
}
_COLUMNS = 4
_OFF_THE_SCALE = 10
"""A bar this many times the upper quartile is cut, or one failing target would flatten all the others."""


def draw(diagnosis: Diagnosis, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = {name: np.array([getattr(f, name) for f in diagnosis.targets.values()], float) for name in _PANELS}
    measured = {name: values for name, values in columns.items() if np.isfinite(values).any()}
    rows, across = math.ceil(len(measured) / _COLUMNS), min(len(measured), _COLUMNS)
    height = 0.8 + rows * (0.7 + 0.24 * len(diagnosis.targets))
    figure = Figure(figsize=(11, height), dpi=100, layout="constrained")
    grid = figure.subplots(rows, across, sharey=True, squeeze=False).ravel()
    for axes, (name, values) in zip(grid, measured.items(), strict=False):
        _draw_panel(axes, diagnosis, values)
        axes.set_title(_PANELS[name], loc="left", fontsize=10)
    for axes in grid[len(measured) :]:
        axes.set_visible(False)
    grid[0].invert_yaxis()
    figure.suptitle(diagnosis.title, parse_math=False)
    figure.supxlabel(_caption(diagnosis), fontsize=9, color="0.3")
    write_atomically(path, lambda partial: figure.savefig(partial, format="png"))


def _draw_panel(axes: Any, diagnosis: Diagnosis, values: np.ndarray) -> None:
    finite = np.isfinite(values)
    limit = _OFF_THE_SCALE * np.quantile(np.abs(values[finite]), 0.75, method="lower") or np.inf
    lengths = np.where(finite, values, 0).clip(-limit, limit)
    colours = ["C1" if name == diagnosis.target else "C0" for name in diagnosis.targets]
    bars = axes.barh(list(diagnosis.targets), lengths, color=colours, height=0.7)
    for bar, value in zip(bars, values, strict=True):
        bar.set(hatch="//" if abs(value) > limit else None, edgecolor="white")
    labels = ["–" if math.isnan(v) else f"{v:,.0f}" if 100 <= abs(v) < 1e6 else f"{v:.3g}" for v in values]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.margins(x=0.3)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.spines[:].set_visible(False)


def _caption(diagnosis: Diagnosis) -> str:
    key, reference = "Orange is the run's own target; a hatched bar is cut.", diagnosis.reference
    if reference is None:
        return f"{key} Bias, and the targets' variance, need a simulator."
    source = "exact"
    if reference.kind == "rollouts":
        source = f"{reference.rollouts} rollouts from each pair, standard error {reference.standard_error:.3g}"
        source += f" (the gradient's: {reference.gradient_error:.0%})" if reference.gradient_error else ""
    return f"{key} The critic's own RMS bias is {reference.critic_rms_bias:.3g}.\nReference: {source}."
