"""Takes each seed's run to its end, and prints what they came to."""

from pathlib import Path
from statistics import fmean
from typing import Any

from dropac.cli.output import number, print_result, say, with_interval
from dropac.errors import InputError
from dropac.executors.local import finish_all, placement
from dropac.maths.intervals import mean_interval
from dropac.runs.jobs import FINAL_EPISODES, Job
from dropac.runs.sinks import progress_bars
from dropac.runs.summary import denoising_in_words, draw_curve


def finish_runs(root: Path, jobs: list[Job], as_json: bool) -> None:
    folders, env = [job.folder for job in jobs], jobs[0].code.env
    say(f"Training {placement(jobs)}.")
    try:
        with progress_bars({job.folder.path.name: job.goal for job in jobs}) as show:
            summaries: list[Any] = finish_all(jobs, lambda index, record: show(folders[index].path.name, record))
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped. To go on from here: dropac resume {root}" + (f" --env {env}" if env else ""))
        raise
    for fault in (summary for summary in summaries if isinstance(summary, Exception)):
        raise fault
    if None in summaries:
        raise InputError(f"A training process was told to stop. To go on from there: dropac resume {root}")
    curve = folders[0].curve if len(folders) == 1 else root / "curve.png"
    if len(folders) > 1:
        draw_curve(folders, curve)
    result = {"out": str(root), "curve": str(curve)} | _overall(summaries) | {"runs": summaries}
    print_result(result, _in_words(result), as_json)


def _overall(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """One seed's interval is over its episodes; that of several is over the seeds."""
    if "mean" not in summaries[0]:
        return {"mean": None, "interval": None}
    means = [summary["mean"] for summary in summaries]
    return {"mean": fmean(means), "interval": mean_interval(means) or summaries[0]["interval"]}


def _in_words(result: dict[str, Any]) -> list[str | None]:
    lines: list[str | None] = []
    for run in result["runs"]:
        lines.append(f"Seed {run['seed']}: {run['steps']:,} steps in {run['seconds']:.0f} s. Policy: {run['policy']}")
        details = [_returns_in_words(run), denoising_in_words(run["unexplained"], run["eta"])]
        lines += [f"  {detail}" for detail in details if detail]
    if result["mean"] is not None:
        over = f"{len(result['runs'])} seeds" if len(result["runs"]) > 1 else f"{FINAL_EPISODES} episodes"
        lines.append(f"Final score over {over}: {with_interval(result['mean'], result['interval'])}")
    return [*lines, f"Learning curve: {result['curve']}"]


def _returns_in_words(run: dict[str, Any]) -> str | None:
    clean, observed = run["clean_return"], run["observed_return"]
    if "logged_mean" in run:
        return (
            f"Rough discounted value on held-out episodes: {number(run['observed_mean'])}, against a logged "
            f"{number(run['logged_mean'])}. For an interval and a verdict, run dropac ope."
        )
    if clean is None:
        return None
    both = number(clean) if clean == observed else f"{number(clean)} clean, {number(observed)} observed"
    return f"Training return in the last fifth: {both}."
