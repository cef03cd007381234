"""How a policy proposes the action that is bootstrapped from, and how it improves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.inference.network import Layer, Network, forward
from dropac.learner.batch import Batch
from dropac.learner.state import LearnerState, alpha_of
from dropac.maths.arrays import Array, maximum, namespace
from dropac.maths.distributions import Categorical, SquashedGaussian

_GAUSSIAN = SquashedGaussian()


class Proposal(NamedTuple):
    action: Array
    """In the unit box; for discrete actions, their probabilities, in which the critic is linear."""
    entropy_bonus: Array
    """−log π of the action for a policy whose value includes it, else 0."""


class ActorInputs(NamedTuple):
    """What an actor's loss may read besides the actor's output."""

    state: LearnerState
    batch: Batch
    noise: Array
    q: Callable[[Array | None], Array]
    """The critics at the batch's states: of an action, or of every discrete action if given None."""
    rarity: Array | None


@dataclass(frozen=True)
class PolicyRule(ABC):
    config: Config
    actions: int

    outputs_per_action: ClassVar[int] = 1
    n_actor_critics: ClassVar[int | None] = None

    @property
    def target_entropy(self) -> float | None:
        """The entropy that α is tuned to hold, or None for a policy with no α."""
        return self._usual_entropy() if self.config.target_entropy is None else self.config.target_entropy

    @property
    def keeps_copy(self) -> bool:
        """Whether the actor has a slow copy: a Polyak average, or the frozen policy of a round."""
        return True

    @property
    def acts_with_copy(self) -> bool:
        return self.config.average_actor

    def acting_actor(self, state: LearnerState) -> Network:
        return state.actor.target_params if self.acts_with_copy else state.actor.params

    def evaluated_actor(self, state: LearnerState) -> Network:
        return self.acting_actor(state)

    def delivered_actor(self, state: LearnerState) -> Network:
        """That of the policy which is saved and scored."""
        return self.acting_actor(state)

    def copy_rate(self, updates: Array) -> Array:
        """How far the slow copy moves towards the actor after this many actor updates."""
        return self.config.tau

    @abstractmethod
    def propose(self, head: Array, noise: Array) -> Proposal: ...

    @abstractmethod
    def loss(self, head: Array, given: ActorInputs) -> tuple[Array, Array]:
        """Each row's loss, and the policy's entropy there."""

    def _usual_entropy(self) -> float:
        return self.config.action_entropy * self.actions

    def _constrained(self, value: Array, mode: Array, batch: Batch) -> Float[Array, " rows"]:
        """Q less a pull towards a log's actions, in proportion to Q's size (TD3+BC, Fujimoto & Gu 2021)."""
        if not self.config.behaviour_weight:
            return value
        weight = self.config.behaviour_weight * jax.lax.stop_gradient(jnp.abs(value).mean())
        return value - weight * batch.raw.constraint * ((mode - batch.action) ** 2).mean(-1)


class SACActor(PolicyRule):
    """SAC (Haarnoja et al. 2018)."""

    outputs_per_action = 2

    @property
    def keeps_copy(self) -> bool:
        return self.config.average_actor or self.config.policy_tau < 1

    def delivered_actor(self, state: LearnerState) -> Network:
        return state.actor.target_params if self.keeps_copy else state.actor.params

    def copy_rate(self, updates: Array) -> Array:
        if self.config.average_actor:
            return self.config.tau
        # Early on it reaches back over a quarter of the updates at most, so that a short run's policy does not lag.
        return jnp.maximum(self.config.policy_tau, 4 / (updates + 3))

    def propose(self, head: Float[Array, "rows outputs"], noise: Float[Array, "rows actions"]) -> Proposal:
        return _sampled(head, noise)

    def loss(self, head: Array, given: ActorInputs) -> tuple[Array, Array]:
        action, entropy = _sampled(head, given.noise)
        value = self._constrained(given.q(action), _GAUSSIAN.mode(head), given.batch)
        return -value - alpha_of(given.state) * entropy, entropy


class Deterministic(PolicyRule):
    """DDPG (Lillicrap et al. 2016) and, with smoothing noise, TD3 (Fujimoto et al. 2018)."""

    n_actor_critics = 1

    @property
    def target_entropy(self) -> None:
        return None

    def evaluated_actor(self, state: LearnerState) -> Network:
        return state.actor.target_params

    def propose(self, head: Float[Array, "rows actions"], noise: Float[Array, "rows actions"]) -> Proposal:
        limit = self.config.target_noise_clip
        smoothing = (self.config.target_policy_noise * noise).clip(-limit, limit)
        return Proposal((jnp.tanh(head) + smoothing).clip(-1, 1), jnp.zeros(len(head)))

    def loss(self, head: Array, given: ActorInputs) -> tuple[Array, Array]:
        action = jnp.tanh(head)
        value = self._constrained(given.q(action), action, given.batch)
        return self.config.saturation_penalty * (head**2).sum(-1) - value, jnp.zeros(len(head))


