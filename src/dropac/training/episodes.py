"""Steps environments, checks what they return, and adds up their episodes."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dropac.envs import snapshot
from dropac.envs.stepping import Stepper, Transition, VectorStepper
from dropac.errors import InputError, TrainingError
from dropac.inference.archive import tree_checksum

_LARGEST_REWARD = 1e30


class Episode(NamedTuple):
    observed_return: float = 0.0
    clean_return: float = 0.0
    length: int = 0


class Episodes:
    def __init__(self, stepper: Stepper, activity: str) -> None:
        self.stepper, self.activity = stepper, activity
        self.running: list[Episode] = []
        """Each environment's episode so far; empty before the first reset."""
        self.last_transitions: Sequence[Transition | None] = []
        self._left_at: list[int] | None = None

    def begin(self, seed: int, step: int) -> None:
        self.stepper.reset(seed)
        self._require_finite(self.stepper.features, f"the reset before {self.activity} step {step + 1}")
        self.running = [Episode()] * self.stepper.count

    def step(self, actions: np.ndarray, step: int) -> dict[int, Episode]:
        """Fills `last_transitions`, and gives the episodes that ended. `step` counts earlier transitions."""
        # Should this step fail part-way, the environments count as not begun.
        running, self.running, ended = self.running, [], {}
        self.last_transitions = self.stepper.step(actions)
        for index, transition in enumerate(self.last_transitions):
            if transition is None:
                continue
            step += 1
            self._require_finite(transition.next_features, f"{self.activity} step {step}")
            if not abs(transition.reward) < _LARGEST_REWARD:
                raise _fault(f"{self.activity} step {step}", f"the reward is {transition.reward}")
            observed, clean, length = running[index]
            running[index] = Episode(observed + transition.reward, clean + transition.clean_reward, length + 1)
            if transition.terminated or transition.truncated:
                ended[index], running[index] = running[index], Episode()
        if ended or None in self.last_transitions:
            self._require_finite(self.stepper.features, f"the reset after {self.activity} step {step}")
        self.running = running
        return ended

    def to_tree(self) -> dict[str, Any] | None:
        """None where there is nothing that could be restored."""
        if not self.running or not all(map(snapshot.can_restore, self.stepper.envs)):
            return None
        tree = {
            "envs": [snapshot.capture(env) for env in self.stepper.envs],
            "observations": self.stepper.observations,
            "resetting": self.stepper.resetting if isinstance(self.stepper, VectorStepper) else None,
            "running": self.running,
        }
        try:
            tree_checksum(tree, "environment")
        except InputError as error:
            warnings.warn(f"{error} A resumed run will start a new episode.", stacklevel=2)
            return None
        return tree

    def pause(self) -> None:
        self._left_at = [*map(snapshot.fingerprint, self.stepper.envs)]

    def unpause(self) -> None:
        """If someone has used the environments since `pause`, their episodes are no longer ours to go on with."""
        if self._left_at not in (None, [*map(snapshot.fingerprint, self.stepper.envs)]):
            self.running = []
        self._left_at = None

    def restore(self, tree: dict[str, Any] | None) -> bool:
        """Whether the environments are now where they were."""
        envs = self.stepper.envs
        if tree is None or not all(map(snapshot.can_restore, envs)) or not all(map(snapshot.fits, envs, tree["envs"])):
            return False
        if len(tree["running"]) != self.stepper.count:
            return False
        self.stepper.reset(0)
        for env, state in zip(envs, tree["envs"], strict=True):
            snapshot.restore(env, state)
        self.stepper.show(tree["observations"])
        if isinstance(self.stepper, VectorStepper):
            self.stepper.resetting = tree["resetting"]
        self.running = [Episode(*episode) for episode in tree["running"]]
        self.pause()
        return True

    def _require_finite(self, features: np.ndarray, when: str) -> None:
        if fault := self.stepper.spaces.observations.first_non_finite(features):
            raise _fault(when, fault)


def _fault(when: str, what: str) -> TrainingError:
    return TrainingError(f"At {when}, {what}. Mend the environment so that it returns finite numbers.")
