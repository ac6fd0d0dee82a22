"""A user's teacher gets the preprocessing that it was trained with, or verification stops the run with the cause."""

from pathlib import Path

import numpy as np
import pytest
from onnx_teachers import CLASSES, RGB_WEIGHTS, save_color_teacher
from sample_images import write_images
from teachers import run_stages

import stillhouse
from stillhouse.errors import UserError

TEACHER_PATH = Path("teacher.onnx")


@pytest.fixture(autouse=True)
def sample_image_directories(working_directory):
    write_images(working_directory / "unlabeled", 8, 0, labeled=False)
    write_images(working_directory / "labeled", 10, 1000)


def create_project(**options):
    defaults = {"unlabeled": "unlabeled", "classes": CLASSES, "teacher_mean": "0", "teacher_std": "1", "student": "cnn"}
    return stillhouse.init("project", teacher=f"onnx:{TEACHER_PATH}", **defaults | options)


def predict_colors(project):
    """The stored teacher's predictions for one blue, one green and one red image."""
    run_stages(project, "prepare", "teacher")
    model = stillhouse.load(project.root / "outputs/images/teacher/model.safetensors")
    return model.predict([f"labeled/{color}/{color}0.png" for color in CLASSES])


@pytest.mark.parametrize(
    ("teacher", "options"),
    [
        ({"weights": RGB_WEIGHTS[::-1], "metadata": {"Image.BitmapPixelFormat": "Bgr8"}}, {}),
        ({"weights": RGB_WEIGHTS[::-1]}, {"teacher_channels": "bgr"}),
        ({"activation": "Sigmoid"}, {}),
        (
            {
                "weights": RGB_WEIGHTS / 255,
                "bias": [0, 1, 0],
                "metadata": {"Image.NominalPixelRange": "NominalRange_0_255"},
            },
            {"teacher_mean": None, "teacher_std": None},
        ),
    ],
)
def test_channel_order_sigmoids_and_pixel_ranges(teacher, options):
    save_color_teacher(TEACHER_PATH, **teacher)
    predictions = predict_colors(create_project(**options))
    assert predictions["label"].tolist() == CLASSES
    assert predictions["confidence"].min() > 0.99


@pytest.mark.parametrize("activation", ["Sigmoid", "Identity"])
def test_a_single_output_is_the_second_class(activation):
    save_color_teacher(TEACHER_PATH, [[4], [0], [-4]], activation=activation)
    predictions = predict_colors(create_project(classes=["blue", "red"]))
    assert predictions["label"][[0, 2]].tolist() == ["blue", "red"]
    assert predictions["confidence"][2] == pytest.approx(1 / (1 + np.exp(-4 * 160 / 255)), abs=0.01)


def test_class_names_may_contain_quotes():
    names = ["baby's breath", 'the "fern"', "poppy"]
    save_color_teacher(TEACHER_PATH, metadata={"names": repr(dict(enumerate(names)))})
    assert create_project(classes=None).params.get_dataset("images").prepare.classes == names


def test_constant_prediction_stops_the_run_and_suggests_a_normalization():
    save_color_teacher(TEACHER_PATH, RGB_WEIGHTS / 255, bias=[0, 1, 0])
    project = create_project()
    with pytest.raises(UserError, match=r"one class, green, for all .*`std: \[0.00392157, .*--teacher-std"):
        run_stages(project, "prepare", "teacher")
    assert run_stages(project.set({"datasets.images.teacher.verify": False}), "teacher")


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (
            {"weights": RGB_WEIGHTS[::-1]},
            r"correct for 10 of 30 .* for 30 with `channel_order: bgr` \(--teacher-channels",
        ),
        ({"weights": RGB_WEIGHTS / 255, "bias": [0, 1, 0]}, r"for 30 with `mean: .*`std: \[0.00392157"),
        ({"weights": 0 * RGB_WEIGHTS, "bias": [0, 2, 0]}, "no better than chance"),
    ],
)
def test_error_names_the_likely_cause_when_labels_exist(teacher, message):
    save_color_teacher(TEACHER_PATH, **teacher)
    write_images(Path("test"), 1, 5000)
    with pytest.raises(UserError, match=message):
        run_stages(create_project(labeled="labeled", test="test"), "prepare", "teacher")


def test_trained_teacher_at_chance_stops_the_run():
    write_images(Path("val"), 15, 5000)
    project = stillhouse.init("project", labeled="labeled", val="val", student="cnn")
    teacher = {"model": {"architecture": "mlp", "std": [1e9], "mean": [0]}, "learning_rate": 1e-9}
    with pytest.raises(UserError, match="no better than chance on 45 validation images"):
        run_stages(project.set({"datasets.images.teacher": teacher}), "prepare", "teacher")
