"""Rank the students by validation labels and by agreement with the teacher. Test data is not used."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from stillhouse.evaluation.jackknife import assign_blocks, resample_mean_average_precision
from stillhouse.evaluation.logits import Logits
from stillhouse.evaluation.platt_scaling import fit_label_scaling
from stillhouse.evaluation.precision_intervals import estimate_mean_average_precision
from stillhouse.tasks import DEFAULT_TASK, Task

LOG_LOSS_WEIGHT = 1 / 3  # between models, log loss tends to differ three times as much as the error rate
LOGIT_SCALES = np.geomspace(0.25, 4, 9)  # log loss is taken at the best one, since temperature scaling follows
PSEUDO_LABELS_PER_LABEL = 2  # a teacher's prediction is weaker evidence than a label
MAX_TEACHER_WEIGHT = 100  # in labels: the teacher can be wrong, so many labels outweigh any number of its predictions
MIN_Z_SCORE = 1.645  # one-sided, at 5%
NO_UNLABELED_IMAGES = "which had no more images"
MIN_INT8_AGREEMENT = 0.92  # with the float model, on unseen images, for the int8 model to replace it


@dataclass(frozen=True)
class SubsetScore:
    """Means over the seeds, on one subset."""

    image_count: int
    accuracy: float  # with several labels, mean average precision
    log_loss: float
    # Independent estimates of `cost`, for significance tests.
    image_costs: np.ndarray = field(compare=False, repr=False)

    @property
    def cost(self) -> float:
        return 1 - self.accuracy + LOG_LOSS_WEIGHT * self.log_loss


@dataclass(frozen=True)
class CandidateScore:
    name: str
    cost: float
    label_score: SubsetScore | None  # against the validation labels
    teacher_score: SubsetScore | None  # against the teacher, on unlabelled images that no student was trained on


def rank_students(
    students: dict[str, list[Logits]],
    teacher: Logits,
    val_labels: np.ndarray | None,
    balanced: bool,
    task: Task = DEFAULT_TASK,
) -> list[CandidateScore]:
    """Sort the students by cost, best first.

    Args:
        students: Each student's logits for each seed, in the order of params.yaml. The later student wins a tie, as
            the control does against the baseline.
        balanced: Whether every class has the same weight.
    """
    label_scores = {}
    teacher_subsets = ["val", "held_out"]
    if val_labels is not None:
        for name, logits_by_seed in students.items():
            val_logits = [logits["val"] for logits in logits_by_seed]
            label_scores[name] = evaluate_logits(val_logits, val_labels, balanced, task)
        uses_teacher = len(teacher["held_out"]) > 0 and not is_teacher_surpassed(
            teacher["val"], label_scores.values(), val_labels, balanced, task
        )
        teacher_subsets = ["held_out"] if uses_teacher else []

    teacher_scores = {}
    if teacher_subsets:
        pseudo_labels = task.decode_labels(concatenate_subsets(teacher, teacher_subsets))
        for name, logits_by_seed in students.items():
            unlabeled_logits = [concatenate_subsets(logits, teacher_subsets) for logits in logits_by_seed]
            teacher_scores[name] = evaluate_logits(unlabeled_logits, pseudo_labels, balanced, task)

    candidates = [combine_scores(name, label_scores.get(name), teacher_scores.get(name)) for name in reversed(students)]
    return sorted(candidates, key=lambda candidate: candidate.cost)


def concatenate_subsets(logits: Logits, subsets: list[str]) -> np.ndarray:
    return np.concatenate([logits[subset] for subset in subsets])


def combine_scores(name: str, label_score: SubsetScore | None, teacher_score: SubsetScore | None) -> CandidateScore:
    costs, weights = [], []
    if label_score:
        costs.append(label_score.cost)
        weights.append(float(label_score.image_count))
    if teacher_score:
        costs.append(teacher_score.cost)
        weights.append(compute_teacher_weight(teacher_score.image_count))
    return CandidateScore(name, fmean(costs, weights), label_score, teacher_score)


def evaluate_logits(
    logits_by_seed: list[np.ndarray], labels: np.ndarray, balanced: bool, task: Task = DEFAULT_TASK
) -> SubsetScore:
    """Score each seed's logits, shape (image_count, class_count), against `labels`, and average over the seeds."""
    if task.is_multilabel:
        return evaluate_multilabel_logits(logits_by_seed, labels, task)
    sample_weight = 1 / np.bincount(labels)[labels] if balanced else None
    weights = np.ones(len(labels)) if sample_weight is None else sample_weight / sample_weight.mean()
    errors, log_losses = [], []
    for logits in logits_by_seed:
        errors.append(weights * ~task.score_predictions(logits, labels))
        losses = (weights * task.compute_log_losses(scale * logits, labels) for scale in LOGIT_SCALES)
        log_losses.append(min(losses, key=np.sum))
    image_costs = np.mean(errors, 0) + LOG_LOSS_WEIGHT * np.mean(log_losses, 0)
    return SubsetScore(len(labels), 1 - float(np.mean(errors)), float(np.mean(log_losses)), image_costs)


def evaluate_multilabel_logits(logits_by_seed: list[np.ndarray], labels: np.ndarray, task: Task) -> SubsetScore:
    """By mean average precision and calibrated log loss, since exact match depends on thresholds that come later."""
    blocks = assign_blocks(np.arange(len(labels)))
    precision = resample_mean_average_precision(np.stack(logits_by_seed), labels, blocks)
    scaled_logits = [fit_label_scaling(logits, labels).transform_logits(logits) for logits in logits_by_seed]
    # For each label, which keeps the scale that LOG_LOSS_WEIGHT assumes.
    log_losses = np.mean([task.compute_log_losses(logits, labels) for logits in scaled_logits], 0)
    log_losses /= max(1, labels.sum(1).mean())
    block_costs = 1 - precision.pseudo_values + LOG_LOSS_WEIGHT * np.bincount(blocks, log_losses) / np.bincount(blocks)
    return SubsetScore(len(labels), precision.mean, float(log_losses.mean()), block_costs)


