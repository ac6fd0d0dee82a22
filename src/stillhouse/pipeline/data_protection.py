"""Protect a user's images and weights from being committed, overwritten or deleted by git and DVC."""

import re
from collections.abc import Iterable
from pathlib import Path

from stillhouse.config import ImagesConfig, ProjectConfig
from stillhouse.errors import UserError
from stillhouse.files import append_missing_lines
from stillhouse.git import run_git
from stillhouse.inference.image_files import SUPPORTED_EXTENSIONS, UNSUPPORTED_EXTENSIONS
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.external_inputs import list_data_paths
from stillhouse.pipeline.graph import build_stage_graph

WEIGHT_EXTENSIONS = (".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".onnx")


def protect_data(layout: ProjectLayout, params: ProjectConfig) -> None:
    """Reject data paths that overlap the pipeline's outputs, and exclude the data from git."""
    data_paths = resolve_data_paths(layout, params)
    reject_unsafe_paths(layout, params, data_paths)
    patterns = list_data_patterns() if data_paths else []  # a label file can name images in any directory
    exclude_from_git(layout.home, data_paths.values(), patterns)


def resolve_data_paths(layout: ProjectLayout, params: ProjectConfig) -> dict[str, Path]:
    """Return the resolved paths of the files and directories that params.yaml names, by their dotted keys."""
    return {key: layout.resolve_path(path) for key, path in list_data_paths(layout, params).items()}


def reject_unsafe_paths(layout: ProjectLayout, params: ProjectConfig, data_paths: dict[str, Path]) -> None:
    """Raise UserError if one of `data_paths` contains the project, or overlaps a directory that the pipeline writes."""
    managed_directories = list_managed_directories(layout, params)
    label_files = {
        f"datasets.{name}.prepare.added_labels": layout.resolve_path(dataset.prepare.added_labels)
        for name, dataset in params.datasets.items()
        if isinstance(dataset.prepare, ImagesConfig) and dataset.prepare.added_labels
    }
    for key, path in (data_paths | label_files).items():
        real_path = path.resolve()
        if layout.home.resolve().is_relative_to(real_path):
            raise UserError(f"{key}: the project cannot be inside {path}, whose files are read as your data.")
        for directory in managed_directories:
            if real_path.is_relative_to(directory):
                raise UserError(
                    f"{key}: {path} is inside {directory}, which the pipeline writes over. Move it elsewhere."
                )
            if directory.is_relative_to(real_path):
                raise UserError(
                    f"{key}: {path} contains {directory}, which the pipeline writes. "
                    "Name a directory that contains only your data."
                )


def list_managed_directories(layout: ProjectLayout, params: ProjectConfig) -> list[Path]:
    """Return the real paths of the directories that the pipeline writes in the original project."""
    project = ProjectLayout(layout.home, layout.home)
    directories = [
        project.fingerprint_directory,
        project.state_directory,
        project.artifact_directory,
        project.root / ".dvc",
    ]
    for name, dataset in params.datasets.items():
        directories.append(project.get_prepared_directory(name))
        directories += [project.get_output_directory(name) / stage for stage in build_stage_graph(name, dataset)]
    return [directory.resolve() for directory in directories]


def list_data_patterns() -> list[str]:
    """Return a case-insensitive gitignore pattern for the extension of each image and weight format."""
    patterns = []
    for extension in sorted([*SUPPORTED_EXTENSIONS, *UNSUPPORTED_EXTENSIONS, *WEIGHT_EXTENSIONS]):
        patterns.append("*" + re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", extension))
    return patterns


def exclude_from_git(directory: Path, paths: Iterable[Path], patterns: Iterable[str] = ()) -> None:
    """Add `paths` and `patterns` to info/exclude of the repository that contains `directory`, if there is one.

    `git add -A` commits the files that git does not ignore, and `dvc exp apply` deletes and rewrites them.
    Unlike .gitignore, info/exclude is not replaced by a checkout, and it covers paths outside the project directory.
    """
    repository_root = run_git(directory, "rev-parse", "--show-toplevel")
    exclude_file = run_git(directory, "rev-parse", "--git-path", "info/exclude")
    if not (repository_root and exclude_file):
        return
    lines = list(patterns)
    for path in paths:
        symlinks = [prefix.parent.resolve() / prefix.name for prefix in (path, *path.parents) if prefix.is_symlink()]
        for candidate in (path.resolve(), *symlinks):
            contains_project = directory.resolve().is_relative_to(candidate.resolve())
            if candidate.is_relative_to(repository_root) and not contains_project:
                lines.append("/" + escape_git_pattern(candidate.relative_to(repository_root).as_posix()))
    append_missing_lines(directory / exclude_file, lines)


def escape_git_pattern(path: str) -> str:
    return re.sub(r"[\\*?\[ ]", r"\\\g<0>", path)
