"""Cross-layer equalisation (Nagel et al., 2019), from measured ranges.

An integer tensor has one scale, but the channels of a mobile network differ in range by orders of magnitude. So each
channel is divided by a constant, which the weights on both sides absorb.
"""

import math

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType

from stillhouse.bundling.litert.calibration import TensorStatistics
from stillhouse.bundling.litert.graph import WEIGHTED_OPERATORS, Graph, Operator, Tensor

DENSE_EXPONENT = 0.7  # 1 would give all channels the same range, and move the whole imbalance to a row of weights
DEPTHWISE_EXPONENT = 1.0  # depthwise weights have a scale for each input channel, and lose nothing
MIN_RELATIVE_RANGE = 1e-3  # a channel that was silent in calibration may not always be
DENSE_OPERATORS = ("CONV_2D", "FULLY_CONNECTED")
CHANNELWISE_OPERATORS = ("ADD", "AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "MIRROR_PAD", "PAD", "RELU", "RESHAPE")


def compute_channel_divisors(graph: Graph, statistics: dict[Tensor, TensorStatistics]) -> dict[Tensor, np.ndarray]:
    """The divisor of each channel of each computed tensor.

    Tensors with no weight between them form a group, which shares its divisors. A product, as in hard-swish and
    squeeze-and-excitation, has the product of its factors' divisors. Other operators need divisors of 1.
    """
    groups = {tensor: {tensor} for tensor in statistics}
    fixed_tensors = {graph.input, *graph.outputs.values()}
    for operator in graph.operators:
        tensors = [*list_computed_inputs(operator), operator.output]
        if is_channelwise(operator):
            group = set().union(*(groups[tensor] for tensor in tensors))
            groups |= dict.fromkeys(group, group)
        elif operator.name not in (*WEIGHTED_OPERATORS, "MUL"):
            fixed_tensors.update(tensors)

    products = [operator for operator in graph.operators if operator.name == "MUL"]
    sums = {operator.output for operator in graph.operators if operator.name == "ADD"}
    dense_inputs = {operator.inputs[0] for operator in graph.operators if operator.name in DENSE_OPERATORS}
    clamped_tensors = {operator.output for operator in graph.operators if has_relu6(operator)}
    # ReLU6 clamps at 6 times the divisor. That is above the channel's range only if no other tensor sets the divisor.
    fixed_tensors |= {tensor for tensor in clamped_tensors if groups[tensor] & sums}
    for product in reversed(products):
        if groups[product.output] & (fixed_tensors | sums) or product.output in clamped_tensors:
            fixed_tensors |= {*product.inputs, product.output}
        if groups[product.output] & dense_inputs:
            dense_inputs.update(product.inputs)

    divisors = {}
    for tensor, group in groups.items():
        divisors[tensor] = np.ones(tensor.shape[-1], np.float32)
        if not group & fixed_tensors:
            magnitudes = [np.maximum(-statistics[member].minima, statistics[member].maxima) for member in group]
            ranges = np.max(magnitudes, axis=0) + np.finfo(np.float32).tiny
            exponent = DENSE_EXPONENT if group & dense_inputs else DEPTHWISE_EXPONENT
            divisors[tensor] = np.maximum(ranges / ranges.max(), MIN_RELATIVE_RANGE) ** exponent
    for product in products:
        factors = [divisors[tensor] for tensor in list_computed_inputs(product)]
        divisors |= dict.fromkeys(
            groups[product.output], math.prod(factors, start=np.ones(product.output.shape[-1], np.float32))
        )
    return divisors


def list_computed_inputs(operator: Operator) -> list[Tensor]:
    return [tensor for tensor in operator.inputs if not tensor.is_constant]


def is_channelwise(operator: Operator) -> bool:
    """Whether scaling a channel of the inputs of `operator` scales that channel of its output, and no other."""
    inputs = operator.inputs if operator.name == "ADD" else operator.inputs[:1]
    keeps_channels = all(tensor.shape[-1] == operator.output.shape[-1] and not tensor.is_constant for tensor in inputs)
    return operator.name in CHANNELWISE_OPERATORS and keeps_channels


def has_relu6(operator: Operator) -> bool:
    return getattr(operator.options, "fusedActivationFunction", None) == ActivationFunctionType.RELU6
