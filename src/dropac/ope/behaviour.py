"""The logging policy's propensities: the log's own where they can be believed, and else a fitted policy's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.data.replay import LoggingPolicy
from dropac.inference.fields import Column
from dropac.maths.distributions import Categorical
from dropac.maths.streams import Purpose, stream
from dropac.ope.episodes import chunks, folds, horizon, largest_design_effect, on_rows, rows_in
from dropac.ope.regressors import guessed_actions
from dropac.ope.values import PSEUDO_COUNTS, FitOptions, Table, fold_count
from dropac.ope.weights import ActionRange

if TYPE_CHECKING:
    from dropac.ope.networks import BehaviourNetwork

_STANDARD_ERRORS = 4.5
"""Many cells are tested, and true propensities must almost never fail."""
_ACTION_GROUPS = 8
_MOST_SEARCHED_ROWS = 40_000
_MOST_SEARCHED_COLUMNS = 200
_MOST_SEARCHED_CELLS = 1_000_000
_MOST_GUESSED_ACTIONS = 12
_FEWEST_GUESSED_ROWS = 100


class Propensities(NamedTuple):
    log_propensities: np.ndarray
    """[rows], in the log's units."""
    residuals: np.ndarray | None = None
    """If they are fitted, [rows, a few]: the part of each action that the observation does not predict."""
    fault: str | None = None
    """Why the log's own were not used, as half a sentence."""

    @property
    def fitted(self) -> bool:
        return self.residuals is not None

    @property
    def notes(self) -> tuple[str, ...]:
        cause = self.fault or "The log has no propensities"
        return (f"{cause}, so those of a behaviour policy fitted to the log are used.",) if self.fitted else ()


def propensities(log: Log, table: Table | None, options: FitOptions) -> Propensities:
    """Returns the propensities for evaluation. A fitted one comes from a model that never saw its episode."""
    return _believed(log, table, lambda: _Behaviour(log, table, options).cross_fitted(fold_count(log, table)))


def training_propensities(log: Log, options: FitOptions) -> tuple[Propensities, LoggingPolicy | None]:
    """Returns the propensities for training and, for discrete actions, the fitted policy at every row."""
    table = Table.of(log)
    behaviour = _Behaviour(log, table, options)
    if not log.discrete:
        return _believed(log, table, lambda: behaviour.cross_fitted(1)), None
    rng = stream(options.seed, Purpose.FITTED_BEHAVIOUR)
    policy = behaviour.logging_policy(np.ones(log.n_episodes, bool), np.arange(len(log)), rng)
    return _believed(
        log, table, lambda: _of_logging_policy(policy, log.actions, len(log.schema.action_labels or ()))
    ), policy


def _believed(log: Log, table: Table | None, fit: Callable[[], Propensities]) -> Propensities:
    if log.log_propensities is None:
        return fit()
    fit = cache(fit)
    fault = stated_fault(log, table, lambda: float(fit().log_propensities.mean()))
    fault = fault or dependence_fault(log, table)
    return fit()._replace(fault=fault) if fault else Propensities(log.log_propensities)


def stated_fault(log: Log, table: Table | None, fitted_likelihood: Callable[[], float]) -> str | None:
    """Returns why the log's own propensities cannot be right, as half a sentence, or None.

    `fitted_likelihood` gives the mean of log μ̂ under a fitted policy. It is called only if it is needed.
    """
    stated = log.log_propensities
    assert stated is not None
    if np.ptp(stated) < 1e-9 and not _could_be_constant(log, stated[0], fitted_likelihood):
        return f"The propensities look like dummies: every one is {np.exp(stated[0]):.4g}, which the actions contradict"
    if log.schema.action_labels is None:
        return None
    for cells in filter(None, (Table.of_one_state(log), table)):
        if (action := _taken_too_often(cells, stated, largest_design_effect(log))) is not None:
            label = log.schema.action_labels[action]
            return f"The propensities disagree with the actions: {label!r} was taken more often than they allow"
    return None


