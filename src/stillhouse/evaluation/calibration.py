"""Calibrate a student's probabilities, and fit its thresholds: for selective prediction, and for each class.

Logits and targets have shape (image_count, class_count). `sample_weight` has shape (image_count,).
"""

from dataclasses import dataclass

import numpy as np

from stillhouse.evaluation.logits import Logits, subsample_rows
from stillhouse.evaluation.metrics import compute_soft_log_loss
from stillhouse.evaluation.model_selection import compute_teacher_weight, evaluate_logits, is_teacher_surpassed
from stillhouse.evaluation.platt_scaling import fit_label_scaling, fit_platt_scaling
from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.tasks.multilabel import MultilabelTask

TEMPERATURES = np.geomspace(1 / 4, 4, 65)
# The selective error rate over the overall one. The goal is 1/2; a few dozen images need this margin to reach it.
TARGET_ERROR_RATIO = 1 / 4
MIN_COVERAGE = 1 / 4
SELF_TRAINING_TEMPERATURE = 1.3  # undoes the sharpening of a self-trained teacher
MIN_CLASS_THRESHOLD = 0.3  # a lower one adds so many false positives that few images are exactly right
SHARED_F1_WEIGHT = 5  # in positive images
THRESHOLD_ITERATION_COUNT = 5


@dataclass(frozen=True)
class Calibration:
    temperature: float  # divides the logits
    unsure_below: float  # the confidence threshold, after calibration
    # With several labels, for each class:
    offsets: list[float] | None = None  # added to the divided logits
    thresholds: list[float] | None = None  # the probability from which it is predicted

    def transform_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits / self.temperature + np.array(self.offsets or 0, logits.dtype)


def fit_calibration(
    student: Logits, teacher: Logits, val_labels: np.ndarray | None, self_trained: bool, task: Task = DEFAULT_TASK
) -> Calibration:
    """Fit the calibration of `student` on the `val` and `held_out` subsets.

    Args:
        teacher: Its probabilities are soft targets, which supplement `val_labels`.
        self_trained: Whether self-training has made the teacher overconfident.
    """
    if self_trained:
        # On labelled validation images the teacher's logits are out-of-fold, and precede self-training.
        sharpened_subsets = ["val", "held_out"] if val_labels is None else ["held_out"]
        teacher = teacher | {subset: teacher[subset] / SELF_TRAINING_TEMPERATURE for subset in sharpened_subsets}
    if task.is_multilabel:
        return fit_multilabel_calibration(student, teacher, val_labels, task)
    logits, targets, sample_weight = collect_calibration_data(student, teacher, val_labels, task)
    temperature = fit_temperature(logits, targets, sample_weight)

    scaled_logits = logits / temperature
    error_probabilities = 1 - targets[np.arange(len(targets)), task.decode_labels(scaled_logits)]
    threshold = fit_confidence_threshold(task.compute_confidences(scaled_logits), error_probabilities, sample_weight)
    return Calibration(temperature, threshold)


def fit_multilabel_calibration(
    student: Logits, teacher: Logits, val_labels: np.ndarray | None, task: Task
) -> Calibration:
    if val_labels is not None:  # the teacher's probabilities become targets, and have a bias for each class too
        teacher_scaling = fit_label_scaling(teacher["val"], val_labels)
        teacher = {subset: teacher_scaling.transform_logits(teacher[subset]) for subset in ("val", "held_out")}
    logits, targets, sample_weight = collect_calibration_data(student, teacher, val_labels, task)
    scaling = fit_platt_scaling(logits, targets, sample_weight)
    scaled_logits = scaling.transform_logits(logits)
    thresholds = fit_class_thresholds(task.compute_probabilities(scaled_logits), targets, sample_weight)

    calibrated_task = MultilabelTask(thresholds)
    match_probabilities = np.where(calibrated_task.decode_labels(scaled_logits), targets, 1 - targets).prod(1)
    confidences = calibrated_task.compute_confidences(scaled_logits)
    unsure_below = fit_confidence_threshold(confidences, 1 - match_probabilities, sample_weight)
    return Calibration(scaling.temperature, unsure_below, scaling.offsets.round(4).tolist(), thresholds)


