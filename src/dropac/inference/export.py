"""A policy as an ONNX graph: raw observations in, deterministic actions in the environment's units out."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dropac.errors import import_extra
from dropac.inference.actions import Choices
from dropac.inference.archive import write_atomically
from dropac.inference.encoder import Encoder
from dropac.inference.fields import Column
from dropac.inference.policy import CLOSED_LOGIT, Policy
from dropac.inference.preparation import Preparation

if TYPE_CHECKING:
    from dropac.agents.agent import Agent

# ONNX's own defaults are newer than onnxruntime reads.
_OPSET, _IR_VERSION = 17, 8
_MASKS = "action_masks"
_STATE, _NEXT_STATE = "state", "next_state"


class Port(NamedTuple):
    """An input of the model."""

    name: str
    dtype: type
    shape: tuple[int, ...]


class Graph:
    """Collects ONNX nodes. Values are passed by name, and an array becomes a constant."""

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

    def columns(self, value: str, start: int, stop: int) -> str:
        return self.op("Gather", value, np.arange(start, stop), axis=1)

    def port(self, name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self._element_type(dtype), ["batch", *shape])

    def serialised(self, inputs: list[Any], outputs: list[Any]) -> bytes:
        helper = self.onnx.helper
        graph = helper.make_graph(self.nodes, "policy", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, producer_name="dropac", opset_imports=opsets, ir_version=_IR_VERSION)
        self.onnx.checker.check_model(model)
        return model.SerializeToString()

    def _constant(self, value: np.ndarray) -> str:
        self.constants.append(self.onnx.numpy_helper.from_array(value, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def _element_type(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def export_onnx(policy: "Policy | Agent", path: str | os.PathLike[str]) -> Path:
    """Writes the policy's deterministic action as an ONNX model, and returns the file's path.

    Args:
        policy: An agent, or a policy.
        path: The file to write. Each part of the observation is an input, and the output is `action`.
            A policy with a history also takes `state`, which is all 0 at an episode's start, and gives `next_state`.
    """
    policy = policy if isinstance(policy, Policy) else policy.policy
    graph, actions, history = Graph(), policy.spaces.actions, policy.history
    features = _features(graph, policy, _observation_ports(policy))
    x = policy.encoder.scaling_onnx(graph, history.stacked_onnx(graph, features, _STATE) if history else features)
    outputs = policy.trees.to_onnx(graph, x) if policy.trees else policy.network.to_onnx(graph, policy.actor, x)
    # The first outputs give the deterministic action; any others are spreads.
    head = graph.columns(outputs, 0, actions.size)
    if policy.masked and isinstance(actions, Choices):
        head = graph.op("Where", actions.open_choices_onnx(graph, _MASKS), head, CLOSED_LOGIT)
    actions.to_onnx(graph, head)
    results = [graph.port("action", actions.dtype, actions.shape)]
    if history:
        unit = graph.op("Hardmax" if actions.discrete else "Tanh", head)
        history.next_state_onnx(graph, features, _STATE, unit, output=_NEXT_STATE)
        results.append(graph.port(_NEXT_STATE, np.float32, (history.onnx_state_size,)))
    model = graph.serialised([graph.port(*port) for port in input_ports(policy)], results)
    write_atomically(Path(path), lambda partial: partial.write_bytes(model))
    return Path(path)


def onnx_inputs(policy: "Policy | Agent", observation: Any) -> dict[str, np.ndarray]:
    """Returns observations as the exported model takes them: a batch for each of its observation inputs, by name.

    Args:
        policy: The agent or policy that was exported.
        observation: One observation or a batch. For a policy from a log: named columns, such as a data frame.
    """
    policy = policy if isinstance(policy, Policy) else policy.policy
    layout = policy.spaces.observations
    arrays = [part.flatten(observation) for part in layout.parts] or [layout.features(observation)]
    pairs = zip(_observation_ports(policy), arrays, strict=True)
    return {port.name: array.reshape(-1, *port.shape).astype(port.dtype) for port, array in pairs}


def input_ports(policy: Policy) -> list[Port]:
    """Returns the model's inputs. A policy that was trained with open actions must be told them."""
    actions = policy.spaces.actions
    masks = [Port(_MASKS, np.bool_, (actions.mask_size,))] if policy.masked and isinstance(actions, Choices) else []
    state = [Port(_STATE, np.float32, (policy.history.onnx_state_size,))] if policy.history else []
    return _observation_ports(policy) + state + masks


def _observation_ports(policy: Policy) -> list[Port]:
    """A policy that knows only a log's columns takes that log's features."""
    layout = policy.spaces.observations
    origin = -layout.unscaled_encoder().mean
    # Rounding the input to float32 would then move a feature by a thousandth of its spread.
    needs_float64 = (np.spacing(np.abs(origin)) * policy.encoder.inverse_spread[: len(origin)] > 1e-3).any()
    real = np.float64 if needs_float64 else np.float32
    ports = [Port(part.name, np.int64 if part.ranges else real, part.shape) for part in layout.parts]
    return ports or [Port("observation", real, (layout.row_size,))]


def _features(graph: Graph, policy: Policy, inputs: list[Port]) -> str:
    """Adds the steps from the inputs to unscaled features, centred before the cast as `ObservationLayout` does."""
    layout = policy.spaces.observations
    flat = [graph.op("Reshape", port.name, np.array([-1, math.prod(port.shape)])) for port in inputs]
    numbers = graph.op("Concat", *(graph.cast(each, np.float64) for each in flat), axis=1)
    origin = np.zeros(len(layout.categories)) if layout.origin is None else layout.origin
    if layout.parts:
        preparation = layout.preparation
        numbers = graph.op("Sub", numbers, layout.first_categories.astype(np.float64))
    else:
        # Categories that arrive one-hot pass as so many numbers.
        columns = [Column(each.name, typical=0.0) if each.n_one_hot else each for each in layout.columns]
        widths = [each.width for each in layout.columns]
        preparation = Preparation([column for column, width in zip(columns, widths, strict=True) for _ in range(width)])
        origin = np.repeat(origin, np.pad(widths, (0, len(origin) - len(widths)), constant_values=1))
    if layout.schema is not None:
        numbers = preparation.to_onnx(graph, numbers)
    values = graph.cast(graph.op("Sub", numbers, origin), np.float32)
    return Encoder.identity(preparation.categories).one_hot_onnx(graph, values)
