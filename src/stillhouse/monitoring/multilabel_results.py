"""The result of `evaluate` for a multi-label model."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from stillhouse.data.label_sets import join_label
from stillhouse.evaluation import multilabel_metrics
from stillhouse.evaluation.comparison import Comparison, compare_average_precisions, compare_outcomes, select_comparison
from stillhouse.evaluation.confidence_intervals import estimate_accuracy
from stillhouse.evaluation.precision_intervals import estimate_mean_average_precision
from stillhouse.monitoring.evaluation_results import ChangedPrediction, EvaluationSet


@dataclass(frozen=True)
class ClassScores:
    """None marks a ratio whose denominator is 0."""

    label: str
    image_count: int
    predicted_count: int
    average_precision: float | None
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class MultilabelEvaluation:
    """One model's result. The field names are the keys of `stillhouse evaluate --json`."""

    model: str
    accuracy: float  # the fraction of the images whose set of labels is exactly right
    low: float
    high: float
    mean_average_precision: float | None  # None if no image has a class
    mean_average_precision_low: float
    mean_average_precision_high: float
    macro_f1: float
    subset: str | None  # None unless the images were already split
    image_count: int
    correct_count: int
    classes: list[ClassScores]
    comparison: Comparison | None  # with the first model
    changed: list[ChangedPrediction]
    left_out: dict[str, str]  # the reason, by path


class ModelOutputs(NamedTuple):
    """Both have shape (image_count, class_count), with a column for each class of the EvaluationSet."""

    logits: np.ndarray
    predictions: np.ndarray


def align_outputs(outputs: ModelOutputs, columns: list[int], class_count: int) -> ModelOutputs:
    """Move each of a model's classes to its index in `columns`. Any other is never predicted, and ranks no image."""
    aligned = ModelOutputs(*(np.zeros((len(array), class_count), array.dtype) for array in outputs))
    aligned.logits[:, columns], aligned.predictions[:, columns] = outputs
    return aligned


def summarize_outputs(
    model_path: str, images: EvaluationSet, outputs: ModelOutputs, reference: ModelOutputs | None
) -> MultilabelEvaluation:
    """`reference` is that of the model to compare with, if there is one."""
    labels = images.labels
    is_correct = (outputs.predictions == labels).all(1)
    accuracy = estimate_accuracy(is_correct[None], None, images.duplicate_groups)
    precision = estimate_mean_average_precision(outputs.logits[None], labels, images.duplicate_groups)
    return MultilabelEvaluation(
        model=model_path,
        accuracy=float(is_correct.mean()),
        low=accuracy.low,
        high=accuracy.high,
        mean_average_precision=precision.mean if labels.any() else None,
        mean_average_precision_low=precision.low,
        mean_average_precision_high=precision.high,
        macro_f1=multilabel_metrics.compute_macro_f1(outputs.predictions, labels),
        subset=images.subset,
        image_count=len(labels),
        correct_count=int(is_correct.sum()),
        classes=score_classes(images, outputs),
        comparison=compare_outputs(images, outputs, reference) if reference else None,
        changed=list_changes(images, outputs, reference) if reference else [],
        left_out=images.left_out,
    )


def score_classes(images: EvaluationSet, outputs: ModelOutputs) -> list[ClassScores]:
    labels, predictions = images.labels, outputs.predictions
    counts = np.column_stack([labels.sum(0), predictions.sum(0)]).tolist()
    ratios = np.column_stack(
        [
            multilabel_metrics.compute_average_precisions(outputs.logits, labels),
            multilabel_metrics.compute_precisions(predictions, labels),
            multilabel_metrics.compute_recalls(predictions, labels),
        ]
    )
    cells = [[None if math.isnan(ratio) else ratio for ratio in row] for row in ratios.tolist()]  # JSON has no NaN
    return [ClassScores(name, *counts[index], *cells[index]) for index, name in enumerate(images.classes)]


def compare_outputs(images: EvaluationSet, outputs: ModelOutputs, reference: ModelOutputs) -> Comparison:
    """Compare by mean average precision.

    That ignores the thresholds. So if its interval includes zero, a significant loss of exact matches decides.
    """
    by_precision = compare_average_precisions(outputs.logits, reference.logits, images.labels, images.duplicate_groups)
    is_correct, was_correct = ((item.predictions == images.labels).all(1) for item in (outputs, reference))
    by_accuracy = compare_outcomes(is_correct, was_correct, np.zeros(len(is_correct), int), images.duplicate_groups)
    return select_comparison(by_precision, fallback=by_accuracy)


def list_changes(images: EvaluationSet, outputs: ModelOutputs, reference: ModelOutputs) -> list[ChangedPrediction]:
    changes = []
    for row in np.flatnonzero((outputs.predictions != reference.predictions).any(1)):
        label_rows = images.labels[row], reference.predictions[row], outputs.predictions[row]
        names = (join_label(compress(images.classes, label_row)) for label_row in label_rows)
        changes.append(ChangedPrediction(images.paths[row], *names))
    return changes
