"""Rank images for human review, from the teacher's features and logits.

- Suspect labels: by the label's probability under an out-of-fold ridge regression.
- Images to label next: by margin uncertainty, with a greedy diversity penalty.
- Outliers: by cosine similarity to the nearest class centroid.
"""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from stillhouse.data.prepared import LabeledRows, PreparedDataset
from stillhouse.evaluation.metrics import count_class_images
from stillhouse.labeling.embeddings import EmbeddingNormalizer, normalize_rows
from stillhouse.labeling.guesses import guess_class_indices, guess_class_sets
from stillhouse.labeling.image_table_csv import DECIMAL_COUNT, GUESS_COLUMNS, get_class_names, join_class_names
from stillhouse.labeling.out_of_fold import (
    MIN_JUDGED_CLASS_SIZE,
    compute_label_probabilities,
    encode_memberships,
    predict_out_of_fold,
)
from stillhouse.labeling.teacher_outputs import TeacherOutputs
from stillhouse.tasks import DEFAULT_TASK, Task

# A probable label error has an out-of-fold probability below the first, while another class exceeds the second.
MAX_LABEL_PROBABILITY = 0.1
MIN_ALTERNATIVE_PROBABILITY = 0.5

MAX_CANDIDATES = 4000  # only the most uncertain images are compared with one another
MAX_DIVERSE_PICKS = 1000  # the rest of the ranking is by uncertainty alone
SIMILARITY_EXPONENT = 4  # a pick penalises only its close neighbours

Columns = dict[str, np.ndarray | pd.Categorical]


def rank_suspect_labels(
    image_tables: dict[str, pd.DataFrame], teacher_outputs: TeacherOutputs, data: PreparedDataset
) -> pd.DataFrame:
    """suspect_labels.csv: the labelled training and validation images, in ascending order of `label_probability`.

    `image_tables` is the result of `list_images`. The probability is NaN in a class below MIN_JUDGED_CLASS_SIZE.
    """
    labeled = data.get_labeled_rows()
    if not labeled:
        return pd.DataFrame(columns=[*image_tables["val"], "label_probability", "guess", "confidence"])
    feature_arrays = [teacher_outputs.get_embeddings(subset) for subset in labeled.sizes]
    judge_labels = judge_class_indices if labeled.labels.ndim == 1 else judge_class_sets
    table = pd.concat([image_tables[subset] for subset in labeled.sizes], ignore_index=True)
    table = table.assign(**judge_labels(feature_arrays, labeled, data.classes))
    # Rounded as in the file, so that `select_label_errors` gives the same rows for both.
    return table.sort_values("label_probability", kind="stable").round(DECIMAL_COUNT)


def judge_class_indices(feature_arrays: list[np.ndarray], labeled: LabeledRows, classes: list[str]) -> Columns:
    labels = labeled.labels
    probabilities = predict_out_of_fold(feature_arrays, labels, labeled.duplicate_groups, len(classes))
    is_judged = np.bincount(labels)[labels] >= MIN_JUDGED_CLASS_SIZE
    return {
        "label_probability": np.where(is_judged, probabilities[np.arange(len(labels)), labels], np.nan),
        "guess": get_class_names(probabilities.argmax(1), classes),
        "confidence": probabilities.max(1),
    }


def judge_class_sets(feature_arrays: list[np.ndarray], labeled: LabeledRows, classes: list[str]) -> Columns:
    """`label_probability` and `confidence` are about the class whose presence or absence is the least probable."""
    probabilities = compute_label_probabilities(feature_arrays, labeled.labels, labeled.duplicate_groups)
    label_probabilities = np.fmin.reduce(probabilities, axis=1).astype(float)
    is_present, is_wrong = labeled.labels > 0, probabilities < 0.5
    return {
        "label_probability": label_probabilities,
        "guess": get_class_names(is_present ^ is_wrong, classes),
        "confidence": np.maximum(label_probabilities, 1 - label_probabilities),
        "missing": join_class_names(is_wrong & ~is_present, classes, empty_text=""),
        "surplus": join_class_names(is_wrong & is_present, classes, empty_text=""),
    }


