"""The state behind the labelling page: the queue of images, the classes, and the label store for the answers."""

import io
import logging
from dataclasses import dataclass
from threading import Lock
from typing import Any

from stillhouse.config import ImagesConfig, ProjectConfig
from stillhouse.data.class_names import NEGATIVE_LABEL, find_added_classes
from stillhouse.data.label_sets import LABEL_SEPARATOR, split_label
from stillhouse.data.label_store import AddedLabel, LabelEdit, LabelStore, is_same_label
from stillhouse.data.prepared import PreparedDataset
from stillhouse.errors import UserError
from stillhouse.files import hash_file
from stillhouse.inference.image_files import normalize_name
from stillhouse.inference.image_io import read_image
from stillhouse.inference.resizing import FULL_BIT_DEPTH
from stillhouse.labeling.image_table_csv import read_list
from stillhouse.labeling.queue import BatchSelector, LabelingItem, create_items, load_embeddings
from stillhouse.labeling.ranking import select_label_errors
from stillhouse.layout import ProjectLayout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    image_id: str
    label: str  # a class (in a multi-label data set, any number joined by `;`), NEGATIVE_LABEL, or "" for a skip
    seen_revision: int = 0  # that the page displayed, with which the store detects concurrent edits
    reviewed: bool = False  # for an undo, the value to restore


def open_session(
    layout: ProjectLayout, params: ProjectConfig, dataset: str, suspects: bool, count: int
) -> LabelingSession:
    """Queue the first `count` rows of the report's label_next.csv or, with `suspects`, of its suspect_labels.csv."""
    settings = params.get_dataset(dataset)
    prepare = settings.prepare
    if not isinstance(prepare, ImagesConfig):
        raise UserError(f"datasets.{dataset}.prepare.source={prepare.source!r} has no image files to label.")
    if not prepare.added_labels:
        raise UserError(f"datasets.{dataset}.prepare.added_labels is null. Set it to a CSV file for the new labels.")

    dataset_directory = layout.get_output_directory(dataset)
    if suspects:
        table = read_list(dataset_directory / "report/suspect_labels.csv")
        error_rows = select_label_errors(table).index
        table = table.loc[error_rows.append(table.index.difference(error_rows))[:count]]
        optional_rows = range(len(error_rows), len(table))
        if len(error_rows) > count:
            logger.info(f"Showing the first {count:,} of {len(error_rows):,} suspect labels. --count shows more.")
    else:
        table = read_list(dataset_directory / "report/label_next.csv", count)
        optional_rows = range(0)
    data = PreparedDataset(layout.get_prepared_directory(dataset))
    if not data.classes:
        raise UserError(f"dataset={dataset!r} is not prepared. Run `dvc repro` first.")
    if table.empty:
        raise UserError(f"dataset={dataset!r} has no {'labelled' if suspects else 'unlabelled'} images.")

    for name, student in settings.students.items():
        if "labeled" not in student.subsets and not suspects:
            logger.warning(f"{name} will not train on the images that you label. Add `labeled` to its `subsets`.")
    items = create_items(table, load_embeddings(table, dataset_directory, data), optional_rows)
    session = LabelingSession(
        items,
        data.classes,
        LabelStore(layout, prepare),
        can_add_classes=settings.teacher.train != "none",
        is_multilabel=settings.is_multilabel,
    )
    session.get_state()  # fails before the server starts if the label file is corrupt
    return session


