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
from dropac.inference.network import Normaliser, as_network
from dropac.inference.policy import Policy
from dropac.inference.spaces import Spaces
from dropac.learner.engine import Engine
from dropac.learner.models import predicted_reward
from dropac.learner.parts import Learner
from dropac.learner.state import state_from_tree, state_to_tree
from dropac.training.collector import Actor, Collector
from dropac.training.records import Record
from dropac.training.statistics import Statistics

Scorer = Callable[[Policy], dict[str, Any]]

_DIVERGED = 1e4
"""Q has diverged at this multiple of the largest value that the rewards so far allow."""
_COUNTERS = ("steps", "blocks", "evaluated", "observed", "sums", "recent_returns", "random_warmup")


class Loop:
    def __init__(self, learner: Learner, spaces: Spaces, replay: Replay, env_id: str | None) -> None:
        self.config, self.learner, self.spaces = learner.config, learner, spaces
        self.replay, self.env_id = replay, env_id
        self.engine = Engine(learner)
        self.statistics = Statistics(self.config, learner.layout.features)
        self.scales = self.statistics.scales()
        self.collector: Collector | None = None
        self.steps = self.blocks = self.evaluated = 0
        self.random_warmup = True
        self.observed = list(replay.added)
        """How many rows of each stream the statistics have seen."""
        self.sums: dict[str, float] = {}
        """Of the blocks' metrics since the last record."""
        self.recent_returns = (0.0, 0)
        """The sum and number of observed training returns since the last evaluation."""
        self._policy: Policy | None = None
        self._copy_acting_networks()

    def advance(self) -> list[Record]:
        """Steps each environment once, and starts the updates that are then due."""
        assert self.collector is not None
        config, before = self.config, self.steps
        added, episodes = self.collector.step(None if self.warming_up else self.actor, self.replay, before)
        self.steps, self._policy = before + added, None
        records = [{"kind": "episode", "step": self.steps} | episode._asdict() for episode in episodes]
        for episode in episodes:
            self.recent_returns = (
                self.recent_returns[0] + episode.observed_return,
                self.recent_returns[1] + 1,
            )
        updates_due = (self.steps - config.learning_starts) * config.updates_per_step
        while (self.blocks + 1) * self.engine.block_updates <= updates_due:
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
            self._finish_block()
            state = self.engine.state()
            self._policy = Policy(
                config=self.config,
                spaces=self.spaces,
                normaliser=self.scales.normaliser,
                actor=self.learner.rule.acting_actor(state),
                critics=state.critics.params,
                reward_scale=float(self.scales.reward_scale),
                steps=self.steps,
                env_id=self.env_id,
                training={"learner": state_to_tree(state), "statistics": self.statistics.to_tree()},
            )
        return self._policy

    def start_from(self, policy: Policy) -> None:
        """Takes over a saved policy's networks, optimisers and statistics. It then acts during warm-up too."""
        self.engine.set_state(state_from_tree(self.engine.state(), policy.training["learner"]))
        self.statistics.restore(policy.training["statistics"])
        self.scales, self.random_warmup, self._policy = self.statistics.scales(), False, None
        self._copy_acting_networks()

    def to_tree(self) -> dict[str, Any]:
        return {
            "policy": self.policy().to_tree(),
            "counters": {name: getattr(self, name) for name in _COUNTERS},
            "actor": self.actor,
            "reward_model": self.reward_model,
            "replay": self.replay.to_tree(),
        }

    def restore(self, tree: dict[str, Any]) -> None:
        self.start_from(Policy.from_tree(tree["policy"]))
        for name in _COUNTERS:
            setattr(self, name, tree["counters"][name])
        self.actor = Actor(as_network(tree["actor"][0]), Normaliser(*tree["actor"][1]))
        self.reward_model = tree["reward_model"] and as_network(tree["reward_model"])
        self.replay.restore(tree["replay"])

    def _start_block(self) -> None:
        # All that can be done while the last block still runs comes first.
        draws = self.engine.draw(self.replay, self.blocks)
        self._observe_new_rows()
        scales = self.statistics.scales()
        self._finish_block()
        self._copy_acting_networks()
        self.scales, self.blocks = scales, self.blocks + 1
        self.engine.start(scales, draws)

    def _observe_new_rows(self) -> None:
        packed, self.observed = self.replay.since(self.observed), list(self.replay.added)
        if not len(packed):
            return
        if self.reward_model is not None and self.blocks > 1:
            batch = self.learner.batch(packed, self.scales)
            self.statistics.score(
                batch.raw.reward, predicted_reward(self.reward_model, batch, self.scales, self.config)
            )
        self.statistics.observe(self.learner.layout.unpack(packed))

    def _copy_acting_networks(self) -> None:
        network, self.reward_model = self.engine.acting_networks()
        self.actor = Actor(network, self.scales.normaliser)

    def _finish_block(self) -> None:
        metrics = self.engine.finish()
        if metrics is None:
            return
        largest_step = max(self.statistics.largest_reward, float(self.scales.reward_scale))
        largest_q = _DIVERGED * largest_step / (1 - self.config.gamma + 1e-4)
        for name, value in metrics.items():
            if not math.isfinite(value) or (name == "q" and abs(value) > largest_q):
                # Handing it back makes every later attempt to save or use this state fail too.
                self.engine.reject(metrics)
                raise TrainingError(
                    f"Training diverged by step {self.steps}: {name} is {value:.3g}. "
                    "Lower learning_rate, or use the default preset and target."
                )
        self.sums = {name: self.sums.get(name, 0.0) + value for name, value in (metrics | {"blocks": 1}).items()}

    def _train_record(self) -> Record:
        self._finish_block()
        sums, self.sums = self.sums, {}
        blocks = sums.pop("blocks", 1)
        record = {"kind": "train", "step": self.steps, "updates": self.blocks * self.engine.block_updates}
        return record | {name: total / blocks for name, total in sums.items()} | self.denoising()

    def denoising(self) -> dict[str, float | None]:
        if self.reward_model is None:
            return {"eta": 1.0, "unexplained": None}
        return {"eta": float(self.scales.eta), "unexplained": self.statistics.unexplained()}
