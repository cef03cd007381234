"""The independent parts that make up a learner, and the state that they start from."""

from dataclasses import dataclass

import numpy as np
import optax

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.errors import InputError
from dropac.inference.network import Layer, Network, forward, initial_critic, initial_network, min_q
from dropac.inference.policy import distribution_of
from dropac.learner.actors import PolicyRule, policy_rule
from dropac.learner.batch import Batch
from dropac.learner.models import ValueModel, initial_reward_model
from dropac.learner.schedules import learning_rate_schedule
from dropac.learner.state import LearnerState, RunningStats, TrainState
from dropac.learner.targets import TARGETS, CriticTarget
from dropac.maths.arrays import Array
from dropac.maths.distributions import Distribution
from dropac.maths.streams import Purpose, stream


@dataclass(frozen=True, eq=False)
class Learner:
    config: Config
    layout: RowLayout
    distribution: Distribution
    rule: PolicyRule
    target: CriticTarget
    schedule: optax.Schedule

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
        target, schedule = target or TARGETS[config.target], schedule or learning_rate_schedule(config)
        distribution = distribution_of(config, layout.discrete)
        return cls(config, layout, distribution, policy_rule(config, layout), target, schedule)

    def initial_state(self) -> LearnerState:
        config, layout = self.config, self.layout
        rng, model_rng = (stream(config.seed, p) for p in (Purpose.ACTOR_CRITIC_START, Purpose.MODEL_START))
        actor = initial_network(rng, [layout.features, *config.hidden, self.rule.outputs_per_action * layout.actions])
        if layout.discrete:
            actor = (*actor[:-1], Layer(*map(np.zeros_like, actor[-1])))
        sizes = (layout.features, layout.actions, layout.discrete, config.hidden)
        critics = tuple(initial_critic(rng, *sizes) for _ in range(config.n_critics))
        log_alpha = np.array(np.log(config.initial_alpha), np.float32)
        reward_model = TrainState.initial(initial_reward_model(model_rng, config, layout), with_target=True)
        value_model = TrainState.initial(ValueModel.initial(model_rng, config, layout), with_target=True)
        return LearnerState(
            actor=TrainState.initial(actor, self.rule.keeps_copy),
            critics=TrainState.initial(critics, with_target=True),
            log_alpha=None if self.rule.target_entropy is None else TrainState.initial(log_alpha, with_target=False),
            reward_model=None if self.target.models == "none" else reward_model,
            value_model=value_model if self.target.models == "reward-and-value" else None,
        )

    def batch(self, packed: Array, scales: RunningStats) -> Batch:
        rows, latent = self.layout.unpack(packed), self.layout.latent
        rows = rows._replace(action=latent(rows.action), next_action=latent(rows.next_action))
        return Batch.of(rows, scales, self.distribution)

    def policy_head(self, state: LearnerState, observation: Array) -> Array:
        """The output of π, the policy whose value the critics learn."""
        return forward(self.rule.evaluated_actor(state), observation)

    def q(self, critics: tuple[Network, ...], observation: Array, action: Array | None) -> Array:
        return min_q(critics, observation, action, self.config.normalise_critic)
