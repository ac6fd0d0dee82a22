"""The local MLflow store stays consistent with the workspace, and its logged models load."""

import json
import os
import shutil
import signal
import sqlite3
import urllib.request
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
from alembic import command
from checks import (
    assert_matches_workspace,
    create_mlflow_client,
    find_free_port,
    is_listening,
    list_runs,
    parse_executed_stages,
    read_output_json,
    wait_until,
)
from forking import run_forked
from mlflow.store.db.utils import _get_alembic_config
from sandbox import Sandbox

LOAD_MODELS_SCRIPT = """
import json, mlflow, numpy as np
images, labels = (np.load(f"data/prepared/shapes/test/{name}.npy") for name in ("images", "labels"))
accuracies = {}
for run in mlflow.search_runs(experiment_names=["shapes"], filter_string="tags.current = 'true'", output_format="list"):
    if "test_accuracy" in run.data.metrics:
        model = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
        logits = [model.predict(rows) for rows in (images[:1], images[1:])]
        logits = np.concatenate([part["logits"] if isinstance(part, dict) else part for part in logits])
        accuracies[run.info.run_name] = float((logits.argmax(1) == labels).mean())
print(json.dumps(accuracies))
"""


def test_artifacts_load_after_a_move_and_the_old_directory_is_not_recreated(project, tmp_path):
    run_forked(project, "sh run-stage.sh publish")
    moved = Sandbox(project.root.rename(tmp_path / "moved 100% ü"))
    moved.set({"baseline_student.steps": 11})
    run_forked(moved, "dvc repro -s baseline_student@shapes", "git checkout params.yaml", "dvc repro")
    assert not project.root.exists()

    (moved.root / "load.py").write_text(LOAD_MODELS_SCRIPT)
    accuracies = json.loads(moved.run("python load.py").splitlines()[-1])
    assert len(accuracies) == 6
    for stage, accuracy in accuracies.items():
        assert abs(accuracy - read_output_json(moved, f"shapes/{stage}/metrics.json")["test_accuracy"]) < 1e-6
    assert not list(moved.root.glob("mlartifacts/**/*.pkl"))


def test_deleted_runs_experiments_and_databases_are_restored(project):
    client = create_mlflow_client(project)
    run = assert_matches_workspace(project)["teacher"]
    assert len({point.timestamp for point in client.get_metric_history(run.info.run_id, "val_accuracy")}) == 10
    for delete in (
        lambda: client.delete_run(run.info.run_id),
        lambda: client.delete_experiment(run.info.experiment_id),
        (project.root / "mlflow.db").unlink,
    ):
        delete()
        run_forked(project, "sh run-stage.sh publish")
        assert_matches_workspace(project)
        assert len(list_runs(create_mlflow_client(project))) == 9


def test_a_deleted_shipped_model_is_logged_again(project):
    client = create_mlflow_client(project)
    deleted_id = client.get_model_version_by_alias("shapes-student", "current").source.removeprefix("models:/")
    client.delete_logged_model(deleted_id)
    assert "warning" not in run_forked(project, "sh run-stage.sh publish")
    model_id = client.get_model_version_by_alias("shapes-student", "current").source.removeprefix("models:/")
    assert model_id != deleted_id
    assert client.get_logged_model(model_id).status == "READY"


def test_a_result_that_a_targeted_repro_restores_becomes_current(project):
    original_run_id = assert_matches_workspace(project)["export"].info.run_id
    project.set({"supervised_student.steps": 11})
    run_forked(project, "dvc repro report@shapes")
    assert assert_matches_workspace(project)["export"].info.run_id != original_run_id
    assert parse_executed_stages(project.run("git checkout params.yaml; dvc repro report@shapes")) == set()
    assert assert_matches_workspace(project)["export"].info.run_id == original_run_id
    assert (
        create_mlflow_client(project).get_model_version_by_alias("shapes-student", "current").run_id == original_run_id
    )


