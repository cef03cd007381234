"""Reasons not to believe an estimate, in words. With none, it is called reliable."""

import numpy as np

from dropac.ope.draws import effective_count
from dropac.ope.episodes import by_episode
from dropac.ope.estimators import temporal_differences
from dropac.ope.kernel import ActionRange
from dropac.ope.policies import Decisions
from dropac.ope.tables import Table
from dropac.ope.values import Values
from dropac.ope.weights import ENOUGH_EPISODES, Weights

ENOUGH_REWARDS = 10
_STANDARD_ERRORS = 4
_TOLERATED_SHARE = 0.01
"""Of the policy's episodes, that may go where the log does not."""
_MISSED_VISITS = 10


def doubts(weights: Weights, values: Values, decisions: Decisions, table: Table | None) -> list[str]:
    found = [
        _few_episodes(weights),
        _few_rewards(weights),
        _outside_support(weights, decisions, table) or _weights_not_one(weights),
        _not_converged(weights, values),
    ]
    return [reason for reason in found if reason]


def _few_episodes(weights: Weights) -> str | None:
    episodes = weights.log.n_episodes
    if episodes < ENOUGH_EPISODES:
        return f"The effective sample size is tiny: {ENOUGH_EPISODES} episodes are needed, and there are {episodes}."
    if weights.effective_size >= ENOUGH_EPISODES - 1e-6:
        return None
    steps = weights.usable_steps
    model = f"{f'After step {steps} the' if steps else 'The'} value rests on Q̂, whose bias the interval leaves out. "
    return (
        f"The effective sample size is {weights.effective_size:.1f} of {episodes:,} episodes, and {ENOUGH_EPISODES} "
        f"are needed. {model if steps < weights.horizon else ''}Log more episodes, with a policy closer to this one."
    )


def _few_rewards(weights: Weights) -> str | None:
    log, count = weights.log, weights.rewarded_rows
    if weights.effective_size < ENOUGH_EPISODES - 1e-6:
        return None
    # No reward at all is a finding, where the logging policy would have earned many in as many episodes.
    expected = effective_count(np.abs(log.rewards)) * weights.effective_size / log.n_episodes
    if count >= ENOUGH_REWARDS or (count == 0 and expected >= 2 * ENOUGH_REWARDS):
        return None
    return (
        f"A few rewarded rows carry the estimate: in effect {count:.1f}, and {ENOUGH_REWARDS} are needed. "
        "Log more episodes."
    )


def _outside_support(weights: Weights, decisions: Decisions, table: Table | None) -> str | None:
    log = weights.log
    if log.discrete:
        cells = table or Table(np.zeros(len(log), int), log.actions, (1, decisions.actions.shape[1]))
        # An action that a state's visits may have missed by chance is no evidence. Elsewhere, the log takes the
        # policy's actions once for every so many times that the policy would.
        rarity = max(np.exp(2 * np.minimum(weights.log_ratios, 300)).mean(), 1)
        missed = (cells.sums() == 0) & (cells.state_sums(decisions.actions) >= _MISSED_VISITS * rarity)
        outside = 1 - (decisions.actions * ~missed[cells.states]).sum(1)
    else:
        span = ActionRange.of(log)
        excess = np.abs(decisions.actions - decisions.actions.clip(span.low, span.high))
        outside = (excess > 0.05 * (span.high - span.low) + 1e-6 * np.abs(span.high)).any(2).mean(1)
    if by_episode(log, outside * weights.gamma**weights.steps).mean() <= _TOLERATED_SHARE:
        return None
    return (
        f"The policy acts outside the log's support: {outside.mean():.1%} of its actions are ones that the log "
        "never tries there. Log with more exploration."
    )


def _weights_not_one(weights: Weights) -> str | None:
    """True propensities and full support give each ratio, and each product of them, a mean of 1."""
    log = weights.log
    mattering = weights.log_weights[log.starts[:-1] + np.minimum(log.lengths, weights.reach) - 1]
    tests = [(weights.log_ratios, min(len(log) / log.n_episodes, weights.reach), "ratios")]
    if weights.effective_size >= ENOUGH_EPISODES:
        tests.append((mattering, 1, "weights"))
    for logarithms, repeats, name in tests:
        terms = np.exp(np.minimum(logarithms, 300))
        gap, error = terms.mean() - 1, terms.std() / np.sqrt(len(terms))
        if abs(gap) > _STANDARD_ERRORS * error and abs(gap) * repeats > _TOLERATED_SHARE:
            cause = "The policy acts outside the log's support, or the" if gap < 0 else "The"
            return (
                f"{cause} propensities disagree with the actions: the importance {name} average "
                f"{terms.mean():.3g}, and should average 1."
            )
    return None


def _not_converged(weights: Weights, values: Values) -> str | None:
    """At the fixed point, temporal differences have mean 0. What they add up to is value that has yet to arrive."""
    log = weights.log
    if values.source != "network" or weights.horizon == 1:
        return None
    returns, left = log.returns(weights.gamma), by_episode(log, temporal_differences(weights, values))
    tolerated = 0.25 * returns.std() + 0.02 * max(abs(returns.mean()), np.abs(log.rewards).max())
    if abs(left.mean()) <= tolerated + 2 * left.std() / np.sqrt(len(left)):
        return None
    return (
        f"Fitted Q has not converged: its temporal differences add up to {left.mean():+.3g} an episode, and should "
        "add up to 0. Give more --updates, or a lower --gamma."
    )
