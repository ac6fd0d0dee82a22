"""Romero and others, "FitNets: Hints for Thin Deep Nets", 2015."""

import torch.nn.functional as F
from torch import Tensor


def compute_fitnet_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean squared error."""
    return F.mse_loss(student.float(), teacher.float())
