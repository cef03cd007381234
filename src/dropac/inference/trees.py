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
_UNSUPPORTED = np.array(100, np.float32)
"""Ranks an unsupported action below any prediction. If only such actions are open, the likeliest is taken."""
_BOUND = np.array(1 - 1e-7, np.float32)
"""The largest action whose inverse tanh is finite."""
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

    def times(self, factor: float) -> "Ensemble":
        return self._replace(bias=factor * self.bias, weight=factor * self.weight, leaves=factor * self.leaves)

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


class Levels(NamedTuple):
    """A finite set of continuous actions for each observation, as points of the unit box."""

    centre: Ensemble
    """The logging policy's mean action."""
    shifts: np.ndarray
    """[levels, dimensions]: each level's distance from the centre."""
    log_spreads: np.ndarray
    """The rest of a head, after the means. It is empty for a distribution that needs none."""

    def unit(self, features: np.ndarray, choices: np.ndarray) -> np.ndarray:
        return (self.centre(features) + self.shifts[choices]).clip(-_BOUND, _BOUND)

    def head(self, features: np.ndarray, choices: np.ndarray) -> np.ndarray:
        spreads = np.broadcast_to(self.log_spreads, (len(features), len(self.log_spreads)))
        return np.hstack([np.arctanh(self.unit(features, choices)), spreads])

    def nearest(self, features: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Returns the index of the level nearest to each of [rows, dimensions] actions."""
        return (np.square(self.shifts).sum(1) - 2 * (unit - self.centre(features)) @ self.shifts.T).argmin(1)

    def to_onnx(self, graph: "Graph", features: str, ranks: str) -> str:
        shifts = graph.op("Gather", self.shifts, graph.op("ArgMax", ranks, axis=1, keepdims=0))
        unit = graph.op("Add", self.centre.to_onnx(graph, features), shifts)
        return graph.op("Atanh", graph.op("Clip", unit, np.array(-_BOUND), _BOUND))


class TreeActor(NamedTuple):
    """Takes the action with the highest predicted reward, among those that the log supports for the observation."""

    features: np.ndarray
    """The indices of the encoder's features that the models read."""
    rewards: RewardModel
    support: Ensemble
    """Has an output for each action, which is negative where the logging policy next to never took it."""
    levels: Levels | None = None
    """For continuous actions: those among which it chooses."""

    @classmethod
    def from_tree(cls, tree: Sequence[Any]) -> "TreeActor":
        features, (terms, *rewards), support, levels = tree
        levels = levels and Levels(Ensemble(*levels[0]), *levels[1:])
        return cls(features, RewardModel(Ensemble(*terms), *rewards), Ensemble(*support), levels)

    def head(self, features: np.ndarray) -> np.ndarray:
        """Maps the encoder's [..., features] to what an actor's network would give."""
        own = np.atleast_2d(features)[:, self.features]
        ranks = self.ranks(own)
        head = ranks * _SHARPNESS if self.levels is None else self.levels.head(own, ranks.argmax(1))
        return head if features.ndim > 1 else head[0]

    def ranks(self, own_features: np.ndarray) -> np.ndarray:
        """Returns [rows, actions] numbers that are in the order of the policy's preference."""
        rewards = self.rewards
        predicted = rewards.trust * rewards.raw(own_features) + rewards.offsets
        support = self.support(own_features)
        return np.where(support < 0, support - _UNSUPPORTED, predicted)

    def q(self, features: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Returns the predicted reward of one-hot actions, or of the level nearest to each continuous one."""
        own, unit = np.atleast_2d(features)[:, self.features], np.atleast_2d(unit)
        choices = unit.argmax(1) if self.levels is None else self.levels.nearest(own, unit)
        return self.rewards(own)[np.arange(len(own)), choices].reshape(features.shape[:-1])[()]

    def to_onnx(self, graph: "Graph", features: str) -> str:
        """Adds the steps from the encoder's features to a head with the same deterministic action as `head`."""
        own = graph.op("Gather", features, self.features, axis=1)
        raw = graph.op("Sigmoid", graph.op("MatMul", self.rewards.terms.to_onnx(graph, own), self.rewards.basis))
        predicted = graph.op("Add", graph.op("Mul", raw, self.rewards.trust), self.rewards.offsets)
        support = self.support.to_onnx(graph, own)
        unsupported = graph.op("Less", support, np.zeros((), np.float32))
        ranks = graph.op("Where", unsupported, graph.op("Sub", support, _UNSUPPORTED), predicted)
        return ranks if self.levels is None else self.levels.to_onnx(graph, own, ranks)
