"""Convert a float LiteRT graph to integers: 8-bit weights, and 8-bit or 16-bit activations."""

import copy
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from stillhouse.bundling.litert.calibration import TensorStatistics
from stillhouse.bundling.litert.equalization import compute_channel_divisors
from stillhouse.bundling.litert.graph import WEIGHTED_OPERATORS, Graph, Operator, Quantization, Tensor, create_constant

INT16_HEADROOM = 4  # times the largest calibrated magnitude
MAX_WEIGHT_LEVEL = 127
MAX_BIAS_LEVEL = 2**30
MIN_RANGE = 1e-6
# LiteRT requires these to have the quantisation of their inputs,
COPYING_OPERATORS = (
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MIRROR_PAD", "PAD", "REDUCE_MAX", "REDUCE_MIN", "GATHER", "RESHAPE"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SLICE", "STRIDED_SLICE", "TRANSPOSE"),
)
MERGING_OPERATORS = ("CONCATENATION", "MAXIMUM", "MINIMUM")
# and these to have a fixed one.
FIXED_INT8_OUTPUTS = {
    "LOGISTIC": Quantization(1 / 256, -128),
    "SOFTMAX": Quantization(1 / 256, -128),
    "TANH": Quantization(1 / 128),
}
FIXED_INT16_OUTPUT = Quantization(1 / 2**15)


def compute_quantization(low: float, high: float, dtype: str) -> Quantization:
    """Cover the range from `low` to `high`, and 0. LiteRT's 16-bit kernels need a zero point of 0."""
    low, high = min(float(low), 0), max(float(high), MIN_RANGE)
    if dtype == "int16":
        return Quantization(max(-low, high) / np.iinfo(dtype).max)
    scale = (high - low) / 255
    return Quantization(scale, round(-low / scale) - 128)


def quantize_array(array: np.ndarray, quantization: Quantization, dtype: str) -> Tensor:
    levels = np.rint(array / quantization.scale) + quantization.zero_point
    return create_constant(levels.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype), quantization)


