"""The report and the labelling page in a browser, for a project with 100 long class names that contain markup."""

import csv
import os
import re
import signal
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from checks import parse_executed_stages, read_output_json
from forking import run_forked
from labeling_pages import get_grid_paths, press_key, wait_until_ready
from PIL import Image
from playwright.sync_api import expect
from sample_images import create_scene, save_image
from sandbox import Sandbox

import stillhouse
from stillhouse import Project
from stillhouse.data.label_store import LabelSheet
from stillhouse.export import benchmark
from stillhouse.labeling.image_table_csv import read_list, write_list
from stillhouse.labeling.session import open_session
from stillhouse.pipeline.graph import build_stage_graph
from stillhouse.pipeline.stage_context import StageContext
from stillhouse.pipeline.stage_runner import load_script

MARKUP = "<img src=x onerror=document.title='ran'>\"`{{7*7}}`"
CLASSES = [f"={MARKUP} {'Long_unbroken_name_' * 4}猫 {index:02}" for index in range(100)]
MISLABELED_FILES = {f"{MARKUP}{label}-0.png" for label in range(0, 100, 20)}
MLP = {"architecture": "mlp", "mean": [0.5] * 3, "std": [0.12] * 3}
TRAINING = {"steps": 60, "batch_size": 64, "learning_rate": 0.01}
SETTINGS = {
    "prepare": {"source": "images", "labeled": "labels.csv", "unlabeled": "unlabeled", "test": "test.csv", "size": 12},
    "teacher": {"model": MLP | {"hidden": [256]}, "epochs": 20, "learning_rate": 0.003},
    "student": MLP | {"hidden": [24]},
    "supervised_student": {"subsets": ["labeled"], "loss": {"labels": 1}, **TRAINING},
    "distill_hybrid": {"subsets": ["labeled", "unlabeled"], "loss": {"labels": 1, "responses": 1}, **TRAINING},
}


def write_class_images(directory, sample_indices):
    """Each image blends its class's scene with a unique one. Returns (path, label) rows, wrong for MISLABELED_FILES."""
    rows = []
    for label, name in enumerate(CLASSES):
        for sample_index in sample_indices:
            path = directory / f"{MARKUP}{label}-{sample_index}.png"
            unique_scene = create_scene(1000 + 100 * sample_index + label, 24)
            save_image(Image.blend(create_scene(label, 24), unique_scene, 0.45), path)
            rows.append(
                (f"{directory.name}/{path.name}", CLASSES[label + 1] if path.name in MISLABELED_FILES else name)
            )
    return rows


def run_stages_in_process(root):
    """Call every stage's script directly, which saves the start-up time of DVC and of a process for each."""
    project = Project(root)
    layout, params = project.layout, project.params
    settings = params.get_dataset("images")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(benchmark, "BENCHMARK_SECONDS", 0)
        patch.setattr(benchmark, "MIN_ROUNDS", 1)
        for name, node in build_stage_graph("images", settings).items():
            stage = StageContext(layout, name, "images", settings, params.compute, os.urandom(8).hex(), "")
            stage.output_directory.mkdir(parents=True, exist_ok=True)
            load_script(node.script, node.modules)(stage)
    return project.results()


@pytest.fixture(scope="module")
def image_project(tmp_path_factory):
    project = Sandbox(tmp_path_factory.mktemp("images") / "project").create("images")
    for name, directory, sample_indices in (("labels.csv", "labeled", range(6)), ("test.csv", "test", range(6, 8))):
        rows = write_class_images(project.root / directory, sample_indices)
        pd.DataFrame(rows, columns=["path", "label"]).to_csv(project.root / name, index=False)
    write_class_images(project.root / "unlabeled", [8, 9])
    Project(project.root).set({"datasets.images": SETTINGS}).repair()
    run_stages_in_process(project.root)
    return project


def test_the_image_lists_have_valid_paths_and_agree_with_predict(image_project):
    results = Project(image_project.root).results()
    export = read_output_json(image_project, "images/export/metrics.json")
    suspects, predictions = results.suspect_labels, results.predictions
    assert len(suspects) == 600
    assert set(suspects["subset"]) == {"labeled", "val"}
    assert {Path(path).name for path in suspects["path"][:30]} >= MISLABELED_FILES
    unlabeled_paths = [f"unlabeled/{path.name}" for path in (image_project.root / "unlabeled").iterdir()]
    assert sorted(results.label_next["path"]) == sorted(unlabeled_paths)

    test_predictions = predictions[predictions["subset"] == "test"].set_index("path")
    assert set(predictions["label"]) == {"", *CLASSES}
    command = "stillhouse predict outputs/images/export/student.onnx test --unsure"
    rows = list(csv.DictReader(image_project.run(command).splitlines()))
    assert [row["guess"] for row in rows] == [f"'{test_predictions['prediction'][row['path']]}" for row in rows]
    is_error = [row["label"] != f"'{test_predictions['label'][row['path']]}" for row in rows if row["label"]]
    assert len(is_error) / 200 == pytest.approx(export["answered_share"])
    assert np.mean(is_error) == pytest.approx(export["answered_error_rate"])
    assert export["answered_error_rate"] < export["error_rate"] == pytest.approx(1 - export["test_accuracy"])


