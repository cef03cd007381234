"""Scoring a policy by running it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dropac.envs.stepping import Stepper
from dropac.errors import TrainingError
from dropac.inference.policy import Policy
from dropac.maths.intervals import mean_interval
from dropac.maths.streams import Purpose, stream
from dropac.training.episodes import Episode, Episodes

LONGEST_EPISODE = 100_000
"""For an environment that states no time limit."""


class EndlessEpisodeError(TrainingError):
    pass


def play(
    act: Callable[[np.ndarray], np.ndarray],
    stepper: Stepper,
    count: int,
    seed: int,
    watch: Callable[[Episodes], None] | None = None,
) -> list[Episode]:
    """Plays `count` episodes. `act` maps features to actions, and `watch` is called after every step."""
    # Taking the first episodes to end from several environments would favour short ones.
    wanted = [len(range(index, count, stepper.count)) for index in range(stepper.count)]
    longest = _longest_episode(stepper)
    episodes, played, steps = Episodes(stepper, "evaluation"), [], 0
    episodes.begin(seed, steps)
    while any(wanted):
        for index, episode in episodes.step(act(stepper.features), steps).items():
            if wanted[index]:
                wanted[index] -= 1
                played.append(episode)
        steps += stepper.count
        if watch is not None:
            watch(episodes)
        if any(episode.length > longest for episode in episodes.running):
            raise EndlessEpisodeError(
                f"An evaluation episode had not ended after {longest:,} steps. Give the environment a time "
                "limit, or cut evaluation episodes with --eval-time-limit N (in Python, eval_time_limit=)."
            )
    return played


def evaluate(
    policy: Policy,
    stepper: Stepper,
    count: int,
    seed: int,
    stochastic: bool = False,
    watch: Callable[[Episodes], None] | None = None,
) -> dict[str, Any]:
    """`mean`, `interval` and `returns` are clean; the `observed_` ones include any added noise."""
    stepper.serve(policy.spaces)
    rng = stream(seed, Purpose.PREDICTION) if stochastic else None
    policy = replace(policy, spaces=stepper.spaces)

    def act(features: np.ndarray) -> np.ndarray:
        # One observation alone is quicker than a batch of one.
        return policy.act(features, rng) if len(features) > 1 else policy.act(features[0], rng)[None]

    episodes = play(act, stepper, count, seed, watch)
    observed, clean, lengths = map(list, zip(*episodes, strict=True))
    return {
        "mean": math.fsum(clean) / count,
        "interval": mean_interval(clean),
        "returns": clean,
        "observed_mean": math.fsum(observed) / count,
        "observed_returns": observed,
        "lengths": lengths,
    }


def _longest_episode(stepper: Stepper) -> int:
    env = stepper.envs[0]
    limited = hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("_max_episode_steps")
    return max(LONGEST_EPISODE, env.get_wrapper_attr("_max_episode_steps") if limited else 0)
