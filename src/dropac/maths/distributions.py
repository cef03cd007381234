"""Action distributions, as functions of an actor's output, the `head`.

Densities are those of the action in the unit box [-1, 1]. A `latent` is an action in the form that the
buffer keeps, from which both its unit-box value and its density follow without loss.
"""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from dropac.maths.arrays import Array, namespace, special

LOG_STD_RANGE = (np.array(-8, np.float32), np.array(2, np.float32))
_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_LARGEST_INVERTIBLE_TANH = 1 - 1e-6


@runtime_checkable
class Distribution(Protocol):
    def mode(self, head: Array) -> Array:
        """Returns the deterministic action, in the unit box."""

    def draw(self, head: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns a sampled latent."""

    def log_prob(self, head: Array, latent: Array) -> Array: ...

    def to_unit(self, latent: Array) -> Array: ...

    def to_latent(self, unit: Array) -> Array: ...


def normal_log_density(value: Array, mean: Array, log_std: Array) -> Array:
    return -0.5 * ((value - mean) * namespace(value).exp(-log_std)) ** 2 - log_std - _LOG_SQRT_TWO_PI


@dataclass(frozen=True)
class SquashedGaussian:
    """tanh of a Gaussian. The latent is the value before the tanh, which saturates."""

    def moments(self, head: Array) -> tuple[Array, Array]:
        """Returns the mean and the log standard deviation before the tanh."""
        size, xp = head.shape[-1] // 2, namespace(head)
        return head[..., :size], xp.minimum(xp.maximum(head[..., size:], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])

    def mode(self, head: Array) -> Array:
        return namespace(head).tanh(head[..., : head.shape[-1] // 2])

    def sample(self, head: Array, noise: Array) -> Array:
        mean, log_std = self.moments(head)
        return mean + namespace(head).exp(log_std) * noise

    def draw(self, head: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.sample(head, rng.standard_normal((*head.shape[:-1], head.shape[-1] // 2), np.float32))

    def kl(self, head: Array, other_head: Array) -> Array:
        """Returns KL(this ‖ other), which the tanh does not change."""
        xp = namespace(head)
        mean, log_std = self.moments(head)
        other_mean, other_log_std = self.moments(other_head)
        mismatch = (xp.exp(2 * log_std) + (mean - other_mean) ** 2) * xp.exp(-2 * other_log_std)
        return (other_log_std - log_std + (mismatch - 1) / 2).sum(-1)

    def log_prob(self, head: Array, latent: Array) -> Array:
        log_tanh_slope = 2 * (math.log(2) - namespace(head).logaddexp(latent, -latent))
        return (normal_log_density(latent, *self.moments(head)) - log_tanh_slope).sum(-1)

    def to_unit(self, latent: Array) -> Array:
        return namespace(latent).tanh(latent)

    def to_latent(self, unit: Array) -> Array:
        return np.arctanh(np.clip(unit, -_LARGEST_INVERTIBLE_TANH, _LARGEST_INVERTIBLE_TANH))


class _LatentIsAction:
    def to_unit(self, latent: Array) -> Array:
        return latent

    def to_latent(self, unit: Array) -> Array:
        return unit


@dataclass(frozen=True)
class ClippedGaussian(_LatentIsAction):
    """A deterministic actor plus exploration noise, clipped to the box."""

    std: float

    def mode(self, head: Array) -> Array:
        return namespace(head).tanh(head)

    def draw(self, head: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (self.mode(head) + self.std * rng.standard_normal(head.shape, np.float32)).clip(-1, 1)

    def log_prob(self, head: Array, latent: Array) -> Array:
        xp, mean = namespace(head), self.mode(head)
        inside = normal_log_density(latent, mean, xp.log(xp.asarray(self.std, head.dtype)))
        mass_on_bound = special(head).log_ndtr((xp.sign(latent) * mean - 1) / self.std)
        return xp.where(xp.abs(latent) >= 1, mass_on_bound, inside).sum(-1)


@dataclass(frozen=True)
class Categorical(_LatentIsAction):
    """The softmax of the head. Actions are one-hot."""

    def mode(self, head: Array) -> Array:
        return (head.argmax(-1)[..., None] == namespace(head).arange(head.shape[-1])).astype(head.dtype)

    def draw(self, head: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.mode(head + rng.gumbel(size=head.shape)).astype(np.float32)

    def log_probs(self, head: Array) -> Array:
        xp, shifted = namespace(head), head - head.max(-1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))

    def log_prob(self, head: Array, latent: Array) -> Array:
        return (self.log_probs(head) * latent).sum(-1)
