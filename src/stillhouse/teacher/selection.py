"""Choose the teacher on the labelled images: which frozen backbones to join, or else a trained network."""

import logging
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stillhouse.config import TeacherConfig
from stillhouse.data.sampling import assign_strata, sample_labeled_rows
from stillhouse.errors import UserError
from stillhouse.evaluation.model_selection import evaluate_logits
from stillhouse.models.classifier import Classifier
from stillhouse.models.introspection import count_operations
from stillhouse.models.providers.ensemble import BackboneEnsemble
from stillhouse.progress import track_progress
from stillhouse.teacher.cached_teacher import CachedTeacher
from stillhouse.teacher.cross_validation import (
    CrossValidationScore,
    assign_series_folds,
    compute_kappa,
    compute_kernel,
    cross_validate_ridge,
    remove_unused_classes,
)
from stillhouse.teacher.finetuning import fit_all_layers
from stillhouse.teacher.linear_probe import ClassNamePrior, fit_probe
from stillhouse.teacher.logistic_regression import fit_logistic_regression
from stillhouse.teacher.zero_shot import TextHead, build_prompts
from stillhouse.training.trainer import Trainer, TrainingResult

logger = logging.getLogger(__name__)

MIN_FINE_TUNING_CLASS_SIZE = 8  # the median; with fewer images, a low score says nothing about the backbones
MAX_PROMPTED_CLASSES = 500  # encoding a class name costs a third as much as an image does
MIN_FROZEN_KAPPA = 0.6  # of the way from chance to perfect; below it, a fine-tuned network competes
MIN_UNCONTESTED_KAPPA = 0.8  # for a patch network, on the validation images
MIN_UNCONTESTED_IMAGES = 40
VALIDATION_PENALTY = 0.01
FROZEN = "frozen"
CANDIDATE_COLUMNS = ("teacher", "kind", "gigaflops", "log_loss", "score")


@dataclass(frozen=True)
class Candidate:
    """Frozen backbones under one head."""

    indices: tuple[int, ...]  # into the teacher's `backbones`
    name: str
    gigaflops: float  # for one image
    score: CrossValidationScore
    prior: ClassNamePrior | None


def fit_selected_teacher(
    trainer: Trainer,
    model: Classifier,
    settings: TeacherConfig,
    seed: int,
    cache_directory: Path,
    patch_result: TrainingResult | None = None,
) -> tuple[TrainingResult, list[dict[str, str]]]:
    """Fit the best teacher that `settings` allow. `model` has every backbone, and loses the others.

    Args:
        patch_result: A patch network that competes, in place of `selection.fine_tuned`.

    Returns:
        The result, and a row of CANDIDATE_COLUMNS for each candidate. The first is the winner.
    """
    assert isinstance(model.net, BackboneEnsemble)
    table = [{"teacher": " + ".join(backbone.architecture for backbone in model.settings.backbones), "kind": FROZEN}]
    rival, prior, rows = patch_result, None, None
    if settings.selection:
        rows = sample_labeled_rows(np.asarray(trainer.data.get_labels("labeled")), settings.selection.max_images)
        candidates = rank_candidates(trainer, model, settings, rows, cache_directory)
        table = [describe_candidate(candidate) for candidate in candidates]
        winner = candidates[0]
        prior = winner.prior
        model.net.keep_backbones(winner.indices)
        model.settings = model.settings.model_copy(
            update={"backbones": [model.settings.backbones[index] for index in winner.indices]}
        )
        if not rival and settings.selection.fine_tuned and winner.score.kappa < MIN_FROZEN_KAPPA:
            rival = fit_fine_tuned_candidate(trainer, settings.selection.fine_tuned, seed)

    result = None
    if rival:
        if is_better_on_validation(trainer, rival, model, settings.balance, cache_directory):
            result = rival
        table.insert(0 if result else len(table), describe_trained_candidate(rival.model))
    if trainer.runtime.is_main and len(table) > 1:
        logger.info(f"The teacher is {table[0]['teacher']}, the best of {len(table)} on the labelled images.")
    return result or fit_probe(trainer, model, settings, seed, cache_directory, prior, selection_rows=rows), table


def fit_fine_tuned_candidate(trainer: Trainer, settings: TeacherConfig, seed: int) -> TrainingResult | None:
    """None if the classes have too few labels."""
    data = trainer.data
    class_sizes = np.unique(assign_strata(np.asarray(data.get_labels("labeled"))), return_counts=True)[1]
    if np.median(class_sizes) < MIN_FINE_TUNING_CLASS_SIZE:
        return None
    if trainer.runtime.is_main:
        logger.info("No frozen backbone suits these images, so a network is fine-tuned too. The run takes longer.")
    network = Classifier(settings.model, data.shape, data.classes, seed, task=trainer.task)
    return fit_all_layers(trainer, network, settings, seed)


