"""Chooses the actions of training: the warm-up's, the actor's, or those of a search for rewards or of a safe start."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dropac.data.replay import UNKNOWN_LOG_MU
from dropac.errors import TrainingError
from dropac.inference.actions import Actions
from dropac.inference.encoder import Encoder
from dropac.inference.history import Memory
from dropac.inference.network import Params, as_params
from dropac.inference.policy import masked
from dropac.learner.learner import Learner
from dropac.maths.distributions import Categorical
from dropac.maths.streams import Purpose, stream
from dropac.training.rollouts import Episodes
from dropac.training.safe_start import FULL_DEPARTURE, Controller, SafeStart, WarmupPolicy
from dropac.training.search import RewardSearch


class Actor(NamedTuple):
    """The NumPy copy of the actor, which acts while a block of updates runs."""

    params: Params
    encoder: Encoder

    @classmethod
    def from_tree(cls, tree: Sequence[Any]) -> "Actor":
        return cls(as_params(tree[0]), Encoder(*tree[1]))


class Anchor(NamedTuple):
    """The policy that was learned from a log. Online, it takes the controller's place in a safe start."""

    actor: Actor
    standard_until: int
    """The episodes that end before this step set the standard."""


class Choice(NamedTuple):
    """An action for each environment."""

    units: np.ndarray
    latents: np.ndarray
    heads: np.ndarray | None = None
    """The outputs from which the latents were drawn, and from which log μ is computed later."""
    other_log_mu: float = UNKNOWN_LOG_MU
    """For actions that have no head."""
    overruled: np.ndarray | None = None
    """Which actions a safe start has changed. Their propensity is not known."""
    guides: np.ndarray | None = None


