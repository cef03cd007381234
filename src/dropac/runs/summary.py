"""What a run came to: its final figures in data and in words, and its learning curve."""

import itertools
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from dropac.inference.archive import write_atomically
from dropac.runs.folder import RunFolder
from dropac.training.rollouts import OUTCOMES, outcomes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from dropac.training.loop import Record
    from dropac.training.rollouts import Score

Summary = dict[str, Any]
"""The contents of `summary.json`."""

_SCORE_FIELDS = (
    *("mean", "interval", "returns", "observed_mean", "observed_returns", "lengths", "clone_mean"),
    *("logged_mean", "gain", "gain_interval", "beats_clone", "stopped_by_itself"),
)
_CURVE_POINTS = 60
_SIGNATURE = "dropac learning curve"
_DOTS = {"marker": "o", "markersize": 4}


def last_fifth(episodes: list["Record"], steps: int) -> dict[str, float | None]:
    """Returns the mean returns and the outcomes of the training episodes that ended in the last fifth of the run."""
    late = [episode for episode in episodes if episode["step"] > 0.8 * steps]
    means = {name: fmean(each[name] for each in late) if late else None for name in ("clean_return", "observed_return")}
    return means | {f"training_{name}": value for name, value in outcomes(late).items()}


def final_score(summary: Summary) -> "Score":
    """Returns the summary's score with `score_step`, the step of the policy that earned it, or nothing."""
    score = {name: summary[name] for name in (*_SCORE_FIELDS, *OUTCOMES) if name in summary}
    # Before format version 4, it was always the last step.
    return score and score | {"score_step": summary.get("score_step", summary["steps"])}


def last_policy_mean(summary: Summary) -> float | None:
    """Returns the last policy's mean return, or None if it was not evaluated."""
    score = final_score(summary)
    return score.get("mean") if score and score["score_step"] == summary["steps"] else None


def denoising_in_words(unexplained: float | None, eta: float) -> str | None:
    if unexplained is None:
        return None
    if unexplained < 0.005:
        return "The reward model explains the rewards, so they have no noise to remove."
    return (
        f"The reward model could not explain {unexplained:.0%} of the reward's variation. "
        f"The critic keeps {eta:.0%} of that part (η = {eta:.2f})."
    )


def outcomes_in_words(figures: "Score", prefix: str = "") -> str | None:
    """Returns a sentence for those of the outcomes that are known. `prefix` comes before each one's name."""
    forms = ("success {:.0%}", "mean length {:,.1f} steps", "ended early {:.0%}")
    values = [figures.get(prefix + name) for name in OUTCOMES]
    known = ", ".join(form.format(value) for form, value in zip(forms, values, strict=True) if value is not None)
    return f"{known.capitalize()}." if known else None


def joint_curve_path(out: Path) -> Path:
    """Returns where to draw several seeds' curve. `out` may hold the user's own files, which must stay."""
    paths = (out / ("curve.png" if number == 1 else f"curve-{number}.png") for number in itertools.count(1))
    return next(path for path in paths if not path.exists() or _SIGNATURE.encode() in path.read_bytes())


def draw_curve(folders: list[RunFolder], path: Path) -> None:
    """Draws the learning curves of these finished runs, which differ only in their seed, as one PNG file."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="steps", ylabel="return")
    for index, folder in enumerate(folders):
        _draw_seed(axes, folder, labelled=index == 0)
    axes.set_title(_title(folders), parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        figure.legend(frameon=False, loc="outside lower center", ncols=3, fontsize="small")
    write_atomically(path, lambda draft: figure.savefig(draft, format="png", metadata={"Title": _SIGNATURE}))


def _title(folders: list[RunFolder]) -> str:
    manifest = folders[0].manifest()
    config = manifest.config
    parts = [
        manifest.env,
        f"{config.algo.upper()} with {config.target}",
        config.noise and f"noise {config.noise}",
        f"{len(folders)} seeds" if len(folders) > 1 else f"seed {config.seed}",
    ]
    return ", ".join(filter(None, parts))


def _draw_seed(axes: "Axes", folder: RunFolder, labelled: bool) -> None:
    def draw(records: list["Record"], name: str, label: str, **style: Any) -> None:
        if records:
            points = np.array([(record["step"], record[name]) for record in records], float)
            means = [group.mean(0) for group in np.array_split(points, min(len(points), _CURVE_POINTS))]
            axes.plot(*np.transpose(means), label=label if labelled else None, **style)

    episodes = folder.records("episode")
    scores = _scores(folder)
    played = [score for score in scores if "mean" in score]
    # Gains cannot share an axis with returns.
    estimates = [score for score in scores if "gain" in score and not episodes and not played]
    noisy = any(episode["clean_return"] != episode["observed_return"] for episode in episodes)
    if noisy:
        draw(episodes, "observed_return", "training, observed", color="0.7", linewidth=1)
    draw(episodes, "clean_return", "training, clean" if noisy else "training", color="C0")
    draw(played, "mean", "evaluation", color="C1", **_DOTS)
    draw(estimates, "gain", "gain over the clone, as the critics see it: not a measured return", color="C2", **_DOTS)
    for estimate in estimates:
        axes.set_ylabel("gain in discounted return")
        axes.vlines(estimate["step"], *estimate["gain_interval"] or (0, 0), color="C2", alpha=0.4)
    baseline = 0.0 if estimates else scores[-1].get("clone_mean") if scores else None
    if baseline is not None:
        axes.axhline(baseline, color="0.5", linestyle="--", label="a clone of the log" if labelled else None)


def _scores(folder: RunFolder) -> list["Record"]:
    """Returns the periodic scores, and the final one if it is later than them."""
    scores = folder.records("eval")
    final = final_score(folder.read_summary())
    is_later = final and (not scores or final["score_step"] > scores[-1]["step"])
    return [*scores, final | {"step": final["score_step"]}] if is_later else scores
