"""Ship the best student that meets the user's limits, in every export format. Test data plays no part in the choice."""

import logging
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.calibration import compute_error_rates, fit_calibration
from stillhouse.evaluation.logits import compute_test_metrics, find_scored_rows, load_logits
from stillhouse.evaluation.model_selection import (
    describe_selection,
    find_distillation_handicap,
    prefer_controls,
    rank_students,
)
from stillhouse.export.benchmark import benchmark_torch_model
from stillhouse.export.candidates import (
    benchmark_candidates,
    describe_int8_choice,
    export_candidate,
    iter_distinct_models,
    select_artifact,
)
from stillhouse.export.exporter import ExportedArtifact, ExportRequest
from stillhouse.export.onnx_graph import resize_in_parallel
from stillhouse.export.registry import get_default_artifact, get_exporter, list_artifacts
from stillhouse.files import read_json, write_json
from stillhouse.inference.model import InferenceModel
from stillhouse.pipeline.stage_context import Metrics, StageContext
from stillhouse.progress import track_progress
from stillhouse.tasks import get_task

logger = logging.getLogger("stillhouse.stages.export")

TEST_METRICS = ("test_mean_average_precision", "test_accuracy", "balanced_accuracy", "macro_f1", "calibration_error")
SHIPPED_METRICS = ("test_mean_average_precision", "test_accuracy", "teacher_agreement")
TEST_BLOCK_SIZE = 256

type Outputs = tuple[np.ndarray, ...]  # the logits, and whether each image is unfamiliar


def run(stage: StageContext) -> Metrics:
    settings = stage.settings
    task = get_task(settings.task)
    data = PreparedDataset(stage.prepared_directory)
    val_images, val_labels = data.get_images("val"), data.get_labels("val")
    teacher_directory = stage.dataset_directory / "teacher"
    teacher_logits = load_logits(teacher_directory)[0]
    is_self_trained = read_json(teacher_directory / "metrics.json").get("self_training_rounds", 0) > 0

    # Rank the students.
    student_logits = {name: load_logits(stage.dataset_directory / name) for name in settings.students}
    is_imbalanced = data.is_imbalanced("labeled", "val")
    ranking = rank_students(student_logits, teacher_logits, val_labels, is_imbalanced, task)
    controls = [score for score in ranking if not settings.students[score.name].uses_teacher]
    has_unlabeled_images = len(data.get_images("unlabeled")) > 0
    handicap = find_distillation_handicap(
        controls, teacher_logits["val"], val_labels, has_unlabeled_images, is_imbalanced, task
    )
    if handicap:
        ranking = prefer_controls(ranking, [control.name for control in controls])
    ranked_names = [score.name for score in ranking]
    required_name = settings.export.student

    # Calibrate, export and time the candidates. Keep the best one that has an artifact within the limits.
    with tempfile.TemporaryDirectory(dir=stage.layout.state_directory) as temporary_directory:
        candidates = []
        for name, model in iter_distinct_models(
            [required_name] if required_name else ranked_names, stage.dataset_directory
        ):
            calibration = fit_calibration(student_logits[name][0], teacher_logits, val_labels, is_self_trained, task)
            request = ExportRequest(model, calibration, data, settings)
            candidates.append(export_candidate(name, request, Path(temporary_directory, name)))
        benchmark_candidates(candidates, val_images)
        selected, shipped_artifact = select_artifact(candidates, settings.export)
        for artifact in list_artifacts():
            shutil.move(selected.get_path(artifact), stage.output_directory / artifact.file_name)
    if not shipped_artifact:
        logger.warning("no student meets the limits under `export`. The best one is written all the same.")

    # Evaluate its artifacts on the test subset.
    pytorch_logits = selected.calibration.transform_logits(student_logits[selected.name][0]["test"])
    metrics: Metrics = {}
    speeds = {"teacher": benchmark_torch_model(teacher_directory / "model.safetensors", val_images)}
    models = {
        artifact: get_exporter(artifact).open_artifact(stage.output_directory / artifact.file_name)
        for artifact in list_artifacts()
    }
    for artifact, outputs in compute_test_outputs(models, data.get_images("test")).items():
        artifact_metrics = evaluate_outputs(
            outputs, models[artifact], data.get_labels("test"), pytorch_logits, teacher_logits["test"]
        )
        metrics |= {artifact.metric_prefix + name: value for name, value in artifact_metrics.items()}
        speeds[artifact.speed_name] = selected.speeds[artifact]

    file_name = shipped_artifact.file_name if shipped_artifact else None
    if required_name:
        reason = f"{required_name} ships because export.student names it. On validation, {ranked_names[0]} ranks first."
    else:
        reason = describe_selection(ranking, selected.name, is_imbalanced, settings.repeats, task, handicap)
    choice = {
        "why": reason,
        "limits": settings.export.model_dump(include={"max_mb", "max_ms"}, exclude_none=True),
        "ranking": ranked_names,
        **{key: value for key, value in asdict(selected.calibration).items() if value is not None},
        **selected.details,
        "int8_why": describe_int8_choice(selected, settings.export),
        "candidates": {candidate.name: candidate.speeds[get_default_artifact()] for candidate in candidates},
    }
    write_json(stage.output_directory / "metrics.json", {"source": selected.name, "file": file_name, **metrics})
    write_json(stage.output_directory / "speed.json", speeds)
    write_json(stage.output_directory / "choice.json", choice)

    prefix = (shipped_artifact or get_default_artifact()).metric_prefix
    metrics |= {f"shipped_{name}": metrics[prefix + name] for name in SHIPPED_METRICS if prefix + name in metrics}
    for speed_name, speed in speeds.items():
        metrics |= {f"{speed_name}_{name}": value for name, value in speed.items()}
    return metrics


