"""Classification metrics of one model. This module imports only NumPy, since tasks and inference depend on it.

Logits have shape (image_count, class_count). Labels, predictions and `sample_weight` have shape (image_count,).
"""

import numpy as np

CALIBRATION_BIN_COUNT = 15
MAX_BALANCED_RATIO = 2
MIN_USEFUL_SKILL = 0.4  # as a fraction of the distance from chance level to a perfect score
Z_SCORE_99 = 2.58  # 99% of a normal distribution lies within this many standard deviations


def compute_log_probabilities(logits: np.ndarray) -> np.ndarray:
    """The log-softmax, as float64."""
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def compute_probabilities(logits: np.ndarray) -> np.ndarray:
    """The softmax, as float64."""
    return np.exp(compute_log_probabilities(logits))


def compute_log_odds(logits: np.ndarray, class_index: int) -> np.ndarray:
    """log(p / (1 - p)) for the softmax probability p of one class. Unlike p, it does not saturate."""
    return logits[:, class_index] - np.logaddexp.reduce(np.delete(logits, class_index, axis=1), axis=1)


def compute_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float((logits.argmax(-1) == labels).mean())


def count_class_images(labels: np.ndarray, class_count: int) -> np.ndarray:
    """The number of images of each class, for class indices or for `labels` with a column for each class."""
    return np.bincount(labels, minlength=class_count) if labels.ndim == 1 else labels.sum(0)


def compute_recalls(predictions: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Each class's recall, shape (class_count,), or NaN for a class that is absent from `labels`."""
    support = np.bincount(labels, minlength=class_count)
    true_positives = np.bincount(labels[predictions == labels], minlength=class_count)
    return np.divide(true_positives, support, out=np.full(len(support), np.nan), where=support > 0)


def compute_balanced_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    """The mean recall of the classes that are present."""
    return float(np.nanmean(compute_recalls(logits.argmax(-1), labels, logits.shape[-1])))


def compute_log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -compute_log_probabilities(logits)[np.arange(len(labels)), labels]


def compute_soft_log_loss(logits: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None = None) -> float:
    """The cross-entropy against `targets`, which are probabilities in the shape of `logits`."""
    log_likelihoods = (targets * compute_log_probabilities(logits)).sum(-1)
    return float(-np.average(log_likelihoods, weights=sample_weight))


def compute_calibration_error(logits: np.ndarray, labels: np.ndarray) -> float:
    return compute_binned_error(compute_probabilities(logits).max(-1), logits.argmax(-1) == labels)


def compute_binned_error(probabilities: np.ndarray, outcomes: np.ndarray) -> float:
    """The expected calibration error of `probabilities` for boolean `outcomes`, over equal-width bins."""
    bin_indices = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    bin_errors = np.bincount(bin_indices, probabilities - outcomes)
    return float(np.abs(bin_errors).sum() / len(outcomes))


def compute_kl_to_teacher(logits: np.ndarray, teacher_logits: np.ndarray) -> float:
    """KL(teacher ‖ model) at temperature 1, in nats."""
    log_p = compute_log_probabilities(teacher_logits)
    log_q = compute_log_probabilities(logits)
    return float((np.exp(log_p) * (log_p - log_q)).sum(-1).mean())


def is_imbalanced(labels: np.ndarray) -> bool:
    """Whether the largest class has more than MAX_BALANCED_RATIO times the images of the smallest that is present."""
    counts = np.unique(labels, return_counts=True)[1]
    return len(counts) > 1 and bool(counts.max() > MAX_BALANCED_RATIO * counts.min())


def compute_sample_weights(labels: np.ndarray) -> np.ndarray:
    """Balanced sample weights: they sum to 1, and to the same value within every class that is present."""
    _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return 1 / (len(counts) * counts[class_indices])


def compute_adjusted_mean(
    scores: np.ndarray, labels: np.ndarray, pseudo_observations: tuple[int, ...]
) -> tuple[float, float]:
    """The macro average of per-image `scores` and its standard error, after adding `pseudo_observations`.

    They keep the standard error from collapsing where scores are few or all equal. They are divided among the classes
    in inverse proportion to class size, since rare classes are the least certain.
    """
    _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    fractions = (1 / counts) / (1 / counts).sum()
    adjusted_counts = counts + fractions * len(pseudo_observations)
    sums = np.bincount(class_indices, scores) + fractions * np.sum(pseudo_observations)
    square_sums = np.bincount(class_indices, scores**2) + fractions * np.square(pseudo_observations).sum()
    means = sums / adjusted_counts
    biased_variances = np.maximum(square_sums / adjusted_counts - means**2, 0)
    unbiased_variances = biased_variances * counts / np.maximum(counts - 1, 1)
    # A class of one image has no sample variance, so its deviation from the macro average substitutes for it.
    variances = np.where(counts > 1, unbiased_variances, biased_variances + (means - means.mean()) ** 2)
    return float(means.mean()), float(np.sqrt((variances / adjusted_counts).sum()) / len(counts))


def compute_adjusted_accuracy(is_correct: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Balanced accuracy and its standard error, with Agresti and Coull's two added failures and two successes."""
    return compute_adjusted_mean(is_correct.astype(float), labels, pseudo_observations=(0, 0, 1, 1))


def is_at_chance(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Whether balanced accuracy is significantly below MIN_USEFUL_SKILL, and not significantly above chance level.

    A sample that is too small to tell gives False.
    """
    present_classes = np.unique(labels)
    if len(present_classes) < 2:
        return False
    if (logits == logits[0]).all():  # a constant output needs no significance test
        return True
    predictions = logits.argmax(-1)
    chance = np.isin(predictions, present_classes).mean() / len(present_classes)  # the score of permuted predictions
    chance_error = np.sqrt(chance * (1 - chance) * np.square(compute_sample_weights(labels)).sum())
    is_above_chance = compute_balanced_accuracy(logits, labels) > chance + Z_SCORE_99 * chance_error
    center, standard_error = compute_adjusted_accuracy(predictions == labels, labels)
    may_be_useful = center + Z_SCORE_99 * standard_error >= chance + MIN_USEFUL_SKILL * (1 - chance)
    return not (is_above_chance or may_be_useful)
