"""`evaluate`: from a log and policies to values, intervals and verdicts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, cast, overload

import numpy as np

from dropac.checks import Count, Whole, checked
from dropac.data.logs.fingerprints import seen_episodes
from dropac.data.logs.log import Log
from dropac.data.logs.read import LogSource, read_log
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.maths.intervals import Bootstrap
from dropac.maths.streams import Purpose, derived_seed, stream
from dropac.ope.behaviour import stated_fault
from dropac.ope.cross_fitted import held_out_actions
from dropac.ope.episodes import horizon, on_rows
from dropac.ope.estimators import temporal_differences
from dropac.ope.outcomes import OutcomeModel
from dropac.ope.plot import check_output_path
from dropac.ope.policies import UNIFORM, PolicyLike, decide, is_sampled, remembered_schema, resolve
from dropac.ope.regressors import CANDIDATES
from dropac.ope.report import write_report
from dropac.ope.results import Evaluation, Ranking
from dropac.ope.rules import Listed, is_listed, listed
from dropac.ope.scorer import Candidate, QFunction, Scorer, policy_weights
from dropac.ope.values import FitOptions, Table, Values, q_model
from dropac.ope.weights import Weights
from dropac.settings import Device

Policies: TypeAlias = list[Any] | tuple[PolicyLike, ...] | Mapping[str, PolicyLike]

_SAMPLED_GROUPS = 100
"""The bootstrap's groups of episodes, when a policy must be sampled many times on each of them."""
_QUICK_UPDATES = 3000
_QUICK_NETWORKS = 3


@overload
def evaluate(
    log: LogSource,
    policy: Policies,
    gamma: float = ...,
    stochastic: bool = ...,
    q_function: QFunction | Sequence[QFunction | None] | None = ...,
    seed: int = ...,
    updates: int | None = ...,
    *,
    assume_no_confounding: bool = ...,
    outcome_model: OutcomeModel = ...,
    report: str | os.PathLike[str] | None = ...,
    device: Device = ...,
) -> Ranking: ...


@overload
def evaluate(
    log: LogSource,
    policy: PolicyLike,
    gamma: float = ...,
    stochastic: bool = ...,
    q_function: QFunction | None = ...,
    seed: int = ...,
    updates: int | None = ...,
    *,
    assume_no_confounding: bool = ...,
    outcome_model: OutcomeModel = ...,
    report: str | os.PathLike[str] | None = ...,
    device: Device = ...,
) -> Evaluation: ...


