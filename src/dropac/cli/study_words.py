"""A study's plan and its outcome, in words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dropac.studies.naming import in_words

if TYPE_CHECKING:
    from dropac.studies.plan import Plan


def plan_in_words(plans: "Sequence[Plan]", place: str | None, seconds: float) -> list[str]:
    from dropac.studies.execute import duration_in_words

    lines = [line for plan in plans for line in _one_plan(plan)]
    if place is None:
        return [*lines, "Nothing is left to train."]
    steps = sum(run.steps_left for plan in plans for run in plan.runs)
    return [*lines, f"{steps:,} steps to train {place}. A rough estimate: {duration_in_words(seconds)}."]


def result_in_words(studies: Sequence[dict[str, Any]], sharded: bool) -> list[str]:
    lines = []
    for study in studies:
        finished = sum(run["state"] == "finished" for run in study["runs"])
        lines.append(f"{study['title']}: {finished} of {len(study['runs'])} runs are finished, in {study['out']}")
        lines += [f"Report: {study['report']}"] if study["report"] else []
    return lines + ["For the report, once every shard is done, give the command again without --shard."] * sharded


def _one_plan(plan: "Plan") -> Iterator[str]:
    study, states = plan.study, Counter(run.state for run in plan.runs)
    axes: dict[str, Any] = {"env": [study.settings["env"]]} if "env" in study.settings else {}
    axes |= study.grid | ({"variant": study.variants} if study.variants else {}) | {"seeds": study.seeds}
    yield f"{study.title}: {len(plan.runs):,} runs of {study.steps:,} steps, in {plan.out}"
    for name, values in axes.items():
        yield f"  {name:<{max(map(len, axes))}}  {', '.join(dict.fromkeys(map(in_words, values)))}"
    yield f"  {states['finished']:,} finished, {states['started']:,} to resume, {states['new']:,} to start."
    if longer := [run for run in plan.runs if run.steps_done > study.steps + run.manifest.config.n_envs]:
        yield f"  {len(longer):,} have already gone past {study.steps:,} steps, and are not cut back."
