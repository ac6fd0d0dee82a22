"""Create a project in a directory: its params.yaml, its DVC files and its git repository."""

import logging
import shutil
from pathlib import Path

from stillhouse.config import parse_params
from stillhouse.config.params_file import dump_yaml, load_yaml
from stillhouse.errors import UserError
from stillhouse.files import write_atomic
from stillhouse.git import run_git
from stillhouse.layout import ProjectLayout
from stillhouse.logs import log_messages
from stillhouse.pipeline.code_hash import TEMPLATE_DIRECTORY
from stillhouse.pipeline.data_protection import reject_unsafe_paths, resolve_data_paths
from stillhouse.pipeline.dvc_file import refresh_dvc_yaml
from stillhouse.pipeline.external_inputs import list_data_paths
from stillhouse.scaffold.options import InitOptions
from stillhouse.scaffold.project_files import (
    TEMPLATE_FILES,
    copy_template_files,
    generate_project_name,
    initialize_label_stores,
    link_environment,
)
from stillhouse.scaffold.relocation import save_fallback_locations

logger = logging.getLogger(__name__)


def create_project(directory: Path, options: InitOptions) -> None:
    """Create the project that `options` describe in `directory`. Nothing is written until they are validated."""
    check_prerequisites(directory)
    layout = ProjectLayout(directory.resolve(), directory.resolve())
    params_text, messages = build_params_text(options, layout)
    params = parse_params(load_yaml(params_text))
    reject_unsafe_paths(layout, params, resolve_data_paths(layout, params))

    layout.root.mkdir(parents=True, exist_ok=True)
    enclosing_repository = find_enclosing_repository(layout.root)
    if not enclosing_repository:
        run_git(layout.root, "init")
    copy_template_files(layout, params)
    initialize_label_stores(layout, params)
    refresh_dvc_yaml(layout, params)
    save_fallback_locations(layout, list_data_paths(layout, params).values())
    write_atomic(layout.params_path, params_text)
    link_environment(layout)

    logger.info(f"Made a project in {directory}. Its settings are in params.yaml.")
    log_messages(logger, messages)
    if enclosing_repository:
        logger.info(
            f"It is part of the git repository {enclosing_repository}, which now ignores new image and weight files."
        )
    else:
        commit_project_files(layout)
    logger.info("Next, in that directory: stillhouse run")


def check_prerequisites(directory: Path) -> None:
    if directory.is_file():
        raise UserError(f"{directory} is a file. Name a directory.")
    existing_files = [name for name in ("params.yaml", "dvc.yaml", "run-stage.sh") if (directory / name).exists()]
    if existing_files:
        raise UserError(f"{directory} already has {', '.join(existing_files)}. Choose another directory.")
    if not shutil.which("git"):
        raise UserError("git is not installed, and DVC needs it.")


def build_params_text(options: InitOptions, layout: ProjectLayout) -> tuple[str, list[str]]:
    """The text of params.yaml, and messages for the user about the chosen settings."""
    messages: list[str] = []
    if options.is_for_demos:
        text = (TEMPLATE_DIRECTORY / "params.yaml").read_text("utf-8")
    else:
        from stillhouse.scaffold.params_template import render_params  # imports torch

        text, messages = render_params(options, layout)
    if "tracking" not in load_yaml(text):
        text = text.rstrip() + "\n\n" + dump_yaml({"tracking": {"project": generate_project_name(layout)}})
    return text, messages


def find_enclosing_repository(directory: Path) -> str | None:
    """The root of the git repository around `directory`, unless that ignores it: DVC could not use it then."""
    root = run_git(directory, "rev-parse", "--show-toplevel")
    return root if root and run_git(directory, "check-ignore", "dvc.yaml") is None else None


def commit_project_files(layout: ProjectLayout) -> None:
    run_git(layout.root, "add", *TEMPLATE_FILES, "dvc.yaml", "params.yaml")
    if run_git(layout.root, "commit", "-m", "Start a Stillhouse project") is None:
        logger.info("git could not commit; user.name and user.email may be unset. `dvc exp` needs one commit.")
