"""DIST: Huang and others, "Knowledge Distillation from A Stronger Teacher", 2022."""

import torch.nn.functional as F
from torch import Tensor


def compute_dist_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T² · (2 − the mean Pearson correlation of the probabilities within rows − that within columns)."""
    student_probabilities = (student / temperature).softmax(1)
    teacher_probabilities = (teacher / temperature).softmax(1)
    inter_class = compute_mean_correlation(student_probabilities, teacher_probabilities, dim=1)
    intra_class = compute_mean_correlation(student_probabilities, teacher_probabilities, dim=0)
    return temperature**2 * (2 - inter_class - intra_class)


def compute_mean_correlation(first: Tensor, second: Tensor, dim: int) -> Tensor:
    return F.cosine_similarity(
        first - first.mean(dim, keepdim=True), second - second.mean(dim, keepdim=True), dim
    ).mean()
