"""Quantise an ONNX file to int8, with the most aggressive scheme whose outputs still match the float model's.

- `static`: integer weights and activations throughout. Only a ReLU network has this form, the one that is faster.
- `weights`: int8 weights with a scale for each output channel. The model still computes in float.
- `mixed`: as `weights`, with the smallest weight tensors left in float.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from stillhouse.data.arrays import take_sample
from stillhouse.evaluation.model_selection import MIN_INT8_AGREEMENT
from stillhouse.export.integer_layers import split_layers
from stillhouse.export.integer_quantization import quantize_layers
from stillhouse.export.onnx_graph import compute_graph_logits, resize_in_parallel
from stillhouse.export.weight_quantization import quantize_weights
from stillhouse.files import write_atomic
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.progress import track_progress

# The largest KL divergence from the float model, and the least agreement with it. Only `static` gains speed.
TOLERANCES = {"static": (0.02, MIN_INT8_AGREEMENT), "weights": (0.002, 0.985), "mixed": (0.002, 0.985)}
FLOAT_FRACTIONS = (0.03, 0.1)  # of the weight values, in `mixed`
MIN_IMAGES, MAX_IMAGES = 64, 1024
MAX_INPUT_VALUES = 40e6  # 280 colour images of 218×218 pixels
CALIBRATION_IMAGE_COUNT = 128


@dataclass(frozen=True)
class QuantizationResult:
    scheme: str  # static, weights or mixed
    agreement: float  # with the float model; see `Task.compute_label_agreement`


def write_int8(
    float_path: Path, int8_path: Path, calibration_images: np.ndarray, validation_images: np.ndarray
) -> QuantizationResult:
    """Write a quantised copy of the file at `float_path` to `int8_path`.

    Both arrays hold prepared images, shape (image_count, channels, height, width), that are not test data. Large
    arrays are sampled. If no scheme is within its tolerance, the one with the lowest KL divergence is written.

    Args:
        calibration_images: For the activation ranges. If it is empty, `validation_images` are used.
        validation_images: For the choice of scheme, and for the agreement that is returned.
    """
    model = onnx.load(float_path)
    metadata = ModelMetadata.from_onnx_properties({item.key: item.value for item in model.metadata_props}, float_path)
    image_count = int(np.clip(MAX_INPUT_VALUES // math.prod(metadata.input_shape), MIN_IMAGES, MAX_IMAGES))
    validation_images = take_sample(validation_images, image_count)
    # A few dozen validation images are too few to compare schemes on.
    extra_images = take_sample(calibration_images, image_count - len(validation_images))
    images = resize_in_parallel(np.concatenate([validation_images, extra_images]), metadata.input_shape)
    if not len(calibration_images):
        calibration_images = validation_images

    task, validation_rows = metadata.task, slice(len(validation_images))
    attempts = []
    with track_progress("comparing int8 schemes", None) as advance:
        float_logits = compute_graph_logits(model, images)
        for scheme, quantized in generate_quantized_models(model, calibration_images, metadata.input_shape):
            logits = compute_graph_logits(quantized, images)
            advance(len(images))
            divergence = task.compute_kl_per_label(logits, float_logits)
            agreement = task.compute_label_agreement(logits, float_logits)
            validation_agreement = task.compute_label_agreement(logits[validation_rows], float_logits[validation_rows])
            result = QuantizationResult(scheme, validation_agreement)
            # KL detects errors before predictions change. Agreement covers a low-confidence model, whose KL is small.
            max_divergence, min_agreement = TOLERANCES[scheme]
            is_matched = divergence <= max_divergence and agreement >= min_agreement
            is_matched &= result.agreement >= MIN_INT8_AGREEMENT  # or it could not ship
            attempts.append((0 if is_matched else divergence, quantized, result))
            if is_matched:
                break
    _, quantized, result = min(attempts, key=lambda attempt: attempt[0])
    write_atomic(int8_path, quantized.SerializeToString())
    return result


def generate_quantized_models(
    model: onnx.ModelProto, calibration_images: np.ndarray, input_shape: list[int]
) -> Iterator[tuple[str, onnx.ModelProto]]:
    """Yield each scheme's name and model, in order of preference."""
    if network := split_layers(model):
        images = resize_in_parallel(take_sample(calibration_images, CALIBRATION_IMAGE_COUNT), input_shape)
        yield "static", quantize_layers(network, images)
    yield "weights", quantize_weights(model)
    for float_fraction in FLOAT_FRACTIONS:
        yield "mixed", quantize_weights(model, float_fraction)
