"""Any number of classes for each image: labels have a 0 or 1 for each class, and each probability is a sigmoid."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from stillhouse.evaluation import multilabel_metrics
from stillhouse.evaluation.metrics import compute_binned_error
from stillhouse.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor

    from stillhouse.config import StudentConfig

DEFAULT_THRESHOLD = 0.5


class MultilabelTask(Task):
    """A class is predicted if its probability is at least its entry in `thresholds`.

    A prediction is correct only if the whole set of classes is.
    """

    name = "multilabel"
    primary_metric = "mean_average_precision"
    is_multilabel = True
    outcome_count = 2

    def __init__(self, thresholds: Sequence[float] = (DEFAULT_THRESHOLD,)) -> None:
        self.thresholds = np.array(thresholds)

    def encode_targets(self, labels: Tensor, class_count: int) -> Tensor:
        import torch

        return torch.cat([labels == 1, labels == 0], 1).float()

    def compute_class_weights(self, labels: np.ndarray, class_count: int) -> Tensor:
        from stillhouse.losses.binary_cross_entropy import compute_outcome_weights

        return compute_outcome_weights(labels)

    def compute_label_loss(
        self, logits: Tensor, targets: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
    ) -> Tensor:
        from stillhouse.losses.binary_cross_entropy import compute_binary_cross_entropy

        return compute_binary_cross_entropy(logits, targets, smoothing, class_weights)

    def compute_response_loss(self, student_logits: Tensor, teacher_logits: Tensor, settings: StudentConfig) -> Tensor:
        """Each class is a softmax over its logit and 0, and their losses are summed."""
        import torch.nn.functional as F

        from stillhouse.losses.responses import compute_response_loss

        student, teacher = (F.pad(logits.reshape(-1, 1), (0, 1)) for logits in (student_logits, teacher_logits))
        return student_logits.shape[1] * compute_response_loss(student, teacher, settings)

    def compute_soft_targets(self, logits: Tensor) -> Tensor:
        import torch

        return torch.cat([logits, -logits], 1).sigmoid()

    def normalize_targets(self, targets: Tensor) -> Tensor:
        from stillhouse.losses.binary_cross_entropy import swap_outcomes

        return targets / (targets + swap_outcomes(targets))

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return multilabel_metrics.compute_probabilities(logits)

    def decode_labels(self, logits: np.ndarray) -> np.ndarray:
        return (self.compute_probabilities(logits) >= self.thresholds).astype(np.int8)

    def compute_confidences(self, logits: np.ndarray) -> np.ndarray:
        """The product over the classes, as if they were independent."""
        return np.exp(-self.compute_log_losses(logits, self.decode_labels(logits)))

    def list_class_indices(self, prediction: np.ndarray) -> list[int]:
        return np.flatnonzero(prediction).tolist()

    def compute_log_odds(self, logits: np.ndarray, class_index: int) -> np.ndarray:
        return logits[:, class_index]

    def compute_label_agreement(self, logits: np.ndarray, reference_logits: np.ndarray) -> float:
        """The micro-averaged F1. Exact match would be too strict for many classes, and too lenient for rare ones."""
        first, second = self.decode_labels(logits), self.decode_labels(reference_logits)
        label_count = first.sum() + second.sum()
        return float(2 * (first & second).sum() / label_count) if label_count else 1.0

    def compute_kl_per_label(self, logits: np.ndarray, reference_logits: np.ndarray) -> float:
        expected_label_count = float(self.compute_probabilities(reference_logits).sum(-1).mean())
        return self.compute_kl_divergence(logits, reference_logits) / max(1, expected_label_count)

    def score_predictions(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (self.decode_labels(logits) == labels).all(-1)

    def compute_log_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return multilabel_metrics.compute_log_losses(logits, labels).sum(-1)

    def compute_kl_divergence(self, logits: np.ndarray, reference_logits: np.ndarray) -> float:
        probabilities = self.compute_probabilities(reference_logits)
        entropies = self.compute_log_losses(reference_logits, probabilities)
        return float((self.compute_log_losses(logits, probabilities) - entropies).mean())

    def compute_score(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return multilabel_metrics.compute_mean_average_precision(logits, labels)

    def compute_metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {
            "mean_average_precision": self.compute_score(logits, labels),
            "accuracy": float(self.score_predictions(logits, labels).mean()),
            "macro_f1": multilabel_metrics.compute_macro_f1(self.decode_labels(logits), labels),
            "log_loss": float(self.compute_log_losses(logits, labels).mean()),
            "calibration_error": compute_binned_error(self.compute_probabilities(logits).ravel(), labels.ravel()),
        }

    def is_at_chance(self, logits: np.ndarray, labels: np.ndarray) -> bool:
        return multilabel_metrics.is_at_chance(logits, labels)
