"""The actor of a policy from a one-step log: a reward model of linear terms and small trees, and its best action."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from dropac.inference.export import Graph

SPLITS = 7
"""The most splits in a tree. Their answers, as the bits of one number, are an index into the tree's table."""
_BITS = (1 << np.arange(SPLITS)).astype(np.uint8)
_SHARPNESS = 1e9
"""Turns predicted rewards into logits whose softmax takes the best action."""
_UNSUPPORTED = 4.0
"""More than any difference between two predictions, so an unsupported action is taken only if no other is open."""
_COMPARISONS_AT_ONCE = 2**20


class Ensemble(NamedTuple):
    """Each output is a linear function of the features plus a sum of trees."""

    bias: np.ndarray
    """[outputs]"""
    weight: np.ndarray
    """[features, outputs]"""
    split_features: np.ndarray
    """[trees, SPLITS]"""
    thresholds: np.ndarray
    """[trees, SPLITS]. A split's bit is 1 if its feature is above the threshold."""
    leaves: np.ndarray
    """[trees, 2 ** SPLITS]: a tree's value for each combination of answers."""
    tree_outputs: np.ndarray
    """[trees]: the output to which each tree adds."""

    @classmethod
    def side_by_side(cls, parts: Sequence["Ensemble"]) -> "Ensemble":
        """Returns an ensemble with an output for each of `parts`, which have one each."""
        numbered = [part._replace(tree_outputs=part.tree_outputs + place) for place, part in enumerate(parts)]
        fields = zip(cls._fields, zip(*numbered, strict=True), strict=True)
        return cls(*(np.concatenate(arrays, int(name == "weight")) for name, arrays in fields))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Maps [rows, features] to [rows, outputs]."""
        outputs = features @ self.weight + self.bias
        if not len(self.leaves):
            return outputs
        used, first_trees = np.unique(self.tree_outputs, return_index=True)
        step = max(_COMPARISONS_AT_ONCE // self.thresholds.size, 128)
        for start in range(0, len(features), step):
            rows = slice(start, start + step)
            outputs[rows, used] += np.add.reduceat(self._tree_values(features[rows]), first_trees).T
        return outputs

    def to_onnx(self, graph: "Graph", features: str) -> str:
        linear = graph.op("Gemm", features, self.weight, self.bias)
        if not len(self.leaves):
            return linear
        above = graph.op("Greater", graph.op("Gather", features, self.split_features, axis=1), self.thresholds)
        answers = graph.cast(graph.op("MatMul", graph.cast(above, np.float32), _BITS.astype(np.float32)), np.int64)
        values = graph.op("Gather", self.leaves.ravel(), graph.op("Add", answers, self._table_starts))
        return graph.op("Gemm", values, np.eye(len(self.bias), dtype=np.float32)[self.tree_outputs], linear)

    @property
    def _table_starts(self) -> np.ndarray:
        return np.arange(len(self.leaves), dtype=np.int64) << SPLITS

    def _tree_values(self, features: np.ndarray) -> np.ndarray:
        """Returns [trees, rows]. In NumPy, answering every split is far quicker than walking down each tree."""
        above = np.ascontiguousarray(features.T)[self.split_features] > self.thresholds[..., None]
        answers = (above.view(np.uint8) * _BITS[:, None]).sum(1, dtype=np.uint8)
        return self.leaves.take(answers + self._table_starts[:, None])


class RewardModel(NamedTuple):
    """Predicts every action's reward, on a scale on which the log's rewards run from 0 to 1."""

    terms: Ensemble
    basis: np.ndarray
    """[terms, actions]: how much each term adds to the logit of each action's reward."""
    trust: np.ndarray
    """A scalar from 0 to 1. It multiplies a row's differences between actions, so 0 leaves only the offsets."""
    offsets: np.ndarray
    """[actions]"""

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Maps [rows, features] to [rows, actions]."""
        raw = self.raw(features)
        return self.trust * raw + self.offsets + (1 - self.trust) * raw.mean(1, keepdims=True)

    def raw(self, features: np.ndarray) -> np.ndarray:
        """Returns the predictions with full trust and no offsets."""
        return 0.5 * (1 + np.tanh(0.5 * self.terms(features) @ self.basis))


class TreeActor(NamedTuple):
    """Takes the action with the highest predicted reward, among those that the log supports for the observation."""

    features: np.ndarray
    """The indices of the encoder's features that the models read."""
    rewards: RewardModel
    support: Ensemble
    """Has an output for each action, which is negative where the logging policy next to never took it."""
    levels: np.ndarray | None = None
    """For continuous actions, [actions, dimensions]: the points of the unit box among which it chooses."""
    level_heads: np.ndarray | None = None
    """For each level, the head whose deterministic action it is."""

    @classmethod
    def from_tree(cls, tree: Sequence[Any]) -> "TreeActor":
        features, (terms, *rewards), support, *levels = tree
        return cls(features, RewardModel(Ensemble(*terms), *rewards), Ensemble(*support), *levels)

    def head(self, features: np.ndarray) -> np.ndarray:
        """Maps the encoder's [..., features] to what an actor's network would give."""
        ranks = self.ranks(np.atleast_2d(features)[:, self.features]).reshape(*features.shape[:-1], -1)
        return ranks * _SHARPNESS if self.level_heads is None else self.level_heads[ranks.argmax(-1)]

    def ranks(self, own_features: np.ndarray) -> np.ndarray:
        """Returns [rows, actions] numbers that are in the order of the policy's preference."""
        rewards = self.rewards
        predicted = rewards.trust * rewards.raw(own_features) + rewards.offsets
        return predicted - np.float32(_UNSUPPORTED) * (self.support(own_features) < 0)

    def q(self, features: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Returns the predicted reward of one-hot actions, or of the level nearest to each continuous one."""
        predicted = self.rewards(np.atleast_2d(features)[:, self.features]).reshape(*features.shape[:-1], -1)
        if self.levels is None:
            return (predicted * unit).sum(-1)
        nearest = np.square(unit[..., None, :] - self.levels).sum(-1).argmin(-1)
        return np.take_along_axis(predicted, nearest[..., None], -1)[..., 0]

    def to_onnx(self, graph: "Graph", features: str) -> str:
        """Adds the steps from the encoder's features to a head with the same deterministic action as `head`."""
        own = graph.op("Gather", features, self.features, axis=1)
        raw = graph.op("Sigmoid", graph.op("MatMul", self.rewards.terms.to_onnx(graph, own), self.rewards.basis))
        predicted = graph.op("Add", graph.op("Mul", raw, self.rewards.trust), self.rewards.offsets)
        unsupported = graph.op("Less", self.support.to_onnx(graph, own), np.zeros((), np.float32))
        lowered = graph.op("Sub", predicted, np.array(_UNSUPPORTED, np.float32))
        ranks = graph.op("Where", unsupported, lowered, predicted)
        if self.level_heads is None:
            return ranks
        return graph.op("Gather", self.level_heads, graph.op("ArgMax", ranks, axis=1, keepdims=0))
