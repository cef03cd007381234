"""Which of a log's episodes a policy was trained or selected on.

Equal contents are not proof. In a small task, a fresh log repeats old episodes by chance, and leaving those out
would bias the value. So episodes count as seen only where chance cannot explain the match.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from dropac.data.logs.fingerprints import text_hash
from dropac.data.logs.log import Log
from dropac.inference.fields import LogSchema, label_key


def remember(log: Log, source: Log | None = None) -> dict[str, Any]:
    """A mark of the episodes of `log`. `source` is the whole log that they were drawn from, if they were."""
    whole = (log if source is None else source).fingerprints()
    return {
        "schema": log.schema.to_json(),
        "contents": log.fingerprints(),
        "ids": _ids(log),
        "source_size": len(whole),
        "source_sum": whole.sum(keepdims=True),
    }


def seen_episodes(log: Log, marks: list[dict[str, Any]]) -> np.ndarray:
    """A mask of the episodes that one policy's marks cover."""
    seen, ids = np.zeros(log.n_episodes, bool), _ids(log) if marks else np.zeros(0)
    for mark in marks:
        contents = _contents(log, LogSchema.from_json(mark["schema"]))
        _, here, there = np.intersect1d(ids, mark["ids"], return_indices=True)
        agree = contents[here] == mark["contents"][there]
        matched = np.zeros_like(seen)
        matched[~seen] = _among(contents[~seen], mark["contents"])
        if len(here) == len(mark["ids"]) and agree.all():
            seen[here] = True
        elif _is_the_source(contents, mark) or _beyond_chance(contents, mark["contents"], int(matched.sum())):
            seen |= matched
        elif agree.all() or _repeats(contents) + _repeats(mark["contents"]) == 0:
            seen[here[agree]] = True
    return seen


def _contents(log: Log, schema: LogSchema) -> np.ndarray:
    # The log keeps its own labels, which are hashed by name, so that an action new to the policy is no error.
    return log.matched_to(replace(schema, action_labels=log.schema.action_labels)).fingerprints()


def _ids(log: Log) -> np.ndarray:
    if log.episode_ids.dtype.kind in "iu":
        return log.episode_ids.astype(np.uint64)
    return np.array([text_hash(label_key(name)) for name in log.episode_ids], np.uint64)


def _among(contents: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Marks the first of each kind of episode, as many as `marked` holds of that kind."""
    order, marked = np.argsort(contents, kind="stable"), np.sort(marked)
    ordered, found = contents[order], np.empty(len(contents), bool)
    earlier = np.arange(len(ordered)) - ordered.searchsorted(ordered)
    found[order] = earlier < marked.searchsorted(ordered, "right") - marked.searchsorted(ordered)
    return found


def _is_the_source(contents: np.ndarray, mark: dict[str, Any]) -> bool:
    """Whether the log starts or ends with all of the source's episodes, in any order."""
    size = mark["source_size"]
    return any(part.sum() == mark["source_sum"][0] for part in (contents[:size], contents[-size:]))


def _beyond_chance(contents: np.ndarray, marked: np.ndarray, matches: int) -> bool:
    """Whether far more of the marked episodes recur here than their repeats among themselves lead one to expect."""
    kinds, counts = np.unique(marked, return_counts=True)
    single, ratio = kinds[counts == 1], len(contents) / len(marked)
    if matches == 0 or len(single) == 0:
        return False
    # Good–Turing: a kind met once has this mean count in a fresh log of the same size.
    rate = 2 * ((counts == 2).sum() + 1) / len(single)
    chance, found = -np.expm1(-ratio * rate), np.isin(single, contents).sum()
    if found == len(single):
        return bool((-np.expm1(-2 * ratio * rate)) ** len(single) < 1e-4)
    expected = chance * len(single)
    return bool(found > 2 * expected + 4 * np.sqrt(expected))


def _repeats(contents: np.ndarray) -> int:
    return len(contents) - len(np.unique(contents))