def test_a_locked_database_gives_one_warning(project):
    project.set({"distill_kl.temperature": 2.0})
    with closing(sqlite3.connect(project.root / "mlflow.db", isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        output = run_forked(project, "dvc repro -s distill_kl@shapes")
    assert output.count("could not log to MLflow") == 1
    assert "locked" in output
    assert "Traceback" not in output


def test_a_server_of_mlflow_2_is_refused_before_any_work(project, tmp_path):
    (tmp_path / "version").write_text("2.22.0")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.handle_request, daemon=True).start()
        project.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{server.server_port}"
        assert "names a server of MLflow 2.22.0" in run_forked(project, "sh run-stage.sh check", succeeds=False)


def test_a_database_of_another_schema_names_the_remedy(project):
    command.downgrade(_get_alembic_config(f"sqlite:///{project.root}/mlflow.db"), "-1")
    assert "run `stillhouse upgrade`" in run_forked(project, "sh run-stage.sh publish")


def test_databricks_is_refused_before_any_work(project):
    project.environment["MLFLOW_TRACKING_URI"] = "databricks://profile"
    output = run_forked(project, "sh run-stage.sh check", succeeds=False)
    assert output.startswith("error: MLFLOW_TRACKING_URI names Databricks")


def test_runs_have_distinct_colors_and_models_have_distinct_names(built_project):
    client = create_mlflow_client(built_project)
    runs = assert_matches_workspace(built_project)
    training_runs = [
        run for name, run in runs.items() if (built_project.root / "outputs/shapes" / name / "history.csv").exists()
    ]
    assert len({run.data.tags["mlflow.runColor"] for run in [*training_runs, runs["export"]]}) == 6
    # MLflow charts a lone value as a bar only at step 0.
    assert [point.step for point in client.get_metric_history(runs["teacher"].info.run_id, "test_accuracy")] == [0]

    shipped = read_output_json(built_project, "shapes/export/metrics.json")["source"]
    models = client.search_logged_models([runs["export"].info.experiment_id])
    assert {model.name for model in models} == {f"shipped-{shipped}", *(run.info.run_name for run in training_runs)}
    assert client.get_model_version_by_alias("shapes-student", "current").description.startswith(f"{shipped}, as ")


def test_the_registered_student_is_served(project):
    run_forked(project, "sh run-stage.sh publish")
    port = find_free_port()
    server = project.start(f"mlflow models serve -m models:/shapes-student@current --env-manager local --port {port}")
    try:
        assert any("startup complete" in line for line in server.stdout)
        images = np.load(project.root / "data/prepared/shapes/test/images.npy")
        labels = np.load(project.root / "data/prepared/shapes/test/labels.npy")
        body = json.dumps({"inputs": images.tolist()}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        wait_until(lambda: is_listening(port))
        logits = json.load(urllib.request.urlopen(request))["predictions"]["logits"]
        assert (np.argmax(logits, 1) == labels).mean() == read_output_json(project, "shapes/export/metrics.json")[
            "test_accuracy"
        ]
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def test_queued_experiments_run_their_own_code_and_keep_their_runs(project, built_project):
    (project.root / "mlflow.db").unlink()
    shutil.rmtree(project.root / "mlartifacts")
    run_forked(project, "dvc exp run --queue -n cool -S datasets.shapes.distill_kl.temperature=1.5 distill_kl@shapes")
    run_forked(project, "dvc exp run --queue -n warm -S datasets.shapes.distill_kl.temperature=5 distill_kl@shapes")
    project.append("src/stillhouse/losses/responses/kl.py", "raise SystemExit('the live code ran')\n")
    # Into a file: DVC's queue can leave an idle worker behind, which would hold a pipe open.
    project.run("dvc exp run --run-all -j 2 > ../queue.log 2>&1; git checkout src")
    output = project.run("dvc exp run --temp -n hot -S datasets.shapes.distill_kl.temperature=9 distill_kl@shapes")
    assert parse_executed_stages(output) == {"distill_kl@shapes"}

    client = create_mlflow_client(project)
    experiment_runs = {
        run.data.tags["dvc_experiment"]: run for run in list_runs(client) if "dvc_experiment" in run.data.tags
    }
    temperatures = {name: run.data.params["temperature"] for name, run in experiment_runs.items()}
    assert temperatures == {"cool": "1.5", "warm": "5.0", "hot": "9.0"}
    for run in experiment_runs.values():
        assert "metrics.json" in {file.path for file in client.list_artifacts(run.info.run_id)}
    assert project.results() == built_project.results()

    assert "distill_kl@shapes" not in parse_executed_stages(run_forked(project, "dvc exp apply warm", "dvc repro"))
    assert assert_matches_workspace(project)["distill_kl"].info.run_id == experiment_runs["warm"].info.run_id
