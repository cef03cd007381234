"""Scores the decisions of several policies on one log, with the fits and resamples that they share."""

import itertools
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.maths.intervals import Bootstrap
from dropac.ope.behaviour import propensities
from dropac.ope.calibration import corrected_values
from dropac.ope.candidates import Candidate
from dropac.ope.confounding import balance, hidden_cause
from dropac.ope.decisions import Decisions
from dropac.ope.episodes import cut_short, horizon, timed_out
from dropac.ope.histories import history_doubts, with_history
from dropac.ope.intervals import Draws, Estimates, possible_values, wpdis_draws
from dropac.ope.outcomes import OutcomeModel, Outcomes
from dropac.ope.results import Comparison, Evaluation, Ranking
from dropac.ope.trust import log_doubts, policy_doubts
from dropac.ope.values import FitOptions, Table, Values, cross_fitted_values, given_values
from dropac.ope.weights import Weights, kernel_weights


class Scored(NamedTuple):
    result: Evaluation
    draws: Draws
    """Of the recommended value, for comparisons with other policies."""
    decisions: Decisions


class Scorer:
    """Scores policies with the propensities, folds and resamples that they share."""

    def __init__(
        self,
        log: Log,
        left_out: int,
        gamma: float,
        bootstrap: Bootstrap,
        options: FitOptions,
        assumed: bool,
        outcome_model: OutcomeModel,
    ) -> None:
        self.log = log
        self.left_out = left_out
        self.gamma = gamma
        self.bootstrap = bootstrap
        self.options = options
        self.outcome_model = outcome_model
        self.table = Table.of(log)
        self.behaviour = propensities(log, self.table, options)
        self.doubts = log_doubts(log, self.behaviour, assumed)
        self.logged = wpdis_draws(Weights(log, np.zeros(len(log)), gamma), bootstrap)
        self.possible = low, high = possible_values(log, gamma)
        self.possible_gaps = low - high, high - low

    def score(self, candidate: Candidate, decisions: Decisions) -> Scored:
        log = self.log
        log_propensities, fitted = self.behaviour.log_propensities, self.behaviour.fitted
        weights = policy_weights(log, decisions, log_propensities, self.gamma)
        values = self._values(candidate, decisions, weights)
        estimates = Estimates(weights, values, self.bootstrap, self.options.seed)
        by_name = estimates.by_name(decisions)
        estimator, draws = estimates.recommended(by_name, fitted)
        balances = balance(weights, log_propensities) if fitted else []
        doubts = [*policy_doubts(weights, values, decisions, self.table, balances), *self.doubts]
        doubts += history_doubts(log, candidate.policy, fitted)
        assumptions = [*self.behaviour.notes, *decisions.notes, *self._assumptions(weights, values)]
        value = draws.estimate(self.possible)
        logged = self.logged.estimate(self.possible)
        difference = (draws - self.logged).estimate(self.possible_gaps)
        result = Evaluation(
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
            propensities="fitted" if fitted else "logged",
            q_model=values.source,
            outcome_models=values.models or {},
            balance=balances,
            hidden_cause=hidden_cause(weights, values, log_propensities, difference.interval) if fitted else None,
            kernel_width=weights.kernel.width if weights.kernel else None,
            log_weights=weights.log_final,
            episode_values=log.n_episodes * estimates.wdr_terms(weights.usable_steps),
        )
        return Scored(result, draws, decisions)

    def ranking(self, scored: list[Scored]) -> Ranking:
        ranked = sorted(scored, key=lambda each: -each.result.value)
        comparisons = [self.compare(*pair) for pair in itertools.combinations(ranked, 2)]
        names = [each.result.policy for each in ranked]
        verdicts = {(each.policy, each.other): each.verdict for each in comparisons}
        is_ordered = all(verdicts[pair] == "better" for pair in itertools.pairwise(names))
        return Ranking([each.result for each in scored], names, comparisons, is_ordered)

    def compare(self, first: Scored, second: Scored) -> Comparison:
        one, other = first.result, second.result
        gap = (first.draws - second.draws).estimate(self.possible_gaps)
        verdict = gap.verdict(one.reliable and other.reliable)
        return Comparison(one.policy, other.policy, one.value - other.value, gap.interval, verdict)

    def _values(self, candidate: Candidate, decisions: Decisions, weights: Weights) -> Values:
        if candidate.q_function is not None:
            return given_values(self.log, decisions, candidate.q_function)
        # Trees flatten a peak over continuous actions, which hardly shows in their error but biases a policy's value.
        needs_no_blend = not self.log.discrete or (self.table is not None and self.table.is_well_filled)
        if weights.horizon > 1 or (self.outcome_model == "auto" and needs_no_blend):
            log = with_history(self.log, candidate.policy)
            table = self.table if log is self.log else Table.of(log)
            return cross_fitted_values(log, table, decisions, self.gamma, self.options)
        return corrected_values(self.outcomes, decisions, weights)

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.log, self.options, self.outcome_model)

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
            unfinished and f"Unfinished episodes: {unfinished:,}. Longer episodes stand in for their missing steps.",
            values.source == "given" and "The interval of dm leaves out the error of the Q̂ that was given.",
        ]
        return [note for note in notes if isinstance(note, str)]


def policy_weights(log: Log, decisions: Decisions, log_propensities: np.ndarray, gamma: float) -> Weights:
    if decisions.log_prob is None:
        return kernel_weights(log, decisions.actions, log_propensities, gamma)
    return Weights(log, np.where(decisions.as_logged, 0, decisions.log_prob - log_propensities), gamma)
