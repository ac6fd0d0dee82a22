"""A set of classes as one label, in the form that our CSV files have: `cat;dog`, or NEGATIVE_LABEL if it is empty."""

from collections import Counter
from collections.abc import Iterable

from stillhouse.data.class_names import NEGATIVE_LABEL

LABEL_SEPARATOR = ";"


def join_label(names: Iterable[str]) -> str:
    return LABEL_SEPARATOR.join(names) or NEGATIVE_LABEL


def split_label(label: str) -> list[str]:
    """The distinct class names in `label`, in order."""
    names = dict.fromkeys(name.strip() for name in label.split(LABEL_SEPARATOR))
    return [] if label == NEGATIVE_LABEL else [name for name in names if name]


def count_class_names(labels: Iterable[str], is_multilabel: bool) -> Counter[str]:
    """The number of `labels` that have each class. Empty labels are ignored."""
    label_counts = Counter(filter(None, labels))
    if not is_multilabel:
        return label_counts
    class_counts: Counter[str] = Counter()
    for label, count in label_counts.items():
        class_counts.update(dict.fromkeys(split_label(label), count))
    return class_counts
