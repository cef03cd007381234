"""The logging policy's propensities: the log's own where they can be believed, and else a fitted policy's."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.data.replay import LoggingPolicy
from dropac.maths.distributions import Categorical
from dropac.maths.streams import Purpose, stream
from dropac.ope.episodes import folds, on_rows
from dropac.ope.kernel import ActionRange
from dropac.ope.tables import Table, tabular_behaviour
from dropac.ope.values import fold_count

_FITTED = "so those of a behaviour policy fitted to the log are used."
_STANDARD_ERRORS = 4.5
"""Many cells are tested, and true propensities must almost never fail."""


class Propensities(NamedTuple):
    log_propensities: np.ndarray
    fitted: bool
    fault: str | None
    """What is wrong with those that the log states."""

    @property
    def notes(self) -> tuple[str, ...]:
        return (f"{self.fault or 'The log has no propensities'}, {_FITTED}",) if self.fitted else ()


class TrainingPropensities(NamedTuple):
    log_propensities: np.ndarray
    """[rows], in the log's units."""
    logging_policy: LoggingPolicy | None
    """For discrete actions: the fitted μ̂(·|s) at every row."""
    notes: tuple[str, ...]


def propensities(log: Log, table: Table | None, seed: int) -> Propensities:
    """For evaluation: a fitted propensity comes from a model that never saw its episode."""
    return _believed(log, table, cache(lambda: _cross_fit(log, table, fold_count(table), seed)))


def training_propensities(log: Log, seed: int) -> TrainingPropensities:
    table = Table.of(log)
    if not log.discrete:
        found, every = _believed(log, table, cache(lambda: _cross_fit(log, table, 1, seed))), None
    else:
        fitted = every = _fit_every_action(log, table, seed)
        found = _believed(log, table, cache(lambda: _log_propensities(fitted, log.actions)))
    return TrainingPropensities(found.log_propensities, every, found.notes)


def stated_fault(log: Log, table: Table | None, fitted: Callable[[], np.ndarray]) -> str | None:
    """Why the log's own propensities cannot be right, as half a sentence. `fitted` is called only if needed."""
    stated = log.log_propensities
    assert stated is not None
    if np.ptp(stated) < 1e-9 and not _could_be_constant(log, stated[0], fitted):
        return f"The propensities look like dummies: every one is {np.exp(stated[0]):.4g}, which the actions belie"
    if log.schema.action_labels is None:
        return None
    whole = Table(np.zeros(len(log), int), log.actions, (1, len(log.schema.action_labels)))
    for cells in (whole, table or whole):
        if (action := _taken_too_often(cells, stated)) is not None:
            label = log.schema.action_labels[action]
            return f"The propensities disagree with the actions: {label!r} was taken more often than they allow"
    return None


def _believed(log: Log, table: Table | None, fitted: Callable[[], np.ndarray]) -> Propensities:
    if log.log_propensities is None:
        return Propensities(fitted(), True, None)
    fault = stated_fault(log, table, fitted)
    return Propensities(fitted() if fault else log.log_propensities, fault is not None, fault)


def _could_be_constant(log: Log, stated: float, fitted: Callable[[], np.ndarray]) -> bool:
    """A constant is right only for a policy that is uniform over as many actions as it implies, in every state."""
    if log.schema.action_labels is not None:
        return -stated > np.log(len(log.schema.action_labels)) - 0.01 or fitted().mean() > stated - 0.15
    span = ActionRange.of(log)
    dimensions, slack = span.varying.sum(), 1 / np.sqrt(len(log))
    evenness = (span.spread * np.sqrt(12))[span.varying] / (span.high - span.low)[span.varying]
    if (
        abs(stated + span.log_volume) <= dimensions * (0.01 + 3 * slack)
        and (abs(evenness - 1) < 0.02 + 2 * slack).all()
    ):
        return True
    # Uniform noise around a moving centre, which a fitted density should approach from below.
    return stated != 0 and -0.35 * dimensions < fitted().mean() - stated < 0.05


def _taken_too_often(cells: Table, stated: np.ndarray) -> int | None:
    """Over a state's visits, 1/μ summed where one action was taken has a mean of at most the number of visits."""
    inverse, visits = np.exp(np.minimum(-stated, 300)), cells.sums().sum(1, keepdims=True)
    deviation = np.sqrt(np.maximum(cells.sums(inverse**2 - inverse), 0))
    excess = cells.sums(inverse) - 1.02 * visits - _STANDARD_ERRORS * deviation
    return int(excess.max(0).argmax()) if excess.max() > 0 else None


def _cross_fit(log: Log, table: Table | None, count: int, seed: int) -> np.ndarray:
    if table is None:
        from dropac.ope.behaviour_network import BehaviourNetwork

        model = BehaviourNetwork(log)
    fitted = np.empty(len(log))
    for fold, (training, scored) in enumerate(folds(log, count, seed)):
        rows = np.flatnonzero(on_rows(log, scored))
        if table is None:
            fitted[rows] = model.log_propensities(
                model.fit(training, stream(seed, Purpose.FITTED_BEHAVIOUR, fold)), rows
            )
        else:
            fitted[rows] = table.select(rows).read(tabular_behaviour(table.select(on_rows(log, training))))
    return fitted


def _log_propensities(policy: LoggingPolicy, actions: np.ndarray) -> np.ndarray:
    chunks = np.array_split(np.arange(len(actions)), len(actions) // 4096 + 1)
    found = [Categorical().log_probs(policy.logits(rows))[np.arange(len(rows)), actions[rows]] for rows in chunks]
    return np.concatenate(found, dtype=float)


def _fit_every_action(log: Log, table: Table | None, seed: int) -> LoggingPolicy:
    if table is not None:
        return LoggingPolicy(table.states, tabular_behaviour(table).astype(np.float32))
    from dropac.ope.behaviour_network import BehaviourNetwork

    model = BehaviourNetwork(log)
    return model.logging_policy(model.fit(np.ones(log.n_episodes, bool), stream(seed, Purpose.FITTED_BEHAVIOUR)))
