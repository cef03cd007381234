"""What the data so far says: the encoder, the reward's scale and η."""

from typing import Any

import numpy as np

from dropac.config import Config
from dropac.data.replay import Rows
from dropac.inference.network import Encoder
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
        self._one_hot = Encoder.identity(self.layout.categories)
        self.observations, self.rewards = Moments.empty(spaces.observations.size), Moments.empty()
        self.largest_reward = 0.0
        self.scored = np.zeros((2, 0))
        """Recent rewards, and the reward model's residuals on them."""

    def observe(self, rows: Rows) -> None:
        self.observations = self.observations.merged(self._one_hot.moments(rows.observation))
        self.rewards = self.rewards.including(rows.reward)
        self.largest_reward = max(self.largest_reward, float(np.abs(rows.reward).max()))

    def score(self, rewards: np.ndarray, predicted: np.ndarray) -> None:
        self.scored = np.concatenate([self.scored, [rewards, rewards - predicted]], 1)[:, -HISTORY:]

    def unexplained(self) -> float | None:
        return unexplained_share(self.scored[0], self.scored[1], float(self.rewards.variance))

    def scales(self) -> RunningStats:
        config, seen = self.config, self.observations
        if config.normalise_observations:
            encoder = Encoder.standardising(seen.mean, seen.spread(), self.layout.categories)
        else:
            encoder = self.layout.unscaled_encoder()
        eta = config.eta
        if eta is None:
            eta = adapted_eta(self.scored[0], self.scored[1], float(self.rewards.variance))
        magnitude = self.rewards.magnitude()
        # The floor keeps the reward model's errors small beside a reward that never varies.
        spread = max(np.sqrt(self.rewards.variance), 1e-3 * magnitude)
        decay = config.reward_decay * np.sqrt(_USUAL_ROWS / max(self.rewards.total, _USUAL_ROWS / 5))
        numbers = (self.rewards.mean, spread, config.reward_unit * magnitude if config.scale_rewards else 1, eta, decay)
        return RunningStats(encoder, *map(np.float32, numbers))

    def to_tree(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("observations", "rewards", "largest_reward", "scored")}

    def restore(self, tree: dict[str, Any]) -> None:
        self.observations, self.rewards = Moments(*tree["observations"]), Moments(*tree["rewards"])
        self.largest_reward, self.scored = tree["largest_reward"], tree["scored"]
