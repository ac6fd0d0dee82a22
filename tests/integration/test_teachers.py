import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from PIL import Image
from sample_images import create_scene, save_image, write_images
from teachers import check, run_stages, save_resnet
from torch import nn

import stillhouse
from stillhouse.config import ModelConfig
from stillhouse.errors import UserError
from stillhouse.inference.image_io import decode_image
from stillhouse.inference.resizing import ResizeTransform
from stillhouse.models.class_mapping import match_class_names
from stillhouse.models.classifier import Classifier
from stillhouse.models.providers import get_provider
from stillhouse.models.serialization import load_model, save_model
from stillhouse.pipeline.fingerprints import compute_fingerprint
from stillhouse.pipeline.graph import build_stage_graph

CLASS_NAMES = ["tabby, tabby cat", "dog", "red fox"]
TEACHER_PATH = "project/outputs/images/teacher/model.safetensors"
PROCESSORS = {
    "ConvNext": {"size": {"shortest_edge": 28}, "crop_pct": 0.875},
    "ViT": {"size": {"height": 24, "width": 32}},
    "DeiT": {"size": {"height": 36, "width": 36}, "crop_size": {"height": 28, "width": 28}},
    "MobileViT": {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}},
    "Levit": {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}},
    "Bit": {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}},
}
CUSTOM_MODULE_SOURCE = """
from torch import nn

class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 3, 1)

    def forward(self, images):
        return self.head(images).mean((2, 3))

class Probabilities(Logits):
    def forward(self, images):
        return super().forward(images).softmax(1)
"""


@pytest.fixture
def unlabeled_images(working_directory):
    """The paths of 16 landscape and portrait images."""
    for index in range(16):
        size = (48, 96) if index % 2 else (96, 64)
        save_image(create_scene(index).resize(size), working_directory / f"unlabeled/{index}.png")
    return sorted((working_directory / "unlabeled").iterdir())


def create_project(teacher, **options):
    project = stillhouse.init("project", unlabeled="unlabeled", student="cnn", teacher=teacher, **options)
    changes = {"distill_hybrid.steps": 2, "teacher.verify": False}  # these teachers have random weights
    return project.set({"compute.precision": "fp32"} | {f"datasets.images.{k}": value for k, value in changes.items()})


def compute_teacher_logits(files):
    """The stored teacher's logits, on files read as `predict` reads them."""
    model = stillhouse.load(TEACHER_PATH).model
    return model.compute_logits(np.stack([decode_image(file, model.decode_shape, 16, model.framing) for file in files]))


def assert_logits_close(actual, expected):
    """The tolerance is a tenth of the standard deviation of `expected` across images."""
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, atol=0.1 * expected.std(0).mean())


@pytest.mark.parametrize("kind", PROCESSORS)
def test_a_hugging_face_directory_matches_transformers_and_reloads_without_its_source(unlabeled_images, kind):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**PROCESSORS[kind])
    model = save_resnet("pretrained_model", CLASS_NAMES, processor)
    project = create_project("hf:pretrained_model", classes="Red_Fox,tabby cat")
    run_stages(project, "prepare", "teacher")
    shutil.rmtree("pretrained_model")
    expected = model(**processor(list(map(Image.open, unlabeled_images)), return_tensors="pt")).logits
    assert_logits_close(compute_teacher_logits(unlabeled_images), expected[:, [2, 0]])
    prepared = {image.tobytes() for image in np.load("project/data/prepared/images/unlabeled/images.npy")}
    runner = stillhouse.load(TEACHER_PATH).model
    assert prepared <= {
        decode_image(file, runner.decode_shape, 16, runner.framing).tobytes() for file in unlabeled_images
    }


@pytest.mark.parametrize("mode", ["all", "head"])
def test_a_hugging_face_teacher_learns_other_classes(working_directory, mode):
    save_resnet("pretrained_model", ["cat", "dog"], transformers.ViTImageProcessor(**PROCESSORS["ViT"]))
    write_images(working_directory / "labeled", 20, 0)
    write_images(working_directory / "test", 5, 1000)
    model = {"architecture": f"hf:{working_directory}/pretrained_model", "pretrained": True}
    teacher = {"model": model, "train": mode, "epochs": 30, "batch_size": 16, "learning_rate": 0.03}
    project = stillhouse.init("project", labeled="labeled", test="test", student="cnn")
    check(project.set({"datasets.images.teacher": teacher}))
    assert run_stages(project, "prepare", "teacher")["test_accuracy"] > 0.9


def test_a_changed_directory_makes_the_teacher_stale(unlabeled_images):
    processor = transformers.ViTImageProcessor(**PROCESSORS["ViT"])
    save_resnet("pretrained_model", CLASS_NAMES, processor)
    project = create_project("hf:pretrained_model")
    assert project.params.get_dataset("images").prepare.classes == CLASS_NAMES
    arguments = (
        project.layout,
        project.params,
        "images",
        build_stage_graph("images", project.params.get_dataset("images"))["teacher"],
    )
    before = compute_fingerprint(*arguments)
    save_resnet("pretrained_model", CLASS_NAMES[::-1], processor)
    assert compute_fingerprint(*arguments) != before


