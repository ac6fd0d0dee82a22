"""Store any network's weights as int8. It still computes in float, so it is smaller and no faster."""

import numpy as np
import onnx
from onnx import helper

from stillhouse.export.onnx_graph import get_attributes, get_constants, list_network_nodes, replace_graph
from stillhouse.export.weight_rounding import compute_row_scales


def quantize_weights(model: onnx.ModelProto, float_fraction: float = 0) -> onnx.ModelProto:
    """A copy of `model` with int8 weights, except the smallest tensors, up to `float_fraction` of all their values.

    The first and the depthwise convolutions of a mobile network have the fewest values, and cause most of the error.
    """
    constants = get_constants(model.graph)
    output_axes = {
        node.input[1]: 0 if node.op_type == "Conv" or get_attributes(node).get("transB") else -1
        for node in list_network_nodes(model.graph)
        if node.op_type in ("Conv", "Gemm", "MatMul")
        and node.input[1] in constants
        and constants[node.input[1]].dtype == np.float32
    }
    names = sorted(output_axes, key=lambda name: constants[name].size)
    sizes = [constants[name].size for name in names]
    float_count = np.count_nonzero(np.cumsum(sizes) <= float_fraction * sum(sizes))

    nodes = []
    for name in names[float_count:]:
        weight = constants.pop(name)
        rows = np.moveaxis(weight, output_axes[name], 0)
        scales = compute_row_scales(rows.reshape(len(rows), -1))
        scales = np.moveaxis(scales.reshape(-1, *[1] * (weight.ndim - 1)), 0, output_axes[name])
        constants |= {f"{name}.int8": np.rint(weight / scales).astype(np.int8), f"{name}.scales": scales}
        # ONNX Runtime constant-folds Cast and Mul once, on loading. It would repeat DequantizeLinear on every run.
        nodes.append(helper.make_node("Cast", [f"{name}.int8"], [f"{name}.levels"], to=onnx.TensorProto.FLOAT))
        nodes.append(helper.make_node("Mul", [f"{name}.levels", f"{name}.scales"], [name]))
    return replace_graph(model, [*nodes, *model.graph.node], constants)
