"""Batched random augmentation of images of shape (image_count, channels, height, width)."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from stillhouse.config import AugmentationConfig

NO_TARGETS = torch.empty(0)
MAX_ASPECT_RATIO = 4 / 3  # of a crop, relative to the image's
CPU_CACHE_VALUE_COUNT = 200_000  # the pixel values that fit in one thread's CPU cache


def create_views(images: Tensor, settings: AugmentationConfig, generator: Generator) -> Tensor:
    """An augmented view of each image, with the shape and dtype of `images`, for storage."""
    views, _ = apply_augmentations(images, settings, generator)
    return views if views.dtype == images.dtype else views.mul_(255).round_().to(images.dtype)


def apply_augmentations(
    images: Tensor,
    settings: AugmentationConfig,
    generator: Generator,
    targets: Tensor = NO_TARGETS,
    crop_size: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply each transform to each image with the probability that `settings` gives it.

    Args:
        images: uint8, or float in [0, 1].
        settings: The probabilities and strengths of the transforms.
        generator: The source of random numbers, on the device of `images`.
        targets: Shape (image_count, class_count). Mixup and CutMix mix them in the same proportions as the images.
        crop_size: The (height, width) of all views if `settings.crop` is set. None keeps the image size.

    Returns:
        The views, as uint8 or as float in [0, 1], and their targets.
    """
    image_count = len(images)
    input_dtype = images.dtype
    device = images.device

    def sample_uniform(*shape: int) -> Tensor:
        """By default, one value for each image, which broadcasts over its pixels."""
        return torch.rand(shape or (image_count, 1, 1, 1), generator=generator, device=device)

    if settings.crop:
        transforms = sample_crop_transforms(images, settings, sample_uniform)
        images = resample_images(images, transforms, crop_size or images.shape[2:], "bilinear")
    elif settings.flip:
        images = torch.where(sample_uniform() < settings.flip, images.flip(3), images)
    if settings.shift:
        max_shift = settings.shift_pixels
        offsets = (sample_uniform(2, image_count) * (2 * max_shift + 1)).long()
        is_shifted = sample_uniform(image_count) < settings.shift
        images = shift_images(images, torch.where(is_shifted, offsets, max_shift), max_shift)
    if settings.warp:
        perturbations = (2 * sample_uniform(image_count, 2, 3) - 1) * settings.warp_strength
        images = warp_images(images, perturbations, sample_uniform() < settings.warp)
    if settings.tone:
        gains = 2 ** ((sample_uniform() - 0.5) * (sample_uniform() < settings.tone))
        images = images * gains
    if settings.mixup:
        mix_weights = sample_uniform() / 2 * (sample_uniform() < settings.mixup)
        images, targets = mix_images(images, targets, mix_weights)
    if settings.cutmix:
        images, targets = mix_images(images, targets, sample_cutmix_masks(images, settings, sample_uniform))
    if images.dtype != input_dtype:
        images = images.div_(255).clamp_(max=1)
    return images, targets


def sample_crop_transforms(
    images: Tensor, settings: AugmentationConfig, sample_uniform: Callable[..., Tensor]
) -> Tensor:
    """Affine matrices of shape (image_count, 2, 3) that combine a random resized crop, a flip and a rotation."""
    image_count, _, height, width = images.shape
    is_cropped = sample_uniform(image_count, 1) < settings.crop
    areas = 1 - (1 - settings.crop_area) * sample_uniform(image_count, 1) * is_cropped
    stretches = MAX_ASPECT_RATIO ** ((sample_uniform(image_count, 1) - 0.5) * is_cropped)
    sides = (areas.sqrt() * torch.cat([stretches, 1 / stretches], 1)).clamp(max=1)
    centers = (2 * sample_uniform(image_count, 2) - 1) * (1 - sides)
    is_flipped = sample_uniform(image_count) < settings.flip
    sides[:, 0] *= 1 - 2 * is_flipped  # a negative width flips the image at no extra cost
    matrices = torch.diag_embed(sides)
    if settings.turn:
        angles = math.radians(settings.turn_degrees) * (2 * sample_uniform(image_count) - 1)
        is_rotated = sample_uniform(image_count) < settings.turn
        matrices = create_rotation_matrices(angles * is_rotated, height / width) @ matrices
    return torch.cat([matrices, centers[:, :, None]], 2)


