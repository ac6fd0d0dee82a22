"""The uses of MLflow's schema and of its private API, which an MLflow release can break."""

import logging
import shutil

import optuna
import pytest
from alembic import command
from mlflow import MlflowClient
from mlflow.store.db.utils import _get_alembic_config

from stillhouse.errors import UserError
from stillhouse.layout import ProjectLayout
from stillhouse.tracking.database import (
    create_database,
    format_sqlite_uri,
    has_outdated_schema,
    open_database,
    upgrade_database,
)
from stillhouse.tracking.store import get_or_create_experiment, update_artifact_locations


def create_layout(directory):
    layout = ProjectLayout(directory, directory)
    layout.cache_directory.mkdir(parents=True)
    return layout


def open_client(layout):
    uri = format_sqlite_uri(layout.database_path)
    return MlflowClient(uri, uri)


def execute_sql(path, statement):
    with open_database(path) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    layout = create_layout(tmp_path_factory.mktemp("template"))
    create_database(layout)
    return layout.database_path


@pytest.fixture
def layout(empty_database, working_directory, monkeypatch):
    monkeypatch.setattr("stillhouse.tracking.store.get_remote_uri", lambda: "")
    layout = create_layout(working_directory / "my project")
    shutil.copy(empty_database, layout.database_path)
    return layout


def test_a_new_database_is_one_file_with_the_latest_schema(empty_database):
    assert [file.name for file in empty_database.parent.rglob("*") if file.is_file()] == ["mlflow.db"]
    assert execute_sql(empty_database, "PRAGMA journal_mode") == [("delete",)]
    assert not has_outdated_schema(empty_database)


def test_an_outdated_database_is_backed_up_and_migrated(layout, capsys):
    command.downgrade(_get_alembic_config(format_sqlite_uri(layout.database_path)), "-1")
    execute_sql(layout.database_path, "INSERT INTO experiments (name, lifecycle_stage) VALUES ('shapes', 'active')")
    assert has_outdated_schema(layout.database_path)

    upgrade_database(layout)

    assert not has_outdated_schema(layout.database_path)
    assert has_outdated_schema(layout.cache_directory / "before-upgrade-mlflow.db")
    assert execute_sql(layout.database_path, "SELECT name FROM experiments") == [("shapes",)]
    assert not list(layout.cache_directory.glob("new-mlflow.db*"))
    assert list(layout.home.parent.iterdir()) == [layout.home]
    assert capsys.readouterr().out.startswith("Migrated mlflow.db")


def test_a_database_from_a_newer_mlflow_is_rejected_and_unchanged(layout):
    execute_sql(layout.database_path, "UPDATE alembic_version SET version_num = 'ffffffffffff'")
    content = layout.database_path.read_bytes()
    with pytest.raises(UserError, match="newer MLflow"):
        upgrade_database(layout)
    assert layout.database_path.read_bytes() == content


def test_every_artifact_location_follows_a_moved_project(layout, working_directory):
    client = open_client(layout)
    experiment_id = get_or_create_experiment(client, layout, "shapes")
    run_id = client.create_run(experiment_id).info.run_id
    model_id = client.create_logged_model(experiment_id, "student", run_id).model_id
    client.create_registered_model("student")
    client.create_model_version("student", f"{layout.artifact_directory.as_uri()}/shapes/model", run_id)
    # The source that the publisher registers. A real one would need the model's files.
    execute_sql(layout.database_path, f"UPDATE model_versions SET source = 'models:/{model_id}'")
    moved = create_layout(working_directory / "moved")
    shutil.copy(layout.database_path, moved.database_path)

    update_artifact_locations(moved)

    client = open_client(moved)
    locations = [
        client.get_experiment(experiment_id).artifact_location,
        client.get_run(run_id).info.artifact_uri,
        client.get_logged_model(model_id).artifact_location,
        client.get_model_version_download_uri("student", "1"),
    ]
    for location in locations:
        assert location.startswith(f"{moved.artifact_directory.as_uri()}/shapes")
    with open_database(moved.database_path) as connection:
        assert layout.artifact_directory.as_uri() not in "".join(connection.iterdump())


def test_mlflow_and_optuna_leave_the_package_logger_enabled(working_directory, capsys):
    """Both use Alembic, whose usual `fileConfig` call disables every existing logger."""
    logger = logging.getLogger("stillhouse.tracking.sync")
    layout = create_layout(working_directory / "project")
    create_database(layout)
    open_client(layout).search_experiments()
    optuna.storages.RDBStorage(format_sqlite_uri(working_directory / "study.db"))
    capsys.readouterr()

    logger.info("first")
    logger.warning("second")

    assert tuple(capsys.readouterr()) == ("first\n", "warning: second\n")
