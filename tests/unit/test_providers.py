"""The provider registry: a model library needs one class and one registration."""

import subprocess
import sys
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from stillhouse.config import ModelConfig
from stillhouse.config.providers import PROVIDER_SPECS, ProviderSpec, is_public_architecture
from stillhouse.models.classifier import Classifier
from stillhouse.models.providers import ModelProvider, get_provider
from stillhouse.models.serialization import load_model, save_model

CLASSES = ["a", "b", "c"]
SHAPE = [3, 8, 8]
IMAGES = torch.rand(4, *SHAPE, generator=torch.Generator().manual_seed(0))


class ToyProvider(ModelProvider):
    def build_network(self, shape, class_count):
        width = self.settings.arguments["width"]
        head = nn.Linear(width, class_count) if class_count else nn.Identity()
        return nn.Sequential(nn.Conv2d(shape[0], width, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)

    def get_feature_width(self, backbone):
        return backbone[0].out_channels


@pytest.fixture
def toy_config(monkeypatch):
    spec = ProviderSpec(
        name="toy",
        pattern=r"toy:\w+",
        syntax="toy:NAME",
        class_path="toy_provider:ToyProvider",
        keys=("arguments",),
        supports_backbone=True,
    )
    monkeypatch.setitem(sys.modules, "toy_provider", SimpleNamespace(ToyProvider=ToyProvider))
    monkeypatch.setitem(PROVIDER_SPECS, spec.name, spec)
    return ModelConfig(architecture="toy:small", arguments={"width": 5})


@pytest.mark.parametrize("is_backbone", [False, True])
def test_a_registered_provider_builds_saves_and_reloads(working_directory, toy_config, is_backbone):
    settings = ModelConfig(architecture="frozen", backbones=[toy_config]) if is_backbone else toy_config
    model = Classifier(settings, SHAPE, CLASSES, seed=3)
    model.check_shapes()
    assert model.parameter_count == (3 * 5 + 5) + (5 * 3 + 3)
    save_model(model, working_directory / "model.safetensors")
    assert torch.equal(load_model(working_directory / "model.safetensors")(IMAGES), model(IMAGES))


def test_settings_are_validated_against_the_registration(toy_config):
    assert toy_config.provider == "toy"
    with pytest.raises(ValueError, match="`pretrained` has no effect on toy:small"):
        ModelConfig(architecture="toy:small", pretrained=True)
    with pytest.raises(ValueError, match="toy:NAME; got architecture='toy'"):
        ModelConfig(architecture="toy")
    with pytest.raises(ValueError, match="needs `channels`"):
        ModelConfig(architecture="cnn")
    with pytest.raises(ValueError, match="must be timm:NAME or hf:NAME or toy:NAME; got architecture='mlp'"):
        ModelConfig(architecture="frozen", backbones=[ModelConfig(architecture="mlp")])


@pytest.mark.parametrize(
    ("architecture", "provider", "is_public"),
    [
        ("mlp", "mlp", True),
        ("mlp:Network", "import", False),
        ("timm.custom:Network", "import", False),
        ("timm:resnet18.a1_in1k@main", "timm", True),
        ("timm:hf-hub:owner/model", "timm", False),
        ("timm:local-dir:model", "timm", False),
        ("torchvision:resnet18", "torchvision", True),
        ("hf:model", "hf", False),
        ("onnx:model.onnx", "onnx", False),
    ],
)
def test_an_architecture_selects_its_provider(architecture, provider, is_public):
    assert ModelConfig(architecture=architecture).provider == provider
    assert is_public_architecture(architecture) == is_public


@pytest.mark.parametrize("spec", PROVIDER_SPECS.values(), ids=lambda spec: spec.name)
def test_a_registration_names_a_provider_class_and_existing_keys(spec):
    assert issubclass(resolve_name(spec.class_path), ModelProvider)
    assert set(spec.required_keys) <= set(spec.keys) <= ModelConfig.model_fields.keys()


def test_an_ensemble_removes_the_weight_sources_of_its_backbones():
    arguments = {"checkpoint_path": "w.pt", "pretrained_cfg_overlay": {"file": "w.pt", "crop_pct": 1}}
    backbone = ModelConfig(architecture="timm:test_resnet", arguments=arguments)
    settings = get_provider(ModelConfig(architecture="frozen", backbones=[backbone])).remove_weight_sources()
    assert settings.backbones[0].arguments == {"pretrained_cfg_overlay": {"crop_pct": 1}}


def test_validation_and_fingerprints_do_not_import_torch():
    script = (
        "import sys, stillhouse.pipeline.fingerprints, stillhouse.pipeline.hub_revisions as revisions\n"
        "assert revisions.get_repository(revisions.ModelConfig(architecture='timm:hf-hub:a/b@v1')) == 'a/b'\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
