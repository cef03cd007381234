"""The models that may predict a one-step log's reward: boosted trees, a linear model, a network, or the user's own.

Each is fitted once for each fold. Its one setting, such as the number of trees, is chosen by the folds together.
"""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from dropac.data.logs.log import Log
from dropac.data.logs.rows import network_inputs
from dropac.errors import InputError
from dropac.maths.streams import Purpose, derived_seed, stream
from dropac.ope.decisions import Decisions
from dropac.ope.episodes import Fold
from dropac.ope.episodes import folds as folds_of
from dropac.ope.results import QSource
from dropac.ope.values import FitOptions
from dropac.resources import core_count

Predict: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps row indices, and [rows, draws] actions in the form of `Decisions.actions`, to [rows, draws] rewards."""

_MOST_CHECKED_ROWS = 20_000
_MOST_TREE_ROWS = 200_000
_MOST_TREES = 400
_GUESSING_TREES = 15
_ROWS_A_THREAD = 250_000
_MOST_LINEAR_CELLS = 1_500_000
_MOST_COEFFICIENTS = 2**16 - 15
_PENALTIES = (3000.0, 300.0, 60.0, 12.0, 2.5, 0.5)
_DEVIATIONS_KEPT = 3
_INTERCEPT = 10.0
"""The constant feature. It is large, so that the penalty hardly shrinks an action's own level."""


class Regressor(Protocol):
    """A scikit-learn regressor, classifier or pipeline."""

    def fit(self, X: Any, y: Any) -> Any: ...

    def predict(self, X: Any) -> Any: ...


class _Rows(NamedTuple):
    training: np.ndarray
    checking: np.ndarray


def _sampled_rows(folds: list[Fold], most: int, seed: int) -> list[_Rows]:
    """Returns each fold's rows, or a sample of them where more would cost time and teach little."""
    rng = stream(seed, Purpose.FITTED_Q)

    def sample(mask: np.ndarray, count: int) -> np.ndarray:
        return np.sort(rng.permutation(np.flatnonzero(mask))[:count])

    return [_Rows(sample(fold.training, most), sample(fold.scored, _MOST_CHECKED_ROWS)) for fold in folds]


