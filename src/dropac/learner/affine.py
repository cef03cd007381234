"""A layer under training, whose gradients XLA would otherwise compute slowly on the CPU."""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier, platform_dependent

from dropac.inference.network import Layer, plain_affine
from dropac.maths.arrays import Array


def _backward(saved: tuple[Array, Layer], gradient: Array) -> tuple[Array, Layer]:
    x, layer = saved
    own = platform_dependent(x, gradient, cpu=_as_quick_products, default=lambda x, g: Layer(x.T @ g, g.sum(0)))
    return gradient @ layer.weight.T, own


def _as_quick_products(x: Array, gradient: Array) -> Layer:
    """XLA's quick kernels take neither a sum nor a transposed left side. The barriers keep it from going back."""
    bias = optimization_barrier(jnp.ones(len(x))) @ gradient
    if gradient.shape[1] < x.shape[1]:
        # A few long rows are several times quicker than many short ones.
        return Layer(optimization_barrier(optimization_barrier(gradient.T) @ x).T, bias)
    return Layer(optimization_barrier(x.T) @ gradient, bias)


trained_affine = jax.custom_vjp(plain_affine)
trained_affine.defvjp(lambda x, layer: (plain_affine(x, layer), (x, layer)), _backward)
