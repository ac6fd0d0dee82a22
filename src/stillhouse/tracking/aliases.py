"""The registry's aliases: `workspace` is the exported model, and `current` follows it unless it is worse."""

import logging
import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from stillhouse.files import read_json
from stillhouse.layout import ProjectLayout
from stillhouse.tracking.held_out_predictions import (
    HeldOutPredictions,
    compare_held_out_predictions,
    compute_held_out_predictions,
)
from stillhouse.tracking.models import find_model_id, find_shipped_path

logger = logging.getLogger(__name__)

PREDICTIONS_ARTIFACT = "held_out_predictions.json"


def update_aliases(
    client: MlflowClient, layout: ProjectLayout, dataset: str, version: ModelVersion, force: bool
) -> str | None:
    """Point the aliases at `version`, the workspace's model. Idempotent.

    Returns:
        A warning if `current` was not moved. `force` moves it without a comparison.
    """
    name = version.name
    aliases = {alias: str(number) for alias, number in client.get_registered_model(name).aliases.items()}
    log_predictions(client, layout, dataset, version.run_id)
    if aliases.get("workspace") != str(version.version):
        client.set_registered_model_alias(name, "workspace", version.version)
    current_number = aliases.get("current")
    if current_number == str(version.version):
        return None

    if current_number and not force:
        keeps_current, evidence = compare_versions(client, version, client.get_model_version(name, current_number))
        if keeps_current:
            return (
                f"models:/{name}@current stays at version {current_number}: the workspace's model, version "
                f"{version.version}, is {evidence}. To accept it anyway, run `stillhouse promote {dataset}`."
            )
        logger.info(f"models:/{name}@current moves from version {current_number} to {version.version}: {evidence}.")
    client.set_registered_model_alias(name, "current", version.version)
    return None


def compare_versions(client: MlflowClient, new: ModelVersion, old: ModelVersion) -> tuple[bool, str]:
    """Return whether `old` should stay current, and a phrase with the evidence."""
    if not find_model_id(client, old.run_id):
        return False, f"not compared, since the model of version {old.version} was deleted"
    new_predictions, old_predictions = (download_predictions(client, version.run_id) for version in (new, old))
    if not old_predictions:
        return False, f"not compared, since version {old.version} was registered without its predictions"
    if not new_predictions:
        return True, "not compared yet, since the workspace lacks the images that it was exported with"
    comparison, image_count = compare_held_out_predictions(new_predictions, old_predictions)
    if not comparison:
        return False, "not compared, since the two have no labelled validation image for the same task in common"
    evidence = f"{comparison.verdict} on {image_count:,} validation images ({comparison.format_difference()})"
    return comparison.verdict == "worse", evidence


def log_predictions(client: MlflowClient, layout: ProjectLayout, dataset: str, run_id: str) -> None:
    """Add the exported model's predictions to its run, unless that has them."""
    if not has_predictions(client, run_id):
        model_path = find_shipped_path(layout.get_output_directory(dataset) / "export")
        if predictions := compute_held_out_predictions(layout, dataset, model_path):
            client.log_dict(run_id, predictions, PREDICTIONS_ARTIFACT)


def has_predictions(client: MlflowClient, run_id: str) -> bool:
    return any(file.path == PREDICTIONS_ARTIFACT for file in client.list_artifacts(run_id))


def download_predictions(client: MlflowClient, run_id: str) -> HeldOutPredictions | None:
    if not has_predictions(client, run_id):
        return None
    with tempfile.TemporaryDirectory() as directory:
        return read_json(Path(client.download_artifacts(run_id, PREDICTIONS_ARTIFACT, directory)))
