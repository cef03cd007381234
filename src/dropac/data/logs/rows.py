"""A log as the learner's rows."""

import numpy as np

from dropac.data.logs.for_policy import policy_features
from dropac.data.logs.log import Log
from dropac.data.replay import RowLayout, Rows
from dropac.errors import InputError
from dropac.inference.actions import BoxActions, Choices
from dropac.inference.fields import ObservationLayout, Part
from dropac.inference.spaces import Spaces
from dropac.maths.distributions import Distribution, SquashedGaussian

_NEVER_LOGGED = 15.0
"""The constraint on an action that the log never shows: as if it were e⁻¹⁵ as likely as the usual one."""
_LEAST_NARROWNESS = 0.005


def spaces_of(log: Log, env: Spaces | None) -> Spaces:
    """The spaces of a policy for this log: the environment's if there is one, else what the log shows."""
    schema = log.schema
    observations = ObservationLayout((Part((), (schema.n_features,)),), schema)
    if schema.action_labels is not None:
        actions: BoxActions | Choices = Choices(schema.action_labels)
    else:
        actions = BoxActions(*(log.action_bounds or (log.actions.min(0), log.actions.max(0))))
    if env is None:
        return Spaces(observations, actions)
    if not observations.reads(env.observations.columns) or actions.taken_by(env.actions) is None:
        raise InputError(
            f"The log has {len(schema.observation_columns)} observation columns and {actions}, but the environment "
            f"has {env}. Choose the columns with --obs, or the kind of action with --actions."
        )
    if not any(column.categories for column in schema.observation_columns):
        observations = ObservationLayout(env.observations.parts, schema)
    return Spaces(observations, env.actions)


def rows_of(
    log: Log,
    spaces: Spaces,
    distribution: Distribution,
    log_propensities: np.ndarray,
    action_log_probs: np.ndarray | None,
) -> np.ndarray:
    """Packed rows, less those whose episode was cut with no next observation to bootstrap from."""
    actions, usable = spaces.actions, log.has_next | log.terminated
    if isinstance(actions, Choices):
        assert action_log_probs is not None
        one_hot = actions.to_unit(np.array(log.schema.action_labels))
        unit, log_mu = one_hot[log.actions], log_propensities
        rarity = np.minimum(action_log_probs.max(1, keepdims=True) - action_log_probs, _NEVER_LOGGED)
        constraint = rarity @ one_hot + _NEVER_LOGGED * (1 - one_hot.sum(0))
    else:
        unit = actions.to_unit(log.actions.reshape(-1, *actions.shape))
        log_mu = log_propensities + actions.log_volume((np.abs(unit) < 1) | isinstance(distribution, SquashedGaussian))
        constraint = np.full((len(log), 1), _narrowness(log_mu, actions.size))
    latent = distribution.to_latent(unit)
    continues = ~(log.terminated | log.truncated) & np.roll(usable, -1)
    fields = Rows(
        *policy_features(log, spaces.observations),
        action=latent,
        log_mu=log_mu,
        reward=log.rewards,
        terminated=log.terminated,
        continues=continues,
        constraint=constraint,
        next_action=np.roll(latent, -1, 0) * continues[:, None],
        next_log_mu=np.roll(log_mu, -1) * continues,
    )
    if not usable.any():
        raise InputError(
            "No row of this log has a next observation or ends its episode, so there is nothing to learn from. "
            "If each row stands alone, use --one-step."
        )
    return RowLayout.of(spaces).pack(fields)[slice(None) if usable.all() else usable]


def _narrowness(log_mu: np.ndarray, dimensions: int) -> float:
    """The share of a uniform policy's variance that the logging policy lacks, going by their entropies.

    A log that tries every action needs no constraint, and one would only pull the policy to the middle of the box.
    """
    divergence_from_uniform = max(log_mu.mean() / dimensions + np.log(2), 0)
    return max(1 - np.exp(-2 * divergence_from_uniform), _LEAST_NARROWNESS)
