"""The order of a report's sections, and those that account for its runs."""

from dropac.studies.report.comparisons import ranked
from dropac.studies.report.content import Section, Table
from dropac.studies.report.curve_sections import against_noise, against_steps, against_time
from dropac.studies.report.drawing import Palette, report_style
from dropac.studies.report.groups import Results
from dropac.studies.report.runs import UNNAMED
from dropac.studies.report.score_sections import interquartile_means, probabilities, spread

_SCORE_WORDS = {
    "evaluation": "The final score is the mean return of a run's deterministic evaluation after training.",
    "training": (
        "The final score is the mean return over the last fifth of a run's curve, for every run, because not all "
        "have a final evaluation, or not all the same one."
    ),
}


def all_sections(results: Results) -> list[Section]:
    """The learning curves come first, so that Figure N is that of the Nth noise setting."""
    palette = Palette([group.method for group in results.groups], ranked(results.scored_groups))
    on_scores = [against_noise, interquartile_means, probabilities, spread] if results.scored_groups else []
    with report_style():
        drawn = [section(results, palette) for section in (against_steps, *on_scores, against_time)]
    return [section for section in (*drawn, _omissions(results), _runs(results)) if section.parts]


def overview(results: Results) -> str:
    groups = results.groups
    counts = [
        _counted(len({getattr(group, name) for group in groups}), noun)
        for name, noun in (("method", "method"), ("task", "task"), ("noise", "noise setting"))
    ]
    words = f"{_counted(len(results.runs), 'run')}: {', '.join(counts)}."
    if results.scored_groups:
        words += f" {_SCORE_WORDS[results.score_kind]}"
    if results.shared_settings:
        words += f" Common to all dropac runs: {', '.join(results.shared_settings)}."
    return words


def cautions(results: Results) -> list[str]:
    """What a reader must know before trusting the figures."""
    groups, runs = results.groups, results.runs
    unscored, single = len(results.omissions), sum(len(group.scored) == 1 for group in groups)
    found = {
        f"No score is counted for {_counted(unscored, 'run')}, listed under “Runs without a score”.": unscored,
        "Scores are those of the runs that finished. If a method's other runs diverged, its score flatters it.": any(
            not run.finished for run in runs
        ),
        f"There is a single scored seed, and so no interval, in {single} of {_counted(len(groups), 'group')}.": single,
        "Runs of one task differ in length. Those of an unusual length are labelled with it, and scored apart at their "
        "own end.": any(detail.endswith(" steps") for group in groups for detail in group.method.details),
        "Monitor files (SB3) record no settings, no noise and no planned length. Their paths say which are seeds of "
        "one method, and numbered files that were written together are one run. They are shown under no noise, and "
        "their returns are whatever the Monitor saw.": any(run.manifest is None for run in runs),
        "Runs that record no environment's id are shown as one task. Compare them only if they share it.": any(
            run.task.startswith(UNNAMED) for run in runs
        ),
    }
    return [words for words, applies in found.items() if applies]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _omissions(results: Results) -> Section:
    rows = [(str(path), reason) for path, reason in results.omissions]
    return Section("Runs without a score", [Table("unscored", ("run", "reason"), rows)] if rows else [])


def _runs(results: Results) -> Section:
    rows = [
        (
            *(group.task, str(group.noise), str(group.method), run.seed if run.manifest else None, run.reached),
            float(run.seconds[-1]) if run.seconds is not None and len(run.seconds) else None,
            *(group.scored.get(run), str(run.path)),
        )
        for group in results.groups
        for run in group.runs
    ]
    columns = ("task", "noise", "method", "seed", "steps", "seconds", "score", "run")
    return Section("All runs", [Table("runs", columns, rows)])
