"""Summarise a prepared data set: a grid of sample images, class counts, file lists and console messages."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from stillhouse.csv_escaping import escape_text
from stillhouse.data.class_names import NEGATIVE_LABEL, format_class_counts
from stillhouse.data.discovery import UNSUPPORTED_TYPE_REASON
from stillhouse.data.label_files import INVENTORY_COLUMNS
from stillhouse.data.prepared import NEGATIVES, SUBSETS, PreparedDataset, convert_to_pil_image
from stillhouse.data.sources.base import FileInventory
from stillhouse.errors import format_error_list
from stillhouse.evaluation.metrics import count_class_images

TILE_SIDE = 64
TILE_PITCH = TILE_SIDE + 2
GRID_COLUMN_COUNT = 12
MAX_GRID_CLASSES = 20
MAX_WARNING_ITEMS = 20
MIN_USEFUL_CLASS_SIZE = 10
# By subset: the largest count of a class that is too rare, its warning, and that of a class that every image has.
CLASS_WARNINGS = {
    "labeled": (
        2,
        "these classes have fewer than 3 training images, so the model will seldom predict them:",
        "every training image has these classes, so the model cannot learn their absence:",
    ),
    "val": (
        0,
        "no validation image has these classes, so model selection ignores them:",
        "every validation image has these classes, so their false positives cannot be measured:",
    ),
    "test": (
        0,
        "no test image has these classes, so mean average precision omits them:",
        "every test image has these classes, so their average precision is 100% for any model:",
    ),
}


def save_overview(data: PreparedDataset, inventory: FileInventory, output_directory: Path) -> None:
    """Write samples.png, class_counts.csv, left_out.csv and files.csv. This consumes `inventory.files`."""
    save_sample_grid(data, output_directory / "samples.png")
    save_class_counts(data, output_directory / "class_counts.csv")
    reasons = inventory.exclusion_reasons | inventory.skip_reasons
    save_table(output_directory / "left_out.csv", ["file", "reason"], reasons.items())
    save_table(output_directory / "files.csv", INVENTORY_COLUMNS, inventory.files)


def format_data_summary(data: PreparedDataset, inventory: FileInventory, output_directory: Path) -> str:
    """Format the counts of classes, images and unused files. `output_directory` is that of `save_overview`."""
    # These subsets together are the `labeled` that was given, whose counts `init` prints.
    counts = count_classes(data, "labeled", *inventory.split_off)
    class_counts = format_class_counts({name: counts[name] for name in data.classes})
    if NEGATIVE_LABEL in counts.keys() - data.classes:
        class_counts += f"; {counts[NEGATIVE_LABEL]:,} images have no class"
    image_counts = {subset: len(data.get_images(subset)) for subset in (*SUBSETS, NEGATIVES)}
    lines = [
        class_counts,
        "images: " + ", ".join(f"{count:,} {subset}" for subset, count in image_counts.items() if count),
    ]

    reasons_path = output_directory / "left_out.csv"
    if inventory.added_label_count:
        lines.append(f"used {inventory.added_label_count:,} added labels")
        lines += iter_added_class_notes(data, inventory.added_classes)
    if inventory.exclusion_reasons:
        lines.append(f"left out {len(inventory.exclusion_reasons):,} images, with the reasons in {reasons_path}")
    if inventory.skip_reasons:
        file_types = format_skipped_file_types(inventory.skip_reasons)
        lines.append(f"skipped {len(inventory.skip_reasons):,} files ({file_types}), listed in {reasons_path}")
    return "\n".join(lines)


def count_classes(data: PreparedDataset, *subsets: str) -> Counter[str]:
    """The number of images of each class in `subsets` and, if they are multi-label, of NEGATIVE_LABEL."""
    classes = data.classes
    counts: Counter[str] = Counter()
    for labels in map(data.get_labels, subsets):
        if labels is None:
            continue
        class_counts = count_class_images(labels, len(classes))
        counts.update(dict(zip(classes, class_counts.tolist(), strict=True)))
        if labels.ndim > 1:
            counts[NEGATIVE_LABEL] += int((~labels.any(1)).sum())
    return counts


def iter_added_class_notes(data: PreparedDataset, added_classes: Sequence[str]) -> Iterator[str]:
    label_counts = count_classes(data, "labeled", "val")
    test_counts = count_classes(data, "test")
    for name in added_classes:
        note = f"new class {name!r}: {label_counts[name]:,} labelled"
        if label_counts[name] < MIN_USEFUL_CLASS_SIZE:
            note += f", and with fewer than {MIN_USEFUL_CLASS_SIZE} the model will seldom predict it"
        if not test_counts[name]:
            note += "; it has no test image, so no accuracy covers it"
        yield note


def iter_class_warnings(data: PreparedDataset) -> Iterator[str]:
    """Name the classes of a multi-label data set that cannot be learned or measured."""
    for subset, (max_rare_count, rare_message, constant_message) in CLASS_WARNINGS.items():
        labels = data.get_labels(subset)
        if labels is None or labels.ndim == 1:
            continue
        counts = dict(zip(data.classes, labels.sum(0).tolist(), strict=True))
        rare_names = [name for name, count in counts.items() if count <= max_rare_count]
        constant_names = [name for name, count in counts.items() if count == len(labels)]
        for message, names in ((rare_message, rare_names), (constant_message, constant_names)):
            if names:
                yield format_error_list(message, names, MAX_WARNING_ITEMS)


def list_data_warnings(inventory: FileInventory) -> list[str]:
    """Return a message for unused added labels and one for label conflicts, where `inventory` has any."""
    warnings = []
    if inventory.unused_labels:
        heading = f"{len(inventory.unused_labels):,} added labels were not used:"
        warnings.append(format_error_list(heading, inventory.unused_labels, MAX_WARNING_ITEMS))
    if inventory.label_conflicts:
        heading = f"{len(inventory.label_conflicts):,} pairs of duplicate images have different labels:"
        warnings.append(format_error_list(heading, inventory.label_conflicts, MAX_WARNING_ITEMS))
    return warnings


def format_skipped_file_types(skip_reasons: dict[str, str]) -> str:
    file_counts: Counter[str] = Counter()
    for path, reason in skip_reasons.items():
        if reason == UNSUPPORTED_TYPE_REASON:
            file_counts[Path(path).suffix.lower() or "with no extension"] += 1
        else:
            file_counts["images with no label"] += 1
    return ", ".join(f"{count:,} {file_type}" for file_type, count in file_counts.most_common(5))


def save_sample_grid(data: PreparedDataset, path: Path) -> None:
    """Draw one row for each class, in the order of class_counts.csv, and a last row of unlabelled images.

    In a multi-label data set, a row of images with no class precedes the last.
    """
    rows = []
    labels = data.get_labels("labeled")
    if labels is not None:
        labeled_images = data.get_images("labeled")
        class_indices = range(min(MAX_GRID_CLASSES, len(data.classes)))
        if labels.ndim == 1:
            masks = [labels == index for index in class_indices]
        else:
            masks = [*(labels[:, index] for index in class_indices), ~labels.any(1)]
        rows += [labeled_images[np.flatnonzero(mask)[:GRID_COLUMN_COUNT]] for mask in masks]
    unlabeled_images = data.get_images("unlabeled")
    if len(unlabeled_images):
        rows.append(unlabeled_images[:GRID_COLUMN_COUNT])

    grid = Image.new("RGB", (GRID_COLUMN_COUNT * TILE_PITCH, len(rows) * TILE_PITCH), "white")
    for y, row in enumerate(rows):
        for x, pixels in enumerate(row):
            tile = convert_to_pil_image(pixels).resize((TILE_SIDE, TILE_SIDE), Image.Resampling.BOX)
            grid.paste(tile, (x * TILE_PITCH, y * TILE_PITCH))
    grid.save(path)


def save_class_counts(data: PreparedDataset, path: Path) -> None:
    counts = {subset: count_classes(data, subset) for subset in SUBSETS if data.get_labels(subset) is not None}
    names = dict.fromkeys(chain(data.classes, *counts.values()))
    save_table(path, ["class", *counts], ([name, *(column[name] for column in counts.values())] for name in names))


def save_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([escape_text(str(cell)) for cell in row] for row in rows)
