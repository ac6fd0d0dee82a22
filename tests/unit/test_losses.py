import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from torchdistill.losses import mid_level

from stillhouse.config import LossConfig, StudentConfig
from stillhouse.losses.cross_entropy import compute_class_weights, compute_cross_entropy
from stillhouse.losses.features import compute_feature_loss
from stillhouse.losses.features.cosine import compute_cosine_loss
from stillhouse.losses.responses import compute_response_loss

SEEDS = st.integers(0, 10**6)
TEMPERATURES = st.floats(0.5, 8)


def sample_pair(seed, row_count=12, column_count=5):
    """Random outputs of a student and a teacher."""
    return 3 * torch.randn(2, row_count, column_count, generator=torch.Generator().manual_seed(seed))


def evaluate_response_loss(student, teacher, **options):
    settings = StudentConfig(subsets=["unlabeled"], loss=LossConfig(responses=1), steps=1, **options)
    return float(compute_response_loss(student, teacher, settings))


def evaluate_torchdistill_loss(criterion, student, teacher):
    return float(criterion({".": {"output": student}}, {".": {"output": teacher}}))


def test_kl_equals_a_hand_computed_value():
    # At T = 2 the probabilities are (3/4, 1/4) for the teacher and (1/2, 1/2) for the student.
    student, teacher = torch.zeros(1, 2), torch.tensor([[2 * math.log(3), 0]])
    forward = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    reverse = 4 * (0.5 * math.log(2 / 3) + 0.5 * math.log(2))
    assert evaluate_response_loss(student, teacher, temperature=2) == pytest.approx(forward)
    assert evaluate_response_loss(student, teacher, temperature=2, direction="reverse") == pytest.approx(reverse)


def test_feature_losses_equal_hand_computed_values():
    student, teacher = torch.tensor([[3.0, 4], [1, 0]]), torch.tensor([[4.0, 3], [-2, 0]])
    assert compute_feature_loss(student, teacher, "cosine") == pytest.approx(-(24 / 25 - 1) / 2, abs=1e-6)
    assert compute_feature_loss(student, teacher, "fitnet") == pytest.approx((1 + 1 + 9 + 0) / 4)


@given(SEEDS, TEMPERATURES)
def test_kl_is_a_mean_over_rows_of_true_log_probabilities(seed, temperature):
    """Guards against averaging over classes too, and against passing probabilities as log-probabilities."""
    student, teacher = sample_pair(seed)
    q, p = (special.softmax(logits.double().numpy() / temperature, axis=1) for logits in (student, teacher))
    expected = temperature**2 * stats.entropy(p, q, axis=1).mean()
    assert evaluate_response_loss(student, teacher, temperature=temperature) == pytest.approx(expected, rel=1e-3)


@given(SEEDS, TEMPERATURES, st.sampled_from(["kl", "dist"]), st.booleans())
def test_response_losses_are_zero_only_for_equal_distributions(seed, temperature, name, standardize):
    student, teacher = sample_pair(seed)
    settings = {"temperature": temperature, "response_loss": name, "standardize": standardize}
    assert evaluate_response_loss(teacher + 7, teacher, **settings) == pytest.approx(0, abs=1e-4)
    assert evaluate_response_loss(student, teacher, **settings) > 1e-2


@given(SEEDS, TEMPERATURES)
def test_response_losses_equal_torchdistill(seed, temperature):
    student, teacher = sample_pair(seed)
    module_paths = (".", "output", ".", "output")
    kl = evaluate_torchdistill_loss(mid_level.KDLoss(*module_paths, temperature, alpha=0), student, teacher)
    standardized_kl = evaluate_torchdistill_loss(
        mid_level.LogitStdKDLoss(*module_paths, temperature, alpha=0), student, teacher
    )
    dist = evaluate_torchdistill_loss(mid_level.DISTLoss(*module_paths, tau=temperature), student, teacher)
    actual = [
        evaluate_response_loss(student, teacher, temperature=temperature, **options)
        for options in ({}, {"standardize": True}, {"response_loss": "dist"})
    ]
    assert actual == pytest.approx([temperature**2 * kl, temperature**2 * standardized_kl, dist], rel=1e-3)


@given(SEEDS)
def test_feature_losses_equal_torchdistill(seed):
    student, teacher = sample_pair(seed, row_count=64, column_count=9)
    rkd = mid_level.RKDLoss(".", ".", dist_factor=1, angle_factor=2, reduction="mean")
    group_losses = [
        evaluate_torchdistill_loss(rkd, *groups) for groups in zip(student.split(32), teacher.split(32), strict=True)
    ]
    assert compute_feature_loss(student, teacher, "rkd") == pytest.approx(sum(group_losses) / 2, rel=1e-3)
    wrapper_arguments = {
        name: {"is_from_teacher": name == "target", "module_path": ".", "io": "output"} for name in ("input", "target")
    }
    hint = mid_level.SimpleLossWrapper(torch.nn.MSELoss(), **wrapper_arguments)
    assert compute_feature_loss(student, teacher, "fitnet") == hint(
        {".": {"output": student}}, {".": {"output": teacher}}, None
    )


@given(SEEDS, st.floats(0.01, 100))
def test_cosine_is_scale_invariant(seed, scale):
    student, teacher = sample_pair(seed)
    assert -compute_cosine_loss(scale * student, teacher) == pytest.approx(
        float(torch.cosine_similarity(student, teacher).mean()), abs=1e-5
    )


@pytest.mark.parametrize("name", ["cosine", "fitnet", "rkd"])
def test_identical_zero_rows_give_finite_gradients(name):
    student = torch.zeros(8, 4, requires_grad=True)
    compute_feature_loss(student, sample_pair(0, 8, 4)[0], name).backward()
    assert student.grad.isfinite().all()


@given(SEEDS, st.floats(0, 0.5))
def test_cross_entropy_equals_torch_and_ignores_unlabeled_rows(seed, smoothing):
    logits = sample_pair(seed)[0]
    labels = torch.arange(12) % 5
    targets = torch.eye(5)[labels]
    targets[4:] = 0
    expected = torch.nn.functional.cross_entropy(logits[:4], labels[:4], label_smoothing=smoothing) * 4 / 12
    assert compute_cross_entropy(logits, targets, smoothing) == pytest.approx(float(expected), rel=1e-4)


def test_class_weights_give_each_class_the_same_total_weight():
    labels = np.repeat([0, 1], [99, 1])
    majority_class_logits = torch.tensor([[0.9, 0.1]]).log().expand(100, 2)
    actual = compute_cross_entropy(
        majority_class_logits, torch.eye(2)[labels], class_weights=compute_class_weights(labels, 2)
    )
    assert actual == pytest.approx(-(math.log(0.9) + math.log(0.1)) / 2)
