"""Gathers what the targets are judged on: from a simulator where there is one, and else from the buffer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dropac.data.replay import Replay
from dropac.diagnostics.budget import Budget
from dropac.diagnostics.fitting import behaviour_policy, stored_rows
from dropac.diagnostics.pairs import Pairs
from dropac.diagnostics.reference import Reference, reference
from dropac.diagnostics.rewards import redrawn_noise
from dropac.diagnostics.simulator import Continuations, Simulator
from dropac.diagnostics.variants import Variant
from dropac.envs.snapshot import can_restore
from dropac.envs.source import is_instance, opened, stored_id
from dropac.envs.stepping import PlainStepper, Stepper
from dropac.errors import InputError
from dropac.inference.spaces import Spaces
from dropac.runs.checkpoint import Snapshot
from dropac.runs.folder import Manifest

_MOST_REDRAWN_ROWS = 100_000


class Evidence(NamedTuple):
    pairs: Pairs
    replays: list[Replay]
    """One for each refit, with rewards whose noise is its own."""
    continuations: Continuations | None = None
    reference: Callable[[], Reference] | None = None
    """Not yet computed, because its rollouts take long and other work need not wait for them."""


@contextmanager
def restorable(manifest: Manifest, spaces: Spaces, env: Any) -> Iterator[Stepper | str]:
    """A stepper over the run's task, or the reason that there is none. It resets and steps nothing."""
    if env is None:
        try:
            env = stored_id(manifest.env)
        except InputError:
            unnamed = "The run names no environment" if manifest.env is None else f"{manifest.env} is not imported"
            yield f"{unnamed}. If you have a simulator, name it with --env (in Python, env=)."
            return
    config = manifest.config
    with opened(env, {} if is_instance(env) else config.env_kwargs, config.noise) as stepper:
        if not isinstance(stepper, PlainStepper):
            yield "A vector environment cannot be restored one state at a time. Give a single environment."
        elif not can_restore(stepper.envs[0]):
            yield (
                "The environment's state cannot be restored, so it was left alone. "
                "If it is a simulator, give it checkpoint_state() and restore_checkpoint_state(state)."
            )
        else:
            stepper.serve(spaces)
            yield stepper


def from_simulator(loop: Snapshot, stepper: Stepper, window: int, budget: Budget, rng: np.random.Generator) -> Evidence:
    simulator = Simulator(stepper, loop.learner.distribution, behaviour_policy(loop, budget.model_updates))
    first, *seeds = rng.integers(2**30, size=budget.refits + 1).tolist()
    anchored = set(rng.choice(budget.refit_rows, budget.states, replace=False).tolist())
    _, anchors = simulator.walk(first, budget.refit_rows, anchored)
    pairs = Pairs.at(np.array([anchor.features for anchor in anchors]), loop, rng)
    return Evidence(
        pairs,
        [simulator.walk(seed, budget.refit_rows)[0] for seed in seeds],
        simulator.continuations(anchors, pairs.latents, budget.continuations, window, rng),
        partial(reference, loop, simulator, anchors, pairs.latents, budget.rollout_steps, rng),
    )


def from_buffer(loop: Snapshot, denoiser: Variant, budget: Budget, rng: np.random.Generator) -> Evidence:
    features = loop.learner.layout.unpack(loop.replay.sample(rng, 1, 1, budget.states)[0, 0]).observation
    rows = stored_rows(loop.replay)[-_MOST_REDRAWN_ROWS:]
    return Evidence(Pairs.at(features, loop, rng), list(redrawn_noise(denoiser, rows, budget.refits, rng)))
