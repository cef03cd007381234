"""What a run starts from besides its settings: the user's objects, a saved policy, or a folder to resume."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import optax

from dropac.config import Options
from dropac.envs.source import EnvSource, imported, names_code, stored_id
from dropac.errors import InputError
from dropac.inference.policy import Policy, load
from dropac.learner.engine import LocalEngine
from dropac.learner.targets import CriticTarget
from dropac.runs.environments import id_of
from dropac.runs.folder import Manifest, RunFolder
from dropac.training.loop import EngineMaker
from dropac.training.safe_start import WarmupPolicy


class UserObjects(NamedTuple):
    """What the user gives as Python objects. No file holds these, so a resumed run is given them again."""

    env: EnvSource | None = None
    eval_env: EnvSource | None = None
    target: CriticTarget | None = None
    schedule: optax.Schedule | None = None
    warmup_policy: WarmupPolicy | None = None
    """A controller, or a name for one: a policy's path, or `module:function`."""
    engine: EngineMaker = LocalEngine


def resolved_controller(given: Any) -> Any:
    """Returns a path or an agent as its `Policy`, `module:function` as that function, and a controller as it is."""
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        given = imported(name) if names_code(name) else load(Path(name))
    if isinstance(inner := getattr(given, "policy", None), Policy):
        return inner
    if isinstance(given, type) or not (callable(given) or hasattr(given, "predict")):
        raise InputError(
            f"{given!r} cannot act. Give a saved policy, a function from one observation to one action, or an "
            "instance that has predict."
        )
    return given


def options_after(saved: Policy, changes: Options, env: EnvSource | None, from_log: bool = False) -> dict[str, Any]:
    """Returns the options of a run that starts from a saved policy: the user's `changes`, on top of the policy's."""
    if env is not None or from_log:
        # These belong to the environment that the policy was trained in.
        changes = (
            {"env_kwargs": saved.env_kwargs_for(env), "noise": None}
            | ({} if from_log else {"n_envs": 1})
            | dict(changes)
        )
    task = (saved.env_id if env is None else id_of(env), changes.get("env_kwargs", saved.config.env_kwargs))
    if saved.config.effort_penalty and task != (saved.env_id, saved.config.env_kwargs):
        # There is no new warm-up to judge effort by, and the penalty can harm a task that it does not suit.
        changes = {"effort_penalty": False} | dict(changes)
    options = saved.config.reloaded_with(changes, saved.spaces.actions.discrete, from_log)
    if options["initial_alpha"] != saved.config.initial_alpha:
        raise InputError("A loaded agent keeps the entropy weight that it has learned. Leave initial_alpha out.")
    return options


def require_networks(policy: Policy) -> None:
    if policy.trees is not None:
        raise InputError(
            "This policy stopped by itself on a one-step log, and has no networks with which to go on learning. To "
            "train some, give --steps or --env to train --data (in Python, a number to learn, or env= to from_log)."
        )


def objects_to_resume_with(objects: UserObjects, manifest: Manifest) -> UserObjects:
    """Returns `objects` with the manifest's environments in place of those that the user did not give again."""
    if isinstance(manifest.warmup_policy, str) and objects.warmup_policy is None:
        raise InputError(
            f"This run is held near the controller {manifest.warmup_policy!r}, and a saved file never causes an "
            "import. Name it again, with --warmup-policy (in Python, warmup_policy=)."
        )
    if objects.env is None and (manifest.env or not manifest.offline):
        objects = objects._replace(env=stored_id(manifest.env))
    if objects.eval_env is None and manifest.eval_env:
        objects = objects._replace(eval_env=stored_id(manifest.eval_env, "--eval-env (in Python, eval_env=)"))
    return objects


def require_nothing_to_lose(folder: RunFolder, manifest: Manifest) -> None:
    """A run with no checkpoint starts again only if it was stopped before its first one."""
    if folder.policy.exists() or folder.summary.exists():
        raise InputError(
            f"{folder.checkpoint} is missing, so this run cannot go on. Put the file back, or train in another --out."
        )
    if manifest.needs_checkpoint:
        raise InputError(
            f"The run in {folder.path} was stopped before it had saved its {'log' if manifest.from_log else 'policy'}. "
            f"Give the train command again, with --seeds {manifest.config.seed} --out {folder.path.parent}"
        )