def test_an_unsupported_processor_and_remote_code_are_rejected(unlabeled_images):
    save_resnet(
        "bgr",
        CLASS_NAMES,
        transformers.BitImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 28, "width": 28}),
    )
    with pytest.raises(UserError, match="does more than resize"):
        create_project("hf:bgr")
    Path("bgr/config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}))
    Path("bgr/own.py").write_text("open('ran', 'w')")
    with pytest.raises(UserError, match="never run"):
        create_project("hf:bgr")
    assert not Path("ran").exists()


def test_missing_hugging_face_weights_are_rejected(unlabeled_images):
    model = save_resnet("pretrained_model", CLASS_NAMES, transformers.ViTImageProcessor(**PROCESSORS["ViT"]))
    model.save_pretrained(
        "pretrained_model", state_dict={k: v for k, v in model.state_dict().items() if "classifier" not in k}
    )
    with pytest.raises(UserError, match=r"(?s)no matching weights.*classifier"):
        run_stages(create_project("hf:pretrained_model"), "prepare", "teacher")


def test_a_timm_checkpoint_uses_timms_preprocessing(unlabeled_images):
    network = timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval()
    torch.save(network.state_dict(), "best.pt")
    run_stages(create_project("timm:test_resnet", weights="best.pt", classes="a,b,c"), "prepare", "teacher")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_logits_close(
        compute_teacher_logits(unlabeled_images),
        network(torch.stack([transform(Image.open(file)) for file in unlabeled_images])),
    )


def test_published_classes_match_by_any_synonym():
    names = get_provider(ModelConfig(architecture="timm:resnet18.a1_in1k")).read_pretrained_config().classes
    assert len(set(names)) == 1000
    assert match_class_names(names, ["daisy", "Tabby_cat", "crane (517)"]) == [985, 281, 517]
    with pytest.raises(UserError, match=r"(?s)crane could be.*dasy is not.*daisy.*already matches"):
        match_class_names(names, ["crane", "dasy", "tabby", "tabby cat"])


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3), nn.Softmax(1))

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2))


@pytest.mark.slow
def test_an_onnx_teacher_with_fixed_batch_channels_last_and_softmax_runs_all_stages(unlabeled_images, capsys):
    network = ChannelsLast().eval()
    torch.onnx.export(network, (torch.zeros(1, 8, 8, 3),), "t.onnx", external_data=False)
    with pytest.raises(UserError, match=r"Give --classes.*; --teacher-mean"):
        create_project("onnx:t.onnx")
    graph = onnx.load("t.onnx")
    onnx.helper.set_model_props(graph, {"names": str(dict(enumerate("abc")))})
    onnx.save(graph, "t.onnx", save_as_external_data=True, location="t.onnx.data", size_threshold=0)
    project = create_project("onnx:t.onnx", teacher_mean="0.5", teacher_std="0.25", teacher_crop_from=10, classes="c,a")
    assert "returns probabilities" in capsys.readouterr().out

    check(project)
    run_stages(project, "prepare", "teacher", "score", "distill_hybrid", "export", "report")
    Path("t.onnx").unlink()
    pixels = (
        torch.tensor(np.stack([ResizeTransform(10).apply(Image.open(file), [8, 8]) for file in unlabeled_images])) / 255
    )
    assert_logits_close(compute_teacher_logits(unlabeled_images), network((pixels - 0.5) / 0.25).log()[:, [2, 0]])
    shipped = stillhouse.load("project/outputs/images/export/student.onnx")
    student = stillhouse.load("project/outputs/images/distill_hybrid/model.safetensors")
    assert shipped.model.framing == student.model.framing == ResizeTransform(10)
    assert set(shipped.predict("unlabeled").label) <= {"a", "c"}


def test_a_custom_class_with_softmax_and_no_linear_head_loads_from_another_directory(
    unlabeled_images, working_directory, monkeypatch
):
    weights = {"head.weight": 9 * torch.eye(3).view(3, 3, 1, 1), "head.bias": torch.zeros(3)}
    torch.save(weights, "t.pt")
    project = create_project("softmax_network:Probabilities", weights="t.pt", classes="r,g,b", teacher_size=8)
    (project.root / "softmax_network.py").write_text(CUSTOM_MODULE_SOURCE)
    monkeypatch.chdir(project.root)
    with pytest.raises(UserError, match=r"loss\.features: the teacher has no linear head"):
        check(project)
    check(project.set({"datasets.images.distill_hybrid.loss": {"responses": 1}}))
    run_stages(project, "prepare", "teacher")

    monkeypatch.chdir(working_directory)
    del sys.modules["softmax_network"]
    teacher = load_model(TEACHER_PATH)
    images = torch.rand(4, 3, 1, 1).expand(4, 3, 8, 8)
    assert torch.allclose(
        teacher(images), (images[:, :, 0, 0] @ weights["head.weight"][..., 0, 0]).log_softmax(1), atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": "resnet 50"}, "--teacher must be"),
        ({"teacher": "onnx:nowhere.onnx"}, "there is no file"),
        ({"teacher": "onnx:unlabeled/0.png"}, "not a valid ONNX model"),
        ({"teacher": "torchvision:resnet18"}, "needs --weights"),
        ({"teacher": "mine:Net", "weights": "unlabeled/0.png"}, "Give --classes.*--teacher-size"),
        ({"teacher": "timm:resnet18.a1_in1k", "classes": "daisy,rose"}, "rose is not among"),
        ({"teacher": "timm:test_resnet", "teacher_crop_from": 100}, "`crop_from` must be at least"),
        ({"teacher": "timm:vit_small_patch14_dinov2.lvd142m", "classes": "a,b"}, "has 0 classes"),
        ({"teacher": None, "classes": "a,b", "teacher_size": 32}, "needs --teacher"),
    ],
)
def test_an_invalid_teacher_is_rejected_and_creates_no_project(unlabeled_images, options, message):
    with pytest.raises(UserError, match=message):
        create_project(**options)
    assert not Path("project").exists()


