"""Fit an out-of-distribution score, and its threshold, to the activations of in-distribution images.

The score adds standardised terms: two Mahalanobis distances and, for a softmax, the shortfall of the logit margin.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.cluster import hierarchy
from scipy.special import bdtr

MAX_HIDDEN_RANK = 64
MAX_EMBEDDING_RANK = 32
IMAGES_PER_COMPONENT = 4
FOLD_COUNT = 5
MAX_CLUSTER_SIZE = 8
MIN_CLUSTER_COUNT = 40
COVERAGE = 0.95  # of in-distribution images, under the threshold
COVERAGE_CONFIDENCE = 0.9
MIN_VARIANCE_RATIO = 0.01  # of the mean variance. A channel that was silent in training may not always be
MIN_DEVIATION = 1e-3  # of a term, since identical images have none


class Activations(NamedTuple):
    hidden: np.ndarray  # (image_count, channel_count): pooled feature maps
    embedding: np.ndarray  # (image_count, feature_count): the input of the last layer, with unit length
    margin: np.ndarray | None = None  # (image_count, 1): the largest logit minus the mean logit

    def select_rows(self, rows: np.ndarray) -> Activations:
        return Activations(*(array[rows] for array in self if array is not None))


@dataclass(frozen=True)
class LowRankGaussian:
    """Probabilistic PCA: a covariance with a few principal components, and one variance in all other directions."""

    mean: np.ndarray  # (feature_count,)
    scale: np.ndarray  # multiplies the centred features
    levels: np.ndarray  # (rank, feature_count): the components in int8, as the model file stores them
    steps: np.ndarray  # (rank, 1): the value of one level

    @classmethod
    def fit_features(cls, features: np.ndarray, max_rank: int, scales_channels: bool) -> Self:
        image_count, feature_count = features.shape
        variances = features.var(0) if scales_channels else np.full(feature_count, features.var(0).mean())
        variances += MIN_VARIANCE_RATIO * variances.mean() + 1e-6 * np.square(features).mean() + 1e-12
        mean, scale = features.mean(0), (feature_count * variances) ** -0.5
        centered = (features - mean) * scale

        rank = max(1, min(max_rank, feature_count // 2, image_count // IMAGES_PER_COMPONENT))
        eigenvalues, eigenvectors = np.linalg.eigh(centered @ centered.T)  # the Gram matrix is the smaller one
        eigenvalues = np.maximum(eigenvalues, 1e-6)
        noise_level = eigenvalues[:-rank].sum() / max(1, feature_count - rank)
        shrinkage = 1 - np.sqrt(np.minimum(1, noise_level / eigenvalues[-rank:]))
        # Subtracting the projection onto these whitens the features.
        components = (eigenvectors[:, -rank:] * np.sqrt(shrinkage / eigenvalues[-rank:])).T @ centered
        steps = np.abs(components).max(1, keepdims=True) / 127 + 1e-12
        return cls(mean, scale, np.rint(components / steps).astype(np.int8), steps)

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        """Mahalanobis distances, up to a constant factor, shape (image_count,)."""
        centered = (features - self.mean) * self.scale
        components = self.levels * self.steps
        return np.linalg.norm(centered - centered @ components.T @ components, axis=1)


@dataclass(frozen=True)
class OutlierModel:
    hidden: LowRankGaussian
    embedding: LowRankGaussian
    median_margin: float

    @classmethod
    def fit_activations(cls, activations: Activations, max_parameter_count: int) -> Self:
        max_rank = max_parameter_count // (activations.hidden.shape[1] + activations.embedding.shape[1])
        return cls(
            LowRankGaussian.fit_features(activations.hidden, min(max_rank, MAX_HIDDEN_RANK), scales_channels=True),
            LowRankGaussian.fit_features(
                activations.embedding, min(max_rank, MAX_EMBEDDING_RANK), scales_channels=False
            ),
            0.0 if activations.margin is None else float(np.median(activations.margin)),
        )

    def compute_terms(self, activations: Activations) -> np.ndarray:
        """Shape (image_count, term_count). A large margin earns no discount, since outliers can have any logits."""
        terms = [
            self.hidden.compute_distances(activations.hidden),
            self.embedding.compute_distances(activations.embedding),
        ]
        if activations.margin is not None:
            terms.append(np.maximum(0, self.median_margin - activations.margin))
        return np.column_stack(terms)


def fit_outlier_score(
    training: Activations, held_out: Activations, max_parameter_count: int
) -> tuple[OutlierModel, np.ndarray]:
    """The model, and the weights of its terms, shape (term_count,), whose weighted sum has its threshold at 1.

    The threshold is the higher of two tolerance limits. That of `held_out` covers the network's overfitting. That of
    cross-validation on `training`, which holds out whole clusters, covers photos from another series or scene.
    """
    model = OutlierModel.fit_activations(training, max_parameter_count)
    folds = assign_cluster_folds(training.embedding)
    fold_terms = []
    for fold in np.unique(folds):
        fold_model = OutlierModel.fit_activations(training.select_rows(folds != fold), max_parameter_count)
        fold_terms.append(fold_model.compute_terms(training.select_rows(folds == fold)))
    terms = np.concatenate(fold_terms)
    deviations = terms.std(0)
    if training.margin is not None:
        deviations[-1] = training.margin.std()
    weights = 1 / (deviations + MIN_DEVIATION)
    limits = [compute_tolerance_limit(sample @ weights) for sample in (terms, model.compute_terms(held_out))]
    return model, weights / max(*limits, 1)


def assign_cluster_folds(features: np.ndarray) -> np.ndarray:
    """The fold of each row of `features`, with each cluster of similar rows in one fold.

    Clusters are equal runs of a dendrogram's leaves. A larger one could hold out a whole class.
    """
    cluster_size = np.clip(len(features) // MIN_CLUSTER_COUNT, 1, MAX_CLUSTER_SIZE)
    leaf_positions = np.argsort(hierarchy.leaves_list(hierarchy.ward(features)))
    return leaf_positions // cluster_size % FOLD_COUNT


def compute_tolerance_limit(scores: np.ndarray) -> float:
    """The lowest score that exceeds COVERAGE of the distribution with COVERAGE_CONFIDENCE, or else the highest."""
    is_sufficient = bdtr(np.arange(len(scores)), len(scores), COVERAGE) >= COVERAGE_CONFIDENCE
    return float(np.sort(scores)[is_sufficient].min(initial=scores.max()))
