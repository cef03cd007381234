"""The training loop: it takes steps from a source of experience, and starts the updates that fall due.

Updates run in blocks, in the background. The step at which a block starts depends on the count of steps alone.
The block sees only earlier rows, and until the next block starts, the actor from before it acts. So stopping,
saving or evaluating a run does not change it, and learn(a) followed by learn(b) equals learn(a + b).
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optax

from dropac.data.replay import Replay
from dropac.errors import TrainingError
from dropac.inference.network import Params, as_params
from dropac.inference.policy import Policy
from dropac.inference.spaces import Spaces
from dropac.learner.denoising import NEIGHBOUR_ROWS, follows_an_input, noise_between_neighbours, rows_to_correlate
from dropac.learner.engine import Engine, LocalEngine, block_updates
from dropac.learner.learner import Learner
from dropac.learner.state import Batch, LearnerState, state_from_tree, state_to_tree
from dropac.training.advice import about_outliers, about_settings
from dropac.training.exploration import Actor
from dropac.training.rollouts import Score
from dropac.training.sources import Collector, LogSource, Source
from dropac.training.statistics import Statistics

Record = dict[str, Any]
"""One line of `metrics.jsonl`. Every record has a `step`, and a `kind`: episode, train or eval."""
EngineMaker = Callable[[Learner], Engine]
Scorer = Callable[[Policy], Score | None]

_DIVERGED = 1e4
"""Q has diverged at this multiple of the largest value that the rewards so far allow."""
_ROWS_TO_STACK = 50_000
_NEIGHBOURS_EVERY = 32
_WRITE_EVERY = 64
"""The most calls of `advance` whose rows wait outside the buffer."""


class Pace(NamedTuple):
    """When updates fall due: `first_update` of them at `first_step`, and `rate` more with each later step."""

    first_step: int = 0
    first_update: float = 0
    rate: float = 1

    def updates_at(self, step: float) -> float:
        return self.first_update + (step - self.first_step) * self.rate

    def step_of(self, updates: int) -> int:
        return self.first_step + math.ceil((updates - self.first_update) / self.rate)


@dataclass
class LoopState:
    """Where a run stands. With the policy, the buffer and the source's state, it is all that a checkpoint needs."""

    actor: Actor
    reward_model: Params | None
    """The actor and the reward model from before the newest block, which are used until the next one starts."""
    observed_rows: list[int]
    """How many rows of each of the buffer's streams the running statistics include."""
    steps: int = 0
    blocks: int = 0
    pace: Pace = field(default_factory=Pace)
    warmup_until: int = 0
    """Before this step, actions are random or come from the user's warm-up policy."""
    env_streams: int = 0
    """How many of the buffer's streams, its last ones, are written by environments."""
    evaluations: int = 0
    metric_sums: dict[str, float] = field(default_factory=dict)
    """The sums of the blocks' metrics since the last `train` record, with the number of `blocks`."""
    recent_return_sum: float = 0.0
    recent_episodes: int = 0
    """The training episodes since the last evaluation, and the sum of their observed returns."""

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "LoopState":
        typed: dict[str, Any] = {
            "actor": Actor.from_tree(tree["actor"]),
            "reward_model": tree["reward_model"] and as_params(tree["reward_model"]),
            "pace": Pace(*tree["pace"]),
        }
        return cls(**tree | typed)


