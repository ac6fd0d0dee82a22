import pytest
import torch

from stillhouse.config import AugmentationConfig
from stillhouse.training.augmentation import apply_augmentations, create_views


@pytest.mark.parametrize("augmentation", ["mixup", "cutmix"])
def test_blended_targets_follow_the_pixels(augmentation):
    targets = torch.eye(2).repeat(8, 1)
    images = targets[:, 1].view(16, 1, 1, 1).expand(16, 1, 8, 8)
    views, blended = apply_augmentations(
        images, AugmentationConfig(**{augmentation: 1.0}), torch.Generator().manual_seed(0), targets
    )
    assert not torch.equal(blended, targets)
    assert torch.allclose(views.mean((1, 2, 3)), blended[:, 1], atol=1e-6)


@pytest.mark.parametrize("augmentation", ["flip", "shift", "warp", "tone", "mixup", "cutmix"])
def test_each_augmentation_applies_with_its_probability(augmentation):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (400, 3, 12, 12), generator=generator).byte()
    views = create_views(images, AugmentationConfig(**{augmentation: 0.5}), generator)
    assert (views.dtype, views.shape) == (images.dtype, images.shape)
    assert 0.35 < (views != images).flatten(1).any(1).float().mean() < 0.6


def test_crops_cover_their_area_fraction_and_stay_inside_the_image():
    y, x = torch.meshgrid(torch.linspace(0, 1, 64), torch.linspace(0, 1, 48), indexing="ij")
    images, generator = torch.stack([y, x]).expand(300, 2, 64, 48), torch.Generator().manual_seed(0)
    views = apply_augmentations(images, AugmentationConfig(crop=1.0, crop_area=0.4), generator, crop_size=[40, 30])[0]
    areas = (views[:, :, -1, -1] - views[:, :, 0, 0]).prod(1)
    assert views.shape == (300, 2, 40, 30)
    assert 0.37 < areas.min() < 0.45 and 0.9 < areas.max() <= 1
    assert (views[:, 0].diff(dim=1) > 0).all()


def test_uint8_crops_are_scaled_to_the_unit_range_and_flipped():
    images, generator = torch.arange(0, 256, 8).byte().expand(300, 3, 32, 32), torch.Generator().manual_seed(0)
    views = apply_augmentations(images, AugmentationConfig(crop=1.0, flip=0.3), generator)[0]
    assert 0.9 < views.max() <= 1
    assert 0.2 < (views[:, 0, 0, 0] > views[:, 0, 0, -1]).float().mean() < 0.4


def test_rotated_crops_keep_right_angles_in_a_non_square_image():
    y, x = torch.meshgrid(torch.arange(40.0), torch.arange(80.0), indexing="ij")
    images, generator = torch.stack([x, y]).expand(300, 2, 40, 80), torch.Generator().manual_seed(0)
    views = apply_augmentations(images, AugmentationConfig(crop=1.0, turn=0.5, turn_degrees=30), generator)[0]
    across, down = (views[:, :, 20, 41] - views[:, :, 20, 40]), (views[:, :, 21, 40] - views[:, :, 20, 40])
    degrees = torch.atan2(across[:, 1], across[:, 0]).rad2deg().abs()
    assert torch.cosine_similarity(across, down).abs().max() < 1e-3
    assert 28 < degrees.max() <= 30 and 0.4 < (degrees > 0.01).float().mean() < 0.6


def test_crops_do_not_depend_on_the_chunk_size(monkeypatch):
    images, augmentations = torch.randint(256, (7, 3, 20, 30)).byte(), AugmentationConfig(crop=1, turn=1)
    expected = create_views(images, augmentations, torch.Generator().manual_seed(0))
    monkeypatch.setattr("stillhouse.training.augmentation.CPU_CACHE_VALUE_COUNT", 2 * images[0].numel())
    assert torch.equal(create_views(images, augmentations, torch.Generator().manual_seed(0)), expected)
