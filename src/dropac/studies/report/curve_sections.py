"""The sections whose figures are lines: learning curves, and the score against the level of noise."""

import re
from collections.abc import Sequence

import numpy as np

from dropac.studies.report.content import Picture, Section, Table
from dropac.studies.report.curves import BINS, Clock, group_curve, stray_curves
from dropac.studies.report.drawing import Palette, rendered
from dropac.studies.report.estimates import mean
from dropac.studies.report.figures import Line, line_figure
from dropac.studies.report.groups import Group, Results
from dropac.studies.report.methods import grouped
from dropac.studies.report.runs import Noise

_TIME_UNITS = (("hours", 3600), ("minutes", 60))


def against_steps(results: Results, palette: Palette) -> Section:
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


def against_time(results: Results, palette: Palette) -> Section:
    words = (
        "The same returns against each run's own seconds of training, which include compiling, checkpoints and "
        "periodic evaluation, and no pause before a resume. Members of a population on a GPU share one clock: "
        "each shows the time of the whole population, not its share. A seed that ends early keeps its last value. "
        "Times compare only between runs on the same hardware under the same load."
    )
    return _curve_section("Against wall time", words, results, palette, "seconds")


def against_noise(results: Results, palette: Palette) -> Section:
    clean = [group for group in results.scored_groups if not group.noise.kind]
    noisy = [group for group in results.scored_groups if group.noise.kind]
    pictures = []
    for kind, members in grouped(noisy, lambda group: group.noise._replace(level=0.0)).items():
        groups = members if any(group.noise == kind for group in members) else clean + members
        series = grouped(groups, lambda group: (group.task, group.method)).values()
        if any(len(levels) > 1 for levels in series):
            pictures.append(_noise_picture(kind, list(series), palette))
    words = "The mean final score, with Student's 95% interval over seeds. Level 0 is no noise."
    return Section("Score against noise", [words, *pictures] if pictures else [])


def _curve_section(heading: str, words: str, results: Results, palette: Palette, clock: Clock) -> Section:
    by_noise = grouped(results.groups, lambda group: group.noise)
    pictures = [picture for groups in by_noise.values() if (picture := _curve_picture(groups, palette, clock))]
    return Section(heading, [words, *pictures] if pictures else [])


def _curve_picture(groups: Sequence[Group], palette: Palette, clock: Clock) -> Picture | None:
    curves = {group: curve for group in groups if (curve := group_curve(group, clock))}
    if not curves:
        return None
    noise = groups[0].noise
    unit, size = ("steps", 1) if clock == "steps" else _time_unit(max(curve.at[-1] for curve in curves.values()))
    lines = [Line(group.task, group.method, curve.at / size, curve.points) for group, curve in curves.items()]
    lines += [
        Line(group.task, group.method, curve.at / size, curve.points, stray=True)
        for group in groups
        for curve in stray_curves(group, clock)
    ]
    rows = [
        (group.task, str(noise), str(group.method), float(at), *point, curve.runs)
        for group, curve in curves.items()
        for at, point in zip(curve.at, curve.points, strict=True)
    ]
    name = f"{'steps' if clock == 'steps' else 'time'}-{_slug(str(noise))}"
    table = Table(name, ("task", "noise", "method", clock, "mean", "low", "high", "seeds"), rows)
    condition = f"reward noise {noise}" if noise.kind else "no reward noise"
    figure = line_figure(lines, palette, condition[0].upper() + condition[1:], (unit, "return"))
    seeds = _seed_counts([curve.runs for curve in curves.values()])
    return Picture(name, f"Return against {unit}, with {condition}; {seeds} a line.", *rendered(figure), table)


def _noise_picture(kind: Noise, series: Sequence[Sequence[Group]], palette: Palette) -> Picture:
    lines = [
        Line(
            levels[0].task,
            levels[0].method,
            np.array([group.noise.level for group in levels]),
            [mean(group.scores) for group in levels],
        )
        for levels in series
    ]
    rows = [
        (group.task, str(group.method), group.noise.level, *mean(group.scores), len(group.scored))
        for levels in series
        for group in levels
    ]
    words = kind.spelled("LEVEL") if kind.arguments else kind.kind
    name = f"noise-{_slug(words.lower())}"
    table = Table(name, ("task", "method", "level", "mean", "low", "high", "seeds"), rows)
    figure = line_figure(lines, palette, f"Reward noise {words}", ("noise level", "final score"), at_levels=True)
    return Picture(name, f"Final score against the level of {words} noise.", *rendered(figure), table)


def _time_unit(longest: float) -> tuple[str, int]:
    return next(((unit, size) for unit, size in _TIME_UNITS if longest >= 3 * size), ("seconds", 1))


def _seed_counts(counts: Sequence[int]) -> str:
    fewest, most = min(counts), max(counts)
    return "1 seed" if most == 1 else f"{most} seeds" if fewest == most else f"{fewest} to {most} seeds"


def _slug(words: str) -> str:
    return re.sub(r"[: ]", "-", words)
