import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from stillhouse.evaluation.comparison import compare_average_precisions
from stillhouse.evaluation.jackknife import resample_mean_average_precision
from stillhouse.evaluation.multilabel_metrics import compute_mean_average_precision
from stillhouse.evaluation.precision_intervals import estimate_mean_average_precision, estimate_precision_difference


def compute_true_precisions(prevalences, separation):
    """Each class's average precision on infinitely many images, whose scores are normal with variance 1."""
    thresholds = np.linspace(-6, 12, 2001)[:, None]
    recalls = ndtr(separation - thresholds)
    precisions = prevalences * recalls / (prevalences * recalls + (1 - prevalences) * ndtr(-thresholds))
    return -np.trapezoid(precisions, recalls, axis=0)


def sample_images(rng, image_count, prevalences, correlation=0.0):
    """Labels, and the score noise of two models. Each has `correlation` between the classes."""
    shared, own = rng.normal(size=(3, image_count, 1)), rng.normal(size=(3, image_count, len(prevalences)))
    latent, *noise = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own
    return (latent < ndtri(prevalences)).astype(np.int8), *noise


@pytest.mark.parametrize(
    ("image_count", "prevalences", "separation", "correlation"),
    [
        pytest.param(60, [0.06] * 8, 1.0, 0.0, id="rare classes and a weak model"),
        pytest.param(60, [0.3] * 6, 2.8, 0.7, id="correlated classes"),
        pytest.param(100, [0.2], 3.2, 0.0, id="one class and a nearly perfect model"),
        pytest.param(400, [0.1, 0.2], 2.0, 0.0, id="more images than blocks"),
    ],
)
def test_intervals_cover_the_true_value_and_are_not_much_wider_than_the_errors(
    image_count, prevalences, separation, correlation
):
    rng = np.random.default_rng(0)
    prevalences = np.array(prevalences)
    first_truth, second_truth = (compute_true_precisions(prevalences, scale * separation) for scale in (1, 0.7))
    trials = []
    for _ in range(150):
        labels, first_noise, second_noise = sample_images(rng, image_count, prevalences, correlation)
        first, second = first_noise + separation * labels, second_noise + 0.7 * separation * labels
        results = [
            (estimate_mean_average_precision(first[None], labels), first_truth),
            (estimate_precision_difference(first[None], second[None], labels), first_truth - second_truth),
        ]
        trials.append([np.array([r.low, r.mean, r.high]) - truth[labels.any(0)].mean() for r, truth in results])
    low, error, high = np.transpose(trials)
    assert ((low <= 0) & (high >= 0)).mean(1).min() >= 0.93
    assert ((high - low).mean(1) / 2 < 1.8 * np.quantile(np.abs(error), 0.95, axis=1)).all()


def test_replicates_equal_the_metric_without_each_block():
    rng = np.random.default_rng(0)
    labels, noise, _ = sample_images(rng, 40, np.array([0.4, 0.2, 0.5, 0.5]))
    labels[:, 2:] = 0
    labels[7, 2] = 1
    logits, blocks = np.round(noise + labels), np.arange(40) % 9  # with ties
    sample = resample_mean_average_precision(logits[None], labels, blocks)
    expected = [compute_mean_average_precision(logits[blocks != index], labels[blocks != index]) for index in range(9)]
    assert sample.replicates[0] == pytest.approx(expected)
    assert sample.mean == pytest.approx(compute_mean_average_precision(logits, labels))


def test_duplicates_and_identical_seeds_do_not_narrow_an_interval():
    labels, noise, _ = sample_images(np.random.default_rng(0), 80, np.array([0.3, 0.1]))
    logits = (noise + 2 * labels)[None]
    expected = vars(estimate_mean_average_precision(logits, labels))
    groups = np.arange(80).repeat(4)
    assert vars(estimate_mean_average_precision(logits[:, groups], labels[groups], groups)) == pytest.approx(expected)
    assert vars(estimate_mean_average_precision(logits.repeat(3, 0), labels)) == pytest.approx(expected)


def test_variance_between_seeds_hides_a_difference():
    labels, noise, reference_noise = sample_images(np.random.default_rng(0), 2000, np.array([0.3]))
    reference = (reference_noise + labels)[None]
    stable, unstable = (noise + np.reshape(scales, (3, 1, 1)) * labels for scales in ([1.5] * 3, [0.8, 1.5, 2.5]))
    for references in (reference, reference.repeat(3, 0)):
        assert estimate_precision_difference(stable, references, labels).verdict == "better"
        assert estimate_precision_difference(unstable, references, labels).verdict == "not distinguishable"
    assert compare_average_precisions(reference[0], stable[0], labels, np.arange(2000)).verdict == "worse"


@pytest.mark.parametrize("labels", [[[0], [0]], [[1], [0]], [[1]]])
def test_a_test_set_with_at_most_one_positive_image_decides_nothing(labels):
    labels = np.array(labels)
    logits = labels[None].astype(float)
    assert estimate_mean_average_precision(logits, labels).low == 0
    assert estimate_precision_difference(logits, -logits, labels).verdict == "not distinguishable"
