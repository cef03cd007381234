"""The doubly robust recursion (Jiang & Li 2016, shifted by one step so that it estimates Q)."""

import math

from jaxtyping import Float

from dropac.maths.arrays import Array, namespace


def doubly_robust_returns(
    reward: Float[Array, "time ..."],
    discount: Float[Array, "time ..."],
    next_value: Float[Array, "time ..."],
    next_q: Float[Array, "time ..."],
    trace: Float[Array, "time ..."],
) -> Float[Array, "time ..."]:
    """G = r + discount · [V̂(s′) + c′ (G′ − Q̂(s′, a′))], backwards over the first axis.

    `trace` is c′, the coefficient of the action logged at s′. The last row has no G′, so its trace is unused.
    """
    returns = [reward[-1] + discount[-1] * next_value[-1]]
    for t in reversed(range(len(reward) - 1)):
        returns.append(reward[t] + discount[t] * (next_value[t] + trace[t] * (returns[-1] - next_q[t])))
    return namespace(reward).stack(returns[::-1])


def trace_coefficient(
    log_ratio: Float[Array, "*rows"], trace_lambda: Array, power: Array, cap: float
) -> Float[Array, "*rows"]:
    """c = λ · min(c_max, ρ)^p. With p = 1 and c_max = 1 this is Retrace (Munos et al. 2016)."""
    xp = namespace(log_ratio)
    return trace_lambda * xp.exp(power * xp.minimum(log_ratio, math.log(cap)))


def trace_lengths(trace: Float[Array, "time ..."]) -> Float[Array, "time ..."]:
    """Returns how many rewards each row's return holds, weighted by the trace: 1 for a one-step target."""
    xp = namespace(trace)
    one, zero = xp.ones_like(trace), xp.zeros_like(trace)
    return doubly_robust_returns(one, one, zero, zero, trace)
