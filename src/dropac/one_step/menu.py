"""The finite menu of actions among which a one-step policy chooses: a log's labels, or levels of a continuous one."""

import itertools
import warnings
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from dropac.data.logs.log import Log
from dropac.inference.actions import Actions

_LEVELS_A_DIMENSION = 32
_MOST_LEVELS = 96
_MOST_CLUSTERED_ROWS = 20_000
_DEGREE = 4


class Menu(NamedTuple):
    taken: np.ndarray
    """[rows]: the index of each row's action, or of the level nearest to it."""
    basis: np.ndarray
    """[terms, actions]. The first term is shared by every action."""
    levels: np.ndarray | None = None
    """For continuous actions, [actions, dimensions] points of the unit box."""

    @classmethod
    def of(cls, log: Log, actions: Actions, rng: np.random.Generator) -> "Menu":
        """Each label has a term of its own. Levels share polynomial terms, so that each learns from its neighbours."""
        if log.discrete:
            return cls(log.actions, np.vstack([np.ones(actions.size), np.eye(actions.size)]).astype(np.float32))
        unit = actions.to_unit(log.actions)
        levels = _levels(unit, rng)
        return cls(vq(unit, levels)[0], _polynomials(levels).astype(np.float32), levels)

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def smoothing(self) -> np.ndarray:
        """Returns [actions, actions]: what a reward under one action says about each action."""
        if self.levels is None:
            return self.basis[1:]
        return self.basis.T @ self.basis / self.size


def _levels(unit: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the distinct actions if they are few, such as list prices, and else the centres of k-means."""
    count = min(_LEVELS_A_DIMENSION * unit.shape[1], _MOST_LEVELS)
    sample = rng.permutation(unit)[:_MOST_CLUSTERED_ROWS]
    distinct = np.unique(sample, axis=0)
    if len(distinct) <= count:
        return distinct
    with warnings.catch_warnings(action="ignore"):  # An empty cluster keeps its first centre, which is harmless.
        return kmeans2(sample, count, minit="++", rng=rng)[0]


def _polynomials(levels: np.ndarray) -> np.ndarray:
    """Returns [terms, levels] polynomials, in order of degree. They are uncorrelated, with a mean square of 1."""
    dimensions = levels.T
    products = [first * second for first, second in itertools.combinations_with_replacement(dimensions, 2)]
    powers = [each**degree for degree in range(3, _DEGREE + 1) for each in dimensions]
    basis = [np.ones(len(levels))]
    for term in (*dimensions, *products, *powers):
        new = term - (np.array(basis) @ term) @ basis / len(levels)
        if new.std() > 1e-6:
            basis.append(new / new.std())
    return np.array(basis)
