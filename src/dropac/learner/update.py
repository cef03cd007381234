"""The one update. It is pure: rows and noise come in, and it does not know where from."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dropac.config import Config
from dropac.data.rows import RowLayout
from dropac.errors import InputError
from dropac.inference.network import Network, forward, initial_network, lowest_value
from dropac.inference.policy import distribution_of
from dropac.learner.batch import Batch
from dropac.learner.critic import regress_critics
from dropac.learner.models import ValueModel, initial_reward_model, predicted_reward, reward_model_loss
from dropac.learner.policies import PolicyRule, Proposal, policy_rule
from dropac.learner.schedules import learning_rate_schedule
from dropac.learner.state import Fitted, LearnerState, Scales
from dropac.learner.targets import TARGETS, CriticTarget, Terms, ValueModelTerms
from dropac.maths.arrays import Array
from dropac.maths.distributions import Distribution
from dropac.maths.recursion import trace_lengths
from dropac.maths.streams import Purpose, stream

Metrics = dict[str, Array]


class Draw(NamedTuple):
    """The random inputs of one critic update."""

    rows: Array
    """[window · windows, width]: the first step of every window, then the second, and so on."""
    noise: Array
    """[2, rows, actions]: standard normal, for the actions proposed at s and at s′."""
    model_rows: Array | None
    """The models' own minibatch, if they have one."""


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
        if config.target == "custom" and target is None:
            raise InputError("A custom target is code, which no file holds. Pass it in Python, as target=.")
        if config.schedule == "custom" and schedule is None:
            raise InputError("A schedule is code, which no file holds. Pass it in Python, as learning_rate=.")
        rule = policy_rule(config, layout.actions)
        target, schedule = target or TARGETS[config.target], schedule or learning_rate_schedule(config)
        return cls(config, layout, distribution_of(config), rule, target, schedule)

    def initial_state(self) -> LearnerState:
        config, (features, actions) = self.config, (self.layout.features, self.layout.actions)
        rng, model_rng = (stream(config.seed, p) for p in (Purpose.ACTOR_CRITIC_START, Purpose.MODEL_START))
        actor = initial_network(rng, [features, *config.hidden, self.rule.outputs_per_action * actions])
        critics = [initial_network(rng, [features + actions, *config.hidden, 1]) for _ in range(config.n_critics)]
        log_alpha = np.array(np.log(config.initial_alpha), np.float32)
        reward_model = Fitted.initial(initial_reward_model(model_rng, config, self.layout), averaged=True)
        value_model = Fitted.initial(ValueModel.initial(model_rng, config, self.layout), averaged=True)
        return LearnerState(
            actor=Fitted.initial(actor, self.rule.has_target_actor),
            critics=Fitted.initial(tuple(critics), averaged=True),
            log_alpha=None if self.rule.target_entropy is None else Fitted.initial(log_alpha, averaged=False),
            reward_model=None if self.target.models == "none" else reward_model,
            value_model=value_model if self.target.models == "reward-and-value" else None,
        )

    def update_block(self, state: LearnerState, scales: Scales, draws: Draw) -> tuple[LearnerState, Metrics]:
        """Many updates in one program. `draws` has the leading axes [rounds, policy_delay]."""
        state, metrics = jax.lax.scan(partial(self.update, scales), state, draws)
        return state, jax.tree.map(jnp.mean, metrics)

    def update(self, scales: Scales, state: LearnerState, draws: Draw) -> tuple[LearnerState, Metrics]:
        """One round: `policy_delay` critic updates, an actor update, and the Polyak step."""
        rate = self.schedule(state.critics.adam.count)
        state, metrics = jax.lax.scan(partial(self._evaluate_policy, scales), state, draws, unroll=2)
        state, actor_metrics = self._improve_policy(scales, state, jax.tree.map(lambda x: x[-1], draws), rate)
        tracked = LearnerState(*(fitted and fitted.track(self.config.tau) for fitted in state))  # type: ignore[arg-type]
        return tracked, metrics | actor_metrics | {"learning_rate": jnp.asarray(rate)}

    def terms(self, state: LearnerState, scales: Scales, batch: Batch, noise: Array) -> Terms:
        """All that a critic target may read, as [window, windows]."""
        config, rows = self.config, batch.raw
        head, next_head = (self._policy_head(state, s) for s in (batch.observation, batch.next_observation))
        proposal = self.rule.propose(next_head, noise[1])
        bonus = _alpha(state) * proposal.entropy
        next_q = partial(self._q, state.critics.average, batch.next_observation)
        denoised = rows.reward
        if state.reward_model is not None:
            predicted = predicted_reward(state.reward_model.average, batch, scales, config)
            denoised = rows.reward - (1 - scales.eta) * (rows.reward - predicted)
        terms = Terms(
            reward=rows.reward / scales.reward_scale,
            denoised_reward=denoised / scales.reward_scale,
            discount=config.gamma * (1 - rows.terminated),
            continues=rows.continues,
            next_value=next_q(proposal.action) + bonus,
            next_q=next_q(batch.next_action),
            entropy_bonus=bonus,
            log_ratio=self.distribution.log_prob(head, rows.action) - rows.log_mu,
            next_log_ratio=self.distribution.log_prob(next_head, rows.next_action) - rows.next_log_mu,
            model=state.value_model and self._model_terms(state.value_model.average, batch, head, noise[0]),
        )
        return jax.tree.map(lambda term: term.reshape(config.window, -1), terms)

    def batch(self, packed: Array, scales: Scales) -> Batch:
        return Batch.of(self.layout.unpack(packed), scales, self.distribution)

    def _evaluate_policy(self, scales: Scales, state: LearnerState, draw: Draw) -> tuple[LearnerState, Metrics]:
        rate, batch = self.schedule(state.critics.adam.count), self.batch(draw.rows, scales)
        returns, trace = self.target.compute(self.terms(state, scales, batch, draw.noise), self.config)
        if returns.shape != (expected := (self.config.window, len(draw.rows) // self.config.window)):
            raise InputError(f"The critic target must give returns of shape {expected}, not {returns.shape}.")
        critics, loss, mean_q = regress_critics(
            state.critics,
            batch.observation,
            batch.action,
            returns.ravel(),
            rate,
            self.config.normalise_critic,
        )
        model_batch = batch if draw.model_rows is None else self.batch(draw.model_rows, scales)
        state = self._fit_models(state, scales, model_batch, draw.noise, rate * self.config.model_lr_scale)
        trace_length = jnp.ones(()) if trace is None else trace_lengths(trace).mean()
        metrics = {"critic_loss": loss, "q": mean_q * scales.reward_scale, "trace_length": trace_length}
        return state._replace(critics=critics), metrics

    def _fit_models(self, state: LearnerState, scales: Scales, batch: Batch, noise: Array, rate: Array) -> LearnerState:
        if state.value_model is not None:
            gradient = jax.grad(self._value_model_loss)(state.value_model.params, state, scales, batch, noise)
            state = state._replace(value_model=state.value_model.descend(gradient, rate))
        if state.reward_model is not None:
            gradient = jax.grad(reward_model_loss)(state.reward_model.params, batch, scales, self.config)
            state = state._replace(reward_model=state.reward_model.descend(gradient, rate))
        return state

    def _value_model_loss(
        self, model: ValueModel, state: LearnerState, scales: Scales, batch: Batch, noise: Array
    ) -> Array:
        """Q̂ by equation 3.4, on R̂. V̂ regresses on Q̂(s, a ~ π): by TD it would learn μ's value."""
        assert state.value_model is not None and state.reward_model is not None
        config, slow = self.config, state.value_model.average

        def soft_value(of: ValueModel, observation: Array, noise: Array) -> Array:
            proposal: Proposal = self.rule.propose(self._policy_head(state, observation), noise)
            return of.q(observation, proposal.action, config) + _alpha(state) * proposal.entropy

        reward = predicted_reward(state.reward_model.average, batch, scales, config) / scales.reward_scale
        following = config.gamma * (1 - batch.raw.terminated) * soft_value(slow, batch.next_observation, noise[1])
        q_error = model.q(batch.observation, batch.action, config) - reward - following
        policy_value = soft_value(state.value_model.params, batch.observation, noise[0])
        return jnp.mean(q_error**2 + (model.value(batch.observation, config) - policy_value) ** 2)

    def _model_terms(self, model: ValueModel, batch: Batch, head: Array, noise: Array) -> ValueModelTerms:
        return ValueModelTerms(
            q=model.q(batch.observation, batch.action, self.config),
            policy_q=model.q(batch.observation, self.rule.propose(head, noise).action, self.config),
            value=model.value(batch.observation, self.config),
            next_q=model.q(batch.next_observation, batch.next_action, self.config),
            next_value=model.value(batch.next_observation, self.config),
        )

    def _improve_policy(
        self, scales: Scales, state: LearnerState, draw: Draw, rate: Array
    ) -> tuple[LearnerState, Metrics]:
        batch, alpha = self.batch(draw.rows, scales), _alpha(state)
        # TD3 climbs its first critic alone; SAC climbs the lowest.
        critics = state.critics.params[:1] if self.rule.has_target_actor else state.critics.params

        def loss(actor: Network) -> Any:
            q = partial(self._q, critics, batch.observation)
            return jax.tree.map(jnp.mean, self.rule.loss(forward(actor, batch.observation), draw.noise[0], q, alpha))

        (actor_loss, entropy), gradient = jax.value_and_grad(loss, has_aux=True)(state.actor.params)
        rate = rate * self.config.actor_lr_scale
        state = state._replace(actor=state.actor.descend(gradient, rate))
        if state.log_alpha is None:
            return state, {"actor_loss": actor_loss}
        log_alpha = state.log_alpha.descend(entropy - self.rule.target_entropy, rate)
        return state._replace(log_alpha=log_alpha), {
            "actor_loss": actor_loss,
            "alpha": alpha,
            "entropy": entropy,
        }

    def _policy_head(self, state: LearnerState, observation: Array) -> Array:
        """The output of the actor that is evaluated: the target actor, where there is one."""
        return forward(state.actor.average or state.actor.params, observation)

    def _q(self, critics: tuple[Network, ...], observation: Array, action: Array) -> Array:
        return lowest_value(critics, observation, action, self.config.normalise_critic)


def _alpha(state: LearnerState) -> Array:
    return jnp.zeros(()) if state.log_alpha is None else jnp.exp(state.log_alpha.params)
