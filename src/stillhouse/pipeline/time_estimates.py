"""Select the stages of a run, and estimate the durations of those that are stale."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stillhouse.config import DatasetConfig, ImagesConfig, ProjectConfig
from stillhouse.files import read_json
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.graph import StageNode, build_stage_graph
from stillhouse.pipeline.records import load_record

STARTUP_SECONDS = 2
EXPORT_SECONDS = 5
DECODED_IMAGES_PER_SECOND = 400
TRAINING_COST = 3  # of a forward and a backward pass, in forward passes
WINNER_COST_FRACTION = 0.5  # of the arithmetic of all the backbones that compete
TRIAL_PASSES = 8  # the cost of the small-object trials for one image, in a student's forward passes
INT8_TRIAL_IMAGES = 3_000  # an upper bound on the images that the comparison of int8 schemes runs


def select_stages(params: ProjectConfig, targets: Sequence[str]) -> dict[str, StageNode]:
    """Return `targets` and their upstream stages by title, without `check` and `publish`. No targets means all."""
    stages = {
        f"{name}@{dataset}": node
        for dataset, settings in params.datasets.items()
        for name, node in build_stage_graph(dataset, settings).items()
    }
    if not targets or "publish" in targets:
        return stages
    selected: dict[str, StageNode] = {}
    for title, node in reversed(stages.items()):
        is_target = title in targets or title.partition("@")[0] in targets
        if is_target or any(depends_on(downstream, node) for downstream in selected.values()):
            selected[title] = node
    return dict(reversed(selected.items()))


def depends_on(node: StageNode, other: StageNode) -> bool:
    return any(output.is_relative_to(path) for output in other.outputs for path in node.inputs)


def estimate_stale_stages(
    layout: ProjectLayout, params: ProjectConfig, stages: dict[str, StageNode]
) -> dict[str, float]:
    """Return the estimated seconds of each stale stage by title. `check` must have written the fingerprints."""
    estimates: dict[str, float] = {}
    for title, node in stages.items():
        name, _, dataset = title.partition("@")
        record = load_record(layout.get_output_directory(dataset) / name) or {}
        has_changed = record.get("fingerprint") != read_json(layout.get_fingerprint_path(dataset, name))
        if has_changed or any(depends_on(node, stages[stale]) for stale in estimates):
            workload = read_json(layout.get_preflight_path(dataset))
            settings = params.get_dataset(dataset)
            seconds = estimate_compute_seconds(name, settings, workload, layout.feature_cache_directory)
            estimates[title] = STARTUP_SECONDS + seconds
    return estimates


def estimate_compute_seconds(name: str, settings: DatasetConfig, workload: dict, feature_cache: Path) -> float:
    """Estimate the stage `name` from preflight's `workload`: `image_counts` by subset, `forward_seconds` by model."""
    counts = defaultdict(int, workload["image_counts"])
    image_count: float = sum(counts.values())
    forward_seconds = workload["forward_seconds"]
    # One value for each distinct model, since students can share an architecture.
    student_seconds = {
        settings.get_model_config(student).model_dump_json(): forward_seconds[student] for student in settings.students
    }
    teacher = settings.teacher
    is_frozen = teacher.model.provider_spec.is_ensemble
    match name:
        case "prepare":
            return image_count / DECODED_IMAGES_PER_SECOND if isinstance(settings.prepare, ImagesConfig) else 0
        case "small_objects":  # the trials, since few data sets need the patch network
            assert settings.small_objects
            return (
                min(settings.small_objects.max_images, counts["labeled"]) * TRIAL_PASSES * max(student_seconds.values())
            )
        case "teacher" if is_frozen:
            if any(feature_cache.glob("*.db")):
                return 0
            image_count -= max(counts["test"] - (teacher.max_test_images or counts["test"]), 0)
            if teacher.selection:  # `forward_seconds` is for all the backbones
                selection_count = min(teacher.selection.max_images, counts["labeled"])
                image_count = selection_count + WINNER_COST_FRACTION * (image_count - selection_count)
            return image_count * forward_seconds["teacher"]
        case "teacher":
            pass_count = {"all": TRAINING_COST * teacher.epochs, "head": 1}.get(teacher.train, 0)
            return (pass_count * counts["labeled"] + counts["val"] + counts["test"]) * forward_seconds["teacher"]
        case "score":
            view_count = sum(
                counts[subset] * settings.score.get_view_count(subset) for subset in ("labeled", "unlabeled")
            )
            is_cached = is_frozen and not settings.score.augment.changes_images
            return 0 if is_cached else view_count * forward_seconds["teacher"]
        case "export":
            images_run = INT8_TRIAL_IMAGES + 2 * counts["test"]
            return sum(EXPORT_SECONDS + images_run * seconds for seconds in student_seconds.values())
        case "report":
            return image_count * max(student_seconds.values())

    student = settings.students[name]
    subset_size = sum(counts[subset] for subset in student.subsets)
    images_seen = student.get_step_count(subset_size) * min(student.batch_size, subset_size)
    return (
        settings.repeats
        * (TRAINING_COST * images_seen * student.train_scale**2 + counts["test"])
        * forward_seconds[name]
    )
