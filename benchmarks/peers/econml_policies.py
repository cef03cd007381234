"""EconML's doubly robust policy forest and a boosted T-learner. Prints the share of right actions on unseen rows."""

import json
import sys

import numpy as np
import pandas as pd
from econml.policy import DRPolicyForest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

QUIET = {"verbose": -1, "n_jobs": 1}


class TruePropensities(ClassifierMixin, BaseEstimator):
    """Reads the logging policy from the last columns, so that the forest knows what dropac knows."""

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        return X[:, -len(self.classes_) :]

    def predict(self, X):
        return self.predict_proba(X).argmax(1)


def policy_forest(logged, unseen, arrays, seed):
    encode = make_column_transformer(
        (SimpleImputer(strategy="median", add_indicator=True), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(min_frequency=20, handle_unknown="ignore", sparse_output=False),
    ).fit(logged)
    forest = DRPolicyForest(
        model_regression=LGBMRegressor(**QUIET), model_propensity=TruePropensities(), n_jobs=1, random_state=seed
    )
    forest.fit(arrays["rewards"], arrays["actions"], X=encode.transform(logged), W=arrays["logging_policy"])
    return forest.predict(encode.transform(unseen))


def t_learner(logged, unseen, arrays, seed):
    rows = [arrays["actions"] == action for action in range(arrays["logging_policy"].shape[1])]
    models = [LGBMClassifier(random_state=seed, **QUIET).fit(logged[own], arrays["rewards"][own]) for own in rows]
    return np.argmax([model.predict_proba(unseen)[:, 1] for model in models], 0)


def values(stem, seed):
    arrays = np.load(f"{stem}.npz")
    table = pd.read_csv(f"{stem}.csv", keep_default_na=False, na_values=[""])
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    logged, unseen = table[: len(arrays["actions"])], table[len(arrays["actions"]) :]
    return [
        float((peer(logged, unseen, arrays, seed) == arrays["labels"]).mean()) for peer in (policy_forest, t_learner)
    ]


print(json.dumps([values(*task) for task in json.loads(sys.argv[1])["tasks"]]))
