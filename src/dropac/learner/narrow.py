"""A matrix product with few outputs, whose weight gradient XLA would otherwise compute slowly on the CPU."""

import jax
from jax.lax import optimization_barrier

from dropac.maths.arrays import Array


@jax.custom_vjp
def narrow_product(x: Array, weight: Array) -> Array:
    return x @ weight


def _backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = saved
    # A few long rows are several times quicker than many short ones. The barriers keep the transposes.
    return gradient @ weight.T, optimization_barrier(optimization_barrier(gradient.T) @ x).T


narrow_product.defvjp(lambda x, weight: (x @ weight, (x, weight)), _backward)
