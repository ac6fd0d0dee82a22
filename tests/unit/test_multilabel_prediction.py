"""A multi-label model in `predict`, the unfamiliarity guard and int8 quantisation."""

import csv

import numpy as np
import onnx
import pytest
from multilabel_models import SHAPE, TASK, create_stripe_classifier, write_stripe_images, write_stripe_model
from sample_images import COLORS, create_multilabel_images, create_scene
from typer.testing import CliRunner

import stillhouse
from stillhouse.cli import app
from stillhouse.export.quantization import write_int8
from stillhouse.inference.onnx_model import OnnxModel, expose_unfamiliarity
from stillhouse.inference.onnx_runtime import create_session
from stillhouse.inference.resizing import resize_to_array
from stillhouse.models.serialization import save_model

PROBABILITY_COLUMNS = [f"probability_{name}" for name in COLORS]
pytestmark = pytest.mark.usefixtures("working_directory")


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return list(csv.DictReader(result.stdout.splitlines()))


def test_predict_joins_the_labels_and_lists_every_probability(working_directory):
    _, labels = write_stripe_images("photos", 20)
    assert {0, 1, 2} <= set(map(len, labels))
    rows = run_command("predict", write_stripe_model("m.onnx"), "photos")
    assert list(rows[0]) == ["path", "label", "confidence", *PROBABILITY_COLUMNS]
    assert [row["label"] for row in rows] == list(map(";".join, labels))
    probabilities = np.array([[float(row[name]) for name in PROBABILITY_COLUMNS] for row in rows])
    expected_confidences = np.maximum(probabilities, 1 - probabilities).prod(1)
    np.testing.assert_allclose([float(row["confidence"]) for row in rows], expected_confidences, atol=1e-3)

    save_model(create_stripe_classifier(), working_directory / "m.safetensors")
    for path in ("m.onnx", "m.safetensors"):
        predictions = stillhouse.load(path).predict("photos")
        assert predictions["label"].tolist() == list(map(";".join, labels))
        np.testing.assert_allclose(predictions[PROBABILITY_COLUMNS], probabilities, atol=1e-4)


def test_each_class_has_its_own_threshold_and_top_ignores_them():
    _, labels = write_stripe_images("photos", 20)
    predictor = stillhouse.load(write_stripe_model("m.onnx", [0.001, 0.5, 0.999], is_guarded=False))
    predictions = predictor.predict("photos", top=2)
    assert predictions["label"].tolist() == ["blue;green" if "green" in names else "blue" for names in labels]
    assert list(predictions.columns[-4:]) == ["label_1", "confidence_1", "label_2", "confidence_2"]
    assert predictions["label_1"][labels.index(["red"])] == "red"
    assert predictions["confidence_1"].tolist() == predictions[PROBABILITY_COLUMNS].max(axis=1).tolist()


def test_a_withheld_label_differs_from_no_class():
    paths, labels = write_stripe_images("photos", 20)
    create_scene(0).save("scene.png")
    empty, withheld = run_command(
        "predict", write_stripe_model("m.onnx"), paths[labels.index([])], "scene.png", "--unsure"
    )
    assert (empty["label"], empty["guess"], empty["reason"]) == ("", "", "")
    assert (withheld["label"], withheld["reason"]) == ("?", "unfamiliar")


def test_the_guard_changes_no_logit_and_accepts_images_without_any_class():
    familiar, labels = create_multilabel_images(300, 0)
    images = np.concatenate([familiar, [resize_to_array(create_scene(seed), SHAPE) for seed in range(20)]])
    path = write_stripe_model("guarded.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert expose_unfamiliarity(path.read_bytes()) == path.read_bytes()
    logits, scores = create_session(path).run(None, {"images": images.astype(np.float32) / 255})
    expected = OnnxModel(write_stripe_model("plain.onnx", is_guarded=False)).compute_logits(images)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert np.mean(scores[:300][~labels.any(1)] > 1) < 0.1
    assert np.mean(scores[300:] > 1) == 1
    drift_reports = [stillhouse.drift(path, batch.transpose(0, 2, 3, 1)) for batch in (familiar, images[250:])]
    assert [report.has_drifted for report in drift_reports] == [False, True]


def test_int8_keeps_the_labels(working_directory):
    images, labels = create_multilabel_images(200, 0)
    int8_path = working_directory / "int8.onnx"
    result = write_int8(write_stripe_model("m.onnx", is_guarded=False), int8_path, images[:100], images[100:])
    assert (result.scheme, result.agreement) == ("static", 1)
    model = OnnxModel(int8_path)
    np.testing.assert_array_equal(model.metadata.task.decode_labels(model.compute_logits(images)), labels)


def test_agreement_counts_labels_and_not_images():
    many_labels = np.full((100, 50), 5.0)
    one_missing = np.where(np.arange(50) == 0, -5, many_labels)
    assert TASK.compute_label_agreement(one_missing, many_labels) == pytest.approx(98 / 99)
    no_labels = -many_labels
    rare_labels = np.where(np.arange(100)[:, None] == 0, 5, no_labels)
    assert TASK.compute_label_agreement(no_labels, rare_labels) == 0
    assert TASK.compute_label_agreement(no_labels, no_labels) == 1
    # A softmax would not notice that every logit has moved.
    assert TASK.compute_kl_per_label(many_labels - 5, many_labels) == pytest.approx(0.657, abs=0.01)
