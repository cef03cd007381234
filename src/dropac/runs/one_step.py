"""A run on a one-step log that is given no number of steps. It stops by itself, so it has no checkpoint."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dropac.config import Config, Options
from dropac.inference.archive import write_atomically
from dropac.inference.policy import Policy, load
from dropac.runs.folder import Manifest, RunFolder, strict_json, write_json
from dropac.runs.signals import deferred_signals
from dropac.runs.starting import UserObjects
from dropac.runs.summary import Summary

if TYPE_CHECKING:
    from dropac.data.logs.log import Log

_SETTINGS = {"seed", "algo", "gamma", "device", "holdout"}
"""Any other setting is one of the actor-critic's, and so asks for it."""


def stops_by_itself(log: "Log", options: Options, objects: UserObjects) -> bool:
    """Whether each row of the log is a whole episode, and nothing that the user gave asks for the actor-critic."""
    fits_the_actions = not log.discrete or options.get("algo", "energy") == "energy"
    is_plain = options.keys() <= _SETTINGS and objects == UserObjects()
    return bool(is_plain and fits_the_actions and log.terminated.all() and log.episode_clusters.max() > 0)


def warn_of_steps() -> None:
    warnings.warn(
        "Given a number of steps, the actor-critic trains, and on a one-step log it tends to overfit. Leave out "
        "--steps (in Python, call learn() with no number) for a policy that stops by itself.",
        stacklevel=3,
    )


def warn_of_no_more_steps() -> None:
    warnings.warn("This policy stopped learning by itself, so more steps leave it as it is.", stacklevel=3)


def train_policy(log: "Log", config: Config, say: Callable[[str], object]) -> Policy:
    """Returns the policy, with its run's summary in `training`. `say` gets a line of progress now and then."""
    from dropac.one_step.learner import learn_policy
    from dropac.runs.offline import split_episodes

    started = time.monotonic()
    rows = split_episodes(log, config.holdout)[0] if "holdout" in config.given else np.arange(len(log))
    part = log.select(rows) if len(rows) < len(log) else log
    learned = learn_policy(part, config, log, lambda what: say(f"seed-{config.seed}: {what}"))
    summary: Summary = {"seed": config.seed, "steps": 0, "seconds": round(time.monotonic() - started, 2)}
    summary |= {"clean_return": None, "observed_return": None, "eta": 1.0, "unexplained": None, "score_step": 0}
    summary |= {"observed_mean": learned.value, "logged_mean": learned.logged_value, "trust": learned.trust}
    return replace(learned.policy, training={"summary": summary})


def write_run(folder: RunFolder, policy: Policy) -> Summary:
    """Writes the whole folder of a policy from `train_policy`, and returns the summary."""
    with deferred_signals():
        folder.create(Manifest(policy.config, None, from_log=True, offline=True, one_step=True))
        policy.save(folder.policy)
        return _complete(folder, policy)


def reopen_run(folder: RunFolder) -> tuple[Policy, Summary]:
    """Returns the policy and summary of a folder that `write_run` began, and writes any file that it lacks."""
    policy = load(folder.policy)
    return policy, _complete(folder, policy)


def _complete(folder: RunFolder, policy: Policy) -> Summary:
    summary = policy.training["summary"]
    score = {"kind": "eval", "step": 0} | {name: summary[name] for name in ("observed_mean", "logged_mean")}
    if not folder.best.exists():
        policy.save(folder.best)
    if not folder.metrics.exists():
        write_atomically(folder.metrics, lambda draft: draft.write_text(strict_json(score) + "\n"))
    if not folder.summary.exists():
        write_json(folder.summary, summary)
    return summary | {"policy": str(folder.policy)}
