"""Reads the text files of a run folder."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from dropac.errors import InputError
from dropac.runs.folder import Manifest, RunFolder
from dropac.studies.report.runs import UNNAMED, Noise, Run


def read_folder(path: Path) -> Run:
    try:
        return _run(RunFolder(path))
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"The run in {path} is damaged ({error!r}). Use another copy of it.") from error


def spelled(value: Any) -> str:
    """A setting's value, as it is written in a label."""
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def _run(folder: RunFolder) -> Run:
    manifest, clock = folder.manifest(), _clock(folder)
    summary = json.loads(folder.summary.read_text()) if folder.summary.exists() else {}
    # A run that is being extended still holds the summary of its earlier end.
    finished = summary.get("steps", -1) >= manifest.steps
    evaluation = summary.get("mean") if finished else None
    points = _points(folder, manifest, {} if evaluation is None else {summary["steps"]: evaluation})
    steps, returns = np.array(points, float).reshape(-1, 2).T
    if not np.isfinite([*returns, evaluation or 0.0]).all():
        raise ValueError("a return is not a finite number")
    reached = summary["steps"] if finished else int(max([*steps[-1:], *clock], default=0))
    clock |= {reached: summary["seconds"]} if finished and "seconds" in summary else {}
    return Run(
        path=folder.path,
        task=_task(manifest),
        noise=Noise.parse(manifest.config.noise),
        source=manifest,
        seed=manifest.config.seed,
        length=max(manifest.steps, reached),
        reached=reached,
        finished=finished,
        steps=steps,
        returns=returns,
        seconds=np.asarray(np.interp(steps, [0, *clock], [0, *clock.values()])) if clock else None,
        evaluation=evaluation,
    )


def _task(manifest: Manifest) -> str:
    name = manifest.env or (manifest.eval_env if manifest.from_log else None) or UNNAMED
    # As JSON, so that the text "1" and the number 1 stay two tasks.
    kwargs = [
        f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else spelled(value)}"
        for key, value in sorted(manifest.config.env_kwargs.items())
    ]
    return f"{name} ({', '.join(kwargs)})" if kwargs else name


def _points(folder: RunFolder, manifest: Manifest, final: dict[int, float]) -> list[tuple[int, float]]:
    def series(kind: str, name: str) -> list[tuple[int, float]]:
        records = folder.records(kind) if folder.metrics.exists() else []
        return [(record["step"], record[name]) for record in records if name in record]

    if manifest.from_log:
        return sorted((dict(series("eval", "mean")) | final).items())
    return series("episode", "clean_return")


def _clock(folder: RunFolder) -> dict[int, float]:
    """The seconds of training by step."""
    text = folder.timing.read_text() if folder.timing.exists() else ""
    # What follows the last line end is the half line of a killed run.
    return {record["step"]: record["seconds"] for record in map(json.loads, text.split("\n")[:-1])}
