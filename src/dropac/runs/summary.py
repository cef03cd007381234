"""What a run came to: its figures, in data and in words, and its learning curve."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from dropac.inference.archive import write_atomically
from dropac.runs.folder import RunFolder, write_json
from dropac.runs.session import Session
from dropac.training.records import Record

_CURVE_POINTS = 60


def summarise(session: Session, evaluation: dict[str, Any] | None = None) -> dict[str, Any]:
    """Writes the summary of a session that has a run folder."""
    assert session.recorder is not None
    recorder, loop, folder = session.recorder, session.loop, session.recorder.folder
    summary: dict[str, Any] = {"seed": session.config.seed, "steps": loop.steps}
    summary |= {"seconds": round(recorder.seconds, 2), "checkpoint_seconds": round(recorder.saving_seconds, 2)}
    summary |= last_fifth(folder.records("episode"), loop.steps) | loop.denoising() | (evaluation or {})
    write_json(folder.summary, summary)
    return summary


def last_fifth(episodes: list[Record], steps: int) -> dict[str, float | None]:
    """The mean returns of the training episodes that ended in the last fifth of the run."""
    late = [episode for episode in episodes if episode["step"] > 0.8 * steps]
    return {name: fmean(e[name] for e in late) if late else None for name in ("clean_return", "observed_return")}


def denoising_in_words(unexplained: float | None, eta: float) -> str | None:
    if unexplained is None:
        return None
    return (
        f"The reward model could not explain {unexplained:.0%} of the reward's variation. "
        f"The critic keeps {eta:.0%} of that part (η = {eta:.2f})."
    )


def draw_curve(folders: list[RunFolder], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), dpi=120, layout="constrained")
    axes, manifest = figure.subplots(), folders[0].manifest()
    for index, folder in enumerate(folders):
        _draw_seed(axes, folder, labelled=index == 0)
    config = manifest.config
    parts = [
        manifest.env,
        f"{config.algo.upper()} with {config.target}",
        config.noise and f"noise {config.noise}",
    ]
    parts.append(f"{len(folders)} seeds" if len(folders) > 1 else f"seed {config.seed}")
    axes.set_title(", ".join(filter(None, parts)), parse_math=False)
    axes.set(xlabel="steps", ylabel="return")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.legend(frameon=False)
    write_atomically(path, lambda partial: figure.savefig(partial, format="png"))


def _draw_seed(axes: Any, folder: RunFolder, labelled: bool) -> None:
    episodes = folder.records("episode")
    scores = folder.records("eval")
    final = json.loads(folder.summary.read_text())
    scores += [] if scores and scores[-1]["step"] == final["steps"] else [final | {"step": final["steps"]}]
    evaluations, estimates = ([score for score in scores if name in score] for name in ("mean", "logged_mean"))
    noisy = any(episode["clean_return"] != episode["observed_return"] for episode in episodes)
    series: list[tuple[list[Record], str, str, dict[str, Any]]] = [
        (
            episodes if noisy else [],
            "observed_return",
            "training, observed",
            {"color": "0.7", "linewidth": 1},
        ),
        (episodes, "clean_return", "training, clean" if noisy else "training", {"color": "C0"}),
        (evaluations, "mean", "evaluation", {"color": "C1", "marker": "o", "markersize": 4}),
        (
            estimates,
            "observed_mean",
            "discounted, estimated on held-out episodes",
            {"color": "C2", "marker": "o", "markersize": 4},
        ),
        (estimates, "logged_mean", "logging policy", {"color": "0.5", "linestyle": "--", "marker": "_"}),
    ]
    for records, name, label, style in series:
        if records:
            points = np.array([(record["step"], record[name]) for record in records])
            means = [group.mean(0) for group in np.array_split(points, min(len(points), _CURVE_POINTS))]
            axes.plot(*np.transpose(means), label=label if labelled else None, **style)
