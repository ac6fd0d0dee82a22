"""Log one record as one MLflow run."""

import csv
import socket
from pathlib import Path
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from stillhouse.export.registry import get_default_artifact
from stillhouse.files import hash_value
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.records import Record
from stillhouse.tracking.models import log_classifier, log_exported
from stillhouse.tracking.privacy import redact_record
from stillhouse.tracking.run_tags import format_run_name
from stillhouse.tracking.server_compatibility import extend_upload_timeout

TENSOR_FILES = ("model.safetensors", "backbones.safetensors", "starts.safetensors", "logits.safetensors")
SEEDS_NOTE = (
    "Metrics that end in `_mean` are over all seeds. The others, the curves and the model are the first seed's."
)


def log_run(
    client: MlflowClient, experiment_id: str, record: Record, directory: Path, files: list[Path], publisher_id: str
) -> Run:
    """Create the run of `record` and upload `files` from `directory`. FINISHED is set last, so it means complete."""
    record = redact_record(record)
    start_ms = int(record["started"] * 1000)
    end_ms = int(record["ended"] * 1000)
    tags = build_tags(record) | {"publisher": publisher_id}
    run_id = client.create_run(experiment_id, start_ms, tags, format_run_name(record["stage"], tags)).info.run_id

    history_path = directory / "history.csv"
    history = read_history(history_path) if history_path in files else []
    metrics = record["metrics"] | {"seconds": record["ended"] - record["started"]}
    # The stage's own keys have no prefix, so that they share columns when two stages are compared.
    other_settings = dict(record["settings"])
    stage_settings = other_settings.pop(record["stage"], {})
    log_values(client, run_id, stage_settings | other_settings, history, metrics, (start_ms, end_ms))

    with extend_upload_timeout(files):
        log_files(client, run_id, record, directory, files)
    client.set_terminated(run_id, "FINISHED", end_ms)
    return client.get_run(run_id)


def read_history(path: Path) -> list[dict[str, float]]:
    rows = csv.DictReader(path.read_text().splitlines())
    return [{name: float(value) for name, value in row.items()} for row in rows]


def log_files(client: MlflowClient, run_id: str, record: Record, directory: Path, files: list[Path]) -> None:
    client.log_text(run_id, yaml.safe_dump(record["settings"], sort_keys=False, allow_unicode=True), "settings.yaml")
    client.log_dict(run_id, record, "record.json")
    for file in files:
        if file.name not in TENSOR_FILES:
            client.log_artifact(run_id, str(file))
    if directory / "model.safetensors" in files:
        log_classifier(run_id, record["stage"], directory / "model.safetensors", record["versions"])
    if directory / get_default_artifact().file_name in files:
        log_exported(run_id, directory, record["versions"])


def get_publisher_id(layout: ProjectLayout) -> str:
    """Return a hash that identifies this project directory on this machine."""
    return hash_value([socket.gethostname(), str(layout.home)])


def build_tags(record: Record) -> dict[str, str]:
    tags = {
        "result": record["id"],
        "stage": record["stage"],
        "current": "false",
        "data_hash": record["data_hash"],
        "dvc_experiment": record["experiment"],
        "mlflow.source.git.commit": record["git_commit"],
        "mlflow.source.name": f"stages/{record.get('script', record['stage'])}.py",
        "mlflow.note.content": SEEDS_NOTE if record["settings"].get("repeats", 1) > 1 else "",
        "hub_revisions": record.get("fingerprint", {}).get("hub revisions", ""),
        **{f"version.{name}": version for name, version in record["versions"].items()},
    }
    return {key: value for key, value in tags.items() if value}


def log_values(
    client: MlflowClient,
    run_id: str,
    settings: dict,
    history: list[dict[str, float]],
    final_metrics: dict[str, float],
    interval_ms: tuple[int, int],
) -> None:
    """Log a run's parameters and metrics in one batch.

    Args:
        settings: Nested settings, logged as parameters with dotted keys.
        history: The rows of the learning curves, each with a `step` and a value for each metric.
        final_metrics: The metrics at the end of the run.
        interval_ms: The start and the end of the run, in Unix milliseconds.
    """
    last_step = int(history[-1]["step"]) if history else 0
    points: dict[tuple[str, int], float] = {}
    for row in history:
        points |= {(name, int(row["step"])): value for name, value in row.items() if name != "step"}
    # A final value ends its curve if it has one. The others go to step 0, where MLflow charts a bar and not a point.
    for name, value in final_metrics.items():
        step = last_step if (name, last_step) in points else 0
        points[name, step] = value

    # The history has no timestamps, and MLflow plots against time by default, so steps are spread evenly over the run.
    start_ms, end_ms = interval_ms
    metrics = []
    for (name, step), value in points.items():
        timestamp = start_ms + (end_ms - start_ms) * step // max(last_step, 1)
        metrics.append(Metric(name, value, timestamp, step))
    params = [Param(key, str(value)) for key, value in flatten_settings(settings).items()]
    client.log_batch(run_id, metrics, params)


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key not in ("arguments", "descriptions"):  # their keys are arbitrary text
            flattened |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flattened[prefix + key] = value
    return flattened
