"""Reasons not to believe an estimate, in words. An estimate with none is called reliable."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array
from scipy.special import chdtrc

from dropac.data.logs.log import Log
from dropac.data.logs.rows import faulty_rewards
from dropac.maths.intervals import effective_sample_size
from dropac.ope.behaviour import Propensities
from dropac.ope.decisions import Decisions
from dropac.ope.episodes import censoring_weights, continues, cut_rows, episode_sums, largest_design_effect
from dropac.ope.estimators import modelled_smoothing, temporal_differences
from dropac.ope.results import Balance
from dropac.ope.values import Table, Values
from dropac.ope.weights import ENOUGH_EPISODES, ActionRange, Weights

ENOUGH_REWARDS = 10
_STANDARD_ERRORS = 4
_TOLERATED_SHARE = 0.01
"""The share of the policy's episodes that may go where the log does not."""
_TREND_STANDARD_ERRORS = 2.5
_MISSED_VISITS = 10
_FALSE_ALARMS = 0.005
"""The chance that some column seems to predict what none does."""
_NEGLIGIBLE_VARIANCE = 0.002
_BINS = 10
_TOLERATED_IMBALANCE = 0.25


def log_doubts(log: Log, propensities: Propensities, assume_no_confounding: bool) -> list[str]:
    """Returns the reasons that apply to every policy in this log."""
    found = [
        *log.doubts,
        *faulty_rewards(log)[1],
        *(propensities.notes if propensities.fault else ()),
        _confounded(log, propensities, assume_no_confounding),
        _informative_cuts(log),
    ]
    return [reason for reason in found if reason]


def policy_doubts(
    weights: Weights, values: Values, decisions: Decisions, table: Table | None, balance: list[Balance]
) -> list[str]:
    """Returns the reasons that apply to one policy."""
    found = [
        _few_episodes(weights) or _few_clusters(weights),
        _few_rewards(weights),
        _end_not_seen(weights),
        _outside_support(weights, decisions, table) or _weights_not_one(weights),
        _kernel_too_wide(weights, values),
        _not_converged(weights, values),
        _unbalanced(weights, balance),
    ]
    return [reason for reason in found if reason]


def _confounded(log: Log, propensities: Propensities, assume_no_confounding: bool) -> str | None:
    if propensities.residuals is None:
        return None
    order = np.arange(len(log)) if log.source_rows is None else log.source_rows
    in_order = np.argsort(order)
    previous = np.empty(len(log))
    previous[in_order] = np.roll(log.actions.reshape(len(log), -1)[in_order, 0], 1)
    columns = {f"The unused column {name!r}": column for name, column in log.unused.items()}
    columns |= {"The order of the rows": order, "The step": log.steps}
    # Within a cluster, actions are expected to be alike.
    columns |= {"The action in the row before": previous} if log.clusters is None else {}
    if cause := _predictor(columns, propensities.residuals, log.clusters):
        return (
            f"{cause} predicts the action beyond what the observations do, so fitted propensities cannot be right. "
            "Make what drove the actions an observation, with --obs, or log the true propensities. If a column is "
            "an outcome of the action, or a copy of it, leave it out of the log."
        )
    if assume_no_confounding:
        return None
    return (
        "Fitted propensities are right only if nothing but the observations drove the logged actions. No data can "
        "check that, and a hidden cause can make a bad policy look good. If you know that it holds, give "
        "--assume-no-confounding (in Python, assume_no_confounding=True)."
    )


def _informative_cuts(log: Log) -> str | None:
    """Whole episodes can stand for those that were cut short only if the cuts have nothing to do with what happened."""
    cut = cut_rows(log)
    if cut.sum() <= _TOLERATED_SHARE * log.n_episodes:
        return None
    at_risk = cut | continues(log)
    steps = log.steps[at_risk]
    residuals = cut[at_risk] - (np.bincount(steps, cut[at_risk]) / np.bincount(steps))[steps]
    names = [f"the observation {column.name!r}" for column in log.schema.observation_columns]
    columns = dict(zip(names, log.values[at_risk].T, strict=True))
    columns |= {"the reward": log.rewards[at_risk], "the action": log.actions.reshape(len(log), -1)[at_risk, 0]}
    cause = _predictor(columns, residuals[:, None] / (residuals.std() or 1))
    return cause and (
        f"{cut.sum():,} episodes are unfinished, and {cause} predicts where they stop, so the others cannot stand "
        "for them. If they really ended there, say how with --ends. Otherwise, export whole episodes."
    )


