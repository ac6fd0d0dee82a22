import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from sample_images import COLORS, create_color_image, create_scene, write_images
from scipy import stats

import stillhouse
from stillhouse.config import ModelConfig
from stillhouse.errors import UserError
from stillhouse.evaluation.metrics import compute_probabilities
from stillhouse.evaluation.outlier_detection import (
    Activations,
    LowRankGaussian,
    compute_tolerance_limit,
    fit_outlier_score,
)
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.export.quantization import write_int8
from stillhouse.export.unfamiliarity import GuardBuilder, add_flattening_nodes, add_unfamiliarity_guard
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.onnx_runtime import create_session
from stillhouse.inference.resizing import resize_to_array
from stillhouse.models.classifier import Classifier
from stillhouse.monitoring.drift import compute_drift_p_value, compute_fisher_p_value, compute_mann_whitney_p_value

SHAPE = [3, 20, 20]
CNN = ModelConfig(architecture="cnn", channels=[8, 16, 16], pool_after=[1, 2], hidden=[32])
MLP = ModelConfig(architecture="mlp", hidden=[32])


def create_familiar_images(count, first_seed, shape=SHAPE):
    images = [create_color_image(list(COLORS)[index % 3], first_seed + index) for index in range(count)]
    return np.stack([resize_to_array(image, shape) for image in images])


def create_mosaic(seed):
    return create_scene(seed).point(lambda level: 255 * (level > 127))


def create_unfamiliar_images(count, shape=SHAPE):
    return np.stack([resize_to_array(create_mosaic(index), shape) for index in range(count)])


def write_model(path, settings=CNN, shape=SHAPE):
    """An untrained network with very confident answers."""
    model = Classifier(settings, shape, list(COLORS))
    with torch.no_grad():
        list(model.parameters())[-2].mul_(300)
    write_onnx(model, path, ModelMetadata.create(model.classes, shape).add_calibration(1.0, 0.6))
    return path


def run_plain_session(path, images):
    [logits] = create_session(path).run(None, {"images": images.astype(np.float32) / 255})
    return logits


@pytest.mark.parametrize(
    ("settings", "shape", "is_int8"),
    [
        (CNN, SHAPE, False),
        (CNN, SHAPE, True),
        (CNN, [1, 20, 20], False),
        (MLP, SHAPE, False),
        (ModelConfig(architecture="mlp", hidden=[]), [1, 20, 20], True),
        pytest.param(ModelConfig(architecture="timm:mobilenetv3_small_050"), SHAPE, False, marks=pytest.mark.slow),
    ],
)
def test_only_unfamiliar_images_lose_their_confidence(tmp_path, settings, shape, is_int8):
    path = write_model(tmp_path / "m.onnx", settings, shape)
    training, held_out, familiar = (create_familiar_images(120, seed, shape) for seed in (0, 1000, 2000))
    if is_int8:
        write_int8(path, path, training, held_out)
    images = np.concatenate([familiar, create_unfamiliar_images(40, shape)])
    before = run_plain_session(path, images)
    add_unfamiliarity_guard(path, training, held_out)
    onnx.checker.check_model(path, full_check=True)
    after = run_plain_session(path, images)

    predictor = stillhouse.load(path)
    scores = np.array([prediction.unfamiliarity for prediction in predictor.predict_pixels(images)])
    assert np.mean(scores[:120] <= 1) >= 0.93
    assert np.mean(scores[120:] > 1) >= 0.9
    np.testing.assert_array_equal(after.argmax(1), before.argmax(1))
    np.testing.assert_allclose(after[scores < 0.98], before[scores < 0.98], rtol=1e-4, atol=1e-4)
    assert compute_probabilities(after[scores > 1]).max() <= 0.5
    model = predictor.model
    np.testing.assert_allclose(model.run_unguarded_batch(model.prepare_inputs(images)), before, rtol=1e-4, atol=1e-4)
    held_out_scores = sorted(prediction.unfamiliarity for prediction in predictor.predict_pixels(held_out))
    np.testing.assert_allclose(held_out_scores, model.metadata.reference_unfamiliarity, atol=0.002)


