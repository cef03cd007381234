"""Fits one term of a logistic model: a constant, then a ridge regression, then boosted trees.

Cross-validation sets the ridge's penalty and the number of trees. Either part is left out if it does not help.
"""

from typing import Any, NamedTuple

import lightgbm
import numpy as np
from scipy.special import expit

from dropac.inference.trees import SPLITS, Ensemble
from dropac.ope.regressors import tree_threads

_PENALTIES = np.geomspace(0.3, 30_000, 11)
_CONSTANT_PENALTY = 0.25
"""Keeps the constant finite for an action that was never rewarded."""
_FEWEST_ROWS = 30
"""With fewer, a term is a constant."""
_MOST_TREES = 500
_PATIENCE = 15
_LARGE_TERM = 30_000
"""From this many rows on, trees take longer steps."""
_SETTINGS = {
    "objective": "none",
    "metric": "none",
    "num_leaves": SPLITS + 1,
    "feature_fraction": 0.5,
    "min_data_in_leaf": 5,
    "lambda_l2": 2.0,
    "max_bin": 63,
    "bin_construct_sample_cnt": 50_000,
    "use_missing": False,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


class Term(NamedTuple):
    """The task of finding f such that target ≈ sigmoid(logit + factor · f(features)), with one entry a row."""

    rows: np.ndarray
    targets: np.ndarray
    """From 0 to 1."""
    logits: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, targets: np.ndarray) -> "Term":
        """Returns the task of a plain logistic regression."""
        return cls(rows, targets, np.zeros(len(rows)), np.ones(len(rows)))

    def select(self, mask: np.ndarray) -> "Term":
        return Term(*(each[mask] for each in self))

    def plus(self, f: np.ndarray | float) -> "Term":
        return self._replace(logits=self.logits + self.factors * f)

    def loss(self) -> float:
        """The cross-entropy, which the mean of the targets minimises whether or not they are 0 and 1."""
        softplus = np.maximum(self.logits, 0) + np.log1p(np.exp(-np.abs(self.logits)))
        return float((softplus - self.targets * self.logits).sum())

    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first and second derivatives of each row's loss with respect to f."""
        predicted = expit(self.logits)
        return self.factors * (predicted - self.targets), self.factors**2 * predicted * (1 - predicted)


class FittedTerm(NamedTuple):
    models: list[Ensemble]
    """For each fold, the model that never saw it; and last, the model from every row."""
    logits: np.ndarray
    """The term's logits with the held-out predictions added."""


class TermFitter:
    """Fits terms on subsets of one table's [rows, features], which are sorted into bins once."""

    def __init__(self, features: np.ndarray, seed: int) -> None:
        self.features = features
        self._settings = _SETTINGS | {"seed": seed % 2**31, "num_threads": tree_threads(len(features))}
        self._binned = lightgbm.Dataset(features, np.zeros(len(features)), params=self._settings).construct()

    def fit(self, term: Term, fold_of: np.ndarray) -> FittedTerm:
        """Fits the term. `fold_of` gives the fold of each row of the table."""
        held_out = [fold_of[term.rows] == fold for fold in range(fold_of.max() + 1)]
        constant = _constant(term)
        term = term.plus(constant)
        trees: list[list[dict[str, Any]]] = [[] for _ in range(len(held_out) + 1)]
        weights = np.zeros((len(trees), self.features.shape[1] + 1))
        if len(term.rows) >= _FEWEST_ROWS and all(mask.any() and not mask.all() for mask in held_out):
            weights, term = self._ridge(term, held_out)
            trees, term = self._trees(term, held_out)
        weights[:, -1] += constant
        return FittedTerm(list(map(_ensemble, weights, trees)), term.logits)

    def _ridge(self, term: Term, held_out: list[np.ndarray]) -> tuple[np.ndarray, Term]:
        """Takes one Newton step. Returns [folds + 1, features + 1] weights, of which the last is the bias."""
        grams, gradients = map(np.array, zip(*(self._sums(term.select(mask)) for mask in held_out), strict=True))
        paths = list(map(_ridge_path, grams.sum(0) - grams, gradients.sum(0) - gradients))
        paths.append(_ridge_path(grams.sum(0), gradients.sum(0)))
        predicted = np.empty((paths[0].shape[1], len(term.rows)), np.float32)
        for mask, path in zip(held_out, paths, strict=False):
            predicted[:, mask] = (self.features[term.rows[mask]] @ path[:-1].astype(np.float32) + path[-1]).T
        best = np.argmin([term.plus(each).loss() for each in predicted])
        return np.array([path[:, best] for path in paths]), term.plus(predicted[best])

    def _sums(self, term: Term) -> tuple[np.ndarray, np.ndarray]:
        """Returns the loss's Hessian and gradient with respect to the weights."""
        first, second = term.derivatives()
        design = np.ones((len(term.rows), self.features.shape[1] + 1), np.float32)
        design[:, :-1] = self.features[term.rows]
        gradient = first.astype(np.float32) @ design
        design *= np.sqrt(second, dtype=np.float32)[:, None]
        return (design.T @ design).astype(float), gradient.astype(float)

    def _trees(self, term: Term, held_out: list[np.ndarray]) -> tuple[list[list[dict[str, Any]]], Term]:
        """Boosts all folds in step until their held-out loss stops falling, and then boosts as long on every row."""
        folds = [self._boosting(term.select(~mask), term.select(mask)) for mask in held_out]
        logits = term.logits.copy()
        lowest = term.loss()
        best = count = 0
        while count < min(best + _PATIENCE, _MOST_TREES):
            count += 1
            loss = sum(fold.step() for fold in folds)
            if loss < lowest:
                best, lowest = count, loss
                for mask, fold in zip(held_out, folds, strict=True):
                    logits[mask] = fold.held_out_logits
        whole = self._boosting(term, None)
        for _ in range(best):
            whole.step()
        return [each.trees(best) for each in (*folds, whole)], term._replace(logits=logits)

    def _boosting(self, training: Term, held_out: Term | None) -> "_Boosting":
        size = len(training.rows) + (0 if held_out is None else len(held_out.rows))
        rate = float(np.clip(0.1 * np.sqrt(size / _LARGE_TERM), 0.1, 0.4))
        settings = self._settings | {"learning_rate": rate, "num_threads": tree_threads(size)}
        return _Boosting(self._binned, training, held_out, settings)


