import numpy as np
import onnx
import pytest
import torch
from torch import nn

from stillhouse.config import ModelConfig
from stillhouse.export.graph_recording import UnsupportedCallError, record_graph
from stillhouse.export.onnx_conversion import convert_to_onnx
from stillhouse.export.onnx_graph import compute_graph_logits
from stillhouse.models.classifier import Classifier

IMAGES = torch.rand(5, 3, 40, 48, generator=torch.Generator().manual_seed(0))
ARCHITECTURES = ["timm:mobilenetv3_small_050", "timm:mobilenetv4_conv_small_050", "torchvision:mobilenet_v2"]
MODEL_CONFIGS = [
    *(ModelConfig(architecture=name, size=32, centre=0.88) for name in ARCHITECTURES),
    ModelConfig(architecture=ARCHITECTURES[0], arguments={"global_pool": "max"}),
    ModelConfig(architecture="timm:resnet10t", arguments={"avg_down": False, "channels": [8, 8, 16, 16]}),
    ModelConfig(architecture="mlp", sqrt=True),
    ModelConfig(architecture="cnn", channels=[4, 8], pool_after=[1], hidden=[8]),
    ModelConfig(architecture="cnn", channels=[4, 8], pool_after=[1, 2], global_pool=True),
]


@pytest.mark.parametrize("settings", MODEL_CONFIGS, ids=lambda settings: settings.architecture)
@torch.no_grad()
def test_a_recorded_graph_gives_the_logits_of_pytorch(settings):
    model = Classifier(settings, IMAGES.shape[1:], "abc")
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.uniform_(-1, 1)
            layer.bias.uniform_(0, 1)
    model.train()(IMAGES)
    expected = model.eval()(IMAGES).numpy()
    exported = convert_to_onnx(model)
    assert exported.graph == record_graph(model)
    onnx.checker.check_model(exported, full_check=True)
    logits = compute_graph_logits(exported, IMAGES.numpy())
    np.testing.assert_allclose(logits, expected, atol=0.01 * expected.std(0).mean())


class CustomNetwork(nn.Module):
    def __init__(self, compute_maps):
        super().__init__()
        self.convolution, self.norm, self.compute_maps = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), compute_maps

    def forward(self, images):
        return self.compute_maps(self.convolution(images), self.norm).mean((2, 3), keepdim=True).flatten(1)


UNSUPPORTED_FUNCTIONS = {
    "unknown function": lambda maps, norm: maps.tanh(),
    "unknown overload": lambda maps, norm: maps.add(maps, alpha=2),
    "data-dependent branch": lambda maps, norm: maps.relu() if maps.sum() > 0 else maps,
    "input of a folded batch norm": lambda maps, norm: norm(maps) + maps,
    "strided slice": lambda maps, norm: maps[:, :, ::2],
    "half precision": lambda maps, norm: maps.to(torch.float16),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FUNCTIONS)
def test_a_call_that_cannot_be_recorded_exactly_is_rejected(name):
    model = Classifier(ModelConfig(architecture="mlp"), [3, 4, 4], "abc")
    model.net = CustomNetwork(lambda maps, norm: norm(maps)).eval()
    assert [node.op_type for node in record_graph(model).node] == ["Conv", "GlobalAveragePool", "Reshape"]
    model.net = CustomNetwork(UNSUPPORTED_FUNCTIONS[name]).eval()
    with pytest.raises(UnsupportedCallError):
        record_graph(model)