def create_rotation_matrices(angles: Tensor, height_per_width: float) -> Tensor:
    """Rotations in normalised coordinates, which run from -1 to 1 along both axes whatever the aspect ratio."""
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin * height_per_width, sin / height_per_width, cos], 1).view(-1, 2, 2)


def shift_images(images: Tensor, offsets: Tensor, max_shift: int) -> Tensor:
    """Pad by `max_shift` pixels, and crop at `offsets` of shape (2, image_count). An offset of `max_shift` is none."""
    image_count, _, height, width = images.shape
    windows = F.pad(images, [max_shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(image_count, device=images.device), :, offsets[0], offsets[1]]


def warp_images(images: Tensor, perturbations: Tensor, is_warped: Tensor) -> Tensor:
    """Scale, rotate, shear and translate by adding `perturbations`, shape (image_count, 2, 3), to the identity."""
    transforms = torch.eye(2, 3, device=images.device) + perturbations * is_warped.view(-1, 1, 1)
    # Interpolation would blur fine texture, and a student trained on blurred views does worse on sharp images.
    return resample_images(images, transforms, images.shape[2:], "nearest")


def sample_cutmix_masks(images: Tensor, settings: AugmentationConfig, sample_uniform: Callable[..., Tensor]) -> Tensor:
    """Masks of shape (image_count, 1, height, width) that are 1 inside a random box and 0 outside."""
    box_sides = sample_uniform().sqrt() * (sample_uniform() < settings.cutmix)
    y, x = ((torch.arange(size, device=images.device) + 0.5) / size for size in images.shape[2:])
    is_box_row = (y[:, None] - sample_uniform()).abs() < box_sides / 2
    is_box_column = (x - sample_uniform()).abs() < box_sides / 2
    return (is_box_row & is_box_column).float()


def mix_images(images: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Interpolate each image and target towards the previous one in the batch, by per-image or per-pixel `weights`."""
    images = images.float()
    images = images.lerp(images.roll(1, 0), weights)
    if len(targets):
        targets = targets.lerp(targets.roll(1, 0), weights.mean((2, 3)))
    return images, targets


def resample_images(images: Tensor, transforms: Tensor, output_size: Sequence[int], mode: str) -> Tensor:
    """Sample each image through its affine matrix in `transforms`, shape (image_count, 2, 3), with border padding."""
    chunk_size = torch.get_num_threads() * math.ceil(CPU_CACHE_VALUE_COUNT / images[0].numel())
    if images.is_cpu and len(images) > chunk_size:  # sampling is three times as fast from the CPU cache
        chunks = zip(images.split(chunk_size), transforms.split(chunk_size), strict=True)
        return torch.cat([resample_images(*chunk, output_size, mode) for chunk in chunks])

    grid = create_sampling_grid(transforms, images.shape[2:], output_size)
    return F.grid_sample(images.float(), grid, mode, align_corners=False)


def create_sampling_grid(transforms: Tensor, input_size: Sequence[int], output_size: Sequence[int]) -> Tensor:
    """The coordinates for `F.grid_sample`, shape (transform_count, *output_size, 2)."""
    y, x = ((2 * torch.arange(size, device=transforms.device) + 1) / size - 1 for size in output_size)
    x_axis, y_axis, origin = transforms[:, :, None, None].unbind(4)
    grid = x_axis * x + (y_axis * y[:, None] + origin)  # equals F.affine_grid, and is several times faster
    for axis, size in enumerate(reversed(input_size)):  # equals padding_mode="border", which MPS lacks
        grid[:, axis].clamp_(1 / size - 1, 1 - 1 / size)
    return grid.permute(0, 2, 3, 1)
