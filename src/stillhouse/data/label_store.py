"""Store added labels by image content, in a CSV sheet with a journal that protects it from data loss.

`stillhouse label` writes the sheet, a user may edit it in a spreadsheet, and git tracks it, so a clone has it. Every
label also goes to an append-only journal inside .git, which no checkout, reset, stash or clean modifies. Labels that
the sheet loses are restored from the journal.
"""

import csv
import io
import json
import logging
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from filelock import BaseFileLock, FileLock

from stillhouse.config import ImagesConfig
from stillhouse.csv_escaping import escape_path, escape_text, unescape_text
from stillhouse.data.label_sets import split_label
from stillhouse.data.table_parsing import create_column_error, find_header, read_rows, split_on_delimiters
from stillhouse.errors import UserError
from stillhouse.files import hash_file, hash_value, write_atomic
from stillhouse.git import add_to_index, run_git
from stillhouse.inference.image_files import normalize_name
from stillhouse.inference.image_io import hash_pixels, read_image
from stillhouse.inference.resizing import FULL_BIT_DEPTH
from stillhouse.layout import ProjectLayout
from stillhouse.logs import log_messages

logger = logging.getLogger(__name__)

METADATA_COLUMNS = ("content", "revision", "reviewed")
EMPTY_SHEET = ",".join(["path", "label", *METADATA_COLUMNS]) + "\n"
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not decode a file as UTF-8
LOCK_TIMEOUT_SECONDS = 60

FileSignature = tuple[int, ...]


@dataclass(frozen=True)
class AddedLabel:
    """One row of the sheet. The field names are also the keys of the journal's JSON records."""

    path: str  # of the image at the time of labelling
    label: str  # as `split_label` reads it; empty for an image that was skipped, or whose label was withdrawn
    content: str = ""  # sha256:<file's hash>:<pixels' hash>; empty in a manually entered row
    revision: int = 0  # incremented on each change, to distinguish an edit from a stale copy of the sheet
    reviewed: bool = False  # skipped, or answered under --suspects

    @property
    def file_hash(self) -> str:
        return self.content.split(":")[1]

    @property
    def pixel_hash(self) -> str:
        return self.content.split(":")[2]


@dataclass(frozen=True)
class LabelEdit:
    """A request to label the image at `path`."""

    path: str
    label: str  # if empty, the image is skipped and keeps any label that it has, unless `can_withdraw` is set
    seen_revision: int = 0  # that the caller last read; a different label saved since then is an error
    reviewed: bool = False
    can_withdraw: bool = False


def read_added_labels(layout: ProjectLayout, settings: ImagesConfig, is_multilabel: bool = False) -> list[AddedLabel]:
    """Return the entries of `settings.added_labels` that have a label, which excludes skipped images."""
    if not settings.added_labels:
        return []
    store = LabelStore(layout, settings)
    if is_multilabel:
        store.open_sheet().check_label_overflow()
    entries = [entry for entry in store.read_labels() if entry.label]
    first_by_pixels: dict[str, AddedLabel] = {}
    for entry in entries:
        first = first_by_pixels.setdefault(entry.pixel_hash, entry) if entry.content else entry
        if not is_same_label(first.label, entry.label):
            raise UserError(
                f"{settings.added_labels}: {first.path} and {entry.path} have the same pixels and two labels, "
                f"{first.label} and {entry.label}. Correct one, or clear its cell."
            )
    return entries


def is_same_label(label: str, other_label: str) -> bool:
    """The order of a label's classes is irrelevant. A label without classes differs from an empty cell."""
    return bool(label) == bool(other_label) and set(split_label(label)) == set(split_label(other_label))


def is_superseded(entry: AddedLabel, records: list[AddedLabel]) -> bool:
    """Whether a row repeats an earlier one of its image's journal `records`, as opposed to being a new edit."""
    if entry.revision >= records[-1].revision:
        return False
    if not entry.revision:  # entered manually
        return any(record.label == entry.label for record in records)
    return all(record.label == entry.label for record in records if record.revision == entry.revision)


