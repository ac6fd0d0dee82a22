"""Compute the report's metrics, confidence intervals and paired comparisons from the stages' stored logits."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from stillhouse.config import CONTROL_STUDENT_NAME, DatasetConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.confidence_intervals import Estimate
from stillhouse.evaluation.logits import Logits, compute_subset_metrics, find_scored_rows, load_logits
from stillhouse.evaluation.multilabel_metrics import compute_average_precisions
from stillhouse.export.exporter import ExportedArtifact
from stillhouse.export.registry import get_artifact
from stillhouse.files import read_json
from stillhouse.report.class_metrics import compute_class_metrics, compute_recalls
from stillhouse.report.estimates import MetricEstimator, select_metric
from stillhouse.tasks import Task, get_task
from stillhouse.tasks.multilabel import MultilabelTask
from stillhouse.teacher.patch_store import PatchStore
from stillhouse.teacher.score_store import ScoreStore
from stillhouse.teacher.student_adaptation import adapt_students

DIFFERENCE_COLUMNS = ["model", "against", "mean", "low", "high", "verdict", "images_needed", "measure"]
MAX_DISPLAYED_CLASSES = 20
DECISION_METRICS = ("test_accuracy", "macro_f1", "teacher_agreement")


@dataclass
class Findings:
    """Every aggregate that the report shows. The dictionaries of per-model values are keyed by stage name."""

    settings: DatasetConfig  # with each student as it trained
    classes: list[str]
    subset_sizes: dict[str, int]
    estimator: MetricEstimator
    predictions: dict[str, np.ndarray]  # each seed's, on the test images, for the models that have test metrics
    teacher_rows: np.ndarray  # the test images that the teacher's `predictions` cover
    stage_metrics: dict[str, dict]  # each model's metrics.json
    histories: dict[str, pd.DataFrame]  # each model's history.csv
    models: pd.DataFrame  # comparison.csv
    differences: pd.DataFrame  # differences.csv
    recall: pd.DataFrame  # classes × models
    average_precision: pd.DataFrame  # classes × models; empty unless there are several labels
    class_metrics: pd.DataFrame  # class_metrics.csv: a row for each class, about `shipped_file`
    teacher_candidates: pd.DataFrame  # candidates.csv, the winner first
    size_trials: pd.DataFrame  # trials.csv of the `small_objects` stage; empty without it
    restricts_crops: bool  # whether the crop check restricted the shipped student's crops
    export: dict  # the export stage's metrics.json and choice.json
    shipped_logits: np.ndarray  # of `shipped_file` on the test images, calibrated
    shipped_outcomes: np.ndarray  # the same, as `estimator` takes them
    speed: pd.DataFrame  # speed.json, one row for each file

    @property
    def task(self) -> Task:
        return get_task(self.settings.task)

    @property
    def metric(self) -> str:
        return self.estimator.metric

    @property
    def targets(self) -> np.ndarray:
        return self.estimator.targets

    @cached_property
    def shipped_estimate(self) -> Estimate:
        return self.estimator.estimate_metric(self.shipped_outcomes)

    @property
    def shipped_artifact(self) -> ExportedArtifact:
        """The artifact to deploy, or the default one if none meets the export limits."""
        return get_artifact(self.export["file"])

    @property
    def shipped_file(self) -> str:
        return self.shipped_artifact.file_name

    @property
    def shipped_speed(self) -> pd.Series:
        return self.speed.loc[self.shipped_artifact.speed_name]

    @property
    def shipped_predictions(self) -> np.ndarray:
        return self.predictions[self.export["source"]][0]

    @property
    def has_test_labels(self) -> bool:
        return self.metric != "teacher_agreement"

    @property
    def answer_metric_title(self) -> str:
        """The name for the mean of `is_shipped_correct`."""
        if not self.has_test_labels:
            return "agreement"
        return "exact match" if self.task.is_multilabel else "accuracy"

    @property
    def is_shipped_correct(self) -> np.ndarray:
        """For each test image, whether the whole answer of `shipped_file` equals the target."""
        return (self.shipped_predictions == self.targets).reshape(len(self.targets), -1).all(1)

    @property
    def is_shipped_constant(self) -> bool:
        return not np.ptp(self.shipped_predictions, axis=0).any()

    @cached_property
    def baseline(self) -> float:
        return self.estimator.compute_baseline()

    @property
    def is_at_baseline(self) -> bool:
        """Whether `shipped_file` is constant, or does not exceed `baseline`. False if all targets are equal."""
        is_useless = self.is_shipped_constant or self.shipped_estimate.mean <= self.baseline + 1e-9
        return is_useless and bool(np.ptp(self.targets, axis=0).any())

    @property
    def is_teacher_sampled(self) -> bool:
        """Whether the teacher was evaluated on only some of the test images."""
        return len(self.teacher_rows) < len(self.targets)

    @property
    def teacher_kind(self) -> str | None:
        """The winning candidate's: `frozen`, `fine-tuned` or `patch`. None if the teacher is not selected."""
        return self.teacher_candidates["kind"][0] if len(self.teacher_candidates) else None

    def compute_shipped_score_on_teacher_rows(self) -> float:
        """The `metric` of `shipped_file` on the images that the teacher's is from, so that the two are comparable."""
        rows = self.teacher_rows
        return self.estimator.select_rows(rows).estimate_metric(self.shipped_outcomes[:, rows]).mean

    def format_title(self, name: str) -> str:
        """The label of a model's test figures in a table or a legend."""
        if name == "teacher" and self.is_teacher_sampled:
            return f"teacher ({len(self.teacher_rows):,} of {len(self.targets):,} images)"
        return name

    def get_targets(self, name: str) -> np.ndarray:
        """The `targets` of `predictions[name]`."""
        return self.targets[self.teacher_rows] if name == "teacher" else self.targets

    def get_shipped_metric(self, metric: str) -> float:
        return self.export[self.shipped_artifact.metric_prefix + metric]


