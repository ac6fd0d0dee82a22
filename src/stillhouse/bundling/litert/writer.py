"""Complete a LiteRT bundle with a float and an integer model, and check both against the ONNX file."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stillhouse.bundling.common_files import (
    LOGIT_TOLERANCE,
    METADATA_NAME,
    SAMPLE_IMAGE_NAME,
    SAMPLE_PREDICTION_NAME,
    write_common_files,
)
from stillhouse.bundling.litert.calibration import collect_statistics
from stillhouse.bundling.litert.calibration_images import MIN_IMAGE_COUNT, load_calibration_images
from stillhouse.bundling.litert.conversion import convert_to_litert
from stillhouse.bundling.litert.files.predict import Classifier
from stillhouse.bundling.litert.graph import Graph, Operator, Tensor, create_constant, create_options, serialize_graph
from stillhouse.bundling.litert.onnx_rewriting import rewrite_for_floats, rewrite_for_integers
from stillhouse.bundling.litert.precision_selection import (
    MIN_FLAG_AGREEMENT,
    compute_logits,
    run_graph,
    select_integer_graph,
)
from stillhouse.bundling.litert.quantization import GraphQuantizer
from stillhouse.data.arrays import take_sample
from stillhouse.errors import UserError
from stillhouse.files import read_json, write_atomic, write_json
from stillhouse.inference.onnx_model import UNFAMILIARITY_TENSOR, OnnxModel

logger = logging.getLogger(__name__)

MIN_LABEL_AGREEMENT = 0.95
FLOAT_NAME = "model.tflite"
INTEGER_NAME = "model.int8.tflite"
UNFAMILIARITY_FACTOR = 4  # makes a typical image very unfamiliar


def write_litert_files(model_path: Path, directory: Path, calibration_directory: Path | None) -> None:
    """`directory` already holds the preprocessing code."""
    model_path = find_float_model(model_path)
    model = OnnxModel(model_path)
    images = load_calibration_images(model_path, model.metadata, calibration_directory)
    calibration_images, check_images = images[::2], images[1::2]
    write_common_files(model, directory)
    source = onnx.load(model_path)
    if model.metadata.reference_unfamiliarity and len(source.graph.output) == 1:
        source.graph.output.append(
            onnx.helper.make_tensor_value_info(UNFAMILIARITY_TENSOR, onnx.TensorProto.FLOAT, [1, 1])
        )

    float_graph = convert_to_litert(rewrite_for_floats(source))
    write_atomic(directory / FLOAT_NAME, serialize_graph(float_graph))
    check_float_model(float_graph, model, check_images, directory)

    logger.info("Calibrating the integer model on %d images.", len(calibration_images))
    quantizer = create_quantizer(
        convert_to_litert(rewrite_for_integers(source)), prepare_inputs(model, calibration_images)
    )
    integer_graph = select_integer_graph(quantizer, prepare_inputs(model, check_images), model.metadata.task)
    write_atomic(directory / INTEGER_NAME, serialize_graph(integer_graph))
    agreement = check_integer_model(integer_graph, float_graph, model, check_images)

    write_atomic(directory / "labels.txt", "".join(" ".join(name.splitlines()) + "\n" for name in model.classes))
    files = {
        FLOAT_NAME: describe_graph(float_graph),
        INTEGER_NAME: describe_graph(integer_graph) | {"onnx_agreement": agreement},
    }
    write_json(directory / METADATA_NAME, read_json(directory / METADATA_NAME) | {"files": files})
    integer_prediction = Classifier(directory / INTEGER_NAME).predict(directory / SAMPLE_IMAGE_NAME)
    write_json(
        directory / SAMPLE_PREDICTION_NAME, read_json(directory / SAMPLE_PREDICTION_NAME) | {"int8": integer_prediction}
    )


def find_float_model(model_path: Path) -> Path:
    """`model_path`, or the file that it was quantised from if it has integer activations."""
    if not any(node.op_type == "QuantizeLinear" for node in onnx.load(model_path).graph.node):
        return model_path
    float_path = model_path.with_name(model_path.name.replace(".int8", ""))
    if float_path == model_path or not float_path.exists():
        raise UserError(
            f"{model_path} has integer activations, and LiteRT's files are converted from the float model. "
            "Pass the student.onnx that was exported with it."
        )
    logger.info("Converting %s, the float original of %s.", float_path, model_path.name)
    return float_path


def prepare_inputs(model: OnnxModel, images: np.ndarray) -> np.ndarray:
    """Prepared `images` as LiteRT takes them: floats of shape (image_count, height, width, channels)."""
    return np.ascontiguousarray(model.prepare_inputs(images).transpose(0, 2, 3, 1))


def create_quantizer(graph: Graph, images: np.ndarray) -> GraphQuantizer:
    statistics = collect_statistics(graph, images)
    if UNFAMILIARITY_TENSOR in graph.outputs:
        # The operators that lower the confidence act only on unfamiliar images, so their ranges must cover those too.
        unfamiliar_graph = scale_tensor(graph, graph.outputs[UNFAMILIARITY_TENSOR], UNFAMILIARITY_FACTOR)
        unfamiliar_statistics = collect_statistics(unfamiliar_graph, take_sample(images, MIN_IMAGE_COUNT))
        statistics = {tensor: statistics[tensor].widen(unfamiliar_statistics[tensor]) for tensor in statistics}
    return GraphQuantizer(graph, statistics)


def scale_tensor(graph: Graph, tensor: Tensor, factor: float) -> Graph:
    unscaled = Tensor(tensor.shape)
    scaling = Operator(
        "MUL", [unscaled, create_constant(np.full(1, factor, np.float32))], tensor, create_options("Mul")
    )
    return graph.insert_operators(unscaled, [scaling])


def check_float_model(graph: Graph, model: OnnxModel, images: np.ndarray, directory: Path) -> None:
    """Compare logits on `images`, and on the sample image through the bundle's own preprocessing."""
    sample_logits = Classifier(directory / FLOAT_NAME).predict(directory / SAMPLE_IMAGE_NAME)["logits"]
    actual = np.vstack([compute_logits(graph, prepare_inputs(model, images)), sample_logits])
    expected = np.vstack([model.compute_logits(images), read_json(directory / SAMPLE_PREDICTION_NAME)["logits"]])
    differences = np.abs(actual - expected).max(1)
    if not np.all(differences <= LOGIT_TOLERANCE * np.abs(expected).max(1)):  # NaN fails too
        raise UserError(
            f"the model does not convert correctly: its LiteRT logits differ from the ONNX file's by "
            f"{differences.max():.3g}. Export a student with another `architecture`, or use ONNX Runtime."
        )
    logger.info(
        "Checked %s: its logits are within %.1e of the ONNX file's on %d images.",
        FLOAT_NAME,
        differences.max(),
        len(actual),
    )


