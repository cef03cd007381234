"""The training loop.

Updates run in blocks while the environments are stepped. A block starts at a step that depends on the count of
transitions alone; it sees only earlier rows, and until the next one starts, the actor from before it acts.
So where a run is stopped, saved or evaluated has no effect on it, and learn(a), learn(b) is learn(a + b).
"""

import math
from collections.abc import Callable
from typing import Any

from dropac.data.replay import Replay
from dropac.errors import TrainingError
from dropac.inference.network import Encoder, as_network
from dropac.inference.policy import Policy
from dropac.inference.spaces import Spaces
from dropac.learner.engine import Engine, SoloEngine, block_updates
from dropac.learner.learner import Learner
from dropac.learner.models import predicted_reward
from dropac.learner.state import LearnerState, state_from_tree, state_to_tree
from dropac.maths.streams import Purpose, stream
from dropac.training.collector import Actor, Collector
from dropac.training.records import Record
from dropac.training.statistics import Statistics

EngineMaker = Callable[[Learner], Engine]
Scorer = Callable[[Policy], dict[str, Any] | None]

_DIVERGED = 1e4
"""Q has diverged at this multiple of the largest value that the rewards so far allow."""
_MOST_UNWRITTEN = 64
_STRETCH = 128
"""The consecutive rows of a log that the reward model is scored on in each block."""
_COUNTERS = ("steps", "blocks", "evaluated", "observed", "sums", "recent_returns")
_PHASE = ("random_warmup", "offline", "offline_steps", "streams")


