import numpy as np
import pytest

from stillhouse.data.prepared import SUBSETS, PreparedDataset
from stillhouse.labeling.embeddings import normalize_rows
from stillhouse.labeling.image_table_csv import list_images, read_list, write_list
from stillhouse.labeling.out_of_fold import predict_out_of_fold
from stillhouse.labeling.queue import BatchSelector, LabelingItem
from stillhouse.labeling.ranking import (
    compute_class_similarity,
    rank_by_uncertainty,
    rank_suspect_labels,
    rank_unlabeled_images,
    select_label_errors,
)
from stillhouse.labeling.teacher_outputs import TeacherOutputs
from stillhouse.tasks import get_task


def create_cluster_features(labels, width=32, spread=0.5):
    """Gaussian features around one random centre for each class."""
    centers = np.random.default_rng(0).normal(size=(10, width))
    noise = np.random.default_rng(1).normal(0, spread, (len(labels), width))
    return (centers[labels] + noise).astype(np.float16)


@pytest.mark.parametrize("width", [32, 1500])
def test_wrong_labels_get_low_probability_even_if_duplicates_share_them(width):
    true_labels = np.arange(120) % 4
    features = create_cluster_features(true_labels, width, 1.0)
    labels = true_labels.copy()
    duplicate_groups = np.arange(120)
    # Six mislabelled duplicates, and one mislabelled image without duplicates.
    features[:6] = features[0]
    labels[:6] = 1
    duplicate_groups[:6] = 0
    labels[50] = 0
    probabilities = predict_out_of_fold([features[:70], features[70:]], labels, duplicate_groups, 4)
    assert set(np.flatnonzero(probabilities[np.arange(120), labels] < 0.2)) == {0, 1, 2, 3, 4, 5, 50}


def test_the_ranking_picks_from_each_uncertain_cluster_before_repeating_one():
    cluster_ids = np.repeat([0, 1, 2, 3], 10)
    order = rank_by_uncertainty(
        np.array([0.9, 0.8, 0.7, 0.001])[cluster_ids], create_cluster_features(cluster_ids, spread=0.1)
    )
    assert cluster_ids[order[:3]].tolist() == [0, 1, 2]
    assert sorted(order) == list(range(40))


def test_a_batch_has_the_images_most_similar_to_the_first_that_share_its_guess():
    embeddings = normalize_rows(create_cluster_features(np.array([0, 1, 0, 1, 0, 0]), spread=0.1).astype(float))
    guesses = [["a", "b"]] * 5 + [["b", "a"]]
    items = {str(index): LabelingItem("", guesses[index], embedding=embeddings[index]) for index in range(6)}
    selector = BatchSelector(items)
    guess, image_ids = selector.select_batch(list(items), 3)
    assert (guess, set(image_ids)) == ("a", {"0", "2", "4"})
    selector.reject_guess("0", "a")
    assert selector.select_batch(list(items), 3) == ("b", ["0", "5"])


def test_outliers_have_the_lowest_class_similarity():
    cluster_ids = np.array([0, 1, 2] * 20 + [7, 8, 9])
    features = create_cluster_features(cluster_ids)
    similarities = compute_class_similarity(features[30:], features[:30], cluster_ids[:30], 3)
    assert set(np.argsort(similarities)[:3]) == {30, 31, 32}


def create_label_sets(row_count, frequencies):
    return (np.random.default_rng(2).random((row_count, len(frequencies))) < frequencies).astype(np.int8)


def create_set_features(labels, spread):
    """The sum of one random direction for each class in a row of `labels`, with Gaussian noise."""
    directions = np.random.default_rng(0).normal(size=(labels.shape[1], 32))
    return labels @ directions + spread * np.random.default_rng(1).normal(size=(len(labels), 32))