def compute_test_outputs(
    models: dict[ExportedArtifact, InferenceModel], images: np.ndarray
) -> dict[ExportedArtifact, Outputs]:
    """Each model's outputs for prepared `images`, which are resized once for each input shape."""
    blocks: dict[ExportedArtifact, list[Outputs]] = {artifact: [] for artifact in models}
    shapes = {tuple(model.shape) for model in models.values()}
    with track_progress("testing the files", len(images)) as advance:
        for start in range(0, max(len(images), 1), TEST_BLOCK_SIZE):
            block = images[start : start + TEST_BLOCK_SIZE]
            resized = {shape: resize_in_parallel(block, shape) for shape in shapes}
            for artifact, model in models.items():
                blocks[artifact].append(model.compute_outputs(resized[tuple(model.shape)]))
            advance(len(block))
    return {artifact: tuple(map(np.concatenate, zip(*outputs, strict=True))) for artifact, outputs in blocks.items()}


def evaluate_outputs(
    outputs: Outputs,
    model: InferenceModel,
    labels: np.ndarray | None,
    pytorch_logits: np.ndarray,
    teacher_logits: np.ndarray,
) -> Metrics:
    """The metrics of the test `outputs` of `model`, with its own thresholds. `pytorch_logits` are calibrated."""
    logits, is_unfamiliar = outputs
    task = model.metadata.task
    teacher_rows = find_scored_rows(teacher_logits)
    teacher_predictions = get_task(task.name).decode_labels(teacher_logits[teacher_rows])
    metrics: Metrics = {
        "pytorch_agreement": task.compute_label_agreement(logits, pytorch_logits),
        "teacher_agreement": float(task.score_predictions(logits[teacher_rows], teacher_predictions).mean()),
    }
    if labels is not None:
        test_metrics = compute_test_metrics(logits, labels, task)
        metrics |= {name: test_metrics[name] for name in TEST_METRICS if name in test_metrics}
        metrics |= compute_error_rates(logits, labels, model.unsure_below, task, is_unfamiliar)
    return metrics
