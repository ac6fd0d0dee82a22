"""`stillhouse evaluate` with multi-label models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from linear_models import write_color_model
from multilabel_models import write_stripe_images, write_stripe_model
from sample_images import COLORS
from sklearn import metrics
from typer.testing import CliRunner

import stillhouse
from stillhouse.cli import app


@pytest.fixture(autouse=True)
def images(working_directory):
    """The paths and the class names of 40 images, which labels.csv lists and good.onnx classifies correctly."""
    paths, labels = write_stripe_images("photos", 40)
    write_label_file(paths, labels)
    write_stripe_model("good.onnx", is_guarded=False)
    return paths, labels


def write_label_file(paths, labels, delimiter=" "):
    rows = [f"{path},{delimiter.join(names)}" for path, names in zip(paths, labels, strict=True)]
    Path("labels.csv").write_text("\n".join(["path,labels", *rows]))


def run_command(arguments):
    return CliRunner().invoke(app, ["evaluate", *arguments.split()], catch_exceptions=False)


def test_the_figures_are_those_of_scikit_learn(images):
    paths, labels = images
    labels = labels[:10][::-1] + labels[10:]
    write_label_file(paths, labels, "+")
    [result] = json.loads(run_command("good.onnx --labeled labels.csv --label-delimiter + --json").stdout)
    probabilities = stillhouse.load("good.onnx").predict(paths).filter(like="probability").to_numpy()
    expected, predicted = np.array([[name in names for name in COLORS] for names in labels]), probabilities > 0.5
    assert result["low"] < result["accuracy"] == metrics.accuracy_score(expected, predicted) < result["high"] < 1
    assert result["mean_average_precision"] == pytest.approx(metrics.average_precision_score(expected, probabilities))
    assert result["mean_average_precision_low"] < result["mean_average_precision"]
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(expected, predicted, average="macro"))
    for key, values in {
        "average_precision": metrics.average_precision_score(expected, probabilities, average=None),
        "precision": metrics.precision_score(expected, predicted, average=None),
        "recall": metrics.recall_score(expected, predicted, average=None),
    }.items():
        assert [row[key] for row in result["classes"]] == pytest.approx(values)


def test_class_directories_give_the_result_of_a_label_file(images):
    for path, names in zip(*images, strict=True):
        for name in names or ["(none)"]:
            Path("classes", name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path("classes", name))
    [expected], [actual] = (stillhouse.evaluate("good.onnx", source) for source in ("labels.csv", "classes"))
    assert (actual.image_count, actual.accuracy, actual.classes) == (40, 1, expected.classes)


@pytest.mark.parametrize(
    ("options", "measure"),
    [
        ({"classes": ["green", "blue", "red"]}, "mean average precision"),
        ({"classes": ["blue", "Green", "purple"]}, "mean average precision"),
        ({"thresholds": [0.999] * 3}, "accuracy"),
    ],
    ids=["swapped classes", "missing class", "wrong thresholds"],
)
def test_a_worse_model_fails_the_command(options, measure):
    write_stripe_model("bad.onnx", is_guarded=False, **options)
    result = run_command("good.onnx bad.onnx --labeled labels.csv --fail-if-worse")
    assert result.exit_code == 3
    assert f"points of {measure};" in result.stdout.splitlines()[-1]
    assert "good.onnx: mean average precision 100.0%" in result.stdout
    assert run_command("bad.onnx good.onnx --labeled labels.csv --fail-if-worse").exit_code == 0


def test_images_without_any_class_measure_false_positives(images):
    paths = [path for path, names in zip(*images, strict=True) if not names]
    write_label_file(paths, [["(none)"]] * len(paths))
    write_stripe_model("eager.onnx", [0.001, 0.5, 0.5], is_guarded=False)
    good, eager = stillhouse.evaluate(["good.onnx", "eager.onnx"], "labels.csv")
    assert (good.accuracy, good.mean_average_precision, eager.accuracy) == (1, None, 0)
    assert (eager.classes[0].precision, eager.classes[0].recall) == (0, None)
    assert {(item.label, item.before, item.after) for item in eager.changed} == {("(none)", "(none)", "blue")}


def test_models_of_different_tasks_are_refused():
    write_color_model("single.onnx", {"red": (1, 0, 0), "green": (0, 1, 0)})
    with pytest.raises(stillhouse.UserError, match=r"single\.onnx: multiclass"):
        stillhouse.evaluate(["good.onnx", "single.onnx"], "labels.csv")
