"""What a report says: its overview and cautions, and each section's words, figures and tables."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dropac.data.logs.cells import escape
from dropac.studies.report import statistics
from dropac.studies.report.figures import (
    Bar,
    Image,
    Line,
    Palette,
    Panel,
    bar_figure,
    line_figure,
    rendered,
    report_style,
)
from dropac.studies.report.groups import Group, Method, Results, grouped
from dropac.studies.report.runs import ESTIMATES, UNNAMED, NoiseSetting
from dropac.studies.report.statistics import BINS, Clock, mean

Cell = str | int | float | None

_MOST_METHODS = 20
_TIME_UNITS = (("hours", 3600), ("minutes", 60))
_SCORE_WORDS = {
    "evaluation": "The final score is the mean return of a run's deterministic evaluation after training.",
    "training": (
        "The final score is the mean return over the last fifth of a run's curve, for every run, because not all "
        "have a final evaluation, or not all the same one."
    ),
}


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def files(self) -> dict[str, bytes]:
        text = io.StringIO()
        rows = ([escape(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows)
        csv.writer(text).writerows([self.columns, *rows])
        return {f"{self.name}.csv": text.getvalue().encode(errors="replace")}


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    image: Image
    numbers: Table | None = None
    """What it shows, if the page has no table of that."""

    def files(self) -> dict[str, bytes]:
        images = {f"{self.name}.png": self.image.png, f"{self.name}.pdf": self.image.pdf}
        return images | (self.numbers.files() if self.numbers else {})


@dataclass(frozen=True)
class Section:
    heading: str
    parts: Sequence[str | Picture | Table]
    """Text is a paragraph."""

    @property
    def anchor(self) -> str:
        return _slug(self.heading.lower())

    def files(self) -> dict[str, bytes]:
        return {name: data for part in self.parts if not isinstance(part, str) for name, data in part.files().items()}


def overview(results: Results) -> str:
    """Returns the opening paragraph."""
    nouns = {"method": "method", "task": "task", "noise": "noise setting"}
    counts = [counted(len({getattr(group, name) for group in results.groups}), noun) for name, noun in nouns.items()]
    words = f"{counted(len(results.runs), 'run')}: {', '.join(counts)}."
    if results.scored_groups:
        words += f" {_SCORE_WORDS[results.score_kind]}"
    if results.shared_settings:
        words += f" Common to all dropac runs: {', '.join(results.shared_settings)}."
    return words


def cautions(results: Results) -> list[str]:
    """Returns what a reader must know before trusting the figures."""
    groups = results.groups
    found = []
    if unscored := len(results.unscored):
        found.append(f"No score is counted for {counted(unscored, 'run')}, listed under “Runs without a score”.")
    if not all(run.finished for run in results.runs):
        found.append(
            "Scores are those of the runs that finished. If a method's other runs diverged, it looks too good."
        )
    if single := sum(len(group.scored) == 1 for group in groups):
        found.append(f"There is one scored seed, and so no interval, in {single} of {counted(len(groups), 'group')}.")
    if any(detail.endswith(" steps") for group in groups for detail in group.method.details):
        found.append("Runs of one task differ in length. Those of an unusual length are labelled, and scored apart.")
    if any(run.manifest is None for run in results.runs):
        found.append(
            "Monitor files (SB3) record no settings, no noise and no planned length. Their paths say which are seeds "
            "of one method, and numbered files that were written together are one run. They are shown under no noise, "
            "and their returns are whatever the Monitor saw."
        )
    if any(run.task.startswith(UNNAMED) for run in results.runs):
        found.append("Runs that record no environment's id are shown as one task. Compare them only if they share it.")
    return found


def all_sections(results: Results) -> list[Section]:
    """Returns the sections that have content. Learning curves come first, so Figure N is for the Nth noise setting."""
    palette = Palette([group.method for group in results.groups], statistics.ranked(results.scored_groups))
    of_scores = [_against_noise, _interquartile_means, _improvements, _spread] if results.scored_groups else []
    with report_style():
        drawn = [section(results, palette) for section in (_against_steps, *of_scores, _against_time)]
    return [
        section
        for section in (*drawn, _held_out_estimates(results), _unscored_runs(results), _all_runs(results))
        if section.parts
    ]


def counted(count: int, noun: str) -> str:
    """Returns words such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _against_steps(results: Results, palette: Palette) -> Section:
    words = (
        f"The return of training episodes, without the added noise, averaged in {BINS} bins; for a run from a log, "
        "whose steps are updates, that of its evaluations. A line is the mean over seeds and its band is "
        "Student's 95% interval."
    )
    if not all(run.finished for run in results.runs):
        words += (
            " An unfinished run is a dotted line outside the mean. Where no seed has finished, "
            "the line goes as far as all of them came."
        )
    if not palette.complete:
        words += " The baseline and the best methods have colours, and the others are grey."
    return _curve_section("Learning curves", words, results, palette, "steps")


