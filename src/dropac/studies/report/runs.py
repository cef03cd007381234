"""What a report knows of one run, whichever library made it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dropac.runs.folder import Manifest

UNNAMED = "Unnamed environment"


class Noise(NamedTuple):
    """Sorts with no noise first, then by kind and rising level."""

    kind: str = ""
    arguments: tuple[float, ...] = ()
    level: float = 0.0

    @classmethod
    def parse(cls, text: str | None) -> "Noise":
        if text is None:
            return cls()
        kind, level, *rest = text.split(":")
        if not re.fullmatch(r"[a-z-]+", kind):
            raise ValueError(f"unknown noise {text!r}")
        # Further arguments, such as a mean, can corrupt the reward at level 0 too.
        return cls(kind, tuple(map(float, rest)), float(level)) if float(level) or rest else cls()

    def spelled(self, level: str) -> str:
        return ":".join([self.kind, level, *(f"{argument:.12g}" for argument in self.arguments)])

    def __str__(self) -> str:
        return self.spelled(f"{self.level:.12g}") if self.kind else "no noise"


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    task: str
    noise: Noise
    source: Manifest | Path
    """A dropac run's manifest. For monitor files, the path that the seeds of their method share."""
    seed: int | float
    """Monitor files record none. Their returns stand in or, if too uniform to tell runs apart, their start."""
    length: int
    """The step that it was meant to reach."""
    reached: int
    finished: bool
    steps: np.ndarray
    returns: np.ndarray
    """One for each of `steps`."""
    seconds: np.ndarray | None
    """One for each of `steps`, if the run kept time."""
    evaluation: float | None = None
    """The mean return of the final deterministic evaluation."""
    slack: int = 0
    """Steps that may be missing from `length`, because their episodes never ended."""

    @property
    def manifest(self) -> Manifest | None:
        return self.source if isinstance(self.source, Manifest) else None

    @property
    def last_fifth(self) -> float | None:
        late = self.returns[self.steps > 0.8 * self.reached]
        return float(late.mean()) if len(late) else None


class Omission(NamedTuple):
    """A run that has no score in the report."""

    path: Path
    reason: str