def apply_edit(sheet: LabelSheet, edit: LabelEdit, entry: AddedLabel) -> tuple[AddedLabel, AddedLabel]:
    """Change `sheet` in memory, and return the image's previous entry and its new one.

    `entry` identifies the image of `edit`, and has the highest revision in its journal.
    """
    rows = {index: row for index, row in enumerate(sheet.entries) if row.content}
    own_rows = {index: row for index, row in rows.items() if row.file_hash == entry.file_hash}
    previous = next(iter(own_rows.values()), AddedLabel(edit.path, ""))
    is_skip = not edit.label and not edit.can_withdraw
    is_replacement = previous.label and not is_skip and not is_same_label(previous.label, edit.label)
    if is_replacement and previous.revision != edit.seen_revision:
        raise UserError(
            f"{edit.path} was labelled {previous.label} elsewhere after it was loaded. Answer again to replace that."
        )

    label = previous.label if is_skip else edit.label
    entry = replace(entry, label=label, revision=max(previous.revision, entry.revision) + 1)
    for index in own_rows or [len(sheet.entries)]:
        sheet.set_entry(index, entry)
    for index, row in rows.items():  # the same image before an edit of its metadata
        if not is_skip and index not in own_rows and row.pixel_hash == entry.pixel_hash:
            previous = previous if previous.label else row
            sheet.set_entry(index, replace(row, label=label, revision=row.revision + 1))
    return previous, entry


