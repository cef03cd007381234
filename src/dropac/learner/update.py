"""The one update. It is pure: rows and noise come in, and it does not know where from."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dropac.errors import InputError
from dropac.inference.network import Network, forward
from dropac.learner.actors import ActorInputs
from dropac.learner.batch import Batch
from dropac.learner.critics import regress_critics, trained_affine
from dropac.learner.learner import Learner
from dropac.learner.models import ValueModel, predicted_reward, reward_model_loss
from dropac.learner.state import LearnerState, RunningStats, alpha_of
from dropac.learner.terms import target_terms
from dropac.maths.arrays import Array
from dropac.maths.recursion import trace_lengths

Metrics = dict[str, Array]

_LOG_ALPHA_RANGE = (-14.0, 7.0)
"""Where the target entropy cannot be met, α would otherwise run off to 0 or to infinity."""


class Minibatch(NamedTuple):
    """The random inputs of one critic update."""

    rows: Array
    """[window · windows, width]: the first step of every window, then the second, and so on."""
    noise: Array
    """[2, rows, actions]: standard normal, for the actions proposed at s and at s′."""
    model_rows: Array | None
    """The models' own minibatch, if they have one."""
    rarity: Array | None = None


def update(
    learner: Learner, scales: RunningStats, state: LearnerState, draws: Minibatch
) -> tuple[LearnerState, Metrics]:
    """One cycle: `policy_delay` critic updates, an actor update, and the Polyak step."""
    rate = learner.schedule(state.critics.adam.count)
    state, metrics = jax.lax.scan(partial(update_critic, learner, scales), state, draws, unroll=2)
    state, actor_metrics = _improve_policy(learner, scales, state, jax.tree.map(lambda x: x[-1], draws), rate)
    actor = state.actor.soft_update(learner.rule.copy_rate(state.actor.adam.count))
    state = soft_update_targets(state, learner.config.tau)._replace(actor=actor)
    return state, metrics | actor_metrics | {"learning_rate": jnp.asarray(rate)}


def soft_update_targets(state: LearnerState, tau: Array) -> LearnerState:
    """The Polyak step of the critics and the models."""
    reward_model, value_model = (model and model.soft_update(tau) for model in (state.reward_model, state.value_model))
    return state._replace(critics=state.critics.soft_update(tau), reward_model=reward_model, value_model=value_model)


def update_critic(
    learner: Learner, scales: RunningStats, state: LearnerState, draw: Minibatch
) -> tuple[LearnerState, Metrics]:
    """One gradient step of the critics and of the target's models."""
    config, rate, batch = learner.config, learner.schedule(state.critics.adam.count), learner.batch(draw.rows, scales)
    returns, trace = learner.target.compute(target_terms(learner, state, scales, batch, draw.noise), config)
    if returns.shape != (expected := (config.window, len(draw.rows) // config.window)):
        raise InputError(f"The critic target must give returns of shape {expected}, not {returns.shape}.")
    critics, loss, mean_q = regress_critics(
        state.critics, batch.observation, batch.action, returns.ravel(), rate, config.normalise_critic
    )
    model_batch = batch if draw.model_rows is None else learner.batch(draw.model_rows, scales)
    state = _fit_models(learner, scales, state, model_batch, draw.noise, rate * config.model_lr_scale)
    trace_length = jnp.ones(()) if trace is None else trace_lengths(trace).mean()
    metrics = {"critic_loss": loss, "q": mean_q * scales.reward_scale, "trace_length": trace_length}
    return state._replace(critics=critics), metrics


def _fit_models(
    learner: Learner, scales: RunningStats, state: LearnerState, batch: Batch, noise: Array, rate: Array
) -> LearnerState:
    if state.value_model is not None:
        gradient = jax.grad(_value_model_loss)(state.value_model.params, learner, scales, state, batch, noise)
        state = state._replace(value_model=state.value_model.apply_gradients(gradient, rate))
    if state.reward_model is not None:
        gradient = jax.grad(reward_model_loss)(state.reward_model.params, batch, scales, learner.config)
        # Adam divides by the gradient's size, so the same decay restrains the model more when rewards are noisier.
        model = state.reward_model.apply_gradients(gradient, rate).decay(jnp.minimum(rate * scales.reward_decay, 1))
        state = state._replace(reward_model=model)
    return state


def _value_model_loss(
    model: ValueModel, learner: Learner, scales: RunningStats, state: LearnerState, batch: Batch, noise: Array
) -> Array:
    """Q̂ by equation 3.4, on R̂. V̂ regresses on Q̂(s, a ~ π): by TD it would learn μ's value."""
    assert state.value_model is not None and state.reward_model is not None
    config = learner.config

    def soft_value(of: ValueModel, observation: Array, noise: Array) -> Array:
        proposal = learner.rule.propose(learner.policy_head(state, observation), noise)
        return of.q(observation, proposal.action, config) + alpha_of(state) * proposal.entropy_bonus

    reward = predicted_reward(state.reward_model.target_params, batch, scales, config) / scales.reward_scale
    next_value = soft_value(state.value_model.target_params, batch.next_observation, noise[1])
    q_target = reward + config.gamma * (1 - batch.raw.terminated) * next_value
    value_target = soft_value(state.value_model.params, batch.observation, noise[0])
    q, value = model.q(batch.observation, batch.action, config), model.value(batch.observation, config)
    return jnp.mean((q - q_target) ** 2 + (value - value_target) ** 2)


def _improve_policy(
    learner: Learner, scales: RunningStats, state: LearnerState, draw: Minibatch, rate: Array
) -> tuple[LearnerState, Metrics]:
    rule, batch = learner.rule, learner.batch(draw.rows, scales)
    q = partial(learner.q, state.critics.params[: rule.n_actor_critics], batch.observation)
    given = ActorInputs(state, batch, draw.noise[0], q, draw.rarity)

    def loss(actor: Network) -> Any:
        head = forward(actor, batch.observation, affine=trained_affine)
        return jax.tree.map(jnp.mean, rule.loss(head, given))

    (actor_loss, entropy), gradient = jax.value_and_grad(loss, has_aux=True)(state.actor.params)
    rate = rate * learner.config.actor_lr_scale
    state = state._replace(actor=state.actor.apply_gradients(gradient, rate))
    if state.log_alpha is None:
        return state, {"actor_loss": actor_loss}
    log_alpha = state.log_alpha.apply_gradients(entropy - rule.target_entropy, rate)
    log_alpha = log_alpha._replace(params=log_alpha.params.clip(*_LOG_ALPHA_RANGE))
    return state._replace(log_alpha=log_alpha), {"actor_loss": actor_loss, "alpha": alpha_of(state), "entropy": entropy}
