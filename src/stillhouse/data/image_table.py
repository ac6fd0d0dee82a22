"""A table of all input images, with one row for each file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from stillhouse.data.image_listing import ImageFiles
from stillhouse.data.label_sets import join_label, split_label
from stillhouse.data.prepared import NO_LABEL, SUBSETS
from stillhouse.layout import ProjectLayout

LABELED, UNLABELED, VAL, TEST, HELD_OUT = map(SUBSETS.index, ("labeled", "unlabeled", "val", "test", "held_out"))
EXCLUDED = -1  # the subset index of a row that is in no subset


class ImageTable:
    """The files of `subset_files`, concatenated in order: test, val, labeled and unlabeled.

    Attributes:
        sources: (row_count,) the index in SUBSETS of the subset that each file was given in, before splitting.
        labels: (row_count,) indices into `label_names`, or NO_LABEL.
        label_names: `classes` or, in a multi-label data set, the distinct sets of classes, as from `join_label`.
        groups: For each row, the value of the label file's group column, or "".
        missing_subsets: Which of val and test were not given, and have to be split off.
        classes: The argument `classes`, followed by `added_classes`, which only added labels need have.
    """

    def __init__(
        self,
        subset_files: dict[str, ImageFiles],
        classes: list[str],
        root: Path,
        added_classes: Sequence[str] = (),
        is_multilabel: bool = False,
    ) -> None:
        self.subset_files = subset_files
        self.classes = [*classes, *added_classes]
        self.added_classes = added_classes
        self.is_multilabel = is_multilabel
        self.missing_subsets = [subset for subset in ("val", "test") if subset not in subset_files]
        self.names = [name for files in subset_files.values() for name in files.names]
        self.groups = [group for files in subset_files.values() for group in files.groups]

        layout = ProjectLayout(root, root)
        self.directories = {
            SUBSETS.index(subset): layout.format_path(files.directory) for subset, files in subset_files.items()
        }
        file_counts = [len(files) for files in subset_files.values()]
        self.sources = np.repeat(np.array(list(self.directories), np.int8), file_counts)

        self.label_names = [] if is_multilabel else self.classes
        self._label_indices = {name: index for index, name in enumerate(self.label_names)} | {"": NO_LABEL}
        labels = (label for files in subset_files.values() for label in files.labels)
        self.labels = np.fromiter(map(self._intern_label, labels), np.int32)

    def _intern_label(self, label: str) -> int:
        if self.is_multilabel and label not in self._label_indices:
            self._label_indices[label] = len(self.label_names)
            self.label_names.append(label)
        return self._label_indices[label]

    def __len__(self) -> int:
        return len(self.names)

    def get_path(self, row: int) -> str:
        """Return the path as it is displayed: relative to the project root where possible."""
        return os.path.join(self.directories[int(self.sources[row])], self.names[row])  # noqa: PTH118

    def locate_file(self, row: int) -> Path:
        return self.subset_files[SUBSETS[self.sources[row]]].directory / self.names[row]

    def get_label(self, row: int) -> str:
        return "" if self.labels[row] == NO_LABEL else self.label_names[self.labels[row]]

    def set_label(self, row: int, label: str) -> None:
        """`label` is empty, a class or, in a multi-label data set, several classes in any order."""
        if self.is_multilabel and label:
            label = join_label(sorted(split_label(label)))
        self.labels[row] = self._intern_label(label)

    def list_memberships(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return parallel arrays of indices into `rows` and of class indices, with an entry for each class of a row.

        A row with no class or no label has one entry, whose class index is `len(classes)`.
        """
        class_indices = {name: index for index, name in enumerate(self.classes)}
        no_class = len(self.classes)
        labels = self.labels[rows]
        if not self.is_multilabel:
            return np.arange(len(rows)), np.where(labels == NO_LABEL, no_class, labels)
        members = {
            index: [class_indices[name] for name in split_label(label)] or [no_class]
            for label, index in self._label_indices.items()
        }
        row_members = [members[label] for label in labels.tolist()]
        indices = np.repeat(np.arange(len(rows)), np.fromiter(map(len, row_members), np.int64))
        return indices, np.fromiter(chain.from_iterable(row_members), np.int64)

    def encode_labels(self, rows: np.ndarray) -> np.ndarray:
        """The labels of the labelled `rows`, as `PreparedDataset.get_labels` returns them."""
        if not self.is_multilabel:
            return self.labels[rows]
        labels = np.zeros((len(rows), len(self.classes) + 1), np.int8)
        labels[self.list_memberships(rows)] = 1
        return labels[:, :-1]


@dataclass(frozen=True)
class ImageHashes:
    """The content identity of the rows of an ImageTable."""

    file_hashes: np.ndarray  # (row_count,) byte strings
    pixel_hashes: np.ndarray  # (row_count,) byte strings
    pixel_counts: np.ndarray  # (row_count,) at the original resolution
    near_duplicates: np.ndarray  # (pair_count, 2) row indices
