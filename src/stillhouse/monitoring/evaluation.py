"""`stillhouse.evaluate`: measure model files on labelled images, without a project."""

import logging
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from stillhouse.config import ImagesConfig
from stillhouse.data.class_names import match_class_names
from stillhouse.data.discovery import NO_LABEL_REASON, list_labeled_subsets
from stillhouse.data.exact_duplicates import describe_exact_duplicates, find_first_equal, resolve_duplicate_labels
from stillhouse.data.image_listing import ImageFiles
from stillhouse.data.image_table import ImageTable
from stillhouse.errors import UserError, format_error_list
from stillhouse.inference.image_io import hash_pixels, map_image_files, read_image
from stillhouse.inference.model import InferenceModel
from stillhouse.inference.predictor import FilePath
from stillhouse.inference.resizing import resize_to_array
from stillhouse.model_loading import load
from stillhouse.monitoring.evaluation_results import Evaluation, EvaluationSet, summarize_predictions
from stillhouse.monitoring.multilabel_results import (
    ModelOutputs,
    MultilabelEvaluation,
    align_outputs,
    summarize_outputs,
)
from stillhouse.progress import track_progress

logger = logging.getLogger(__name__)

SUBSET_KEYS = {"test": "test", "val": "val", "train": "labeled"}  # by the value of `subset`, in order of preference
MAX_LISTED_ITEMS = 10


@dataclass(frozen=True)
class FilePredictions:
    """One model's results, by row of an ImageTable. A row in `errors` is in no other field."""

    predictions: dict[int, np.ndarray]  # as from `Task.decode_labels`
    logits: dict[int, np.ndarray]  # only of a multi-label model
    pixel_hashes: dict[int, str]
    errors: dict[int, str]

    def stack_outputs(self, rows: list[int]) -> ModelOutputs:
        return ModelOutputs(*(np.stack([table[row] for row in rows]) for table in (self.logits, self.predictions)))


def evaluate(
    models: FilePath | Iterable[FilePath],
    labeled: FilePath,
    *,
    subset: str | None = None,
    image_folder: FilePath | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    label_delimiter: str | None = None,
    split_column: str | None = None,
) -> list[Evaluation] | list[MultilabelEvaluation]:
    """Measure each of `models` on the same images, and compare each later one with the first.

    Args:
        models: One or several files that `stillhouse.load` opens. Their classes are matched by name.
        labeled: A directory or a label file, as for `stillhouse.init`. So are the last five arguments.
        subset: `train`, `val` or `test`, if `labeled` is already split. The default is test, or else val.
    """
    model_paths = [str(models)] if isinstance(models, str | os.PathLike) else list(map(str, models))
    if not model_paths:
        raise UserError("`models` must name at least one model file.")
    open_models = [load(path).model for path in model_paths]
    if len({model.metadata.task.is_multilabel for model in open_models}) > 1:
        items = [f"{path}: {model.metadata.task.name}" for path, model in zip(model_paths, open_models, strict=True)]
        raise UserError(format_error_list("single-label and multi-label models cannot be compared:", items))
    is_multilabel = open_models[0].metadata.task.is_multilabel
    settings = ImagesConfig(
        source="images",
        size=[32, 32],  # required, but not used for listing
        labeled=str(Path(labeled)),
        image_folder=str(image_folder) if image_folder else None,
        path_column=path_column,
        label_column=label_column,
        label_delimiter=label_delimiter,
        split_column=split_column,
    )
    subset, files = list_files(settings, subset, open_models[0].classes, is_multilabel)

    # Each model's class names, spelled as the labels are, or else as an earlier model's.
    label_counts = files.count_classes(is_multilabel)
    classes = sorted(label_counts)
    class_names = []
    for path, model in zip(model_paths, open_models, strict=True):
        class_names.append(match_class_names(model.classes, classes))
        check_known_labels(path, class_names[-1], label_counts)
        classes = list(dict.fromkeys(classes + class_names[-1]))

    table = ImageTable({"test": files}, classes, Path(), is_multilabel=is_multilabel)
    results = [predict_files(model, files) for model in open_models]
    rows, left_out = select_rows(table, results)
    group_keys = [f"group {table.groups[row]}" if table.groups[row] else f"row {row}" for row in rows]
    images = EvaluationSet(
        subset=subset,
        classes=classes,
        paths=[table.get_path(row) for row in rows],
        labels=table.encode_labels(np.array(rows)),
        duplicate_groups=np.unique(group_keys, return_inverse=True)[1],
        left_out=left_out | {path: reason for path, reason in files.skip_reasons.items() if reason == NO_LABEL_REASON},
    )
    class_indices = {name: index for index, name in enumerate(classes)}
    columns = [[class_indices[name] for name in names] for names in class_names]
    if is_multilabel:
        outputs = [
            align_outputs(result.stack_outputs(rows), indices, len(classes))
            for result, indices in zip(results, columns, strict=True)
        ]
        return [
            summarize_outputs(path, images, outputs[index], outputs[0] if index else None)
            for index, path in enumerate(model_paths)
        ]
    predictions = [
        np.take(indices, [result.predictions[row] for row in rows])
        for result, indices in zip(results, columns, strict=True)
    ]
    return [
        summarize_predictions(path, images, predictions[index], predictions[0] if index else None)
        for index, path in enumerate(model_paths)
    ]