class Loop:
    """Trains a learner on the rows in `replay` and, after `collect_with`, on those that environments add."""

    def __init__(
        self, learner: Learner, spaces: Spaces, replay: Replay, env_id: str | None, engine: EngineMaker = LocalEngine
    ) -> None:
        self.learner = learner
        self.config = learner.config
        self.spaces = spaces
        self.replay = replay
        self.env_id = env_id
        self.source: Source = LogSource(self.config.seed)
        self.seen: list[Any] = []
        """Fingerprints of the logged episodes that the policy has trained on."""
        self.engine = engine(learner)
        self._make_engine = engine
        self.block_updates = block_updates(self.config)
        self.statistics = Statistics(self.config, spaces)
        self.stats = self.statistics.current()
        self.state = LoopState(*self._acting_networks(self.engine.state()), observed_rows=list(replay.added))
        self.mid_update = False
        """True only while blocks are started or awaited. After an exception there, the state must not be saved."""
        self._finished = self.engine.state()
        """At least the acting networks, as of the newest block that has finished."""
        self._unfinished_blocks = 0
        self._unwritten_steps = 0
        self._divergence: TrainingError | None = None
        self._policy: Policy | None = None
        self._was_masked = False

    def start_from_random(self) -> None:
        """Starts with a warm-up, because the untrained actor explores poorly."""
        self.state.warmup_until = self.config.learning_starts

    def start_from_log(self, fingerprints: Any) -> None:
        """Takes the running statistics from the log in the buffer, whose episodes have these fingerprints."""
        self.remember(fingerprints)
        layout, count = self.learner.layout, len(self.replay.rows)
        if layout.history:
            for places in np.array_split(np.arange(count), math.ceil(count / _ROWS_TO_STACK)):
                self.statistics.observe(layout.sampled.unpack(self._rows_at(places)))
        else:
            self.statistics.observe(layout.unpack(self.replay.rows))
        self.stats = self.statistics.current()

    def remember(self, fingerprints: Any) -> None:
        """Notes logged episodes that the policy has been trained or chosen on."""
        self.seen = [*self.seen, fingerprints]
        self._policy = None

    def start_from_policy(self, policy: Policy) -> None:
        """Takes over a saved policy's networks, optimisers and statistics. Its actor acts from the start."""
        self._finished = state_from_tree(self.engine.state(), policy.training["learner"])
        self.engine.set_state(self._finished)
        self.statistics.restore(policy.training["statistics"])
        self.stats = self.statistics.current()
        self.seen = policy.seen
        self._was_masked = policy.masked
        self.state.actor, self.state.reward_model = self._acting_networks(self._finished)

    def act_as(self, clone: Params) -> None:
        """Replaces the actor with a log's clone."""
        self._finish_blocks()
        self._finished = self.learner.actor.acting_as(self.engine.state(), clone)
        self.engine.set_state(self._finished)
        self.state.actor, self.state.reward_model = self._acting_networks(self._finished)
        self._policy = None

    def collect_with(self, collector: Collector, env_id: str | None) -> None:
        """Learns from these environments from now on. The buffer keeps the rows that it has."""
        state = self.state
        self._write_rows()
        if not state.env_streams:
            updates = state.pace.updates_at(state.steps)
            # After updates on a log, the buffer already has enough rows to learn from.
            first_step = state.steps + (0 if updates else self.config.learning_starts)
            state.pace = Pace(first_step, updates, self.config.updates_per_step)
        count = collector.episodes.stepper.count
        if count != state.env_streams:
            self._add_streams(count)
        self.source = collector
        self._write_rows()
        self.env_id = env_id
        self._policy = None

    def replace_replay(self, replay: Replay) -> None:
        """Learns from these rows in place of the buffer's. They count towards `learning_starts`."""
        state = self.state
        self._write_rows()
        self.replay = replay
        # Statistics that came with a saved policy already include the rows that were saved beside it.
        state.observed_rows = list(replay.added) if self.statistics.rewards.total else [0] * len(replay.added)
        if not isinstance(self.source, Collector):
            return
        self.source.episodes.abandon()
        if replay.capacities[-state.env_streams :] != self._ring_capacities(state.env_streams):
            self._add_streams(state.env_streams)
        enough_at = state.steps + max(self.config.learning_starts - int(replay.sizes.sum()), 0)
        state.pace = state.pace._replace(first_step=min(state.pace.first_step, enough_at))
        state.warmup_until = min(state.warmup_until, enough_at)

    def set_schedule(self, schedule: optax.Schedule) -> None:
        """Takes the learning rate from this function of the update count from now on. The update is compiled again."""
        self._finish_blocks()
        learner_state = self.engine.state()
        self.learner = replace(self.learner, schedule=schedule)
        self.engine = self._make_engine(self.learner)
        self.engine.set_state(learner_state)

    def advance(self) -> list[Record]:
        """Takes one step of the source, starts the blocks that are then due, and returns the new records."""
        state = self.state
        before = state.steps
        records = self._step_source()
        if not self.source.may_pause:
            return records
        while (state.blocks + 1) * self.block_updates <= state.pace.updates_at(state.steps) and self._has_rows():
            self._start_block()
        if self.config.update_between_episodes:
            self._finish_blocks()
            state.actor, state.reward_model = self._acting_networks(self._finished)
            before = state.steps - sum(record["length"] for record in records)
        if state.blocks and state.steps // self.config.log_every > before // self.config.log_every:
            records.append(self._train_record())
        return records

    @property
    def warming_up(self) -> bool:
        return self.state.steps < self.state.warmup_until

    @property
    def evaluation_due(self) -> bool:
        every = self.config.eval_every
        return every > 0 and self.state.steps // every > self.state.evaluations and self.source.may_pause

    def evaluate(self, scorer: Scorer | None) -> list[Record]:
        """Makes the evaluation that is due, and returns its record if there was anything to score."""
        state = self.state
        score = self.score(scorer)
        state.evaluations = state.steps // self.config.eval_every
        state.recent_return_sum = 0.0
        state.recent_episodes = 0
        return [] if score is None else [{"kind": "eval", "step": state.steps} | score]

    def score(self, scorer: Scorer | None) -> Score | None:
        """Scores the current policy. With no scorer, the training episodes since the last evaluation stand in."""
        if scorer is not None:
            return scorer(self.policy())
        count = self.state.recent_episodes
        return {"observed_mean": self.state.recent_return_sum / count} if count else None

    def policy(self) -> Policy:
        """Returns the policy after every update started so far. The buffer then holds every step taken."""
        if self._policy is None:
            self._write_rows()
            self._finish_blocks()
            learner_state = self.engine.state()
            self._policy = Policy(
                config=self.config,
                spaces=self.spaces,
                encoder=self.stats.encoder,
                actor=self.learner.actor.saved_params(learner_state),
                critics=learner_state.critics.params,
                reward_scale=float(self.stats.reward_scale),
                value_offset=float(self.stats.value_offset),
                value_stretch=float(self.stats.value_stretch),
                masked=self._was_masked or self.replay.closed is not None,
                steps=self.state.steps,
                env_id=self.env_id,
                seen=self.seen,
                training={"learner": state_to_tree(learner_state), "statistics": self.statistics.to_tree()},
            )
        return self._policy

    def updates(self) -> int:
        """Returns the number of critic updates, in this run and in any that its policy was loaded from."""
        self._finish_blocks()
        return int(self.engine.state().critics.updates)

    def denoising(self) -> dict[str, float | None]:
        """Returns `eta`, and the share of the reward's variance that is `unexplained` by the reward model."""
        if self.state.reward_model is None:
            return {"eta": 1.0, "unexplained": None}
        return {"eta": float(self.stats.eta), "unexplained": self.statistics.unexplained()}

    def to_tree(self) -> dict[str, Any]:
        return {"policy": self.policy().to_tree(), "state": vars(self.state), "replay": self.replay.to_tree()}

    def _step_source(self) -> list[Record]:
        state = self.state
        taken, episodes = self.source.step(None if self.warming_up else state.actor, state.steps)
        state.steps += taken
        self._policy = None
        self._unwritten_steps += 1
        if self._unwritten_steps >= _WRITE_EVERY:
            self._write_rows()
        if not episodes:
            return []
        for episode in episodes:
            state.recent_return_sum += episode.observed_return
            state.recent_episodes += 1
        return [{"kind": "episode", "step": state.steps} | episode._asdict() for episode in episodes]

    def _write_rows(self) -> None:
        self.source.write(self.replay)
        self._unwritten_steps = 0

    def _has_rows(self) -> bool:
        """With late rewards, the buffer stays empty until the first payment."""
        self._write_rows()
        return any(self.replay.added)

    def _ring_capacities(self, count: int) -> list[int]:
        return [max(self.config.buffer_size // count, 1)] * count

    def _add_streams(self, count: int) -> None:
        self.replay = self.replay.with_streams(self._ring_capacities(count))
        self.state.observed_rows += [0] * count
        self.state.env_streams = count

    def _start_block(self) -> None:
        state = self.state
        self.mid_update = True
        if state.blocks == 0:
            _warn(about_settings(self.learner, self.replay))
        self._observe_new_rows()
        if state.blocks == 0 and self.config.effort_penalty and state.warmup_until and self.source.departure is None:
            warm_up = self.learner.encode(self._rows_at(self.replay.newest(state.steps)), self.statistics.current())
            self.statistics.judge_effort(warm_up.action, warm_up.raw.reward)
        stats = self.statistics.current()._replace(departure=np.float32(self.source.departure or 0))
        self.engine.start(stats, self.replay, state.blocks)
        self._unfinished_blocks += 1
        self._finish_blocks(leaving=1)
        state.actor, state.reward_model = self._acting_networks(self._finished)
        self.stats = stats
        state.blocks += 1

    def _rows_at(self, places: np.ndarray) -> np.ndarray:
        return self.learner.gather(self.replay, places)[0]

    def _newest(self, count: int) -> Batch:
        return self.learner.encode(self._rows_at(self.replay.newest(count)), self.stats)

    def _observe_new_rows(self) -> None:
        """Measures the reward model's errors, and then adds the new rows to the running statistics."""
        state = self.state
        observed_before = state.observed_rows
        new_rows = self.replay.positions_since(observed_before)
        state.observed_rows = list(self.replay.added)
        # The acting copy of the reward model is untrained until two blocks have started.
        if state.reward_model is not None and state.blocks > 1 and not self.config.late_rewards:
            self._score_reward_model(state.reward_model, self.source.rows_to_score(self.replay, new_rows, state.blocks))
        if not len(new_rows):
            return
        readings, reward = self.statistics.observe(self.learner.layout.sampled.unpack(self._rows_at(new_rows)))
        _warn(about_outliers(readings, reward, self.spaces.observations, partial(self._place, since=observed_before)))

    def _score_reward_model(self, reward_model: Params, rows: np.ndarray) -> None:
        if len(rows):
            batch = self.learner.encode(self._rows_at(rows), self.stats)
            self.statistics.score(batch.raw.reward, self.learner.reward_model.predict(reward_model, batch, self.stats))
        if not self.statistics.model_has_signal and self.state.blocks % _NEIGHBOURS_EVERY == 2:
            recent = self._newest(rows_to_correlate(2 * self.learner.layout.features + self.learner.layout.actions))
            inputs = np.hstack([recent.observation, recent.action, recent.next_observation])
            self.statistics.model_has_signal = follows_an_input(inputs, recent.raw.reward)
        may_denoise = self.stats.eta < 1 or math.isfinite(self.statistics.most_noise)
        if may_denoise and self.config.eta is None and self.state.blocks % _NEIGHBOURS_EVERY == 0:
            recent = self._newest(NEIGHBOUR_ROWS)
            inputs = np.hstack([recent.observation, recent.action])
            self.statistics.most_noise = noise_between_neighbours(inputs, recent.raw.reward)

    def _place(self, row: int, since: list[int]) -> str:
        """Returns words for the step that gave this one of the buffer's rows after `since`."""
        stream, count = self.replay.origin_of(row, since)
        at = "in the span near" if self.config.late_rewards else "at"
        if self.state.env_streams <= 1:
            return f"{at} step {self.state.steps - self.replay.added[stream] + count:,}"
        return f"{at} step {count:,} of environment {stream - len(since) + self.state.env_streams}"

    def _acting_networks(self, learner_state: LearnerState) -> tuple[Actor, Params | None]:
        actor = Actor(self.learner.actor.acting_params(learner_state), self.stats.encoder)
        reward_model = learner_state.models.get("reward")
        return actor, reward_model and reward_model.target_params

    def _finish_blocks(self, leaving: int = 0) -> None:
        """Waits until at most `leaving` blocks are unfinished. Raises if training has diverged."""
        sums = self.state.metric_sums
        self.mid_update = True
        while self._unfinished_blocks > leaving and self._divergence is None:
            result = self.engine.finish()
            self._unfinished_blocks -= 1
            self._finished = result.acting
            metrics = {name: float(value) for name, value in result.metrics.items()}
            self._divergence = self._divergence_in(metrics)
            for name, value in (metrics | {"blocks": 1}).items():
                sums[name] = sums.get(name, 0.0) + value
        # The error is kept, so that every later attempt to save or use this state fails too.
        if self._divergence is not None:
            raise self._divergence
        self.mid_update = False

    def _divergence_in(self, metrics: dict[str, float]) -> TrainingError | None:
        sizes = self.statistics.sizes
        largest_reward = max(abs(sizes.centre or 0) + sizes.largest, float(self.stats.reward_scale))
        largest_q = _DIVERGED * largest_reward / (1 - self.config.gamma + 1e-4)
        for name, value in metrics.items():
            if not math.isfinite(value) or (name == "q" and abs(value) > largest_q):
                return TrainingError(
                    f"Training diverged by step {self.state.steps}: {name} is {value:.3g}. "
                    "Lower learning_rate, or use the default preset and target."
                )
        return None

    def _train_record(self) -> Record:
        state = self.state
        self._finish_blocks()
        blocks = state.metric_sums.pop("blocks", 1)
        means = {name: total / blocks for name, total in state.metric_sums.items()}
        state.metric_sums = {}
        record = {"kind": "train", "step": state.steps, "updates": state.blocks * self.block_updates}
        departure = {} if self.source.departure is None else {"departure": self.source.departure}
        return record | means | self.denoising() | departure


def _warn(sentences: list[str]) -> None:
    for sentence in sentences:
        warnings.warn(sentence, stacklevel=1)
