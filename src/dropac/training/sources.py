"""Where the loop's experience comes from: environments, or a log that is already in the buffer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dropac.data.hindsight import Hindsight
from dropac.data.replay import Replay, Step
from dropac.data.spans import OpenSpan
from dropac.envs import goals, snapshot
from dropac.envs.stepping import PlainStepper, Stepper, Transition
from dropac.errors import InputError
from dropac.learner.learner import Learner
from dropac.maths.streams import Purpose, derived_seed, stream
from dropac.training.exploration import Actor, Choice, Explorer
from dropac.training.rollouts import Episode, Episodes
from dropac.training.safe_start import WarmupPolicy

_SCORED_LOG_ROWS = 128


class Source(ABC):
    """A source of experience for the training loop."""

    may_pause = True
    """Whether there is time now to update, evaluate or save."""

    @property
    def departure(self) -> float | None:
        """With a safe start: how far the actor may be from the controller."""
        return None

    @abstractmethod
    def step(self, actor: Actor | None, step: int) -> tuple[int, list[Episode]]:
        """Moves on from `step`. Returns the number of steps taken, and the episodes that ended.

        `actor` is None during warm-up.
        """

    @abstractmethod
    def write(self, replay: Replay) -> None:
        """Adds to the buffer the rows that it has gathered since the last call."""

    @abstractmethod
    def rows_to_score(self, replay: Replay, new_rows: np.ndarray, block: int) -> np.ndarray:
        """Returns the places of the rows on which the reward model's errors are measured before a block."""

    @abstractmethod
    def to_tree(self) -> dict[str, Any] | None:
        """Returns the state that a checkpoint keeps."""


class LogSource(Source):
    """A log. All its rows are in the buffer from the start, so a step only counts one update."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def step(self, actor: Actor | None, step: int) -> tuple[int, list[Episode]]:
        return 1, []

    def write(self, replay: Replay) -> None:
        """A log never grows."""

    def rows_to_score(self, replay: Replay, new_rows: np.ndarray, block: int) -> np.ndarray:
        # Consecutive rows, as an environment would give.
        return replay.positions(stream(self.seed, Purpose.MODEL_SAMPLING, block, 1), 1, _SCORED_LOG_ROWS, 1).ravel()

    def to_tree(self) -> None:
        return None


class _Step(NamedTuple):
    """One step of every environment."""

    values: np.ndarray
    choice: Choice
    transitions: Sequence[Transition | None]
    is_first: list[bool]
    masks: np.ndarray | None
    next_masks: np.ndarray | None

    def masks_of(self, index: int, has_ended: bool) -> np.ndarray | None:
        """After an episode's end, the masks that the environment shows are those of the next episode."""
        pair = self.masks, None if has_ended else self.next_masks
        if pair[0] is None and pair[1] is None:
            return None
        all_open = np.ones(self.choice.units.shape[1], bool)
        return np.array([all_open if masks is None else masks[index] for masks in pair])


