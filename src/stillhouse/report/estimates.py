"""The metric that the report's intervals and verdicts use, and its estimates on the test images."""

from dataclasses import dataclass

import numpy as np

from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.confidence_intervals import (
    Difference,
    Estimate,
    estimate_accuracy,
    estimate_paired_difference,
)
from stillhouse.evaluation.multilabel_metrics import compute_chance_level
from stillhouse.evaluation.precision_intervals import estimate_mean_average_precision, estimate_precision_difference
from stillhouse.tasks import Task

PRECISION_METRIC = "test_mean_average_precision"


@dataclass(frozen=True)
class MetricEstimator:
    """Estimates `metric` from outcomes, whose first two axes are the seed and the image.

    They are logits for mean average precision, and otherwise whether each prediction is correct.
    """

    metric: str
    targets: np.ndarray  # the test labels, or the teacher's predictions if there are none
    duplicate_groups: np.ndarray | None

    @property
    def strata(self) -> np.ndarray | None:
        return self.targets if self.metric == "balanced_accuracy" else None

    def select_rows(self, rows: np.ndarray) -> MetricEstimator:
        groups = None if self.duplicate_groups is None else self.duplicate_groups[rows]
        return MetricEstimator(self.metric, self.targets[rows], groups)

    def compute_outcomes(self, logits: np.ndarray, task: Task) -> np.ndarray:
        """The outcomes of one seed's `logits`, shape (image_count, class_count)."""
        return logits if self.metric == PRECISION_METRIC else task.score_predictions(logits, self.targets)

    def estimate_metric(self, outcomes: np.ndarray) -> Estimate:
        if self.metric == PRECISION_METRIC:
            return estimate_mean_average_precision(outcomes, self.targets, self.duplicate_groups)
        return estimate_accuracy(outcomes, self.strata, self.duplicate_groups)

    def estimate_difference(self, first: np.ndarray, second: np.ndarray) -> Difference:
        if self.metric == PRECISION_METRIC:
            return estimate_precision_difference(first, second, self.targets, self.duplicate_groups)
        return estimate_paired_difference(first, second, self.strata, self.duplicate_groups)

    def compute_baseline(self) -> float:
        """`metric` for a model that ignores the image: it has random scores, or gives the commonest answer."""
        if self.metric == PRECISION_METRIC:
            return compute_chance_level(self.targets)
        counts = np.unique(self.targets, axis=0, return_counts=True)[1]
        return 1 / len(counts) if self.metric == "balanced_accuracy" else counts.max() / counts.sum()


def select_metric(data: PreparedDataset, task: Task) -> str:
    if data.get_labels("test") is None:
        return "teacher_agreement"
    if task.is_multilabel:
        return PRECISION_METRIC
    if data.is_imbalanced("labeled", "val") or ("test" not in data.split_off and data.is_imbalanced("test")):
        return "balanced_accuracy"
    return "test_accuracy"
