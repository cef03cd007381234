"""The data that an update reads and changes: the networks' states, the running statistics and a minibatch."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Bool, Float

from dropac.data.replay import Rows
from dropac.errors import InputError
from dropac.inference.encoder import Encoder
from dropac.maths.arrays import Array, namespace

_ADAM = optax.scale_by_adam()


class TrainState(NamedTuple):
    """One network's parameters, target network and optimiser."""

    params: Any
    target_params: Any
    """The Polyak average of `params`. None where nothing reads one."""
    adam: optax.ScaleByAdamState

    @classmethod
    def initial(cls, params: Any, with_target: bool) -> "TrainState":
        # Not Optax's `init`: each JAX operation outside the update would be a compilation of its own at start-up.
        moments = (jax.tree.map(np.zeros_like, params) for _ in range(2))
        target_params = jax.tree.map(np.copy, params) if with_target else None
        return cls(params, target_params, optax.ScaleByAdamState(np.zeros((), np.int32), *moments))

    @property
    def updates(self) -> Array:
        """The number of gradient steps so far."""
        return self.adam.count

    def apply_gradients(self, gradient: Any, learning_rate: Array) -> "TrainState":
        """Takes one Adam step."""
        direction, adam = _ADAM.update(gradient, self.adam)
        return TrainState(optax.tree.add_scale(self.params, -learning_rate, direction), self.target_params, adam)

    def soft_update(self, tau: Array) -> "TrainState":
        """Moves the target network a share `tau` of the way to the parameters."""
        if self.target_params is None:
            return self
        return self._replace(target_params=optax.incremental_update(self.params, self.target_params, tau))


class LearnerState(NamedTuple):
    actor: TrainState
    critics: TrainState
    log_alpha: TrainState | None
    """The logarithm of the entropy weight α. None for a policy that has none."""
    models: dict[str, TrainState]
    """The models that the critic target owns, by name."""

    @property
    def alpha(self) -> Array:
        return 0.0 if self.log_alpha is None else namespace(self.log_alpha.params).exp(self.log_alpha.params)


class RunningStats(NamedTuple):
    """What the data so far says about units and noise. It stays fixed during a block of updates."""

    encoder: Encoder
    reward_mean: Array
    reward_spread: Array
    reward_scale: Array
    """Critics work in units of this much reward."""
    eta: Array
    """η, the share of the reward model's residual that is kept."""
    reward_decay: Array = 0.0
    """The reward model's weight decay."""
    value_offset: Array = 0.0
    """Critics learn Q less this constant, so that an offset in the rewards does not hide their differences."""
    value_stretch: Array = 0.0
    """Above 0 once a few rewards are far larger than the rest (see `maths.stretch`)."""
    reward_limit: Array = np.inf
    """A reward that is further than this from the mean is wild, and the mean stands in for it."""
    departure: Array = 0.0
    """With a safe start: how far the actor may be from the controller (see `training.safe_start`)."""
    action_spread: Array = 1.0
    """How far a log's continuous actions lie from its clone's (see `runs.cloning`)."""
    effort_weight: Array = 0.0
    """Above 0 if the rewards charge for large actions."""

    def to_critic_units(self, reward: Array, discount: Array) -> Array:
        """Returns the reward whose returns are (Q − value_offset) / reward_scale. A termination forgoes the offset."""
        return (reward - (1 - discount) * self.value_offset) / self.reward_scale

    def to_reward_units(self, q: Array) -> Array:
        return q * self.reward_scale + self.value_offset


class Minibatch(NamedTuple):
    """The random inputs of one critic update, which are drawn on the host. In a block, each has more leading axes."""

    rows: Float[Array, "... batch width"]
    """Packed rows: the first step of every window, then the second, and so on."""
    noise: Float[Array, "... 2 batch actions"]
    """Standard normal, for the continuous actions proposed at s and at s′."""
    model_rows: Float[Array, "... model_batch width"] | None
    """The models' own minibatch, if they have one."""
    rarity: Float[Array, "... batch choices"] | None = None
    """How rarely a log takes each discrete action at these rows, for the behaviour constraint."""
    masks: Bool[Array, "... batch 2 choices"] | None = None
    """The discrete actions that are open at s and at s′."""
    guide: Float[Array, "... batch guide"] | None = None
    """With a safe start: the controller's actions."""


class Batch(NamedTuple):
    """Rows as the networks read them: observations are features, and actions are in the unit box or one-hot."""

    raw: Rows
    """The stored fields, with actions as the distribution's latents."""
    observation: Array
    action: Array
    next_observation: Array
    next_action: Array
    seen: Array
    next_seen: Array
    """What the actor reads. Without a delay, these are the observations."""
    masks: Array | None = None
    next_masks: Array | None = None


def state_to_tree(state: LearnerState) -> dict[str, np.ndarray]:
    """Returns the state's arrays by their paths, such as `critics.params.0.1.weight`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def state_from_tree(like: LearnerState, tree: dict[str, np.ndarray]) -> LearnerState:
    """A model that `tree` lacks keeps its values from `like`, so that a loaded policy can change its target."""
    expected = state_to_tree(like)
    for name in expected.keys() | tree.keys():
        in_both = name in tree and name in expected
        if tree[name].shape != expected[name].shape if in_both else not name.startswith("models."):
            raise InputError(f"These settings change the saved networks ({name}). Keep their sizes as they were.")
    return jax.tree.map_with_path(lambda path, leaf: tree.get(_name(path), leaf), like)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
