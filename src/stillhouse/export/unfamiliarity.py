"""Add out-of-distribution detection to an ONNX file: it scores each image, and flattens an outlier's logits."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stillhouse.data.arrays import take_sample
from stillhouse.evaluation.outlier_detection import Activations, LowRankGaussian, OutlierModel, fit_outlier_score
from stillhouse.export.onnx_graph import (
    get_attributes,
    list_network_nodes,
    map_tensors,
    rename_tensor,
    resize_in_parallel,
)
from stillhouse.files import write_atomic
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.onnx_model import UNFAMILIARITY_TENSOR, UNGUARDED_LOGITS_TENSOR

logger = logging.getLogger(__name__)

GUARD_PREFIX = "/unfamiliarity/"  # of the names of the added nodes
MIN_TRAINING_IMAGES = 3
MAX_TRAINING_IMAGES = 512
MAX_HELD_OUT_IMAGES = 256
FEATURE_MAP_COUNT = 2
MAX_PARAMETER_RATIO = 0.1  # of the guard to the network
MAX_CONFIDENCE = 0.5  # of an unfamiliar image
MAX_BINARY_CONFIDENCE = 0.6
RAMP_WIDTH = 0.01  # the flattening sets in over this range of scores, so that runtimes agree near the threshold
FLATTENING_SLOPE = 4  # beyond the threshold, per unit of the score
MAX_FLATTENING = 8  # flatter logits would tie in 16 bits


class GuardBuilder:
    """Appends nodes and constants to `graph`."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph

    def add_node(self, op_type: str, *inputs: str | np.ndarray | float, output: str = "", **attributes: Any) -> str:
        """Returns the name of the output. Each of `inputs` is a tensor's name or a constant."""
        name = f"{GUARD_PREFIX}{len(self.graph.node)}"
        input_names = [
            value if isinstance(value, str) else self.add_constant(f"{name}.{index}", value)
            for index, value in enumerate(inputs)
        ]
        self.graph.node.append(helper.make_node(op_type, input_names, [output or name], name, **attributes))
        return output or name

    def add_constant(self, name: str, value: np.ndarray | float) -> str:
        array = np.asarray(value)
        self.graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)
        )
        return name

    def reduce_rows(self, op_type: str, matrix: str) -> str:
        """Reduce shape (batch, column_count) to (batch, 1)."""
        return self.add_node(op_type, matrix, np.array([1], np.int64))

    def pool_features(self, feature_map: str) -> str:
        return self.add_node("Flatten", self.add_node("GlobalAveragePool", feature_map))


def add_unfamiliarity_guard(path: Path, training_images: np.ndarray, held_out_images: np.ndarray) -> None:
    """Fit an unfamiliarity score to the activations of the ONNX file at `path`, and rewrite the file with it.

    The file keeps its one output. The logits of a familiar image do not change, and those of an unfamiliar one are
    divided by a temperature that holds its confidence under MAX_CONFIDENCE.

    A multi-label file keeps all its logits, and gets the score as a second output. Sigmoids have no neutral value:
    moving them would add or remove labels, at the file's thresholds or at the user's.

    Both arrays hold prepared images, shape (image_count, channels, height, width), that are not test data. Large
    arrays are sampled. The network must not have been trained on `held_out_images`.
    """
    if len(training_images) < MIN_TRAINING_IMAGES or not len(held_out_images):
        logger.warning("%s cannot detect unfamiliar images: there are too few training images.", path.name)
        return
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    metadata = ModelMetadata.from_onnx_properties({entry.key: entry.value for entry in model.metadata_props}, path)
    parameter_count = sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
    is_multilabel = metadata.task.is_multilabel
    logits_name = "logits" if is_multilabel else UNGUARDED_LOGITS_TENSOR
    rename_tensor(model.graph, "logits", logits_name)
    builder = GuardBuilder(model.graph)
    hidden, embedding = add_feature_nodes(builder, logits_name)
    margin = None if is_multilabel else add_margin_nodes(builder)  # there, an image without any class is normal
    tensor_names = [name for name in (hidden, embedding, margin) if name]

    samples = [take_sample(training_images, MAX_TRAINING_IMAGES), take_sample(held_out_images, MAX_HELD_OUT_IMAGES)]
    images = resize_in_parallel(np.concatenate(samples), metadata.input_shape)
    batches = map_tensors(lambda tensors: tensors, model, tensor_names, images)
    activations = Activations(
        *(np.concatenate([batch[name] for batch in batches], dtype=float) for name in tensor_names)
    )
    is_training = np.arange(len(images)) < len(samples[0])
    training, held_out = activations.select_rows(is_training), activations.select_rows(~is_training)
    outlier_model, weights = fit_outlier_score(training, held_out, int(MAX_PARAMETER_RATIO * parameter_count))

    add_score_nodes(builder, outlier_model, weights, hidden, embedding, margin)
    if margin:
        add_flattening_nodes(builder, margin, len(metadata.classes))
    else:
        output = helper.make_tensor_value_info(UNFAMILIARITY_TENSOR, onnx.TensorProto.FLOAT, ["batch", 1])
        model.graph.output.append(output)
    reference_scores = (outlier_model.compute_terms(held_out) @ weights).round(4).tolist()
    helper.set_model_props(model, metadata.add_reference_unfamiliarity(reference_scores).to_onnx_properties())
    write_atomic(path, model.SerializeToString())


