"""Fits networks while the run's policy stays fixed: each target's critics and models, and the behaviour policy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dropac.config import Config, whole_windows
from dropac.data.replay import Replay, RowLayout
from dropac.errors import InputError, did_you_mean
from dropac.inference.network import Params
from dropac.learner.denoising import HISTORY, adapted_eta
from dropac.learner.draft import ValueModel, ValueParams
from dropac.learner.engine import block_updates, sample_indices
from dropac.learner.learner import TARGETS, Learner
from dropac.learner.state import Batch, LearnerState, Minibatch, RunningStats, TrainState
from dropac.learner.update import soft_update_targets, update_critic
from dropac.maths.arrays import Array
from dropac.maths.streams import Purpose, stream
from dropac.runs.checkpoint import Snapshot
from dropac.training.exploration import Actor

_RAW_TRACE = "dr-raw"
"""`dr` at η = 1. It shows what the trace does without the reward model."""
_TARGET_NAMES = ("td", "reward-model", _RAW_TRACE, "dr", "peng", "dr-separate", "eq3.1", "eq3.2")
_FIT_ROWS = 32_768
_FIT_BATCH = 128
_FIT_RATE = 3e-3
_ROWS_AT_ONCE = 8192

Weights = TypeVar("Weights")


class TargetLearner(NamedTuple):
    """The run's policy and critics under one critic target, with the models that this target needs."""

    learner: Learner
    state: LearnerState
    stats: RunningStats
    held_out: np.ndarray
    """[2, rows]: consecutive rewards that the reward model had not trained on, and its residuals."""
    has_new_models: bool = False
    """Whether the run lacked a model, which was therefore fitted here."""

    def predicted_reward(self, rows: np.ndarray) -> np.ndarray:
        """Returns R̂ for [rows, width] packed rows."""
        chunks = np.array_split(rows, math.ceil(len(rows) / _ROWS_AT_ONCE))
        batches = (self.learner.encode(chunk, self.stats) for chunk in chunks)
        return np.concatenate([self.learner.predicted_reward(self.state, batch, self.stats) for batch in batches])

    def refit(self, replay: Replay, updates: int) -> LearnerState:
        """Returns the state after `updates` steps of the critics and models, and none of the actor.

        Every call draws the same minibatch positions.
        """
        state = self.state
        for block in range(math.ceil(updates / block_updates(self.learner.config))):
            minibatches = sample_indices(self.learner, replay, block).gathered(replay.rows)
            state = jax.device_get(_critic_block(self.learner, state, self.stats, minibatches))
        return state


@partial(jax.jit, static_argnums=0)
def _critic_block(learner: Learner, state: LearnerState, stats: RunningStats, minibatches: Minibatch) -> LearnerState:
    def step(state: LearnerState, minibatch: Minibatch) -> tuple[LearnerState, None]:
        state, _ = update_critic(learner, stats, state, minibatch)
        return soft_update_targets(state, learner.config.tau / learner.config.policy_delay), None

    return jax.lax.scan(step, state, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), minibatches))[0]


def target_names(config: Config, wanted: Sequence[str] | None) -> list[str]:
    """Returns the `wanted` targets in their usual order, or all that suit the run if none is named."""
    known = [name for name in _TARGET_NAMES if config.algo != "energy" or not name.startswith("eq")]
    if config.target == "custom":
        known.append("custom")
    for name in wanted or ():
        if name not in known:
            hint = did_you_mean(name, known)
            raise InputError(f"This run has no target {name!r}.{hint} Targets: {', '.join(known)}.")
    return [name for name in known if not wanted or name in wanted]


