"""Parse CSV, text, JSON and workbook files into rows of strings, and identify their columns."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stillhouse.data.annotation_formats import is_coco, parse_coco, read_cvat
from stillhouse.errors import UserError, get_first_line
from stillhouse.inference.image_files import is_image

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
ARCHIVE_EXTENSIONS = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
TABLE_EXTENSIONS = (".csv", ".tsv", *WORKBOOK_EXTENSIONS, *JSON_EXTENSIONS)
DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 100
UNLABELED_CELL = "_unlabeled"  # unlike an empty cell, it never means "no class"
# Normalised column names by role, in tiers. A tier applies only if no earlier tier matches.
KNOWN_COLUMN_NAMES = {
    "path": [
        "path file filename filepath fname image imagepath imagename imagefile imagefilename img imgpath imgname",
        "imageid imgid fileid idcode imageurl photo picture pth",
        "id name",
    ],
    "label": [
        "label class category choice classname labelname",
        "labels classes choices target species breed diagnosis",
        "classid labelid categoryid",
    ],
    "group": ["group"],
    "split": ["split subset partition datasplit datasetsplit trainvaltest traintest", "set usage phase stage mode"],
}
NON_INFERRED_COLUMN_NAMES = {"", "id", "index", "split", "subset", "set", "fold", "partition", "usage", "isvalid"}


@dataclass(frozen=True)
class TableHeader:
    line: int  # one-based; 0 if the file has no header
    delimiter: str
    cells: list[str]
    path_index: int
    label_index: int | None  # None if no single column holds the label, as in a one-hot table
    group_index: int | None
    other_indices: list[int]  # the remaining columns that could hold labels


@dataclass(frozen=True)
class Table:
    header: TableHeader
    rows: list[tuple[int, list[str]]]  # each with its line, row or record number
    is_annotations: bool = False  # whether it was converted from object annotations


def read_table(path: Path, path_column: str | None, label_column: str | None) -> Table:
    """Read the file at `path`, by its extension. A column name that is None is inferred from the header."""
    extension = path.suffix.lower()
    if extension in ARCHIVE_EXTENSIONS:
        raise UserError(f"{path} is an archive. Unpack it, and give the directory or the label file in it.")
    if is_image(path.name):
        raise UserError(f"{path} is an image. Give a directory with one directory for each class, or a label file.")
    if extension == ".xml":
        return create_annotation_table(path, read_cvat(path))
    if extension in WORKBOOK_EXTENSIONS:
        return create_table(path, read_workbook(path), path_column, label_column)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8", or as xlsx.')
    if extension in JSON_EXTENSIONS:
        document = parse_json(path, text)
        if is_coco(document):
            return create_annotation_table(path, parse_coco(path, document))
        return create_table(path, read_records(path, document), path_column, label_column, first_row_number=0)

    lines = re.findall(r".*\n|.+", text)
    rows = split_on_spaces(lines)
    if rows:
        return create_table(path, rows, path_column, label_column)
    header = find_header(path, split_on_delimiters(path, lines), path_column, label_column)
    return Table(header, list(read_rows(path, lines, header)))


def create_table(
    path: Path, rows: list[list[str]], path_column: str | None, label_column: str | None, first_row_number: int = 1
) -> Table:
    candidates = ((line_number, ",", cells) for line_number, cells in enumerate(rows[:MAX_TITLE_LINES], 1))
    header = find_header(path, candidates, path_column, label_column)
    body = enumerate(rows[header.line :], header.line + first_row_number)
    padding = [""] * len(header.cells)
    padded_rows = [
        (line_number, cells + padding[len(cells) :]) for line_number, cells in body if "".join(cells).strip()
    ]
    return Table(header, padded_rows)


def create_annotation_table(path: Path, images: list[tuple[str, list[str]]]) -> Table:
    """`images` has each one's file name and class names. A file with no annotation at all withholds its labels."""
    has_labels = any(names for _, names in images)
    rows = [[name, format_cell(sorted(set(names))) if has_labels else UNLABELED_CELL] for name, names in images]
    table = create_table(path, [["path", "label"], *rows], None, None, first_row_number=0)
    return replace(table, is_annotations=True)


def split_on_spaces(lines: list[str]) -> list[list[str]]:
    """Parse Caffe and ImageNet lists of `<path> <class>`. Returns no rows for any other text."""
    rows = []
    for line in lines:
        match = re.fullmatch(r"([^,;\t|]+?\.\w+)(?: +([^,;\t|]+))?", line.strip())
        if line.strip() and not (match and is_image(match[1])):
            return []
        rows.append(list(match.groups("")) if match else [])
    return rows if any(row and row[1] for row in rows) else []


