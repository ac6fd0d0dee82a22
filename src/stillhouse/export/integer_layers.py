"""Rewrite a float graph as layers that each have an integer kernel in ONNX Runtime."""

import copy
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from stillhouse.export.onnx_graph import get_attributes, get_constants, list_network_nodes, replace_graph

WEIGHTED_OPERATORS = ("Conv", "Gemm")
COPYING_OPERATORS = ("MaxPool", "Pad", "Reshape", "Transpose")  # their outputs are input values, so they run on bytes
INTEGER_OPERATORS = (*WEIGHTED_OPERATORS, *COPYING_OPERATORS, "Add", "AveragePool", "GlobalAveragePool")
PADDING_NAME = "constant_channels"
CHANNEL_ALIGNMENT = 4  # ONNX Runtime's direct integer convolution needs a multiple of this many input channels


@dataclass(frozen=True)
class IntegerLayers:
    """A float `model` in three parts. `prefix` and `suffix` stay in float.

    A layer that a ReLU follows has that ReLU's output name, and the ReLU is omitted: its output's range starts at 0,
    so requantisation clamps it. The last layer has a weight, and its output stays in float.
    """

    model: onnx.ModelProto
    prefix: list[onnx.NodeProto]
    layers: list[onnx.NodeProto]
    suffix: list[onnx.NodeProto]
    clamped_names: set[str]  # the outputs of the omitted ReLUs


def split_layers(model: onnx.ModelProto) -> IntegerLayers | None:
    """None if the network has an operator with no integer kernel, such as hard-swish or attention."""
    model = decouple_residual_streams(fold_normalization(model))
    constants = get_constants(model.graph)
    nodes = list_network_nodes(model.graph)
    prefix = [node for node in model.graph.node if node not in nodes]
    end = max((index + 1 for index, node in enumerate(nodes) if node.op_type in WEIGHTED_OPERATORS), default=0)
    reader_counts = Counter(name for node in nodes for name in node.input)
    layers: dict[str, onnx.NodeProto] = {}  # by output name
    clamped_names = set()
    for node in copy.deepcopy(nodes[:end]):
        if is_relu(node, constants) and node.input[0] in layers and reader_counts[node.input[0]] == 1:
            layer = layers.pop(node.input[0])
            layer.output[0] = node.output[0]
            layers[node.output[0]] = layer
            clamped_names.add(node.output[0])
        elif has_integer_kernel(node, constants):
            layers[node.output[0]] = node
        else:
            return None
    return IntegerLayers(model, prefix, list(layers.values()), nodes[end:], clamped_names) if layers else None


def is_relu(node: onnx.NodeProto, constants: dict[str, np.ndarray]) -> bool:
    """ReLU6 counts: the calibrated range of its output ends at 6 or less."""
    return node.op_type == "Relu" or (node.op_type == "Clip" and constants.get(node.input[1]) == 0)


def has_integer_kernel(node: onnx.NodeProto, constants: dict[str, np.ndarray]) -> bool:
    if node.op_type not in INTEGER_OPERATORS or node.input[0] in constants:
        return False
    if node.op_type == "Add":
        return node.input[1] not in constants
    if not all(name in constants for name in node.input[1:]):
        return False
    attributes = get_attributes(node)
    if node.op_type == "Gemm":
        return attributes.get("transB") == attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
    if node.op_type == "Pad":
        return node.name == PADDING_NAME
    return node.op_type != "Conv" or constants[node.input[1]].ndim == 4


def fold_normalization(model: onnx.ModelProto) -> onnx.ModelProto:
    """Move the input's scale and offset into the first convolution, so that 8-bit pixels are quantised losslessly.

    A bias cannot hold the offset, since the convolution's zero padding must not receive it. So it becomes the weight
    of an added channel of ones, which also brings the channel count to CHANNEL_ALIGNMENT.
    """
    nodes, constants = copy.deepcopy(list(model.graph.node)), get_constants(model.graph)
    index = len(nodes) - len(list_network_nodes(model.graph)) - 2
    if index < 0 or [node.op_type for node in nodes[index : index + 3]] != ["Mul", "Add", "Conv"]:
        return model
    multiplication, addition, convolution = nodes[index : index + 3]
    reader_count = sum(addition.output[0] in node.input for node in nodes)
    if reader_count > 1 or get_attributes(convolution).get("group", 1) > 1:
        return model

    pixels, weight_name = multiplication.input[0], convolution.input[1]
    weight = constants[weight_name]
    pixel_weight = weight * constants[multiplication.input[1]]
    offset_weight = (weight * constants[addition.input[1]]).sum(1, keepdims=True)
    if model.graph.input[0].type.tensor_type.shape.dim[1].dim_value == 1:  # the scale broadcast greyscale to RGB
        pixel_weight = pixel_weight.sum(1, keepdims=True)
    added_count = CHANNEL_ALIGNMENT - pixel_weight.shape[1]
    constants[weight_name] = np.concatenate([pixel_weight, *[offset_weight / added_count] * added_count], 1)
    constants[f"{PADDING_NAME}.pads"] = np.array([0, 0, 0, 0, 0, added_count, 0, 0])
    constants[f"{PADDING_NAME}.value"] = np.ones((), np.float32)
    padding_inputs = [pixels, f"{PADDING_NAME}.pads", f"{PADDING_NAME}.value"]
    nodes[index : index + 2] = [helper.make_node("Pad", padding_inputs, [PADDING_NAME], PADDING_NAME)]
    convolution.input[0] = PADDING_NAME
    return replace_graph(model, nodes, constants)


def decouple_residual_streams(model: onnx.ModelProto) -> onnx.ModelProto:
    """Insert an identity 1×1 depthwise convolution in the first and the last skip connection of each residual stream.

    The tensors of a stream must share their equalisation, but those at its ends have other channel ranges than the
    rest. The convolution's weight absorbs the difference, and takes a few microseconds.
    """
    constants = get_constants(model.graph)
    shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
    reader_counts = Counter(name for node in model.graph.node for name in node.input)
    additions = [node for node in list_network_nodes(model.graph) if node.op_type == "Add"]
    inner_names = {node.output[0] for node in additions} & {name for node in additions for name in node.input}
    nodes = []
    for node in copy.deepcopy(list(model.graph.node)):
        for index, source in enumerate(node.input if node in additions else []):
            is_skip_connection = reader_counts[source] > 1 and len(shapes.get(source, [])) == 4
            if is_skip_connection and source not in constants and not inner_names >= {source, node.output[0]}:
                name = node.input[index] = f"{node.output[0]}.skip_{index}"
                channel_count = shapes[source][1].dim_value
                constants[f"{name}.identity"] = np.ones((channel_count, 1, 1, 1), np.float32)
                nodes.append(helper.make_node("Conv", [source, f"{name}.identity"], [name], name, group=channel_count))
        nodes.append(node)
    return replace_graph(model, nodes, constants)
