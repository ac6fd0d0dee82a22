"""Train a PatchNetwork on a few tiles of each image: those where it finds the most evidence for a class.

Its logit is a maximum over the patches, so the other pixels would get no gradient. A step then costs the same for any
image size. This is multiple-instance learning with hard example mining.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from stillhouse.config import AugmentationConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.patch_network import PatchNetwork
from stillhouse.training.augmentation import create_rotation_matrices, create_sampling_grid
from stillhouse.training.data_loader import ArrayGroup, Batch, BatchLoader
from stillhouse.training.device import DeviceContext

TILE_COUNT = 4
TILE_SIDE = 64  # in the model's pixels
MAX_SHIFT = 0.5  # of half a tile
MAX_STRETCH = 0.2
PRIORITY = 1e3  # above any difference between logits


class TileLoader(BatchLoader):
    """Batches whose `images` have shape (batch_size, TILE_COUNT, channels, TILE_SIDE, TILE_SIDE).

    Args:
        model: Locates the tiles, once, with its present weights.
        parts: As for BatchLoader.
        augmentation: Its `flip` and `tone` apply.
        has_quarter_turns: Whether tiles are also rotated by multiples of 90 degrees.
    """

    def __init__(
        self,
        runtime: DeviceContext,
        model: Classifier,
        parts: Sequence[ArrayGroup],
        augmentation: AugmentationConfig,
        has_quarter_turns: bool,
    ) -> None:
        super().__init__(
            runtime, parts, len(model.classes), AugmentationConfig(tone=augmentation.tone), task=model.task
        )
        self.flip_probability = augmentation.flip
        self.has_quarter_turns = has_quarter_turns
        _, height, width = model.preprocess.shape
        # Half a tile's width and height, in coordinates that run from -1 to 1.
        self.tile_extent = torch.tensor([TILE_SIDE / width, TILE_SIDE / height], device=runtime.device).clamp(max=1)
        model.eval().to(runtime.device)
        for part in self.parts:
            part["centers"] = self.locate_tiles(model, part)

    def locate_tiles(self, model: Classifier, part: Batch) -> Tensor:
        """The (x, y) of each tile of each image of `part`, shape (image_count, TILE_COUNT, 2)."""
        network = model.net
        assert isinstance(network, PatchNetwork)

        def locate_batch(rows: Tensor) -> Tensor:
            images, labels = (self.runtime.gather_rows(part[column], rows) for column in ("images", "labels"))
            is_present = model.task.encode_targets(labels, self.class_count)[:, : self.class_count] > 0
            return select_peaks(network.compute_patch_logits(model.prepare_inputs(images)).float(), is_present)

        rows = torch.arange(len(part["images"]))
        batch_size = self.runtime.get_inference_batch_size(model.preprocess.shape)
        return self.runtime.run_inference(locate_batch, rows, batch_size, use_autocast=True, title="locating tiles")[0]

    def augment_batch(self, raw_batch: Batch, generator: Generator) -> Batch:
        batch = dict(raw_batch)
        images = batch["images"]
        transforms = self.sample_transforms(batch.pop("centers").flatten(0, 1), generator)
        grid = create_sampling_grid(transforms, images.shape[2:], (TILE_SIDE, TILE_SIDE))
        # An image's tiles are stacked vertically while they are augmented and sharded.
        tiles = F.grid_sample(images.float(), grid.reshape(len(images), -1, TILE_SIDE, 2), align_corners=False)
        batch = super().augment_batch(batch | {"images": tiles.round().to(images.dtype)}, generator)
        return batch | {"images": batch["images"].unflatten(2, (TILE_COUNT, TILE_SIDE)).transpose(1, 2)}

    def sample_transforms(self, centers: Tensor, generator: Generator) -> Tensor:
        """An affine matrix for each of `centers`, shape (len(centers), 2, 3), whose tile lies inside the image."""
        draws = torch.rand(4, len(centers), 2, generator=generator, device=centers.device)
        shifts, stretches = 2 * draws[:2] - 1
        scales = 1 + MAX_STRETCH * stretches
        scales[:, 0] *= 1 - 2 * (draws[2, :, 0] < self.flip_probability)
        matrices = torch.diag_embed(scales)
        if self.has_quarter_turns:
            angles = (4 * draws[3, :, 0]).floor() * (torch.pi / 2)
            matrices = create_rotation_matrices(angles, height_per_width=1) @ matrices
        matrices = self.tile_extent[:, None] * matrices
        max_offsets = (1 - matrices.abs().sum(2)).clamp(min=0)  # at which a tile touches the border
        centers = (centers + MAX_SHIFT * self.tile_extent * shifts).clamp(-max_offsets, max_offsets)
        return torch.cat([matrices, centers[:, :, None]], 2)


def select_peaks(patch_logits: Tensor, is_present: Tensor) -> Tensor:
    """The (x, y), from -1 to 1, of TILE_COUNT separate peaks in each image, shape (image_count, TILE_COUNT, 2).

    Each class of `is_present` gets its highest peak. The rest are the peaks that stand out most, whatever their class.

    Args:
        patch_logits: Shape (image_count, class_count, row_count, column_count).
        is_present: The image's labelled classes, shape (image_count, class_count).
    """
    image_count, _, row_count, column_count = patch_logits.shape
    device = patch_logits.device
    positions = torch.cartesian_prod(torch.arange(row_count), torch.arange(column_count)).to(device)
    prominences = patch_logits.flatten(2) - patch_logits.mean((2, 3))[:, :, None]
    is_flat = prominences.amax(2) == prominences.amin(2)  # a background class has no peak
    priorities = PRIORITY * (is_present & ~is_flat)
    peaks = []
    for _ in range(TILE_COUNT):
        indices = (prominences + priorities[:, :, None]).flatten(1).argmax(1)
        peak = positions[indices % len(positions)]
        priorities[torch.arange(image_count, device=device), indices // len(positions)] = 0
        is_adjacent = ((positions - peak[:, None]).abs() <= 1).all(2)
        prominences = prominences.masked_fill(is_adjacent[:, None], -2 * PRIORITY)
        peaks.append(peak)
    # A strided convolution centres each output on the first pixel of its cell.
    return (2 * torch.stack(peaks, 1) / torch.tensor([row_count, column_count], device=device) - 1).flip(2)
