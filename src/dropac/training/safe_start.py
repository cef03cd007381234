"""A safe start: the learner's actions stay within a distance of a controller's, which grows only with good results.

The controller acts alone during the warm-up, and its returns set the standard. The distance, `departure`, then starts
small. It grows while the learner does at least as well, and halves after an episode that is clearly worse.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dropac.errors import InputError
from dropac.inference.actions import Actions, Choices

WarmupPolicy = Any
"""A function from one observation to one action, or an object with Stable-Baselines3's `predict`."""

FULL_DEPARTURE = 2.0
"""The width of the unit box, at which nothing holds the learner."""
_FIRST_DEPARTURE = 0.05
_STEPS_TO_DOUBLE = 1000
_LARGEST_GROWTH = 1.25
_LONGEST_TRIAL = 1000
"""A longer episode is judged in parts of this many steps."""
_RECENT_TRIALS = 5
_SLACK = 0.05
_MARGIN = 0.25
"""A trial is clearly worse if it is below the controller's worst by this share of the controller's range."""


class Controller:
    """Asks the user's controller for each environment's action."""

    def __init__(self, policy: WarmupPolicy) -> None:
        self.policy = policy
        self.states: dict[int, Any] = {}
        self._copies = {0: policy}

    @cached_property
    def _takes_masks(self) -> bool:
        function = self.policy.predict if hasattr(self.policy, "predict") else self.policy
        return "action_masks" in inspect.signature(function).parameters

    def act(
        self, observations: Sequence[Any], is_first: Sequence[bool], actions: Actions, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns [environments, size] actions, in the unit box or one-hot. It passes on masks as `action_masks`."""
        given = (
            actions.users_masks(masks)
            if masks is not None and self._takes_masks and isinstance(actions, Choices)
            else None
        )
        steps = enumerate(zip(observations, is_first, strict=True))
        unit = np.array([actions.to_unit(self._action(index, *step, given)) for index, step in steps])
        if unit.ndim != 2:
            raise InputError(f"The controller must return one action, of shape {actions.shape}.")
        if masks is not None and (unit * ~masks).any():
            raise InputError(
                "The controller chose a closed action. Give it the parameter action_masks, to see which are open."
            )
        return unit

    def _own_policy(self, index: int) -> WarmupPolicy:
        """A controller with `reset` has a memory, so each environment needs its own."""
        if index not in self._copies:
            self._copies[index] = copy.deepcopy(self.policy) if hasattr(self.policy, "reset") else self.policy
        return self._copies[index]

    def _action(self, index: int, observation: Any, is_first: bool, masks: np.ndarray | None) -> Any:
        options = {} if masks is None else {"action_masks": masks[index]}
        policy = self._own_policy(index)
        if is_first and hasattr(policy, "reset"):
            policy.reset()
        predict: Callable[..., Any] | None = getattr(policy, "predict", None)
        if predict is None:
            return policy(observation, **options)
        state = None if is_first else self.states.get(index)
        action, self.states[index] = predict(observation, state=state, deterministic=True, **options)
        return action


@dataclass
class SafeStart:
    departure: float = _FIRST_DEPARTURE
    """How far each action may be from the controller's, in the unit box. For discrete ones, twice their chance."""
    standard: list[float] = field(default_factory=list)
    """The controller's returns."""
    recent: list[float] = field(default_factory=list)
    trials: dict[str, tuple[float, int, bool]] = field(default_factory=dict)
    """For each environment: the return and length of its trial so far, and whether the controller acted alone."""

    def limited(self, unit: np.ndarray, guide: np.ndarray, discrete: bool, rng: np.random.Generator) -> np.ndarray:
        """Returns the actions to take, given the learner's and the controller's."""
        if discrete:
            return np.where(rng.random((len(unit), 1)) < self.departure / FULL_DEPARTURE, unit, guide)
        return unit.clip(guide - self.departure, guide + self.departure)

    def observe(self, index: int, reward: float, ends: bool, warming_up: bool) -> None:
        """Takes in a step of the environment of this index."""
        total, length, is_controller = self.trials.pop(str(index), (0.0, 0, True))
        trial = total + reward, length + 1, is_controller and warming_up
        if not ends and length + 1 < _LONGEST_TRIAL:
            self.trials[str(index)] = trial
        elif trial[2] or not self.standard:
            self.standard.append(trial[0])
        else:
            self._judge(*trial[:2])

    def _judge(self, total: float, length: int) -> None:
        standard = _without_wild(np.array(self.standard))
        # The slack lets a learner move on from a controller whose returns are always the same.
        slack = _SLACK * abs(standard.mean())
        self.recent = [*self.recent, min(total, standard.max() + np.ptp(standard) + slack)][-_RECENT_TRIALS:]
        if total < standard.min() - _MARGIN * np.ptp(standard) - 2 * slack:
            self.departure = max(self.departure / 2, _FIRST_DEPARTURE / 4)
        elif np.mean(self.recent) >= standard.mean() - standard.std() / np.sqrt(len(self.recent)) - slack:
            growth = min(2 ** (length / _STEPS_TO_DOUBLE), _LARGEST_GROWTH)
            self.departure = min(self.departure * growth, FULL_DEPARTURE)


def _without_wild(returns: np.ndarray) -> np.ndarray:
    """One faulty reward must not set a standard that every episode meets."""
    typical = returns[np.argsort(np.abs(returns))[(len(returns) - 1) // 2]]
    distances = np.abs(returns - typical)
    return returns[distances <= 10 * np.quantile(distances, 0.5, method="lower") + abs(typical)]
