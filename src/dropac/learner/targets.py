"""What the critic regresses on. Each target is a setting of the doubly robust recursion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from dropac.config import Config
from dropac.maths.arrays import Array
from dropac.maths.recursion import doubly_robust_returns, trace_coefficient


class ValueModelTerms(NamedTuple):
    """The outputs of the separate network of Q̂ and V̂."""

    q: Array
    """Q̂(s, a)"""
    policy_q: Array
    """Q̂(s, π(s))"""
    value: Array
    """V̂(s)"""
    next_q: Array
    next_value: Array


class Terms(NamedTuple):
    """All that a target may read, each [window, windows] and in the critic's units.

    The compiler drops whatever a target leaves unread, so it costs nothing.
    """

    reward: Array
    denoised_reward: Array
    """R̂ + η (r − R̂); the raw reward for a target with no models."""
    discount: Array
    """γ, or 0 where the episode terminated."""
    continues: Array
    """1 where an action a′ was logged at s′; 0 at an episode's end and at the buffer's head."""
    next_value: Array
    """The base algorithm's usual next value, from the target critics, with SAC's entropy bonus."""
    next_q: Array
    """The target critics at (s′, a′)."""
    entropy_bonus: Array
    """The part of `next_value` that is SAC's −α log π."""
    log_ratio: Array
    """log π(a|s) − log μ(a|s)"""
    next_log_ratio: Array
    """The same at (s′, a′)."""
    model: ValueModelTerms | None


class Regression(NamedTuple):
    returns: Array
    trace: Array | None = None
    """The coefficients c′ of a multi-step target, for the logged trace length."""


@dataclass(frozen=True)
class CriticTarget:
    compute: Callable[[Terms, Config], Regression]
    models: Literal["none", "reward", "reward-and-value"] = "reward"
    """The models that are trained for it."""


def traced(terms: Terms, reward: Array, next_value: Array, next_q: Array, coefficient: Array) -> Regression:
    """The recursion over each window. Where the trace stops, it bootstraps from the target critics."""
    follows = terms.continues.at[-1].set(0) > 0
    trace = jnp.where(follows, coefficient, 0)
    next_value = jnp.where(follows, next_value, terms.next_value)
    return Regression(doubly_robust_returns(reward, terms.discount, next_value, next_q, trace), trace)


def _coefficient(terms: Terms, config: Config) -> Float[Array, "window windows"]:
    return trace_coefficient(terms.next_log_ratio, config.trace_lambda, config.ratio_power, config.ratio_cap)


def _one_step(terms: Terms, config: Config) -> Regression:
    return Regression(terms.denoised_reward + terms.discount * terms.next_value)


def _doubly_robust(terms: Terms, config: Config) -> Regression:
    values = terms.model or terms
    return traced(terms, terms.denoised_reward, values.next_value, values.next_q, _coefficient(terms, config))


def _peng(terms: Terms, config: Config) -> Regression:
    return traced(terms, terms.denoised_reward, terms.next_value, terms.next_value, config.trace_lambda)


def _equation_3_1(terms: Terms, config: Config) -> Regression:
    """Q̂(s, π(s)) + [r + γ Q(s′, π(s′)) − V̂(s)]"""
    assert terms.model is not None
    return Regression(terms.model.policy_q + terms.reward + terms.discount * terms.next_value - terms.model.value)


def _equation_3_2(terms: Terms, config: Config) -> Regression:
    """Q̂(s, a) + ρ [r + γ Q(s′, a′) − V̂(s)], with ρ clipped, and 1 for a deterministic actor."""
    assert terms.model is not None
    ratio = trace_coefficient(terms.log_ratio, 1.0, 1.0, config.ratio_cap) if config.algo == "sac" else 1.0
    following = jnp.where(terms.continues > 0, terms.next_q + terms.entropy_bonus, terms.next_value)
    return Regression(terms.model.q + ratio * (terms.reward + terms.discount * following - terms.model.value))


TARGETS = {
    "dr": CriticTarget(_doubly_robust),
    "dr-separate": CriticTarget(_doubly_robust, "reward-and-value"),
    "peng": CriticTarget(_peng),
    "reward-model": CriticTarget(_one_step),
    "td": CriticTarget(_one_step, "none"),
    "eq3.1": CriticTarget(_equation_3_1, "reward-and-value"),
    "eq3.2": CriticTarget(_equation_3_2, "reward-and-value"),
}
