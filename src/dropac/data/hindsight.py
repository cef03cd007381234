"""Hindsight: most sampled windows get, as their goal, what their episode went on to achieve (Andrychowicz et al. 2017).

A row keeps the propensity with which its action was really taken, so the ratio to the policy at the new goal is right.
The reward model trains on relabelled rows too.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dropac.data.replay import Replay, RowLayout, Rows

GoalReward = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps [rows, size] achieved and desired goals, as values, to [rows] rewards."""

_RELABELLED_SHARE = 0.8
_SHARE_IF_MET = 0.1
"""A goal that is met already rewards doing nothing. With many of those, a robot learns to keep away from its object."""
CANDIDATES = 4
"""Windows that are drawn for each one that is used."""


@dataclass
class Hindsight:
    achieved: slice
    desired: slice
    """The goals' places among an observation's values."""
    shift: np.ndarray
    """Turns the values of an achieved goal into those of a desired one, whose origin may be another."""
    reward: GoalReward
    _steps_left: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """For each row of the buffer: how many steps later its episode ends, as far as it is known."""
    _indexed: list[int] = field(default_factory=list)

    def eventful(self, replay: Replay, candidates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Picks one of each `CANDIDATES` windows: if there is one, a window after which the achieved goal changes.

        Early on, most episodes never touch their object, and teach only that a goal which is met stays met.
        `candidates` is [batches, window, CANDIDATES · windows] places.
        """
        stored, first = replay.layout.unpack(replay.rows), candidates[:, 0].ravel()
        final = stored.next_observation[self._later_rows(replay, first, rng)[1], self.achieved]
        stays = self._is_at_goal(stored.observation[first, self.achieved], final + self.shift)
        picked = stays.reshape(len(candidates), 1, -1, CANDIDATES).argmin(-1, keepdims=True)
        # A quarter are left as they came, so that the policy also learns to rest at its goal.
        picked[:, :, ::4] = 0
        return np.take_along_axis(candidates.reshape(*candidates.shape[:2], -1, CANDIDATES), picked, -1)[..., 0]

    def relabel(
        self,
        replay: Replay,
        layout: RowLayout,
        packed: np.ndarray,
        positions: np.ndarray,
        window: int,
        rng: np.random.Generator,
    ) -> None:
        """Changes the [..., batch, width] rows that were gathered from these positions, in place."""
        shape = (-1, window, positions.shape[-1] // window)
        first = positions.reshape(shape)[:, 0]
        stored = replay.layout.unpack(replay.rows)
        later, last = self._later_rows(replay, first.ravel(), rng)
        goals = stored.next_observation[later, self.achieved] + self.shift
        is_met = self._is_at_goal(stored.observation[first.ravel(), self.achieved], goals)
        is_chosen = rng.random(len(goals)) < np.where(is_met, _SHARE_IF_MET, _RELABELLED_SHARE)
        goals = np.repeat(goals[is_chosen], window, 0)
        is_chosen = is_chosen.reshape(first.shape)
        windows = packed.reshape(*shape, layout.width).swapaxes(1, 2)
        chosen = windows[is_chosen]
        ended = stored.next_observation[last[stored.terminated[last] > 0]]
        ends_at_goal = bool(len(ended) and self._is_at_goal(ended[:, self.achieved], ended[:, self.desired]).any())
        if len(goals):
            self._set_goals(layout.unpack(chosen.reshape(len(goals), layout.width)), goals, ends_at_goal)
        windows[is_chosen] = chosen

    def _set_goals(self, rows: Rows, goals: np.ndarray, ends_at_goal: bool) -> None:
        achieved, desired = rows.next_observation[:, self.achieved], rows.next_observation[:, self.desired]
        # As a difference, so that whatever else the reward holds stays in it: costs, and also noise.
        rows.reward[:] += self.reward(achieved, goals) - self.reward(achieved, desired)
        if ends_at_goal:
            has_failed = (rows.terminated > 0) & ~self._is_at_goal(achieved, desired)
            rows.terminated[:] = has_failed | self._is_at_goal(achieved, goals)
        for values in (rows.observation, rows.next_observation, rows.seen, rows.next_seen):
            if values.size:
                values[:, self.desired] = goals

    def _is_at_goal(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self.reward(achieved, desired) >= self.reward(desired - self.shift, desired)

    def _later_rows(
        self, replay: Replay, positions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the places of a random row from each of these on in its episode, and of that episode's last."""
        self._index(replay)
        stream = np.searchsorted(replay.offsets, positions, side="right") - 1
        offset, size = replay.offsets[stream], replay.sizes[stream]
        remaining = self._steps_left[positions]
        later, last = (
            offset + (positions - offset + ahead) % size for ahead in (rng.integers(remaining + 1), remaining)
        )
        return later, last

    def _index(self, replay: Replay) -> None:
        """Brings `_steps_left` up to date. It reads only the episodes that were under way, and the new ones."""
        if len(self._steps_left) != len(replay.rows):
            self._steps_left = np.zeros(len(replay.rows), np.int32)
            self._indexed = [0] * len(replay.added)
        for stream, (added, capacity) in enumerate(zip(replay.added, replay.capacities, strict=True)):
            counts = np.arange(max(self._indexed[stream], added - capacity), added)
            places = replay.offsets[stream] + counts % capacity
            ends = counts[replay.rows[places, replay.layout.columns.continues] == 0]
            self._steps_left[places] = ends[np.searchsorted(ends, counts)] - counts
            # The newest row counts as an end until the next one comes.
            self._indexed[stream] = int(ends[-2]) + 1 if len(ends) > 1 else self._indexed[stream]