def list_files(
    settings: ImagesConfig, subset: str | None, classes: list[str], is_multilabel: bool
) -> tuple[str | None, ImageFiles]:
    """Return the selected subset's name and files. Of nested directories, the level that names `classes` is used."""

    def list_level(class_level: str) -> tuple[str | None, ImageFiles]:
        subsets = list_labeled_subsets(settings.model_copy(update={"class_level": class_level}), Path(), is_multilabel)
        names = [name for name, key in SUBSET_KEYS.items() if key in subsets]
        if subset and subset not in names:
            raise UserError(f"subset={subset!r} (--subset) must be one of those in `labeled`: {', '.join(names)}.")
        name = subset or names[0]
        return None if names == ["train"] else name, subsets[SUBSET_KEYS[name]]

    def count_unknown_labels(listing: tuple[str | None, ImageFiles]) -> int:
        label_counts = listing[1].count_classes(is_multilabel)
        known_labels = set(match_class_names(classes, label_counts))
        return sum(count for label, count in label_counts.items() if label not in known_labels)

    top_listing = list_level("top")
    if not count_unknown_labels(top_listing):
        return top_listing
    return min(top_listing, list_level("leaf"), key=count_unknown_labels)


def check_known_labels(model_path: str, classes: list[str], label_counts: Counter[str]) -> None:
    """Warn of the labels that are not among `classes`, and raise UserError if none is."""
    class_set = set(classes)
    unknown_counts = Counter({label: count for label, count in label_counts.items() if label not in class_set})
    items = [f"{label}: {count:,} images" for label, count in unknown_counts.most_common()]
    if label_counts and unknown_counts == label_counts:
        heading = f"no label is among the classes of {model_path} ({', '.join(classes[:20])}):"
        raise UserError(format_error_list(heading, items, MAX_LISTED_ITEMS))
    if items:
        heading = f"{model_path} has no class for these labels, so their images count as its errors:"
        logger.warning(format_error_list(heading, items, MAX_LISTED_ITEMS))


def predict_files(model: InferenceModel, files: ImageFiles) -> FilePredictions:
    """Decode `files` as `prepare` did for `model`, and classify them in bounded memory."""
    metadata = model.metadata

    def decode_file(path: str) -> tuple[np.ndarray, str]:
        image = read_image(path, metadata.decode_shape, metadata.bit_depth)
        return resize_to_array(image, metadata.decode_shape, metadata.resize_transform), hash_pixels(image)

    result = FilePredictions({}, {}, {}, {})
    decoded_files = enumerate(map_image_files(files.iter_paths(), decode_file))
    with track_progress("evaluating", len(files)) as advance:
        for batch in batched(decoded_files, model.batch_size, strict=False):
            pixels = {}
            for row, (_, decoded) in batch:
                if isinstance(decoded, str):
                    result.errors[row] = decoded
                else:
                    pixels[row], result.pixel_hashes[row] = decoded
            if pixels:
                logits = model.compute_logits(np.stack(list(pixels.values())))
                result.predictions.update(zip(pixels, metadata.task.decode_labels(logits), strict=True))
                if metadata.task.is_multilabel:
                    result.logits.update(zip(pixels, logits, strict=True))
            advance(len(batch))
    return result


def select_rows(table: ImageTable, results: list[FilePredictions]) -> tuple[list[int], dict[str, str]]:
    """Return the rows to evaluate, and the reason for each other path. Duplicates are treated as in `prepare`."""
    errors = {row: error for result in results for row, error in result.errors.items()}
    # An unreadable row gets a value that no other row has.
    pixel_hashes = np.array([results[0].pixel_hashes.get(row, str(row)) for row in range(len(table))], bytes)
    exact_duplicates = find_first_equal(pixel_hashes, np.arange(len(table)))
    resolve_duplicate_labels(table, exact_duplicates)
    reasons = describe_exact_duplicates(table, exact_duplicates) | errors
    left_out = {table.get_path(row): reason for row, reason in sorted(reasons.items())}

    rows = [row for row in range(len(table)) if row not in reasons]
    if not rows:
        items = [f"{path}: {reason}" for path, reason in left_out.items()]
        raise UserError(format_error_list("no image is left to evaluate:", items, MAX_LISTED_ITEMS))
    if errors:
        items = [f"{table.get_path(row)}: {error}" for row, error in errors.items()]
        heading = f"{len(errors):,} of {len(table):,} images cannot be read, and are left out:"
        logger.warning(format_error_list(heading, items, MAX_LISTED_ITEMS))
    return rows, left_out
