"""Convert prepared pixels to a network's input. This is a layer of the model, so it is exported with it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.config import ModelConfig
from stillhouse.models.providers import get_provider
from stillhouse.models.providers.base import Normalization

IMAGENET_NORMALIZATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # mean and std
LUMA_WEIGHTS = [0.299, 0.587, 0.114]


class Preprocessing(nn.Module):
    """Resizes, crops and normalises images of `shape` (channels, height, width), as uint8 or as floats in [0, 1].

    Attributes:
        shape: (channels, height, width) of the output.
        uncropped_size: (height, width) after resizing, and before the centre crop.
    """

    rows: Tensor
    columns: Tensor
    luma: Tensor
    scale: Tensor
    offset: Tensor

    def __init__(self, settings: ModelConfig, shape: Sequence[int], interpolation: str = "bilinear") -> None:
        super().__init__()
        mean, std = get_normalization(settings, shape[0])
        self.shape = [len(mean), *(settings.size or shape[1:])]
        self.prepared_size = tuple(shape[1:])
        self.uncropped_size = [round(side / settings.centre) for side in self.shape[1:]]
        self.resizes = self.uncropped_size != list(shape[1:])
        self.converts_to_gray = len(mean) < shape[0]
        self.normalizes = (mean, std) != ([0] * shape[0], [1] * shape[0])
        self.sqrt = settings.sqrt
        self.reverses_channels = settings.channel_order == "bgr"
        constants = {
            "rows": create_resampling_matrix(shape[1], self.uncropped_size[0], interpolation),
            "columns": create_resampling_matrix(shape[2], self.uncropped_size[1], interpolation).T.contiguous(),
            "luma": torch.tensor(LUMA_WEIGHTS).view(3, 1, 1),
            "scale": 1 / torch.tensor(std).view(-1, 1, 1),
            "offset": -(torch.tensor(mean) / torch.tensor(std)).view(-1, 1, 1),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        device_type = images.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32
        images = images.to(dtype).div_(255) if images.dtype == torch.uint8 else images.to(dtype)
        if self.converts_to_gray:
            images = (images * self.luma).sum(1, keepdim=True)
        if images.shape[2:] == self.prepared_size:  # augmentation's crops already have their final size
            images = self.resize_and_crop(images)
        if self.sqrt:
            images = images.sqrt()
        if self.normalizes:
            images = images * self.scale.to(dtype)  # also broadcasts greyscale to three channels
            images += self.offset.to(dtype)
        return images.flip(1) if self.reverses_channels else images

    def resize_and_crop(self, images: Tensor) -> Tensor:
        if self.resizes:
            images = self.rows @ images @ self.columns
        if self.uncropped_size == self.shape[1:]:
            return images
        height, width = self.shape[1:]
        top = (self.uncropped_size[0] - height) // 2
        left = (self.uncropped_size[1] - width) // 2
        return images[:, :, top : top + height, left : left + width]


def get_normalization(settings: ModelConfig, channel_count: int) -> Normalization:
    """Return the mean and std of `settings`, or else its provider's default for `channel_count` channels."""
    if settings.mean and settings.std:
        return settings.mean, settings.std
    return get_provider(settings).get_default_normalization(channel_count)


def create_resampling_matrix(input_length: int, output_length: int, interpolation: str) -> Tensor:
    """Express antialiased resizing along one axis as a matrix, which gives the same pixels in every runtime."""
    identity = torch.eye(input_length)[None, None]
    return F.interpolate(identity, (output_length, input_length), mode=interpolation, antialias=True)[0, 0]