def _predictor(
    columns: Mapping[str, np.ndarray], residuals: np.ndarray, clusters: np.ndarray | None = None
) -> str | None:
    """Returns the name of the column that best predicts [rows, a few] standardised residuals, if one clearly does."""
    centred = residuals - residuals.mean(0)
    tests = [
        (_p_value(bins, residual, clusters), name)
        for name, column in columns.items()
        for bins in _binnings(column)
        for residual in centred.T
    ]
    p_value, name = min(tests, key=lambda test: test[0], default=(1.0, None))
    return name if p_value * len(tests) < _FALSE_ALARMS else None


def _binnings(column: np.ndarray) -> list[np.ndarray]:
    """Returns each row's bin by quantile, which finds trends, and also by value if values recur."""
    _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
    if len(counts) <= _BINS:
        return [codes]
    quantiles = ((counts.cumsum() - counts / 2) * _BINS / len(column)).astype(int)[codes]
    return [quantiles, codes] if len(counts) <= len(column) / 2 else [quantiles]


def _p_value(bins: np.ndarray, residual: np.ndarray, clusters: np.ndarray | None) -> float:
    """Returns the p-value of a χ² test that every bin has a mean of 0, or 1 if the means are too small to matter."""
    counts = np.bincount(bins)
    used = counts > 0
    squared_sums = np.bincount(bins, residual)[used] ** 2
    # A small bin's own variance is often too low, and the overall one is too low for a noisy bin.
    variances = np.maximum(_variances_of_sums(bins, residual, clusters), counts * residual.var())[used]
    explained = ((squared_sums - variances) / counts[used]).sum() / len(residual)
    return chdtrc(used.sum(), (squared_sums / variances).sum()) if explained > _NEGLIGIBLE_VARIANCE else 1.0


def _variances_of_sums(bins: np.ndarray, residual: np.ndarray, clusters: np.ndarray | None) -> np.ndarray:
    """Returns the variance of each bin's sum of residuals. The rows of a cluster may err together."""
    if clusters is None:
        return np.bincount(bins, residual**2)
    return csr_array((residual, (bins, clusters))).power(2).sum(1)


def _few_episodes(weights: Weights) -> str | None:
    episodes = weights.log.n_episodes
    if episodes < ENOUGH_EPISODES:
        return f"The effective sample size is tiny: {ENOUGH_EPISODES} episodes are needed, and there are {episodes}."
    if weights.enough:
        return None
    steps = weights.usable_steps
    model = f"{f'After step {steps} the' if steps else 'The'} value rests on Q̂, whose bias the interval leaves out. "
    return (
        f"The effective sample size is {weights.effective_size:.1f} of {episodes:,} episodes, and {ENOUGH_EPISODES} "
        f"are needed. {model if steps < weights.horizon else ''}Log more episodes, with a policy closer to this one."
    )


def _few_clusters(weights: Weights) -> str | None:
    if weights.log.clusters is None:
        return None
    count = effective_sample_size(np.bincount(weights.log.clusters, weights.shares))
    if count >= ENOUGH_EPISODES - 1e-6:
        return None
    return f"A few clusters carry the estimate: in effect {count:.1f}, and {ENOUGH_EPISODES} are needed. Log more."


def _unbalanced(weights: Weights, balance: list[Balance]) -> str | None:
    if not balance or not weights.enough:
        return None
    worst = balance[0]
    noise = np.sqrt(largest_design_effect(weights.log) / weights.effective_size)
    if worst.after <= max(_TOLERATED_IMBALANCE, _STANDARD_ERRORS * noise):
        return None
    return (
        f"The fitted propensities do not balance {worst.column!r}: after weighting, the rows that follow the policy "
        f"still differ from all rows by {worst.after:.2f} standard deviations. Log with more exploration, or log "
        "the true propensities."
    )


def _few_rewards(weights: Weights) -> str | None:
    log, count = weights.log, weights.rewarded_rows
    # No reward at all is a finding, where the logging policy would have earned many in as many episodes.
    expected = effective_sample_size(np.abs(log.rewards)) * weights.effective_size / log.n_episodes
    if not weights.enough or count >= ENOUGH_REWARDS or (count == 0 and expected >= 2 * ENOUGH_REWARDS):
        return None
    return (
        f"A few rewarded rows carry the estimate: in effect {count:.1f}, and {ENOUGH_REWARDS} are needed. "
        "Log more episodes."
    )


def _end_not_seen(weights: Weights) -> str | None:
    """No episode can stand for an unfinished one that is as long as any."""
    log = weights.log
    if log.unfinished is None or weights.gamma**weights.horizon <= _TOLERATED_SHARE:
        return None
    share = weights.final_shares[log.unfinished].sum()
    if share <= _TOLERATED_SHARE:
        return None
    return (
        f"{share:.0%} of the policy's episodes are unfinished after step {weights.horizon:,}, and the log shows "
        f"nothing later. Export whole episodes, or give --time-limit {weights.horizon} to score only those steps."
    )


