"""Where the loop's experience comes from: environments, or a log that is already in the buffer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dropac.data.replay import UNKNOWN_LOG_MU, Replay, Step
from dropac.data.spans import OpenSpan
from dropac.envs import snapshot
from dropac.envs.stepping import Stepper, Transition
from dropac.errors import InputError, TrainingError
from dropac.inference.actions import Actions
from dropac.inference.encoder import Encoder
from dropac.inference.network import Params
from dropac.learner.learner import Learner
from dropac.maths.distributions import Categorical
from dropac.maths.streams import Purpose, derived_seed, stream
from dropac.training.rollouts import Episode, Episodes
from dropac.training.search import RewardSearch

WarmupPolicy = Callable[[Any], Any]
"""Maps one observation to one action."""

_SCORED_LOG_ROWS = 128


class Actor(NamedTuple):
    """The NumPy copy of the actor, which acts while a block of updates runs."""

    params: Params
    encoder: Encoder


class Source(ABC):
    """A source of experience for the training loop."""

    @abstractmethod
    def step(self, actor: Actor | None, step: int) -> tuple[int, list[Episode]]:
        """Moves on from `step`. Returns the number of steps taken, and the episodes that ended.

        `actor` is None during warm-up.
        """

    @abstractmethod
    def write(self, replay: Replay) -> None:
        """Adds to the buffer the rows that it has gathered since the last call."""

    @abstractmethod
    def rows_to_score(self, replay: Replay, new_rows: np.ndarray, block: int) -> np.ndarray:
        """Returns the packed rows on which the reward model's errors are measured before a block."""

    @abstractmethod
    def to_tree(self) -> dict[str, Any] | None:
        """Returns the state that a checkpoint keeps."""


class LogSource(Source):
    """A log. All its rows are in the buffer from the start, so a step only counts one update."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def step(self, actor: Actor | None, step: int) -> tuple[int, list[Episode]]:
        return 1, []

    def write(self, replay: Replay) -> None:
        """A log never grows."""

    def rows_to_score(self, replay: Replay, new_rows: np.ndarray, block: int) -> np.ndarray:
        # Consecutive rows, as an environment would give.
        rng = stream(self.seed, Purpose.MODEL_SAMPLING, block, 1)
        return replay.sample(rng, 1, _SCORED_LOG_ROWS, 1).reshape(_SCORED_LOG_ROWS, -1)

    def to_tree(self) -> None:
        return None


class _Choice(NamedTuple):
    """An action for each environment."""

    actions: np.ndarray
    latents: np.ndarray
    heads: np.ndarray | None = None
    """The actor's outputs, from which log μ is computed later. None if it was not the actor that chose."""
    other_log_mu: float = UNKNOWN_LOG_MU


class _Step(NamedTuple):
    """One step of every environment."""

    values: np.ndarray
    choice: _Choice
    transitions: Sequence[Transition | None]
    is_first: list[bool]