def evaluate(
    log: LogSource,
    policy: PolicyLike | Policies,
    gamma: float = 1.0,
    stochastic: bool = False,
    q_function: QFunction | Sequence[QFunction | None] | None = None,
    seed: int = 0,
    updates: int | None = None,
    *,
    assume_no_confounding: bool = False,
    outcome_model: OutcomeModel = "auto",
    report: str | os.PathLike[str] | None = None,
    device: Device = "auto",
) -> Evaluation | Ranking:
    """Estimates what a policy would earn in an episode. Returns an `Evaluation`, or for several policies a `Ranking`.

    Args:
        log: A `Log`, or anything that `read_log` reads with no options, or with those that a policy remembers.
        policy: A dropac agent, policy or path; "uniform", "column:NAME" or "constant:LABEL"; an array or Series with
            each row's action or probabilities; an object with `predict`; or a function of named columns or of a
            batch of observations, which gives actions or probabilities. Or a list of these, or a dict of them by
            name.
        gamma: The discount.
        stochastic: Score sampled actions, in place of the deterministic ones.
        q_function: Your own Q̂(observations, actions), in place of the fitted one; for several policies, a list.
            If it has a parameter `steps_left`, it gets that too.
        seed: Seeds the folds, the fits and the bootstrap.
        updates: Gradient steps for each fitted Q network. Unless set, it follows the horizon and the log's size.
        assume_no_confounding: States that nothing but the observations drove the logged actions. Without it, a log
            that has no propensities gives no reliable value.
        outcome_model: What predicts a one-step log's rewards: "trees", "linear", "network", a scikit-learn regressor,
            or "auto" for the blend of the first three that cross-validation prefers.
        report: An HTML file to write, with the verdict on one page. Only an earlier report is replaced.
        device: Where networks are fitted: "cpu", "cuda", or "auto" for a GPU if there is one.
    """
    if isinstance(gamma, bool) or not isinstance(gamma, int | float | np.number) or not 0 <= gamma <= 1:
        raise InputError(f"gamma is {gamma!r}. Give a number from 0 to 1.")
    options = FitOptions(
        checked("seed", seed, Whole), checked("device", device, Device), checked("updates", updates, Count | None)
    )
    assumed = checked("assume_no_confounding", assume_no_confounding, bool)
    if report is not None:
        check_output_path(Path(report), "report", (".html", ".htm"))
    several = isinstance(policy, list | tuple | Mapping) and not _lists_actions(policy)
    candidates = _candidates(cast(Policies, policy if several else [policy]), q_function)
    whole = log if isinstance(log, Log) else read_log(log, like=remembered_schema(each.policy for each in candidates))
    _check_outcome_model(outcome_model, whole, q_function)
    unseen, candidates = _unseen(whole, candidates)
    bootstrap = _bootstrap(unseen, candidates, stochastic, options.seed)
    groups = on_rows(unseen, bootstrap.group_of)
    # Every policy acts before anything is fitted, so that a mistake in the last one costs no waiting.
    decisions = [
        decide(unseen, each.policy, stochastic, stream(options.seed, Purpose.PREDICTION), groups) for each in candidates
    ]
    left_out = whole.n_episodes - unseen.n_episodes
    scorer = Scorer(unseen, left_out, float(gamma), bootstrap, options, assumed, outcome_model)
    scored = list(map(scorer.score, candidates, decisions))
    if report is not None:
        write_report(Path(report), scorer, scored, decisions)
    return scorer.ranking(scored) if several else scored[0].result


def quick_value(log: Log, policy: Policy, gamma: float, options: FitOptions) -> float:
    """Returns the deterministic policy's value by a few short fits, corrected for as long as logged weights last.

    Training from a log scores its progress with this. It has no cross-fitting and no interval. The same seed gives
    the same minibatches, so that two policies differ by less noise than either has.
    """
    table = Table.of(log)
    decisions = decide(log, policy, False, stream(options.seed, Purpose.PREDICTION))
    model = q_model(log, table, decisions, gamma, options._replace(updates=_QUICK_UPDATES))
    seeds = [derived_seed(options.seed, Purpose.FITTED_Q, fit) for fit in range(1 if table else _QUICK_NETWORKS)]
    episodes, rows = np.ones(log.n_episodes, bool), np.arange(len(log))
    q, v = np.mean([model.fit(episodes, rows, stream(each, Purpose.FITTED_Q, 0)) for each in seeds], 0)
    value = float(v[log.starts[:-1]].mean())
    # No behaviour policy is fitted here, so a constant propensity that would need one to confirm it is distrusted.
    if log.log_propensities is None or stated_fault(log, table, lambda: -np.inf):
        return value
    weights = policy_weights(log, decisions, log.log_propensities, gamma)
    return value + float(weights.usable_shares @ temporal_differences(weights, Values(q, v, "given", np.zeros(1))))


def logged_value(log: Log, gamma: float) -> float:
    """Returns the logging policy's mean return, in which whole episodes stand for those that were cut short."""
    weights = Weights(log, np.zeros(len(log)), gamma)
    return float(weights.shares @ (weights.discounts * log.rewards))


