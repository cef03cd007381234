"""Multilayer perceptrons. The same forward pass acts in NumPy and trains in JAX."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dropac.inference.encoder import Encoder as Encoder
from dropac.maths.arrays import Array, namespace

_ZERO = np.zeros((), np.float32)
"""NumPy converts a Python number anew at every call."""


class Layer(NamedTuple):
    weight: Array
    bias: Array


Network: TypeAlias = tuple[Layer, ...]
Affine: TypeAlias = Callable[[Array, Layer], Array]


def initial_network(rng: np.random.Generator, sizes: Sequence[int]) -> Network:
    def layer(inputs: int, outputs: int) -> Layer:
        values = rng.uniform(-1, 1, (inputs + 1, outputs)).astype(np.float32) * inputs**-0.5
        return Layer(values[:-1], values[-1])

    return tuple(itertools.starmap(layer, itertools.pairwise(sizes)))


def as_network(layers: Iterable[Sequence[Array]]) -> Network:
    return tuple(Layer(*layer) for layer in layers)


def plain_affine(x: Array, layer: Layer) -> Array:
    return x.dot(layer.weight) + layer.bias


def forward(network: Network, x: Array, rms_norm: bool = False, affine: Affine = plain_affine) -> Array:
    """[..., inputs] to [..., outputs]."""
    return affine(last_hidden(network, x, rms_norm, affine), network[-1])


def last_hidden(network: Network, x: Array, rms_norm: bool = False, affine: Affine = plain_affine) -> Array:
    xp = namespace(x)
    for layer in network[:-1]:
        x = affine(x, layer)
        if rms_norm:
            x = x * (1 / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))
        # The same ReLU twice: `maximum` is quicker in NumPy, and `where` has the cheaper gradient in JAX.
        x = np.maximum(x, _ZERO) if xp is np else xp.where(x <= 0, 0.0, x)
    return x


def initial_critic(
    rng: np.random.Generator, features: int, actions: int, discrete: bool, hidden: Sequence[int]
) -> Network:
    """A critic reads a continuous action, and has an output for each discrete one."""
    return initial_network(rng, [features, *hidden, actions] if discrete else [features + actions, *hidden, 1])


def min_q(
    critics: Sequence[Network],
    observation: Array,
    action: Array | None,
    rms_norm: bool,
    affine: Affine = plain_affine,
) -> Array:
    """The lowest of the critics' Q, for [..., features] and [..., actions], as [...].

    A discrete action is one-hot, or probabilities for the expected Q. None gives every one's Q, as [..., actions].
    """
    xp, discrete = namespace(observation), len(critics[0][0].weight) == observation.shape[-1]
    inputs = observation if discrete else xp.concatenate([observation, action], -1)
    lowest = functools.reduce(xp.minimum, (forward(critic, inputs, rms_norm, affine) for critic in critics))
    if not discrete:
        return lowest[..., 0]
    return lowest if action is None else (lowest * action).sum(-1)
