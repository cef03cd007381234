"""The logging policy as a network: a softmax, or a mixture of Gaussians, fitted by maximum likelihood."""

from functools import partial

import jax
import numpy as np

from dropac.data.logs.log import Log
from dropac.data.logs.rows import network_inputs
from dropac.data.replay import LoggingPolicy
from dropac.inference.network import Network, forward, initial_network, last_hidden
from dropac.learner.state import TrainState
from dropac.maths.arrays import Array, namespace, special
from dropac.maths.distributions import LOG_STD_RANGE, Categorical
from dropac.ope import fitting
from dropac.ope.kernel import ActionRange, clipped_normal_log_prob

# Logs often mix policies, or a policy with random exploration.
_COMPONENTS = 3
_MOST_BLOCKS = 50


def _log_likelihood(network: Network, observation: Array, action: Array, side: Array | None) -> Array:
    xp, head = namespace(observation), forward(network, observation, rms_norm=True)
    if side is None:
        return xp.take_along_axis(Categorical().log_probs(head), action[:, None], 1)[:, 0]
    mean, log_std = xp.split(head[:, _COMPONENTS:].reshape(len(head), _COMPONENTS, -1), 2, -1)
    parts = clipped_normal_log_prob(action[:, None], side[:, None], mean, xp.clip(log_std, *LOG_STD_RANGE)).sum(-1)
    return special(head).logsumexp(parts + Categorical().log_probs(head[:, :_COMPONENTS]), -1)


@partial(jax.jit, donate_argnums=0)
def _update_block(state: TrainState, block: tuple[Array, Array, Array | None], learning_rate: Array) -> TrainState:
    def update(state: TrainState, batch: tuple[Array, Array, Array | None]) -> tuple[TrainState, None]:
        gradient = jax.grad(lambda network: -_log_likelihood(network, *batch).mean())(state.params)
        return state.apply_gradients(gradient, learning_rate).soft_update(fitting.AVERAGING), None

    return jax.lax.scan(update, state, block)[0]


class BehaviourNetwork:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.values, self.encoder = network_inputs(log)
        if log.schema.action_labels is not None:
            self.actions, self.sides, self.outputs = log.actions.astype(np.int32), None, len(log.schema.action_labels)
            self.log_volume = np.zeros(len(log))
            return
        span = ActionRange.of(log)
        self.actions = ((log.actions - log.actions.mean(0)) / span.spread)[:, span.varying].astype(np.float32)
        sides = span.sides(log.actions)
        self.sides, self.outputs = sides[:, span.varying], _COMPONENTS * (1 + 2 * self.actions.shape[1])
        self.log_volume = (sides == 0) @ np.log(span.spread)

    def fit(self, episodes: np.ndarray, rng: np.random.Generator) -> Network:
        learning, checking = fitting.Split.of(self.log, episodes, rng)
        return fitting.fit_while_improving(
            initial_network(rng, [len(self.encoder.mean), *fitting.HIDDEN, self.outputs]),
            lambda state, rate: _update_block(state, self._batch(fitting.minibatches(learning, rng)), rate),
            lambda network: -float(_log_likelihood(network, *self._batch(checking)).mean()),
            _MOST_BLOCKS,
        )

    def log_propensities(self, network: Network, rows: np.ndarray) -> np.ndarray:
        """In the log's units."""
        scaled = fitting.in_chunks(lambda some: _log_likelihood(network, *self._batch(some)), rows)
        return scaled - self.log_volume[rows]

    def logging_policy(self, network: Network) -> LoggingPolicy:
        rows = np.arange(len(self.log))
        hidden = fitting.in_chunks(lambda some: last_hidden(network, self.encoder(self.values[some]), True), rows)
        return LoggingPolicy(rows, hidden, network[-1])

    def _batch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        return self.encoder(self.values[rows]), self.actions[rows], None if self.sides is None else self.sides[rows]
