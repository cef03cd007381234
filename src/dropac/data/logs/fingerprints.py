"""The fingerprints by which a policy remembers the episodes that it was trained or selected on.

Saved policies hold these hashes, so a change to them makes those policies forget their training data.

Equal contents are not proof. In a small task, a fresh log repeats old episodes by chance, and leaving those out
would bias a value. So episodes count as seen only where chance cannot explain the match. Rewards do not count,
because they arrive late, and because users score a policy on a second outcome.

A table that was rounded or edited has other fingerprints. Its episodes are found by their outlines, which are hashes
of coarser numbers, each without some of the columns.

A later export of a recording may be cut into other pieces. So the first and last row of each piece are remembered too,
with their times, and any piece that shares a row with an old one counts as seen.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from dropac.inference.fields import LogSchema, label_key

if TYPE_CHECKING:
    from dropac.data.logs.cells import Cells
    from dropac.data.logs.log import Log

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Places = NDArray[np.intp]

NOT_FOUND = -1

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_TOLERATED_LEAK = 0.02
_OUTLINES = 6
_BINS_A_SPREAD = (1, 4, 16, 64, 256, 1024, 4096)
_ROWS_FOR_A_SPREAD = 10_000
_LONGEST_CYCLE = 12
_AMBIGUOUS = (
    "The log holds episodes that a policy was trained on, but it cannot be told which they are, so the policy may "
    "look better than it is. Keep the episodes' cells, and their ids or order, as they were in training."
)


class Outlines(TypedDict):
    """Hashes of each episode's last row that most rounding, and any change to one column, leave in part as they are."""

    spreads: NDArray[np.float64]
    """Of the reward, each observation column, and each continuous action."""
    bins: NDArray[np.int64]
    """For each outline, the number of bins in a spread."""
    hashes: NDArray[np.uint32]
    """[outlines, episodes]."""
    rewards: NDArray[np.uint8]
    """A hash of the reward's widest bin."""


class Pieces(TypedDict):
    """The episodes of a recording."""

    firsts: Hashes
    lasts: Hashes
    lengths: NDArray[np.int64]


class Fingerprints(TypedDict):
    """Some episodes of a source log. Each array has one entry an episode, or one in all for a sum."""

    schema: dict[str, object]
    ids: Hashes
    source_size: int
    contents: Hashes
    """Fingerprints with the rewards."""
    source_sum: Hashes
    decisions: NotRequired[Hashes]
    """Fingerprints without the rewards. Format 3 has none."""
    source_decisions_sum: NotRequired[Hashes]
    outlines: NotRequired[Outlines]
    pieces: NotRequired[Pieces]


class Seen(NamedTuple):
    episodes: Mask
    doubts: list[str]
    edited: Places
    """Where an episode is known only by its outlines: its place among the stored ones. Elsewhere, `NOT_FOUND`."""


def remember(log: "Log", source: "Log | None" = None) -> Fingerprints:
    """Returns the fingerprints of the episodes of `log`. `source` is the whole log, if they are a part of one."""
    source = log if source is None else source
    contents = episode_fingerprints(log)
    decisions = episode_fingerprints(log, with_rewards=False)
    all_contents = contents if source is log else episode_fingerprints(source)
    all_decisions = decisions if source is log else episode_fingerprints(source, with_rewards=False)
    stored: Fingerprints = {
        "schema": log.schema.to_json(),
        "ids": _ids(log),
        "source_size": source.n_episodes,
        "contents": contents,
        "source_sum": all_contents.sum(dtype=np.uint64, keepdims=True),
        "decisions": decisions,
        "source_decisions_sum": all_decisions.sum(dtype=np.uint64, keepdims=True),
        "outlines": _LastRows(log).outlines(),
    }
    if log.times is not None:
        rows = _timed_hashes(log, log.times)
        stored["pieces"] = {"firsts": rows[log.starts[:-1]], "lasts": rows[log.starts[1:] - 1], "lengths": log.lengths}
    return stored


