"""Read and write one prepared data set: data/prepared/<dataset>/<subset>/{images,labels}.npy."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from stillhouse.data.arrays import RowView, map_array, save_array, take_sample
from stillhouse.evaluation.metrics import is_imbalanced
from stillhouse.files import read_json, write_json
from stillhouse.inference.resizing import scale_to_unit_range

SUBSETS = ("labeled", "unlabeled", "val", "test", "held_out")
LABELED_SUBSETS = ("labeled", "val", "test")
LABELABLE_SUBSETS = ("unlabeled", "held_out")
NEGATIVES = "negative"  # the images of LABELABLE_SUBSETS that were labelled as belonging to no class
NO_LABEL = -1


def convert_to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Convert one prepared image, (channels, height, width), to 8 bits for display."""
    levels = (scale_to_unit_range(pixels).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))


@dataclass(frozen=True)
class LabeledRows:
    """The labels that may be used for fitting: those of `labeled`, followed by those of `val`."""

    sizes: dict[str, int]  # the row count of each subset
    labels: np.ndarray  # as from `get_labels`
    duplicate_groups: np.ndarray  # (row_count,) the first row of each row's duplicate group


@dataclass(frozen=True)
class PreparedDataset:
    """The arrays in `directory`. Each `subset` argument is one of SUBSETS."""

    directory: Path

    def get_images(self, subset: str) -> np.ndarray:
        """Return the memory-mapped images, (image_count, channels, height, width).

        `subset` may also be NEGATIVES. A subset that added labels affect is a RowView: moving its pixels on disk would
        make DVC store it again.
        """
        if subset == NEGATIVES:
            parts = [
                (map_array(self.get_images_path(source)), self._read_row_indices(source, NEGATIVES))
                for source in LABELABLE_SUBSETS
            ]
            return cast("np.ndarray", RowView(parts))

        stored = map_array(self.get_images_path(subset))
        stored_rows = np.arange(len(stored))
        if subset != "labeled":
            moved_rows = np.concatenate([self._read_row_indices(subset, name) for name in ("labeled", NEGATIVES)])
            if not len(moved_rows):
                return stored
            return cast("np.ndarray", RowView([(stored, np.delete(stored_rows, moved_rows))]))

        parts = [(stored, stored_rows)]
        for source in LABELABLE_SUBSETS:
            added_rows = self._read_row_indices(subset, f"from_{source}")
            if len(added_rows):
                parts.append((map_array(self.get_images_path(source)), added_rows))
        return stored if len(parts) == 1 else cast("np.ndarray", RowView(parts))

    def _read_row_indices(self, subset: str, name: str) -> np.ndarray:
        path = self.directory / subset / f"{name}_rows.npy"
        return map_array(path) if path.exists() else np.zeros(0, np.int64)

    def write_added_rows(self, added_rows: dict[tuple[str, str], np.ndarray]) -> None:
        """Move rows by reference.

        `added_rows` has row indices by (source, target): from one of LABELABLE_SUBSETS, to `labeled` or NEGATIVES.
        """
        no_rows = np.zeros(0, np.int64)
        for source in LABELABLE_SUBSETS:
            labeled_rows = added_rows.get((source, "labeled"), no_rows)
            save_array(self.directory / "labeled" / f"from_{source}_rows.npy", labeled_rows)
            save_array(self.directory / source / "labeled_rows.npy", labeled_rows)
            save_array(self.directory / source / f"{NEGATIVES}_rows.npy", added_rows.get((source, NEGATIVES), no_rows))

    def sample_training_images(self, count: int) -> np.ndarray:
        """Return at most `count` evenly spaced images of the labelled and the unlabelled subset together."""
        labeled, unlabeled = self.get_images("labeled"), self.get_images("unlabeled")
        rows = take_sample(np.arange(len(labeled) + len(unlabeled)), count)
        is_labeled = rows < len(labeled)
        return np.concatenate([labeled[rows[is_labeled]], unlabeled[rows[~is_labeled] - len(labeled)]])

    def get_images_path(self, subset: str) -> Path:
        return self.directory / subset / "images.npy"

    def get_labels(self, subset: str) -> np.ndarray | None:
        """Return the labels, or None if `subset` has none.

        They are class indices, (image_count,), or in a multi-label data set 0s and 1s, (image_count, class_count).
        """
        path = self.directory / subset / "labels.npy"
        if not path.exists() or not path.stat().st_size:
            return None
        labels = map_array(path)
        return labels if len(labels) else None

    def get_duplicate_groups(self, subset: str) -> np.ndarray:
        """Return the first row of each labelled row's duplicate group, whose rows are not independent samples."""
        return map_array(self.directory / subset / "families.npy")

    def get_labeled_rows(self) -> LabeledRows | None:
        """Concatenate the labels of `labeled` and `val`. Returns None if neither has any."""
        sizes: dict[str, int] = {}
        labels = []
        duplicate_groups = []
        for subset in ("labeled", "val"):
            subset_labels = self.get_labels(subset)
            if subset_labels is not None:
                offset = sum(sizes.values())
                labels.append(subset_labels)
                duplicate_groups.append(offset + self.get_duplicate_groups(subset))
                sizes[subset] = len(subset_labels)
        return LabeledRows(sizes, np.concatenate(labels), np.concatenate(duplicate_groups)) if sizes else None

    def is_imbalanced(self, *subsets: str) -> bool:
        """Whether the class imbalance of `subsets`, taken together, makes unweighted accuracy misleading."""
        labels = [array for array in map(self.get_labels, subsets) if array is not None]
        # Mean average precision gives every class of a multi-label data set the same weight already.
        return bool(labels) and labels[0].ndim == 1 and is_imbalanced(np.concatenate(labels))

    @property
    def classes(self) -> list[str]:
        return read_json(self.directory / "classes.json")

    @property
    def split_off(self) -> list[str]:
        """Which of val and test were split from the labelled subset, instead of being given separately."""
        return read_json(self.directory / "split_off.json", [])

    @property
    def shape(self) -> list[int]:
        return list(self.get_images("val").shape[1:])

    def write_subset(self, subset: str, images: np.ndarray, labels: np.ndarray | None = None) -> None:
        save_array(self.get_images_path(subset), images)
        if labels is not None:
            self.write_labels(subset, labels)

    def write_labels(self, subset: str, labels: np.ndarray, group_ids: np.ndarray | None = None) -> None:
        """Write `labels`, as `get_labels` returns them. Rows with equal `group_ids` form one duplicate group."""
        duplicate_groups = np.arange(len(labels))
        if group_ids is not None:
            _, first_rows, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
            duplicate_groups = first_rows[group_indices]
        save_array(self.directory / subset / "labels.npy", labels.astype(np.int64 if labels.ndim == 1 else np.int8))
        save_array(self.directory / subset / "families.npy", duplicate_groups.astype(np.int64))

    def write_classes(self, classes: list[str]) -> None:
        write_json(self.directory / "classes.json", classes)

    def write_split_off(self, subsets: list[str]) -> None:
        write_json(self.directory / "split_off.json", subsets)
