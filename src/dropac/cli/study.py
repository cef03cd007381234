"""`dropac study` and `dropac report`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from dropac.cli.options import Switch
from dropac.cli.output import print_result, say, table
from dropac.errors import InputError, TrainingError, fault_in_words
from dropac.settings import Device

if TYPE_CHECKING:
    from dropac.executors.executor import Executor
    from dropac.runs.jobs import Outcome
    from dropac.studies import study as study_file
    from dropac.studies.plan import Plan, Run

_Described = dict[str, Any]
"""A study or a run, as `--json` prints it."""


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
    device: Device | None = None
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
        plans = self._plans(self._read_studies())
        pending = [run for plan in plans for run in plan.runs if run.state != "finished"]

        from dropac.studies.execute import estimate_seconds, open_executor

        with open_executor(pending, self.ray) if pending else nullcontext() as executor:
            seconds = estimate_seconds(pending, executor) if executor else 0
            result = {"place": executor and executor.description, "estimated_seconds": round(seconds)}
            words = [*map(_plan_in_words, plans), _work_in_words(pending, executor, seconds)]
            if self.plan:
                print_result(result | {"studies": [_describe_study(plan, {}) for plan in plans]}, words, self.json)
                return
            say("\n".join(words))
            outcomes = _train(pending, executor) if executor else {}
        self._conclude(result, [_describe_study(plan, outcomes) for plan in plans], len(pending))

    def _read_studies(self) -> "list[study_file.Study]":
        from dropac.studies import study as study_file

        if not self.studies:
            raise InputError("Name a study: dropac study quick, or dropac study FILE.toml")
        flags = {"steps": self.steps, "seeds": self.seeds and list(self.seeds), "device": self.device}
        overrides = study_file.read_assignments([pair for pairs in self.set for pair in pairs])
        overrides |= {name: value for name, value in flags.items() if value is not None}
        return [study_file.Study.read(source, overrides) for source in self.studies]

    def _plans(self, studies: "Sequence[study_file.Study]") -> "list[Plan]":
        from dropac.studies.plan import Plan, Tasks, path_part, shard_of

        if self.out is None:
            folders = [Path(study.out or Path("runs", path_part(study.name))) for study in studies]
        else:
            folders = [self.out if len(studies) == 1 else self.out / path_part(study.name) for study in studies]
        for folder, uses in Counter(folders).items():
            if uses > 1:
                raise InputError(f"Two of these studies would share {folder}. Rename one, or run them apart.")
        tasks = Tasks()
        plans = [Plan.of(study, folder, tasks) for study, folder in zip(studies, folders, strict=True)]
        return plans if self.shard is None else shard_of(plans, self.shard)

    def _conclude(self, result: _Described, studies: list[_Described], attempted: int) -> None:
        """Writes the reports and prints the result. Raises afterwards if any run failed."""
        failed = [run for study in studies for run in study["runs"] if run["state"] == "failed"]
        for run in failed:
            say(f"Failed: {run['path']}: {run['error']}")
        for study in [] if self.shard else studies:
            study["report"] = _write_report(study)
        words = [line for study in studies for line in _result_in_words(study)]
        if self.shard:
            words.append("For the report, once every shard is done, give the command again without --shard.")
        print_result(result | {"studies": studies}, words, self.json)
        if failed:
            raise TrainingError(f"{len(failed)} of {attempted} runs failed. The same command tries them again.")


@dataclass(frozen=True)
class Report:
    """Compare runs on one HTML page, with its figures as PNG and PDF and its tables as CSV."""

    folders: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="DIR [DIR ...]")]
    """Folders that hold, at any depth, dropac's runs or Stable-Baselines3's monitor files."""
    out: Path = Path("report")
    """The folder to write. An earlier report in it is replaced, and other files are left alone."""
    title: str | None = None
    """The page's heading. Unless set, the folders' names."""
    json: Switch = False
    """Print the result as one JSON object."""

    def run(self, arguments: list[str]) -> None:
        from dropac.studies.report import make_report

        title = self.title or ", ".join(dict.fromkeys(folder.resolve().name for folder in self.folders))
        report = make_report(self.folders, self.out, title)
        result = {
            "page": str(report.page),
            "files": [str(file) for file in report.files],
            "runs": len(report.results.runs),
            "score": report.results.score_kind,
            "unscored": [{"run": str(path), "reason": reason} for path, reason in report.results.unscored],
            "cautions": report.cautions,
        }
        print_result(result, [report.overview, *report.cautions, f"Report: {report.page}"], self.json)


def _train(runs: "list[Run]", executor: "Executor") -> "dict[Path, Outcome]":
    from dropac.studies.execute import execute

    try:
        return {run.job.folder.path: outcome for run, outcome in zip(runs, execute(runs, executor), strict=True)}
    except (KeyboardInterrupt, SystemExit):
        say("Stopped. The same command goes on from here.")
        raise


def _write_report(study: _Described) -> str | None:
    from dropac.studies.report import write_report

    if not any(run["state"] == "finished" for run in study["runs"]):
        return None
    # Failed runs are included, so that the report can warn that their method looks too good.
    return str(write_report([run["path"] for run in study["runs"]], Path(study["out"], "report"), study["title"]))


def _describe_study(plan: "Plan", outcomes: "dict[Path, Outcome]") -> _Described:
    study = plan.study
    described = {"name": study.name, "title": study.title, "out": str(plan.out), "steps": study.steps}
    return described | {"report": None, "runs": [_describe_run(run, outcomes) for run in plan.runs]}


def _describe_run(run: "Run", outcomes: "dict[Path, Outcome]") -> _Described:
    path = run.job.folder.path
    described = {"path": str(path), "env": run.manifest.env, "seed": run.manifest.config.seed}
    described |= {"data": run.task.data.name} if run.task.data else {}
    outcome = outcomes.get(path, run.summary)
    if isinstance(outcome, dict):
        return described | {"state": "finished", "steps": outcome["steps"], "mean": outcome.get("mean")}
    if path in outcomes:
        return described | {"state": "failed", "error": fault_in_words(outcome)}
    return described | {"state": run.state, "steps": run.steps_done}


def _plan_in_words(plan: "Plan") -> str:
    from dropac.studies.plan import label_of

    study = plan.study
    axes: dict[str, Any] = {name: [study.settings[name]] for name in ("env", "data") if name in study.settings}
    axes |= study.grid | ({"variant": study.variants} if study.variants else {}) | {"seeds": study.seeds}
    rows = [(f"  {name}", ", ".join(dict.fromkeys(map(label_of, values)))) for name, values in axes.items()]
    states = Counter(run.state for run in plan.runs)
    lines = [
        f"{study.title}: {len(plan.runs):,} run{'s' * (len(plan.runs) != 1)} of {study.steps:,} steps, in {plan.out}",
        table(rows, numbers_from=None),
        f"  {states['finished']:,} finished, {states['started']:,} to resume, {states['new']:,} to start.",
    ]
    logs = {(data.name, data.checksum): data for run in plan.runs if (data := run.task.data)}
    for data in logs.values():
        lines += [f"  Note on {data.name}: {note}" for note in data.log.notes]
        if data.log.terminated.all():
            lines.append(f"  Note on {data.name}: It is a one-step log, on which dropac train --data learns better.")
    if longer := [run for run in plan.runs if run.steps_done > study.steps + run.manifest.config.n_envs]:
        lines.append(f"  {len(longer):,} have already gone past {study.steps:,} steps, and are not shortened.")
    return "\n".join(lines)


def _work_in_words(pending: "Sequence[Run]", executor: "Executor | None", seconds: float) -> str:
    from dropac.studies.execute import duration_in_words

    if executor is None:
        return "Nothing is left to train."
    steps = sum(run.steps_left for run in pending)
    return f"{steps:,} steps to train {executor.description}. A rough estimate: {duration_in_words(seconds)}."


def _result_in_words(study: _Described) -> Iterator[str]:
    finished = sum(run["state"] == "finished" for run in study["runs"])
    yield f"{study['title']}: {finished} of {len(study['runs'])} runs are finished, in {study['out']}"
    if study["report"]:
        yield f"Report: {study['report']}"
