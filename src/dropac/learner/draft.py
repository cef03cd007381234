"""The paper's draft as it is printed, so that it can be checked: its value model, and equations 3.1 and 3.2.

The default target uses none of this.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dropac.config import Config
from dropac.inference.network import MLP, Params, QNetwork
from dropac.learner.models import Model, ModelInputs
from dropac.learner.targets import CriticTarget, Regression, Terms, ValueModelTerms, trace_coefficients, traced
from dropac.maths.arrays import Array, namespace
from dropac.maths.recursion import trace_coefficient


class ValueParams(NamedTuple):
    trunk: Params
    q_head: Params
    value_head: Params


class ValueModel(Model):
    """One network with the outputs Q̂ and V̂. The action joins after the trunk, so V̂ cannot depend on it."""

    def init(self, rng: np.random.Generator) -> ValueParams:
        width = self.config.hidden[0]
        trunk = self._trunk.init(rng, self.layout.features)
        return ValueParams(trunk, self._q_head.init(rng, width), self._value_head.init(rng, width))

    def q(self, params: ValueParams, observation: Array, action: Array) -> Float[Array, " batch"]:
        return self._q_head.apply(params.q_head, self._hidden(params, observation), action)

    def value(self, params: ValueParams, observation: Array) -> Float[Array, " batch"]:
        return self._value_head.apply(params.value_head, self._hidden(params, observation))[:, 0]

    def loss(self, params: ValueParams, inputs: ModelInputs) -> Float[Array, ""]:
        """Q̂ learns by equation 3.4, on R̂. V̂ regresses on Q̂(s, a ~ π): by TD it would learn μ's value."""
        learner, stats, state, batch, noise = inputs
        own = state.models["value"]

        def soft_value(of: ValueParams, observation: Array, noise: Array) -> Array:
            proposal = learner.actor.propose(learner.policy_head(state, observation), noise)
            return self.q(of, observation, proposal.action) + state.alpha * proposal.entropy_bonus

        discount = self.config.gamma * (1 - batch.raw.terminated)
        reward = stats.to_critic_units(learner.predicted_reward(state, batch, stats), discount)
        next_value = soft_value(own.target_params, batch.next_observation, noise[1])
        q_target = reward + discount * next_value
        value_target = soft_value(own.params, batch.observation, noise[0])
        q_error = self.q(params, batch.observation, batch.action) - q_target
        return jnp.mean(q_error**2 + (self.value(params, batch.observation) - value_target) ** 2)

    def terms(self, params: ValueParams, inputs: ModelInputs) -> dict[str, Any]:
        learner, _, state, batch, noise = inputs
        proposal = learner.actor.propose(learner.policy_head(state, batch.observation), noise[0])
        outputs = ValueModelTerms(
            q=self.q(params, batch.observation, batch.action),
            policy_q=self.q(params, batch.observation, proposal.action),
            value=self.value(params, batch.observation),
            next_q=self.q(params, batch.next_observation, batch.next_action),
            next_value=self.value(params, batch.next_observation),
        )
        return {"model": outputs}

    def _hidden(self, params: ValueParams, observation: Array) -> Array:
        return namespace(observation).maximum(self._trunk.apply(params.trunk, observation), 0.0)

    @property
    def _trunk(self) -> MLP:
        return MLP((), self.config.hidden[0])

    @property
    def _q_head(self) -> QNetwork:
        hidden = self.config.hidden[1:] or self.config.hidden
        return QNetwork(self.layout.actions, self.layout.discrete, hidden, self.config.normalise_critic)

    @property
    def _value_head(self) -> MLP:
        return MLP(self.config.hidden[1:], 1, self.config.normalise_critic)


def doubly_robust_separate(terms: Terms, config: Config) -> Regression:
    """The `dr` target, with Q̂ and V̂ from the value model in place of the target critics."""
    assert terms.model is not None
    coefficients = trace_coefficients(terms, config)
    return traced(terms, terms.denoised_reward, terms.model.next_value, terms.model.next_q, coefficients)


def equation_3_1(terms: Terms, config: Config) -> Regression:
    """Q̂(s, π(s)) + [r + γ Q(s′, π(s′)) − V̂(s)]"""
    assert terms.model is not None
    return Regression(terms.model.policy_q + terms.reward + terms.discount * terms.next_value - terms.model.value)


def equation_3_2(terms: Terms, config: Config) -> Regression:
    """Q̂(s, a) + ρ [r + γ Q(s′, a′) − V̂(s)], with ρ clipped, and 1 for a deterministic actor."""
    assert terms.model is not None
    ratio = trace_coefficient(terms.log_ratio, 1.0, 1.0, config.ratio_cap) if config.algo == "sac" else 1.0
    following = jnp.where(terms.continues > 0, terms.next_q + terms.entropy_bonus, terms.next_value)
    return Regression(terms.model.q + ratio * (terms.reward + terms.discount * following - terms.model.value))


DRAFT_TARGETS = {
    "dr-separate": CriticTarget(doubly_robust_separate, "reward-and-value"),
    "eq3.1": CriticTarget(equation_3_1, "reward-and-value"),
    "eq3.2": CriticTarget(equation_3_2, "reward-and-value"),
}
