import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from stillhouse import inference
from stillhouse.config import ModelConfig
from stillhouse.evaluation.metrics import compute_accuracy, compute_kl_to_teacher
from stillhouse.export import onnx_graph, quantization
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.export.weight_quantization import quantize_weights
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.inference.onnx_runtime import onnxruntime
from stillhouse.models.classifier import Classifier

CLASSES, SHAPE = ["a", "b", "c"], [3, 8, 8]
LABELS = np.arange(600) % 3
# Noise, with the channel of the image's class brighter.
IMAGES = np.random.default_rng(0).integers(0, 156, (600, *SHAPE)) + 100 * np.eye(3)[LABELS][:, :, None, None]
IMAGES = IMAGES.astype(np.uint8)
CALIBRATION_IMAGES, VALIDATION_IMAGES, TEST_IMAGES = np.split(IMAGES, 3)
MLP = ModelConfig(architecture="mlp", hidden=[64, 64])
CNN = ModelConfig(architecture="cnn", channels=[8, 16], hidden=[32], size=6)
GELU_MLP = ModelConfig(architecture="mlp", hidden=[64, 64], activation="gelu")


def train_classifier(settings):
    model = Classifier(settings, SHAPE, CLASSES).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for _ in range(40):
        optimizer.zero_grad()
        logits = model(torch.tensor(CALIBRATION_IMAGES))
        torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS[:200])).backward()
        optimizer.step()
    return model.eval()


def list_linear_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]


@torch.no_grad()
def add_outlier_activation(model):
    """One hidden unit is huge and unused, so quantisation rounds the others to zero."""
    first, second, _ = list_linear_layers(model)
    first.bias[0], second.weight[:, 0] = 1e7, 0
    return model


@torch.no_grad()
def add_outlier_weights(model):
    """One hidden unit is never active and has huge weights out of it, so quantisation rounds the others to zero."""
    _, second, last = list_linear_layers(model)
    second.weight[1], second.bias[1], last.weight[:, 1] = 0, -1, 1e4
    return model


def export_and_quantize(model, directory, calibration_images=CALIBRATION_IMAGES):
    write_onnx(model, directory / "float.onnx")
    return quantization.write_int8(
        directory / "float.onnx", directory / "int8.onnx", calibration_images, VALIDATION_IMAGES
    )


MODELS = {
    "mlp": ("static", lambda: train_classifier(MLP)),
    "cnn": ("static", lambda: train_classifier(CNN)),
    "no integer kernel": ("weights", lambda: train_classifier(GELU_MLP)),
    "huge activation": ("weights", lambda: add_outlier_activation(train_classifier(MLP))),
    "huge weights too": ("mixed", lambda: add_outlier_weights(add_outlier_activation(train_classifier(MLP)))),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_int8_selects_the_most_aggressive_scheme_that_preserves_predictions(tmp_path, monkeypatch, name):
    scheme, build_model = MODELS[name]
    assert export_and_quantize(build_model(), tmp_path) == quantization.QuantizationResult(scheme, 1.0)
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    logits = OnnxModel(path).compute_logits(TEST_IMAGES)
    assert (logits.argmax(1) == LABELS[400:]).all()
    assert compute_kl_to_teacher(logits, OnnxModel(source).compute_logits(TEST_IMAGES)) < 0.002
    assert path.stat().st_size < 0.7 * source.stat().st_size
    assert onnx.load(path).metadata_props == onnx.load(source).metadata_props
    onnx.checker.check_model(path, full_check=True)
    for directory in (Path(inference.__file__).parent.parent, Path(sys.prefix)):
        assert os.fsencode(directory) not in source.read_bytes() + path.read_bytes()

    monkeypatch.setattr(onnx_graph, "THREAD_COUNT", 3)
    quantization.write_int8(source, tmp_path / "again.onnx", CALIBRATION_IMAGES, VALIDATION_IMAGES)
    assert (tmp_path / "again.onnx").read_bytes() == path.read_bytes()
    assert len(list(tmp_path.iterdir())) == 3


def test_if_no_scheme_is_within_its_tolerance_the_most_exact_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "TOLERANCES", dict.fromkeys(quantization.TOLERANCES, (-1, 1)))
    assert export_and_quantize(add_outlier_weights(train_classifier(MLP)), tmp_path).agreement == 1
    assert (tmp_path / "int8.onnx").stat().st_size < 0.4 * (tmp_path / "float.onnx").stat().st_size


def test_int8_preserves_predictions_of_a_low_confidence_model_whose_kl_stays_small(tmp_path):
    model = add_outlier_activation(train_classifier(MLP))
    for parameter in list_linear_layers(model)[-1].parameters():
        parameter.data *= 1e-3
    assert export_and_quantize(model, tmp_path) == quantization.QuantizationResult("weights", 1.0)


def test_int8_reports_its_agreement_on_the_validation_images(tmp_path, monkeypatch):
    monkeypatch.setitem(quantization.TOLERANCES, "static", (np.inf, 0))
    monkeypatch.setattr(quantization, "MIN_INT8_AGREEMENT", 0)
    result = export_and_quantize(add_outlier_activation(train_classifier(MLP)), tmp_path)
    logits = [OnnxModel(tmp_path / name).compute_logits(VALIDATION_IMAGES) for name in ("int8.onnx", "float.onnx")]
    assert result.agreement == compute_accuracy(logits[0], logits[1].argmax(1)) < 0.9


def test_int8_needs_no_unlabeled_images(tmp_path):
    assert export_and_quantize(train_classifier(MLP), tmp_path, CALIBRATION_IMAGES[:0]).scheme == "static"


def test_int8_weights_run_the_same_operations_as_float_ones_and_preprocessing_stays_in_float(tmp_path):
    def list_operations(model):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return sorted(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)

    write_onnx(train_classifier(CNN), tmp_path / "float.onnx")
    model = onnx.load(tmp_path / "float.onnx")
    quantized = quantize_weights(model)
    assert list_operations(quantized) == list_operations(model)
    assert list_operations(model).count("MatMul") == 2  # the resizing
    assert sum(tensor.data_type == onnx.TensorProto.INT8 for tensor in quantized.graph.initializer) == 4
