"""What `diagnose` finds. Values are in the reward's own units, and None where they could not be measured."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class TargetFigures:
    eta: float | None
    """None for a target that reads no denoised reward."""
    noise_gain: float
    """The variance that reward noise of variance 1 adds to the target."""
    trace_length: float
    bias: float | None = None
    """The mean over the pairs, with its sign."""
    bias_error: float | None = None
    """Its standard error, that of the reference included."""
    rms_bias: float | None = None
    variance: float | None = None
    mse: float | None = None
    gradient_bias: float | None = None
    gradient_cosine: float | None = None
    gradient_variance: float | None = None


@dataclass(frozen=True)
class ReferenceFigures:
    kind: Literal["exact", "rollouts"]
    pairs: int
    rollouts: int
    """From each pair."""
    mean: float
    standard_error: float
    """Of one pair's value, as a root mean square over the pairs."""
    bootstrapped: float
    """The mean discount left where a rollout was cut, and the critic stood in for the rest."""
    critic_bias: float
    critic_rms_bias: float
    gradient_error: float | None
    """The reference gradient's standard error, over its length."""


@dataclass(frozen=True)
class RewardModelFigures:
    eta: float
    held_out_rmse: float
    """Against observed rewards, so noise and misfit together."""
    noise_std: float
    misfit_rms: float
    largest_misfit: float | None
    q_bound: float | None
    """(1 − η) · largest_misfit / (1 − γ)"""


@dataclass(frozen=True)
class Diagnosis:
    run: str
    env: str | None
    algo: str
    target: str
    """The one that the run trained with."""
    noise: str | None
    steps: int
    targets: dict[str, TargetFigures]
    reference: ReferenceFigures | None
    reward_model: RewardModelFigures
    effective_sample_size: dict[str, float | None]
    """As a share of the buffer's rows, for the ratio of one `step` and for their product over a `window`."""
    missing: list[str]
    """What could not be measured, and why."""
    notes: list[str]

    @property
    def title(self) -> str:
        parts = [self.env, f"{self.algo.upper()} with {self.target}", self.noise and f"noise {self.noise}"]
        return ", ".join(filter(None, [*parts, f"{self.steps:,} steps"]))

    def to_json(self) -> dict[str, Any]:
        """Plain data that strict JSON can hold."""
        return json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None)
