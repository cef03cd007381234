"""Reads a run's checkpoint, of any format version: to resume the run, or as a snapshot for diagnostics."""

import warnings
from dataclasses import dataclass
from typing import Any

import optax

from dropac.config import Config
from dropac.data.replay import Replay, RowLayout
from dropac.errors import InputError
from dropac.inference.archive import read_archive
from dropac.inference.policy import Policy
from dropac.inference.spaces import Spaces
from dropac.learner.engine import LocalEngine
from dropac.learner.learner import Learner
from dropac.learner.state import LearnerState, RunningStats
from dropac.learner.targets import CriticTarget
from dropac.runs.folder import DamagedManifestError, Manifest, RunFolder
from dropac.runs.recorder import Extent
from dropac.training.exploration import Actor
from dropac.training.loop import EngineMaker, Loop, LoopState, Pace
from dropac.training.statistics import Statistics


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file. The parts that are still trees need an object to restore them into."""

    manifest: Manifest
    policy: Policy
    state: LoopState
    replay: dict[str, Any]
    collector: dict[str, Any] | None
    """None while the run learns from a log."""
    validation: dict[str, Any] | None
    recorder: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder) -> "Checkpoint":
        with read_archive(folder.checkpoint, "checkpoint") as stored:
            policy = Policy.from_tree(stored["loop"]["policy"])
            tree = stored if "manifest" in stored else _from_version_3(stored, policy)
            return cls(
                manifest=Manifest.from_tree(tree["manifest"]),
                policy=policy,
                state=LoopState.from_tree(tree["loop"]["state"]),
                replay=tree["loop"]["replay"],
                collector=tree["collector"],
                validation=tree["validation"],
                recorder=tree["recorder"],
            )

    @classmethod
    def read_own(cls, folder: RunFolder) -> "Checkpoint":
        """As `read`, but refuses a checkpoint whose settings are not those in the folder's `config.json`."""
        checkpoint = cls.read(folder)
        config = folder.manifest().config
        for name in config.differences(checkpoint.policy.config):
            raise InputError(
                f"{folder.checkpoint} has {name}={getattr(checkpoint.policy.config, name)!r}, but config.json has "
                f"{getattr(config, name)!r}: it was edited, or one of them is from another run. Put back the run's "
                "own, or move config.json away to go on with the checkpoint's settings."
            )
        return checkpoint

    def loop(
        self,
        config: Config,
        target: CriticTarget | None,
        schedule: optax.Schedule | None,
        engine: EngineMaker = LocalEngine,
    ) -> Loop:
        """Returns the training loop as it was saved, but with no environment yet."""
        policy = self.policy
        learner = Learner.of(config, RowLayout.of(policy.spaces), target, schedule)
        loop = Loop(learner, policy.spaces, Replay.from_tree(learner.layout, self.replay), policy.env_id, engine)
        loop.start_from_policy(policy)
        loop.state = self.state
        return loop


@dataclass(frozen=True)
class Snapshot:
    """A run at its last checkpoint, to be examined and not trained."""

    learner: Learner
    state: LearnerState
    stats: RunningStats
    statistics: Statistics
    """The moments and the reward model's errors from which `stats` is computed."""
    replay: Replay
    policy: Policy
    actor: Actor
    """The actor that was exploring."""
    blocks: int
    offline: bool

    @property
    def config(self) -> Config:
        return self.learner.config

    @property
    def spaces(self) -> Spaces:
        return self.policy.spaces

    @property
    def steps(self) -> int:
        return self.policy.steps


def read_snapshot(
    folder: RunFolder, target: CriticTarget | None = None, schedule: optax.Schedule | None = None
) -> Snapshot:
    """Returns the run at its last checkpoint. `target` and `schedule` are needed where the run had the user's own."""
    if not folder.checkpoint.exists() and folder.manifest().one_step:
        raise InputError(f"The run in {folder.path} stopped by itself, and has no critic. Train it with --steps.")
    if not folder.checkpoint.exists():
        raise InputError(f"{folder.path} has no checkpoint. Let the run go on first: dropac resume {folder.path}")
    checkpoint = Checkpoint.read_own(folder)
    loop = checkpoint.loop(folder.manifest().config, target, schedule)
    return Snapshot(
        learner=loop.learner,
        state=loop.engine.state(),
        stats=loop.stats,
        statistics=loop.statistics,
        replay=loop.replay,
        policy=loop.policy(),
        actor=loop.state.actor,
        blocks=loop.state.blocks,
        offline=checkpoint.collector is None,
    )


def repaired_manifest(folder: RunFolder) -> Manifest:
    """Returns the folder's manifest. One that is damaged or missing is first written again from the checkpoint."""
    try:
        return folder.manifest()
    except DamagedManifestError:
        if not folder.checkpoint.exists():
            raise
    with folder.locked():
        manifest = Checkpoint.read(folder).manifest
        if folder.manifest_file.exists():
            folder.set_aside(folder.manifest_file.name, folder.manifest_file.read_bytes())
        folder.write_manifest(manifest)
    warnings.warn(f"{folder.manifest_file} was damaged or missing, and is restored from the checkpoint.", stacklevel=2)
    return manifest


def _from_version_3(tree: dict[str, Any], policy: Policy) -> dict[str, Any]:
    """Returns the tree of a checkpoint of format version 1, 2 or 3, in today's layout."""
    counters, config = tree["loop"]["counters"], policy.config
    log_steps = counters["offline_steps"]
    online_pace = Pace(log_steps or config.learning_starts, log_steps, config.updates_per_step)
    state = {
        "actor": tree["loop"]["actor"],
        "reward_model": tree["loop"]["reward_model"],
        "observed_rows": counters["observed"],
        "steps": counters["steps"],
        "blocks": counters["blocks"],
        "pace": Pace() if counters["offline"] else online_pace,
        "warmup_until": config.learning_starts if counters["random_warmup"] else 0,
        "env_streams": counters["streams"],
        "evaluations": counters["evaluated"],
        "metric_sums": counters["sums"],
        "recent_return_sum": counters["recent_returns"][0],
        "recent_episodes": counters["recent_returns"][1],
    }
    metrics, timing = (Extent(length, checksum=None) for length in tree["recorder"]["lengths"])
    manifest = Manifest(config, policy.env_id, policy.steps, from_log=bool(policy.seen), offline=counters["offline"])
    return {
        "manifest": manifest.to_tree(),
        "loop": {"state": state, "replay": tree["loop"]["replay"]},
        "collector": tree["collector"],
        "validation": tree["validation"] if counters["offline"] else None,
        "recorder": {"metrics": metrics, "timing": timing, "seconds": tree["recorder"]["seconds"]},
    }
