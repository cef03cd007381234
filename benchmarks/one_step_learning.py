"""How good a policy learned from a one-step log is, and how honestly `ope` scores it on the same rows.

python benchmarks/one_step_learning.py tables           # five public tables, against EconML and a T-learner
python benchmarks/one_step_learning.py made             # made tables, whose best policy is known
python benchmarks/one_step_learning.py hillstrom FILE   # Kevin Hillstrom's e-mail trial (MineThatData, 2008)
"""

import argparse
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from bandit_tables import HELD_OUT, SOURCES, bandit
from harness import interval, print_table, run_peer
from scipy.special import expit

import dropac

FIRST_SEED = 100
"""The defaults were chosen on lower seeds."""
HILLSTROM_COLUMNS = ["recency", "history_segment", "history", "mens", "womens", "zip_code", "newbie", "channel"]


def learned(log, seed):
    return dropac.EnergyAC.from_log(log, seed=seed).learn().policy


def true_value(task, seed):
    return (learned(task.log(), seed).predict(task.unseen.features)[0] == task.unseen.labels).mean()


def written_for_peers(task, stem):
    pd.concat([task.logged.features, task.unseen.features]).to_csv(f"{stem}.csv", index=False)
    known = {"actions": task.actions, "rewards": task.rewards, "logging_policy": task.logging_policy}
    np.savez(stem, labels=task.unseen.labels, **known)
    return stem


def tables(seeds):
    rows, leads = [], []
    for name in SOURCES:
        tasks = {seed: bandit(name, seed) for seed in seeds}
        ours = np.array([true_value(task, seed) for seed, task in tasks.items()])
        with tempfile.TemporaryDirectory() as folder:
            files = [(written_for_peers(task, f"{folder}/{seed}"), seed) for seed, task in tasks.items()]
            peers = np.transpose(run_peer("econml", "econml_policies", tasks=files))
        leads.append(ours - peers[peers.mean(1).argmax()])
        title = name + " (held out)" * (name in HELD_OUT)
        rows.append([title, *(interval(values, 3) for values in (ours, *peers, leads[-1]))])
    rows.append(["Mean", "", "", "", interval(np.mean(leads, 0), 3)])
    print_table(["Table", "dropac", "EconML's policy forest", "Boosted T-learner", "Lead over the better"], rows)


class Made(NamedTuple):
    mean_reward: Callable
    """Of [rows, 10] standard normal columns and [rows] actions."""
    actions: np.ndarray
    """The labels, or a fine grid if they are floats."""
    noise: float | None
    """The reward's standard deviation, or None for a reward of 0 or 1."""


def baseline(x):
    return x[:, 0] + 0.5 * x[:, 1] * x[:, 2] - 1


LABELS, DOSES = np.arange(3), np.linspace(0, 100, 101)
MADE = {
    "No action matters": Made(lambda x, a: expit(baseline(x)), LABELS, None),
    "One action is best": Made(lambda x, a: expit(baseline(x) + 0.15 * a), LABELS, None),
    "A small gain from choosing": Made(lambda x, a: expit(baseline(x) + (a - 1) * (0.1 + 0.3 * x[:, 3])), LABELS, None),
    "Two segments": Made(lambda x, a: baseline(x) + 0.5 * (a == 2 * (x[:, 4] > 0.3)), LABELS, 1.0),
    "One dose is best": Made(lambda x, a: baseline(x) - ((a - 60) / 40) ** 2, DOSES, 1.0),
    "A dose for each": Made(lambda x, a: baseline(x) - ((a - 50 - 20 * x[:, 3]) / 40) ** 2, DOSES, 1.0),
    "A price for each": Made(lambda x, a: a / 50 * expit((50 + 20 * np.tanh(x[:, 0]) - a) / 8), DOSES, 0.3),
}


def made_log(task, rng, rows=4000):
    x = rng.normal(size=(rows, 10))
    discrete = task.actions is LABELS
    actions = rng.choice(LABELS, rows) if discrete else rng.uniform(0, 100, rows)
    mean = task.mean_reward(x, actions)
    rewards = rng.random(rows) < mean if task.noise is None else rng.normal(mean, task.noise)
    chance = np.full(rows, 1 / 3 if discrete else 1 / 100)
    return dropac.read_log({"obs": x, "action": actions, "reward": 1.0 * rewards, "action_prob": chance}, one_step=True)


def made(seeds):
    x = np.random.default_rng(0).normal(size=(100_000, 10))
    rows = []
    for name, task in MADE.items():
        means = np.array([task.mean_reward(x, np.full(len(x), action)) for action in task.actions])
        single = means.mean(1).max()
        gains, errors, covered = [], [], 0
        for seed in seeds:
            log = made_log(task, np.random.default_rng([seed, len(rows)]))
            policy = learned(log, seed)
            value = task.mean_reward(x, policy.predict(x)[0].ravel()).mean()
            result = dropac.ope.evaluate(log, policy)
            gains.append(value - single)
            errors.append(result.value - value)
            covered += result.interval[0] <= value <= result.interval[1]
        gain = interval(gains, 3) if np.ptp(gains) else f"{gains[0]:.3f}"
        rows.append(
            [name, f"{means.max(0).mean() - single:.3f}", gain, interval(errors, 3), f"{covered} of {len(seeds)}"]
        )
    print_table(["Table", "Best gain over one action", "Learned gain", "`ope` less the truth", "Covered"], rows)


def hillstrom(seeds, path):
    """Each half is scored by its rows that got the policy's action, which needs no model."""
    table = pd.read_csv(path)
    rows = []
    for seed in seeds:
        first, second = (table.iloc[part] for part in np.split(np.random.default_rng(seed).permutation(len(table)), 2))
        roles = {"action": "segment", "reward": "visit"}
        log = dropac.read_log(first, columns=roles, obs=HILLSTROM_COLUMNS, one_step=True, propensity="uniform")
        value = second.visit[second.segment == learned(log, seed).predict(second)[0]].mean()
        single = second.groupby("segment").visit.mean().max()
        rows.append([value, single, value - single])
    print_table(["Learned", "Best single action", "Difference"], [[interval(each, 4) for each in np.transpose(rows)]])
    print(f"The lowest difference: {min(row[2] for row in rows):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["tables", "made", "hillstrom"])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--seeds", type=int, help="10 unless set, and 5 for hillstrom")
    arguments = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + (arguments.seeds or (5 if arguments.part == "hillstrom" else 10)))
    hillstrom(seeds, arguments.file) if arguments.part == "hillstrom" else globals()[arguments.part](seeds)
