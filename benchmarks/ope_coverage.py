"""Do the intervals that are called reliable cover the truth, and is the recommended value better than per-decision IS?

python benchmarks/ope_coverage.py [--families bandit digits ...] [--scale 0.25] [--seed N] [--save F] [--against F]

To compare widths with another version, copy this file and ope_tasks.py into that version's benchmarks, run it there
with --save, and give the file to --against. Both then score the same logs.
"""

import argparse
import inspect
import json
from functools import cache, partial
from pathlib import Path

import numpy as np
from harness import across_cores, hardware, print_table
from ope_tasks import Contextual, Digits, Linear, Peaked, Sepsis, Tabular

import dropac

# No task has a hidden cause. The option is newer than the versions that --against compares with.
ASSUMED = dict.fromkeys({"assume_no_confounding"} & set(inspect.signature(dropac.ope.evaluate).parameters), True)
FAIR_OVERLAP = 50
bandit = partial(Tabular.random, horizon=1, termination=1.0, actions=5)
FAMILIES = {
    "bandit": (
        200,
        {
            "small": partial(bandit, 2, 100),
            "large": partial(bandit, 4, 2000),
            "continuous contexts": partial(Contextual, 1000),
            "no propensities": partial(bandit, 3, 1000, propensities=False),
            "borderline overlap": partial(bandit, 8, 500),
            "poor overlap": partial(bandit, 14, 500),
            "rewards 2%": partial(bandit, 3, 3000, click_rate=0.04),
            "rewards 0.3%": partial(bandit, 3, 3000, click_rate=0.006),
        },
    ),
    "tabular": (
        200,
        {
            "10 steps": partial(Tabular.random, 1.5, 300, 10),
            "uneven, γ 0.95": partial(Tabular.random, 1, 500, 50, 0.1, gamma=0.95),
            "100 steps": partial(Tabular.random, 0.5, 400, 100),
            "no propensities": partial(Tabular.random, 1.5, 500, 10, propensities=False),
            "borderline overlap": partial(Tabular.random, 2.5, 500, 10),
            "poor overlap, 100 steps": partial(Tabular.random, 3, 200, 100),
            "rewards 1%": partial(Tabular.random, 1, 1000, 10, click_rate=0.02),
            "rewards 0.1%": partial(Tabular.random, 1.5, 1000, 10, click_rate=0.002),
        },
    ),
    "continuous": (
        120,
        {
            "10 steps": partial(Linear, 0.25, 0.45, 500, 10),
            "deterministic, 3 steps": partial(Linear, 0.3, 0, 2000, 3),
            "poor overlap, 100 steps": partial(Linear, 0.6, 0.3, 100, 100),
        },
    ),
    "digits": (
        120,
        {
            "weak logger": partial(Digits, 0.7, 0.9, 60),
            "exploring logger": partial(Digits, 0.4, 0.9, 539),
            "deterministic target": partial(Digits, 0.5, 1.0, 60),
        },
    ),
    "peaked": (
        120,
        {
            "1 dimension": partial(Peaked, 1, 0.3, 2000),
            "1 dimension, narrow": partial(Peaked, 1, 0.08, 2000),
            "1 dimension, on the slope": partial(Peaked, 1, 0.15, 2000, offset=0.25),
            "2 dimensions": partial(Peaked, 2, 0.3, 5000),
            "4 dimensions": partial(Peaked, 4, 0.3, 5000),
        },
    ),
    "censored": (
        200,
        {
            "0.1% cut a step": partial(Tabular.random, 1, 500, 10, 0.05, cut_rate=0.001),
            "3% cut a step": partial(Tabular.random, 1, 500, 10, 0.05, cut_rate=0.03),
            "15% cut a step": partial(Tabular.random, 1, 2000, 8, 0.1, cut_rate=0.15),
            "rewards 5%, 5% cut a step": partial(Tabular.random, 1, 2000, 10, 0.1, click_rate=0.1, cut_rate=0.05),
            "cut in some states only": partial(Tabular.random, 1, 1000, 10, 0.05, cut_rate=np.arange(10) % 2 / 5),
        },
    ),
    "sepsis": (
        30,
        {
            "clinicians (0.781845)": partial(Sepsis.of, "clinicians", 10_000, 0.2),
            "uniform (0.780071)": partial(Sepsis.of, "uniform", 10_000, 0.2),
            "optimal (0.875142)": partial(Sepsis.of, "optimal", 10_000, 0.2),
        },
    ),
}


