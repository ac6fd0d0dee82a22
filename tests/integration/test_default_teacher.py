"""The settings that `init` writes by default, with tiny networks in place of the published ones."""

import csv

import numpy as np
import pytest
from sample_images import write_images
from teachers import check, run_stages, save_image_text_model

import stillhouse
from stillhouse.data.prepared import PreparedDataset
from stillhouse.models.serialization import load_model
from stillhouse.teacher import cross_validation, linear_probe
from stillhouse.teacher.score_store import ScoreDecisions, ScoreStore
from stillhouse.training.data_loader import BatchLoader

pytestmark = pytest.mark.slow


@pytest.fixture
def project(working_directory):
    write_images(working_directory / "labeled", 6, 0)
    write_images(working_directory / "unlabeled", 6, 1000, labeled=False)
    save_image_text_model(working_directory / "siglip")
    project = stillhouse.init("project", labeled="labeled", unlabeled="unlabeled")
    changes = {
        "teacher.model.backbones": [{"architecture": "hf:../siglip", "size": size} for size in (16, 24)],
        "student.pretrained": False,
        "student.size": 32,
        "student.centre": 0.88,
        "supervised_student.steps": 2,
        "supervised_student.train_scale": 0.5,
    }
    project.set({f"datasets.images.{key}": value for key, value in changes.items()})
    run_stages(project, "prepare")
    return project


def test_the_class_names_alone_give_a_prior_that_classifies(project, monkeypatch):
    priors = []
    fit_labeled_head = linear_probe.fit_labeled_head

    def record_prior(labeled, class_count, features, *arguments, prior, task):
        priors.append(prior(features["test"]))
        return fit_labeled_head(labeled, class_count, features, *arguments, prior=prior, task=task)

    monkeypatch.setattr(linear_probe, "fit_labeled_head", record_prior)
    monkeypatch.setattr(cross_validation, "PRIOR_WEIGHTS", (0.5,))  # the labels alone classify these images
    check(project)
    assert run_stages(project, "teacher")["test_accuracy"] == 1
    with (project.root / "outputs/images/teacher/candidates.csv").open() as file:
        winner, *others = csv.DictReader(file)
    assert winner["teacher"].endswith("with the class names") and len(others) == 2
    test_labels = PreparedDataset(project.layout.get_prepared_directory("images")).get_labels("test")
    np.testing.assert_array_equal(priors[0].argmax(1), test_labels)


@pytest.mark.parametrize(("preserves_labels", "crop_side", "center"), [(True, 16, 0.88), (False, 32, 1)])
def test_the_crop_check_decides_the_controls_crops(project, monkeypatch, preserves_labels, crop_side, center):
    ScoreStore(project.root / "outputs/images/score").write_decisions(ScoreDecisions(preserves_labels, False))
    crop_shapes = set()
    augment_batch = BatchLoader.augment_batch

    def record_crops(self, *arguments):
        batch = augment_batch(self, *arguments)
        crop_shapes.add(batch["images"].shape[2:])
        return batch

    monkeypatch.setattr(BatchLoader, "augment_batch", record_crops)
    run_stages(project, "supervised_student")
    assert crop_shapes == {(crop_side, crop_side)}
    assert load_model(project.root / "outputs/images/supervised_student/model.safetensors").settings.centre == center