def split_on_delimiters(path: Path, lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Yield (line number, delimiter, cells) for each of the first lines and each of DELIMITERS."""
    for line_number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        for delimiter in DELIMITERS:
            try:
                yield line_number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise UserError(f"{path}, line {line_number}: {error}") from None


def read_rows(
    path: Path, lines: list[str], header: TableHeader, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield (first line number, cells) for each non-blank CSV record below `header`. A record may span lines."""
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True, strict=strict)
    consumed_count = header.line
    try:
        for cells in reader:
            end = header.line + reader.line_num
            if end > consumed_count + 1 and _spans_several_rows(lines[consumed_count:end], cells, header):
                raise csv.Error
            if "".join(cells).strip():
                yield consumed_count + 1, cells + [""] * (len(header.cells) - len(cells))
            consumed_count = end
    except csv.Error:
        raise UserError(
            f'{path}, line {consumed_count + 1}: a quote (") is not closed, or is misplaced. Close or remove it.'
        ) from None


def _spans_several_rows(lines: list[str], record: list[str], header: TableHeader) -> bool:
    """Whether a multi-line record is in fact several rows, joined by two unbalanced quotes."""
    if not "".join(lines[1:]).strip():
        return False
    has_extensions = any(is_image(cell.strip()) for cell in record)
    for line in lines[1:]:
        cells = [cell.strip().strip('"') for cell in line.split(header.delimiter)]
        if len(cells) > max(header.path_index, header.label_index or 0):
            name = cells[header.path_index]
            if is_image(name) or (not has_extensions and " " not in name):
                return True
    return "".join(lines).count('"') % 2 == 1


def read_workbook(path: Path) -> list[list[str]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in workbook.sheet_names
            }
    except CalamineError as error:
        raise UserError(f"{path} cannot be read as a workbook: {get_first_line(error)}") from None
    tables = {}
    sheets_with_images = []
    for name, rows in sheets.items():
        if rows:
            tables[name] = [list(map(format_cell, row)) for row in rows]
            if any(is_image(cell) for row in tables[name] for cell in row):
                sheets_with_images.append(name)
    names = sheets_with_images or list(tables)
    if len(names) > 1:
        raise UserError(f"{path} has labels in several sheets ({', '.join(names)}). Save one sheet to each file.")
    return tables[names[0]] if names else []


