"""`dropac ope`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from dropac.cli.options import LogFlags, LogOptions, LogPaths, Repeatable, Switch
from dropac.cli.output import number, print_result, say, table, with_interval
from dropac.errors import InputError
from dropac.settings import Device

if TYPE_CHECKING:
    from dropac.ope.results import Evaluation, Ranking

_VERDICTS = {
    "better": "better than the logging policy",
    "worse": "worse than the logging policy",
    "cannot tell": "cannot tell it from the logging policy",
}


@dataclass(frozen=True)
class Ope:
    """Estimate from a log what a policy would earn, and say whether to believe it."""

    log: LogPaths
    """A log: one or several files, a folder, a pattern, or a Minari dataset."""
    policy: Annotated[Repeatable, tyro.conf.arg(metavar="POLICY")] = ()
    """A policy file or folder, `uniform`, column:NAME, constant:LABEL, or module:function. Repeat it to rank several.
    The folder of a run from a log means its best policy."""
    gamma: float = 1.0
    """The discount."""
    stochastic: Switch = False
    """Score sampled actions, in place of the deterministic ones."""
    assume_no_confounding: Switch = False
    """State that nothing but the observations drove the logged actions. Fitted propensities are reliable only then."""
    late_rewards: Switch = False
    """An empty reward cell means that nothing was paid. Rewards count at the step that pays them."""
    q_function: str | None = None
    """Your own Q(observations, actions), as module:function, in place of the fitted one."""
    outcome_model: str = "auto"
    """What predicts a one-step log's rewards: trees, linear, network, or a scikit-learn regressor as module:name.
    auto blends the first three by cross-validation."""
    updates: int | None = None
    """Gradient steps for each fitted Q network. Unless set, it follows the horizon and the log's size."""
    seed: int = 0
    """Seeds the folds, the fits and the bootstrap."""
    device: Device = "auto"
    """Where networks are fitted. auto takes a GPU if there is one."""
    report: Path | None = None
    """Write one HTML page for the person who decides."""
    plot: Path | None = None
    """Draw the estimates and weights, as .png, .svg or .pdf."""
    json: Switch = False
    """Print the result as one JSON object."""
    log_options: LogFlags = field(default_factory=LogOptions)

    def run(self, arguments: list[str]) -> None:
        from dropac.envs.source import imported
        from dropac.ope import evaluate
        from dropac.ope.plot import PLOT_FORMATS, check_output_path, plot
        from dropac.ope.policies import remembered_schema, resolve

        policies = self._policies()
        if self.plot:
            check_output_path(self.plot, "plot", PLOT_FORMATS)
        q_function = imported(self.q_function) if self.q_function else None
        outcome_model: Any = imported(self.outcome_model) if ":" in self.outcome_model else self.outcome_model
        # A wrong name should be reported before a large log is read.
        schema = remembered_schema([resolve(policy)[0] for policy in policies.values()])
        log = self.log_options.read(self.log, self.late_rewards, like=schema, arguments=arguments)
        ranking = evaluate(
            log,
            policies,
            self.gamma,
            self.stochastic,
            q_function,
            self.seed,
            self.updates,
            assume_no_confounding=self.assume_no_confounding,
            outcome_model=outcome_model,
            report=self.report,
            device=self.device,
        )
        first, *others = ranking.policies
        words = [*_about_the_log(first), *(_ranked(ranking) if others else [*_about(first), _estimates(first)])]
        print_result((ranking if others else first).to_json(), words, self.json)
        if self.report:
            say(f"Wrote {self.report}")
        if self.plot:
            plot(ranking.policies, self.plot)
            say(f"Wrote {self.plot}")

    def _policies(self) -> dict[str, Any]:
        from dropac.envs.source import imported, names_code
        from dropac.ope.rules import is_listed

        names = sum(self.policy, ())
        if not names or len(set(names)) < len(names):
            raise InputError(
                "Name each policy once with --policy: a file, a folder, uniform, column:NAME, constant:LABEL, "
                "or module:function."
            )
        return {name: imported(name) if names_code(name) and not is_listed(name) else name for name in names}


def _about_the_log(result: "Evaluation") -> list[str]:
    return [
        f"Mean return of an episode, with γ = {result.gamma:g} and a horizon of {result.horizon:,}, "
        f"from {result.episodes:,} episodes.",
        f"Logging policy: {with_interval(result.logged_value, result.logged_interval)}",
    ]


def _about(result: "Evaluation") -> list[str]:
    return [
        f"\n{result.policy}: {with_interval(result.value, result.interval)}, by {result.estimator}",
        f"  File: {result.policy_file}" if result.policy_file not in (None, result.policy) else "",
        f"  Difference: {with_interval(result.difference, result.difference_interval)}",
        f"  Verdict: {_VERDICTS[result.verdict]}",
        f"  Reliable: {'yes' if result.reliable else 'no'} (effective sample size {result.effective_sample_size:,.1f})",
        *_about_fitted_propensities(result),
        *(f"  - {warning}" for warning in result.warnings),
    ]


def _about_fitted_propensities(result: "Evaluation") -> list[str]:
    lines = [
        f"  Balance: at worst {each.after:.2f} standard deviations, in {each.column} ({each.before:.2f} unweighted)"
        for each in result.balance[:1]
    ]
    if result.hidden_cause and result.hidden_cause > 1:
        lines.append(f"  Hidden cause: to undo the difference, it must change the odds {result.hidden_cause:.2f}-fold")
    return lines


def _estimates(result: "Evaluation") -> str:
    rows = [
        (name, _short(estimate.value), " to ".join(map(_short, estimate.interval or ())) or "none")
        for name, estimate in result.estimates.items()
    ]
    return "\n" + table(rows, ("estimator", "value", "95% interval"))


def _short(value: float) -> str:
    return number(value) if abs(value) < 1e9 else f"{value:.3g}"


def _ranked(ranking: "Ranking") -> list[str]:
    ordered = sorted(ranking.policies, key=lambda result: ranking.ranking.index(result.policy))
    doubt = "" if ranking.reliable else "cannot tell. The estimates, which may mislead, run from high to low: "
    return [
        *(line for result in ordered for line in _about(result)),
        f"\nRanking: {doubt}{', '.join(ranking.ranking)}",
        *(
            f"  {pair.policy} less {pair.other}: {with_interval(pair.difference, pair.interval)}: {pair.verdict}"
            for pair in ranking.comparisons
        ),
    ]
