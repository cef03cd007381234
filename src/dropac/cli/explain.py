"""`dropac explain`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from dropac.cli.options import LogFlags, LogOptions, LogPaths, Switch
from dropac.cli.output import number, print_result, table, with_interval

if TYPE_CHECKING:
    from dropac.one_step.explanation import Explanation, Rule, RuleBranch
    from dropac.one_step.segments import Segment

_MOST_ACTIONS = 12


@dataclass(frozen=True)
class Explain:
    """Show who gets which action, the value by segment, and a short rule that comes close to a policy."""

    policy: tyro.conf.Positional[Path]
    """A policy file or a run folder."""
    log: LogPaths
    """A log, in one or several files. It is read as the policy's own was, unless flags say otherwise."""
    assume_no_confounding: Switch = False
    """State that nothing but the observations drove the logged actions. Fitted propensities are reliable only then."""
    seed: int = 0
    """Seeds the estimates."""
    json: Switch = False
    """Print the result as one JSON object."""
    log_options: LogFlags = field(default_factory=LogOptions)

    def run(self, arguments: list[str]) -> None:
        from dropac.one_step.explanation import explain, require_own_policy

        policy = require_own_policy(self.policy)
        log = self.log_options.read(self.log, policy.config.late_rewards, like=policy, arguments=arguments)
        result = explain(policy, log, self.seed, assume_no_confounding=self.assume_no_confounding)
        words = [
            f"Held-out value: {with_interval(result.value, result.interval)}, against a logged "
            f"{number(result.logged_value)}, from {result.episodes:,} episodes.",
            "" if result.reliable else "These values are not reliable:",
            *(f"  - {warning}" for warning in result.warnings),
            "\n" + _actions(result, log.discrete),
            "\n" + _segments(result.segments, log.discrete) if result.segments else "",
            *_rule(result.rule),
        ]
        print_result(result.to_json(), words, self.json)


def _actions(result: "Explanation", discrete: bool) -> str:
    columns = (result.actions, result.logged_actions)
    names = sorted(result.logged_actions | result.actions, key=lambda name: -result.actions.get(name, 0))
    shown = "{:.1%}".format if discrete else number
    rows = [(name, *(shown(column.get(name, 0)) for column in columns)) for name in names[:_MOST_ACTIONS]]
    more = [(f"and {len(names) - len(rows):,} more", "", "")] if len(names) > len(rows) else []
    return table([*rows, *more], ("action" if discrete else "mean action", "policy", "logged"))


def _segments(segments: list["Segment"], discrete: bool) -> str:
    def usual(actions: dict[str, float]) -> str:
        commonest = max(actions, key=actions.__getitem__)
        return f"{commonest} {actions[commonest]:.0%}" if discrete else ", ".join(map(number, actions.values()))

    rows = [
        (
            each.condition,
            f"{each.share:.0%}",
            usual(each.actions),
            number(each.value),
            number(each.logged_value),
            " to ".join(map(number, each.difference_interval or ())) or "none",
        )
        for each in segments
    ]
    header = ("segment", "rows", "commonest action" if discrete else "mean action", "value", "logged")
    return table(rows, (*header, "gain, 95% interval"))


def _rule(rule: "Rule") -> list[str]:
    agreement = "" if rule.agreement is None else f", which agrees with the policy in {rule.agreement:.0%} of the rows"
    return [
        f"\nA short rule{agreement}:",
        *map(_branch, rule.branches),
        f"Its held-out value: {with_interval(rule.value, rule.interval)}{'' if rule.reliable else ', not reliable'}.",
        f"Against the policy: {with_interval(rule.difference, rule.difference_interval)}.",
    ]


def _branch(branch: "RuleBranch") -> str:
    when = f"If {' and '.join(branch.conditions)}" if branch.conditions else "Always"
    action = ", ".join(map(number, branch.action)) if isinstance(branch.action, list) else branch.action
    others = "".join(f", or if that is not open {label}" for label in branch.if_closed)
    return f"  {when}: {action}{others} ({branch.share:.0%} of the rows)"
