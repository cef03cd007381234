"""Policies with a history. At each row they read the logged episode so far, and so must Q̂."""

from dataclasses import replace

import numpy as np

from dropac.data.logs.log import Log, action_order
from dropac.data.logs.rows import policy_values
from dropac.inference.actions import Choices
from dropac.inference.fields import Column, label_key
from dropac.inference.policy import Policy
from dropac.ope.episodes import horizon


def policy_inputs(log: Log, policy: Policy) -> np.ndarray:
    """Returns the values that the policy reads at each row. Its earlier actions are the logged ones."""
    values = policy_values(log, policy.spaces.observations)
    return policy.history.along(values, _unit_actions(log, policy), log.steps) if policy.history else values


def with_history(log: Log, policy: object) -> Log:
    """Returns the log on which to fit Q̂: with the policy's history as further columns, or else the log itself."""
    if not _remembers(log, policy):
        return log
    assert isinstance(policy, Policy)
    first = len(policy.history.categories)
    counts = policy.history.stacked_categories[first:]
    added = [Column(f"history:{place}", range(count) if count else None) for place, count in enumerate(counts)]
    values = np.hstack([log.values, policy_inputs(log, policy)[:, first:]])
    schema = replace(log.schema, observation_columns=(*log.schema.observation_columns, *added))
    # Q̂ takes each next observation from the following row.
    return replace(log, values=values, next_values=values, schema=schema)


def history_doubts(log: Log, policy: object, are_fitted: bool) -> list[str]:
    """Returns the reasons to doubt a value that come from the policy's history. `are_fitted` is of the propensities."""
    if not (are_fitted and _remembers(log, policy)):
        return []
    return [
        "The policy reads earlier steps, and the logging policy may have too, but the fitted propensities read only "
        "the present observation. Log the true propensities, as dropac collect does with --explore."
    ]


def _remembers(log: Log, policy: object) -> bool:
    return isinstance(policy, Policy) and bool(policy.history) and horizon(log) > 1


def _unit_actions(log: Log, policy: Policy) -> np.ndarray:
    """Returns the logged actions in the unit box or one-hot. A discrete one that the policy lacks is all 0."""
    actions, schema = policy.spaces.actions, policy.spaces.observations.schema
    if isinstance(actions, Choices):
        logged = np.array([label_key(label) for label in log.schema.action_labels or ()])
        own = np.array([label_key(label) for label in actions.labels.tolist()])
        return (logged[:, None] == own)[log.actions].astype(np.float32)
    order = slice(None) if schema is None else action_order(log.schema, schema, log.actions)
    return actions.to_unit(log.actions[:, order].reshape(len(log), *actions.shape))