class Collector(Source):
    """Acts in environments. Each one writes to a stream of its own, and these are the buffer's last streams."""

    def __init__(self, stepper: Stepper, learner: Learner, seed: int, warmup_policy: WarmupPolicy | None) -> None:
        self.episodes = Episodes(stepper, "training")
        self.network = learner.actor.network
        self.distribution = learner.distribution
        self.seed = seed
        self.warmup_policy = warmup_policy
        self.rng = stream(seed, Purpose.EXPLORATION)
        self.unwritten: list[_Step] = []
        self.open_spans = [OpenSpan() for _ in range(stepper.count)] if learner.layout.late_rewards else []
        """With late rewards: each environment's steps that wait for their payment."""
        config = learner.config
        self.may_search = config.reward_search and not config.late_rewards and warmup_policy is None
        self.search: RewardSearch | None = None

    def step(self, actor: Actor | None, step: int) -> tuple[int, list[Episode]]:
        episodes = self.episodes
        if not episodes.running:
            episodes.begin(derived_seed(self.seed, Purpose.ENVIRONMENT, step), step)
        values = episodes.stepper.values
        is_first = [episode.length == 0 for episode in episodes.running]
        choice = self._choose(actor, values, step)
        ended = episodes.step(choice.actions, step)
        transitions = episodes.last_transitions
        if self.search is not None:
            self._inform_search(self.search, choice, step)
        self.unwritten.append(_Step(values, choice, transitions, is_first))
        return len(transitions) - transitions.count(None), list(ended.values())

    def write(self, replay: Replay) -> None:
        steps = self.unwritten
        self.unwritten = []
        for (values, choice, transitions, is_first), log_mu in zip(steps, self._log_mus(steps), strict=True):
            first_stream = len(replay.capacities) - len(transitions)
            for i, transition in enumerate(transitions):
                if transition is None:
                    continue
                outcome = (transition.reward, transition.next_values, transition.terminated)
                step = Step(values[i], choice.latents[i], log_mu[i], *outcome, is_first[i])
                for ready in self.open_spans[i].add(step, transition.truncated) if self.open_spans else (step,):
                    replay.add(first_stream + i, ready)

    def rows_to_score(self, replay: Replay, new_rows: np.ndarray, block: int) -> np.ndarray:
        # The model has not trained on these yet, so its errors on them are honest.
        return new_rows

    def to_tree(self) -> dict[str, Any]:
        return {
            "rng": self.rng,
            "begun": bool(self.episodes.running),
            "episodes": self.episodes.to_tree(),
            "normalisers": snapshot.capture_statistics(self.episodes.stepper.envs),
            "open_spans": [span.to_tree() for span in self.open_spans],
            "search": self.search and vars(self.search),
        }

    def restore(self, tree: dict[str, Any]) -> bool:
        """Takes up a saved state. Returns False if episodes that were under way could not be restored."""
        self.rng = tree["rng"]
        self.search = RewardSearch(**tree["search"]) if tree.get("search") else None
        if len(tree.get("open_spans", ())) == len(self.open_spans):
            self.open_spans = [OpenSpan(**span) for span in tree.get("open_spans", ())]
        snapshot.restore_statistics(self.episodes.stepper.envs, tree.get("normalisers", []))
        return not tree["begun"] or self.episodes.restore(tree["episodes"])

    def _choose(self, actor: Actor | None, values: np.ndarray, step: int) -> _Choice:
        # Only an untrained actor needs the search, and only such a run warms up at its first step.
        if step == 0 and actor is None and self.may_search:
            self.search = RewardSearch()
        if self.search is not None and self.search.has_turn(step, warming_up=actor is None):
            fresh, _ = uniform_actions(self.episodes.stepper.spaces.actions, len(values), self.rng)
            return self._choice_of(self.search.hold(fresh, self.rng), UNKNOWN_LOG_MU)
        return self._warm_up() if actor is None else self._explore(actor, values, step)

    def _inform_search(self, search: RewardSearch, choice: _Choice, step: int) -> None:
        discrete = self.episodes.stepper.spaces.actions.discrete
        for unit, transition in zip(
            self.distribution.to_unit(choice.latents), self.episodes.last_transitions, strict=True
        ):
            if transition is not None:
                search.observe(unit[:0] if discrete else unit, transition.reward, transition.terminated)
        if search.is_over(step):
            self.search = None

    def _explore(self, actor: Actor, values: np.ndarray, step: int) -> _Choice:
        count = len(values)
        # NumPy is far quicker on arrays that it need not broadcast.
        head = self.network.apply(actor.params, actor.encoder(values[0] if count == 1 else values))
        if not math.isfinite(np.vdot(head, head)):
            raise TrainingError(
                f"Training diverged: the actor's output is not finite at step {step + 1}. Lower learning_rate."
            )
        latents = self.distribution.draw(head, self.rng).reshape(count, -1)
        actions = self.episodes.stepper.spaces.actions.from_unit(self.distribution.to_unit(latents))
        return _Choice(actions, latents, head.reshape(count, -1))

    def _warm_up(self) -> _Choice:
        stepper = self.episodes.stepper
        actions = stepper.spaces.actions
        if self.warmup_policy is None:
            unit, log_mu = uniform_actions(actions, stepper.count, self.rng)
        else:
            unit = np.array([actions.to_unit(self.warmup_policy(seen)) for seen in stepper.observations])
            log_mu = UNKNOWN_LOG_MU
            if unit.ndim != 2:
                raise InputError(f"warmup_policy must return one action, of shape {actions.shape}.")
        return self._choice_of(unit, log_mu)

    def _choice_of(self, unit: np.ndarray, log_mu: float) -> _Choice:
        actions = self.episodes.stepper.spaces.actions.from_unit(unit)
        return _Choice(actions, self.distribution.to_latent(unit), None, log_mu)

    def _log_mus(self, steps: list[_Step]) -> Iterator[list[float]]:
        """Yields log μ of each step's actions. They cost far less together than one step at a time."""
        densities: Iterator[list[float]] = iter(())
        if chosen := [step.choice for step in steps if step.choice.heads is not None]:
            heads = np.array([choice.heads for choice in chosen])
            latents = np.array([choice.latents for choice in chosen])
            densities = iter(self.distribution.log_prob(heads, latents).tolist())
        for step in steps:
            yield [step.choice.other_log_mu] * len(step.is_first) if step.choice.heads is None else next(densities)


def uniform_actions(actions: Actions, count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Returns `count` random actions in the learner's form, and the log probability or density that each has."""
    if actions.discrete:
        return Categorical().draw(np.zeros((count, actions.size)), rng), -math.log(actions.size)
    return rng.uniform(-1, 1, (count, actions.size)).astype(np.float32), -actions.size * math.log(2)
