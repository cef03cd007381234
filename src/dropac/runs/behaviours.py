"""What acts while a log is recorded, and the propensities of its actions: chance, a dropac policy or a controller."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from dropac.envs.stepping import Observation, Stepper
from dropac.errors import InputError
from dropac.inference.actions import Actions, BoxActions, Choices
from dropac.inference.history import Memory
from dropac.inference.policy import Policy
from dropac.maths.distributions import ClippedGaussian
from dropac.training.exploration import uniform_actions
from dropac.training.safe_start import Controller

Masks = np.ndarray | None
"""[rows, actions]: the environment's discrete actions that are open, or None if all are."""


class Behaviour:
    """Takes uniformly random actions among the open ones. A subclass does so with the probability `explore`."""

    def __init__(self, actions: Actions, explore: float, rng: np.random.Generator) -> None:
        self.actions = actions
        self.explore = explore
        self.rng = rng

    def act(self, observation: Observation, is_first: bool, masks: Masks) -> tuple[np.ndarray, Any]:
        """Returns a batch of one action, and a note for `log_propensities`."""
        return self._random_action(masks), None

    def log_propensities(self, notes: list[Any], taken: np.ndarray, masks: Masks) -> np.ndarray | None:
        """Returns those of all the actions taken, or None if they are not known."""
        return self._uniform(len(taken), masks)

    def _random_action(self, masks: Masks) -> np.ndarray:
        if masks is None:
            return self.actions.from_unit(uniform_actions(self.actions, 1, self.rng)[0])
        return self.actions.from_unit(np.where(masks, self.rng.random(masks.shape), -1))

    def _uniform(self, rows: int, masks: Masks) -> np.ndarray:
        return np.full(rows, self.actions.uniform_log_prob) if masks is None else -np.log(masks.sum(1))

    def _mixed(self, own: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.logaddexp(np.log1p(-self.explore) + own, np.log(self.explore) + uniform)

    def _require_open(self, action: np.ndarray, masks: Masks) -> None:
        if masks is not None and not (self.actions.to_unit(action) * masks).any():
            raise InputError(f"The action {action[0]} was chosen where the mask closes it. Choose among the open ones.")


class PolicyBehaviour(Behaviour):
    """Samples a dropac policy. Its notes are the values that the policy read."""

    def __init__(self, policy: Policy, stepper: Stepper, explore: float, rng: np.random.Generator) -> None:
        super().__init__(stepper.own_spaces.actions, explore, rng)
        stepper.serve(policy.spaces)
        self.policy = replace(policy, spaces=stepper.spaces)
        self.read = policy.spaces.observations.reader_of(stepper.own_spaces.observations)
        self.memory: Memory | None = None
        if isinstance(own := self.policy.spaces.actions, BoxActions) and own.is_clipped:
            raise InputError(
                f"The policy's log had actions beyond the environment's {own}, so the propensities of its clipped "
                "actions are not known. Train it with the environment named: --env, or from_log(log, env=)."
            )

    def act(self, observation: Observation, is_first: bool, masks: Masks) -> tuple[np.ndarray, Any]:
        history, values = self.policy.history, self.read(observation)[None]
        memory = history.seeing(None if is_first else self.memory, values) if history else None
        values = values if memory is None else history.stacked(*memory)
        if self.rng.random() < self.explore:
            action = self._random_action(masks)
        else:
            action = self.policy.act(values, self.rng, self._own_masks(masks))
            self._require_open(action, masks)
        self.memory = memory and memory.after(self._own_unit(action))
        return action, values[0]

    def log_propensities(self, notes: list[Any], taken: np.ndarray, masks: Masks) -> np.ndarray:
        own = self.policy.log_prob(np.array(notes), taken, self._own_masks(masks))
        uniform = self._uniform(len(taken), masks)
        if isinstance(self.policy.distribution, ClippedGaussian) and self.explore < 1:
            # An action on a bound of the policy's has a probability, beside which any density counts for nothing.
            on_bound = (np.abs(self._own_unit(taken)) >= 1).any(-1)
            uniform[on_bound & np.isfinite(own)] = -np.inf
        return self._mixed(own, uniform)

    def _own_masks(self, masks: Masks) -> Masks:
        """A policy from a log may have only some of the environment's actions."""
        if masks is None or not isinstance(self.actions, Choices):
            return None
        return masks[:, self.actions.indices(self.policy.actions)]

    def _own_unit(self, action: np.ndarray) -> np.ndarray:
        own = self.policy.spaces.actions
        return own.labelled(action)[:, None] == own.labels if isinstance(own, Choices) else own.to_unit(action)


class ControllerBehaviour(Behaviour):
    """Explores around the action that a controller proposes. Its notes are those proposals.

    A propensity is conditional on the proposal, so it is true even if the controller has a state or is random.
    Continuous actions get Gaussian noise, truncated at the bounds, because the proposal itself has no density.
    """

    def __init__(self, controller: Any, actions: Actions, explore: float, rng: np.random.Generator) -> None:
        super().__init__(actions, explore, rng)
        self.controller = Controller(controller)

    def act(self, observation: Observation, is_first: bool, masks: Masks) -> tuple[np.ndarray, Any]:
        proposal = self.controller.act([observation], [is_first], self.actions, masks)
        action = self.actions.from_unit(proposal)
        self._require_open(action, masks)
        if self.actions.discrete:
            return self._random_action(masks) if self.rng.random() < self.explore else action, action[0].copy()
        if self.explore:
            noise = self.explore * ndtri(self.rng.uniform(*self._quantiles_of_bounds(proposal)))
            action = self.actions.from_unit((proposal + noise).clip(-1, 1))
        return action, proposal[0]

    def log_propensities(self, notes: list[Any], taken: np.ndarray, masks: Masks) -> np.ndarray | None:
        if not self.explore:
            # The controller may be random in a way of its own, so even a propensity of 1 could be false.
            return None
        proposals = np.array(notes)
        if isinstance(self.actions, Choices):
            is_proposed = self.actions.indices(proposals) == self.actions.indices(taken)
            return self._mixed(np.where(is_proposed, 0, -np.inf), self._uniform(len(taken), masks))
        low, high = self._quantiles_of_bounds(proposals)
        noise = (self.actions.to_unit(taken) - proposals) / self.explore
        densities = -(noise**2) / 2 - np.log(np.sqrt(2 * np.pi) * self.explore * (high - low))
        varies = self.actions.radius > 0
        return densities[:, varies].sum(1) - self.actions.log_volume(varies)

    def _quantiles_of_bounds(self, proposals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ndtr((-1 - proposals) / self.explore), ndtr((1 - proposals) / self.explore)