def rank_candidates(
    trainer: Trainer, model: Classifier, settings: TeacherConfig, rows: np.ndarray, cache_directory: Path
) -> list[Candidate]:
    """Cross-validate every affordable union of backbones on `rows` of the labelled subset. The best comes first."""
    assert settings.selection and isinstance(model.net, BackboneEnsemble)
    runtime, data = trainer.runtime, trainer.data
    gigaflops = [2e-9 * count_operations(model, backbone).multiplications for backbone in model.net.members]
    teacher = CachedTeacher(model, runtime, cache_directory)
    with track_progress("comparing teachers" if runtime.is_main else None, len(rows)) as advance:
        all_features = teacher.get_raw_features(runtime.move_to_device(data.get_images("labeled")[rows]), advance)
    features = all_features.cpu().split(teacher.net.widths, 1)
    kernels = [compute_kernel(backbone_features) for backbone_features in features]
    classes, labels = remove_unused_classes(np.asarray(data.get_labels("labeled"))[rows])
    if not len(classes):
        raise UserError("every labelled image has the same classes. Add labelled images without them.")
    folds = assign_series_folds(torch.stack(kernels).mean(0), labels, data.get_duplicate_groups("labeled")[rows])
    text_heads = build_text_heads(teacher.net, settings, model.classes)

    candidates = []
    for indices in list_unions(gigaflops, settings.selection.max_backbones, settings.selection.max_gigaflops):
        kernel = torch.stack([kernels[index] for index in indices]).mean(0)
        text_index = next((index for index in indices if index in text_heads), None)
        name_logits: Tensor | None = None
        if text_index is not None:
            name_logits = text_heads[text_index].compute_logits(features[text_index])[:, classes]
        score = cross_validate_ridge(kernel, labels, folds, name_logits, settings.balance, model.task)
        name = " + ".join(model.settings.backbones[index].architecture for index in indices)
        prior = None
        if text_index is not None and score.prior_weight:
            prior = ClassNamePrior(text_heads[text_index], indices.index(text_index), score.prior_weight)
            name += " with the class names"
        candidates.append(Candidate(indices, name, sum(gigaflops[index] for index in indices), score, prior))
    return sorted(candidates, key=lambda candidate: (round(candidate.score.log_loss, 3), candidate.gigaflops))


def build_text_heads(ensemble: BackboneEnsemble, settings: TeacherConfig, classes: list[str]) -> dict[int, TextHead]:
    """A TextHead for each backbone that has a text encoder, by its index."""
    if not settings.model.pretrained or len(classes) > MAX_PROMPTED_CLASSES:
        return {}
    return {
        index: TextHead(config, build_prompts(settings, classes))
        for index, config in enumerate(settings.model.backbones)
        if ensemble.members[index].provider.has_text_encoder()
    }


def list_unions(gigaflops: list[float], max_size: int, max_gigaflops: float | None) -> list[tuple[int, ...]]:
    """The sets of backbone indices within the limits. The cheapest backbone alone is always one."""
    limit = max(max_gigaflops or np.inf, min(gigaflops))
    unions = [union for size in range(1, max_size + 1) for union in combinations(range(len(gigaflops)), size)]
    return [union for union in unions if sum(gigaflops[index] for index in union) <= limit]


def is_beyond_competition(trainer: Trainer, patch_result: TrainingResult) -> bool:
    """Whether the patch network is so accurate that frozen backbones, which pool whole images, need not be tried."""
    labels = np.asarray(trainer.data.get_labels("val"))
    kappa = compute_kappa(patch_result.logits["val"], labels, trainer.task)
    return len(labels) >= MIN_UNCONTESTED_IMAGES and kappa >= MIN_UNCONTESTED_KAPPA


def is_better_on_validation(
    trainer: Trainer, rival: TrainingResult, frozen: Classifier, is_balanced: bool, cache_directory: Path
) -> bool:
    """Whether `rival` has a lower cost than a head on the `frozen` backbones with the same labels."""
    data, task = trainer.data, frozen.task
    teacher = CachedTeacher(frozen, trainer.runtime, cache_directory)
    features = teacher.get_raw_features(trainer.runtime.move_to_device(data.get_images("labeled")))
    teacher.net.fit_standardization(features)
    labels = np.asarray(data.get_labels("labeled"))
    targets = task.encode_targets(torch.tensor(labels), len(data.classes))
    if is_balanced:
        targets *= task.compute_class_weights(labels, len(data.classes))
    targets = targets.to(features.device)
    head = fit_logistic_regression(teacher.net.standardize_features(features), targets, VALIDATION_PENALTY, task=task)
    frozen_logits = head(teacher(trainer.val_images)[1]).cpu().numpy()

    val_labels = np.asarray(data.get_labels("val"))
    rival_score = evaluate_logits([rival.logits["val"]], val_labels, is_balanced, task)
    return rival_score.cost < evaluate_logits([frozen_logits], val_labels, is_balanced, task).cost


def describe_candidate(candidate: Candidate) -> dict[str, str]:
    return {
        "teacher": candidate.name,
        "kind": FROZEN,
        "gigaflops": f"{candidate.gigaflops:.1f}",
        "log_loss": f"{candidate.score.log_loss:.3f}",
        "score": f"{candidate.score.score:.3f}",
    }


def describe_trained_candidate(model: Classifier) -> dict[str, str]:
    kind = "patch" if model.settings.patch_layer else "fine-tuned"
    return {"teacher": f"{kind} network from {model.settings.architecture}", "kind": kind}
