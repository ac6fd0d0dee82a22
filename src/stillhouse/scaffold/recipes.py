"""The students' training recipes. They are rules on the data and the effort, so no machine trains for more steps."""

import math
import os
from dataclasses import dataclass, replace
from typing import Self

import torch

from stillhouse.scaffold.dataset_summary import DatasetSummary
from stillhouse.scaffold.effort import Effort
from stillhouse.scaffold.image_sizes import is_thumbnail
from stillhouse.training.device import has_bf16

GPU_SPEED = 20
MAX_TINY_DATASET_IMAGES = 1000
MAX_SMALL_DATASET_IMAGES = 6000
MAX_SMALL_EPOCH_IMAGES = 3200
MAX_LARGE_EPOCH_IMAGES = 14_000  # beyond this, the samples grow more slowly than the images
MAX_EPOCHS = 60
MIN_EPOCHS = 2
MIN_CONTROL_EPOCHS = 15
HELD_OUT_MARGIN = 1.1  # the distilled student makes more epochs than planned, since images are held out
BATCH_SIZE = 32  # with short schedules, more steps beat larger batches


@dataclass(frozen=True)
class MachineProfile:
    """Speeds relative to two cores with bf16."""

    student_speed: float
    teacher_speed: float
    has_gpu: bool = False

    @classmethod
    def detect_current(cls) -> Self:
        if torch.cuda.is_available():
            return cls(GPU_SPEED, 3 * GPU_SPEED, has_gpu=True)
        core_count = min(os.process_cpu_count() or 1, 16)
        speed = (core_count / 2) ** 0.75  # small networks scale sublinearly with the cores
        return cls(speed, speed if has_bf16(torch.device("cpu")) else speed / 2)


@dataclass(frozen=True)
class Recipe:
    """The training settings of one student."""

    steps: int
    batch_size: int
    learning_rate: float  # for MobileNetV3
    head_rate_multiplier: int
    weight_decay: float
    dropout: float
    crop_area: float
    rotation_probability: float
    freezes_batch_norm: bool

    @property
    def sample_count(self) -> int:
        """The number of training samples over all steps."""
        return self.steps * self.batch_size


@dataclass(frozen=True)
class Budget:
    control: Recipe
    distilled: Recipe


def plan_budget(summary: DatasetSummary, effort: Effort, cost: float) -> Budget:
    """Choose the students' recipes.

    `cost` is the candidates' training cost relative to the default student's. Costlier ones get fewer samples, though
    still more time.
    """
    image_count = summary.count_images("labeled", "unlabeled")
    labeled_count = summary.count_images("labeled") or image_count  # labels may be added later
    sample_count = max(count_samples(image_count, effort) / max(cost, 1) ** 0.5, MIN_EPOCHS * image_count)
    # The control makes at least as many epochs over the labelled images as the distilled student makes over all.
    control_epochs = max(sample_count / image_count, MIN_CONTROL_EPOCHS) * HELD_OUT_MARGIN
    control_sample_count = min(control_epochs * labeled_count, sample_count)
    return Budget(
        control=create_recipe(control_sample_count, labeled_count, summary),
        distilled=create_recipe(sample_count, image_count, summary),
    )


def count_samples(image_count: int, effort: Effort) -> float:
    """A small data set is overfitted by a long schedule, and a large one gains from every step."""
    large_epoch_size = min(image_count, MAX_LARGE_EPOCH_IMAGES + (image_count - MAX_LARGE_EPOCH_IMAGES) / 4)
    return max(
        min(effort.min_sample_count, MAX_EPOCHS * image_count),
        effort.small_epochs * min(image_count, MAX_SMALL_EPOCH_IMAGES),
        effort.large_epochs * large_epoch_size,
    )


def create_recipe(sample_count: float, image_count: int, summary: DatasetSummary) -> Recipe:
    """The recipe for a student that draws `sample_count` samples from `image_count` images, labelled or not."""
    has_thumbnails = is_thumbnail(summary.size)
    needs_large_crops = has_thumbnails or summary.is_multilabel  # a small crop loses some of several objects
    batch_size = min(BATCH_SIZE, max(2, image_count // 4))
    recipe = Recipe(
        steps=max(1, math.ceil(sample_count / batch_size)),
        batch_size=batch_size,
        learning_rate=5e-4,
        head_rate_multiplier=5,
        weight_decay=0.3,
        dropout=0.1,
        crop_area=0.7 if needs_large_crops else 0.25,
        rotation_probability=0.0 if has_thumbnails else 0.3,
        freezes_batch_norm=False,
    )
    # The pretrained statistics preserve more of the pretrained features, which cannot be learned from few images.
    if image_count <= MAX_TINY_DATASET_IMAGES:
        return replace(
            recipe, learning_rate=2e-4, head_rate_multiplier=10, weight_decay=0.05, dropout=0.0, freezes_batch_norm=True
        )
    if image_count <= MAX_SMALL_DATASET_IMAGES:
        return replace(recipe, learning_rate=3.5e-4, freezes_batch_norm=True)
    return recipe
