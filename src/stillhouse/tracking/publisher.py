"""Publish records idempotently: each gets exactly one finished run, and the workspace's runs are marked current."""

from collections.abc import Container
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.entities.model_registry import ModelVersion

from stillhouse.config import TrackingConfig
from stillhouse.export.registry import get_default_artifact
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.file_hashes import hash_file_cached
from stillhouse.pipeline.records import Record, load_record
from stillhouse.tracking import get_remote_uri
from stillhouse.tracking.aliases import update_aliases
from stillhouse.tracking.models import get_or_create_version
from stillhouse.tracking.privacy import get_experiment_name, may_upload
from stillhouse.tracking.registry_warnings import save_registry_warnings
from stillhouse.tracking.run_tags import assign_color, mark_current_runs, set_tags
from stillhouse.tracking.runs import get_publisher_id, log_run
from stillhouse.tracking.store import create_client, get_or_create_experiment, link_identical_artifacts


class Publisher:
    """Writes to the tracking store. The caller holds the publisher lock."""

    def __init__(self, layout: ProjectLayout, settings: TrackingConfig, promoted_dataset: str | None = None) -> None:
        """The exported model of `promoted_dataset` becomes the registry's `current` one even if it is worse."""
        self.layout = layout
        self.settings = settings
        self.client = create_client(layout)
        self.id = get_publisher_id(layout)
        self.promoted_dataset = promoted_dataset
        self.errors: list[Exception] = []
        self.model_versions: dict[str, ModelVersion] = {}  # the workspace's, by data set
        self.registry_warnings: list[str] = []

    def get_experiment_id(self, dataset: str) -> str:
        return get_or_create_experiment(self.client, self.layout, get_experiment_name(self.settings, dataset))

    def publish_records(self, workspace_records: dict[Path, Record], queued_records: dict[Path, Record]) -> bool:
        """Publish records, given by directory, and return whether each has a run. An upload's error is raised last."""
        all_records = queued_records | workspace_records
        published_count = 0
        for dataset in sorted({record["dataset"] for record in all_records.values()}):
            records = {directory: record for directory, record in all_records.items() if record["dataset"] == dataset}
            experiment_id = self.get_experiment_id(dataset)
            runs = self.publish_runs(experiment_id, records)
            published_count += len(runs)
            if not self.layout.is_temporary_copy:
                current_runs = {
                    records[directory]["stage"]: run
                    for directory, run in runs.items()
                    if directory in workspace_records
                }
                self.update_current_runs(experiment_id, dataset, current_runs)
        save_registry_warnings(self.layout, self.registry_warnings)
        link_identical_artifacts(self.layout)
        if self.errors:
            raise self.errors[0]
        return published_count == len(all_records)

    def publish_runs(self, experiment_id: str, records: dict[Path, Record]) -> dict[Path, Run]:
        """Return the runs of one data set's `records` by directory, omitting those that could not be published."""
        self.remove_unfinished_runs(experiment_id, {record["id"] for record in records.values()})
        runs = {}
        for directory, record in records.items():
            if run := self.get_or_create_run(experiment_id, record, directory):
                runs[directory] = run
        self.tag_upstream_runs(runs, records)
        for directory, run in runs.items():
            if (directory / "metrics.json").exists():  # only a model's run appears in the charts
                assign_color(self.client, run)
        return runs

    def update_current_runs(self, experiment_id: str, dataset: str, runs_by_stage: dict[str, Run]) -> None:
        """Move the `current` tag, and the model registry's aliases, to `runs_by_stage`."""
        mark_current_runs(self.client, experiment_id, list(runs_by_stage.values()))
        if export_run := runs_by_stage.get("export"):
            model_name = f"{get_experiment_name(self.settings, dataset)}-student"
            directory = self.layout.get_output_directory(dataset) / "export"
            record = load_record(directory)
            if record and may_upload(self.settings, record, directory / get_default_artifact().file_name):
                version = get_or_create_version(self.client, model_name, export_run, directory)
                self.model_versions[dataset] = version
                force = dataset == self.promoted_dataset
                if warning := update_aliases(self.client, self.layout, dataset, version, force):
                    self.registry_warnings.append(warning)

    def remove_unfinished_runs(self, experiment_id: str, result_ids: Container[str] = ()) -> None:
        """Delete this project's unfinished runs. The lock is held, so the publisher that created them has died.

        In a remote store, this project's runs are those with this publisher's id or with one of `result_ids`.
        """
        client = self.client
        for run in client.search_runs([experiment_id], "attributes.status != 'FINISHED' and tags.result LIKE '%'"):
            tags = run.data.tags
            if not get_remote_uri() or tags.get("publisher") == self.id or tags["result"] in result_ids:
                for model in client.search_logged_models([experiment_id], f"source_run_id = '{run.info.run_id}'"):
                    client.delete_logged_model(model.model_id)
                client.set_terminated(run.info.run_id, "KILLED")
                client.delete_run(run.info.run_id)

    def get_or_create_run(self, experiment_id: str, record: Record, directory: Path) -> Run | None:
        """Return the run of `record`, or None if its files in `directory` are invalid or their upload fails."""
        if run := find_run(self.client, experiment_id, record["id"]):
            return run
        expected_hashes = {
            directory / Path(file).name: expected
            for file, expected in record["outputs"].items()
            if file.startswith("outputs/") and not file.endswith(".npy")
        }
        if not all(
            file.is_file() and hash_file_cached(self.layout, file) == expected
            for file, expected in expected_hashes.items()
        ):
            return None  # a file is missing or corrupt, and `dvc repro` will restore it
        files = [file for file in expected_hashes if may_upload(self.settings, record, file)]
        try:
            return log_run(self.client, experiment_id, record, directory, files, self.id)
        except Exception as error:  # a file that the store rejects must not block the other results
            self.errors.append(error)
            return None

    def tag_upstream_runs(self, runs: dict[Path, Run], records: dict[Path, Record]) -> None:
        """Tag each run with `from.<stage>`, the id of each run that wrote one of its inputs."""
        for directory, run in runs.items():
            inputs = records[directory]["inputs"].items()
            tags = {}
            for other_directory, other_run in runs.items():
                other_record = records[other_directory]
                if other_record["outputs"].items() & inputs:
                    tags[f"from.{other_record['stage']}"] = other_run.info.run_id
            set_tags(self.client, run, tags)


def find_run(client: MlflowClient, experiment_id: str, result_id: str) -> Run | None:
    """Return the finished run of `result_id`, if any. An active run is preferred, and a deleted one is restored."""
    # Parsing the id as a number keeps any other text out of the filter.
    query = f"tags.result = '{int(result_id, 16):032x}' and attributes.status = 'FINISHED'"
    matches = client.search_runs([experiment_id], query, ViewType.ALL)
    if not matches:
        return None
    run = min(matches, key=lambda match: (match.info.lifecycle_stage, match.info.run_id))
    if run.info.lifecycle_stage == "deleted":
        client.restore_run(run.info.run_id)
    return run
