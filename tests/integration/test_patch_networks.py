"""Networks that pool the logits of patches, from export to heat maps and LiteRT. They find small coloured squares."""

import numpy as np
import pytest
import torch
from PIL import Image
from sample_images import save_image
from torch import nn

import stillhouse
from stillhouse.bundling.litert.files.predict import Classifier as LiteClassifier
from stillhouse.config import ModelConfig
from stillhouse.export.graph_recording import record_graph
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.export.quantization import write_int8
from stillhouse.export.unfamiliarity import add_unfamiliarity_guard
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.models.classifier import Classifier
from stillhouse.monitoring.heat_maps import compute_heat_maps
from stillhouse.tasks import get_task

CLASSES = ["red", "green", "blue"]
SIDE, OBJECT_SIDE = 80, 9
POOLING_FUNCTIONS = {
    "max": lambda logits: logits.amax((2, 3)),
    "log-sum-exp": lambda logits: logits.flatten(2).logsumexp(2) - 2,
}


class PatchNetwork(nn.Module):
    """A patch's logit rises from -8 to 8 with the brightness of its class's colour channel."""

    def __init__(self, pool_logits):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 3, 4, stride=4), nn.ReLU(), nn.Conv2d(3, 3, 1))
        self.pool_logits = pool_logits
        for layer, weight, bias in ((self.layers[0], 1 / 16, 0), (self.layers[2], 20, -11)):
            layer.weight.data = weight * torch.eye(3)[:, :, None, None] * torch.ones_like(layer.weight)
            layer.bias.data.fill_(bias)

    def forward(self, images):
        return self.pool_logits(self.layers(images))


def create_image(seed, corners):
    """`corners` has the channel, top and left of each square."""
    pixels = np.random.default_rng(seed).integers(0, 76, (3, SIDE, SIDE), np.uint8)
    for channel, top, left in corners:
        pixels[channel, top : top + OBJECT_SIDE, left : left + OBJECT_SIDE] = 242
    return pixels


@pytest.mark.parametrize(("task_name", "pooling"), [("multiclass", "max"), ("multilabel", "log-sum-exp")])
def test_every_file_gives_the_probabilities_and_locates_each_object(tmp_path, task_name, pooling):
    model = Classifier(ModelConfig(architecture="mlp", hidden=[]), [3, SIDE, SIDE], CLASSES, task=get_task(task_name))
    model.net = PatchNetwork(POOLING_FUNCTIONS[pooling]).eval()
    assert record_graph(model).node
    images = np.stack([create_image(index, [(index % 3, index, 70 - index)]) for index in range(64)])
    expected = model.task.compute_probabilities(model(torch.tensor(images)).detach().numpy())
    float_path, int8_path = tmp_path / "student.onnx", tmp_path / "student.int8.onnx"
    write_onnx(model, float_path)
    assert write_int8(float_path, int8_path, images[::2], images[1::2]).scheme == "static"

    two_red_squares = create_image(0, [(0, 10, 60), (0, 50, 22)])
    is_red = two_red_squares[0] == 242
    for path in (float_path, int8_path):
        add_unfamiliarity_guard(path, images[:40], images)
        exported = OnnxModel(path)
        logits = exported.run_unguarded_batch(exported.prepare_inputs(images))
        np.testing.assert_allclose(model.task.compute_probabilities(logits), expected, atol=0.01)
        red_map, green_map = compute_heat_maps(exported, two_red_squares, [0, 1])
        is_hot = red_map > red_map.max() / 3
        assert is_red[is_hot].mean() > 0.75 and is_hot[is_red].mean() > 0.6
        assert green_map.max() < 0.05

    paths = [tmp_path / f"photos/{index}.png" for index in range(32)]
    for path, pixels in zip(paths, images, strict=False):
        save_image(Image.fromarray(pixels.transpose(1, 2, 0)), path)
    directory = stillhouse.bundle(float_path, "litert", tmp_path / "bundle", tmp_path / "photos")
    expected_logits = OnnxModel(float_path).compute_logits(images[:32])
    for file_name, tolerance in (("model.tflite", 1e-3), ("model.int8.tflite", 0.3)):
        logits = [item["logits"] for item in map(LiteClassifier(directory / file_name).predict, paths)]
        assert np.median(np.abs(logits - expected_logits).max(1)) < tolerance