def check_integer_model(graph: Graph, float_graph: Graph, model: OnnxModel, images: np.ndarray) -> float:
    """Return the share of the labels for `images` on which `graph` and `model` agree."""
    inputs, task = prepare_inputs(model, images), model.metadata.task
    logits, is_unfamiliar = run_graph(graph, inputs)
    agreement = task.compute_label_agreement(logits, model.compute_logits(images))
    flag_agreement = np.mean(is_unfamiliar == run_graph(float_graph, inputs)[1])
    int16_count = sum(operator.output.dtype == "int16" for operator in graph.operators)
    logger.info(
        "Checked %s: it gives %.1f%% of the ONNX file's labels for %d other images. %d of %d operators use 16 bits.",
        *(INTEGER_NAME, 100 * agreement, len(images), int16_count, len(graph.operators)),
    )
    if agreement < MIN_LABEL_AGREEMENT:
        logger.warning("%s often disagrees with the ONNX file. Prefer %s.", INTEGER_NAME, FLOAT_NAME)
    if flag_agreement < MIN_FLAG_AGREEMENT:
        share = 100 * (1 - flag_agreement)
        logger.warning("%s differs from the ONNX file on whether %.0f%% of them are unfamiliar.", INTEGER_NAME, share)
    return agreement


def describe_graph(graph: Graph) -> dict[str, Any]:
    outputs = [{"name": name, **describe_tensor(tensor)} for name, tensor in graph.outputs.items()]
    return {"input": {"name": "images", **describe_tensor(graph.input)}, "outputs": outputs}


def describe_tensor(tensor: Tensor) -> dict[str, Any]:
    description = {"shape": tensor.shape, "dtype": tensor.dtype}
    if quantization := tensor.quantization:
        return description | {"scale": quantization.scale, "zero_point": quantization.zero_point}
    return description
