"""The models that a critic target can own. Each trains beside the critics, on a minibatch of its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.data.spans import ROWS_PER_SPAN
from dropac.inference.network import MLP, Affine, Params, plain_affine
from dropac.learner.critics import trained_affine
from dropac.learner.state import Batch, LearnerState, RunningStats
from dropac.maths.arrays import Array, namespace

if TYPE_CHECKING:
    from dropac.learner.learner import Learner

_MANY_FEATURES = 64
"""With fewer, pruning gains little, and it removes the model's errors that make an actor try new things."""
_PRUNING_PER_DECAY = 0.06
_RANDOM_SQUARE_MEAN, _RANDOM_SQUARE_SPREAD = 1 / 3, 0.3
"""The mean and standard deviation of a², for an action that is uniform in [−1, 1]."""


class ModelInputs(NamedTuple):
    """What a model may read besides its own parameters."""

    learner: "Learner"
    stats: RunningStats
    state: LearnerState
    batch: Batch
    noise: Array


@dataclass(frozen=True)
class Model(ABC):
    config: Config
    layout: RowLayout

    @abstractmethod
    def init(self, rng: np.random.Generator) -> Any:
        """Returns random parameters."""

    @abstractmethod
    def loss(self, params: Any, inputs: ModelInputs) -> Float[Array, ""]: ...

    def terms(self, params: Any, inputs: ModelInputs) -> dict[str, Any]:
        """Returns further fields of `Terms`, for a target to read."""
        return {}

    def regularised(self, params: Any, stats: RunningStats, learning_rate: Array) -> Any:
        """Returns the parameters to keep after a gradient step."""
        return params


class RewardModel(Model):
    """R̂, which reads (s, a, s′, terminated) or (s, a)."""

    @property
    def network(self) -> MLP:
        return MLP(self.config.reward_hidden, 1)

    @property
    def prunes(self) -> bool:
        """Whether it drops the inputs that rewards do not follow. It then reads the action's effort too."""
        return self.config.reward_pruning and not self.layout.discrete and self.layout.features > _MANY_FEATURES

    def init(self, rng: np.random.Generator) -> Params:
        outcome = self.layout.features + 1 if self.config.reward_inputs == "transition" else 0
        return self.network.init(rng, self.layout.features + self.layout.actions + outcome + self.prunes)

    def predict(
        self, params: Params, batch: Batch, stats: RunningStats, affine: Affine = plain_affine
    ) -> Float[Array, " batch"]:
        """Returns R̂ in the reward's own units. The network itself predicts the standardised reward."""
        inputs = [batch.observation, batch.action]
        if self.config.reward_inputs == "transition":
            inputs += [batch.next_observation, batch.raw.terminated[:, None]]
        if self.prunes:
            inputs.append(_standardised_effort(batch.action))
        standardised = self.network.apply(params, namespace(batch.action).concatenate(inputs, -1), affine)[:, 0]
        return stats.reward_mean + stats.reward_spread * standardised

    def loss(self, params: Params, inputs: ModelInputs) -> Float[Array, ""]:
        """Equation 3.3. Squared error, because clipping or a median picks the wrong action when a reward is rare."""
        predicted = self.predict(params, inputs.batch, inputs.stats, trained_affine)
        errors = (predicted - inputs.batch.raw.reward) / inputs.stats.reward_spread
        if self.config.late_rewards:
            # Only each span's mean reward is known.
            errors = errors.reshape(-1, ROWS_PER_SPAN).mean(1)
        return (errors**2).mean()

    def regularised(self, params: Params, stats: RunningStats, learning_rate: Array) -> Params:
        # Adam divides by the gradient's size, so the same decay restrains the model more when rewards are noisier.
        decay = jnp.minimum(learning_rate * stats.reward_decay, 1)
        first, *rest = (layer._replace(weight=layer.weight * (1 - decay)) for layer in params)
        if self.prunes:
            first = first._replace(weight=_pruned(first.weight, _PRUNING_PER_DECAY * decay))
        return (first, *rest)


def _pruned(weight: Float[Array, "inputs units"], step: Array) -> Float[Array, "inputs units"]:
    """Takes a proximal step of the group lasso: each input's weights shrink together, and can reach 0.

    The step is smaller for a stronger input and 0 for the strongest, so that what rewards do follow keeps its size.
    """
    sizes = jnp.sqrt((weight**2).mean(1, keepdims=True)) + 1e-12
    return weight * jnp.maximum(1 - step * (1 / sizes - 1 / sizes.max()), 0)


def _standardised_effort(action: Float[Array, "batch actions"]) -> Float[Array, "batch 1"]:
    """Returns the sum of a². Rewards often charge for it, and each action's part is too faint to survive pruning."""
    return (action**2 - _RANDOM_SQUARE_MEAN).sum(-1, keepdims=True) / (_RANDOM_SQUARE_SPREAD * action.shape[-1] ** 0.5)
