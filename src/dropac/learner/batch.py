"""A minibatch, as the networks read it."""

from typing import NamedTuple

from dropac.data.rows import Rows
from dropac.learner.state import Scales
from dropac.maths.arrays import Array
from dropac.maths.distributions import Distribution


class Batch(NamedTuple):
    raw: Rows
    observation: Array
    action: Array
    next_observation: Array
    next_action: Array

    @classmethod
    def of(cls, rows: Rows, scales: Scales, distribution: Distribution) -> "Batch":
        """Observations normalised, and actions in the unit box."""
        return cls(
            rows,
            scales.normaliser(rows.observation),
            distribution.to_unit(rows.action),
            scales.normaliser(rows.next_observation),
            distribution.to_unit(rows.next_action),
        )
