"""Synchronise MLflow with the workspace, and queue results while it fails. MLflow is imported only when needed."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stillhouse.config import ProjectConfig, load_params
from stillhouse.errors import UserError, describe_error
from stillhouse.files import hash_value, read_json, write_atomic, write_json
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.graph import build_stage_graph
from stillhouse.pipeline.records import Record, load_record, load_records
from stillhouse.tracking import get_publisher_lock, get_remote_uri

logger = logging.getLogger(__name__)

OFFLINE_FLAG_NAME = "tracking-failed"  # the name of the flag file that suspends publishing after a failure


def sync_tracking_store(layout: ProjectLayout) -> None:
    """Publish the workspace's and the queued records. A failure logs one warning, and a later call publishes them."""
    try:
        params = load_params(layout.params_path)
    except UserError:  # edited while a stage ran, which that stage reports
        return
    records = load_current_records(layout, params)
    state_path = layout.state_directory / "published.json"
    is_local = not get_remote_uri() and layout.database_path.exists()  # any other store has to be queried
    is_up_to_date = (
        is_local and not list_queued_results(layout) and read_json(state_path) == hash_state(layout, records)
    )
    if is_up_to_date or is_offline(layout):
        return
    with warn_on_failure(layout), get_publisher_lock(layout):
        from stillhouse.tracking.publisher import Publisher

        queued_directories = list_queued_results(layout)
        is_complete = Publisher(layout, params.tracking).publish_records(records, load_records(queued_directories))
        for directory in queued_directories:
            shutil.rmtree(directory)
        write_json(state_path, hash_state(layout, records) if is_complete else False)


def create_missing_store(layout: ProjectLayout) -> None:
    """Create the project's database if it is missing. That takes seconds, which `check` spends on one core anyway."""
    if get_remote_uri() or layout.database_path.exists() or is_offline(layout):
        return
    with warn_on_failure(layout), get_publisher_lock(layout):
        from stillhouse.tracking.store import create_client

        create_client(layout)


def publish_result(layout: ProjectLayout, directory: Path) -> None:
    """Synchronise after a stage has written `directory`, and queue that result if the store is unavailable."""
    sync_tracking_store(layout)
    if is_offline(layout):
        queue_result(layout, directory)


def load_current_records(layout: ProjectLayout, params: ProjectConfig) -> dict[Path, Record]:
    """Load the records of the stages that `params` defines. A removed student's files remain, and are ignored."""
    directories = []
    for dataset, settings in params.datasets.items():
        directories += [layout.get_output_directory(dataset) / name for name in build_stage_graph(dataset, settings)]
    return load_records(directories)


def hash_state(layout: ProjectLayout, records: dict[Path, Record]) -> str:
    """Hash the ids of `records` and the database's stat metadata. While this is unchanged, so is the store."""
    stats = map(Path.stat, layout.root.glob("mlflow.db*"))
    database_state = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
    result_ids = [record["id"] for record in records.values()]
    return hash_value([str(layout.home), get_remote_uri(), database_state, result_ids])


def queue_result(layout: ProjectLayout, directory: Path) -> None:
    """Copy the result in `directory` to the outbox, since it may be overwritten before the store is available."""
    record = load_record(directory)
    if not record:
        return
    queued_directory = layout.cache_directory / "outbox" / record["id"]
    if queued_directory.exists():
        return
    temporary_directory = queued_directory.with_suffix(f".{os.getpid()}")
    shutil.copytree(directory, temporary_directory, ignore=shutil.ignore_patterns("*.npy"), dirs_exist_ok=True)
    with suppress(OSError):  # another process has queued the same result
        temporary_directory.replace(queued_directory)


def list_queued_results(layout: ProjectLayout) -> list[Path]:
    """List the outbox without the incomplete copies, which have a suffix."""
    return [directory for directory in sorted(layout.cache_directory.glob("outbox/*")) if not directory.suffix]


def is_offline(layout: ProjectLayout) -> bool:
    return (layout.state_directory / OFFLINE_FLAG_NAME).exists()


def reset_offline_flag(layout: ProjectLayout) -> None:
    """Enable publishing again. Each `dvc repro` does this once, so that it retries an unavailable store once."""
    (layout.state_directory / OFFLINE_FLAG_NAME).unlink(missing_ok=True)


@contextmanager
def warn_on_failure(layout: ProjectLayout, retry_command: str = "dvc repro") -> Iterator[None]:
    """Turn any exception into a warning that names `retry_command`, and set the offline flag."""
    try:
        yield
    except Exception as error:
        message = describe_error(error) or f"{type(error).__name__}: {error}"
        reason = remove_credentials(message).splitlines()[0][:200]
        logger.warning(
            f"could not log to MLflow ({reason}). "
            f"Results are safe: once that is fixed, the next `{retry_command}` logs them."
        )
        with suppress(OSError):
            write_atomic(layout.state_directory / OFFLINE_FLAG_NAME, "")


def remove_credentials(text: str) -> str:
    """Remove the tracking URI's password, and the user information and the query of any URL, from `text`."""
    if match := re.search(r"://(.*)@", get_remote_uri()):
        user_info = match[1]
        secret = user_info.rpartition(":")[2] or user_info
        text = text.replace(match[0], "://").replace(secret, "***")
    return re.sub(r"(://)\S*@|\?\S+", r"\1", text)
