"""The interface of a task. Importing it loads no torch, so that inference can use it."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from stillhouse.evaluation.metrics import compute_log_odds

if TYPE_CHECKING:
    from torch import Tensor

    from stillhouse.config import StudentConfig


class Task(ABC):
    """What labels and logits mean: targets, losses, probabilities, decoding and metrics.

    Logits and probabilities have shape (image_count, class_count). Labels have one row for each image.

    Targets have `outcome_count` columns for each class. The label loss is linear in them, so they can be mixed and
    weighted, and a row of zeros has no loss.
    """

    name: str
    primary_metric = "accuracy"  # the key in `compute_metrics` that `compute_score` computes
    is_multilabel = False  # whether labels have a column for each class, instead of being class indices
    outcome_count = 1

    # Training.

    @abstractmethod
    def encode_targets(self, labels: Tensor, class_count: int) -> Tensor:
        """Float targets for `labels`. An image with NO_LABEL gets zeros."""

    @abstractmethod
    def compute_class_weights(self, labels: np.ndarray, class_count: int) -> Tensor:
        """A weight for each column of the targets, which balances `labels`."""

    @abstractmethod
    def compute_label_loss(
        self, logits: Tensor, targets: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
    ) -> Tensor:
        """The mean loss against `targets`, with label `smoothing` and the weights of `compute_class_weights`."""

    @abstractmethod
    def compute_response_loss(self, student_logits: Tensor, teacher_logits: Tensor, settings: StudentConfig) -> Tensor:
        """The mean distillation loss between two models' logits."""

    @abstractmethod
    def compute_soft_targets(self, logits: Tensor) -> Tensor:
        """The predicted probabilities as targets, for self-training."""

    @abstractmethod
    def normalize_targets(self, targets: Tensor) -> Tensor:
        """Rescale non-negative `targets` to probabilities."""

    # Prediction.

    @abstractmethod
    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities as float64."""

    @abstractmethod
    def decode_labels(self, logits: np.ndarray) -> np.ndarray:
        """The predictions, in the form that labels have."""

    @abstractmethod
    def compute_confidences(self, logits: np.ndarray) -> np.ndarray:
        """The probability that each image's prediction is correct, shape (image_count,)."""

    def list_class_indices(self, prediction: np.ndarray) -> list[int]:
        """The classes in one image's label or prediction."""
        return [int(prediction)]

    def compute_log_odds(self, logits: np.ndarray, class_index: int) -> np.ndarray:
        """log(p / (1 - p)) for the probability p of one class, shape (image_count,)."""
        return compute_log_odds(logits, class_index)

    # Comparing a quantised model with its original.

    def compute_label_agreement(self, logits: np.ndarray, reference_logits: np.ndarray) -> float:
        """The fraction of the two models' predicted labels that both predict."""
        return float(self.score_predictions(logits, self.decode_labels(reference_logits)).mean())

    def compute_kl_per_label(self, logits: np.ndarray, reference_logits: np.ndarray) -> float:
        """`compute_kl_divergence`, on a scale that does not grow with the number of labels on an image."""
        return self.compute_kl_divergence(logits, reference_logits)

    # Evaluation.

    @abstractmethod
    def score_predictions(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Whether each image's prediction is correct, shape (image_count,)."""

    @abstractmethod
    def compute_log_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The negative log-likelihood of each image's label, shape (image_count,)."""

    @abstractmethod
    def compute_kl_divergence(self, logits: np.ndarray, reference_logits: np.ndarray) -> float:
        """The mean KL(reference ‖ model) at temperature 1, in nats."""

    @abstractmethod
    def compute_metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """At least `primary_metric`, `accuracy`, `log_loss` and `calibration_error`."""

    @abstractmethod
    def is_at_chance(self, logits: np.ndarray, labels: np.ndarray) -> bool:
        """Whether there is evidence that the model is useless. A sample that is too small to tell gives False."""

    def compute_score(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """The `primary_metric`, from 0 to 1."""
        return float(self.score_predictions(logits, labels).mean())
