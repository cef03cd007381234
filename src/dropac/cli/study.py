"""`dropac study`."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from dropac.cli.options import Switch
from dropac.cli.output import print_result, say
from dropac.cli.study_words import plan_in_words, result_in_words
from dropac.errors import InputError, TrainingError, fault_in_words
from dropac.studies import study as files
from dropac.studies.naming import safe
from dropac.studies.spelling import read_assignments

if TYPE_CHECKING:
    from dropac.executors.executor import Executor
    from dropac.studies.plan import Plan, Run


@dataclass(frozen=True)
class Study:
    """Run a grid of experiments and write its report. The same command again goes on where it stopped."""

    studies: tyro.conf.Positional[Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME|FILE.toml")]]
    """Your own files, or built-in studies: quick, paper, noise, equations, corruption."""
    out: Path | None = None
    """The study's folder; unless set, runs/NAME. Several studies get a folder each in it."""
    steps: int | None = None
    """Steps in each run, in place of the study's. A larger number later extends the runs."""
    seeds: Annotated[tuple[int, ...] | None, tyro.conf.arg(aliases=["--seed"], metavar="INT [INT ...]")] = None
    """In place of the study's seeds."""
    set: Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=VALUE")] = field(
        default_factory=list
    )
    """Change or narrow the study, as in: --set env=Hopper-v5,Walker2d-v5 hidden=128,128"""
    device: Literal["auto", "cpu", "cuda"] | None = None
    """Where the updates run."""
    plan: Switch = False
    """Print the plan and stop."""
    shard: Annotated[str | None, tyro.conf.arg(metavar="I/N")] = None
    """Do only the I-th of N equal shares, and write no report. I counts from 0 or from 1."""
    ray: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None
    """Run on a Ray cluster: HOST:PORT, ray://HOST:PORT, auto for the one running here, or local to start one."""
    json: Switch = False
    """Print the result as one JSON object."""

    def run(self, arguments: list[str]) -> None:
        plans = self._plans()
        pending = [run for plan in plans for run in plan.runs if run.state != "finished"]

        from dropac.studies.execute import estimate_seconds, open_executor

        with open_executor(pending, self.ray) if pending else nullcontext() as executor:
            place = executor and executor.description
            seconds = estimate_seconds(pending, executor) if executor else 0
            result = {"place": place, "estimated_seconds": round(seconds)}
            if self.plan:
                studies = [_described(plan, {}) for plan in plans]
                print_result(result | {"studies": studies}, plan_in_words(plans, place, seconds), self.json)
                return
            say("\n".join(plan_in_words(plans, place, seconds)))
            outcomes = _outcomes(pending, executor) if executor else {}
        studies = [_described(plan, outcomes) for plan in plans]
        failed = [run for study in studies for run in study["runs"] if run["state"] == "failed"]
        for run in failed:
            say(f"Failed: {run['path']}: {run['error']}")
        for study in [] if self.shard else studies:
            study["report"] = _report(study)
        print_result(result | {"studies": studies}, result_in_words(studies, bool(self.shard)), self.json)
        if failed:
            raise TrainingError(f"{len(failed)} of {len(pending)} runs failed. The same command tries them again.")

    def _plans(self) -> "list[Plan]":
        flags = {"steps": self.steps, "seeds": self.seeds and list(self.seeds), "device": self.device}
        overrides = read_assignments([pair for pairs in self.set for pair in pairs])
        overrides |= {name: value for name, value in flags.items() if value is not None}
        studies = [files.Study.read(source, overrides) for source in self.studies]
        folders = [self._folder(study) for study in studies]
        if not studies:
            raise InputError("Name a study: dropac study quick, or dropac study FILE.toml")
        for folder in (folder for folder, uses in Counter(folders).items() if uses > 1):
            raise InputError(f"Two of these studies would share {folder}. Rename one, or run them apart.")

        from dropac.studies.plan import Plan, Shard
        from dropac.studies.tasks import Tasks

        shard, tasks = Shard.read("1/1" if self.shard is None else self.shard), Tasks()
        return shard.of([Plan.of(study, folder, tasks) for study, folder in zip(studies, folders, strict=True)])

    def _folder(self, study: files.Study) -> Path:
        if self.out is None:
            return Path(study.out or Path("runs", safe(study.name)))
        return self.out if len(self.studies) == 1 else self.out / safe(study.name)


def _outcomes(runs: "list[Run]", executor: "Executor") -> dict[Path, Any]:
    from dropac.studies.execute import execute

    try:
        return {run.job.folder.path: outcome for run, outcome in zip(runs, execute(runs, executor), strict=True)}
    except (KeyboardInterrupt, SystemExit):
        say("Stopped. The same command goes on from here.")
        raise


def _described(plan: "Plan", outcomes: dict[Path, Any]) -> dict[str, Any]:
    study = plan.study
    described = {"name": study.name, "title": study.title, "out": str(plan.out), "steps": study.steps}
    return described | {"report": None, "runs": [_run_described(run, outcomes) for run in plan.runs]}


def _run_described(run: "Run", outcomes: dict[Path, Any]) -> dict[str, Any]:
    path = run.job.folder.path
    described = {"path": str(path), "env": run.manifest.env, "seed": run.manifest.config.seed}
    outcome = outcomes.get(path, run.summary)
    if isinstance(outcome, dict):
        return described | {"state": "finished", "steps": outcome["steps"], "mean": outcome.get("mean")}
    if path in outcomes:
        return described | {"state": "failed", "error": fault_in_words(outcome)}
    return described | {"state": run.state, "steps": run.steps_done}


def _report(study: dict[str, Any]) -> str | None:
    from dropac.studies.report import write_report

    if not any(run["state"] == "finished" for run in study["runs"]):
        return None
    # Failed runs too: the report says that the others then flatter their method.
    return str(write_report([Path(run["path"]) for run in study["runs"]], Path(study["out"], "report"), study["title"]))
