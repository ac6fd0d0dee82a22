"""Migrate a project from an earlier release.

params.yaml carries no format version, so each migration detects whether it applies. Every step is idempotent, and
replaces a file atomically.
"""

import os
import subprocess
import sys
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq

from stillhouse.config import parse_params
from stillhouse.config.params_file import dump_yaml, load_yaml, read_document
from stillhouse.errors import UserError
from stillhouse.files import read_json, write_atomic
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.code_hash import TEMPLATE_DIRECTORY
from stillhouse.pipeline.data_protection import reject_unsafe_paths, resolve_data_paths
from stillhouse.pipeline.dvc_file import refresh_dvc_yaml
from stillhouse.scaffold.project_files import (
    copy_template_files,
    generate_project_name,
    initialize_label_stores,
    link_environment,
)

# The settings that a student's name implies in format 1.
FORMAT_1_STUDENTS: dict[str, dict[str, Any]] = {
    "baseline_student": {"subsets": ["labeled"], "loss": {"labels": 1}},
    "supervised_student": {"subsets": ["labeled"], "loss": {"labels": 1}},
    "distill_kl": {"subsets": ["unlabeled"], "loss": {"responses": 1}, "start": "baseline"},
    "distill_hybrid": {
        "subsets": ["unlabeled"],
        "loss": {"responses": 1, "features": 1},
        "start": "baseline",
        "alpha": 0.1,
    },
}


def upgrade_project(layout: ProjectLayout) -> list[str]:
    """Migrate the project at `layout`, and return a message for each change.

    params.yaml is written last, so that an interrupted upgrade still leaves `dvc repro` asking for one.
    """
    document = read_document(layout.params_path)
    params_changes = migrate_params(document, generate_project_name(layout))
    params_text = dump_yaml(document)
    params = parse_params(load_yaml(params_text))
    reject_unsafe_paths(layout, params, resolve_data_paths(layout, params))

    messages = upgrade_database(layout) if layout.database_path.exists() else []
    copy_template_files(layout, params)
    initialize_label_stores(layout, params)  # records content hashes while the labelled paths still exist
    messages += link_environment(layout)
    messages += replace_stage_script(layout)
    if params_changes:
        back_up_settings(layout)
    if refresh_dvc_yaml(layout, params):
        messages.append("Rewrote dvc.yaml.")
    remove_format_1_fingerprints(layout)
    if params_changes:
        write_atomic(layout.params_path, params_text)
        messages += [*params_changes, f"The earlier params.yaml and dvc.yaml are in {layout.state_directory}."]
    return messages


def migrate_params(document: Any, project_name: str) -> list[str]:
    """Migrate the round-trip `document` of params.yaml in place, and return a message for each change.

    `project_name` becomes `tracking.project` in a format 1 file. Formats 2 and 3 have the same params.yaml.
    """
    return migrate_format_1_to_2(document, project_name) + migrate_format_3_to_4(document)


def migrate_format_1_to_2(document: Any, project_name: str) -> list[str]:
    """Write out what the students' names implied, remove keys that had no effect, and name the project."""
    changes = []
    for dataset, dataset_section in get_dataset_sections(document).items():
        if not expand_implicit_students(dataset_section):
            continue
        changes.append(f"params.yaml: wrote out the subsets and losses of {dataset}'s students.")
        for name, section in get_subsections(dataset_section).items():
            for key in remove_unused_keys(section):
                changes.append(f"params.yaml: removed {dataset}.{name}.{key}, which had no effect.")
    if changes and "tracking" not in document:
        document["tracking"] = {"project": project_name}
        changes.append(f"params.yaml: on a tracking server, this project is now called {project_name}.")
    return changes


def migrate_format_3_to_4(document: Any) -> list[str]:
    """Set `prepare.added_labels` explicitly, which makes a missing file an error in a clone."""
    changes = []
    for dataset, dataset_section in get_dataset_sections(document).items():
        prepare = get_subsections(dataset_section).get("prepare", {})
        if prepare.get("source") == "images" and "added_labels" not in prepare:
            prepare.insert(1, "added_labels", "added_labels.csv")
            changes.append(f"params.yaml: named added_labels.csv for {dataset}. Commit that file from now on.")
    return changes


