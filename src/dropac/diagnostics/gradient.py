"""The policy gradient at the fixed pairs.

It is taken in its score-function form, which needs Q only at the pairs. So a critic and the rollouts go through
one linear map, and all that differs between their gradients comes from Q.
"""

import jax
import numpy as np

from dropac.diagnostics.pairs import Pairs
from dropac.diagnostics.sampling import errors, variance, variance_of_mean
from dropac.inference.network import Network, forward
from dropac.maths.arrays import Array
from dropac.maths.distributions import Distribution
from dropac.runs.checkpoint import Snapshot


def policy_gradients(loop: Snapshot, pairs: Pairs, values: np.ndarray) -> np.ndarray:
    """[draws, parameters] from `values`, [draws, states, actions]: the mean of ∇ log π(a|s) · (Q(s, a) − V(s))."""
    advantages = values - (pairs.weights * values).sum(-1, keepdims=True)
    actor, gradients = loop.policy.actor, []
    for weighted in (pairs.weights * advantages / len(pairs.weights)).astype(np.float32):
        gradient = _weighted_score(loop.learner.distribution, actor, pairs.observation, pairs.latents, weighted)
        gradients.append(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)], dtype=float))
    return np.array(gradients)


def _weighted_log_prob(
    distribution: Distribution, actor: Network, observation: Array, latents: Array, weight: Array
) -> Array:
    return (weight * distribution.log_prob(forward(actor, observation)[:, None], latents)).sum()


_weighted_score = jax.jit(jax.grad(_weighted_log_prob, 1), static_argnums=0)


def gradient_figures(refitted: np.ndarray, reference: np.ndarray | None, own: np.ndarray) -> dict[str, float]:
    """In units of the reference's length or, with none, of that of the run's `own` critic's gradient."""
    unit = np.linalg.norm((own if reference is None else reference).mean(0))
    lengths = np.linalg.norm(refitted, axis=1)
    if not (unit > 0 and np.isfinite(lengths).all() and lengths.all()):
        return {}
    figures = {"gradient_variance": variance(refitted).sum() / unit**2}
    if reference is not None:
        # The reference's noise stays in. It is often the larger part, and taking it off would then report no bias.
        distance = errors(refitted, reference.mean(0, keepdims=True)).rms_bias * np.sqrt(refitted.shape[1])
        figures["gradient_bias"] = distance / unit
        figures["gradient_cosine"] = np.mean(refitted @ reference.mean(0) / lengths) / unit
    return {name: float(value) for name, value in figures.items()}


def relative_error(gradients: np.ndarray) -> float | None:
    """The standard error of their mean, over its length."""
    length = np.linalg.norm(gradients.mean(0))
    return float(np.sqrt(variance_of_mean(gradients).sum()) / length) if length > 0 else None
