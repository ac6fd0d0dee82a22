"""The frozen backbones that compete to be the default teacher, for an effort, a data set and a machine."""

from dataclasses import dataclass, replace
from typing import Self

from stillhouse.scaffold.dataset_summary import DatasetSummary
from stillhouse.scaffold.effort import Effort
from stillhouse.scaffold.image_sizes import round_to_stride
from stillhouse.scaffold.recipes import MAX_SMALL_DATASET_IMAGES, MachineProfile

DEFAULT_STUDENT_SIDE = 224
MAX_SIDE_FACTOR = 2  # a transformer's cost grows faster than its pixels


@dataclass(frozen=True)
class BackboneSpec:
    architecture: str
    patch_size: int
    parameter_count: float
    is_square: bool = False  # it was trained on whole images that were resized to squares

    def get_size(self, image_size: list[int], side: int) -> list[int]:
        return [side, side] if self.is_square else round_to_stride(image_size, side, self.patch_size)

    def estimate_gigaflops(self, side: int) -> float:
        return 2e-9 * self.parameter_count * (side / self.patch_size) ** 2


DINO_SMALL = BackboneSpec("timm:vit_small_patch14_dinov2.lvd142m", 14, 21e6)
DINO_BASE = BackboneSpec("timm:vit_base_patch14_dinov2.lvd142m", 14, 85e6)
VIT_SMALL = BackboneSpec("timm:vit_small_patch16_224.augreg_in21k_ft_in1k", 16, 21e6)
SIGLIP = BackboneSpec("hf:google/siglip-base-patch16-224", 16, 85e6, is_square=True)


@dataclass(frozen=True)
class TeacherTier:
    sides: dict[BackboneSpec, int]
    max_test_images: int | None
    selection_image_count: int = 0  # 0 joins all the backbones
    max_gigaflops: float | None = None

    def scale_to_student(self, student_side: int) -> Self:
        """The tier for students of `student_side` pixels. A square backbone has one size, and the others follow."""
        factor = min(max(student_side / DEFAULT_STUDENT_SIDE, 1 / MAX_SIDE_FACTOR), MAX_SIDE_FACTOR)
        sides = {spec: side if spec.is_square else round(factor * side) for spec, side in self.sides.items()}
        return replace(
            self, sides=sides, max_gigaflops=self.max_gigaflops and round(max(factor, 1) ** 2 * self.max_gigaflops)
        )

    @property
    def total_gigaflops(self) -> float:
        """Of all the backbones, for one image."""
        return sum(backbone.estimate_gigaflops(side) for backbone, side in self.sides.items())

    @property
    def winner_gigaflops(self) -> float:
        """An upper bound, which is usually reached: larger backbones tend to win."""
        costs = sorted(backbone.estimate_gigaflops(side) for backbone, side in self.sides.items())
        return self.max_gigaflops or sum(costs[-2:])


# Cheapest first. SigLIP loses most of its lead below 224 pixels, so a tier has it at that size or not at all.
TEACHER_TIERS = (
    TeacherTier({DINO_SMALL: 140, VIT_SMALL: 128}, 150),
    TeacherTier({DINO_SMALL: 168, VIT_SMALL: 176, DINO_BASE: 112}, 400, 300, max_gigaflops=17),
    TeacherTier({DINO_SMALL: 168, VIT_SMALL: 176, DINO_BASE: 168, SIGLIP: 224}, 200, 240, max_gigaflops=36),
    TeacherTier({DINO_SMALL: 168, VIT_SMALL: 176, DINO_BASE: 168, SIGLIP: 224}, 1000, 600, max_gigaflops=42),
    TeacherTier({DINO_SMALL: 224, VIT_SMALL: 224, DINO_BASE: 224, SIGLIP: 224}, None, 1000),
)


def choose_teacher_tier(summary: DatasetSummary, effort: Effort, machine: MachineProfile) -> TeacherTier:
    """The effort's tier: one lower if the data set is large for this machine, and two higher on a GPU."""
    is_large = summary.image_count > MAX_SMALL_DATASET_IMAGES * max(machine.teacher_speed, 1)
    index = effort.teacher_tier - is_large + 2 * machine.has_gpu
    return TEACHER_TIERS[min(max(index, 0), len(TEACHER_TIERS) - 1)]
