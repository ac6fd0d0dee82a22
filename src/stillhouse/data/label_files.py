"""Read a label file: each row's label, group and subset, and the image file that its path refers to.

A path may omit directories or the extension, or come from another machine.
"""

import re
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby, pairwise, takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from stillhouse.config import ImagesConfig
from stillhouse.csv_escaping import unescape_text
from stillhouse.data.class_names import MULTILABEL_REMEDY
from stillhouse.data.image_listing import LabelForm, LabelRow
from stillhouse.data.label_columns import parse_boolean, parse_labels
from stillhouse.data.label_sets import join_label, split_label
from stillhouse.data.prepared import NEGATIVES, SUBSETS
from stillhouse.data.table_parsing import TABLE_EXTENSIONS, Table, create_column_error, find_columns, read_table
from stillhouse.errors import UserError, format_error_list
from stillhouse.inference.image_files import (
    UNLABELED_NAMES,
    is_image,
    list_children,
    normalize_name,
    parse_subset_name,
    walk_images,
)

NO_SPLIT_COLUMN = "none"
CONVENTIONAL_LABEL_FILE_STEMS = ("metadata", "_classes", "labels")
# The columns and subsets of the prepare stage's files.csv.
INVENTORY_COLUMNS = ["path", "subset", "label"]
INVENTORY_SUBSETS = {*SUBSETS, NEGATIVES, "left_out"}
MAX_ACCIDENTAL_REPEAT_FRACTION = 0.02  # with more repeated images, a file has a row for each label
LABEL_STUDIO_URL = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/?\?d=|(?=upload/))(.*)")
LABEL_STUDIO_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")


class FileMatch(NamedTuple):
    name: str  # of the file, relative to the image directory
    base_directory: str  # the leading directories of `name` that the label file omits


def find_label_file(directory: Path) -> Path | None:
    """Return the label file beside the images of a flat directory, as Hugging Face and Roboflow export it."""
    names = list_file_names(directory)
    return select_label_file(directory, names) if any(map(is_image, names)) else None


def list_file_names(directory: Path) -> list[str]:
    return [name for name, is_directory in list_children(directory) if not is_directory]


def select_label_file(directory: Path, names: list[str]) -> Path | None:
    """Return the only table among the files `names`, or the only one with a conventional name."""
    table_names = [name for name in names if name.lower().endswith(TABLE_EXTENSIONS)]
    conventional = [name for name in table_names if name.lower().rpartition(".")[0] in CONVENTIONAL_LABEL_FILE_STEMS]
    candidates = conventional or table_names
    return directory / candidates[0] if len(candidates) == 1 else None


def read_label_file(
    path: Path, image_directory: Path, settings: ImagesConfig, is_multilabel: bool
) -> tuple[list[LabelRow], LabelForm]:
    """Return the distinct rows of the file at `path`, sorted as a traversal of `image_directory` would list them."""
    parsed_rows, form, label_errors = parse_rows(path, settings, is_multilabel)
    errors = []
    rows = []
    candidate_files = locate_files([row.name for row in parsed_rows], image_directory, path)
    for row, files in zip(parsed_rows, candidate_files, strict=True):
        if len(files) == 1 or not row.label:
            rows.append(row._replace(name=files[0] if files else row.name))
        elif not row.name:
            errors.append(f"line {row.line}: has a label and no path")
        elif files:
            errors.append(f"line {row.line}: {row.name} could be {' or '.join(files)}")
        else:
            errors.append(f"line {row.line}: there is no file {row.name}")
    if errors and not rows and errors[0].endswith(f"no file {parsed_rows[0].name}"):
        raise UserError(
            f"none of the files that {path} names, such as {parsed_rows[0].name}, is in or below {image_directory}. "
            "Set `image_folder` (--image-folder) to their directory, or `path_column` (--path-column) to another "
            "column."
        )

    labeled_names = {row.name for row in rows if row.label}
    rows = [row for row in rows if row.label or row.name not in labeled_names]
    rows.sort(key=lambda row: normalize_name(row.name).split("/"))
    if is_multilabel:
        merged_rows = merge_labels(rows)
        repeat_count = len({(row.name, row.label) for row in rows}) - len({row.name for row in rows})
        if form == "text" and repeat_count > MAX_ACCIDENTAL_REPEAT_FRACTION * len(rows):
            form = "rows"
        rows = merged_rows
    for first, second in pairwise(rows):
        if first.name == second.name and (first.label, first.subset) != (second.label, second.subset):
            prefix = f"lines {first.line} and {second.line}: {first.name}"
            if first.label != second.label:
                label_errors.append(f"{prefix} has two labels, {first.label} and {second.label}")
            else:
                errors.append(f"{prefix} is in two subsets")
    if errors or label_errors:
        heading = f"{path} has invalid rows (image directory: {image_directory}):"
        remedy = f"\n{MULTILABEL_REMEDY}" if label_errors else ""
        raise UserError(format_error_list(heading, errors + label_errors) + remedy)
    return [next(duplicates) for _, duplicates in groupby(rows, lambda row: (row.name, row.group))], form


