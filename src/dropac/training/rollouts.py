"""Steps environments and adds up their episodes. Training, evaluation and `collect` all step through `Episodes`."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dropac.envs import snapshot
from dropac.envs.stepping import Stepper, Transition, VectorStepper
from dropac.errors import InputError, TrainingError
from dropac.inference.archive import tree_checksum
from dropac.inference.policy import Policy
from dropac.maths.intervals import mean_interval
from dropac.maths.streams import Purpose, stream

LONGEST_EPISODE = 100_000
"""The most steps in an evaluation episode, for an environment that states no longer time limit."""
_LARGEST_REWARD = 1e30
OUTCOMES = {"success_rate": "success", "mean_length": "length", "ended_early_rate": "ended_early"}
"""The figures that stand beside a score, each with the field of an episode whose mean it is."""

Score = dict[str, Any]
"""The result of an evaluation: the fields of an `eval` record."""


class Episode(NamedTuple):
    observed_return: float = 0.0
    clean_return: float = 0.0
    length: int = 0
    ended_early: bool = False
    """Whether it terminated before any time limit."""
    success: bool | None = None
    """What its last info gave as `is_success` or `success`, if either."""


class Episodes:
    """The episodes under way in a stepper's environments. `activity` names their purpose in error messages."""

    def __init__(self, stepper: Stepper, activity: str) -> None:
        self.stepper = stepper
        self.activity = activity
        self.running: list[Episode] = []
        """Each environment's episode so far. Empty while the environments need a reset."""
        self.last_transitions: Sequence[Transition | None] = []

    def begin(self, seed: int, step: int) -> None:
        """Resets every environment. `step` is the number of earlier transitions."""
        self.stepper.reset(seed)
        self._require_finite(self.stepper.values, f"the reset before {self.activity} step {step + 1}")
        self.running = [Episode()] * self.stepper.count

    def step(self, actions: np.ndarray, step: int) -> dict[int, Episode]:
        """Steps every environment, and returns the episodes that ended, by the index of their environment."""
        running = self.running
        # If this step fails part-way, the environments need a reset.
        self.running = []
        try:
            self.last_transitions = self.stepper.step(actions)
        except Exception as error:
            error.add_note(f"This happened in the environment, at {self.activity} step {step + 1}.")
            raise
        ended = {}
        for index, transition in enumerate(self.last_transitions):
            if transition is None:
                continue
            step += 1
            running[index] = self._extended(running[index], transition, step)
            if transition.terminated or transition.truncated:
                ended[index] = _finished(running[index], transition)
                running[index] = Episode()
        if ended or None in self.last_transitions:
            self._require_finite(self.stepper.values, f"the reset after {self.activity} step {step}")
        self.running = running
        return ended

    @property
    def is_first(self) -> list[bool]:
        """Whether each environment shows an episode's first observation."""
        return [episode.length == 0 for episode in self.running]

    def abandon(self) -> None:
        """Drops the episodes under way, so that the next step starts with a reset."""
        self.running = []

    def to_tree(self) -> dict[str, Any] | None:
        """Returns the state of the environments and their episodes, or None if it could not be restored."""
        if not self.running or not all(map(snapshot.can_restore, self.stepper.envs)):
            return None
        tree = {
            "envs": [snapshot.capture(env) for env in self.stepper.envs],
            "observations": self.stepper.observations,
            "resetting": self.stepper.resetting if isinstance(self.stepper, VectorStepper) else None,
            "running": self.running,
            "masks": self.stepper.masks,
        }
        try:
            tree_checksum(tree, "environment")
        except InputError as error:
            warnings.warn(f"{error} A resumed run will start a new episode.", stacklevel=2)
            return None
        return tree

    def restore(self, tree: dict[str, Any] | None) -> bool:
        """Puts the environments back into a saved state. Returns False, and touches nothing, if it cannot."""
        envs = self.stepper.envs
        if tree is None or len(tree["running"]) != self.stepper.count:
            return False
        if not all(map(snapshot.can_restore, envs)) or not all(map(snapshot.fits, envs, tree["envs"])):
            return False
        self.stepper.reset(0)
        for env, state in zip(envs, tree["envs"], strict=True):
            snapshot.restore(env, state)
        self.stepper.show(tree["observations"])
        self.stepper.masks = tree.get("masks")
        if isinstance(self.stepper, VectorStepper):
            self.stepper.resetting = tree["resetting"]
        self.running = [Episode(*episode) for episode in tree["running"]]
        self.stepper.pause()
        return True

    def _extended(self, episode: Episode, transition: Transition, step: int) -> Episode:
        if problem := self.stepper.spaces.observations.first_non_finite(transition.next_values):
            raise _not_finite(f"{self.activity} step {step}", problem)
        if not abs(transition.reward) < _LARGEST_REWARD:
            raise _not_finite(f"{self.activity} step {step}", f"the reward is {transition.reward}")
        observed, clean, length = episode[:3]
        return Episode(observed + transition.observed_reward, clean + transition.clean_reward, length + 1)

    def _require_finite(self, values: np.ndarray, when: str) -> None:
        if problem := self.stepper.spaces.observations.first_non_finite(values):
            raise _not_finite(when, problem)


