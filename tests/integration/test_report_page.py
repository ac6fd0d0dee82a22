"""The report's lists and image viewer, for a project whose test labels are wrong in known ways."""

import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect
from sample_images import create_color_image, save_image, write_images
from sandbox import Sandbox
from teachers import run_stages

from stillhouse import Project
from stillhouse.export import benchmark
from stillhouse.inference.model import InferenceModel
from stillhouse.report import galleries, heat_maps

pytestmark = pytest.mark.slow

# The count of each (label, colour). The largest single confusion is not in the largest pair.
TEST_COUNTS = {("blue", "red"): 8, ("red", "blue"): 9, ("green", "blue"): 12, ("green", "green"): 15}
CNN = {"architecture": "cnn", "channels": [8], "pool_after": [1], "global_pool": True}
TRAINING = {"steps": 60, "batch_size": 16, "learning_rate": 0.03}
SETTINGS = {
    "prepare": {"source": "images", "labeled": "labeled", "unlabeled": "unlabeled", "test": "test", "size": 12},
    "teacher": {"model": CNN, "epochs": 30, "batch_size": 8, "learning_rate": 0.03},
    "student": CNN,
    "distill_kl": {"subsets": ["labeled", "unlabeled"], "loss": {"responses": 1}, **TRAINING},
}


@pytest.fixture(scope="module")
def built_root(tmp_path_factory):
    root = Sandbox(tmp_path_factory.mktemp("report") / "project").create("images").root
    write_images(root / "labeled", 10, 0)
    write_images(root / "unlabeled", 20, 1000, labeled=False)
    for index, (label, color) in enumerate(Counter(TEST_COUNTS).elements()):
        save_image(create_color_image(color, 2000 + index), root / "test" / label / f"<b>#{index} 50%?.png")
    project = Project(root).set({"datasets.images": SETTINGS})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(benchmark, "BENCHMARK_SECONDS", 0)
        run_stages(project, "prepare", "teacher", "score", "distill_kl", "export", "report")
    return root


@pytest.fixture
def project(built_root, tmp_path):
    return Project(shutil.copytree(built_root, tmp_path / "project", symlinks=True))


def open_report(browser, root, width=1280):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto((root / "outputs/images/report/index.html").as_uri())
    return page


def test_pairs_are_ranked_in_both_directions_and_each_list_leads_to_the_rest(project, browser, monkeypatch):
    monkeypatch.setattr(galleries, "MAX_MISTAKE_IMAGES", 27)
    run_stages(project, "report")
    page = open_report(browser, project.root)
    expect(page.locator("#mistakes h3")).to_have_text(["red and blue: 17", "green and blue: 12"])
    expect(page.locator("#mistakes h4")).to_have_text(
        ["red taken for blue", "blue taken for red", "green taken for blue"]
    )
    expect(page.locator(".count")).to_have_text(
        [
            "Showing 6 of 9. Show 3 more",
            "Showing 6 of 8. Show 2 more",
            "Showing 6 of 12. Show 4 more mistakes.csv has them all.",
            *[f"Showing 12 of {len(project.results().label_next)}. Show 12 more label_next.csv has them all."] * 2,
        ]
    )
    last_list = page.locator("#mistakes .list").last
    expect(last_list.locator("img:visible")).to_have_count(6)
    last_list.get_by_role("button", name="Show 4 more").click()
    expect(last_list.locator("img:visible")).to_have_count(10)
    expect(last_list.locator(".count")).to_contain_text("Showing 10 of 12.")

    mistakes = pd.read_csv(last_list.get_by_role("link").evaluate("link => link.href"))
    assert mistakes["pair"].tolist() == [1] * 17 + [2] * 12
    assert mistakes["label"].tolist() == ["red"] * 9 + ["blue"] * 8 + ["green"] * 12
    assert mistakes["confidence"][17:].is_monotonic_decreasing
    shown_paths = last_list.locator("figure").evaluate_all("figures => figures.map(figure => figure.dataset.path)")
    assert shown_paths == mistakes["path"][17:27].tolist()

    page.get_by_text("Confusion matrices").click()
    matrix = page.locator(".matrices table").last
    expect(matrix.locator("tr").first.locator("th")).to_have_text(["", "blue", "red", "green"])
    expect(matrix.locator("tr").last.locator("th, td")).to_have_text(["green", "44", "", "56"])
    expect(page.get_by_text("student.int8.onnx is not the file to deploy")).to_be_visible()
    page.close()


