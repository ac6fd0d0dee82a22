"""The label loss of multiclass classification, and class weights for it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
) -> Tensor:
    """The mean over rows of the cross-entropy.

    Args:
        logits: Shape (image_count, class_count).
        targets: Probabilities of the same shape. A row of zeros, for an unlabelled image, contributes zero.
        smoothing: The fraction of each row's total that is spread uniformly over the classes.
        class_weights: Shape (class_count,).
    """
    if class_weights is not None:
        targets = targets * class_weights
    if smoothing:
        targets = targets.lerp(targets.mean(1, keepdim=True), smoothing)
    return F.cross_entropy(logits, targets)


def compute_class_weights(labels: np.ndarray, class_count: int) -> Tensor:
    """Inverse-frequency weights of shape (class_count,), normalised so that their mean over `labels` is 1."""
    counts = np.bincount(labels, minlength=class_count)
    return torch.tensor(len(labels) / (np.count_nonzero(counts) * counts.clip(1)), dtype=torch.float32)
