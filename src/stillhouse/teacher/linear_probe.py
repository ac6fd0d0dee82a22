"""Fit a frozen teacher's linear head: to zero-shot predictions, to the labels, and by self-training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stillhouse.config import TeacherConfig
from stillhouse.data.arrays import take_strided_rows
from stillhouse.data.prepared import NEGATIVES, LabeledRows
from stillhouse.data.sampling import assign_strata
from stillhouse.evaluation.logits import EVALUATION_SUBSETS
from stillhouse.models.classifier import Classifier
from stillhouse.models.providers.ensemble import BackboneEnsemble
from stillhouse.progress import track_progress
from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.teacher.cached_teacher import CachedTeacher
from stillhouse.teacher.logistic_regression import (
    LinearHead,
    assign_stratified_folds,
    fit_logistic_regression,
    run_self_training,
    select_penalty,
)
from stillhouse.teacher.zero_shot import TextHead, compute_zero_shot_logits, fit_zero_shot_head, has_enough_neighbors
from stillhouse.training.trainer import Trainer, TrainingResult

MAX_UNLABELED_IMAGES = 20_000  # self-training's nearest-neighbour search is quadratic in this
TRAINING_SUBSETS = ("labeled", "val", "unlabeled")


@dataclass(frozen=True)
class LabeledFit:
    head: LinearHead
    penalty: float
    out_of_fold_logits: dict[str, Tensor]  # for each labelled subset


@dataclass(frozen=True)
class ClassNamePrior:
    """Zero-shot logits, times `weight`, as the head that the L2 penalty shrinks towards."""

    text_head: TextHead
    backbone_index: int
    weight: float

    def build_head(self, ensemble: BackboneEnsemble, raw_features: Tensor, bias: Tensor) -> LinearHead:
        """The head for standardised features. It has no part for their mean, which differs between class names."""
        start = sum(ensemble.widths[: self.backbone_index])
        columns = slice(start, start + ensemble.widths[self.backbone_index])
        weight = torch.zeros_like(ensemble.head.weight)
        weight[:, columns] = (
            self.weight * self.text_head.compute_linear_weights(raw_features[:, columns]) / ensemble.scale[columns]
        )
        return LinearHead(weight, bias.to(weight))


def fit_probe(
    trainer: Trainer,
    model: Classifier,
    settings: TeacherConfig,
    seed: int,
    cache_directory: Path,
    name_prior: ClassNamePrior | None = None,
    selection_rows: np.ndarray | None = None,
) -> TrainingResult:
    """Fit the feature standardisation and the head of `model`, a frozen ensemble, in place.

    The validation labels are training data too, so the result's logits for that subset are out-of-fold predictions.
    `selection_rows`, the labelled images that chose the backbones, are left out of the cross-validated accuracy.
    """
    class_count = len(trainer.data.classes)
    is_zero_shot = settings.train == "zero_shot"
    teacher = CachedTeacher(model, trainer.runtime, cache_directory)
    raw_features = extract_subset_features(trainer, teacher)
    raw_training_features = torch.cat([raw_features[subset] for subset in TRAINING_SUBSETS])
    teacher.net.fit_standardization(raw_training_features)
    features = {subset: teacher.net.standardize_features(rows) for subset, rows in raw_features.items()}

    head = None
    metrics: dict[str, float] = {}
    out_of_fold_logits: dict[str, Tensor] = {}
    if is_zero_shot:
        first_backbone_features = raw_training_features[:, : teacher.net.widths[0]]
        zero_shot_logits = compute_zero_shot_logits(first_backbone_features, settings, model.classes)
        training_features = teacher.net.standardize_features(raw_training_features)
        head = fit_zero_shot_head(training_features, zero_shot_logits, settings.self_training, model.task)
    if labeled := trainer.data.get_labeled_rows():
        if name_prior:
            bias = compute_prior_bias(labeled.labels, class_count, settings.balance, model.task)
            head = name_prior.build_head(teacher.net, raw_training_features, bias)
        fit = fit_labeled_head(labeled, class_count, features, settings, seed, prior=head, task=model.task)
        head, out_of_fold_logits = fit.head, fit.out_of_fold_logits
        is_correct = model.task.score_predictions(
            torch.cat(list(out_of_fold_logits.values())).cpu().numpy(), labeled.labels
        )
        is_unused = ~np.isin(np.arange(len(is_correct)), [] if selection_rows is None else selection_rows)
        # The selection's sample is balanced, so the other rows are reweighted to the frequencies of all the labels.
        strata = assign_strata(labeled.labels)
        unused_strata = strata[is_unused]
        sample_weight = np.bincount(strata)[unused_strata] / np.bincount(unused_strata)[unused_strata]
        accuracy = float(np.average(is_correct[is_unused], weights=sample_weight))
        metrics = {"penalty": fit.penalty, "cross_validated_accuracy": accuracy}
    assert head
    teacher.net.head.load_state_dict({"weight": head.weight, "bias": head.bias})

    image_count = len(raw_training_features)
    unlabeled_count = len(features["unlabeled"])
    can_self_train = has_enough_neighbors(image_count, class_count) if is_zero_shot else unlabeled_count > 0
    metrics["self_training_rounds"] = settings.self_training if can_self_train else 0
    uses_unlabeled = settings.self_training or is_zero_shot
    images_seen = image_count if uses_unlabeled else image_count - unlabeled_count

    logits = {subset: head(features[subset]) for subset in EVALUATION_SUBSETS} | out_of_fold_logits
    evaluation_logits = {subset: logits[subset].cpu().numpy() for subset in EVALUATION_SUBSETS}
    return TrainingResult(model, trainer.pad_test_logits(evaluation_logits), images_seen=images_seen, metrics=metrics)


def compute_prior_bias(labels: np.ndarray, class_count: int, is_balanced: bool, task: Task) -> Tensor:
    """The logits of the smoothed class frequencies, shape (class_count,)."""
    if is_balanced:
        return torch.zeros(class_count)
    log_counts = task.encode_targets(torch.tensor(labels), class_count).sum(0).log1p()
    return log_counts[:class_count] - log_counts[class_count:] if task.is_multilabel else log_counts


def extract_subset_features(trainer: Trainer, teacher: CachedTeacher) -> dict[str, Tensor]:
    """Each subset's raw features. The unlabelled subset is subsampled to at most MAX_UNLABELED_IMAGES."""
    data, runtime = trainer.data, trainer.runtime
    subset_images = {
        subset: trainer.get_evaluated_images(subset) for subset in ("labeled", NEGATIVES, *EVALUATION_SUBSETS)
    }
    unlabeled = data.get_images("unlabeled")
    subset_images["unlabeled"] = take_strided_rows(unlabeled, 1 + len(unlabeled) // MAX_UNLABELED_IMAGES)
    image_count = sum(map(len, subset_images.values()))
    with track_progress("teacher features" if runtime.is_main else None, image_count) as advance:
        return {
            subset: teacher.get_raw_features(runtime.move_to_device(images), advance)
            for subset, images in subset_images.items()
        }


def fit_labeled_head(
    labeled: LabeledRows,
    class_count: int,
    features: dict[str, Tensor],
    settings: TeacherConfig,
    seed: int,
    prior: LinearHead | None,
    task: Task = DEFAULT_TASK,
) -> LabeledFit:
    """Select the L2 penalty by cross-validation, refit on all the labels, and self-train on `features["unlabeled"]`.

    `features[NEGATIVES]` get uniform targets (outlier exposure), so that no class is predicted for images like them.
    """
    labels = labeled.labels
    labeled_features = torch.cat([features[subset] for subset in labeled.sizes])
    device = labeled_features.device
    targets = task.encode_targets(torch.tensor(labels), class_count).to(device)
    class_weights = task.compute_class_weights(labels, class_count) if settings.balance else torch.ones(1)
    class_weights = class_weights.to(device)

    # Duplicates share a fold, since a duplicate in a training fold would leak the held-out label.
    folds = assign_stratified_folds(labels, seed)[labeled.duplicate_groups]
    penalty, out_of_fold_logits = select_penalty(labeled_features, targets * class_weights, folds, prior, task)

    negative_target = 1 / (class_count * class_weights)  # uniform after weighting
    targets = torch.cat([targets, negative_target.expand(len(features[NEGATIVES]), targets.shape[1])])
    labeled_features = torch.cat([labeled_features, features[NEGATIVES]])
    head = fit_logistic_regression(labeled_features, targets * class_weights, penalty, prior=prior, task=task)
    if len(features["unlabeled"]) and settings.train != "zero_shot":  # whose prior is self-trained already
        all_features = torch.cat([labeled_features, features["unlabeled"]])
        head = run_self_training(
            head, all_features, targets, class_weights, penalty, settings.self_training, prior=prior, task=task
        )
    subset_logits = out_of_fold_logits.split(list(labeled.sizes.values()))
    return LabeledFit(head, penalty, dict(zip(labeled.sizes, subset_logits, strict=True)))
