import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from stillhouse.teacher.logistic_regression import (
    LinearHead,
    assign_stratified_folds,
    fit_logistic_regression,
    run_self_training,
    select_penalty,
)


def create_clusters(class_sizes, noise_std, seed=0, feature_count=20):
    """Features, labels and one-hot targets of one Gaussian cluster for each class."""
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    noise = np.random.default_rng(seed).normal(0, noise_std, (len(labels), feature_count))
    features = torch.tensor(np.eye(feature_count)[labels] + noise).float()
    return features, labels, torch.eye(len(class_sizes))[labels]


def compute_accuracy(logits, labels):
    return (logits.argmax(1).numpy() == labels).mean()


def test_probabilities_match_scikit_learn():
    features, labels, targets = create_clusters([20, 20, 30], 0.5)
    expected = LogisticRegression(alpha=0.3, tol=1e-8).fit(features, labels).predict_proba(features)
    head = fit_logistic_regression(features, targets, 0.3)
    np.testing.assert_allclose(head(features).softmax(1), expected, atol=0.01)


def test_prior_keeps_classes_that_the_labels_lack():
    features = torch.eye(3)
    prior = LinearHead(5 * torch.eye(3), torch.zeros(3))
    head = fit_logistic_regression(features[[0] * 5], torch.eye(3)[[0] * 5], 0.01, prior=prior)
    assert head(features).argmax(1).tolist() == [0, 1, 2]


def test_cross_validation_selects_a_stronger_penalty_for_noise_features():
    features, labels, targets = create_clusters([30, 30], 0.1, feature_count=200)
    folds = assign_stratified_folds(labels, 0)
    noise_penalty, logits = select_penalty(features[:, 2:], targets, folds)
    assert compute_accuracy(logits, labels) < 0.7
    assert noise_penalty > select_penalty(features, targets, folds)[0]


def test_cross_validation_works_with_two_images_per_class():
    features, labels, targets = create_clusters([2] * 60, 0.2, feature_count=60)
    features = F.normalize(features)
    _, logits = select_penalty(features, targets, assign_stratified_folds(labels, 0))
    distances = torch.cdist(features, features).fill_diagonal_(torch.inf)
    nearest_neighbor_accuracy = (labels[distances.argmin(1)] == labels).mean()
    assert compute_accuracy(logits, labels) > 0.7 * nearest_neighbor_accuracy > 0.1


def test_self_training_improves_accuracy_on_imbalanced_unlabeled_rows():
    labeled, _, targets = create_clusters([3, 3, 3], 0.35)
    unlabeled, true_labels, _ = create_clusters([300, 100, 60], 0.35, seed=1)
    before = fit_logistic_regression(labeled, targets, 0.1)
    after = run_self_training(before, torch.cat([labeled, unlabeled]), targets, torch.ones(1), 0.1, 2)
    assert compute_accuracy(after(unlabeled), true_labels) > compute_accuracy(before(unlabeled), true_labels) + 0.04


def test_prior_probabilities_protect_a_rare_class_from_neighbor_smoothing():
    labels = (torch.arange(300) < 4).long()
    features = torch.randn(300, 8, generator=torch.Generator().manual_seed(0)) / 3
    features[:, 0] = 0.3 * labels  # too small to determine the nearest neighbours
    probabilities = F.one_hot(labels).float()
    initial_head = fit_logistic_regression(features, probabilities, 0.001)

    def compute_rare_class_probability(prior_probabilities):
        head = run_self_training(
            initial_head, features, probabilities[:0], torch.ones(1), 0.001, 5, prior_probabilities
        )
        return head(features[:4]).softmax(1)[:, 1].mean()

    assert compute_rare_class_probability(probabilities) > compute_rare_class_probability(None) + 0.1
