"""Losses between the student's and the teacher's logits.

The setting `response_loss: NAME` selects `compute_NAME_loss` in the module NAME. The imports are dynamic, so that a
module is in the code hash of only those students that use it, and editing it retrains no others.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from stillhouse.config import StudentConfig


def compute_response_loss(student: Tensor, teacher: Tensor, settings: StudentConfig) -> Tensor:
    """The loss that `settings` selects, between two models' logits of shape (image_count, class_count)."""
    if settings.standardize:
        standardize_logits = import_module(f"{__name__}.standardize").standardize_logits
        student = standardize_logits(student)
        teacher = standardize_logits(teacher)
    name = settings.response_loss
    compute_loss = getattr(import_module(f"{__name__}.{name}"), f"compute_{name}_loss")
    options = {"reverse": True} if settings.direction == "reverse" else {}
    return compute_loss(student, teacher, settings.temperature, **options)
