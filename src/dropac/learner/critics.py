"""The critic: an ensemble of Q networks, and the loss that fits them to a target's returns."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier, platform_dependent
from jaxtyping import Float

from dropac.inference.network import Layer, Params, QNetwork, plain_affine
from dropac.learner.state import Batch, TrainState
from dropac.maths.arrays import Array
from dropac.maths.stretch import slope_at, stretched

_SHORT_ROW = 64
_ROWS_TO_COMPARE = 32


@dataclass(frozen=True)
class Critic:
    """`count` networks that each regress on the same returns. Their estimate is the lowest of them."""

    network: QNetwork
    count: int = 1

    def init(self, rng: np.random.Generator, features: int, zero_output: bool = False) -> tuple[Params, ...]:
        # Separate arrays are faster on the CPU than a `vmap` over the networks.
        return tuple(self.network.init(rng, features, zero_output) for _ in range(self.count))

    def min_q(self, ensemble: tuple[Params, ...], stretch: Array, observation: Array, action: Array) -> Array:
        """Returns Q in the critic's units. For the probabilities of discrete actions, it is the expected Q."""
        if not self.network.discrete:
            return stretched(self.network.min_q(ensemble, observation, action), stretch)
        return (stretched(self.network.min_q(ensemble, observation, None), stretch) * action).sum(-1)

    def disagreement(self, ensemble: tuple[Params, ...], batch: Batch) -> Float[Array, ""]:
        """Returns the mean standard deviation between the networks. They share their returns, so it is all error."""
        rows = batch.observation[:_ROWS_TO_COMPARE], batch.action[:_ROWS_TO_COMPARE]
        return jnp.stack([self.network.apply(each, *rows) for each in ensemble]).std(0).mean()

    def loss(
        self,
        ensemble: tuple[Params, ...],
        observation: Float[Array, "batch features"],
        action: Float[Array, "batch actions"],
        returns: Float[Array, " batch"],
        stretch: Array,
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Returns the mean squared error, and the first network's mean Q."""
        values = [
            stretched(self.network.apply(each, observation, action, trained_affine), stretch) for each in ensemble
        ]
        # The weight depends on Q and not on the return, so Q still learns the mean return.
        errors = [(q - returns) / jax.lax.stop_gradient(slope_at(q, stretch)) for q in values]
        return sum(jnp.mean(error**2) for error in errors) / len(errors), values[0].mean()

    def update(
        self, state: TrainState, batch: Batch, returns: Array, stretch: Array, learning_rate: Array
    ) -> tuple[TrainState, Array, Array]:
        """Takes one gradient step towards `returns`. Returns the new state, the loss and the mean Q."""
        (loss, mean_q), gradient = jax.value_and_grad(self.loss, has_aux=True)(
            state.params, batch.observation, batch.action, returns, stretch
        )
        return state.apply_gradients(gradient, learning_rate), loss, mean_q


def _affine_backward(saved: tuple[Array, Layer], gradient: Array) -> tuple[Array, Layer]:
    x, layer = saved
    own = platform_dependent(x, gradient, cpu=_as_quick_products, default=lambda x, g: Layer(x.T @ g, g.sum(0)))
    return gradient @ layer.weight.T, own


def _as_quick_products(x: Array, gradient: Array) -> Layer:
    """XLA's quick kernels take neither a sum nor a transposed left side. The barriers stop it from undoing this."""
    bias = optimization_barrier(jnp.ones(len(x))) @ gradient
    if gradient.shape[1] < min(x.shape[1], _SHORT_ROW):
        # A few long rows are several times quicker than many short ones.
        return Layer(optimization_barrier(optimization_barrier(gradient.T) @ x).T, bias)
    return Layer(optimization_barrier(x.T) @ gradient, bias)


trained_affine = jax.custom_vjp(plain_affine)
"""A layer for any network under training. It has the same gradients, in a form that is quicker on the CPU."""
trained_affine.defvjp(lambda x, layer: (plain_affine(x, layer), (x, layer)), _affine_backward)
