"""Logistic regression on fixed features, with a cross-validated L2 penalty and self-training.

Features have shape (row_count, feature_count). Logits have shape (row_count, class_count). Targets are those of
the task, multiplied by any class weights.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.data.sampling import assign_strata
from stillhouse.tasks import DEFAULT_TASK, Task

PENALTIES = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)  # L2 strengths, relative to the summed loss; strongest first
FOLD_COUNT = 5
MAX_ITERATIONS = 40
WEIGHT_SCALE = 10  # unit-norm features need weights of about this size, and L-BFGS starts with steps of size 1
BIAS_PENALTY_FACTOR = 100
NEIGHBOR_COUNT = 5
NEIGHBOR_SEARCH_BATCH_SIZE = 512
NEIGHBOR_WEIGHT = 0.5
PRIOR_WEIGHT = 0.25
SHARPENING_TEMPERATURE = 0.7


@dataclass
class LinearHead:
    weight: Tensor  # (class_count, feature_count)
    bias: Tensor  # (class_count,)

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def fit_logistic_regression(
    features: Tensor,
    targets: Tensor,
    penalty: float,
    warm_start: LinearHead | None = None,
    prior: LinearHead | None = None,
    task: Task = DEFAULT_TASK,
) -> LinearHead:
    """Minimise the label loss of `task` with L-BFGS.

    Args:
        penalty: The L2 strength, relative to the loss summed over the rows.
        warm_start: The initial parameters. The default is `prior`, or else zero.
        prior: The head that the penalty shrinks towards. The default is zero weights and an unpenalised bias.
    """
    class_count, feature_count = targets.shape[1] // task.outcome_count, features.shape[1]
    center = prior or LinearHead(features.new_zeros(class_count, feature_count), features.new_zeros(class_count))
    initial = warm_start or center
    weight = (initial.weight / WEIGHT_SCALE).requires_grad_()
    bias = initial.bias.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        head = LinearHead(WEIGHT_SCALE * weight, bias)
        squared_distance = (head.weight - center.weight).square().sum()
        if prior:  # with a free bias, a few labels would rule out the classes that they lack
            squared_distance = squared_distance + BIAS_PENALTY_FACTOR * (head.bias - prior.bias).square().sum()
        loss = task.compute_label_loss(head(features), targets) + penalty / 2 * squared_distance / len(features)
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    return LinearHead(WEIGHT_SCALE * weight.detach(), bias.detach())


def assign_stratified_folds(labels: np.ndarray, seed: int) -> Tensor:
    """Each row's cross-validation fold, shape (row_count,): round-robin over the shuffled rows of each class."""
    strata = assign_strata(labels)
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    sorted_by_class = shuffled[np.argsort(strata[shuffled], kind="stable")]
    return torch.tensor(np.argsort(sorted_by_class) % FOLD_COUNT)


def select_penalty(
    features: Tensor, targets: Tensor, folds: Tensor, prior: LinearHead | None = None, task: Task = DEFAULT_TASK
) -> tuple[float, Tensor]:
    """The one of PENALTIES with the lowest cross-validated loss over `folds`, and its out-of-fold logits."""
    fold_heads: dict[int, LinearHead] = {}  # warm starts for the next penalty
    best_loss = float("inf")
    best_penalty = PENALTIES[0]
    best_logits = targets.new_zeros(len(targets), targets.shape[1] // task.outcome_count)
    # No penalty predicts a class that lies in one fold, and its unbounded loss would outweigh the other classes'.
    class_fold_counts = torch.stack([targets[folds == fold].any(0) for fold in folds.unique()]).sum(0)
    scored_targets = targets * (class_fold_counts > 1)
    for penalty in PENALTIES:
        logits = torch.zeros_like(best_logits)
        for fold in folds.unique().tolist():
            is_held_out = folds == fold
            train_targets = restore_class_frequencies(targets[~is_held_out], targets)
            fold_heads[fold] = fit_logistic_regression(
                features[~is_held_out], train_targets, penalty, fold_heads.get(fold), prior, task
            )
            logits[is_held_out] = fold_heads[fold](features[is_held_out])
        loss = float(task.compute_label_loss(logits, scored_targets))
        if loss > best_loss:  # weaker penalties would only overfit more
            break
        best_loss, best_penalty, best_logits = loss, penalty, logits
    return best_penalty, best_logits


def restore_class_frequencies(train_targets: Tensor, all_targets: Tensor) -> Tensor:
    """Reweight `train_targets` to the class frequencies of `all_targets`.

    With two images in each class, the held-out image's class would otherwise be the rarest, and never be predicted.
    """
    class_weights = all_targets.mean(0) / train_targets.mean(0).clamp(min=1e-12)
    return train_targets * class_weights.where(train_targets.any(0), 0)


def run_self_training(
    head: LinearHead,
    features: Tensor,
    targets: Tensor,
    class_weights: Tensor,
    penalty: float,
    round_count: int,
    prior_probabilities: Tensor | None = None,
    prior: LinearHead | None = None,
    task: Task = DEFAULT_TASK,
) -> LinearHead:
    """Refit `head` on soft pseudo-labels, which each round smooths over nearest neighbours and then sharpens.

    The pseudo-labels are not aligned to the labels' class frequencies, which unlabelled images need not share.

    Args:
        features: The labelled rows, followed by the unlabelled rows.
        targets: Unweighted targets for the labelled rows only.
        class_weights: One for each column of `targets`, or shape (1,) for equal weights.
        prior_probabilities: For the unlabelled rows. Every round mixes them in with PRIOR_WEIGHT, so that smoothing
            does not erase a rare class.
        prior: As for `fit_logistic_regression`.
    """
    labeled_count = len(targets)
    neighbor_indices = find_nearest_neighbors(features, start=labeled_count)
    for _ in range(round_count):
        probabilities = task.compute_soft_targets(head(features[labeled_count:]))
        neighbor_means = torch.cat([targets, probabilities])[neighbor_indices].mean(1)
        smoothed = probabilities.lerp(neighbor_means, NEIGHBOR_WEIGHT)
        if prior_probabilities is not None:
            smoothed = smoothed.lerp(prior_probabilities, PRIOR_WEIGHT)
        pseudo_labels = task.normalize_targets(smoothed ** (1 / SHARPENING_TEMPERATURE))
        weighted_targets = torch.cat([targets, pseudo_labels]) * class_weights
        head = fit_logistic_regression(features, weighted_targets, penalty, head, prior, task)
    return head


def find_nearest_neighbors(features: Tensor, start: int) -> Tensor:
    """For each row from `start` on, the indices of the NEIGHBOR_COUNT other rows of highest cosine similarity."""
    normalized = F.normalize(features)
    top_count = min(NEIGHBOR_COUNT + 1, len(features))
    batches = normalized[start:].split(NEIGHBOR_SEARCH_BATCH_SIZE)
    indices = torch.cat([(batch @ normalized.T).topk(top_count).indices for batch in batches])
    return indices[:, 1:]  # the first is the row itself
