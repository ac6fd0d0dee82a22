"""Sun and others, "Logit Standardization in Knowledge Distillation", 2024."""

from torch import Tensor


def standardize_logits(logits: Tensor) -> Tensor:
    """The z-scores within each row, so that a student need not match the scale of the teacher's logits."""
    return (logits - logits.mean(1, keepdim=True)) / (logits.std(1, keepdim=True) + 1e-7)