def _candidates(policies: Policies, q_function: QFunction | Sequence[QFunction | None] | None) -> list[Candidate]:
    if not policies:
        raise InputError("There is no policy to evaluate. Give one or more.")
    named = policies if isinstance(policies, Mapping) else dict(zip(_names(policies), policies, strict=True))
    functions = list(q_function) if isinstance(q_function, Sequence) else [q_function] * len(named)
    if len(functions) != len(named) or not all(each is None or callable(each) for each in functions):
        raise InputError("q_function must be a function of observations and actions, or a list with one a policy.")
    pairs = zip(named.items(), functions, strict=True)
    return [Candidate(str(name), *resolve(policy), function) for (name, policy), function in pairs]


def _names(policies: Sequence[PolicyLike]) -> list[str]:
    names = list(map(_name, policies))
    return [name if names.count(name) == 1 else f"{name} {place}" for place, name in enumerate(names, 1)]


def _name(policy: PolicyLike) -> str:
    if isinstance(policy, str | os.PathLike):
        return os.fspath(policy)
    own = getattr(policy, "name" if is_listed(policy) else "__name__", None)
    return own if own and isinstance(own, str) else type(policy).__name__


def _lists_actions(policy: object) -> bool:
    """Whether a list holds each row's action or probabilities, and not policies. Labels recur; paths do not."""
    if not isinstance(policy, list) or not policy:
        return False
    if all(isinstance(each, str) for each in policy):
        return len(set(policy)) < len(policy) and not any(each == UNIFORM or is_listed(each) for each in set(policy))
    return isinstance(policy[0], int | float | np.generic | list)


def _check_outcome_model(model: OutcomeModel, log: Log, q_function: object) -> None:
    if isinstance(model, str) or not hasattr(model, "fit"):
        if model == "auto":
            return
        if model not in CANDIDATES:
            raise InputError(f"outcome_model is {model!r}. Give auto, {', '.join(CANDIDATES)} or a regressor.")
    if horizon(log) > 1 or q_function is not None:
        raise InputError("An outcome model is for a one-step log, and takes the place of q_function. Leave it out.")


def unseen_episodes(log: Log, policies: Sequence[Any]) -> tuple[np.ndarray, list[str]]:
    """Returns a mask of the episodes that can score all these policies fairly, and any doubts about that."""
    seen = np.zeros(log.n_episodes, bool)
    doubts: list[str] = []
    for policy in policies:
        if isinstance(policy, Policy) and policy.cross_fit is None:
            found = seen_episodes(log, policy.seen)
            seen |= found.episodes
            doubts += found.doubts
    seen = np.isin(log.episode_clusters, log.episode_clusters[seen])
    if seen.all():
        raise InputError(
            "No episode is left to score: a policy was trained or selected on every one in this log, and would "
            "look better than it is. Use other episodes, or train with some held out."
        )
    return ~seen, doubts


def _unseen(log: Log, candidates: list[Candidate]) -> tuple[Log, list[Candidate]]:
    """Returns the episodes that no policy was trained or selected on, and the policies as they act in those."""
    unseen, doubts = unseen_episodes(log, [each.policy for each in candidates])
    rows = slice(None) if unseen.all() else on_rows(log, unseen)
    notes = log.notes
    acting = []
    for each in candidates:
        if is_listed(each.policy):
            each = each._replace(policy=Listed(listed(each.policy, log).entries[rows]))
        elif isinstance(each.policy, Policy) and (held_out := held_out_actions(log, each.policy)):
            each = each._replace(policy=Listed(held_out.actions[rows]))
            doubts += held_out.doubts
            notes = tuple(dict.fromkeys([*notes, *held_out.notes]))
        acting.append(each)
    return replace(log if unseen.all() else log.select(unseen), doubts=(*log.doubts, *doubts), notes=notes), acting


def _bootstrap(log: Log, candidates: list[Candidate], stochastic: bool, seed: int) -> Bootstrap:
    sampled = any(is_sampled(each.policy, stochastic, log.discrete) for each in candidates)
    groups = _SAMPLED_GROUPS if sampled else Bootstrap.MOST_GROUPS
    return Bootstrap(log.n_episodes, stream(seed, Purpose.BOOTSTRAP), groups, log.episode_clusters)
