"""Split the labels of a multi-label data set into class names, with one delimiter for all of its subsets.

Spaces and commas also occur inside class names, so the delimiter is inferred from all the distinct labels together.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from stillhouse.config import ImagesConfig
from stillhouse.data.class_names import CLASS_LIST_REMEDY, normalize_spelling
from stillhouse.data.image_listing import ImageFiles, LabelForm
from stillhouse.data.label_sets import LABEL_SEPARATOR, join_label, split_label
from stillhouse.errors import UserError

SPACE = "space"
NO_DELIMITER = "none"
DELIMITER_OPTION = "`prepare.label_delimiter` (--label-delimiter)"
NO_CLASS_NAMES = {"none", "_none", "no class"}  # as `normalize_spelling` returns them
SEPARATED_FORMS = ("lists", "annotations")


def separate_labels(subset_files: dict[str, ImageFiles], settings: ImagesConfig) -> dict[str, ImageFiles]:
    """Return `subset_files` with each label in its canonical form: sorted class names, joined by `join_label`."""
    classes = set(settings.classes or ())
    for name in classes:
        if LABEL_SEPARATOR in name:
            raise UserError(f"`prepare.classes` (--classes): {name!r} has a {LABEL_SEPARATOR}, which separates labels.")

    def collect_names(*forms: str) -> set[str]:
        labels = {label for files in subset_files.values() if files.label_form in forms for label in files.labels}
        return {name for label in labels for name in split_label(label)}

    known_names = classes | collect_names(*SEPARATED_FORMS)
    single_names = collect_names("directories", "rows")
    delimiter = settings.label_delimiter or infer_delimiter(collect_names("text"), known_names | single_names)
    if not settings.label_delimiter:
        known_names |= single_names
    pattern = compile_name_pattern(delimiter, known_names)

    spellings = set(map(normalize_spelling, classes))

    def separate_label(label: str, form: LabelForm) -> str:
        names = {name.strip() for text in split_label(label) for name in pattern.findall(text)} - {""}
        names = {name for name in names if name in classes or normalize_spelling(name) not in NO_CLASS_NAMES}
        if classes and form == "annotations":  # another spelling of a class is kept, to be reported
            names = {name for name in names if normalize_spelling(name) in spellings}
        return sys.intern(join_label(sorted(names))) if label else ""

    separated = {}
    for subset, files in subset_files.items():
        labels = {label: separate_label(label, files.label_form) for label in set(files.labels)}
        separated[subset] = replace(files, labels=[labels[label] for label in files.labels], label_delimiter=delimiter)
    if settings.label_delimiter != NO_DELIMITER:
        reject_unsplit_names(separated, classes)
    return separated


def compile_name_pattern(delimiter: str, known_names: Collection[str]) -> re.Pattern[str]:
    """A pattern whose matches are the names in a text. Those of `known_names` may contain `delimiter`."""
    if delimiter == NO_DELIMITER:
        return re.compile(".+", re.DOTALL)
    character = r"\s" if delimiter == SPACE else re.escape(delimiter)
    phrases = sorted((name for name in known_names if re.search(character, name)), key=len, reverse=True)
    alternatives = [rf"\s*{re.escape(phrase)}(?=\s*(?:{character}|$))" for phrase in phrases]
    return re.compile("|".join([*alternatives, f"[^{character}]+"]))


def split_text(text: str, delimiter: str) -> list[str]:
    return [part.strip() for part in text.split(None if delimiter == SPACE else delimiter) if part.strip()]


def infer_delimiter(texts: set[str], known_names: set[str]) -> str:
    """Return the delimiter of the distinct cells `texts`, or NO_DELIMITER. Raises UserError if it is ambiguous."""
    unknown_texts = sorted(texts - known_names)
    if any("|" in text for text in unknown_texts):
        return "|"
    for delimiter in (",", SPACE):
        pattern = compile_name_pattern(delimiter, known_names)
        parts_by_text = {text: [part.strip() for part in pattern.findall(text)] for text in unknown_texts}
        compounds = {text: parts for text, parts in parts_by_text.items() if parts != [text]}
        if not compounds:
            continue
        single_names = known_names | (texts - compounds.keys())
        is_single = [part in single_names for parts in compounds.values() for part in parts if part]
        is_combinatorial = are_combinations(texts, delimiter)
        if delimiter == ",":
            if any(is_single) or is_combinatorial:
                return delimiter
        elif all(is_single) or (is_combinatorial and not has_inseparable_words(texts)):
            return delimiter
        elif not (any(is_single) or is_combinatorial):
            return NO_DELIMITER
        raise UserError(
            f"the label {max(compounds, key=len)!r} could be one class or several. Set {DELIMITER_OPTION} to "
            f"{delimiter!r} or to {NO_DELIMITER}, or list the classes under `prepare.classes` (--classes)."
        )
    return NO_DELIMITER


def are_combinations(texts: Collection[str], delimiter: str) -> bool:
    """Whether splitting the distinct `texts` leaves fewer names than there are texts."""
    return len({part for text in texts for part in split_text(text, delimiter)}) < len(texts)


def has_inseparable_words(texts: Collection[str]) -> bool:
    """Whether a word has the same neighbour in each of several `texts` that it is in, as in `traffic light`."""
    successors = defaultdict(list)
    predecessors = defaultdict(list)
    for text in texts:
        for first, second in pairwise(["", *text.split(), ""]):
            successors[first].append(second)
            predecessors[second].append(first)
    return any(
        word and words[0] and len(words) > 1 and set(words) == {words[0]} and set(predecessors[words[0]]) == {word}
        for word, words in successors.items()
    )


def reject_unsplit_names(subset_files: dict[str, ImageFiles], classes: set[str]) -> None:
    """Reject a name, other than `classes`, that consists of other names: its delimiter is not the one in use."""
    names_by_subset = {
        subset: {name for label in set(files.labels) for name in split_label(label)}
        for subset, files in subset_files.items()
    }
    all_names = classes.union(*names_by_subset.values())
    has_separated_names = any(files.label_form in SEPARATED_FORMS for files in subset_files.values())
    for subset, files in subset_files.items():
        is_separated = has_separated_names or files.label_delimiter != NO_DELIMITER
        for name in sorted(names_by_subset[subset] - classes):
            for delimiter in ",|" if is_separated else (*",|/+", SPACE):
                parts = split_text(name, delimiter)
                if len(parts) > 1 and all_names.issuperset(parts):
                    remedy = "Use one delimiter" if is_separated else f"Set {DELIMITER_OPTION} to {delimiter!r}"
                    raise UserError(f"the label {name!r} seems to list several classes. {remedy}. {CLASS_LIST_REMEDY}")
