"""What off-policy evaluation returns. The attributes are the fields of `dropac ope --json`."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

import numpy as np

Interval = tuple[float, float] | None
"""A 95% interval. There is none for a single episode, or where weights overflow."""
Verdict = Literal["better", "worse", "cannot tell"]
QSource = Literal["table", "trees", "linear", "network", "regressor", "given"]


class Fields:
    def __getitem__(self, name: str) -> Any:
        """Returns a field by name, so that code written for the JSON works on a result too."""
        return vars(self)[name]

    def to_json(self) -> dict[str, Any]:
        """Returns plain data, with None for a number that is not finite."""
        return _plain(self)


@dataclass(frozen=True)
class Estimate(Fields):
    """One estimator's result."""

    value: float
    interval: Interval

    def verdict(self, reliable: bool) -> Verdict:
        """For a difference: returns better or worse if it is reliable and its interval excludes 0."""
        if not reliable or self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "cannot tell"
        return "better" if self.interval[0] > 0 else "worse"


@dataclass(frozen=True)
class Balance(Fields):
    """How far the rows that follow a policy differ from all rows in one column, in standard deviations."""

    column: str
    before: float
    after: float
    """After weighting by the propensities. Below 0.1 is good."""


@dataclass(frozen=True)
class Evaluation(Fields):
    """One policy's value, and how far to believe it."""

    policy: str
    policy_file: str | None
    """The file that was read, if the policy was given as a path. For a run from a log, it is the best policy's."""
    value: float
    """The recommended estimate of an episode's mean discounted return."""
    interval: Interval
    estimator: str
    reliable: bool
    warnings: list[str]
    """The reasons why it is not reliable, then what was assumed."""
    notes: list[str]
    """How the log was read."""
    logged_value: float
    logged_interval: Interval
    difference: float
    """`value` less `logged_value`."""
    difference_interval: Interval
    verdict: Verdict
    estimates: dict[str, Estimate]
    gamma: float
    horizon: int
    episodes: int
    episodes_left_out: int
    effective_sample_size: float
    propensities: Literal["logged", "fitted"]
    q_model: QSource
    outcome_models: dict[QSource, float]
    """For a one-step log, each model's share of the blend that cross-validation chose. `q_model` has the largest."""
    balance: list[Balance]
    """With fitted propensities, each observation column's balance, the worst first."""
    hidden_cause: float | None
    """With fitted propensities in a one-step log: the least factor by which a hidden cause must change the odds of
    the logged actions before `difference_interval` could include 0."""
    kernel_width: float | None
    """In standard deviations of the logged actions, if the policy was smoothed."""
    log_weights: np.ndarray = field(repr=False, compare=False)
    """The logarithm of each episode's importance weight. It is not in the JSON."""
    episode_values: np.ndarray = field(repr=False, compare=False)
    """Each episode's doubly robust term. Their mean over a segment estimates the value there. Not in the JSON."""


@dataclass(frozen=True)
class Comparison(Fields):
    """One policy's value less another's, paired by episode."""

    policy: str
    other: str
    difference: float
    interval: Interval
    verdict: Verdict


@dataclass(frozen=True)
class Ranking(Fields):
    """Several policies, scored on the same episodes."""

    policies: list[Evaluation]
    """In the order given."""
    ranking: list[str]
    """Their names, from the highest value down."""
    comparisons: list[Comparison]
    reliable: bool
    """Whether each policy has the verdict `better` against the next. If not, the order may be wrong."""


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {entry.name: _plain(getattr(value, entry.name)) for entry in fields(value) if entry.repr}
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