class LabelStore:
    """The sheet that `settings.added_labels` names, together with its journal."""

    def __init__(self, layout: ProjectLayout, settings: ImagesConfig) -> None:
        assert settings.added_labels
        self.layout = layout
        self.settings = settings
        self.path = layout.resolve_path(settings.added_labels)
        self.snapshot: tuple[FileSignature, list[AddedLabel]] | None = None  # of the sheet, for `get_current_labels`

    @cached_property
    def journal_path(self) -> Path:
        home = self.layout.home
        git_directory = run_git(home, "rev-parse", "--git-common-dir")
        prefix = run_git(home, "rev-parse", "--show-prefix")
        directory = home / git_directory / "stillhouse" if git_directory else self.layout.cache_directory
        return directory / f"labels-{hash_value([prefix, self.settings.added_labels])}.jsonl"

    def read_labels(self) -> list[AddedLabel]:
        """Return one entry for each image. A manually entered row whose file is missing has no `content`."""
        _, entries = self.index_entries(self.open_sheet(), [])
        return list(entries.values())

    def get_current_labels(self) -> list[AddedLabel]:
        """`synchronize` and `read_labels`, unless the sheet is as this store last read or saved it."""
        if not self.snapshot or self.snapshot[0] != self.read_signature():
            log_messages(logger, self.synchronize())
            self.snapshot = (self.read_signature(), self.read_labels())
        return self.snapshot[1]

    def read_signature(self) -> FileSignature:
        if not self.path.exists():
            return ()
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def synchronize(self) -> list[str]:
        """Identify the images of new rows, journal the user's edits, and restore lost labels. Returns messages."""
        with self.create_lock():
            messages = self.merge_journal(self.open_sheet(), self.read_journal())
        if self.path.exists() and self.path.resolve().is_relative_to(self.layout.home):
            add_to_index(self.path)
        return messages

    def save_labels(self, edits: list[LabelEdit]) -> list[tuple[AddedLabel, AddedLabel]]:
        """Apply all of `edits`, or none. Returns each image's previous entry and its new one."""
        entries = [self.identify_image(AddedLabel(edit.path, edit.label, reviewed=edit.reviewed)) for edit in edits]
        with self.create_lock():
            sheet = self.open_sheet()
            history = self.read_journal()
            log_messages(logger, self.merge_journal(sheet, history))
            # At a past commit the journal is ahead of the sheet.
            journal_revisions: dict[str, int] = defaultdict(int)
            for record in history:
                journal_revisions[record.file_hash] = max(journal_revisions[record.file_hash], record.revision)

            original_entries = list(sheet.entries)
            changes = [
                apply_edit(sheet, edit, replace(entry, revision=journal_revisions[entry.file_hash]))
                for edit, entry in zip(edits, entries, strict=True)
            ]
            self.append_to_journal([new for old, new in zip_longest(original_entries, sheet.entries) if new != old])
            sheet.save()
            self.snapshot = (self.read_signature(), sheet.entries)
        return changes

    def create_lock(self) -> BaseFileLock:
        return FileLock(self.journal_path.with_suffix(".lock"), LOCK_TIMEOUT_SECONDS)

    def open_sheet(self) -> LabelSheet:
        # A project may neither set `added_labels` nor have the file, as in release 0.3 and earlier.
        if not self.path.exists() and ("added_labels" in self.settings.model_fields_set or self.journal_path.exists()):
            raise UserError(
                f"`prepare.added_labels`: {self.path} is missing. Restore it with `git checkout`, or create it empty, "
                "to restore the labels saved in this clone. To disable it, set the key to null."
            )
        return LabelSheet(self.path)

    def identify_image(self, entry: AddedLabel) -> AddedLabel:
        file = self.layout.resolve_path(entry.path)
        image = read_image(file, self.settings.shape, self.settings.bit_depth or FULL_BIT_DEPTH)
        return replace(entry, content=f"sha256:{hash_file(file)}:{hash_pixels(image)}")

    def index_entries(
        self, sheet: LabelSheet, history: list[AddedLabel]
    ) -> tuple[dict[str, list[int]], dict[str, AddedLabel]]:
        """Return each image's row indices and its entry, both keyed by file hash, or by path if there is no file."""
        # A manually entered row that returns with a stale sheet means the image that it meant then, wherever that is.
        identified = {entry.content for entry in sheet.entries}
        journal_contents = {
            (record.path, record.label): record.content for record in history if record.content not in identified
        }
        indices: dict[str, list[int]] = {}
        entries: dict[str, AddedLabel] = {}
        for index, entry in enumerate(sheet.entries):
            entry = replace(entry, content=entry.content or journal_contents.get((entry.path, entry.label), ""))
            if not entry.content and self.layout.resolve_path(entry.path).is_file():
                entry = self.identify_image(entry)
            key = entry.file_hash if entry.content else entry.path
            other = entries.get(key)
            if other and other.label and entry.label and not is_same_label(other.label, entry.label):
                raise UserError(
                    f"{self.path}: {entry.path} has two labels, {other.label} and {entry.label}. Remove one row. "
                    "In a multi-label data set, one cell has all of an image's classes, joined by `;`."
                )
            if other and sheet.entries[index].content and self.is_different_image(entry, other):
                raise UserError(f"{self.path}: {entry.path} has the `content` of {other.path}. Clear that cell.")
            indices.setdefault(key, []).append(index)
            entries[key] = other if other and other.label else entry
        return indices, entries

    def is_different_image(self, entry: AddedLabel, other: AddedLabel) -> bool:
        """Detect a row that was copied in a spreadsheet and given another path, but kept its `content`."""
        file = self.layout.resolve_path(entry.path)
        return entry.path != other.path and file.is_file() and hash_file(file) != entry.file_hash

    def merge_journal(self, sheet: LabelSheet, history: list[AddedLabel]) -> list[str]:
        """Reconcile `sheet` and the journal's `history` by revision, and save both. Returns messages for the user."""
        records_by_image = defaultdict(list)
        for record in history:
            records_by_image[record.file_hash].append(record)
        journal = {key: records[-1] for key, records in records_by_image.items()}
        original_entries = list(sheet.entries)
        indices, entries = self.index_entries(sheet, history)
        if self.is_past_commit():  # which must reproduce with its own labels
            return []

        restored_count = 0
        edited_count = 0
        new_entries = []
        for key in entries | journal:
            entry = entries.get(key)
            journaled = journal.get(key)
            if journaled and (not entry or is_superseded(entry, records_by_image[key])):
                if journaled.label != (entry.label if entry else ""):
                    restored_count += 1
                entry = journaled
            elif entry and entry.content and entry != journaled:
                min_revision = journaled.revision if journaled else 1
                if journaled and journaled.label != entry.label and entry.revision <= journaled.revision:
                    edited_count += 1
                    min_revision += 1
                entry = replace(entry, revision=max(entry.revision, min_revision))
                new_entries.append(entry)
            if entry and entry.content:
                for index in indices.get(key, [len(sheet.entries)]):
                    sheet.set_entry(index, entry)
        self.append_to_journal(new_entries)
        if sheet.entries != original_entries:
            sheet.save()

        messages = []
        if restored_count:
            messages.append(
                f"warning: {self.path.name} had lost {restored_count:,} answers, which were restored. "
                "To withdraw a label, clear its cell and keep its row."
            )
        if edited_count:
            messages.append(f"{edited_count:,} labels were changed in {self.path.name}.")
        return messages

    def is_past_commit(self) -> bool:
        """Whether HEAD is detached, other than by a DVC experiment."""
        return run_git(self.layout.home, "branch", "--show-current") == "" and "DVC_EXP_NAME" not in os.environ

    def read_journal(self) -> list[AddedLabel]:
        """Return every record, the oldest first."""
        if not self.journal_path.exists():
            return []
        entries = []
        for line in self.journal_path.read_bytes().splitlines():
            with suppress(ValueError):  # truncated by a killed process, and so never acknowledged
                entries.append(AddedLabel(**json.loads(line)))
        return entries

    def append_to_journal(self, entries: list[AddedLabel]) -> None:
        if entries:
            with self.journal_path.open("a") as journal:
                journal.writelines(f"\n{json.dumps(asdict(entry))}" for entry in entries)
                journal.flush()
                os.fsync(journal.fileno())


