"""Quantise the weights and activations of a ReLU network, in the QDQ form that runtimes fuse to integer kernels."""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import helper

from stillhouse.export.activation_statistics import ActivationStatistics, collect_statistics
from stillhouse.export.equalization import compute_channel_scales
from stillhouse.export.integer_layers import COPYING_OPERATORS, WEIGHTED_OPERATORS, IntegerLayers
from stillhouse.export.onnx_graph import get_attributes, get_constants, replace_graph
from stillhouse.export.weight_rounding import compute_row_scales, list_pair_partners, round_with_error_compensation

MAX_BIAS_LEVEL = 2**30
HEADROOM = 1.1  # over the calibration images' range: clipping costs a mobile network more than rounding does
MIN_ALIGNED_LEVEL = 4  # aligning a smaller bias would enlarge its channel's step by over a quarter


def quantize_layers(network: IntegerLayers, images: np.ndarray, compensate_errors: bool = True) -> onnx.ModelProto:
    """An integer copy of `network.model`, calibrated on `images`, which have its input shape.

    Without `compensate_errors`, weights are rounded to the nearest level, which takes less time.
    """
    statistics = collect_statistics(network.model, network.layers, images)
    if not compensate_errors:
        statistics.patches.clear()
    return IntegerGraphBuilder(network, statistics).build_model()


