"""Compare feature spaces quickly: kernel ridge regression, cross-validated with each series of photos in one fold.

A kernel has shape (image_count, image_count). Labels are class indices from 0, with no gaps, or a column for each
class that some images have and others lack.
"""

from dataclasses import dataclass, field
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from stillhouse.data.sampling import assign_strata
from stillhouse.evaluation.metrics import compute_balanced_accuracy
from stillhouse.evaluation.multilabel_metrics import compute_chance_level, find_varied_classes
from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.teacher.logistic_regression import FOLD_COUNT

RIDGE_PENALTY = 0.3
LOGIT_SCALES = (1, 2, 3, 4, 6, 8, 11, 16, 22)  # turn the regression's outputs into logits
PRIOR_WEIGHTS = (0, 0.25, 0.5)


@dataclass(frozen=True)
class CrossValidationScore:
    log_loss: float
    score: float  # the task's primary metric
    kappa: float
    prior_weight: float
    logits: np.ndarray = field(repr=False)  # out of fold


def compute_kernel(features: Tensor) -> Tensor:
    """The inner products of the centred `features`, scaled to a mean squared norm of 1."""
    centered = features - features.mean(0)
    return centered @ centered.T / centered.square().sum(1).mean().clamp(min=1e-12)


def remove_unused_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the classes that `labels` tell apart, and the labels in terms of only those."""
    if labels.ndim == 1:
        return np.unique(labels, return_inverse=True)
    classes = np.flatnonzero(find_varied_classes(labels))
    return classes, labels[:, classes]


def assign_series_folds(kernel: Tensor, labels: np.ndarray, duplicate_groups: np.ndarray) -> np.ndarray:
    """Each image's fold. A class is split into clusters of similar images, and a cluster stays in one fold.

    With random folds, a photo is recognised from the rest of its series, and weak features look almost as good.
    """
    squared_norms = kernel.diagonal()
    distances = (squared_norms[:, None] + squared_norms - 2 * kernel).clamp(min=0).sqrt().numpy()
    labels = assign_strata(labels)
    folds = labels % FOLD_COUNT
    for label in np.flatnonzero(np.bincount(labels) > 1):
        rows = np.flatnonzero(labels == label)
        tree = linkage(squareform(distances[np.ix_(rows, rows)], checks=False), "ward")
        folds[rows] = (label + fcluster(tree, FOLD_COUNT, "maxclust")) % FOLD_COUNT
    _, first_rows, group_indices = np.unique(duplicate_groups, return_index=True, return_inverse=True)
    return folds[first_rows[group_indices]]


def cross_validate_ridge(
    kernel: Tensor,
    labels: np.ndarray,
    folds: np.ndarray,
    prior_logits: Tensor | None = None,
    balance: bool = False,
    task: Task = DEFAULT_TASK,
) -> CrossValidationScore:
    """Score the out-of-fold predictions, at their best scale and with the best weight for `prior_logits`."""
    targets = torch.tensor(labels).float() if task.is_multilabel else F.one_hot(torch.tensor(labels)).float()
    class_count = targets.shape[1]
    sample_weight = torch.ones(len(labels))
    if balance and not task.is_multilabel:
        sample_weight = targets @ task.compute_class_weights(labels, class_count)
    class_means = sample_weight @ targets / sample_weight.sum()
    regularized_kernel = kernel + torch.diag(RIDGE_PENALTY / sample_weight)

    residuals = torch.zeros_like(targets)
    for fold in np.unique(folds):
        is_held_out = torch.tensor(folds == fold)
        training_kernel = regularized_kernel[~is_held_out][:, ~is_held_out]
        coefficients = torch.linalg.solve(training_kernel, targets[~is_held_out] - class_means)
        residuals[is_held_out] = kernel[is_held_out][:, ~is_held_out] @ coefficients

    # Centred, since some class names are more similar to every image than others.
    offsets = {0.0: torch.zeros(())}
    if prior_logits is not None:
        offsets = {weight: weight * (prior_logits - prior_logits.mean(0)) for weight in PRIOR_WEIGHTS}
    trials = []
    for (prior_weight, offset), scale in product(offsets.items(), LOGIT_SCALES):
        # Unlike a softmax, a sigmoid needs a bias.
        bias = class_means.logit() if task.is_multilabel else scale * class_means
        logits = (scale * residuals + bias + offset).numpy()
        log_loss = np.average(task.compute_log_losses(logits, labels), weights=sample_weight.numpy())
        trials.append((float(log_loss), prior_weight, logits))
    log_loss, prior_weight, logits = min(trials, key=lambda trial: trial[0])
    return CrossValidationScore(
        log_loss, task.compute_score(logits, labels), compute_kappa(logits, labels, task), prior_weight, logits
    )


def compute_kappa(logits: np.ndarray, labels: np.ndarray, task: Task) -> float:
    """Balanced accuracy or mean average precision, rescaled so that chance is 0."""
    if task.is_multilabel:
        score, chance = task.compute_score(logits, labels), compute_chance_level(labels)
    else:
        score, chance = compute_balanced_accuracy(logits, labels), 1 / max(logits.shape[1], 2)
    return (score - chance) / max(1 - chance, 1e-9)