class GraphQuantizer:
    """Quantises the float `graph`, given the `statistics` of its computed tensors."""

    def __init__(self, graph: Graph, statistics: dict[Tensor, TensorStatistics]) -> None:
        self.graph = graph
        self.statistics = statistics
        self.divisors = compute_channel_divisors(graph, statistics)

    def quantize(self, int16_operators: Collection[Operator]) -> Graph:
        """The integer graph. Its input has 8 bits, as do the activations of operators outside `int16_operators`."""
        pixels = self.statistics[
            self.graph.input
        ]  # pixels are quantised without loss; generated data may exceed 0 to 1
        input_quantization = compute_quantization(pixels.minima.min(), max(pixels.maxima.max(), 1), "int8")
        self._result = Graph(Tensor(self.graph.input.shape, "int8", input_quantization))
        self._quantized = {self.graph.input: self._result.input}
        self._requantized: dict[tuple[Tensor, Quantization], Tensor] = {}
        for operator in self.graph.operators:
            self._add_operator(operator, "int16" if operator in int16_operators or operator.name == "DIV" else "int8")
        self._result.outputs = {name: self._quantized[tensor] for name, tensor in self.graph.outputs.items()}
        return self._result

    def _add_operator(self, operator: Operator, dtype: str) -> None:
        quantization = self.calibrate_tensor(operator.output, dtype)
        if operator.name in FIXED_INT8_OUTPUTS:
            quantization = FIXED_INT8_OUTPUTS[operator.name] if dtype == "int8" else FIXED_INT16_OUTPUT
        if operator.name in WEIGHTED_OPERATORS:
            source = self._convert_input(operator.inputs[0], dtype)
            inputs = [source, *self._quantize_parameters(operator, source)]
        else:
            required = quantization if operator.name in MERGING_OPERATORS else None
            inputs = [self._convert_input(tensor, dtype, required) for tensor in operator.inputs]
        if operator.name == "DIV" and self.statistics[operator.inputs[1]].minima.min() > 0:
            inputs[1] = self._keep_positive(inputs[1])
        output = Tensor(operator.output.shape, dtype, quantization)
        if operator.name in COPYING_OPERATORS:
            output.quantization = inputs[0].quantization
        options = copy.copy(operator.options)
        if hasattr(options, "potScaleInt16"):  # by default, 16-bit ADD and SUB expect scales that are powers of two
            options.potScaleInt16 = False
        self._result.operators.append(replace(operator, inputs=inputs, output=output, options=options))
        self._quantized[operator.output] = output

    def _keep_positive(self, divisor: Tensor) -> Tensor:
        """A small 16-bit `divisor` rounds to 0, for which DIV fails."""
        output, one_level = replace(divisor), create_constant(np.ones(1, np.int16), divisor.quantization)
        self._result.operators.append(Operator("MAXIMUM", [divisor, one_level], output, source_name="divisor"))
        return output

    def calibrate_tensor(self, tensor: Tensor, dtype: str) -> Quantization:
        statistics, divisors = self.statistics[tensor], self.divisors[tensor]
        headroom = INT16_HEADROOM if dtype == "int16" else 1
        low, high = (statistics.minima / divisors).min(), (statistics.maxima / divisors).max()
        return compute_quantization(headroom * low, headroom * high, dtype)

    def _convert_input(self, tensor: Tensor, dtype: str, required: Quantization | None = None) -> Tensor:
        """The integer form of `tensor` as `dtype`, and with the `required` quantisation if there is one."""
        if tensor.dtype != "float32":  # axes, shapes and the like
            return tensor
        if tensor.is_constant:
            quantization = required or compute_quantization(tensor.data.min(), tensor.data.max(), dtype)
            return quantize_array(tensor.data, quantization, dtype)
        source = self._quantized[tensor]
        if source.dtype == dtype and required in (None, source.quantization):
            return source
        quantization = required or self.calibrate_tensor(tensor, dtype)
        if (tensor, quantization) not in self._requantized:
            output = self._requantized[tensor, quantization] = Tensor(tensor.shape, dtype, quantization)
            self._result.operators.append(Operator("QUANTIZE", [source], output, source_name="requantization"))
        return self._requantized[tensor, quantization]

    def _quantize_parameters(self, operator: Operator, source: Tensor) -> list[Tensor]:
        """Equalise and round the weight and the bias, and correct the bias for the weight's mean rounding error."""
        assert source.quantization
        float_source, weight, bias = operator.inputs
        output_axis = 3 if operator.name == "DEPTHWISE_CONV_2D" else 0
        rows = weight.data.swapaxes(0, output_axis)  # (output_count, ..., input channels of one group)
        output_count, group_size = len(rows), rows.shape[-1]

        def expand_to_rows(channel_values: np.ndarray) -> np.ndarray:
            """The value for the input channel of each weight, shape (output_count, 1, group_size)."""
            group_values = channel_values.reshape(-1, 1, group_size)
            return group_values.repeat(output_count // len(group_values), axis=0)

        input_divisors, output_divisors = self.divisors[float_source], self.divisors[operator.output]
        weights = rows.reshape(output_count, -1, group_size) * expand_to_rows(input_divisors)
        weights = weights / output_divisors[:, None, None]
        biases = bias.data / output_divisors
        min_scales = (np.abs(biases) + MIN_RANGE) / MAX_BIAS_LEVEL / source.quantization.scale
        scales = np.maximum(np.abs(weights).max(axis=(1, 2)) / MAX_WEIGHT_LEVEL, min_scales)
        levels = np.rint(weights / scales[:, None, None])
        input_means = expand_to_rows(self.statistics[float_source].means / input_divisors)
        biases = biases + ((weights - levels * scales[:, None, None]) * input_means).sum(axis=(1, 2))

        stored_levels = levels.reshape(rows.shape).swapaxes(0, output_axis).astype(np.int8)
        return [
            create_constant(stored_levels, Quantization(scales, axis=output_axis)),
            quantize_array(
                biases,
                Quantization(scales * source.quantization.scale),
                "int64" if source.dtype == "int16" else "int32",
            ),
        ]
