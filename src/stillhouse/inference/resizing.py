"""Bring images to the size and the value range that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

FULL_BIT_DEPTH = 16  # the value range of a 16-bit file that uses all of its bits


@dataclass(frozen=True)
class ResizeTransform:
    """Resize an image without keeping its aspect ratio, or resize it to `crop_from` and take a centre crop.

    The field names are stored in model files.
    """

    crop_from: int | list[int] | None = None  # the shorter side, or height and width
    interpolation: str = "bilinear"
    crop_rounding: str = "even"  # of a half-pixel offset, as in torchvision and timm; transformers rounds "down"

    def apply(self, image: Image.Image, size: Sequence[int]) -> Image.Image:
        """`size` is the height and width of the result."""
        height, width = size
        resampling = Image.Resampling[self.interpolation.upper()]
        if not self.crop_from:
            return image.resize((width, height), resampling)
        if isinstance(self.crop_from, int):
            full_width, full_height = (self.crop_from * side // min(image.size) for side in image.size)
        else:
            full_height, full_width = self.crop_from
        round_offset = round if self.crop_rounding == "even" else math.floor
        left = round_offset((full_width - width) / 2)
        top = round_offset((full_height - height) / 2)
        # Only the crop is resized, so that an extreme aspect ratio takes no extra memory.
        x_scale = image.width / full_width
        y_scale = image.height / full_height
        box = (
            left * x_scale,
            top * y_scale,
            min((left + width) * x_scale, image.width),
            min((top + height) * y_scale, image.height),
        )
        return image.resize((width, height), resampling, box)


PLAIN_RESIZE = ResizeTransform()


def resize_to_array(
    image: Image.Image, shape: Sequence[int], resize_transform: ResizeTransform = PLAIN_RESIZE
) -> np.ndarray:
    """`image` as a uint8 array of `shape`: (channels, height, width)."""
    mode = "RGB" if shape[0] == 3 else "L"
    if image.mode != mode:
        image = image.convert(mode)
    pixels = np.asarray(resize_transform.apply(image, shape[1:]))
    return np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1))


def resize_images(images: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize uint8 `images`, shape (image_count, channels, height, width), to (image_count, *shape)."""
    resized = np.empty((len(images), *shape), np.uint8)
    for index, image in enumerate(images):
        channels_last = image[0] if len(image) == 1 else np.dstack(list(image))
        resized[index] = resize_to_array(Image.fromarray(channels_last), shape)
    return resized


def scale_to_unit_range(images: np.ndarray) -> np.ndarray:
    """`images` as float32, with uint8 values scaled to [0, 1]."""
    return images.astype(np.float32) / np.float32(255 if images.dtype == np.uint8 else 1)
