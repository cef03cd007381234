"""The fingerprints by which a policy remembers the episodes that it was trained or selected on.

Saved policies hold these hashes, so a change to them makes those policies forget their training data.

Equal contents are not proof. In a small task, a fresh log repeats old episodes by chance, and leaving those out
would bias a value. So episodes count as seen only where chance cannot explain the match. Rewards do not count,
because they arrive late, and because users score a policy on a second outcome.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from dropac.inference.fields import LogSchema, label_key

if TYPE_CHECKING:
    from dropac.data.logs.log import Log

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_TOLERATED_LEAK = 0.02
_AMBIGUOUS = (
    "The log holds episodes that a policy was trained on, but it cannot be told which they are, so the policy may "
    "look better than it is. Keep the episodes' ids, or their order, from the log that it was trained on."
)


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


class Seen(NamedTuple):
    episodes: Mask
    doubts: list[str]


def remember(log: "Log", source: "Log | None" = None) -> Fingerprints:
    """Returns the fingerprints of the episodes of `log`. `source` is the whole log, if they are a part of one."""
    source = log if source is None else source
    return {
        "schema": log.schema.to_json(),
        "ids": _ids(log),
        "source_size": source.n_episodes,
        "contents": episode_fingerprints(log),
        "source_sum": episode_fingerprints(source).sum(dtype=np.uint64, keepdims=True),
        "decisions": episode_fingerprints(log, with_rewards=False),
        "source_decisions_sum": episode_fingerprints(source, with_rewards=False).sum(dtype=np.uint64, keepdims=True),
    }


def seen_episodes(log: "Log", seen_before: Sequence[Fingerprints]) -> Seen:
    """Returns the episodes that one policy's fingerprints cover."""
    seen = np.zeros(log.n_episodes, bool)
    certain = True
    for stored in seen_before:
        # The log keeps its own labels, which are hashed by name, so that an action new to the policy is no error.
        schema = replace(LogSchema.from_json(stored["schema"]), action_labels=log.schema.action_labels)
        found, is_certain = _find(log.matched_to(schema), stored, seen)
        seen |= found
        certain &= is_certain
    return Seen(seen, [] if certain else [_AMBIGUOUS])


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


def _beyond_chance(own: Hashes, known: Hashes) -> bool:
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


def _repeats(hashes: Hashes) -> int:
    return len(hashes) - len(np.unique(hashes))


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
