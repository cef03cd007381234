"""Acts in environments and writes what happens into the buffer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dropac.data.replay import Replay
from dropac.data.rows import UNKNOWN_LOG_MU
from dropac.envs.stepping import Stepper
from dropac.errors import InputError, TrainingError
from dropac.inference.actions import Actions
from dropac.inference.network import Network, Normaliser, forward
from dropac.maths.distributions import Categorical, Distribution
from dropac.maths.streams import Purpose, derived_seed, stream
from dropac.training.episodes import Episode, Episodes


class Actor(NamedTuple):
    """The NumPy copy of the actor that acts during a block."""

    network: Network
    normaliser: Normaliser


def uniform_actions(actions: Actions, count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Random actions in the learner's form, and the log probability or unit-box density of each."""
    if actions.discrete:
        return Categorical().draw(np.zeros((count, actions.size)), rng), -math.log(actions.size)
    return rng.uniform(-1, 1, (count, actions.size)).astype(np.float32), -actions.size * math.log(2)


class Collector:
    def __init__(
        self,
        stepper: Stepper,
        distribution: Distribution,
        seed: int,
        warmup_policy: Callable[[Any], Any] | None,
    ) -> None:
        self.episodes = Episodes(stepper, "training")
        self.distribution, self.seed, self.warmup_policy = distribution, seed, warmup_policy
        self.rng = stream(seed, Purpose.EXPLORATION)

    def step(self, actor: Actor | None, replay: Replay, step: int) -> tuple[int, list[Episode]]:
        """Steps every environment, warming up if there is no actor. Gives the rows added and the episodes ended."""
        episodes, stepper = self.episodes, self.episodes.stepper
        if not episodes.running:
            episodes.begin(derived_seed(self.seed, Purpose.ENVIRONMENT, step), step)
        features, first = stepper.features, [episode.length == 0 for episode in episodes.running]
        actions, latents, log_mu = self._warm_up() if actor is None else self._explore(actor, features, step)
        ended, added = episodes.step(actions, step), 0
        first_stream = len(replay.capacities) - stepper.count
        for i, transition in enumerate(episodes.last_transitions):
            if transition is not None:
                outcome = (transition.reward, transition.next_features, transition.terminated)
                replay.add(first_stream + i, features[i], latents[i], log_mu[i], *outcome, first[i])
                added += 1
        return added, list(ended.values())

    def to_tree(self) -> dict[str, Any]:
        return {"rng": self.rng, "begun": bool(self.episodes.running), "episodes": self.episodes.to_tree()}

    def restore(self, tree: dict[str, Any]) -> bool:
        """Whether the environments are now where they were."""
        self.rng = tree["rng"]
        return not tree["begun"] or self.episodes.restore(tree["episodes"])

    def _explore(self, actor: Actor, features: np.ndarray, step: int) -> tuple[np.ndarray, ...]:
        actions = self.episodes.stepper.spaces.actions
        head = forward(actor.network, actor.normaliser(features))
        if not math.isfinite(head.sum()):
            raise TrainingError(
                f"Training diverged: the actor's output is not finite at step {step + 1}. Lower learning_rate."
            )
        latents = self.distribution.draw(head, self.rng)
        return actions.from_unit(self.distribution.to_unit(latents)), latents, self.distribution.log_prob(head, latents)

    def _warm_up(self) -> tuple[np.ndarray, ...]:
        stepper = self.episodes.stepper
        actions = stepper.spaces.actions
        if self.warmup_policy is None:
            unit, log_mu = uniform_actions(actions, stepper.count, self.rng)
        else:
            unit = np.array([actions.to_unit(self.warmup_policy(seen)) for seen in stepper.observations])
            log_mu = UNKNOWN_LOG_MU
            if unit.ndim != 2:
                raise InputError(f"warmup_policy must return one action, of shape {actions.shape}.")
        return actions.from_unit(unit), self.distribution.to_latent(unit), np.full(stepper.count, log_mu)
