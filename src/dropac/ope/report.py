"""One page for the person who decides: the verdict, the choices side by side, and what was assumed."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.inference.archive import write_atomically
from dropac.inference.policy import Policy
from dropac.ope.candidates import Candidate
from dropac.ope.decisions import single_action
from dropac.ope.plot import TITLE
from dropac.ope.policies import decide
from dropac.ope.results import Evaluation
from dropac.ope.rules import COLUMN, CONSTANT, outcome_columns
from dropac.ope.scorer import Scored, Scorer

if TYPE_CHECKING:
    import jinja2

_MOST_ACTIONS = 8
_ESTIMATORS = {
    "is": "Importance sampling",
    "pdis": "Per-decision importance sampling",
    "wis": "Weighted importance sampling",
    "wpdis": "Weighted per-decision importance sampling",
    "dm": "The outcome model alone",
    "dr": "Doubly robust",
    "wdr": "Weighted doubly robust",
    "wdr+dm": "Weighted doubly robust, then the outcome model",
    "magic": "A blend of the outcome model and weighted doubly robust",
    "mrdr": "More robust doubly robust",
    "dros": "Doubly robust, with large weights shrunk",
}
_MODELS = {
    "table": "a table of averages",
    "trees": "boosted trees",
    "linear": "a linear model",
    "network": "a neural network",
    "regressor": "your regressor",
    "given": "your Q function",
}


class _Scale(NamedTuple):
    """Writes numbers with the digits that their intervals justify, and places them on the chart."""

    low: float
    high: float
    decimals: int

    @classmethod
    def of(cls, results: Sequence[Evaluation]) -> "_Scale":
        first = results[0]
        trusted = [each for each in results if each.reliable] or [first]
        ends = [end for each in trusted for end in each.interval or ()] + [each.value for each in results]
        ends = [end for end in (*ends, first.logged_value, *(first.logged_interval or ())) if math.isfinite(end)]
        span = max(ends) - min(ends) or abs(first.logged_value) or 1
        precision = min(span, np.ptp(first.logged_interval or (0, span)) or span)
        decimals = int(np.clip(math.ceil(-math.log10(precision / 4)), 0, 12))
        return cls(min(ends) - span / 20, max(ends) + span / 20, decimals)

    def number(self, value: float, sign: str = "") -> str:
        if not math.isfinite(value):
            return "too large"
        return (f"{value:{sign}z,.{self.decimals}f}" if abs(value) < 1e15 else f"{value:{sign}.3g}").replace("-", "−")

    def span(self, interval: tuple[float, float] | None, sign: str = "") -> str:
        return " to ".join(self.number(end, sign) for end in interval) if interval else "no interval"

    def place(self, value: float) -> float:
        """Returns the distance from the chart's left edge, in percent."""
        return round(float(np.clip(100 * (value - self.low) / (self.high - self.low), 0, 100)), 2)


def write_report(path: Path, scorer: Scorer, scored: list[Scored], policies: list[Any]) -> None:
    """Scores the log's commonest actions beside these policies, and writes a page that needs no other file."""
    log = scorer.log
    actions = _commonest_actions(log)
    singles = [
        scorer.score(Candidate(f"{CONSTANT}{label}", None), single_action(log, actions[label])) for label in actions
    ]
    singles.sort(key=_merit, reverse=True)
    shares = [_action_shares(log, *pair, actions) for pair in zip(policies, scored, strict=True)]
    best, best_shares = max(zip(scored, shares, strict=True), key=lambda pair: _merit(pair[0]))
    always_taken = [f"{CONSTANT}{label}" for label, share in best_shares.items() if share == 1]
    has_rival = bool(singles) and singles[0].result.reliable and singles[0].result.policy not in always_taken
    page = _template().render(
        generator=TITLE,
        log=log,
        best=best.result,
        lead=scorer.compare(best, singles[0]) if has_rival else None,
        policies=[each.result for each in scored],
        singles=[each.result for each in singles],
        scale=_Scale.of([each.result for each in (best, *scored, *singles)]),
        shares={
            label: [*(each[label] for each in shares), np.mean(log.actions == actions[label])] for label in actions
        },
        outcomes=outcome_columns(log),
        clusters=log.episode_clusters.max() + 1,
        estimators=_ESTIMATORS,
        models=_MODELS,
    )
    write_atomically(path, partial(Path.write_bytes, data=page.encode(errors="replace")))


def _template() -> "jinja2.Template":
    import jinja2

    loader = jinja2.PackageLoader("dropac.ope", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(named=_named, rounded=_rounded)
    return environment.get_template("report.html")


def _merit(scored: Scored) -> tuple[bool, float]:
    return scored.result.reliable, scored.result.value


def _commonest_actions(log: Log) -> dict[int | str, int]:
    """Returns the indices of the discrete actions that the page shows, by label."""
    if log.schema.action_labels is None:
        return {}
    counts = np.bincount(log.actions)
    commonest = sorted(np.argsort(-counts, kind="stable")[:_MOST_ACTIONS].tolist())
    return {log.schema.action_labels[action]: action for action in commonest if counts[action]}


def _action_shares(log: Log, policy: Any, scored: Scored, actions: dict[int | str, int]) -> dict[int | str, float]:
    """Returns how often the policy takes each action. A cross-fitted one acts itself, though its copies were scored."""
    is_cross_fitted = isinstance(policy, Policy) and policy.cross_fit is not None
    decisions = decide(log, policy, False, np.random.default_rng(0)) if is_cross_fitted else scored.decisions
    known = 1 - decisions.unlogged
    return {label: np.mean(known * decisions.mean(decisions.actions == action)) for label, action in actions.items()}


def _named(policy: str) -> str:
    """Returns a policy's name as the subject of a sentence."""
    if policy.startswith(CONSTANT):
        return f"Always choosing “{policy.removeprefix(CONSTANT)}”"
    if policy.startswith(COLUMN):
        return f"The rule in column “{policy.removeprefix(COLUMN)}”"
    unnamed = policy in ("<lambda>", "ndarray", "list", "Series", "DataFrame")
    return "Choosing at random" if policy == "uniform" else "The rule" if unnamed else f"The policy “{policy}”"


def _rounded(total: float) -> str:
    """Returns a total with two significant digits."""
    rounded = float(f"{abs(total):.2g}")
    return f"{rounded:,.15g}"
