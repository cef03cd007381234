"""Acts in environments and writes what happens into the buffer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dropac.data.replay import UNKNOWN_LOG_MU, Replay
from dropac.envs.stepping import Stepper, Transition
from dropac.errors import InputError, TrainingError
from dropac.inference.actions import Actions
from dropac.inference.network import Encoder, Network, forward
from dropac.maths.distributions import Categorical, Distribution
from dropac.maths.streams import Purpose, derived_seed, stream
from dropac.training.episodes import Episode, Episodes


class Actor(NamedTuple):
    """The NumPy copy of the actor that acts during a block."""

    network: Network
    encoder: Encoder


class _Step(NamedTuple):
    """One step of every environment."""

    features: np.ndarray
    latents: np.ndarray
    source: np.ndarray | float
    """The output of the actor that acted or, in warm-up, log μ itself."""
    transitions: Sequence[Transition | None]
    first: list[bool]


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
        self.unwritten: list[_Step] = []

    def step(self, actor: Actor | None, step: int) -> tuple[int, list[Episode]]:
        """Steps every environment, warming up if there is no actor. Gives the rows made and the episodes ended."""
        episodes = self.episodes
        if not episodes.running:
            episodes.begin(derived_seed(self.seed, Purpose.ENVIRONMENT, step), step)
        features, first = episodes.stepper.features, [episode.length == 0 for episode in episodes.running]
        actions, latents, source = self._warm_up() if actor is None else self._explore(actor, features, step)
        ended, transitions = episodes.step(actions, step), episodes.last_transitions
        self.unwritten.append(_Step(features, latents, source, transitions, first))
        return len(transitions) - transitions.count(None), list(ended.values())

    def write(self, replay: Replay) -> None:
        """Puts the steps so far into the buffer. Their densities cost far less together than one at a time."""
        steps, self.unwritten = self.unwritten, []
        densities: Any = iter(())
        if acted := [step for step in steps if not isinstance(step.source, float)]:
            heads, latents = np.array([step.source for step in acted]), np.array([step.latents for step in acted])
            densities = iter(self.distribution.log_prob(heads, latents).tolist())
        for features, latents, source, transitions, first in steps:
            log_mu = [source] * len(first) if isinstance(source, float) else next(densities)
            first_stream = len(replay.capacities) - len(first)
            for i, transition in enumerate(transitions):
                if transition is not None:
                    outcome = (transition.reward, transition.next_features, transition.terminated)
                    replay.add(first_stream + i, features[i], latents[i], log_mu[i], *outcome, first[i])

    def to_tree(self) -> dict[str, Any]:
        return {"rng": self.rng, "begun": bool(self.episodes.running), "episodes": self.episodes.to_tree()}

    def restore(self, tree: dict[str, Any]) -> bool:
        """Whether the environments are now where they were."""
        self.rng = tree["rng"]
        return not tree["begun"] or self.episodes.restore(tree["episodes"])

    def _explore(self, actor: Actor, features: np.ndarray, step: int) -> tuple[Any, ...]:
        actions = self.episodes.stepper.spaces.actions
        # NumPy is far quicker on arrays that it need not broadcast.
        head = forward(actor.network, actor.encoder(features[0] if len(features) == 1 else features))
        if not math.isfinite(np.vdot(head, head)):
            raise TrainingError(
                f"Training diverged: the actor's output is not finite at step {step + 1}. Lower learning_rate."
            )
        latents = self.distribution.draw(head, self.rng).reshape(len(features), -1)
        return actions.from_unit(self.distribution.to_unit(latents)), latents, head.reshape(len(features), -1)

    def _warm_up(self) -> tuple[Any, ...]:
        stepper = self.episodes.stepper
        actions = stepper.spaces.actions
        if self.warmup_policy is None:
            unit, log_mu = uniform_actions(actions, stepper.count, self.rng)
        else:
            unit = np.array([actions.to_unit(self.warmup_policy(seen)) for seen in stepper.observations])
            log_mu = UNKNOWN_LOG_MU
            if unit.ndim != 2:
                raise InputError(f"warmup_policy must return one action, of shape {actions.shape}.")
        return actions.from_unit(unit), self.distribution.to_latent(unit), log_mu
