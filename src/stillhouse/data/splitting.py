"""Assign images to subsets.

User images are split by a hash of their duplicate group, so that adding or removing other images does not move them.
A duplicate group is a connected component of exact duplicates, near-duplicates and rows with the same group name.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from stillhouse.config import ImagesConfig
from stillhouse.data.exact_duplicates import describe_exact_duplicates, find_first_equal, resolve_duplicate_labels
from stillhouse.data.image_table import EXCLUDED, HELD_OUT, LABELED, TEST, UNLABELED, VAL, ImageHashes, ImageTable
from stillhouse.data.prepared import NO_LABEL, SUBSETS
from stillhouse.errors import UserError, format_error_list

SOURCE_PRIORITIES = {TEST: 0, VAL: 1, LABELED: 2, UNLABELED: 3}  # the lowest value takes precedence
MIN_EVALUATION_IMAGES = 2
TRAINING_PART = 0


@dataclass(frozen=True)
class SplitAssignment:
    """Each array has one entry for each row of an ImageTable."""

    subset_indices: np.ndarray  # an index into SUBSETS, or EXCLUDED
    duplicate_groups: np.ndarray  # the representative (highest-priority) row of the duplicate group
    exact_duplicates: np.ndarray  # the highest-priority row with the same pixels
    exclusion_reasons: dict[int, str]  # by excluded row
    label_conflicts: list[str]


def assign_splits(table: ImageTable, hashes: ImageHashes, settings: ImagesConfig) -> SplitAssignment:
    """Assign each row of `table` to a subset, or exclude it, so that no duplicate group leaks into evaluation."""
    priority_order = sort_by_priority(table, hashes)
    exact_duplicates = find_first_equal(hashes.pixel_hashes, priority_order)
    duplicate_groups = find_duplicate_groups(table, hashes.near_duplicates, exact_duplicates, priority_order)
    given_labels = table.labels.copy()
    conflicting_pairs = resolve_duplicate_labels(table, exact_duplicates)
    exclusion_reasons = describe_exact_duplicates(table, exact_duplicates)
    is_kept = np.ones(len(table), bool)
    is_kept[list(exclusion_reasons)] = False

    group_subsets = _assign_group_subsets(table, hashes, duplicate_groups, is_kept, settings)
    has_lower_priority = table.sources != table.sources[duplicate_groups]
    subset_indices = np.where(has_lower_priority, table.sources, group_subsets)
    # A group that is evaluated on is not also trained on, whichever subsets its rows were given in.
    for row in np.flatnonzero(is_kept & has_lower_priority & (group_subsets != LABELED)).tolist():
        relation = "a copy of, or in one group with," if table.groups[row] else "a copy of"
        representative_path = table.get_path(duplicate_groups[row])
        exclusion_reasons[row] = f"{relation} {representative_path}, which is in {SUBSETS[group_subsets[row]]}"
    subset_indices[list(exclusion_reasons)] = EXCLUDED

    label_conflicts = _describe_label_conflicts(table, given_labels, conflicting_pairs)
    near_pairs = exact_duplicates[hashes.near_duplicates] if table.is_multilabel else hashes.near_duplicates
    label_conflicts += _describe_label_conflicts(table, table.labels, near_pairs)
    return SplitAssignment(subset_indices, duplicate_groups, exact_duplicates, exclusion_reasons, label_conflicts)


def sort_by_priority(table: ImageTable, hashes: ImageHashes) -> np.ndarray:
    """Return the row indices, sorted by source subset (test first), then by descending size, then by file hash.

    Crops and thumbnails are smaller than their original, so adding one does not change the original's subset.
    """
    priorities = np.zeros(len(table), np.int8)
    for source, priority in SOURCE_PRIORITIES.items():
        priorities[table.sources == source] = priority
    return np.lexsort((hashes.file_hashes, -hashes.pixel_counts, priorities))


def find_duplicate_groups(
    table: ImageTable, near_duplicates: np.ndarray, exact_duplicates: np.ndarray, priority_order: np.ndarray
) -> np.ndarray:
    """Return the representative row of each row's duplicate group, (row_count,).

    Args:
        near_duplicates: (pair_count, 2) row indices.
        exact_duplicates: (row_count,) a row with the same pixels as each row.
        priority_order: (row_count,) the result of `sort_by_priority`.
    """
    rows = np.arange(len(table))
    first_rows: dict[str, int] = {}
    same_group_rows = rows.copy()
    for row, group in enumerate(table.groups):
        if group:
            same_group_rows[row] = first_rows.setdefault(group, row)

    starts = np.concatenate([near_duplicates[:, 0], rows, rows])
    ends = np.concatenate([near_duplicates[:, 1], exact_duplicates, same_group_rows])
    is_edge = starts != ends
    graph = coo_array((np.ones(is_edge.sum()), (starts[is_edge], ends[is_edge])), shape=(len(rows), len(rows)))
    _, components = connected_components(graph, directed=False)
    return find_first_equal(components, priority_order)


def check_class_sizes(table: ImageTable, rows: np.ndarray, groups: np.ndarray) -> None:
    """Require a sample of each class for training and each missing subset. Each of `groups`, by row, is a sample.

    A rare class of a multi-label data set cannot be removed as a directory can, so it needs only a training sample.
    """
    min_count = 1 if table.is_multilabel else len(table.missing_subsets) + 1
    indices, class_indices = table.list_memberships(rows)
    stratum_count = len(table.classes) + 1
    sample_classes = np.unique(groups[indices] * stratum_count + class_indices) % stratum_count
    required_class_count = len(table.classes) - len(table.added_classes)
    counts = np.bincount(sample_classes, minlength=required_class_count)[:required_class_count]
    errors = [f"{table.classes[label]}: {counts[label]}" for label in np.flatnonzero(counts < min_count)]
    if errors:
        heading = f"each class needs {min_count} or more distinct labelled images (a duplicate group counts as one):"
        raise UserError(format_error_list(heading, errors))


def check_listed_class_sizes(table: ImageTable) -> None:
    """`check_class_sizes` before decoding, where each labelled file counts as a sample."""
    rows = np.flatnonzero(table.sources == LABELED)
    check_class_sizes(table, rows, rows)


def _assign_group_subsets(
    table: ImageTable, hashes: ImageHashes, duplicate_groups: np.ndarray, is_kept: np.ndarray, settings: ImagesConfig
) -> np.ndarray:
    """Return the subset index of each row's duplicate group, (row_count,)."""
    subset_indices = table.sources.copy()  # read and written only at representative rows

    def split_source(source: int, fractions: dict[int, float], salt: str) -> None:
        rows = np.flatnonzero(is_kept & (table.sources == source) & (subset_indices[duplicate_groups] == source))
        if source == LABELED:
            check_class_sizes(table, rows, duplicate_groups[rows])
        indices, labels = table.list_memberships(rows)
        groups = duplicate_groups[rows[indices]]
        if len(rows) and any(fractions.values()):
            min_group_count: int | list[int] = 1 if source == LABELED else MIN_EVALUATION_IMAGES
            if source == LABELED and table.is_multilabel:
                # One image may have every class, so a further stratum of all images sets the minimum size of a subset.
                stratum_count = len(table.classes) + 1
                groups = np.concatenate([groups, duplicate_groups[rows]])
                labels = np.concatenate([labels, np.full(len(rows), stratum_count)])
                min_group_count = [1] * stratum_count + [MIN_EVALUATION_IMAGES]
            hash_values = hash_to_unit_interval(table, hashes, salt)
            parts = split_by_hash(groups, labels, hash_values, list(fractions.values()), min_group_count)
            subset_indices[groups] = np.array([source, *fractions])[parts]

    evaluation_fractions = {
        TEST: settings.test_share if "test" in table.missing_subsets else 0.0,
        VAL: settings.val_share if "val" in table.missing_subsets else 0.0,
    }
    split_source(LABELED if settings.labeled else UNLABELED, evaluation_fractions, f"{settings.seed}")
    split_source(UNLABELED, {HELD_OUT: settings.held_out_share}, f"{settings.seed} held out")
    return subset_indices[duplicate_groups]


