"""Render params.yaml for a user's images, with settings chosen from their statistics and this machine's speed."""

import json
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from pydantic import ValidationError

from stillhouse.config import CONTROL_STUDENT_NAME, ImagesConfig, ModelConfig
from stillhouse.config.sources import DEFAULT_SPLIT_FRACTION
from stillhouse.data.class_names import format_class_counts
from stillhouse.data.discovery import ClassLevel, choose_class_level, list_subsets
from stillhouse.data.label_delimiters import NO_DELIMITER
from stillhouse.errors import UserError
from stillhouse.layout import ProjectLayout, get_project_layout
from stillhouse.scaffold.architectures import MOBILENET_V3
from stillhouse.scaffold.backbones import SIGLIP, TeacherTier, choose_teacher_tier
from stillhouse.scaffold.dataset_summary import DatasetSummary, summarize_dataset
from stillhouse.scaffold.effort import EFFORTS
from stillhouse.scaffold.image_sizes import MAX_UPSCALING, get_equivalent_side, round_to_stride, scale_size
from stillhouse.scaffold.options import InitOptions
from stillhouse.scaffold.patch_recipe import choose_patch_side, plan_patch_recipe
from stillhouse.scaffold.recipes import MachineProfile, count_samples, plan_budget
from stillhouse.scaffold.relocation import format_portable_path
from stillhouse.scaffold.run_time import estimate_run_seconds
from stillhouse.scaffold.student_selection import MIN_TRAIN_SIDE, STRIDE, Candidate, choose_candidates
from stillhouse.scaffold.task_detection import detect_multilabel
from stillhouse.scaffold.teacher_selection import (
    PretrainedTeacher,
    configure_pretrained_teacher,
    get_zero_shot_model,
    inspect_teacher,
)

logger = logging.getLogger(__name__)

DISTILLED_STUDENT_NAME = "distill_hybrid"  # the name of the first distilled student
MIN_PREPARED_SIDE = 16
MAX_PREPARED_SIDE = 192  # unless a teacher or a student needs more
FINE_TUNED_SAMPLE_FRACTION = 0.5  # of the samples that a student would get on the labelled images
PATH_OPTIONS = ("labeled", "unlabeled", "val", "test", "image_folder")
PREPARE_OPTIONS = {
    "path_column",
    "label_column",
    "label_delimiter",
    "split_column",
    "class_level",
    "bit_depth",
    "classes",
}
MAX_LABELED_SPLIT_COUNT = 2000  # enough to measure accuracy to about one percentage point
MAX_UNLABELED_SPLIT_COUNT = 150  # these images only measure agreement with the teacher, and are lost to training
HELD_OUT_FRACTION = 0.05
MIN_HELD_OUT_COUNT = 10
MAX_HELD_OUT_COUNT = 200


class StudentPair(NamedTuple):
    """The names of the two students that are trained with one candidate model."""

    control_name: str
    distilled_name: str
    candidate: Candidate


