"""Takes each seed's run to its end, and prints what they came to."""

import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from dropac.cli.output import number, print_result, results_only, say, show_warnings_plainly, with_interval
from dropac.envs.source import stored_id
from dropac.errors import InputError
from dropac.maths.intervals import mean_interval
from dropac.maths.streams import Purpose, derived_seed
from dropac.runs.folder import RunFolder
from dropac.runs.parallel import Report, run_jobs
from dropac.runs.session import Code, Session
from dropac.runs.sinks import progress_bars
from dropac.runs.summary import denoising_in_words, draw_curve, summarise
from dropac.training.records import Record

_FINAL_EPISODES = 10
_REPORT_SECONDS = 0.2


def finish_runs(
    root: Path,
    folders: list[RunFolder],
    code: Code,
    changes: dict[str, Any],
    steps: int | None,
    as_json: bool,
) -> None:
    goals = {folder.path.name: steps or folder.manifest().steps for folder in folders}
    jobs = [partial(_finish, folder, code, changes, goals[folder.path.name]) for folder in folders]
    summaries: list[Any] = [None]
    try:
        with progress_bars(goals) as show:
            if len(jobs) == 1:
                summaries = [jobs[0](lambda message: show(*message) or True)]
            else:
                summaries = run_jobs(jobs, lambda message: show(*message))
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped. To go on from here: dropac resume {root}" + (f" --env {code.env}" if code.env else ""))
        raise
    if None in summaries:
        raise InputError(f"A training process was told to stop. To go on from there: dropac resume {root}")
    curve = folders[0].curve if len(folders) == 1 else root / "curve.png"
    if len(folders) > 1:
        draw_curve(folders, curve)
    result = {"out": str(root), "curve": str(curve)} | _overall(summaries) | {"runs": summaries}
    print_result(result, _in_words(result), as_json)


@results_only()
def _finish(folder: RunFolder, code: Code, changes: dict[str, Any], goal: int, report: Report) -> Any:
    """The run's summary, or None if it was stopped short."""
    show_warnings_plainly()
    session = Session.resumed(folder, code, {name: value for name, value in changes.items() if name != "online"})
    loop, reported_at, latest = session.loop, 0.0, {"kind": "start"}

    def watch(records: list[Record]) -> bool:
        nonlocal reported_at, latest
        latest = next((record for record in records if record["kind"] == "episode"), latest)
        if time.monotonic() < reported_at + _REPORT_SECONDS and loop.steps < goal:
            return True
        reported_at = time.monotonic()
        return report((folder.path.name, latest | {"step": loop.steps}))

    try:
        if goal < min(loop.steps, session.goal):
            raise InputError(f"--steps is the new total, and {folder.path} is at step {loop.steps:,}. Give more.")
        if changes.get("online") and loop.offline:
            if goal <= loop.steps:
                raise InputError(f"--online needs --steps, with a new total above {loop.steps:,}.")
            session.goal = goal
            session.switch_to(session.code.env or stored_id(None))
        session.run(goal, [watch])
        if loop.steps < goal:
            return None
        if not loop.blocks:
            first = loop.engine.block_updates + (0 if loop.offline_steps else session.config.learning_starts)
            say(
                f"warning: This policy is untrained: the first update comes at about step {first:,}. Give more --steps."
            )
        seed = derived_seed(session.config.seed, Purpose.EVALUATION)
        evaluation = session.envs.evaluate(loop.policy(), _FINAL_EPISODES, seed)
        if evaluation is None and session.validation and loop.offline:
            evaluation = session.validation.score(loop.policy())
        return summarise(session, evaluation) | {"policy": str(folder.policy)}
    finally:
        session.close()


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
        over = f"{len(result['runs'])} seeds" if len(result["runs"]) > 1 else f"{_FINAL_EPISODES} episodes"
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