def hash_to_unit_interval(table: ImageTable, hashes: ImageHashes, salt: str) -> np.ndarray:
    """Map each row to [0, 1), from `salt` and its group name, or else its file hash.

    Any change to the hashed bytes, including the salts, reshuffles the splits of existing projects.
    """
    hash_values = np.empty(len(table))
    prefix = f"{salt}:".encode()
    for row, group in enumerate(table.groups):
        digest = hashlib.sha256(prefix + (group.encode() or hashes.file_hashes[row])).digest()
        hash_values[row] = int.from_bytes(digest[:6]) / 2**48
    return hash_values


def split_by_hash(
    groups: np.ndarray,
    labels: np.ndarray,
    hash_values: np.ndarray,
    fractions: Sequence[float],
    min_group_count: int | Sequence[int] = 1,
) -> np.ndarray:
    """Split groups of rows into a training part and one or two other parts.

    Args:
        groups: (row_count,) each row's group, as an index into `hash_values`.
        labels: (row_count,) class indices. An image with several classes has a row for each.
        hash_values: A value in [0, 1) for each group.
        fractions: Of parts 1 and 2. They take the lowest and the highest values, so that changing one fraction does
            not affect the other part.
        min_group_count: Groups are moved only for a class that has fewer than this in a part. It may have a
            value for each class.

    Returns:
        (row_count,) each row's part: TRAINING_PART, 1 or 2.
    """
    first_fraction, second_fraction = [*fractions, 0][:2]
    parts = np.select([hash_values < first_fraction, hash_values >= 1 - second_fraction], [1, 2], TRAINING_PART)
    distances = {TRAINING_PART: np.abs(hash_values - 0.5), 1: hash_values, 2: 1 - hash_values}

    pair_groups, pair_labels = np.unique(np.stack([groups, labels], axis=1), axis=0).T  # a group may span classes
    membership = coo_array((np.ones(len(pair_groups), bool), (pair_groups, pair_labels)))
    labels_by_group = membership.tocsr()
    groups_by_label = membership.T.tocsr()
    group_counts = np.zeros((membership.shape[1], 3), np.int64)  # by class and part
    np.add.at(group_counts, (pair_labels, parts[pair_groups]), 1)

    min_counts = np.broadcast_to(min_group_count, len(group_counts))
    requested_parts = [part for part, fraction in enumerate(fractions, 1) if fraction]
    for part in [TRAINING_PART, *requested_parts]:
        for label in np.flatnonzero(group_counts[:, part] < min_counts).tolist():
            candidates = _get_column_indices(groups_by_label, label)
            # Taking from the training part first leaves the other evaluation part unchanged.
            order = np.lexsort((distances[part][candidates], parts[candidates] != TRAINING_PART))
            for group in candidates[order]:
                if group_counts[label, part] >= min_counts[label]:
                    break
                group_labels = _get_column_indices(labels_by_group, group)
                current_part = parts[group]
                has_surplus = (group_counts[group_labels, current_part] > min_counts[group_labels]).all()
                if current_part != part and (part == TRAINING_PART or has_surplus):
                    group_counts[group_labels, current_part] -= 1
                    group_counts[group_labels, part] += 1
                    parts[group] = part
    return parts[groups]


