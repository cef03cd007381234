"""Splits a log for training: a buffer to learn from, episodes that score progress, and episodes left for `ope`."""

import itertools
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dropac.config import Config
from dropac.data.logs.fingerprints import Fingerprints, remember
from dropac.data.logs.log import Log
from dropac.data.logs.options import listed
from dropac.data.logs.rows import replay_of
from dropac.data.replay import Replay, RowLayout, require_memory
from dropac.envs.noise import corrupted_rewards
from dropac.inference.spaces import Spaces
from dropac.learner.learner import Learner
from dropac.maths.streams import Purpose, stream
from dropac.ope.behaviour import training_propensities
from dropac.ope.values import FitOptions
from dropac.runs.progress import HeldOut


class PreparedLog(NamedTuple):
    """All that a run needs to start learning from a log."""

    learner: Learner
    replay: Replay
    fingerprints: Fingerprints
    """The episodes in the buffer."""
    held_out: HeldOut | None


def prepare_log(log: Log, config: Config, spaces: Spaces, target: Any, schedule: Any) -> PreparedLog:
    """Splits the log, and packs its training episodes. `target` and `schedule` are the user's own objects, if any."""
    learner = Learner.of(config, RowLayout.of(spaces), target, schedule)
    require_memory(learner.layout, len(log), "Train on fewer of the log's episodes or columns.")
    _warn_of_constant_actions(log)
    trained_on, scored_on = split_episodes(log, config.holdout)
    # Checkpoints hold the held-out episodes, and should not hold columns that the user never chose.
    observed = replace(log, unused={})
    if config.noise is not None:
        observed = replace(observed, rewards=corrupted_rewards(log, config.noise, config.seed))
    replay = _replay(observed.select(trained_on), spaces, learner, config)
    held_out = None
    if len(scored_on):
        held_out = HeldOut(observed.select(scored_on), remember(log.select(scored_on), log))
    return PreparedLog(learner, replay, remember(log.select(trained_on), log), held_out)


def split_episodes(log: Log, holdout: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the episodes to train on, and those that score progress. The other held-out ones are left for `ope`.

    The split depends on the clusters alone, so that `ope` can compare policies of any seed or reward on episodes
    that none has seen. A cluster stays together.
    """
    count = log.episode_clusters.max() + 1
    ranks = np.argsort(stream(0, Purpose.SAMPLING).permutation(count))[log.episode_clusters]
    held_out = int(holdout * count)
    return np.flatnonzero(ranks >= held_out), np.flatnonzero(ranks < held_out // 2)


def _warn_of_constant_actions(log: Log) -> None:
    is_constant = np.ptp(log.actions.reshape(len(log), -1), axis=0) == 0
    if is_constant.any():
        names = listed(itertools.compress(log.schema.action_columns, is_constant))
        warnings.warn(
            f"The action in {names} is the same in every row, so the log cannot show whether another would be better.",
            stacklevel=5,
        )


def _replay(log: Log, spaces: Spaces, learner: Learner, config: Config) -> Replay:
    propensities, logging_policy = training_propensities(log, FitOptions(config.seed, config.device))
    for note in propensities.notes:
        warnings.warn(note, stacklevel=5)
    return replay_of(log, spaces, learner.layout, learner.distribution, propensities.log_propensities, logging_policy)
