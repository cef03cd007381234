"""Run folders and monitor files with known contents, for the tests of reports."""

import csv
import json
from dataclasses import replace

import numpy as np

from dropac.config import Config
from dropac.runs.folder import Manifest, RunFolder
from dropac.studies.report.groups import group_runs
from dropac.studies.report.runs import find_runs


def write_run(
    out,
    seed=0,
    *,
    score=1.0,
    returns=None,
    env="Task-v0",
    steps=1000,
    stop=None,
    manifest=None,
    defaults=None,
    **options,
):
    """A run whose episodes rise evenly to `score`, at 100 steps a second. With `stop`, it ends there unfinished.

    `defaults` are values that the run had without being given them.
    """
    manifest = manifest or {}
    config = Config.from_options(options | {"seed": seed}, from_log=manifest.get("from_log", False))
    config = replace(config, **defaults or {})
    folder = RunFolder(out / f"seed-{seed}")
    folder.path.mkdir(parents=True)
    fields = vars(Manifest(config, env, steps, **manifest)) | config.to_tree() | {"format_version": 1, "versions": {}}
    del fields["config"]
    (folder.path / "config.json").write_text(json.dumps(fields))
    returns = np.linspace(0, score or 1, 10) if returns is None else returns
    ends = [steps * (at + 1) // len(returns) for at in range(len(returns))]
    kept = [(end, float(value)) for end, value in zip(ends, returns, strict=True) if stop is None or end <= stop]
    episodes = [{"kind": "episode", "step": end, "observed_return": -99.0, "clean_return": r} for end, r in kept]
    write_lines(folder.metrics, episodes)
    write_lines(folder.timing, [{"step": end, "seconds": end / 100} for end, _ in kept])
    if stop is None:
        summary = {"seed": seed, "steps": steps, "seconds": steps / 100} | ({} if score is None else {"mean": score})
        folder.summary.write_text(json.dumps(summary))
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_monitor(path, returns, env="Task-v0", start=1000.0, length=100):
    """As Stable-Baselines3 writes it, mixed line ends included. An episode takes a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = "".join(f"{float(value)},{length},{at + 1.0}\r\n" for at, value in enumerate(returns))
    path.write_bytes(f"#{json.dumps({'t_start': start, 'env_id': env})}\nr,l,t\r\n{rows}".encode())
    return path


def results_of(*paths):
    return group_runs(*find_runs(paths))


def scores_by_label(*paths):
    return {str(group.method): group.scores.tolist() for group in results_of(*paths).groups}


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
