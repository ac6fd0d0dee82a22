"""A task that is registered from outside the package controls training, validation and the stored metrics."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit

from stillhouse.config import ComputeConfig, DatasetConfig, LossConfig, ModelConfig, StudentConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.distillation import StudentObjective, StudentTrainer
from stillhouse.errors import UserError
from stillhouse.models.classifier import Classifier
from stillhouse.tasks import TASKS, get_task
from stillhouse.tasks.multiclass import MulticlassTask
from stillhouse.training.results import save_results
from stillhouse.training.trainer import CURVE_POINT_COUNT, Trainer, TrainingResult

CPU = ComputeConfig(device="cpu", precision="fp32")
MLP = ModelConfig(architecture="mlp", hidden=[16])
CLASSES = ["a", "b", "c"]
STEP_COUNT = 100


class OneVsRestTask(MulticlassTask):
    """An independent sigmoid for each class. It counts the calls that training makes."""

    name = "one_vs_rest"

    def __init__(self):
        self.call_counts = Counter()

    def encode_targets(self, labels, class_count):
        self.call_counts["encode_targets"] += 1
        return (labels[:, None] == torch.arange(class_count)).float()

    def compute_label_loss(self, logits, targets, smoothing=0.0, class_weights=None):
        self.call_counts["compute_label_loss"] += 1
        return F.binary_cross_entropy_with_logits(logits, targets, class_weights)

    def compute_response_loss(self, student_logits, teacher_logits, settings):
        return F.binary_cross_entropy_with_logits(student_logits, self.compute_soft_targets(teacher_logits))

    def compute_soft_targets(self, logits):
        return logits.sigmoid()

    def compute_probabilities(self, logits):
        return expit(logits.astype(np.float64))

    def decode_labels(self, logits):
        return logits.argmax(-1)

    def compute_confidences(self, logits):
        return self.compute_probabilities(logits).max(-1)

    def score_predictions(self, logits, labels):
        """Every sigmoid must be on the correct side of 0.5, which a softmax loss does not enforce."""
        self.call_counts["score_predictions"] += 1
        return ((logits > 0) == np.eye(logits.shape[1], dtype=bool)[labels]).all(1)

    def compute_metrics(self, logits, labels):
        is_correct = self.score_predictions(logits, labels)
        probabilities = self.compute_probabilities(logits)
        is_positive = np.eye(logits.shape[1], dtype=bool)[labels]
        return {
            "accuracy": float(is_correct.mean()),
            "balanced_accuracy": float(np.mean([is_correct[labels == label].mean() for label in np.unique(labels)])),
            "log_loss": float(-np.log(np.where(is_positive, probabilities, 1 - probabilities)).mean()),
            "calibration_error": float(abs(self.compute_confidences(logits).mean() - is_correct.mean())),
        }


@pytest.fixture
def task(monkeypatch):
    task = OneVsRestTask()
    monkeypatch.setitem(TASKS, task.name, task)
    return task


@pytest.fixture
def separable_data(tmp_path):
    """Noise images in which the row with the index of the label is bright."""
    data = PreparedDataset(tmp_path / "prepared")
    rng = np.random.default_rng(0)
    labels = np.arange(60) % len(CLASSES)
    for subset in ("labeled", "val", "test", "held_out"):
        images = rng.integers(0, 100, (len(labels), 1, 8, 8), np.uint8)
        images[np.arange(len(labels)), 0, labels] = 255
        data.write_subset(subset, images, labels)
    data.write_classes(CLASSES)
    return data


def test_an_unknown_task_error_lists_the_registered_tasks(task):
    with pytest.raises(UserError, match=r"task='ranking' must be one of: multiclass.*one_vs_rest"):
        get_task("ranking")


def test_a_student_trains_and_is_scored_with_the_task_of_its_dataset(task, separable_data, tmp_path):
    block = {"subsets": ["labeled"], "loss": {"labels": 1}, "steps": STEP_COUNT, "learning_rate": 0.03}
    blocks = {"prepare": {"source": "shapes"}, "teacher": {"model": MLP}, "student": MLP, "control": block}
    dataset = DatasetConfig.model_validate({"task": task.name, **blocks})
    trainer = StudentTrainer(separable_data, tmp_path, dataset, "control", CPU)

    result = trainer.train_student(dataset.students["control"], seed=0)

    assert result.model.task is task
    assert task.call_counts == {
        "encode_targets": STEP_COUNT,
        "compute_label_loss": STEP_COUNT,
        "score_predictions": CURVE_POINT_COUNT,
    }
    assert result.history[-1]["val_accuracy"] > 0.95
    metrics = save_results(trainer, [result], tmp_path, {})
    expected = task.compute_metrics(result.logits["test"], separable_data.get_labels("test"))
    assert metrics["test_accuracy"] > 0.95
    assert metrics["log_loss"] == round(expected["log_loss"], 8)


def test_the_response_loss_is_that_of_the_task(task):
    student = Classifier(MLP, [1, 8, 8], CLASSES, task=task)
    settings = StudentConfig(subsets=["unlabeled"], loss=LossConfig(responses=1), steps=1)
    batch = {"images": torch.rand(4, 1, 8, 8), "logits": torch.randn(4, 3)}
    expected = F.binary_cross_entropy_with_logits(student(batch["images"]), batch["logits"].sigmoid())
    assert torch.equal(StudentObjective(student, settings, task=task)(batch)["loss"], expected)


def test_stored_metrics_have_a_fixed_key_order_and_omit_seen_subsets(separable_data, tmp_path):
    model = Classifier(MLP, separable_data.shape, CLASSES)
    logits = Trainer(separable_data, CPU).evaluate(model)
    trainer = Trainer(separable_data, CPU, teacher_logits=logits)
    runs = [TrainingResult(model, logits)]
    val_keys = ["val_accuracy", "val_balanced_accuracy"]
    other_keys = [
        *("test_accuracy", "balanced_accuracy", "log_loss", "calibration_error"),
        *("val_agreement", "teacher_agreement", "kl_to_teacher", "parameters", "images_seen", "at_chance"),
    ]
    assert list(save_results(trainer, runs, tmp_path, {})) == val_keys + other_keys
    assert list(save_results(trainer, runs, tmp_path, {}, seen_before=["val"])) == other_keys
