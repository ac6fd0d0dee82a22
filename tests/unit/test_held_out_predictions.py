import numpy as np
import pytest

from stillhouse.tracking.held_out_predictions import compare_held_out_predictions


def create_predictions(indices, predict, classes="ab", get_label=lambda index: "ab"[index % 2]):
    """`predict` maps an image's index and label to the predicted class."""
    images = [
        [f"hash{index}", get_label(index), predict(index, get_label(index)), f"group{index}"] for index in indices
    ]
    return {"classes": list(classes), "images": images}


def test_only_images_that_were_held_out_from_both_models_count():
    old = create_predictions(range(100), lambda index, label: label)
    new = create_predictions(range(199, 59, -1), lambda index, label: label if index < 100 else "a")
    comparison, image_count = compare_held_out_predictions(new, old)
    assert (comparison.difference, image_count) == (0, 40)
    assert compare_held_out_predictions(create_predictions(range(100, 200), lambda *_: "a"), old) == (None, 0)


def test_both_models_are_scored_against_the_corrected_labels():
    old = create_predictions(range(40), lambda index, label: label)
    new = create_predictions(range(40), lambda index, label: label, get_label=lambda index: "ba"[index % 2])
    assert compare_held_out_predictions(new, old)[0].difference > 0.99


def test_images_of_an_added_class_count_as_errors_of_the_old_model():
    def get_label(index):
        return "ab"[index % 2] if index < 100 else "c"

    old = create_predictions(range(100), lambda index, label: label)
    slightly_confused = create_predictions(range(150), lambda i, label: "c" if i < 10 else label, "abc", get_label)
    constant = create_predictions(range(150), lambda *_: "c", "abc", get_label)
    assert compare_held_out_predictions(slightly_confused, old)[0].verdict == "better"
    assert compare_held_out_predictions(constant, old)[0].verdict == "worse"


def create_multilabel_predictions(indices, classes, separation):
    """Each class is in two of every five images. From a `separation` of 1, the ranking is perfect."""
    labels = np.array([[(index + ord(name)) % 5 < 2 for name in classes] for index in indices])
    images = [
        [f"hash{index}", ";".join(np.compress(row, list(classes))) or "(none)", "", f"group{index}"]
        for index, row in zip(indices, labels, strict=True)
    ]
    logits = separation * labels + np.random.default_rng(0).random(labels.shape)
    return {"classes": list(classes), "images": images, "logits": logits.tolist()}


def test_several_labels_are_compared_by_mean_average_precision_on_shared_images_and_classes():
    old = create_multilabel_predictions(range(100), "ab", separation=1)

    def compare_with_old(classes, separation):
        return compare_held_out_predictions(create_multilabel_predictions(range(152, 39, -1), classes, separation), old)

    comparison, image_count = compare_with_old("ba", separation=1)
    assert (comparison.measure, comparison.difference, image_count) == ("mean_average_precision", 0, 60)
    assert compare_with_old("ab", separation=0.1)[0].verdict == "worse"
    assert compare_with_old("abc", separation=1)[0].difference == pytest.approx((1 - 2 / 5) / 3)
    assert compare_held_out_predictions(create_predictions(range(100), lambda *_: "a"), old) == (None, 0)