def render_params(options: InitOptions, layout: ProjectLayout) -> tuple[str, list[str]]:
    """The text of params.yaml for the project at `layout`, and messages for the user about the chosen settings."""
    zero_shot_model = get_zero_shot_model(options)
    teacher = configure_pretrained_teacher(options) if options.teacher and not zero_shot_model else None
    prepare = options.model_dump(include={*PATH_OPTIONS, *PREPARE_OPTIONS})
    if teacher and not (options.classes or options.labeled):
        prepare["classes"] = teacher.pretrained_config.classes
    images_config = build_images_config(prepare)
    evidence = None if options.multi_label else detect_multilabel(images_config)
    if evidence:
        logger.info(f"This is multi-label data: {evidence}. params.yaml gets `task: multilabel`.")
    is_multilabel = options.multi_label or bool(evidence)
    if options.labeled and not options.class_level:
        prepare["class_level"] = detect_class_level(images_config, is_multilabel)
        images_config = build_images_config(prepare)
    summary = summarize_dataset(images_config, Path(), is_multilabel)
    if summary.label_delimiter != NO_DELIMITER:  # written once, so that further labels cannot change the inference
        prepare["label_delimiter"] = summary.label_delimiter
    if not options.bit_depth and summary.bit_depth < 16:
        prepare["bit_depth"] = summary.bit_depth

    options = options.model_copy(update={"multi_label": is_multilabel})
    searches_small_objects = not (teacher or zero_shot_model)
    source_side = get_equivalent_side(summary.size)
    size = scale_size(summary.size, options.size or min(max(source_side, MIN_PREPARED_SIDE), MAX_PREPARED_SIDE))
    if teacher:
        size = get_teacher_size(teacher, options) or size  # images are prepared exactly as in its training
        teacher = inspect_teacher(teacher, [summary.channel_count, *size], summary.classes, is_multilabel)
    candidates = choose_candidates(options, [summary.channel_count, *size], summary.classes)
    if not (teacher or options.size):  # the models' inputs may be larger than MAX_PREPARED_SIDE
        sides = [min(source_side, candidate.uncropped_side) for candidate in candidates]
        sides.append(choose_patch_side(summary) if searches_small_objects else 0)
        size = scale_size(summary.size, max(get_equivalent_side(size), *sides))

    machine = MachineProfile.detect_current()
    effort = EFFORTS[options.effort]
    tier = choose_teacher_tier(summary, effort, machine)
    if zero_shot_model:
        tier = TeacherTier({SIGLIP: 224}, tier.max_test_images)
    elif teacher:
        tier = replace(tier, selection_image_count=0)
    elif options.size:
        tier = tier.scale_to_student(options.size)
    budget = plan_budget(summary, effort, sum(candidate.training_cost for candidate in candidates))
    fine_tuned_sample_count = FINE_TUNED_SAMPLE_FRACTION * count_samples(summary.count_images("labeled"), effort)
    text = load_template().render(
        options=options,
        prepare=prepare | {name: format_optional_path(prepare[name], layout) for name in PATH_OPTIONS},
        weights=format_optional_path(options.weights, layout),
        architecture=format_architecture(options.teacher or zero_shot_model, layout),
        pretrained_teacher=teacher,
        is_zero_shot=bool(zero_shot_model),
        summary=summary,
        size=size,
        split_fractions=choose_split_fractions(summary),
        effort=effort,
        tier=tier,
        fine_tuned_model=build_fine_tuned_model([summary.channel_count, *size]),
        fine_tuned_epochs=math.ceil(fine_tuned_sample_count / max(summary.count_images("labeled"), 1)),
        student_pairs=name_students(candidates),
        budget=budget,
        patch_recipe=plan_patch_recipe(options, summary, size, budget) if searches_small_objects else None,
    )

    messages = describe_dataset(summary)
    if teacher:
        messages += teacher.messages
    if zero_shot_model:
        messages.append(f"Teacher: {zero_shot_model}, from the class names. Describe them better under `descriptions`.")
    messages += map(describe_candidate, candidates)
    if options.size and options.size > MAX_UPSCALING * source_side:
        logger.warning(f"--size {options.size} enlarges images of about {summary.size}, which adds time and no detail.")
    minutes = max(1, round(estimate_run_seconds(summary, machine, effort, tier, budget, candidates) / 60))
    messages.append(f"The first run should take about {minutes} min on this machine, after downloads.")
    return text, messages


def get_teacher_size(teacher: PretrainedTeacher, options: InitOptions) -> list[int] | None:
    """The input size of a user's teacher, which limits the students' too."""
    size = teacher.pretrained_config.size
    if size and options.size and options.size > MAX_UPSCALING * get_equivalent_side(size):
        raise UserError(
            f"--size {options.size} is more than the {size} pixels that {options.teacher} takes, to which images are "
            "reduced. Lower --size, or raise --teacher-size if the teacher works at another size."
        )
    return size


def build_fine_tuned_model(shape: list[int]) -> dict[str, Any]:
    """The teacher for images unlike the backbones' training data. It sees every prepared pixel, up to the border."""
    side = max(get_equivalent_side(shape[1:]), MIN_TRAIN_SIDE)
    size = round_to_stride(shape[1:], side + STRIDE / 2, STRIDE)
    # Max pooling keeps the evidence of a small region, which averaging dilutes.
    return {
        "architecture": MOBILENET_V3.architecture,
        "pretrained": True,
        "size": size,
        "arguments": {"global_pool": "max"},
    }


def build_images_config(prepare: dict[str, Any]) -> ImagesConfig:
    """Settings for listing the images, from the `prepare` values of the options. The `size` is a placeholder."""
    values: dict[str, Any] = {"source": "images", "size": MIN_PREPARED_SIDE}
    for key, value in prepare.items():
        if value is not None:
            values[key] = str(value) if key in PATH_OPTIONS else value
    try:
        return ImagesConfig.model_validate(values)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        raise UserError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None


