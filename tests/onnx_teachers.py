"""ONNX teachers that classify the colours of sample_images.py, with the conventions that users' files have."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

CLASSES = ["blue", "green", "red"]
RGB_WEIGHTS = 20 * (np.eye(3)[::-1] - 1 / 3)  # channels × classes


def save_color_teacher(path, weights=RGB_WEIGHTS, bias=0.0, activation="Identity", metadata=None):
    """Save a model that computes activation(mean of each channel @ weights + bias) on 20×20 images."""
    class_count = len(weights[0])
    constants = {"weights": weights, "bias": np.broadcast_to(bias, class_count)}
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0),
            helper.make_node("Gemm", ["means", *constants], ["scores"]),
            helper.make_node(activation, ["scores"], ["output"]),
        ],
        "teacher",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, 20, 20])],
        [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["batch", class_count])],
        [numpy_helper.from_array(np.float32(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
