"""`explain`: who gets which action, what a policy earns in each segment, and a short rule that comes close to it."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dropac.data.logs.log import Log
from dropac.data.logs.read import LogSource, read_log
from dropac.errors import InputError
from dropac.inference.fields import label_key
from dropac.inference.policy import Policy
from dropac.one_step.rule import Branch, fit_rule, rule_actions
from dropac.one_step.segments import Segment, segments_of
from dropac.ope.candidates import unseen_episodes
from dropac.ope.cross_fitted import UNSEEN, held_out_actions, own_actions
from dropac.ope.evaluation import evaluate
from dropac.ope.policies import resolve
from dropac.ope.results import Comparison, Evaluation, Fields, Interval
from dropac.ope.rules import Listed

if TYPE_CHECKING:
    from dropac.agents.agent import Agent


@dataclass(frozen=True)
class RuleBranch(Fields):
    """One line of a rule."""

    conditions: list[str]
    action: Any
    """A label, or a list of numbers."""
    if_closed: list[int | str]
    """For a log with open actions: what to take in its place, in order."""
    share: float


@dataclass(frozen=True)
class Rule(Fields):
    """A tree of depth 3 or less. Exactly one of its branches applies to a row."""

    branches: list[RuleBranch]
    agreement: float | None
    """The share of rows in which it takes the policy's discrete action."""
    value: float
    interval: Interval
    reliable: bool
    difference: float
    """Its value less the policy's."""
    difference_interval: Interval


@dataclass(frozen=True)
class Explanation(Fields):
    """What a policy does in a log, and what that is worth. Every value is from rows held out of learning."""

    actions: dict[str, float]
    """The policy's share of each discrete action, or its mean of each continuous one."""
    logged_actions: dict[str, float]
    value: float
    interval: Interval
    logged_value: float
    reliable: bool
    warnings: list[str]
    episodes: int
    segments: list[Segment]
    rule: Rule


def explain(
    policy: "Policy | Agent | str | os.PathLike[str]",
    log: LogSource,
    seed: int = 0,
    *,
    assume_no_confounding: bool = False,
) -> Explanation:
    """Returns each action's share, the value by segment, and a short rule with a held-out value of its own.

    Args:
        policy: A dropac agent, policy or path.
        log: A `Log`, or anything that `read_log` reads with the options that the policy remembers.
        seed: Seeds the estimates, as in `ope.evaluate`.
        assume_no_confounding: As in `ope.evaluate`.
    """
    own = require_own_policy(policy)
    imitation = _Imitation(read_log(log, like=own), own)
    scored, rows, candidates = imitation.held_out()
    ranking = evaluate(scored, candidates, seed=seed, assume_no_confounding=assume_no_confounding)
    result, of_rule = ranking.policies
    first_actions = imitation.actions[rows[scored.starts[:-1]]]
    about_rule = [f"The rule: {warning}" for warning in of_rule.warnings if warning not in result.warnings]
    return Explanation(
        actions=imitation.summary(imitation.actions),
        logged_actions=imitation.logged_summary(),
        value=result.value,
        interval=result.interval,
        logged_value=result.logged_value,
        reliable=result.reliable,
        warnings=[*result.warnings, *about_rule],
        episodes=result.episodes,
        segments=list(segments_of(scored, result, imitation.rule, lambda mask: imitation.summary(first_actions[mask]))),
        rule=_scored_rule(imitation, of_rule, ranking.comparisons[0]),
    )


def _scored_rule(imitation: "_Imitation", result: Evaluation, gap: Comparison) -> Rule:
    """`gap` is the better of the rule and the policy, less the other."""
    if gap.policy != result.policy:
        gap = replace(gap, difference=-gap.difference, interval=gap.interval and (-gap.interval[1], -gap.interval[0]))
    branches = list(map(imitation.in_words, imitation.rule))
    return Rule(
        branches, imitation.agreement(), result.value, result.interval, result.reliable, gap.difference, gap.interval
    )


