"""Find out from the teacher whether random crops keep what the labels are about.

A student learns a whole image's label and teacher outputs from its crops. A small object is missing from many of them.
"""

import numpy as np
import torch
from torch import Generator, Tensor

from stillhouse.tasks import Task
from stillhouse.teacher.scoring import TeacherModel, run_teacher
from stillhouse.training.augmentation import resample_images

CROP_AREA = 0.5
MIN_RETENTION = 0.6


def measure_label_retention(teacher: TeacherModel, images: Tensor, task: Task, generator: Generator) -> float:
    """How much of the teacher's evidence for its predictions on uint8 `images` is left in a crop of each.

    It is 1 if all is left, and 0 if a crop says no more about its image than any other image's crop does.
    """
    side = CROP_AREA**0.5
    centers = (2 * torch.rand(len(images), 2, 1, generator=generator, device=images.device) - 1) * (1 - side)
    transforms = torch.cat([side * torch.eye(2, device=images.device).repeat(len(images), 1, 1), centers], 2)
    crops = resample_images(images, transforms, images.shape[2:], "bilinear")
    crops = crops if images.is_floating_point() else crops.round().to(images.dtype)

    whole, cropped = (
        task.compute_probabilities(run_teacher(teacher, views)["logits"].cpu().numpy()) for views in (images, crops)
    )
    whole, cropped = whole - whole.mean(0), cropped - cropped.mean(0)
    return float((whole * cropped).sum() / max(np.square(whole).sum(), 1e-12))
