"""Platt scaling of sigmoid logits: one temperature, and an offset for each class.

Training with balanced weights inflates a rare class's logits, which a temperature alone cannot undo.
"""

from dataclasses import dataclass

import numpy as np

from stillhouse.evaluation.logits import subsample_rows
from stillhouse.evaluation.multilabel_metrics import compute_log_losses, compute_probabilities

# Standard deviations of normal priors. They decide where a class has few positive images, or is separated perfectly.
LOG_SCALE_DEVIATION = 0.5
SHARED_OFFSET_DEVIATION = 2.0
CLASS_OFFSET_DEVIATION = 1.0  # around the shared offset
MAX_LOG_SCALE = 3.0


@dataclass(frozen=True)
class PlattScaling:
    temperature: float
    offsets: np.ndarray  # (class_count,)

    def transform_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits / self.temperature + self.offsets


def fit_platt_scaling(logits: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None = None) -> PlattScaling:
    """The maximum a posteriori scaling of `logits`, shape (image_count, class_count).

    Args:
        targets: Labels or probabilities, in the shape of `logits`.
        sample_weight: Shape (image_count,). One labelled image has weight 1.
    """
    from scipy.optimize import minimize

    weights = np.ones(len(logits)) if sample_weight is None else sample_weight
    class_count = logits.shape[1]
    deviations = np.array([LOG_SCALE_DEVIATION, SHARED_OFFSET_DEVIATION, *[CLASS_OFFSET_DEVIATION] * class_count])

    def create_scaling(parameters: np.ndarray) -> PlattScaling:
        return PlattScaling(float(np.exp(-parameters[0])), parameters[1] + parameters[2:])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaling = create_scaling(parameters)
        scaled_logits = scaling.transform_logits(logits.astype(np.float64))
        loss = weights @ compute_log_losses(scaled_logits, targets).sum(1)
        residuals = compute_probabilities(scaled_logits) - targets
        offset_gradient = weights @ residuals
        scale_gradient = weights @ (residuals * logits).sum(1) / scaling.temperature
        gradient = np.array([scale_gradient, offset_gradient.sum(), *offset_gradient])
        return loss + np.square(parameters / deviations).sum() / 2, gradient + parameters / deviations**2

    bounds = [(-MAX_LOG_SCALE, MAX_LOG_SCALE), *[(None, None)] * (1 + class_count)]
    result = minimize(compute_loss_and_gradient, np.zeros(len(deviations)), method="L-BFGS-B", jac=True, bounds=bounds)
    return create_scaling(result.x)


def fit_label_scaling(logits: np.ndarray, labels: np.ndarray) -> PlattScaling:
    """`fit_platt_scaling` against `labels`, on a sample if there are very many."""
    class_count = logits.shape[1]
    return fit_platt_scaling(subsample_rows(logits, class_count), subsample_rows(labels, class_count))
