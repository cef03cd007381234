"""The two networks that are fitted to a log, Q̂ and the logging policy, and the loop that fits them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dropac.data.logs.log import Log
from dropac.data.logs.rows import network_inputs
from dropac.data.replay import LoggingPolicy
from dropac.inference.encoder import Encoder
from dropac.inference.network import MLP, Affine, Params, plain_affine
from dropac.learner.critics import trained_affine
from dropac.learner.devices import find_device, use_compilation_cache
from dropac.learner.state import TrainState
from dropac.maths.arrays import Array, namespace, special
from dropac.maths.distributions import LOG_STD_RANGE, Categorical
from dropac.maths.moments import Moments
from dropac.ope.decisions import Decisions
from dropac.ope.episodes import (
    censoring_weights,
    chunks,
    continues,
    discounted_steps,
    horizon,
    returns_to_go,
    rows_in,
    steps_left,
)
from dropac.ope.weights import ActionRange, clipped_normal_log_prob

HIDDEN = (64, 64)
BATCH = 256
BLOCK = 32
"""Updates in one compiled call. Its inputs are minibatches, so one program serves logs of any length."""
_LEARNING_RATE = 2e-3
_TAU = 0.1
_PATIENCE = 6
_MOST_CHECKED_ROWS = 4096
_MOST_QUEUED_BLOCKS = 8
_UPDATES_A_STEP = 40
_UPDATE_RANGE = (800, 12_000)
_PASSES = 20
_WARM_UP_BLOCKS = 12
_ONE_STEP_BLOCKS = 120
_BEHAVIOUR_BLOCKS = 50
_COMPONENTS = 3
"""The Gaussians in a fitted logging policy. Logs often mix policies, or a policy with random exploration."""


class Model(NamedTuple):
    """A network without its parameters. JAX traces the encoder, and compiles once for each `mlp`."""

    mlp: MLP
    encoder: Encoder


class Objective(NamedTuple):
    """What a network is fitted to."""

    model: Model
    loss: Callable[[Model, Params, Params, Any], Array]
    """Maps the model, its parameters, their Polyak average and a minibatch to a number."""
    batch_of: Callable[[np.ndarray], Any]
    """Maps row indices of any shape to their minibatch."""
    device: str


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _update_block(
    loss: Callable[..., Array], mlp: MLP, encoder: Encoder, state: TrainState, block: Any, rate: Array
) -> TrainState:
    def update(state: TrainState, batch: Any) -> tuple[TrainState, None]:
        gradient = jax.grad(loss, 1)(Model(mlp, encoder), state.params, state.target_params, batch)
        return state.apply_gradients(gradient, rate).soft_update(_TAU), None

    return jax.lax.scan(update, state, block)[0]


def train(
    params: Params,
    objective: Objective,
    rows: np.ndarray,
    rng: np.random.Generator,
    blocks: int,
    error: Callable[[Params], float] | None = None,
) -> Params:
    """Returns the Polyak average of the network after training on these rows.

    With a held-out `error`, the learning rate halves when that stalls, and the best network comes back. Without
    one, the rate falls to 0 over the second half of the blocks.
    """
    device = find_device(objective.device)
    use_compilation_cache()
    # A copy, because JAX on the CPU may share memory with its inputs, and updates overwrite their state.
    state = jax.device_put(jax.tree.map(np.array, TrainState.initial(params, with_target=True)), device)
    encoder = jax.device_put(objective.model.encoder, device)
    stopping = error and _EarlyStopping(params, error)
    for block in range(blocks):
        rate = _LEARNING_RATE * (stopping.rate_share if stopping else min(1, 2 * (1 - block / blocks)))
        batches = objective.batch_of(rows[rng.integers(len(rows), size=(BLOCK, BATCH))])
        with jax.enable_x64(False):
            state = _update_block(objective.loss, objective.model.mlp, encoder, state, batches, np.float32(rate))
        if stopping and not stopping.goes_on(jax.tree.map(np.array, state.target_params)):
            break
        if block % _MOST_QUEUED_BLOCKS == 0:
            # JAX runs behind the caller, and would otherwise hold the minibatches of every block at once.
            jax.block_until_ready(state)
    return stopping.best if stopping else jax.tree.map(np.array, state.target_params)


class _EarlyStopping:
    def __init__(self, params: Params, error: Callable[[Params], float]) -> None:
        self.error = error
        self.best = params
        self.lowest = error(params)
        self.stalled = 0
        self.rate_share = 1.0

    def goes_on(self, params: Params) -> bool:
        self.stalled += 1
        if (found := self.error(params)) < self.lowest:
            self.best, self.lowest = params, found
            self.stalled = 0
        if self.stalled == _PATIENCE // 2:
            self.rate_share /= 2
        return self.stalled < _PATIENCE


def _split(log: Log, episodes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to learn from, and rows of other episodes and clusters that say when to stop."""
    clusters = np.flatnonzero(np.bincount(log.episode_clusters[episodes]))
    share = min(1 / 6, _MOST_CHECKED_ROWS / log.lengths[episodes].sum())
    count = min(max(round(share * len(clusters)), 5), len(clusters) // 6)
    aside = episodes & np.isin(log.episode_clusters, rng.choice(clusters, count, replace=False))
    learning = rows_in(log, episodes & ~aside)
    checking = rows_in(log, aside) if count else learning
    return learning, rng.permutation(checking)[:_MOST_CHECKED_ROWS]


def _in_chunks(function: Callable[[np.ndarray], np.ndarray], params: Params, rows: np.ndarray) -> np.ndarray:
    """Returns `function` of these rows, without holding the network's layers for all of them."""
    width = max(4 * HIDDEN[0], len(params[0].weight), len(params[-1].bias))
    return np.concatenate([function(chunk) for chunk in chunks(rows, width)])


class _Choices(NamedTuple):
    """States, with some actions in each and those actions' probabilities."""

    values: Array
    clock: Array
    actions: Array
    """Discrete: [..., draws] indices. Continuous: [..., draws, dimensions], standardised."""
    probabilities: Array


class _Transitions(NamedTuple):
    """Rewards and their limits are in the network's units."""

    now: _Choices
    after: _Choices | None
    """None where `reward` is the whole return."""
    reward: Array
    discount: Array
    lowest: Array
    highest: Array
    weight: Array


def _q(model: Model, params: Params, choices: _Choices, affine: Affine = plain_affine) -> Array:
    """Returns [rows, draws]: Q of each of a state's actions."""
    xp = namespace(choices.values)
    state = xp.concatenate([model.encoder(choices.values), choices.clock], -1)
    if choices.actions.ndim == 2:
        return xp.take_along_axis(model.mlp.apply(params, state, affine), choices.actions, 1)
    inputs = (xp.concatenate([state, action], -1) for action in choices.actions.swapaxes(0, 1))
    return xp.concatenate([model.mlp.apply(params, each, affine) for each in inputs], -1)


def _mean_q(model: Model, params: Params, choices: _Choices, affine: Affine = plain_affine) -> Array:
    """Returns [rows]: Q averaged over each state's actions."""
    return (_q(model, params, choices, affine) * choices.probabilities).sum(-1)


def _bellman_error(model: Model, params: Params, target_params: Params, batch: _Transitions) -> Array:
    ahead = 0 if batch.after is None else _mean_q(model, target_params, batch.after)
    target = jnp.clip(batch.reward + batch.discount * ahead, batch.lowest, batch.highest)
    return jnp.mean(batch.weight * (_mean_q(model, params, batch.now, trained_affine) - target) ** 2)


class FittedQ:
    """Fitted Q evaluation (Le, Voloshin & Yue 2019), with a network that also reads the steps left."""

    def __init__(self, log: Log, decisions: Decisions, gamma: float, device: str, updates: int | None) -> None:
        self.log = log
        self.device = device
        self.blocks = math.ceil((updates or _default_updates(log, gamma)) / BLOCK)
        values, encoder = network_inputs(log)
        self.model = Model(MLP(HIDDEN, len(log.schema.action_labels or ()) or 1, rms_norm=True), encoder)
        left = steps_left(log)
        # Far from the limit the share of the time matters, and near it the count of steps.
        clock = np.column_stack([2 * left / horizon(log) - 1, 2 * np.exp(-left / 16)]) * (horizon(log) > 1)
        self.scaled_actions = scaled = _action_scaling(log, limit=10)
        self.logged = _Choices(values, clock.astype("f4"), scaled(log.actions[:, None]), np.ones((len(log), 1), "f4"))
        self.chosen = self.logged._replace(
            actions=scaled(decisions.actions), probabilities=decisions.probabilities.astype("f4")
        )
        returns = returns_to_go(log, gamma)
        self.centre = float(returns.mean())
        self.spread = float(Moments.of(returns).spread())
        self.returns = self._scaled(returns)
        self.discounts = (gamma * continues(log)).astype("f4")
        self.rewards = self._scaled(log.rewards + gamma * continues(log) * self.centre)
        self.weights = censoring_weights(log).astype("f4")
        # No return lies beyond these, which stops a diverging fit.
        extremes = min(log.rewards.min(), 0), max(log.rewards.max(), 0)
        self.limits = [self._scaled(reward * discounted_steps(left, gamma)) for reward in extremes]

    def fit(self, episodes: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Fits on the episodes that a mask marks, and returns Q̂ and V̂ at these rows."""
        params = self.fit_logged_returns(episodes, rng)
        if horizon(self.log) > 1:
            params = self.iterate(params, rows_in(self.log, episodes), rng, self.blocks)
        q, v = (self._predict(params, choices, rows).astype(float) for choices in (self.logged, self.chosen))
        return self.centre + self.spread * q, self.centre + self.spread * v

    def q_of(self, params: Params, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Returns [rows, draws]: Q̂ of each of these actions."""
        choices = _take(self.logged, rows)._replace(actions=self.scaled_actions(actions))
        q = _in_chunks(lambda chunk: _q(self.model, params, _take(choices, chunk)), params, np.arange(len(rows)))
        return self.centre + self.spread * q.astype(float)

    def initial(self, rng: np.random.Generator) -> Params:
        """Returns parameters that give the mean return, the best guess where the log holds nothing to learn."""
        action_size = 0 if self.log.discrete else self.log.actions.shape[1]
        inputs = len(self.model.encoder.mean) + self.logged.clock.shape[1] + action_size
        return self.model.mlp.init(rng, inputs, zero_output=True)

    def iterate(self, params: Params, rows: np.ndarray, rng: np.random.Generator, blocks: int) -> Params:
        """Returns the network after this many blocks of Bellman updates."""

        def batch_of(rows: np.ndarray) -> _Transitions:
            return self._transitions(rows, self.rewards, self._choices_after(rows, rng))

        return train(params, Objective(self.model, _bellman_error, batch_of, self.device), rows, rng, blocks)

    def fit_logged_returns(self, episodes: np.ndarray, rng: np.random.Generator) -> Params:
        """Returns the logging policy's Q. For one step that is every policy's; otherwise it is a place to start."""
        learning, checking = _split(self.log, episodes, rng)

        def error(params: Params) -> float:
            return float(np.square(self._predict(params, self.logged, checking) - self.returns[checking]).mean())

        objective = Objective(
            self.model, _bellman_error, lambda rows: self._transitions(rows, self.returns), self.device
        )
        blocks = _WARM_UP_BLOCKS if horizon(self.log) > 1 else _ONE_STEP_BLOCKS
        return train(self.initial(rng), objective, learning, rng, blocks, error)

    def _transitions(self, rows: np.ndarray, rewards: np.ndarray, after: _Choices | None = None) -> _Transitions:
        lowest, highest = (limit[rows] for limit in self.limits)
        now = _take(self.logged, rows)
        return _Transitions(now, after, rewards[rows], self.discounts[rows], lowest, highest, self.weights[rows])

    def _choices_after(self, rows: np.ndarray, rng: np.random.Generator) -> _Choices:
        # After an episode's last row comes another episode's first, which a discount of 0 hides.
        after = (rows + 1) % len(self.log)
        if self.log.discrete:
            return _take(self.chosen, after)
        # Each continuous action costs a pass through the network, so one draw stands for all.
        draws = rng.integers(self.chosen.actions.shape[1], size=rows.shape)
        return _take(self.logged, after)._replace(actions=self.chosen.actions[after, draws][..., None, :])

    def _predict(self, params: Params, choices: _Choices, rows: np.ndarray) -> np.ndarray:
        return _in_chunks(lambda chunk: _mean_q(self.model, params, _take(choices, chunk)), params, rows)

    def _scaled(self, returns: np.ndarray) -> np.ndarray:
        return ((returns - self.centre) / self.spread).astype("f4")


def _take(choices: _Choices, rows: np.ndarray) -> _Choices:
    return _Choices(*(array.take(rows, 0) for array in choices))


def _action_scaling(log: Log, limit: float = np.inf) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the function from the log's actions to those that a network reads, within `limit` deviations."""
    if log.discrete:
        return lambda actions: np.ascontiguousarray(actions, np.int32)
    centre, spread = log.actions.mean(0), ActionRange.of(log).spread
    return lambda actions: ((actions - centre) / spread).clip(-limit, limit).astype("f4")


def _default_updates(log: Log, gamma: float) -> int:
    """Value travels back one step at a time, so a long horizon takes many updates, as does a large log."""
    reach = float(discounted_steps(np.array(horizon(log)), gamma))
    worthwhile = min(_UPDATES_A_STEP * reach, len(log))
    return int(np.clip(max(worthwhile, _PASSES * len(log) / BATCH), *_UPDATE_RANGE))


class _LoggedActions(NamedTuple):
    values: Array
    actions: Array
    sides: Array | None
    """For continuous actions: the end of the range, if any, to which each dimension was clipped."""


def _mixture(head: Array) -> tuple[Array, Array, Array]:
    """Returns the log shares [rows, components], and the means and log deviations [rows, components, dimensions]."""
    xp = namespace(head)
    mean, log_std = xp.split(head[:, _COMPONENTS:].reshape(len(head), _COMPONENTS, -1), 2, -1)
    return Categorical().log_probs(head[:, :_COMPONENTS]), mean, xp.clip(log_std, *LOG_STD_RANGE)


def _log_likelihood(model: Model, params: Params, batch: _LoggedActions) -> Array:
    head = model.mlp.apply(params, model.encoder(batch.values))
    if batch.sides is None:
        return namespace(head).take_along_axis(Categorical().log_probs(head), batch.actions[:, None], 1)[:, 0]
    log_shares, mean, log_std = _mixture(head)
    parts = clipped_normal_log_prob(batch.actions[:, None], batch.sides[:, None], mean, log_std).sum(-1)
    return special(head).logsumexp(parts + log_shares, -1)


def _cross_entropy(model: Model, params: Params, _: Params, batch: _LoggedActions) -> Array:
    return -_log_likelihood(model, params, batch).mean()


class BehaviourNetwork:
    """The logging policy, fitted by maximum likelihood: a softmax, or a mixture of Gaussians."""

    def __init__(self, log: Log, device: str) -> None:
        self.log = log
        self.device = device
        values, encoder = network_inputs(log)
        actions = _action_scaling(log)(log.actions)
        if log.schema.action_labels is not None:
            self.data = _LoggedActions(values, actions, None)
            outputs = len(log.schema.action_labels)
            self.log_volume = np.zeros(len(log))
        else:
            span = ActionRange.of(log)
            sides = span.sides(log.actions)
            self.data = _LoggedActions(values, actions[:, span.varying], sides[:, span.varying])
            outputs = _COMPONENTS * (1 + 2 * int(span.varying.sum()))
            self.log_volume = (sides == 0) @ np.log(span.spread)
        self.model = Model(MLP(HIDDEN, outputs, rms_norm=True), encoder)

    def fit(self, episodes: np.ndarray, rng: np.random.Generator) -> Params:
        """Returns a network that is fitted on the episodes that a mask marks."""
        learning, checking = _split(self.log, episodes, rng)
        params = self.model.mlp.init(rng, len(self.model.encoder.mean))
        objective = Objective(self.model, _cross_entropy, self._batch, self.device)

        def error(params: Params) -> float:
            return -float(self.log_propensities(params, checking).mean())

        return train(params, objective, learning, rng, _BEHAVIOUR_BLOCKS, error)

    def log_propensities(self, params: Params, rows: np.ndarray) -> np.ndarray:
        """Returns log μ̂ of the logged actions, in the log's units."""
        scaled = _in_chunks(lambda chunk: _log_likelihood(self.model, params, self._batch(chunk)), params, rows)
        return scaled - self.log_volume[rows]

    def residuals(self, params: Params, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, dimensions]: each continuous action less its fitted mean, in standard deviations."""

        def of_chunk(chunk: np.ndarray) -> np.ndarray:
            log_shares, mean, _ = _mixture(self.model.mlp.apply(params, self._features(chunk)))
            return self.data.actions[chunk] - (np.exp(log_shares)[..., None] * mean).sum(1)

        return _in_chunks(of_chunk, params, rows)

    def logging_policy(self, params: Params, rows: np.ndarray) -> LoggingPolicy:
        """Returns μ̂ of every discrete action at these rows."""
        hidden = _in_chunks(lambda chunk: self.model.mlp.last_hidden(params, self._features(chunk)), params, rows)
        return LoggingPolicy(np.arange(len(rows)), hidden, params[-1])

    def _features(self, rows: np.ndarray) -> np.ndarray:
        return self.model.encoder(self.data.values[rows])

    def _batch(self, rows: np.ndarray) -> _LoggedActions:
        return jax.tree.map(lambda array: array[rows], self.data)
