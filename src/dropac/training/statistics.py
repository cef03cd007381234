"""Running statistics of the data so far, from which the encoder, the reward's scale and η follow."""

import math
from typing import Any

import numpy as np

from dropac.config import Config
from dropac.data.outliers import USUAL_SHARE, Outlier, ReadingFilter, RewardSizes
from dropac.data.replay import Rows
from dropac.inference.encoder import Encoder
from dropac.inference.history import History
from dropac.inference.spaces import Spaces
from dropac.learner.denoising import HISTORY, adapted_eta, predicts_rewards, reward_slopes, unexplained_share
from dropac.learner.state import RunningStats
from dropac.maths.moments import Moments

_USUAL_ROWS = 10_000
"""At this many rewards, the reward model's decay is `reward_decay`. It then falls as their mean's error does."""
_TURN_ROWS = 10_000
_WORTH_A_NEW_OFFSET = 30
"""A new value offset must make the rewards this many times smaller, because the critics have to adapt to it."""
_LINEAR_VALUES = 20
"""With rare large rewards, the critics' outputs are stretched beyond this many usual rewards."""
_SMALLEST_USUAL_SHARE = 1 / 300
"""The unit is at least this share of all rewards' size. Smaller rewards decide little, and would slow the critics."""
_EFFORT_WEIGHT = 1.5
_EFFORT_Z = 2.5
"""Low, so that a charge for effort shows under heavy noise too. The test is made only once."""
_EFFORT_SHARE = 1 / 3
"""A charge counts if it takes this share of the mean reward's size from random actions."""
_NEAR_THE_MIDDLE = 0.2
"""The largest root mean square of the best action at which a pull towards 0 is safe."""


