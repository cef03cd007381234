"""The critic's regression."""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier, platform_dependent
from jaxtyping import Float

from dropac.inference.network import Layer, Network, min_q, plain_affine
from dropac.learner.state import TrainState
from dropac.maths.arrays import Array


def regress_critics(
    critics: TrainState,
    observation: Float[Array, "rows features"],
    action: Float[Array, "rows actions"],
    returns: Float[Array, " rows"],
    learning_rate: Array,
    rms_norm: bool,
) -> tuple[TrainState, Float[Array, ""], Float[Array, ""]]:
    """One gradient step of every critic towards `returns`. Also gives the mean squared error and mean Q."""

    def loss(networks: tuple[Network, ...]) -> tuple[Array, Array]:
        # Separate arrays are faster on the CPU than a `vmap` over the critics.
        values = [min_q([network], observation, action, rms_norm, trained_affine) for network in networks]
        return sum(jnp.mean((value - returns) ** 2) for value in values) / len(values), values[0].mean()

    (error, mean_q), gradient = jax.value_and_grad(loss, has_aux=True)(critics.params)
    return critics.apply_gradients(gradient, learning_rate), error, mean_q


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
