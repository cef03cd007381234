"""Whether being robust costs anything: `dr`'s final score over `td`'s, both measured from a random policy's.

    dropac study no-harm.toml no-harm-locomotion.toml --out DIR    # from this folder
    dropac study no-harm.toml --set variant=sparse-reacher --seeds $(seq 0 59) --out DIR/no-harm
    python no_harm.py DIR

The ratio is the mean over a condition's tasks. Its interval comes from resampling the seeds within each task.
"""

import json
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from harness import interval, print_table

from dropac.envs.source import opened
from dropac.maths.intervals import Bootstrap, bootstrap_interval
from dropac.runs.folder import RunFolder
from dropac.training.exploration import uniform_actions
from dropac.training.rollouts import play


@cache
def random_score(env, kwargs):
    rng = np.random.default_rng(0)
    with opened(env, json.loads(kwargs), None) as stepper:
        actions = stepper.spaces.actions
        episodes = play(lambda _: actions.from_unit(uniform_actions(actions, 1, rng)[0]), stepper, 20, 0)
    return np.mean([episode.clean_return for episode in episodes])


def scores_in(root):
    """By condition, task and target."""
    scores = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for summary in sorted(root.rglob("summary.json")):
        manifest = RunFolder(summary.parent).manifest()
        config, awkward = manifest.config, manifest.env.partition(":")[2]
        if config.preset == "default" and config.eta is None and config.target in ("td", "dr"):
            task = manifest.env, json.dumps(config.env_kwargs)
            condition = awkward or (config.noise or "clean").partition(":")[0]
            scores[condition][task][config.target].append(json.loads(summary.read_text())["mean"])
    return scores


def row(condition, tasks):
    rng, ratios, details = np.random.default_rng(0), [], []
    for (env, kwargs), scores in tasks.items():
        gains = [np.array(scores[target]) - random_score(env, kwargs) for target in ("dr", "td")]
        dr, td = (Bootstrap(len(gain), rng).mean(gain) for gain in gains)
        ratios.append(dr / td)
        name = json.loads(kwargs).get("task", env)
        details.append(f"{name} {interval(scores['dr'], 1)} against {interval(scores['td'], 1)}")
    draws = np.mean(ratios, 0)
    low, high = bootstrap_interval(draws, sum(len(scores["dr"]) - 1 for scores in tasks.values()))
    return condition, f"{draws[0]:.2f} ({low:.2f} to {high:.2f})", "; ".join(details)


if __name__ == "__main__":
    rows = [row(*each) for each in scores_in(Path(sys.argv[1])).items()]
    print_table(("condition", "dr over td", "scores"), rows)
