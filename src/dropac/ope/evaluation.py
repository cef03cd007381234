"""`evaluate`: from a log and policies to values, intervals and verdicts."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from dropac.checks import Count, Whole, checked
from dropac.data.logs.fingerprints import seen_episodes
from dropac.data.logs.log import Log
from dropac.data.logs.read import LogSource, read_log
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.maths.intervals import Bootstrap
from dropac.maths.streams import Purpose, derived_seed, stream
from dropac.ope.behaviour import propensities, stated_fault
from dropac.ope.decisions import Decisions
from dropac.ope.episodes import cut_short, horizon, on_rows, timed_out
from dropac.ope.estimators import temporal_differences
from dropac.ope.intervals import Draws, Estimates, possible_values, wpdis_draws
from dropac.ope.policies import PolicyLike, decide, is_sampled, resolve
from dropac.ope.results import Comparison, Evaluation, Ranking
from dropac.ope.trust import log_doubts, policy_doubts
from dropac.ope.values import FitOptions, Table, Values, cross_fitted_values, given_values, q_model
from dropac.ope.weights import Weights, kernel_weights
from dropac.settings import Device

QFunction: TypeAlias = Callable[..., ArrayLike]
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
    device: Device = "auto",
) -> Evaluation | Ranking:
    """Estimates what a policy would earn in an episode. Returns an `Evaluation`, or for several policies a `Ranking`.

    Args:
        log: A `Log`, or anything that `read_log` reads with no options.
        policy: A dropac agent, policy or path; "uniform"; an object with `predict`; or a function of a batch of
            observations that gives probabilities (discrete) or actions (continuous). Or a list of these, or a
            dict of them by name.
        gamma: The discount.
        stochastic: Score sampled actions, in place of the deterministic ones.
        q_function: Your own Q̂(observations, actions), in place of the fitted one; for several policies, a list.
            If it has a parameter `steps_left`, it gets that too.
        seed: Seeds the folds, the fits and the bootstrap.
        updates: Gradient steps for each fitted Q network. Unless set, it follows the horizon and the log's size.
        assume_no_confounding: States that nothing but the observations drove the logged actions. Without it, a log
            that has no propensities gives no reliable value.
        device: Where networks are fitted: "cpu", "cuda", or "auto" for a GPU if there is one.
    """
    if isinstance(gamma, bool) or not isinstance(gamma, int | float | np.number) or not 0 <= gamma <= 1:
        raise InputError(f"gamma is {gamma!r}. Give a number from 0 to 1.")
    options = FitOptions(
        checked("seed", seed, Whole), checked("device", device, Device), checked("updates", updates, Count | None)
    )
    assumed = checked("assume_no_confounding", assume_no_confounding, bool)
    several = isinstance(policy, list | tuple | Mapping)
    candidates = _candidates(policy if isinstance(policy, list | tuple | Mapping) else [policy], q_function)
    whole = read_log(log)
    unseen = _unseen(whole, candidates)
    bootstrap = _bootstrap(unseen, candidates, stochastic, options.seed)
    groups = on_rows(unseen, bootstrap.group_of)
    # Every policy acts before anything is fitted, so that a mistake in the last one costs no waiting.
    decisions = [
        decide(unseen, each.policy, stochastic, stream(options.seed, Purpose.PREDICTION), groups) for each in candidates
    ]
    scorer = _Scorer(unseen, whole.n_episodes - unseen.n_episodes, float(gamma), bootstrap, options, assumed)
    scored = list(map(scorer.score, candidates, decisions))
    return _ranking(scored, scorer.possible_gaps) if several else scored[0][0]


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
    weights = _weights(log, decisions, log.log_propensities, gamma)
    return value + float(weights.usable_shares @ temporal_differences(weights, Values(q, v, "given", np.zeros(1))))


def logged_value(log: Log, gamma: float) -> float:
    """Returns the logging policy's mean return, in which whole episodes stand for those that were cut short."""
    weights = Weights(log, np.zeros(len(log)), gamma)
    return float(weights.shares @ (weights.discounts * log.rewards))


class _Candidate(NamedTuple):
    name: str
    policy: Any
    file: Path | None
    q_function: QFunction | None


