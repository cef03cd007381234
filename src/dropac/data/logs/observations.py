"""Reads a table's observation columns as numbers, dates and categories, and finds each row's next observation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import Cells, Indices, Mask, Numbers, all_whole, unescape
from dropac.data.logs.episodes import Episodes
from dropac.data.logs.options import ReadOptions, listed
from dropac.data.logs.roles import Roles
from dropac.data.logs.table import MAX_CATEGORIES, Notes, Table, check_size
from dropac.data.logs.times import time_columns
from dropac.errors import InputError
from dropac.inference.dates import DATE_PARTS, date_numbers
from dropac.inference.fields import Column, label_key

Values = NDArray[np.floating]

_FEWEST_ROWS_OF_AN_INDEX = 20
_GROUPS = 256
_SHARE_OF_AN_ID = 0.9
"""A column of very many texts is one of ids if it has this many for each row."""
_SAMPLE_ROWS = 10_000
_FEWEST_ROWS_OF_A_COPY = 10
"""A column is taken for a copy of the reward only if the reward is not its median in so many rows."""


@dataclass(frozen=True)
class Observations:
    """A log's observations, in its order of rows. A category is its index, and a missing number is NaN."""

    columns: tuple[Column, ...]
    current: Values
    following: Values
    has_next: Mask


def read_observations(table: Table, roles: Roles, episodes: Episodes, options: ReadOptions) -> Observations:
    reader = _Reader(table, roles, options, episodes)
    columns, current, stated = reader.read()
    _note_columns(columns, roles, table.notes)
    has_next = episodes.has_next_row
    following = current.take(np.arange(len(current)) + has_next, axis=0) if has_next.any() else current
    if stated is not None:
        given = reader.states_next[episodes.order]
        _check_continuity(table, episodes, current, stated, np.flatnonzero(given & has_next))
        following = np.where(given[:, None], stated, following)
        current = current.astype(following.dtype, copy=False)
        has_next |= given
    return Observations(columns, current, following, has_next)


def types_are_meant(table: Table, roles: Roles) -> bool:
    """Returns whether digits that are stored as text are labels. Every CSV file stores all its numbers as text."""
    return not table[roles.outcome].is_stored_as_text