@cache
def prepared(family, name):
    task = FAMILIES[family][1][name]()
    return task, task.truth(), task.effective_size()


def trial(family, name, seed):
    task, truth, effective_size = prepared(family, name)
    log = task.log(np.random.default_rng(seed))
    result = dropac.ope.evaluate(log, task.policy, task.gamma, task.stochastic, seed=seed[-1], **ASSUMED)
    low, high = result.interval or (-np.inf, np.inf)
    return {
        "family": family,
        "name": name,
        "log": f"{family} {seed}",
        "truth": float(truth),
        "size": float(effective_size),
        "reliable": result.reliable,
        "covers": bool(low <= truth <= high),
        "width": high - low,
        "error": result.value - truth,
        "pdis_error": result.estimates["pdis"].value - truth,
    }


def trials_of(family, scale, seed):
    logs, tasks = FAMILIES[family]
    each = max(2, round(scale * logs / len(tasks)))
    seeds = [(name, [seed, place, log]) for place, name in enumerate(tasks) for log in range(each)]
    return across_cores([partial(trial, family, *pair) for pair in seeds])


def rms(trials, key):
    return np.sqrt(np.mean([each[key] ** 2 for each in trials]))


def share(trials, key):
    count = sum(each[key] for each in trials)
    return f"{count} of {len(trials)}" + (f" ({count / len(trials):.1%})" if trials else "")


def summary(trials, other_widths):
    """Returns the coverage, the share of fair-overlap logs called reliable, and the median ratio of widths."""
    reliable = [each for each in trials if each["reliable"]]
    fair = [each for each in trials if each["size"] >= FAIR_OVERLAP]
    ratios = [each["width"] / other_widths[each["log"]] for each in reliable if each["log"] in other_widths]
    return [share(reliable, "covers"), share(fair, "reliable"), f"{np.median(ratios):.2f}" if ratios else ""]


def task_row(trials, other_widths):
    first, error = trials[0], rms(trials, "error")
    width = np.median([each["width"] for each in trials])
    errors = [f"{error:.3g}", f"{width / error:.1f}", f"{error / rms(trials, 'pdis_error'):.3f}"]
    return [first["name"], f"{first['truth']:.6g}", f"{first['size']:.0f}", *summary(trials, other_widths), *errors]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [family for family in FAMILIES if family != "sepsis"]
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=usual)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of logs")
    parser.add_argument("--seed", type=int, default=3000)
    parser.add_argument("--save", type=Path, help="writes each log's interval width to this file")
    parser.add_argument("--against", type=Path, help="a file from --save, with whose widths these are compared")
    options = parser.parse_args()
    other_widths = json.loads(options.against.read_text()) if options.against else {}
    header = ["reliable intervals that cover", "fair-overlap logs called reliable", "width / the other version's"]
    print(hardware())
    found = {}
    for family in options.families:
        trials = found[family] = trials_of(family, options.scale, options.seed)
        by_task = [[each for each in trials if each["name"] == name] for name in FAMILIES[family][1]]
        print()
        columns = [family, "truth", "true ESS", *header, "RMSE", "width / RMSE", "RMSE / PDIS's"]
        print_table(columns, [task_row(own, other_widths) for own in by_task])
    found["all"] = [each for trials in found.values() for each in trials]
    print()
    print_table(["", *header], [[family, *summary(trials, other_widths)] for family, trials in found.items()])
    if options.save:
        options.save.write_text(json.dumps({each["log"]: each["width"] for each in found["all"]}))


if __name__ == "__main__":
    main()
