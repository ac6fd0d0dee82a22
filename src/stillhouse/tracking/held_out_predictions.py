"""An exported model's predictions on the labelled validation images, and the comparison of two models'.

Images are identified by content, so the comparison stays paired and free of training images when the size, the split
or the data changes. Test images are left out, since the comparison decides which model is served.
"""

import csv
import hashlib
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from stillhouse.data.label_sets import join_label, split_label
from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.comparison import Comparison, compare_average_precisions, compare_outcomes
from stillhouse.files import hash_file
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.file_hashes import hash_file_cached
from stillhouse.pipeline.records import load_record

COMPARED_SUBSET = "val"


class ImagePrediction(NamedTuple):
    content_hash: str
    label: str
    prediction: str
    duplicate_group: str


class HeldOutPredictions(TypedDict):
    """Stored as JSON, which turns each ImagePrediction into a list."""

    classes: list[str]
    images: list[ImagePrediction]
    logits: NotRequired[list[list[float]]]  # with several labels: a row for each of `images`


def compute_held_out_predictions(layout: ProjectLayout, dataset: str, model_path: Path) -> HeldOutPredictions | None:
    """Run the ONNX file at `model_path`. Returns None unless the workspace has the data that it was exported with."""
    data = PreparedDataset(layout.get_prepared_directory(dataset))
    files_csv = layout.get_output_directory(dataset) / "prepare/files.csv"
    try:
        if not has_exported_data(layout, data, files_csv, model_path):
            return None
        model = OnnxModel(model_path)
        labels = data.get_labels(COMPARED_SUBSET)
        if labels is None:
            return {"classes": model.classes, "images": []}
        hashes = hash_images(layout, data, files_csv, COMPARED_SUBSET)
    except FileNotFoundError:  # such as a clone without the image files
        return None

    task = model.metadata.task
    logits = model.compute_logits(data.get_images(COMPARED_SUBSET))

    def format_label(label: np.ndarray) -> str:
        return join_label([model.classes[index] for index in task.list_class_indices(label)])

    rows = zip(hashes, labels, task.decode_labels(logits), data.get_duplicate_groups(COMPARED_SUBSET), strict=True)
    images = [
        ImagePrediction(content_hash, format_label(label), format_label(prediction), hashes[group])
        for content_hash, label, prediction, group in rows
    ]
    predictions: HeldOutPredictions = {"classes": model.classes, "images": images}
    if task.is_multilabel:
        predictions["logits"] = logits.astype(float).round(4).tolist()
    return predictions


def has_exported_data(layout: ProjectLayout, data: PreparedDataset, files_csv: Path, model_path: Path) -> bool:
    """Whether the files are those in the records. While a run is under way, `prepare` may be ahead of `export`."""
    prepare_record, export_record = load_record(files_csv.parent), load_record(model_path.parent)
    if not (prepare_record and export_record):
        return False
    expected_hashes = prepare_record["outputs"] | export_record["inputs"] | export_record["outputs"]
    paths = [files_csv, model_path]
    paths += [data.directory / COMPARED_SUBSET / f"{name}.npy" for name in ("labels", "families", "images")]
    hashes = {path.relative_to(layout.root).as_posix(): hash_file_cached(layout, path) for path in paths}
    return hashes.items() <= expected_hashes.items()


def hash_images(layout: ProjectLayout, data: PreparedDataset, files_csv: Path, subset: str) -> list[str]:
    """Hash each image's file or, for a source without image files, its prepared pixels."""
    with files_csv.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        paths = [layout.resolve_path(row["path"]) for row in csv.DictReader(file) if row["subset"] == subset]
    if paths:
        return list(map(hash_file, paths))
    return [hashlib.sha256(pixels.tobytes()).hexdigest()[:32] for pixels in data.get_images(subset)]


def compare_held_out_predictions(new: HeldOutPredictions, old: HeldOutPredictions) -> tuple[Comparison | None, int]:
    """Return the comparison of `new` with `old`, or None if they share no image, and the count of compared images.

    The labels are those of `new`. As in `evaluate`, an image of a class that `old` lacks counts as its error.
    """
    if "logits" in new or "logits" in old:
        return compare_multilabel_predictions(new, old)
    old_classes = set(old["classes"])
    old_predictions = {content_hash: prediction for content_hash, _, prediction, _ in old["images"]}
    images = [ImagePrediction(*image) for image in new["images"]]
    if not any(image.content_hash in old_predictions for image in images):
        return None, 0
    images = [image for image in images if image.content_hash in old_predictions or image.label not in old_classes]
    comparison = compare_outcomes(
        np.array([image.prediction == image.label for image in images]),
        np.array([old_predictions.get(image.content_hash) == image.label for image in images]),
        labels=np.unique([image.label for image in images], return_inverse=True)[1],
        duplicate_groups=np.unique([image.duplicate_group for image in images], return_inverse=True)[1],
    )
    return comparison, len(images)


def compare_multilabel_predictions(new: HeldOutPredictions, old: HeldOutPredictions) -> tuple[Comparison | None, int]:
    """Compare by mean average precision. `old` is at chance for a class that it lacks."""
    old_rows = {content_hash: row for row, (content_hash, *_) in enumerate(old["images"])}
    rows = [row for row, (content_hash, *_) in enumerate(new["images"]) if content_hash in old_rows]
    if not (rows and "logits" in new and "logits" in old):  # they share no image, or the task has changed
        return None, 0
    images = [ImagePrediction(*new["images"][row]) for row in rows]
    shared_old_logits = np.array([old["logits"][old_rows[image.content_hash]] for image in images])
    old_columns = dict(zip(old["classes"], shared_old_logits.T, strict=True))
    comparison = compare_average_precisions(
        np.array(new["logits"])[rows],
        np.column_stack([old_columns.get(name, np.zeros(len(rows))) for name in new["classes"]]),
        labels=np.array([np.isin(new["classes"], split_label(image.label)) for image in images]),
        duplicate_groups=np.unique([image.duplicate_group for image in images], return_inverse=True)[1],
    )
    return comparison, len(images)
