import copy

import pytest
import torch
from torch import nn

from stillhouse.config import AugmentationConfig, ModelConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import freeze_layers
from stillhouse.scaffold.architectures import MOBILENET_V3, MOBILENET_V4
from stillhouse.training.batch_norm import fold_frozen_batch_norms, recalibrate_batch_norm
from stillhouse.training.data_loader import BatchLoader

IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def list_batch_norms(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]


def randomize_batch_norms(model):
    torch.manual_seed(0)
    for layer in list_batch_norms(model):
        for tensor in (layer.weight, layer.running_var):
            nn.init.uniform_(tensor, 0.7, 1.3)
        for tensor in (layer.bias, layer.running_mean):
            nn.init.normal_(tensor, std=0.2)


def compute_gradients(model):
    model.zero_grad()
    model(IMAGES).square().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def count_batch_norm_calls(model):
    with torch.profiler.profile() as profiler:
        model(IMAGES)
    return [event.name for event in profiler.events()].count("aten::batch_norm")


@pytest.mark.parametrize("spec", [MOBILENET_V3, MOBILENET_V4], ids=["v3", "v4"])
def test_folding_removes_the_frozen_layers_work_and_preserves_gradients(spec):
    model = Classifier(ModelConfig(architecture=spec.architecture), [3, 32, 32], "abc")
    randomize_batch_norms(model)
    freeze_layers(model, spec.frozen_layers + spec.batch_norm_layers)
    expected = compute_gradients(model)
    with fold_frozen_batch_norms(model):
        assert count_batch_norm_calls(model) == 0
        assert (compute_gradients(model) - expected).norm() < 1e-3 * expected.norm()
    assert count_batch_norm_calls(model) == len(list_batch_norms(model))


class SkipBeforeNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3, bias=False)
        self.norm = nn.BatchNorm2d(4).requires_grad_(False)
        self.head = nn.Linear(4, 3)

    def forward(self, images):
        maps = self.convolution(images)
        return self.head((self.norm(maps).relu() + maps).mean((2, 3)))


def test_a_convolution_whose_output_has_a_second_use_is_not_folded():
    model = Classifier(ModelConfig(architecture="mlp"), [3, 32, 32], "abc")
    model.net = SkipBeforeNorm().eval()
    randomize_batch_norms(model)
    expected = model(IMAGES)
    with fold_frozen_batch_norms(model):
        assert torch.equal(model(IMAGES), expected)


def test_recalibration_uses_whole_images_and_leaves_frozen_layers_alone(runtime):
    model = Classifier(ModelConfig(architecture="cnn", channels=[4, 4]), [3, 32, 32], "abc")
    randomize_batch_norms(model)
    frozen, trained = list_batch_norms(model)
    frozen_state = copy.deepcopy(frozen.requires_grad_(False).state_dict())
    loader = BatchLoader(runtime, [{"images": IMAGES.numpy()}], 0, AugmentationConfig(crop=1), [8, 8])
    recalibrate_batch_norm(model, loader, seed=0)

    inputs = []
    trained.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].clone()))
    model(IMAGES)
    torch.testing.assert_close(trained.running_mean, inputs[0].mean((0, 2, 3)))
    torch.testing.assert_close(frozen.state_dict(), frozen_state)
    assert not trained.training and trained.momentum == 0.1
