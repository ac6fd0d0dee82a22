"""The LiteRT operators that compute each ONNX operator.

ONNX puts channels first and LiteRT puts them last. A View records its layout, and is transposed only for an operator
that needs another one, so a convolutional network has no TRANSPOSE at all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, MirrorPadMode, Padding

from stillhouse.bundling.litert.graph import create_options
from stillhouse.bundling.litert.graph_builder import (
    CHANNELS_LAST,
    GraphBuilder,
    View,
    get_plain_layout,
)
from stillhouse.errors import UserError

type Operand = View | np.ndarray | float

FUSING_OPERATORS = ("Conv", "Gemm", "Add", "Sub", "Mul", "BatchNormalization")  # whose converters apply `activation`
FUSABLE_BOUNDS: dict[tuple[float, float], int] = {
    (0, math.inf): ActivationFunctionType.RELU,
    (0, 6): ActivationFunctionType.RELU6,
}


@dataclass
class Node:
    """An ONNX node. Each of `inputs` is a View, a constant array, or None if it is omitted."""

    op_type: str
    inputs: list[Any]
    attributes: dict[str, Any]
    output_shapes: list[tuple[int, ...]]
    activation: int = ActivationFunctionType.NONE  # to fuse into the output

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output_shapes[0]

    def get_input(self, index: int, default: Any = None) -> Any:
        value = self.inputs[index] if index < len(self.inputs) else None
        return default if value is None else value

    def require(self, condition: object, description: str) -> None:
        if not condition:
            raise UserError(f"the model has a {self.op_type} with {description}, which cannot be converted to LiteRT.")


# Elementwise operators


def apply_unary(builder: GraphBuilder, name: str, view: View, options: Any = None) -> View:
    return builder.add_operator(name, [view], view.shape, view.layout, options)


def apply_binary(builder: GraphBuilder, name: str, left: Operand, right: Operand, activation: int = 0) -> View:
    """Broadcast as NumPy does. The result has the layout of the largest View."""
    operands = [value if isinstance(value, View) else np.asarray(value, np.float32) for value in (left, right)]
    shape = np.broadcast_shapes(*(value.shape for value in operands))
    views = [value for value in operands if isinstance(value, View) and len(value.shape) == len(shape)]
    layout = max(views, key=lambda view: math.prod(view.shape)).layout if views else get_plain_layout(shape)

    def align(value: View | np.ndarray) -> View | np.ndarray:
        full_shape = (1,) * (len(shape) - len(value.shape)) + value.shape
        if isinstance(value, np.ndarray):
            return value.reshape(full_shape).transpose(layout)
        return builder.transpose(value if value.shape == full_shape else builder.reshape(value, full_shape), layout)

    has_options = name in ("ADD", "SUB", "MUL", "DIV")
    options = create_options(name.title(), fusedActivationFunction=activation) if has_options else None
    return builder.add_operator(name, list(map(align, operands)), shape, layout, options)


def convert_unary(name: str, builder: GraphBuilder, node: Node) -> View:
    return apply_unary(builder, name, node.inputs[0])


def convert_binary(name: str, builder: GraphBuilder, node: Node) -> View:
    return reduce(lambda left, right: apply_binary(builder, name, left, right, node.activation), node.inputs)


def convert_division(builder: GraphBuilder, node: Node) -> View:
    dividend, divisor = node.inputs
    if isinstance(divisor, View):
        return apply_binary(builder, "DIV", dividend, divisor)
    return apply_binary(builder, "MUL", dividend, 1 / divisor)


def convert_power(builder: GraphBuilder, node: Node) -> View:
    base, exponent = node.inputs
    node.require(isinstance(exponent, np.ndarray) and exponent.item() in (2, 3), "an exponent other than 2 or 3")
    return reduce(partial(apply_binary, builder, "MUL"), [base] * int(exponent.item()))


def get_clip_bounds(node: Node) -> tuple[float, float]:
    if node.op_type == "Relu":
        return 0, math.inf
    return float(node.get_input(1, -math.inf)), float(node.get_input(2, math.inf))


def get_fusable_activation(node: Node) -> int:
    """The fused activation that replaces `node`, or NONE."""
    is_clip = node.op_type in ("Relu", "Clip")
    return FUSABLE_BOUNDS.get(get_clip_bounds(node), 0) if is_clip else ActivationFunctionType.NONE


def convert_clip(builder: GraphBuilder, node: Node) -> View:
    view = node.inputs[0]
    low, high = get_clip_bounds(node)
    if low == -math.inf:
        return apply_binary(builder, "MINIMUM", view, high)
    if low:
        view = apply_binary(builder, "SUB", view, low)
    if high == math.inf:
        view = apply_unary(builder, "RELU", view)
    else:
        view = apply_binary(builder, "MUL", view, 6 / (high - low), ActivationFunctionType.RELU6)
        view = apply_binary(builder, "MUL", view, (high - low) / 6)
    return apply_binary(builder, "ADD", view, low) if low else view


def convert_hard_sigmoid(builder: GraphBuilder, node: Node) -> View:
    view = node.inputs[0]
    slope, offset = 6 * node.attributes.get("alpha", 0.2), 6 * node.attributes.get("beta", 0.5)
    if not math.isclose(slope, 1, rel_tol=1e-6):
        view = apply_binary(builder, "MUL", view, slope)
    view = apply_binary(builder, "ADD", view, offset, ActivationFunctionType.RELU6)
    return apply_binary(builder, "MUL", view, 1 / 6)


def convert_gelu(builder: GraphBuilder, node: Node) -> View:
    options = create_options("Gelu", approximate=node.attributes.get("approximate") == b"tanh")
    return apply_unary(builder, "GELU", node.inputs[0], options)


# Convolution, pooling and matrix products


def get_window_padding(node: Node, kernel: Sequence[int]) -> tuple[list[list[int]], bool]:
    """The padding before and after the height and the width, and whether it equals LiteRT's SAME."""
    node.require(len(kernel) == 2, f"a kernel of {len(kernel)} dimensions")
    node.require(node.attributes.get("auto_pad", b"NOTSET") == b"NOTSET", "auto_pad")
    strides, dilations = (node.attributes.get(name, [1, 1]) for name in ("strides", "dilations"))
    padding, is_same = [], True
    for axis, before in enumerate(node.attributes.get("pads", [0, 0])[:2]):
        length, output_length = node.inputs[0].shape[2 + axis], node.shape[2 + axis]
        total = max((output_length - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 - length, 0)
        padding.append([before, max(total - before, 0)])  # computed from the output's size, which covers ceil_mode
        is_same &= output_length == math.ceil(length / strides[axis]) and before == total // 2
    return padding, is_same


def pad_feature_maps(
    builder: GraphBuilder, maps: View, padding: list[list[int]], name: str = "PAD", options: Any = None
) -> View:
    if not np.any(padding):
        return maps
    shape = (*maps.shape[:2], *(length + sum(sides) for length, sides in zip(maps.shape[2:], padding, strict=True)))
    return builder.add_operator(name, [maps, [[0, 0], *padding, [0, 0]]], shape, CHANNELS_LAST, options)


def get_window_options(node: Node, is_same: bool) -> dict[str, int]:
    row_stride, column_stride = node.attributes.get("strides", [1, 1])
    return {"padding": Padding.SAME if is_same else Padding.VALID, "strideH": row_stride, "strideW": column_stride}


def convert_convolution(builder: GraphBuilder, node: Node) -> View:
    weight = node.inputs[1]
    node.require(isinstance(weight, np.ndarray), "computed weights")
    padding, is_same = get_window_padding(node, weight.shape[2:])
    maps = builder.transpose(node.inputs[0], CHANNELS_LAST)
    if not is_same:
        maps = pad_feature_maps(builder, maps, padding)
    bias = node.get_input(2, np.zeros(len(weight), np.float32))
    fields = get_window_options(node, is_same) | {"fusedActivationFunction": node.activation}
    fields["dilationHFactor"], fields["dilationWFactor"] = node.attributes.get("dilations", [1, 1])
    group_count = node.attributes.get("group", 1)
    if weight.shape[1] == 1:
        name, weight = "DEPTHWISE_CONV_2D", weight.transpose(1, 2, 3, 0)
        options = create_options("DepthwiseConv2D", depthMultiplier=len(bias) // group_count, **fields)
    else:  # LiteRT infers groups from the shapes
        name, weight = "CONV_2D", weight.transpose(CHANNELS_LAST)
        options = create_options("Conv2D", **fields)
    return builder.add_operator(name, [maps, weight, bias], node.shape, CHANNELS_LAST, options)


def convert_pooling(name: str, builder: GraphBuilder, node: Node) -> View:
    kernel = node.attributes["kernel_shape"]
    padding, is_same = get_window_padding(node, kernel)
    maps = builder.transpose(node.inputs[0], CHANNELS_LAST)
    if node.attributes.get("count_include_pad") and any(node.attributes.get("pads", [])):
        maps, is_same = pad_feature_maps(builder, maps, padding), False
    elif np.any(padding) and not is_same:
        node.require(node.op_type == "MaxPool", "padding that is not counted")
        # Repeating the border leaves each maximum as it is, and needs no infinite constant.
        options = create_options("MirrorPad", mode=MirrorPadMode.SYMMETRIC)
        maps = pad_feature_maps(builder, maps, padding, "MIRROR_PAD", options)
    fields = get_window_options(node, is_same)
    options = create_options("Pool2D", filterHeight=kernel[0], filterWidth=kernel[1], **fields)
    return builder.add_operator(name, [maps], node.shape, CHANNELS_LAST, options)


def apply_linear(builder: GraphBuilder, view: View, weight: np.ndarray, bias: Any, activation: int = 0) -> View:
    """Multiply the last axis of `view` by `weight`, shape (output_count, input_count)."""
    last_axis = len(view.shape) - 1
    layout = (*(axis for axis in view.layout if axis != last_axis), last_axis)
    bias = np.broadcast_to(np.ravel(bias).astype(np.float32), len(weight))
    options = create_options("FullyConnected", fusedActivationFunction=activation, keepNumDims=last_axis != 1)
    inputs: list[Any] = [builder.transpose(view, layout), weight, bias]
    return builder.add_operator("FULLY_CONNECTED", inputs, (*view.shape[:-1], len(weight)), layout, options)


def convert_gemm(builder: GraphBuilder, node: Node) -> View:
    view, weight, bias = *node.inputs[:2], node.get_input(2, np.zeros(1))
    node.require(isinstance(weight, np.ndarray) and not node.attributes.get("transA"), "computed weights or transA")
    weight = node.attributes.get("alpha", 1) * (weight if node.attributes.get("transB") else weight.T)
    if isinstance(bias, np.ndarray) and bias.size == (bias.shape or (1,))[-1]:
        return apply_linear(builder, view, weight, node.attributes.get("beta", 1) * bias, node.activation)
    return apply_binary(builder, "ADD", apply_linear(builder, view, weight, 0), bias, node.activation)


def permute_axes(view: View, permutation: Sequence[int]) -> View:
    """ONNX's Transpose, which changes only the layout."""
    shape = tuple(view.shape[axis] for axis in permutation)
    return View(view.tensor, shape, tuple(list(permutation).index(axis) for axis in view.layout))


def convert_matrix_product(builder: GraphBuilder, node: Node) -> View:
    left, right = node.inputs
    if isinstance(right, np.ndarray) and right.ndim == 2:
        return apply_linear(builder, left, right.T, 0)
    if isinstance(left, np.ndarray) and left.ndim == 2:  # A × B = (Bᵀ × Aᵀ)ᵀ
        swap = [*range(len(node.shape) - 2), len(node.shape) - 1, len(node.shape) - 2]
        return permute_axes(apply_linear(builder, permute_axes(right, swap), left, 0), swap)
    inputs = [builder.reshape(value, value.shape) if isinstance(value, View) else value for value in node.inputs]
    options = create_options("BatchMatMul")
    return builder.add_operator("BATCH_MATMUL", inputs, node.shape, get_plain_layout(node.shape), options)


# Reductions and normalisation


def apply_reduction(builder: GraphBuilder, name: str, view: View, axes: Sequence[int]) -> View:
    """The reduced `axes` remain, with length 1."""
    axes = [axis % len(view.shape) for axis in axes]
    shape = [1 if axis in axes else length for axis, length in enumerate(view.shape)]
    stored_axes = sorted(view.layout.index(axis) for axis in axes)
    options = create_options("Reducer", keepDims=True)
    return builder.add_operator(name, [view, stored_axes], shape, view.layout, options)


def apply_log_sum_exp(builder: GraphBuilder, view: View, axes: Sequence[int]) -> View:
    peak = apply_reduction(builder, "REDUCE_MAX", view, axes)
    total = apply_reduction(builder, "SUM", apply_unary(builder, "EXP", apply_binary(builder, "SUB", view, peak)), axes)
    # An integer LOG interpolates in a table of 512 values, which is too coarse for a range from 1 to thousands.
    fourth_root = apply_unary(builder, "SQRT", apply_unary(builder, "SQRT", total))
    return apply_binary(builder, "ADD", apply_binary(builder, "MUL", apply_unary(builder, "LOG", fourth_root), 4), peak)


def convert_reduction(builder: GraphBuilder, node: Node) -> View:
    view = node.inputs[0]
    axes = node.get_input(1, range(2 if node.op_type.startswith("Global") else 0, len(view.shape)))
    match node.op_type:
        case "ReduceMean" | "GlobalAveragePool":
            reduced = apply_reduction(builder, "MEAN", view, axes)
        case "ReduceSum":
            reduced = apply_reduction(builder, "SUM", view, axes)
        case "ReduceMin":
            reduced = apply_reduction(builder, "REDUCE_MIN", view, axes)
        case "ReduceMax" | "GlobalMaxPool":
            reduced = apply_reduction(builder, "REDUCE_MAX", view, axes)
        case "ReduceLogSumExp":
            reduced = apply_log_sum_exp(builder, view, axes)
        case _:
            reduced = apply_reduction(builder, "SUM", apply_binary(builder, "MUL", view, view), axes)
            if node.op_type == "ReduceL2":
                reduced = apply_unary(builder, "SQRT", reduced)
    return reduced if reduced.shape == node.shape else builder.reshape(reduced, node.shape)


def convert_softmax(builder: GraphBuilder, node: Node) -> View:
    view = node.inputs[0]
    axis = node.attributes.get("axis", -1) % len(view.shape)
    view = builder.transpose(view, (*(other for other in view.layout if other != axis), axis))
    return apply_unary(builder, "SOFTMAX", view, create_options("Softmax", beta=1.0))


def convert_batch_normalization(builder: GraphBuilder, node: Node) -> View:
    view, *parameters = node.inputs
    weight, bias, mean, variance = (array.reshape(-1, *[1] * (len(view.shape) - 2)) for array in parameters)
    scale = weight / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    scaled = apply_binary(builder, "MUL", view, scale)
    return apply_binary(builder, "ADD", scaled, bias - mean * scale, node.activation)


def convert_normalization(builder: GraphBuilder, node: Node) -> View:
    view, weight, bias = *node.inputs[:2], node.get_input(2)
    rank = len(view.shape)
    if node.op_type == "InstanceNormalization":
        axes = range(2, rank)
        weight, bias = (array.reshape(-1, *[1] * (rank - 2)) for array in (weight, bias))
    else:
        axes = range(node.attributes.get("axis", -1) % rank, rank)
    centered = apply_binary(builder, "SUB", view, apply_reduction(builder, "MEAN", view, axes))
    variance = apply_reduction(builder, "MEAN", apply_binary(builder, "MUL", centered, centered), axes)
    variance = apply_binary(builder, "ADD", variance, node.attributes.get("epsilon", 1e-5))
    normalized = apply_binary(
        builder, "DIV", centered, apply_unary(builder, "SQRT", variance)
    )  # 16-bit RSQRT is coarse
    scaled = apply_binary(builder, "MUL", normalized, weight)
    return scaled if bias is None else apply_binary(builder, "ADD", scaled, bias)


# Operators that move values


def convert_reshape(builder: GraphBuilder, node: Node) -> View:
    view = node.inputs[0]
    return view if view.shape == node.shape else builder.reshape(view, node.shape)


def convert_transpose(builder: GraphBuilder, node: Node) -> View:
    return permute_axes(node.inputs[0], node.attributes["perm"])


def convert_concatenation(builder: GraphBuilder, node: Node) -> View:
    layout = next(value.layout for value in node.inputs if isinstance(value, View))
    inputs = [
        builder.transpose(value, layout) if isinstance(value, View) else value.transpose(layout)
        for value in node.inputs
    ]
    options = create_options("Concatenation", axis=layout.index(node.attributes["axis"] % len(layout)))
    return builder.add_operator("CONCATENATION", inputs, node.shape, layout, options)


def apply_slices(builder: GraphBuilder, view: View, slices: dict[int, slice]) -> View:
    """`slices` has a Python slice for some of the axes."""
    ranges = [range(length) for length in view.shape]
    for axis, axis_slice in slices.items():
        ranges[axis] = ranges[axis][axis_slice]
    shape = list(map(len, ranges))
    stored_ranges = [ranges[axis] for axis in view.layout]
    starts, steps = [item.start for item in stored_ranges], [item.step for item in stored_ranges]
    if set(steps) == {1}:
        return builder.add_operator("SLICE", [view, starts, list(map(len, stored_ranges))], shape, view.layout)
    stops = [item.stop for item in stored_ranges]
    end_mask = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)  # backwards, through index 0
    options = create_options("StridedSlice", endMask=end_mask)
    return builder.add_operator("STRIDED_SLICE", [view, starts, stops, steps], shape, view.layout, options)


def convert_slice(builder: GraphBuilder, node: Node) -> View:
    view, starts, stops = node.inputs[:3]
    axes, steps = node.get_input(3, range(len(starts))), node.get_input(4, [1] * len(starts))
    slices = {axis: slice(*map(int, bounds)) for axis, *bounds in zip(axes, starts, stops, steps, strict=True)}
    return apply_slices(builder, view, slices)


def convert_split(builder: GraphBuilder, node: Node) -> list[View]:
    axis = node.attributes.get("axis", 0)
    bounds = pairwise(accumulate((shape[axis] for shape in node.output_shapes), initial=0))
    return [apply_slices(builder, node.inputs[0], {axis: slice(start, stop)}) for start, stop in bounds]


def convert_gather(builder: GraphBuilder, node: Node) -> View:
    view, indices = node.inputs
    node.require(isinstance(indices, np.ndarray), "computed indices")
    axis = node.attributes.get("axis", 0) % len(view.shape)
    inputs = [builder.reshape(view, view.shape), indices % view.shape[axis]]
    options = create_options("Gather", axis=axis)
    return builder.add_operator("GATHER", inputs, node.shape, get_plain_layout(node.shape), options)


def convert_padding(builder: GraphBuilder, node: Node) -> View:
    view, padding = node.inputs[:2]
    is_zero_padding = node.attributes.get("mode", b"constant") == b"constant" and not node.get_input(2, 0)
    node.require(is_zero_padding and node.get_input(3) is None, "values other than zeros")
    stored_padding = padding.reshape(2, -1).T[list(view.layout)]
    return builder.add_operator("PAD", [view, stored_padding], node.shape, view.layout)


def convert_resize(builder: GraphBuilder, node: Node) -> View:
    mode = node.attributes.get("mode", b"nearest")
    coordinates = node.attributes.get("coordinate_transformation_mode", b"half_pixel")
    node.require(
        mode in (b"nearest", b"linear") and not node.attributes.get("antialias"), "cubic or antialiased pixels"
    )
    name = "ResizeBilinear" if mode == b"linear" else "ResizeNearestNeighbor"
    options = create_options(
        name, alignCorners=coordinates == b"align_corners", halfPixelCenters=coordinates.endswith(b"half_pixel")
    )
    operator = "RESIZE_BILINEAR" if mode == b"linear" else "RESIZE_NEAREST_NEIGHBOR"
    inputs: list[Any] = [builder.transpose(node.inputs[0], CHANNELS_LAST), node.shape[2:]]
    return builder.add_operator(operator, inputs, node.shape, CHANNELS_LAST, options)


REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMin", "ReduceMax", "ReduceSumSquare", "ReduceL2", "ReduceLogSumExp")
CONVERTERS: dict[str, Callable[[GraphBuilder, Node], View | list[View]]] = {
    "Abs": partial(convert_unary, "ABS"),
    "Add": partial(convert_binary, "ADD"),
    "AveragePool": partial(convert_pooling, "AVERAGE_POOL_2D"),
    "BatchNormalization": convert_batch_normalization,
    "Concat": convert_concatenation,
    "Conv": convert_convolution,
    "Div": convert_division,
    "Gather": convert_gather,
    "Gelu": convert_gelu,
    "Gemm": convert_gemm,
    "HardSigmoid": convert_hard_sigmoid,
    "HardSwish": partial(convert_unary, "HARD_SWISH"),
    "MatMul": convert_matrix_product,
    "Max": partial(convert_binary, "MAXIMUM"),
    "MaxPool": partial(convert_pooling, "MAX_POOL_2D"),
    "Min": partial(convert_binary, "MINIMUM"),
    "Mul": partial(convert_binary, "MUL"),
    "Neg": lambda builder, node: apply_binary(builder, "MUL", node.inputs[0], -1.0),  # NEG has no integer kernel
    "Pad": convert_padding,
    "Pow": convert_power,
    "Reciprocal": lambda builder, node: apply_binary(builder, "DIV", 1.0, node.inputs[0]),
    "Resize": convert_resize,
    "Sigmoid": partial(convert_unary, "LOGISTIC"),
    "Slice": convert_slice,
    "Softmax": convert_softmax,
    "Split": convert_split,
    "Sqrt": partial(convert_unary, "SQRT"),
    "Sub": partial(convert_binary, "SUB"),
    "Tanh": partial(convert_unary, "TANH"),
    "Transpose": convert_transpose,
    **dict.fromkeys(("Clip", "Relu"), convert_clip),
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), convert_reshape),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), convert_normalization),
    **dict.fromkeys((*REDUCTIONS, "GlobalAveragePool", "GlobalMaxPool"), convert_reduction),
}
