"""Behaviour cloning: the actor that copies a log. Learning from the log starts there, and has to beat it."""

import math
import warnings
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from dropac.data.replay import Replay
from dropac.inference.encoder import Encoder
from dropac.inference.network import Affine, Params, plain_affine
from dropac.inference.policy import masked
from dropac.learner.critics import trained_affine
from dropac.learner.learner import Learner
from dropac.maths.arrays import Array, namespace
from dropac.maths.distributions import Categorical
from dropac.maths.streams import Purpose, stream
from dropac.ope.networks import BATCH, BLOCK, Model, Objective, train

_PASSES = 50
_BLOCK_RANGE = (10, 300)
_MEASURED_ROWS = 8192
_SMALLEST_SPREAD = 1e-3
_LASTING = 0.7
"""Above this correlation from one step to the next, the clone's errors are not exploration noise."""
_LARGE_SHARE = 0.1
"""Of the actions' variance. Smaller errors that last are only the network's misfit."""


class Clone(NamedTuple):
    params: Params
    """The actor's network. For discrete actions it gives logits."""
    spread: float
    """The root mean square of the logged actions less its own, in the unit box.

    For discrete actions, it is the share of them that differ from its own.
    """


class _Examples(NamedTuple):
    values: Array
    actions: Array
    masks: Array | None


def fit_clone(learner: Learner, replay: Replay, encoder: Encoder) -> Clone:
    """Returns the clone of the log that is the buffer's first stream."""
    config, layout = learner.config, learner.layout.sampled

    def examples(places: np.ndarray) -> _Examples:
        packed, chosen_at = learner.gather(replay, places)
        rows = layout.unpack(packed)
        actions = learner.distribution.to_unit(layout.latent(rows.action))
        masks = None if replay.closed is None else ~replay.closed[chosen_at, 0]
        return _Examples(rows.seen if layout.delayed else rows.observation, actions, masks)

    rng, places = stream(config.seed, Purpose.CLONING), np.arange(replay.sizes[0])
    model = Model(learner.actor.network, encoder)
    objective = Objective(model, _cross_entropy if layout.discrete else _squared_error, examples, config.device)
    blocks = int(np.clip(_PASSES * len(places) / (BATCH * BLOCK), *_BLOCK_RANGE))
    params = train(learner.actor.init(rng), objective, places, rng, blocks)
    if layout.discrete:
        batch = examples(rng.choice(places, _MEASURED_ROWS))
        logits = masked(model.mlp.apply(params, encoder(batch.values)), batch.masks)
        return Clone(params, float((logits.argmax(-1) != batch.actions.argmax(-1)).mean()))
    errors = _errors(model, params, examples(rng.choice(places, _MEASURED_ROWS)))
    spread = max(math.sqrt((errors**2).mean()), _SMALLEST_SPREAD)
    first = examples(places[:_MEASURED_ROWS])
    continues = learner.layout.unpack(replay.rows[: len(first.actions)]).continues
    _warn_of_hidden_inputs(_errors(model, params, first), first.actions, continues > 0)
    return Clone(learner.actor.with_noise(params, spread), spread)


def _errors(model: Model, params: Params, batch: _Examples, affine: Affine = plain_affine) -> Array:
    head = model.mlp.apply(params, model.encoder(batch.values), affine)
    return namespace(head).tanh(head[:, : batch.actions.shape[1]]) - batch.actions


def _squared_error(model: Model, params: Params, _: Params, batch: _Examples) -> Array:
    return (_errors(model, params, batch, trained_affine) ** 2).mean()


def _cross_entropy(model: Model, params: Params, _: Params, batch: _Examples) -> Array:
    logits = masked(model.mlp.apply(params, model.encoder(batch.values), trained_affine), batch.masks)
    return -jnp.sum(Categorical().log_probs(logits) * batch.actions, -1).mean()


def _warn_of_hidden_inputs(errors: np.ndarray, actions: np.ndarray, continues: np.ndarray) -> None:
    """Large errors that last from step to step show that the controller acted on something that the clone lacks."""
    if not continues[:-1].any():
        return
    lasting = (errors[:-1] * errors[1:])[continues[:-1]].mean(0)
    least = np.maximum(_LASTING * (errors**2).mean(0), _LARGE_SHARE * actions.var(0) + _SMALLEST_SPREAD)
    if (lasting > least).any():
        warnings.warn(
            "The logged actions follow something that the policy cannot see, such as a PI controller's integral or a "
            "set point. The clone and the policy may then be far worse than that controller. Add the missing columns "
            "to --obs, or give a longer --history, such as 2 (in Python, history=2).",
            stacklevel=6,
        )
