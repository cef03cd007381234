"""Running statistics of the data so far, from which the encoder, the reward's scale and η follow."""

import math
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
_WORTH_A_NEW_OFFSET = 30
"""A new value offset must make the rewards this many times smaller, because the critics have to adapt to it."""


class Statistics:
    def __init__(self, config: Config, spaces: Spaces) -> None:
        self.config = config
        self.layout = spaces.observations
        self.observations = Moments.empty(self.layout.size)
        self.rewards = Moments.empty()
        self.last_rewards: Moments | None = Moments.empty()
        """The rewards of steps that terminated. None for a run of format version 3 or below, which lacks them."""
        self.value_offset = 0.0
        self.largest_reward = 0.0
        self.scored = np.zeros((2, 0))
        """Recent rewards, and the reward model's residuals on them."""
        self._one_hot = Encoder.identity(self.layout.categories)

    def observe(self, rows: Rows) -> None:
        self.observations = self.observations.merged(self._one_hot.moments(rows.observation))
        self.rewards = self.rewards.merged(Moments.of(rows.reward))
        self.largest_reward = max(self.largest_reward, float(np.abs(rows.reward).max()))
        if self.last_rewards is not None and rows.terminated.any():
            self.last_rewards = self.last_rewards.merged(Moments.of(rows.reward[rows.terminated > 0]))
        if self.last_rewards is not None and self.config.scale_rewards and self.rewards.variance > 0:
            self._choose_offset()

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
        magnitude = self._magnitude(self.value_offset)
        return RunningStats(
            encoder=self._encoder(),
            reward_mean=np.float32(rewards.mean),
            # The floor keeps the reward model's errors small beside a reward that never varies.
            reward_spread=np.float32(max(np.sqrt(rewards.variance), 1e-3 * magnitude)),
            reward_scale=np.float32(config.reward_unit * magnitude if config.scale_rewards else 1),
            eta=np.float32(eta),
            reward_decay=np.float32(config.reward_decay * np.sqrt(_USUAL_ROWS / max(rewards.total, _USUAL_ROWS / 5))),
            value_offset=np.float32(self.value_offset),
        )

    def to_tree(self) -> dict[str, Any]:
        return {
            "observations": self.observations,
            "rewards": self.rewards,
            "last_rewards": self.last_rewards,
            "value_offset": self.value_offset,
            "largest_reward": self.largest_reward,
            "scored": self.scored,
        }

    def restore(self, tree: dict[str, Any]) -> None:
        self.observations = Moments(*tree["observations"])
        self.rewards = Moments(*tree["rewards"])
        self.last_rewards = tree["last_rewards"] and Moments(*tree["last_rewards"])
        self.value_offset = tree["value_offset"]
        self.largest_reward = tree["largest_reward"]
        self.scored = tree["scored"]

    def _choose_offset(self) -> None:
        """The critics see r − k · offset, where k is 1 − γ, or 1 at a termination. Least squares makes that small."""
        mean_rk, mean_kk = self._offset_moments()
        best = mean_rk / mean_kk if mean_kk else 0.0
        if self._magnitude(self.value_offset) > _WORTH_A_NEW_OFFSET * self._magnitude(best):
            self.value_offset = best

    def _offset_moments(self) -> tuple[float, float]:
        """Returns the means of r · k and of k²."""
        assert self.last_rewards is not None
        share = self.last_rewards.total / self.rewards.total
        k = 1 - self.config.gamma
        return float(k * self.rewards.mean + (1 - k) * share * self.last_rewards.mean), k**2 + (1 - k**2) * share

    def _magnitude(self, offset: float) -> float:
        """Returns the root mean square of the rewards that the critics would see, or 1 if they are all 0."""
        mean_square = float(self.rewards.variance + self.rewards.mean**2)
        if offset:
            mean_rk, mean_kk = self._offset_moments()
            mean_square += offset * (offset * mean_kk - 2 * mean_rk)
        return math.sqrt(mean_square) if mean_square > 1e-40 else 1.0

    def _encoder(self) -> Encoder:
        if not self.config.normalise_observations:
            return self.layout.unscaled_encoder()
        return Encoder.standardising(self.observations.mean, self.observations.spread(), self.layout.categories)
