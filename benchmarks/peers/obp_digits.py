"""Draws the logs of Open Bandit Pipeline's digits example, saves them for `ope_tables.py`, and gives its estimates."""

import json
import sys
import warnings

import numpy as np
from obp import ope
from obp.dataset import MultiClassToBanditReduction
from sklearn.datasets import load_digits
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression

TREES = {"n_estimators": 30, "max_depth": 5, "min_samples_leaf": 10, "random_state": 12345}
ESTIMATORS = {
    "IPW": ope.InverseProbabilityWeighting(),
    "SNIPW": ope.SelfNormalizedInverseProbabilityWeighting(),
    "DR": ope.DoublyRobust(),
    "SNDR": ope.SelfNormalizedDoublyRobust(),
    **{f"DRos, λ = {scale}": ope.DoublyRobustWithShrinkage(lambda_=scale) for scale in (100, 1000, 10_000)},
}


def trial(seed, folder):
    logger = LogisticRegression(C=100, max_iter=10_000, random_state=12345)
    digits = MultiClassToBanditReduction(*load_digits(return_X_y=True), base_classifier_b=logger, alpha_b=0.4)
    digits.split_train_eval(eval_size=0.7, random_state=seed)
    feedback = digits.obtain_batch_bandit_feedback(random_state=seed)
    target = digits.obtain_action_dist_by_eval_policy(RandomForestClassifier(**TREES), alpha_e=0.9)
    log = {name: feedback[name] for name in ("context", "action", "reward")}
    np.savez(f"{folder}/{seed}.npz", **log, pscore=feedback["pscore"], target=target[:, :, 0])
    model = ope.RegressionModel(GradientBoostingClassifier(learning_rate=0.01, **TREES), digits.n_actions)
    rewards = model.fit_predict(**log, n_folds=3, random_state=12345)
    inputs = feedback | {"action_dist": target, "estimated_rewards_by_reg_model": rewards}
    inputs = {name: value for name, value in inputs.items() if name not in ("n_actions", "n_rounds", "context")}
    estimates = {name: float(estimator.estimate_policy_value(**inputs)) for name, estimator in ESTIMATORS.items()}
    return {"truth": float(digits.calc_ground_truth_policy_value(target)), "estimates": estimates}


warnings.simplefilter("ignore")
arguments = json.loads(sys.argv[1])
print(json.dumps([trial(seed, arguments["folder"]) for seed in arguments["seeds"]]))
