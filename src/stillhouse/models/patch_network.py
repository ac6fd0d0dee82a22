"""A network for small objects: it classifies every patch of an image, and each class gets its highest logit."""

from collections import OrderedDict
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.errors import UserError

HIDDEN_WIDTH = 128
INITIAL_BIAS = -1.0  # few patches show a class


class PatchNetwork(nn.Module):
    """The layers of `network`, a timm MobileNet or EfficientNet, up to its block `last_layer`, under a new head.

    The later layers are left out because they see most of an image, which dilutes a small object.
    """

    def __init__(self, network: Any, last_layer: str, class_count: int) -> None:
        super().__init__()
        stages = network.blocks if hasattr(network, "conv_stem") and hasattr(network, "bn1") else []
        blocks = {
            f"blocks.{stage_index}.{index}": block
            for stage_index, stage in enumerate(stages)
            for index, block in enumerate(stage)
        }
        if last_layer not in blocks:
            raise UserError(
                f"patch_layer={last_layer!r} must name a block of a MobileNet or an EfficientNet. "
                f"This network has: {', '.join(blocks) or 'none'}."
            )
        kept_blocks = list(blocks.values())[: list(blocks).index(last_layer) + 1]
        self.trunk = nn.Sequential(network.conv_stem, network.bn1, *kept_blocks).eval()
        with torch.no_grad():
            width = self.trunk(torch.zeros(1, network.conv_stem.in_channels, 32, 32)).shape[1]
        self.head = create_patch_head(width, class_count)
        for layer in self.trunk.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """The trunk's batch norm stays frozen, since training tiles have other statistics than whole images."""
        super().train(mode)
        self.trunk.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        return pool_logits(self.compute_patch_logits(images), (2, 3))

    @torch.no_grad()
    def set_background_class(self, index: int) -> None:
        """See PatchClassifier."""
        self.head.get_parameter("classifier.weight")[index] = 0

    def compute_patch_logits(self, images: Tensor) -> Tensor:
        """Shape (image_count, class_count, row_count, column_count)."""
        return self.head(self.trunk(images))


def pool_logits(logits: Tensor, dimensions: tuple[int, ...]) -> Tensor:
    """The maximum, with the gradient of log-sum-exp, which also reaches an object that is not yet the highest peak."""
    maximum = logits.amax(dimensions)
    if not logits.requires_grad:
        return maximum
    smooth_maximum = logits.float().logsumexp(dimensions)
    return smooth_maximum + (maximum - smooth_maximum).detach()


class PatchClassifier(nn.Conv2d):
    """A class whose weights are all zero keeps them in training, and so has the same logit at every patch.

    That suits a class such as "no defect", which no patch shows: it wins where no other class is found.
    """

    def forward(self, maps: Tensor) -> Tensor:
        weight = self.weight * self.weight.any(1, keepdim=True) if self.training else self.weight
        return F.conv2d(maps, weight, self.bias)


def create_patch_head(feature_count: int, class_count: int) -> nn.Module:
    """A two-layer perceptron that is applied at each position of a feature map."""
    classifier = PatchClassifier(HIDDEN_WIDTH, class_count, 1)
    assert classifier.bias is not None
    nn.init.constant_(classifier.bias, INITIAL_BIAS)
    hidden = nn.Conv2d(feature_count, HIDDEN_WIDTH, 1, bias=False)
    layers = OrderedDict(hidden=hidden, norm=nn.BatchNorm2d(HIDDEN_WIDTH), activation=nn.ReLU(), classifier=classifier)
    return nn.Sequential(layers)
