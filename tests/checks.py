"""Assertions and helpers of the end-to-end tests, for DVC's output, MLflow's runs, processes and ports."""

import contextlib
import json
import os
import re
import socket
import time

import psutil
from mlflow import MlflowClient
from mlflow.entities import ViewType

from stillhouse.pipeline.fork_server import is_running
from stillhouse.tracking.sync import OFFLINE_FLAG_NAME


def parse_executed_stages(output):
    """The stages that `output` shows as executed rather than restored, except `check` and `publish`."""
    return set(re.findall(r"(?m)^(\w+@\w+): .*done in ", output))


def format_stage_names(*names):
    return {f"{name}@shapes" for name in names}


def read_output_json(project, path):
    return json.loads((project.root / "outputs" / path).read_text())


def create_mlflow_client(project, uri=None):
    # A unique query string, since MLflow caches connections by URI and tests replace the database file.
    return MlflowClient(uri or f"sqlite:///{project.root}/mlflow.db?timeout={30 + time.time() % 1}")


def list_runs(client, view=ViewType.ACTIVE_ONLY):
    return client.search_runs([client.get_experiment_by_name("shapes").experiment_id], run_view_type=view)


def assert_matches_workspace(project, uri=None):
    """Assert that each record.json has exactly one finished, current MLflow run. Returns those runs by stage."""
    client = create_mlflow_client(project, uri)
    runs = list_runs(client)
    assert not [run for run in list_runs(client, ViewType.ALL) if run.info.status == "RUNNING"]
    records = {
        path.parent.name: json.loads(path.read_text()) for path in project.root.glob("outputs/shapes/*/record.json")
    }
    current_runs = [run for run in runs if run.data.tags.get("current") == "true"]
    assert sorted(run.info.run_name for run in current_runs) == sorted(records)
    runs_by_stage = {run.info.run_name: run for run in current_runs}
    for stage, run in runs_by_stage.items():
        run_ids = [other.info.run_id for other in runs if other.data.tags["result"] == records[stage]["id"]]
        assert run_ids == [run.info.run_id]
        assert run.info.status == "FINISHED"
        assert records[stage]["metrics"].items() <= run.data.metrics.items()
        assert {"mlflow.source.git.commit", "data_hash", "version.torch"} <= run.data.tags.keys()
    for stage, parent in (("score", "teacher"), ("distill_kl", "score"), ("export", "distill_hybrid")):
        assert runs_by_stage[stage].data.tags[f"from.{parent}"] == runs_by_stage[parent].info.run_id
    return runs_by_stage


def disable_tracking(root, stages_directory):
    """Set the offline flag and stop the check stage from clearing it, so results are queued. Returns its path."""
    check_script = stages_directory / "check.py"
    # The release that test_upgrade.py starts from names the function `try_again`.
    source, count = re.subn(r"(?m)^ +(try_again|reset_offline_flag)\(.*\)\n", "", check_script.read_text())
    assert count == 1, f"{check_script} has {count} calls that clear the offline flag"
    check_script.write_text(source)
    flag_path = root / ".stillhouse" / OFFLINE_FLAG_NAME
    flag_path.parent.mkdir(exist_ok=True)
    flag_path.touch()
    return flag_path


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after timeout={timeout} seconds"
        time.sleep(0.01)


def list_descendants(job):
    """Includes the fork server and its workers, whose parent has exited, but which stay in the session of `job`."""
    processes = set()
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == job.pid:
                processes |= {process, *process.children(recursive=True)}
    return [process for process in processes if process.pid != job.pid and is_running(process.pid)]


@contextlib.contextmanager
def suspend_processes(job):
    """Suspend and yield the descendants of `job`, so that it cannot finish early on a fast machine."""
    processes = list_descendants(job)
    for process in processes:
        process.suspend()
    yield processes
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
