"""A minibatch, as the networks read it."""

from typing import NamedTuple

from dropac.data.replay import Rows
from dropac.learner.state import RunningStats
from dropac.maths.arrays import Array
from dropac.maths.distributions import Distribution


class Batch(NamedTuple):
    raw: Rows
    observation: Array
    action: Array
    next_observation: Array
    next_action: Array

    @classmethod
    def of(cls, rows: Rows, scales: RunningStats, distribution: Distribution) -> "Batch":
        """Observations normalised, and actions in the unit box."""
        return cls(
            rows,
            scales.encoder(rows.observation),
            distribution.to_unit(rows.action),
            scales.encoder(rows.next_observation),
            distribution.to_unit(rows.next_action),
        )
