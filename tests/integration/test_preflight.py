import pytest
import torch
from sample_images import write_images
from teachers import check

import stillhouse
from stillhouse.errors import UserError
from stillhouse.models.providers.timm import TimmProvider
from stillhouse.preflight import run_preflight

MODEL_SOURCE = """
from torch import nn

class Branching(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, images):
        return super().forward(images.mean((2, 3)) if images.mean() > 0.5 else images.amax((2, 3)))

class FixedBatch(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, images):
        return super().forward(images.mean((2, 3)).view(len(images), 3))
"""


@pytest.fixture
def project(working_directory, monkeypatch):
    write_images(working_directory / "labeled", 4, 0)
    project = stillhouse.init("project", labeled="labeled", student="cnn")
    monkeypatch.chdir(project.root)
    (project.root / "custom_models.py").write_text(MODEL_SOURCE)
    return project.set({"datasets.images.teacher": {"model": {"architecture": "mlp"}}})


@pytest.mark.parametrize(
    ("key", "architecture", "size", "message"),
    [
        ("student", "custom_models:Branching", 16, "cannot be exported"),
        ("student", "custom_models:FixedBatch", 16, "cannot be exported"),
        ("teacher.model", "torchvision:inception_v3", 128, "cannot be trained"),
    ],
)
def test_a_model_that_cannot_be_trained_or_exported_is_refused(project, key, architecture, size, message):
    arguments = {"init_weights": False} if "inception" in architecture else {}
    project.set({f"datasets.images.{key}": {"architecture": architecture, "size": size, "arguments": arguments}})
    with pytest.raises(UserError, match=message):
        check(project)


def test_an_unknown_task_is_refused_before_any_model_is_built(project):
    project.set({"datasets.images.task": "segmentation", "datasets.images.student": {"architecture": "missing:Model"}})
    with pytest.raises(UserError, match=r"datasets\.images\.task: .*'segmentation'.*multiclass"):
        run_preflight(project.layout, project.params, "images", {})
    assert not project.layout.get_preflight_path("images").exists()


def test_changing_teacher_train_invalidates_the_cached_result(project):
    teacher = {"model": {"architecture": "mlp", "size": 1000}, "weights": "t.pt", "train": "head", "batch_size": 2**20}
    project.set({"datasets.images.teacher": teacher, "datasets.images.distill_hybrid.loss": {"responses": 1}})
    torch.save({"head.weight": torch.zeros(1), "head.bias": torch.zeros(3)}, "t.pt")
    run_preflight(project.layout, project.params, "images", {})
    with pytest.raises(UserError, match="Lower batch_size"):
        run_preflight(project.layout, project.set({"datasets.images.teacher.train": "all"}).params, "images", {})


def test_all_settings_left_from_another_architecture_are_reported(project, capsys):
    with pytest.raises(UserError, match="`channels`, `global_pool`, `pool_after` have no effect"):
        project.set({"datasets.images.student.architecture": "timm:test_resnet"}).params  # noqa: B018
    student = {"architecture": "timm:test_resnet", "pretrained": True, "mean": [0.5] * 3, "std": [0.25] * 3}
    check(project.set({"datasets.images.student": student}))
    assert "Remove its `mean` and `std`" in capsys.readouterr().err


def test_a_student_that_would_upscale_downscaled_images_is_refused(project):
    student = {"architecture": "mlp", "size": 48}
    check(project.set({"datasets.images.student": student, "datasets.images.distill_hybrid.loss": {"responses": 1}}))
    with pytest.raises(UserError, match=r"downscaled to \[8, 8\] from about \[20, 20\].*`prepare.size` to \[20, 20\]"):
        check(project.set({"datasets.images.prepare.size": 8}))


def test_a_teachers_mismatched_normalization_is_reported(project, capsys):
    model = {"architecture": "timm:test_resnet", "pretrained": True, "mean": [0.1] * 3, "std": [0.9] * 3}
    check(project.set({"datasets.images.teacher": {"model": model, "train": "head"}}))
    assert "timm:test_resnet was pretrained with mean" in capsys.readouterr().err


def test_a_frozen_teacher_is_checked_without_allocating_its_backbones(project, monkeypatch):
    devices = []
    build_network = TimmProvider.build_network

    def record_device(*arguments, **keywords):
        network = build_network(*arguments, **keywords)
        devices.append(next(network.parameters()).device.type)
        return network

    monkeypatch.setattr(TimmProvider, "build_network", record_device)
    backbones = [{"architecture": "timm:test_vit", "size": 32}, {"architecture": "timm:test_resnet", "size": 32}]
    teacher = {"model": {"architecture": "frozen", "backbones": backbones}, "train": "probe"}
    check(project.set({"datasets.images.teacher": teacher}))
    assert devices == ["meta", "meta"]

    backbones[0]["size"] = 8  # smaller than one patch
    with pytest.raises(UserError, match=r"datasets\.images\.teacher: frozen cannot take images"):
        check(project.set({"datasets.images.teacher": teacher}))


def test_a_fine_tuned_candidate_is_checked_like_a_teacher(project):
    frozen = {"architecture": "frozen", "backbones": [{"architecture": "timm:test_resnet", "size": 32}]}
    fine_tuned = {"model": {"architecture": "timm:missing_network"}, "train": "all"}
    teacher = {"model": frozen, "train": "probe", "selection": {"fine_tuned": fine_tuned}}
    with pytest.raises(UserError, match=r"teacher\.selection\.fine_tuned: timm has no model missing_network"):
        check(project.set({"datasets.images.teacher": teacher}))
