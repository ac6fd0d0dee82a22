"""Each kind of teacher on multi-label data, with tiny networks in place of the published ones."""

import numpy as np
import pytest
import torch
from onnx_teachers import CLASSES, RGB_WEIGHTS, save_color_teacher
from PIL import Image
from sample_images import COLORS, create_multilabel_images, save_image, write_images
from teachers import check, run_stages, save_image_text_model

import stillhouse
from stillhouse.teacher.zero_shot import estimate_presence_logits


def write_label_file(directory, name, count, seed):
    lines = ["path,labels"]
    for index, (pixels, labels) in enumerate(zip(*create_multilabel_images(count, seed), strict=True)):
        save_image(Image.fromarray(pixels.transpose(1, 2, 0)), directory / name / f"{index}.png")
        lines.append(f"{name}/{index}.png,{';'.join(np.array(list(COLORS))[labels > 0])}")
    (directory / f"{name}.csv").write_text("\n".join(lines))


@pytest.fixture
def color_images(working_directory):
    """One colour in each image, so that a teacher that knows only single colours can be right."""
    write_images(working_directory / "unlabeled", 10, 0, labeled=False)
    write_images(working_directory / "test", 5, 1000)
    return {
        "unlabeled": "unlabeled",
        "test": "test",
        "classes": ",".join(CLASSES),
        "student": "cnn",
        "multi_label": True,
    }


@pytest.mark.slow
def test_a_frozen_teacher_is_selected_and_self_trained(working_directory):
    for seed, (name, count) in enumerate({"labeled": 60, "unlabeled": 30, "test": 30}.items()):
        write_label_file(working_directory, name, count, seed)
    save_image_text_model("siglip")
    project = stillhouse.init("project", labeled="labeled.csv", unlabeled="unlabeled", test="test.csv")
    backbones = [{"architecture": "hf:../siglip", "size": size} for size in (16, 24)]
    project.set(
        {"datasets.images.teacher.model.backbones": backbones, "datasets.images.teacher.selection.fine_tuned": None}
    )
    metrics = run_stages(project, "prepare", "teacher")
    assert metrics["self_training_rounds"] == 2
    assert metrics["test_mean_average_precision"] > 0.9
    assert metrics["test_accuracy"] > 0.7


@pytest.mark.slow
def test_a_zero_shot_teacher_finds_its_own_thresholds(color_images):
    save_image_text_model("siglip")
    project = stillhouse.init("project", teacher="hf:siglip", **color_images)
    metrics = run_stages(project, "prepare", "teacher")
    assert metrics["test_mean_average_precision"] == 1
    assert metrics["test_accuracy"] > 0.6


@pytest.mark.parametrize("activation", ["Sigmoid", "Softmax"])
def test_an_own_teacher_keeps_its_probabilities(color_images, working_directory, activation):
    save_color_teacher(working_directory / "t.onnx", activation=activation)
    project = stillhouse.init(
        "project", teacher="onnx:t.onnx", teacher_mean="0,0,0", teacher_std="1,1,1", **color_images
    )
    check(project)
    run_stages(project, "prepare", "teacher")
    color = np.array([120, 120, 100], np.uint8)
    logits = torch.tensor(color / 255 @ RGB_WEIGHTS)
    expected = logits.sigmoid() if activation == "Sigmoid" else logits.softmax(0)
    [row] = (
        stillhouse.load("project/outputs/images/teacher/model.safetensors")
        .predict(np.tile(color, (20, 20, 1)))
        .to_dict("records")
    )
    assert [row[f"probability_{name}"] for name in CLASSES] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("class_count", [2, 20])
def test_presence_is_estimated_whatever_the_bias_and_prevalence_of_a_class(class_count):
    rng = np.random.default_rng(0)
    is_present = rng.random((600, class_count)) < np.geomspace(0.03, 0.5, class_count)
    similarities = 4 * is_present + rng.normal(size=is_present.shape) + 5 * rng.normal(size=class_count)
    if class_count > 2:
        similarities += 2 * rng.normal(size=(600, 1))
    predictions = estimate_presence_logits(torch.tensor(similarities).float()).numpy() > 0
    assert (predictions == is_present).mean(0).min() > 0.9
    assert (predictions & is_present).sum() > 0.85 * is_present.sum()
