"""`evaluate`: from a log and policies to values, intervals and verdicts."""

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dropac.checks import Count, Whole, checked
from dropac.data.logs.log import Log
from dropac.data.logs.read import read_log
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.maths.intervals import Bootstrap
from dropac.maths.streams import Purpose, stream
from dropac.ope.behaviour import propensities
from dropac.ope.draws import Draws
from dropac.ope.episodes import horizon
from dropac.ope.estimators import Estimators, mean_draws
from dropac.ope.policies import Decisions, decide, resolve
from dropac.ope.provenance import seen_episodes
from dropac.ope.results import Comparison, Evaluation, Ranking
from dropac.ope.tables import Table
from dropac.ope.trust import doubts
from dropac.ope.values import Values, fit_values, given_values
from dropac.ope.weights import Weights


def evaluate(
    log: Any,
    policy: Any,
    gamma: float = 1.0,
    stochastic: bool = False,
    q_function: Any = None,
    seed: int = 0,
    updates: int | None = None,
) -> Any:
    """What `policy` would earn in an episode: an `Evaluation`, or for several policies a `Ranking`.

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
    """
    if isinstance(gamma, bool) or not isinstance(gamma, int | float | np.number) or not 0 <= gamma <= 1:
        raise InputError(f"gamma is {gamma!r}. Give a number from 0 to 1.")
    seed, updates = checked("seed", seed, Whole), checked("updates", updates, Count | None)
    several = isinstance(policy, list | tuple | Mapping)
    policies = {name: resolve(given) for name, given in _named(policy if several else [policy]).items()}
    q_functions = _one_each(q_function, len(policies))
    log, left_out = _unseen(read_log(log), list(policies.values()))
    # Every policy acts before anything is fitted, so that a mistake in the last one costs no waiting.
    decisions = [decide(log, each, stochastic, stream(seed, Purpose.PREDICTION)) for each in policies.values()]
    scorer = _Scorer(log, left_out, float(gamma), seed, updates)
    scored = [scorer.score(*each) for each in zip(policies, decisions, q_functions, strict=True)]
    return _ranking(scored) if several else scored[0][0]


class _Scorer:
    """What the policies share: propensities, folds and resamples."""

    def __init__(self, log: Log, left_out: int, gamma: float, seed: int, updates: int | None) -> None:
        self.log, self.left_out, self.gamma, self.seed, self.updates = log, left_out, gamma, seed, updates
        self.table = Table.of(log)
        self.behaviour = propensities(log, self.table, seed)
        self.bootstrap = Bootstrap(log.n_episodes, stream(seed, Purpose.BOOTSTRAP))
        self.logged = mean_draws(self.bootstrap, log.returns(gamma))

    def score(self, name: str, decisions: Decisions, q_function: Callable[..., Any] | None) -> tuple[Evaluation, Draws]:
        log, behaviour = self.log, self.behaviour
        if q_function is None:
            values = fit_values(log, self.table, decisions, self.gamma, self.seed, self.updates)
        else:
            values = given_values(log, decisions, q_function)
        weights = Weights.of(log, decisions, behaviour.log_propensities, self.gamma)
        estimators = Estimators(weights, values, self.bootstrap, self.seed)
        estimates = estimators.all()
        estimator, draws = estimators.recommended(estimates, behaviour.fitted)
        reasons = doubts(weights, values, decisions, self.table)
        reliable = not reasons and behaviour.fault is None
        value, logged, difference = draws.estimate(), self.logged.estimate(), (draws - self.logged).estimate()
        return Evaluation(
            policy=name,
            value=value.value,
            interval=value.interval,
            estimator=estimator,
            reliable=reliable,
            warnings=[*reasons, *behaviour.notes, *decisions.notes, *self._assumptions(weights, values)],
            logged_value=logged.value,
            logged_interval=logged.interval,
            difference=difference.value,
            difference_interval=difference.interval,
            verdict=difference.verdict(reliable and not weights.on_policy),
            estimates={key: each.estimate() for key, each in estimates.items()},
            gamma=self.gamma,
            horizon=horizon(log),
            episodes=log.n_episodes,
            episodes_left_out=self.left_out,
            effective_sample_size=weights.effective_size,
            propensities="fitted" if behaviour.fitted else "logged",
            q_model=values.source,
            kernel_width=weights.kernel_width,
            log_weights=weights.log_final,
        ), draws

    def _assumptions(self, weights: Weights, values: Values) -> list[str]:
        log = self.log
        cut_early = int((log.truncated[log.starts[1:] - 1] & (log.lengths < horizon(log))).sum())
        notes = [
            weights.kernel_width
            and "The policy has no density, so its weights come from smoothing it with a Gaussian kernel, of "
            f"{weights.kernel_width:.2g} standard deviations of the logged actions.",
            self.left_out and f"Episodes left out because a policy was trained or selected on them: {self.left_out:,}.",
            cut_early and f"Episodes cut before step {horizon(log):,}, which count up to their cut: {cut_early:,}.",
            values.source == "given" and "The interval of dm leaves out the error of the Q̂ that was given.",
        ]
        return [note for note in notes if isinstance(note, str)]


def _named(policies: Any) -> dict[str, Any]:
    if not policies:
        raise InputError("There is no policy to evaluate. Give one or more.")
    if isinstance(policies, Mapping):
        return {str(name): policy for name, policy in policies.items()}
    names = [
        os.fspath(policy)
        if isinstance(policy, str | os.PathLike)
        else getattr(policy, "__name__", type(policy).__name__)
        for policy in policies
    ]
    distinct = [name if names.count(name) == 1 else f"{name} {place}" for place, name in enumerate(names, 1)]
    return dict(zip(distinct, policies, strict=True))


def _one_each(q_function: Any, count: int) -> list[Any]:
    functions = list(q_function) if isinstance(q_function, list | tuple) else [q_function] * count
    if len(functions) != count or not all(each is None or callable(each) for each in functions):
        raise InputError("q_function must be a function of observations and actions, or a list with one a policy.")
    return functions


def _unseen(log: Log, policies: list[Any]) -> tuple[Log, int]:
    seen = np.zeros(log.n_episodes, bool)
    for policy in policies:
        if isinstance(policy, Policy):
            seen |= seen_episodes(log, policy.seen)
    if seen.all():
        raise InputError(
            "No episode is left to score: a policy was trained or selected on every one in this log, and would "
            "look better than it is. Use other episodes, or train with some held out."
        )
    return (log.select(~seen) if seen.any() else log), int(seen.sum())


def _ranking(scored: list[tuple[Evaluation, Draws]]) -> Ranking:
    ranked, comparisons = sorted(scored, key=lambda each: -each[0].value), []
    for (first, first_draws), (second, second_draws) in itertools.combinations(ranked, 2):
        gap = (first_draws - second_draws).estimate()
        verdict = gap.verdict(first.reliable and second.reliable)
        comparisons.append(Comparison(first.policy, second.policy, gap.value, gap.interval, verdict))
    return Ranking([result for result, _ in scored], [result.policy for result, _ in ranked], comparisons)
