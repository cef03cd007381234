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
    """The outputs of the value model, a separate network for Q̂ and V̂."""

    q: Array
    """Q̂(s, a)"""
    policy_q: Array
    """Q̂(s, π(s))"""
    value: Array
    """V̂(s)"""
    next_q: Array
    """Q̂(s′, a′)"""
    next_value: Array
    """V̂(s′)"""


class Terms(NamedTuple):
    """All that a target may read. Each is [window, windows], in the critic's units.

    The compiler drops whatever a target does not read, so that costs nothing.

    Attributes:
        reward: r, as it was observed.
        denoised_reward: R̂ + η (r − R̂). It is r for a target with no models.
        discount: γ, or 0 where the episode terminated.
        continues: 1 where an action a′ was logged at s′; 0 at an episode's end and at the buffer's head.
        next_value: The base algorithm's usual next value, from the target critics, with SAC's entropy bonus.
        next_q: The target critics at (s′, a′).
        entropy_bonus: The part of `next_value` that is SAC's −α log π.
        log_ratio: log π(a|s) − log μ(a|s).
        next_log_ratio: The same at (s′, a′).
        model: The value model's outputs, for a target that owns one.
    """

    reward: Array
    denoised_reward: Array
    discount: Array
    continues: Array
    next_value: Array
    next_q: Array
    entropy_bonus: Array
    log_ratio: Array
    next_log_ratio: Array
    model: ValueModelTerms | None = None


class Regression(NamedTuple):
    """What a target gives."""

    returns: Array
    """[window, windows]"""
    trace: Array | None = None
    """The coefficients c′ of a multi-step target, from which `trace_length` is logged."""


@dataclass(frozen=True)
class CriticTarget:
    """A critic target.

    Attributes:
        compute: A JAX function from the terms and the run's settings to the returns.
        models: The models that are trained for it.
    """

    compute: Callable[[Terms, Config], Regression]
    models: Literal["none", "reward", "reward-and-value"] = "reward"


def traced(terms: Terms, reward: Array, next_value: Array, next_q: Array, coefficient: Array) -> Regression:
    """Runs G = r + γ [V̂(s′) + c′ (G′ − Q̂(s′, a′))] backwards over each window.

    Where the trace stops, it bootstraps from the target critics.

    Args:
        terms: Gives the discounts, and says where each trace stops.
        reward: r.
        next_value: V̂(s′).
        next_q: Q̂(s′, a′).
        coefficient: c′, as one number or one for each row.
    """
    follows = terms.continues.at[-1].set(0) > 0
    trace = jnp.where(follows, coefficient, 0)
    next_value = jnp.where(follows, next_value, terms.next_value)
    return Regression(doubly_robust_returns(reward, terms.discount, next_value, next_q, trace), trace)


def trace_coefficients(terms: Terms, config: Config) -> Float[Array, "window windows"]:
    """Returns c′ = λ · min(c_max, ρ′)^p, for the action logged at each s′."""
    return trace_coefficient(terms.next_log_ratio, config.trace_lambda, config.ratio_power, config.ratio_cap)


def doubly_robust(terms: Terms, config: Config) -> Regression:
    """The default: the recursion on denoised rewards, with the target critics as Q̂."""
    return traced(terms, terms.denoised_reward, terms.next_value, terms.next_q, trace_coefficients(terms, config))


def peng(terms: Terms, config: Config) -> Regression:
    """Peng's Q(λ), which needs no ratios."""
    return traced(terms, terms.denoised_reward, terms.next_value, terms.next_value, config.trace_lambda)


def one_step(terms: Terms, config: Config) -> Regression:
    return Regression(terms.denoised_reward + terms.discount * terms.next_value)


MAIN_TARGETS = {
    "dr": CriticTarget(doubly_robust),
    "peng": CriticTarget(peng),
    "reward-model": CriticTarget(one_step),
    "td": CriticTarget(one_step, "none"),
}
