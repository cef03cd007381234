"""An environment that can be put back into a state, and then go on with fresh randomness."""

import copy
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from dropac.data.replay import Replay, RowLayout
from dropac.envs import snapshot
from dropac.envs.exact import ExactEnv
from dropac.envs.noise import AutocorrelatedNoise
from dropac.envs.stepping import Stepper, Transition
from dropac.inference.network import forward
from dropac.maths.distributions import Distribution
from dropac.training.sources import Actor, Collector

_LONG_AGO = -(10**9)


class Anchor(NamedTuple):
    """A state to come back to."""

    snapshot: dict[str, Any]
    observation: Any
    features: np.ndarray


class Continuations(NamedTuple):
    rows: np.ndarray
    """[window, states, actions, draws, width]. Rows after an episode's end are blank."""
    clean_reward: np.ndarray
    """[states, actions, draws], of the first step."""

    def by_draw(self, values: np.ndarray) -> np.ndarray:
        """One value for each window, as [draws, states, actions]."""
        return np.moveaxis(values.reshape(self.clean_reward.shape), -1, 0).astype(float)


class Simulator:
    def __init__(self, stepper: Stepper, distribution: Distribution, behaviour: Actor) -> None:
        self.stepper, self.distribution, self.behaviour = stepper, distribution, behaviour
        self.env, self.layout = stepper.envs[0], RowLayout.of(stepper.spaces)

    def walk(self, seed: int, steps: int, anchored: Collection[int] = ()) -> tuple[Replay, list[Anchor]]:
        """New rows of the behaviour policy, and the state after each of the `anchored` steps."""
        collector, replay = Collector(self.stepper, self.distribution, seed, None), Replay(self.layout, [steps])
        anchors = []
        for step in range(steps):
            collector.step(self.behaviour, step)
            if step in anchored:
                here = Anchor(snapshot.capture(self.env), self.stepper.observations[0], self.stepper.features[0])
                anchors.append(copy.deepcopy(here))
        collector.write(replay)
        return replay, anchors

    def place(self, anchor: Anchor, rng: np.random.Generator) -> None:
        state = copy.deepcopy(anchor.snapshot)
        _reseed(state, rng)
        snapshot.restore(self.env, state)
        for layer in layers(self.env):
            # The critic bootstraps through a time limit, so what it estimates has none.
            if isinstance(layer, TimeLimit):
                layer._elapsed_steps = _LONG_AGO  # type: ignore[assignment]
            elif isinstance(layer, ExactEnv):
                layer.elapsed = _LONG_AGO
            # The noise's memory is no part of the task's state.
            elif isinstance(layer, AutocorrelatedNoise):
                layer.current = rng.normal()

    def step(self, unit: np.ndarray) -> Transition:
        (transition,) = self.stepper.step(self.stepper.spaces.actions.from_unit(unit[None]))
        assert transition is not None
        return transition

    def continuations(
        self, anchors: list[Anchor], latents: np.ndarray, draws: int, window: int, rng: np.random.Generator
    ) -> Continuations:
        """Windows that start with the given actions, [states, actions, size], and go on as the buffer would."""
        clean = np.zeros((*latents.shape[:2], draws))
        replay = Replay(self.layout, [window] * clean.size)
        for stream, (state, action, draw) in enumerate(np.ndindex(clean.shape)):
            self.place(anchors[state], rng)
            features = anchors[state].features
            for step in range(window):
                head = forward(self.behaviour.network, self.behaviour.encoder(features))
                latent = self.distribution.draw(head, rng) if step else latents[state, action]
                outcome, log_mu = self.step(self.distribution.to_unit(latent)), self.distribution.log_prob(head, latent)
                result = (outcome.reward, outcome.next_features, outcome.terminated)
                replay.add(stream, features, latent, log_mu, *result, step == 0)
                if step == 0:
                    clean[state, action, draw] = outcome.clean_reward
                if outcome.terminated or outcome.truncated:
                    break
                features = outcome.next_features
        return Continuations(np.moveaxis(replay.rows.reshape(*clean.shape, window, -1), -2, 0), clean)


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """The wrappers from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def _reseed(node: Any, rng: np.random.Generator) -> None:
    """A saved generator would give every continuation the same future."""
    if isinstance(node, np.random.Generator):
        node.bit_generator.state = type(node.bit_generator)(rng.integers(2**62)).state
    elif isinstance(node, dict) and node.get("bit_generator") == "PCG64":
        node.update(np.random.PCG64(rng.integers(2**62)).state)
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            _reseed(child, rng)
