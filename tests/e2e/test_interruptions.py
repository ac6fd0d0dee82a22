"""Recovery from signals, concurrent edits, a full disk and corrupt files."""

import contextlib
import json
import os
import signal
import sqlite3

import psutil
import pytest
from checks import (
    assert_matches_workspace,
    create_mlflow_client,
    list_runs,
    parse_executed_stages,
    read_output_json,
    suspend_processes,
    wait_until,
)
from filelock import FileLock
from forking import run_forked

STAGE = "supervised_student@shapes"
LONG_TRAINING = {"repeats": 1, "supervised_student.steps": 3000}
FREQUENT_CHECKPOINTS = {"STILLHOUSE_CHECKPOINT_SECONDS": "0.05"}


def start_training(project, targets=STAGE):
    """Start `targets`, and return DVC's process once STAGE has written a new checkpoint."""

    def get_checkpoint_stamps():
        with contextlib.suppress(FileNotFoundError):
            return {(path, path.stat().st_mtime_ns) for path in project.root.glob(".stillhouse/checkpoints/**/seed0")}

    initial_stamps = get_checkpoint_stamps()
    process = project.start(f"dvc repro -s {targets}", **FREQUENT_CHECKPOINTS)
    wait_until(lambda: get_checkpoint_stamps() not in (initial_stamps, set(), None))
    return process


@pytest.mark.usefixtures("offline_tracking")
def test_every_signal_resumes_to_the_same_bytes(project, tmp_path):
    project.set(LONG_TRAINING)
    uninterrupted = project.copy_to(tmp_path / "unbroken")
    run_forked(uninterrupted, "sh run-stage.sh supervised_student shapes")
    for targets, kill, signal_number in (
        (f"check {STAGE}", os.killpg, signal.SIGINT),  # after `check`, the stage runs in a worker of the fork server
        (f"check {STAGE}", os.killpg, signal.SIGTERM),
        (STAGE, os.kill, signal.SIGKILL),
    ):
        process = start_training(project, targets)
        kill(process.pid, signal_number)
        process.communicate()
        assert not (project.root / "outputs/shapes/supervised_student/record.json").exists()
    assert "resuming at step" in run_forked(project, f"dvc repro {STAGE}")
    assert project.results() == uninterrupted.results()


@pytest.mark.usefixtures("offline_tracking")
def test_an_edit_during_a_stage_is_never_recorded_and_its_checkpoint_never_used(project):
    project.set(LONG_TRAINING)
    for edit in (
        lambda: project.set({"supervised_student.learning_rate": 0.02}),
        lambda: project.append("stages/student.py", "EDITED = 1\n"),
    ):
        process = start_training(project)
        with suspend_processes(process):
            edit()
        output = process.communicate()[0]
        assert "changed while it ran" in output
        assert "resuming" not in output
        assert STAGE in json.loads(run_forked(project, "dvc status --json"))
    assert "resuming" not in run_forked(project, f"dvc repro {STAGE}", imports_project=True)
    settings = read_output_json(project, "shapes/supervised_student/record.json")["settings"]
    assert settings["supervised_student"]["learning_rate"] == 0.02


@pytest.mark.usefixtures("offline_tracking")
def test_code_edited_while_it_is_being_imported_leaves_no_checkpoint(project):
    project.set({"repeats": 1})
    script = project.root / "stages/student.py"
    script.write_text(f"import os; os.system(os.environ.get('IMPORT_COMMAND', ''))\n{script.read_text()}")
    edit = "echo 'EDITED = 1' >> src/stillhouse/training/objective.py"
    output = project.run(
        f"dvc repro -s {STAGE}", succeeds=False, IMPORT_COMMAND=edit, STILLHOUSE_CHECKPOINT_SECONDS="0"
    )
    assert "changed while it ran" in output
    assert "resuming" not in run_forked(project, "git checkout src", f"dvc repro -s {STAGE}", imports_project=True)


@pytest.mark.usefixtures("offline_tracking")
def test_an_edit_that_races_with_dvc_hashing_is_detected_by_the_next_repro(project):
    project.set({"supervised_student.steps": 11})
    run_forked(project, f"dvc commit -f {STAGE}")  # as DVC then does: it records new settings with the old result
    assert parse_executed_stages(run_forked(project, f"dvc repro {STAGE}")) == {STAGE}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_publisher_is_replaced_and_none_outlives_the_run(project, signal_number):
    def list_publishers():
        return [
            process
            for process in psutil.process_iter(["cmdline", "cwd"])
            if process.info["cwd"] == str(project.root) and "stillhouse.tracking" in process.info["cmdline"]
        ]

    project.set({"prepare.seed": 1})
    with FileLock(project.root / ".stillhouse/locks/mlflow"):  # so that the signal arrives while a request is pending
        process = project.start("dvc repro -s prepare@shapes")
        wait_until(lambda: any(project.root.glob(".stillhouse/mailboxes/*.json")))
        [publisher] = list_publishers()
        publisher.send_signal(signal_number)
    output = process.communicate(timeout=120)[0]
    assert ("does not respond" in output) == ("warning" in output) == (signal_number == signal.SIGSTOP)
    [run] = [run for run in list_runs(create_mlflow_client(project)) if run.info.run_name == "prepare"]
    assert run.data.tags["result"] == read_output_json(project, "shapes/prepare/record.json")["id"]
    wait_until(lambda: not list_publishers(), timeout=5)


def test_tracking_recovers_from_kills_during_database_creation_and_run_logging(project):
    def count_running_runs():
        with contextlib.closing(sqlite3.connect(project.root / "mlflow.db", timeout=30)) as database:
            return database.execute("SELECT count(*) FROM runs WHERE status = 'RUNNING'").fetchone()[0]

    (project.root / "mlflow.db").unlink()
    (project.root / ".stillhouse/new-mlflow.db").write_bytes(b"SQLite format 3\0 and no more")  # as a kill leaves it
    process = project.start("dvc repro")
    wait_until(lambda: (project.root / "mlflow.db").exists() and count_running_runs())
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    run_forked(project, "dvc repro")
    assert_matches_workspace(project)


@pytest.mark.usefixtures("offline_tracking")
def test_a_full_disk_is_reported_and_the_next_run_succeeds(project):
    project.set({"score.views": 200})
    output = project.run("ulimit -f 4000; dvc repro score@shapes", succeeds=False)  # writes fail past 4 MB
    assert "error: the disk is full" in output
    run_forked(project, "dvc repro score@shapes")
    assert read_output_json(project, "shapes/score/record.json")["metrics"]["stored_views"] == 12060


@pytest.mark.usefixtures("offline_tracking")
def test_corrupt_files_are_reported_and_restored(project, built_project):
    for corrupt_path in ("data/prepared/shapes/val/images.npy", "outputs/shapes/teacher/model.safetensors"):
        with (project.root / corrupt_path).open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"oops")
        assert f"error: {corrupt_path} is damaged" in run_forked(
            project, "sh run-stage.sh score shapes", succeeds=False
        )
        run_forked(project, "dvc repro")
        assert project.results() == built_project.results()


@pytest.mark.usefixtures("offline_tracking")
def test_repair_clears_what_a_kill_inside_dvc_leaves(project):
    lock = project.root / "dvc.lock"
    lock.write_text(lock.read_text().rpartition("deps:")[0] + "dep")
    (project.root / ".dvc/tmp/rwlock").write_text("")
    assert parse_executed_stages(run_forked(project, "stillhouse repair", "dvc repro")) == set()
