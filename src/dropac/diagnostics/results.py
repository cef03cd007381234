"""What `diagnose` finds, and its picture. Values are in the reward's units, and None if they were not measured."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dropac.inference.archive import write_atomically
from dropac.runs.folder import strict_json

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
_PANEL_COLUMNS = 4
_LONGEST_BAR = 10
"""In upper quartiles. Without a limit, one failing target would make all other bars invisible."""


@dataclass(frozen=True)
class TargetFigures:
    """The figures of one critic target."""

    eta: float | None
    """None for a target that reads no denoised reward."""
    noise_gain: float
    """The variance that reward noise of variance 1 adds to the target."""
    trace_length: float
    bias: float | None = None
    """The mean over the pairs, with its sign."""
    bias_error: float | None = None
    """The standard error of `bias`, including that of the reference."""
    rms_bias: float | None = None
    variance: float | None = None
    mse: float | None = None
    gradient_bias: float | None = None
    gradient_cosine: float | None = None
    gradient_variance: float | None = None


@dataclass(frozen=True)
class ReferenceFigures:
    """The values that the targets are compared with, and the error of the run's own critic."""

    kind: Literal["exact", "rollouts"]
    pairs: int
    rollouts: int
    """From each pair."""
    mean: float
    standard_error: float
    """Of one pair's value, as a root mean square over the pairs."""
    bootstrapped: float
    """The mean discount at which the critic replaced the rest of a rollout."""
    critic_bias: float
    critic_rms_bias: float
    gradient_error: float | None
    """The reference gradient's standard error, divided by its length."""

    @property
    def source(self) -> str:
        """Where the values come from, in words."""
        if self.kind == "exact":
            return "exact"
        gradient = f" (the gradient's: {self.gradient_error:.0%})" if self.gradient_error else ""
        return f"{self.rollouts} rollouts from each pair, standard error {self.standard_error:.3g}{gradient}"


@dataclass(frozen=True)
class RewardModelFigures:
    """The reward model's error, and how far it can move Q."""

    eta: float
    held_out_rmse: float
    """Against observed rewards, so it holds both the noise and the misfit."""
    noise_std: float
    misfit_rms: float
    largest_misfit: float | None
    q_bound: float | None
    """(1 − η) · largest_misfit / (1 − γ)"""


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`."""

    run: str
    env: str | None
    algo: str
    target: str
    """The one that the run trained with."""
    noise: str | None
    steps: int
    targets: dict[str, TargetFigures]
    reference: ReferenceFigures | None
    reward_model: RewardModelFigures
    effective_sample_size: dict[str, float | None]
    """As a share of the buffer's rows, for the ratio of one `step` and for their product over a `window`."""
    missing: list[str]
    """What could not be measured, and why."""
    notes: list[str]

    @property
    def title(self) -> str:
        parts = [self.env, f"{self.algo.upper()} with {self.target}", self.noise and f"noise {self.noise}"]
        return ", ".join(filter(None, [*parts, f"{self.steps:,} steps"]))

    def to_json(self) -> dict[str, Any]:
        """Returns plain data that strict JSON can hold."""
        return json.loads(strict_json(asdict(self)))


def draw_picture(diagnosis: Diagnosis, path: Path) -> None:
    """Writes a PNG file with a panel for each figure, and in it a bar for each target."""
    from matplotlib.figure import Figure

    columns = {name: np.array([getattr(each, name) for each in diagnosis.targets.values()], float) for name in _PANELS}
    measured = {name: values for name, values in columns.items() if np.isfinite(values).any()}
    rows = math.ceil(len(measured) / _PANEL_COLUMNS)
    height = 0.8 + rows * (0.7 + 0.24 * len(diagnosis.targets))
    figure = Figure(figsize=(11, height), dpi=100, layout="constrained")
    grid = figure.subplots(rows, min(len(measured), _PANEL_COLUMNS), sharey=True, squeeze=False).ravel()
    for axes, (name, values) in zip(grid, measured.items(), strict=False):
        _draw_panel(axes, diagnosis, values)
        axes.set_title(_PANELS[name], loc="left", fontsize=10)
    for axes in grid[len(measured) :]:
        axes.set_visible(False)
    grid[0].invert_yaxis()
    figure.suptitle(diagnosis.title, parse_math=False)
    figure.supxlabel(_caption(diagnosis.reference), fontsize=9, color="0.3")
    write_atomically(path, lambda draft: figure.savefig(draft, format="png"))


def _draw_panel(axes: "Axes", diagnosis: Diagnosis, values: np.ndarray) -> None:
    finite = np.isfinite(values)
    limit = _LONGEST_BAR * np.quantile(np.abs(values[finite]), 0.75, method="lower") or np.inf
    lengths = np.where(finite, values, 0).clip(-limit, limit)
    colours = ["C1" if name == diagnosis.target else "C0" for name in diagnosis.targets]
    bars = axes.barh(list(diagnosis.targets), lengths, color=colours, height=0.7)
    for bar, value in zip(bars, values, strict=True):
        bar.set(hatch="//" if abs(value) > limit else None, edgecolor="white")
    axes.bar_label(bars, [_label(value) for value in values], padding=3, fontsize=8)
    axes.margins(x=0.3)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.spines[:].set_visible(False)


def _label(value: float) -> str:
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _caption(reference: ReferenceFigures | None) -> str:
    key = "Orange is the run's own target; a hatched bar is cut short."
    if reference is None:
        return f"{key} Bias, and the targets' variance, need a simulator."
    return f"{key} The critic's own RMS bias is {reference.critic_rms_bias:.3g}.\nReference: {reference.source}."
