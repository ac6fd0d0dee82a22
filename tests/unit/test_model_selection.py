import numpy as np
import pytest

from stillhouse.evaluation.model_selection import (
    describe_selection,
    find_distillation_handicap,
    prefer_controls,
    rank_students,
)
from stillhouse.tasks.multilabel import MultilabelTask

RNG = np.random.default_rng(0)
CLASS_COUNT = 4


def create_logits(labels, accuracy):
    """Logits with exactly this `accuracy` on `labels`."""
    is_error = RNG.permutation(len(labels)) >= accuracy * len(labels)
    predictions = np.where(is_error, (labels + 1) % CLASS_COUNT, labels)
    return 3.0 * np.eye(CLASS_COUNT)[predictions]


def simulate_model(val, held_out, val_accuracy, held_out_accuracy):
    return {"val": create_logits(val, val_accuracy), "held_out": create_logits(held_out, held_out_accuracy)}


def create_labels(image_count):
    return np.arange(image_count) % CLASS_COUNT


def select_student(students, teacher, labels, balanced=False):
    return rank_students(students, teacher, labels, balanced)[0].name


def test_with_few_labels_agreement_with_an_accurate_teacher_decides():
    val, held_out = create_labels(30), create_labels(200)
    students = {
        "distilled": [simulate_model(val, held_out, 0.8, 0.93)],
        "control": [simulate_model(val, held_out, 0.83, 0.75)],
    }
    assert select_student(students, simulate_model(val, held_out, 0.9, 1), val) == "distilled"
    # The control's lead over the teacher is within the sampling error at 0.7, and significant at 0.6.
    assert select_student(students, simulate_model(val, held_out, 0.7, 1), val) == "distilled"
    assert select_student(students, simulate_model(val, held_out, 0.6, 1), val) == "control"


def test_many_labels_outweigh_the_teacher():
    val, held_out = create_labels(2000), create_labels(2000)
    students = {
        "control": [simulate_model(val, held_out, 0.9, 0.8)],
        "distilled": [simulate_model(val, held_out, 0.87, 0.95)],
    }
    assert select_student(students, simulate_model(val, held_out, 0.92, 1), val) == "control"


def test_ranking_and_description_average_over_seeds():
    val, held_out = create_labels(100), create_labels(0)
    students = {
        "noisy": [simulate_model(val, held_out, accuracy, 1) for accuracy in (0.95, 0.8, 0.8)],
        "stable": [simulate_model(val, held_out, 0.9, 1)] * 3,
    }
    ranking = rank_students(students, simulate_model(val, held_out, 1, 1), val, False)
    assert describe_selection(ranking, "stable", False, 3).startswith(
        "stable ships. Over 3 seeds, it ranks above noisy: accuracy on 100 validation images 90.0% against 85.0%"
    )
    assert "over the limits: stable" in describe_selection(ranking, "noisy", False, 3)


def test_log_loss_breaks_a_tie_in_accuracy_and_an_exact_tie_is_reported():
    val = create_labels(40)
    overconfident = simulate_model(val, create_labels(0), 0.8, 1)
    scales = np.where(overconfident["val"].argmax(1) == val, 1, 0.1)
    calibrated = overconfident | {"val": overconfident["val"] * scales[:, None]}
    students = {"calibrated": [calibrated], "overconfident": [overconfident]}
    assert select_student(students, overconfident, val) == "calibrated"

    ranking = rank_students({"a": [overconfident], "b": [overconfident]}, overconfident, val, False)
    assert "ties with a" in describe_selection(ranking, "b", False, 1)


def test_balanced_ranking_uses_balanced_accuracy():
    val = np.repeat([0, 1], [990, 10])
    empty_logits = np.zeros((0, CLASS_COUNT))
    majority_only = {"val": create_logits(0 * val, 1), "held_out": empty_logits}
    val_logits = np.concatenate([create_logits(val[:990], 0.9), create_logits(val[990:], 1)])
    students = {"majority_only": [majority_only], "both_classes": [{"val": val_logits, "held_out": empty_logits}]}
    assert select_student(students, majority_only, val, balanced=False) == "majority_only"
    assert select_student(students, majority_only, val, balanced=True) == "both_classes"


@pytest.mark.parametrize(("control_error_count", "expected"), [(11, "control"), (30, "distilled")])
def test_without_unlabeled_images_the_control_ships_unless_it_is_significantly_beaten(control_error_count, expected):
    labels = np.zeros(100, int)

    def create_logits(error_rows):
        logits = np.tile([2.0, 0.0], (100, 1))
        logits[error_rows] *= -1
        return {"val": logits, "held_out": logits[:0]}

    students = {"control": [create_logits(slice(control_error_count))], "distilled": [create_logits(slice(5, 15))]}
    ranking = rank_students(students, create_logits(slice(0)), labels, balanced=False)
    assert ranking[0].name == "distilled"
    ranking = prefer_controls(ranking, ["control"])
    assert ranking[0].name == expected
    assert ("not significantly beaten" in describe_selection(ranking, expected, False, 1)) == (expected == "control")


def test_several_labels_are_ranked_by_average_precision_and_not_by_uncalibrated_decisions():
    rng = np.random.default_rng(0)
    labels = (rng.random((150, 3)) < 0.3).astype(np.int8)
    noise = rng.normal(size=labels.shape)

    def create_logits(separation, offset=0):
        return dict.fromkeys(("val", "held_out"), noise + separation * (labels - 0.5) + offset)

    task = MultilabelTask()
    students = {"shifted": [create_logits(3, offset=4)], "control": [create_logits(1.5)]}
    ranking = rank_students(students, create_logits(0.3), labels, balanced=False, task=task)
    assert [candidate.name for candidate in prefer_controls(ranking, ["control"])] == ["shifted", "control"]
    assert ranking[0].teacher_score is None  # the teacher is surpassed
    precision = task.compute_score(students["shifted"][0]["val"], labels)
    expected = f"mean average precision on 150 validation images {precision:.1%} against"
    assert expected in describe_selection(ranking, "shifted", False, 1, task)

    for column, is_positive in zip(noise.T, labels.T > 0, strict=True):  # as many errors, on other images
        for rows in (is_positive, ~is_positive):
            column[rows] = rng.permutation(column[rows])
    students["control"] = [create_logits(2.8)]
    ranking = rank_students(students, create_logits(6), labels, balanced=False, task=task)
    assert ranking[0].name == "shifted"
    assert ranking[0].teacher_score is not None
    assert prefer_controls(ranking, ["control"])[0].name == "control"


@pytest.mark.parametrize(("teacher_error_count", "has_handicap"), [(12, False), (30, True)])
def test_a_control_that_beats_the_teacher_is_preferred_to_a_student_with_a_small_lead(
    teacher_error_count, has_handicap
):
    labels = np.arange(100) % 2

    def create_logits(error_rows):
        predictions = np.where(np.isin(np.arange(100), error_rows), 1 - labels, labels)
        return {"val": 2 * np.eye(2)[predictions], "held_out": np.zeros((0, 2))}

    teacher = create_logits(range(teacher_error_count))
    students = {"control": [create_logits(range(50, 60))], "distilled": [create_logits(range(9))]}
    ranking = rank_students(students, teacher, labels, balanced=False)
    handicap = find_distillation_handicap(
        ranking[1:], teacher["val"], labels, has_unlabeled_images=True, balanced=False
    )
    assert bool(handicap) == has_handicap
    if handicap:
        text = describe_selection(prefer_controls(ranking, ["control"]), "control", False, 1, handicap=handicap)
        assert "is not significantly beaten by distilled, whose teacher is significantly worse than a control" in text
