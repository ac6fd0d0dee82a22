"""The `images` source: decode, deduplicate and split a user's image files, and apply added labels."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from stillhouse.config import ImagesConfig
from stillhouse.config.base import MAX_CLASSES
from stillhouse.csv_escaping import escape_path
from stillhouse.data.arrays import copy_rows, keep_rows
from stillhouse.data.class_names import (
    MULTILABEL_OPTION,
    MULTILABEL_REMEDY,
    NEGATIVE_LABEL,
    check_class_names,
    check_spellings,
    find_added_classes,
    is_label_list,
)
from stillhouse.data.decoding import decode_to_disk
from stillhouse.data.deduplication import SIGNATURE
from stillhouse.data.discovery import list_subsets, sample_paths
from stillhouse.data.image_listing import ImageFiles
from stillhouse.data.image_table import EXCLUDED, HELD_OUT, UNLABELED, ImageHashes, ImageTable
from stillhouse.data.label_sets import split_label
from stillhouse.data.label_store import AddedLabel, read_added_labels
from stillhouse.data.prepared import LABELABLE_SUBSETS, LABELED_SUBSETS, NEGATIVES, NO_LABEL, SUBSETS, PreparedDataset
from stillhouse.data.sources.base import FileInventory
from stillhouse.data.splitting import MIN_EVALUATION_IMAGES, SplitAssignment, assign_splits, check_listed_class_sizes
from stillhouse.errors import UserError, format_error_list
from stillhouse.files import hash_file, require_disk_space
from stillhouse.inference.bit_depth import BIT_DEPTH_OPTION, find_bit_depth
from stillhouse.inference.image_io import map_image_files
from stillhouse.inference.resizing import FULL_BIT_DEPTH, ResizeTransform
from stillhouse.layout import ProjectLayout

BIT_DEPTH_SAMPLE_SIZE = 200


def list_classes(settings: ImagesConfig, root: Path, is_multilabel: bool = False) -> list[str]:
    added_labels = read_added_labels(ProjectLayout(root, root), settings, is_multilabel)
    subset_files = list_subsets(settings, root, is_multilabel)
    classes, added_classes = find_all_classes(settings, subset_files, added_labels, is_multilabel)
    return classes + added_classes


def count_images(settings: ImagesConfig, root: Path, is_multilabel: bool = False) -> dict[str, int]:
    """Count the files of each given subset, before deduplication and splitting."""
    return {subset: len(files) for subset, files in list_subsets(settings, root, is_multilabel).items()}


def prepare_dataset(
    settings: ImagesConfig, data: PreparedDataset, root: Path, is_multilabel: bool = False
) -> FileInventory:
    layout = ProjectLayout(root, root)
    added_labels = read_added_labels(layout, settings, is_multilabel)
    subset_files = list_subsets(settings, root, is_multilabel)
    classes, added_classes = find_all_classes(settings, subset_files, added_labels, is_multilabel)
    if is_multilabel:
        subset_files |= {
            subset: sort_by_content(subset_files[subset]) for subset in LABELED_SUBSETS if subset in subset_files
        }
    table = ImageTable(subset_files, classes, root, added_classes, is_multilabel)
    if settings.labeled:
        check_listed_class_sizes(table)
    if not settings.bit_depth:
        require_full_bit_depth(subset_files)
    require_disk_space(len(table) * (2 * math.prod(settings.shape) + SIGNATURE.itemsize), "lower `prepare.size`")

    bit_depth = settings.bit_depth or FULL_BIT_DEPTH
    hashes = decode_to_disk(table, settings.shape, bit_depth, ResizeTransform(**settings.framing), data)
    assignment = assign_splits(table, hashes, settings)
    moved_rows, unused_labels = apply_added_labels(added_labels, table, hashes, assignment)
    check_subset_sizes(assignment.subset_indices, settings)

    write_images(table, assignment.subset_indices, settings, data)
    rows_by_subset = move_rows(assignment.subset_indices, moved_rows, data)
    for subset in LABELED_SUBSETS:
        rows = rows_by_subset[subset]
        labeled_rows = rows[table.labels[rows] != NO_LABEL]
        labels = table.encode_labels(labeled_rows)
        if is_multilabel and len(labels) and not labels.any():
            raise UserError(
                f"none of the {len(labels):,} {subset} images has a class. Label more images that have one."
            )
        data.write_labels(subset, labels, assignment.duplicate_groups[labeled_rows])
    data.write_classes(table.classes)

    exclusions = sorted(assignment.exclusion_reasons.items())
    return FileInventory(
        files=iter_file_records(table, rows_by_subset),
        exclusion_reasons={escape_path(table.get_path(row)): reason for row, reason in exclusions},
        skip_reasons=collect_skip_reasons(subset_files, layout),
        label_conflicts=assignment.label_conflicts,
        added_label_count=len(added_labels) - len(unused_labels),
        added_classes=table.added_classes,
        unused_labels=unused_labels,
        split_off=table.missing_subsets if settings.labeled else [],
    )


def sort_by_content(files: ImageFiles) -> ImageFiles:
    """Sort by file hash. An image in several class directories has no one path, and the order must not depend on it."""

    def read_hash(path: str) -> str:
        try:
            return hash_file(Path(path))
        except OSError:  # decoding reports it
            return ""

    hashes = [file_hash for _, file_hash in map_image_files(files.iter_paths(), read_hash)]
    return files.select_rows(sorted(range(len(files)), key=hashes.__getitem__))


def find_all_classes(
    settings: ImagesConfig, subset_files: dict[str, ImageFiles], added_labels: list[AddedLabel], is_multilabel: bool
) -> tuple[list[str], list[str]]:
    """Return the classes of `subset_files`, and those that `added_labels` introduce, which follow them."""
    labels = {entry.label for entry in added_labels if entry.content}
    names = sorted({name for label in labels for name in split_label(label)} if is_multilabel else labels)
    classes = find_classes(settings, subset_files, is_multilabel, names)
    try:
        return classes, find_added_classes(names, classes)
    except UserError as error:
        raise UserError(f"{settings.added_labels}: {error}") from None


def find_classes(
    settings: ImagesConfig, subset_files: dict[str, ImageFiles], is_multilabel: bool, added_names: Collection[str] = ()
) -> list[str]:
    """Return `settings.classes`, or else the sorted classes of the labelled subset, or else those of val and test.

    Any other class is an error, unless it is in `added_names`.
    """
    counts_by_subset = {subset: files.count_classes(is_multilabel) for subset, files in subset_files.items()}
    class_counts = sum(counts_by_subset.values(), Counter[str]())
    if not settings.classes:
        check_names = check_spellings if is_multilabel else check_class_names
        check_names(class_counts)
    classes = settings.classes or sorted(counts_by_subset.get("labeled", class_counts))

    errors = []
    for subset, counts in counts_by_subset.items():
        errors += [f"{name} (in {subset})" for name in sorted(counts.keys() - {*classes, *added_names})]
    if errors:
        message = format_error_list(f"these labels are not among the classes ({', '.join(classes[:20])}):", errors)
        has_lists = not is_multilabel and any(is_label_list(name, classes) for name in class_counts)
        raise UserError(f"{message}\n{MULTILABEL_REMEDY}" if has_lists else message)
    min_count = 1 if is_multilabel else 2
    if not min_count <= len(classes) <= MAX_CLASSES:
        remedy = f" To detect whether one class is present, {MULTILABEL_OPTION}." if len(classes) == 1 else ""
        raise UserError(f"there must be {min_count} to {MAX_CLASSES:,} classes, not {len(classes):,}.{remedy}")
    return classes


def detect_bit_depth(subset_files: dict[str, ImageFiles]) -> int:
    """Estimate `prepare.bit_depth` from a sample of the files."""
    return find_bit_depth(sample_paths(subset_files, BIT_DEPTH_SAMPLE_SIZE))


def require_full_bit_depth(subset_files: dict[str, ImageFiles]) -> None:
    """A lower bit depth must be an explicit setting, because `predict` has to scale other files identically."""
    bit_depth = detect_bit_depth(subset_files)
    if bit_depth < FULL_BIT_DEPTH:
        raise UserError(
            f"the 16-bit files seem to use only {bit_depth} bits, and would decode too dark. "
            f"Set {BIT_DEPTH_OPTION} to {bit_depth}, or to 16 if the images are that dark."
        )


def check_subset_sizes(subset_indices: np.ndarray, settings: ImagesConfig) -> None:
    for subset in ("labeled" if settings.labeled else "unlabeled", "val", "test"):
        image_count = np.count_nonzero(subset_indices == SUBSETS.index(subset))
        if image_count < MIN_EVALUATION_IMAGES:
            raise UserError(
                f"{image_count} {subset} images are left after splitting and deduplication, and the minimum is "
                f"{MIN_EVALUATION_IMAGES}. Add more images."
            )


def apply_added_labels(
    added_labels: list[AddedLabel], table: ImageTable, hashes: ImageHashes, assignment: SplitAssignment
) -> tuple[dict[str, list[int]], list[str]]:
    """Update `table.labels` in place, after the split, and exclude from `assignment` the rows that lose their label.

    No row moves to val or test, because images that were selected for their uncertainty are a biased sample.

    Returns:
        The rows that move to `labeled` and to NEGATIVES, and a message for each label that was not applied.
    """
    identified = [entry for entry in added_labels if entry.content]
    rows_by_file_hash = index_rows(hashes.file_hashes, {entry.file_hash for entry in identified})
    rows_by_pixel_hash = index_rows(hashes.pixel_hashes, {entry.pixel_hash for entry in identified})
    moved_rows: dict[str, list[int]] = {"labeled": [], NEGATIVES: []}
    unused_labels = []
    for entry in added_labels:
        if not entry.content:
            unused_labels.append(f"{entry.path}: no such file")
            continue
        row = rows_by_file_hash.get(entry.file_hash, rows_by_pixel_hash.get(entry.pixel_hash))
        if row is None:
            unused_labels.append(f"{entry.path}: no image has this content")
            continue
        row = int(assignment.exact_duplicates[row])  # the one that deduplication keeps
        subset_index = assignment.subset_indices[row]
        # In a multi-label data set, "no class" is a label like any other.
        is_negative = entry.label == NEGATIVE_LABEL and not (table.is_multilabel or entry.label in table.classes)
        label = "" if is_negative else entry.label
        if subset_index == EXCLUDED:
            unused_labels.append(f"{table.get_path(row)}: {assignment.exclusion_reasons[row]}")
        elif subset_index in (UNLABELED, HELD_OUT):
            table.set_label(row, label)
            moved_rows[NEGATIVES if is_negative else "labeled"].append(row)
        elif is_negative:
            table.set_label(row, label)
            assignment.subset_indices[row] = EXCLUDED
            assignment.exclusion_reasons[row] = f"has the added label {NEGATIVE_LABEL}"
        elif table.labels[row] != NO_LABEL:
            table.set_label(row, label)
        else:
            subset = SUBSETS[subset_index]
            unused_labels.append(f"{table.get_path(row)}: in {subset}, whose other images have no labels")
    return moved_rows, unused_labels


def index_rows(hashes: np.ndarray, hex_digests: set[str]) -> dict[str, int]:
    """Map each of `hex_digests` that occurs in `hashes` to a row that has it."""
    digests = np.array([bytes.fromhex(digest) for digest in hex_digests], hashes.dtype)
    rows = np.flatnonzero(np.isin(hashes, digests))
    # A slice keeps the trailing zero bytes that a scalar index would strip.
    return {hashes[row : row + 1].tobytes().hex(): int(row) for row in rows}


def write_images(table: ImageTable, subset_indices: np.ndarray, settings: ImagesConfig, data: PreparedDataset) -> None:
    """Copy the split-off rows out of the arrays that `decode_to_disk` wrote, and then compact those arrays."""

    def find_source_rows(source: str, subset: str) -> np.ndarray:
        is_in_source = table.sources == SUBSETS.index(source)
        return np.flatnonzero(subset_indices[is_in_source] == SUBSETS.index(subset))

    for subset in SUBSETS:
        if subset in table.subset_files:
            continue
        source = "labeled" if settings.labeled and subset != "held_out" else "unlabeled"
        rows = find_source_rows(source, subset)
        if len(rows):
            copy_rows(data.get_images_path(source), rows, data.get_images_path(subset))
        else:
            data.write_subset(subset, np.zeros((0, *settings.shape), np.uint8))
    for subset in table.subset_files:
        keep_rows(data.get_images_path(subset), find_source_rows(subset, subset))


def move_rows(
    subset_indices: np.ndarray, moved_rows: dict[str, list[int]], data: PreparedDataset
) -> dict[str, np.ndarray]:
    """Record in `data` that `moved_rows` are in the subsets that are their keys. Returns each subset's table rows."""
    rows = {subset: np.flatnonzero(subset_indices == index) for index, subset in enumerate(SUBSETS)}
    rows["left_out"] = np.flatnonzero(subset_indices == EXCLUDED)
    rows[NEGATIVES] = np.zeros(0, np.int64)
    added_rows = {}
    for source in LABELABLE_SUBSETS:
        stored_rows = rows[source]
        for target, target_rows in moved_rows.items():
            added_rows[source, target] = np.flatnonzero(np.isin(stored_rows, target_rows))
            rows[target] = np.concatenate([rows[target], stored_rows[added_rows[source, target]]])
            rows[source] = np.setdiff1d(rows[source], target_rows)
    data.write_added_rows(added_rows)
    return rows


def iter_file_records(table: ImageTable, rows_by_subset: dict[str, np.ndarray]) -> Iterator[tuple[str, str, str]]:
    for subset, rows in rows_by_subset.items():
        for row in map(int, rows):
            yield escape_path(table.get_path(row)), subset, table.get_label(row)


def collect_skip_reasons(subset_files: dict[str, ImageFiles], layout: ProjectLayout) -> dict[str, str]:
    skip_reasons = {}
    for files in subset_files.values():
        for path, reason in files.skip_reasons.items():
            skip_reasons[escape_path(layout.format_path(Path(path)))] = reason
    return skip_reasons
