"""The images that the labelling page asks about, in the report's order, and their grouping into batches."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from stillhouse.data.prepared import PreparedDataset
from stillhouse.labeling.embeddings import EmbeddingNormalizer
from stillhouse.labeling.image_table_csv import GUESS_COLUMNS
from stillhouse.labeling.teacher_outputs import load_teacher_outputs
from stillhouse.teacher.score_store import ScoreStore


@dataclass(frozen=True)
class LabelingItem:
    path: str
    guesses: list[str]
    label: str = ""  # the current label of a suspect, and empty for an unlabelled image
    is_optional: bool = False  # beyond the probable label errors, and so shown only on request
    embedding: np.ndarray = field(default_factory=lambda: np.zeros(0))  # a unit vector; empty if unknown


def create_items(table: pd.DataFrame, embeddings: np.ndarray, optional_rows: Collection[int]) -> list[LabelingItem]:
    """An item for each row of `table`, which is from label_next.csv or suspect_labels.csv."""
    items = []
    for index, row in enumerate(table.to_dict("records")):
        guesses = [row[column] for column in GUESS_COLUMNS if column in row]
        items.append(
            LabelingItem(row["path"], guesses, row.get("label", ""), index in optional_rows, embeddings[index])
        )
    return items


def load_embeddings(table: pd.DataFrame, dataset_directory: Path, data: PreparedDataset) -> np.ndarray:
    """The teacher's embedding of each row of `table`, (row_count, width). The width is 0 if none are stored."""
    try:
        outputs = load_teacher_outputs(ScoreStore(dataset_directory / "score"), dataset_directory / "teacher", data)
        if outputs:
            rows = zip(table["subset"], table["row"], strict=True)
            features = np.stack([outputs.get_embeddings(subset)[row] for subset, row in rows])
            return EmbeddingNormalizer(*map(outputs.get_embeddings, set(table["subset"])))(features)
    except FileNotFoundError, IndexError:  # there is no score stage, or a run stopped before the report
        pass
    return np.zeros((len(table), 0))


class BatchSelector:
    """Groups `items`, which are keyed by image id and in order of priority."""

    def __init__(self, items: dict[str, LabelingItem]) -> None:
        self.items = items
        self.rejected_guesses: dict[str, set[str]] = defaultdict(set)

    def reject_guess(self, image_id: str, guess: str) -> None:
        self.rejected_guesses[image_id].add(guess)

    def get_guess(self, image_id: str) -> str:
        """The first label that was not rejected, or the first of all if every one was."""
        item = self.items[image_id]
        guesses = [item.label, *item.guesses] if item.label else item.guesses
        return next((guess for guess in guesses if guess not in self.rejected_guesses[image_id]), guesses[0])

    def select_batch(self, image_ids: list[str], size: int) -> tuple[str, list[str]]:
        """Return the guess for the first of `image_ids`, and the `size` most similar images that have that guess."""
        first_id, *other_ids = image_ids
        guess = self.get_guess(first_id)
        other_ids = [image_id for image_id in other_ids if self.get_guess(image_id) == guess]
        other_ids.sort(key=lambda image_id: -self.items[image_id].embedding @ self.items[first_id].embedding)
        return guess, [first_id, *other_ids][:size]
