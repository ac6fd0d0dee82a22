"""The image files of one subset, with their labels."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

from stillhouse.data.label_sets import count_class_names

# Where the labels were read from. Each of `directories` and `rows` names one class, a cell of `text` may have a
# delimiter, and the names in `lists` (which include one-hot columns) and in `annotations` are separated already.
type LabelForm = Literal["directories", "rows", "text", "lists", "annotations"]


class LabelRow(NamedTuple):
    name: str  # of the file, relative to the image directory
    label: str  # empty if there is none
    group: str
    subset: str  # labeled, val or test; empty if the file does not specify it
    line: int


@dataclass(frozen=True)
class ImageFiles:
    """Parallel lists, because an object or a Path for each of millions of files costs far more memory and time."""

    directory: Path
    names: list[str]  # relative to `directory`, so that moving it does not change them
    labels: list[str]  # "" for a file with no label; in a multi-label data set, as from `join_label`
    groups: list[str]  # "" for a file with no group
    skip_reasons: dict[str, str] = field(default_factory=dict)  # by the path of each file that is not listed
    label_form: LabelForm = "directories"
    label_delimiter: str | None = None  # in a multi-label data set, the setting or its inferred value

    def __len__(self) -> int:
        return len(self.names)

    def iter_paths(self) -> Iterator[str]:
        directory = str(self.directory)
        return (os.path.join(directory, name) for name in self.names)  # noqa: PTH118

    def count_classes(self, is_multilabel: bool) -> Counter[str]:
        """The number of files that have each class."""
        return count_class_names(self.labels, is_multilabel)

    def select_rows(self, rows: list[int]) -> Self:
        names, labels, groups = ([values[row] for row in rows] for values in (self.names, self.labels, self.groups))
        return replace(self, names=names, labels=labels, groups=groups)
