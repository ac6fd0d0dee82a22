"""Batch norm in fine-tuning: fold the frozen layers into their convolutions, and re-estimate the others afterwards."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import FeatureExtractor
from stillhouse.training.data_loader import BatchLoader

BATCH_SIZE = 32
BATCH_COUNT = 16
FOLDING_TOLERANCE = 1e-3


@contextmanager
def fold_frozen_batch_norms(model: Classifier) -> Iterator[None]:
    """Until the context exits, each convolution does the work of a frozen batch norm that follows it.

    Scaling a kernel costs far less than scaling a feature map and its gradient. The parameters are not changed.
    """
    pairs = find_foldable_pairs(model)
    if not pairs:
        yield
        return
    images = torch.linspace(0, 1, 2 * math.prod(model.shape)).view(2, *model.shape).to(model.create_blank_images())
    expected_features = FeatureExtractor(model, "features")(images)[1]
    with ExitStack() as replacements:
        for convolution, layer in pairs:
            scale = layer.weight * (layer.running_var + layer.eps).rsqrt()
            shift = layer.bias - layer.running_mean * scale
            convolution.forward = partial(run_scaled_convolution, convolution, scale.view(-1, 1, 1, 1), shift)
            layer.forward = getattr(layer, "act", nn.Identity()).forward  # timm's layers include the activation
            replacements.callback(delattr, convolution, "forward")
            replacements.callback(delattr, layer, "forward")
        # A network may also use a convolution's output elsewhere.
        features = FeatureExtractor(model, "features")(images)[1]
        if not (features - expected_features).norm() < FOLDING_TOLERANCE * expected_features.norm():
            replacements.close()
        yield


def run_scaled_convolution(layer: nn.Conv2d, scale: Tensor, shift: Tensor, inputs: Tensor) -> Tensor:
    return F.conv2d(inputs, layer.weight * scale, shift, layer.stride, layer.padding, layer.dilation, layer.groups)


def find_foldable_pairs(model: Classifier) -> list[tuple[Any, Any]]:
    """Each plain convolution that is declared just before a frozen batch norm of its width, with that layer."""
    pairs = []
    for convolution, layer in pairwise(model.modules()):
        is_plain = type(convolution) is nn.Conv2d and convolution.bias is None and convolution.padding_mode == "zeros"
        is_frozen = (
            isinstance(layer, nn.BatchNorm2d)
            and layer.affine
            and layer.track_running_stats
            and not layer.weight.requires_grad
        )
        if is_plain and is_frozen and convolution.out_channels == layer.num_features:
            pairs.append((convolution, layer))
    return pairs


@torch.no_grad()
def recalibrate_batch_norm(model: nn.Module, batches: BatchLoader, seed: int) -> None:
    """Set the statistics of the trained batch norm layers of `model`, which is in eval mode, from whole images.

    Padding makes up less of a larger feature map, which shifts them. Every process sees the same images.
    """
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.BatchNorm2d) and all(parameter.requires_grad for parameter in layer.parameters())
    ]
    if not layers:
        return
    momentums = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None  # a plain average over the batches
        layer.train()
    batch_count = min(BATCH_COUNT, batches.count_steps_per_epoch(BATCH_SIZE))
    for batch in islice(batches.iter_batches(BATCH_SIZE, seed), batch_count):
        with batches.runtime.autocast():
            model(batch["images"])
    for layer, momentum in zip(layers, momentums, strict=True):
        layer.momentum = momentum
    model.eval()
