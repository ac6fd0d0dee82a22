from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from stillhouse.config import ModelConfig
from stillhouse.export import equalization
from stillhouse.export.integer_layers import fold_normalization, split_layers
from stillhouse.export.integer_quantization import quantize_layers
from stillhouse.export.latency_estimation import measure_latencies
from stillhouse.export.onnx_conversion import convert_to_onnx
from stillhouse.export.onnx_graph import compute_graph_logits, get_attributes, get_constants, map_tensors
from stillhouse.export.weight_rounding import list_pair_partners, round_with_error_compensation
from stillhouse.inference.onnx_runtime import onnxruntime
from stillhouse.models.classifier import Classifier

NORMALIZATION = {"mean": [0.6, 0.4, 0.2], "std": [0.2, 0.3, 0.25]}


def create_images(shape, image_count=64):
    """Noise around a different colour in each image."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 128, (image_count, *shape))
    return (noise + rng.integers(0, 128, (image_count, shape[0], 1, 1))).astype(np.uint8)


def create_classifier(network, shape=(3, 12, 12)):
    model = Classifier(ModelConfig(architecture="mlp", **NORMALIZATION), shape, "abcd")
    model.net = network.eval()
    return model


class ResidualNetwork(nn.Module):
    """Has every kind of integer layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.block = nn.Sequential(
            nn.ReLU6(), nn.Conv2d(16, 16, 3, padding=2, dilation=2), nn.Conv2d(16, 16, 1, groups=2)
        )
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, images):
        features = self.stem(images)
        return self.head(features + self.block(self.depthwise(features)))


def quantize_classifier(model):
    float_model = convert_to_onnx(model)
    return float_model, quantize_layers(split_layers(float_model), create_images(model.shape))


def measure_relative_error(model):
    expected, logits = (compute_graph_logits(graph, create_images(model.shape)) for graph in quantize_classifier(model))
    return np.sqrt(np.square(logits - expected).mean() / expected.var(0).mean())


@pytest.mark.parametrize("channel_count", [1, 3])
def test_folding_the_normalization_is_exact_at_the_zero_padded_border_too(channel_count):
    network = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.Flatten())
    model = convert_to_onnx(create_classifier(network, [channel_count, 4, 4]))
    folded, images = fold_normalization(model), create_images([channel_count, 4, 4])
    assert [node.op_type for node in folded.graph.node] == ["Pad", "Conv", "Reshape"]
    np.testing.assert_allclose(compute_graph_logits(folded, images), compute_graph_logits(model, images), atol=1e-5)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_integer_logits_are_close_to_float_ones(channel_count):
    assert measure_relative_error(create_classifier(ResidualNetwork(), [channel_count, 12, 12])) < 0.06


@torch.no_grad()
def test_equalization_rescues_channels_of_very_different_ranges(monkeypatch):
    network = ResidualNetwork()
    network.depthwise.weight[1:] /= 300
    network.depthwise.bias[1:] /= 300
    network.block[1].weight[:, 1:] *= 300
    error = measure_relative_error(create_classifier(network))
    monkeypatch.setattr(equalization, "RELU_EXPONENT", 0)
    assert error < 0.2 * measure_relative_error(create_classifier(network))


def test_error_compensation_beats_rounding_to_nearest_on_correlated_inputs():
    rng = np.random.default_rng(0)
    patches = rng.normal(size=(2000, 10)) @ rng.normal(size=(10, 150)) + 0.1 * rng.normal(size=(2000, 150))
    levels = rng.uniform(-60, 60, (8, 150))
    rounded = round_with_error_compensation(levels, patches[:1000], list_pair_partners(levels.shape))
    assert (rounded == np.rint(rounded)).all()
    errors = [np.square(patches[1000:] @ (levels - integers).T).mean() for integers in (rounded, np.rint(levels))]
    assert errors[0] < 0.1 * errors[1]