def fit_class_thresholds(probabilities: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray) -> list[float]:
    """The thresholds that maximise each class's F1, but none below MIN_CLASS_THRESHOLD.

    For calibrated `probabilities` that is half the F1 that it achieves (Lipton et al., 2014), which varies far less
    between samples than the best threshold of a sample does. A rare class's F1 is shrunk towards that of all classes.
    """
    thresholds = np.full(probabilities.shape[1], 0.5)
    for _ in range(THRESHOLD_ITERATION_COUNT):
        predictions = probabilities >= thresholds
        true_positives = sample_weight @ (predictions * targets)
        label_counts = sample_weight @ (predictions + targets) / 2  # the mean of the predicted and the true count
        shared_f1 = true_positives.sum() / label_counts.sum() if label_counts.any() else 1.0
        f1_scores = (true_positives + SHARED_F1_WEIGHT * shared_f1) / (label_counts + SHARED_F1_WEIGHT)
        thresholds = np.maximum(f1_scores / 2, MIN_CLASS_THRESHOLD)
    return thresholds.round(4).tolist()


def collect_calibration_data(
    student: Logits, teacher: Logits, val_labels: np.ndarray | None, task: Task = DEFAULT_TASK
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The student's logits on images that it was not trained on, their target probabilities, and `sample_weight`.

    Thirty labels are too few alone, so the teacher's probabilities are added, weighted as in model selection.
    """
    parts = []
    uses_teacher = True
    if val_labels is not None:
        score = evaluate_logits([student["val"]], val_labels, balanced=False, task=task)
        uses_teacher = not is_teacher_surpassed(teacher["val"], [score], val_labels, balanced=False, task=task)
        class_count = student["val"].shape[1]
        labels = subsample_rows(val_labels, class_count)
        label_targets = labels if task.is_multilabel else labels[:, None] == np.arange(class_count)
        parts.append((subsample_rows(student["val"], class_count), label_targets, np.ones(len(labels))))
    if uses_teacher:
        student_logits = np.concatenate([student["val"], student["held_out"]])
        teacher_logits = np.concatenate([teacher["val"], teacher["held_out"]])
        class_count = student_logits.shape[1]
        soft_targets = task.compute_probabilities(subsample_rows(teacher_logits, class_count))
        row_count = len(soft_targets)
        row_weights = np.full(row_count, compute_teacher_weight(row_count) / row_count)
        parts.append((subsample_rows(student_logits, class_count), soft_targets, row_weights))
    logits, targets, sample_weight = map(np.concatenate, zip(*parts, strict=True))
    return logits, targets.astype(float), sample_weight


def fit_temperature(logits: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None = None) -> float:
    """Temperature scaling: the one of TEMPERATURES that minimises the log loss of `logits` against `targets`."""

    def compute_loss(temperature: float) -> float:
        return compute_soft_log_loss(logits / temperature, targets, sample_weight)

    return float(min(TEMPERATURES, key=compute_loss))


def fit_confidence_threshold(
    confidences: np.ndarray, error_probabilities: np.ndarray, sample_weight: np.ndarray
) -> float:
    """The lowest threshold that meets TARGET_ERROR_RATIO, but never one with less than MIN_COVERAGE."""
    order = np.argsort(-confidences, kind="stable")
    # A few observed errors give a noisy risk-coverage curve, so average them with the calibrated model's estimate.
    smoothed_errors = (error_probabilities + 1 - confidences) / 2
    cumulative_weights = np.cumsum(sample_weight[order])
    error_rates = np.cumsum((sample_weight * smoothed_errors)[order]) / cumulative_weights
    min_index = np.searchsorted(cumulative_weights, MIN_COVERAGE * cumulative_weights[-1])
    last_index = np.flatnonzero(error_rates <= TARGET_ERROR_RATIO * error_rates[-1]).max(initial=min_index)
    return float(np.floor(confidences[order[last_index]] * 1e4) / 1e4)  # `predict` prints four decimals


def compute_error_rates(
    logits: np.ndarray,
    labels: np.ndarray,
    unsure_below: float | None,
    task: Task = DEFAULT_TASK,
    is_unfamiliar: np.ndarray | bool = False,
) -> dict[str, float]:
    """The overall error rate, and the coverage and selective error rate of `predict --unsure`."""
    is_error = ~task.score_predictions(logits, labels)
    is_accepted = (task.compute_confidences(logits) >= (unsure_below or 0)) & np.logical_not(is_unfamiliar)
    return {
        "error_rate": float(is_error.mean()),
        "answered_share": float(is_accepted.mean()),
        "answered_error_rate": float(is_error[is_accepted].sum() / max(is_accepted.sum(), 1)),
    }
