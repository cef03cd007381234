"""Finds the rows that several files share, and the episodes that go on from one file to the next."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.cells import Indices, Mask, Numbers
from dropac.data.logs.fingerprints import Hashes, cell_hashes
from dropac.data.logs.table import Table
from dropac.errors import InputError

_ROWS_BEYOND_CHANCE = 32
"""So many equal rows in a run show an overlap, even in a log whose single rows often repeat."""
_MOSTLY = 0.9


class Merged(NamedTuple):
    """The rows to keep, in the log's order, each with the index of the episode or run of rows that it belongs to."""

    order: Indices
    codes: Indices
    ids: NDArray[Any] | None = None


def row_hashes(table: Table, names: Iterable[str], rows: Indices | slice = slice(None)) -> Hashes:
    """Returns a hash of these columns in each row, whichever format stored it."""
    hashes = [cell_hashes(table[name].sample(rows)) for name in names]
    return np.sum(hashes, axis=0, dtype=np.uint64)


def merge_rows(table: Table, hashes: Hashes, times: Numbers | None) -> Merged:
    """Merges files that have no episode ids: by their times, or else where one begins with rows of another."""
    assert table.files is not None
    if times is not None:
        order = np.lexsort((hashes, times))
        is_repeat = _same_as_next(order, times, hashes) & ~_same_as_next(order, table.files)
        return _noted(table, Merged(order[~is_repeat], np.zeros((~is_repeat).sum(), np.int64)))
    starts = np.searchsorted(table.files, np.arange(len(table.file_names) + 1))
    rows_are_distinct = not _same_as_next(np.lexsort((hashes, table.files)), table.files, hashes).any()
    roots = np.arange(len(table.file_names))
    offsets = np.zeros(len(roots), np.int64)
    for file in np.flatnonzero(np.diff(starts)).tolist():
        for row in _matches_of_head(hashes, table.files, starts, file, rows_are_distinct):
            other = table.files[row]
            if roots[other] != file and (row > starts[other] or other < file):
                moved = roots == file
                offsets[moved] += offsets[other] + row - starts[other]
                roots[moved] = roots[other]
                break
    codes = roots[table.files]
    positions = np.arange(len(codes)) + (offsets - starts[:-1])[table.files]
    order = np.lexsort((positions, codes))
    order = order[~_same_as_next(order, codes, positions)]
    return _noted(table, Merged(order, codes[order]))


def _matches_of_head(hashes: Hashes, files: Indices, starts: Indices, file: int, rows_are_distinct: bool) -> list[int]:
    """Returns the rows of other files from which on they equal this file, until one of the two ends."""
    own = hashes[starts[file] : starts[file + 1]]
    rows = np.flatnonzero(hashes == own[0])
    lengths = np.minimum(starts[files[rows] + 1] - rows, len(own))
    is_open = (files[rows] != file) & (rows_are_distinct | (lengths >= _ROWS_BEYOND_CHANCE))
    rows, lengths = rows[is_open], lengths[is_open]
    for step in range(1, _ROWS_BEYOND_CHANCE):
        at = np.minimum(step, lengths - 1)
        is_open = hashes[rows + at] == own[at]
        rows, lengths = rows[is_open], lengths[is_open]
    # Where the head fits one file in several places, its rows are too alike to show anything.
    is_alone = np.bincount(files[rows])[files[rows]] == 1
    pairs = zip(rows[is_alone].tolist(), lengths[is_alone], strict=True)
    # The later export may have corrected a few rows.
    return [row for row, length in pairs if (hashes[row : row + length] == own[:length]).mean() > _MOSTLY]


class Steps(NamedTuple):
    """What the rows say about their places in their episodes."""

    times: Numbers | None
    counts_steps: bool
    ended: Mask | None
    """The rows with an end flag, or None if the log has no flags."""


def merge_episodes(table: Table, ids: NDArray[Any], codes: Indices, hashes: Hashes, steps: Steps) -> Merged:
    """Merges files that have episode ids. One id in two files is one episode only where the rows show that it is."""
    assert table.files is not None
    fragments = np.unique(table.files * len(ids) + codes, return_inverse=True)[1]
    positions = _ranks(fragments).astype(float) if steps.times is None else steps.times.copy()
    is_repeat, overlapping = _repeated_rows(table, codes, positions, hashes)
    order = np.lexsort((positions, fragments))
    order = order[~is_repeat[order]]
    starts = np.flatnonzero(np.diff(fragments[order], prepend=-1))
    firsts, lasts = order[starts], order[np.append(starts[1:], len(order)) - 1]
    heads, unclear = _heads(table.files, codes, positions, firsts, lasts, steps, overlapping)
    lengths = np.diff(starts, append=len(order))
    depths = np.repeat(heads[1], lengths)
    head_rows = firsts[np.repeat(heads[0], lengths)]
    episodes = np.unique(head_rows)
    shared = len(episodes) - len(np.unique(codes[episodes]))
    keys = table.files[head_rows] * len(ids) * bool(shared) + codes[head_rows]
    _, examples, merged = np.unique(keys, return_index=True, return_inverse=True)
    episodes = head_rows[examples]
    merged_ids = ids[codes[episodes]]
    if shared:
        names = [table.file_names[file] for file in table.files[episodes]]
        merged_ids = np.array([f"{each} in {name}" for each, name in zip(merged_ids, names, strict=True)], object)
        table.notes.add(f"Episodes that have the id of one in another file, and are kept apart from it: {shared:,}.")
    if unclear:
        table.notes.add(
            f"Episodes that may go on from another file, in which their id has no end flag: {unclear:,}. "
            "Add a step column, or give each episode an id of its own and all its rows in one file.",
            doubt=True,
        )
    final = np.lexsort((depths, merged))
    return _noted(table, Merged(order[final], merged[final], merged_ids))