def merge_labels(sorted_rows: list[LabelRow]) -> list[LabelRow]:
    """Give each labelled row the classes of all the rows of its image."""
    merged_rows = []
    for _, group in groupby(sorted_rows, lambda row: row.name):
        rows = list(group)
        if len(rows) > 1 and rows[0].label:
            label = sys.intern(join_label(sorted({name for row in rows for name in split_label(row.label)})))
            rows = [row._replace(label=label) for row in rows]
        merged_rows += rows
    return merged_rows


def parse_rows(path: Path, settings: ImagesConfig, is_multilabel: bool) -> tuple[list[LabelRow], LabelForm, list[str]]:
    """Return the rows with unresolved file names, their form, and an error for each row that has too many labels."""
    table = read_table(path, settings.path_column, settings.label_column)
    header = table.header
    # Concatenated files repeat the header.
    table = replace(table, rows=[(line, cells) for line, cells in table.rows if cells != header.cells])
    column_count = len(header.cells)
    for line, cells in table.rows:
        if "".join(cells[column_count:]).strip():
            if not (is_multilabel and header.label_index == column_count - 1):
                raise UserError(f"{path}, line {line}: more cells than the header has columns.")
            cells[column_count - 1 :] = [join_label(cells[column_count - 1 :])]  # a list that was not quoted
    label_lists, is_separated = parse_labels(path, table, settings, is_multilabel)
    subsets = parse_subsets(path, table, settings.split_column)
    is_inventory = header.cells == INVENTORY_COLUMNS and any(cells[1] == "labeled" for _, cells in table.rows)

    rows = []
    errors = []
    for (line, cells), labels, subset in zip(table.rows, label_lists, subsets, strict=True):
        if labels is None or (is_inventory and not cells[2]):
            label = ""
        elif is_multilabel:
            label = join_label(labels)
        else:
            label = labels[0] if labels else ""
            if len(labels) > 1:
                errors.append(f"line {line}: has several labels ({', '.join(labels)})")
        name = cells[header.path_index].strip().replace("\\", "/").removeprefix("./")
        if header.cells == INVENTORY_COLUMNS:
            label = unescape_text(label)
        group = "" if header.group_index is None else normalize_name(cells[header.group_index])
        if name or labels:
            rows.append(LabelRow(name, sys.intern(label), sys.intern(group), subset, line))
    if table.is_annotations:
        return rows, "annotations", errors
    return rows, "lists" if is_separated else "text", errors


def parse_subsets(path: Path, table: Table, split_column: str | None) -> list[str]:
    """Return each row's subset, or "". An ambiguously named column, such as `set`, applies only if it names subsets."""
    if split_column == NO_SPLIT_COLUMN:
        return [""] * len(table.rows)
    header = table.header
    columns = find_columns(header, "split", split_column)
    if split_column and not columns:
        raise create_column_error(path, header.line, header.cells, f"no column is called {split_column} for", "split")

    for column in columns:
        values = [cells[column].strip() for _, cells in table.rows]
        if header.cells == INVENTORY_COLUMNS and "labeled" in values and set(values) <= INVENTORY_SUBSETS:
            return [value if value in ("val", "test") else "labeled" for value in values]
        subsets = {value: parse_subset_name(value) for value in set(values) - {""}}
        unknown_values = [value for value in subsets if not subsets[value] and value.lower() not in UNLABELED_NAMES]
        if not unknown_values:
            return [subsets.get(value) or "" for value in values]
        if split_column or any(subsets.values()) or header.cells[column].strip().lower() == "split":
            raise UserError(
                f"{path}: the column {header.cells[column]} has {', '.join(sorted(unknown_values)[:5])}, but must have "
                "only train, val and test. Correct it, or set `split_column` (--split-column) to another column, "
                f"or to {NO_SPLIT_COLUMN}."
            )
    for column, name in enumerate(header.cells):
        if name.strip() == "is_valid" and split_column is None:  # fastai's convention
            return ["val" if parse_boolean(cells[column]) else "labeled" for _, cells in table.rows]
    return [""] * len(table.rows)


