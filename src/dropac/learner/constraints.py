"""What holds an actor to the actions of a log, or near a controller's. It leaves other rows free."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from dropac.learner.state import Batch, LearnerState
from dropac.maths.arrays import Array, namespace

_GUIDE_WEIGHT = 20.0
"""Far above the slope of Q in the critic's units, so that a safe start's limit holds."""
_FIRMNESS = 2.0
"""The logged actions' pull, as a multiple of Q's strongest. At 2, the actor stays between their quartiles."""
_NARROW = 0.6
"""A log with less narrowness than this pulls less firmly, in proportion."""
_FULL_PULL = 0.015
"""Q's pull levels off once the action's whole radius is worth this share of Q. A far smaller slope is mostly error."""


class ActorInputs(NamedTuple):
    """What an actor's loss may read besides its own parameters."""

    state: LearnerState
    batch: Batch
    noise: Array
    q: Callable[[Array | None], Array]
    """The critics at the batch's states: of an action, or of every discrete action if given None."""
    rarity: Array | None
    """How rarely a log takes each discrete action."""
    guide: Array | None = None
    departure: Array = 0.0
    """With a safe start: the controller's actions, and how far the actor may be from them."""
    action_spread: Array = 1.0
    """How far a log's continuous actions lie from its clone's."""
    effort_cost: Array = 0.0
    """What SAC's actor pays for the square of its mean action, in the critic's units."""


@dataclass(frozen=True)
class BehaviourConstraint:
    """Takes a penalty off Q. With a `weight` of None, that on continuous actions finds its own strength."""

    weight: float | None

    def continuous(self, sample: Array, mode: Array, inputs: ActorInputs) -> Float[Array, " batch"]:
        """Returns what the actor maximises: Q of its `sample`, less a penalty on where its `mode` is."""
        narrowness, distance = inputs.batch.raw.constraint[:, None], mode - inputs.batch.action
        if self.weight is None:
            # A bounded pull against an absolute distance comes to rest at a quantile of the state's logged actions.
            # So however wrong Q is, the actor moves only as far as the log varies there.
            firmness = _FIRMNESS * jnp.minimum(narrowness / _NARROW, 1)
            q = (_pull(inputs.q, sample) * sample - firmness * jnp.abs(distance)).sum(-1)
        else:
            q = inputs.q(sample)
        if inputs.guide is not None:
            guide = jnp.where(jnp.isnan(inputs.guide), jax.lax.stop_gradient(mode), inputs.guide)
            beyond = jnp.maximum(jnp.abs(mode - guide) - inputs.departure / 2, 0)
            q = q - _GUIDE_WEIGHT * (1 - inputs.departure / 2) * (beyond**2).sum(-1)
        if not self.weight:
            return q
        # TD3+BC (Fujimoto & Gu 2021).
        return q - self.weight * jax.lax.stop_gradient(jnp.abs(q).mean()) * (narrowness * distance**2).mean(-1)

    def discrete(self, inputs: ActorInputs) -> Float[Array, "batch actions"]:
        """Returns Q less a cost for each action's rarity in the log."""
        q = inputs.q(None)
        if inputs.guide is not None:
            firmness = 2 * jnp.maximum(1 - inputs.departure, 0)
            q = q - firmness * jnp.ptp(q, axis=-1, keepdims=True) * (inputs.guide == 0)
        if inputs.rarity is None or not self.weight:
            return q
        return q - self.weight * jnp.abs(q).mean() * (inputs.batch.raw.constraint[:, None] * inputs.rarity)


def largest_noise(action_spread: Array, constraint: Array) -> Array:
    """Returns the most noise that an action may have, so that the critics are asked only where the log has rows."""
    return namespace(constraint).where(constraint > 0, action_spread, 1.0)


def _pull(q: Callable[[Array], Array], action: Array) -> Float[Array, "batch actions"]:
    """Returns Q's slope in the action as a share of Q's size, squashed to (−1, 1). The actor takes it as a constant."""
    values, backward = jax.vjp(q, jax.lax.stop_gradient(action))
    slope = backward(jnp.ones_like(values))[0] * action.shape[-1]
    return jnp.tanh(slope / (_FULL_PULL * jnp.sqrt((values**2).mean()) + 1e-12))
