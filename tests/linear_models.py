"""ONNX files of linear classifiers whose weights a test chooses, so that it knows their predictions."""

import numpy as np
import onnx
from onnx import helper

from stillhouse.inference.metadata import ModelMetadata


def write_linear_model(path, weights):
    """`weights` maps each class to an array in the input's shape: (channels, height, width)."""
    matrix = np.stack(list(weights.values())).astype(np.float32)
    class_count, *shape = matrix.shape
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["images"], ["rows"]), helper.make_node("MatMul", ["rows", "matrix"], ["logits"])],
        "linear",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", *shape])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", class_count])],
        [onnx.numpy_helper.from_array(matrix.reshape(class_count, -1).T, "matrix")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, ModelMetadata.create(list(weights), shape).to_onnx_properties())
    onnx.save(model, path)


def write_color_model(path, channel_weights, side=8):
    """Each class's logit is a weighted sum of the image's mean red, green and blue."""
    means = np.full((3, side, side), 1 / side**2)
    write_linear_model(path, {name: np.reshape(rgb, (3, 1, 1)) * means for name, rgb in channel_weights.items()})
