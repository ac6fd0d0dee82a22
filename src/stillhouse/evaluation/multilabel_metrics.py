"""Metrics for several labels on each image. This module imports only NumPy, since tasks and inference depend on it.

Logits have shape (image_count, class_count), and so do labels and predictions, which hold 0 or 1.
"""

import numpy as np

from stillhouse.evaluation.metrics import MIN_USEFUL_SKILL, Z_SCORE_99


def compute_probabilities(logits: np.ndarray) -> np.ndarray:
    """The sigmoid, as float64."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def compute_log_losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The binary cross-entropy of each image and class, against labels or probabilities."""
    logits = logits.astype(np.float64)
    return np.logaddexp(0, logits) - targets * logits


def compute_average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """The mean, over one class's positive images, of the precision at each one's score. NaN if there are none."""
    positive_scores = np.sort(scores[is_positive])
    if not len(positive_scores):
        return np.nan
    true_positives = len(positive_scores) - np.searchsorted(positive_scores, positive_scores)
    predicted_positives = len(scores) - np.searchsorted(np.sort(scores), positive_scores)
    return float(np.mean(true_positives / predicted_positives))


def compute_average_precisions(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each class's average precision, shape (class_count,), or NaN for a class that no image has."""
    return np.array(list(map(compute_average_precision, logits.T, labels.T > 0, strict=True)))


def compute_mean_average_precision(logits: np.ndarray, labels: np.ndarray) -> float:
    """Over the classes that some image has, or 0 if there are none."""
    return average_present_classes(compute_average_precisions(logits, labels), labels)


def compute_chance_level(labels: np.ndarray) -> float:
    """The expected mean average precision of random scores. In a small sample it exceeds the classes' prevalence."""
    image_count = len(labels)
    other_positive_fractions = (labels.sum(0) - 1) / max(image_count - 1, 1)
    mean_reciprocal_rank = np.mean(1 / np.arange(1, image_count + 1))
    precisions = other_positive_fractions + (1 - other_positive_fractions) * mean_reciprocal_rank
    return average_present_classes(precisions, labels)


def compute_recalls(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each class's recall, shape (class_count,), or NaN for a class that no image has."""
    with np.errstate(invalid="ignore"):
        return np.logical_and(predictions, labels).sum(0) / labels.sum(0)


def compute_precisions(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each class's precision, shape (class_count,), or NaN for a class that is never predicted."""
    return compute_recalls(labels, predictions)


def compute_macro_f1(predictions: np.ndarray, labels: np.ndarray) -> float:
    """The mean F1 of the classes that some image has."""
    true_positives = np.logical_and(predictions, labels).sum(0)
    f1_scores = 2 * true_positives / np.maximum(predictions.sum(0) + labels.sum(0), 1)
    return average_present_classes(f1_scores, labels)


def average_present_classes(values: np.ndarray, labels: np.ndarray) -> float:
    is_present = labels.any(0)
    return float(values[is_present].mean()) if is_present.any() else 0.0


def find_varied_classes(labels: np.ndarray) -> np.ndarray:
    """Whether some images have each class and others lack it, shape (class_count,)."""
    return labels.any(0) & ~labels.all(0)


def compute_roc_area(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """The probability that a positive image scores above a negative one. A tie counts half."""
    negative_scores = np.sort(scores[~is_positive])
    ranks = [np.searchsorted(negative_scores, scores[is_positive], side) for side in ("left", "right")]
    return float(np.mean(ranks) / len(negative_scores))


def is_at_chance(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the mean ROC area is significantly below MIN_USEFUL_SKILL, and not significantly above chance level.

    Unlike average precision, it has the same chance level for every class and sample size.
    """
    is_varied = find_varied_classes(labels)
    if not is_varied.any():
        return False
    if (logits == logits[0]).all():  # a constant output needs no significance test
        return True
    is_positive = labels[:, is_varied] > 0
    skill = 2 * np.mean(list(map(compute_roc_area, logits.T[is_varied], is_positive.T, strict=True))) - 1
    # Of the Mann-Whitney statistic, for random scores.
    variances = (len(labels) + 1) / (3 * is_positive.sum(0) * (~is_positive).sum(0))
    margin = Z_SCORE_99 * np.sqrt(variances.sum()) / len(variances)
    return bool(skill <= margin and skill + margin < MIN_USEFUL_SKILL)