def _against_time(results: Results, palette: Palette) -> Section:
    words = (
        "The same returns against each run's own seconds of training, which include compiling, checkpoints and "
        "periodic evaluation, and no pause before a resume. Members of a population on a GPU share one clock: "
        "each shows the time of the whole population, not its share. A seed that ends early keeps its last value. "
        "Times compare only between runs on the same hardware under the same load."
    )
    return _curve_section("Against wall time", words, results, palette, "seconds")


def _curve_section(heading: str, words: str, results: Results, palette: Palette, clock: Clock) -> Section:
    by_noise = grouped(results.groups, lambda group: group.noise)
    pictures = [picture for groups in by_noise.values() if (picture := _curve_picture(groups, palette, clock))]
    return Section(heading, [words, *pictures] if pictures else [])


def _curve_picture(groups: Sequence[Group], palette: Palette, clock: Clock) -> Picture | None:
    curves = {group: curve for group in groups if (curve := statistics.group_curve(group, clock))}
    if not curves:
        return None
    noise = groups[0].noise
    unit, size = ("steps", 1) if clock == "steps" else _time_unit(max(curve.edges[-1] for curve in curves.values()))
    lines = [Line(group.task, group.method, curve.edges / size, curve.points) for group, curve in curves.items()]
    lines += [
        Line(group.task, group.method, curve.edges / size, curve.points, unfinished=True)
        for group in groups
        for curve in statistics.unfinished_curves(group, clock)
    ]
    rows = [
        (*_labels(group), float(edge), *point, curve.runs)
        for group, curve in curves.items()
        for edge, point in zip(curve.edges, curve.points, strict=True)
    ]
    name = f"{'steps' if clock == 'steps' else 'time'}-{_slug(str(noise))}"
    table = Table(name, ("task", "noise", "method", clock, "mean", "low", "high", "seeds"), rows)
    condition = f"reward noise {noise}" if noise.kind else "no reward noise"
    figure = line_figure(lines, palette, condition.capitalize(), unit, "return")
    seeds = _seed_counts([curve.runs for curve in curves.values()])
    return Picture(name, f"Return against {unit}, with {condition}; {seeds} a line.", rendered(figure), table)


def _against_noise(results: Results, palette: Palette) -> Section:
    clean = [group for group in results.scored_groups if not group.noise.kind]
    noisy = [group for group in results.scored_groups if group.noise.kind and np.isfinite(group.noise.level)]
    pictures = []
    for at_zero, members in grouped(noisy, lambda group: group.noise._replace(level=0.0)).items():
        groups = members if any(group.noise == at_zero for group in members) else clean + members
        series = grouped(groups, lambda group: (group.task, group.method))
        if any(len(levels) > 1 for levels in series.values()):
            pictures.append(_noise_picture(at_zero, series, palette))
    words = "The mean final score, with Student's 95% interval over seeds. Level 0 is no noise."
    return Section("Score against noise", [words, *pictures] if pictures else [])