class KLActor(PolicyRule):
    """A policy that is regularised towards π_k, a copy frozen at the start of each round."""

    def copy_rate(self, updates: Array) -> Array:
        return (updates % self.config.round_length == 0).astype(jnp.float32)

    @property
    def _value_unit(self) -> Array:
        """The paper's β is for action values scaled by 1 − γ."""
        return maximum(1 - self.config.gamma, 1e-3)


class ContinuousEnergy(KLActor):
    """A tanh-Gaussian that maximises Q − β KL(π ‖ π_k), with a floor on its entropy (4.6)."""

    outputs_per_action = 2

    def propose(self, head: Float[Array, "rows outputs"], noise: Float[Array, "rows actions"]) -> Proposal:
        return Proposal(_sampled(head, noise).action, jnp.zeros(len(head)))

    def loss(self, head: Array, given: ActorInputs) -> tuple[Array, Array]:
        config, (action, entropy) = self.config, _sampled(head, given.noise)
        beta = config.kl_weight * (math.sqrt(config.rounds) / self._value_unit if config.rounds else 1)
        divergence = _GAUSSIAN.kl(head, forward(given.state.actor.target_params, given.batch.observation))
        value = self._constrained(given.q(action), _GAUSSIAN.mode(head), given.batch)
        return beta * divergence - value - alpha_of(given.state) * entropy, entropy


class DiscreteEnergy(KLActor):
    """π_k = softmax(f_k / τ_k), with the energy f fitted by regression (4.8).

    With `rounds` set, τ follows the paper's schedule. Otherwise it is α, and old rounds are forgotten.
    """

    @property
    def target_entropy(self) -> float | None:
        return None if self.config.rounds else super().target_entropy

    @property
    def acts_with_copy(self) -> bool:
        return True

    def acting_actor(self, state: LearnerState) -> Network:
        """f_k with 1 / τ_k folded into its last layer, so that it gives logits."""
        config, (*hidden, last) = self.config, state.actor.target_params
        if config.rounds:
            k = state.actor.adam.count // config.round_length
            sharpness = self._value_unit * inverse_temperature(k, config.kl_weight, config.rounds)
        else:
            sharpness = 1 / alpha_of(state)
        sharpness = namespace(last.bias).asarray(sharpness, "float32")
        return (*hidden, Layer(last.weight * sharpness, last.bias * sharpness))

    def propose(self, head: Float[Array, "rows actions"], noise: Array) -> Proposal:
        return Proposal(jax.nn.softmax(head), jnp.zeros(len(head)))

    def loss(self, head: Array, given: ActorInputs) -> tuple[Array, Array]:
        config, state, batch, q = self.config, given.state, given.batch, given.q(None)
        if given.rarity is not None:
            q = q - config.behaviour_weight * jnp.abs(q).mean() * batch.raw.constraint[:, None] * given.rarity
        # The softmax ignores a state's constant, and the network fits the differences better without it.
        advantage = q - q.mean(-1, keepdims=True)
        k, step = state.actor.adam.count // config.round_length, 0.0 if config.rounds else config.energy_step
        target = energy_target(forward(state.actor.target_params, batch.observation), advantage, k, step)
        log_probs = Categorical().log_probs(forward(self.acting_actor(state), batch.observation))
        return ((head - target) ** 2).mean(-1), -(jnp.exp(log_probs) * log_probs).sum(-1)

    def _usual_entropy(self) -> float:
        return 0.5 * math.log(min(self.actions, 4))


def _sampled(head: Array, noise: Array) -> Proposal:
    latent = _GAUSSIAN.sample(head, noise)
    return Proposal(_GAUSSIAN.to_unit(latent), -_GAUSSIAN.log_prob(head, latent))


def policy_rule(config: Config, layout: RowLayout) -> PolicyRule:
    if config.algo == "energy":
        return (DiscreteEnergy if layout.discrete else ContinuousEnergy)(config, layout.actions)
    return (SACActor if config.algo == "sac" else Deterministic)(config, layout.actions)


def energy_target(energy: Array, q: Array, k: Array, smallest_step: float = 0.0) -> Array:
    """What f_{k+1} regresses on: (k f_k + Q_k) / (k + 1). A `smallest_step` above 0 forgets old rounds."""
    return energy + namespace(q).maximum(1 / (k + 1), smallest_step) * (q - energy)


def inverse_temperature(k: Array, beta: float, rounds: int) -> Array:
    """1 / τ_k"""
    return k / (beta * math.sqrt(rounds))
