"""`stillhouse upgrade` on a project that an earlier release created."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest
from alembic import command
from checks import (
    assert_matches_workspace,
    create_mlflow_client,
    disable_tracking,
    list_runs,
    parse_executed_stages,
    wait_until,
)
from forking import run_forked
from mlflow.store.db.utils import _get_alembic_config, _get_latest_schema_revision
from safetensors.numpy import load_file
from sandbox import CHECKOUT, Sandbox

from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.models.torch_inference import TorchModel

RELEASE_CLI = "python -c 'from stillhouse.cli.main import main; main()'"
RELEASE_COMMIT = "f589fbe"


def read_schema_revision(database):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute("SELECT version_num FROM alembic_version").fetchone()[0]


@pytest.fixture
def old_project(tmp_path):
    """A project that the code of RELEASE_COMMIT created and ran, with edited settings."""
    if subprocess.run(["git", "cat-file", "-e", RELEASE_COMMIT], cwd=CHECKOUT).returncode:
        pytest.skip("this copy of the repository lacks its history")
    release_environment = {"PYTHONPATH": str(tmp_path / "release/src")}
    Sandbox(tmp_path).run(
        f"mkdir release; git -C '{CHECKOUT}' archive {RELEASE_COMMIT} | tar x -C release; {RELEASE_CLI} init project",
        **release_environment,
    )
    project = Sandbox(tmp_path / "project")
    text = (project.root / "params.yaml").read_text().partition("\n  fashion:")[0]
    text = text.replace("repeats: 20", "repeats: 2").replace("test: 3000", "test: 300")
    text = text.replace("temperature: 3.0 #", "temperature: 2.5 # my note;").replace("      alpha: 0.5", "      #")
    text = text.replace("      epochs: 40\n", "      epochs: 40\n      augment: {flip: 0.5, warp_strength: 0.2}\n")
    (project.root / "params.yaml").write_text(text)
    offline_flag = disable_tracking(project.root, tmp_path / "release/stages")  # or each stage would import MLflow
    project.run(f"dvc repro; rm '{offline_flag}'; sh run-stage.sh publish", **release_environment)
    return project


def test_a_released_project_upgrades_and_loses_nothing(old_project):
    project = old_project
    outputs = project.root / "outputs/shapes"
    database = project.root / "mlflow.db"
    results = project.results()
    settings = (project.root / "params.yaml").read_text()
    runs = {run.info.run_id: run.data.metrics for run in list_runs(create_mlflow_client(project))}
    assert len(runs) == 9
    command.downgrade(_get_alembic_config(f"sqlite:///{database}"), "-1")  # as an earlier MLflow left it
    assert read_schema_revision(database) != _get_latest_schema_revision()

    output = run_forked(project, "dvc repro", succeeds=False)
    assert [line for line in output.splitlines() if line.startswith("error") and "`stillhouse upgrade`" in line]
    (project.root / "data/inputs").mkdir(exist_ok=True)
    (project.root / "data/inputs/mine.json").write_text("{}")
    interrupted = project.start("stillhouse upgrade")
    wait_until((project.root / ".stillhouse/before-upgrade-mlflow.db").exists)
    os.killpg(interrupted.pid, signal.SIGKILL)
    interrupted.communicate()
    assert "shapes.teacher.augment.warp_strength, which had no effect" in project.run("stillhouse upgrade")
    upgraded = (project.root / "params.yaml").read_text()
    assert "up to date" in project.run("stillhouse upgrade")
    assert (project.root / "params.yaml").read_text() == upgraded
    assert [line for line in settings.splitlines() if line not in upgraded.splitlines()] == [
        "      augment: {flip: 0.5, warp_strength: 0.2}"
    ]
    assert (project.root / "data/inputs/mine.json").exists()

    assert project.results() == results
    images = np.load(project.root / "data/prepared/shapes/test/images.npy")
    expected = {}
    for stage in ("teacher", "supervised_student", "distill_kl", "distill_hybrid"):
        expected[stage] = load_file(outputs / stage / "logits.safetensors")["test"][0]
        model = TorchModel(outputs / stage / "model.safetensors")
        np.testing.assert_allclose(model.compute_logits(images), expected[stage], atol=1e-4)
    exported = OnnxModel(outputs / "export/student.onnx").compute_logits(images)
    assert any(np.allclose(exported, logits, atol=1e-4) for logits in expected.values())

    assert len(parse_executed_stages(run_forked(project, "dvc repro"))) == 9
    for stage, logits in expected.items():  # the migrated settings train the same models
        np.testing.assert_allclose(load_file(outputs / stage / "logits.safetensors")["test"][0], logits, atol=0.1)
    assert assert_matches_workspace(project)["distill_hybrid"].data.params["alpha"] == "0.1"
    assert (
        runs.items() <= {run.info.run_id: run.data.metrics for run in list_runs(create_mlflow_client(project))}.items()
    )
