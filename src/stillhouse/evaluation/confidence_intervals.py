"""Confidence intervals for an accuracy, and for the paired difference of two methods' accuracies.

An interval has one margin for the sampling of test images and one for the sampling of seeds, added in quadrature. The
first is an adjusted Wald interval: Agresti and Coull's (1998) for one accuracy, and Bonett and Price's (2012) for the
difference of paired proportions. The second is Student's t.
"""

import math
from dataclasses import astuple, dataclass
from statistics import NormalDist

import numpy as np

from stillhouse.evaluation.metrics import compute_adjusted_accuracy, compute_adjusted_mean, compute_sample_weights

CONFIDENCE_LEVEL = 0.95
NORMAL_QUANTILE = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)
MIN_EFFECT_SIZE = 0.01  # a smaller difference in accuracy is not worth collecting test images for


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference(Estimate):
    verdict: str
    images_needed: int | None  # None if the difference is significant, or if the variance between seeds hides it


def estimate_accuracy(
    is_correct: np.ndarray, labels: np.ndarray | None = None, duplicate_groups: np.ndarray | None = None
) -> Estimate:
    """The mean accuracy over the seeds, with its confidence interval.

    Args:
        is_correct: Shape (seed_count, image_count).
        labels: Shape (image_count,). If given, the estimate is of balanced accuracy.
        duplicate_groups: Each image's group index, shape (image_count,). Larger groups widen the interval.
    """
    strata = get_strata(labels, is_correct.shape[1])
    image_scores = is_correct.mean(0)
    mean = float(np.average(image_scores, weights=compute_sample_weights(strata)))
    center, standard_error = compute_adjusted_accuracy(image_scores, strata)
    image_margin = NORMAL_QUANTILE * standard_error * compute_cluster_inflation(duplicate_groups)
    margin = math.hypot(image_margin, compute_seed_margin(is_correct, strata))
    return Estimate(mean, *clip_interval(mean, center, margin, lower_bound=0.0))


def estimate_paired_difference(
    first: np.ndarray, second: np.ndarray, labels: np.ndarray | None = None, duplicate_groups: np.ndarray | None = None
) -> Difference:
    """The accuracy of `first` minus that of `second`, on the same images. Arguments are as in `estimate_accuracy`."""
    strata = get_strata(labels, first.shape[1])
    differences = first.mean(0) - second.mean(0)
    mean = float(np.average(differences, weights=compute_sample_weights(strata)))
    center, standard_error = compute_adjusted_mean(differences, strata, pseudo_observations=(-1, 1))  # one win each
    image_margin = NORMAL_QUANTILE * standard_error * compute_cluster_inflation(duplicate_groups)
    if len(first) == len(second):  # methods share their seeds, so those are paired too
        seed_margin = compute_seed_margin(first.astype(float) - second, strata)
    else:
        seed_margin = math.hypot(compute_seed_margin(first, strata), compute_seed_margin(second, strata))

    low, high = clip_interval(mean, center, math.hypot(image_margin, seed_margin), lower_bound=-1.0)
    return create_difference(Estimate(mean, low, high), center, len(strata), image_margin, seed_margin)


def create_difference(
    estimate: Estimate, center: float, image_count: int, image_margin: float, seed_margin: float
) -> Difference:
    """Add the verdict to `estimate`, whose interval has the two margins around `center`."""
    mean, low, high = astuple(estimate)
    if low > 0:
        return Difference(mean, low, high, "better", None)
    if high < 0:
        return Difference(mean, low, high, "worse", None)
    sample_size = estimate_sample_size(center, image_count, image_margin, seed_margin)
    return Difference(mean, low, high, "not distinguishable", sample_size)


def get_strata(labels: np.ndarray | None, image_count: int) -> np.ndarray:
    """Without `labels` there is a single stratum, whose balanced accuracy is plain accuracy."""
    return np.zeros(image_count, int) if labels is None else labels


def compute_cluster_inflation(duplicate_groups: np.ndarray | None) -> float:
    """The square root of the design effect, in the worst case that errors within a group are perfectly correlated."""
    if duplicate_groups is None:
        return 1.0
    group_sizes = np.bincount(duplicate_groups)
    return math.sqrt(np.square(group_sizes).sum() / len(duplicate_groups))


def clip_interval(mean: float, center: float, margin: float, lower_bound: float) -> tuple[float, float]:
    """`center` ± `margin`, extended to contain the unadjusted `mean` and clipped to [`lower_bound`, 1]."""
    low = min(center - margin, mean)
    high = max(center + margin, mean)
    return max(low, lower_bound), min(high, 1.0)


def compute_seed_margin(scores: np.ndarray, strata: np.ndarray) -> float:
    """The margin for the variance between seeds, less the per-image sampling variance that the image margin covers."""
    seed_count = len(scores)
    if seed_count == 1:
        return 0.0
    sample_weight = compute_sample_weights(strata)
    seed_means = scores @ sample_weight
    sampling_variance = np.var(scores - seed_means[:, None], axis=0, ddof=1) @ sample_weight**2
    return compute_t_margin(max(np.var(seed_means, ddof=1) - sampling_variance, 0), seed_count)


def compute_t_margin(variance: float, sample_size: int) -> float:
    from scipy import special  # only several seeds need it, and the light install lacks it

    t_quantile = special.stdtrit(sample_size - 1, (1 + CONFIDENCE_LEVEL) / 2)
    return float(t_quantile * math.sqrt(variance / sample_size))


def estimate_sample_size(difference: float, image_count: int, image_margin: float, seed_margin: float) -> int | None:
    """The test set size, at least `image_count`, whose margin would equal `difference`. None if no size would do."""
    max_squared_image_margin = max(abs(difference), MIN_EFFECT_SIZE) ** 2 - seed_margin**2
    if max_squared_image_margin <= 0:
        return None
    return max(image_count, math.ceil(image_count * image_margin**2 / max_squared_image_margin))
