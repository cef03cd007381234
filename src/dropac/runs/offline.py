"""Turns a log into a buffer to learn from, and the episodes that score its progress."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dropac.config import Config
from dropac.data.logs.log import Log
from dropac.data.logs.rows import replay_of, spaces_of
from dropac.data.replay import Replay, RowLayout, require_memory
from dropac.envs.noise import corrupted_rewards
from dropac.inference.policy import Policy
from dropac.inference.spaces import Spaces
from dropac.learner.learner import Learner
from dropac.maths.streams import Purpose, stream
from dropac.ope.behaviour import training_propensities
from dropac.ope.progress import quick_value
from dropac.ope.provenance import remember


class Validation(NamedTuple):
    """Held-out episodes that score progress and choose the best policy."""

    log: Log
    marks: Any

    def score(self, policy: Policy) -> dict[str, Any]:
        """Discounted as in training: on long episodes, a short undiscounted fit is too unsteady to choose by."""
        gamma = policy.config.gamma
        value = quick_value(self.log, policy, gamma, policy.config.seed)
        return {"observed_mean": value, "logged_mean": float(self.log.returns(gamma).mean())}

    def to_tree(self) -> dict[str, Any]:
        return {"log": self.log.to_tree(), "marks": self.marks}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Validation":
        return cls(Log.from_tree(tree["log"]), tree["marks"])


class PreparedLog(NamedTuple):
    spaces: Spaces
    learner: Learner
    replay: Replay
    marks: Any
    validation: Validation | None


def prepare_log(log: Log, config: Config, env: Spaces | None, target: Any, schedule: Any) -> PreparedLog:
    spaces = spaces_of(log, env)
    learner = Learner.of(config, RowLayout.of(spaces), target, schedule)
    require_memory(learner.layout, len(log), "Train on fewer of the log's episodes or columns.")
    trained_on, scored_on = _split(log.n_episodes, config.holdout)
    observed = log
    if config.noise is not None:
        observed = replace(log, rewards=corrupted_rewards(log, config.noise, config.seed))
    training = observed.select(trained_on)
    log_propensities, logging_policy, notes = training_propensities(training, config.seed)
    for note in notes:
        warnings.warn(note, stacklevel=4)
    replay = replay_of(training, spaces, learner.distribution, log_propensities, logging_policy)
    validation = None
    if len(scored_on):
        validation = Validation(observed.select(scored_on), remember(log.select(scored_on), log))
    return PreparedLog(spaces, learner, replay, remember(log.select(trained_on), log), validation)


def _split(episodes: int, holdout: float) -> tuple[np.ndarray, np.ndarray]:
    """The episodes to train on and to score progress on. The other held-out ones are left for `ope`."""
    # The same for every seed, so that `ope` can compare their policies on episodes that none has seen.
    order, held_out = stream(0, Purpose.SAMPLING).permutation(episodes), int(holdout * episodes)
    return np.sort(order[held_out:]), np.sort(order[: held_out // 2])
