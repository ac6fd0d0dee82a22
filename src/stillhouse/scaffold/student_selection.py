"""Choose the students' architectures and input sizes: the default, the user's, or the largest within the limits."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from stillhouse.config import ModelConfig
from stillhouse.errors import UserError
from stillhouse.export.latency_estimation import measure_latencies
from stillhouse.models.classifier import Classifier, remove_downscaling
from stillhouse.models.introspection import count_operations
from stillhouse.scaffold.architectures import ARCHITECTURES, MOBILENET_V3, ArchitectureSpec, find_architecture
from stillhouse.scaffold.effort import EFFORTS
from stillhouse.scaffold.image_sizes import get_equivalent_side, is_thumbnail, round_to_stride, scale_size
from stillhouse.scaffold.options import InitOptions

MIN_RUNNER_UP_FRACTION = 0.85  # of the best candidate's `equivalent_side`
SCRATCH_CNN = {"channels": [24, 64, 64, 128, 128], "pool_after": [1, 2, 4], "global_pool": True}

# The work of MobileNetV3-Small for one image of this side defines a cost of 1.
REFERENCE_SIDE = 160
DEFAULT_ACTIVATION_COUNT = 720_000
DEFAULT_MULTIPLICATION_COUNT = 28e6

SIDES = (224, 192, 176, 160, 144, 128, 112, 96, 64)
STRIDE = 32
CNN_SIDES = (48, 32, 24, 16)
CNN_STRIDE = 8
MIN_TRAIN_SIDE = 128  # smaller training crops cost accuracy
TRAIN_STRIDE = 16
LARGE_CROP_TRAIN_FRACTION = 0.86
MAX_SQUARE_ASPECT_RATIO = 1.4  # up to this, a pretrained network is more accurate on images resized to squares
CENTER_CROP_FRACTION = 0.88  # training crops show objects larger than whole images do

INT8_SIZE_FRACTION = 0.4  # of the float file's bytes, with the most sensitive layers left in float
LATENCY_MARGIN = 0.9  # export times the file again, and must still find it within the limit


@dataclass(frozen=True)
class Candidate:
    """A student model, with estimates of what it costs."""

    settings: dict[str, Any]  # the fields of a ModelConfig, as they are written to params.yaml
    cost: float  # of training on one image, relative to the default architecture
    megabytes: float = 0.0  # estimated, in int8
    latency_ms: float = 0.0  # of its faster file; 0 if it was not measured
    has_large_crops: bool = False  # in training, as thumbnails and multi-label images have

    @property
    def architecture(self) -> str:
        return self.settings["architecture"]

    @property
    def is_pretrained(self) -> bool:
        return self.settings.get("pretrained", False)

    @property
    def spec(self) -> ArchitectureSpec | None:
        return find_architecture(self.architecture)

    @property
    def side(self) -> float:
        return get_equivalent_side(self.settings["size"])

    @property
    def equivalent_side(self) -> float:
        """The side at which MobileNetV3-Small is expected to be as accurate."""
        return self.side * self.spec.side_factor if self.spec else 0

    @property
    def uncropped_side(self) -> float:
        """The equivalent side of the image that its input is the centre crop of."""
        return self.side / self.settings.get("centre", 1)

    @property
    def train_scale(self) -> float:
        """Smaller crops train faster, and show objects as large as whole images do."""
        if not self.spec:
            return 1
        fraction = LARGE_CROP_TRAIN_FRACTION if self.has_large_crops else self.spec.train_fraction
        train_side = max(MIN_TRAIN_SIDE, TRAIN_STRIDE * round(fraction * self.side / TRAIN_STRIDE))
        return round(min(1, train_side / self.side), 3)

    @property
    def training_cost(self) -> float:
        return self.cost * self.train_scale**2

    @property
    def name(self) -> str:
        """The architecture without its provider and weights tag, for use in a stage name."""
        model_name = self.architecture.rpartition(":")[2].partition(".")[0]
        return re.sub(r"[^a-z0-9]+", "_", model_name.lower())


def choose_candidates(options: InitOptions, shape: list[int], classes: list[str]) -> list[Candidate]:
    """The student models for prepared images of `shape`, [channels, height, width], within the limits of `options`."""
    requested = list(dict.fromkeys(map(add_default_provider, options.student)))
    if not (options.max_mb or options.max_ms):
        return [
            measure_candidate(architecture, list_input_sides(architecture, options, shape)[0], shape, classes, options)
            for architecture in requested or [MOBILENET_V3.architecture]
        ]

    architectures = requested or [spec.architecture for spec in ARCHITECTURES]
    candidates = [find_largest_candidate(architecture, options, shape, classes) for architecture in architectures]
    if not requested:
        candidates = select_best_candidates(candidates, options) or [
            find_largest_candidate("cnn", options, shape, classes)
        ]
    for candidate in candidates:
        if not meets_limits(candidate, options):
            raise create_limit_error(candidate, options)
    return candidates


def select_best_candidates(candidates: list[Candidate], options: InitOptions) -> list[Candidate]:
    """The most promising of the `candidates` within the limits. Another is trained too only if it comes close."""
    accepted = [candidate for candidate in candidates if meets_limits(candidate, options)]
    ranked = sorted(accepted, key=lambda candidate: -candidate.equivalent_side)[
        : EFFORTS[options.effort].max_candidates
    ]
    return [
        candidate
        for candidate in ranked
        if candidate.equivalent_side >= MIN_RUNNER_UP_FRACTION * ranked[0].equivalent_side
    ]


def add_default_provider(architecture: str) -> str:
    return architecture if ":" in architecture or architecture == "cnn" else f"timm:{architecture}"


def create_limit_error(candidate: Candidate, options: InitOptions) -> UserError:
    latency = f", and {candidate.latency_ms:.2g} ms here at its smallest size" if candidate.latency_ms else ""
    return UserError(
        f"{candidate.architecture} does not fit the limits (max_mb={options.max_mb}, max_ms={options.max_ms}): "
        f"it takes about {candidate.megabytes:.2g} MB in int8{latency}. "
        f"Raise --max-ms or --max-mb, or name a smaller --student{' or --size' if options.size else ''}."
    )


def find_largest_candidate(architecture: str, options: InitOptions, shape: list[int], classes: list[str]) -> Candidate:
    """`architecture` at the largest input size within the latency limit, or at the smallest if none is."""
    sides = list_input_sides(architecture, options, shape)
    while True:
        side = sides.pop(0)
        candidate = measure_candidate(architecture, side, shape, classes, options)
        if not sides or meets_latency_limit(candidate.latency_ms, options):
            return candidate
        # Each measurement costs an export. Latency falls no faster than the area, which rules sizes out.
        while len(sides) > 1 and not meets_latency_limit(candidate.latency_ms * (sides[0] / side) ** 2, options):
            sides.pop(0)


def list_input_sides(architecture: str, options: InitOptions, shape: list[int]) -> list[int]:
    """Largest first. Without `options.size` or a latency limit, the effort sets the maximum for thumbnails."""
    if options.size:
        return [options.size]
    if architecture == "cnn":
        return list(CNN_SIDES)
    if options.max_ms or not is_thumbnail(shape[1:]):
        return list(SIDES)
    return [side for side in SIDES if side <= EFFORTS[options.effort].thumbnail_side]


def meets_limits(candidate: Candidate, options: InitOptions) -> bool:
    return candidate.megabytes <= (options.max_mb or math.inf) and meets_latency_limit(candidate.latency_ms, options)


def meets_latency_limit(latency_ms: float, options: InitOptions) -> bool:
    return latency_ms <= LATENCY_MARGIN * (options.max_ms or math.inf)


def measure_candidate(
    architecture: str, side: int, shape: list[int], classes: list[str], options: InitOptions
) -> Candidate:
    """Measure the model as export would write it. No measurement depends on the weights, so none are downloaded."""
    settings = build_model_settings(architecture, shape, side, options)
    if architecture.partition(":")[0] not in ("timm", "torchvision", "cnn"):  # its module is not in the project yet
        if options.max_mb or options.max_ms:
            raise UserError(
                f"--student {architecture} cannot be measured yet. Omit --max-mb and --max-ms, and set the limits "
                "under `export` later."
            )
        return Candidate(settings, cost=1)

    model_config = ModelConfig.model_validate(settings | {"pretrained": False})
    model = remove_downscaling(Classifier(model_config, shape, classes))
    candidate = Candidate(
        settings,
        estimate_cost(model),
        estimate_megabytes(model),
        has_large_crops=is_thumbnail(shape[1:]) or options.multi_label,
    )
    if options.max_ms and meets_limits(candidate, options):
        return replace(candidate, latency_ms=measure_latency_ms(model))
    return candidate


def build_model_settings(architecture: str, shape: list[int], side: int, options: InitOptions) -> dict[str, Any]:
    """The ModelConfig fields for prepared images of `shape`, with an input area of about `side`²."""
    channel_count, *prepared_size = shape
    prepared_side = get_equivalent_side(prepared_size)
    settings: dict[str, Any] = {"architecture": architecture}
    if architecture == "cnn":
        size = round_to_stride(prepared_size, options.size or min(side, max(prepared_side, CNN_SIDES[-1])), CNN_STRIDE)
        return settings | SCRATCH_CNN | {"size": size, "mean": [0.5] * channel_count, "std": [0.25] * channel_count}

    is_nearly_square = max(prepared_size) <= MAX_SQUARE_ASPECT_RATIO * min(prepared_size)
    size = [side, side] if is_nearly_square else round_to_stride(prepared_size, side, STRIDE)
    if options.size:
        size = scale_size(prepared_size, side)
    is_pretrained = architecture.startswith("timm:")
    if is_pretrained:
        settings["pretrained"] = True
    settings["size"] = size
    # With small objects or several labels, what a label is about may lie at the border.
    if is_pretrained and not (is_thumbnail(prepared_size) or options.size or options.multi_label):
        settings["centre"] = CENTER_CROP_FRACTION
    return settings


def estimate_megabytes(model: Classifier) -> float:
    """Of its int8 file."""
    return INT8_SIZE_FRACTION * 4 * model.parameter_count / 1e6


def estimate_cost(model: Classifier) -> float:
    """Mobile networks are memory-bound. Others are compute-bound, at about ten times the arithmetic throughput."""
    activation_count, multiplication_count = count_operations(model)
    return max(activation_count / DEFAULT_ACTIVATION_COUNT, multiplication_count / DEFAULT_MULTIPLICATION_COUNT / 10)


def measure_latency_ms(model: Classifier) -> float:
    """Of the faster of the float and the int8 file."""
    latencies = measure_latencies(model)
    return min(latencies.float_ms, latencies.integer_ms or math.inf)
