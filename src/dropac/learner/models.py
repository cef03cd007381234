"""The models that a critic target can own. Each trains beside the critics, on a minibatch of its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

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

    def weight_decay(self, stats: RunningStats) -> Array | None:
        return None


class RewardModel(Model):
    """R̂, which reads (s, a, s′, terminated) or (s, a)."""

    @property
    def network(self) -> MLP:
        return MLP(self.config.reward_hidden, 1)

    def init(self, rng: np.random.Generator) -> Params:
        outcome = self.layout.features + 1 if self.config.reward_inputs == "transition" else 0
        return self.network.init(rng, self.layout.features + self.layout.actions + outcome)

    def predict(
        self, params: Params, batch: Batch, stats: RunningStats, affine: Affine = plain_affine
    ) -> Float[Array, " batch"]:
        """Returns R̂ in the reward's own units. The network itself predicts the standardised reward."""
        inputs = [batch.observation, batch.action]
        if self.config.reward_inputs == "transition":
            inputs += [batch.next_observation, batch.raw.terminated[:, None]]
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

    def weight_decay(self, stats: RunningStats) -> Array:
        # Adam divides by the gradient's size, so the same decay restrains the model more when rewards are noisier.
        return stats.reward_decay