def write_multilabel_dataset(directory, labels, features, logits):
    """All three are by subset. Returns the first arguments of the ranking functions."""
    data = PreparedDataset(directory)
    for subset in SUBSETS:
        data.write_subset(subset, np.zeros((len(features.get(subset, [])), 1, 1, 1), np.uint8), labels.get(subset))
    data.write_classes(["=a", "b", "c", "d"][: labels["labeled"].shape[1]])
    (directory / "files.csv").write_text("path,subset\n")
    return list_images(data, directory / "files.csv"), TeacherOutputs(logits, features), data


def rank_suspect_sets(directory, labels, features, val_count=40):
    def split_subsets(array):
        return {"labeled": array[:-val_count], "val": array[-val_count:]}

    return rank_suspect_labels(*write_multilabel_dataset(directory, split_subsets(labels), split_subsets(features), {}))


def test_suspect_label_sets_name_the_missing_and_the_surplus_class(tmp_path):
    labels = create_label_sets(200, [0.3, 0.3, 0.1, 0])
    labels[:3] = [[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]]
    features = create_set_features(labels, 0.5)
    labels[:3] = [[0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]
    labels[3, 3] = 1  # a new class, which is not judged
    write_list(tmp_path / "list.csv", rank_suspect_sets(tmp_path, labels, features))
    errors = select_label_errors(read_list(tmp_path / "list.csv")).sort_values("row")
    assert errors[["row", "label", "guess", "missing", "surplus"]].to_numpy().tolist() == [
        [0, "b", "=a;b", "=a", ""],
        [1, "b", "(none)", "", "b"],
        [2, "(none)", "c", "c", ""],
    ]
    assert ",=a" not in (tmp_path / "list.csv").read_text()


def test_uninformative_features_do_not_make_a_rare_class_suspect(tmp_path):
    labels = create_label_sets(400, [0.3, 0.05, 0.97])
    assert select_label_errors(rank_suspect_sets(tmp_path, labels, create_set_features(0 * labels, 1))).empty


def test_few_validation_labels_are_suspect_if_the_teacher_memorized_its_training_images(tmp_path):
    labels = create_label_sets(400, [0.3, 0.3, 0.3])
    features = create_set_features(labels, 0.1)
    features[-60:] = create_set_features(labels[-60:] + np.random.default_rng(3).normal(0, 0.6, (60, 3)), 0.1)
    assert len(select_label_errors(rank_suspect_sets(tmp_path, labels, features, val_count=60))) <= 8


def test_unlabeled_images_get_the_most_probable_sets_and_are_ranked_by_uncertainty(tmp_path):
    labels = create_label_sets(60, [0.3] * 3)
    logits = np.array([[9, -8, -7], [-9, -8, -7], [0.1, 5, -0.5], [9, -8, 1]])
    features = {"labeled": create_set_features(labels, 0.1), "unlabeled": create_set_features(logits > 0, 0.1)}
    arguments = write_multilabel_dataset(tmp_path, {"labeled": labels}, features, {"unlabeled": logits})
    table = rank_unlabeled_images(*arguments, get_task("multilabel"))
    assert table["row"].tolist()[:2] == [2, 3]
    guesses = table.set_index("row")[["guess", "guess_2", "guess_3"]]
    assert guesses.loc[2].tolist() == ["=a;b", "b", "=a;b;c"]
    assert guesses.loc[1].tolist() == ["(none)", "c", "b"]
    assert table.set_index("row")["likeness"][1] > 0.9  # an image without a class is no outlier


@pytest.mark.parametrize("unlabeled_count", [0, 2])
def test_one_class_alone_has_two_guesses(tmp_path, unlabeled_count):
    labels = create_label_sets(20, [0.5])
    features = create_set_features(labels, 0.1)
    features = {"labeled": features, "unlabeled": features[:unlabeled_count]}
    logits = {"unlabeled": np.ones((unlabeled_count, 1))}
    arguments = write_multilabel_dataset(tmp_path, {"labeled": labels}, features, logits)
    table = rank_unlabeled_images(*arguments, get_task("multilabel"))
    assert table.filter(like="guess").to_numpy().tolist() == [["=a", "(none)"]] * unlabeled_count
