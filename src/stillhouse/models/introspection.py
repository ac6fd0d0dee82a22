"""Inspect a classifier's layers: find its head, extract features, freeze layers and count operations."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.errors import UserError
from stillhouse.models.classifier import Classifier
from stillhouse.models.patch_network import PatchNetwork

MAX_POOLED_WIDTH = 640  # of a feature map, after pooling and flattening


class FeatureExtractor(nn.Module):
    """Returns logits, and the output of `layer` as features of shape (image_count, width).

    The `layer` "features" is the input of the head. Its width is 0 if `model` has no linear head.
    """

    def __init__(self, model: Classifier, layer: str) -> None:
        super().__init__()
        if layer != "features" and layer not in dict(model.net.named_modules()):
            raise UserError(
                f"{model.settings.architecture} has no layer {layer!r}. "
                f"Its layers are: features, {format_layer_names(model)}."
            )
        self.model = model
        self.layer = layer
        # A list, so that the layer is not registered as a submodule a second time.
        self.hooked_layers: Sequence[nn.Module]
        if layer != "features":
            self.hooked_layers = [model.net.get_submodule(layer)]
        elif isinstance(model.net, PatchNetwork):
            self.hooked_layers = [model.net.get_submodule("head.classifier")]
        else:
            self.hooked_layers = find_heads(model)[-1:]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if not self.hooked_layers:
            logits = self.model(images)
            return logits, logits[:, :0]
        activations = []

        def record_activation(_: nn.Module, inputs: Any, output: Any) -> None:
            # Cloned because a later layer may work in place.
            activations.append(inputs[0] if self.layer == "features" else output.clone())

        with self.hooked_layers[0].register_forward_hook(record_activation):
            logits = self.model(images)
        if not activations:
            raise UserError(f"layer {self.layer!r} of {self.model.settings.architecture} never runs. Choose another.")
        if self.layer == "features" and isinstance(self.model.net, PatchNetwork):
            return logits, activations[-1].amax((2, 3))
        return logits, flatten_features(move_channels_first(activations[-1], self.model.preprocess.shape))

    @cached_property
    def width(self) -> int:
        self.eval()  # in train mode, the forward pass would update batch norm statistics
        _, features = self(self.model.create_blank_images())
        return features.shape[1]


def move_channels_first(features: Tensor, image_shape: list[int]) -> Tensor:
    """Convert NHWC `features`, such as Swin's, to NCHW. The spatial axes are those with the image's aspect ratio."""
    if features.ndim != 4:
        return features

    def compute_aspect_error(height: int, width: int) -> float:
        return abs(math.log2(height / width * image_shape[2] / image_shape[1]))

    is_channels_last = compute_aspect_error(*features.shape[2:]) > compute_aspect_error(*features.shape[1:3]) + 0.5
    return features.permute(0, 3, 1, 2) if is_channels_last else features


def flatten_features(features: Tensor) -> Tensor:
    """Pool by averaging, which is affine: tokens to their mean, and maps to the finest grid in MAX_POOLED_WIDTH."""
    if features.ndim == 3:
        features = features.mean(1)
    if features.ndim == 4:
        _, channel_count, height, width = features.shape
        side = max(1, int((MAX_POOLED_WIDTH / channel_count) ** 0.5))
        features = F.adaptive_avg_pool2d(features, (min(side, height), min(side, width)))
    return features.flatten(1)


def get_head(model: Classifier) -> nn.Linear:
    """Return the last of `find_heads(model)`, or raise `UserError` if there is none."""
    heads = find_heads(model)
    if not heads:
        raise UserError(
            f"{model.settings.architecture} has no linear head. Its layers are: {format_layer_names(model)}."
        )
    return heads[-1]


@torch.no_grad()
def find_heads(model: Classifier) -> list[nn.Linear]:
    """Find the last linear layer to run, or all that the network averages. Empty if it does not give the outputs."""
    executed_layers: list[nn.Module] = []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: executed_layers.append(layer)):
        model.eval()(model.create_blank_images())
    linear_layers = [layer for layer in executed_layers if isinstance(layer, nn.Linear)]
    if not linear_layers or linear_layers[-1].out_features != model.outputs.count:
        return []
    head_count = model.provider.count_heads(model.net)
    return linear_layers[-head_count:]


def freeze_layers(model: Classifier, patterns: Sequence[str]) -> list[nn.Module]:
    """Disable gradients for the layers whose names match the glob `patterns`, and return those layers.

    The caller must keep them in eval mode, or their batch norm statistics would still change.
    """
    frozen_layers = []
    for pattern in patterns:
        matches = [layer for name, layer in model.net.named_modules() if name and fnmatchcase(name, pattern)]
        if not matches:
            raise UserError(
                f"{model.settings.architecture} has no layer {pattern!r}. Its layers are: {format_layer_names(model)}."
            )
        frozen_layers += [layer.requires_grad_(False) for layer in matches]
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"freeze={list(patterns)} leaves no layer to train. Remove a pattern.")
    return frozen_layers


def format_layer_names(model: Classifier) -> str:
    return ", ".join(name for name, _ in model.net.named_modules() if name and name.count(".") < 2)


class OperationCounts(NamedTuple):
    """Of the convolutions and linear layers. The first limits the speed of mobile networks, and the second others'."""

    activations: int
    multiplications: int


@torch.no_grad()
def count_operations(model: Classifier, part: nn.Module | None = None) -> OperationCounts:
    """Count the work for one image of `model`, or of a `part` that takes the same images. Time estimates use it."""
    activations = multiplications = 0

    def count_layer(layer: nn.Module, _: object, output: Tensor) -> None:
        nonlocal activations, multiplications
        if isinstance(layer, nn.Conv2d | nn.Linear):
            activations += output.numel()
            multiplications += output.numel() * layer.weight[0].numel()

    with nn.modules.module.register_module_forward_hook(count_layer):
        (part or model)(model.create_blank_images(1))
    return OperationCounts(activations, multiplications)