def seen_episodes(log: "Log", seen_before: Sequence[Fingerprints], *, are_scored: bool = False) -> Seen:
    """Returns the episodes that one policy's fingerprints cover. `are_scored` says that they will not be left out."""
    seen = np.zeros(log.n_episodes, bool)
    edited = np.full(log.n_episodes, NOT_FOUND)
    certain = True
    missed = 0
    for stored in seen_before:
        # The log keeps its own labels, which are hashed by name, so that an action new to the policy is no error.
        schema = replace(LogSchema.from_json(stored["schema"]), action_labels=log.schema.action_labels)
        matched = log.matched_to(schema)
        if "pieces" in stored and log.times is not None:
            overlapping, has_all = _overlapping_pieces(matched, log.times, stored["pieces"])
            if has_all:
                seen |= overlapping
                continue
        else:
            overlapping = np.zeros(log.n_episodes, bool)
        found, is_certain = _find(matched, stored, seen)
        found |= overlapping
        seen |= found
        certain &= is_certain
        if "outlines" in stored and found.sum() < len(stored["ids"]) and not seen.all():
            places = _edited_places(matched, stored, seen)
            is_edited = places != NOT_FOUND
            missed += len(stored["ids"]) - (found | is_edited).sum() if is_edited.any() else 0
            edited[is_edited] = places[is_edited]
            seen |= is_edited
    # In an edited table, a stored episode that was not found may be among the rest, changed too much to tell.
    rest = (~seen).sum()
    certain &= bool(min(missed, rest) <= _TOLERATED_LEAK * (log.n_episodes if are_scored else rest))
    return Seen(seen, [] if certain else [_AMBIGUOUS], edited)


def _overlapping_pieces(log: "Log", times: NDArray[np.float64], pieces: Pieces) -> tuple[Mask, bool]:
    """Returns the episodes that share a row with a stored piece, and whether every stored piece was found."""
    rows = _timed_hashes(log, times)
    edges = np.zeros(len(log) + 1, np.int64)
    is_found = np.zeros(len(pieces["lengths"]), bool)
    for known, looks_back in ((pieces["firsts"], False), (pieces["lasts"], True)):
        _, here, there = np.intersect1d(rows, known, return_indices=True)
        lengths = pieces["lengths"][there]
        begins = here - (lengths - 1) * looks_back
        np.add.at(edges, begins.clip(0), 1)
        np.add.at(edges, (begins + lengths).clip(max=len(log)), -1)
        is_found[there] = True
    return np.logical_or.reduceat(edges[:-1].cumsum() > 0, log.starts[:-1]), bool(is_found.all())


def _timed_hashes(log: "Log", times: NDArray[np.float64]) -> Hashes:
    return _mix(_row_hashes(log) + _mix(np.rint(times * 1000).view(np.uint64)))


def _find(log: "Log", stored: Fingerprints, taken: Mask) -> tuple[Mask, bool]:
    """Returns the known episodes, by id where ids still hold and else by contents, and whether they are certain."""
    is_old = "decisions" not in stored
    contents = episode_fingerprints(log)
    own = contents if is_old else episode_fingerprints(log, with_rewards=False)
    known = stored.get("decisions", stored["contents"])
    _, here, there = np.intersect1d(_ids(log), stored["ids"], return_indices=True)
    agree = own[here] == known[there]
    if is_old:
        agree |= _agree_but_for_rewards(log, here, known[there], agree)
    by_id = np.zeros(log.n_episodes, bool)
    by_id[here[agree]] = True
    if agree.sum() == len(known):
        return by_id, True
    if _is_the_source(contents, stored["source_size"], stored["source_sum"]):
        # Episodes that are equal in their rewards too can stand for each other.
        return _among(contents, stored["contents"], ~taken), True
    by_contents = _among(own, known, ~taken, first=by_id & agree.all())
    is_the_source = _is_the_source(own, stored["source_size"], stored.get("source_decisions_sum", stored["source_sum"]))
    if is_the_source or (by_contents.any() and _beyond_chance(own, known)):
        if agree.all() and not (by_contents & ~by_id).any():
            return by_id, True
        # Fingerprints of format 3 miss the episodes whose rewards have changed.
        missed = is_old and log.n_episodes >= stored["source_size"] and by_contents.sum() < len(known)
        return by_contents, not missed and _leak(own, by_contents, ~taken) <= _TOLERATED_LEAK
    return by_id & (agree.all() or _repeats(own) + _repeats(known) == 0), True