MIN_FONT_SIZE_SCRIPT = """() => Math.min(...[...document.querySelectorAll("svg text")].map(
    (text) => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a))"""
OVERFLOW_COUNT_SCRIPT = """() => [...document.querySelectorAll("p, h3, td, figcaption, svg")]
    .filter((box) => !box.closest("details")
        && (box.getBoundingClientRect().right > innerWidth || box.scrollWidth > box.clientWidth + 1)).length"""


def measure_lightness(page, selector, style):
    color = page.locator(selector).first.evaluate(f"(box) => getComputedStyle(box).{style}")
    return np.mean([float(part) for part in re.findall(r"[\d.]+", color)[:3]])


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("width", [390, 1280])
def test_the_report_is_legible_at_mobile_and_desktop_widths(image_project, browser, width, theme):
    report = image_project.root / "outputs/images/report/index.html"
    requests = []
    page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert page.title() == "images · Stillhouse"
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(OVERFLOW_COUNT_SCRIPT) == 0
    assert page.evaluate(MIN_FONT_SIZE_SCRIPT) >= 11
    background = measure_lightness(page, "body", "backgroundColor")
    assert (background > 128) == (theme == "light")
    assert abs(measure_lightness(page, "svg text", "fill") - background) > 150

    summary = page.locator("#answer")
    export = read_output_json(image_project, "images/export/metrics.json")
    accuracy = export["test_accuracy"]
    expect(summary).to_be_in_viewport(ratio=1)
    assert re.match(f"Deploy student.onnx.*{accuracy:.1%}.*labels alone.*To improve", summary.inner_text(), re.DOTALL)
    for section in ("mistakes", "suspects", "outliers", "label-next"):
        expect(page.locator(f"#{section} figure small").first).to_contain_text(MARKUP)
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth === 12)")
    rows = [text.split(". ", 1)[1] for text in page.locator("#classes .name").all_inner_texts()]
    recall = Project(image_project.root).results().recall[export["source"]]
    assert [recall[name] for name in rows] == sorted(recall)[:20]
    page.close()


def test_the_report_for_tracking_servers_contains_no_image(image_project):
    page = (image_project.root / "outputs/images/report/without_photos.html").read_text()
    assert "Deploy" in page
    assert "data:image" not in page
    assert ".png" not in page


@contextmanager
def open_labeling_page(project, browser, width, options=""):
    server = project.start(f"exec stillhouse label --port 0 {options}")
    try:
        url = re.search(r"http://127.0.0.1:\d+/", server.stdout.readline())[0]
        with browser.new_page(viewport={"width": width, "height": 800}, has_touch=True) as page:
            page.goto(url)
            wait_until_ready(page)
            yield page
    finally:
        os.killpg(server.pid, signal.SIGINT)
        server.communicate()


def read_saved_labels(project):
    return {entry.path: entry.label for entry in LabelSheet(project.root / "added_labels.csv").entries if entry.label}


def test_labels_a_new_class_and_negatives_go_from_the_page_into_the_next_model(image_project, browser, tmp_path):
    project = image_project.copy_to(tmp_path / "project")
    guesses = Project(project.root).results().label_next.set_index("path")["guess"]
    with open_labeling_page(project, browser, 390) as page:
        expected = {path: guesses[path] for path in get_grid_paths(page)}
        assert next(iter(expected)) == guesses.index[0]
        page.locator("#confirm").tap()
        expect(page.locator("#saved")).to_contain_text(f"Saved {len(expected)} as ={MARKUP}")
        page.reload()
        wait_until_ready(page)

        expected |= dict.fromkeys(get_grid_paths(page), CLASSES[41])
        page.keyboard.type("04")
        press_key(page, "2")

        page.keyboard.type("broken")  # which every class has inside a word
        press_key(page, "Enter")
        assert read_saved_labels(project) == expected
        expected |= dict.fromkeys(get_grid_paths(page), "broken")
        press_key(page, "Enter")

        negative_paths = get_grid_paths(page)
        page.locator("#negative").tap()
        expect(page.locator("#saved")).to_contain_text("none of these")
        assert page.title() == "Label photos · Stillhouse"
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        expect(page.locator("#confirm")).to_be_in_viewport(ratio=1)

        cross_origin_request = urllib.request.Request(f"{page.url}answers", b"{}", {"Origin": "http://localhost:1"})
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(cross_origin_request)

    output = run_forked(project, "dvc repro prepare@images")
    assert parse_executed_stages(output) == {"prepare@images"}
    assert f"used {len(expected) + len(negative_paths)} added labels" in output
    results = run_stages_in_process(project.root)
    suspects = results.suspect_labels.set_index("path")
    assert suspects["label"][list(expected)].to_dict() == expected
    assert set(results.label_next["path"]) == set(guesses.index) - {*expected, *negative_paths}
    assert stillhouse.load(project.root / "outputs/images/export/student.onnx").classes == [*CLASSES, "broken"]


