"""Recognise multi-label data. A few images with several labels are labelling errors, which other checks report."""

import filecmp
import logging
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from stillhouse.config import ImagesConfig
from stillhouse.data.class_names import MULTILABEL_OPTION, check_class_names
from stillhouse.data.discovery import list_subsets
from stillhouse.data.image_listing import ImageFiles
from stillhouse.data.label_delimiters import SPACE, are_combinations
from stillhouse.data.label_sets import LABEL_SEPARATOR, split_label
from stillhouse.errors import UserError

logger = logging.getLogger(__name__)

# Of the images that have a class, at least this fraction and this number must have several.
MIN_MULTILABEL_FRACTION = 0.1
MIN_MULTILABEL_COUNT = 3
MAX_COMPARED_FILES = 200


def detect_multilabel(settings: ImagesConfig) -> str | None:
    """Return the evidence that the labels of `settings` are multi-label, if it is unambiguous."""
    settings = settings.model_copy(update={"unlabeled": None})
    if not settings.label_delimiter:
        with suppress(UserError):  # it is raised again later, unless the data is multi-label
            return inspect_single_labels(settings)
    try:
        return inspect_label_sets(list(list_subsets(settings, Path(), is_multilabel=True).values()))
    except UserError:
        return None


def inspect_single_labels(settings: ImagesConfig) -> str | None:
    """Raises UserError if the files cannot be read with one label each."""
    subset_files = list(list_subsets(settings, Path()).values())
    if any(files.label_form == "annotations" for files in subset_files):
        return "the labels are object annotations"
    for files in subset_files:
        if files.label_form == "directories" and has_copies_across_classes(files):
            return "images are in several class directories"
    if not settings.classes:
        class_counts = [files.count_classes(is_multilabel=False) for files in subset_files]
        if class_counts:
            check_class_names(sum(class_counts[1:], class_counts[0]))
        names = {name for counts in class_counts for name in counts}
        if any(are_combinations(names, delimiter) for delimiter in (SPACE, ",", "|", LABEL_SEPARATOR)):
            logger.warning(
                f"the {len(names):,} class names, such as {max(sorted(names), key=len)!r}, are combinations of fewer "
                f"words. If each word is a class, {MULTILABEL_OPTION}."
            )
    return None


def inspect_label_sets(subset_files: list[ImageFiles]) -> str | None:
    if any(files.label_form == "annotations" for files in subset_files):
        return "the labels are object annotations"
    labels = [label for files in subset_files for label in files.labels if split_label(label)]
    multilabel_count = sum(LABEL_SEPARATOR in label for label in labels)
    if multilabel_count < max(MIN_MULTILABEL_COUNT, MIN_MULTILABEL_FRACTION * len(labels)):
        return None
    distinct_labels = set(labels)
    classes = {name for label in distinct_labels for name in split_label(label)}
    # `red`, `car` and `red car` may be three classes, so spaces count only in many combinations.
    if subset_files[0].label_delimiter == SPACE and len(distinct_labels) < 2 * len(classes):
        return None
    return f"{multilabel_count:,} images have several labels"


def has_copies_across_classes(files: ImageFiles) -> bool:
    """Estimate from a sample whether many files have a copy, of the same name, in another class's directory."""
    rows_by_name = defaultdict(list)
    for row, name in enumerate(files.names):
        rows_by_name[name.rpartition("/")[2]].append(row)
    repeated = [rows for rows in rows_by_name.values() if files.labels[rows[0]] != files.labels[rows[-1]]]
    sample = repeated[:: len(repeated) // MAX_COMPARED_FILES + 1]
    copy_count = 0
    for rows in sample:
        with suppress(OSError):  # `prepare` lists the unreadable files
            first, last = (files.directory / files.names[row] for row in (rows[0], rows[-1]))
            copy_count += filecmp.cmp(first, last, shallow=False)
    estimated_count = copy_count * len(repeated) / max(len(sample), 1)
    return estimated_count >= max(MIN_MULTILABEL_COUNT, MIN_MULTILABEL_FRACTION * (len(files) - estimated_count))