def dependence_fault(log: Log, table: Table | None) -> str | None:
    """Returns, as half a sentence, what predicts the actions better than the log's own propensities allow, or None.

    It finds what counting in each state cannot, where states seldom recur.
    """
    if table is not None and table.is_well_filled:
        return None
    rows = np.arange(0, len(log), 1 + len(log) // _MOST_SEARCHED_ROWS)
    design_effect = largest_design_effect(log)
    for actions, stated in _choices(log, rows):
        for cause, groups in _groupings(log, rows, actions, stated):
            shape = int(groups.max()) + 1, int(actions.max()) + 1
            is_small = shape[0] * shape[1] <= _MOST_SEARCHED_CELLS
            if is_small and _taken_too_often(Table(groups, actions, shape), stated, design_effect) is not None:
                return f"The propensities disagree with the actions: {cause} the action better than they allow"
    return None


def _choices(log: Log, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields discrete actions with their stated log propensities. A uniform continuous action gives its quarter."""
    stated = log.log_propensities
    assert stated is not None
    if log.discrete:
        yield log.actions[rows], stated[rows]
    elif np.ptp(stated) < 1e-9 and _fills_the_range(log, stated[0]):
        span = ActionRange.of(log)
        for dimension in np.flatnonzero(span.varying)[:_ACTION_GROUPS]:
            edges = np.linspace(span.low[dimension], span.high[dimension], 5)[1:-1]
            yield np.digitize(log.actions[rows, dimension], edges), np.full(len(rows), np.log(1 / 4))


def _groupings(log: Log, rows: np.ndarray, actions: np.ndarray, stated: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields ways to group the rows by what was known before the action: by each column, and by a model's guess."""
    for place, column in enumerate(log.schema.observation_columns[:_MOST_SEARCHED_COLUMNS]):
        _, codes, counts = np.unique(log.values[rows, place], return_inverse=True, return_counts=True)
        ranks = (counts.cumsum() - counts / 2)[codes] / len(rows)
        for groups in [codes] if column.categories or len(counts) <= 10 else [2 * ranks, 10 * ranks]:
            yield f"the column {column.name!r} predicts", groups.astype(int)
    is_trial = horizon(log) == 1 and (np.ptp(stated) < 1e-9 or log.schema.reading.get("propensity") == "uniform")
    if is_trial and len(rows) >= _FEWEST_GUESSED_ROWS and 0 < actions.max() < _MOST_GUESSED_ACTIONS:
        yield "the observations predict", guessed_actions(log, rows, actions)


def _could_be_constant(log: Log, stated: float, fitted_likelihood: Callable[[], float]) -> bool:
    """A constant is right only for a policy that is uniform, in every state, over as many actions as it implies."""
    if log.schema.action_labels is not None:
        return -stated > float(np.log(len(log.schema.action_labels))) - 0.01 or fitted_likelihood() > stated - 0.15
    if _fills_the_range(log, stated):
        return True
    # Uniform noise around a moving centre, which a fitted density should approach from below.
    return stated != 0 and -0.35 * ActionRange.of(log).varying.sum() < fitted_likelihood() - stated < 0.05


def _fills_the_range(log: Log, stated: float) -> bool:
    """Whether continuous actions are spread evenly over a range that has this log density."""
    span = ActionRange.of(log)
    slack = 1 / np.sqrt(len(log))
    evenness = (span.spread * np.sqrt(12))[span.varying] / (span.high - span.low)[span.varying]
    has_the_volume = abs(stated + span.log_volume) <= span.varying.sum() * (0.01 + 3 * slack)
    return bool(has_the_volume and (abs(evenness - 1) < 0.02 + 2 * slack).all())


def _taken_too_often(cells: Table, stated: np.ndarray, design_effect: float) -> int | None:
    """Over a state's visits, 1/μ summed where one action was taken has a mean of at most the number of visits."""
    inverse = np.exp(np.minimum(-stated, 300))
    visits = cells.sums().sum(1, keepdims=True)
    deviation = np.sqrt(design_effect * np.maximum(cells.sums(inverse**2 - inverse), 0))
    excess = cells.sums(inverse) - 1.02 * visits - _STANDARD_ERRORS * deviation
    return int(excess.max(0).argmax()) if excess.max() > 0 else None


class _Behaviour:
    """Fits the logging policy: by counting if there is a table, and else with a network."""

    def __init__(self, log: Log, table: Table | None, options: FitOptions) -> None:
        self.log = _seeing_open_actions(log)
        self.table = table if self.log is log else Table.of(self.log)
        self.options = options

    def cross_fitted(self, count: int) -> Propensities:
        rows, parts = [], []
        for place, fold in enumerate(folds(self.log, count, self.options.seed)):
            rows.append(rows_in(self.log, fold.scored))
            parts.append(self._fit(fold.training, rows[-1], stream(self.options.seed, Purpose.FITTED_BEHAVIOUR, place)))
        order = np.argsort(np.concatenate(rows))
        log_propensities = np.concatenate([part.log_propensities for part in parts])
        residuals = np.concatenate([np.asarray(part.residuals) for part in parts])
        return Propensities(log_propensities[order], residuals[order])

    def logging_policy(self, episodes: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> LoggingPolicy:
        """Fits discrete actions on the episodes that a mask marks, and returns the policy at these rows."""
        if self.table is None:
            return self._network.logging_policy(self._network.fit(episodes, rng), rows)
        counts = self.table.select(on_rows(self.log, episodes)).sums()
        return LoggingPolicy(self.table.states[rows], _smoothed_log_frequencies(counts).astype(np.float32))

    def _fit(self, episodes: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Propensities:
        if (labels := self.log.schema.action_labels) is not None:
            return _of_logging_policy(self.logging_policy(episodes, rows, rng), self.log.actions[rows], len(labels))
        network = self._network.fit(episodes, rng)
        return Propensities(self._network.log_propensities(network, rows), self._network.residuals(network, rows))

    @cached_property
    def _network(self) -> "BehaviourNetwork":
        from dropac.ope.networks import BehaviourNetwork

        return BehaviourNetwork(self.log, self.options.device)


def _seeing_open_actions(log: Log) -> Log:
    """Returns the log with the open actions among its observations, because the logging policy knew them."""
    if log.available is None:
        return log
    varying = np.flatnonzero(~log.available.all(0))
    columns = (*log.schema.observation_columns, *(Column(f"action {place} is open") for place in varying))
    values = np.column_stack([log.values, log.available[:, varying]])
    return replace(log, values=values, next_values=values, schema=replace(log.schema, observation_columns=columns))


def _of_logging_policy(policy: LoggingPolicy, actions: np.ndarray, count: int) -> Propensities:
    """Returns the propensities of these actions. The residuals are those of a few groups of the `count` actions."""
    in_group = np.eye(min(count, _ACTION_GROUPS))[np.arange(count) % _ACTION_GROUPS]
    log_propensities = np.empty(len(actions))
    residuals = in_group[actions]
    spread = np.maximum(residuals.std(0), 0.01)
    for rows in chunks(np.arange(len(actions)), count):
        log_probs = Categorical().log_probs(policy.logits(rows))
        log_propensities[rows] = log_probs[np.arange(len(rows)), actions[rows]]
        residuals[rows] -= np.exp(log_probs) @ in_group
    return Propensities(log_propensities, residuals / spread)


def _smoothed_log_frequencies(counts: np.ndarray) -> np.ndarray:
    """Returns log μ̂ as [states, actions]: each state's frequencies, drawn toward those of the whole log."""
    visits = counts.sum(1, keepdims=True)
    overall = (counts.sum(0) + 0.5) / (counts.sum() + 0.5 * counts.shape[1])

    def leave_one_out_likelihood(pseudo_count: float) -> float:
        others = (np.maximum(counts - 1, 0) + pseudo_count * overall) / (np.maximum(visits - 1, 0) + pseudo_count)
        return float((counts * np.log(others)).sum())

    pseudo_count = max(PSEUDO_COUNTS[1:], key=leave_one_out_likelihood)
    return np.log((counts + pseudo_count * overall) / (visits + pseudo_count))
