"""`dropac diagnose`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from dropac.cli.options import Switch
from dropac.cli.output import number, print_result, say

if TYPE_CHECKING:
    from dropac.diagnostics import Diagnosis

_TARGET_COLUMNS = {
    "bias": "bias",
    "bias_error": "± s.e.",
    "rms_bias": "RMS bias",
    "variance": "variance",
    "mse": "MSE",
    "eta": "η",
    "noise_gain": "noise gain",
    "trace_length": "trace",
}
_GRADIENT_COLUMNS = {"gradient_bias": "bias", "gradient_cosine": "cosine", "gradient_variance": "variance"}


@dataclass(frozen=True)
class Diagnose:
    """Measure what each critic target does to bias and variance, on a run's own task."""

    dir: tyro.conf.Positional[Path]
    """The folder that training wrote, or one seed's."""
    env: str | None = None
    """Unless set, the Gymnasium environment that the run was trained on. Your own must be named again."""
    targets: tuple[str, ...] = ()
    """Measure only these targets."""
    effort: float = 1.0
    """Scales the number of rollouts and refits, and so the time and the precision."""
    seed: int = 0
    """Seeds the states, the rollouts and the noise."""
    picture: Path | None = None
    """The PNG file to write. Unless set, diagnosis.png in the seed's folder."""
    json: Switch = False
    """Print the result as one JSON object."""

    def run(self, arguments: list[str]) -> None:
        from dropac.diagnostics import diagnose
        from dropac.runs.folder import RunFolder

        picture = self.picture or RunFolder.found_in(self.dir)[0].path / "diagnosis.png"
        found = diagnose(
            self.dir, self.env, targets=self.targets, effort=self.effort, seed=self.seed, picture=picture, progress=say
        )
        words = [
            found.title,
            _reference(found),
            _table(found, "critic target", _TARGET_COLUMNS),
            _table(found, "policy gradient", _GRADIENT_COLUMNS),
            _reward_model(found),
            _sample_size(found),
            *(f"Not measured: {text}" for text in found.missing),
            *found.notes,
            f"Picture: {picture}",
        ]
        print_result(found.to_json() | {"picture": str(picture)}, words, self.json)


def _table(found: "Diagnosis", corner: str, columns: dict[str, str]) -> str | None:
    rows = {name: vars(figures) for name, figures in found.targets.items()}
    shown = [column for column in columns if any(row[column] is not None for row in rows.values())]
    lines = [[corner, *(columns[column] for column in shown)]]
    lines += [[name, *("-" if row[c] is None else number(row[c]) for c in shown)] for name, row in rows.items()]
    widths = [max(map(len, cells)) + 2 for cells in zip(*lines, strict=True)]
    text = "\n".join(name.ljust(widths[0]) + "".join(map(str.rjust, cells, widths[1:])) for name, *cells in lines)
    return f"{text}\n" if shown else None


def _reference(found: "Diagnosis") -> str | None:
    if (reference := found.reference) is None:
        return None
    source = "exact"
    if reference.kind == "rollouts":
        source = f"{reference.rollouts} rollouts from each, standard error {number(reference.standard_error)}"
        source += f" (the gradient's: {reference.gradient_error:.0%})" if reference.gradient_error else ""
    return (
        f"Reference: Q at {reference.pairs} state-action pairs, mean {number(reference.mean)}; {source}.\n"
        f"The critic itself has bias {number(reference.critic_bias)} and RMS bias "
        f"{number(reference.critic_rms_bias)}, which every target inherits in part.\n"
    )


def _reward_model(found: "Diagnosis") -> str:
    model = found.reward_model
    words = (
        f"Reward model: held-out RMS error {number(model.held_out_rmse)}; "
        f"noise {number(model.noise_std)}, misfit {number(model.misfit_rms)}."
    )
    if model.q_bound is None or model.largest_misfit is None:
        return words
    return (
        f"{words}\nIts largest misfit at the pairs, {number(model.largest_misfit)}, "
        f"can move Q by up to {number(model.q_bound)} at η = {model.eta:.2f}."
    )


def _sample_size(found: "Diagnosis") -> str:
    shares = [f"{share:.1%} over a {span}" for span, share in found.effective_sample_size.items() if share is not None]
    return f"Effective sample size of the buffer: {', '.join(shares) or 'unknown, as its actions have no densities'}."