class Collector(Source):
    """Acts in environments. Each one writes to a stream of its own, and these are the buffer's last streams."""

    def __init__(self, stepper: Stepper, learner: Learner, seed: int, warmup_policy: WarmupPolicy | None) -> None:
        self.config = learner.config
        self.episodes = Episodes(stepper, "training")
        self.explorer = Explorer(learner, seed, warmup_policy)
        self.seed = seed
        self.unwritten: list[_Step] = []
        self.open_spans = [OpenSpan() for _ in range(stepper.count)] if learner.layout.late_rewards else []
        """With late rewards: each environment's steps that wait for their payment."""
        if self.config.hindsight and (reason := goals.why_no_goals(stepper)):
            raise InputError(f"For hindsight in this environment, {reason}. Or give --no-hindsight.")
        # Only a model that was trained behind such a wrapper expects its observations.
        if warmup_policy and stepper.spaces.observations.normalised and not hasattr(warmup_policy, "observation_space"):
            raise InputError(
                "warmup_policy would get normalised observations, and not the plant's own. Remove VecNormalize or "
                "NormalizeObservation: dropac normalises observations itself."
            )
        if self.config.update_between_episodes and not (isinstance(stepper, PlainStepper) and stepper.count == 1):
            raise InputError("update_between_episodes needs one plain environment, and not a vector of them.")

    @property
    def departure(self) -> float | None:
        return self.explorer.safe_start.departure if self.explorer.safe_start else None

    def step(self, actor: Actor | None, step: int) -> tuple[int, list[Episode]]:
        episodes, stepper = self.episodes, self.episodes.stepper
        # The updates come before the reset, so that a rig does not drift from its first observation.
        stepper.resets_itself = not self.config.update_between_episodes
        if not episodes.running:
            episodes.begin(derived_seed(self.seed, Purpose.ENVIRONMENT, step), step)
        values, masks, is_first = stepper.values, stepper.masks, episodes.is_first
        choice = self.explorer.choose(actor, episodes, is_first, step)
        ended = episodes.step(stepper.spaces.actions.from_unit(choice.units), step)
        transitions = episodes.last_transitions
        self.explorer.observe(choice, episodes, actor is None, step)
        self.unwritten.append(_Step(values, choice, transitions, is_first, masks, stepper.masks))
        if not stepper.resets_itself:
            self.may_pause = bool(ended)
            if ended:
                episodes.abandon()
        return len(transitions) - transitions.count(None), list(ended.values())

    def write(self, replay: Replay) -> None:
        steps = self.unwritten
        self.unwritten = []
        replay.guides = replay.with_guides() if self.explorer.safe_start else None
        if not steps:
            return
        if self.config.hindsight and replay.hindsight is None:
            replay.hindsight = _hindsight(self.episodes.stepper)
        log_mus = self.explorer.log_mus([step.choice for step in steps])
        count = self.episodes.stepper.count
        first = len(replay.capacities) - count
        replay.extend({first + index: self._rows(steps, log_mus, index) for index in range(count)})

    def rows_to_score(self, replay: Replay, new_rows: np.ndarray, block: int) -> np.ndarray:
        # The model has not trained on these yet, so its errors on them are honest.
        return new_rows

    def to_tree(self) -> dict[str, Any]:
        return self.explorer.to_tree() | {
            "begun": bool(self.episodes.running),
            "episodes": self.episodes.to_tree(),
            "normalisers": snapshot.capture_statistics(self.episodes.stepper.envs),
            "open_spans": [span.to_tree() for span in self.open_spans],
        }

    def restore(self, tree: dict[str, Any]) -> bool:
        """Takes up a saved state. Returns False if episodes that were under way could not be restored."""
        self.explorer.restore(tree)
        if len(tree.get("open_spans", ())) == len(self.open_spans):
            self.open_spans = [OpenSpan(**span) for span in tree.get("open_spans", ())]
        snapshot.restore_statistics(self.episodes.stepper.envs, tree.get("normalisers", []))
        is_restored = not tree["begun"] or self.episodes.restore(tree["episodes"])
        self.may_pause = not (self.config.update_between_episodes and self.episodes.running)
        return is_restored

    def _rows(self, steps: list[_Step], log_mus: list[list[float]], index: int) -> list[Step]:
        """Returns one environment's rows that are ready for the buffer."""
        rows = []
        for step, log_mu in zip(steps, log_mus, strict=True):
            values, choice, transitions, is_first, masks, next_masks = step
            if (transition := transitions[index]) is None:
                continue
            next_values, reward, _, terminated, truncated, _ = transition
            row = Step(
                values[index],
                choice.latents[index],
                log_mu[index],
                reward,
                next_values,
                terminated,
                is_first[index],
                None,
                None if masks is None and next_masks is None else step.masks_of(index, terminated or truncated),
                None if choice.guides is None else choice.guides[index],
            )
            rows += self.open_spans[index].add(row, truncated) if self.open_spans else [row]
        return rows


def _hindsight(stepper: Stepper) -> Hindsight:
    achieved, desired = goals.goal_places(stepper)
    origin = stepper.spaces.observations.origin
    assert origin is not None
    return Hindsight(
        achieved, desired, (origin[achieved] - origin[desired]).astype(np.float32), goals.goal_reward(stepper)
    )