def _noise_picture(noise: NoiseSetting, series: dict[tuple[str, Method], list[Group]], palette: Palette) -> Picture:
    lines = [
        Line(task, method, np.array([group.noise.level for group in groups]), [mean(group.scores) for group in groups])
        for (task, method), groups in series.items()
    ]
    rows = [
        (group.task, str(group.method), group.noise.level, *mean(group.scores), len(group.scored))
        for groups in series.values()
        for group in groups
    ]
    kind = noise.with_level("LEVEL") if noise.arguments else noise.kind
    name = f"noise-{_slug(kind.lower())}"
    table = Table(name, ("task", "method", "level", "mean", "low", "high", "seeds"), rows)
    figure = line_figure(lines, palette, f"Reward noise {kind}", "noise level", "final score", at_levels=True)
    return Picture(name, f"Final score against the level of {kind} noise.", rendered(figure), table)


def _interquartile_means(results: Results, palette: Palette) -> Section:
    groups = results.scored_groups
    found = list(statistics.aggregates(groups))
    words = (
        "The mean of the middle half of a method's runs on all tasks. Each task's scores are first put on one scale, "
        "the same for every noise: 1 is the highest median of any method, and 0 is the median first return of a run, "
        "or the lowest median of a method if that is lower. The 95% interval comes from a bootstrap that redraws "
        "seeds within each task, widened to Student's where that is wider."
    )
    if not all(row.estimate for row in found):
        words += " A method that lacks a task of the others has no value."
    shown, selection = _methods_to_draw(groups)
    bars = [(row.noise, Bar(str(row.method), row.method, row.estimate)) for row in found if row.estimate]
    figure = bar_figure([_panels_by_noise(bars, shown)], palette, "IQM of normalised score", same_scale=True)
    picture = Picture("iqm", f"Interquartile mean, with its 95% interval.{selection}", rendered(figure))
    rows = [
        (str(row.noise), str(row.method), *(row.estimate or (None,) * 3), row.runs, "; ".join(row.tasks))
        for row in found
    ]
    table = Table("iqm", ("noise", "method", "iqm", "low", "high", "runs", "tasks"), rows)
    scales = [(task, *scale) for task, scale in statistics.scales(groups).items()]
    return Section(
        "Interquartile mean", [words, picture, table, Table("normalisation", ("task", "zero", "one"), scales)]
    )


def _improvements(results: Results, palette: Palette) -> Section:
    heading = "Probability of improvement"
    found = list(statistics.improvements(results.scored_groups))
    words = (
        "The chance that a run of the method ends above a run of the baseline, averaged over the tasks that both "
        "have. An interval that holds 0.5 leaves open which is better. The baseline is the same method with the td "
        "target, or else the algorithm's simplest. The 95% intervals are score intervals for the Mann–Whitney "
        "statistic, with no correction for the number of comparisons."
    )
    rows = [(str(row.noise), str(row.method), str(row.baseline), *row.estimate, "; ".join(row.tasks)) for row in found]
    table = Table("improvement", ("noise", "method", "baseline", "probability", "low", "high", "tasks"), rows)
    shown, selection = _methods_to_draw(results.scored_groups)
    bars = [(row.noise, Bar(f"{row.method} > {row.baseline}", row.method, row.estimate)) for row in found]
    if not (panels := _panels_by_noise(bars, shown)):
        return Section(heading, [words, table] if found else [])
    figure = bar_figure([panels], palette, "probability", same_scale=True, reference=0.5)
    picture = Picture("improvement", f"{heading}, with its 95% interval.{selection}", rendered(figure))
    return Section(heading, [words, picture, table])


def _spread(results: Results, palette: Palette) -> Section:
    shown, selection = _methods_to_draw(results.scored_groups)
    groups = [group for group in results.scored_groups if group.method in shown]
    tasks = sorted({group.task for group in groups})
    panels = [
        [Panel(f"{task}, {noise}", [_bar_of_seeds(group) for group in members if group.task == task]) for task in tasks]
        for noise, members in grouped(groups, lambda group: group.noise).items()
    ]
    figure = bar_figure(panels, palette, "final score", same_scale=False)
    caption = f"Each seed's final score as a dot, with their mean and Student's 95% interval.{selection}"
    columns = ("task", "noise", "method", "steps", "seeds", "unscored", "mean", "low", "high", "std", "min", "max")
    table = Table("scores", columns, [_score_row(group) for group in results.groups])
    return Section("Spread over seeds", [Picture("spread", caption, rendered(figure)), table])