def _agree_but_for_rewards(log: "Log", here: NDArray[np.intp], known: Hashes, agree: Mask) -> Mask:
    """Returns which of these episodes are the stored ones, where only fingerprints with rewards were stored."""
    by_chance = (episode_fingerprints(log)[here] == np.roll(known, 1)).sum()
    if agree.sum() > by_chance + 5 * np.sqrt(by_chance + 1):
        return np.ones(len(here), bool)
    # A single step's hash can be undone. What is left is a reward's hash only if the rest of the row is equal.
    step_hash = _mix(np.zeros(1, np.uint64))
    left = _unmix(_unmix(known)) - step_hash - _row_hashes(log)[log.starts[here]]
    is_a_reward = (left == 0) | ((_unmix(left) ^ text_hash("reward")) < 2**32)
    return is_a_reward & (log.lengths[here] == 1)


def _edited_places(log: "Log", stored: Fingerprints, taken: Mask) -> Places:
    """Pairs the episodes that are not taken with stored ones: by id where ids still hold, and else by an outline."""
    known = stored["outlines"]
    own = _LastRows(log, known["spreads"]).outlines(known["bins"])
    places = np.full(log.n_episodes, NOT_FOUND)
    is_free = ~taken
    is_unclaimed = np.ones(len(stored["ids"]), bool)
    if taken.any():
        is_unclaimed = ~_among(stored["decisions"], episode_fingerprints(log, with_rewards=False)[taken], is_unclaimed)

    def pair(here: Places, there: Places) -> None:
        is_open = is_free[here] & is_unclaimed[there]
        places[here[is_open]] = there[is_open]
        is_free[here[is_open]] = is_unclaimed[there[is_open]] = False

    _, here, there = np.intersect1d(_ids(log), stored["ids"], return_indices=True)
    in_step = [each for each in zip(own["hashes"], known["hashes"], strict=True) if _in_step(*each, here, there)]
    for mine, theirs in in_step:
        pair(here[mine[here] == theirs[there]], there[mine[here] == theirs[there]])
    for mine, theirs in sorted(zip(own["hashes"], known["hashes"], strict=True), key=lambda each: _repeats(each[1])):
        if is_free.any() and _beyond_chance(mine[is_free], theirs[is_unclaimed]):
            pair(*_only_matches(mine, is_free, theirs, is_unclaimed))
    if in_step or _in_step(own["rewards"], known["rewards"], here, there):
        is_left = is_free[here] & is_unclaimed[there]
        # Past a row that was added or removed, ids that count the rows no longer hold, and the rewards show it.
        differ = own["rewards"][here[is_left]] != known["rewards"][there[is_left]]
        if differ.sum() <= 0.25 * is_left.sum() * (known["rewards"] != np.roll(known["rewards"], 1)).mean():
            pair(here, there)
    return places


def _in_step(own: NDArray[np.integer], known: NDArray[np.integer], here: Places, there: Places) -> bool:
    """Whether paired hashes differ far less often than neighbours do, which a sorted or cyclic table makes alike."""
    mine, theirs = own[here], known[there]
    by_chance = min((mine != np.roll(theirs, shift)).sum() for shift in range(1, _LONGEST_CYCLE + 1))
    return bool((mine != theirs).sum() < min(by_chance / 4, by_chance - 5 * np.sqrt(by_chance)))


def _only_matches(
    own: NDArray[np.uint32], own_open: Mask, known: NDArray[np.uint32], known_open: Mask
) -> tuple[Places, Places]:
    """Returns the places of the hashes that occur exactly once among the open ones on each side."""
    sides = []
    for hashes, is_open in ((own, own_open), (known, known_open)):
        _, firsts, counts = np.unique(hashes[is_open], return_index=True, return_counts=True)
        sides.append(np.flatnonzero(is_open)[firsts[counts == 1]])
    _, here, there = np.intersect1d(own[sides[0]], known[sides[1]], assume_unique=True, return_indices=True)
    return sides[0][here], sides[1][there]


