"""The labelling page for a multi-label data set, in a browser. The queue is given, so nothing is trained."""

from contextlib import contextmanager
from pathlib import Path
from threading import Thread

import pytest
from labeling_pages import get_grid_paths, press_key, wait_until_ready
from playwright.sync_api import expect
from sample_images import create_scene, save_image

from stillhouse.config import ImagesConfig
from stillhouse.data.label_store import LabelSheet, LabelStore
from stillhouse.labeling.queue import LabelingItem
from stillhouse.labeling.server import LabelingServer
from stillhouse.labeling.session import LabelingSession
from stillhouse.layout import ProjectLayout

CLASSES = ["dog", "cat", "<b>fox"]
PATHS = [f"unlabeled/{index}.png" for index in range(5)]
SHEET_PATH = Path("added_labels.csv")


@pytest.fixture(autouse=True)
def unlabeled_images(working_directory):
    for index, path in enumerate(PATHS):
        save_image(create_scene(index, 24), working_directory / path)
    SHEET_PATH.touch()


@contextmanager
def open_page(browser, width, items):
    settings = ImagesConfig(source="images", size=8, labeled="labeled", unlabeled="unlabeled")
    store = LabelStore(ProjectLayout(Path.cwd(), Path.cwd()), settings)
    with (
        LabelingServer(LabelingSession(items, CLASSES, store, is_multilabel=True), port=0) as server,
        browser.new_page(viewport={"width": width, "height": 800}, has_touch=True) as page,
    ):
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(server.url)
            wait_until_ready(page)
            yield page
        finally:
            server.shutdown()


def create_items():
    """Four images that share their guesses, and one that seems to have no class."""
    return [*(LabelingItem(path, ["dog;cat", "cat"]) for path in PATHS[:4]), LabelingItem(PATHS[4], ["(none)", "dog"])]


def read_saved_labels():
    """The set of classes in each of PATHS that has a label, by index."""
    entries = LabelSheet(SHEET_PATH).entries
    return {PATHS.index(entry.path): set(entry.label.split(";")) for entry in entries if entry.label}


def get_pressed_states(page):
    return [button.get_attribute("aria-pressed") for button in page.locator("#negative, #classes button").all()]


def test_taps_edit_the_guess_of_each_image_and_one_confirms_the_grid(browser):
    with open_page(browser, 390, create_items()) as page:
        tiles, buttons = page.locator("#grid button"), page.locator("#classes button")
        boxes = [button.bounding_box() for button in buttons.all()]
        assert get_grid_paths(page) == PATHS[:4]
        assert get_pressed_states(page) == ["false", "true", "true", "false"]

        for element in (tiles.nth(0), buttons.nth(0), buttons.nth(2), tiles.nth(1), page.locator("#negative")):
            element.tap()
        tiles.nth(2).tap()  # selected and not edited, and so rejected
        assert tiles.all_inner_texts() == ["→ <b>fox + cat", "→ none of these", "", ""]
        assert read_saved_labels() == {}
        expect(page.locator("#confirm")).to_have_text("Confirm 3, with 2 edited")
        page.locator("#confirm").tap()
        expect(page.locator("#saved")).to_have_text("Saved 1 as <b>fox + cat, 1 as none of these, 1 as cat + dog")
        wait_until_ready(page)
        assert read_saved_labels() == {0: {"cat", "<b>fox"}, 1: {"(none)"}, 3: {"cat", "dog"}}
        assert get_grid_paths(page) == [PATHS[2]]
        assert get_pressed_states(page) == ["false", "false", "true", "false"]
        assert [button.bounding_box() for button in buttons.all()] == boxes
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        expect(page.locator("#confirm")).to_be_in_viewport(ratio=1)

        page.locator("#undo").tap()
        expect(tiles).to_have_text(["→ <b>fox + cat", "→ none of these", "", ""])
        assert read_saved_labels() == {}


def test_keys_toggle_classes_add_one_and_correct_a_saved_label(browser):
    with open_page(browser, 1280, create_items()) as page:
        first_box = page.locator("#classes button").first.bounding_box()
        page.keyboard.press("1")
        page.keyboard.type("owl")
        press_key(page, "Enter")
        expect(page.locator("#notice")).to_contain_text("labelled earlier count as lacking “owl”")
        page.keyboard.press("Enter")
        expect(page.locator("#confirm")).to_have_text("Confirm 4 as cat + owl")
        assert page.locator("#classes button").first.bounding_box() == first_box
        press_key(page, "Enter")
        assert get_pressed_states(page) == ["true", "false", "false", "false", "false"]
        press_key(page, "Enter")
        expected = {index: {"cat", "owl"} for index in range(4)} | {4: {"(none)"}}
        assert read_saved_labels() == expected

        for key in ("PageUp", "PageUp", "ArrowRight", "Space", "2", "Enter"):
            press_key(page, key)
        assert read_saved_labels() == expected | {0: {"owl"}}


def test_zoom_reaches_the_resolution_of_the_file_and_a_double_tap_labels_one_image(browser):
    save_image(create_scene(0, 24).resize((4200, 300)), Path(PATHS[0]))
    with open_page(browser, 390, create_items()) as page:
        page.locator("#toggle-zoom").tap()
        wait_until_ready(page)
        image = page.locator("#zoom img")
        for _ in range(2):
            page.touchscreen.tap(200, 300)
        assert image.evaluate("(image) => image.clientWidth") >= image.evaluate("(image) => image.naturalWidth") == 4200

        page.locator("#classes button").first.tap()
        page.clock.install()
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)  # the second tap is early however slow the machine
        box = page.locator("#confirm").bounding_box()
        page.touchscreen.tap(box["x"] + 9, box["y"] + 9)
        expect(page.locator("#zoom figcaption")).to_have_text(PATHS[1])
        expect(page.locator("#classes button").first).to_be_enabled()  # the next image has loaded
        page.touchscreen.tap(box["x"] + 9, box["y"] + 9)
        page.clock.resume()
        wait_until_ready(page)
        assert read_saved_labels() == {0: {"cat"}}


def test_a_suspect_starts_from_its_label_and_names_the_classes_in_question(browser):
    items = [LabelingItem(PATHS[0], ["dog;cat"], "dog"), LabelingItem(PATHS[1], ["(none)"], "dog")]
    with open_page(browser, 1280, items) as page:
        expect(page.locator("#grid button")).to_have_text(["also cat?", "no dog?"])
        for key in ("ArrowRight", "Space", "2", "Enter"):
            press_key(page, key)
        assert read_saved_labels() == {0: {"cat", "dog"}, 1: {"dog"}}
