import math

import numpy as np
import pytest
from scipy import special, stats

from stillhouse.evaluation import metrics
from stillhouse.evaluation.confidence_intervals import compute_t_margin, estimate_accuracy, estimate_paired_difference


def create_labels(*counts):
    return np.repeat(np.arange(len(counts)), counts)


def create_paired_outcomes(wins, losses, image_count):
    first = np.repeat([True, False, True], [wins, losses, image_count - wins - losses])
    second = np.repeat([False, True, True], [wins, losses, image_count - wins - losses])
    return first[None], second[None]


def test_intervals_match_hand_calculation():
    difference = estimate_paired_difference(*create_paired_outcomes(20, 2, 100))
    margin = 1.96 * math.sqrt((24 / 102 - (18 / 102) ** 2) / 102 * 100 / 99)
    assert (difference.mean, difference.low, difference.high) == pytest.approx(
        (0.18, 18 / 102 - margin, 18 / 102 + margin), abs=1e-5
    )
    assert (difference.verdict, difference.images_needed) == ("better", None)
    assert estimate_paired_difference(*create_paired_outcomes(2, 20, 100)).verdict == "worse"

    accuracy = estimate_accuracy(create_paired_outcomes(0, 20, 100)[0])
    assert accuracy.low == pytest.approx(82 / 104 - 1.96 * math.sqrt(82 * 22 / 104**3 * 100 / 99), abs=1e-5)
    values = np.array([0.7, 0.8, 0.75])
    expected = stats.ttest_1samp(values, 0).confidence_interval().low
    assert values.mean() - compute_t_margin(values.var(ddof=1), 3) == pytest.approx(expected)


def test_identical_seeds_do_not_narrow_an_interval():
    first, second = create_paired_outcomes(1, 0, 30)
    single_seed = estimate_paired_difference(first, second)
    assert single_seed.verdict == "not distinguishable"
    assert estimate_paired_difference(first.repeat(5, 0), second.repeat(5, 0)).low == pytest.approx(single_seed.low)
    assert estimate_paired_difference(first.repeat(5, 0), second).low == pytest.approx(single_seed.low)


def test_estimated_sample_size_makes_the_difference_significant():
    first, second = create_paired_outcomes(12, 8, 200)
    size_ratio = estimate_paired_difference(first, second).images_needed / 200
    assert (
        estimate_paired_difference(
            first.repeat(math.ceil(size_ratio), 1), second.repeat(math.ceil(size_ratio), 1)
        ).verdict
        == "better"
    )
    assert (
        estimate_paired_difference(first.repeat(int(size_ratio * 0.8), 1), second.repeat(int(size_ratio * 0.8), 1)).low
        < 0
    )
    assert estimate_paired_difference(*create_paired_outcomes(50, 50, 1000)).images_needed == pytest.approx(
        1.96**2 * 0.1 / 0.01**2, rel=0.03
    )
    assert estimate_paired_difference(*create_paired_outcomes(0, 0, 5000)).images_needed == 5000


def test_no_sample_size_compensates_for_variance_between_seeds():
    first = np.arange(2000) < np.array([[1400], [1850], [1620]])
    difference = estimate_paired_difference(first, np.arange(2000)[None] < 1600)
    assert (difference.verdict, difference.images_needed) == ("not distinguishable", None)


# The probabilities that an image is classified correctly by the first model only, the second only, and both.
OUTCOME_PROBABILITIES = [
    (0.2, 0.02, 0.7),
    (0.23, 0.035, 0.6),
    (0.05, 0.05, 0.8),
    (0.01, 0, 0.98),
    (0, 0, 0.9),
    (0.6, 0.05, 0.3),
]
# Each method's seed count, the fraction of outcomes that are independent between seeds, and the range of seeds' skill.
SEED_SCENARIOS = {"one": (1, 1, 0, 0), "alike": (5, 5, 0, 0), "noisy": (5, 5, 0.7, 0), "apart": (5, 5, 0.3, 0.4)}
SEED_SCENARIOS["teacher"] = (5, 1, 0.3, 0.4)
CLASS_RATIOS = {"plain": [1], "even": [1] * 20, "skewed": [6, 3, 1], "rare": [99, 1]}