class Loop:
    def __init__(
        self, learner: Learner, spaces: Spaces, replay: Replay, env_id: str | None, engine: EngineMaker = SoloEngine
    ) -> None:
        self.config, self.learner, self.spaces = learner.config, learner, spaces
        self.replay, self.env_id = replay, env_id
        self.engine, self.block_updates = engine(learner), block_updates(learner.config)
        self.statistics = Statistics(self.config, spaces)
        self.scales = self.statistics.scales()
        self.collector: Collector | None = None
        self.steps = self.blocks = self.evaluated = 0
        self.random_warmup = True
        self.offline, self.offline_steps = False, 0
        """Whether it is learning from a log alone, where a step is an update, and how many such steps it took."""
        self.streams = 0
        """How many of the buffer's streams, its last, are fed by environments."""
        self.seen: list[Any] = []
        self.observed = list(replay.added)
        """How many rows of each stream the statistics have seen."""
        self.sums: dict[str, float] = {}
        """Of the blocks' metrics since the last record."""
        self.recent_returns = (0.0, 0)
        """The sum and number of observed training returns since the last evaluation."""
        self._policy: Policy | None = None
        self._running = 0
        self._fault: TrainingError | None = None
        self._latest: LearnerState = self.engine.state()
        """As of the last block that was finished, and at least the parts that act."""
        self._copy_acting_networks()

    def learn_offline(self, marks: Any) -> None:
        """Learns from the log in the buffer, whose episodes `marks` names, until `collect_with`."""
        self.offline, self.random_warmup, self.seen = True, False, [marks]
        self.statistics.observe(self.learner.layout.unpack(self.replay.rows))
        self.scales = self.statistics.scales()

    def collect_with(self, collector: Collector, env_id: str | None) -> None:
        self._write_steps()
        count = collector.episodes.stepper.count
        if count != self.streams:
            self.replay = self.replay.with_streams([max(self.config.buffer_size // count, 1)] * count)
            self.observed, self.streams = self.observed + [0] * count, count
        self.collector, self.env_id, self.offline, self._policy = collector, env_id, False, None

    def advance(self) -> list[Record]:
        """Takes one step, in every environment if there are any, and starts the updates that are then due."""
        config, before, self._policy = self.config, self.steps, None
        if self.collector is None:
            self.steps, self.offline_steps, records = before + 1, self.offline_steps + 1, []
        else:
            # An environment may itself have asked for the policy, before this step was counted.
            records, self._policy = self._step_environments(self.collector), None
        # After a log there is enough in the buffer to need no warm-up.
        waiting = self.offline_steps or config.learning_starts
        updates_due = self.offline_steps + (self.steps - waiting) * config.updates_per_step
        while (self.blocks + 1) * self.block_updates <= updates_due:
            self._start_block()
        if self.blocks and self.steps // config.log_every > before // config.log_every:
            records.append(self._train_record())
        return records

    @property
    def warming_up(self) -> bool:
        return self.random_warmup and self.steps < self.config.learning_starts

    @property
    def evaluation_due(self) -> bool:
        return self.config.eval_every > 0 and self.steps // self.config.eval_every > self.evaluated

    def evaluate(self, scorer: Scorer | None) -> list[Record]:
        """With no scorer, the training episodes since the last evaluation stand in."""
        total, count = self.recent_returns
        score = scorer(self.policy()) if scorer else {"observed_mean": total / count} if count else None
        self.evaluated, self.recent_returns = self.steps // self.config.eval_every, (0.0, 0)
        return [] if score is None else [{"kind": "eval", "step": self.steps} | score]

    def policy(self) -> Policy:
        """The policy after every update started so far."""
        if self._policy is None:
            self._write_steps()
            self._finish_blocks()
            state = self.engine.state()
            self._policy = Policy(
                config=self.config,
                spaces=self.spaces,
                encoder=self.scales.encoder,
                actor=self.learner.rule.delivered_actor(state),
                critics=state.critics.params,
                reward_scale=float(self.scales.reward_scale),
                steps=self.steps,
                env_id=self.env_id,
                seen=self.seen,
                training={"learner": state_to_tree(state), "statistics": self.statistics.to_tree()},
            )
        return self._policy

    def updates(self) -> int:
        """The critics' updates, in this run and in any that it was loaded from."""
        self._finish_blocks()
        return int(self.engine.state().critics.adam.count)

    def start_from(self, policy: Policy) -> None:
        """Takes over a saved policy's networks, optimisers and statistics. It then acts during warm-up too."""
        self._latest = state_from_tree(self.engine.state(), policy.training["learner"])
        self.engine.set_state(self._latest)
        self.statistics.restore(policy.training["statistics"])
        self.scales, self.seen = self.statistics.scales(), policy.seen
        self.random_warmup, self._policy = False, None
        self._copy_acting_networks()

    def to_tree(self) -> dict[str, Any]:
        return {
            "policy": self.policy().to_tree(),
            "counters": {name: getattr(self, name) for name in _COUNTERS + _PHASE},
            "actor": self.actor,
            "reward_model": self.reward_model,
            "replay": self.replay.to_tree(),
        }

    def restore(self, tree: dict[str, Any]) -> None:
        """All that `start_from` and the buffer do not already bring back."""
        for name in _COUNTERS + _PHASE:
            setattr(self, name, tree["counters"][name])
        self.actor = Actor(as_network(tree["actor"][0]), Encoder(*tree["actor"][1]))
        self.reward_model = tree["reward_model"] and as_network(tree["reward_model"])

    def _step_environments(self, collector: Collector) -> list[Record]:
        added, episodes = collector.step(None if self.warming_up else self.actor, self.steps)
        if len(collector.unwritten) >= _MOST_UNWRITTEN:
            self._write_steps()
        self.steps += added
        for episode in episodes:
            self.recent_returns = (self.recent_returns[0] + episode.observed_return, self.recent_returns[1] + 1)
        return [{"kind": "episode", "step": self.steps} | episode._asdict() for episode in episodes]

    def _write_steps(self) -> None:
        if self.collector is not None:
            self.collector.write(self.replay)

    def _start_block(self) -> None:
        self._write_steps()
        self._observe_new_rows()
        scales = self.statistics.scales()
        self.engine.start(scales, self.replay, self.blocks)
        self._running += 1
        self._finish_blocks(leaving=1)
        self._copy_acting_networks()
        self.scales, self.blocks = scales, self.blocks + 1

    def _observe_new_rows(self) -> None:
        packed, self.observed = self.replay.since(self.observed), list(self.replay.added)
        scored = packed
        if self.offline:
            rng = stream(self.config.seed, Purpose.MODEL_SAMPLING, self.blocks, 1)
            scored = self.replay.sample(rng, 1, _STRETCH, 1).reshape(_STRETCH, -1)
        if len(scored) and self.reward_model is not None and self.blocks > 1:
            batch = self.learner.batch(scored, self.scales)
            predicted = predicted_reward(self.reward_model, batch, self.scales, self.config)
            self.statistics.score(batch.raw.reward, predicted)
        if len(packed):
            self.statistics.observe(self.learner.layout.unpack(packed))

    def _copy_acting_networks(self) -> None:
        latest = self._latest
        self.reward_model = latest.reward_model and latest.reward_model.target_params
        self.actor = Actor(self.learner.rule.acting_actor(latest), self.scales.encoder)

    def _finish_blocks(self, leaving: int = 0) -> None:
        while self._running > leaving and self._fault is None:
            outcome, self._running = self.engine.finish(), self._running - 1
            metrics = {name: float(value) for name, value in outcome.metrics.items()}
            self._latest, self._fault = outcome.acting, self._divergence(metrics)
            self.sums = {name: self.sums.get(name, 0.0) + value for name, value in (metrics | {"blocks": 1}).items()}
        # It stays, so that every later attempt to save or use this state fails too.
        if self._fault is not None:
            raise self._fault

    def _divergence(self, metrics: dict[str, float]) -> TrainingError | None:
        largest_step = max(self.statistics.largest_reward, float(self.scales.reward_scale))
        largest_q = _DIVERGED * largest_step / (1 - self.config.gamma + 1e-4)
        for name, value in metrics.items():
            if not math.isfinite(value) or (name == "q" and abs(value) > largest_q):
                return TrainingError(
                    f"Training diverged by step {self.steps}: {name} is {value:.3g}. "
                    "Lower learning_rate, or use the default preset and target."
                )
        return None

    def _train_record(self) -> Record:
        self._finish_blocks()
        sums, self.sums = self.sums, {}
        blocks = sums.pop("blocks", 1)
        record = {"kind": "train", "step": self.steps, "updates": self.blocks * self.block_updates}
        return record | {name: total / blocks for name, total in sums.items()} | self.denoising()

    def denoising(self) -> dict[str, float | None]:
        if self.reward_model is None:
            return {"eta": 1.0, "unexplained": None}
        return {"eta": float(self.scales.eta), "unexplained": self.statistics.unexplained()}
