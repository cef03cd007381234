"""The models that a critic target may own: R̂, and the separate network of Q̂ and V̂."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.inference.network import (
    Affine,
    Network,
    forward,
    initial_critic,
    initial_network,
    min_q,
    plain_affine,
)
from dropac.learner.batch import Batch
from dropac.learner.critics import trained_affine
from dropac.learner.state import RunningStats
from dropac.maths.arrays import Array, namespace


def initial_reward_model(rng: np.random.Generator, config: Config, layout: RowLayout) -> Network:
    outcome = layout.features + 1 if config.reward_inputs == "transition" else 0
    return initial_network(rng, [layout.features + layout.actions + outcome, *config.reward_hidden, 1])


def predicted_reward(
    model: Network, batch: Batch, scales: RunningStats, config: Config, affine: Affine = plain_affine
) -> Float[Array, " rows"]:
    """R̂ in the reward's own units. The network itself predicts the standardised reward."""
    inputs = [batch.observation, batch.action]
    if config.reward_inputs == "transition":
        inputs += [batch.next_observation, batch.raw.terminated[:, None]]
    standardised = forward(model, namespace(batch.action).concatenate(inputs, -1), affine=affine)[:, 0]
    return scales.reward_mean + scales.reward_spread * standardised


def reward_model_loss(model: Network, batch: Batch, scales: RunningStats, config: Config) -> Float[Array, ""]:
    """Equation 3.3. Squared error, because clipping or a median picks the wrong action when a reward is rare."""
    predicted = predicted_reward(model, batch, scales, config, trained_affine)
    return (((predicted - batch.raw.reward) / scales.reward_spread) ** 2).mean()


class ValueModel(NamedTuple):
    """One network with two outputs. The action joins after the trunk, so V̂ cannot depend on it."""

    trunk: Network
    q_head: Network
    value_head: Network

    @classmethod
    def initial(cls, rng: np.random.Generator, config: Config, layout: RowLayout) -> "ValueModel":
        width = config.hidden[0]
        return cls(
            initial_network(rng, [layout.features, width]),
            initial_critic(rng, width, layout.actions, layout.discrete, config.hidden[1:] or [width]),
            initial_network(rng, [width, *config.hidden[1:], 1]),
        )

    def q(self, observation: Array, action: Array, config: Config) -> Float[Array, " rows"]:
        return min_q([self.q_head], self._features(observation), action, config.normalise_critic)

    def value(self, observation: Array, config: Config) -> Float[Array, " rows"]:
        return forward(self.value_head, self._features(observation), config.normalise_critic)[:, 0]

    def _features(self, observation: Array) -> Array:
        return namespace(observation).maximum(forward(self.trunk, observation), 0.0)
