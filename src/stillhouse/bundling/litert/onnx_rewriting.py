"""Rewrite an ONNX graph, without changing its function, into the form that converts best."""

import copy
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from stillhouse.export.onnx_graph import get_attributes, get_constants, replace_graph
from stillhouse.export.unfamiliarity import GUARD_PREFIX
from stillhouse.inference.onnx_runtime import onnxruntime

# LiteRT has no Erf, and runs one HardSwish faster than its four parts.
GELU_CHAIN = ("Div", "Erf", "Add", "Mul", "Mul")
HARD_SWISH_CHAIN = ("HardSigmoid", "Mul")


def rewrite_for_floats(model: onnx.ModelProto) -> onnx.ModelProto:
    model = simplify_graph(model)
    fuse_chains(model.graph, GELU_CHAIN, "Gelu")
    fuse_chains(model.graph, HARD_SWISH_CHAIN, "HardSwish")
    return model


def rewrite_for_integers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Express per-channel arithmetic as 1×1 depthwise convolutions, the only operators with a scale for each channel.

    They round their constants less, and they let `equalization` rescale the channels on both of their sides.
    """
    model = simplify_graph(model)
    fuse_chains(model.graph, HARD_SWISH_CHAIN, "HardSwish")
    rewriter = NodeRewriter(model.graph)
    for node in model.graph.node:
        rewriter.rewrite_node(node)
    model = replace_graph(model, rewriter.nodes, rewriter.constants)
    model = simplify_graph(model)  # folds each Mul, Add and BatchNormalization into the convolution before it
    fuse_chains(model.graph, GELU_CHAIN, "Gelu")
    return model


class NodeRewriter:
    """Collects the `nodes` and `constants` of the result of `rewrite_for_integers`."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.shapes = get_shapes(graph)
        self.constants = get_constants(graph)
        self.nodes: list[onnx.NodeProto] = []

    def rewrite_node(self, node: onnx.NodeProto) -> None:
        source, shape = node.input[0], self.shapes[node.output[0]]
        if len(shape) != 4:
            self.nodes.append(node)
            return
        self._node_name, self._channel_count = node.name, shape[1]
        operand = self.constants.get(node.input[-1], np.empty(0))
        if node.op_type == "HardSwish":  # x/6 × ReLU6(6 × x/6 + 3), where the preceding convolution computes x/6
            sixth = self._add_node("Mul", source, 1 / 6)
            self._add_node("Mul", sixth, self._add_gate(self._add_scaling(sixth, 6)))
        elif node.op_type == "HardSigmoid" and np.isclose(get_attributes(node).get("alpha", 0), 1 / 6):
            self._add_node("Mul", self._add_gate(source), 1 / 6)
        elif node.op_type == "Mul" and operand.shape[-3:] == (shape[1], 1, 1):
            self._add_scaling(source, operand, group_count=self.shapes[source][1])  # 1 if it broadcasts grey to RGB
        elif node.op_type == "BatchNormalization":
            self._add_node(node.op_type, self._add_scaling(source, 1), *node.input[1:], **get_attributes(node))
        elif node.op_type == "GlobalAveragePool" and node.name.startswith(GUARD_PREFIX):
            self._add_scaling(self._add_node(node.op_type, source), 1)
        else:
            self.nodes.append(node)
            return
        self.nodes[-1].output[0] = node.output[0]

    def _add_node(self, op_type: str, *inputs: str | np.ndarray | float, **attributes: Any) -> str:
        """Each of `inputs` is a tensor's name or a constant. Returns the name of the output."""
        name = f"{self._node_name}/{len(self.nodes)}"
        input_names = [value if isinstance(value, str) else f"{name}.{index}" for index, value in enumerate(inputs)]
        for input_name, value in zip(input_names, inputs, strict=True):
            if not isinstance(value, str):
                self.constants[input_name] = np.asarray(value, np.float32)
        self.nodes.append(helper.make_node(op_type, input_names, [name], name, **attributes))
        return name

    def _add_scaling(self, source: str, factors: np.ndarray | float, group_count: int | None = None) -> str:
        weight = np.broadcast_to(np.ravel(factors), self._channel_count).reshape(-1, 1, 1, 1)
        return self._add_node("Conv", source, weight, group=group_count or self._channel_count)

    def _add_gate(self, source: str) -> str:
        """ReLU6(`source` + 3). The offset has one value for each channel, or it would not be folded into a bias."""
        return self._add_node("Clip", self._add_node("Add", source, np.full((self._channel_count, 1, 1), 3)), 0, 6)


def get_shapes(graph: onnx.GraphProto) -> dict[str, tuple[int, ...]]:
    return {
        value.name: tuple(dimension.dim_value for dimension in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.output, *graph.value_info)
    }


def simplify_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of `model` for a batch of one, with constants and batch normalisation folded, and every shape known."""
    model = copy.deepcopy(model)
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(temporary_directory, "simplified.onnx"))
        options.log_severity_level = 4
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.shape_inference.infer_shapes(onnx.load(options.optimized_model_filepath), data_prop=True)


def map_consumers(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)
    return consumers


def fuse_chains(graph: onnx.GraphProto, op_types: tuple[str, ...], fused_op_type: str) -> None:
    """Replace each chain of `op_types` that multiplies its own input by a function of it with one `fused_op_type`."""
    consumers = map_consumers(graph)
    for first in [node for node in graph.node if node.op_type == op_types[0]]:
        chain = [first]
        while len(chain) < len(op_types) and len(consumers[chain[-1].output[0]]) == 1:
            chain += consumers[chain[-1].output[0]]
        source = first.input[0]
        if tuple(node.op_type for node in chain) == op_types and any(source in node.input for node in chain[1:]):
            chain[-1].CopyFrom(helper.make_node(fused_op_type, [source], chain[-1].output, chain[-1].name))
            for node in chain[:-1]:
                graph.node.remove(node)
