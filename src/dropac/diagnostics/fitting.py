"""Fits on stored rows while the policy holds still: critics, the targets' models, and the behaviour policy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dropac.data.replay import Replay, RowLayout
from dropac.inference.network import Network, forward
from dropac.learner.batch import Batch
from dropac.learner.engine import block_updates, pick
from dropac.learner.learner import Learner
from dropac.learner.models import ValueModel
from dropac.learner.state import LearnerState, RunningStats, TrainState
from dropac.learner.update import Minibatch, soft_update_targets, update_critic
from dropac.maths.arrays import Array
from dropac.maths.streams import Purpose, stream
from dropac.runs.checkpoint import Snapshot
from dropac.training.sources import Actor

_IMITATED_ROWS, _IMITATION_BATCH, _IMITATION_RATE = 32_768, 128, 3e-3


def stored_rows(replay: Replay) -> np.ndarray:
    """A copy of every row, stream by stream and oldest first."""
    return replay.since([0] * len(replay.added))


def replay_of(layout: RowLayout, rows: np.ndarray) -> Replay:
    """A copy, whose last row does not lead round to its first."""
    replay = Replay.holding(layout, rows.copy())
    replay.rows[-1, layout.columns.continues] = 0
    return replay


class Refitter:
    """The learner's own update without its actor step. Every call draws the same minibatch positions."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._block = learner, jax.jit(partial(_evaluate_block, learner))

    def __call__(self, state: LearnerState, scales: RunningStats, replay: Replay, updates: int) -> LearnerState:
        for block in range(math.ceil(updates / block_updates(self._learner.config))):
            state = jax.device_get(self._block(state, scales, pick(self._learner, replay, block).gathered(replay.rows)))
        return state


def _evaluate_block(learner: Learner, state: LearnerState, scales: RunningStats, draws: Minibatch) -> LearnerState:
    def step(state: LearnerState, draw: Minibatch) -> tuple[LearnerState, None]:
        state, _ = update_critic(learner, scales, state, draw)
        return soft_update_targets(state, learner.config.tau / learner.config.policy_delay), None

    return jax.lax.scan(step, state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), draws))[0]


def behaviour_policy(loop: Snapshot, updates: int) -> Actor:
    """One policy that acts as the buffer's many did, which the run does not keep."""

    def loss(actor: Network, batch: Batch) -> Array:
        return -loop.learner.distribution.log_prob(forward(actor, batch.observation), batch.raw.action).mean()

    return Actor(_imitate(loop, loop.state.actor.params, loss, updates), loop.stats.encoder)


def value_model_like_critic(loop: Snapshot, start: ValueModel, updates: int) -> TrainState:
    """From nothing, TD would need as many updates as the run took to carry values across the horizon."""
    critics = loop.state.critics.target_params

    def loss(model: ValueModel, batch: Batch) -> Array:
        wanted = loop.learner.q(critics, batch.observation, batch.action)
        return jnp.mean((model.q(batch.observation, batch.action, loop.config) - wanted) ** 2)

    return TrainState.initial(_imitate(loop, start, loss, updates), with_target=True)


def _imitate(loop: Snapshot, start: Any, loss: Callable[[Any, Batch], Array], updates: int) -> Any:
    rng = stream(loop.config.seed, Purpose.DIAGNOSIS)
    rows = loop.replay.sample(rng, 1, 1, _IMITATED_ROWS)[0, 0]
    picks = rng.integers(len(rows), size=(updates, _IMITATION_BATCH))

    def step(rows: Array, fitted: TrainState, draw: tuple[Array, Array]) -> tuple[TrainState, None]:
        pick, rate = draw
        return fitted.apply_gradients(
            jax.grad(loss)(fitted.params, loop.learner.batch(rows[pick], loop.stats)), rate
        ), None

    fit = jax.jit(lambda fitted, rows, draws: jax.lax.scan(partial(step, rows), fitted, draws)[0].params)
    rates = np.linspace(_IMITATION_RATE, 0, updates, dtype=np.float32)
    return jax.device_get(fit(TrainState.initial(start, with_target=False), rows, (picks, rates)))