def simulate_methods(rng, labels, probabilities, seeds):
    """Two methods' outcomes and true accuracies, on new images and seeds. The last class is the hardest."""
    first_only, second_only, both = probabilities
    first_seeds, second_seeds, independent_fraction, spread = seeds
    accuracy_factors = np.where((labels == labels.max()) & (labels > 0), 0.6, 1)
    shape = (first_seeds, len(labels))
    draws = np.where(rng.random(shape) < independent_fraction, rng.random(shape), rng.random(len(labels)))
    methods = []
    for start, accuracy, count in [(0, first_only + both, first_seeds), (first_only, both + second_only, second_seeds)]:
        skill = 1 - spread * special.ndtr(rng.normal(size=(count, 1))) if count > 1 else 1
        is_correct = (draws[:count] >= start) & (draws[:count] < start + accuracy * accuracy_factors * skill)
        mean_skill = 1 - spread / 2 if count > 1 else 1
        methods.append(
            (
                is_correct,
                accuracy * mean_skill * np.average(accuracy_factors, weights=metrics.compute_sample_weights(labels)),
            )
        )
    return methods


def measure_intervals(image_count, classes, probabilities, seeds, repeat_count):
    """For accuracy and for the difference: the coverage, and the mean width relative to an oracle's."""
    rng = np.random.default_rng(0)
    labels = create_labels(*np.maximum(np.round(image_count * np.divide(classes, sum(classes))), 1).astype(int))
    balanced = labels if len(classes) > 1 else None
    rows = []
    for _ in range(repeat_count):
        (first, first_truth), (second, second_truth) = simulate_methods(rng, labels, probabilities, seeds)
        estimates = estimate_accuracy(first, balanced), estimate_paired_difference(first, second, balanced)
        rows.append([(estimate.mean, estimate.low, estimate.high) for estimate in estimates])
    means, lows, highs = np.transpose(rows, (2, 0, 1))
    true_values = np.array([first_truth, first_truth - second_truth])
    # The rule of three: however few errors were observed, three more cannot be ruled out.
    oracle = np.hypot(2 * 1.96 * means.std(0), 2 * 3 * metrics.compute_sample_weights(labels).max())
    return ((lows <= true_values) & (true_values <= highs)).mean(0), (highs - lows).mean(0) / oracle


@pytest.mark.parametrize("classes", CLASS_RATIOS)
@pytest.mark.parametrize("seeds", SEED_SCENARIOS)
def test_intervals_have_nominal_coverage_and_bounded_width(seeds, classes):
    sizes = {30: 30, 150: 25, 2000: 10, 10_000: 4}  # the repeat count for each image count
    results = [
        measure_intervals(size, CLASS_RATIOS[classes], probabilities, SEED_SCENARIOS[seeds], sizes[size])
        for size in sizes
        for probabilities in OUTCOME_PROBABILITIES
    ]
    coverages, widths = np.transpose(results, (1, 0, 2))
    repeat_counts = np.repeat(list(sizes.values()), len(OUTCOME_PROBABILITIES))
    assert np.average(coverages, axis=0, weights=repeat_counts).min() >= 0.93
    assert np.median(widths, axis=0).max() < 1.5


@pytest.mark.parametrize("image_count", [30, 36, 150, 2000])
@pytest.mark.parametrize("probabilities", OUTCOME_PROBABILITIES)
def test_single_seed_intervals_have_nominal_coverage(image_count, probabilities):
    """Each distinct outcome is evaluated once, which makes many draws cheap."""
    draws = np.random.default_rng(0).multinomial(
        image_count, [*probabilities[:2], 1 - sum(probabilities[:2])], 20_000 if image_count < 200 else 1000
    )
    outcomes, counts = np.unique(draws[:, :2], axis=0, return_counts=True)
    estimates = [
        estimate_paired_difference(*create_paired_outcomes(wins, losses, image_count)) for wins, losses in outcomes
    ]
    assert (
        np.average(
            [estimate.low <= probabilities[0] - probabilities[1] <= estimate.high for estimate in estimates],
            weights=counts,
        )
        >= 0.93
    )


def test_duplicate_test_images_do_not_narrow_an_interval():
    first, second = np.random.default_rng(0).random((2, 1, 400)) < 0.8
    original = estimate_paired_difference(first, second)
    duplicated = estimate_paired_difference(
        first.repeat(4, 1), second.repeat(4, 1), duplicate_groups=np.arange(400).repeat(4)
    )
    assert (duplicated.low, duplicated.high) == pytest.approx((original.low, original.high), abs=0.002)
