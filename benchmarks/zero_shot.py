"""A zero-shot project's teacher on its unlabelled images, whose true classes are in a CSV of path and label.

It is fitted again with each class in turn made ten times rarer, and with each made the one common class.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from torch import Tensor

from benchmarks.tables import print_table
from stillhouse import Project
from stillhouse.data.prepared import PreparedDataset
from stillhouse.teacher.cached_teacher import CachedTeacher
from stillhouse.teacher.factory import build_teacher
from stillhouse.teacher.zero_shot import compute_zero_shot_logits, fit_zero_shot_head, remove_class_bias
from stillhouse.training.device import DeviceContext


def read_true_labels(project: Project, truth: Path, classes: list[str]) -> np.ndarray:
    labels_by_name = {Path(row["path"]).name: row["label"] for row in csv.DictReader(truth.open())}
    rows = csv.DictReader((project.layout.get_output_directory("images") / "prepare/files.csv").open())
    return np.array(
        [classes.index(labels_by_name[Path(row["path"]).name]) for row in rows if row["subset"] == "unlabeled"]
    )


def subsample_classes(labels: np.ndarray, rare_classes: list[int]) -> np.ndarray:
    return np.concatenate(
        [np.flatnonzero(labels == label)[:: 10 if label in rare_classes else 1] for label in np.unique(labels)]
    )


def compare_class_distributions(project: Project, truth: Path, count: int | None) -> list[dict[str, object]]:
    settings, data = (
        project.params.get_dataset("images").teacher,
        PreparedDataset(project.layout.get_prepared_directory("images")),
    )
    model, _ = build_teacher(settings, data.shape, data.classes, project.layout)
    teacher = CachedTeacher(
        model, runtime := DeviceContext(project.params.compute), project.layout.feature_cache_directory
    )
    raw_features = teacher.get_raw_features(runtime.move_to_device(data.get_images("unlabeled")[:count]))
    zero_shot_logits = compute_zero_shot_logits(raw_features[:, : teacher.net.widths[0]], settings, data.classes)
    labels = read_true_labels(project, truth, data.classes)[:count]

    def compute_accuracies(rare_classes: list[int]) -> dict[str, str]:
        rows = subsample_classes(labels, rare_classes)
        teacher.net.fit_standardization(raw_features[rows])
        features = teacher.net.standardize_features(raw_features[rows])
        logits: dict[str, Tensor] = {
            "plain": zero_shot_logits[rows],
            "corrected": remove_class_bias(zero_shot_logits[rows]),
        }
        logits["teacher"] = fit_zero_shot_head(features, zero_shot_logits[rows], settings.self_training)(features)
        is_correct = {name: values.argmax(1).cpu().numpy() == labels[rows] for name, values in logits.items()}
        is_rare = np.isin(labels[rows], rare_classes)
        recalls = {
            f"{name}, rare": f"{is_correct[name][is_rare].mean():.0%}" if rare_classes else ""
            for name in ("plain", "teacher")
        }
        return {name: f"{values.mean():.1%}" for name, values in is_correct.items()} | recalls

    class_indices = range(len(data.classes))
    scenarios: dict[str, list[int]] = {"as it is": []}
    scenarios |= {f"rare {data.classes[label]}": [label] for label in class_indices}
    scenarios |= {
        f"mostly {data.classes[label]}": [other for other in class_indices if other != label] for label in class_indices
    }
    return [{"pile": name, **compute_accuracies(rare_classes)} for name, rare_classes in scenarios.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Project, help="one whose `prepare` has run")
    parser.add_argument("truth", type=Path)
    parser.add_argument("--count", type=int, help="use only the first images")
    options = parser.parse_args()
    print_table(compare_class_distributions(options.project, options.truth, options.count))