def _by_draw(predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Predict:
    """Returns a function of one action for each row as a function of several."""
    return lambda rows, actions: np.column_stack([predict(rows, draw) for draw in actions.swapaxes(0, 1)])


def is_binary(rewards: np.ndarray) -> bool:
    return bool(np.isin(rewards, (0, 1)).all())


def boosted_trees(log: Log, folds: list[Fold], options: FitOptions) -> list[Predict]:
    """LightGBM, which reads categories and missing values as they are. The action is one more column."""
    import lightgbm

    def features(rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.column_stack([log.values[rows], actions.astype(log.values.dtype)])

    parts = _sampled_rows(folds, _MOST_TREE_ROWS, options.seed)
    used = np.unique(np.concatenate([rows for part in parts for rows in part]))
    is_category = [column.categories is not None for column in log.schema.observation_columns] + [log.discrete]
    # LightGBM keeps its targets as float32, which a large offset would leave too few digits.
    centre = 0.0 if is_binary(log.rewards) else log.rewards.mean()
    data = lightgbm.Dataset(
        features(used, log.actions[used]),
        log.rewards[used] - centre,
        categorical_feature=np.flatnonzero(is_category).tolist(),
    )
    settings = _tree_settings(log, len(parts[0].training), options.seed)
    found: Any = lightgbm.cv(
        settings,
        data,
        _MOST_TREES,
        folds=[tuple(np.searchsorted(used, rows) for rows in part) for part in parts],
        callbacks=[lightgbm.early_stopping(10, verbose=False)],
        return_cvbooster=True,
    )

    def predict(booster: Any, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return centre + booster.predict(features(rows, actions), num_threads=settings["num_threads"])

    return [_by_draw(partial(predict, booster.free_dataset())) for booster in found["cvbooster"].boosters]


def guessed_actions(log: Log, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Returns the likeliest action in these rows of a one-step log, each by a few trees that never saw its cluster."""
    import lightgbm

    values = log.values[rows]
    categories = np.flatnonzero([column.categories is not None for column in log.schema.observation_columns]).tolist()
    settings = _tree_settings(log, len(rows), 0) | {"learning_rate": 0.3, "metric": "none"}
    settings |= {"objective": "multiclass", "num_class": actions.max() + 1, "num_threads": tree_threads(len(rows))}
    guesses = np.zeros(len(rows), int)
    for fold in folds_of(log, 2, 0):
        training, scored = fold.training[rows], fold.scored[rows]
        if training.any() and scored.any():
            data = lightgbm.Dataset(values[training], actions[training], categorical_feature=categories)
            booster = lightgbm.train(settings, data, _GUESSING_TREES)
            guesses[scored] = np.argmax(booster.predict(values[scored], num_threads=settings["num_threads"]), 1)
    return guesses


def tree_threads(rows: int) -> int:
    """Returns how many threads LightGBM gets. They spin while they wait, so on a busy machine only large logs gain."""
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(core_count(), rows // _ROWS_A_THREAD, int(allowed) if allowed.isdecimal() else rows), 1)


def _tree_settings(log: Log, rows: int, seed: int) -> dict[str, Any]:
    return {
        "objective": "binary" if is_binary(log.rewards) else "l2",
        "metric": "l2",
        "learning_rate": 0.1,
        "num_leaves": int(np.clip(np.sqrt(rows) / 4, 8, 31)),
        "min_data_in_leaf": int(np.clip(rows / 200, 5, 100)),
        "min_data_per_group": 30,
        "lambda_l2": 2.0,
        "max_bin": 63,
        "num_threads": tree_threads(len(log)),
        "seed": derived_seed(seed, Purpose.FITTED_Q),
        "deterministic": True,
        "force_col_wise": True,
        "feature_pre_filter": False,
        "verbosity": -1,
    }


class _LinearDesign:
    """Sparse features: standardised numbers, marks of missing ones and one-hot categories, alone and by action."""

    def __init__(self, log: Log) -> None:
        self.log = log
        columns = log.schema.observation_columns
        self.is_number = np.array([column.categories is None for column in columns], bool)
        # A column's first slot stands for a missing value.
        self.first_slots = np.cumsum([0, *(max(column.n_categories, 1) + 1 for column in columns)])
        numbers = np.ma.masked_invalid(log.values[:: 1 + len(log) // _MOST_CHECKED_ROWS].astype(float))
        self.mean = numbers.mean(0).filled(0)
        self.spread = np.where(numbers.std(0).filled(0) > 0, numbers.std(0).filled(0), np.inf)
        self.action_scaling = log.actions.mean(0), np.maximum(log.actions.std(0), 1e-12)
        self.n_blocks = 1 + (len(log.schema.action_labels or ()) or 2 * log.actions.shape[1])
        self.cells_a_row = (len(columns) + 1) * (2 if log.discrete else self.n_blocks)

    def __call__(self, rows: np.ndarray, actions: np.ndarray) -> csr_array:
        slots, values = self._observation(rows)
        blocks, factors = self._action(actions)
        width = self.first_slots[-1] + 1
        # Features share coefficients only if categories × actions would be too many to fit.
        size = min(width * self.n_blocks, _MOST_COEFFICIENTS)
        indices = (blocks[:, :, None] * width + slots[:, None, :]) % size
        starts = np.arange(len(rows) + 1) * self.cells_a_row
        cells = (factors[:, :, None] * values[:, None, :]).ravel()
        return csr_array((cells, indices.ravel().astype(np.int32), starts.astype(np.int32)), (len(rows), size))

    def predict(self, model: Callable[[csr_array], np.ndarray], rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return model(self(rows, actions))

    def _observation(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = self.log.values[rows]
        missing = np.isnan(values)
        scaled = ((values - self.mean) / self.spread).clip(-_DEVIATIONS_KEPT, _DEVIATIONS_KEPT)
        slots = self.first_slots[:-1] + np.where(missing, 0, np.where(self.is_number, 1, values + 1)).astype(int)
        cells = np.where(self.is_number & ~missing, scaled, 1)
        constant = np.ones((len(rows), 1), int)
        return np.hstack([slots, constant * self.first_slots[-1]]), np.hstack([cells, constant * _INTERCEPT])

    def _action(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the blocks of coefficients that each row uses, and their factors. Block 0 is for every action."""
        if self.log.discrete:
            return np.column_stack([0 * actions, actions + 1]), np.ones((len(actions), 2))
        scaled = (actions - self.action_scaling[0]) / self.action_scaling[1]
        factors = np.column_stack([np.ones(len(actions)), scaled, scaled**2])
        return np.broadcast_to(np.arange(self.n_blocks), factors.shape), factors


def linear_model(log: Log, folds: list[Fold], options: FitOptions) -> list[Predict]:
    """Ridge regression, or logistic regression for rewards of 0 and 1. The penalty falls for as long as that helps."""
    design = _LinearDesign(log)
    parts = _sampled_rows(folds, max(_MOST_LINEAR_CELLS // design.cells_a_row, 1000), options.seed)
    inputs = [[design(rows, log.actions[rows]) for rows in part] for part in parts]
    binary = is_binary(log.rewards) and all(np.ptp(log.rewards[part.training]) for part in parts)
    best: list[Any] = []
    lowest = np.inf
    for penalty in _PENALTIES:
        models = []
        error = 0.0
        for part, (training, checking) in zip(parts, inputs, strict=True):
            models.append(_fitted_linear(training, log.rewards[part.training], penalty, binary))
            error += np.square(models[-1](checking) - log.rewards[part.checking]).sum()
        if error >= lowest:
            break
        best, lowest = models, error
    return [_by_draw(partial(design.predict, model)) for model in best]


def _fitted_linear(features: Any, rewards: np.ndarray, penalty: float, binary: bool) -> Callable[[Any], np.ndarray]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    # Cross-validation judges the model as it is, whether or not its last digits have settled.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if not binary:
            return Ridge(5 * penalty, solver="lsqr", max_iter=200).fit(features, rewards).predict
        model = LogisticRegression(C=1 / penalty, solver="newton-cg", tol=3e-4, max_iter=12).fit(features, rewards)
    return lambda features: model.predict_proba(features)[:, 1]


def network(log: Log, folds: list[Fold], options: FitOptions) -> list[Predict]:
    """The network of fitted Q evaluation, which stops when its held-out error does."""
    from dropac.ope.networks import FittedQ

    model = FittedQ(log, Decisions.of_draws(log.actions[:, None]), 1.0, options.device, None)
    rngs = (stream(options.seed, Purpose.FITTED_Q, place) for place in range(len(folds)))
    return [partial(model.q_of, model.fit_logged_returns(fold.training, next(rngs))) for fold in folds]


def users_model(regressor: Regressor, log: Log, folds: list[Fold], options: FitOptions) -> list[Predict]:
    """A copy of the user's regressor for each fold. It reads what the network does, and then the action, one-hot."""
    from sklearn.base import clone, is_classifier

    values, encoder = network_inputs(log)
    labels = np.arange(len(log.schema.action_labels or ()))

    def features(rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.column_stack([encoder(values[rows]), actions[:, None] == labels if log.discrete else actions])

    def fitted(rows: np.ndarray) -> Predict:
        try:
            model = clone(regressor).fit(features(rows, log.actions[rows]), log.rewards[rows])
        except (TypeError, ValueError) as error:
            raise InputError(f"The outcome model could not be fitted: {error}") from error
        if is_classifier(model):
            return _by_draw(lambda rows, actions: model.predict_proba(features(rows, actions)) @ model.classes_)
        return _by_draw(lambda rows, actions: model.predict(features(rows, actions)))

    return [fitted(np.flatnonzero(fold.training)) for fold in folds]


CANDIDATES: dict[QSource, Callable[[Log, list[Fold], FitOptions], list[Predict]]] = {
    "trees": boosted_trees,
    "linear": linear_model,
    "network": network,
}