def _get_column_indices(matrix: csr_array, row: int) -> np.ndarray:
    return matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]]


def split_stratified(labels: np.ndarray, sizes: Sequence[int], seed: int) -> list[np.ndarray]:
    """Return disjoint arrays of row indices with the given `sizes`, each stratified by `labels`, (row_count,)."""
    rng = np.random.default_rng(seed)
    remaining = rng.permutation(len(labels))
    remaining = remaining[np.argsort(labels[remaining], kind="stable")]
    parts = []
    for size in sizes:
        # Systematic sampling of rows sorted by class keeps each class's proportion, to within one row.
        indices = (2 * np.arange(size) + 1) * len(remaining) // (2 * size)
        parts.append(np.sort(remaining[indices]))
        remaining = np.delete(remaining, indices)
    return parts


def _describe_label_conflicts(table: ImageTable, labels: np.ndarray, row_pairs: ArrayLike) -> list[str]:
    """A message for each of `row_pairs` whose `labels`, which are like `table.labels`, differ."""
    pairs = np.array(row_pairs, np.int64).reshape(-1, 2)
    pair_labels = labels[pairs]
    is_conflict = (pair_labels != NO_LABEL).all(axis=1) & (pair_labels[:, 0] != pair_labels[:, 1])
    return [
        " and ".join(f"{table.get_path(row)} ({table.label_names[labels[row]]})" for row in pair)
        for pair in np.unique(np.sort(pairs[is_conflict], axis=1), axis=0)
    ]