class _Scorer:
    """Scores policies with the propensities, folds and resamples that they share."""

    def __init__(
        self, log: Log, left_out: int, gamma: float, bootstrap: Bootstrap, options: FitOptions, assumed: bool
    ) -> None:
        self.log = log
        self.left_out = left_out
        self.gamma = gamma
        self.bootstrap = bootstrap
        self.options = options
        self.table = Table.of(log)
        self.behaviour = propensities(log, self.table, options)
        self.doubts = log_doubts(log, self.behaviour, assumed)
        self.logged = wpdis_draws(Weights(log, np.zeros(len(log)), gamma), bootstrap)
        self.possible = low, high = possible_values(log, gamma)
        self.possible_gaps = low - high, high - low

    def score(self, candidate: _Candidate, decisions: Decisions) -> tuple[Evaluation, Draws]:
        log, log_propensities = self.log, self.behaviour.log_propensities
        if candidate.q_function is None:
            values = cross_fitted_values(log, self.table, decisions, self.gamma, self.options)
        else:
            values = given_values(log, decisions, candidate.q_function)
        weights = _weights(log, decisions, log_propensities, self.gamma)
        estimates = Estimates(weights, values, self.bootstrap, self.options.seed)
        by_name = estimates.by_name(decisions)
        estimator, draws = estimates.recommended(by_name, self.behaviour.fitted)
        doubts = [*policy_doubts(weights, values, decisions, self.table), *self.doubts]
        assumptions = [*self.behaviour.notes, *decisions.notes, *self._assumptions(weights, values)]
        value = draws.estimate(self.possible)
        logged = self.logged.estimate(self.possible)
        difference = (draws - self.logged).estimate(self.possible_gaps)
        return Evaluation(
            policy=candidate.name,
            policy_file=str(candidate.file) if candidate.file else None,
            value=value.value,
            interval=value.interval,
            estimator=estimator,
            reliable=not doubts,
            warnings=list(dict.fromkeys([*doubts, *assumptions])),
            notes=list(log.notes),
            logged_value=logged.value,
            logged_interval=logged.interval,
            difference=value.value - logged.value,
            difference_interval=difference.interval,
            verdict=difference.verdict(not doubts and not weights.on_policy),
            estimates={name: each.estimate(self.possible) for name, each in by_name.items()},
            gamma=self.gamma,
            horizon=horizon(log),
            episodes=log.n_episodes,
            episodes_left_out=self.left_out,
            effective_sample_size=weights.effective_size,
            propensities="fitted" if self.behaviour.fitted else "logged",
            q_model=values.source,
            kernel_width=weights.kernel.width if weights.kernel else None,
            log_weights=weights.log_final,
        ), draws

    def _assumptions(self, weights: Weights, values: Values) -> list[str]:
        log = self.log
        ended_early = int((timed_out(log) & (log.lengths < horizon(log))).sum())
        unfinished = int(cut_short(log).sum())
        notes = [
            weights.kernel
            and "The policy has no density, so its weights come from smoothing it with a Gaussian kernel, of "
            f"{weights.kernel.width:.2g} standard deviations of the logged actions.",
            self.left_out and f"Episodes left out because a policy was trained or selected on them: {self.left_out:,}.",
            ended_early
            and f"Episodes with a time limit below {horizon(log):,}, which count up to it: {ended_early:,}.",
            unfinished and f"Unfinished episodes, for which those that go on past the same step stand: {unfinished:,}.",
            values.source == "given" and "The interval of dm leaves out the error of the Q̂ that was given.",
        ]
        return [note for note in notes if isinstance(note, str)]


def _weights(log: Log, decisions: Decisions, log_propensities: np.ndarray, gamma: float) -> Weights:
    if decisions.log_prob is None:
        return kernel_weights(log, decisions.actions, log_propensities, gamma)
    return Weights(log, decisions.log_prob - log_propensities, gamma)


def _candidates(policies: Policies, q_function: QFunction | Sequence[QFunction | None] | None) -> list[_Candidate]:
    if not policies:
        raise InputError("There is no policy to evaluate. Give one or more.")
    named = policies if isinstance(policies, Mapping) else dict(zip(_names(policies), policies, strict=True))
    functions = list(q_function) if isinstance(q_function, Sequence) else [q_function] * len(named)
    if len(functions) != len(named) or not all(each is None or callable(each) for each in functions):
        raise InputError("q_function must be a function of observations and actions, or a list with one a policy.")
    pairs = zip(named.items(), functions, strict=True)
    return [_Candidate(str(name), *resolve(policy), function) for (name, policy), function in pairs]


def _names(policies: Sequence[PolicyLike]) -> list[str]:
    names = [
        os.fspath(each) if isinstance(each, str | os.PathLike) else getattr(each, "__name__", type(each).__name__)
        for each in policies
    ]
    return [name if names.count(name) == 1 else f"{name} {place}" for place, name in enumerate(names, 1)]


def _unseen(log: Log, candidates: list[_Candidate]) -> Log:
    """Returns the episodes that no policy was trained or selected on."""
    seen = np.zeros(log.n_episodes, bool)
    doubts: list[str] = []
    for candidate in candidates:
        if isinstance(candidate.policy, Policy):
            found = seen_episodes(log, candidate.policy.seen)
            seen |= found.episodes
            doubts += found.doubts
    if seen.all():
        raise InputError(
            "No episode is left to score: a policy was trained or selected on every one in this log, and would "
            "look better than it is. Use other episodes, or train with some held out."
        )
    return replace(log.select(~seen) if seen.any() else log, doubts=(*log.doubts, *doubts))


def _bootstrap(log: Log, candidates: list[_Candidate], stochastic: bool, seed: int) -> Bootstrap:
    sampled = any(is_sampled(each.policy, stochastic, log.discrete) for each in candidates)
    groups = _SAMPLED_GROUPS if sampled else Bootstrap.MOST_GROUPS
    return Bootstrap(log.n_episodes, stream(seed, Purpose.BOOTSTRAP), groups)


def _ranking(scored: list[tuple[Evaluation, Draws]], possible_gaps: tuple[float, float]) -> Ranking:
    ranked = sorted(scored, key=lambda each: -each[0].value)
    comparisons = []
    for (first, first_draws), (second, second_draws) in itertools.combinations(ranked, 2):
        gap = (first_draws - second_draws).estimate(possible_gaps)
        verdict = gap.verdict(first.reliable and second.reliable)
        comparisons.append(Comparison(first.policy, second.policy, first.value - second.value, gap.interval, verdict))
    return Ranking([result for result, _ in scored], [result.policy for result, _ in ranked], comparisons)