class Explorer:
    def __init__(self, learner: Learner, seed: int, warmup_policy: WarmupPolicy | None) -> None:
        config = learner.config
        self.network = learner.actor.network
        self.distribution = learner.distribution
        self.history = learner.layout.history
        self.discrete = learner.layout.discrete
        self.rng = stream(seed, Purpose.EXPLORATION)
        self.memory: Memory | None = None
        self.controller = None if warmup_policy is None else Controller(warmup_policy)
        self.safe_start = None if warmup_policy is None else SafeStart()
        self._idle_start: SafeStart | None = None
        """Kept through a resume without the controller, for a later one with it."""
        self.may_search = config.reward_search and not (config.late_rewards or config.hindsight or self.controller)
        self.search: RewardSearch | None = None
        self.anchor: Anchor | None = None

    def hold_near(self, anchor: Anchor) -> None:
        """Begins a safe start from a learned policy, unless the user's controller gives one."""
        if self.controller is None:
            self.anchor = anchor
            self.safe_start = SafeStart()

    def choose(self, actor: Actor | None, episodes: Episodes, is_first: list[bool], step: int) -> Choice:
        """Returns the actions for what the environments show now. `actor` is None during warm-up."""
        if not self.history:
            return self._choice(actor, episodes.stepper.values, episodes, is_first, step)
        memory = self.history.seeing(None if all(is_first) else self.memory, episodes.stepper.values, is_first)
        choice = self._choice(actor, self.history.stacked(*memory), episodes, is_first, step)
        self.memory = memory.after(choice.units)
        return choice

    def observe(self, choice: Choice, episodes: Episodes, warming_up: bool, step: int) -> None:
        """Tells the search and the safe start what came of the last choice."""
        if self.search is None and self.safe_start is None:
            return
        if self.anchor is not None:
            warming_up = step < self.anchor.standard_until
        for index, (unit, outcome) in enumerate(zip(choice.units, episodes.last_transitions, strict=True)):
            if outcome is not None and self.search is not None:
                self.search.observe(unit[:0] if self.discrete else unit, outcome.reward, outcome.terminated)
            if outcome is not None and self.safe_start is not None:
                self.safe_start.observe(
                    index, outcome.observed_reward, outcome.terminated or outcome.truncated, warming_up
                )
        if self.search is not None and self.search.is_over(step):
            self.search = None

    def log_mus(self, choices: Sequence[Choice]) -> list[list[float]]:
        """Returns log μ of each choice's actions. They cost far less together than one step at a time."""
        densities: Iterator[list[float]] = iter(())
        if drawn := [choice for choice in choices if choice.heads is not None]:
            heads, latents = np.array([each.heads for each in drawn]), np.array([each.latents for each in drawn])
            densities = iter(self.distribution.log_prob(heads, latents).tolist())
        log_mus = []
        for choice in choices:
            if choice.heads is None:
                log_mus.append([choice.other_log_mu] * len(choice.units))
            elif choice.overruled is None:
                log_mus.append(next(densities))
            else:
                log_mus.append(np.where(choice.overruled, UNKNOWN_LOG_MU, next(densities)).tolist())
        return log_mus

    def to_tree(self) -> dict[str, Any]:
        saved = self.safe_start or self._idle_start
        return {
            "rng": self.rng,
            "memory": self.memory,
            "search": self.search and vars(self.search),
            "safe_start": saved and vars(saved),
            "anchor": self.anchor,
        }

    def restore(self, tree: dict[str, Any]) -> None:
        self.rng = tree["rng"]
        self.memory = Memory(*tree["memory"]) if tree.get("memory") else None
        self.search = RewardSearch(**tree["search"]) if tree.get("search") else None
        saved = SafeStart(**tree["safe_start"]) if tree.get("safe_start") else None
        if anchor := tree.get("anchor"):
            self.anchor = Anchor(Actor.from_tree(anchor[0]), anchor[1])
            self.safe_start = saved
            return
        if saved is not None and self.controller is None and saved.departure < FULL_DEPARTURE:
            warnings.warn("This run was still held near your controller. Pass warmup_policy= again.", stacklevel=7)
        self.safe_start = saved if self.controller else None
        self._idle_start = saved

    def _choice(
        self, actor: Actor | None, values: np.ndarray, episodes: Episodes, is_first: list[bool], step: int
    ) -> Choice:
        stepper = episodes.stepper
        actions, masks = stepper.spaces.actions, stepper.masks
        if self.controller is not None and (actor is None or self.safe_start is not None):
            guides = self.controller.act(stepper.observations, is_first, actions, masks)
            own = None if actor is None else self._draw(self._head(actor, values, step), masks)
            return self._near(guides, own)
        if self.anchor is not None and actor is not None:
            anchored = masked(np.atleast_2d(self._head(self.anchor.actor, values, step)), masks)
            own = self._draw(self._head(actor, values, step), masks)
            return self._near(self.distribution.mode(anchored), own)
        # Only an untrained actor needs the search, and only such a run warms up at its first step.
        if step == 0 and actor is None and self.may_search and masks is None:
            self.search = RewardSearch()
        if self.search is not None and masks is None and self.search.has_turn(step, warming_up=actor is None):
            return self._given(self.search.hold(uniform_actions(actions, len(values), self.rng)[0], self.rng))
        if actor is not None:
            return self._draw(self._head(actor, values, step), masks)
        if masks is not None:
            return self._draw(np.zeros(masks.shape, np.float32), masks)
        return self._given(*uniform_actions(actions, len(values), self.rng))

    def _head(self, actor: Actor, values: np.ndarray, step: int) -> np.ndarray:
        # NumPy is far quicker on arrays that it need not broadcast.
        head = self.network.apply(actor.params, actor.encoder(values[0] if len(values) == 1 else values))
        if not math.isfinite(np.vdot(head, head)):
            raise TrainingError(
                f"Training diverged: the actor's output is not finite at step {step + 1}. Lower learning_rate."
            )
        return head

    def _draw(self, head: np.ndarray, masks: np.ndarray | None) -> Choice:
        head = masked(head, masks)
        latents = self.distribution.draw(head, self.rng)
        if latents.ndim == 1:
            head, latents = head[None], latents[None]
        return Choice(self.distribution.to_unit(latents), latents, head)

    def _given(self, units: np.ndarray, log_mu: float = UNKNOWN_LOG_MU) -> Choice:
        return Choice(units, self.distribution.to_latent(units), None, log_mu)

    def _near(self, guides: np.ndarray, own: Choice | None) -> Choice:
        """Returns the actor's own choice, held near the controller's; during warm-up, the controller's."""
        if self.safe_start is None:
            return self._given(guides)
        if own is None:
            return self._given(guides)._replace(guides=guides)
        units = self.safe_start.limited(own.units, guides, self.discrete, self.rng)
        is_mixed = self.discrete and self.safe_start.departure < FULL_DEPARTURE
        overruled = (units != own.units).any(1) | is_mixed
        latents = np.where(overruled[:, None], self.distribution.to_latent(units), own.latents)
        return Choice(units, latents, own.heads, overruled=overruled, guides=guides)


def uniform_actions(actions: Actions, count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Returns `count` random actions in the learner's form, and the log probability or density that each has."""
    if actions.discrete:
        return Categorical().draw(np.zeros((count, actions.size)), rng), -math.log(actions.size)
    return rng.uniform(-1, 1, (count, actions.size)).astype(np.float32), -actions.size * math.log(2)