class TargetLearners:
    """Builds each target's learner when it is first asked for. Targets that need the same models share them."""

    def __init__(self, run: Snapshot, model_updates: int) -> None:
        self._run = run
        self._model_updates = model_updates
        self._by_name: dict[str, TargetLearner] = {}
        self._by_models: dict[tuple[str, str], TargetLearner] = {}

    def __getitem__(self, name: str) -> TargetLearner:
        if name == _RAW_TRACE:
            denoised = self["dr"]
            return denoised._replace(stats=denoised.stats._replace(eta=np.float32(1)))
        if name not in self._by_name:
            own = self._run.learner
            learner = Learner.of(_config_for(own.config, name), own.layout, TARGETS.get(name, own.target))
            needs = (learner.target.models, learner.config.reward_inputs)
            if needs not in self._by_models:
                self._by_models[needs] = self._with_models(learner, self._usable_models(learner))
            self._by_name[name] = self._by_models[needs]._replace(learner=learner)
        return self._by_name[name]

    def with_reward_model(self) -> TargetLearner:
        """Returns the run's own target if it has a reward model, and otherwise the default one."""
        return self[self._run.config.target if "reward" in self._run.learner.models else "dr"]

    def with_unseen_residuals(self, target: TargetLearner) -> TargetLearner:
        """A reward model from a log has trained on every row, so its residuals come from a copy that has not."""
        if not self._run.offline or target.has_new_models:
            return target
        others = {name: model for name, model in target.state.models.items() if name != "reward"}
        return target._replace(held_out=self._with_models(target.learner, others).held_out)

    def _usable_models(self, learner: Learner) -> dict[str, TrainState]:
        models = {name: model for name, model in self._run.state.models.items() if name in learner.models}
        if learner.config.reward_inputs != self._run.config.reward_inputs:
            models.pop("reward", None)
        return models

    def _with_models(self, learner: Learner, models: dict[str, TrainState]) -> TargetLearner:
        """Returns the learner with these `models`, and with any others that it needs fitted on the buffer."""
        run = self._run
        target = TargetLearner(learner, run.state._replace(models=models), run.stats, run.statistics.scored)
        missing = learner.models.keys() - models.keys()
        if not missing:
            return target
        start = learner.initial_state().models | models
        if "value" in missing:
            start["value"] = _fit_value_model(run, learner, start["value"].params, self._model_updates)
        rows = stored_rows(run.replay)
        split = len(rows) - min(HISTORY, max(len(rows) // 5, 2))
        untrained = target._replace(state=run.state._replace(models=start))
        fitted = untrained.refit(replay_of(learner.layout, rows[:split]), self._model_updates)
        target = target._replace(state=run.state._replace(models=fitted.models | models), has_new_models=True)
        return self._with_eta_from(rows[split:], target) if "reward" in missing else target

    def _with_eta_from(self, held_out_rows: np.ndarray, target: TargetLearner) -> TargetLearner:
        rewards = target.learner.layout.unpack(held_out_rows).reward
        residuals = rewards - target.predicted_reward(held_out_rows)
        eta = self._run.config.eta
        if eta is None:
            eta = adapted_eta(rewards, residuals, float(self._run.statistics.rewards.variance))
        stats = target.stats._replace(eta=np.float32(eta))
        return target._replace(stats=stats, held_out=np.array([rewards, residuals], float))


def _config_for(config: Config, target: str) -> Config:
    """Returns the run's settings, except for those whose defaults differ between its target and `target`."""
    base = {"algo": config.algo, "preset": config.preset}
    own, other = (Config.from_options(base | {"target": name}).values() for name in (config.target, target))
    changes = {name: value for name, value in other.items() if value != own[name]}
    changes["batch_size"] = whole_windows(config.batch_size, changes.get("window", config.window))
    # A schedule may have reached 0 by the checkpoint, and the order of a refit's rows means nothing.
    return replace(config, **changes, schedule=None, recency=1.0, device="cpu")


def stored_rows(replay: Replay) -> np.ndarray:
    """Returns a copy of every row, stream by stream and oldest first."""
    return replay.since([0] * len(replay.added))


def replay_of(layout: RowLayout, rows: np.ndarray) -> Replay:
    """Returns a buffer with a copy of `rows`, in which no window continues from the last row to the first."""
    replay = Replay.holding(layout, rows.copy())
    replay.rows[-1, layout.columns.continues] = 0
    return replay


def fit_behaviour_policy(run: Snapshot, updates: int) -> Actor:
    """Returns one policy that imitates the many that filled the buffer, which the run does not keep."""

    def loss(params: Params, batch: Batch) -> Array:
        head = run.learner.actor.network.apply(params, batch.observation)
        return -run.learner.distribution.log_prob(head, batch.raw.action).mean()

    return Actor(_fit(run, run.state.actor.params, loss, updates), run.stats.encoder)


def _fit_value_model(run: Snapshot, learner: Learner, start: ValueParams, updates: int) -> TrainState:
    """Returns a Q̂ that imitates the critics. By TD alone, it would need as many updates as the run had."""
    model = ValueModel(learner.config, learner.layout)

    def loss(params: ValueParams, batch: Batch) -> Array:
        q = learner.critic.min_q(
            run.state.critics.target_params, run.stats.value_stretch, batch.observation, batch.action
        )
        return jnp.mean((model.q(params, batch.observation, batch.action) - q) ** 2)

    return TrainState.initial(_fit(run, start, loss, updates), with_target=True)


def _fit(run: Snapshot, start: Weights, loss: Callable[[Weights, Batch], Array], updates: int) -> Weights:
    """Minimises `loss` on a sample of the buffer, with a learning rate that falls to 0."""
    rng = stream(run.config.seed, Purpose.DIAGNOSIS)
    rows = run.replay.sample(rng, 1, 1, _FIT_ROWS)[0, 0]
    indices = rng.integers(len(rows), size=(updates, _FIT_BATCH))
    rates = np.linspace(_FIT_RATE, 0, updates, dtype=np.float32)

    def step(rows: Array, state: TrainState, inputs: tuple[Array, Array]) -> tuple[TrainState, None]:
        chosen, rate = inputs
        gradient = jax.grad(loss)(state.params, run.learner.encode(rows[chosen], run.stats))
        return state.apply_gradients(gradient, rate), None

    fit = jax.jit(lambda state, rows, inputs: jax.lax.scan(partial(step, rows), state, inputs)[0].params)
    return jax.device_get(fit(TrainState.initial(start, with_target=False), rows, (indices, rates)))
