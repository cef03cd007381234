"""The search for a far reward: random actions, each held for a while, as long as no reward has told states apart.

Fresh noise at every step cancels out, and stays near the start. Held actions travel far (Dabney et al. 2021), but they
lead a robot with dense rewards into poor gaits. So the search runs only while the rewards depend on the action alone.
"""

from dataclasses import dataclass, field

import numpy as np

_FEWEST_STEPS_TO_JUDGE = 200
_FINDS_NEEDED = 5
_SHORTEST_HOLD = 4
_LONGEST_HOLD = 100
_TURN = 1000
"""After the warm-up, the search and the actor take turns of this many steps."""
_LONGEST_SEARCH = 100_000


@dataclass
class RewardSearch:
    """Watches the steps of some environments, and says when to hold which action."""

    first_steps: list[np.ndarray] = field(default_factory=list)
    """The action's features and the reward, for each step until there are enough to judge."""
    weights: np.ndarray | None = None
    """How the reward follows from the action's features."""
    tolerance: float = 0.0
    finds: int = 0
    """The steps that terminated, or whose reward the action does not explain."""
    held: np.ndarray | None = None
    steps_left: np.ndarray | None = None

    def is_over(self, step: int) -> bool:
        return self.finds >= _FINDS_NEEDED or step >= _LONGEST_SEARCH

    def has_turn(self, step: int, warming_up: bool) -> bool:
        return self.weights is not None and (warming_up or step // _TURN % 2 == 1)

    def observe(self, action: np.ndarray, reward: float, terminated: bool) -> None:
        """Takes in one step. A continuous action is in the unit box, and a discrete one is empty."""
        features = np.concatenate([[1.0], action, action**2, np.abs(action)])
        if self.weights is not None:
            self.finds += bool(terminated or abs(reward - features @ self.weights) > self.tolerance)
        elif terminated:
            self.finds = _FINDS_NEEDED
        else:
            self.first_steps.append(np.append(features, np.float64(reward)))
            if len(self.first_steps) >= max(_FEWEST_STEPS_TO_JUDGE, 4 * len(features)):
                self._judge()

    def hold(self, fresh: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns an action for each environment: the one that it holds, or its `fresh` one if that hold has ended."""
        if self.held is None or self.steps_left is None or len(self.held) != len(fresh):
            self.held = fresh
            self.steps_left = np.zeros(len(fresh))
        has_ended = self.steps_left <= 0
        self.held = held = np.where(has_ended[:, None], fresh, self.held)
        lengths = _SHORTEST_HOLD * (_LONGEST_HOLD / _SHORTEST_HOLD) ** rng.random(len(fresh))
        self.steps_left = np.where(has_ended, lengths, self.steps_left) - 1
        return held

    def _judge(self) -> None:
        steps = np.array(self.first_steps)
        features, rewards = steps[:, :-1], steps[:, -1]
        self.first_steps = []
        self.weights = np.linalg.lstsq(features, rewards)[0]
        self.tolerance = 1e-3 * float(rewards.std()) + 1e-6 * float(np.abs(rewards).max())
        if np.abs(rewards - features @ self.weights).max() > self.tolerance:
            self.finds = _FINDS_NEEDED