class _Boosting:
    """LightGBM, one tree at a time, with a term's own loss."""

    def __init__(self, binned: lightgbm.Dataset, training: Term, held_out: Term | None, settings: dict[str, Any]):
        self._training = training
        self._held_out = held_out
        self._booster = lightgbm.Booster(settings, binned.subset(training.rows.tolist()))
        if held_out is not None:
            self._booster.add_valid(binned.subset(held_out.rows.tolist()), "held out")
            self.held_out_logits = held_out.logits

    def step(self) -> float:
        """Adds a tree, and returns the held-out loss."""
        self._booster.update(fobj=lambda f, _: self._training.plus(f).derivatives())
        return self._booster.eval_valid(self._held_out_loss)[0][2] if self._held_out else 0.0

    def trees(self, count: int) -> list[dict[str, Any]]:
        return [tree["tree_structure"] for tree in self._booster.dump_model(count)["tree_info"]] if count else []

    def _held_out_loss(self, f: np.ndarray, _: object) -> tuple[str, float, bool]:
        assert self._held_out is not None
        term = self._held_out.plus(f)
        self.held_out_logits = term.logits
        return "loss", term.loss(), False


def _constant(term: Term) -> float:
    """Returns the best constant for f, by Newton's method with short steps."""
    constant = 0.0
    for _ in range(30):
        first, second = term.plus(constant).derivatives()
        step = (first.sum() + _CONSTANT_PENALTY * constant) / (second.sum() + _CONSTANT_PENALTY)
        constant -= float(np.clip(step, -1, 1))
        if abs(step) < 1e-4:
            break
    return constant


def _ridge_path(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Returns [features + 1, penalties + 1] Newton steps, of which the first is no step. The bias has no penalty."""
    total = hessian[-1, -1] + _CONSTANT_PENALTY
    mean = hessian[-1, :-1] / total
    spectrum, vectors = np.linalg.eigh(hessian[:-1, :-1] - total * np.outer(mean, mean))
    rotated = vectors.T @ (gradient[:-1] - mean * gradient[-1])
    weights = -vectors @ (rotated[:, None] / (np.abs(spectrum)[:, None] + [np.inf, *_PENALTIES]))
    return np.vstack([weights, -mean @ weights])


def _ensemble(weights: np.ndarray, trees: list[dict[str, Any]]) -> Ensemble:
    """Returns the ensemble with one output that has these linear weights and these trees of LightGBM's."""
    features = np.zeros((len(trees), SPLITS), np.int64)
    thresholds = np.zeros((len(trees), SPLITS), np.float32)
    answers = np.arange(2**SPLITS)

    def table(tree: int, node: dict[str, Any]) -> np.ndarray:
        if "leaf_value" in node:
            return np.full(len(answers), node["leaf_value"])
        split = node["split_index"]
        features[tree, split] = node["split_feature"]
        thresholds[tree, split] = node["threshold"]
        return np.where(answers >> split & 1, table(tree, node["right_child"]), table(tree, node["left_child"]))

    leaves = np.array([table(*each) for each in enumerate(trees)], np.float32).reshape(-1, len(answers))
    linear = weights.astype(np.float32)
    return Ensemble(linear[-1:], linear[:-1, None], features, thresholds, leaves, np.zeros(len(trees), np.int64))