def collect_findings(
    data: PreparedDataset, dataset_directory: Path, settings: DatasetConfig, shipped_logits: np.ndarray
) -> Findings:
    """Evaluate the teacher and every student on the test subset.

    Args:
        dataset_directory: holds the output directories of the teacher, the students and `export`.
        shipped_logits: the shipped file's calibrated test logits, shape (test_count, class_count). They replace the
            first seed of the student that it was exported from, so that the report gives that model one accuracy.
    """
    task = get_task(settings.task)
    declared_students = settings.students
    settings = adapt_students(settings, ScoreStore(dataset_directory / "score"))
    export_directory = dataset_directory / "export"
    export = read_json(export_directory / "metrics.json") | read_json(export_directory / "choice.json")
    names = ["teacher", *settings.students]
    stage_metrics = {name: read_json(dataset_directory / name / "metrics.json") for name in names}
    logits = {name: load_logits(dataset_directory / name) for name in names}
    source, class_count = export["source"], len(data.classes)
    offsets = np.array(export.get("offsets", 0), shipped_logits.dtype)
    logits[source][0]["test"] = (shipped_logits - offsets) * export["temperature"]
    # Each seed's logits, and the task that decodes them.
    test_logits = {name: [(seed["test"], task) for seed in seeds] for name, seeds in logits.items()}
    test_logits[source][0] = (shipped_logits, MultilabelTask(export["thresholds"]) if task.is_multilabel else task)

    metric = select_metric(data, task)
    targets = data.get_labels("test")
    duplicate_groups = None
    if targets is None:
        targets = task.decode_labels(logits["teacher"][0]["test"])
    else:
        duplicate_groups = data.get_duplicate_groups("test")
        if metric not in stage_metrics["teacher"]:  # the teacher may have been trained on the test images
            del test_logits["teacher"]
    estimator = MetricEstimator(metric, targets, duplicate_groups)

    seed_metrics = {
        name: compute_seed_metrics(data, logits[name], logits["teacher"][0], stage_metrics[name], task)
        for name in names
    }
    if task.is_multilabel:  # the uncalibrated logits do not give the file's decisions
        prefix = get_artifact(export["file"]).metric_prefix
        seed_metrics[source][0] |= {key: export[prefix + key] for key in DECISION_METRICS if prefix + key in export}
    model_rows = {}
    for name, seed_rows in seed_metrics.items():
        sizes = {key: stage_metrics[name][key] for key in ("parameters", "images_seen")}
        model_rows[name] = sizes | {"seeds": len(seed_rows)} | pd.DataFrame(seed_rows).mean().to_dict()

    predictions, outcomes, recall, average_precision = {}, {}, {}, {}
    for name, seeds in test_logits.items():
        rows = find_scored_rows(seeds[0][0])
        scored = estimator.select_rows(rows)
        predictions[name] = np.stack([seed_task.decode_labels(seed[rows]) for seed, seed_task in seeds])
        outcomes[name] = np.stack([scored.compute_outcomes(seed[rows], seed_task) for seed, seed_task in seeds])
        recall[name] = np.mean([compute_recalls(seed, scored.targets, class_count) for seed in predictions[name]], 0)
        if task.is_multilabel:
            average_precision[name] = np.mean(
                [compute_average_precisions(seed[rows], scored.targets) for seed, _ in seeds], 0
            )
        estimate = scored.estimate_metric(outcomes[name])
        model_rows[name] |= {f"{metric}_low": estimate.low, f"{metric}_high": estimate.high}

    class_metrics = compute_class_metrics(predictions[source][0], targets, class_count)
    if task.is_multilabel:
        class_metrics.insert(1, "average_precision", compute_average_precisions(shipped_logits, targets))
        class_metrics["threshold"] = export["thresholds"]

    difference_rows = []
    for name, reference in iter_comparison_pairs(settings):
        difference = estimator.estimate_difference(outcomes[name], outcomes[reference])
        difference_rows.append({"model": name, "against": reference, "measure": metric} | asdict(difference))

    trials_path = PatchStore(dataset_directory / "small_objects").trials_path
    shipped_student = settings.students[source]
    return Findings(
        settings=settings,
        classes=data.classes,
        subset_sizes={subset: len(data.get_images(subset)) for subset in ("labeled", "unlabeled")},
        estimator=estimator,
        predictions=predictions,
        teacher_rows=find_scored_rows(logits["teacher"][0]["test"]),
        stage_metrics=stage_metrics,
        histories={name: pd.read_csv(dataset_directory / name / "history.csv") for name in names},
        models=pd.DataFrame.from_dict(model_rows, orient="index").rename_axis("model"),
        differences=pd.DataFrame(difference_rows, columns=DIFFERENCE_COLUMNS).astype({"images_needed": "Int64"}),
        recall=pd.DataFrame(recall),
        average_precision=pd.DataFrame(average_precision),
        class_metrics=class_metrics,
        teacher_candidates=pd.read_csv(dataset_directory / "teacher/candidates.csv"),
        size_trials=pd.read_csv(trials_path) if settings.searches_small_objects else pd.DataFrame(),
        restricts_crops=shipped_student.augment.crop_area > declared_students[source].augment.crop_area
        and not shipped_student.patch_steps,
        export=export,
        shipped_logits=shipped_logits,
        shipped_outcomes=outcomes[source][:1],
        speed=pd.DataFrame.from_dict(read_json(export_directory / "speed.json"), orient="index"),
    )


