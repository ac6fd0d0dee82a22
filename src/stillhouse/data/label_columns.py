"""Read the class names in each row of a label file: from one column, from numbered ones, or from one-hot columns."""

import ast
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from stillhouse.config import ImagesConfig
from stillhouse.data.class_names import NEGATIVE_LABEL
from stillhouse.data.label_sets import LABEL_SEPARATOR, split_label
from stillhouse.data.table_parsing import UNLABELED_CELL, Table, create_column_error, has_known_label_column
from stillhouse.errors import UserError
from stillhouse.inference.image_files import UNLABELED_NAMES, normalize_name

type RowLabels = list[list[str] | None]  # for each row its class names, or None if it is unlabelled

NUMERIC_BOOLEANS = {"": False, "0": False, "false": False, "1": True, "true": True}
BOOLEAN_VALUES = (
    NUMERIC_BOOLEANS
    | dict.fromkeys(("yes", "y", "t", "x", "✓", "✔"), True)
    | dict.fromkeys(("no", "n", "f", "-", "-1"), False)
)
NUMBERED_COLUMN = re.compile(r"(label|class|category|tag)[ _-]?\d+", re.IGNORECASE)
LIST_PREFIXES = ("[", "{", "('", '("')
MIN_VECTOR_LENGTH = 3  # a shorter list of 0s and 1s may hold class indices


def parse_labels(path: Path, table: Table, settings: ImagesConfig, is_multilabel: bool) -> tuple[RowLabels, bool]:
    """Return the labels of each row, and whether they are separated already, so that no name holds a delimiter."""
    header = table.header
    rows = [cells for _, cells in table.rows]
    if header.label_index is None or (is_multilabel and not settings.label_column and is_one_hot(table)):
        columns = find_one_hot_columns(table, is_multilabel)
        if len(columns) >= (1 if is_multilabel else 2):
            selection = settings.classes if is_multilabel else None
            return decode_one_hot_rows(path, table, columns, selection), True
        numbered = [column for column in header.other_indices if NUMBERED_COLUMN.fullmatch(header.cells[column])]
        if not numbered:
            raise create_column_error(path, header.line, header.cells, "no column is clearly", "label")
        return [[name for column in numbered for name in parse_label_cell(cells[column])] for cells in rows], True

    label_cells = [normalize_name(cells[header.label_index]) for cells in rows]
    if is_multilabel:
        return parse_multilabel_cells(path, label_cells, settings.classes)
    reject_one_hot_label_column(path, table)
    labels_by_cell = {cell: None if cell == UNLABELED_CELL else parse_label_cell(cell) for cell in set(label_cells)}
    return [labels_by_cell[cell] for cell in label_cells], False


def parse_multilabel_cells(path: Path, cells: list[str], classes: list[str] | None) -> tuple[RowLabels, bool]:
    """An empty cell means no class, unless the file has an explicit value for that: then it is unlabelled."""
    labels_by_cell: dict[str, list[str] | None] = {}
    is_separated = False
    for cell in set(cells):
        items = parse_list(cell)
        if items is None and re.fullmatch(r"[\[{].*[\]}]", cell):  # without quotes: [cat, dog], or NumPy's [1 2]
            items = re.split(r",|(?<=\d)\s+(?=\d)", cell[1:-1])
        if items is None and "\n" in cell:  # a spreadsheet's cell with a line for each label
            items = cell.splitlines()
        is_separated |= items is not None or LABEL_SEPARATOR in cell
        items = parse_label_cell(cell) if items is None else items
        labels_by_cell[cell] = [name for item in items for name in split_label(item)]

    has_explicit_negatives = any(cell and not names for cell, names in labels_by_cell.items())
    vectors = {cell: re.split(r"[\s,|]+", cell.strip("[]() ")) for cell in labels_by_cell if cell}
    if are_multi_hot_vectors(list(vectors.values())):
        labels_by_cell = {cell: decode_vector(path, vector, classes) for cell, vector in vectors.items()}
        has_explicit_negatives = is_separated = True
    labels_by_cell |= {"": None if has_explicit_negatives else [], UNLABELED_CELL: None}
    return [labels_by_cell[cell] for cell in cells], is_separated


def parse_label_cell(cell: str) -> list[str]:
    """Parse a label, or a list of labels. pandas writes 1 as 1.0 in a column with missing values."""
    text = normalize_name(cell)
    items = parse_list(text)
    if items is not None:
        return items
    return [re.sub(r"^(-?\d+)\.0$", r"\1", text)] if text else []


def parse_list(text: str) -> list[str] | None:
    """Parse a JSON, Python or NumPy list, or Label Studio's object of `choices`. Returns None for any other text."""
    if not text.startswith(LIST_PREFIXES):
        return None
    try:
        value = ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", text))  # NumPy prints no commas
    except ValueError, SyntaxError, TypeError:
        return None
    items = value.get("choices") if isinstance(value, dict) else value
    return [normalize_name(str(item)) for item in items] if isinstance(items, list | tuple | set) else None


