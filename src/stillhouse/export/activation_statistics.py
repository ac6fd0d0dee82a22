"""Measure a float graph's activations on calibration images, for quantisation."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from stillhouse.export.onnx_graph import get_attributes, map_tensors

PATCHES_PER_IMAGE = 36
MAX_PATCH_SIZE = 1600  # error compensation takes cubic time in this


@dataclass(frozen=True)
class ActivationStatistics:
    """The first three map a tensor's name to an array of shape (image_count, channel_count)."""

    minima: dict[str, np.ndarray]
    maxima: dict[str, np.ndarray]
    means: dict[str, np.ndarray]
    patches: dict[str, np.ndarray]  # by a layer's output name: inputs that its weight multiplies, (count, row size)


def collect_statistics(
    model: onnx.ModelProto, layers: Sequence[onnx.NodeProto], images: np.ndarray
) -> ActivationStatistics:
    """Measure the inputs of `layers`, and sample patches for those that have a weight with one group."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    names = list(dict.fromkeys(name for layer in layers for name in layer.input if name and name not in shapes))
    dense_layers = [
        layer
        for layer in layers
        if layer.op_type in ("Conv", "Gemm")
        and get_attributes(layer).get("group", 1) == 1
        and math.prod(shapes[layer.input[1]][1:]) <= MAX_PATCH_SIZE
    ]

    def reduce_batch(tensors: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
        maps = {name: tensor.reshape(*tensor.shape[:2], -1) for name, tensor in tensors.items()}
        reductions = [
            {name: reduce(values, axis=2) for name, values in maps.items()} for reduce in (np.min, np.max, np.mean)
        ]
        rng = np.random.default_rng(zlib.crc32(reductions[2][names[0]].tobytes()))  # other positions in each batch
        patches = {
            layer.output[0]: sample_patches(tensors[layer.input[0]], layer, shapes[layer.input[1]][2:], rng)
            for layer in dense_layers
        }
        return [*reductions, patches]

    fields = zip(*map_tensors(reduce_batch, model, names, images), strict=True)
    return ActivationStatistics(
        *({name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]} for batches in fields)
    )


def sample_patches(
    inputs: np.ndarray, layer: onnx.NodeProto, kernel_shape: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """The receptive fields of up to PATCHES_PER_IMAGE output positions of `layer`, for each of `inputs`."""
    if layer.op_type == "Gemm":
        return inputs
    attributes = get_attributes(layer)
    top, left, bottom, right = attributes.get("pads", [0] * 4)
    if top or left or bottom or right:
        inputs = np.pad(inputs, [(0, 0), (0, 0), (top, bottom), (left, right)])
    row_stride, column_stride = attributes.get("strides", [1, 1])
    row_dilation, column_dilation = dilations = attributes.get("dilations", [1, 1])
    window_shape = (np.array(kernel_shape) - 1) * dilations + 1
    windows = np.lib.stride_tricks.sliding_window_view(inputs, tuple(window_shape), axis=(2, 3))
    windows = windows[:, :, ::row_stride, ::column_stride, ::row_dilation, ::column_dilation]
    height, width = windows.shape[2:4]
    positions = np.tile(np.arange(height * width), (len(inputs), 1))
    positions = rng.permuted(positions, axis=1)[:, :PATCHES_PER_IMAGE]
    patches = np.moveaxis(windows, 1, 3)[np.arange(len(inputs))[:, None], *np.divmod(positions, width)]
    return patches.reshape(positions.size, -1)