def locate_files(names: list[str], image_directory: Path, label_path: Path) -> list[list[str]]:
    """Return the files that each of `names` could refer to, relative to `image_directory`."""
    is_exact = [(image_directory / name).is_file() for name in names]
    if all(is_exact):
        return [[name] for name in names]

    files_by_name = defaultdict(list)  # by base name, with and without the extension
    for file in walk_images(image_directory):
        base_name = normalize_name(file.rpartition("/")[2])
        files_by_name[base_name].append(file)
        files_by_name[base_name.rpartition(".")[0]].append(file)
    prefix_lengths = _find_prefix_lengths(names)
    row_matches = []
    for name, is_file in zip(names, is_exact, strict=True):
        if is_file:
            row_matches.append([FileMatch(name, "")])
        else:
            suffixes = _list_path_suffixes(name, prefix_lengths[_get_first_component(name)])
            row_matches.append(_match_files(suffixes, files_by_name))

    # If a name occurs in several directories, such as train/ and test/, all rows must resolve to one of them.
    if any(len(_get_base_directories(matches)) > 1 for matches in row_matches):
        base_directory = _select_base_directory(row_matches, image_directory, label_path)
        for matches in row_matches:
            matches[:] = [match for match in matches if match.base_directory == base_directory]
    return [[match.name for match in matches] for matches in row_matches]


def _get_first_component(name: str) -> str:
    return name.lstrip("/").partition("/")[0]


def _get_base_directories(matches: list[FileMatch]) -> set[str]:
    return {match.base_directory for match in matches}


def _find_prefix_lengths(names: list[str]) -> dict[str, int]:
    """For each first component, return the number of leading directories that all of its paths have in common.

    Only those may be another machine's. Dropping any other could match a missing file with one of another class.
    """
    directories = defaultdict(set)
    is_relative = {}
    for name in names:
        component = _get_first_component(name)
        directories[component].add(PurePosixPath(name.partition("?")[0]).parts[:-1])
        is_relative[component] = not re.match(r"/|\w+:/", name)

    lengths = {}
    for component, paths in directories.items():
        common_levels = list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False)))
        lengths[component] = 0 if is_relative[component] and len(directories) > 1 else len(common_levels)
    return lengths


def _list_path_suffixes(name: str, prefix_length: int) -> list[str]:
    """Return the suffixes to try, longest first. Label Studio's paths start at a directory on its own server."""
    url_match = LABEL_STUDIO_URL.fullmatch(name)
    if url_match:
        parts = unquote(url_match[1]).replace("\\", "/").split("/")
        suffixes = ["/".join(parts[start:]) for start in range(len(parts))]
        return [*suffixes, LABEL_STUDIO_UPLOAD_PREFIX.sub("", parts[-1])]
    if name.startswith(("http://", "https://")):
        name = unquote(name.partition("?")[0])
    components = PurePosixPath(name).parts
    return ["/".join(components[start:]) for start in range(prefix_length + 1)]


def _match_files(suffixes: list[str], files_by_name: dict[str, list[str]]) -> list[FileMatch]:
    """Return the files whose paths end in the first of `suffixes` that has any match."""
    for suffix in suffixes:
        *parents, base_name = normalize_name(suffix).split("/")
        matches = []
        for file in files_by_name.get(base_name, []):
            directories = normalize_name(file).split("/")[:-1]
            start = len(directories) - len(parents)
            if start >= 0 and directories[start:] == parents:
                matches.append(FileMatch(file, "/".join(directories[:start])))
        if matches:
            return matches
    return []


def _select_base_directory(row_matches: list[list[FileMatch]], image_directory: Path, label_path: Path) -> str:
    row_counts: Counter[str] = Counter()
    for matches in row_matches:
        row_counts.update(_get_base_directories(matches))
    # train.csv refers to train/ or train_images/, even if that lacks a file that test/ has.
    subset = parse_subset_name(label_path.stem)
    candidates = [name for name in row_counts if subset and parse_subset_name(name) == subset] or list(row_counts)
    max_row_count = max(row_counts[name] for name in candidates)
    best_candidates = sorted(name for name in candidates if row_counts[name] == max_row_count)
    if len(best_candidates) > 1:
        alternatives = " or ".join(str(image_directory / name) for name in best_candidates[:5])
        raise UserError(
            f"the images that {label_path} names could be those in {alternatives}. "
            "Set `image_folder` (--image-folder) to one of these directories, or include it in the paths."
        )
    return best_candidates[0]