@pytest.mark.parametrize(("class_count", "max_confidence"), [(2, 0.6), (3, 0.5), (100, 0.5)])
def test_the_confidence_limit_holds_for_logits_of_any_size(class_count, max_confidence):
    names = ["unguarded_logits", "unfamiliarity", "margin", "logits"]
    *inputs, output = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    graph = onnx.helper.make_graph([], "flattening", inputs, [output])
    add_flattening_nodes(GuardBuilder(graph), "margin", class_count)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 18)])
    logits = np.zeros((4, class_count), np.float32)
    logits[:, 1] = 1e4
    values = [logits, np.float32([[0.98], [1], [1.2], [1e6]]), logits[:, 1:2] - logits.mean(1, keepdims=True)]
    [flattened] = create_session(model.SerializeToString()).run(None, dict(zip(names, values, strict=False)))
    familiar, at_threshold, beyond, far_beyond = compute_probabilities(flattened)[:, 1]
    assert familiar == 1
    assert at_threshold == pytest.approx(max_confidence, abs=1e-4)
    assert at_threshold > beyond > far_beyond > 1 / class_count


@pytest.mark.parametrize(
    "images", [create_familiar_images(3, 0), np.zeros((30, *SHAPE), np.uint8)], ids=["few", "identical"]
)
def test_degenerate_training_images_are_familiar(tmp_path, images):
    path = write_model(tmp_path / "m.onnx")
    add_unfamiliarity_guard(path, images, images[:1])
    predictions = stillhouse.load(path).predict_pixels(np.concatenate([images, create_unfamiliar_images(1)]))
    assert all(prediction.unfamiliarity <= 1 for prediction in predictions[:-1])
    assert np.isfinite(predictions[-1].probabilities).all()


def test_the_distance_is_the_mahalanobis_distance():
    generator = np.random.default_rng(0)
    mixing = generator.normal(size=(3, 12)) * 5
    features, queries = (
        generator.normal(size=(900, 3)) @ mixing + generator.normal(size=(900, 12)),
        generator.normal(size=(50, 12)) * 5,
    )
    centered = queries - features.mean(0)
    expected = np.sqrt((centered @ np.linalg.inv(np.cov(features.T)) * centered).sum(1))
    ratios = LowRankGaussian.fit_features(features, 3, scales_channels=False).compute_distances(queries) / expected
    assert ratios.max() / ratios.min() < 1.15


def test_the_threshold_keeps_new_series_though_held_out_images_share_the_training_series():
    generator = np.random.default_rng(0)
    series = generator.normal(size=(440, 100))

    def create_activations(centers):
        features = centers + 0.2 * generator.normal(size=centers.shape)
        return Activations(features, features, generator.normal(size=(len(centers), 1)))

    training, held_out = (create_activations(series[:40].repeat(count, axis=0)) for count in (8, 4))
    model, weights = fit_outlier_score(training, held_out, 10**6)
    assert np.mean(model.compute_terms(create_activations(series[40:])) @ weights <= 1) >= 0.93
    assert np.mean(model.compute_terms(create_activations(2 * series[40:])) @ weights > 1) == 1


def test_the_tolerance_limit_covers_95_percent_in_9_samples_of_10():
    limits = np.array([compute_tolerance_limit(sample) for sample in np.random.default_rng(0).random((2000, 160))])
    assert 0.89 < np.mean(limits >= 0.95) < 0.95


