"""Random crops and a one-cycle schedule in plain PyTorch, for the baselines."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.config import AugmentationConfig


def create_one_cycle_schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 0.1, (steps - i) / 0.9) / steps)


def create_random_crops(images: Tensor, augmentation: AugmentationConfig, size: Sequence[int]) -> Tensor:
    """Crop, flip and brighten a batch of uint8 `images`. The result has values in [0, 1]."""

    def sample_uniform(columns: int = 1) -> Tensor:
        return torch.rand(len(images), columns, device=images.device)

    area, stretch = 1 - (1 - augmentation.crop_area) * sample_uniform(), (4 / 3) ** (sample_uniform() - 0.5)
    sides = (area.sqrt() * torch.cat([stretch, 1 / stretch], 1)).clamp(max=1)
    centers = (2 * sample_uniform(2) - 1) * (1 - sides)
    sides[:, :1] *= 1 - 2 * (sample_uniform() < augmentation.flip)
    maps = torch.cat([torch.diag_embed(sides), centers[:, :, None]], 2)
    grid = F.affine_grid(maps, [*images.shape[:2], *size], align_corners=False)
    crops = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
    gain = (
        2 ** ((sample_uniform() - 0.5) * (sample_uniform() < augmentation.tone))
        if augmentation.tone
        else torch.ones_like(area)
    )
    return crops.mul_(gain[:, :, None, None] / 255).clamp_(max=1)
