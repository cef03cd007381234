"""A policy as an ONNX graph: raw observations in, deterministic actions in the environment's units out."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from dropac.errors import import_extra
from dropac.inference.actions import BoxActions, Choices
from dropac.inference.archive import write_atomically
from dropac.inference.fields import Part
from dropac.inference.policy import Policy

# ONNX's own defaults are newer than onnxruntime reads.
_OPSET, _IR_VERSION = 17, 8


class _Graph:
    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx", "Export")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def op(self, kind: str, *inputs: str | np.ndarray, output: str | None = None, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = output or f"{kind}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=self._element_type(dtype))

    def port(self, name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self._element_type(dtype), ["batch", *shape])

    def serialised(self, inputs: list[Any], output: Any) -> bytes:
        helper = self.onnx.helper
        graph = helper.make_graph(self.nodes, "policy", inputs, [output], self.constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, producer_name="dropac", opset_imports=opsets, ir_version=_IR_VERSION)
        self.onnx.checker.check_model(model)
        return model.SerializeToString()

    def _constant(self, value: np.ndarray) -> str:
        self.constants.append(self.onnx.numpy_helper.from_array(value, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def _element_type(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def export_onnx(policy: Policy, path: str | os.PathLike[str]) -> Path:
    """Each part of the observation is an input, float32 or (for categories) int64; the output is `action`."""
    graph, parts, actions = _Graph(), policy.spaces.observations.parts, policy.spaces.actions
    x = graph.op("Concat", *(_features(graph, part) for part in parts), axis=1)
    mean, inverse_spread, limit = policy.encoder
    x = graph.op("Min", graph.op("Max", graph.op("Mul", graph.op("Sub", x, mean), inverse_spread), -limit), limit)
    for weight, bias in policy.actor[:-1]:
        x = graph.op("Relu", graph.op("Gemm", x, weight, bias))
    weight, bias = policy.actor[-1]
    # The head's first outputs give the deterministic action; any others are spreads.
    head = graph.op("Gemm", x, weight[:, : actions.size], bias[: actions.size])
    _choice(graph, head, actions) if isinstance(actions, Choices) else _box_action(graph, head, actions)
    inputs = [graph.port(part.name, np.int64 if part.ranges else np.float32, part.shape) for part in parts]
    model = graph.serialised(inputs, graph.port("action", actions.dtype, actions.shape))
    write_atomically(Path(path), lambda partial: partial.write_bytes(model))
    return Path(path)


def _features(graph: _Graph, part: Part) -> str:
    flat = graph.op("Reshape", part.name, np.array([-1, math.prod(part.shape)]))
    if part.ranges is None:
        return flat
    elements, switches = part.categories
    return graph.cast(graph.op("Equal", graph.op("Gather", flat, elements, axis=1), switches), np.float32)


def _box_action(graph: _Graph, head: str, actions: BoxActions) -> None:
    unit = graph.cast(graph.op("Tanh", head), np.float64)
    action = graph.op("Add", graph.op("Mul", unit, actions.radius), actions.centre)
    if actions.whole_numbers:
        action = graph.op("Round", action)
    action = graph.op("Min", graph.op("Max", action, actions.bounds[0]), actions.bounds[1])
    graph.op("Reshape", graph.cast(action, actions.dtype), np.array([-1, *actions.shape]), output="action")


def _choice(graph: _Graph, head: str, actions: Choices) -> None:
    graph.op("Gather", actions.labels, graph.op("ArgMax", head, axis=1, keepdims=0), output="action")
