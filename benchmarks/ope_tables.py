"""The error of `ope` on one-step logs: against Open Bandit Pipeline on digits, and a boosted estimate on five tables.

python benchmarks/ope_tables.py [--parts digits tables] [--digits-logs 100] [--table-logs 60] [--first-seed 1000]
"""

import argparse
import tempfile
from functools import partial

import lightgbm
import numpy as np
import pandas as pd
from bandit_tables import HELD_OUT, SOURCES, bandit
from harness import across_cores, hardware, interval, print_table, run_peer
from sklearn.ensemble import RandomForestClassifier

import dropac
from dropac.maths.intervals import Bootstrap

TABLE_ROWS = 2000
FOREST_ROWS = 1000
TARGETS = {"forest": (1.0, 1), "forest, 10% at random": (0.9, 1), "weak forest": (1.0, 5)}
"""How often each policy follows its random forest, and the step between the rows that the forest learns from."""
PEER_FOLDS = 5


def covers(result, truth):
    return result.interval[0] <= truth <= result.interval[1]


def digits_trial(folder, seed):
    arrays = np.load(f"{folder}/{seed}.npz")
    columns = {"obs": "context", "action": "action", "reward": "reward", "action_prob": "pscore"}
    log = dropac.read_log({name: arrays[theirs] for name, theirs in columns.items()}, one_step=True)
    return dropac.ope.evaluate(log, arrays["target"], seed=seed)


def digits(seeds):
    """Open Bandit Pipeline draws each log, and both score it."""
    with tempfile.TemporaryDirectory() as folder:
        theirs = run_peer("obp", "obp_digits", seeds=list(seeds), folder=folder)
        ours = across_cores([partial(digits_trial, folder, seed) for seed in seeds])
    truth = np.array([each["truth"] for each in theirs])
    values = {"dropac": [each.value for each in ours]}
    values |= {f"dropac's {name}": [each.estimates[name].value for each in ours] for name in ("wdr", "dm")}
    values |= {f"OBP's {name}": [each["estimates"][name] for each in theirs] for name in theirs[0]["estimates"]}
    rows = [[name, interval(np.abs(found / truth - 1), 4)] for name, found in values.items()]
    print(f"\nDigits, {len(seeds)} logs; dropac's interval covers in {sum(map(covers, ours, truth))}\n")
    print_table(["", "mean relative error"], rows)


def as_numbers(features):
    """Returns the features with text as category codes, and the places of those columns."""
    text = [name for name in features if features[name].dtype.kind not in "biuf"]
    coded = features.assign(**{name: pd.factorize(features[name])[0] for name in text})
    return coded.to_numpy(float), [features.columns.get_loc(name) for name in text]


def boosted_predictions(task, features, categories):
    """Returns [rows, actions] from LightGBM at its defaults, cross-fitted, with the action as a feature."""
    predictions = np.empty(task.logging_policy.shape)
    fold_of = np.arange(len(features)) % PEER_FOLDS
    for fold in range(PEER_FOLDS):
        held = fold_of == fold
        model = lightgbm.LGBMClassifier(verbosity=-1, n_jobs=1)
        inputs = np.column_stack([features, task.actions])[~held]
        model.fit(inputs, task.rewards[~held], categorical_feature=[*categories, features.shape[1]])
        for action in range(predictions.shape[1]):
            inputs = np.column_stack([features[held], np.full(held.sum(), action)])
            predictions[held, action] = model.booster_.predict(inputs)
    return predictions


def target_policy(features, labels, fitted, actions, share, step):
    forest = RandomForestClassifier(30, min_samples_leaf=5, random_state=0)
    forest.fit(features[fitted[::step]], labels[fitted[::step]])
    return share * np.eye(actions)[forest.predict(features)] + (1 - share) / actions


def table_trial(name, seed):
    """Returns, for each target: the errors of dropac, its WDR and the peer; reliability; and coverage.

    An error is against the policy's value on the logged rows, as for digits. An interval is for new rows as well, so
    it must cover the value on every row that the forest did not learn from.
    """
    task = bandit(name, seed, TABLE_ROWS)
    rows, actions = task.logging_policy.shape
    features, categories = as_numbers(pd.concat([task.logged.features, task.unseen.features]))
    labels = np.concatenate([task.logged.labels, task.unseen.labels])
    fitted = np.arange(rows, rows + FOREST_ROWS)
    targets = {key: target_policy(features, labels, fitted, actions, *form) for key, form in TARGETS.items()}
    results = dropac.ope.evaluate(task.log(), {key: each[:rows] for key, each in targets.items()}, seed=seed).policies
    scores = boosted_predictions(task, features[:rows], categories)
    taken = np.arange(rows), task.actions
    scores[taken] += (task.rewards - scores[taken]) / task.propensities
    found = []
    for target, result in zip(targets.values(), results, strict=True):
        earned = target[np.arange(len(labels)), labels]
        truth = earned[:rows].mean()
        values = result.value, result.estimates["wdr"].value, (target[:rows] * scores).sum(1).mean()
        found.append(
            [*np.abs(np.subtract(values, truth)), result.reliable, covers(result, np.delete(earned, fitted).mean())]
        )
    return found


def with_interval(draws):
    return "{:.2f} ({:.2f} to {:.2f})".format(draws[0], *np.quantile(draws[1:], [0.025, 0.975]))


def tables(names, seeds):
    rows, ratios = [], []
    rng = np.random.default_rng(0)
    for name in names:
        trials = np.array(across_cores([partial(table_trial, name, seed) for seed in seeds]), float)
        ours, unshrunk, theirs, reliable, covered = np.moveaxis(trials, 2, 0)
        bootstrap = Bootstrap(len(seeds), rng)
        ratios.append(bootstrap.mean(ours.mean(1)) / bootstrap.mean(theirs.mean(1)))
        errors = [interval(ours.mean(1), 4), interval(theirs.mean(1), 4), with_interval(ratios[-1])]
        errors.append(f"{unshrunk.mean() / theirs.mean():.2f}")
        counts = [f"{(reliable * covered).sum():.0f} of {reliable.sum():.0f}", f"{reliable.mean():.0%}"]
        rows.append([name + " (held out)" * (name in HELD_OUT), *errors, *counts])
    rows.append(["mean", "", "", with_interval(np.mean(ratios, 0)), "", "", ""])
    print(f"\nMean absolute error over {len(seeds)} logs of {TABLE_ROWS:,} rows, with {len(TARGETS)} policies each\n")
    header = ["", "dropac", "boosted DR", "ratio", "ratio unshrunk", "reliable intervals that cover", "called reliable"]
    print_table(header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["digits", "tables"], default=["digits", "tables"])
    parser.add_argument("--tables", nargs="+", choices=list(SOURCES), default=list(SOURCES))
    parser.add_argument("--digits-logs", type=int, default=100)
    parser.add_argument("--table-logs", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=1000, help="defaults were chosen on seeds below 100")
    options = parser.parse_args()
    print(hardware())
    if "digits" in options.parts:
        digits(range(options.first_seed, options.first_seed + options.digits_logs))
    if "tables" in options.parts:
        tables(options.tables, range(options.first_seed, options.first_seed + options.table_logs))


if __name__ == "__main__":
    main()
