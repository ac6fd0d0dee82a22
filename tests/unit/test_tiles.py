"""Selecting the tiles that a patch network trains on."""

import numpy as np
import pytest
import torch

from stillhouse.config import AugmentationConfig, ComputeConfig, ModelConfig
from stillhouse.errors import UserError
from stillhouse.models.classifier import Classifier
from stillhouse.training.device import DeviceContext
from stillhouse.training.tiles import TILE_COUNT, TILE_SIDE, TileLoader, select_peaks

RUNTIME = DeviceContext(ComputeConfig(device="cpu", precision="fp32"))
NETWORK = ModelConfig(architecture="timm:test_efficientnet", patch_layer="blocks.2.0")


def test_a_labelled_class_gets_a_tile_before_stronger_peaks_of_other_classes():
    logits = torch.zeros(1, 2, 10, 20)
    logits[0, 0, 0, ::3] = 9
    logits[0, 1, 5, 15] = 1
    weak_peak = [0.5, 0.0]
    assert weak_peak in select_peaks(logits, torch.tensor([[False, True]]))[0].tolist()
    assert weak_peak not in select_peaks(logits, torch.tensor([[False, False]]))[0].tolist()


def test_peaks_are_not_adjacent():
    logits = torch.rand(8, 3, 10, 10, generator=torch.Generator().manual_seed(0))
    peaks = select_peaks(logits, torch.ones(8, 3, dtype=torch.bool))
    distances = torch.cdist(peaks, peaks, p=torch.inf) + torch.eye(TILE_COUNT)
    assert distances.min() > 0.39


@pytest.mark.parametrize("has_quarter_turns", [False, True])
def test_tiles_show_the_located_object_wherever_it_is(has_quarter_turns):
    """A horizontal bar, in corners and inside a frame that is not square."""
    images = np.zeros((32, 1, 128, 256), np.uint8)
    for image, (top, left) in zip(images, [(0, 0), (124, 240), (60, 100), (20, 200)] * 8, strict=True):
        image[0, top : top + 4, left : left + 16] = 255
    model = Classifier(NETWORK.model_copy(update={"mean": [0], "std": [1]}), images.shape[1:], ["a", "b"])
    model.net.compute_patch_logits = lambda inputs: torch.nn.functional.avg_pool2d(inputs, 8).repeat(1, 2, 1, 1)
    parts = [{"images": images, "labels": np.ones(32, int)}]
    loader = TileLoader(RUNTIME, model, parts, AugmentationConfig(flip=0.5), has_quarter_turns)

    batch = loader.augment_batch(next(loader.iter_batches(32, seed=0)), RUNTIME.create_generator(0))

    assert batch["images"].shape == (32, TILE_COUNT, 1, TILE_SIDE, TILE_SIDE)
    is_bar = batch["images"][:, 0, 0] > 127
    assert (is_bar.sum((1, 2)) > 10).all()
    is_vertical = is_bar.any(2).sum(1) > is_bar.any(1).sum(1)
    assert is_vertical.any() == has_quarter_turns


def test_an_image_gets_the_maximum_logits_of_its_tiles():
    model = Classifier(NETWORK, [3, 128, 128], ["a", "b"])
    tiles = torch.rand(2, 3, 3, TILE_SIDE, TILE_SIDE)
    torch.testing.assert_close(model(tiles), torch.stack([model(image_tiles).amax(0) for image_tiles in tiles]))


@pytest.mark.parametrize(("architecture", "listing"), [("test_efficientnet", "blocks.0.0, "), ("test_resnet", "none")])
def test_an_unknown_patch_layer_error_lists_the_blocks(architecture, listing):
    with pytest.raises(UserError, match=f"patch_layer='blocks.9' must name a block .* has: {listing}"):
        Classifier(ModelConfig(architecture=f"timm:{architecture}", patch_layer="blocks.9"), [3, 64, 64], ["a", "b"])
