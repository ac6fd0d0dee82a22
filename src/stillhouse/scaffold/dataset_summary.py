"""Statistics of a user's images, from their listing and a sample. `prepare` decodes them all, and reports bad files."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stillhouse.config import ImagesConfig
from stillhouse.data.class_names import NEGATIVE_LABEL
from stillhouse.data.discovery import list_subsets, sample_paths
from stillhouse.data.image_table import ImageTable
from stillhouse.data.sources.images import detect_bit_depth, find_classes
from stillhouse.data.splitting import check_listed_class_sizes
from stillhouse.errors import UserError
from stillhouse.evaluation.metrics import is_imbalanced
from stillhouse.inference.image_io import decode_images, read_image_size

SAMPLE_COUNT = 100
SAMPLE_SHAPE = (3, 16, 16)
MAX_GRAY_CHANNEL_RANGE = 2  # a pixel whose channels differ by more levels than this has colour


@dataclass(frozen=True)
class DatasetSummary:
    subset_counts: dict[str, int]  # the images in each subset that was given
    classes: list[str]
    is_imbalanced: bool
    size: list[int]  # the median height and width
    has_color: bool
    bit_depth: int
    class_counts: dict[str, int] = field(default_factory=dict)  # of the labelled subset
    is_multilabel: bool = False
    no_class_count: int = 0  # of the labelled subset, if it is multi-label
    label_delimiter: str | None = None  # the setting, or its inferred value

    @property
    def image_count(self) -> int:
        return sum(self.subset_counts.values())

    @property
    def channel_count(self) -> int:
        return 3 if self.has_color else 1

    def count_images(self, *subsets: str) -> int:
        return sum(self.subset_counts.get(subset, 0) for subset in subsets)


def summarize_dataset(settings: ImagesConfig, root: Path, is_multilabel: bool = False) -> DatasetSummary:
    """Summarize the images of `settings`, whose paths are relative to `root`. Refuses classes too small to split."""
    subsets = list_subsets(settings, root, is_multilabel)
    classes = find_classes(settings, subsets, is_multilabel)
    bit_depth = settings.bit_depth or detect_bit_depth(subsets)
    labeled = subsets.get("labeled")
    if labeled:
        check_listed_class_sizes(ImageTable(subsets, classes, root, is_multilabel=is_multilabel))
    label_counts = labeled.count_classes(is_multilabel) if labeled else Counter()

    sizes = []
    has_color = False
    last_error = ""
    for path, pixels in decode_images(sample_paths(subsets, SAMPLE_COUNT), SAMPLE_SHAPE, bit_depth):
        if isinstance(pixels, str):
            last_error = f"{path}: {pixels}"
            continue
        if np.ptp(pixels, axis=0).max() > MAX_GRAY_CHANNEL_RANGE:
            has_color = True
        sizes.append(read_image_size(path))
    if not sizes:
        raise UserError(f"none of the sampled images can be read, such as {last_error}.")

    return DatasetSummary(
        subset_counts={subset: len(files) for subset, files in subsets.items()},
        classes=classes,
        is_imbalanced=labeled is not None and not is_multilabel and is_imbalanced(np.array(labeled.labels)),
        size=[int(side) for side in np.median(sizes, axis=0)],
        has_color=has_color,
        bit_depth=bit_depth,
        class_counts={name: label_counts[name] for name in classes},
        is_multilabel=is_multilabel,
        no_class_count=labeled.labels.count(NEGATIVE_LABEL) if labeled else 0,
        label_delimiter=next(iter(subsets.values())).label_delimiter,
    )
