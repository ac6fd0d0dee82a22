import math

import numpy as np
import pytest

from stillhouse.evaluation import metrics
from stillhouse.evaluation.confidence_intervals import estimate_accuracy
from stillhouse.evaluation.logits import compute_subset_metrics
from stillhouse.tasks import DEFAULT_TASK


def test_metrics_match_hand_calculation():
    logits, labels = np.log([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]]), np.array([0, 1, 1, 1])
    assert metrics.compute_accuracy(logits, labels) == 0.75
    assert metrics.compute_log_losses(logits, labels).mean() == pytest.approx(-math.log(0.9 * 0.1 * 0.7 * 0.7) / 4)
    assert metrics.compute_calibration_error(logits, labels) == pytest.approx((0.4 + 0.3) / 2)
    assert metrics.compute_kl_to_teacher(logits[:1], np.zeros((1, 2))) == pytest.approx(
        math.log(0.5 / 0.9 * 0.5 / 0.1) / 2
    )


def create_logits(predictions, class_count):
    """Logits whose argmax is `predictions`, and which vary between images as a real model's do."""
    logits = np.eye(class_count)[predictions]
    logits[:, 0] += np.linspace(0, 0.1, len(predictions))
    return logits


def create_labels(*counts):
    return np.repeat(np.arange(len(counts)), counts)


def test_balanced_metrics_match_hand_calculation():
    labels, predictions = np.array([0, 0, 0, 0, 2, 2]), np.array([0, 0, 0, 1, 2, 0])
    np.testing.assert_array_equal(metrics.compute_recalls(predictions, labels, 4), [0.75, np.nan, 0.5, np.nan])
    logits = {"val": create_logits(np.zeros(6, int), 4), "test": create_logits(predictions, 4)}
    summary = compute_subset_metrics(logits, {"val": labels, "test": labels}, None, DEFAULT_TASK)
    assert (summary["val_balanced_accuracy"], summary["balanced_accuracy"]) == (0.5, 0.625)
    assert estimate_accuracy((predictions == labels)[None], labels).mean == pytest.approx(0.625)


def test_imbalance_requires_a_ratio_above_two():
    assert not any(
        metrics.is_imbalanced(create_labels(*counts)) for counts in [(60, 40), (20, 10), (5, 0, 5), (7,), (0,)]
    )
    assert all(metrics.is_imbalanced(create_labels(*counts)) for counts in [(21, 10), (99, 1), (50, 50, 10)])


def compute_flagged_fraction(counts, recall):
    rng = np.random.default_rng(0)
    labels = create_labels(*counts)
    class_count = len(counts)
    flagged = []
    for _ in range(200):
        wrong_labels = (labels + rng.integers(1, class_count, len(labels))) % class_count
        predictions = np.where(
            rng.random(len(labels)) < np.broadcast_to(recall, class_count)[labels], labels, wrong_labels
        )
        flagged.append(metrics.is_at_chance(create_logits(predictions, class_count), labels))
    return np.mean(flagged)


@pytest.mark.parametrize(
    ("counts", "recall"),
    [([6] * 6, 0.09), ([500] * 6, 0.09), ([990, 10], [1, 0]), ([10] * 6, 1 / 6), ([100] * 2, 0.5), ([2] * 100, 0.01)],
)
def test_uninformative_models_are_at_chance(counts, recall):
    assert compute_flagged_fraction(counts, recall) >= 0.97


@pytest.mark.parametrize(
    ("counts", "recall"),
    [
        ([99, 1], 1),
        ([99, 1], [0.99, 0.8]),
        ([990, 10], [0.99, 0.7]),
        ([1] * 6, 1),
        ([3, 3], 0.8),
        ([4, 3, 3], 0.6),
        ([2] * 100, 0.2),
        ([8, 0], 0.9),
    ],
)
def test_accurate_models_are_never_at_chance(counts, recall):
    assert compute_flagged_fraction(counts, recall) == 0


def test_a_constant_output_is_at_chance_however_rare_the_other_class():
    assert metrics.is_at_chance(np.tile([1.0, 0], (100, 1)), create_labels(99, 1))
