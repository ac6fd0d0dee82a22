"""The report's heat maps, for networks whose evidence is known."""

import numpy as np
import onnx
import pytest
import torch
from linear_models import write_linear_model

from stillhouse.config import ModelConfig
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.export.unfamiliarity import add_unfamiliarity_guard
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import save_model
from stillhouse.report.heat_maps import HeadModel, HeatMapRenderer, split_network

SHAPE = [1, 48, 96]
PATCH = np.s_[28:34, 27:33]


def create_renderer(directory, model):
    write_onnx(model.eval(), directory / "export/student.onnx")
    save_model(model, directory / "student/model.safetensors")
    return HeatMapRenderer(directory, "student", latency_ms=10)


def render_heat(renderer, class_index):
    """Red minus green for an image with one bright PATCH, which cancels the grey background."""
    pixels = np.zeros(SHAPE, np.uint8)
    pixels[:, *PATCH] = 255
    colors = np.asarray(renderer.render_image(pixels, class_index, (96, 48)), float)
    return colors[..., 0] - 0.45 * pixels[0]


def test_the_heat_of_a_feature_map_is_aligned_with_the_center_crop(tmp_path):
    config = ModelConfig(architecture="cnn", channels=[2], pool_after=[1], global_pool=True, size=[24, 48], centre=0.5)
    model = Classifier(config, SHAPE, ["bright", "dark"])
    with torch.no_grad():
        model.net.conv1[0].weight.fill_(1)
        model.net.head.weight.copy_(torch.tensor([[9.0, 9], [0, 0]]))
    renderer = create_renderer(tmp_path, model)
    assert renderer.max_count == 500
    heat = render_heat(renderer, 0)
    assert np.argwhere(heat > heat.max() - 3).mean(0) == pytest.approx([30.5, 29.5], abs=3)
    assert heat[:, :24].max() == heat[:12].max() == 0
    assert render_heat(renderer, 1)[PATCH].max() < 2


def test_a_network_without_pooling_has_its_pixels_occluded_for_fewer_images(tmp_path):
    (tmp_path / "export").mkdir()
    write_linear_model(tmp_path / "export/student.onnx", {"bright": np.ones(SHAPE), "dark": np.zeros(SHAPE)})
    renderer = HeatMapRenderer(tmp_path, "student", latency_ms=10)
    assert renderer.max_count == 6
    heat = render_heat(renderer, 0)
    assert np.argwhere(heat > heat.max() - 3).mean(0) == pytest.approx([30.5, 29.5], abs=3)


@pytest.mark.slow
def test_the_two_parts_of_a_mobile_network_compute_its_unguarded_logits(tmp_path):
    config = ModelConfig(architecture="timm:test_efficientnet")  # its squeeze-and-excitation blocks pool too
    model = Classifier(config, [3, 96, 128], ["a", "b", "c"]).eval()
    path = tmp_path / "student.onnx"
    write_onnx(model, path)
    images = np.random.default_rng(0).integers(0, 256, (8, 3, 96, 128), np.uint8)
    add_unfamiliarity_guard(path, images[:6], images[6:])
    whole = OnnxModel(path)
    head = HeadModel(whole, *split_network(onnx.load(path)))
    features = head.prepare_inputs(images)
    assert features.shape[2:] == (3, 4)
    expected = whole.run_unguarded_batch(whole.prepare_inputs(images))
    np.testing.assert_allclose(head.run_batch(features), expected, rtol=1e-3, atol=1e-7)
