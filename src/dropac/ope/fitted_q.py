"""Fitted Q evaluation (Le, Voloshin & Yue 2019) with a network that also reads the steps remaining."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dropac.data.logs.log import Log
from dropac.inference.network import Layer, Network, initial_critic, min_q
from dropac.learner.critics import regress_critics
from dropac.learner.state import TrainState
from dropac.maths.arrays import Array
from dropac.maths.moments import Moments
from dropac.ope import fitting
from dropac.ope.episodes import continues, discounted_steps, horizon, on_rows, returns_to_go, steps_left
from dropac.ope.policies import Decisions

_UPDATES_A_STEP = 40
_UPDATE_RANGE = (800, 12_000)
_PASSES = 20
_WARM_UP_BLOCKS = 12
_ONE_STEP_BLOCKS = 120
_MOST_QUEUED = 8


class Transitions(NamedTuple):
    """In the network's units."""

    observation: Array
    action: Array
    reward: Array
    discount: Array
    next_observation: Array
    next_action: Array
    lowest: Array
    highest: Array


@partial(jax.jit, donate_argnums=0)
def _update_block(critics: TrainState, block: Transitions, learning_rate: Array) -> TrainState:
    def update(critics: TrainState, batch: Transitions) -> tuple[TrainState, None]:
        ahead = min_q(critics.target_params, batch.next_observation, batch.next_action, rms_norm=True)
        target = jnp.clip(batch.reward + batch.discount * ahead, batch.lowest, batch.highest)
        critics, _, _ = regress_critics(critics, batch.observation, batch.action, target, learning_rate, rms_norm=True)
        return critics.soft_update(fitting.AVERAGING), None

    return jax.lax.scan(update, critics, block)[0]


class FittedQ:
    """A log and a policy's decisions in it, scaled once for the fits of all folds."""

    def __init__(self, log: Log, decisions: Decisions, gamma: float) -> None:
        self.log, self.gamma, left = log, gamma, steps_left(log)
        # Far from the limit the share of the time matters, and near it the count of steps.
        clock = np.column_stack([2 * left / horizon(log) - 1, 2 * np.exp(-left / 16)]) * (horizon(log) > 1)
        self.observations = np.hstack([fitting.standardised(log.observations)(log.observations), clock], dtype="f4")
        if log.discrete:
            self.actions, self.chosen = log.actions, decisions.among_logged()[:, None].astype("f4")
        else:
            scaled = fitting.standardised(log.actions)
            self.actions, self.chosen = scaled(log.actions).astype("f4"), scaled(decisions.actions).astype("f4")
        returns = returns_to_go(log, gamma)
        moments = Moments.empty().including(returns)
        self.centre, self.spread = float(moments.mean), float(moments.spread())
        self.returns, self.discounts = self._scaled(returns), (gamma * continues(log)).astype("f4")
        self.rewards = self._scaled(log.rewards + gamma * continues(log) * self.centre)
        # No return lies beyond these, which stops a diverging fit.
        extremes = min(log.rewards.min(), 0), max(log.rewards.max(), 0)
        self.limits = [self._scaled(reward * discounted_steps(left, gamma)) for reward in extremes]

    @property
    def default_updates(self) -> int:
        """Value travels back one step at a time, so a long horizon takes many updates, as does a large log."""
        reach = discounted_steps(np.array(horizon(self.log)), self.gamma)
        worthwhile = min(_UPDATES_A_STEP * reach, len(self.log))
        return int(np.clip(max(worthwhile, _PASSES * len(self.log) / fitting.BATCH), *_UPDATE_RANGE))

    def fit(self, episodes: np.ndarray, rng: np.random.Generator, updates: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Q̂ and V̂ of every row, from the episodes that the mask marks."""
        critics = self._fit_logged_returns(episodes, rng)
        if horizon(self.log) > 1:
            blocks = math.ceil((updates or self.default_updates) / fitting.BLOCK)
            critics = self.iterate(critics, np.flatnonzero(on_rows(self.log, episodes)), rng, blocks)
        q, v = (fitting.in_chunks(partial(f, critics), np.arange(len(self.log))) for f in (self._q, self._v))
        return self.centre + self.spread * q.astype(float), self.centre + self.spread * v.astype(float)

    def initial(self, rng: np.random.Generator, hidden: tuple[int, ...] = fitting.HIDDEN) -> tuple[Network, ...]:
        """It starts at the mean return, which is the best guess where the log holds nothing to learn."""
        network = initial_critic(rng, self.observations.shape[1], self.chosen.shape[2], self.log.discrete, hidden)
        return ((*network[:-1], Layer(*map(np.zeros_like, network[-1]))),)

    def iterate(
        self, critics: tuple[Network, ...], rows: np.ndarray, rng: np.random.Generator, blocks: int
    ) -> tuple[Network, ...]:
        state = fitting.start(critics)
        for block in range(blocks):
            rate = np.float32(fitting.LEARNING_RATE * min(1, 2 * (1 - block / blocks)))
            state = _update_block(state, self._transitions(fitting.minibatches(rows, rng), rng), rate)
            if block % _MOST_QUEUED == 0:
                # JAX runs behind the caller, and would otherwise hold the minibatches of every block at once.
                jax.block_until_ready(state)
        return fitting.averaged(state)

    def _fit_logged_returns(self, episodes: np.ndarray, rng: np.random.Generator) -> tuple[Network, ...]:
        """The logging policy's Q. For one step that is every policy's; otherwise it is a near place to start."""
        learning, checking = fitting.Split.of(self.log, episodes, rng)

        def block(state: TrainState, rate: np.float32) -> TrainState:
            rows = fitting.minibatches(learning, rng)
            ending = self._transitions(rows, rng)._replace(reward=self.returns[rows], discount=0 * self.discounts[rows])
            return _update_block(state, ending, rate)

        def error(critics: tuple[Network, ...]) -> float:
            return float(np.square(self._q(critics, checking) - self.returns[checking]).mean())

        blocks = _WARM_UP_BLOCKS if horizon(self.log) > 1 else _ONE_STEP_BLOCKS
        return fitting.fit_while_improving(self.initial(rng), block, error, blocks)

    def _transitions(self, rows: np.ndarray, rng: np.random.Generator) -> Transitions:
        # After an episode's last row comes another episode's first, which a discount of 0 hides.
        after = (rows + 1) % len(self.log)
        chosen = self.chosen[after, rng.integers(self.chosen.shape[1], size=rows.shape)]
        now, then = self.observations.take(rows, 0), self.observations.take(after, 0)
        lowest, highest = (limit[rows] for limit in self.limits)
        return Transitions(
            now, self._logged(rows), self.rewards[rows], self.discounts[rows], then, chosen, lowest, highest
        )

    def _logged(self, rows: np.ndarray) -> np.ndarray:
        actions = self.actions.take(rows, 0)
        return (actions[..., None] == np.arange(self.chosen.shape[2])).astype("f4") if self.log.discrete else actions

    def _q(self, critics: tuple[Network, ...], rows: np.ndarray) -> np.ndarray:
        return min_q(critics, self.observations[rows], self._logged(rows), rms_norm=True)

    def _v(self, critics: tuple[Network, ...], rows: np.ndarray) -> np.ndarray:
        observations, draws = self.observations[rows], self.chosen[rows].swapaxes(0, 1)
        return np.mean([min_q(critics, observations, actions, rms_norm=True) for actions in draws], 0)

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.centre) / self.spread).astype("f4")
