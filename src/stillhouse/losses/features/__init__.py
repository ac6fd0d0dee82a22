"""Losses between the student's and the teacher's features, after both are projected into one space.

The setting `feature_loss: NAME` selects `compute_NAME_loss` in the module NAME. The import is dynamic, so that a
module is in the code hash of only those students that use it, and editing it retrains no others.
"""

from importlib import import_module

from torch import Tensor


def compute_feature_loss(student: Tensor, teacher: Tensor, name: str) -> Tensor:
    """The loss `name` between two projections of shape (image_count, projection_width)."""
    compute_loss = getattr(import_module(f"{__name__}.{name}"), f"compute_{name}_loss")
    return compute_loss(student, teacher)
