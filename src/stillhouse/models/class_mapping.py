"""Map a data set's class names to the indices of a teacher's outputs."""

import difflib
from collections import Counter
from collections.abc import Sequence

from stillhouse.errors import UserError, format_error_list
from stillhouse.inference.image_files import normalize_name


def match_class_names(output_names: Sequence[str], class_names: Sequence[str]) -> list[int]:
    """Return the index in `output_names` of each of `class_names`.

    A class matches a whole name, or else one of its comma-separated synonyms, as in `tabby, tabby cat`.
    """
    indices_by_name = {name: [index] for index, name in enumerate(output_names)}
    indices_by_synonym = index_synonyms(output_names)
    indices: list[int] = []
    errors = []
    for name in class_names:
        synonym = normalize_class_name(name)
        matches = indices_by_name.get(name) or indices_by_synonym.get(synonym, [])
        if not matches:
            suggestions = difflib.get_close_matches(synonym, indices_by_synonym)
            hint = f"; the nearest are {', '.join(suggestions)}" if suggestions else ""
            errors.append(f"{name} is not among them{hint}")
        elif len(matches) > 1:
            errors.append(f"{name} could be {' or '.join(repr(output_names[index]) for index in matches)}")
        elif matches[0] in indices:
            errors.append(f"{name} is {output_names[matches[0]]!r}, which another class already matches")
        indices += matches[:1]
    if errors:
        heading = f"the teacher has {len(output_names):,} classes, such as {'; '.join(output_names[:5])}:"
        raise UserError(format_error_list(heading, errors))
    return indices


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Append its index to each repeated name: ImageNet has two classes called `crane`."""
    names = [normalize_name(str(name)) for name in names]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def index_synonyms(output_names: Sequence[str]) -> dict[str, list[int]]:
    indices_by_synonym: dict[str, list[int]] = {}
    for index, name in enumerate(output_names):
        synonyms = [name, *name.removesuffix(f" ({index})").split(",")]
        for synonym in set(map(normalize_class_name, synonyms)):
            indices_by_synonym.setdefault(synonym, []).append(index)
    return indices_by_synonym


def normalize_class_name(name: str) -> str:
    return name.replace("_", " ").strip().casefold()
