"""Images with identical pixels. `exact_duplicates`, (row_count,), holds the row that is kept in place of each row."""

import numpy as np

from stillhouse.data.class_names import MULTILABEL_REMEDY, NEGATIVE_LABEL
from stillhouse.data.image_table import ImageTable
from stillhouse.data.label_sets import join_label, split_label
from stillhouse.data.prepared import NO_LABEL, SUBSETS
from stillhouse.errors import UserError, format_error_list

# Up to the larger limit, images with two labels are labelling errors. Beyond it, the data set is multi-label.
MAX_CONFLICT_FRACTION = 0.02
MAX_CONFLICT_COUNT = 2


def find_first_equal(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each row, return the first row in the permutation `order` that has the same entry in `values`."""
    _, first_indices, value_indices = np.unique(values[order], return_index=True, return_inverse=True)
    result = np.empty_like(order)
    result[order] = order[first_indices[value_indices]]
    return result


def resolve_duplicate_labels(table: ImageTable, exact_duplicates: np.ndarray) -> list[tuple[int, int]]:
    """Check the labels of a single-label `table`, and merge those of a multi-label one in place.

    Returns:
        The (kept row, other row) pairs with different labels, except where each is one of an image's class directories.
    """
    is_labeled = table.labels != NO_LABEL
    rows = np.flatnonzero(is_labeled & is_labeled[exact_duplicates] & (table.labels != table.labels[exact_duplicates]))
    pairs = list(zip(exact_duplicates[rows].tolist(), rows.tolist(), strict=True))
    if not table.is_multilabel:
        check_single_labels(table, pairs)
        return pairs

    def is_partial_label(row: int) -> bool:
        is_in_directory = table.subset_files[SUBSETS[table.sources[row]]].label_form == "directories"
        return is_in_directory and table.get_label(row) != NEGATIVE_LABEL

    conflicts = [pair for pair in pairs if not all(map(is_partial_label, pair))]
    # A complete label in a subset of lower priority does not change an evaluation label.
    merged_pairs = [
        (kept_row, row)
        for kept_row, row in pairs
        if table.sources[row] == table.sources[kept_row] or (is_partial_label(row) and is_partial_label(kept_row))
    ]
    for kept_row, row in merged_pairs:
        table.set_label(
            kept_row, join_label(split_label(table.get_label(kept_row)) + split_label(table.get_label(row)))
        )
    return conflicts


def check_single_labels(table: ImageTable, conflicting_pairs: list[tuple[int, int]]) -> None:
    """Reject `table` if many of `conflicting_pairs`, which are pairs of rows, lie within one subset."""
    pairs = [(kept_row, row) for kept_row, row in conflicting_pairs if table.sources[kept_row] == table.sources[row]]
    if len(pairs) > max(MAX_CONFLICT_COUNT, MAX_CONFLICT_FRACTION * (table.labels != NO_LABEL).sum()):
        heading = f"{len(pairs):,} images are in several classes. Keep one file of each:"
        paths = [" and ".join(map(table.get_path, pair)) for pair in pairs]
        raise UserError(f"{format_error_list(heading, paths, 10)}\n{MULTILABEL_REMEDY}")


def describe_exact_duplicates(table: ImageTable, exact_duplicates: np.ndarray) -> dict[int, str]:
    """Return exclusion reasons by row. One exact duplicate is kept, or none if single labels conflict."""
    reasons = {}
    for row in np.flatnonzero(exact_duplicates != np.arange(len(table))).tolist():
        original_row = int(exact_duplicates[row])
        reasons[row] = f"same pixels as {table.get_path(original_row)}"
        if table.labels[row] not in (NO_LABEL, table.labels[original_row]):
            reasons[row] += f", which is labelled {table.get_label(original_row)}"
            if table.sources[row] == table.sources[original_row] and not table.is_multilabel:
                reasons[original_row] = (
                    f"same pixels as {table.get_path(row)}, which is labelled {table.get_label(row)}"
                )
    return reasons
