"""`mlp` and `cnn`: small networks whose layers the settings describe."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from stillhouse.errors import UserError
from stillhouse.models.providers import ModelProvider

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": lambda: nn.ReLU(inplace=True), "gelu": nn.GELU}


class MlpProvider(ModelProvider):
    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        create_activation = ACTIVATIONS[self.settings.activation]
        widths = [math.prod(shape), *self.settings.hidden]
        network = nn.Sequential()
        network.add_module("flatten", nn.Flatten())
        for index, (in_features, out_features) in enumerate(pairwise(widths), 1):
            network.add_module(f"fc{index}", nn.Sequential(nn.Linear(in_features, out_features), create_activation()))
        network.add_module("head", nn.Linear(widths[-1], class_count))
        return network


class CnnProvider(ModelProvider):
    supports_channels_last = True

    def build_network(self, shape: Sequence[int], class_count: int) -> nn.Module:
        settings = self.settings
        create_activation = ACTIVATIONS[settings.activation]
        channel_count, height, width = shape
        network = nn.Sequential()
        for index, (in_channels, out_channels) in enumerate(pairwise([channel_count, *settings.channels]), 1):
            convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
            # Pooling first leaves batch norm and the activation a quarter of the values.
            pools = [MaxPool2x2() for _ in range(settings.pool_after.count(index))]
            block = nn.Sequential(convolution, *pools, nn.BatchNorm2d(out_channels), create_activation())
            network.add_module(f"conv{index}", block)
            height //= 2 ** len(pools)
            width //= 2 ** len(pools)
        if height == 0 or width == 0:
            raise UserError(
                f"pool_after={settings.pool_after} reduces a {shape[1]}×{shape[2]} image to nothing. Pool less often."
            )
        if settings.global_pool:
            network.add_module("pool", nn.AvgPool2d((height, width)))
            height = width = 1
        network.add_module("flatten", FlattenPixels())

        widths = [settings.channels[-1] * height * width, *settings.hidden]
        for index, (in_features, out_features) in enumerate(pairwise(widths), 1):
            linear = nn.Linear(in_features, out_features, bias=False)
            network.add_module(f"fc{index}", nn.Sequential(linear, nn.BatchNorm1d(out_features), create_activation()))
        network.add_module("head", nn.Linear(widths[-1], class_count))
        return network


class MaxPool2x2(nn.Module):
    """2×2 max pooling, in a form that is faster for inference on channels-last feature maps."""

    def forward(self, maps: Tensor) -> Tensor:
        if torch.is_grad_enabled() or torch.compiler.is_exporting():
            return torch.max_pool2d(maps, 2)
        # max_pool2d also computes the index of each maximum, which takes most of its time and serves only gradients.
        rows = torch.maximum(maps[:, :, :-1:2], maps[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class FlattenPixels(nn.Module):
    """Flattens in (height, width, channels) order, which needs no copy of a channels-last feature map."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)
