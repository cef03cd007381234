"""A run as its checkpoint holds it."""

from typing import Any

from dropac.config import Config
from dropac.data.replay import Replay, RowLayout
from dropac.errors import InputError
from dropac.inference.archive import read_archive
from dropac.inference.policy import Policy
from dropac.learner.engine import SoloEngine
from dropac.learner.learner import Learner
from dropac.learner.targets import CriticTarget
from dropac.runs.folder import RunFolder
from dropac.training.loop import EngineMaker, Loop


def stored_loop(folder: RunFolder, target: CriticTarget | None = None, schedule: Any = None) -> Loop:
    """The run's loop at its last checkpoint, with no environment."""
    if not folder.checkpoint.exists():
        raise InputError(f"{folder.path} has no checkpoint. Let the run go on first: dropac resume {folder.path}")
    with read_archive(folder.checkpoint, "checkpoint") as tree:
        return loop_from_tree(tree["loop"], folder.manifest().config, target, schedule)


def loop_from_tree(
    tree: dict[str, Any], config: Config, target: CriticTarget | None, schedule: Any, engine: EngineMaker = SoloEngine
) -> Loop:
    policy = Policy.from_tree(tree["policy"])
    learner = Learner.of(config, RowLayout.of(policy.spaces), target, schedule)
    loop = Loop(learner, policy.spaces, Replay.from_tree(learner.layout, tree["replay"]), policy.env_id, engine)
    loop.start_from(policy)
    loop.restore(tree)
    return loop
