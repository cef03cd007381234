"""A policy's actions in a log, such that no row's action depends on that row's reward."""

from typing import NamedTuple

import numpy as np

from dropac.data.logs.fingerprints import NOT_FOUND, Fingerprints, Hashes, episode_fingerprints, seen_episodes
from dropac.data.logs.log import Log, action_order, unknown_categories
from dropac.errors import InputError
from dropac.inference.fields import LogSchema
from dropac.inference.policy import Policy
from dropac.ope.episodes import chunks
from dropac.ope.histories import policy_inputs
from dropac.ope.policies import best_labels

UNSEEN = -1
_NOTE = (
    "The policy was learned from rows of this log. To keep its value honest, each of those is scored by a policy that "
    "was learned in the same way without it."
)


class HeldOutActions(NamedTuple):
    actions: np.ndarray
    """[rows] labels, or [rows, dimensions] numbers."""
    folds: np.ndarray
    """[rows]: the fold that each row was held out in, or `UNSEEN` where the policy itself acts."""
    doubts: list[str]
    notes: tuple[str, ...]


def held_out_actions(log: Log, policy: Policy) -> HeldOutActions | None:
    """Returns a cross-fitted policy's stored action in each row that it learned from, and its own in any other.

    Returns None if the policy is not cross-fitted, or learned from none of these rows.
    """
    if policy.cross_fit is None or policy.spaces.actions.discrete != log.discrete:
        return None
    seen = seen_episodes(log, policy.seen, are_scored=True)
    if not seen.episodes.any():
        return None
    rows = log.starts[:-1][seen.episodes]
    places = seen.edited[seen.episodes]
    if (exact := seen.episodes & (seen.edited == NOT_FOUND)).any():
        places[places == NOT_FOUND] = _places(log if exact.all() else log.select(exact), policy.seen[0])
    folds = np.full(len(log), UNSEEN)
    folds[rows] = policy.cross_fit.folds[places]
    fresh = np.flatnonzero(folds == UNSEEN)
    actions = _stored_actions(log, policy, rows, policy.cross_fit.choices[places])
    notes: tuple[str, ...] = (_NOTE,)
    if len(fresh):
        actions = np.concatenate([actions, own_actions(log, policy, fresh)])[np.argsort(np.concatenate([rows, fresh]))]
        notes += unknown_categories(log.schema, LogSchema.from_json(policy.seen[0]["schema"]))
    return HeldOutActions(actions, folds, seen.doubts, notes)


def own_actions(log: Log, policy: Policy, rows: np.ndarray) -> np.ndarray:
    """Returns the deterministic actions of the policy itself in these rows, among those that were open."""
    layout = policy.spaces.observations
    values = policy_inputs(log, policy)
    masks = log.available_among(policy.actions or ())
    parts = chunks(rows, max(layout.size, policy.spaces.actions.size, *policy.config.hidden))
    if log.discrete:
        return np.concatenate(
            [best_labels(policy, values[each], None if masks is None else masks[each]) for each in parts]
        )
    return _in_order_of(log, policy, np.concatenate([policy.act(values[each]) for each in parts]))


def _stored_actions(log: Log, policy: Policy, rows: np.ndarray, choices: np.ndarray) -> np.ndarray:
    if policy.actions is None:
        return _in_order_of(log, policy, choices)
    masks = log.available_among(policy.actions)
    if masks is not None and not masks[rows, choices].all():
        raise InputError(
            "The policy was trained on these rows with other open actions, so they cannot score it fairly. "
            "Train it again with the same --available."
        )
    return np.array(policy.actions)[choices]


def _in_order_of(log: Log, policy: Policy, actions: np.ndarray) -> np.ndarray:
    """Returns the policy's actions with the dimensions in the log's order."""
    schema = policy.spaces.observations.schema
    actions = actions.reshape(len(actions), policy.spaces.actions.size)
    return actions if schema is None else actions[:, np.argsort(action_order(log.schema, schema, log.actions))]


def _places(seen: Log, stored: Fingerprints) -> np.ndarray:
    """Returns the place of each row among the stored ones. Rewards tell equal rows apart, unless they have changed."""
    schema = LogSchema.from_json(stored["schema"] | {"action_labels": seen.schema.action_labels})
    matched = seen.matched_to(schema)
    places, found = _paired(episode_fingerprints(matched), stored["contents"])
    return places if found else _paired(episode_fingerprints(matched, with_rewards=False), stored["decisions"])[0]


def _paired(own: Hashes, known: Hashes) -> tuple[np.ndarray, bool]:
    """Pairs the nth of each kind in `own` with the nth in `known`. Also returns whether `known` had enough of each."""
    own_order, known_order = np.argsort(own, kind="stable"), np.argsort(known, kind="stable")
    kinds, known = own[own_order], known[known_order]
    wanted = known.searchsorted(kinds) + np.arange(len(kinds)) - kinds.searchsorted(kinds)
    last = known.searchsorted(kinds, "right") - 1
    places = np.empty(len(own), int)
    places[own_order] = known_order[np.minimum(wanted, last)]
    return places, bool((wanted <= last).all())
