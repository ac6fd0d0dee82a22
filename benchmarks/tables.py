"""Results as Markdown, ready for the manual."""

from collections.abc import Sequence

import numpy as np

from stillhouse.data.prepared import PreparedDataset
from stillhouse.evaluation.confidence_intervals import estimate_paired_difference
from stillhouse.evaluation.logits import Logits


def print_table(rows: list[dict[str, object]]) -> None:
    for cells in [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)


def score_test_predictions(logits_by_seed: Sequence[Logits], data: PreparedDataset) -> np.ndarray:
    """Whether each prediction is correct, shape (seed_count, image_count)."""
    return np.stack([logits["test"].argmax(1) for logits in logits_by_seed]) == data.get_labels("test")


def format_percent(values: Sequence[float] | np.ndarray) -> str:
    return f"{100 * np.mean(values):.2f}"


def format_difference(first: np.ndarray, second: np.ndarray) -> str:
    """In points, with its 95% interval over images and seeds."""
    difference = estimate_paired_difference(first, second)
    return f"{100 * difference.mean:+.2f} ({100 * difference.low:+.2f} to {100 * difference.high:+.2f})"
