"""Decide whether one model is significantly worse than another on the same images."""

from dataclasses import dataclass

import numpy as np

from stillhouse.evaluation.confidence_intervals import CONFIDENCE_LEVEL, estimate_paired_difference
from stillhouse.evaluation.metrics import is_imbalanced
from stillhouse.evaluation.precision_intervals import estimate_precision_difference


@dataclass(frozen=True)
class Comparison:
    """A model's score minus that of a reference model, with its confidence interval."""

    measure: str  # `accuracy`, `balanced_accuracy` or `mean_average_precision`
    difference: float
    low: float
    high: float
    verdict: str  # `better`, `worse` or `not distinguishable`

    def format_difference(self) -> str:
        difference, low, high = (f"{100 * value:+.1f}" for value in (self.difference, self.low, self.high))
        measure = self.measure.replace("_", " ")
        return f"{difference} points of {measure}; {CONFIDENCE_LEVEL:.0%} interval {low} to {high}"


def compare_outcomes(
    is_correct: np.ndarray, reference_is_correct: np.ndarray, labels: np.ndarray, duplicate_groups: np.ndarray
) -> Comparison:
    """Compare by balanced accuracy if `labels` are imbalanced, and otherwise by accuracy. Arrays are (image_count,).

    One class of a few images can widen the balanced interval enough to hide any loss. So if that interval includes
    zero, a significant loss of plain accuracy decides.
    """

    def compare_by_measure(measure: str, strata: np.ndarray | None) -> Comparison:
        result = estimate_paired_difference(is_correct[None], reference_is_correct[None], strata, duplicate_groups)
        return Comparison(measure, result.mean, result.low, result.high, result.verdict)

    plain = compare_by_measure("accuracy", None)
    if not is_imbalanced(labels):
        return plain
    return select_comparison(compare_by_measure("balanced_accuracy", labels), fallback=plain)


def select_comparison(primary: Comparison, fallback: Comparison) -> Comparison:
    """`primary`, unless its interval includes zero and `fallback` shows a significant loss."""
    return fallback if primary.low <= 0 <= primary.high and fallback.verdict == "worse" else primary


def compare_average_precisions(
    logits: np.ndarray, reference_logits: np.ndarray, labels: np.ndarray, duplicate_groups: np.ndarray
) -> Comparison:
    """Compare by mean average precision. The logits and `labels` have shape (image_count, class_count)."""
    result = estimate_precision_difference(logits[None], reference_logits[None], labels, duplicate_groups)
    return Comparison("mean_average_precision", result.mean, result.low, result.high, result.verdict)
