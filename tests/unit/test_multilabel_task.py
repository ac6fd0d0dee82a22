"""The multi-label task: its metrics against scikit-learn's, and its losses against torch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit
from sklearn import metrics as sklearn_metrics

from stillhouse.config import LossConfig, StudentConfig
from stillhouse.data.prepared import NO_LABEL
from stillhouse.data.sampling import assign_strata
from stillhouse.evaluation.multilabel_metrics import compute_roc_area
from stillhouse.tasks.multilabel import MultilabelTask

TASK = MultilabelTask()


def create_predictions(seed, image_count=60, class_count=4, skill=1.5):
    """Logits with ties, and labels in which every class occurs."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((image_count, class_count)) < rng.uniform(0.05, 0.6, class_count)).astype(np.int8)
    labels[:2] = [[0], [1]]
    return (skill * (2 * labels - 1) + 2 * rng.normal(size=labels.shape)).round(1).astype(np.float32), labels


@pytest.mark.parametrize("seed", range(20))
def test_metrics_equal_those_of_scikit_learn(seed):
    logits, labels = create_predictions(seed)
    thresholds = [0.21, 0.41, 0.51, 0.81]
    predictions = expit(logits) >= thresholds
    log_losses = map(sklearn_metrics.log_loss, labels.T, expit(logits.T.astype(float)), strict=True)

    metrics = MultilabelTask(thresholds).compute_metrics(logits, labels)

    assert metrics["mean_average_precision"] == pytest.approx(sklearn_metrics.average_precision_score(labels, logits))
    assert metrics["macro_f1"] == pytest.approx(sklearn_metrics.f1_score(labels, predictions, average="macro"))
    assert metrics["accuracy"] == pytest.approx(sklearn_metrics.accuracy_score(labels, predictions))
    assert metrics["log_loss"] == pytest.approx(sum(log_losses))
    expected_area = sklearn_metrics.roc_auc_score(labels[:, 0], logits[:, 0])
    assert compute_roc_area(logits[:, 0], labels[:, 0] > 0) == pytest.approx(expected_area)


def test_a_class_that_no_image_has_is_left_out_of_the_means():
    logits, labels = create_predictions(0)
    labels[:, 0] = 0
    metrics, expected = TASK.compute_metrics(logits, labels), TASK.compute_metrics(logits[:, 1:], labels[:, 1:])
    assert all(metrics[name] == expected[name] for name in ("mean_average_precision", "macro_f1"))


def test_an_image_with_no_class_has_a_loss_and_an_unlabelled_one_has_none():
    logits, labels = map(torch.tensor, create_predictions(0))
    expected = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").sum(1)
    assert not labels[0].any()
    labels[30:] = NO_LABEL
    loss = TASK.compute_label_loss(logits, TASK.encode_targets(labels, 4))
    assert float(loss) == pytest.approx(float(expected[:30].sum() / len(labels)))


def test_balancing_makes_even_odds_the_best_constant_prediction():
    _, labels = create_predictions(0)
    bias = torch.zeros(4, requires_grad=True)
    targets, weights = TASK.encode_targets(torch.tensor(labels), 4), TASK.compute_class_weights(labels, 4)
    TASK.compute_label_loss(bias.expand(len(labels), 4), targets, class_weights=weights).backward()
    assert bias.grad.abs().max() < 1e-6


def test_the_response_loss_is_the_sum_of_each_class_kl_divergence():
    student, teacher = (torch.tensor(create_predictions(seed)[0]) for seed in (0, 1))
    settings = StudentConfig(subsets=["unlabeled"], loss=LossConfig(responses=1), steps=1, temperature=1)
    distributions = [torch.distributions.Bernoulli(logits=logits) for logits in (teacher, student)]
    expected = float(torch.distributions.kl_divergence(*distributions).sum(1).mean())
    assert float(TASK.compute_response_loss(student, teacher, settings)) == pytest.approx(expected, rel=1e-4)
    assert TASK.compute_kl_divergence(student.numpy(), teacher.numpy()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("skill", "image_count", "expected"), [(0, 400, True), (0.7, 400, False), (0.7, 8, False)])
def test_chance_level_is_reported_only_with_evidence(skill, image_count, expected):
    flags = [TASK.is_at_chance(*create_predictions(seed, image_count, skill=skill)) for seed in range(20)]
    assert flags.count(expected) >= 19


def test_an_image_is_stratified_by_its_rarest_class():
    labels = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 0]], np.int8)
    assert assign_strata(labels).tolist() == [0, 1, 2, 3]
