"""Confidence intervals for mean average precision, and for the paired difference of two methods'.

The jackknife gives the variance over test images, and the bias, which is upward and large for rare classes. As in
Wilson's interval, each margin uses the variance at its own bound, so it does not collapse for a nearly perfect model.
The margin for seeds is added as in `confidence_intervals`.
"""

import math

import numpy as np

from stillhouse.evaluation.confidence_intervals import (
    NORMAL_QUANTILE,
    Difference,
    Estimate,
    compute_t_margin,
    create_difference,
)
from stillhouse.evaluation.jackknife import Jackknife, assign_blocks, resample_mean_average_precision

# Both are set by the coverage in simulation.
BIAS_FACTOR = 1.5  # the jackknife misses the bias of a positive image at rank 1
INFLUENCE_FACTOR = 0.75  # the fraction of an image's precision that changes if it is misranked


def estimate_mean_average_precision(
    logits: np.ndarray, labels: np.ndarray, duplicate_groups: np.ndarray | None = None
) -> Estimate:
    """The mean over the seeds, and over the classes that some image has, with its confidence interval.

    Args:
        logits: Shape (seed_count, image_count, class_count).
        labels: 0 or 1, shape (image_count, class_count).
        duplicate_groups: Each image's group index, shape (image_count,). A group is resampled as a whole.
    """
    if not labels.any():
        return Estimate(0.0, 0.0, 1.0)
    groups = np.arange(len(labels)) if duplicate_groups is None else duplicate_groups
    sample = resample_mean_average_precision(logits, labels, assign_blocks(groups))
    below, above = compute_image_margins(sample, compute_influence(labels, groups), sample.mean)
    seed_margin = compute_seed_margin(sample)
    low, high = sample.mean - math.hypot(below, seed_margin), sample.mean + math.hypot(above, seed_margin)
    return Estimate(sample.mean, max(low, 0.0), min(high, 1.0))


def estimate_precision_difference(
    first: np.ndarray, second: np.ndarray, labels: np.ndarray, duplicate_groups: np.ndarray | None = None
) -> Difference:
    """The mean average precision of the logits `first` minus that of `second`. Shapes are as for one method."""
    if not labels.any():
        return Difference(0.0, -1.0, 1.0, "not distinguishable", None)
    groups = np.arange(len(labels)) if duplicate_groups is None else duplicate_groups
    blocks = assign_blocks(groups)
    minuend, subtrahend = (resample_mean_average_precision(logits, labels, blocks) for logits in (first, second))
    if len(first) == len(second):  # methods share their seeds, so those are paired too
        sample = minuend - subtrahend
        seed_margin = compute_seed_margin(sample)
    else:
        sample = minuend.average_seeds() - subtrahend.average_seeds()
        seed_margin = math.hypot(compute_seed_margin(minuend), compute_seed_margin(subtrahend))

    below, above = compute_image_margins(sample, compute_influence(labels, groups), precision=0.5)
    low, high = sample.mean - math.hypot(below, seed_margin), sample.mean + math.hypot(above, seed_margin)
    estimate = Estimate(sample.mean, max(low, -1.0), min(high, 1.0))
    return create_difference(estimate, sample.mean, len(labels), below if sample.mean > 0 else above, seed_margin)


def compute_influence(labels: np.ndarray, duplicate_groups: np.ndarray) -> float:
    """The weight of a typical duplicate group in the mean: 1 / count, for one class with `count` positive images."""
    rows, columns = np.nonzero(labels)
    positive_counts = np.bincount(columns)
    label_weights = 1 / (positive_counts[columns] * np.count_nonzero(positive_counts))
    return float(np.square(np.bincount(duplicate_groups[rows], label_weights)).sum())


def compute_image_margins(sample: Jackknife, influence: float, precision: float) -> tuple[float, float]:
    """The margins below and above `sample.mean`. A typical positive image can lose `precision`, or gain the rest."""

    def compute_margin(step: float, bias: float) -> float:
        """Solve margin² = z² (variance + step × margin): a shift by k steps adds the variance k × step²."""
        offset = NORMAL_QUANTILE**2 * INFLUENCE_FACTOR * step / 2
        return offset + math.sqrt(offset**2 + NORMAL_QUANTILE**2 * sample.variance) + BIAS_FACTOR * max(bias, 0)

    return compute_margin(influence * precision, sample.bias), compute_margin(influence * (1 - precision), -sample.bias)


def compute_seed_margin(sample: Jackknife) -> float:
    seed_count = len(sample.values)
    return compute_t_margin(sample.seed_variance, seed_count) if seed_count > 1 else 0.0
