"""The compute budget of each value of `--effort`."""

from dataclasses import dataclass
from typing import Literal

type EffortName = Literal["quick", "standard", "best"]


@dataclass(frozen=True)
class Effort:
    """The distilled student's budget is the largest that the three rules for the number of images give."""

    small_epochs: int  # over up to a few thousand images
    large_epochs: float  # over more
    min_sample_count: int  # for a few hundred
    thumbnail_side: int  # of the default student, in pixels, for images with few pixels
    max_candidates: int  # of students, under a limit
    patch_sample_count: int  # for the patch network on the labels, unless the control gets more
    teacher_tier: int  # an index into TEACHER_TIERS
    freezes_middle_layers: bool = False  # for the same saving, this loses less accuracy than fewer pixels do


EFFORTS: dict[EffortName, Effort] = {
    "quick": Effort(
        10,
        3,
        4_000,
        thumbnail_side=128,
        max_candidates=1,
        patch_sample_count=8_000,
        teacher_tier=0,
        freezes_middle_layers=True,
    ),
    "standard": Effort(
        18, 8.5, 12_000, thumbnail_side=224, max_candidates=2, patch_sample_count=16_000, teacher_tier=2
    ),
    "best": Effort(32, 20, 24_000, thumbnail_side=224, max_candidates=2, patch_sample_count=32_000, teacher_tier=4),
}
