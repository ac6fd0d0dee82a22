"""logits.safetensors: the logits of each evaluation subset, shape (seed_count, image_count, class_count)."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from stillhouse.files import write_atomic
from stillhouse.tasks import Task

LOGITS_FILE = "logits.safetensors"
EVALUATION_SUBSETS = ("val", "test", "held_out")  # no student trains on these
VALIDATION_METRICS = ("mean_average_precision", "accuracy", "balanced_accuracy")
MAX_LOGIT_COUNT = 2**21  # `subsample_rows` reduces larger arrays to this
Logits = dict[str, np.ndarray]  # for each subset, shape (image_count, class_count)


def save_logits(directory: Path, logits_by_seed: list[Logits]) -> None:
    stacked = {subset: np.stack([logits[subset] for logits in logits_by_seed]) for subset in EVALUATION_SUBSETS}
    write_atomic(directory / LOGITS_FILE, save(stacked))


def load_logits(directory: Path) -> list[Logits]:
    """The logits of each seed, from a stage's output `directory`."""
    stacked = load_file(directory / LOGITS_FILE)
    seed_count = len(stacked["val"])
    return [{subset: array[index] for subset, array in stacked.items()} for index in range(seed_count)]


def find_scored_rows(logits: np.ndarray) -> np.ndarray:
    """The indices of the images that a model has seen. A teacher's other test rows are NaN: see `max_test_images`."""
    return np.flatnonzero(~np.isnan(logits).all(-1))


def compute_subset_metrics(
    logits: Logits, labels: Mapping[str, np.ndarray | None], teacher_logits: Logits | None, task: Task
) -> dict[str, float]:
    """Every metric on val and test that `labels`, by subset, and `teacher_logits` allow."""
    metrics: dict[str, float] = {}
    if (val_labels := labels.get("val")) is not None:
        val_metrics = task.compute_metrics(logits["val"], val_labels)
        metrics |= {f"val_{name}": val_metrics[name] for name in VALIDATION_METRICS if name in val_metrics}
    if (test_labels := labels.get("test")) is not None:
        rows = find_scored_rows(logits["test"])
        metrics |= compute_test_metrics(logits["test"][rows], test_labels[rows], task)
    if teacher_logits:
        metrics["val_agreement"] = compute_scored_agreement(logits["val"], teacher_logits["val"], task)
        metrics["teacher_agreement"] = compute_scored_agreement(logits["test"], teacher_logits["test"], task)
        rows = find_scored_rows(teacher_logits["test"])
        metrics["kl_to_teacher"] = task.compute_kl_divergence(logits["test"][rows], teacher_logits["test"][rows])
    return metrics


def compute_test_metrics(logits: np.ndarray, labels: np.ndarray, task: Task) -> dict[str, float]:
    """The metrics of `task` under their stored names, in which the headline ones begin with `test_`."""
    return {
        f"test_{name}" if name in (task.primary_metric, "accuracy") else name: value
        for name, value in task.compute_metrics(logits, labels).items()
    }


def compute_scored_agreement(logits: np.ndarray, reference_logits: np.ndarray, task: Task) -> float:
    """The fraction of equal predictions, among the images that `reference_logits` covers."""
    rows = find_scored_rows(reference_logits)
    return float(task.score_predictions(logits[rows], task.decode_labels(reference_logits[rows])).mean())


def subsample_rows(rows: np.ndarray, class_count: int) -> np.ndarray:
    stride = 1 + len(rows) * class_count // MAX_LOGIT_COUNT
    return rows[::stride]
