"""Gathers rows with their history. The buffer holds each step once, and a minibatch looks back through it.

With a delay of D steps, a row's reward and next observation are due to the action of D rows before. The critics get
that action with the state in which it took effect, and the actor gets what was known when it was chosen (belief
projection, Kim et al. 2023).
"""

from collections.abc import Callable

import numpy as np

from dropac.data.replay import Replay, RowLayout


def stacked_rows(
    replay: Replay, layout: RowLayout, to_unit: Callable[[np.ndarray], np.ndarray], positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows at `positions`, packed for `layout.sampled`, and the places at which their actions were chosen.

    `to_unit` is the distribution's map from a latent to its action.
    """
    history, delay = layout.history, layout.history.delay
    if not history:
        return replay.rows.take(positions, axis=0), positions
    places, exists = _looking_back(replay, positions.ravel(), delay + history.actions)
    if delay and exists[delay].any() and not exists[delay].all():
        # No action of the policy's takes effect in an episode's first steps, so other rows stand in for those.
        is_usable = exists[delay]
        stand_ins = np.arange(len(is_usable))
        stand_ins[~is_usable] = np.resize(stand_ins[is_usable], (~is_usable).sum())
        places, exists = places[:, stand_ins], exists[:, stand_ins]
    else:
        is_usable = np.True_
    past = layout.unpack(replay.rows.take(places, axis=0))
    now, chosen = (type(past)(*(field[back] for field in past)) for back in (0, delay))
    frames = np.concatenate([now.next_observation[None], past.observation[: delay + history.observations]])
    actions = to_unit(layout.latent(past.action)) * exists[..., None]

    def values(frame: int, action: int) -> np.ndarray:
        return history.stacked(frames[frame:][: history.observations], actions[action:][: history.actions])

    rows = now._replace(observation=values(1, delay + 1), next_observation=values(0, delay))
    if delay:
        rows = rows._replace(
            action=chosen.action,
            log_mu=chosen.log_mu,
            next_action=chosen.next_action,
            next_log_mu=chosen.next_log_mu,
            continues=now.continues * is_usable,
            seen=values(delay + 1, delay + 1),
            next_seen=values(delay, delay),
        )
    return layout.sampled.pack(rows).reshape(*positions.shape, -1), places[delay].reshape(positions.shape)


def _looking_back(replay: Replay, positions: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [steps + 1, rows] places of these rows and those before them, and which are in the same episode.

    A place before the episode's start is that of its first row.
    """
    stream = np.searchsorted(replay.offsets, positions, side="right") - 1
    offset, size = replay.offsets[stream], replay.sizes[stream]
    earlier = offset + (positions - offset - np.arange(steps + 1)[:, None]) % size
    is_linked = replay.rows[earlier, replay.layout.columns.continues] > 0
    is_linked[0] = True
    exists = np.logical_and.accumulate(is_linked)
    first = earlier[exists.sum(0) - 1, np.arange(len(positions))]
    return np.where(exists, earlier, first), exists
