"""The choice of the teacher, and the check of the crops."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.config import ComputeConfig, ModelConfig, TeacherConfig
from stillhouse.data.sampling import sample_labeled_rows, select_test_rows
from stillhouse.evaluation.logits import find_scored_rows
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import load_model, save_model
from stillhouse.tasks import DEFAULT_TASK
from stillhouse.teacher import selection
from stillhouse.teacher.cached_teacher import FINGERPRINT_IMAGE_COUNT, CachedBackbone
from stillhouse.teacher.crop_check import MIN_RETENTION, measure_label_retention
from stillhouse.teacher.cross_validation import assign_series_folds, compute_kernel, cross_validate_ridge
from stillhouse.training.trainer import Trainer

BLIND_BACKBONE = ModelConfig(architecture="timm:test_resnet", size=4, mean=[0], std=[1e30])
BACKBONES = [BLIND_BACKBONE, ModelConfig(architecture="timm:test_resnet", size=32)]
ENSEMBLE = ModelConfig(architecture="frozen", backbones=BACKBONES)
FINE_TUNED = {"model": {"architecture": "cnn", "channels": [8]}, "epochs": 30, "batch_size": 16, "learning_rate": 0.01}


def select_teacher(data, cache_directory, ensemble=ENSEMBLE, **options):
    trainer = Trainer(data, ComputeConfig(device="cpu", precision="fp32"), max_test_images=21)
    settings = TeacherConfig(model=ensemble, train="probe", selection=options)
    model = Classifier(ensemble, data.shape, data.classes)
    return selection.fit_selected_teacher(trainer, model, settings, 0, cache_directory)


@pytest.mark.slow
def test_only_the_winner_sees_the_other_images_and_is_stored(data, working_directory, monkeypatch):
    image_counts = {4: 0, 32: 0}
    compute_batch = CachedBackbone.compute_batch

    def count_images(self, images):
        image_counts[self.backbone.preprocess.shape[1]] += len(images)
        return compute_batch(self, images)

    monkeypatch.setattr(CachedBackbone, "compute_batch", count_images)
    result, table = select_teacher(data, working_directory, max_backbones=1, max_images=30)
    assert len(table) == 2
    assert image_counts[4] == FINGERPRINT_IMAGE_COUNT + 30
    assert image_counts[32] > len(data.get_images("unlabeled"))

    save_model(result.model, working_directory / "model.safetensors")
    reloaded = load_model(working_directory / "model.safetensors")
    assert [backbone.size for backbone in reloaded.settings.backbones] == [[32, 32]]
    rows = find_scored_rows(result.logits["test"])
    assert np.bincount(data.get_labels("test")[rows]).tolist() == [7, 7, 7]
    logits = reloaded(torch.tensor(data.get_images("test")[rows])).detach()
    np.testing.assert_allclose(logits, result.logits["test"][rows], atol=0.15)


@pytest.mark.slow
def test_a_fine_tuned_network_replaces_weak_backbones(data, working_directory):
    blind_ensemble = ModelConfig(architecture="frozen", backbones=[BLIND_BACKBONE])
    result, table = select_teacher(data, working_directory, blind_ensemble, fine_tuned=FINE_TUNED)
    assert [row["teacher"] for row in table] == ["fine-tuned network from cnn", "timm:test_resnet"]
    assert result.model.settings.architecture == "cnn"


@pytest.mark.parametrize(("min_kappa", "is_trained"), [(selection.MIN_FROZEN_KAPPA, False), (2, True)])
@pytest.mark.slow
def test_good_backbones_beat_an_untrained_network(data, working_directory, monkeypatch, min_kappa, is_trained):
    monkeypatch.setattr(selection, "MIN_FROZEN_KAPPA", min_kappa)
    fine_tuned = FINE_TUNED | {"epochs": 1, "learning_rate": 1e-9}
    result, table = select_teacher(data, working_directory, fine_tuned=fine_tuned)
    assert (table[-1]["teacher"] == "fine-tuned network from cnn") == is_trained
    assert result.model.settings.architecture == "frozen"


def test_unions_respect_the_limits_and_the_cheapest_backbone_always_competes():
    assert selection.list_unions([30, 5, 8], 2, 36) == [(0,), (1,), (2,), (0, 1), (1, 2)]
    assert selection.list_unions([30, 5, 8], 2, 1) == [(1,)]
    assert selection.list_unions([30, 5, 8], 3, None)[-1] == (0, 1, 2)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=60), st.integers(20, 300))
def test_the_sample_is_within_its_limit_and_has_several_classes(class_sizes, max_count):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    rows = sample_labeled_rows(labels, max_count)
    assert len(set(rows)) == len(rows) <= max_count
    assert len(set(labels[rows])) >= 2


def test_features_that_only_recognise_a_series_lose_to_features_of_the_class():
    generator = torch.Generator().manual_seed(0)
    series = torch.arange(30).repeat_interleave(4)
    labels = (series % 6).numpy()
    noise = torch.randn(2, 120, 64, generator=generator)
    series_kernel = compute_kernel(torch.randn(30, 64, generator=generator)[series] + 0.1 * noise[0])
    class_kernel = compute_kernel(torch.randn(6, 64, generator=generator)[labels] + 3 * noise[1])

    def compute_losses(folds):
        return [cross_validate_ridge(kernel, labels, folds).log_loss for kernel in (series_kernel, class_kernel)]

    series_loss, class_loss = compute_losses(np.arange(120) % 5)
    assert series_loss < class_loss
    series_loss, class_loss = compute_losses(assign_series_folds(series_kernel + class_kernel, labels, np.arange(120)))
    assert series_loss > 2 * class_loss


@pytest.mark.parametrize(("is_informative", "expected_weight"), [(True, 0.5), (False, 0)])
def test_class_names_get_weight_only_if_they_help(is_informative, expected_weight):
    generator = torch.Generator().manual_seed(0)
    labels = np.arange(60) % 3
    kernel = compute_kernel(torch.randn(60, 8, generator=generator))
    prior_logits = 5 * torch.eye(3)[labels if is_informative else (labels + 1) % 3]
    assert cross_validate_ridge(kernel, labels, np.arange(60) % 5, prior_logits).prior_weight == expected_weight


@pytest.mark.parametrize(("object_side", "keeps_labels"), [(32, True), (2, False)])
def test_crops_keep_the_label_of_a_large_object_but_not_of_a_small_one_at_the_border(object_side, keeps_labels):
    images = torch.zeros(48, 1, 32, 32, dtype=torch.uint8)
    images[::2, :, :object_side, :object_side] = 255

    def detect_object(images):
        evidence = images.flatten(1).amax(1) / 25 - 5
        return torch.stack([-evidence, evidence], 1), evidence[:, None]

    retention = measure_label_retention(detect_object, images, DEFAULT_TASK, torch.Generator().manual_seed(0))
    assert (retention >= MIN_RETENTION) == keeps_labels


@pytest.mark.parametrize(
    ("class_sizes", "expected"), [((500, 500), [50, 50]), ((950, 50), [190, 10]), ((996, 4), [996, 4])]
)
def test_the_teachers_test_sample_is_proportional_and_covers_a_rare_class(data, class_sizes, expected):
    labels = np.repeat([0, 1], class_sizes)
    data.write_subset("test", np.zeros((1000, 1, 2, 2), np.uint8), labels)
    assert np.bincount(labels[select_test_rows(data, 100)]).tolist() == expected
