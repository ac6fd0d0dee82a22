"""Choose a divisor for each channel of each activation tensor, which the weights on both sides of it absorb.

Integer kernels allow one scale for a whole tensor, but the channels of a mobile network differ in range by orders of
magnitude. Without equalisation, the narrow ones would get only a few levels.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from stillhouse.export.activation_statistics import ActivationStatistics
from stillhouse.export.integer_layers import WEIGHTED_OPERATORS, IntegerLayers
from stillhouse.export.onnx_graph import get_attributes, get_constants

# 1 gives all channels the same range. After a ReLU, that would clip the rarely active ones.
SIGNED_EXPONENT, RELU_EXPONENT = 1, 0.5
MIN_RELATIVE_RANGE = 1e-3  # a channel that was silent in calibration may not always be
SEARCH_FACTORS = (2, 2, 1.4, 1.4, 1.2, 1.1)


def compute_channel_scales(network: IntegerLayers, statistics: ActivationStatistics) -> dict[str, np.ndarray]:
    """The divisors of each tensor in `statistics`, shape (channel_count,). The largest of each tensor is 1."""
    ranges = {name: np.maximum(-statistics.minima[name], maxima).max(0) for name, maxima in statistics.maxima.items()}
    sensitivities = estimate_sensitivities(network, statistics)
    scales = {name: np.ones_like(values) for name, values in ranges.items()}
    for names in list_scalable_groups(network.layers, {name: len(values) for name, values in ranges.items()}):
        shared_ranges = fit_shared_ranges(
            *(np.stack([table[name] for name in names]) for table in (ranges, sensitivities))
        )
        exponent = SIGNED_EXPONENT if statistics.minima[names[0]].min() < 0 else RELU_EXPONENT
        scales |= dict.fromkeys(names, np.maximum(shared_ranges, MIN_RELATIVE_RANGE) ** exponent)
    return scales


def list_scalable_groups(layers: Sequence[onnx.NodeProto], channel_counts: dict[str, int]) -> list[list[str]]:
    """The sets of tensors that must share their divisors, as no weight is between them, such as a residual stream."""
    groups = {name: frozenset([name]) for name in channel_counts}
    fixed_names = set(channel_counts) - {layer.output[0] for layer in layers}  # no weight precedes the input
    for layer in layers:
        if layer.op_type in WEIGHTED_OPERATORS:
            continue
        names = [name for name in (*layer.input, *layer.output) if name in channel_counts]
        group = frozenset().union(*(groups[name] for name in names))
        groups |= dict.fromkeys(group, group)
        if layer.op_type == "Transpose" or len({channel_counts[name] for name in names}) > 1:  # the channels move
            fixed_names.update(names)
    return [sorted(group) for group in dict.fromkeys(groups.values()) if not group & fixed_names]


def estimate_sensitivities(network: IntegerLayers, statistics: ActivationStatistics) -> dict[str, np.ndarray]:
    """The variance that independent unit noise in each channel adds to the logits, up to a factor."""
    constants = get_constants(network.model.graph)
    sensitivities = {name: np.zeros(values.shape[1]) for name, values in statistics.means.items()}
    for layer in reversed(network.layers):
        name = layer.output[0]
        downstream = sensitivities.get(name, np.ones(1))
        if name in network.clamped_names and name in sensitivities:
            downstream = downstream * (statistics.maxima[name] > 0).mean(0) / 2
        if layer.op_type in WEIGHTED_OPERATORS:
            weight = constants[layer.input[1]]
            gains = np.square(weight).reshape(*weight.shape[:2], -1).sum(2) * downstream[:, None]
            group_count = get_attributes(layer).get("group", 1)
            downstream = gains.reshape(group_count, -1, weight.shape[1]).sum(1).ravel()
        for source in sensitivities.keys() & set(layer.input):
            sensitivities[source] += (
                downstream if downstream.shape == sensitivities[source].shape else downstream.mean()
            )
    return sensitivities


def fit_shared_ranges(ranges: np.ndarray, sensitivities: np.ndarray) -> np.ndarray:
    """The relative channel ranges that cover those of several tensors with the least sensitivity-weighted noise.

    Both arguments have shape (tensor_count, channel_count). Each tensor has a scale of its own, so a coordinate search
    over those scales decides which tensor pays for a channel that is wide in one and narrow in another.
    """
    ranges = ranges + np.finfo(np.float32).tiny

    def cover_ranges(tensor_scales: np.ndarray) -> np.ndarray:
        return (ranges / tensor_scales[:, None]).max(0)

    def compute_noise(tensor_scales: np.ndarray) -> float:
        return np.square(tensor_scales) @ sensitivities @ np.square(cover_ranges(tensor_scales))

    tensor_scales = ranges.max(1).astype(np.float64)
    for factor in SEARCH_FACTORS:
        for step in factor ** np.eye(len(ranges)):
            tensor_scales = min([tensor_scales, tensor_scales * step, tensor_scales / step], key=compute_noise)
    shared_ranges = cover_ranges(tensor_scales)
    return (shared_ranges / shared_ranges.max()).astype(np.float32)
