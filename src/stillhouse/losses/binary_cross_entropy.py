"""The label loss of multi-label classification, and class weights for it.

Targets have shape (image_count, 2 * class_count): the weight of each class's presence, and then that of its absence.
So an image with no class differs from an unlabelled one, whose row is zero.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def compute_binary_cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
) -> Tensor:
    """The sum over the classes, averaged over the rows. Arguments are as for `compute_cross_entropy`."""
    if class_weights is not None:
        targets = targets * class_weights
    if smoothing:  # divided among the classes, or it would outweigh a rare class's positives
        targets = targets.lerp(swap_outcomes(targets), smoothing / max(logits.shape[1], 2))
    return -(targets * F.logsigmoid(torch.cat([logits, -logits], 1))).sum() / len(logits)


def swap_outcomes(targets: Tensor) -> Tensor:
    """Exchange each class's columns for presence and absence."""
    return targets.roll(targets.shape[1] // 2, 1)


def compute_outcome_weights(labels: np.ndarray) -> Tensor:
    """Weights of shape (2 * class_count,), which give each class's positive and negative images equal totals."""
    positive_counts = labels.sum(0)
    counts = np.concatenate([positive_counts, len(labels) - positive_counts])
    return torch.tensor(len(labels) / (2 * counts.clip(1)), dtype=torch.float32)
