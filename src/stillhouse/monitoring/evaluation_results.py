"""The result of `evaluate` for a single-label model."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from stillhouse.evaluation.comparison import Comparison, compare_outcomes
from stillhouse.evaluation.confidence_intervals import estimate_accuracy
from stillhouse.evaluation.metrics import compute_recalls


@dataclass(frozen=True)
class ClassRecall:
    label: str
    image_count: int
    recall: float


@dataclass(frozen=True)
class Confusion:
    label: str
    prediction: str
    image_count: int


@dataclass(frozen=True)
class ChangedPrediction:
    path: str
    label: str
    before: str  # the first model's prediction
    after: str


@dataclass(frozen=True)
class Evaluation:
    """One model's result. The field names are the keys of `stillhouse evaluate --json`."""

    model: str
    accuracy: float
    low: float
    high: float
    balanced_accuracy: float
    balanced_low: float
    balanced_high: float
    subset: str | None  # None unless the images were already split
    image_count: int
    correct_count: int
    recall: list[ClassRecall]
    confusions: list[Confusion]  # the most frequent first
    comparison: Comparison | None  # with the first model
    changed: list[ChangedPrediction]
    left_out: dict[str, str]  # the reason, by path


@dataclass(frozen=True)
class EvaluationSet:
    """The images on which every model is measured. The arrays have a row for each image."""

    subset: str | None
    classes: list[str]  # the labels, and the classes of all models
    paths: list[str]
    labels: np.ndarray
    duplicate_groups: np.ndarray
    left_out: dict[str, str]


def summarize_predictions(
    model_path: str, images: EvaluationSet, predictions: np.ndarray, reference: np.ndarray | None
) -> Evaluation:
    """`predictions`, and those of the `reference` model if there is one, are indices into `images.classes`."""
    classes, labels = images.classes, images.labels
    is_correct = predictions == labels
    plain = estimate_accuracy(is_correct[None], None, images.duplicate_groups)
    balanced = estimate_accuracy(is_correct[None], labels, images.duplicate_groups)
    recalls = compute_recalls(predictions, labels, len(classes))
    class_counts = np.bincount(labels).tolist()
    confusion_counts = Counter(zip(labels[~is_correct], predictions[~is_correct], strict=True))

    comparison = None
    changed = []
    if reference is not None:
        comparison = compare_outcomes(is_correct, reference == labels, labels, images.duplicate_groups)
        for row in np.flatnonzero(predictions != reference):
            names = (classes[array[row]] for array in (labels, reference, predictions))
            changed.append(ChangedPrediction(images.paths[row], *names))

    return Evaluation(
        model=model_path,
        accuracy=float(is_correct.mean()),
        low=plain.low,
        high=plain.high,
        balanced_accuracy=float(np.nanmean(recalls)),
        balanced_low=balanced.low,
        balanced_high=balanced.high,
        subset=images.subset,
        image_count=len(labels),
        correct_count=int(is_correct.sum()),
        recall=[ClassRecall(classes[i], count, float(recalls[i])) for i, count in enumerate(class_counts) if count],
        confusions=[Confusion(classes[a], classes[b], count) for (a, b), count in confusion_counts.most_common()],
        comparison=comparison,
        changed=changed,
        left_out=images.left_out,
    )
