"""The settings of the `small_objects` stage, and of the students that continue its network."""

import math
from dataclasses import dataclass
from typing import Any

from stillhouse.config import ModelConfig
from stillhouse.models.classifier import Classifier, remove_downscaling
from stillhouse.scaffold.architectures import MOBILENET_V4
from stillhouse.scaffold.dataset_summary import DatasetSummary
from stillhouse.scaffold.effort import EFFORTS
from stillhouse.scaffold.image_sizes import get_equivalent_side, scale_size
from stillhouse.scaffold.options import InitOptions
from stillhouse.scaffold.recipes import Budget
from stillhouse.scaffold.student_selection import Candidate, estimate_megabytes, measure_latency_ms, meets_limits

# It ends at a stride of 16, where a patch sees a little more than a tile. Its size is the prepared one.
PATCH_MODEL: dict[str, Any] = {
    "architecture": MOBILENET_V4.architecture,
    "pretrained": True,
    "patch_layer": "blocks.2.2",
}
BATCH_SIZE = 16
MIN_SIDE = 160  # a smaller image is hardly larger than its tiles
SIDE = 320
MULTILABEL_SIDE = 448  # several objects in one frame tend to be smaller
MAX_MULTILABEL_IMAGES = 10_000  # for MULTILABEL_SIDE, at which they take 6 GB
SHRINK_FACTOR = 0.85  # of each side, for each attempt at a latency limit
STUDENT_SAMPLE_FRACTION = 0.25  # of the network's own. The control gets as many, since any further steps help


@dataclass(frozen=True)
class PatchRecipe:
    model: dict[str, Any]  # the fields of a ModelConfig
    batch_size: int
    steps: int
    student_steps: int | None  # None if the network may not ship


def choose_patch_side(summary: DatasetSummary) -> float:
    """The equivalent side at which images are searched for small objects by default."""
    is_larger = summary.is_multilabel and summary.image_count <= MAX_MULTILABEL_IMAGES
    return min(get_equivalent_side(summary.size), MULTILABEL_SIDE if is_larger else SIDE)


def plan_patch_recipe(
    options: InitOptions, summary: DatasetSummary, prepared_size: list[int], budget: Budget
) -> PatchRecipe | None:
    """None if the images are too small. The students continue the network only if it is allowed to ship."""
    if get_equivalent_side(prepared_size) < MIN_SIDE:
        return None
    size = None if options.student else find_largest_size(options, summary, prepared_size)
    sample_count = max(EFFORTS[options.effort].patch_sample_count, budget.control.sample_count)
    student_steps = math.ceil(STUDENT_SAMPLE_FRACTION * sample_count / budget.distilled.batch_size) if size else None
    model = PATCH_MODEL if size in (None, prepared_size) else PATCH_MODEL | {"size": size}
    return PatchRecipe(model, BATCH_SIZE, sample_count // BATCH_SIZE, student_steps)


def find_largest_size(options: InitOptions, summary: DatasetSummary, prepared_size: list[int]) -> list[int] | None:
    """The largest input, up to `prepared_size`, at which the network is within the limits of `options`."""
    if not (options.max_mb or options.max_ms):
        return prepared_size
    size = prepared_size
    while (side := get_equivalent_side(size)) >= MIN_SIDE:
        settings = PATCH_MODEL | {"size": size}
        model_config = ModelConfig.model_validate(settings | {"pretrained": False})
        model = remove_downscaling(Classifier(model_config, [summary.channel_count, *prepared_size], summary.classes))
        latency_ms = measure_latency_ms(model) if options.max_ms else 0
        if meets_limits(Candidate(settings, 1, estimate_megabytes(model), latency_ms), options):
            return size
        size = scale_size(prepared_size, SHRINK_FACTOR * side)
    return None
