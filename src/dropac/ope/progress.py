"""A quick estimate with which training from a log scores its progress."""

import numpy as np

from dropac.data.logs.log import Log
from dropac.inference.policy import Policy
from dropac.maths.streams import Purpose, derived_seed, stream
from dropac.ope.behaviour import stated_fault
from dropac.ope.estimators import temporal_differences
from dropac.ope.policies import decide
from dropac.ope.tables import Table
from dropac.ope.values import fit_values
from dropac.ope.weights import Weights

_UPDATES = 3000
_NETWORKS = 3


def quick_value(log: Log, policy: Policy, gamma: float, seed: int) -> float:
    """The deterministic policy's value by a few short fits, corrected for as many steps as logged weights last.

    It has no cross-fitting and no interval. The same seed gives the same minibatches, so that two policies differ
    by less noise than either has.
    """
    table, decisions = Table.of(log), decide(log, policy, False, stream(seed, Purpose.PREDICTION))
    seeds = [derived_seed(seed, Purpose.FITTED_Q, fit) for fit in range(_NETWORKS if table is None else 1)]
    fits = [fit_values(log, table, decisions, gamma, each, _UPDATES, cross_fit=False) for each in seeds]
    values = fits[0]._replace(q=np.mean([fit.q for fit in fits], 0), v=np.mean([fit.v for fit in fits], 0))
    value = float(values.v[log.starts[:-1]].mean())
    # No behaviour policy is fitted here, so a constant propensity that would need one to confirm it is distrusted.
    if log.log_propensities is None or stated_fault(log, table, lambda: np.array(-np.inf)):
        return value
    weights = Weights.of(log, decisions, log.log_propensities, gamma)
    corrections = weights.shares * temporal_differences(weights, values)
    return value + float(corrections[weights.usable].sum())
