"""Stop the run before any student learns from a broken teacher, and name the likely cause. Test data is not used."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from stillhouse.data.arrays import take_sample
from stillhouse.data.prepared import PreparedDataset
from stillhouse.errors import UserError
from stillhouse.models.classifier import Classifier
from stillhouse.models.preprocessing import IMAGENET_NORMALIZATION, get_normalization
from stillhouse.tasks import DEFAULT_TASK, Task
from stillhouse.training.trainer import Trainer, TrainingResult

type Overrides = dict[str, Any]  # of the preprocessing keys under `teacher.model`

SAMPLE_SIZE = 96  # from each subset
CONFIRMATION_SAMPLE_SIZE = 1000
MIN_IMAGE_COUNT = 10  # for a constant prediction to count as a failure
# Other preprocessing counts as better only if it passes both of these thresholds.
MIN_ACCURACY_GAIN = 0.1
MIN_Z_SCORE = 3
COMMON_NORMALIZATIONS = [
    ([0.0] * 3, [1.0] * 3),
    ([0.0] * 3, [1 / 255] * 3),
    ([0.5] * 3, [0.5] * 3),
    IMAGENET_NORMALIZATION,
]
CLI_OPTIONS = {"mean": "--teacher-mean", "std": "--teacher-std", "channel_order": "--teacher-channels"}
DISABLE_HINT = "To skip this check, set `teacher.verify: false`."


def verify_trained_teacher(result: TrainingResult, data: PreparedDataset) -> None:
    """Raise UserError if the teacher in `result` is at chance level on the validation labels of `data`."""
    labels = data.get_labels("val")
    if labels is not None and is_uninformative(result.logits["val"], labels, result.model.task):
        training_hint = "its `learning_rate` and `epochs`, and " if result.history else ""
        raise UserError(
            f"the teacher is no better than chance on {len(labels):,} validation images. "
            f"Check {training_hint}that the labels belong to the images. {DISABLE_HINT}"
        )


def verify_finished_teacher(trainer: Trainer, model: Classifier) -> None:
    """Raise UserError if `model`, a teacher with `train: none`, fails on a sample, labelled if possible."""
    data = trainer.data
    subsets = [subset for subset in ("val", "labeled") if data.get_labels(subset) is not None]
    images = np.concatenate([take_sample(data.get_images(subset), SAMPLE_SIZE) for subset in subsets or ["unlabeled"]])
    if subsets:
        labels = np.concatenate([take_sample(np.asarray(data.get_labels(subset)), SAMPLE_SIZE) for subset in subsets])
        verify_with_labels(trainer, model, images, labels)
    else:
        verify_without_labels(trainer, model, images)


def verify_with_labels(trainer: Trainer, model: Classifier, images: np.ndarray, labels: np.ndarray) -> None:
    logits = compute_logits(trainer, model, images)
    is_correct = model.task.score_predictions(logits, labels)
    if is_correct.mean() > 1 - MIN_ACCURACY_GAIN:
        return

    trials = [
        (overrides, model.task.score_predictions(trial_logits, labels))
        for overrides, trial_logits in iter_preprocessing_trials(trainer, model, images)
    ]
    best_overrides, is_best_correct = max(trials, key=lambda trial: trial[1].mean())
    gain_count = is_best_correct.sum() - is_correct.sum()
    standard_error = math.sqrt((is_best_correct != is_correct).sum())  # as in McNemar's test
    if gain_count >= max(MIN_ACCURACY_GAIN * len(labels), MIN_Z_SCORE * standard_error):
        raise UserError(
            f"the teacher is correct for {is_correct.sum()} of {len(labels)} labelled images, and for "
            f"{is_best_correct.sum()} with {format_overrides(best_overrides)}. {DISABLE_HINT}"
        )
    if is_uninformative(logits, labels, model.task):
        raise UserError(
            f"the teacher is no better than chance on {len(labels)} labelled images, with any common normalisation or "
            f"channel order. Check its weights, and the order of `teacher.classes` (--classes). {DISABLE_HINT}"
        )


def verify_without_labels(trainer: Trainer, model: Classifier, images: np.ndarray) -> None:
    task = model.task
    predictions = task.decode_labels(compute_logits(trainer, model, images))
    if len(predictions) < MIN_IMAGE_COUNT or not is_constant(predictions):
        return
    # The other classes may merely be rare.
    larger_sample = take_sample(trainer.data.get_images("unlabeled"), CONFIRMATION_SAMPLE_SIZE)
    if (task.decode_labels(compute_logits(trainer, model, larger_sample)) != predictions[0]).any():
        return

    trials = iter_preprocessing_trials(trainer, model, images)
    best_overrides, best_logits = max(trials, key=lambda trial: compute_mutual_information(trial[1], task))
    if is_constant(task.decode_labels(best_logits)):
        remedy = "Check its weights, and `mean` and `std` under `teacher.model` (--teacher-mean, --teacher-std)"
    else:
        remedy = f"Its normalisation is probably wrong: its predictions vary with {format_overrides(best_overrides)}"
    answer = "the same classes" if task.is_multilabel else f"one class, {model.classes[predictions[0]]},"
    raise UserError(
        f"the teacher predicts {answer} for all {len(larger_sample):,} sampled "
        f"images, so a student would learn nothing. {remedy}. {DISABLE_HINT}"
    )


def is_uninformative(logits: np.ndarray, labels: np.ndarray, task: Task = DEFAULT_TASK) -> bool:
    """Whether the predictions are at chance level, or constant although the labels vary."""
    class_counts = np.unique(labels, axis=0, return_counts=True)[1]
    minority_count = class_counts.sum() - class_counts.max()
    # Multi-label thresholds are fitted later, so one answer at the default ones is no failure.
    if not task.is_multilabel and is_constant(task.decode_labels(logits)) and minority_count >= MIN_IMAGE_COUNT:
        return True
    return task.is_at_chance(logits, labels)


def is_constant(predictions: np.ndarray) -> bool:
    return bool((predictions == predictions[0]).all())


def iter_preprocessing_trials(
    trainer: Trainer, model: Classifier, images: np.ndarray
) -> Iterator[tuple[Overrides, np.ndarray]]:
    """Each alternative preprocessing, with its logits. The settings of `model` are restored after each."""
    original = model.settings
    for overrides in list_preprocessing_alternatives(model):
        model.set_preprocessing(overrides)
        yield overrides, compute_logits(trainer, model, images)
        model.set_preprocessing({key: getattr(original, key) for key in overrides})


def list_preprocessing_alternatives(model: Classifier) -> list[Overrides]:
    """The other common normalisations and channel orders. Smaller changes come first, and so win a tie."""
    channel_count = model.preprocess.shape[0]
    current = get_normalization(model.settings, channel_count)
    normalizations: list[Overrides] = []
    for rgb_mean, rgb_std in COMMON_NORMALIZATIONS:
        mean, std = rgb_mean[:channel_count], rgb_std[:channel_count]
        if not np.allclose([mean, std], current, atol=1e-4):
            normalizations.append({"mean": mean, "std": std})
    if channel_count != 3:
        return normalizations
    reversal: Overrides = {"channel_order": "rgb" if model.settings.channel_order == "bgr" else "bgr"}
    return [reversal, *normalizations, *(normalization | reversal for normalization in normalizations)]


def format_overrides(overrides: Overrides) -> str:
    descriptions = []
    for key, value in overrides.items():
        rounded = [round(element, 8) for element in value] if isinstance(value, list) else value
        descriptions.append(f"`{key}: {rounded}` ({CLI_OPTIONS[key]})")
    return f"{' and '.join(descriptions)} under `teacher.model`"


def compute_mutual_information(logits: np.ndarray, task: Task = DEFAULT_TASK) -> float:
    """Between image and predicted class, in nats: high where the predictions are both confident and varied."""
    probabilities = task.compute_probabilities(logits).clip(min=1e-12)
    kl_to_marginal = (probabilities * np.log(probabilities / probabilities.mean(0))).sum(1)
    return float(kl_to_marginal.mean().round(3))


def compute_logits(trainer: Trainer, model: Classifier, images: np.ndarray) -> np.ndarray:
    return trainer.compute_logits(model, trainer.runtime.move_to_device(images), title="verifying the teacher")
