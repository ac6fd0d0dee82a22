"""Map the data paths in the shared params.yaml to their locations for one copy of a project."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stillhouse.config import ProjectConfig
from stillhouse.errors import UserError, format_error_list
from stillhouse.files import read_json, write_json
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.external_inputs import list_data_paths


def relocate_data(layout: ProjectLayout, params: ProjectConfig, directory: Path) -> list[str]:
    """Find the data paths of `params` in `directory`, by their trailing components. Returns a message for each."""
    directory = directory.expanduser().resolve()
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory.")
    written_paths = sorted({Path(path).expanduser() for path in list_data_paths(layout, params).values()})
    actual_paths = find_actual_paths(written_paths, directory)

    # One entry for each path, so that data that is not in `directory` keeps its location.
    entries = [create_entry(written, actual, is_fallback=False) for written, actual in actual_paths.items()]
    # A label file's images are beside it, so the parent directories are mapped too.
    for written, actual in actual_paths.items():
        entries.append(create_entry(written.parent, actual.parent, is_fallback=True))
    earlier_entries = [entry for entry in read_json(layout.locations_path, []) if entry not in entries]
    write_json(layout.locations_path, entries + earlier_entries)

    messages = [f"{written} is now read from {actual}" for written, actual in actual_paths.items()]
    messages += [f"not found: {path}" for path in written_paths if not layout.resolve_path(str(path)).exists()]
    return messages


def save_fallback_locations(layout: ProjectLayout, written_paths: Iterable[str]) -> None:
    """Record where the `written_paths` outside the project lead, so that they still resolve after it alone is moved."""
    parents = {Path(path).parent for path in written_paths if path.startswith("..")}
    entries = [
        create_entry(parent, (layout.home / parent).resolve(), is_fallback=True)
        for parent in sorted(parents, reverse=True)
    ]
    if entries:
        write_json(layout.locations_path, entries)


def format_portable_path(path: Path, layout: ProjectLayout) -> str:
    """`path` relative to the project, which keeps home directories out of git; absolute if they share only the root."""
    path = path.expanduser().resolve()
    shares_only_root = os.path.commonpath([path, layout.home]) == path.anchor
    return str(path) if shares_only_root else os.path.relpath(path, layout.home)


def find_actual_paths(written_paths: list[Path], directory: Path) -> dict[Path, Path]:
    """The location in `directory` of each of `written_paths` that has one. Raises UserError if none has."""
    actual_paths = {}
    for written_path in written_paths:
        if actual_path := find_actual_path(written_path, directory):
            actual_paths[written_path] = actual_path
    if actual_paths:
        return actual_paths
    if len(written_paths) == 1 and not written_paths[0].suffix:  # the only data directory, under another name
        return {written_paths[0]: directory}
    heading = f"{directory} holds none of the data that params.yaml names. Give the directory that holds:"
    raise UserError(format_error_list(heading, [path.name for path in written_paths]))


def find_actual_path(written_path: Path, directory: Path) -> Path | None:
    """The longest suffix of `written_path` that exists in `directory`, or `directory` itself if it has that name."""
    for prefix in reversed(written_path.parents):
        suffix = written_path.relative_to(prefix)
        if ".." not in suffix.parts and (directory / suffix).exists():
            return directory / suffix
    return directory if written_path.name == directory.name else None


def create_entry(written_path: Path, actual_path: Path, is_fallback: bool) -> dict[str, Any]:
    """An entry of locations.json. A fallback applies only while `written_path` does not exist."""
    return {"written": str(written_path), "actual": str(actual_path), "is_fallback": is_fallback}
