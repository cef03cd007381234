"""A block of updates: what is drawn for it on the host, and what comes back."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dropac.config import Config
from dropac.data.replay import Replay
from dropac.learner.parts import Learner
from dropac.learner.state import Fitted, LearnerState, Scales
from dropac.learner.update import Draw, Metrics, update
from dropac.maths.arrays import Array
from dropac.maths.streams import Purpose, stream

_UPDATES = 32
"""Long enough to hide the cost of a call, and short enough that the acting copy of the actor stays fresh."""


class Picks(NamedTuple):
    """A `Draw` that names its rows by their positions in the buffer. Its leading axes are [cycles, policy_delay]."""

    positions: Array
    noise: Array
    model_positions: Array | None

    def gathered(self, rows: Array) -> Draw:
        model_rows = None if self.model_positions is None else rows.take(self.model_positions, axis=0)
        return Draw(rows.take(self.positions, axis=0), self.noise, model_rows)


class BlockResult(NamedTuple):
    metrics: Metrics
    acting: LearnerState
    """The parts of the state that the host reads between blocks. The others are None."""


def block_updates(config: Config) -> int:
    return math.ceil(_UPDATES / config.policy_delay) * config.policy_delay


def pick(learner: Learner, replay: Replay, block: int) -> Picks:
    """The inputs of a block, which depend on the seed, the block's number and the buffer alone."""
    config, updates = learner.config, block_updates(learner.config)
    rng, shape = stream(config.seed, Purpose.SAMPLING, block), (-1, config.policy_delay, config.batch_size)
    windows = config.batch_size // config.window
    positions = replay.positions(rng, updates, config.window, windows, config.recency).reshape(shape)
    noise = rng.standard_normal((*positions.shape[:2], 2, config.batch_size, learner.layout.actions), np.float32)
    if learner.target.models == "none" or config.model_batch == "shared":
        return Picks(positions, noise, None)
    model_rng = stream(config.seed, Purpose.MODEL_SAMPLING, block)
    return Picks(positions, noise, replay.positions(model_rng, updates, 1, config.batch_size).reshape(shape))


def example_picks(learner: Learner) -> Picks:
    """Of the right shapes, and all at position 0."""
    return pick(learner, Replay.holding(learner.layout, np.zeros((1, learner.layout.width), np.float32)), 0)


def run_block(learner: Learner, state: LearnerState, scales: Scales, draws: Draw) -> tuple[LearnerState, BlockResult]:
    state, metrics = jax.lax.scan(partial(update, learner, scales), state, draws)
    return state, BlockResult(jax.tree.map(jnp.mean, metrics), acting_parts(learner, state))


def acting_parts(learner: Learner, state: LearnerState) -> LearnerState:
    def only(fitted: Fitted, average: bool) -> Fitted:
        adam = fitted.adam._replace(mu=None, nu=None)
        return Fitted(None, fitted.average, adam) if average else Fitted(fitted.params, None, adam)

    return LearnerState(
        actor=only(state.actor, learner.rule.acts_with_copy),
        critics=None,  # type: ignore[arg-type]
        log_alpha=state.log_alpha and only(state.log_alpha, False),
        reward_model=state.reward_model and only(state.reward_model, True),
        value_model=None,
    )