def parse_json(path: Path, text: str) -> Any:
    """Parse one JSON document, or JSON Lines into a list."""
    try:
        is_document = path.suffix.lower() == ".json" and not re.match(r"\s*\{.*\}\s*\n\s*\{", text)
        return json.loads(text) if is_document else [json.loads(line) for line in text.split("\n") if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def read_records(path: Path, records: Any) -> list[list[str]]:
    """Convert a list of objects, Label Studio tasks or a path-to-label mapping into a header and rows."""
    if isinstance(records, dict) and all(map(is_image, records)):
        records = [{"path": name, "label": label} for name, label in records.items()]
    if not (isinstance(records, list) and all(isinstance(record, dict) for record in records)):
        raise UserError(
            f"{path} must hold a list of objects with a path and a label, map paths to labels, or be COCO JSON, "
            "with `images`, `categories` and `annotations`."
        )
    records = [flatten_task(record) if isinstance(record.get("data"), dict) else record for record in records]
    columns = list(dict.fromkeys(key for record in records for key in record))
    rows = [columns]
    for record in records:
        rows.append([format_cell(record.get(column)) for column in columns])
    return rows


def flatten_task(task: dict[str, Any]) -> dict[str, Any]:
    """Return a Label Studio task's data, with the classes of its last annotation that was not cancelled."""
    annotations = [annotation for annotation in task.get("annotations", []) if not annotation.get("was_cancelled")]
    if not annotations:
        return task["data"] | {"label": UNLABELED_CELL}
    values = [result.get("value", {}) for result in annotations[-1].get("result", [])]
    choices = [name for value in values for name in value.get("choices", [])]
    # The classes of regions are under keys such as `rectanglelabels`.
    region_classes = [name for value in values for key in value if key.endswith("labels") for name in value[key]]
    return task["data"] | {"label": list(dict.fromkeys(choices or region_classes))}


def format_cell(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def find_header(
    path: Path, candidates: Iterable[tuple[int, str, list[str]]], path_column: str | None, label_column: str | None
) -> TableHeader:
    """Select the first candidate above the data that best matches the path and label columns.

    Args:
        path: The file, for error messages.
        candidates: (line number, delimiter, cells) for each possible header.
        path_column: The name of the path column, or None to infer it.
        label_column: The name of the label column, or None to infer it.
    """
    configured_names = {"path": path_column, "label": label_column}
    header_rows: list[tuple[int, str, list[str]]] = []
    for line, delimiter, cells in [row for row in candidates if len(row[2]) > 1]:
        if any(is_image(cell.strip()) for cell in cells):  # the first line of data
            header_rows = [row for row in header_rows if row[0] < line]
            if not header_rows:
                return _create_implicit_header(path, delimiter, cells)
            break
        header_rows.append((line, delimiter, cells))
    if not header_rows:
        raise UserError(f"{path} needs a header row with the columns `path` and `label`.")

    def count_matched_roles(row: tuple[int, str, list[str]]) -> int:
        return len([role for role, name in configured_names.items() if _match_columns(row[2], role, name)])

    line, delimiter, cells = max(header_rows, key=count_matched_roles)
    if any("\n" in cell for cell in cells):
        raise UserError(f"{path}, line {line}: a quote in the header is not closed.")
    return _parse_header(path, line, delimiter, cells, configured_names)


def _parse_header(
    path: Path, line: int, delimiter: str, cells: list[str], configured_names: dict[str, str | None]
) -> TableHeader:
    columns = {role: _match_columns(cells, role, name) for role, name in configured_names.items()}
    group_indices = [column for column in _match_columns(cells, "group", None) if column not in columns["label"]]
    assigned_indices = {*columns["path"], *columns["label"], *group_indices}
    other_indices = [
        column
        for column, cell in enumerate(cells)
        if column not in assigned_indices and _normalize_column_name(cell) not in NON_INFERRED_COLUMN_NAMES
    ]
    for role, name in configured_names.items():
        if not columns[role] and not name and len(other_indices) == 1:  # such as `id,variety`
            columns[role] = other_indices
            other_indices = []

    for role, matches in columns.items():
        name = configured_names[role]
        may_be_one_hot = role == "label" and not matches and not name
        if (len(matches) != 1 and not may_be_one_hot) or columns["path"] == columns["label"]:
            cause = "more than one column could be" if len(matches) > 1 else "no column is clearly"
            if name and not matches:
                cause = f"no column is called {name} for"
            raise create_column_error(path, line, cells, cause, role)
    label_index = next(iter(columns["label"]), None)
    group_index = next(iter(group_indices), None)
    return TableHeader(line, delimiter, cells, columns["path"][0], label_index, group_index, other_indices)


def _create_implicit_header(path: Path, delimiter: str, first_row: list[str]) -> TableHeader:
    if len(first_row) != 2:
        raise UserError(
            f"{path} has {len(first_row)} columns and no header row. Add one that names `path` and `label`."
        )
    cells = ["path", "label"] if is_image(first_row[0].strip()) else ["label", "path"]
    return TableHeader(0, delimiter, cells, cells.index("path"), cells.index("label"), None, [])


def create_column_error(path: Path, line: int, cells: list[str], cause: str, role: str) -> UserError:
    """Build the error for a column that cannot be identified. `cause` is a clause that "the <role>" completes."""
    return UserError(
        f"{path}, line {line}: {cause} the {role}. Set `{role}_column` (--{role}-column) to a name in "
        f"the header row: {', '.join(cells[:20])}."
    )


def find_columns(header: TableHeader, role: str, name: str | None = None) -> list[int]:
    """Return the columns called `name`, or else those with a known name for `role`, except the path and label."""
    return [
        column
        for column in _match_columns(header.cells, role, name)
        if column not in (header.path_index, header.label_index)
    ]


def has_known_label_column(header: TableHeader) -> bool:
    """Whether the label column was identified by its name, and not as the only other column."""
    return header.label_index in _match_columns(header.cells, "label", None)


def _match_columns(cells: list[str], role: str, configured_name: str | None) -> list[int]:
    if configured_name in cells:
        return [column for column, cell in enumerate(cells) if cell == configured_name]
    tiers = [_normalize_column_name(configured_name)] if configured_name else KNOWN_COLUMN_NAMES[role]
    for tier in tiers:
        matches = [column for column, cell in enumerate(cells) if _normalize_column_name(cell) in tier.split()]
        if matches:
            return matches
    return []


def _normalize_column_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
