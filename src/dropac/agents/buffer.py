"""An agent's replay buffer as a file of its own, for `save_replay_buffer` and `load_replay_buffer`."""

from pathlib import Path
from typing import Any, NamedTuple

from dropac.data.replay import Replay, RowLayout, Rows
from dropac.errors import InputError
from dropac.inference.archive import read_archive, write_archive
from dropac.inference.observations import ObservationLayout
from dropac.inference.policy import Policy
from dropac.inference.spaces import Spaces

_KIND = "replay buffer"


class ReplayBuffer(NamedTuple):
    """The transitions that an agent learns from."""

    replay: Replay
    seen: list[Any]
    """Fingerprints of the logged episodes among them, which `ope` must leave out for a policy that learns here."""

    def size(self) -> int:
        """Returns the number of transitions held."""
        return int(self.replay.sizes.sum())

    def save(self, path: Path, policy: Policy) -> Path:
        """Writes the buffer of the agent whose policy is `policy`, and returns the file's path."""
        path = path if path.suffix else _with_extension(path)
        tree = {
            "spaces": policy.spaces.to_tree(),
            "distribution": type(policy.distribution).__name__,
            "late_rewards": policy.config.late_rewards,
            "replay": self.replay.to_tree(),
            "seen": self.seen,
        }
        write_archive(path, _KIND, tree)
        return path

    @classmethod
    def load(cls, path: Path, policy: Policy) -> "ReplayBuffer":
        """Reads a buffer for the agent whose policy is `policy`. Refuses one whose rows would mean something else."""
        file = next((file for file in (path, _with_extension(path)) if file.is_file()), None)
        if file is None:
            raise InputError(f"There is no replay buffer at {path}. Give a file that save_replay_buffer wrote.")
        with read_archive(file, _KIND) as tree:
            observations, actions = Spaces.from_tree(tree["spaces"])
            if (observations.columns, actions) != (policy.spaces.observations.columns, policy.spaces.actions):
                raise InputError(f"{file} has other observations or actions than this agent. Use an agent of its task.")
            # A row holds the action as the policy's distribution drew it, before any squashing or clipping.
            if tree["distribution"] != type(policy.distribution).__name__:
                raise InputError(
                    f"{file} holds actions in the form of another algorithm than {policy.config.algo}. "
                    "TD3 and DDPG can share a buffer, and so can SAC and EnergyAC."
                )
            if tree["late_rewards"] != policy.config.late_rewards:
                raise InputError(f"{file} is from an agent with late_rewards={tree['late_rewards']}. Give the same.")
            layout = RowLayout.of(policy.spaces, policy.config.late_rewards)
            for rows in tree["replay"]["rows"]:
                _move_origin(layout.unpack(rows), observations, policy.spaces.observations)
            return cls(Replay.from_tree(layout, tree["replay"]), tree["seen"])


def _with_extension(path: Path) -> Path:
    return Path(f"{path}.safetensors")


def _move_origin(rows: Rows, saved: ObservationLayout, own: ObservationLayout) -> None:
    """Rewrites in place observations that are measured from the origin of `saved`, to measure them from `own`'s."""
    if saved.origin is not None:
        own.centre_on(saved.origin)
        rows.observation[:] += saved.origin - own.origin
        rows.next_observation[:] += saved.origin - own.origin
