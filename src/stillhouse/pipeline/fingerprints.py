""".fingerprints/<dataset>/<stage>.json: hashes of the settings, code and external files that a stage uses.

DVC does not track a user's images or an installed package, and it hashes dependencies only after a stage ends, when
they may have been edited. A fingerprint is computed before the stage starts, and is one of the stage's dependencies.
"""

import hashlib
from typing import Any

from stillhouse.config import ImagesConfig, ModelConfig, ProjectConfig
from stillhouse.errors import UserError
from stillhouse.files import hash_value, read_json, write_json
from stillhouse.hub import get_revision, list_hub_models
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.code_hash import get_stage_code_hash
from stillhouse.pipeline.external_inputs import get_fine_tuned_candidate, list_model_files
from stillhouse.pipeline.file_hashes import hash_file_cached, hash_files_cached
from stillhouse.pipeline.graph import StageNode
from stillhouse.pipeline.user_code import hash_user_code

Fingerprint = dict[str, str]


def compute_fingerprint(layout: ProjectLayout, params: ProjectConfig, dataset: str, node: StageNode) -> Fingerprint:
    """Return a hash for each kind of input of `node`. The keys are stored in records, and appear in messages."""
    settings = params.datasets[dataset]
    fingerprint = {
        "settings": hash_value(get_declared_settings(params, dataset, node)),
        "code": get_stage_code_hash(layout, node.script, node.modules, include_messages=not node.uses_compute),
    }
    if node.script == "prepare" and isinstance(settings.prepare, ImagesConfig):
        fingerprint["added labels"] = hash_added_labels(layout, settings.prepare)
        fingerprint["images"] = hash_images(layout, settings.prepare, dataset, settings.is_multilabel)
    if node.script in ("export", "report"):  # DVC does not detect the removal of a dependency
        fingerprint["students"] = hash_value(list(settings.students))
    if node.script in ("teacher", "report") and settings.searches_small_objects:  # likewise
        fingerprint["small objects"] = "searched"
    if node.model:
        fingerprint |= compute_model_fingerprint(layout, node.model, dataset)
    if node.script == "teacher" and (fine_tuned := get_fine_tuned_candidate(settings)):
        for name, value in compute_model_fingerprint(layout, fine_tuned.model, dataset).items():
            fingerprint[name] = ", ".join(filter(None, [fingerprint.get(name), value]))
    if node.script == "teacher" and settings.teacher.weights:
        weights_path = layout.resolve_existing_path(settings.teacher.weights)
        if not weights_path.is_file():
            raise UserError(f"params.yaml: datasets.{dataset}.teacher.weights: {weights_path} is not a file.")
        fingerprint["weights"] = hash_file_cached(layout, weights_path)
    return fingerprint


def save_fingerprint(layout: ProjectLayout, fingerprint: Fingerprint, dataset: str, stage: str) -> None:
    """Write the fingerprint file of `stage`, unless it is unchanged."""
    path = layout.get_fingerprint_path(dataset, stage)
    if read_json(path) != fingerprint:
        write_json(path, fingerprint)


def get_declared_settings(params: ProjectConfig, dataset: str, node: StageNode) -> dict[str, Any]:
    """Return the values of the settings that `node.settings` names, nested by block."""
    values = params.datasets[dataset].model_dump() | {"compute": params.compute.model_dump()}
    declared: dict[str, Any] = {}
    for name in node.settings:
        block, _, key = name.partition(".")
        if not key:
            declared[block] = values[block]
        elif key in values[block]:  # each data source has its own keys
            declared.setdefault(block, {})[key] = values[block][key]
    return declared


def compute_model_fingerprint(layout: ProjectLayout, model: ModelConfig, dataset: str) -> Fingerprint:
    fingerprint = {"model code": hash_user_code(layout, model)}
    if files := list_model_files(layout, model):
        file_hashes = hash_files_cached(layout, files, f"{dataset} {model.architecture}")
        fingerprint["model files"] = hash_value(list(file_hashes))
    if hub_models := list_hub_models(layout, model):
        revisions = [f"{hub_model.name} {get_revision(layout, hub_model)}" for hub_model in hub_models]
        fingerprint["hub revisions"] = ", ".join(revisions)
    return fingerprint


def hash_added_labels(layout: ProjectLayout, settings: ImagesConfig) -> str:
    """Hash the (image, label) pairs, so that sorting the file, adding notes or moving the project has no effect."""
    from stillhouse.data.label_store import read_added_labels

    pairs = [(entry.content or entry.path, entry.label) for entry in read_added_labels(layout, settings)]
    return hash_value(sorted(pairs))


def hash_images(layout: ProjectLayout, settings: ImagesConfig, dataset: str, is_multilabel: bool = False) -> str:
    """Hash the subset, name, label, group and content of every image that `settings` names."""
    from stillhouse.data.discovery import list_subsets

    digest = hashlib.sha256()
    for subset, files in list_subsets(settings, layout.home, is_multilabel).items():
        content_hashes = hash_files_cached(layout, files.iter_paths(), f"{dataset} {subset}")
        for row in zip(files.names, files.labels, files.groups, content_hashes, strict=True):
            digest.update(ascii((subset, *row)).encode())
    return digest.hexdigest()[:32]
