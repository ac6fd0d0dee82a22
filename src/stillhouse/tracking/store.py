"""Open the tracking store: the project's own SQLite file, or whatever MLFLOW_TRACKING_URI names."""

from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import mlflow
from mlflow import MlflowClient

from stillhouse.errors import UserError
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.file_hashes import hash_files_cached
from stillhouse.tracking import get_remote_uri
from stillhouse.tracking.database import create_database, format_sqlite_uri, has_outdated_schema, open_database
from stillhouse.tracking.server_compatibility import configure_http_timeout, reject_databricks

MODEL_EXTENSIONS = (".safetensors", ".onnx")
# The column that holds an artifact location, by MLflow table.
LOCATION_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


@cache
def create_client(layout: ProjectLayout) -> MlflowClient:
    """Return a client of the store. Hold the publisher lock: two processes that create the database both crash."""
    reject_databricks()
    configure_http_timeout()
    if not get_remote_uri():
        if not layout.database_path.exists() or not layout.database_path.stat().st_size:
            create_database(layout)
        if has_outdated_schema(layout.database_path):
            raise UserError("mlflow.db has the schema of another MLflow version: run `stillhouse upgrade`")
        update_artifact_locations(layout)
    mlflow.set_tracking_uri(get_remote_uri() or format_sqlite_uri(layout.database_path))
    return MlflowClient()


def update_artifact_locations(layout: ProjectLayout) -> None:
    """Rewrite MLflow's absolute artifact locations after the project directory has been moved or copied.

    This uses SQL because MLflow has no API that changes the location of an existing experiment, run or model.
    """
    current_root = layout.artifact_directory.as_uri()
    with open_database(layout.database_path) as connection, connection:
        locations = connection.execute("SELECT artifact_location FROM experiments").fetchall()
        roots = {location.rpartition("/")[0] for (location,) in locations}
        for old_root in roots - {current_root}:
            if not (old_root.startswith("file:") and old_root.endswith(layout.artifact_directory.name)):
                continue  # an experiment that Stillhouse did not create
            for table, column in LOCATION_COLUMNS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": f"{old_root}/", "new": f"{current_root}/"},
                )


def get_or_create_experiment(client: MlflowClient, layout: ProjectLayout, name: str) -> str:
    """Return the id of the experiment `name`, which is created or restored if necessary."""
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage == "deleted":  # a deleted experiment still reserves its name
            client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id
    has_server = get_remote_uri().startswith("http")
    artifact_location = None if has_server else f"{layout.artifact_directory.as_uri()}/{name}"
    tags = {"mlflow.experimentKind": "custom_model_development"}  # otherwise the UI opens on a page about LLMs
    return client.create_experiment(name, artifact_location, tags)


def link_identical_artifacts(layout: ProjectLayout) -> None:
    """Replace each logged model file with a hard link to the same content in DVC's cache, or in an earlier artifact.

    Neither store changes a file in place, and either can delete its own link.
    """
    artifacts = [file for file in sorted(layout.artifact_directory.rglob("*.*")) if file.suffix in MODEL_EXTENSIONS]
    cached_stats = {file: file.stat() for file in layout.home.glob(".dvc/cache/files/md5/*/*")}
    cached_inodes = {stat.st_ino for stat in cached_stats.values()}
    artifacts = [file for file in artifacts if file.stat().st_ino not in cached_inodes]
    sizes = {file: file.stat().st_size for file in artifacts}
    artifact_sizes = set(sizes.values())
    sizes = {file: stat.st_size for file, stat in cached_stats.items() if stat.st_size in artifact_sizes} | sizes
    size_counts = Counter(sizes.values())
    files = [file for file, size in sizes.items() if size_counts[size] > 1]  # any other file has no duplicate
    originals: dict[str, Path] = {}
    for file, content_hash in zip(files, hash_files_cached(layout, files, "logged models"), strict=True):
        original = originals.setdefault(content_hash, file)
        if file.suffix in MODEL_EXTENSIONS and not file.samefile(original):
            link = file.with_suffix(".link")
            with suppress(OSError):  # some file systems have no hard links
                link.hardlink_to(original)
                link.replace(file)
