import argparse
import collections
from pathlib import Path

import numpy as np
import pytest
import timm
import timm.utils
import torch
import torchvision
from omegaconf import OmegaConf
from safetensors.torch import save_file
from sample_images import write_images

import stillhouse
from stillhouse.config import ModelConfig, TeacherConfig
from stillhouse.errors import UserError
from stillhouse.layout import get_project_layout
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import copy_state_dict
from stillhouse.teacher.factory import build_teacher

CLASSES, SHAPE = ["a", "b", "c"], [3, 32, 32]
IMAGES = torch.rand(3, *SHAPE, generator=torch.Generator().manual_seed(0))
CNN = ModelConfig(architecture="cnn", channels=[4, 8], global_pool=True, hidden=[6])
EXPECTED_MODEL, OTHER_MODEL = (Classifier(CNN, SHAPE, CLASSES, seed) for seed in (1, 2))


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


class SideEffectOnLoad:
    """Creates the file `ran` if its pickle is executed."""

    def __reduce__(self):
        return open, ("ran", "w")


def get_state_dict(model, prefix=""):
    return {prefix + name: value for name, value in model.net.state_dict().items()}


def load_teacher(weights, classes=CLASSES, model=CNN, **options):
    settings = TeacherConfig(model=model, train="none", weights=weights, classes=CLASSES, **options)
    return build_teacher(settings, SHAPE, classes, get_project_layout())


LIGHTNING_CHECKPOINT = {
    "state_dict": get_state_dict(EXPECTED_MODEL, "model._orig_mod.") | {"criterion.weight": torch.ones(3)},
    "hyper_parameters": AttributeDict(learning_rate=0.1, directory=Path("data"), config=OmegaConf.create({"a": [1]})),
    "optimizer_states": [torch.optim.SGD(EXPECTED_MODEL.parameters(), 0.1).state_dict()],
}
EXTRA_ENTRIES = {
    "best": np.float64(0.9),
    "log": collections.defaultdict(list, loss=[1]),
    "seen": np.arange(3),
    "x": SideEffectOnLoad(),
}
CHECKPOINTS = {
    "*": get_state_dict(EXPECTED_MODEL),
    "state_dict/model.*": LIGHTNING_CHECKPOINT,
    "net/module.*": {"net": get_state_dict(EXPECTED_MODEL, "module."), **EXTRA_ENTRIES},
    "state_dict_ema/*": {"state_dict": get_state_dict(OTHER_MODEL), "state_dict_ema": get_state_dict(EXPECTED_MODEL)},
    "model_ema/module.*": {
        "model": get_state_dict(OTHER_MODEL),
        "model_ema": get_state_dict(EXPECTED_MODEL, "module.") | {"n_averaged": torch.ones(1)},
    },
    "ema.module.*": get_state_dict(OTHER_MODEL, "model.") | get_state_dict(EXPECTED_MODEL, "ema.module."),
}


@pytest.mark.parametrize("key", CHECKPOINTS)
def test_weights_are_selected_and_reported_without_running_pickled_code(working_directory, key):
    torch.save(CHECKPOINTS[key], "t.ckpt")
    teacher, [message] = load_teacher("t.ckpt")
    assert torch.equal(teacher(IMAGES), EXPECTED_MODEL(IMAGES))
    assert f"are {key} in t.ckpt" in message
    assert not Path("ran").exists()


def test_weights_key_selects_other_weights(working_directory):
    torch.save(CHECKPOINTS["state_dict_ema/*"], "t.pt")
    assert torch.equal(load_teacher("t.pt", weights_key="state_dict/*")[0](IMAGES), OTHER_MODEL(IMAGES))
    with pytest.raises(UserError, match=r"Use one of: state_dict/\*, state_dict_ema/\*"):
        load_teacher("t.pt", weights_key="model")


def test_timms_own_checkpoint_loads(working_directory):
    network = timm.create_model("test_resnet", num_classes=3)
    optimizer, arguments = torch.optim.SGD(network.parameters(), 0.1), argparse.Namespace(model="test_resnet")
    timm.utils.CheckpointSaver(network, optimizer, arguments, checkpoint_dir=".").save_checkpoint(0, metric=90.0)
    teacher, _ = load_teacher("model_best.pth.tar", model=ModelConfig(architecture="timm:test_resnet"))
    assert torch.equal(teacher.net.fc.weight, network.fc.weight)


@pytest.mark.parametrize("content", [torch.nn.Linear(2, 2), [1, 2], b"", b"text"])
def test_a_pickled_model_or_a_damaged_file_is_refused(working_directory, content):
    if isinstance(content, bytes):
        Path("t.pt").write_bytes(content)
    else:
        torch.save(content, "t.pt")
    with pytest.raises(UserError, match="more than weights"):
        load_teacher("t.pt")


def test_a_mismatch_lists_missing_and_unexpected_names(working_directory):
    torch.save(
        {name.replace("conv2", "second"): value for name, value in get_state_dict(EXPECTED_MODEL, "model.").items()},
        "t.pt",
    )
    with pytest.raises(UserError, match=r"(?s)only in the architecture: conv2\.0.*only in the file: second\.0"):
        load_teacher("t.pt")
    save_file(copy_state_dict(Classifier(CNN, SHAPE, [*CLASSES, "d"]).net), "t.safetensors")
    with pytest.raises(UserError, match=r"(?s)with 3 classes.*head.weight has shape \[4, 6\]"):
        load_teacher("t.safetensors")


def test_outputs_are_matched_to_the_datas_classes_by_name(working_directory):
    torch.save(get_state_dict(EXPECTED_MODEL), "t.pt")
    assert torch.equal(load_teacher("t.pt", CLASSES[::-1])[0](IMAGES), EXPECTED_MODEL(IMAGES).flip(1))


def test_googlenet_keeps_the_input_transform_of_torchvisions_weights(working_directory):
    write_images(working_directory / "unlabeled", 3, 0, labeled=False)
    network = torchvision.models.googlenet(num_classes=3, transform_input=True, aux_logits=False, init_weights=False)
    torch.optim.swa_utils.update_bn([torch.randn(32, *SHAPE)], network)
    torch.save(network.eval().state_dict(), "t.pt")
    teacher_options = {"teacher": "torchvision:googlenet", "weights": "t.pt", "classes": CLASSES, "teacher_size": 32}
    project = stillhouse.init("project", unlabeled="unlabeled", student="cnn", **teacher_options)
    settings = project.params.get_dataset("images").teacher
    teacher, _ = build_teacher(settings, SHAPE, CLASSES, project.layout)
    expected = network(teacher.preprocess(IMAGES))
    assert (teacher(IMAGES) - expected).norm() < 1e-3 * expected.norm()
    without_transform = settings.model.model_copy(update={"arguments": {"init_weights": False}})
    assert "transform_input: true" in load_teacher("t.pt", model=without_transform)[1][-1]
