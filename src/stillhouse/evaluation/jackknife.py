"""The delete-a-group jackknife of mean average precision, with one pass over each class's scores."""

from dataclasses import dataclass

import numpy as np

MIN_BLOCK_COUNT, MAX_BLOCK_COUNT = 30, 200
MAX_TABLE_SIZE = 2**24  # of blocks × images: larger test sets have fewer blocks


@dataclass(frozen=True)
class Jackknife:
    """A statistic of each seed, on all images and without each block of images in turn."""

    values: np.ndarray  # (seed_count,)
    replicates: np.ndarray  # (seed_count, block_count)

    def __sub__(self, other: Jackknife) -> Jackknife:
        return Jackknife(self.values - other.values, self.replicates - other.replicates)

    def average_seeds(self) -> Jackknife:
        return Jackknife(self.values.mean(keepdims=True), self.replicates.mean(0, keepdims=True))

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def bias(self) -> float:
        return (self.replicates.shape[1] - 1) * float(self.replicates.mean() - self.mean)

    @property
    def pseudo_values(self) -> np.ndarray:
        """Each block's contribution to `mean`, shape (block_count,). They can be treated as independent scores."""
        return self.mean + (self.replicates.shape[1] - 1) * (self.mean - self.replicates.mean(0))

    @property
    def variance(self) -> float:
        """Of `mean`, over samples of images."""
        return (self.replicates.shape[1] - 1) * float(self.replicates.mean(0).var())

    @property
    def seed_variance(self) -> float:
        """Between the seeds' values, less the part that is due to the sample of images."""
        seed_count, block_count = self.replicates.shape
        deviations = self.replicates - self.replicates.mean(0)
        sampling_variance = (block_count - 1) * deviations.var(1).sum() / (seed_count - 1)
        return max(float(self.values.var(ddof=1) - sampling_variance), 0)


def assign_blocks(duplicate_groups: np.ndarray) -> np.ndarray:
    """Each image's block index. A duplicate group lies in one block, and in a small test set is a block of its own."""
    groups, group_indices = np.unique(duplicate_groups, return_inverse=True)
    block_count = np.clip(MAX_TABLE_SIZE // len(duplicate_groups), MIN_BLOCK_COUNT, MAX_BLOCK_COUNT)
    # Shuffled, since the order of the files may be periodic.
    return np.random.default_rng(0).permutation(len(groups))[group_indices] % block_count


def resample_mean_average_precision(logits: np.ndarray, labels: np.ndarray, blocks: np.ndarray) -> Jackknife:
    """`logits` has shape (seed_count, image_count, class_count)."""
    classes = np.flatnonzero(labels.any(0))
    precisions = np.empty((len(logits), len(classes), blocks.max() + 2))
    for position, class_index in enumerate(classes):
        is_positive = labels[:, class_index] > 0
        precisions[:, position] = [
            resample_average_precision(scores, is_positive, blocks) for scores in logits[..., class_index]
        ]
    # A class drops out of the mean with its last positive image. If all do, the replicate is the full value.
    class_counts = np.isfinite(precisions).sum(1)
    means = np.nansum(precisions, 1) / np.maximum(class_counts, 1)
    means = np.where(class_counts > 0, means, means[:, :1])
    return Jackknife(values=means[:, 0], replicates=means[:, 1:])


def resample_average_precision(scores: np.ndarray, is_positive: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """One class's average precision on all images, and then without each block. NaN if no positive image remains."""
    thresholds = np.unique(-scores[is_positive])
    shape = (blocks.max() + 2, len(thresholds) + 1)  # row 0 has no block, and the last column is below all thresholds
    cells = np.ravel_multi_index((blocks + 1, np.searchsorted(thresholds, -scores)), shape)

    def count_remaining(image_cells: np.ndarray) -> np.ndarray:
        counts = np.bincount(image_cells, minlength=shape[0] * shape[1]).reshape(shape)[:, :-1]
        return counts.sum(0) - counts

    positives = count_remaining(cells[is_positive])
    precisions = positives.cumsum(1) / np.maximum(count_remaining(cells).cumsum(1), 1)
    with np.errstate(invalid="ignore"):
        return (positives * precisions).sum(1) / positives.sum(1)
