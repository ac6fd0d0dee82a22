import numpy as np
import pytest
import torch
from sample_images import write_images
from teachers import check, run_stages, save_image_text_model

import stillhouse
from stillhouse.errors import UserError
from stillhouse.teacher.cached_teacher import FINGERPRINT_IMAGE_COUNT, CachedBackbone
from stillhouse.teacher.zero_shot import fit_zero_shot_head, remove_class_bias


def simulate_zero_shot_logits(class_sizes, bias):
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    noise = np.random.default_rng(0).normal(0, 1, (len(labels), len(class_sizes)))
    return torch.tensor(4 * np.eye(len(class_sizes))[labels] + noise + bias).float(), labels


def compute_accuracy(logits, labels):
    return (logits.argmax(1).numpy() == labels).mean()


def test_class_bias_is_corrected():
    zero_shot_logits, labels = simulate_zero_shot_logits([200, 200, 200], [4, 0, 0])
    assert (
        compute_accuracy(remove_class_bias(zero_shot_logits), labels) > compute_accuracy(zero_shot_logits, labels) + 0.2
    )


def test_a_frequent_class_is_not_mistaken_for_class_bias():
    zero_shot_logits, labels = simulate_zero_shot_logits([1000, 50, 50], 0)
    assert (
        compute_accuracy(remove_class_bias(zero_shot_logits), labels)
        > compute_accuracy(zero_shot_logits, labels) - 0.02
    )
    assert (
        compute_accuracy(zero_shot_logits - zero_shot_logits.mean(0), labels)
        < compute_accuracy(zero_shot_logits, labels) - 0.2
    )


def test_self_training_is_skipped_with_few_images_per_class():
    zero_shot_logits, labels = simulate_zero_shot_logits([20, 2, 2], 0)
    features = (zero_shot_logits - zero_shot_logits.mean(0)) / 4
    assert compute_accuracy(fit_zero_shot_head(features, zero_shot_logits, 3)(features), labels) == compute_accuracy(
        zero_shot_logits, labels
    )


@pytest.mark.slow
def test_teacher_fits_to_class_names_then_descriptions_then_labels(working_directory, monkeypatch):
    save_image_text_model("siglip")
    write_images(working_directory / "unlabeled", 15, 0, labeled=False)
    write_images(working_directory / "test", 5, 1000)
    options = {"unlabeled": "unlabeled", "test": "test", "classes": "red,green,blue", "student": "cnn"}
    project = stillhouse.init("project", teacher="hf:siglip", **options)
    check(project.set({"datasets.images.distill_hybrid.steps": 60}))
    assert run_stages(project, "prepare", "teacher")["test_accuracy"] == 1
    assert run_stages(project, "score", "distill_hybrid", "export")["test_accuracy"] > 0.8
    run_stages(project, "report")

    computed_images = []
    compute_batch = CachedBackbone.compute_batch

    def record_batch(self, images):
        computed_images.extend(images)
        return compute_batch(self, images)

    monkeypatch.setattr(CachedBackbone, "compute_batch", record_batch)
    project.set({"datasets.images.teacher.descriptions": {"red": "green", "green": ["red", "a red"]}})
    assert run_stages(project, "teacher")["test_accuracy"] == pytest.approx(1 / 3)
    assert len(computed_images) == FINGERPRINT_IMAGE_COUNT  # every image of the data set is a cache hit

    rows = [
        f"{working_directory}/unlabeled/{color}{index}.png,{color}\n"
        for color in ("red", "green")
        for index in range(10)
    ]
    (project.root / "added_labels.csv").write_text("path,label\n" + "".join(rows))
    assert run_stages(project, "prepare", "teacher")["test_accuracy"] == 1

    with pytest.raises(UserError, match="`descriptions` has pink"):
        check(project.set({"datasets.images.teacher.descriptions": {"pink": "pink"}}))
    (working_directory / "siglip").rename(working_directory / "moved")
    predictions = stillhouse.load(project.root / "outputs/images/teacher/model.safetensors").predict("test")
    assert all(label in path for path, label in zip(predictions.path, predictions.label, strict=True))


def test_clip_teacher_fits_to_class_names(working_directory):
    save_image_text_model("clip", "CLIP")
    write_images(working_directory / "unlabeled", 15, 0, labeled=False)
    write_images(working_directory / "test", 5, 1000)
    options = {"unlabeled": "unlabeled", "test": "test", "classes": "red,green,blue", "student": "cnn"}
    project = stillhouse.init("project", teacher="hf:clip", **options)
    check(project)
    assert run_stages(project, "prepare", "teacher")["test_accuracy"] == 1
