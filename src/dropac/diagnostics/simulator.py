"""An environment that can be put back into a state, and then continue with fresh randomness."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit

from dropac.data.replay import Replay, Step
from dropac.envs import snapshot
from dropac.envs.exact import ExactEnv
from dropac.envs.noise import AutocorrelatedNoise
from dropac.envs.source import EnvSource, is_instance, opened, stored_id
from dropac.envs.stepping import Observation, PlainStepper, Stepper, Transition
from dropac.envs.wrappers import frozen_statistics, layers
from dropac.errors import InputError
from dropac.inference.spaces import Spaces
from dropac.learner.learner import Learner
from dropac.runs.folder import Manifest
from dropac.training.exploration import Actor
from dropac.training.rollouts import Episode, Episodes
from dropac.training.sources import Collector

_FAR_FROM_THE_LIMIT = -(10**9)


class SavedState(NamedTuple):
    """A state of the environment to come back to."""

    snapshot: snapshot.State
    observation: Observation
    values: np.ndarray
    """The observation as the buffer stores it."""


class Continuations(NamedTuple):
    """Windows that were drawn again and again from the same state-action pairs."""

    rows: np.ndarray
    """[window, states, actions, draws, width]. Rows after an episode's end are blank."""
    clean_reward: np.ndarray
    """[states, actions, draws], of the first step."""

    def by_draw(self, values: np.ndarray) -> np.ndarray:
        """Arranges one value for each window as [draws, states, actions]."""
        return np.moveaxis(values.reshape(self.clean_reward.shape), -1, 0).astype(float)


@contextmanager
def open_restorable(manifest: Manifest, spaces: Spaces, env: EnvSource | None) -> Iterator[Stepper | str]:
    """Yields a stepper over the run's task, or the reason why there is none. It neither resets nor steps it."""
    if env is None:
        try:
            env = stored_id(manifest.env)
        except InputError:
            problem = "The run names no environment" if manifest.env is None else f"{manifest.env} is not imported"
            yield f"{problem}. If you have a simulator, name it with --env (in Python, env=)."
            return
    config = manifest.config
    with opened(env, {} if is_instance(env) else config.env_kwargs, config.noise) as stepper:
        if not isinstance(stepper, PlainStepper):
            yield "A vector environment cannot be restored one state at a time. Give a single environment."
        elif not snapshot.can_restore(stepper.envs[0]):
            yield (
                "The environment's state cannot be restored, so it was not used. "
                "If it is a simulator, give it checkpoint_state() and restore_checkpoint_state(state)."
            )
        else:
            stepper.serve(spaces)
            with frozen_statistics(stepper.envs[0], training_env=None):
                yield stepper


class Simulator:
    """One restorable environment, and the `behaviour` policy that acts in it as the buffer's policies did."""

    def __init__(self, stepper: Stepper, learner: Learner, behaviour: Actor) -> None:
        self.stepper = stepper
        self.env = stepper.envs[0]
        self._learner = learner
        self._behaviour = behaviour
        self._episodes = Episodes(stepper, "diagnosis")

    def collect(self, seed: int, steps: int, save_after: Collection[int] = ()) -> tuple[Replay, list[SavedState]]:
        """Returns new rows of the behaviour policy, and the state after each of the steps in `save_after`."""
        collector = Collector(self.stepper, self._learner, seed, None)
        states = []
        for step in range(steps):
            collector.step(self._behaviour, step)
            if step in save_after:
                here = SavedState(snapshot.capture(self.env), self.stepper.observations[0], self.stepper.values[0])
                states.append(copy.deepcopy(here))
        replay = Replay(self._learner.layout, [steps])
        collector.write(replay)
        return replay, states

    def restore(self, state: SavedState, rng: np.random.Generator) -> None:
        """Puts the environment into `state`, with a random future from `rng` and no time limit."""
        saved = copy.deepcopy(state.snapshot)
        _reseed(saved, rng)
        snapshot.restore(self.env, saved)
        self._episodes.running = [Episode()]
        for layer in layers(self.env):
            # The critic bootstraps through a time limit, so the value that it estimates has none.
            if isinstance(layer, TimeLimit):
                layer._elapsed_steps = _FAR_FROM_THE_LIMIT  # type: ignore[assignment]
            elif isinstance(layer, ExactEnv):
                layer.elapsed = _FAR_FROM_THE_LIMIT
            # The noise's memory is not part of the task's state.
            elif isinstance(layer, AutocorrelatedNoise):
                layer.current = rng.normal()

    def step(self, action: np.ndarray) -> Transition:
        """Takes one action, which is in the unit box or one-hot."""
        self._episodes.step(self.stepper.spaces.actions.from_unit(action[None]), self._episodes.running[0].length)
        (transition,) = self._episodes.last_transitions
        assert transition is not None
        return transition

    def continuations(
        self, states: list[SavedState], latents: np.ndarray, draws: int, window: int, rng: np.random.Generator
    ) -> Continuations:
        """Returns `draws` windows for each of the first actions in `latents`, which is [states, actions, size]."""
        clean_reward = np.zeros((*latents.shape[:2], draws))
        replay = Replay(self._learner.layout, [window] * clean_reward.size)
        for stream, (state, action, draw) in enumerate(np.ndindex(clean_reward.shape)):
            transitions = self._add_window(replay, stream, states[state], latents[state, action], rng)
            clean_reward[state, action, draw] = transitions[0].clean_reward
        return Continuations(np.moveaxis(replay.rows.reshape(*clean_reward.shape, window, -1), -2, 0), clean_reward)

    def _add_window(
        self, replay: Replay, stream: int, start: SavedState, first_latent: np.ndarray, rng: np.random.Generator
    ) -> list[Transition]:
        """Fills one stream of `replay`. The behaviour policy chooses every action after the first."""
        distribution = self._learner.distribution
        params, encoder = self._behaviour
        self.restore(start, rng)
        values = start.values
        transitions, steps = [], []
        for step in range(replay.capacities[stream]):
            head = self._learner.actor.network.apply(params, encoder(values))
            latent = distribution.draw(head, rng) if step else first_latent
            transition = self.step(distribution.to_unit(latent))
            transitions.append(transition)
            outcome = (transition.reward, transition.next_values, transition.terminated)
            steps.append(Step(values, latent, distribution.log_prob(head, latent), *outcome, first=step == 0))
            if transition.terminated or transition.truncated:
                break
            values = transition.next_values
        replay.extend({stream: steps})
        return transitions


def _reseed(node: object, rng: np.random.Generator) -> None:
    """Reseeds every generator in a saved state, which would otherwise give each continuation the same future."""
    if isinstance(node, np.random.Generator):
        node.bit_generator.state = type(node.bit_generator)(rng.integers(2**62)).state
    elif isinstance(node, dict) and node.get("bit_generator") == "PCG64":
        node.update(np.random.PCG64(rng.integers(2**62)).state)
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            _reseed(child, rng)
