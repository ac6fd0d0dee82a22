"""One class for each image: labels are class indices, and probabilities are a softmax."""

from typing import TYPE_CHECKING

import numpy as np

from stillhouse.evaluation import metrics
from stillhouse.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor

    from stillhouse.config import StudentConfig


class MulticlassTask(Task):
    name = "multiclass"

    def encode_targets(self, labels: Tensor, class_count: int) -> Tensor:
        import torch

        return (labels[:, None] == torch.arange(class_count, device=labels.device)).float()

    def compute_class_weights(self, labels: np.ndarray, class_count: int) -> Tensor:
        from stillhouse.losses.cross_entropy import compute_class_weights

        return compute_class_weights(labels, class_count)

    def compute_label_loss(
        self, logits: Tensor, targets: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
    ) -> Tensor:
        from stillhouse.losses.cross_entropy import compute_cross_entropy

        return compute_cross_entropy(logits, targets, smoothing, class_weights)

    def compute_response_loss(self, student_logits: Tensor, teacher_logits: Tensor, settings: StudentConfig) -> Tensor:
        from stillhouse.losses.responses import compute_response_loss

        return compute_response_loss(student_logits, teacher_logits, settings)

    def compute_soft_targets(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def normalize_targets(self, targets: Tensor) -> Tensor:
        return targets / targets.sum(1, keepdim=True)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return metrics.compute_probabilities(logits)

    def decode_labels(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(-1)

    def compute_confidences(self, logits: np.ndarray) -> np.ndarray:
        return self.compute_probabilities(logits).max(-1)

    def score_predictions(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.decode_labels(logits) == labels

    def compute_log_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return metrics.compute_log_losses(logits, labels)

    def compute_kl_divergence(self, logits: np.ndarray, reference_logits: np.ndarray) -> float:
        return metrics.compute_kl_to_teacher(logits, reference_logits)

    def compute_metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {
            "accuracy": metrics.compute_accuracy(logits, labels),
            "balanced_accuracy": metrics.compute_balanced_accuracy(logits, labels),
            "log_loss": float(self.compute_log_losses(logits, labels).mean()),
            "calibration_error": metrics.compute_calibration_error(logits, labels),
        }

    def is_at_chance(self, logits: np.ndarray, labels: np.ndarray) -> bool:
        return metrics.is_at_chance(logits, labels)
