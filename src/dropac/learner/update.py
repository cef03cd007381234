"""The one update of every algorithm. It is pure: minibatches come in, and it does not know from where.

A minibatch has batch = window × windows rows, where a window is consecutive steps of one environment. The comments
describe the default, SAC with the `dr` target. Another algorithm is another `learner.actor`, and another target is
another `learner.target`.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Float

from dropac.errors import InputError
from dropac.learner.constraints import ActorInputs
from dropac.learner.learner import Learner
from dropac.learner.models import ModelInputs
from dropac.learner.state import Batch, LearnerState, Minibatch, RunningStats
from dropac.learner.targets import Terms
from dropac.maths.arrays import Array
from dropac.maths.recursion import trace_lengths

Metrics = dict[str, Array]
_LOG_ALPHA_RANGE = (-14.0, 7.0)
"""Where the target entropy cannot be met, α would otherwise run off to 0 or to infinity."""
_BONUS_SHARE = 0.1
"""A log's constraint steepens Q for the actor, so α is far larger than it would be in the critic's own units."""


def update(
    learner: Learner, stats: RunningStats, state: LearnerState, minibatches: Minibatch
) -> tuple[LearnerState, Metrics]:
    """Runs one cycle: a critic step on each of `policy_delay` sampled minibatches, an actor step, and Polyak."""
    rate = learner.schedule(state.critics.updates)
    state, critic_metrics = jax.lax.scan(partial(update_critic, learner, stats), state, minibatches, unroll=2)
    state, actor_metrics = update_actor(learner, stats, state, jax.tree.map(lambda x: x[-1], minibatches), rate)
    state = soft_update_targets(state, learner.config.tau)
    state = state._replace(actor=state.actor.soft_update(learner.actor.polyak_rate(state.actor.updates)))
    return state, critic_metrics | actor_metrics | {"learning_rate": jnp.asarray(rate)}


def update_critic(
    learner: Learner, stats: RunningStats, state: LearnerState, minibatch: Minibatch
) -> tuple[LearnerState, Metrics]:
    rate = learner.schedule(state.critics.updates)
    # Encode: packed rows [batch, width] become features [batch, features] and actions [batch, actions].
    batch = learner.encode(minibatch.rows, stats, minibatch.masks)
    # Denoise, and bootstrap: r̃, V̂(s′), Q̂(s′, a′) and log ρ′, each [window, windows].
    terms = target_terms(learner, stats, state, batch, minibatch.noise)
    # Return: G = r̃ + γ [V̂(s′) + c′ (G′ − Q̂(s′, a′))], backwards over each window, with c′ = λ min(c_max, ρ′)^p.
    returns, trace = learner.target.compute(terms, learner.config)
    _require_shape(returns, terms.reward.shape)
    # Critic step: each Q(s, a) regresses on G [batch]. The reward model R̂ then regresses on r.
    critics, loss, q = learner.critic.update(state.critics, batch, returns.ravel(), stats.value_stretch, rate)
    state = update_models(learner, stats, state, minibatch, rate)._replace(critics=critics)
    trace_length = jnp.ones(()) if trace is None else trace_lengths(trace).mean()
    return state, {"critic_loss": loss, "q": stats.to_reward_units(q), "trace_length": trace_length}


def target_terms(
    learner: Learner, stats: RunningStats, state: LearnerState, batch: Batch, noise: Float[Array, "2 batch actions"]
) -> Terms:
    """Returns all that a critic target may read."""
    rows, distribution = batch.raw, learner.distribution
    denoised = learner.denoised_reward(state, batch, stats)
    head = learner.policy_head(state, batch.seen, batch.masks)
    next_head = learner.policy_head(state, batch.next_seen, batch.next_masks)
    # V̂(s′) = min Q_target(s′, a ~ π) − α log π(a|s′)
    proposal = learner.actor.propose(next_head, learner.actor.limited(noise[1], stats, batch))
    next_q = partial(learner.critic.min_q, state.critics.target_params, stats.value_stretch, batch.next_observation)
    bonus = state.alpha * proposal.entropy_bonus
    discount = learner.config.gamma * (1 - rows.terminated)
    reward, denoised = stats.to_critic_units(rows.reward, discount), stats.to_critic_units(denoised, discount)
    if learner.actor.constraint.weight is None:
        # α must not drown a reward that is small beside its noise.
        bonus *= _BONUS_SHARE * jnp.minimum((denoised**2).mean() / ((reward**2).mean() + 1e-12), 1)
    terms = Terms(
        reward=reward,
        denoised_reward=denoised,
        discount=discount,
        continues=rows.continues,
        next_value=next_q(proposal.action) + bonus,
        next_q=next_q(batch.next_action),
        entropy_bonus=bonus,
        log_ratio=distribution.log_prob(head, rows.action) - rows.log_mu,
        next_log_ratio=distribution.log_prob(next_head, rows.next_action) - rows.next_log_mu,
    )
    if learner.config.smoothness:
        cost = learner.cost_of_change(batch)
        terms = terms._replace(reward=terms.reward - cost, denoised_reward=terms.denoised_reward - cost)
    inputs = ModelInputs(learner, stats, state, batch, noise)
    for name, model in learner.models.items():
        terms = terms._replace(**model.terms(state.models[name].target_params, inputs))
    return jax.tree.map(lambda term: term.reshape(learner.config.window, -1), terms)


def update_actor(
    learner: Learner, stats: RunningStats, state: LearnerState, minibatch: Minibatch, rate: Array
) -> tuple[LearnerState, Metrics]:
    """The actor maximises min Q(s, a ~ π) + α · entropy, and α follows the target entropy."""
    actor, batch = learner.actor, learner.encode(minibatch.rows, stats, minibatch.masks)
    # It reads the outputs before any stretch, so that the few states near a large reward do not drown the rest.
    q = partial(learner.critic.network.min_q, state.critics.params[: actor.n_actor_critics], batch.observation)
    limits = minibatch.rarity, minibatch.guide, stats.departure, stats.action_spread
    effort_cost = stats.effort_weight * learner.critic.disagreement(state.critics.params, batch)
    inputs = ActorInputs(state, batch, minibatch.noise[0], q, *limits, effort_cost)
    (loss, entropy), gradient = jax.value_and_grad(actor.loss, has_aux=True)(state.actor.params, inputs)
    rate = rate * learner.config.actor_lr_scale
    state = state._replace(actor=state.actor.apply_gradients(gradient, rate))
    if state.log_alpha is None:
        return state, {"actor_loss": loss}
    log_alpha = state.log_alpha.apply_gradients(entropy - actor.entropy_to_hold(inputs), rate)
    log_alpha = log_alpha._replace(params=log_alpha.params.clip(*_LOG_ALPHA_RANGE))
    metrics = {"actor_loss": loss, "alpha": state.alpha, "entropy": entropy}
    if learner.config.effort_penalty:
        metrics["effort_cost"] = effort_cost
    return state._replace(log_alpha=log_alpha), metrics


def update_models(
    learner: Learner, stats: RunningStats, state: LearnerState, minibatch: Minibatch, rate: Array
) -> LearnerState:
    """Takes one gradient step of each model that the target owns."""
    batch = learner.encode(minibatch.rows if minibatch.model_rows is None else minibatch.model_rows, stats)
    inputs = ModelInputs(learner, stats, state, batch, minibatch.noise)
    rate = rate * learner.config.model_lr_scale
    models = {}
    for name, model in learner.models.items():
        gradient = jax.grad(model.loss)(state.models[name].params, inputs)
        stepped = state.models[name].apply_gradients(gradient, rate)
        models[name] = stepped._replace(params=model.regularised(stepped.params, stats, rate))
    return state._replace(models=models)


def soft_update_targets(state: LearnerState, tau: Array) -> LearnerState:
    """The Polyak step of the critics and the models."""
    models = {name: model.soft_update(tau) for name, model in state.models.items()}
    return state._replace(critics=state.critics.soft_update(tau), models=models)


def _require_shape(returns: Array, shape: tuple[int, ...]) -> None:
    if returns.shape != shape:
        raise InputError(f"The critic target must give returns of shape {shape}, not {returns.shape}.")