def _held_out_estimates(results: Results) -> Section:
    runs = [(group, run) for group in results.groups for run in group.runs if run.estimates]
    names = [name for name in ESTIMATES if any(name in run.estimates for _, run in runs)]
    rows = [
        (group.task, str(group.noise), str(group.method), run.seed, *map(run.estimates.get, names))
        for group, run in runs
    ]
    words = (
        "These runs had no environment. Each figure is a rough discounted value on the log's held-out episodes. The "
        "policy's comes from its own critics, which may overrate it, so it is no score. To compare the policies, give "
        "their folders to dropac ope."
    )
    table = Table("estimates", ("Log", "Noise", "Method", "Seed", *map(ESTIMATES.__getitem__, names)), rows)
    return Section("Estimates from the log", [words, table] if rows else [])


def _unscored_runs(results: Results) -> Section:
    rows = [(str(path), reason) for path, reason in results.unscored]
    return Section("Runs without a score", [Table("unscored", ("run", "reason"), rows)] if rows else [])


def _all_runs(results: Results) -> Section:
    rows = []
    for group in results.groups:
        for run in group.runs:
            seed = run.seed if run.manifest else None
            seconds = float(run.seconds[-1]) if run.seconds is not None and len(run.seconds) else None
            rows.append((*_labels(group), seed, run.reached, seconds, group.scored.get(run), str(run.path)))
    columns = ("task", "noise", "method", "seed", "steps", "seconds", "score", "run")
    return Section("All runs", [Table("runs", columns, rows)])


def _methods_to_draw(groups: Sequence[Group]) -> tuple[set[Method], str]:
    """Returns the methods that a figure has room for, and a sentence if those are not all."""
    methods = statistics.ranked(groups)
    if len(methods) <= _MOST_METHODS:
        return set(methods), ""
    baseline = min(methods, key=lambda method: method.order)
    shown = list(dict.fromkeys([baseline, *methods]))[:_MOST_METHODS]
    return set(shown), f" It shows the baseline and the best {len(shown) - 1}; the table has all {len(methods)}."


def _panels_by_noise(bars: Sequence[tuple[NoiseSetting, Bar]], shown: set[Method]) -> list[Panel]:
    by_noise = grouped(((noise, bar) for noise, bar in bars if bar.method in shown), lambda pair: pair[0])
    return [Panel(str(noise), [bar for _, bar in pairs]) for noise, pairs in by_noise.items()]


def _bar_of_seeds(group: Group) -> Bar:
    return Bar(str(group.method), group.method, mean(group.scores), group.scores.tolist())


def _labels(group: Group) -> tuple[str, str, str]:
    return group.task, str(group.noise), str(group.method)


def _score_row(group: Group) -> list[Cell]:
    scores = group.scores
    row: list[Cell] = [
        *_labels(group),
        max(run.length for run in group.runs),
        len(scores),
        len(group.runs) - len(scores),
    ]
    if not len(scores):
        return row + [None] * 6
    deviation = float(scores.std(ddof=1)) if len(scores) > 1 else None
    return [*row, *mean(scores), deviation, float(scores.min()), float(scores.max())]


def _time_unit(longest: float) -> tuple[str, int]:
    return next(((unit, size) for unit, size in _TIME_UNITS if longest >= 3 * size), ("seconds", 1))


def _seed_counts(counts: Sequence[int]) -> str:
    most = counted(max(counts), "seed")
    return most if min(counts) == max(counts) else f"{min(counts)} to {most}"


def _slug(words: str) -> str:
    return re.sub(r"[: ]", "-", words)
