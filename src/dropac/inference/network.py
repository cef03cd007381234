"""The networks. Each has `init` and `apply`, and the same forward pass acts in NumPy and trains in JAX."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from dropac.maths.arrays import Array, namespace

if TYPE_CHECKING:
    from dropac.inference.export import Graph

_ZERO = np.zeros((), np.float32)
"""An array, because NumPy converts a Python number anew at every call."""
_MANY_FEATURES = 64
"""From this many on, it is quicker to multiply a critic's features and its action separately."""


class Layer(NamedTuple):
    weight: Array
    bias: Array


Params: TypeAlias = tuple[Layer, ...]
Affine: TypeAlias = Callable[[Array, Layer], Array]


def as_params(layers: Iterable[Sequence[Array]]) -> Params:
    """Returns the parameters that a file stored as plain tuples."""
    return tuple(Layer(*layer) for layer in layers)


def plain_affine(x: Array, layer: Layer) -> Array:
    return x.dot(layer.weight) + layer.bias


@dataclass(frozen=True)
class MLP:
    """A multilayer perceptron with ReLU activations."""

    hidden: tuple[int, ...]
    outputs: int
    rms_norm: bool = False
    """Whether each hidden layer is divided by its root mean square."""

    def init(self, rng: np.random.Generator, inputs: int, zero_output: bool = False) -> Params:
        """Returns random parameters. With `zero_output`, the network starts by giving 0 for every input."""
        layers = []
        for fan_in, fan_out in itertools.pairwise([inputs, *self.hidden, self.outputs]):
            values = rng.uniform(-1, 1, (fan_in + 1, fan_out)).astype(np.float32) * fan_in**-0.5
            layers.append(Layer(values[:-1], values[-1]))
        if zero_output:
            layers[-1] = Layer(*map(np.zeros_like, layers[-1]))
        return tuple(layers)

    def apply(self, params: Params, x: Array, affine: Affine = plain_affine) -> Array:
        """Maps [..., inputs] to [..., outputs]."""
        return affine(self.last_hidden(params, x, affine), params[-1])

    def last_hidden(self, params: Params, x: Array, affine: Affine = plain_affine) -> Array:
        xp = namespace(x)
        for layer in params[:-1]:
            x = affine(x, layer)
            if self.rms_norm:
                x = x * (1 / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))
            # The same ReLU twice: `maximum` is quicker in NumPy, and `where` has the cheaper gradient in JAX.
            x = np.maximum(x, _ZERO) if xp is np else xp.where(x <= 0, 0.0, x)
        return x

    def scale_output(self, params: Params, factor: Array) -> Params:
        """Returns the parameters with which every output is `factor` times as large."""
        return (*params[:-1], Layer(params[-1].weight * factor, params[-1].bias * factor))

    def to_onnx(self, graph: "Graph", params: Params, x: str) -> str:
        assert not self.rms_norm, "Only critics are normalised, and they are not exported."
        for layer in params[:-1]:
            x = graph.op("Relu", graph.op("Gemm", x, *layer))
        return graph.op("Gemm", x, *params[-1])


@dataclass(frozen=True)
class QNetwork:
    """Q(s, a). It reads a continuous action, and has an output for each discrete one."""

    actions: int
    discrete: bool
    hidden: tuple[int, ...]
    rms_norm: bool

    @functools.cached_property
    def mlp(self) -> MLP:
        return MLP(self.hidden, self.actions if self.discrete else 1, self.rms_norm)

    def init(self, rng: np.random.Generator, features: int, zero_output: bool = False) -> Params:
        return self.mlp.init(rng, features if self.discrete else features + self.actions, zero_output)

    def apply(self, params: Params, features: Array, action: Array | None, affine: Affine = plain_affine) -> Array:
        """Maps [..., features] and [..., actions] to [...].

        A discrete action is one-hot, or probabilities for the expected Q. None gives every action's Q.
        """
        inputs = features if self.discrete else namespace(features).concatenate([features, action], -1)
        return self._chosen(self.mlp.apply(params, inputs, affine), action)

    def min_q(self, ensemble: Sequence[Params], features: Array, action: Array | None) -> Array:
        """As `apply`, for the lowest of several networks' estimates."""
        minimum = namespace(features).minimum
        if self.discrete:
            lowest = functools.reduce(minimum, (self.mlp.apply(params, features) for params in ensemble))
            return self._chosen(lowest, action)
        q = self._of_action if features.shape[-1] >= _MANY_FEATURES else self.apply
        return functools.reduce(minimum, (q(params, features, action) for params in ensemble))

    def _of_action(self, params: Params, features: Array, action: Array) -> Array:
        """As `apply`, with the features folded into the first bias.

        A compiler then computes their part once for all actions, and leaves it out of the action's gradient.
        """
        (weight, bias), count = params[0], features.shape[-1]
        first = Layer(weight[count:], plain_affine(features, Layer(weight[:count], bias)))
        return self.mlp.apply((first, *params[1:]), action)[..., 0]

    def _chosen(self, outputs: Array, action: Array | None) -> Array:
        if not self.discrete:
            return outputs[..., 0]
        return outputs if action is None else (outputs * action).sum(-1)
