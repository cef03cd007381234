"""The actors. Each says how it proposes the action to bootstrap from, and which loss improves it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.inference.network import MLP, Layer, Params
from dropac.inference.policy import actor_network_of, masked
from dropac.learner.constraints import ActorInputs, BehaviourConstraint, largest_noise
from dropac.learner.critics import trained_affine
from dropac.learner.state import Batch, LearnerState, RunningStats, TrainState
from dropac.maths.arrays import Array, maximum, namespace
from dropac.maths.distributions import Categorical, SquashedGaussian

_GAUSSIAN = SquashedGaussian()
_ENTROPY_OF_UNIT_NOISE = 0.5 * math.log(2 * math.pi * math.e)


class Proposal(NamedTuple):
    action: Array
    """In the unit box. For discrete actions it is their probabilities, in which the critic is linear."""
    entropy_bonus: Array
    """−log π of the action, for a policy whose value includes it; otherwise 0."""


@dataclass(frozen=True)
class BaseActor(ABC):
    config: Config
    layout: RowLayout
    network: MLP
    constraint: BehaviourConstraint
    n_actor_critics: ClassVar[int | None] = None
    """How many of the critics its loss reads. None is all of them."""

    @abstractmethod
    def propose(self, head: Array, noise: Array) -> Proposal:
        """Returns the action to bootstrap from, given the network's output and standard normal noise."""

    @abstractmethod
    def row_losses(self, head: Array, inputs: ActorInputs) -> tuple[Array, Array]:
        """Returns each row's loss, and the policy's entropy there."""

    def init(self, rng: np.random.Generator) -> Params:
        return self.network.init(rng, self.layout.features, zero_output=self.layout.discrete)

    def limited(self, noise: Array, stats: RunningStats, batch: Batch) -> Array:
        """Returns the noise for `propose`, made smaller where a log leaves no room for it."""
        return noise

    def with_noise(self, params: Params, action_spread: float) -> Params:
        """Returns a continuous clone's weights, with as much noise as the constraint leaves a Gaussian actor."""
        weight, bias = map(np.copy, params[-1])
        weight[:, self.layout.actions :] = 0
        bias[self.layout.actions :] = np.log(largest_noise(action_spread, np.ones(())))
        return (*params[:-1], Layer(weight, bias))

    def acting_as(self, state: LearnerState, clone: Params) -> LearnerState:
        """Returns the state with an actor that acts as the clone does."""
        fresh = TrainState.initial(clone, self.has_target)
        return state._replace(actor=fresh._replace(adam=fresh.adam._replace(count=state.actor.updates)))

    def loss(self, params: Params, inputs: ActorInputs) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Returns the mean loss and the mean entropy."""
        head = self.network.apply(params, inputs.batch.seen, trained_affine)
        losses, entropies = self.row_losses(head, inputs)
        return losses.mean(), entropies.mean()

    @property
    def target_entropy(self) -> float | None:
        """The entropy that α is tuned to hold, or None for a policy with no α."""
        return self._usual_entropy() if self.config.target_entropy is None else self.config.target_entropy

    def entropy_to_hold(self, inputs: ActorInputs) -> Array:
        """Returns `target_entropy`, or less where a log or a safe start leaves less room."""
        assert self.target_entropy is not None
        if self.constraint.weight is None:
            noise = largest_noise(inputs.action_spread, inputs.batch.raw.constraint)
            room = self.layout.actions * (jnp.log(noise) + _ENTROPY_OF_UNIT_NOISE)
            return jnp.minimum(self.target_entropy, room).mean()
        if inputs.guide is None:
            return self.target_entropy
        return jnp.minimum(self.target_entropy, self.layout.actions * jnp.log(2 * inputs.departure))

    @property
    def has_target(self) -> bool:
        """Whether the actor has a target network: a Polyak average, or the frozen policy of a round."""
        return True

    @property
    def acts_with_target(self) -> bool:
        return self.config.average_actor

    def polyak_rate(self, updates: Array) -> Array:
        """Returns how far the target network moves towards the actor after this many actor updates."""
        return self.config.tau

    def acting_params(self, state: LearnerState) -> Params:
        """Returns the actor weights that explore in the environment."""
        return state.actor.target_params if self.acts_with_target else state.actor.params

    def bootstrap_params(self, state: LearnerState) -> Params:
        """Returns the actor weights whose value the critics learn."""
        return self.acting_params(state)

    def saved_params(self, state: LearnerState) -> Params:
        """Returns the actor weights that are saved and evaluated."""
        return self.acting_params(state)

    def _usual_entropy(self) -> float:
        return self.config.action_entropy * self.layout.actions


class SACActor(BaseActor):
    """SAC (Haarnoja et al. 2018)."""

    def propose(self, head: Float[Array, "batch outputs"], noise: Float[Array, "batch actions"]) -> Proposal:
        return _sample(head, noise)

    def row_losses(self, head: Array, inputs: ActorInputs) -> tuple[Array, Array]:
        action, entropy = _sample(head, inputs.noise)
        q = self.constraint.continuous(action, _GAUSSIAN.mode(head), inputs)
        # A log's constraint says where actions belong, and that need not be near 0.
        if self.config.effort_penalty and self.constraint.weight == 0:
            q -= inputs.effort_cost * (_GAUSSIAN.moments(head)[0] ** 2).sum(-1)
        return -q - inputs.state.alpha * entropy, entropy

    @property
    def has_target(self) -> bool:
        return self.config.average_actor or self.config.policy_tau < 1

    def polyak_rate(self, updates: Array) -> Array:
        if self.config.average_actor:
            return self.config.tau
        # Early on it reaches back over a quarter of the updates at most, so that a short run's policy does not lag.
        return jnp.maximum(self.config.policy_tau, 4 / (updates + 3))

    def saved_params(self, state: LearnerState) -> Params:
        return state.actor.target_params if self.has_target else state.actor.params


class DeterministicActor(BaseActor):
    """DDPG (Lillicrap et al. 2016) and, with smoothing noise, TD3 (Fujimoto et al. 2018)."""

    n_actor_critics = 1

    def propose(self, head: Float[Array, "batch actions"], noise: Float[Array, "batch actions"]) -> Proposal:
        limit = self.config.target_noise_clip
        smoothing = (self.config.target_policy_noise * noise).clip(-limit, limit)
        return Proposal((jnp.tanh(head) + smoothing).clip(-1, 1), jnp.zeros(len(head)))

    def limited(self, noise: Array, stats: RunningStats, batch: Batch) -> Array:
        if self.constraint.weight is not None:
            return noise
        most = largest_noise(stats.action_spread, batch.raw.constraint)[:, None]
        return noise * most / jnp.maximum(self.config.target_policy_noise, most)

    def row_losses(self, head: Array, inputs: ActorInputs) -> tuple[Array, Array]:
        action = jnp.tanh(head)
        q = self.constraint.continuous(action, action, inputs)
        return self.config.saturation_penalty * (head**2).sum(-1) - q, jnp.zeros(len(head))

    @property
    def target_entropy(self) -> None:
        return None

    def bootstrap_params(self, state: LearnerState) -> Params:
        return state.actor.target_params


class KLActor(BaseActor):
    """The energy policy (the paper's 4.6 to 4.8). It is regularised towards π_k, a copy frozen for each round k."""

    def polyak_rate(self, updates: Array) -> Array:
        return (updates % self.config.round_length == 0).astype(jnp.float32)

    def _frozen_head(self, inputs: ActorInputs) -> Array:
        return self.network.apply(inputs.state.actor.target_params, inputs.batch.seen)

    @property
    def _value_unit(self) -> Array:
        """The paper's β is for action values scaled by 1 − γ."""
        return maximum(1 - self.config.gamma, 1e-3)


class ContinuousKLActor(KLActor):
    """A tanh-Gaussian that maximises Q − β KL(π ‖ π_k), with a floor on its entropy."""

    def propose(self, head: Float[Array, "batch outputs"], noise: Float[Array, "batch actions"]) -> Proposal:
        return Proposal(_sample(head, noise).action, jnp.zeros(len(head)))

    def row_losses(self, head: Array, inputs: ActorInputs) -> tuple[Array, Array]:
        config = self.config
        action, entropy = _sample(head, inputs.noise)
        beta = config.kl_weight * (math.sqrt(config.rounds) / self._value_unit if config.rounds else 1)
        divergence = _GAUSSIAN.kl(head, self._frozen_head(inputs))
        q = self.constraint.continuous(action, _GAUSSIAN.mode(head), inputs)
        return beta * divergence - q - inputs.state.alpha * entropy, entropy


class DiscreteKLActor(KLActor):
    """π_k = softmax(f_k / τ_k), where the energy f is fitted by regression. That is π_{k+1} ∝ π_k · exp(Q_k / β_k).

    With `rounds` set, τ follows the paper's schedule. Otherwise τ is α, and old rounds are forgotten.
    """

    def propose(self, head: Float[Array, "batch actions"], noise: Array) -> Proposal:
        return Proposal(jax.nn.softmax(head), jnp.zeros(len(head)))

    def row_losses(self, head: Array, inputs: ActorInputs) -> tuple[Array, Array]:
        q = self.constraint.discrete(inputs)
        # The softmax ignores a state's constant, and the network fits the differences better without it.
        masks = inputs.batch.masks
        advantage = q - q.mean(-1, keepdims=True, where=masks)
        if masks is not None:
            # A closed action's Q is never trained. As the worst, it is not chosen even by a caller that gives no masks.
            advantage = jnp.where(masks, advantage, advantage.min(-1, keepdims=True, where=masks, initial=0) - 0.1)
        smallest_step = 0.0 if self.config.rounds else self.config.energy_step
        target = energy_target(self._frozen_head(inputs), advantage, self._round(inputs.state), smallest_step)
        logits = self.network.apply(self.acting_params(inputs.state), inputs.batch.seen)
        log_probs = Categorical().log_probs(masked(logits, masks))
        return ((head - target) ** 2).mean(-1), -(jnp.exp(log_probs) * log_probs).sum(-1)

    def acting_as(self, state: LearnerState, clone: Params) -> LearnerState:
        sharpness = self._sharpness(state)
        # The paper's schedule starts from the uniform policy, whatever the energy.
        return super().acting_as(state, self.network.scale_output(clone, 1 / sharpness)) if sharpness else state

    def entropy_to_hold(self, inputs: ActorInputs) -> Array:
        """Returns `target_entropy`, or less where fewer actions are open."""
        assert self.target_entropy is not None
        if inputs.batch.masks is None:
            return self.target_entropy
        room = jnp.log(jnp.minimum(inputs.batch.masks.sum(-1), 4)).mean() / math.log(min(self.layout.actions, 4))
        return self.target_entropy * room

    @property
    def target_entropy(self) -> float | None:
        return None if self.config.rounds else super().target_entropy

    @property
    def acts_with_target(self) -> bool:
        return True

    def acting_params(self, state: LearnerState) -> Params:
        """Returns f_k with 1 / τ_k folded into its last layer, so that it gives logits."""
        return self.network.scale_output(state.actor.target_params, self._sharpness(state))

    def _sharpness(self, state: LearnerState) -> Array:
        config = self.config
        if config.rounds:
            sharpness = self._value_unit * inverse_temperature(self._round(state), config.kl_weight, config.rounds)
        else:
            sharpness = 1 / state.alpha
        return namespace(state.actor.updates).asarray(sharpness, "float32")

    def _round(self, state: LearnerState) -> Array:
        return state.actor.updates // self.config.round_length

    def _usual_entropy(self) -> float:
        return 0.5 * math.log(min(self.layout.actions, 4))


def actor_of(config: Config, layout: RowLayout) -> BaseActor:
    kind: type[BaseActor] = SACActor if config.algo == "sac" else DeterministicActor
    if config.algo == "energy":
        kind = DiscreteKLActor if layout.discrete else ContinuousKLActor
    network = actor_network_of(config, layout.actions, layout.discrete)
    return kind(config, layout, network, BehaviourConstraint(config.behaviour_weight))


def energy_target(energy: Array, q: Array, k: Array, smallest_step: Array = 0.0) -> Array:
    """Returns what f_{k+1} regresses on: (k f_k + Q_k) / (k + 1). A `smallest_step` above 0 forgets old rounds."""
    return energy + namespace(q).maximum(1 / (k + 1), smallest_step) * (q - energy)


def inverse_temperature(k: Array, beta: Array, rounds: int) -> Array:
    """Returns 1 / τ_k, where τ_k = β√K / k for K rounds."""
    return k / (beta * math.sqrt(rounds))


def _sample(head: Array, noise: Array) -> Proposal:
    latent = _GAUSSIAN.sample(head, noise)
    return Proposal(_GAUSSIAN.to_unit(latent), -_GAUSSIAN.log_prob(head, latent))