def select_label_errors(suspect_labels: pd.DataFrame) -> pd.DataFrame:
    """The rows of `suspect_labels` that are probably mislabelled."""
    is_unlikely = suspect_labels["label_probability"] < MAX_LABEL_PROBABILITY
    has_alternative = suspect_labels["confidence"] > MIN_ALTERNATIVE_PROBABILITY
    return suspect_labels[is_unlikely & has_alternative]


def rank_unlabeled_images(
    image_tables: dict[str, pd.DataFrame],
    teacher_outputs: TeacherOutputs,
    data: PreparedDataset,
    task: Task = DEFAULT_TASK,
) -> pd.DataFrame:
    """label_next.csv: the unlabelled images with the teacher's guesses, the most informative first.

    `image_tables` is the result of `list_images`. A low `likeness` marks an outlier.
    """
    class_count = len(data.classes)
    compute_guesses = guess_class_sets if task.is_multilabel else guess_class_indices
    guesses = compute_guesses(teacher_outputs.logits["unlabeled"], task)
    names = [get_class_names(labels, data.classes) for labels in guesses.ranked_labels]
    table = image_tables["unlabeled"].drop(columns="label")
    table = table.assign(**dict(zip(GUESS_COLUMNS, names, strict=False)), confidence=guesses.confidences, likeness=0.0)
    if not len(table):
        return table

    features = teacher_outputs.get_embeddings("unlabeled")
    labels = data.get_labels("labeled")
    if labels is not None and count_class_images(labels, class_count).all():
        reference_features, reference_labels = teacher_outputs.get_embeddings("labeled"), labels
    else:  # some class has no labelled image, so the centroids come from pseudo-labels
        reference_features, reference_labels = features, guesses.ranked_labels[0]
    table["likeness"] = compute_class_similarity(features, reference_features, reference_labels, class_count)
    return table.iloc[rank_by_uncertainty(guesses.uncertainties, features)]


def compute_class_similarity(
    features: np.ndarray, reference_features: np.ndarray, reference_labels: np.ndarray, class_count: int
) -> np.ndarray:
    """The cosine similarity of each row of `features` to the nearest class centroid of `reference_features`.

    Images without a class have a centroid too.
    """
    normalizer = EmbeddingNormalizer(reference_features, features)
    class_sums = np.zeros((class_count + 1, normalizer.width), np.float32)
    has_images = np.zeros(class_count + 1, bool)
    for rows, embeddings in normalizer.iter_blocks(reference_features):
        memberships = encode_memberships(reference_labels[rows], class_count)
        memberships = np.column_stack([memberships, ~memberships.any(1)])
        class_sums += csr_array(memberships.T) @ embeddings
        has_images |= memberships.any(0)
    centroids = normalize_rows(class_sums[has_images])
    similarities = np.zeros(len(features))
    for rows, embeddings in normalizer.iter_blocks(features):
        similarities[rows] = (embeddings @ centroids.T).max(1)
    return similarities


def rank_by_uncertainty(uncertainties: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Rank greedily by `uncertainties`; after each pick, multiply the rest by `1 - cosine**SIMILARITY_EXPONENT`.

    Returns a permutation of the row indices of `features`.
    """
    order = np.argsort(-uncertainties, kind="stable")
    candidates = order[:MAX_CANDIDATES]
    if not len(candidates):
        return order
    embeddings = EmbeddingNormalizer(features)(features[candidates])
    scores = uncertainties[candidates].astype(float)
    picks = []
    for _ in range(min(MAX_DIVERSE_PICKS, len(candidates))):
        pick = scores.argmax()
        picks.append(pick)
        similarities = (embeddings @ embeddings[pick]).clip(0, 1)
        scores *= 1 - similarities**SIMILARITY_EXPONENT
        scores[picks] = -1
    return np.concatenate([candidates[picks], np.delete(order, picks)])
