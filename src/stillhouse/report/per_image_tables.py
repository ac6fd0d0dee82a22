"""Build the report's three per-image tables: predictions, suspect labels and images to label next."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from stillhouse.data.prepared import PreparedDataset
from stillhouse.inference.model import InferenceModel
from stillhouse.inference.predictor import PROBABILITY_PREFIX
from stillhouse.labeling.embeddings import iter_block_slices
from stillhouse.labeling.image_table_csv import get_class_names, list_images
from stillhouse.labeling.ranking import rank_suspect_labels, rank_unlabeled_images, select_label_errors
from stillhouse.labeling.teacher_outputs import TeacherOutputs
from stillhouse.progress import track_progress
from stillhouse.tasks import Task, get_task

MAX_PROBABILITY_COLUMNS = 100  # with more classes, the probabilities of all images may not fit in memory


@dataclass(frozen=True)
class ImageLists:
    """Each field is written as a CSV file with the field's name."""

    predictions: pd.DataFrame
    suspect_labels: pd.DataFrame
    label_next: pd.DataFrame

    @property
    def test_predictions(self) -> pd.DataFrame:
        return self.predictions[self.predictions["subset"] == "test"]

    @property
    def label_errors(self) -> pd.DataFrame:
        """The rows of `suspect_labels` that are probably mislabelled."""
        return select_label_errors(self.suspect_labels)


def build_image_lists(
    data: PreparedDataset,
    files_csv: Path,
    model: InferenceModel,
    test_logits: np.ndarray,
    teacher_outputs: TeacherOutputs,
) -> ImageLists:
    """`files_csv` is the prepare stage's list of image paths. `model` is the shipped file, and gave `test_logits`."""
    image_tables = list_images(data, files_csv)
    predictions = []
    for subset, table in image_tables.items():
        if len(table):
            logit_blocks = [test_logits] if subset == "test" else iter_logit_blocks(model, data, subset)
            predictions.append(add_predictions(table, logit_blocks, data.classes, model.metadata.task))
    return ImageLists(
        predictions=pd.concat(predictions),
        suspect_labels=rank_suspect_labels(image_tables, teacher_outputs, data),
        label_next=rank_unlabeled_images(image_tables, teacher_outputs, data, get_task(model.metadata.task.name)),
    )


def iter_logit_blocks(model: InferenceModel, data: PreparedDataset, subset: str) -> Iterator[np.ndarray]:
    """The logits of consecutive blocks of images, since those of a whole subset may not fit in memory."""
    images = data.get_images(subset)
    with track_progress(f"predicting {subset}", len(images)) as advance:
        for rows in iter_block_slices(len(images)):
            yield model.compute_logits(images[rows], advance)


def add_predictions(
    image_table: pd.DataFrame, logit_blocks: Iterable[np.ndarray], classes: list[str], task: Task
) -> pd.DataFrame:
    """Add `prediction`, `confidence` and, with several labels, `probability_<class>` to a copy of `image_table`."""
    has_probabilities = task.is_multilabel and len(classes) <= MAX_PROBABILITY_COLUMNS
    predictions, confidences, probabilities = [], [], []
    for logits in logit_blocks:
        predictions.append(task.decode_labels(logits))
        confidences.append(task.compute_confidences(logits))
        if has_probabilities:
            probabilities.append(task.compute_probabilities(logits).astype(np.float32))
    table = image_table.assign(
        prediction=get_class_names(np.concatenate(predictions), classes), confidence=np.concatenate(confidences)
    )
    if has_probabilities:
        names = [PROBABILITY_PREFIX + name for name in classes]
        table = table.join(pd.DataFrame(np.concatenate(probabilities), table.index, names))
    return table
