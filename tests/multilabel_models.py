"""A multi-label ONNX file that finds the stripes of `create_multilabel_images`. Its weights are set, not trained."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sample_images import COLORS, create_multilabel_images, save_image

from stillhouse.config import ModelConfig
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.export.unfamiliarity import add_unfamiliarity_guard
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.models.classifier import Classifier
from stillhouse.tasks import get_task

SHAPE = [3, 24, 24]
THRESHOLDS = [0.2, 0.5, 0.8]
TASK = get_task("multilabel")


@torch.no_grad()
def create_stripe_classifier(classes=COLORS):
    """Each class's logit is about 4 with its stripe, and about -4 without it."""
    model = Classifier(ModelConfig(architecture="mlp", hidden=[]), SHAPE, classes, task=TASK)
    weight, bias = model.parameters()
    directions = (torch.tensor(list(COLORS.values())) - 110) / 255
    weight.zero_()
    for index, direction in enumerate(directions):
        stripe = weight.view(3, *SHAPE)[index, :, 8 * index : 8 * index + 8]
        stripe += (8 * direction / direction.square().sum() / stripe[0].numel())[:, None, None]
    bias.copy_(-4 - weight.sum(1) * 110 / 255)
    return model


def write_stripe_model(path, thresholds=THRESHOLDS, classes=COLORS, is_guarded=True):
    metadata = ModelMetadata.create(classes, SHAPE, TASK).add_calibration(1.0, 0.6).add_thresholds(thresholds)
    write_onnx(create_stripe_classifier(classes), Path(path), metadata)
    if is_guarded:
        add_unfamiliarity_guard(Path(path), *(create_multilabel_images(150, seed)[0] for seed in (100, 101)))
    return Path(path)


def write_stripe_images(directory, count, seed=0):
    """Returns the paths, and each image's class names."""
    images, labels = create_multilabel_images(count, seed)
    paths = [Path(directory, f"{index:03}.png") for index in range(count)]
    for path, pixels in zip(paths, images, strict=True):
        save_image(Image.fromarray(pixels.transpose(1, 2, 0)), path)
    return paths, [np.array(list(COLORS))[row > 0].tolist() for row in labels]