def detect_class_level(settings: ImagesConfig, is_multilabel: bool) -> ClassLevel | None:
    """If `labeled` has nested class directories, choose the level that names the classes, and warn about it."""
    if not Path(str(settings.labeled)).is_dir():
        return None
    files = list_subsets(settings.model_copy(update={"unlabeled": None}), Path(), is_multilabel)["labeled"]
    if files.label_form != "directories":
        return None
    level = choose_class_level(files.names)
    if level:
        other_level = "leaf" if level == "top" else "top"
        logger.warning(
            f"every directory in {settings.labeled} holds only subdirectories, and the {level} directories were taken "
            f"as the classes. If that is wrong, set `prepare.class_level` (--class-level) to {other_level}."
        )
    return level


def choose_split_fractions(summary: DatasetSummary) -> dict[str, float]:
    """The `*_share` settings that differ from their default.

    They are written once, not derived from the counts at each run, so that adding images moves none to another subset.
    """
    labeled_count = summary.count_images("labeled")
    unlabeled_count = summary.count_images("unlabeled")
    if labeled_count:
        split_fraction = cap_fraction(DEFAULT_SPLIT_FRACTION, MAX_LABELED_SPLIT_COUNT, labeled_count)
    else:
        split_fraction = cap_fraction(DEFAULT_SPLIT_FRACTION, MAX_UNLABELED_SPLIT_COUNT, unlabeled_count)

    fractions = {}
    for subset in ("val", "test"):
        if not summary.count_images(subset) and split_fraction != DEFAULT_SPLIT_FRACTION:
            fractions[f"{subset}_share"] = split_fraction
    if labeled_count and unlabeled_count * HELD_OUT_FRACTION >= MIN_HELD_OUT_COUNT:
        fractions["held_out_share"] = cap_fraction(HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT, unlabeled_count)
    return fractions


def cap_fraction(fraction: float, max_count: int, image_count: int) -> float:
    """`fraction`, lowered to select at most `max_count` of `image_count` images, to two significant digits."""
    return float(f"{min(fraction, max_count / image_count):.2g}")


def name_students(candidates: list[Candidate]) -> list[StudentPair]:
    pairs = [StudentPair(CONTROL_STUDENT_NAME, DISTILLED_STUDENT_NAME, candidates[0])]
    used_names = set()
    for candidate in candidates[1:]:
        name = candidate.name
        while name in used_names:
            name += "_2"
        used_names.add(name)
        pairs.append(StudentPair(f"supervised_{name}", f"distill_{name}", candidate))
    return pairs


def load_template() -> Template:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, trim_blocks=True, undefined=StrictUndefined)
    environment.filters["yaml"] = lambda value: json.dumps(value, ensure_ascii=False)  # JSON is valid YAML
    return environment.get_template("images_params.yaml.jinja")


def format_optional_path(path: Path | None, layout: ProjectLayout) -> str | None:
    return format_portable_path(path, layout) if path else None


def format_architecture(architecture: str | None, layout: ProjectLayout) -> str | None:
    """`architecture`, with the local file or directory that it names, if any, made relative to the project."""
    if not architecture:
        return None
    path = ModelConfig(architecture=architecture).get_local_path(get_project_layout())
    if not path:
        return architecture
    portable_path = format_portable_path(Path(path), layout)
    if not portable_path.startswith((".", "/")):
        portable_path = f"./{portable_path}"
    return architecture.removesuffix(path) + portable_path


def describe_dataset(summary: DatasetSummary) -> list[str]:
    counts = ", ".join(f"{count:,} {subset}" for subset, count in summary.subset_counts.items())
    no_class = (
        f"; {summary.no_class_count:,} images have no class" if summary.is_multilabel and summary.no_class_count else ""
    )
    return [f"Images: {counts}.", f"{format_class_counts(summary.class_counts)}{no_class}."]


def describe_candidate(candidate: Candidate) -> str:
    height, width = candidate.settings["size"]
    latency = f": {candidate.latency_ms:.2g} ms for one image here" if candidate.latency_ms else ""
    return f"Student: {candidate.architecture} at {height}×{width} pixels (height×width){latency}."