@pytest.mark.slow
def test_mobilenetv4_runs_on_integer_kernels_from_its_pixels_to_its_logits(tmp_path):
    settings = ModelConfig(architecture="timm:mobilenetv4_conv_small", size=32, centre=0.88)
    network = split_layers(convert_to_onnx(Classifier(settings, [3, 36, 36], "abc")))
    quantized = quantize_layers(network, create_images([3, 36, 36], 2), compensate_errors=False)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    onnxruntime.InferenceSession(quantized.SerializeToString(), options)
    operators = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert operators == {
        **{"Slice": 1, "QuantizeLinear": 1, "Pad": 1, "Transpose": 2, "Reshape": 1},
        **{"QLinearConv": 50, "QLinearAdd": 10, "QLinearGlobalAveragePool": 1, "QGemm": 1},
    }


def test_error_compensation_keeps_each_pair_of_weights_within_128():
    rng = np.random.default_rng(0)
    patches = rng.normal(size=(500, 4)) @ rng.normal(size=(4, 36))
    levels = rng.choice([-63.9, 63.9], (64, 4, 3, 3))
    rounded = round_with_error_compensation(levels.reshape(64, -1), patches, list_pair_partners(levels.shape))
    assert np.abs(rounded.reshape(64, 2, 2, 9).sum(2)).max() == 128


@torch.no_grad()
def test_a_depthwise_bias_is_exact_where_the_input_is_zero():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1, groups=8), nn.Conv2d(8, 4, 1), nn.Flatten()
    )
    network[0].weight.abs_(), network[0].bias.zero_(), network[2].bias.uniform_(0.5, 1)
    black_image = np.zeros((1, 3, 1, 1), np.uint8)
    float_model, quantized = quantize_classifier(create_classifier(network, [3, 1, 1]))
    [name] = [node.input[0] for node in float_model.graph.node if node.op_type == "Conv"][-1:]
    [levels] = map_tensors(lambda tensors: tensors[f"{name}.float"], quantized, [f"{name}.float"], black_image)
    levels = levels / get_constants(quantized.graph)[f"{name}.scale"]
    np.testing.assert_allclose(levels, np.rint(levels), atol=0.05)


def test_a_sensitive_channel_keeps_its_resolution_where_another_tensor_of_the_stream_is_wide():
    ranges = np.array([[1, 0.01], [1, 1]])
    assert equalization.fit_shared_ranges(ranges, np.ones((2, 2)))[1] > 0.5
    assert equalization.fit_shared_ranges(ranges, np.array([[1, 1e4], [1, 1]]))[1] < 0.2


@pytest.mark.parametrize("compensate_errors", [True, False])
def test_answers_do_not_depend_on_vnni(compensate_errors):
    """On x86 without VNNI, the option selects slower kernels that cannot saturate. Elsewhere it has no effect."""
    network = split_layers(convert_to_onnx(create_classifier(ResidualNetwork())))
    quantized = quantize_layers(
        network, create_images([3, 12, 12]) // 4, compensate_errors
    )  # so that many bytes are 255
    constants = get_constants(quantized.graph)
    for node in quantized.graph.node:
        if node.op_type in ("Conv", "Gemm") and get_attributes(node).get("group") != 16:
            levels = constants[f"{node.input[1]}.levels"].astype(int)
            assert 255 * np.abs(levels[:, ::2] + levels[:, 1::2]).max() < 2**15

    def compute_logits(uses_overflow_free_kernels):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", str(int(uses_overflow_free_kernels)))
        session = onnxruntime.InferenceSession(quantized.SerializeToString(), options)
        return session.run(None, {"images": create_images([3, 12, 12]).astype(np.float32) / 255})[0]

    np.testing.assert_array_equal(compute_logits(False), compute_logits(True))


@pytest.mark.slow
def test_only_a_relu_network_has_an_integer_latency():
    network = ResidualNetwork()
    latencies = measure_latencies(create_classifier(network))
    assert latencies.float_ms > 0 and latencies.integer_ms > 0
    network.stem[1] = nn.Hardswish()
    assert measure_latencies(create_classifier(network)).integer_ms is None
