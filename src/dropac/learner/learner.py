"""A learner is an actor, a critic, a critic target and that target's models, chosen by the settings."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import optax

from dropac.config import Config
from dropac.data.replay import Replay, RowLayout
from dropac.data.stacking import stacked_rows
from dropac.errors import InputError
from dropac.inference.history import History
from dropac.inference.policy import distribution_of, masked, q_network_of
from dropac.learner.actors import BaseActor, actor_of
from dropac.learner.critics import Critic
from dropac.learner.draft import DRAFT_TARGETS, ValueModel
from dropac.learner.models import Model, RewardModel
from dropac.learner.state import Batch, LearnerState, RunningStats, TrainState
from dropac.learner.targets import MAIN_TARGETS, CriticTarget
from dropac.maths.arrays import Array, namespace
from dropac.maths.distributions import Distribution
from dropac.maths.streams import Purpose, stream

TARGETS = MAIN_TARGETS | DRAFT_TARGETS
_MODELS: dict[str, dict[str, type[Model]]] = {
    "none": {},
    "reward": {"reward": RewardModel},
    "reward-and-value": {"reward": RewardModel, "value": ValueModel},
}


@dataclass(frozen=True, eq=False)
class Learner:
    """The parts of the update. They hold no arrays: those are in a `LearnerState`."""

    config: Config
    layout: RowLayout
    distribution: Distribution
    actor: BaseActor
    critic: Critic
    target: CriticTarget
    models: dict[str, Model]
    schedule: optax.Schedule
    """The learning rate, as a function of the number of critic updates."""

    @classmethod
    def of(
        cls,
        config: Config,
        layout: RowLayout,
        target: CriticTarget | None = None,
        schedule: optax.Schedule | None = None,
    ) -> "Learner":
        """`target` and `schedule` are the user's own code, for which the config says `custom`."""
        if layout.discrete and config.algo != "energy":
            raise InputError(
                f"{config.algo.upper()} needs continuous actions, and these are discrete. "
                "Use --algo energy (in Python, EnergyAC); for a log whose actions are amounts, --actions continuous."
            )
        if config.target == "custom" and target is None:
            raise InputError("A custom target is code, which no file holds. Pass it in Python, as target=.")
        if config.schedule == "custom" and schedule is None:
            raise InputError("A schedule is code, which no file holds. Pass it in Python, as learning_rate=.")
        target = target or TARGETS[config.target]
        if config.late_rewards and target.models == "none":
            raise InputError("late_rewards needs a target with a reward model. Give it models='reward'.")
        history = History.of(config, layout.categories, layout.actions)
        layout = replace(layout, late_rewards=config.late_rewards, history=history)
        return cls(
            config=config,
            layout=layout,
            distribution=distribution_of(config, layout.discrete),
            actor=actor_of(config, layout),
            critic=Critic(q_network_of(config, layout.actions, layout.discrete), config.n_critics),
            target=target,
            models={name: model(config, layout) for name, model in _MODELS[target.models].items()},
            schedule=schedule or _learning_rate_schedule(config),
        )

    def initial_state(self) -> LearnerState:
        rng = stream(self.config.seed, Purpose.ACTOR_CRITIC_START)
        # A stream of their own, so that every target starts from the same actor and critics.
        model_rng = stream(self.config.seed, Purpose.MODEL_START)
        log_alpha = TrainState.initial(np.array(np.log(self.config.initial_alpha), np.float32), with_target=False)
        return LearnerState(
            actor=TrainState.initial(self.actor.init(rng), self.actor.has_target),
            critics=TrainState.initial(self.critic.init(rng, self.layout.features), with_target=True),
            log_alpha=None if self.actor.target_entropy is None else log_alpha,
            models={name: TrainState.initial(model.init(model_rng), True) for name, model in self.models.items()},
        )

    def gather(self, replay: Replay, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows at these places with their history, and the places at which their actions were chosen."""
        return stacked_rows(replay, self.layout, self.distribution.to_unit, positions)

    def encode(self, packed: Array, stats: RunningStats, masks: Array | None = None) -> Batch:
        """Returns [..., width] gathered rows as the networks read them."""
        layout = self.layout.sampled
        rows = layout.unpack(packed)
        is_wild = abs(rows.reward - stats.reward_mean) > stats.reward_limit
        rows = rows._replace(
            action=layout.latent(rows.action),
            next_action=layout.latent(rows.next_action),
            reward=namespace(packed).where(is_wild, stats.reward_mean, rows.reward),
        )
        observation, next_observation = stats.encoder(rows.observation), stats.encoder(rows.next_observation)
        return Batch(
            raw=rows,
            observation=observation,
            action=self.distribution.to_unit(rows.action),
            next_observation=next_observation,
            next_action=self.distribution.to_unit(rows.next_action),
            seen=stats.encoder(rows.seen) if layout.delayed else observation,
            next_seen=stats.encoder(rows.next_seen) if layout.delayed else next_observation,
            masks=None if masks is None else masks[..., 0, :],
            next_masks=None if masks is None else masks[..., 1, :],
        )

    def policy_head(self, state: LearnerState, seen: Array, masks: Array | None = None) -> Array:
        """Returns the network's output for π, the policy whose value the critics learn."""
        return masked(self.actor.network.apply(self.actor.bootstrap_params(state), seen), masks)

    def cost_of_change(self, batch: Batch) -> Array:
        """Returns what smoothness charges for each row's change of action, in the critic's units."""
        squares = (batch.action - self.layout.history.last_action(batch.raw.observation)) ** 2
        change = squares.sum(-1) / 2 if self.layout.discrete else squares.mean(-1)
        return self.config.smoothness * change / (self.config.reward_unit if self.config.scale_rewards else 1)

    @property
    def reward_model(self) -> RewardModel:
        """For a target that owns one."""
        return cast(RewardModel, self.models["reward"])

    def predicted_reward(self, state: LearnerState, batch: Batch, stats: RunningStats) -> Array:
        """Returns R̂ in the reward's units, from the reward model's target network."""
        return self.reward_model.predict(state.models["reward"].target_params, batch, stats)

    def denoised_reward(self, state: LearnerState, batch: Batch, stats: RunningStats) -> Array:
        """Returns r̃ = R̂ + η (r − R̂), written so that η = 1 gives exactly r. With no reward model, it is r."""
        reward = batch.raw.reward
        if "reward" not in state.models:
            return reward
        return reward - (1 - stats.eta) * (reward - self.predicted_reward(state, batch, stats))


def _learning_rate_schedule(config: Config) -> optax.Schedule:
    if config.schedule is None:
        return optax.constant_schedule(config.learning_rate)
    kind, _, updates = config.schedule.partition(":")
    if kind not in ("linear", "cosine") or not updates.isdecimal() or not 0 < int(updates) < 2**31:
        raise InputError(f"Cannot read the schedule {config.schedule!r}. Write linear:UPDATES or cosine:UPDATES.")
    if kind == "linear":
        return optax.linear_schedule(config.learning_rate, 0.0, int(updates))
    return optax.cosine_decay_schedule(config.learning_rate, int(updates))
