"""The files of every bundle: the metadata as JSON, and a generated sample image with the ONNX file's answer."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from stillhouse.files import write_json
from stillhouse.inference.image_headers import MAX_PIXELS
from stillhouse.inference.image_io import compute_draft_side, decode_image
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.model import UNFAMILIAR_ABOVE, InferenceModel
from stillhouse.inference.predictor import Predictor

METADATA_NAME = "model.json"
SAMPLE_IMAGE_NAME = "sample.png"
SAMPLE_PREDICTION_NAME = "sample.json"
SAMPLE_SIZE = (400, 300)  # not square, so that it tests the resizing and the crop
LOGIT_TOLERANCE = 0.01  # relative to the largest logit


def write_common_files(model: InferenceModel, directory: Path) -> None:
    write_json(directory / METADATA_NAME, describe_model(model.metadata))
    create_sample_image().save(directory / SAMPLE_IMAGE_NAME)
    write_json(directory / SAMPLE_PREDICTION_NAME, compute_expected_prediction(model, directory / SAMPLE_IMAGE_NAME))


def describe_model(metadata: ModelMetadata) -> dict[str, Any]:
    """Everything that another runtime needs, with the defaults of earlier formats filled in."""
    return {
        **metadata.describe_logits(),
        "input_shape": metadata.input_shape,
        "decode_shape": metadata.decode_shape,
        "framing": asdict(metadata.resize_transform),
        "jpeg_draft_side": compute_draft_side(metadata.decode_shape),
        "bit_depth": metadata.bit_depth,
        "max_pixels": MAX_PIXELS,
        "unsure_below": metadata.unsure_below,
        "unfamiliar_above": None if metadata.reference_unfamiliarity is None else UNFAMILIAR_ABOVE,
    }


def create_sample_image() -> Image.Image:
    """Coloured tiles over a smooth background. It has no symmetry, and reveals nothing of the training data."""
    generator = np.random.default_rng(0)
    background = Image.fromarray(generator.integers(0, 256, (3, 4, 3), np.uint8))
    tiles = Image.fromarray(generator.integers(0, 256, (9, 12, 3), np.uint8))
    return Image.blend(
        background.resize(SAMPLE_SIZE, Image.Resampling.BICUBIC),
        tiles.resize(SAMPLE_SIZE, Image.Resampling.NEAREST),
        0.4,
    )


def compute_expected_prediction(model: InferenceModel, image_path: Path) -> dict[str, Any]:
    pixels = decode_image(image_path, model.decode_shape, resize_transform=model.framing)[None]
    [prediction] = Predictor(model).predict_pixels(pixels)
    [logits] = model.compute_logits(pixels)
    return {
        "image": image_path.name,
        "label": prediction.label,
        "confidence": prediction.confidence,
        "reason": prediction.unsure_reason,
        "unfamiliarity": prediction.unfamiliarity,
        "logits": logits.tolist(),
        "logit_tolerance": LOGIT_TOLERANCE * float(np.abs(logits).max()),
    }
