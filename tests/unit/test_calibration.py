import numpy as np
import pytest

from stillhouse.evaluation.calibration import compute_error_rates, fit_calibration
from stillhouse.evaluation.metrics import compute_calibration_error
from stillhouse.tasks.multilabel import MultilabelTask
from stillhouse.teacher.logistic_regression import SHARPENING_TEMPERATURE


def simulate_models(seed, logit_scale):
    """Labels are sampled from the teacher's probabilities. The student's logits are the teacher's, noisy and scaled."""
    rng = np.random.default_rng(seed)
    student, teacher, labels = {}, {}, {}
    for subset, image_count in {"val": 30, "held_out": 80, "test": 3000}.items():
        teacher[subset] = rng.normal(0, 7, (image_count, 5))
        student[subset] = logit_scale * (teacher[subset] + rng.normal(0, 2, (image_count, 5)))
        labels[subset] = (teacher[subset] + rng.gumbel(size=(image_count, 5))).argmax(1)
    return student, teacher, labels


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("logit_scale", [0.25, 2])
def test_thirty_validation_images_suffice_to_calibrate_and_to_halve_the_error_rate(logit_scale, has_labels):
    for seed in range(5):
        student, teacher, labels = simulate_models(seed, logit_scale)
        calibration = fit_calibration(student, teacher, labels["val"] if has_labels else None, self_trained=False)
        scaled_logits = student["test"] / calibration.temperature
        assert compute_calibration_error(student["test"], labels["test"]) > 0.06
        assert compute_calibration_error(scaled_logits, labels["test"]) < 0.06
        error_rates = compute_error_rates(scaled_logits, labels["test"], calibration.unsure_below)
        assert error_rates["answered_error_rate"] < error_rates["error_rate"] / 2
        assert error_rates["answered_share"] > 0.4


def test_overconfidence_of_a_self_trained_teacher_is_corrected():
    student, teacher, labels = simulate_models(0, logit_scale=1)
    sharpened_teacher = {subset: logits / SHARPENING_TEMPERATURE for subset, logits in teacher.items()}

    def compute_test_error(self_trained):
        temperature = fit_calibration(student, sharpened_teacher, None, self_trained).temperature
        return compute_calibration_error(student["test"] / temperature, labels["test"])

    assert compute_test_error(self_trained=True) < 0.9 * compute_test_error(self_trained=False)


def test_unfamiliar_images_do_not_count_as_answered():
    logits, labels = 5 * np.eye(2)[[0, 0, 1, 1]], np.array([0, 0, 1, 0])
    rates = compute_error_rates(logits, labels, 0.4, is_unfamiliar=np.array([False, False, False, True]))
    assert rates == {"error_rate": 0.25, "answered_share": 0.75, "answered_error_rate": 0}


def simulate_multilabel_models(seed, separation, is_balanced):
    """Logits with normal noise, for classes from 3% to 40%. `is_balanced` omits the priors, as class weights do."""
    rng = np.random.default_rng(seed)
    prevalences = np.geomspace(0.03, 0.4, 6)
    offsets = -(separation**2) / 2 + (0 if is_balanced else np.log(prevalences / (1 - prevalences)))
    student, teacher, labels = {}, {}, {}
    for subset, image_count in {"val": 60, "held_out": 150, "test": 2000}.items():
        labels[subset] = (rng.random((image_count, 6)) < prevalences).astype(np.int8)
        teacher[subset] = separation * (rng.normal(size=(image_count, 6)) + separation * labels[subset]) + offsets
        student[subset] = 1.5 * (teacher[subset] + rng.normal(0, 0.3, (image_count, 6)))
    return student, teacher, labels


@pytest.mark.parametrize(
    ("separation", "is_balanced", "has_labels", "min_f1_gain", "min_exact_match_gain"),
    [(2.5, True, True, 0.07, 0.1), (1.5, False, True, 0.05, -0.06), (1.5, False, False, 0.05, -0.06)],
)
def test_sixty_validation_images_suffice_for_class_thresholds(
    separation, is_balanced, has_labels, min_f1_gain, min_exact_match_gain
):
    results = []
    for seed in range(4):
        student, teacher, labels = simulate_multilabel_models(seed, separation, is_balanced)
        calibration = fit_calibration(student, teacher, labels["val"] if has_labels else None, False, MultilabelTask())
        task, logits = MultilabelTask(calibration.thresholds), calibration.transform_logits(student["test"])
        before = MultilabelTask().compute_metrics(student["test"], labels["test"])
        after = task.compute_metrics(logits, labels["test"])
        assert after["calibration_error"] < min(0.03, before["calibration_error"])
        error_rates = compute_error_rates(logits, labels["test"], calibration.unsure_below, task)
        assert error_rates["answered_error_rate"] < 0.75 * error_rates["error_rate"]
        results.append([after[name] - before[name] for name in ("macro_f1", "accuracy")])
    assert (np.mean(results, 0) > [min_f1_gain, min_exact_match_gain]).all()


def test_validation_images_without_any_class_give_finite_calibration():
    student, teacher, labels = simulate_multilabel_models(0, separation=3, is_balanced=False)
    calibration = fit_calibration(student, teacher, 0 * labels["val"], False, MultilabelTask())
    assert np.isfinite([calibration.temperature, calibration.unsure_below, *calibration.offsets]).all()
    assert all(0 < threshold <= 0.5 for threshold in calibration.thresholds)