def test_drift_p_values_match_scipy():
    generator = np.random.default_rng(0)
    scores, reference = generator.normal(0.8, 0.2, 70), generator.normal(0.75, 0.15, 160)
    expected = stats.mannwhitneyu(scores, reference, alternative="greater", method="asymptotic").pvalue
    assert compute_mann_whitney_p_value(scores, reference) == pytest.approx(expected)
    table = [[np.sum(sample > 1), np.sum(sample <= 1)] for sample in (scores, reference)]
    assert compute_fisher_p_value(scores, reference) == pytest.approx(stats.fisher_exact(table, "greater").pvalue)


@pytest.mark.parametrize(
    ("shift", "outlier_count", "low", "high"), [(0, 0, 0, 0.015), (0.07, 0, 0.9, 1), (-0.05, 20, 0.9, 1)]
)
def test_drift_is_detected_by_shift_or_outliers_and_rarely_otherwise(shift, outlier_count, low, high):
    samples = np.random.default_rng(0).normal(0.7, 0.1, (500, 260))
    samples[:, :100] += shift
    samples[:, :outlier_count] = 2
    assert low <= np.mean([compute_drift_p_value(row[:100], row[100:]) < 0.01 for row in samples]) <= high


@pytest.fixture
def guarded_model(working_directory):
    path = write_model(working_directory / "m.onnx")
    add_unfamiliarity_guard(path, create_familiar_images(120, 0), create_familiar_images(120, 1000))
    write_images(Path("usual"), 10, 5000)
    Path("unusual").mkdir()
    for index in range(10):
        create_mosaic(index).save(f"unusual/{index}.png")
    return path


def test_unsure_gives_the_reason(guarded_model):
    predictor = stillhouse.load(guarded_model)
    images = ["usual/red/red0.png", "unusual/0.png"]
    predictor.model.metadata.unsure_below = 0
    predictions = predictor.predict(images, unsure=True).fillna("")
    assert predictions["reason"].tolist() == ["", "unfamiliar"]
    assert predictions["label"].tolist() == [predictions["guess"][0], ""]
    predictor.model.metadata.unsure_below = 1.1
    assert predictor.predict(images, unsure=True)["reason"].tolist() == ["low_confidence", "unfamiliar"]


def test_drift_tells_batches_apart_and_ranks_the_unfamiliar_images(guarded_model):
    usual = stillhouse.drift(guarded_model, "usual")
    assert not usual.has_drifted
    assert usual.unfamiliar_share <= 0.1
    mixed = stillhouse.drift(guarded_model, ["usual", "unusual"], top=8)
    assert mixed.has_drifted
    assert mixed.unfamiliar_share == pytest.approx(0.25, abs=0.06)
    assert [Path(image.path).parent.name for image in mixed.most_unfamiliar] == ["unusual"] * 8
    [worst] = stillhouse.drift(
        guarded_model, [Image.open("usual/red/red0.png"), np.asarray(create_mosaic(0))], top=1
    ).most_unfamiliar
    assert (worst.index, worst.path) == (1, None)


def test_the_drift_command_prints_json_and_skips_unreadable_files(guarded_model):
    Path("unusual/broken.png").write_text("not pixels")
    command = [sys.executable, "-c", "from stillhouse.cli import main; main()", "drift", guarded_model, "unusual"]
    result = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    report = json.loads(result.stdout)
    assert (report["unfamiliar_share"], report["image_count"], len(report["unreadable"])) == (1, 10, 1)
    assert "broken.png" in result.stderr
    result = subprocess.run([*command, "--fail-if-drifted"], capture_output=True, text=True)
    assert result.returncode == 3
    assert result.stdout.startswith("Drift: ")


def test_drift_explains_what_it_lacks(guarded_model):
    with pytest.raises(UserError, match="no unfamiliarity score"):
        stillhouse.drift(Path(__file__).parents[1] / "stored/format3/student.onnx", "usual")
    with pytest.raises(UserError, match="is empty"):
        stillhouse.drift(guarded_model, [])
    with pytest.raises(UserError, match="not an image"):
        stillhouse.drift(guarded_model, b"not pixels")
