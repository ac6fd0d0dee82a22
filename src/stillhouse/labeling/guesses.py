"""The teacher's most probable labels for each image, from logits of shape (image_count, class_count)."""

from dataclasses import dataclass

import numpy as np

from stillhouse.labeling.embeddings import iter_block_slices
from stillhouse.labeling.image_table_csv import GUESS_COLUMNS
from stillhouse.tasks import Task


@dataclass(frozen=True)
class Guesses:
    ranked_labels: list[np.ndarray]  # the task's labels for each of GUESS_COLUMNS; fewer if there are few classes
    confidences: np.ndarray  # the probability of each image's first guess
    uncertainties: np.ndarray


def guess_class_indices(logits: np.ndarray, task: Task) -> Guesses:
    """The uncertainty is one minus the margin between the two highest probabilities."""
    guess_count = min(len(GUESS_COLUMNS), logits.shape[1])
    top_classes = np.zeros((len(logits), guess_count), int)
    top_probabilities = np.zeros((len(logits), guess_count))
    for rows in iter_block_slices(len(logits)):
        probabilities = task.compute_probabilities(logits[rows])
        top_classes[rows] = np.argsort(-probabilities, 1, kind="stable")[:, :guess_count]
        top_probabilities[rows] = np.take_along_axis(probabilities, top_classes[rows], 1)
    margins = top_probabilities[:, 0] - top_probabilities[:, 1]
    return Guesses(list(top_classes.T), top_probabilities[:, 0], 1 - margins)


def guess_class_sets(logits: np.ndarray, task: Task) -> Guesses:
    """Each later guess toggles one class of the first, the least certain class first.

    The uncertainty is the expected number of classes on which the first guess is wrong.
    """
    toggle_count = min(len(GUESS_COLUMNS) - 1, logits.shape[1])
    ranked_labels = np.zeros((1 + toggle_count, *logits.shape), bool)
    confidences, uncertainties = np.zeros((2, len(logits)))
    for rows in iter_block_slices(len(logits)):
        predictions = task.decode_labels(logits[rows])
        error_probabilities = np.abs(predictions - task.compute_probabilities(logits[rows]))
        uncertain_classes = np.argsort(-error_probabilities, 1, kind="stable")[:, :toggle_count]
        ranked_labels[:, rows] = predictions
        for labels, toggled_classes in zip(ranked_labels[1:, rows], uncertain_classes.T, strict=True):
            labels[np.arange(len(labels)), toggled_classes] ^= True
        confidences[rows] = task.compute_confidences(logits[rows])
        uncertainties[rows] = error_probabilities.sum(1)
    return Guesses(list(ranked_labels), confidences, uncertainties)
