"""Running statistics of the data so far, from which the encoder, the reward's scale and η follow."""

from typing import Any

import numpy as np

from dropac.config import Config
from dropac.data.replay import Rows
from dropac.inference.encoder import Encoder
from dropac.inference.spaces import Spaces
from dropac.learner.denoising import HISTORY, adapted_eta, unexplained_share
from dropac.learner.state import RunningStats
from dropac.maths.moments import Moments

_USUAL_ROWS = 10_000
"""At this many rewards, the reward model's decay is `reward_decay`. It then falls as their mean's error does."""


class Statistics:
    def __init__(self, config: Config, spaces: Spaces) -> None:
        self.config = config
        self.layout = spaces.observations
        self.observations = Moments.empty(self.layout.size)
        self.rewards = Moments.empty()
        self.largest_reward = 0.0
        self.scored = np.zeros((2, 0))
        """Recent rewards, and the reward model's residuals on them."""
        self._one_hot = Encoder.identity(self.layout.categories)

    def observe(self, rows: Rows) -> None:
        self.observations = self.observations.merged(self._one_hot.moments(rows.observation))
        self.rewards = self.rewards.merged(Moments.of(rows.reward))
        self.largest_reward = max(self.largest_reward, float(np.abs(rows.reward).max()))

    def score(self, rewards: np.ndarray, predicted: np.ndarray) -> None:
        """Records the reward model's errors on consecutive rewards."""
        self.scored = np.concatenate([self.scored, [rewards, rewards - predicted]], 1)[:, -HISTORY:]

    def unexplained(self) -> float | None:
        return unexplained_share(self.scored[0], self.scored[1], float(self.rewards.variance))

    def current(self) -> RunningStats:
        """Returns what the update needs to know of the data so far."""
        config, rewards = self.config, self.rewards
        eta = config.eta
        if eta is None:
            eta = adapted_eta(self.scored[0], self.scored[1], float(rewards.variance))
        return RunningStats(
            encoder=self._encoder(),
            reward_mean=np.float32(rewards.mean),
            # The floor keeps the reward model's errors small beside a reward that never varies.
            reward_spread=np.float32(max(np.sqrt(rewards.variance), 1e-3 * rewards.magnitude())),
            reward_scale=np.float32(config.reward_unit * rewards.magnitude() if config.scale_rewards else 1),
            eta=np.float32(eta),
            reward_decay=np.float32(config.reward_decay * np.sqrt(_USUAL_ROWS / max(rewards.total, _USUAL_ROWS / 5))),
        )

    def to_tree(self) -> dict[str, Any]:
        return {
            "observations": self.observations,
            "rewards": self.rewards,
            "largest_reward": self.largest_reward,
            "scored": self.scored,
        }

    def restore(self, tree: dict[str, Any]) -> None:
        self.observations = Moments(*tree["observations"])
        self.rewards = Moments(*tree["rewards"])
        self.largest_reward = tree["largest_reward"]
        self.scored = tree["scored"]

    def _encoder(self) -> Encoder:
        if not self.config.normalise_observations:
            return self.layout.unscaled_encoder()
        return Encoder.standardising(self.observations.mean, self.observations.spread(), self.layout.categories)