class _Reader:
    """Reads each observation column together with the column of its next values, which must be of the same kind."""

    def __init__(self, table: Table, roles: Roles, options: ReadOptions, episodes: Episodes) -> None:
        self._table = table
        self._roles = roles
        self._options = options
        self._order = episodes.order
        self._is_one_step = len(episodes.ids) == len(episodes.order) and not episodes.recording
        self._is_recording = episodes.recording is not None
        self._types_are_meant = types_are_meant(table, roles)
        self.states_next = np.zeros(table.length(roles.outcome), bool)
        """The table's rows that state a next observation. In such a row, an empty next cell is a gap."""
        for name in roles.next_observations.values():
            if not self.states_next.all():
                self.states_next |= ~np.isnan(table[name].numbers_or_gaps)

    def read(self) -> tuple[tuple[Column, ...], Values, Values | None]:
        """Returns the columns, their values, and the next values if the table has columns for them."""
        found = [each for feature in self._roles.observations for each in self._columns(feature)]
        found = self._without_outcomes(found)
        if not found:
            raise InputError(
                "Every column that --obs chooses only tells the rows apart, or repeats the reward. Name the "
                "observations in full."
            )
        columns = tuple(column for column, _ in found)
        check_size(1, sum(max(column.n_groups, 1) for column in columns))
        current, *stated = (np.stack(values, axis=1) for values in zip(*(pair for _, pair in found), strict=True))
        return columns, current, stated[0] if stated else None

    def _without_outcomes(self, found: list[tuple[Column, list[Values]]]) -> list[tuple[Column, list[Values]]]:
        """Refuses or leaves out copies of a one-step log's reward. In longer episodes, a state may well set it."""
        if not self._is_one_step:
            return found
        rows = slice(None, None, len(self._order) // _SAMPLE_ROWS + 1)
        outcomes = self._table[self._roles.outcome].sample(self._order[rows]).amounts
        return [each for each in found if not _is_a_copy(each[1][0][rows], outcomes) or self._keeps_copy(each[0])]

    def _keeps_copy(self, column: Column) -> bool:
        name = self._roles.observations[column.source]
        fault = f"Column {name!r} is the outcome {self._roles.outcome!r} again, which was not known before the action"
        if self._is_swept_up(name):
            self._table.notes.add(f"{fault}, so it is no observation.")
            return False
        if self._options.obs:
            raise InputError(f"{fault}. Leave it out of --obs.")
        self._table.notes.add(f"{fault}. Leave it out with --obs.", doubt=True)
        return True

    def _columns(self, feature: str) -> Iterator[tuple[Column, list[Values]]]:
        """Yields the columns that one of the table's gives, each with its values and any next values."""
        name = self._roles.observations[feature]
        if name == self._roles.outcome:
            raise InputError(
                f"Column {name!r} is the outcome, which was not known before the action. Leave it out of --obs."
            )
        cells = self._table[name]
        both = (
            [cells, self._table[self._roles.next_observations[feature]]] if self._roles.next_observations else [cells]
        )
        for each in both:
            if each.short_row is not None:
                raise each.error(each.short_row, "Its list is shorter than in other rows. Write null for a gap.")
        is_declared = name in self._roles.categorical or name in self._table.declared.categories
        if self._is_swept_up(name) and (reason := _why_no_observation(cells, self._is_recording)):
            self._table.notes.add(f"Column {name!r} {reason}, so it is no observation. To keep it, name it in --obs.")
        elif not is_declared and cells.holds_dates():
            yield from self._dates(feature, both)
        elif is_declared or cells.holds_words() or cells.holds_codes(self._types_are_meant):
            yield from self._categories(feature, both)
        else:
            numbers = [each.finite_numbers(may_be_empty=True, may_say_missing=True) for each in both]
            column = Column(feature, has_gaps=self._has_gaps(numbers), typical=_median(numbers[0]))
            yield column, self._ordered(numbers, precise=any(map(_needs_float64, numbers)))

    def _dates(self, feature: str, both: list[Cells]) -> Iterator[tuple[Column, list[Values]]]:
        order = both[0].date_order(self._options.dates)
        dates = [each.dates(each.date_order(order)) for each in both]
        for part in DATE_PARTS:
            numbers = [date_numbers(each, part) for each in dates]
            column = Column(
                feature if part == "day" else f"{feature}:{part}",
                has_gaps=self._has_gaps(numbers),
                date_part=part,
                typical=_median(numbers[0]),
                span=(float(np.nanmin(numbers)), float(np.nanmax(numbers))),
                date_order=order,
            )
            yield column, self._ordered(numbers, precise=not all_whole(np.nan_to_num(numbers)))

    def _categories(self, feature: str, both: list[Cells]) -> Iterator[tuple[Column, list[Values]]]:
        cells = both[0]
        labels = set(_labels(cells))
        for following in both[1:]:
            labels.update(unescape(following.text.labels[i]) for i in np.unique(following.text.codes[self.states_next]))
        declared = self._table.declared.categories.get(cells.name, [])
        is_vouched_for = declared or cells.name in self._roles.categorical
        if len(labels) > max(MAX_CATEGORIES, _SHARE_OF_AN_ID * len(cells.values)) and not is_vouched_for:
            self._leave_out_ids(cells.name, len(labels))
            return
        categories = tuple(declared if labels <= set(declared) else sorted(labels))
        column = Column(feature, categories)
        indices = [each.text.map(lambda label: column.index_of(unescape(label))) for each in both]
        groups = _groups(np.bincount(indices[0], minlength=len(categories)))
        yield replace(column, groups=groups), self._ordered(indices, precise=len(categories) > 2**24)

    def _leave_out_ids(self, name: str, count: int) -> None:
        if not self._is_swept_up(name):
            raise InputError(
                f"Column {name!r} has {count:,} different texts, nearly one for each row, as ids or names have. Leave "
                f"it out with --obs, or save amounts as numbers. If they are categories, give --categorical {name}."
            )
        self._table.notes.add(f"Column {name!r} has another text in nearly every row, so it is no observation.")

    def _is_swept_up(self, name: str) -> bool:
        return name in self._roles.swept_up and len(self._roles.observations) > 1

    def _has_gaps(self, numbers: list[Numbers]) -> bool:
        return bool(np.isnan(numbers[0]).any() or any(np.isnan(each[self.states_next]).any() for each in numbers[1:]))

    def _ordered(self, numbers: list[Numbers], precise: bool) -> list[Values]:
        kind: type[np.floating] = np.float64 if precise else np.float32
        return [each.astype(kind, copy=False)[self._order] for each in numbers]


def _note_columns(columns: tuple[Column, ...], roles: Roles, notes: Notes) -> None:
    own = [column for column in columns if column.source == column.name]
    if swept_up := [column.name for column in own if column.name in roles.swept_up]:
        notes.add(
            f"Observations that a pattern chose: {listed(swept_up)}. Leave out any that was not known before the "
            "action, such as another outcome."
        )
    kinds = {
        "Columns read as categories": [each.name for each in own if each.categories is not None],
        f"Columns whose categories a policy reads in about {_GROUPS} groups": [
            each.name for each in own if each.groups
        ],
        "Columns read as dates": [each.name for each in own if each.date_part],
        "Columns with gaps, which count as information": [each.name for each in own if _has_empty_cells(each)],
    }
    for kind, names in kinds.items():
        if names:
            notes.add(f"{kind}: {listed(names)}.")


def _labels(cells: Cells) -> list[str]:
    """Among a few categories, two spellings of one are refused. Among very many, nobody could correct them all."""
    if len(cells.text.labels) <= MAX_CATEGORIES:
        return cells.categories(may_be_empty=True).labels
    return list({label_key(label): label for label in cells.sorted_text(may_be_empty=True).labels}.values())


def _has_empty_cells(column: Column) -> bool:
    return column.has_gaps or "" in (column.categories or ())


def _why_no_observation(cells: Cells, is_recording: bool) -> str | None:
    if cells.is_blank():
        return "is empty"
    if is_recording and time_columns([cells]):
        return "holds times"
    numbers = cells.numbers_or_gaps
    is_index = len(numbers) >= _FEWEST_ROWS_OF_AN_INDEX and all_whole(numbers) and np.ptp(numbers) == len(numbers) - 1
    return "counts the rows" if is_index and (np.diff(np.sort(numbers)) == 1).all() else None


def _is_a_copy(values: Values, outcomes: Numbers) -> bool:
    """Returns whether the values are the outcomes in other units, apart from rounding and gaps."""
    known = ~np.isnan(values) & ~np.isnan(outcomes)
    if known.sum() < len(values) / 2 or np.ptp(values[known]) == 0:
        return False
    own = values[known].astype(float) - values[known].mean(dtype=float)
    theirs = outcomes[known] - outcomes[known].mean()
    error = np.abs(theirs - own * (own @ theirs) / (own @ own)).max()
    if error > 0.01 * theirs.std():
        return False
    # One wild row in both would make any two columns seem alike, were the error measured by the variance alone.
    distances = np.abs(theirs - np.median(theirs))
    distances = distances[distances > 0]
    return len(distances) >= _FEWEST_ROWS_OF_A_COPY and bool(error <= 0.01 * np.median(distances))


def _median(numbers: Numbers) -> float:
    """Returns the middle one of a sample of the numbers that are there, or 0 if there are none."""
    sample = numbers[:: len(numbers) // _SAMPLE_ROWS + 1]
    sample = np.sort(numbers[~np.isnan(numbers)] if np.isnan(sample).any() else sample)
    return float(sample[len(sample) // 2]) if len(sample) else 0.0


def _groups(counts: Indices) -> tuple[int, ...] | None:
    """Returns the group of each of very many sorted categories, given how many rows each has.

    Neighbours share a group, because codes that begin alike, such as postcodes, often mean something alike. Groups
    have about equally many rows, and a category that would fill one has it to itself.
    """
    if len(counts) <= MAX_CATEGORIES:
        return None
    share = counts.sum() / _GROUPS
    bins = (np.cumsum(counts) - counts) // share
    is_first = (np.diff(bins, prepend=-1) > 0) | (counts >= share)
    return tuple((np.cumsum(is_first) - 1).tolist())


def _needs_float64(numbers: Numbers) -> bool:
    """Returns whether float32 would merge whole numbers, or move a number by a noticeable share of the range."""
    low = np.fmin.reduce(numbers)
    high = np.fmax.reduce(numbers)
    tolerated = min(1e-5 * (high - low), 0.5)
    if not 0 < tolerated < np.finfo(np.float32).eps * max(-low, high):
        return False
    return bool(np.nanmax(np.abs(numbers - numbers.astype(np.float32))) > tolerated)


def _check_continuity(table: Table, episodes: Episodes, current: Values, stated: Values, rows: Indices) -> None:
    """Rows out of order and ends without a flag show as next observations from which no row continues."""
    breaks = rows[_differ(stated[rows], current[rows + 1])]
    if not breaks.size:
        return
    if len(breaks) > max(len(rows) / 2, 2) and _differ(stated[breaks + 1], current[breaks]).mean() < 0.1:
        raise InputError(
            "The rows are in reverse order: each row's next observation is in the row before it. Put the oldest "
            "row first, or name the column that orders them, as in --column order=time."
        )
    table.notes.add(
        f"Rows whose next observation is not the observation of the step after: {breaks.size:,}. "
        f"{table.place(int(episodes.order[breaks[0]]))} is the first. Check the order of the rows and the end flags. "
        "If those are right, give --column next_obs=.",
        doubt=episodes.are_common(breaks),
    )


def _differ(first: Values, second: Values) -> Mask:
    """Returns which rows differ by more than rounding explains."""
    differ = (first != second).any(axis=1)
    differ[differ] = ~np.isclose(first[differ], second[differ], rtol=1e-4, atol=1e-6, equal_nan=True).all(axis=1)
    return differ
