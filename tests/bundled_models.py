"""ONNX files for the tests of `stillhouse bundle`."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sample_images import COLORS, create_color_image

from stillhouse.config import ModelConfig
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.export.unfamiliarity import add_unfamiliarity_guard
from stillhouse.inference.image_io import convert_pil_image
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.resizing import ResizeTransform, resize_images
from stillhouse.models.classifier import Classifier

STORED_MODELS = Path(__file__).parent / "stored"
PHOTO_STUDENT = STORED_MODELS / "photo_models/format3/student/student.int8.onnx"
MARKUP = "<img src=x onerror=document.title='ran'>猫"
DECODE_SHAPE, INPUT_SHAPE = [3, 16, 16], [3, 14, 14]
FRAMING = {"crop_from": 18, "interpolation": "bicubic"}


def create_prepared_images(count, first_seed=0):
    """Image `index` has the class `index % 3`."""
    colors = list(COLORS)
    images = [create_color_image(colors[index % 3], first_seed + index) for index in range(count)]
    return np.stack(
        [convert_pil_image(image, DECODE_SHAPE, resize_transform=ResizeTransform(**FRAMING)) for image in images]
    )


def write_guarded_model(directory):
    """Write student.onnx, a CNN that tells the COLORS apart and detects unfamiliar images."""
    settings = ModelConfig(architecture="cnn", channels=[8, 8], hidden=[], pool_after=[], global_pool=True)
    model = Classifier(settings, INPUT_SHAPE, [color + MARKUP for color in COLORS])
    images = create_prepared_images(240)
    inputs = torch.from_numpy(resize_images(images[:30], INPUT_SHAPE))
    model.train()
    for _ in range(40):
        gradients = torch.autograd.grad(F.cross_entropy(model(inputs), torch.arange(30) % 3), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.5 * gradient

    path = directory / "student.onnx"
    metadata = ModelMetadata.create(model.classes, INPUT_SHAPE).add_decoding(DECODE_SHAPE, None, FRAMING)
    write_onnx(model.eval(), path, metadata.add_calibration(temperature=0.8, unsure_below=0.6))
    add_unfamiliarity_guard(path, images[:150], images[150:])
    return path
