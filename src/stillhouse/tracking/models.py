"""Log models to MLflow, and keep the exported student in the model registry."""

import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
import mlflow.pyfunc
import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from stillhouse.export.registry import get_artifact, get_default_artifact
from stillhouse.files import read_json
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.models.safetensors_header import BACKBONES_FILE, read_header

# MLflow would fill these with the user's name, and with the path and git remote of Stillhouse's own installation.
SOURCE_TAGS = {"mlflow.source.name": "stillhouse"} | dict.fromkeys(
    ["mlflow.user", "mlflow.source.git.commit", "mlflow.source.git.branch", "mlflow.source.git.repoURL"], ""
)
REGISTERED_MODEL_DESCRIPTION = (
    "The student that Stillhouse exported, as ONNX. The alias `workspace` is the one in the workspace, and `current` "
    "follows it unless that one is significantly worse."
)


def log_classifier(run_id: str, name: str, path: Path, versions: dict[str, str]) -> None:
    """Log the model.safetensors at `path` as `name`. `versions` maps package names to the versions to pin."""
    header, metadata = read_header(path)
    with activate_run(run_id), tempfile.TemporaryDirectory() as temporary_directory:
        if "backbones" in header:
            directory = Path(temporary_directory, "model")
            directory.mkdir()
            for file in (path, path.with_name(BACKBONES_FILE)):
                (directory / file.name).symlink_to(file.resolve())
            path = directory
        logged = mlflow.pyfunc.log_model(
            name=name,
            tags=SOURCE_TAGS,
            loader_module="stillhouse.tracking.pyfunc",
            data_path=str(path),
            signature=create_signature(metadata),
            metadata=metadata.describe_logits(),
            pip_requirements=pin_requirements(versions, "torch", "numpy"),  # inferring them takes six seconds
        )
        log_shortcut(logged.model_id, logged.signature)


def find_shipped_path(directory: Path) -> Path:
    """Return the shipped ONNX file in the export stage's `directory`, or the float one if no ONNX file ships."""
    path = directory / get_artifact(read_json(directory / "metrics.json", {}).get("file")).file_name
    return path if path.suffix == ".onnx" else directory / get_default_artifact().file_name


def log_exported(run_id: str, directory: Path, versions: dict[str, str]) -> None:
    """Log the shipped ONNX file in the export stage's `directory`."""
    import onnx

    export_metrics = read_json(directory / "metrics.json")
    path = find_shipped_path(directory)
    model = onnx.load(path)
    metadata = ModelMetadata.from_onnx_properties({entry.key: entry.value for entry in model.metadata_props}, path)
    with activate_run(run_id):
        logged = mlflow.onnx.log_model(
            model,
            name=f"shipped-{export_metrics['source']}",
            tags=SOURCE_TAGS,
            signature=create_signature(metadata, has_unfamiliarity=len(model.graph.output) > 1),
            pip_requirements=["onnx", *pin_requirements(versions, "onnxruntime", "numpy")],
            onnx_execution_providers=["CPUExecutionProvider"],
            save_as_external_data=False,
            metadata=metadata.describe_logits(),
        )
        log_shortcut(logged.model_id, logged.signature)


def log_shortcut(model_id: str, signature: ModelSignature) -> None:
    """Make `runs:/<id>/model` an alias of the logged model `model_id`, without a second copy of its weights."""
    shortcut = Model(signature=signature, metadata={"leads_to": f"models:/{model_id}"})
    mlflow.pyfunc.add_to_model(shortcut, loader_module="stillhouse.tracking.shortcut")
    mlflow.log_text(shortcut.to_yaml(), "model/MLmodel")


@contextmanager
def activate_run(run_id: str) -> Iterator[None]:
    mlflow.start_run(run_id)
    try:
        with warnings.catch_warnings(action="ignore"):  # MLflow asks for an input example, which would load torch
            yield
    finally:
        mlflow.end_run("RUNNING")  # only the caller knows when the run is complete


def create_signature(metadata: ModelMetadata, has_unfamiliarity: bool = False) -> ModelSignature:
    class_count = len(metadata.classes)
    widths: dict[str | None, int] = {None: class_count}  # MLflow names outputs only if there are several
    if has_unfamiliarity:
        widths = {"logits": class_count, "unfamiliarity": 1}
    images = TensorSpec(np.dtype("float32"), (-1, *metadata.input_shape))
    outputs = [TensorSpec(np.dtype("float32"), (-1, width), name) for name, width in widths.items()]
    return ModelSignature(Schema([images]), Schema(outputs))


def pin_requirements(versions: dict[str, str], *names: str) -> list[str]:
    return [f"{name}=={versions[name].partition('+')[0]}" for name in names]


def get_or_create_version(client: MlflowClient, name: str, export_run: Run, directory: Path) -> ModelVersion:
    """Return the version of the registered model `name` for `export_run`, whose outputs are in `directory`."""
    run_id = export_run.info.run_id
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name, description=REGISTERED_MODEL_DESCRIPTION)
    model_id = find_model_id(client, run_id)
    if not model_id:  # it was deleted in the UI
        log_exported(run_id, directory, read_json(directory / "record.json")["versions"])
        client.set_terminated(run_id, "FINISHED", export_run.info.end_time)
        model_id = find_model_id(client, run_id)
    versions = client.search_model_versions(f"name = '{name}' and run_id = '{run_id}'")
    version = next((version for version in versions if version.source == f"models:/{model_id}"), None)
    version = version or client.create_model_version(name, f"models:/{model_id}", run_id, model_id=model_id)
    export_metrics = read_json(directory / "metrics.json")
    if export_metrics and not version.description:
        write_version_description(
            client, version, export_metrics, read_json(directory / "choice.json", {}).get("why", "")
        )
    return version


def write_version_description(client: MlflowClient, version: ModelVersion, export_metrics: dict, reason: str) -> None:
    """Tag and describe `version`. The description is written last, so it marks the version as complete."""
    student = export_metrics["source"]
    file_name = export_metrics.get("file", get_default_artifact().file_name)  # older formats lack the key
    text = (
        f"{student}, as {file_name}." if file_name else f"{student}, though it does not meet the limits under `export`."
    )
    prefix = get_artifact(file_name).metric_prefix
    if (precision := export_metrics.get(f"{prefix}test_mean_average_precision")) is not None:
        text += f" Test mean average precision {precision:.2%}."
    elif (accuracy := export_metrics.get(f"{prefix}test_accuracy")) is not None:
        text += f" Test accuracy {accuracy:.2%}."
    text = f"{text}\n\n{reason}".strip()
    # The UI calls a logged model "Not registered" unless it has this tag, which only `mlflow.register_model` writes.
    registrations = json.dumps([{"name": version.name, "version": version.version}])
    client.set_logged_model_tags(version.source.removeprefix("models:/"), {"mlflow.modelVersions": registrations})
    client.set_tag(version.run_id, "student", student)
    client.set_model_version_tag(version.name, version.version, "student", student)
    client.update_model_version(version.name, version.version, text)


def find_model_id(client: MlflowClient, run_id: str) -> str | None:
    experiment_id = client.get_run(run_id).info.experiment_id
    models = client.search_logged_models([experiment_id], f"source_run_id = '{run_id}'")
    return next((model.model_id for model in models if model.status == "READY"), None)