def are_multi_hot_vectors(vectors: list[list[str]]) -> bool:
    lengths = set(map(len, vectors))
    is_boolean = all(
        normalize_value(value) in ("0", "1", "-1", "true", "false") for vector in vectors for value in vector
    )
    return is_boolean and len(lengths) == 1 and min(lengths) >= MIN_VECTOR_LENGTH


def decode_vector(path: Path, vector: list[str], classes: list[str] | None) -> list[str]:
    if not classes or len(classes) != len(vector):
        raise UserError(
            f"{path}: the labels are multi-hot vectors, such as {' '.join(vector)}. "
            f"List the names of their {len(vector)} classes in order under `prepare.classes` (--classes)."
        )
    return [name for name, value in zip(classes, vector, strict=True) if parse_boolean(value)]


@lru_cache
def normalize_value(cell: str) -> str:
    """In lower case, with one spelling for each number: 1.0, +1 and 1E+00 become 1."""
    try:
        return f"{float(cell):g}"
    except ValueError:
        return cell.strip().lower()


def parse_boolean(cell: str) -> bool | None:
    return BOOLEAN_VALUES.get(normalize_value(cell))


def count_values(table: Table, column: int) -> Counter[str]:
    return Counter(normalize_value(cells[column]) for _, cells in table.rows)


def list_candidate_columns(table: Table) -> dict[int, str]:
    """Return the names, by index, of the columns that could hold labels."""
    header = table.header
    indices = header.other_indices + ([] if header.label_index is None else [header.label_index])
    return {column: normalize_name(header.cells[column]) for column in sorted(indices)}


def find_numeric_boolean_columns(table: Table) -> dict[int, str]:
    return {
        column: name
        for column, name in list_candidate_columns(table).items()
        if all(normalize_value(cells[column]) in NUMERIC_BOOLEANS for _, cells in table.rows)
    }


def is_one_hot(table: Table) -> bool:
    """Whether the presumed label column is a class's: the only one, or one of several whose name is like `target`."""
    assert table.header.label_index is not None
    values = count_values(table, table.header.label_index).keys()
    if not (any(values) and values <= BOOLEAN_VALUES.keys()):
        return False
    return not has_known_label_column(table.header) or len(find_numeric_boolean_columns(table)) > 2


def reject_one_hot_label_column(path: Path, table: Table) -> None:
    columns = find_numeric_boolean_columns(table)
    label_index = table.header.label_index
    if label_index not in columns or len(columns) <= 2:
        return
    if all(len(decode_one_hot(cells, columns)) == 1 for _, cells in table.rows):
        raise UserError(
            f"{path} is one-hot, with the classes {', '.join(list(columns.values())[:20])}, so the column "
            f"{columns[label_index]} would give the classes 0 and 1. Remove `label_column` (--label-column)."
        )


def find_one_hot_columns(table: Table, is_multilabel: bool) -> dict[int, str]:
    """Return the names, by index, of the columns whose values are mostly boolean, or one of whose two values is."""
    if not is_multilabel and len(columns := find_numeric_boolean_columns(table)) > 1:
        return columns  # with one label for each image, a further column of yes and no is a note

    columns = {}
    for column, name in list_candidate_columns(table).items():
        counts = count_values(table, column)
        del counts[""]
        boolean_count = sum(count for value, count in counts.items() if value in BOOLEAN_VALUES)
        if boolean_count and (2 * boolean_count >= counts.total() or len(counts) == 2):
            columns[column] = name
    return columns


def decode_one_hot_rows(path: Path, table: Table, columns: dict[int, str], selection: list[str] | None) -> RowLabels:
    """Decode `columns`, or those of them that `selection` names."""
    unlabeled_columns = {column: name for column, name in columns.items() if name.lower() in UNLABELED_NAMES}
    classes = {
        column: name
        for column, name in columns.items()
        if column not in unlabeled_columns and (not selection or name in selection or name == NEGATIVE_LABEL)
    }
    values = {value for column in classes for value in count_values(table, column)}
    invalid_values = values - BOOLEAN_VALUES.keys()
    if "0" in values:  # beside 0, -1 means "uncertain" in some data sets and "absent" in others
        invalid_values |= values & {"-1"}
    has_explicit_negatives = any(value and not parse_boolean(value) for value in values)

    labels: RowLabels = []
    for line, cells in table.rows:
        for column, name in classes.items() if invalid_values else ():
            if normalize_value(cells[column]) in invalid_values:
                raise UserError(
                    f"{path}, line {line}: the one-hot column {name} has the value {cells[column].strip()!r}. Use 1 "
                    "and 0, 1 and -1, true and false, yes and no, or x and an empty cell. If the column is not a "
                    "class, remove it, or list the classes under `prepare.classes` (--classes)."
                )
        is_blank = has_explicit_negatives and not any(cells[column].strip() for column in columns)
        labels.append(None if is_blank or decode_one_hot(cells, unlabeled_columns) else decode_one_hot(cells, classes))
    return labels


def decode_one_hot(cells: list[str], classes_by_column: dict[int, str]) -> list[str]:
    return [name for column, name in classes_by_column.items() if parse_boolean(cells[column])]
