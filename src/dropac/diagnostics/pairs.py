"""The fixed state-action pairs at which everything is measured."""

from typing import NamedTuple

import numpy as np

from dropac.inference.network import Network
from dropac.maths.distributions import Categorical
from dropac.runs.checkpoint import Snapshot

_SAMPLED_ACTIONS, _LIKELIEST_ACTIONS = 2, 4


class Pairs(NamedTuple):
    observation: np.ndarray
    """[states, features], normalised."""
    latents: np.ndarray
    """[states, actions, size]"""
    weights: np.ndarray
    """[states, actions]: each action's share of the policy's expectation at its state."""

    @classmethod
    def at(cls, features: np.ndarray, loop: Snapshot, rng: np.random.Generator) -> "Pairs":
        """A few of the policy's actions at each state: the likeliest if they are discrete, and else draws."""
        observation, head = loop.stats.encoder(features), loop.policy.head(features)
        if not loop.learner.layout.discrete:
            latents = loop.learner.distribution.draw(np.repeat(head[:, None], _SAMPLED_ACTIONS, 1), rng)
            return cls(observation, latents, np.full(latents.shape[:2], 1 / _SAMPLED_ACTIONS))
        chosen = np.argsort(-head, stable=True)[:, :_LIKELIEST_ACTIONS]
        weights = np.exp(Categorical().log_probs(np.take_along_axis(head, chosen, 1).astype(float)))
        return cls(observation, (chosen[..., None] == np.arange(head.shape[1])).astype(np.float32), weights)

    def q(self, loop: Snapshot, critics: tuple[Network, ...]) -> np.ndarray:
        """[states, actions], in the reward's units."""
        observation = np.repeat(self.observation[:, None], self.latents.shape[1], 1)
        values = loop.learner.q(critics, observation, loop.learner.distribution.to_unit(self.latents))
        return values.astype(float) * float(loop.stats.reward_scale)
