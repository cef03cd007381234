"""The time and peak memory of `ope` on large logs, each in a process of its own.

python benchmarks/ope_size.py [--rows 1000000] [--cases function ...]
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from harness import hardware, print_table

import dropac

ACTIONS = 1000


def many_actions(rows, states=None, propensities=True):
    """One decision among 1,000 actions, logged uniformly. Even actions pay more where the first feature is positive."""
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((rows, 8)) if states is None else rng.integers(states, size=(rows, 1)) - 9.5
    actions = rng.integers(ACTIONS, size=rows)
    rate = 0.2 + 0.4 * ((actions % 2 == 0) == (observations[:, 0] > 0))
    columns = {"obs": observations, "action": actions, "reward": 1.0 * (rng.random(rows) < rate)}
    return dropac.read_log(
        columns | ({"action_prob": np.full(rows, 1 / ACTIONS)} if propensities else {}), one_step=True
    )


def better_half(observations):
    """Uniform over the actions that pay more, so its value is 0.6."""
    return ((np.arange(ACTIONS) % 2 == 0) == (observations[:, :1] > 0)) * (2 / ACTIONS)


def hours(rows):
    """Ten long episodes in which the state is the hour of the day."""
    rng = np.random.default_rng(0)
    actions, hour = rng.integers(2, size=rows), np.arange(rows) % (rows // 10) % 24
    columns = {"obs": hour, "action": actions, "reward": np.sin(hour) * actions, "action_prob": np.full(rows, 0.5)}
    return dropac.read_log(columns, time_limit=rows // 10)


CASES = {
    "function": ("1,000 actions, 8 features, a function", many_actions, better_half),
    "table": ("1,000 actions, 20 states, a function", partial(many_actions, states=20), better_half),
    "fitted": ("1,000 actions, no propensities, uniform", partial(many_actions, propensities=False), "uniform"),
    "hours": ("24 states, ten episodes, uniform", hours, "uniform"),
}


def measure(case, rows):
    _, make_log, policy = CASES[case]
    log = make_log(rows)
    started = time.process_time()
    value = dropac.ope.evaluate(log, policy).value
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return f"{value:.4g}", f"{time.process_time() - started:.1f}", f"{megabytes:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    options = parser.parse_args()
    print(hardware(), end="\n\n")
    table = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in options.cases:
            table += [[CASES[case][0], f"{n:,}", *pool.submit(measure, case, n).result()] for n in options.rows]
    print_table(["Log and policy", "rows", "value", "processor seconds", "peak memory"], table)


if __name__ == "__main__":
    main()