class Statistics:
    def __init__(self, config: Config, spaces: Spaces) -> None:
        self.config = config
        self.layout = spaces.observations
        self.history = History.of(config, self.layout.categories, spaces.actions.size)
        self.categories = self.history.stacked_categories or self.layout.categories
        self._one_hot = Encoder.identity(self.categories)
        self.observations = Moments.empty(len(self._one_hot.mean))
        self.zeros: np.ndarray | None = np.zeros(len(self.categories), np.int64)
        """How often each value was exactly 0. None for a run from an older file, which keeps its scaling."""
        self.rewards = Moments.empty()
        self.usual_rewards = Moments.empty()
        """Without the rare large ones."""
        self.last_rewards: Moments | None = Moments.empty()
        """The usual rewards of steps that terminated. None for a run of format version 3 or below, which lacks them."""
        self.value_offset = 0.0
        self.readings = ReadingFilter()
        self.sizes = RewardSizes()
        self.scored = np.zeros((2, 0))
        """Recent rewards, and the reward model's residuals on them."""
        self.most_noise = math.inf
        """The latest limit from `noise_between_neighbours`."""
        self.model_has_signal = False
        """Whether the rewards have been seen to tell steps apart, or a termination has made their mean matter."""
        self.action_spread = 1.0
        self.charges_effort = False

    def observe(self, rows: Rows) -> tuple[list[Outlier], Outlier | None]:
        """Takes in new rows. Returns the wild readings and the wild reward that it has left out."""
        total = self.observations.total + len(rows.reward)
        values, wild_readings = self.readings.tamed(rows.observation, self.categories, total)
        self.observations = self.observations.merged(self._one_hot.moments(values))
        if self.zeros is not None:
            self.zeros = self.zeros + (values == 0).sum(0)
        terminated = rows.terminated > 0
        has_endings = bool(terminated.any())
        self.model_has_signal |= has_endings
        counts, is_usual, wild_reward = self.sizes.sort(rows.reward, terminated)
        counted, usual = rows.reward[counts], rows.reward[is_usual]
        if len(counted):
            moments = Moments.of(counted)
            self.rewards = self.rewards.merged(moments)
        if len(usual):
            # Each is all the rewards up to some size, so with the same number they are the same.
            self.usual_rewards = self.usual_rewards.merged(moments if len(usual) == len(counted) else Moments.of(usual))
        if self.last_rewards is not None and has_endings and (is_last := is_usual & terminated).any():
            self.last_rewards = self.last_rewards.merged(Moments.of(rows.reward[is_last]))
        if self.last_rewards is not None and self.config.scale_rewards and self.usual_rewards.variance > 0:
            self._choose_offset()
        return wild_readings, wild_reward

    def score(self, rewards: np.ndarray, predicted: np.ndarray) -> None:
        """Records the reward model's errors on consecutive rewards."""
        self.scored = np.concatenate([self.scored, [rewards, rewards - predicted]], 1)[:, -HISTORY:]
        self.model_has_signal = self.model_has_signal or predicts_rewards(*self.scored)

    def judge_effort(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        """Finds out whether rewards fall as actions leave the middle. Only random actions show that they are the cause.

        It fits r = b · a − charge · |a|², which is highest at a = b / (2 · charge).
        """
        efforts = (actions.astype(float) ** 2).sum(1)
        (charge,), (error,) = reward_slopes(-efforts[:, None], rewards)
        slopes, errors = reward_slopes(actions, rewards)
        # Chance alone gives each slope's square a mean of error², and their mean a spread of error² √(2 / count).
        sure_square = np.mean(slopes**2 - errors**2 * (1 + _EFFORT_Z * math.sqrt(2 / len(slopes))))
        is_clear = charge > _EFFORT_Z * error
        is_large = charge * efforts.mean() > _EFFORT_SHARE * abs(rewards.mean())
        is_central = sure_square < (2 * charge * _NEAR_THE_MIDDLE) ** 2
        self.charges_effort = bool(is_clear and is_large and is_central)

    def unexplained(self) -> float | None:
        return unexplained_share(self.scored[0], self.scored[1], float(self.rewards.variance))

    def current(self) -> RunningStats:
        """Returns what the update needs to know of the data so far."""
        config, rewards = self.config, self.rewards
        usual = self._magnitude(self.value_offset)
        magnitude = math.sqrt(usual**2 + max(rewards.variance - self.usual_rewards.variance, 0))
        stretches = config.scale_rewards and USUAL_SHARE * rewards.total <= self.usual_rewards.total < rewards.total
        unit = max(usual, _SMALLEST_USUAL_SHARE * magnitude) if stretches else magnitude
        return RunningStats(
            encoder=self._encoder(),
            reward_mean=np.float32(rewards.mean),
            # The floor keeps the reward model's errors small beside a reward that never varies.
            reward_spread=np.float32(max(np.sqrt(rewards.variance), 1e-3 * magnitude)),
            reward_scale=np.float32(config.reward_unit * unit if config.scale_rewards else 1),
            eta=np.float32(self._eta()),
            reward_decay=np.float32(config.reward_decay * np.sqrt(_USUAL_ROWS / max(rewards.total, _USUAL_ROWS / 5))),
            value_offset=np.float32(self.value_offset),
            value_stretch=np.float32(config.reward_unit / _LINEAR_VALUES if stretches else 0),
            reward_limit=np.float32(self.sizes.limit),
            action_spread=np.float32(self.action_spread),
            effort_weight=np.float32(_EFFORT_WEIGHT * self.charges_effort),
        )

    def to_tree(self) -> dict[str, Any]:
        return {
            "observations": self.observations,
            "zeros": self.zeros,
            "rewards": self.rewards,
            "usual_rewards": self.usual_rewards,
            "last_rewards": self.last_rewards,
            "value_offset": self.value_offset,
            "readings": self.readings.to_tree(),
            "sizes": vars(self.sizes).copy(),
            "most_noise": np.array(self.most_noise),
            "model_has_signal": self.model_has_signal,
            "scored": self.scored,
            "action_spread": self.action_spread,
            "charges_effort": self.charges_effort,
        }

    def restore(self, tree: dict[str, Any]) -> None:
        self.observations = Moments(*tree["observations"])
        self.zeros = tree.get("zeros")
        self.rewards = Moments(*tree["rewards"])
        self.last_rewards = tree["last_rewards"] and Moments(*tree["last_rewards"])
        self.value_offset = tree["value_offset"]
        self.scored = tree["scored"]
        self.action_spread = tree.get("action_spread", 1.0)
        self.charges_effort = tree.get("charges_effort", False)
        self.usual_rewards = Moments(*tree.get("usual_rewards", self.rewards))
        if "sizes" in tree:
            self.readings = ReadingFilter(**tree["readings"])
            self.sizes = RewardSizes(**tree["sizes"])
            self.most_noise = float(tree["most_noise"])
            self.model_has_signal = tree["model_has_signal"]
        else:
            # Files from before outliers were told apart count every value as usual.
            self.readings = ReadingFilter.trusting(len(self.layout.categories))
            self.sizes = RewardSizes(0.0, tree["largest_reward"], tree["largest_reward"])
            self.model_has_signal = True

    def _eta(self) -> float:
        if self.config.eta is not None:
            return self.config.eta
        # With no signal in sight, the residuals and the model take turns: one may hold rare rewards, and the other a
        # faint dense one.
        if not self.model_has_signal and self.rewards.total // _TURN_ROWS % 2 == 0:
            return 1.0
        return adapted_eta(self.scored[0], self.scored[1], float(self.rewards.variance), self.most_noise)

    def _choose_offset(self) -> None:
        """The critics see r − k · offset, where k is 1 − γ, or 1 at a termination. Least squares makes that small."""
        mean_rk, mean_kk = self._offset_moments()
        best = mean_rk / mean_kk if mean_kk else 0.0
        if self._magnitude(self.value_offset) > _WORTH_A_NEW_OFFSET * self._magnitude(best):
            self.value_offset = best

    def _offset_moments(self) -> tuple[float, float]:
        """Returns the means of r · k and of k²."""
        assert self.last_rewards is not None
        share = self.last_rewards.total / self.usual_rewards.total
        k = 1 - self.config.gamma
        return float(k * self.usual_rewards.mean + (1 - k) * share * self.last_rewards.mean), k**2 + (1 - k**2) * share

    def _magnitude(self, offset: float) -> float:
        """Returns the root mean square of the usual rewards that the critics would see, or 1 if they are all 0."""
        mean_square = float(self.usual_rewards.variance + self.usual_rewards.mean**2)
        if offset:
            mean_rk, mean_kk = self._offset_moments()
            mean_square += offset * (offset * mean_kk - 2 * mean_rk)
        return math.sqrt(mean_square) if mean_square > 1e-40 else 1.0

    def _encoder(self) -> Encoder:
        if not self.config.normalise_observations:
            return self.history.unscaled(self.layout.unscaled_encoder())
        spread = self.observations.spread() / self._damping()
        return Encoder.standardising(self.observations.mean, spread, self.categories)

    def _damping(self) -> np.ndarray | float:
        """Returns a factor for each feature, which is below 1 for a number that is mostly 0, such as a contact force.

        Its standard deviation is far below the size of its spikes, and many such spikes would drown the other features.
        With this factor, a spike has the same size however rare it is.
        """
        if self.zeros is None or not self.zeros.any():
            return 1.0
        share = 1 - self.zeros / self.observations.total
        is_damped = (share > 0) & (np.array(self.categories) == 0)
        return np.repeat(np.where(is_damped, np.sqrt(np.minimum(2 * share, 1)), 1), np.maximum(self.categories, 1))
