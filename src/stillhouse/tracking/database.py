"""Create the project's SQLite database for MLflow, and migrate it when MLflow's schema changes.

An interruption of either would leave a corrupt database, so both work on a copy that then replaces the original.
"""

import logging
import sqlite3
import uuid
import warnings
from contextlib import closing
from pathlib import Path

import mlflow.db
from alembic.util import CommandError
from mlflow.store.db.utils import _get_latest_schema_revision
from sqlalchemy import URL
from sqlalchemy.exc import SADeprecationWarning

from stillhouse.errors import UserError, exit_on_user_error
from stillhouse.layout import ProjectLayout, get_project_layout
from stillhouse.tracking import get_publisher_lock

logger = logging.getLogger("stillhouse.tracking.database")  # `__name__` is "__main__" under `stillhouse upgrade`

BUSY_TIMEOUT_SECONDS = 30


def create_database(layout: ProjectLayout) -> None:
    """Create mlflow.db with the installed MLflow's schema. The caller holds the publisher lock."""
    temporary_path = reset_temporary_path(layout)
    for stale_journal in layout.home.glob("mlflow.db-*"):
        stale_journal.unlink()
    # In memory, the migrations do not wait for the disk. The shared cache lets MLflow's connection use this database.
    memory_uri = f"file:{uuid.uuid4().hex}?mode=memory&cache=shared"
    with closing(sqlite3.connect(memory_uri, uri=True)) as source, open_database(temporary_path) as target:
        # SQLAlchemy warns that its default pool for this URI will change. Either pool works.
        with warnings.catch_warnings(action="ignore", category=SADeprecationWarning):
            run_migrations(f"sqlite:///{memory_uri}&uri=true")
        source.backup(target)
    temporary_path.replace(layout.database_path)


def upgrade_database(layout: ProjectLayout) -> None:
    """Migrate mlflow.db if its schema is outdated, and keep a backup in the cache directory."""
    with get_publisher_lock(layout):
        if not layout.database_path.stat().st_size or not has_outdated_schema(layout.database_path):
            return
        copy_database(layout.database_path, layout.cache_directory / "before-upgrade-mlflow.db")
        temporary_path = reset_temporary_path(layout)
        copy_database(layout.database_path, temporary_path)
        try:
            run_migrations(format_sqlite_uri(temporary_path))
        except CommandError as error:
            raise UserError(f"mlflow.db may be from a newer MLflow than the one installed: {error}") from None
        copy_database(temporary_path, layout.database_path)
        temporary_path.unlink()
    logger.info(f"Migrated mlflow.db to this MLflow's schema. The earlier one is in {layout.cache_directory}.")


def has_outdated_schema(path: Path) -> bool:
    """Return whether the schema revision of the database at `path` differs from the installed MLflow's."""
    with open_database(path) as connection:
        [(revision,)] = connection.execute("SELECT version_num FROM alembic_version")
    # MLflow has no public, read-only check: opening a client on an outdated database can migrate it in place.
    return revision != _get_latest_schema_revision()


def run_migrations(uri: str) -> None:
    """Run `mlflow db upgrade` in this process. On an empty database, it creates the tables."""
    assert mlflow.db.upgrade.callback
    mlflow.db.upgrade.callback(uri)  # not through Click's `main`, which turns KeyboardInterrupt into Abort


def format_sqlite_uri(path: Path) -> str:
    return URL.create("sqlite", database=str(path)).render_as_string()


def open_database(path: Path) -> closing[sqlite3.Connection]:
    """Return a context manager that closes the connection on exit, and does not commit."""
    return closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS))


def copy_database(source: Path, target: Path) -> None:
    """Overwrite `target` with `source` in one transaction."""
    with open_database(source) as reader, open_database(target) as writer:
        reader.backup(writer)


def reset_temporary_path(layout: ProjectLayout) -> Path:
    """Return the path for a temporary database, after removing the files that an interrupted call left there."""
    for stale_file in layout.cache_directory.glob("new-mlflow.db*"):
        stale_file.unlink()
    return layout.cache_directory / "new-mlflow.db"


if __name__ == "__main__":
    with exit_on_user_error():
        upgrade_database(get_project_layout())
