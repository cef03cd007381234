"""SCOPE-RL's array-level estimates, for the arrays that `ope_cross_check.py` saved."""

import json
import sys

import numpy as np
from scope_rl.ope import discrete

ESTIMATORS = {
    "is": discrete.TrajectoryWiseImportanceSampling,
    "pdis": discrete.PerDecisionImportanceSampling,
    "wis": discrete.SelfNormalizedTIS,
    "wpdis": discrete.SelfNormalizedPDIS,
    "dm": discrete.DirectMethod,
    "dr": discrete.DoublyRobust,
    "wdr": discrete.SelfNormalizedDR,
}


def estimates(path, steps, gamma):
    arrays = dict(np.load(path))
    return {
        name: float(estimator().estimate_policy_value(step_per_trajectory=steps, gamma=gamma, **arrays))
        for name, estimator in ESTIMATORS.items()
    }


print(json.dumps([estimates(**case) for case in json.loads(sys.argv[1])["cases"]]))