class _LastRows:
    """The last row of each episode, which says the most about it, as labels and as numbers that can be binned."""

    def __init__(self, log: "Log", spreads: NDArray[np.float64] | None = None) -> None:
        rows = slice(None) if len(log) == log.n_episodes else log.starts[1:] - 1
        self._always = _mix(log.lengths.astype(np.uint64))
        self._columns = log.schema.observation_columns
        self._cells = [log.rewards[rows], *log.values[rows].T]
        if log.discrete:
            self._always += _action_hashes(log)[rows]
        else:
            self._cells += list(log.actions[rows].T)
        self._spreads = np.array(list(map(_spread, self._cells))) if spreads is None else spreads

    def outlines(self, bins: NDArray[np.int64] | None = None) -> Outlines:
        """Returns the outlines with these bins, or else each with the widest that tell most episodes apart."""
        count = min(len(self._cells), _OUTLINES)
        chosen = np.zeros(count, np.int64) if bins is None else bins
        hashes = np.zeros((count, len(self._always)), np.uint32)
        repeats = np.full(count, np.inf)
        for level in _BINS_A_SPREAD:
            places = np.flatnonzero(repeats > _TOLERATED_LEAK * len(self._always) if bins is None else bins == level)
            parts = self._parts(level, count) if len(places) else []
            for place in places:
                outline = (self._always + sum(parts) - parts[place]).astype(np.uint32)
                found = _repeats(outline) if bins is None else 0
                # Narrower bins that tell no more episodes apart would only be easier to cross.
                is_better = found < repeats[place]
                repeats[place] = found if is_better else 0
                if is_better:
                    hashes[place], chosen[place] = outline, level
        rewards = self._hashes(0, _BINS_A_SPREAD[0]).astype(np.uint8)
        return {"spreads": self._spreads, "bins": chosen, "hashes": hashes, "rewards": rewards}

    def _parts(self, bins: int, count: int) -> list[Hashes]:
        groups = (range(first, len(self._cells), count) for first in range(count))
        return [sum((self._hashes(place, bins) for place in group), np.zeros_like(self._always)) for group in groups]

    def _hashes(self, place: int, bins: int) -> Hashes:
        cells = self._cells[place]
        if not (0 < place <= len(self._columns) and self._columns[place - 1].categories):
            # The odd shift keeps the edges of the bins away from round numbers.
            cells = np.floor(cells.astype(float) * (bins / self._spreads[place]) + 0.382)
        return _mix(np.where(np.isnan(cells), np.inf, cells).astype(float).view(np.uint64) ^ text_hash(str(place)))


def _spread(numbers: NDArray[np.floating]) -> float:
    """Returns the usual distance from the median, of the numbers that differ from it."""
    sample = numbers[:: len(numbers) // _ROWS_FOR_A_SPREAD + 1].astype(float)
    sample = sample[~np.isnan(sample)]
    distances = np.abs(sample - np.median(sample)) if len(sample) else sample
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def _ids(log: "Log") -> Hashes:
    if log.episode_ids.dtype.kind in "iu":
        return log.episode_ids.astype(np.uint64)
    return np.array([text_hash(label_key(name)) for name in log.episode_ids], np.uint64)


def _among(own: Hashes, known: Hashes, free: Mask, first: Mask | None = None) -> Mask:
    """Returns a mask of as many free episodes of each kind as `known` holds of that kind.

    Those that `first` marks go first, and the others in a random order, because a log may be sorted by its rewards.
    """
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(free))
    later = np.ones(len(candidates), bool) if first is None else ~first[candidates]
    order = candidates[np.lexsort((later, own[candidates]))]
    kinds, known = own[order], np.sort(known)
    earlier = np.arange(len(kinds)) - kinds.searchsorted(kinds)
    found = np.zeros(len(own), bool)
    found[order] = earlier < known.searchsorted(kinds, "right") - known.searchsorted(kinds)
    return found


def _leak(own: Hashes, found: Mask, free: Mask) -> float:
    """Returns the expected share of the episodes left over that are known ones, mistaken for equal ones."""
    kinds = np.unique(own[free], return_inverse=True)[1]
    marked_share = np.bincount(kinds, found[free]) / np.bincount(kinds)
    left = kinds[~found[free]]
    return float(marked_share[left].mean()) if len(left) else 0.0


def _is_the_source(own: Hashes, size: int, total: Hashes) -> bool:
    """Whether the log starts or ends with all of the source's episodes, in any order."""
    return any(part.sum() == total[0] for part in (own[:size], own[-size:]))