class IntegerGraphBuilder:
    """For each activation `name`, the graph has the bytes `name.uint8`, and `name`, their DequantizeLinear."""

    def __init__(self, network: IntegerLayers, statistics: ActivationStatistics) -> None:
        self.network = network
        self.statistics = statistics
        self.channel_scales = compute_channel_scales(network, statistics)
        self.constants = get_constants(network.model.graph)
        self.nodes = list(network.prefix)

    def build_model(self) -> onnx.ModelProto:
        layers = copy.deepcopy(self.network.layers)
        input_name = layers[0].input[0]
        # The input keeps its name for the float values, so the network reads it under another.
        self.calibrate_range(input_name)
        self.add_node("QuantizeLinear", [input_name, *list_parameter_names(input_name)], f"{input_name}.uint8")
        self.add_dequantization(input_name, f"{input_name}.dequantized")
        for layer in layers:
            name = layer.output[0]
            if layer.op_type in COPYING_OPERATORS and name not in self.network.clamped_names:
                self.add_copying_layer(layer)
                continue
            if name in self.channel_scales:
                self.calibrate_range(name)
            if layer.op_type in WEIGHTED_OPERATORS:
                self.align_bias(layer)
                self.quantize_parameters(layer)
            layer.input[:] = [f"{item}.dequantized" if item == input_name else item for item in layer.input]
            self.nodes.append(layer)
            if name in self.channel_scales:
                layer.output[0] = f"{name}.float"
                self.add_node("QuantizeLinear", [f"{name}.float", *list_parameter_names(name)], f"{name}.uint8")
                self.add_dequantization(name, name)
        nodes = [*self.nodes, *self.network.suffix]
        read_names = {name for node in nodes for name in node.input}
        nodes = [node for node in nodes if node.op_type != "DequantizeLinear" or node.output[0] in read_names]
        return replace_graph(self.network.model, nodes, self.constants)

    def add_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> None:
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))

    def add_dequantization(self, name: str, output: str) -> None:
        self.add_node("DequantizeLinear", [f"{name}.uint8", *list_parameter_names(name)], output)

    def calibrate_range(self, name: str) -> None:
        """Choose the scale and the zero point of the activation `name`."""
        minima = self.statistics.minima[name] / self.channel_scales[name]
        maxima = self.statistics.maxima[name] / self.channel_scales[name]
        low, high = min(0, minima.min()), max(1e-10, maxima.max())
        if name == self.network.layers[0].input[0]:
            high = max(high, 1)  # so that 8-bit pixels, and the channel of ones, fall exactly on levels
        else:
            low, high = HEADROOM * low, HEADROOM * high
        scale = (high - low) / 255
        self.constants[f"{name}.scale"] = np.array(scale, np.float32)
        self.constants[f"{name}.zero_point"] = np.array(round(-low / scale), np.uint8)

    def add_copying_layer(self, layer: onnx.NodeProto) -> None:
        source, name = layer.input[0], layer.output[0]
        for parameter, source_parameter in zip(list_parameter_names(name), list_parameter_names(source), strict=True):
            self.constants[parameter] = self.constants[source_parameter]
        if layer.op_type == "Pad":
            level = np.rint(self.constants[layer.input[2]] / self.constants[f"{name}.scale"])
            self.constants[layer.input[2]] = np.array(level + self.constants[f"{name}.zero_point"], np.uint8)
        layer.input[0], layer.output[0] = f"{source}.uint8", f"{name}.uint8"
        self.nodes.append(layer)
        self.add_dequantization(name, name)

    def align_bias(self, layer: onnx.NodeProto) -> None:
        """Enlarge the channel scales of a depthwise `layer` so that each bias falls exactly on a level of its output.

        After a ReLU most of its windows may be all zeros. The output is then the bias, and the rounding error is the
        same at every position, so it does not average out.
        """
        name = layer.output[0]
        reader_types = {reader.op_type for reader in self.network.layers if name in reader.input}
        if self.constants[layer.input[1]].shape[1] == 1 and len(layer.input) == 3 and reader_types == {"Conv"}:
            steps = self.channel_scales[name] * self.constants[f"{name}.scale"]
            levels = np.maximum(np.abs(self.constants[layer.input[2]]) / steps, MIN_ALIGNED_LEVEL)
            self.channel_scales[name] = self.channel_scales[name] * levels / np.floor(levels)

    def quantize_parameters(self, layer: onnx.NodeProto) -> None:
        """Equalise and round the weight and the bias of `layer`, and correct the bias for the weight's mean error."""
        source, weight_name, *bias_names = layer.input
        name = layer.output[0]
        shape = self.constants[weight_name].shape
        group_count = get_attributes(layer).get("group", 1)

        def expand_to_weight(channel_values: np.ndarray) -> np.ndarray:
            """The value for the input channel of each weight, shape (output_count, row size)."""
            rows = channel_values.reshape(group_count, -1).repeat(np.prod(shape[2:], dtype=int), axis=1)
            return rows.repeat(shape[0] // group_count, axis=0)

        input_scales = expand_to_weight(self.channel_scales[source])
        output_scales = self.channel_scales.get(name, np.ones(shape[0], np.float32))
        weight = self.constants[weight_name].reshape(shape[0], -1) * input_scales / output_scales[:, None]
        bias = (self.constants[bias_names[0]] if bias_names else 0) / output_scales
        source_scale = self.constants[f"{source}.scale"]
        scales = np.maximum(compute_row_scales(weight), (np.abs(bias) / MAX_BIAS_LEVEL + 1e-30) / source_scale)
        partners = list_pair_partners(shape)
        if shape[:2] != (group_count, 1):  # depthwise kernels widen each product to 32 bits
            scales = np.maximum(scales, compute_row_scales(weight + weight[:, partners]))

        patches = self.statistics.patches.get(name)
        if patches is None:
            levels = np.rint(weight / scales[:, None])
            input_means = expand_to_weight(self.statistics.means[source].mean(0)) / input_scales
        else:
            levels = round_with_error_compensation(weight / scales[:, None], patches / input_scales[0], partners)
            input_means = patches.mean(0) / input_scales
        bias += ((weight - levels * scales[:, None]) * input_means).sum(1)

        bias_scales = scales * source_scale
        layer.input[1:] = [f"{name}.weight", f"{name}.bias"]
        self.add_parameter(f"{name}.weight", levels.reshape(shape).astype(np.int8), scales)
        self.add_parameter(f"{name}.bias", np.rint(bias / bias_scales).astype(np.int32), bias_scales)

    def add_parameter(self, name: str, levels: np.ndarray, scales: np.ndarray) -> None:
        arrays = {
            "levels": levels,
            "scale": scales.astype(np.float32),
            "zero_point": np.zeros_like(scales, levels.dtype),
        }
        if levels.dtype == np.int32:
            del arrays["zero_point"]  # it is optional, and would take 4 bytes for each channel
        self.constants |= {f"{name}.{suffix}": array for suffix, array in arrays.items()}
        self.add_node("DequantizeLinear", [f"{name}.{suffix}" for suffix in arrays], name, axis=0)


def list_parameter_names(name: str) -> list[str]:
    return [f"{name}.scale", f"{name}.zero_point"]
