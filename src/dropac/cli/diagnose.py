"""`dropac diagnose`."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from dropac.cli.options import Switch
from dropac.cli.output import number, print_result, say, table
from dropac.errors import DropacError

if TYPE_CHECKING:
    from dropac.diagnostics.results import Diagnosis, ReferenceFigures, RewardModelFigures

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
    """A new PNG file to write. Unless set, diagnosis.png in the seed's folder, then diagnosis-2.png, and so on."""
    json: Switch = False
    """Print the result as one JSON object."""

    def run(self, arguments: list[str]) -> None:
        from dropac.diagnostics import diagnose

        found = diagnose(
            self.dir,
            self.env,
            targets=self.targets,
            effort=self.effort,
            seed=self.seed,
            picture=self.picture,
            progress=say,
        )
        picture = self.picture or _draw_in_run_folder(found)
        words = [
            found.title,
            _reference_in_words(found.reference) if found.reference else None,
            _figures_table(found, "critic target", _TARGET_COLUMNS),
            _figures_table(found, "policy gradient", _GRADIENT_COLUMNS),
            _reward_model_in_words(found.reward_model),
            _sample_size_in_words(found.effective_sample_size),
            *(f"Not measured: {text}" for text in found.missing),
            *found.notes,
            f"Picture: {picture}" if picture else None,
        ]
        print_result(found.to_json() | {"picture": picture and str(picture)}, words, self.json)


def _draw_in_run_folder(found: "Diagnosis") -> Path | None:
    """Returns the new picture's path, or None if the folder is read-only or full. The figures are still printed."""
    from dropac.diagnostics.results import draw_picture
    from dropac.inference.archive import unused_path

    path = unused_path(Path(found.run, "diagnosis.png"))
    try:
        draw_picture(found, path)
    except DropacError as error:
        warnings.warn(str(error), stacklevel=1)
        return None
    return path


def _figures_table(found: "Diagnosis", title: str, columns: dict[str, str]) -> str | None:
    """Returns a row for each target, with those of the `columns` that were measured for any."""
    figures = {name: vars(each) for name, each in found.targets.items()}
    shown = [column for column in columns if any(each[column] is not None for each in figures.values())]
    rows = [
        [name, *("-" if each[column] is None else number(each[column]) for column in shown)]
        for name, each in figures.items()
    ]
    return table(rows, [title, *(columns[column] for column in shown)]) + "\n" if shown else None


def _reference_in_words(reference: "ReferenceFigures") -> str:
    return (
        f"Reference: Q at {reference.pairs} state-action pairs, mean {number(reference.mean)}; {reference.source}.\n"
        f"The critic itself has bias {number(reference.critic_bias)} and RMS bias "
        f"{number(reference.critic_rms_bias)}, which every target inherits in part.\n"
    )


def _reward_model_in_words(model: "RewardModelFigures") -> str:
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


def _sample_size_in_words(shares: dict[str, float | None]) -> str:
    known = [f"{share:.1%} over a {span}" for span, share in shares.items() if share is not None]
    return f"Effective sample size of the buffer: {', '.join(known) or 'unknown, as its actions have no densities'}."
