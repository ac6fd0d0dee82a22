"""Checks that run before any stage trains, for errors that validating params.yaml alone cannot find."""

from functools import partial
from typing import Any

from stillhouse.config import ProjectConfig
from stillhouse.errors import UserError
from stillhouse.files import hash_value, read_json, write_json
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.code_hash import get_stage_code_hash
from stillhouse.pipeline.fingerprints import Fingerprint
from stillhouse.pipeline.fork_client import call_in_worker
from stillhouse.pipeline.records import get_library_versions
from stillhouse.tasks import get_task

# The settings that are edited most often, and that no check reads.
UNCHECKED_KEYS = {
    "learning_rate",
    "weight_decay",
    "steps",
    "epochs",
    "temperature",
    "alpha",
    "seed",
    "repeats",
    "augment",
}
EXTERNAL_INPUTS = ("images", "model code", "weights", "model files", "hub revisions")  # keys of a Fingerprint


def run_preflight(
    layout: ProjectLayout, params: ProjectConfig, dataset: str, fingerprints: dict[str, Fingerprint]
) -> None:
    """Raise UserError if a model of `dataset` could not be trained or exported, and store its workload estimates.

    Importing torch takes seconds, so a pass is cached until the settings, the code or an external input in the stages'
    `fingerprints` changes.
    """
    check_tasks(params)
    cache_key = compute_cache_key(layout, params, dataset, fingerprints)
    cached_result = read_json(layout.get_preflight_path(dataset))
    if not (isinstance(cached_result, dict) and cached_result.get("key") == cache_key):
        call_in_worker(partial(check_dataset, layout, params, dataset, cache_key))


def check_dataset(layout: ProjectLayout, params: ProjectConfig, dataset: str, cache_key: str) -> None:
    """Check the models of `dataset`, and store the workload estimates with `cache_key`."""
    from stillhouse.data.sources import get_data_source
    from stillhouse.preflight.model_checks import check_models

    settings = params.datasets[dataset]
    forward_seconds = check_models(layout, dataset, settings, params.compute)
    image_counts = get_data_source(settings.prepare).count_images(settings.prepare, layout.home, settings.is_multilabel)
    result = {"key": cache_key, "forward_seconds": forward_seconds, "image_counts": image_counts}
    write_json(layout.get_preflight_path(dataset), result)


def check_tasks(params: ProjectConfig) -> None:
    """Raise UserError if the `task` of any data set is not registered."""
    for dataset, settings in params.datasets.items():
        try:
            get_task(settings.task)
        except UserError as error:
            raise UserError(f"datasets.{dataset}.task: {error}") from None


def compute_cache_key(
    layout: ProjectLayout, params: ProjectConfig, dataset: str, fingerprints: dict[str, Fingerprint]
) -> str:
    blocks = remove_unchecked_keys(params.datasets[dataset].model_dump())
    settings = {name: remove_unchecked_keys(block) for name, block in blocks.items()}
    input_hashes = [[fingerprint.get(name) for name in EXTERNAL_INPUTS] for fingerprint in fingerprints.values()]
    code_hash = [get_stage_code_hash(layout, "check", (), include_messages=False), get_library_versions()]
    return hash_value([settings, params.compute.model_dump(), input_hashes, code_hash])


def remove_unchecked_keys(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if key not in UNCHECKED_KEYS}
