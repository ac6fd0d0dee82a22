"""The files that every project has beside params.yaml and dvc.yaml. Existing files gain lines, and lose none."""

import io
import re
import secrets
import sys
from pathlib import Path

from stillhouse.config import ImagesConfig, ProjectConfig
from stillhouse.data.label_store import EMPTY_SHEET, LabelStore
from stillhouse.files import append_missing_lines, write_atomic
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.code_hash import TEMPLATE_DIRECTORY
from stillhouse.pipeline.data_protection import exclude_from_git, list_data_patterns, resolve_data_paths

PATTERN_FILES = (".dvc/.gitignore", ".dvcignore", ".gitattributes", ".gitignore")
TEMPLATE_FILES = (*PATTERN_FILES, ".dvc/config", "run-stage.sh")
CHECKOUT_ONLY_MARKER = "# The checkout's own"  # the lines from here on are not copied to projects
DATA_PATTERNS_COMMENT = "# Photos and weights, wherever they lie."  # stored in projects: `upgrade` would append another


def copy_template_files(layout: ProjectLayout, params: ProjectConfig) -> None:
    """Create or complete TEMPLATE_FILES in the project, and exclude the data that `params` names from git."""
    for name in PATTERN_FILES:
        text = (TEMPLATE_DIRECTORY / name).read_text("utf-8").partition(CHECKOUT_ONLY_MARKER)[0]
        append_missing_lines(layout.root / name, text.rstrip().splitlines())
    append_missing_lines(layout.root / ".gitignore", [DATA_PATTERNS_COMMENT, *list_data_patterns()])
    exclude_from_git(layout.root, resolve_data_paths(layout, params).values(), list_data_patterns())
    if not (layout.root / "run-stage.sh").exists():
        write_atomic(layout.root / "run-stage.sh", (TEMPLATE_DIRECTORY / "run-stage.sh").read_bytes())
    configure_dvc(layout)


def configure_dvc(layout: ProjectLayout) -> None:
    """Add the template's `core` options that the project's .dvc/config lacks."""
    from configobj import ConfigObj

    config_path = layout.root / ".dvc/config"
    config = ConfigObj(str(config_path), indent_type="    ", encoding="utf-8")
    original_values = config.dict()
    default_options = ConfigObj(str(TEMPLATE_DIRECTORY / ".dvc/config"))["core"].dict()
    config["core"] = default_options | original_values.get("core", {})
    if config.dict() != original_values:
        buffer = io.BytesIO()
        config.write(buffer)
        write_atomic(config_path, buffer.getvalue())


def initialize_label_stores(layout: ProjectLayout, params: ProjectConfig) -> None:
    """Create each data set's `added_labels` file if it is missing, and record the content hash of each row's image."""
    for dataset in params.datasets.values():
        if isinstance(dataset.prepare, ImagesConfig) and dataset.prepare.added_labels:
            store = LabelStore(layout, dataset.prepare)
            if not store.path.exists():
                write_atomic(store.path, EMPTY_SHEET)
            store.synchronize()


def generate_project_name(layout: ProjectLayout) -> str:
    """The directory's name with a random suffix, since everyone who follows the tutorial calls theirs my-model."""
    slug = re.sub(r"[^A-Za-z0-9]+", "-", layout.root.name).strip("-")[:40]
    return f"{slug or 'project'}-{secrets.token_hex(3)}"


def link_environment(layout: ProjectLayout) -> list[str]:
    """Point the `.venv` symlink, through which `dvc repro` finds Stillhouse, at the running environment.

    A real directory is left alone. Returns a message if an existing link was changed.
    """
    link = layout.root / ".venv"
    environment = Path(sys.prefix)
    if link.exists() and (not link.is_symlink() or link.samefile(environment)):
        return []
    had_link = link.is_symlink()
    link.unlink(missing_ok=True)
    link.symlink_to(environment)
    return [f"Stages now run in {environment}."] if had_link else []
