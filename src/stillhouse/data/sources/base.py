"""The interface of a data source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stillhouse.data.prepared import PreparedDataset


class DataSource[Config](Protocol):
    """Implemented by each source module. Relative paths in `settings` are resolved against `root`.

    `is_multilabel` is that of the data set's task, and only the `images` source supports it.
    """

    def list_classes(self, settings: Config, root: Path, is_multilabel: bool = False) -> list[str]:
        """Return the class names in label order, without preparing any image."""

    def count_images(self, settings: Config, root: Path, is_multilabel: bool = False) -> dict[str, int]:
        """Return the image count of each subset that `settings` specifies, without preparing any image."""

    def prepare_dataset(
        self, settings: Config, data: PreparedDataset, root: Path, is_multilabel: bool = False
    ) -> FileInventory:
        """Write the classes and every subset, including empty ones, to `data`."""


@dataclass(frozen=True)
class FileInventory:
    """How a source used its input files. Paths are absolute, or relative to the project root."""

    files: Iterable[tuple[str, str, str]] = ()  # (path, subset, label); may be a single-use iterator
    exclusion_reasons: dict[str, str] = field(default_factory=dict)  # by the path of each excluded image
    skip_reasons: dict[str, str] = field(default_factory=dict)  # by the path of each file that was not read
    label_conflicts: list[str] = field(default_factory=list)  # a message for each duplicate pair with two labels
    added_label_count: int = 0  # added labels that were applied
    added_classes: Sequence[str] = ()  # the classes that added labels introduce
    unused_labels: list[str] = field(default_factory=list)  # a message for each added label that was not applied
    split_off: list[str] = field(default_factory=list)  # the subsets that were split from `labeled`