def find_distillation_handicap(
    controls: list[CandidateScore],
    teacher_logits: np.ndarray,
    val_labels: np.ndarray | None,
    has_unlabeled_images: bool,
    balanced: bool,
    task: Task = DEFAULT_TASK,
) -> str | None:
    """Why a distilled student should not beat the `controls`, as a phrase about that student. None if it may.

    `teacher_logits` are those of the validation images.
    """
    if not has_unlabeled_images:
        return NO_UNLABELED_IMAGES
    scores = [control.label_score for control in controls if control.label_score]
    if scores and val_labels is not None and is_teacher_surpassed(teacher_logits, scores, val_labels, balanced, task):
        return "whose teacher is significantly worse than a control"
    return None


def prefer_controls(ranking: list[CandidateScore], control_names: Collection[str]) -> list[CandidateScore]:
    """Move each control above the distilled students that do not significantly beat it on the validation labels.

    This is for students that cannot be expected to lead, so that a lead on a few validation images is often chance:
    see `find_distillation_handicap`.
    """
    for control in [candidate for candidate in ranking if candidate.name in control_names]:
        index = ranking.index(control)
        ahead = [
            other
            for other in ranking[:index]
            if other.name in control_names or is_significantly_better(other.label_score, control.label_score)
        ]
        behind = [other for other in ranking if other not in (*ahead, control)]
        ranking = [*ahead, control, *behind]
    return ranking


def is_significantly_better(score: SubsetScore | None, reference: SubsetScore | None) -> bool:
    """Whether `score` has a significantly lower cost than `reference`, which is from the same images."""
    assert score and reference
    gains = reference.image_costs - score.image_costs
    return bool(gains.mean() > MIN_Z_SCORE * gains.std() / np.sqrt(len(gains)))


def is_teacher_surpassed(
    teacher_logits: np.ndarray,
    student_scores: Iterable[SubsetScore],
    labels: np.ndarray,
    balanced: bool,
    task: Task = DEFAULT_TASK,
) -> bool:
    """Whether a student is significantly more accurate than the teacher, which makes agreement uninformative."""
    best_accuracy = max(score.accuracy for score in student_scores)
    if task.is_multilabel:
        return best_accuracy > estimate_mean_average_precision(teacher_logits[None], labels).high
    teacher = evaluate_logits([teacher_logits], labels, balanced, task)
    standard_error = np.sqrt(teacher.accuracy * (1 - teacher.accuracy) / teacher.image_count)
    return bool(best_accuracy > teacher.accuracy + 2 * standard_error)  # sampling noise often reaches one


def compute_teacher_weight(image_count: int) -> float:
    """The total weight of the teacher's predictions on `image_count` images, where one label has weight 1."""
    return min(image_count / PSEUDO_LABELS_PER_LABEL, MAX_TEACHER_WEIGHT)


def describe_selection(
    ranking: list[CandidateScore],
    selected_name: str,
    balanced: bool,
    seed_count: int,
    task: Task = DEFAULT_TASK,
    handicap: str | None = NO_UNLABELED_IMAGES,
) -> str:
    """Explain why `selected_name` is exported, by comparing it with the next student in `ranking`.

    `handicap` is the result of `find_distillation_handicap`.
    """
    names = [candidate.name for candidate in ranking]
    index = names.index(selected_name)
    limits_note = f" Ranked higher, but over the limits: {', '.join(names[:index])}." if index else ""
    if index == len(ranking) - 1:
        return f"{selected_name} ships as the only student{' that fits' if index else ''}.{limits_note}"

    selected, runner_up = ranking[index : index + 2]
    prefix = "balanced " if balanced else ""
    label_metric, teacher_metric = f"{prefix}accuracy", f"{prefix}agreement with the teacher"
    if task.is_multilabel:
        label_metric, teacher_metric = "mean average precision", "mean average precision for the teacher's answers"
    comparisons = []
    if selected.label_score and runner_up.label_score:
        metric = f"{label_metric} on {selected.label_score.image_count:,} validation images"
        comparisons.append(format_comparison(metric, selected.label_score, runner_up.label_score))
    if selected.teacher_score and runner_up.teacher_score:
        image_count = selected.teacher_score.image_count
        metric = f"{teacher_metric} on {image_count:,} held-out unlabelled images"
        comparisons.append(format_comparison(metric, selected.teacher_score, runner_up.teacher_score))

    if selected.cost == runner_up.cost:
        outcome = f"ties with {runner_up.name}, and comes after it in params.yaml"
    elif selected.cost > runner_up.cost:
        outcome = f"is not significantly beaten by {runner_up.name}, {handicap}"
    else:
        outcome = f"ranks above {runner_up.name}"
    subject = f"Over {seed_count} seeds, it" if seed_count > 1 else "It"
    return f"{selected_name} ships. {subject} {outcome}: {'; '.join(comparisons)}.{limits_note}"


def format_comparison(metric: str, first: SubsetScore, second: SubsetScore) -> str:
    return (
        f"{metric} {first.accuracy:.1%} against {second.accuracy:.1%} "
        f"(log loss {first.log_loss:.3f} against {second.log_loss:.3f})"
    )
