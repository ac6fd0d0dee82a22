import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from ruamel.yaml import YAML
from safetensors.torch import save_file

from stillhouse.config import ComputeConfig, ModelConfig, TeacherConfig, parse_params
from stillhouse.config.params_file import dump_yaml, read_document
from stillhouse.errors import UserError
from stillhouse.evaluation.metrics import compute_accuracy
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.layout import get_project_layout
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import FeatureExtractor
from stillhouse.models.serialization import load_model, save_model
from stillhouse.pipeline.records import load_record
from stillhouse.scaffold.upgrade import migrate_params
from stillhouse.teacher.factory import build_teacher
from stillhouse.teacher.finetuning import fit_head
from stillhouse.training.trainer import Trainer

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
CLASSES, SHAPE = ["a", "b", "c"], [3, 20, 24]
IMAGES = torch.randint(256, (5, *SHAPE), generator=torch.Generator().manual_seed(0)).byte()
CNN = ModelConfig(architecture="cnn", channels=[4, 8], pool_after=[1], hidden=[6])
MODEL_CONFIGS = [
    ModelConfig(architecture="mlp", hidden=[8], sqrt=True, size=10, mean=[0.5], std=[0.2]),
    CNN,
    ModelConfig(architecture="timm:test_vit", size=32),
    ModelConfig(architecture="timm:test_efficientnet", size=64, centre=0.8),
    ModelConfig(architecture="torchvision:shufflenet_v2_x0_5", size=32),
    ModelConfig(
        architecture="frozen",
        backbones=[ModelConfig(architecture=f"timm:test_{name}", size=32) for name in ("vit", "resnet")],
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("settings", MODEL_CONFIGS, ids=lambda settings: settings.architecture)
@torch.no_grad()
def test_saved_and_exported_models_give_the_same_logits(working_directory, settings):
    model = Classifier(settings, SHAPE, CLASSES, seed=5)
    save_model(model, working_directory / "m.safetensors")
    write_onnx(model, working_directory / "m.onnx")
    expected = model(IMAGES)
    assert torch.equal(load_model(working_directory / "m.safetensors")(IMAGES), expected)
    np.testing.assert_allclose(
        OnnxModel(working_directory / "m.onnx").compute_logits(IMAGES.numpy()), expected, atol=1e-4
    )


def test_resizing_inside_a_model_is_antialiased_bilinear():
    resized = Classifier(ModelConfig(architecture="mlp", size=[8, 30]), SHAPE, CLASSES).preprocess(IMAGES)
    assert torch.allclose(resized, F.interpolate(IMAGES / 255, (8, 30), mode="bilinear", antialias=True), atol=1e-5)


def test_features_of_any_shape_are_flattened():
    cnn, vit = (Classifier(settings, SHAPE, CLASSES) for settings in MODEL_CONFIGS[1:3])
    assert [FeatureExtractor(cnn, layer).width for layer in ("features", "conv2")] == [6, 8 * 8 * 8]
    assert FeatureExtractor(vit, "blocks.0").width == 64


def test_maps_with_channels_last_are_pooled_over_space():
    swin = Classifier(ModelConfig(architecture="timm:swin_tiny_patch4_window7_224", size=[64, 96]), SHAPE, CLASSES)
    assert torch.allclose(
        FeatureExtractor(swin, "norm")(IMAGES)[1], FeatureExtractor(swin, "features")(IMAGES)[1], atol=1e-5
    )


class HeadFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = torch.nn.Linear(16, 3), torch.nn.Linear(3, 16)

    def forward(self, images):
        return {"logits": self.head(self.body(images.mean((2, 3))))}


def test_the_head_is_the_last_layer_to_run(working_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "user_module", SimpleNamespace(Net=HeadFirst))
    trained = HeadFirst()
    save_file(trained.state_dict(), "t.safetensors")
    settings = TeacherConfig(model=ModelConfig(architecture="user_module:Net"), train="head", weights="t.safetensors")
    teacher, _ = build_teacher(settings, SHAPE, CLASSES, get_project_layout(), seed=123)
    assert torch.equal(teacher.net.body.weight, trained.body.weight)
    assert not torch.equal(teacher.net.head.weight, trained.head.weight)
    assert FeatureExtractor(teacher, "features").width == 16


def test_an_unknown_timm_tag_lists_the_valid_tags():
    with pytest.raises(UserError, match=r"It has: .*resnet18\.a1_in1k,"):
        Classifier(ModelConfig(architecture="timm:resnet18.a1_in1kk"), SHAPE, CLASSES)


def test_pretrained_only_timm_arguments_survive_reloading(working_directory, monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)  # avoids the download
    model = Classifier(ModelConfig(architecture="timm:fbnetc_100", pretrained=True), SHAPE, CLASSES)
    save_model(model, working_directory / "m.safetensors")
    assert load_model(working_directory / "m.safetensors").net.bn1.eps == model.net.bn1.eps == 1e-3


def test_loading_a_model_preserves_the_rng_state():
    before = torch.manual_seed(7).get_state()
    load_model(STORED_DIRECTORY / "format2/model.safetensors")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_network_with_two_heads_predicts_with_the_fitted_head(data):
    model = ModelConfig(architecture="timm:deit_tiny_distilled_patch16_224", size=16, arguments={"depth": 1})
    teacher = Classifier(model, data.shape, data.classes)
    torch.nn.init.normal_(teacher.net.head.weight)
    settings = TeacherConfig(model=model, train="head", weights="unread", epochs=30, learning_rate=0.03)
    trained = fit_head(Trainer(data, ComputeConfig(device="cpu", precision="fp32")), teacher, settings, 0)
    assert compute_accuracy(trained.logits["val"], data.get_labels("val")) == pytest.approx(
        trained.history[-1]["val_accuracy"], abs=1e-5
    )
    assert trained.history[-1]["val_accuracy"] > 0.4


def test_an_import_path_must_name_a_module_class():
    with pytest.raises(UserError, match="subclass"):
        Classifier(ModelConfig(architecture="os:getcwd"), SHAPE, CLASSES)


def test_a_damaged_or_newer_model_file_is_rejected(working_directory):
    original = (STORED_DIRECTORY / "format1/model.safetensors").read_bytes()
    for content, message in (
        (original[:-9], "damaged"),
        (original.replace(b'format\\": 1', b'format\\": 9'), "Upgrade"),
    ):
        (working_directory / "m.safetensors").write_bytes(content)
        with pytest.raises(UserError, match=message):
            load_model(working_directory / "m.safetensors")


@pytest.mark.parametrize("directory", sorted(STORED_DIRECTORY.glob("format*")), ids=lambda directory: directory.name)
def test_files_of_earlier_releases_still_open(directory):
    images, expected = np.load(directory / "images.npy"), np.load(directory / "logits.npy")
    model = load_model(directory / "model.safetensors")
    assert model.classes == ["bar", "ring", "square"]
    np.testing.assert_allclose(model(torch.tensor(images)).detach(), expected, atol=1e-4)
    exported = OnnxModel(directory / "student.onnx")
    temperature = float(exported.session.get_modelmeta().custom_metadata_map.get("temperature", 1))
    np.testing.assert_allclose(temperature * exported.compute_logits(images), expected, atol=1e-4)
    assert load_record(directory)["metrics"] == json.loads((directory / "metrics.json").read_text())
    document = read_document(directory / "params.yaml")
    migrate_params(document, "name")
    params = parse_params(YAML(typ="safe").load(dump_yaml(document)))
    assert params.get_dataset("shapes").students["distill_kl"].temperature == 3