class LabelingSession:
    """Answers are kept only in `store`, since a spreadsheet or another server may change them."""

    def __init__(
        self,
        items: list[LabelingItem],
        classes: list[str],
        store: LabelStore,
        can_add_classes: bool = True,
        is_multilabel: bool = False,
    ) -> None:
        self.classes = list(classes)  # only ever appended to, so that each keeps its button and its key
        self.class_lock = Lock()
        self.store = store
        self.can_add_classes = can_add_classes
        self.is_multilabel = is_multilabel
        # An image's id is its content hash, so that a stale page or a renamed file cannot label another image.
        self.items: dict[str, LabelingItem] = {}
        for item in items:
            path = store.layout.resolve_path(item.path)
            if path.is_file():
                self.items[hash_file(path)] = item
        self.selector = BatchSelector(self.items)
        self.unreadable_ids: set[str] = set()

    def get_state(self) -> dict[str, Any]:
        """The JSON body of GET /state."""
        entries = self.read_entries()
        self.append_classes([name for entry in entries.values() for name in self.list_class_names(entry.label)])
        images = []
        for image_id, item in self.items.items():
            description = {"id": image_id, "path": item.path, "label": item.label, "guess": item.guesses[0]}
            images.append(description | {"isOptional": item.is_optional} | describe_entry(item, entries.get(image_id)))
        height, width = self.store.settings.size
        return {
            "classes": self.classes,
            "negativeLabel": NEGATIVE_LABEL,
            "isMultilabel": self.is_multilabel,
            "file": self.store.path.name,
            "imageSize": {"height": height, "width": width},
            "images": images,
        }

    def read_entries(self) -> dict[str, AddedLabel]:
        """The store's entries by image id."""
        return {entry.file_hash: entry for entry in self.store.get_current_labels() if entry.content}

    def list_class_names(self, label: str) -> list[str]:
        if self.is_multilabel:
            return split_label(label)
        return [] if label in ("", NEGATIVE_LABEL) else [label]

    def select_batch(self, size: int, includes_optional: bool) -> dict[str, Any]:
        """The `guess` and the `ids` of at most `size` similar images that need an answer. None do if `ids` is empty."""
        entries = self.read_entries()
        open_ids = [
            image_id
            for image_id, item in self.items.items()
            if get_answer(item, entries.get(image_id)) is None
            and (includes_optional or not item.is_optional)
            and image_id not in self.unreadable_ids
        ]
        guess, image_ids = self.selector.select_batch(open_ids, size) if open_ids else ("", [])
        return {"guess": guess, "ids": image_ids}

    def render_jpeg(self, image_id: str, max_side: int) -> bytes:
        """Decode as `prepare` does: browsers lack some formats, and apply EXIF orientation inconsistently."""
        try:
            path = self.store.layout.resolve_path(self.get_item(image_id).path)
            image = read_image(path, (3, max_side // 2, max_side // 2), self.store.settings.bit_depth or FULL_BIT_DEPTH)
        except UserError, OSError:
            self.unreadable_ids.add(image_id)  # it cannot be answered, and would be in every batch
            raise
        image.thumbnail((max_side, max_side))
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=90, subsampling=0)  # chroma subsampling would blur small objects
        return buffer.getvalue()

    def add_class(self, name: str) -> None:
        """Offer `name` on the page. It is stored once an image has it as its label."""
        if not self.can_add_classes:
            raise UserError("a teacher with `teacher.train: none` is not trained here, and cannot learn a new class.")
        name = normalize_name(name)
        if not name or not name.isprintable() or name == NEGATIVE_LABEL:
            raise UserError(f"name={name!r} cannot be the name of a class.")
        if self.is_multilabel and LABEL_SEPARATOR in name:
            raise UserError(f"name={name!r} contains {LABEL_SEPARATOR!r}, which separates classes. Add one at a time.")
        self.append_classes([name])

    def append_classes(self, labels: list[str]) -> None:
        with self.class_lock:
            self.classes += find_added_classes(labels, self.classes)

    def save_answers(self, answers: list[Answer], is_undo: bool = False) -> list[dict[str, Any]]:
        """Write all of `answers` to disk, or none. With `is_undo`, an empty label withdraws the image's answer.

        Returns each image's new `answer` and `revision`, and as `previous` the answer that undoes this one.
        """
        edits = []
        for answer in answers:
            for name in self.list_class_names(answer.label):
                if name not in self.classes:
                    raise UserError(f"label={name!r} is not one of the classes: {', '.join(self.classes[:20])}.")
            item = self.get_item(answer.image_id)
            reviewed = answer.reviewed if is_undo else bool(item.label) or not answer.label
            edits.append(LabelEdit(item.path, answer.label, answer.seen_revision, reviewed, can_withdraw=is_undo))

        results = []
        for answer, (previous, entry) in zip(answers, self.store.save_labels(edits), strict=True):
            undo_answer = {"id": answer.image_id, "label": previous.label, "reviewed": previous.reviewed}
            results.append(describe_entry(self.items[answer.image_id], entry) | {"previous": undo_answer})
        return results

    def get_item(self, image_id: str) -> LabelingItem:
        """Raises UserError unless the file still has the hash `image_id`."""
        if image_id not in self.items:
            raise UserError(f"image_id={image_id!r} is not in the server's queue. Reload the page.")
        item = self.items[image_id]
        if hash_file(self.store.layout.resolve_path(item.path)) != image_id:
            raise UserError(f"{item.path} has changed. Run `stillhouse run`, and then `stillhouse label` again.")
        return item


def describe_entry(item: LabelingItem, entry: AddedLabel | None) -> dict[str, Any]:
    return {"answer": get_answer(item, entry), "revision": entry.revision if entry else 0}


def get_answer(item: LabelingItem, entry: AddedLabel | None) -> str | None:
    """A label, "" for a skipped image, or None if the image still needs an answer."""
    is_answered = entry and (entry.reviewed or (entry.label and not is_same_label(entry.label, item.label)))
    return entry.label if entry and is_answered else None