class LabelSheet:
    """The CSV file at `path`. Saving preserves the user's title rows, extra columns and delimiter."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = list(io.StringIO(read_sheet_text(path), newline=""))
        header = find_header(path, split_on_delimiters(path, self.lines), None, None)
        self.header = header
        if header.label_index is None:
            raise create_column_error(path, header.line, header.cells, "no column is clearly", "label")
        self.rows = [row for _, row in read_rows(path, self.lines, header, strict=True)]
        width = max(map(len, [header.cells, *self.rows]))
        self.column_names = header.cells + [""] * (width - len(header.cells))
        self.column_names += [name for name in METADATA_COLUMNS if name not in self.column_names]
        self.column_indices = [header.path_index, header.label_index, *map(self.column_names.index, METADATA_COLUMNS)]
        for row in self.rows:
            row += [""] * (len(self.column_names) - len(row))
        self.entries = [self.parse_row(row) for row in self.rows]

    def parse_row(self, row: list[str]) -> AddedLabel:
        path, label, content, revision, reviewed = (row[column].strip() for column in self.column_indices)
        if not (path or content):
            raise UserError(f"{self.path}: a row has no path: {self.header.delimiter.join(row)[:80]}")
        if content and not re.fullmatch(r"sha256:[0-9a-f]{32}:[0-9a-f]{32}", content):
            raise UserError(
                f"{self.path}: the `content` of {path} was changed to {content!r:.80}. Restore or clear it."
            )
        is_integer = re.fullmatch(r"\d+(\.0)?", revision)
        return AddedLabel(
            path=path.replace("\\", "/"),
            label=normalize_name(unescape_text(label)),
            content=content,
            revision=int(revision.partition(".")[0]) if is_integer else 0,
            reviewed=bool(reviewed),
        )

    def check_label_overflow(self) -> None:
        """Reject text in an unnamed column after the label: classes that an unquoted delimiter has split off."""
        column = self.column_indices[1] + 1
        if column == len(self.column_names) or self.column_names[column].strip():
            return
        for entry, row in zip(self.entries, self.rows, strict=True):
            if row[column].strip():
                raise UserError(
                    f"{self.path}: {entry.path} has {row[column]!r} in an unnamed column after its label. Put all of "
                    'its classes in one cell, as in "cat;dog" with the quotes, or give that column a name.'
                )

    def set_entry(self, index: int, entry: AddedLabel) -> None:
        """Replace the row at `index`, or append one if `index` is the row count."""
        if index == len(self.rows):
            self.rows.append([""] * len(self.column_names))
            self.entries.append(entry)
        self.entries[index] = entry
        cells = [
            escape_path(entry.path),
            escape_text(entry.label),
            entry.content,
            str(entry.revision),
            "yes" if entry.reviewed else "",
        ]
        for column, cell in zip(self.column_indices, cells, strict=True):
            self.rows[index][column] = cell

    def save(self) -> None:
        text = io.StringIO()
        title_lines = self.lines[: max(self.header.line - 1, 0)]
        text.writelines(line.rstrip("\r\n") + "\n" for line in title_lines)
        csv.writer(text, delimiter=self.header.delimiter, lineterminator="\n").writerows(
            [self.column_names, *self.rows]
        )
        content = text.getvalue() if text.getvalue().isascii() else BYTE_ORDER_MARK + text.getvalue()
        write_atomic(self.path.resolve(), content.encode(errors="surrogateescape"))


def read_sheet_text(path: Path) -> str:
    if path.is_dir():
        raise UserError(f"{path} is a directory. `prepare.added_labels` must name a CSV file.")
    content = path.read_bytes() if path.exists() else b""
    if b"\0" in content:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
    text = content.decode("utf-8-sig", "surrogateescape")  # a file's name need not be valid text
    return text if text.strip() else EMPTY_SHEET
