"""Deterministic samples of labelled rows, for work that need not see every image."""

import numpy as np

from stillhouse.data.arrays import take_sample
from stillhouse.data.prepared import PreparedDataset

MIN_IMAGES_PER_CLASS = 8  # with many classes, a sample has fewer classes instead of fewer images of each
MIN_RARE_CLASS_IMAGES = 10


def assign_strata(labels: np.ndarray) -> np.ndarray:
    """One class index for each image, for stratification: of several labels the rarest, and of none `class_count`."""
    if labels.ndim == 1:
        return labels
    rarest_first = np.argsort(labels.sum(0), kind="stable")
    return np.where(labels.any(1), rarest_first[labels[:, rarest_first].argmax(1)], labels.shape[1])


def sample_labeled_rows(labels: np.ndarray, max_count: int) -> np.ndarray:
    """The sorted indices of at most `max_count` of `labels`, with at most an equal number from each sampled class."""
    if len(labels) <= max_count:
        return np.arange(len(labels))
    labels = assign_strata(labels)
    classes, class_sizes = np.unique(labels, return_counts=True)
    min_class_size = min(MIN_IMAGES_PER_CLASS, int(np.median(class_sizes)))
    classes = take_sample(classes, max_count // min_class_size)
    class_rows = [np.flatnonzero(labels == label) for label in classes]
    samples = [take_sample(rows, max_count // len(classes)) for rows in class_rows]
    return np.sort(np.concatenate(samples))


def select_test_rows(data: PreparedDataset, max_count: int | None) -> np.ndarray:
    """About `max_count` evenly spaced test images, in proportion from each class and with at least one of each.

    With imbalanced classes the sample grows until it has MIN_RARE_CLASS_IMAGES of the rarest. Without labels it is all
    of them, since the teacher's predictions are then the reference for every image.
    """
    labels = data.get_labels("test")
    if labels is None or not max_count:
        return np.arange(len(data.get_images("test")))
    strata = assign_strata(labels)
    class_rows = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    fraction = max_count / len(labels)
    if labels.ndim > 1:
        positive_counts = labels.sum(0)
        fraction = max(
            fraction, MIN_RARE_CLASS_IMAGES / positive_counts.min(where=positive_counts > 0, initial=len(labels))
        )
    elif data.is_imbalanced("test"):
        fraction = max(fraction, MIN_RARE_CLASS_IMAGES / min(map(len, class_rows)))
    return np.sort(np.concatenate([take_sample(rows, max(1, round(fraction * len(rows)))) for rows in class_rows]))
