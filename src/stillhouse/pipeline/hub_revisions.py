"""Resolve the revisions that hub.lock lacks."""

from functools import partial
from pathlib import Path

from stillhouse.config import ModelConfig, ProjectConfig
from stillhouse.errors import UserError, describe_download_failure
from stillhouse.files import write_json
from stillhouse.git import add_to_index
from stillhouse.hub import list_hub_models, read_hub_lock
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.external_inputs import list_models
from stillhouse.pipeline.fork_client import call_in_worker


def lock_hub_revisions(layout: ProjectLayout, params: ProjectConfig) -> None:
    """Add the hub models of `params` that hub.lock lacks, and stage the file in git."""
    lock = read_hub_lock(layout)
    hub_models: dict[str, ModelConfig] = {}
    for dataset in params.datasets.values():
        for model in list_models(dataset).values():
            hub_models |= {part.architecture: part for part in list_hub_models(layout, model)}
    if missing_models := [model for name, model in hub_models.items() if name not in lock]:
        call_in_worker(partial(add_revisions, layout, missing_models))


def add_revisions(layout: ProjectLayout, models: list[ModelConfig]) -> None:
    lock = read_hub_lock(layout) | {model.architecture: resolve_revision(model) for model in models}
    write_json(layout.hub_lock_path, dict(sorted(lock.items())))
    add_to_index(layout.hub_lock_path)


def resolve_revision(model: ModelConfig) -> dict[str, str]:
    """Return the entry of `model` for hub.lock, empty if its weights are not on the hub. The cache serves offline."""
    from huggingface_hub import hf_hub_download

    repository = get_repository(model)
    if not repository:
        return {}
    revision = model.name.partition("@")[2] or None
    try:
        config_path = hf_hub_download(repository, "config.json", revision=revision)
    except (OSError, ValueError) as error:
        raise UserError(f"{model.architecture} cannot be downloaded: {describe_download_failure(error)}") from None
    return {"repository": repository, "revision": Path(config_path).parent.name}  # snapshots/<commit>/config.json


def get_repository(model: ModelConfig) -> str | None:
    name = model.name.partition("@")[0]
    if model.provider_spec.is_named_by_repository:
        return name
    if ":" in name:  # hf-hub:REPOSITORY
        return name.partition(":")[2]
    from stillhouse.models.providers import get_provider  # imports torch

    return get_provider(model).get_hub_repository()
