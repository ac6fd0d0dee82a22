"""Count the actions that it takes to give photos their true labels on the labelling page, in Chromium.

It takes a project that has been run, and saves its answers in a temporary directory. A CSV of the unlabelled images'
true classes simulates the annotator, who makes no mistake and never zooms. Every tap and scroll counts as one action.
For a multi-label data set, its classes are separated by semicolons or spaces, and an empty cell means no class.
"""

import argparse
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from threading import Thread

from playwright.sync_api import Locator, Page, expect, sync_playwright

from benchmarks.tables import print_table
from stillhouse import Project
from stillhouse.data.label_sets import join_label, split_label
from stillhouse.data.label_store import LabelSheet, is_same_label
from stillhouse.labeling.server import LabelingServer
from stillhouse.labeling.session import open_session

VIEWPORTS = ((390, 664), (390, 844), (1280, 720))  # a phone with and without the browser's bars, and a laptop
IS_IN_VIEW_SCRIPT = """(element) => {
    const box = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
}"""


class SimulatedAnnotator:
    """Uses only what `page` shows, and `true_labels`, which are by displayed path."""

    def __init__(self, page: Page, true_labels: dict[str, str]) -> None:
        self.page = page
        self.true_labels = true_labels
        self.action_count = 0

    def tap_element(self, element: Locator) -> None:
        self.action_count += 1 if element.evaluate(IS_IN_VIEW_SCRIPT) else 2  # a scroll comes first
        element.tap()

    def wait_until_ready(self) -> None:
        expect(self.page.locator("#confirm:enabled, #done:visible")).to_have_count(1)

    def list_tiles(self) -> list[tuple[Locator, str]]:
        """Each tile of the grid, with its true label."""
        tiles = self.page.locator("#grid button").all()
        return [(tile, self.true_labels[str(tile.get_attribute("title"))]) for tile in tiles]

    def label_grid(self) -> None:
        """Reject the wrong guesses and confirm the rest or, if most are wrong, label each class in turn."""
        guess = self.page.locator("#classes [aria-current=true]").get_attribute("value")
        tiles = self.list_tiles()
        class_counts = Counter(label for _, label in tiles)
        largest_class, *other_classes = (label for label, _ in class_counts.most_common())
        if largest_class == guess:
            for tile, label in tiles:
                if label != guess:
                    self.tap_element(tile)
            self.tap_element(self.page.locator("#confirm"))
        else:
            for name in other_classes:
                for tile, label in tiles:
                    if label == name:
                        self.tap_element(tile)
                self.tap_class(name)
            self.tap_class(largest_class)
        self.wait_until_ready()

    def tap_class(self, name: str) -> None:
        buttons = self.page.locator("#classes button").all()
        self.tap_element(next(button for button in buttons if button.get_attribute("value") == name))
        self.wait_until_ready()


class MultilabelAnnotator(SimulatedAnnotator):
    def label_grid(self) -> None:
        """For each true label that differs from the guess, select its photos and toggle classes. Then confirm."""
        pressed_buttons = self.page.locator("#classes [aria-pressed=true]").all()
        guessed_names = {str(button.get_attribute("value")) for button in pressed_buttons}
        tiles_by_label = defaultdict(list)
        for tile, label in self.list_tiles():
            tiles_by_label[label].append(tile)
        for label, tiles in tiles_by_label.items():
            wrong_names = guessed_names ^ set(split_label(label))
            if wrong_names and len(tiles_by_label) > 1:
                for tile in tiles:
                    self.tap_element(tile)
            for name in wrong_names:
                self.tap_class(name)
        self.tap_element(self.page.locator("#confirm"))
        self.wait_until_ready()


def simulate_labeling(project: Project, truth: Path, page: Page, count: int, target_count: int) -> dict[str, object]:
    """Label whole grids of `stillhouse label --count COUNT` until `target_count` photos have a label."""
    dataset = project.resolve_dataset_name(None)
    labels_by_file = {(truth.parent / entry.path).resolve(): entry.label for entry in LabelSheet(truth).entries}
    with tempfile.TemporaryDirectory() as directory:
        session = open_session(project.layout, project.params, dataset, suspects=False, count=count)
        session.store.path = Path(directory, "labels.csv")
        session.store.journal_path = Path(directory, "journal.jsonl")
        session.store.path.touch()
        items = session.items.values()
        true_labels = {item.path: labels_by_file[project.layout.resolve_path(item.path).resolve()] for item in items}
        if session.is_multilabel:
            true_labels = {
                path: join_label(sorted(label.replace(";", " ").split())) for path, label in true_labels.items()
            }

        with LabelingServer(session, port=0) as server:
            Thread(target=server.serve_forever, daemon=True).start()
            page.goto(server.url)
            annotator = (MultilabelAnnotator if session.is_multilabel else SimulatedAnnotator)(page, true_labels)
            annotator.wait_until_ready()
            while len(session.store.read_labels()) < min(target_count, len(items)):
                annotator.label_grid()
            server.shutdown()
        saved_labels = {entry.path: entry.label for entry in session.store.read_labels()}
    guesses = {item.path: item.guesses[0] for item in items}
    return {
        "actions": annotator.action_count,
        "labels": len(saved_labels),
        "true labels": sum(is_same_label(label, true_labels[path]) for path, label in saved_labels.items()),
        "corrected guesses": sum(not is_same_label(label, guesses[path]) for path, label in saved_labels.items()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Project)
    parser.add_argument("truth", type=Path, help="a CSV of path and label, with paths from its own directory")
    parser.add_argument("--count", type=int, default=500, help="as for `stillhouse label`")
    parser.add_argument("--labels", type=int, default=100, help="the number of photos to label")
    options = parser.parse_args()
    rows = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0
        )
        for width, height in VIEWPORTS:
            with browser.new_page(viewport={"width": width, "height": height}, has_touch=True) as page:
                counts = simulate_labeling(
                    options.project, options.truth.resolve(), page, options.count, options.labels
                )
            rows.append({"window": f"{width}×{height}", **counts})
    print_table(rows)
