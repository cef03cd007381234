"""The critic's regression."""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from dropac.inference.network import Network, lowest_value
from dropac.learner.affine import trained_affine
from dropac.learner.state import Fitted
from dropac.maths.arrays import Array


def regress_critics(
    critics: Fitted,
    observation: Float[Array, "rows features"],
    action: Float[Array, "rows actions"],
    returns: Float[Array, " rows"],
    learning_rate: Array,
    rms_norm: bool,
) -> tuple[Fitted, Float[Array, ""], Float[Array, ""]]:
    """One gradient step of every critic towards `returns`. Also gives the mean squared error and mean Q."""

    def loss(networks: tuple[Network, ...]) -> tuple[Array, Array]:
        # Separate arrays are faster on the CPU than a `vmap` over the critics.
        values = [lowest_value([network], observation, action, rms_norm, trained_affine) for network in networks]
        return sum(jnp.mean((value - returns) ** 2) for value in values) / len(values), values[0].mean()

    (error, mean_q), gradient = jax.value_and_grad(loss, has_aux=True)(critics.params)
    return critics.descend(gradient, learning_rate), error, mean_q
