"""What a run tells its user about its data: signs that it needs a setting, and the wild values that it set aside."""

from collections.abc import Callable

import numpy as np

from dropac.data.outliers import Outlier, describe_reading, describe_reward
from dropac.data.replay import Replay
from dropac.data.spans import look_late
from dropac.inference.encoder import Encoder
from dropac.inference.observations import ObservationLayout
from dropac.learner.learner import Learner

_ROWS_TO_JUDGE = 100_000
_ROWS_TO_FIT = (1000, 4000)
_MOST_INPUTS = 48
_LAGS = 6
_RANDOM_FEATURES = 128
_MUCH_BETTER = 3.0
"""History must make the unexplained variance this many times smaller."""
_WORTH_EXPLAINING = 0.2
"""One observation must leave this share unexplained. Below it, history only makes up for the simple model."""


def about_outliers(
    readings: list[Outlier], reward: Outlier | None, layout: ObservationLayout, place: Callable[[int], str]
) -> list[str]:
    """Returns a sentence for each. `place` gives the words for a row's step."""
    sentences = []
    for row, value, column in readings:
        # Further columns are the history, which holds the same readings again.
        if column < len(layout.columns):
            written = value + (0 if layout.origin is None else layout.origin[column])
            sentences.append(describe_reading(layout.columns[column].name, written, place(row)))
    if reward is not None:
        fault = describe_reward(reward.value, place(reward.row))
        sentences.append(f"{fault} The mean reward stands in for it, unless another like it comes.")
    return sentences


def about_settings(learner: Learner, replay: Replay) -> list[str]:
    """Returns a sentence for each setting that is off, and that the buffer's first rows call for."""
    config, layout = learner.config, learner.layout
    rows = layout.unpack(replay.rows[: min(replay.sizes[0], _ROWS_TO_JUDGE)])
    sentences = []
    if not config.late_rewards and look_late(rows):
        sentences.append(
            "Rewards come only now and then, and in varying amounts. If each one is the total for the steps since "
            "the last, --late-rewards (in Python, late_rewards=True) learns far better."
        )
    if not layout.history and layout.features + layout.actions <= _MOST_INPUTS:
        features = Encoder.identity(layout.categories).one_hot
        actions = learner.distribution.to_unit(layout.latent(rows.action))
        outcomes = np.column_stack([features(rows.next_observation) - features(rows.observation), rows.reward])
        sentences += _about_history(features(rows.observation), actions, outcomes, rows.continues > 0)
    return sentences


def _about_history(
    observations: np.ndarray, actions: np.ndarray, outcomes: np.ndarray, continues: np.ndarray
) -> list[str]:
    """Compares held-out errors in predicting each step's outcomes, from that step alone and with earlier ones."""
    ends_before = np.append(0, np.cumsum(~continues))[:-1]
    rows = np.flatnonzero(ends_before[_LAGS:] == ends_before[:-_LAGS])[: _ROWS_TO_FIT[1]] + _LAGS
    if len(rows) < _ROWS_TO_FIT[0]:
        return []
    now = _standardised(np.hstack([observations[rows], actions[rows]]))
    rng = np.random.default_rng(0)
    bends = now @ rng.normal(0, now.shape[1] ** -0.5, (now.shape[1], _RANDOM_FEATURES)) + rng.normal(
        size=_RANDOM_FEATURES
    )
    alone = np.hstack([now, np.maximum(bends, 0)])
    changes = [observations[rows - lag] - observations[rows - lag - 1] for lag in range(3)]
    lagged = [actions[rows - lag] for lag in range(_LAGS + 1)]
    targets = _standardised(outcomes[rows])
    targets = targets[:, targets.any(0)]
    without = _unexplained(alone, targets)
    with_history = _unexplained(np.hstack([alone, _standardised(np.hstack([*changes, *lagged[1:]]))]), targets)
    if not ((without > _WORTH_EXPLAINING) & (without > _MUCH_BETTER * with_history)).any():
        return []
    return [
        "The last few steps predict the next observation or the reward much better than one observation does, so "
        "sensors are missing or actions act late. Try --history 4 (in Python, history=4) and, if you know the delay, "
        "--action-delay N."
    ]


def _standardised(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(0, dtype=float)
    return (centred / np.where(centred.std(0) > 0, centred.std(0), 1)).clip(-5, 5)


def _unexplained(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns each target's mean squared error on held-out rows, after ridge regression on the others."""
    is_held_out = np.arange(len(inputs)) % 4 == 0
    fitted = inputs[~is_held_out]
    weights = np.linalg.solve(fitted.T @ fitted + np.eye(inputs.shape[1]), fitted.T @ targets[~is_held_out])
    return ((inputs[is_held_out] @ weights - targets[is_held_out]) ** 2).mean(0)