def _repeated_rows(
    table: Table, codes: Indices, positions: Numbers, hashes: Hashes
) -> tuple[Mask, set[tuple[int, int]]]:
    """Returns the rows that a later file has too, and the pairs of files that overlap.

    In a small task, some rows of unrelated files agree by chance. Two files overlap if all their shared steps agree.
    """
    files = table.files
    assert files is not None
    order = np.lexsort((positions, codes))
    keys = np.empty(len(order), np.int64)
    keys[order] = np.cumsum(~np.roll(_same_as_next(order, codes, positions), 1))
    order = np.lexsort((hashes, keys))
    equal = np.flatnonzero(_same_as_next(order, keys, hashes) & ~_same_as_next(order, files))
    starts = np.searchsorted(files, np.arange(len(table.file_names) + 1))
    is_repeat = np.zeros(len(order), bool)
    overlapping = set()
    for pair in np.unique(np.stack([files[order[equal]], files[order[equal + 1]]], 1), axis=0).tolist():
        one, other = (keys[starts[file] : starts[file + 1]] for file in pair)
        _, *places = np.intersect1d(one, other, return_indices=True)
        earlier, later = (starts[file] + found for file, found in zip(pair, places, strict=True))
        agree = hashes[earlier] == hashes[later]
        if agree.all():
            is_repeat[earlier] = True
            overlapping |= {(pair[0], pair[1]), (pair[1], pair[0])}
        elif agree.mean() > _MOSTLY:
            first, second = (table.place(int(rows[agree.argmin()])) for rows in (earlier, later))
            raise InputError(
                f"{first} and r{second[1:]} are the same step of one episode, but differ, though these files agree "
                "elsewhere. Correct one of the rows, or leave out one of the files."
            )
    return is_repeat, overlapping


def _heads(
    files: Indices,
    codes: Indices,
    positions: Numbers,
    firsts: Indices,
    lasts: Indices,
    steps: Steps,
    overlapping: set[tuple[int, int]],
) -> tuple[Indices, int]:
    """Links the fragments, which are the rows of one id in one file, each given by its first and its last row.

    Returns [2, fragments]: the fragment with which each one's episode begins, and how many come before it there.
    Also returns how many links cannot be told.
    """
    heads = np.stack([np.arange(len(firsts)), np.zeros(len(firsts), np.int64)])
    repeated = np.flatnonzero(np.bincount(codes[firsts])[codes[firsts]] > 1)
    open_ends: dict[Any, list[int]] = defaultdict(list)
    is_counted = steps.counts_steps or steps.times is None
    unclear = 0
    for fragment in repeated[np.argsort(positions[firsts[repeated]], kind="stable")].tolist():
        first, last = firsts[fragment], lasts[fragment]
        before = open_ends[codes[first], positions[first] if is_counted else None]
        before_in_time = [each for each in before if positions[lasts[each]] < positions[first]]
        other = min(before_in_time, key=lambda each: (files[first] - files[lasts[each]]) % len(files), default=None)
        is_sure = is_counted or steps.ended is not None
        if steps.times is None and other is None and fragment and lasts[fragment - 1] == first - 1:
            # With no steps to go by, only a file's first rows can go on from the last rows of the file before.
            is_open = codes[first - 1] == codes[first] and (steps.ended is None or not steps.ended[first - 1])
            other, is_sure = fragment - 1 if is_open else None, steps.ended is not None
        if other is not None and (is_sure or (files[first], files[lasts[other]]) in overlapping):
            heads[:, fragment] = heads[0, other], heads[1, other] + 1
            before[:] = [each for each in before if each != other]
        elif other is not None:
            unclear += 1
        if steps.ended is None or not steps.ended[last]:
            ends = open_ends[codes[last], positions[last] + 1 if is_counted else None]
            ends[:] = [*ends, fragment] if is_counted else [fragment]
    return heads, unclear


def _ranks(groups: Indices) -> Indices:
    """Returns each row's place among the rows of its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _same_as_next(order: Indices, *columns: NDArray[Any]) -> Mask:
    same: Sequence[Mask] = [column[order[:-1]] == column[order[1:]] for column in columns]
    return np.append(np.all(same, axis=0), False)


def _noted(table: Table, merged: Merged) -> Merged:
    assert table.files is not None
    if repeats := len(table.files) - len(merged.order):
        table.notes.add(f"Rows that are in more than one file, and count once: {repeats:,}.")
    return merged
