"""The finite menu of actions among which a one-step policy chooses: a log's labels, or levels of a continuous one."""

import itertools
import warnings
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from dropac.inference.trees import Ensemble, Levels
from dropac.one_step.boosting import Term, TermFitter

_LEVELS_A_DIMENSION = 32
_MOST_LEVELS = 96
_MOST_CLUSTERED_ROWS = 20_000
_DEGREE = 4
_LEAST_EXPLAINED = 0.1
"""A mean action that explains less of the actions' variance is not worth following."""
_STRAIGHT = 0.02
"""This close to 0.5 the sigmoid is a straight line, with a slope of 0.25."""


class Menu(NamedTuple):
    taken: np.ndarray
    """[rows]: the index of each row's action, or of the level nearest to it."""
    basis: np.ndarray
    """[terms, actions]. The first term is shared by every action."""
    smoothing: np.ndarray
    """[actions, actions]: what a reward under one action says about each action."""
    levels: Levels | None = None

    @classmethod
    def of_labels(cls, taken: np.ndarray, count: int) -> "Menu":
        """Each label has a term of its own."""
        basis = np.vstack([np.ones(count), np.eye(count)], dtype=np.float32)
        return cls(taken, basis, basis[1:])

    @classmethod
    def of_levels(
        cls,
        unit: np.ndarray,
        fitter: TermFitter,
        fold_of: np.ndarray,
        rng: np.random.Generator,
        log_spreads: np.ndarray,
    ) -> "Menu":
        """Returns the menu for [rows, dimensions] actions in the unit box.

        A few distinct actions, such as list prices, are the levels. Otherwise the levels are shifts from the logging
        policy's mean, so that a log whose actions follow the observation closely still tries each level everywhere.
        Levels share polynomial terms, so each learns from its neighbours.
        """
        count = min(_LEVELS_A_DIMENSION * unit.shape[1], _MOST_LEVELS)
        sample = rng.permutation(len(unit))[:_MOST_CLUSTERED_ROWS]
        shifts = np.unique(unit[sample], axis=0)
        is_list = len(shifts) <= count
        centre = _mean_action(unit, np.arange(0 if is_list else len(unit)), fitter, fold_of)
        shifted = unit - centre(fitter.features)
        if (shifted.var(0) > (1 - _LEAST_EXPLAINED) * unit.var(0)).all():
            centre, shifted = centre.times(0), unit
        if not is_list:
            with warnings.catch_warnings(action="ignore"):  # An empty cluster keeps its first centre: no harm.
                shifts = kmeans2(shifted[sample], count, minit="++", rng=rng)[0]
        levels = Levels(centre, shifts.astype(np.float32), log_spreads)
        taken = vq(shifted, shifts)[0]
        shares = np.bincount(taken, minlength=len(shifts)) / len(taken)
        basis = _polynomials(shifts, shares).astype(np.float32)
        return cls(taken, basis, shares[:, None] * basis.T @ basis, levels)

    @property
    def size(self) -> int:
        return self.basis.shape[1]


def _mean_action(unit: np.ndarray, rows: np.ndarray, fitter: TermFitter, fold_of: np.ndarray) -> Ensemble:
    """Returns the regression of the action on the features in these rows. With no rows, it is 0."""
    terms = [Term.of(rows, 0.5 + _STRAIGHT * each) for each in unit[rows].T]
    return Ensemble.side_by_side([fitter.fit(term, fold_of).models[-1] for term in terms]).times(0.25 / _STRAIGHT)


def _polynomials(levels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Returns [terms, levels] polynomials, in order of degree. Under these shares, they are orthonormal."""
    dimensions = (levels / (levels.std(0) + 1e-12)).T
    products = [first * second for first, second in itertools.combinations_with_replacement(dimensions, 2)]
    powers = [each**degree for degree in range(3, _DEGREE + 1) for each in dimensions]
    basis = [np.ones(len(levels))]
    for term in (*dimensions, *products, *powers):
        new = term - (np.array(basis) @ (shares * term)) @ basis
        if (size := np.sqrt(shares @ np.square(new))) > 1e-6:
            basis.append(new / size)
    return np.array(basis)