def require_own_policy(policy: "Policy | Agent | str | os.PathLike[str]") -> Policy:
    found = resolve(policy)[0]
    if not isinstance(found, Policy):
        raise InputError("explain needs a policy that dropac trained: an agent, a policy file or a run folder.")
    return found


class _Imitation:
    """A policy's actions in a log, and the rule that imitates them. Discrete actions are indices of its labels."""

    def __init__(self, log: Log, policy: Policy) -> None:
        self.log = log
        self.policy = policy
        self.labels = policy.actions or []
        self.masks = log.available_among(self.labels)
        everything = np.arange(len(log))
        self.actions = self._indices(own_actions(log, policy, everything))
        self.rule = fit_rule(log, everything, self.actions, len(self.labels) or None)
        self.imitated = self._applied(self.rule, everything)

    def held_out(self) -> tuple[Log, np.ndarray, dict[str, Any]]:
        """Returns the episodes to score, their rows, and the actions of the policy and the rule in them.

        A fold's rule imitates the policy that was learned without the fold, so it too has seen none of its rewards.
        """
        log = self.log
        actions, imitated = self.actions, self.imitated.copy()
        episodes, doubts = unseen_episodes(log, [self.policy])
        if held_out := held_out_actions(log, self.policy):
            actions, doubts = self._indices(held_out.actions), held_out.doubts
            for fold in np.setdiff1d(held_out.folds, UNSEEN):
                rows = np.flatnonzero(held_out.folds == fold)
                imitated[rows] = self._applied(fit_rule(log, rows, actions[rows], len(self.labels) or None), rows)
        rows = np.flatnonzero(np.repeat(episodes, log.lengths))
        scored = replace(log if episodes.all() else log.select(episodes), doubts=(*log.doubts, *doubts))
        return scored, rows, {"policy": self._listed(actions[rows]), "rule": self._listed(imitated[rows])}

    def summary(self, actions: np.ndarray) -> dict[str, float]:
        if not self.labels:
            return dict(zip(self.log.schema.action_columns, actions.mean(0).tolist(), strict=True))
        shares = np.bincount(actions, minlength=len(self.labels)) / len(actions)
        return dict(zip(map(str, self.labels), shares.tolist(), strict=True))

    def logged_summary(self) -> dict[str, float]:
        labels = self.log.schema.action_labels
        if labels is None:
            return self.summary(self.log.actions)
        names = {label_key(label): str(label) for label in (*labels, *self.labels)}
        shares = np.bincount(self.log.actions, minlength=len(labels)) / len(self.log)
        return {names[label_key(label)]: share for label, share in zip(labels, shares.tolist(), strict=True)}

    def agreement(self) -> float | None:
        return float((self.imitated == self.actions).mean()) if self.labels else None

    def in_words(self, branch: Branch) -> RuleBranch:
        conditions = [each.in_words(self.log) for each in branch.conditions]
        rows = branch.rows(self.log.values)
        if not self.labels:
            return RuleBranch(conditions, branch.actions.tolist(), [], float(rows.mean()))
        first, *others = branch.actions.tolist()
        used = set(self.imitated[rows].tolist())
        if_closed = [self.labels[action] for action in others if action in used]
        return RuleBranch(conditions, self.labels[first], if_closed, float(rows.mean()))

    def _applied(self, rule: list[Branch], rows: np.ndarray) -> np.ndarray:
        masks = None if self.masks is None else self.masks[rows]
        return rule_actions(rule, self.log.values[rows], masks, bool(self.labels))

    def _indices(self, actions: np.ndarray) -> np.ndarray:
        if not self.labels:
            return actions.astype(float)
        order = np.argsort(self.labels)
        return order[np.searchsorted(self.labels, actions, sorter=order)]

    def _listed(self, actions: np.ndarray) -> Listed:
        return Listed(np.array(self.labels)[actions] if self.labels else actions)