def expand_implicit_students(dataset_section: Any) -> bool:
    """Add FORMAT_1_STUDENTS' settings to the students that have no `loss`. Returns whether there were any."""
    blocks = get_subsections(dataset_section)
    names = [name for name in FORMAT_1_STUDENTS if name in blocks and "loss" not in blocks[name]]
    if not names:
        return False
    for name in names:
        is_alias = any(blocks[name] is blocks[other] for other in names if other != name)
        if is_alias:
            blocks[name] = CommentedMap(blocks[name].items())
            dataset_section[name] = blocks[name]
        for key, value in reversed(FORMAT_1_STUDENTS[name].items()):
            if key not in blocks[name]:
                blocks[name].insert(0, key, convert_to_flow_style(value))

    # A student must be above those that start from it.
    keys = list(dataset_section)
    first_index = min(map(keys.index, names))
    if "baseline_student" in keys[first_index + 1 :]:
        dataset_section.insert(first_index, "baseline_student", dataset_section.pop("baseline_student"))
    return True


def remove_unused_keys(section: MutableMapping[str, Any]) -> list[str]:
    """Remove the keys that format 1 accepted and ignored, and return their dotted paths."""
    removed_keys = []
    if section.get("train") == "head" and section.get("optimizer") == "muon":
        del section["optimizer"]
        removed_keys.append("optimizer")
    augment = section.get("augment") or {}
    for augmentation, parameter in (("shift", "shift_pixels"), ("warp", "warp_strength")):
        if parameter in augment and not augment.get(augmentation):
            del augment[parameter]
            removed_keys.append(f"augment.{parameter}")
    return removed_keys


def get_dataset_sections(document: Any) -> dict[str, Any]:
    return get_subsections(get_subsections(document).get("datasets"))


def get_subsections(section: Any) -> dict[str, Any]:
    """The values of `section` that are mappings. Anything malformed is left for validation to report."""
    if not isinstance(section, dict):
        return {}
    return {key: value for key, value in section.items() if isinstance(value, dict)}


def convert_to_flow_style(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    collection = CommentedMap(value) if isinstance(value, dict) else CommentedSeq(value)
    collection.fa.set_flow_style()
    return collection


def upgrade_database(layout: ProjectLayout) -> list[str]:
    """Run in a subprocess, since importing MLflow changes the caller's environment and logging."""
    command = [sys.executable, "-P", "-m", "stillhouse.tracking.database"]
    result = subprocess.run(command, env=os.environ | {"DVC_ROOT": str(layout.home)}, capture_output=True, text=True)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise UserError(f"mlflow.db could not be migrated, and is unchanged: {reason}")
    return result.stdout.splitlines()


def replace_stage_script(layout: ProjectLayout) -> list[str]:
    script_path = layout.root / "run-stage.sh"
    content = (TEMPLATE_DIRECTORY / "run-stage.sh").read_bytes()
    if script_path.read_bytes() == content:
        return []
    backup_path = get_backup_path(layout, script_path)
    write_atomic(backup_path, script_path.read_bytes())
    write_atomic(script_path, content)
    return [f"Replaced run-stage.sh. The earlier one is {backup_path}."]


def back_up_settings(layout: ProjectLayout) -> None:
    """An existing backup is kept: after an interrupted upgrade, only it has the original."""
    for path in (layout.params_path, layout.dvc_yaml_path):
        backup_path = get_backup_path(layout, path)
        if path.exists() and not backup_path.exists():
            write_atomic(backup_path, path.read_bytes())


def get_backup_path(layout: ProjectLayout, path: Path) -> Path:
    return layout.state_directory / f"before-upgrade-{path.name}"


def remove_format_1_fingerprints(layout: ProjectLayout) -> None:
    """Remove only fingerprints: a user may keep other files in data/inputs."""
    for path in layout.root.glob("data/inputs/*/*.json"):
        content = read_json(path)
        if isinstance(content, dict) and {"settings", "code"} <= content.keys():
            path.unlink()
