"""The outcome model of a one-step log: the blend of regressors that cross-validation prefers, cross-fitted."""

from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from dropac.data.logs.log import Log
from dropac.maths.intervals import simplex_least_squares
from dropac.ope.episodes import chunks, folds
from dropac.ope.regressors import CANDIDATES, Predict, Regressor, users_model
from dropac.ope.results import QSource
from dropac.ope.values import FitOptions

ModelName: TypeAlias = Literal["auto", "trees", "linear", "network"]
OutcomeModel: TypeAlias = ModelName | Regressor

_LARGE_LOG = 20_000
_MOST_JUDGED_ROWS = 200_000
_LEAST_SHARE = 0.1
"""A model with less of the blend is dropped, because it would cost more time than it is worth."""


class Outcomes:
    """Predicts each row's reward under any action, by models that never saw the row or its cluster.

    Attributes:
        shares: Each model's share of the blend, by name.
        fold_of: [rows]. The fold in which each row is held out.
    """

    def __init__(self, log: Log, options: FitOptions, model: OutcomeModel = "auto") -> None:
        self.log = log
        split = folds(log, 5 if len(log) < _LARGE_LOG else 3, options.seed)
        self.n_folds = len(split)
        self.fold_of = np.argmax([fold.scored for fold in split], 0)
        if isinstance(model, str):
            self._models = {
                name: fit(log, split, options) for name, fit in CANDIDATES.items() if model in (name, "auto")
            }
        else:
            self._models = {"regressor": users_model(model, log, split, options)}
        self.shares = self._best_shares()

    @property
    def name(self) -> QSource:
        """The model with the largest share."""
        return max(self.shares, key=self.shares.__getitem__)

    @cached_property
    def logged(self) -> np.ndarray:
        """[rows]: the prediction for the logged action."""
        return self.predict(np.arange(len(self.log)), self.log.actions[:, None])[:, 0]

    @cached_property
    def of_every_action(self) -> np.ndarray:
        """`predictions` of all rows, kept so that several policies can share them."""
        return self.predictions()

    def predict(self, rows: np.ndarray, actions: np.ndarray, fold: int | None = None) -> np.ndarray:
        """Returns [rows, draws] predictions for [rows, draws] actions: held out, or else all by one fold's models."""
        fold_of = self.fold_of[rows] if fold is None else np.full(len(rows), fold)
        blend = sum(share * self._by(self._models[name], rows, actions, fold_of) for name, share in self.shares.items())
        return np.clip(blend, self.log.rewards.min(), self.log.rewards.max())

    def predictions(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns [rows, actions]: the prediction for every discrete action."""
        rows = np.arange(len(self.log)) if rows is None else rows
        every = np.arange(len(self.log.schema.action_labels or ()))
        return self.predict(rows, np.broadcast_to(every, (len(rows), len(every))))

    def scores(self, log_propensities: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns [rows, actions] doubly robust scores. A policy's mean score estimates its value."""
        rows = np.arange(len(self.log)) if rows is None else rows
        scores = self.predictions(rows)
        taken = np.arange(len(rows)), self.log.actions[rows]
        scores[taken] += (self.log.rewards[rows] - scores[taken]) * np.exp(-log_propensities[rows])
        return scores

    def _by(self, models: list[Predict], rows: np.ndarray, actions: np.ndarray, fold_of: np.ndarray) -> np.ndarray:
        predicted = np.empty(actions.shape[:2])
        width = max(4 * self.log.values.shape[1], actions.shape[1])
        for fold, predict in enumerate(models):
            for places in chunks(np.flatnonzero(fold_of == fold), width):
                predicted[places] = predict(rows[places], actions[places])
        return predicted

    def _best_shares(self) -> dict[QSource, float]:
        """Returns the blend with the least held-out squared error (Breiman 1996, stacked regressions)."""
        rows = np.arange(0, len(self.log), 1 + len(self.log) // _MOST_JUDGED_ROWS)
        actions = self.log.actions[rows, None]
        held_out = np.hstack([self._by(models, rows, actions, self.fold_of[rows]) for models in self._models.values()])
        shares = simplex_least_squares(held_out - self.log.rewards[rows, None])
        kept = {name: share for name, share in zip(self._models, shares.tolist(), strict=True) if share >= _LEAST_SHARE}
        return {name: share / sum(kept.values()) for name, share in kept.items()}
