"""The sections that compare final scores."""

from collections.abc import Sequence

from dropac.studies.report.comparisons import aggregates, improvements, ranked, scales
from dropac.studies.report.content import Cell, Picture, Section, Table
from dropac.studies.report.drawing import Palette, rendered
from dropac.studies.report.estimates import mean
from dropac.studies.report.figures import Mark, Panel, mark_figure
from dropac.studies.report.groups import Group, Results
from dropac.studies.report.methods import Method, grouped
from dropac.studies.report.runs import Noise

_MOST_METHODS = 20


def interquartile_means(results: Results, palette: Palette) -> Section:
    groups = results.scored_groups
    found, (shown, selection) = list(aggregates(groups)), _shown(groups)
    marks = [(row.noise, Mark(str(row.method), row.method, row.estimate)) for row in found if row.estimate]
    figure = mark_figure(_by_noise(marks, shown), palette, "IQM of normalised score", same_scale=True)
    words = (
        "The mean of the middle half of a method's runs on all tasks. Each task's scores are first put on one scale, "
        "the same for every noise: 1 is the highest median of any method, and 0 is the median first return of a run, "
        "or the lowest median of a method if that is lower. The 95% interval comes from a bootstrap that redraws "
        "seeds within each task, widened to Student's where that is wider."
    )
    if not all(row.estimate for row in found):
        words += " A method that lacks a task of the others has no value."
    rows = [
        (str(row.noise), str(row.method), *(row.estimate or (None,) * 3), row.runs, "; ".join(row.tasks))
        for row in found
    ]
    parts: list[str | Picture | Table] = [
        words,
        Picture("iqm", f"Interquartile mean, with its 95% interval.{selection}", *rendered(figure)),
        Table("iqm", ("noise", "method", "iqm", "low", "high", "runs", "tasks"), rows),
        Table("normalisation", ("task", "zero", "one"), [(task, *scale) for task, scale in scales(groups).items()]),
    ]
    return Section("Interquartile mean", parts)


def probabilities(results: Results, palette: Palette) -> Section:
    heading, found = "Probability of improvement", list(improvements(results.scored_groups))
    if not found:
        return Section(heading, [])
    shown, selection = _shown(results.scored_groups)
    marks = [(row.noise, Mark(f"{row.method} > {row.baseline}", row.method, row.estimate)) for row in found]
    words = (
        "The chance that a run of the method ends above a run of the baseline, averaged over the tasks that both "
        "have. An interval that holds 0.5 leaves open which is better. The baseline is the same method with the td "
        "target, or else the algorithm's plainest. The 95% intervals are score intervals for the Mann–Whitney "
        "statistic, with no correction for the number of comparisons."
    )
    rows = [(str(row.noise), str(row.method), str(row.baseline), *row.estimate, "; ".join(row.tasks)) for row in found]
    table = Table("improvement", ("noise", "method", "baseline", "probability", "low", "high", "tasks"), rows)
    if not (panels := _by_noise(marks, shown))[0]:
        return Section(heading, [words, table])
    figure = mark_figure(panels, palette, "probability", same_scale=True, reference=0.5)
    caption = f"Probability of improvement, with its 95% interval.{selection}"
    return Section(heading, [words, Picture("improvement", caption, *rendered(figure)), table])


def spread(results: Results, palette: Palette) -> Section:
    shown, selection = _shown(results.scored_groups)
    groups = [group for group in results.scored_groups if group.method in shown]
    tasks = sorted({group.task for group in groups})
    panels = [
        [Panel(f"{task}, {noise}", [_seed_mark(group) for group in members if group.task == task]) for task in tasks]
        for noise, members in grouped(groups, lambda group: group.noise).items()
    ]
    figure = mark_figure(panels, palette, "final score", same_scale=False)
    caption = f"Each seed's final score as a dot, with their mean and Student's 95% interval.{selection}"
    columns = ("task", "noise", "method", "steps", "seeds", "unscored", "mean", "low", "high", "std", "min", "max")
    table = Table("scores", columns, [_score_row(group) for group in results.groups])
    return Section("Spread over seeds", [Picture("spread", caption, *rendered(figure)), table])


def _shown(groups: Sequence[Group]) -> tuple[set[Method], str]:
    """The methods that a figure has room for, and a sentence if those are not all."""
    methods = ranked(groups)
    if len(methods) <= _MOST_METHODS:
        return set(methods), ""
    plainest = min(methods, key=lambda method: method.order)
    shown = list(dict.fromkeys([plainest, *methods]))[:_MOST_METHODS]
    return set(shown), f" It shows the baseline and the best {len(shown) - 1}; the table has all {len(methods)}."


def _by_noise(marks: Sequence[tuple[Noise, Mark]], shown: set[Method]) -> list[list[Panel]]:
    by_noise = grouped((pair for pair in marks if pair[1].method in shown), lambda pair: pair[0])
    return [[Panel(str(noise), [mark for _, mark in pairs]) for noise, pairs in by_noise.items()]]


def _seed_mark(group: Group) -> Mark:
    return Mark(str(group.method), group.method, mean(group.scores), group.scores.tolist())


def _score_row(group: Group) -> list[Cell]:
    scores = group.scores
    row: list[Cell] = [group.task, str(group.noise), str(group.method), max(run.length for run in group.runs)]
    row += [len(scores), len(group.runs) - len(scores)]
    if not len(scores):
        return row + [None] * 6
    deviation = float(scores.std(ddof=1)) if len(scores) > 1 else None
    return [*row, *mean(scores), deviation, float(scores.min()), float(scores.max())]
