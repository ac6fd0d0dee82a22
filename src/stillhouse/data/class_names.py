"""Validate class names, and format them for display."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from stillhouse.errors import UserError, format_error_list

MULTILABEL_OPTION = "give `stillhouse init` the option --multi-label, or set `task: multilabel` in params.yaml"
MULTILABEL_REMEDY = f"If an image may have several labels, {MULTILABEL_OPTION}."
CLASS_LIST_REMEDY = "If these names are correct, list all the classes under `prepare.classes` (--classes)."
MAX_LISTED_CLASSES = 20
NEGATIVE_LABEL = "(none)"  # the added label of an image that belongs to no class


def check_class_names(image_counts: Counter[str]) -> None:
    """Reject several spellings of one class, and names that are lists of labels. `image_counts` is by label."""
    check_spellings(image_counts)
    names = sorted(image_counts)
    errors = [f"{name!r}: {image_counts[name]:,} images" for name in names if is_label_list(name, image_counts)]
    if errors:
        message = format_error_list("these images have several labels:", errors, 10)
        raise UserError(f"{message}\n{MULTILABEL_REMEDY}\n{CLASS_LIST_REMEDY}")


def check_spellings(names: Iterable[str]) -> None:
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[normalize_spelling(name)].append(name)
    errors = [" and ".join(map(repr, variants)) for variants in spellings.values() if len(variants) > 1]
    if errors:
        raise UserError(f"{format_error_list('one class is spelled in several ways:', errors)}\n{CLASS_LIST_REMEDY}")


def find_added_classes(labels: Iterable[str], classes: list[str]) -> list[str]:
    """Return the distinct `labels` that `classes` lacks, in order. Rejects any that is probably not a new class."""
    known_names = {*classes, NEGATIVE_LABEL, ""}
    added_classes = [label for label in dict.fromkeys(labels) if label not in known_names]
    names_by_spelling = {normalize_spelling(name): name for name in [*classes, NEGATIVE_LABEL]}
    all_names = {*classes, *added_classes}
    for name in added_classes:
        first_name = names_by_spelling.setdefault(normalize_spelling(name), name)
        if first_name != name:
            raise UserError(f"label={name!r} is another spelling of {first_name!r}. Use that one.")
        if is_label_list(name, all_names):
            raise UserError(
                f"label={name!r} lists several classes. A data set with `task: multilabel` takes several, "
                "separated by semicolons; any other takes one."
            )
    return added_classes


def normalize_spelling(name: str) -> str:
    if re.fullmatch(r"[+-]?\d+(\.0*)?", name):
        return str(int(name.partition(".")[0]))
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.casefold())


def match_class_names(classes: list[str], names: Collection[str]) -> list[str]:
    """Return `classes`, with each that `names` lacks replaced by its other spelling there, if that is unambiguous."""
    spellings = defaultdict(list)
    for name in set(names) - set(classes):
        spellings[normalize_spelling(name)].append(name)
    unmatched = set(classes) - set(names)
    class_counts = Counter(map(normalize_spelling, unmatched))
    replacements = {}
    for name in unmatched:
        key = normalize_spelling(name)
        if len(spellings[key]) == class_counts[key] == 1:
            replacements[name] = spellings[key][0]
    return [replacements.get(name, name) for name in classes]


def is_label_list(name: str, classes: Collection[str]) -> bool:
    """Spaces and commas also occur inside names, so with those delimiters every part must be a class."""
    for delimiter, quantifier in ((r"[;|]", any), (r"[,/+]", all), (r"\s+", all)):
        parts = [part.strip() for part in re.split(delimiter, name) if part.strip()]
        if len(parts) > 1 and quantifier(part in classes for part in parts):
            return True
    return False


def format_class_counts(image_counts: dict[str, int]) -> str:
    """Format the classes, in order, with their counts of labelled images, as one line."""
    has_labels = any(image_counts.values())
    items = [f"{name} ({count:,})" if has_labels else name for name, count in image_counts.items()]
    if len(items) > MAX_LISTED_CLASSES:
        remainder = f"and {len(items) - MAX_LISTED_CLASSES:,} more"
        if has_labels:
            remainder += f", with {min(image_counts.values()):,} to {max(image_counts.values()):,} images each"
        items[MAX_LISTED_CLASSES:] = [remainder]
    return f"{len(image_counts):,} {'class' if len(image_counts) == 1 else 'classes'}: {', '.join(items)}"
