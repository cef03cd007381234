"""Do intervals that are called reliable cover the truth, and is the recommended value better than per-decision IS?

python benchmarks/ope_coverage.py [--families bandit tabular continuous sepsis] [--scale 0.25] [--seed N]
"""

import argparse
from functools import cache, partial

import numpy as np
from harness import across_cores, hardware, print_table
from ope_tasks import Contextual, Linear, Sepsis, Tabular

import dropac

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
        30,
        {
            "10 steps": partial(Linear, 0.25, 0.45, 500, 10),
            "deterministic, 3 steps": partial(Linear, 0.3, 0, 2000, 3),
            "poor overlap, 100 steps": partial(Linear, 0.6, 0.3, 100, 100),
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
    result = dropac.ope.evaluate(log, task.policy, task.gamma, task.stochastic, seed=seed[-1])
    (low, high), (dm_low, dm_high) = result.interval, result.estimates["dm"].interval
    errors = {"error": result.value - truth, "pdis": result.estimates["pdis"].value - truth}
    covers = {"covers": low <= truth <= high, "dm_covers": dm_low <= truth <= dm_high}
    facts = {"truth": truth, "size": effective_size, "horizon": task.horizon}
    return {"name": name, "reliable": result.reliable, "width": high - low} | errors | covers | facts


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def share(marks):
    return f"{marks.sum()} of {len(marks)}" + (f" ({marks.mean():.0%})" if len(marks) else "")


def report(family, trials):
    found = {key: np.array([each[key] for each in trials]) for key in trials[0]}
    widths, rows = np.empty(len(trials)), []
    for name in FAMILIES[family][1]:
        own = {key: values[found["name"] == name] for key, values in found.items()}
        error, horizon = rms(own["error"]), own["horizon"][0]
        widths[found["name"] == name] = own["width"] / error
        target = "" if horizon == 1 else " (≤ 0.5)" if horizon >= 100 and family != "sepsis" else " (< 1)"
        sizes = [f"{own['truth'][0]:.6g}", f"{own['size'][0]:.0f}"]
        counts = [share(own["reliable"]), share(own["covers"][own["reliable"]]), share(own["dm_covers"])]
        ratios = [f"{np.median(own['width']) / error:.1f}", f"{error / rms(own['pdis']):.3f}{target}"]
        rows.append([name, *sizes, *counts, f"{error:.3g}", *ratios])
    header = ["truth", "true ESS", "reliable", "of those, cover", "dm covers", "RMSE", "width / RMSE", "RMSE / PDIS's"]
    print_table([family, *header], rows)
    fair = found["size"] >= FAIR_OVERLAP
    totals = [
        ["Reliable intervals that cover", share(found["covers"][found["reliable"]]), "≥ 90%"],
        ["Fair-overlap logs called reliable", share(found["reliable"][fair]), "≥ 80%"],
        ["Their median width / RMSE", f"{np.median(widths[fair]):.1f}" if fair.any() else "none", "≤ 6"],
    ]
    print()
    print_table([family, "measured", "target"], totals)
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of logs")
    parser.add_argument("--seed", type=int, default=2000)
    options = parser.parse_args()
    print(hardware(), end="\n\n")
    for family in options.families:
        logs, tasks = FAMILIES[family]
        each = max(2, round(options.scale * logs / len(tasks)))
        seeds = [(name, [options.seed, place, log]) for place, name in enumerate(tasks) for log in range(each)]
        report(family, across_cores([partial(trial, family, *pair) for pair in seeds]))


if __name__ == "__main__":
    main()
