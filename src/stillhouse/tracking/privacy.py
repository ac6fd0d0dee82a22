"""The rules for a remote store, which other people can read: experiment names, upload filters and path redaction."""

import re
from pathlib import Path
from typing import Any

from stillhouse.config import TrackingConfig
from stillhouse.config.providers import CUSTOM_PROVIDER, PROVIDER_SPECS, is_public_architecture
from stillhouse.export.registry import list_artifacts
from stillhouse.pipeline.records import Record
from stillhouse.tracking import get_remote_uri

# These contain no image and no file name. The report is uploaded as without_photos.html.
PUBLIC_FILES = (
    *("metrics.json", "history.csv", "speed.json", "choice.json", "decisions.json", "network.json", "trials.csv"),
    *("class_counts.csv", "comparison.csv", "differences.csv", "recall.csv", "answer.txt", "without_photos.html"),
    "class_metrics.csv",
)
PATH_KEYS = ("labeled", "unlabeled", "val", "test", "image_folder", "added_labels", "weights", "checkpoint_path")
# Any other `hf:` name may be a private repository.
PUBLIC_HUB_MODELS = ("hf:google/siglip-base-patch16-224",)
REDACTED = "(private)"


def get_experiment_name(settings: TrackingConfig, dataset: str) -> str:
    """Return `dataset`, prefixed with the project's name in a remote store, which several projects may share."""
    return f"{settings.project}-{dataset}" if get_remote_uri() and settings.project else dataset


def may_upload(settings: TrackingConfig, record: Record, file: Path) -> bool:
    """Return whether `file`, an output of the stage in `record`, may be uploaded to the store."""
    if not get_remote_uri() or file.name in PUBLIC_FILES:
        return True
    if file.suffix == ".safetensors" or file.name in (artifact.file_name for artifact in list_artifacts()):
        return settings.upload_own_weights or not may_have_private_weights(record)
    return settings.upload_pictures


def may_have_private_weights(record: Record) -> bool:
    """Return whether the stage's model may derive from unpublished weights. `record` can be from any release."""
    stage_settings = record["settings"].get(record["stage"], {})
    if record["stage"] == "export":  # whose record has the model of every student
        models = [
            block["model"] for block in record["settings"].values() if isinstance(block, dict) and block.get("model")
        ]
        models += filter(None, [record["settings"].get("student")])
    else:
        model = stage_settings.get("model") or record["settings"].get("student") or {}
        models = [model, *model.get("backbones", [])]
        if fine_tuned := (stage_settings.get("selection") or {}).get("fine_tuned"):
            models.append(fine_tuned["model"])
    architectures = [config.get("architecture", "") for config in models]
    if record["stage"] != "teacher":  # a user's teacher class can load any weights by itself
        architectures = [
            name for name in architectures if not re.fullmatch(PROVIDER_SPECS[CUSTOM_PROVIDER].pattern, name)
        ]
    is_public = all(name in PUBLIC_HUB_MODELS or is_public_architecture(name) for name in architectures)
    reads_files = bool(stage_settings.get("weights")) or "model files" in record.get("fingerprint", {})
    contains_paths = redact_paths(models) != models
    return reads_files or contains_paths or not is_public


def redact_record(record: Record) -> Record:
    """Return `record` without the paths in its settings if the store is remote, and unchanged otherwise."""
    if not get_remote_uri():
        return record
    reads_files = "model files" in record.get("fingerprint", {})
    return record | {"settings": redact_paths(record["settings"], is_hf_local=reads_files)}


def redact_paths(value: Any, key: str = "", is_hf_local: bool = False) -> Any:
    """Replace the paths in `value`, the setting named `key`, recursively. Class names and prompts may contain "/".

    With `is_hf_local`, an `hf:` name may be a directory even if it looks like a repository.
    """
    if isinstance(value, dict):
        if key == "descriptions":
            return value
        return {name: redact_paths(item, name, is_hf_local) for name, item in value.items()}
    if isinstance(value, list):
        if key in ("classes", "prompts", "freeze"):
            return value
        return [redact_paths(item, key, is_hf_local) for item in value]
    if not isinstance(value, str):
        return value
    if key == "architecture":
        is_path = re.match(r"onnx:|timm:local-dir:|hf:([./~]|.*/.*/)", value) or (
            is_hf_local and value.startswith("hf:")
        )
        return f"{value.partition(':')[0]}:{REDACTED}" if is_path else value
    is_path_like = key in PATH_KEYS or "/" in value or "\\" in value
    return REDACTED if is_path_like else value
