"""Rank the shipped file's test errors, and group them by the classes that they concern."""

import numpy as np
import pandas as pd

from stillhouse.labeling.image_table_csv import get_class_names, join_class_names
from stillhouse.report.findings import Findings


def get_target_column(findings: Findings) -> str:
    """The column of `rank_mistakes` with the expected class. Without test labels, that is the teacher's guess."""
    return "label" if findings.has_test_labels else "guess"


def rank_mistakes(findings: Findings, test_predictions: pd.DataFrame) -> pd.DataFrame:
    """mistakes.csv: the wrong rows of `test_predictions`."""
    rows = np.flatnonzero(~findings.is_shipped_correct)
    targets, predictions = findings.targets[rows], findings.shipped_predictions[rows]
    table = test_predictions.iloc[rows].assign(
        **{get_target_column(findings): get_class_names(targets, findings.classes)}
    )
    if not findings.task.is_multilabel:
        return rank_confusions(table, targets, predictions, len(findings.classes))
    for name, is_error in {"surplus": predictions > targets, "missing": targets > predictions}.items():
        table.insert(
            list(table).index("confidence") + 1, name, join_class_names(is_error, findings.classes, empty_text="")
        )
    return table.sort_values("confidence", ascending=False, kind="stable")


def rank_confusions(
    table: pd.DataFrame, targets: np.ndarray, predictions: np.ndarray, class_count: int
) -> pd.DataFrame:
    """Sort `table`, and add the rank of each row's pair of classes, from 1, as `pair`.

    Pairs are ranked by their errors in both directions together. Within a pair, the more frequent direction comes
    first, and within a direction, the highest confidence.
    """
    pair_ranks = rank_by_frequency(np.minimum(targets, predictions) * class_count + np.maximum(targets, predictions))
    direction_ranks = rank_by_frequency(targets * class_count + predictions)
    return table.assign(pair=pair_ranks + 1).iloc[np.lexsort((-table["confidence"], direction_ranks, pair_ranks))]


def list_class_errors(findings: Findings, mistakes: pd.DataFrame, max_class_count: int) -> pd.DataFrame:
    """With several labels: the rows of `mistakes` for each of the classes with the most errors, the surest first.

    Each has the class as `explained_class`, its `probability`, and whether it `is_missing` or else surplus.
    """
    rows = mistakes["row"].to_numpy()
    targets = findings.targets[rows]
    is_error = findings.shipped_predictions[rows] != targets
    tables = []
    for class_index in np.argsort(-is_error.sum(0), kind="stable")[:max_class_count]:
        logits = findings.shipped_logits[rows, class_index]
        table = mistakes[["path", "subset", "row"]].assign(
            explained_class=findings.classes[class_index],
            probability=findings.task.compute_probabilities(logits),
            is_missing=targets[:, class_index] > 0,
        )[is_error[:, class_index]]
        is_missing = table["is_missing"]
        tables += [
            table[is_missing].sort_values("probability"),
            table[~is_missing].sort_values("probability", ascending=False),
        ]
    return pd.concat(tables, ignore_index=True)


def rank_by_frequency(values: np.ndarray) -> np.ndarray:
    """The rank of each of `values` among the distinct ones, from 0 for the most frequent."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.argsort(-counts, kind="stable").argsort()[indices]
