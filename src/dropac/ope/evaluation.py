"""`evaluate`: from a log and policies to values, intervals and verdicts."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast, overload

import numpy as np

from dropac.checks import Count, Whole, checked
from dropac.data.logs.log import Log
from dropac.data.logs.read import LogSource, read_log
from dropac.errors import InputError
from dropac.maths.intervals import Bootstrap
from dropac.maths.streams import Purpose, stream
from dropac.ope.candidates import Candidate, Policies, QFunction, candidates_of, lists_actions, on_unseen_episodes
from dropac.ope.episodes import horizon, on_rows
from dropac.ope.outcomes import OutcomeModel
from dropac.ope.plot import check_output_path
from dropac.ope.policies import PolicyLike, decide, is_sampled, remembered_schema
from dropac.ope.regressors import CANDIDATES
from dropac.ope.report import write_report
from dropac.ope.results import Evaluation, Ranking
from dropac.ope.scorer import Scored, Scorer
from dropac.ope.values import FitOptions
from dropac.ope.weights import Weights
from dropac.settings import Device

_SAMPLED_GROUPS = 100
"""The bootstrap's groups of episodes, when a policy must be sampled many times on each of them."""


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
    several = isinstance(policy, list | tuple | Mapping) and not lists_actions(policy)
    candidates = candidates_of(cast(Policies, policy if several else [policy]), q_function)
    whole = log if isinstance(log, Log) else read_log(log, like=remembered_schema(each.policy for each in candidates))
    _check_outcome_model(outcome_model, whole, q_function)
    scorer, scored = _score(whole, candidates, options, float(gamma), stochastic, assumed, outcome_model)
    if report is not None:
        write_report(Path(report), scorer, scored, [each.policy for each in candidates])
    return scorer.ranking(scored) if several else scored[0].result


def _score(
    log: Log,
    candidates: list[Candidate],
    options: FitOptions,
    gamma: float,
    stochastic: bool,
    assume_no_confounding: bool,
    outcome_model: OutcomeModel,
) -> tuple[Scorer, list[Scored]]:
    """Scores policies on the episodes that none of them saw. The scorer can go on to score others on the same."""
    unseen, candidates = on_unseen_episodes(log, candidates)
    bootstrap = _bootstrap(unseen, candidates, stochastic, options.seed)
    groups = on_rows(unseen, bootstrap.group_of)
    # Every policy acts before anything is fitted, so that a mistake in the last one costs no waiting.
    decisions = [
        decide(unseen, each.policy, stochastic, stream(options.seed, Purpose.PREDICTION), groups) for each in candidates
    ]
    left_out = log.n_episodes - unseen.n_episodes
    scorer = Scorer(unseen, left_out, gamma, bootstrap, options, assume_no_confounding, outcome_model)
    return scorer, list(map(scorer.score, candidates, decisions))


def logged_value(log: Log, gamma: float) -> float:
    """Returns the logging policy's mean return, in which whole episodes stand for those that were cut short."""
    weights = Weights(log, np.zeros(len(log)), gamma)
    return float(weights.shares @ (weights.discounts * log.rewards))


def _check_outcome_model(model: OutcomeModel, log: Log, q_function: object) -> None:
    if isinstance(model, str) or not hasattr(model, "fit"):
        if model == "auto":
            return
        if model not in CANDIDATES:
            raise InputError(f"outcome_model is {model!r}. Give auto, {', '.join(CANDIDATES)} or a regressor.")
    if horizon(log) > 1 or q_function is not None:
        raise InputError("An outcome model is for a one-step log, and takes the place of q_function. Leave it out.")


def _bootstrap(log: Log, candidates: list[Candidate], stochastic: bool, seed: int) -> Bootstrap:
    sampled = any(is_sampled(each.policy, stochastic, log.discrete) for each in candidates)
    groups = _SAMPLED_GROUPS if sampled else Bootstrap.MOST_GROUPS
    return Bootstrap(log.n_episodes, stream(seed, Purpose.BOOTSTRAP), groups, log.episode_clusters)