def _beyond_chance(own: NDArray[np.unsignedinteger], known: NDArray[np.unsignedinteger]) -> bool:
    """Whether far more of the known episodes recur here than their repeats among themselves lead one to expect."""
    kinds, counts = np.unique(known, return_counts=True)
    single = kinds[counts == 1]
    if len(single) == 0:
        return False
    # Good–Turing: a kind met once has this mean count in a fresh log of this log's size.
    rate = 2 * ((counts == 2).sum() + 1) / len(single) * len(own) / len(known)
    found = np.isin(single, own).sum()
    if found == len(single):
        return bool((-np.expm1(-2 * rate)) ** len(single) < 1e-4)
    expected = -np.expm1(-rate) * len(single)
    return bool(found > 2 * expected + 4 * np.sqrt(expected))


def _repeats(hashes: NDArray[np.unsignedinteger]) -> int:
    return int((np.diff(np.sort(hashes)) == 0).sum())


def episode_fingerprints(log: "Log", with_rewards: bool = True) -> Hashes:
    """Returns a hash of each episode's observations and actions, and by default its rewards.

    End flags, next observations and propensities stay out: a log is often read without them for training and with
    them for evaluation.
    """
    rows = _row_hashes(log)
    if with_rewards:
        rows += _number_hashes("reward", log.rewards)
    return _mix(np.add.reduceat(_mix(rows + _mix(log.steps.astype(np.uint64))), log.starts[:-1]))


def _row_hashes(log: "Log") -> Hashes:
    """Cells are hashed with their column's name and added, so the order of the columns does not count."""
    total = _action_hashes(log)
    for column, values in zip(log.schema.observation_columns, log.values.T, strict=True):
        if column.categories is None:
            total += _number_hashes(f"obs {column.key} ", values)
        else:
            names = np.array([text_hash(f"obs {column.key} {label_key(label)}") for label in column.categories])
            # Each is the hash of a 1 under that name. The last is that of an unknown category.
            hashes = np.append(_mix(names ^ np.uint64(np.float32(1).view(np.uint32))), np.uint64(0))
            total += hashes[values.astype(int)]
    return total


def _action_hashes(log: "Log") -> Hashes:
    labels, columns = log.schema.action_labels, log.schema.action_columns
    if labels is not None:
        return np.array([text_hash(f"action {label_key(label)}") for label in labels])[log.actions]
    names = columns if len(columns) > 1 else ["action"]
    return sum(map(_number_hashes, names, log.actions.T), np.zeros(len(log), np.uint64))


def _number_hashes(name: str, values: NDArray[np.floating]) -> Hashes:
    # Formats keep different precisions, and all keep float32's.
    with np.errstate(over="ignore"):
        numbers = values.astype(np.float32)
    # A NaN can have many bit patterns.
    numbers[np.isnan(numbers)] = np.nan
    hashes = _mix(numbers.view(np.uint32).astype(np.uint64) ^ text_hash(name))
    # A zero adds nothing, so categories that only other episodes have do not count.
    return np.where(numbers == 0, np.uint64(0), hashes)


def cell_hashes(cells: "Cells") -> Hashes:
    """Returns a hash of each cell of a table's column. A number has one hash, however it was written."""
    numbers = cells.numbers_or_gaps
    hashes = _number_hashes(cells.name, numbers)
    if np.isinf(numbers).any():
        words = cells.text.map(lambda label: text_hash(f"{cells.name} {label_key(label)}"))
        return np.where(np.isinf(numbers), words, hashes)
    return hashes


def text_hash(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little"))


def _mix(bits: Hashes) -> Hashes:
    """The output function of SplitMix64."""
    bits = bits + _GOLDEN_RATIO
    for shift, factor in _MIXING_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def _unmix(bits: Hashes) -> Hashes:
    """The inverse of `_mix`."""
    for shift, factor in reversed(_MIXING_ROUNDS):
        bits = bits * np.uint64(pow(factor, -1, 2**64))
        bits = bits ^ (bits >> np.uint64(shift)) ^ (bits >> np.uint64(2 * shift))
    return bits - _GOLDEN_RATIO