def save_transformer(directory, kind):
    encoder_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = encoder_config | {"image_size": 16, "patch_size": 8}
    config_arguments = vision if kind == "ViT" else {"vision_config": vision, "text_config": encoder_config}
    config = getattr(transformers, f"{kind}Config")(**config_arguments, id2label=dict(enumerate(CLASS_NAMES)))
    model = getattr(transformers, f"{kind}ForImageClassification")(config)
    processor = transformers.ViTImageProcessor(size=16)
    nn.init.normal_(model.classifier.weight)
    for part in (model, processor):
        part.save_pretrained(directory)
    return lambda files: model.eval()(**processor(list(map(Image.open, files)), return_tensors="pt")).logits


@pytest.mark.parametrize("kind", ["Siglip", "CLIP"])
def test_a_fine_tuned_siglip_or_clip_keeps_its_head(unlabeled_images, kind):
    compute_logits = save_transformer("pretrained_model", kind)
    run_stages(create_project("hf:pretrained_model"), "prepare", "teacher")
    assert_logits_close(compute_teacher_logits(unlabeled_images), compute_logits(unlabeled_images))


def test_a_transformers_checkpoint_loads_as_weights(unlabeled_images):
    save_transformer("base", "ViT")
    compute_logits = save_transformer("tuned", "ViT")
    run_stages(create_project("hf:base", weights="tuned/model.safetensors", classes="a,b,c"), "prepare", "teacher")
    assert_logits_close(compute_teacher_logits(unlabeled_images), compute_logits(unlabeled_images))


def test_classes_numbered_from_one_and_a_git_lfs_pointer(unlabeled_images):
    save_resnet("pretrained_model", CLASS_NAMES, transformers.ViTImageProcessor(**PROCESSORS["ViT"]))
    config = json.loads(Path("pretrained_model/config.json").read_text())
    Path("pretrained_model/config.json").write_text(json.dumps(config | {"id2label": dict(enumerate(CLASS_NAMES, 1))}))
    Path("pretrained_model/model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    )
    project = create_project("hf:pretrained_model")
    assert project.params.get_dataset("images").prepare.classes == CLASS_NAMES
    with pytest.raises(UserError, match="git lfs pull"):
        run_stages(project, "prepare", "teacher")


def test_a_gated_model_asks_for_a_login(monkeypatch):
    def refuse_access(**options):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it.")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse_access)
    with pytest.raises(UserError, match="hf auth login"):
        get_provider(ModelConfig(architecture="hf:some/model")).read_pretrained_config()


def test_a_timm_directory_reloads_without_its_source_and_reports_truncated_weights(unlabeled_images):
    """This also covers the private `timm.models._hub.load_model_config_from_path`."""
    network = timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval()
    timm.models._hub.save_for_hf(network, "pretrained_model", {"label_names": CLASS_NAMES}, safe_serialization=True)
    project = create_project("timm:local-dir:pretrained_model")
    run_stages(project, "prepare", "teacher")
    os.truncate("pretrained_model/model.safetensors", 1000)
    with pytest.raises(UserError, match="weights are cut short"):
        run_stages(project, "teacher")
    shutil.rmtree("pretrained_model")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_logits_close(
        compute_teacher_logits(unlabeled_images),
        network(torch.stack([transform(Image.open(file)) for file in unlabeled_images])),
    )
    assert stillhouse.load(TEACHER_PATH).classes == CLASS_NAMES


def test_a_model_started_from_a_timm_checkpoint_opens_without_it(working_directory):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "start.pt")
    settings = ModelConfig(architecture="timm:test_resnet", arguments={"checkpoint_path": "start.pt"})
    model = Classifier(settings, [3, 32, 32], "abc")
    save_model(model, working_directory / "m.safetensors")
    Path("start.pt").unlink()
    assert torch.equal(load_model("m.safetensors").net.fc.weight, model.net.fc.weight)