def _outside_support(weights: Weights, decisions: Decisions, table: Table | None) -> str | None:
    log = weights.log
    if log.discrete:
        outside = _share_never_tried(weights, decisions, table or Table.of_one_state(log))
    else:
        span = ActionRange.of(log)
        excess = np.abs(decisions.actions - decisions.actions.clip(span.low, span.high))
        outside = decisions.mean((excess > 0.05 * (span.high - span.low) + 1e-6 * np.abs(span.high)).any(2))
    if episode_sums(log, outside * weights.discounts).mean() <= _TOLERATED_SHARE:
        return None
    return (
        f"The policy acts outside the log's support: {outside.mean():.1%} of its actions are ones that the log "
        "never tries there. Log with more exploration."
    )


def _share_never_tried(weights: Weights, decisions: Decisions, table: Table) -> np.ndarray:
    """Returns each row's probability of a discrete action that the log never takes in that row's state."""
    # An action that a state's visits may have missed by chance is no evidence. Elsewhere, the log takes the
    # policy's actions once for every so many times that the policy would.
    rarity = max(np.exp(2 * np.minimum(weights.log_ratios, 300)).mean(), 1)
    missed = (table.sums() == 0) & (table.expected_counts(decisions) >= _MISSED_VISITS * rarity)
    among_logged = decisions.mean(missed[table.states[:, None], decisions.actions])
    return decisions.unlogged + (1 - decisions.unlogged) * among_logged


def _weights_not_one(weights: Weights) -> str | None:
    """True propensities and full support give each ratio, and each product of them, a mean of 1."""
    log = weights.log
    tests = [("ratios", weights.log_ratios, min(len(log) / log.n_episodes, weights.reach), log.clusters)]
    if weights.enough:
        last_rows = log.starts[:-1] + np.minimum(log.lengths, weights.reach) - 1
        tests.append(("weights", weights.log_weights[last_rows], 1, log.episode_clusters))
    for name, logarithms, repeats, clusters in tests:
        terms = np.exp(np.minimum(logarithms, 300))
        gap = abs(terms.mean() - 1)
        variance = _variances_of_sums(np.zeros(len(terms), int), terms - terms.mean(), clusters)[0]
        # The range of continuous actions is known only to about one part in their number, in each dimension.
        error = (np.sqrt(variance) + (0 if log.discrete else 3 * log.actions.shape[1])) / len(terms)
        if gap > _STANDARD_ERRORS * error and gap * repeats > _TOLERATED_SHARE:
            cause = "The policy acts outside the log's support, or the" if terms.mean() < 1 else "The"
            return (
                f"{cause} propensities disagree with the actions: the importance {name} average "
                f"{terms.mean():.5g}, and should average 1."
            )
    return None


def _kernel_too_wide(weights: Weights, values: Values) -> str | None:
    """A clear trend means that the reward has detail that neither Q̂ nor the kernel resolves, of unknown size."""
    if weights.kernel is None or not weights.enough:
        return None
    trend = weights.kernel_trend(temporal_differences(weights, values))
    noise = _TREND_STANDARD_ERRORS * np.linalg.norm(trend)
    # The interval allows for a trend that is small beside the returns' spread, or beside what Q̂ has resolved.
    resolved = abs(modelled_smoothing(weights, values, weights.horizon))
    tolerated = max(noise, 0.1 * weights.log.returns(weights.gamma).std(), resolved / 2)
    if abs(trend.sum()) <= tolerated:
        return None
    return (
        f"Too few logged actions lie near the policy's: the value {'rises' if trend.sum() > 0 else 'falls'} as the "
        "kernel narrows, and its end cannot be seen. Log more episodes, with a policy closer to this one."
    )


def _not_converged(weights: Weights, values: Values) -> str | None:
    """At the fixed point, temporal differences have mean 0. What they add up to is value that has yet to arrive."""
    log = weights.log
    if values.source != "network" or weights.horizon == 1:
        return None
    returns = log.returns(weights.gamma)
    left = episode_sums(log, censoring_weights(log) * temporal_differences(weights, values))
    tolerated = 0.25 * returns.std() + 0.02 * max(abs(returns.mean()), np.abs(log.rewards).max())
    if abs(left.mean()) <= tolerated + 2 * left.std() / np.sqrt(len(left)):
        return None
    return (
        f"Fitted Q has not converged: its temporal differences add up to {left.mean():+.3g} an episode, and should "
        "add up to 0. Give more --updates, or a lower --gamma."
    )