def play(
    act: Callable[[Episodes], np.ndarray],
    stepper: Stepper,
    count: int,
    seed: int,
    watch: Callable[[Episodes], None] | None = None,
) -> list[Episode]:
    """Plays `count` episodes. `act` gives an action for each environment, and `watch` is called after every step."""
    # Each environment plays its own share. Taking the first episodes to end would favour short ones.
    wanted = [len(range(index, count, stepper.count)) for index in range(stepper.count)]
    longest = _longest_episode(stepper)
    played = []
    steps = 0
    episodes = Episodes(stepper, "evaluation")
    episodes.begin(seed, steps)
    while any(wanted):
        for index, episode in episodes.step(act(episodes), steps).items():
            if wanted[index]:
                wanted[index] -= 1
                played.append(episode)
        steps += stepper.count
        if watch is not None:
            watch(episodes)
        if any(episode.length > longest for episode in episodes.running):
            raise TrainingError(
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
) -> Score:
    """Scores a policy on `count` episodes. Only the fields that start with `observed_` include added noise."""
    stepper.serve(policy.spaces)
    rng = stream(seed, Purpose.PREDICTION) if stochastic else None
    policy = replace(policy, spaces=stepper.spaces)
    by_position = policy.spaces.observations.schema is not None and len(stepper.own_spaces.observations.parts) == 1
    memory = None

    def act(episodes: Episodes) -> np.ndarray:
        nonlocal memory
        values, masks = stepper.values, stepper.masks
        if by_position and episodes.is_first[0]:
            _warn_of_other_order(policy, values[0])
        if policy.history:
            actions, memory = policy.act_from(policy.history.seeing(memory, values, episodes.is_first), rng, masks)
            return actions
        # One observation alone is quicker than a batch of one.
        return (
            policy.act(values, rng, masks) if len(values) > 1 or masks is not None else policy.act(values[0], rng)[None]
        )

    episodes = play(act, stepper, count, seed, watch)
    clean = [episode.clean_return for episode in episodes]
    observed = [episode.observed_return for episode in episodes]
    return {
        "mean": math.fsum(clean) / count,
        "interval": mean_interval(clean),
        "returns": clean,
        "observed_mean": math.fsum(observed) / count,
        "observed_returns": observed,
        "lengths": [episode.length for episode in episodes],
    } | outcomes([episode._asdict() for episode in episodes])


def _warn_of_other_order(policy: Policy, values: np.ndarray) -> None:
    """An array's elements have no names, so only their values can show that a log's columns are in another order."""
    layout, encoder = policy.spaces.observations, policy.encoder
    names = [column.name for column in layout.columns]
    count = len(names)
    if any(layout.categories[:count]) or all(name[-1].isdigit() for name in names):
        return
    is_far = abs(values[:count] - encoder.mean[:count]) * encoder.inverse_spread[:count] > encoder.limit[:count]
    if is_far.any():
        warnings.warn(
            f"The environment's observation is read as {', '.join(names)}, in that order, and its "
            f"{names[is_far.argmax()]} is then far from any value in the log. If its order is another, this score is "
            "wrong: train again, with --obs in the environment's order.",
            stacklevel=1,
        )


def outcomes(episodes: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """Returns the mean length of these episodes' records, and the shares that succeeded and that ended early.

    A figure that no record states is None. An environment may speak of success only when there is one.
    """
    means: dict[str, float | None] = {}
    for name, field in OUTCOMES.items():
        # The records of an older release lack some fields.
        values = [episode[field] for episode in episodes if field in episode]
        stated = [value for value in values if value is not None]
        means[name] = sum(stated) / len(values) if stated else None
    return means


def _finished(episode: Episode, last: Transition) -> Episode:
    success = last.info.get("is_success", last.info.get("success"))
    return episode._replace(ended_early=not last.truncated, success=None if success is None else bool(np.all(success)))


def _longest_episode(stepper: Stepper) -> int:
    env = stepper.envs[0]
    has_limit = hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("_max_episode_steps")
    return max(LONGEST_EPISODE, env.get_wrapper_attr("_max_episode_steps") if has_limit else 0)


def _not_finite(when: str, what: str) -> TrainingError:
    return TrainingError(f"At {when}, {what}. Fix the environment so that it returns finite numbers.")