def test_selection_double_taps_zoom_and_undo(image_project, browser, tmp_path):
    project = image_project.copy_to(tmp_path / "project")
    list_path = project.root / "outputs/images/report/label_next.csv"
    write_list(list_path, read_list(list_path).assign(guess=CLASSES[0], guess_2=CLASSES[1]))  # so that grids are full
    with open_labeling_page(project, browser, 1280) as page:
        class_names = page.locator("#classes button").all_inner_texts()
        rejected_path, selected_path, *other_paths = get_grid_paths(page)
        tiles = page.locator("#grid button")
        expect(tiles.last).to_be_in_viewport(ratio=1)

        def double_tap(button):
            box = button.bounding_box()
            page.touchscreen.tap(box["x"] + 9, box["y"] + 9)
            expect(page.locator("#undo")).to_be_disabled()
            expect(page.locator("#progress")).not_to_have_text(progress_text)
            page.touchscreen.tap(box["x"] + 9, box["y"] + 9)

        page.clock.install()
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)  # the second tap is early however slow the machine
        progress_text = page.locator("#progress").inner_text()
        tiles.nth(1).tap()
        double_tap(page.locator("#classes button").nth(2))
        page.clock.resume()
        wait_until_ready(page)
        assert read_saved_labels(project) == {selected_path: CLASSES[2]}

        tiles.first.tap()
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)
        progress_text = page.locator("#progress").inner_text()
        double_tap(page.locator("#confirm"))
        page.clock.resume()
        wait_until_ready(page)
        assert read_saved_labels(project) == {selected_path: CLASSES[2]} | dict.fromkeys(other_paths, CLASSES[0])
        assert get_grid_paths(page) == [rejected_path]
        expect(page.locator("#question")).to_contain_text(CLASSES[1])
        assert page.locator("#classes button").all_inner_texts() == class_names

        page.reload()
        wait_until_ready(page)
        press_key(page, "Control+z")
        assert read_saved_labels(project) == {selected_path: CLASSES[2]}
        expect(tiles.first).to_have_attribute("aria-pressed", "true")

        tiles.nth(2).dblclick()
        wait_until_ready(page)
        expect(page.locator("#zoom figcaption")).to_have_text(other_paths[0])
        press_key(page, "Enter")
        expect(page.locator("#zoom figcaption")).to_have_text(other_paths[1])
        assert read_saved_labels(project) == {selected_path: CLASSES[2], other_paths[0]: CLASSES[0]}


def test_the_suspects_on_the_page_are_those_that_the_report_counts(image_project):
    project = Project(image_project.root)
    session = open_session(project.layout, project.params, "images", suspects=True, count=500)
    paths = [item.path for item in session.items.values() if not item.is_optional]
    assert 0 < len(paths) < len(session.items)
    assert f"{len(paths)} of 600 labels" in project.results().report.read_text()


def test_with_no_suspects_the_page_offers_the_other_labels(image_project, browser, tmp_path):
    project = image_project.copy_to(tmp_path / "project")
    list_path = project.root / "outputs/images/report/suspect_labels.csv"
    write_list(list_path, read_list(list_path).assign(label_probability=0.5))
    with open_labeling_page(project, browser, 390, "--suspects --count 20") as page:
        expect(page.locator("#progress")).to_contain_text("0 of 0")
        page.locator("#extend").tap()
        expect(page.locator("#confirm")).to_be_enabled()
        expect(page.locator("#progress")).to_contain_text("0 of 20")


def test_with_no_labels_and_a_teacher_without_features_the_report_shows_agreement(image_project, tmp_path):
    project = image_project.copy_to(tmp_path / "project")
    (project.root / "outputs/images/export/student.onnx").rename(project.root / "teacher.onnx")
    teacher = {"model": {"architecture": "onnx:teacher.onnx", "size": 12}, "classes": CLASSES, "train": "none"}
    prepare = {"source": "images", "unlabeled": "labeled", "classes": CLASSES, "size": 12}
    project.set({"images": SETTINGS | {"prepare": prepare, "teacher": teacher}}, "datasets.")
    results = run_stages_in_process(project.root)
    export = read_output_json(project, "images/export/metrics.json")
    page = results.report.read_text()
    assert export["teacher_agreement"] > 0.7
    assert "test_accuracy" not in export
    assert "accuracy is unknown until there are test labels" in page
    assert f"agrees with the teacher on {export['teacher_agreement']:.1%}" in page
    assert results.suspect_labels.empty
    assert results.label_next["confidence"][:10].max() < results.label_next["confidence"].quantile(0.1)

    added = results.label_next[:3][["path", "guess_2"]].rename(columns={"guess_2": "label"})
    added.to_csv(project.root / "added_labels.csv", index=False)
    assert sorted(run_stages_in_process(project.root).suspect_labels["path"]) == sorted(added["path"])
