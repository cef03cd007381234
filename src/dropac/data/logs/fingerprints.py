"""Hashes of episodes. Saved policies hold them, so a change here makes those forget their training data."""

import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dropac.inference.fields import label_key

if TYPE_CHECKING:
    from dropac.data.logs.log import Log

Hashes = NDArray[np.uint64]


def episode_fingerprints(log: "Log") -> Hashes:
    """Cells are hashed with their column's name and added, so the order of the columns does not count.

    End flags, next observations and propensities stay out: a log is often read without them for
    training and with them for evaluation.
    """
    rows = _observation_hashes(log) + _action_hashes(log) + _number_hashes("reward", log.rewards)
    return _mix(np.add.reduceat(_mix(rows + _mix(log.steps.astype(np.uint64))), log.starts[:-1]))


def _observation_hashes(log: "Log") -> Hashes:
    total = np.zeros(len(log), np.uint64)
    for column, values in zip(log.schema.observation_columns, log.values.T, strict=True):
        if column.categories is None:
            total += _number_hashes(f"obs {column.key} ", values)
        else:
            names = [f"obs {column.key} {label_key(category)}" for category in column.categories]
            # The last is that of an unknown category.
            hashes = np.concatenate([*(_number_hashes(name, np.ones(1)) for name in names), np.zeros(1, np.uint64)])
            total += hashes[values.astype(int)]
    return total


def _action_hashes(log: "Log") -> Hashes:
    labels, columns = log.schema.action_labels, log.schema.action_columns
    if labels is not None:
        return np.array([text_hash(f"action {label_key(label)}") for label in labels])[log.actions]
    return _row_hashes(list(columns) if len(columns) > 1 else ["action"], log.actions)


def _row_hashes(names: list[str], matrix: NDArray[Any]) -> Hashes:
    total = np.zeros(len(matrix), np.uint64)
    for name, values in zip(names, matrix.T, strict=True):
        total += _number_hashes(name, values)
    return total


def _number_hashes(name: str, values: NDArray[Any]) -> Hashes:
    # Formats keep different precisions, and all keep float32's.
    with np.errstate(over="ignore"):
        numbers = values.astype(np.float32)
    hashes = _mix(numbers.view(np.uint32).astype(np.uint64) ^ text_hash(name))
    # A zero adds nothing, so categories that only other episodes have do not count.
    return np.where(numbers == 0, np.uint64(0), hashes)


def text_hash(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little"))


def _mix(bits: Hashes) -> Hashes:
    """The output function of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