def add_feature_nodes(builder: GuardBuilder, logits_name: str) -> tuple[str, str]:
    """Compute `hidden` and `embedding` of Activations, and return the names of their tensors."""
    graph = builder.graph
    shapes = {  # without the batch dimension, and only of the tensors that begin with it
        value.name: [dimension.dim_value for dimension in dimensions[1:]]
        for value in graph.value_info
        if (dimensions := value.type.tensor_type.shape.dim) and dimensions[0].dim_param == "batch"
    }
    layers = [
        node
        for node in list_network_nodes(graph)
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[0] in shapes
    ]
    features = logits_name  # of a network whose last layer is of no usual kind
    if layers and len(shapes[layers[-1].input[0]]) == 1:
        features = layers[-1].input[0]
    elif layers and layers[-1].op_type == "Conv":
        features = builder.pool_features(layers[-1].input[0])

    pooled = [builder.pool_features(name) for name in select_feature_maps(layers, shapes)]
    hidden = builder.add_node("Concat", *pooled, axis=1) if pooled else features
    length = builder.add_node("Add", builder.reduce_rows("ReduceL2", features), 1e-6)
    return hidden, builder.add_node("Div", features, length)


def add_margin_nodes(builder: GuardBuilder) -> str:
    largest, mean = (builder.reduce_rows(op_type, UNGUARDED_LOGITS_TENSOR) for op_type in ("ReduceMax", "ReduceMean"))
    return builder.add_node("Sub", largest, mean)


def select_feature_maps(layers: list[onnx.NodeProto], shapes: dict[str, list[int]]) -> list[str]:
    """The output of each of the last stages: the last map at its resolution that a dense convolution does not narrow.

    A mobile network's blocks widen it again, so it has few channels, and is cheap to pool and to model.
    """
    by_resolution = {}
    for layer in layers[1:]:  # the first reads pixels
        if layer.op_type == "Conv" and get_attributes(layer).get("group", 1) == 1 and layer.output[0] in shapes:
            channel_count, *resolution = shapes[layer.input[0]]
            if math.prod(resolution) > 1 and shapes[layer.output[0]][0] >= channel_count:
                by_resolution[tuple(resolution)] = layer.input[0]
    return list(by_resolution.values())[-FEATURE_MAP_COUNT:]


def add_score_nodes(
    builder: GuardBuilder, model: OutlierModel, weights: np.ndarray, hidden: str, embedding: str, margin: str | None
) -> None:
    """Compute UNFAMILIARITY_TENSOR, which is `model.compute_terms(...) @ weights`."""
    terms = [
        add_distance_nodes(builder, model.hidden, hidden),
        add_distance_nodes(builder, model.embedding, embedding),
    ]
    if margin:
        terms.append(builder.add_node("Relu", builder.add_node("Sub", model.median_margin, margin)))
    builder.add_node("Gemm", builder.add_node("Concat", *terms, axis=1), weights[:, None], output=UNFAMILIARITY_TENSOR)


def add_distance_nodes(builder: GuardBuilder, gaussian: LowRankGaussian, features: str) -> str:
    """Compute `gaussian.compute_distances`. Runtimes convert the int8 components once, on loading."""
    components = builder.add_node(
        "Mul", builder.add_node("Cast", gaussian.levels, to=onnx.TensorProto.FLOAT), gaussian.steps
    )
    centered = builder.add_node("Mul", builder.add_node("Sub", features, gaussian.mean), gaussian.scale)
    projection = builder.add_node("Gemm", builder.add_node("Gemm", centered, components, transB=1), components)
    return builder.reduce_rows("ReduceL2", builder.add_node("Sub", centered, projection))


def add_flattening_nodes(builder: GuardBuilder, margin: str, class_count: int) -> None:
    """Compute `logits`, whose margin is at most `max_margin / flattening`. Flattening is 1 at the threshold."""
    confidence = MAX_CONFIDENCE if class_count > 2 else MAX_BINARY_CONFIDENCE
    other_count = max(1, class_count - 1)
    # For a given margin, the confidence is highest when all other logits are equal.
    max_margin = other_count / (other_count + 1) * math.log(other_count * confidence / (1 - confidence))
    # Flattening is the minimum of three lines in the score: a steep ramp, a gentle slope, and a limit.
    slopes = np.array([[1 / RAMP_WIDTH, FLATTENING_SLOPE, 0]])
    intercepts = np.array([1, 1, MAX_FLATTENING]) - slopes[0]
    lines = builder.add_node("Gemm", UNFAMILIARITY_TENSOR, slopes / max_margin, intercepts / max_margin)
    temperature = builder.add_node("Max", builder.add_node("Mul", builder.reduce_rows("ReduceMin", lines), margin), 1.0)
    builder.add_node("Mul", UNGUARDED_LOGITS_TENSOR, builder.add_node("Reciprocal", temperature), output="logits")
