"""Cross-validated probabilities for the labelled images, from a ridge regression on the teacher's features.

`feature_arrays` have shape (n, feature_width), and row_count rows together. `duplicate_groups` holds group ids, shape
(row_count,). A group lies in one fold, so duplicates cannot leak a label.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import expit

from stillhouse.evaluation.calibration import fit_temperature
from stillhouse.evaluation.metrics import compute_probabilities
from stillhouse.labeling.embeddings import EmbeddingNormalizer

FOLD_COUNT = 10
RIDGE_PENALTY = 1.0
RIDGE_LOGIT_SCALE = 8  # ridge outputs lie in about [0, 1]; this brings them near the range of logits
CALIBRATION_SAMPLE_SIZE = 2048
MIN_SCORE_VARIANCE = 1e-4
MIN_JUDGED_CLASS_SIZE = 3  # a smaller class, such as a new one, has too few other labels to judge a label by


def predict_out_of_fold(
    feature_arrays: Sequence[np.ndarray], labels: np.ndarray, duplicate_groups: np.ndarray, class_count: int
) -> np.ndarray:
    """Temperature-scaled probabilities, shape (row_count, class_count). `labels` are class indices."""
    targets = encode_memberships(labels, class_count)
    logits = RIDGE_LOGIT_SCALE * compute_ridge_scores(feature_arrays, targets, duplicate_groups)
    sample = slice(None, None, 1 + len(labels) // CALIBRATION_SAMPLE_SIZE)
    return compute_probabilities(logits / fit_temperature(logits[sample], targets[sample]))


def compute_label_probabilities(
    feature_arrays: Sequence[np.ndarray], labels: np.ndarray, duplicate_groups: np.ndarray
) -> np.ndarray:
    """The probability of each 0 and 1 in multi-label `labels`, shape (row_count, class_count).

    It is NaN for a class that fewer than MIN_JUDGED_CLASS_SIZE images have, or lack.
    """
    is_present = labels > 0
    present_counts = is_present.sum(0)
    is_judged = np.minimum(present_counts, len(labels) - present_counts) >= MIN_JUDGED_CLASS_SIZE
    probabilities = np.full(labels.shape, np.nan, np.float32)
    if not is_judged.any():
        return probabilities
    is_present = is_present[:, is_judged]
    scores = compute_ridge_scores(feature_arrays, is_present, duplicate_groups)
    log_ratios = compute_log_likelihood_ratios(scores, is_present, [len(features) for features in feature_arrays])
    prior_log_odds = np.log(is_present.sum(0) / (~is_present).sum(0), dtype=np.float32)
    # A prior only counts in a label's favour: otherwise weak features would make every label of a rare class suspect.
    signs = np.where(is_present, np.float32(1), np.float32(-1))
    probabilities[:, is_judged] = expit(signs * log_ratios + (signs * prior_log_odds).clip(min=0))
    return probabilities


def compute_log_likelihood_ratios(scores: np.ndarray, is_present: np.ndarray, subset_sizes: list[int]) -> np.ndarray:
    """log p(score | present) / p(score | absent), from two Gaussians of equal variance for each column of `scores`."""
    masks = (is_present, ~is_present)
    present_means, absent_means = (scores.mean(0, where=mask) for mask in masks)
    squared_errors = (scores - np.where(is_present, present_means, absent_means)) ** 2
    variances = sum(squared_errors.mean(0, where=mask) for mask in masks) / 2 + MIN_SCORE_VARIANCE
    slopes = (present_means - absent_means).clip(min=0) / variances
    log_ratios = slopes * (scores - (present_means + absent_means) / 2)

    # A fine-tuned teacher separates its training images better than the validation images, whose variance is larger.
    row_errors = (squared_errors / variances).mean(1)
    for rows in np.split(np.arange(len(scores)), np.cumsum(subset_sizes)[:-1]):
        log_ratios[rows] /= max(row_errors[rows].mean(), 1)
    return log_ratios


def encode_memberships(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Whether each image has each class, shape (image_count, class_count), for the labels of either task."""
    return labels[:, None] == np.arange(class_count) if labels.ndim == 1 else labels > 0


def compute_ridge_scores(
    feature_arrays: Sequence[np.ndarray], targets: np.ndarray, duplicate_groups: np.ndarray
) -> np.ndarray:
    """Out-of-fold predictions of boolean `targets`, shape (row_count, class_count).

    The normal equations are sums over rows, so all folds together cost one pass, and the squared loss bounds the
    influence of a wrong label.
    """
    normalizer = EmbeddingNormalizer(*feature_arrays)
    _, group_indices = np.unique(duplicate_groups, return_inverse=True)
    folds = group_indices % FOLD_COUNT
    class_priors = targets.mean(0)

    gram_matrices = np.zeros((FOLD_COUNT, normalizer.width, normalizer.width), np.float32)
    cross_products = np.zeros((FOLD_COUNT, normalizer.width, targets.shape[1]), np.float32)
    for fold, rows, embeddings in iter_fold_blocks(normalizer, feature_arrays, folds):
        gram_matrices[fold] += embeddings.T @ embeddings
        cross_products[fold] += embeddings.T @ (targets[rows] - class_priors)
    total_gram = gram_matrices.sum(0) + RIDGE_PENALTY * np.eye(normalizer.width)
    total_cross_product = cross_products.sum(0)
    weights = [
        np.linalg.solve(total_gram - gram_matrices[fold], total_cross_product - cross_products[fold])
        for fold in range(FOLD_COUNT)
    ]

    scores = np.zeros(targets.shape, np.float32)
    for fold, rows, embeddings in iter_fold_blocks(normalizer, feature_arrays, folds):
        scores[rows] = embeddings @ weights[fold] + class_priors
    return scores


def iter_fold_blocks(
    normalizer: EmbeddingNormalizer, feature_arrays: Sequence[np.ndarray], folds: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield (fold, row indices, embeddings) for each fold of each block. Indices run across `feature_arrays`."""
    offset = 0
    for features in feature_arrays:
        for block, embeddings in normalizer.iter_blocks(features):
            rows = offset + np.arange(block.start, block.stop)
            for fold in range(FOLD_COUNT):
                is_in_fold = folds[rows] == fold
                yield fold, rows[is_in_fold], embeddings[is_in_fold]
        offset += len(features)