def compute_seed_metrics(
    data: PreparedDataset, seeds: list[Logits], teacher_logits: Logits, stage_metrics: dict, task: Task
) -> list[dict[str, float]]:
    """A subset's labels are used only if the model's own stage evaluated on them."""
    labels = {
        subset: data.get_labels(subset) if f"{subset}_accuracy" in stage_metrics else None for subset in ("val", "test")
    }
    return [compute_subset_metrics(seed, labels, teacher_logits, task) for seed in seeds]


def iter_comparison_pairs(settings: DatasetConfig) -> Iterator[tuple[str, str]]:
    """Pair each student with the control, and with the earlier students that have the same model configuration.

    Supervised students that only provide initial weights are excluded.
    """
    students = settings.students
    initializers = {settings.get_start_student(student) for student in students.values()}
    initializers.add(settings.find_student("baseline"))
    candidates = [
        name
        for name, student in students.items()
        if name != CONTROL_STUDENT_NAME and (student.uses_teacher or name not in initializers)
    ]
    if CONTROL_STUDENT_NAME in students:
        yield from ((name, CONTROL_STUDENT_NAME) for name in candidates)
    for earlier, later in combinations(candidates, 2):
        if settings.get_model_config(earlier) == settings.get_model_config(later):
            yield later, earlier


def rank_hardest_classes(findings: Findings) -> np.ndarray:
    """Up to MAX_DISPLAYED_CLASSES class indices, by the shipped student's recall or average precision, lowest first.

    A class without test images is omitted or, with several labels, comes last: it can still have false positives.
    """
    if findings.task.is_multilabel:
        return np.argsort(findings.class_metrics["average_precision"].to_numpy(), kind="stable")[:MAX_DISPLAYED_CLASSES]
    class_indices = np.unique(findings.targets)
    recall = findings.recall[findings.export["source"]].to_numpy()[class_indices]
    return class_indices[np.argsort(recall, kind="stable")[:MAX_DISPLAYED_CLASSES]]


def compute_confusion_matrices(findings: Findings, class_indices: np.ndarray) -> dict[str, np.ndarray]:
    """Each model's row-normalised confusion matrix over all seeds, restricted to `class_indices`."""

    def compute_row(predictions: np.ndarray) -> np.ndarray:
        return np.bincount(predictions.ravel(), minlength=len(findings.classes))[class_indices] / max(
            predictions.size, 1
        )

    return {
        name: np.array([compute_row(predictions[:, findings.get_targets(name) == label]) for label in class_indices])
        for name, predictions in findings.predictions.items()
    }