@pytest.mark.parametrize("width", [390, 1280])
def test_an_image_opens_large_with_its_heat_map_and_its_path(project, browser, width):
    paths = pd.read_csv(project.root / "outputs/images/report/mistakes.csv")["path"]
    (project.root / paths[6]).unlink()
    page = open_report(browser, project.root, width)
    assert page.locator(".gallery figure[data-heat-map='']").count() == 0
    page.locator("#mistakes .gallery button").nth(5).click()
    photo, heat_map = page.locator("#photo img"), page.locator("#heat-map img")
    expect(page.locator("#path")).to_have_text(paths[5])
    expect(page.locator("#prediction")).to_have_text("blue")
    expect(photo).to_have_js_property("naturalWidth", 20)  # the original file
    expect(heat_map).to_have_js_property("naturalWidth", 12)
    for image in (photo, heat_map):
        assert 340 < image.bounding_box()["width"] < width

    page.keyboard.press("ArrowRight")
    expect(page.locator("#position")).to_have_text("7 of 9")
    expect(page.locator("#path")).to_have_text(paths[6])
    expect(photo).to_have_js_property("naturalWidth", 12)  # the prepared pixels
    page.get_by_role("button", name="Previous image").click()
    expect(page.locator("#path")).to_have_text(paths[5])
    page.keyboard.press("Escape")
    expect(page.locator("#viewer")).to_be_hidden()
    page.close()


def test_a_slow_student_has_heat_maps_for_the_first_images_of_each_list(project, browser, monkeypatch):
    latency_ms = pd.read_json(project.root / "outputs/images/export/speed.json")["student"]["latency_ms"]
    monkeypatch.setattr(heat_maps, "MAX_CPU_MILLISECONDS", 5.5 * latency_ms)
    run_stages(project, "report")
    page = open_report(browser, project.root)
    expect(page.locator(".gallery figure:not([data-heat-map=''])")).to_have_count(5)
    expect(page.locator(".gallery figure:first-child:not([data-heat-map=''])")).to_have_count(5)
    page.locator(".gallery button").nth(1).click()
    expect(page.locator("#heat-map img")).to_have_count(0)
    expect(page.get_by_text("stillhouse explain")).to_be_visible()
    page.close()


def test_the_shipped_file_predicts_each_image_once(project, monkeypatch):
    image_counts = []
    compute_logits = InferenceModel.compute_logits

    def count_images(model, images, *arguments):
        image_counts.append(len(images))
        return compute_logits(model, images, *arguments)

    monkeypatch.setattr(InferenceModel, "compute_logits", count_images)
    run_stages(project, "report")
    assert sum(image_counts) == len(project.results().predictions)


def test_only_the_projects_own_copy_names_the_teachers_candidates(project):
    output_directory = Path(project.root, "outputs/images")
    (output_directory / "teacher/candidates.csv").write_text(
        "teacher,kind,gigaflops,log_loss,score\n"
        "hf:../private/encoder,frozen,4.2,0.250,0.913\nfine-tuned timm:other,fine-tuned,,,\n"
    )
    run_stages(project, "report")
    page = (output_directory / "report/index.html").read_text()
    assert all(f">{cell}</td>" in page for cell in ("hf:../private/encoder", "0.250", "91.3%", "fine-tuned timm:other"))
    public_page = (output_directory / "report/without_photos.html").read_text()
    assert "the best of 2" in public_page
    assert "private" not in public_page
