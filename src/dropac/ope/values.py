"""Q̂ and V̂ for each row of a log, from a model that never saw the row's episode, or from the user's own."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.errors import InputError
from dropac.maths.streams import Purpose, stream
from dropac.ope.episodes import folds, on_rows, steps_left
from dropac.ope.policies import Decisions
from dropac.ope.tables import Table, tabular_q


class Values(NamedTuple):
    q: np.ndarray
    """Of the logged action."""
    v: np.ndarray
    """The mean of Q̂ over the policy's actions."""
    source: str
    fold_values: np.ndarray
    """The policy's value by each fold's model. Their spread is the error of the fit."""
    shrinkage: float = 0.0
    """How far a table's value was moved by drawing its cells together, which the folds do not show."""


def fit_values(
    log: Log,
    table: Table | None,
    decisions: Decisions,
    gamma: float,
    seed: int,
    updates: int | None = None,
    cross_fit: bool = True,
) -> Values:
    splits = folds(log, fold_count(table) if cross_fit else 1, seed)
    if table is not None:
        fit = partial(tabular_q, log, table, decisions.among_logged(), gamma)
        values = _assembled(log, "table", splits, (fit(on_rows(log, training)) for training, _ in splits))
        _, unshrunk = fit(np.ones(len(log), bool), shrink=False)
        return values._replace(shrinkage=abs(unshrunk[log.starts[:-1]].mean() - values.fold_values.mean()))
    # Importing JAX would be most of the time that a tabular log takes.
    from dropac.ope.fitted_q import FittedQ

    network = FittedQ(log, decisions, gamma)
    fits = (network.fit(split[0], stream(seed, Purpose.FITTED_Q, fold), updates) for fold, split in enumerate(splits))
    return _assembled(log, "network", splits, fits)


def fold_count(table: Table | None) -> int:
    """A table costs next to nothing to fit again."""
    return 3 if table is None else 10


def _assembled(
    log: Log,
    source: str,
    splits: list[tuple[np.ndarray, np.ndarray]],
    fits: Iterable[tuple[np.ndarray, np.ndarray]],
) -> Values:
    q, v, fold_values = np.empty(len(log)), np.empty(len(log)), []
    for (_, scored), (fold_q, fold_v) in zip(splits, fits, strict=True):
        rows = on_rows(log, scored)
        q[rows], v[rows] = fold_q[rows], fold_v[rows]
        fold_values.append(fold_v[log.starts[:-1]].mean())
    return Values(q, v, source, np.array(fold_values))


def given_values(log: Log, decisions: Decisions, q_function: Callable[..., Any]) -> Values:
    clock = {"steps_left": steps_left(log)} if "steps_left" in inspect.signature(q_function).parameters else {}

    def q_of(actions: np.ndarray) -> np.ndarray:
        values = np.asarray(q_function(log.observations.copy(), actions.copy(), **clock), float)
        if values.shape not in ((len(log),), (len(log), 1)) or not np.isfinite(values).all():
            raise InputError(
                f"q_function must give one finite number for each of {len(log):,} observations and actions, "
                f"but gave an array of shape {values.shape} with {(~np.isfinite(values)).sum():,} that are not finite."
            )
        return values.ravel()

    if log.schema.action_labels is None:
        q, v = q_of(log.actions), np.mean([q_of(draw) for draw in decisions.actions.swapaxes(0, 1)], 0)
    else:
        every = np.column_stack([q_of(np.full(len(log), label)) for label in log.schema.action_labels])
        q, v = every[np.arange(len(log)), log.actions], (every * decisions.among_logged()).sum(1)
    return Values(q, v, "given", np.zeros(1))
