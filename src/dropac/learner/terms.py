"""Computes all that a critic target may read."""

from functools import partial

import jax

from dropac.learner.batch import Batch
from dropac.learner.learner import Learner
from dropac.learner.models import ValueModel, predicted_reward
from dropac.learner.state import LearnerState, RunningStats, alpha_of
from dropac.learner.targets import Terms, ValueModelTerms
from dropac.maths.arrays import Array


def target_terms(learner: Learner, state: LearnerState, scales: RunningStats, batch: Batch, noise: Array) -> Terms:
    """`noise` is [2, rows, actions], for the actions proposed at s and at s′."""
    config, rows = learner.config, batch.raw
    head, next_head = (learner.policy_head(state, s) for s in (batch.observation, batch.next_observation))
    action, proposal = learner.rule.propose(head, noise[0]).action, learner.rule.propose(next_head, noise[1])
    bonus = alpha_of(state) * proposal.entropy_bonus
    next_q = partial(learner.q, state.critics.target_params, batch.next_observation)
    denoised = rows.reward
    if state.reward_model is not None:
        predicted = predicted_reward(state.reward_model.target_params, batch, scales, config)
        denoised = rows.reward - (1 - scales.eta) * (rows.reward - predicted)
    terms = Terms(
        reward=rows.reward / scales.reward_scale,
        denoised_reward=denoised / scales.reward_scale,
        discount=config.gamma * (1 - rows.terminated),
        continues=rows.continues,
        next_value=next_q(proposal.action) + bonus,
        next_q=next_q(batch.next_action),
        entropy_bonus=bonus,
        log_ratio=learner.distribution.log_prob(head, rows.action) - rows.log_mu,
        next_log_ratio=learner.distribution.log_prob(next_head, rows.next_action) - rows.next_log_mu,
        model=state.value_model and _value_model_terms(learner, state.value_model.target_params, batch, action),
    )
    return jax.tree.map(lambda term: term.reshape(config.window, -1), terms)


def _value_model_terms(learner: Learner, model: ValueModel, batch: Batch, policy_action: Array) -> ValueModelTerms:
    config = learner.config
    return ValueModelTerms(
        q=model.q(batch.observation, batch.action, config),
        policy_q=model.q(batch.observation, policy_action, config),
        value=model.value(batch.observation, config),
        next_q=model.q(batch.next_observation, batch.next_action, config),
        next_value=model.value(batch.next_observation, config),
    )
