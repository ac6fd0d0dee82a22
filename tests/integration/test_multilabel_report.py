"""A multi-label project from its label files to its report, with test labels that are wrong in known ways."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect
from sample_images import COLORS, create_multilabel_images, save_image
from sandbox import Sandbox
from sklearn.metrics import average_precision_score, precision_score, recall_score
from teachers import run_stages

from stillhouse import Project
from stillhouse.export import benchmark
from stillhouse.files import read_json
from stillhouse.inference.onnx_model import OnnxModel

pytestmark = pytest.mark.slow

CLASSES = list(COLORS)
CNN = {"architecture": "cnn", "channels": [12], "pool_after": [1], "global_pool": True}
TRAINING = {"steps": 150, "batch_size": 16, "learning_rate": 0.03}
SETTINGS = {
    "task": "multilabel",
    "prepare": {"source": "images", "labeled": "labeled.csv", "unlabeled": "unlabeled", "test": "test.csv", "size": 12},
    "teacher": {"model": CNN, "train": "all", "epochs": 20, "batch_size": 16, "learning_rate": 0.03},
    "student": CNN,
    "supervised_student": {"subsets": ["labeled"], "loss": {"labels": 1}, **TRAINING},
    "distill_kl": {"subsets": ["labeled", "unlabeled"], "loss": {"responses": 1}, **TRAINING},
}
TEST_IMAGES, TRUE_LABELS = create_multilabel_images(60, seed=2, side=12)
TEST_LABELS = TRUE_LABELS.copy()
TEST_LABELS[np.flatnonzero(TRUE_LABELS[:, 2] == 0)[:7], 2] = 1  # red is missing from 7 answers,
TEST_LABELS[np.flatnonzero(TRUE_LABELS[:, 2] == 1)[:2], 2] = 0  # and surplus in 2
TEST_LABELS[np.flatnonzero(TRUE_LABELS[:, 0] == 1)[:4], 0] = 0  # blue is surplus in 4


def write_subset(root, name, images, labels):
    paths = [f"{name}/{index:03}.png" for index in range(len(images))]
    for path, pixels in zip(paths, images, strict=True):
        save_image(Image.fromarray(pixels.transpose(1, 2, 0)), root / path)
    cells = [";".join(np.compress(row, CLASSES)) for row in labels]
    pd.DataFrame({"path": paths, "labels": cells}).to_csv(root / f"{name}.csv", index=False)


def run_project(project, *stages):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(benchmark, "BENCHMARK_SECONDS", 0)
        export_metrics = run_stages(project, *stages, "export")
    run_stages(project, "report")
    return export_metrics


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    root = Sandbox(tmp_path_factory.mktemp("multilabel") / "project").create("images").root
    write_subset(root, "labeled", *create_multilabel_images(100, seed=0, side=12))
    write_subset(root, "unlabeled", *create_multilabel_images(80, seed=1, side=12))
    write_subset(root, "test", TEST_IMAGES, TEST_LABELS)
    project = Project(root).set({"datasets.images": SETTINGS})
    metrics = run_project(project, "prepare", "teacher", "score", "supervised_student", "distill_kl")
    assert metrics["shipped_test_mean_average_precision"] == metrics["test_mean_average_precision"]
    return project


def test_the_reported_figures_are_those_of_the_file_with_its_thresholds(built_project):
    results = built_project.results()
    model = OnnxModel(results.file)
    thresholds = read_json(results.file.with_name("choice.json"))["thresholds"]
    assert model.metadata.thresholds == thresholds == results.class_metrics["threshold"].tolist()
    probabilities = 1 / (1 + np.exp(-model.compute_logits(TEST_IMAGES).astype(float)))
    predictions = probabilities >= thresholds
    assert (predictions == TRUE_LABELS).all()

    precisions = average_precision_score(TEST_LABELS, probabilities, average=None)
    expected = {
        "support": TEST_LABELS.sum(0),
        "average_precision": precisions,
        "precision": precision_score(TEST_LABELS, predictions, average=None),
        "recall": recall_score(TEST_LABELS, predictions, average=None),
    }
    for name, values in expected.items():
        assert results.class_metrics[name].to_numpy() == pytest.approx(values, abs=1e-5)
    metrics = read_json(results.file.with_name("metrics.json"))
    assert metrics["test_mean_average_precision"] == pytest.approx(precisions.mean())
    assert metrics["int8_test_mean_average_precision"] == pytest.approx(precisions.mean(), abs=0.03)
    assert metrics["pytorch_agreement"] == 1
    assert results.differences["measure"].tolist() == ["test_mean_average_precision"]

    answer = results.report.with_name("answer.txt").read_text()
    assert f"Its mean average precision is {precisions.mean():.1%} (95% interval" in answer
    assert f"every class right for {(predictions == TEST_LABELS).all(1).sum()} of 60 test images" in answer
    rows = results.predictions.query("subset == 'test'").sort_values("path")
    assert rows[[f"probability_{name}" for name in CLASSES]].to_numpy() == pytest.approx(probabilities, abs=1e-4)
    assert set(rows["prediction"]) >= {"(none)", "red", "blue;green"}
    mistakes = pd.read_csv(results.report.with_name("mistakes.csv"))
    assert mistakes["missing"].value_counts().to_dict() == {"red": 7}
    assert mistakes["surplus"].str.split(";").explode().value_counts().to_dict() == {"blue": 4, "red": 2}


def test_the_page_groups_errors_by_class_and_explains_that_class(built_project, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto(built_project.results().report.as_uri())
    expect(page.locator("#mistakes h3")).to_have_text(["red: 9", "blue: 4"])
    expect(page.locator("#mistakes h4")).to_contain_text(["red is missing", "red is surplus", "blue is surplus"])
    expect(page.locator("#classes .name").last).to_have_text("3. green")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.locator("#mistakes .gallery button").first.click()
    expect(page.locator("#explained")).to_have_text("red")
    expect(page.locator("#prediction")).not_to_contain_text("red")
    expect(page.locator("#heat-map img")).to_be_visible()
    page.close()


def test_a_named_student_ships_and_is_compared_with_the_teacher_without_test_labels(built_project, tmp_path):
    project = Project(shutil.copytree(built_project.root, tmp_path / "project", symlinks=True))
    other_student = ({"supervised_student", "distill_kl"} - {project.results().source}).pop()
    (project.root / "data/prepared/images/test/labels.npy").unlink()
    project.set({"datasets.images.export.student": other_student})
    assert "test_mean_average_precision" not in run_project(project)
    results = project.results()
    assert results.source == other_student
    agreement = 1 - len(pd.read_csv(results.report.with_name("mistakes.csv"))) / len(TEST_IMAGES)
    assert f"agrees with the teacher about every class on {agreement:.1%}" in results.report.read_text()
    assert results.models.loc[other_student, "teacher_agreement"] == pytest.approx(agreement, abs=1e-5)
    assert results.class_metrics["support"].tolist() == TRUE_LABELS.sum(0).tolist()
