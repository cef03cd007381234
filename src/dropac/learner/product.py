"""A layer's matrix product, whose weight gradient XLA would otherwise compute slowly on the CPU."""

import jax
from jax.lax import optimization_barrier, platform_dependent

from dropac.maths.arrays import Array


@jax.custom_vjp
def trained_product(x: Array, weight: Array) -> Array:
    return x @ weight


def _backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = saved
    return gradient @ weight.T, platform_dependent(
        x, gradient, cpu=_with_copied_transpose, default=lambda x, g: x.T @ g
    )


def _with_copied_transpose(x: Array, gradient: Array) -> Array:
    """XLA's quick kernels do not take a transposed left side. The barriers keep it from folding the copy away."""
    if gradient.shape[1] < x.shape[1]:
        # A few long rows are several times quicker than many short ones.
        return optimization_barrier(optimization_barrier(gradient.T) @ x).T
    return optimization_barrier(x.T) @ gradient


trained_product.defvjp(lambda x, weight: (x @ weight, (x, weight)), _backward)
