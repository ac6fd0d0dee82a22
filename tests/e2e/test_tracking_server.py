"""Publishing to an MLflow server that is unresponsive at first, and then slow."""

import os
import select
import signal
import socket
import socketserver
import threading
import time
import urllib.request

from checks import (
    assert_matches_workspace,
    create_mlflow_client,
    find_free_port,
    format_stage_names,
    is_listening,
    list_runs,
    parse_executed_stages,
    wait_until,
)
from forking import run_forked

SECRET = "s3cr3t-word"
TIMEOUT_SECONDS = 5


class DelayingProxyHandler(socketserver.BaseRequestHandler):
    """A TCP proxy that delays the first model upload for longer than TIMEOUT_SECONDS."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as server:
            peers = {self.request: server, server: self.request}
            while True:
                readable, _, _ = select.select(peers, [], [])
                sender = readable[0]
                data = sender.recv(2**16)
                if not data:
                    return
                peers[sender].sendall(data)
                if data.startswith(b"PUT") and b"model.safetensors HTTP" in data and not self.server.has_delayed:
                    self.server.has_delayed = True
                    time.sleep(TIMEOUT_SECONDS + 0.5)


def start_delaying_proxy(port, upstream_port):
    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", port), DelayingProxyHandler)
    proxy.upstream_port = upstream_port
    proxy.has_delayed = False
    proxy.daemon_threads = True
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    return proxy


def test_queued_runs_reach_a_slow_server_after_an_outage_and_the_password_never_leaks(project, built_project, tmp_path):
    port = find_free_port()
    server_uri = f"http://127.0.0.1:{port}"
    project.environment["MLFLOW_TRACKING_URI"] = f"http://me:{SECRET}@127.0.0.1:{port}"
    project.environment["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(TIMEOUT_SECONDS)
    project.run("rm -r mlflow.db mlartifacts")
    project.set({"distill_kl.temperature": 2.0})
    with socket.create_server(("127.0.0.1", port)):  # accepts, and never responds
        output = run_forked(project, "dvc repro")
    assert parse_executed_stages(output) == format_stage_names("distill_kl", "export", "report")
    assert output.count("could not log to MLflow") == 1
    output += project.run("dvc exp run --temp -n hot -S datasets.shapes.distill_kl.temperature=9 distill_kl")
    assert output.count("could not log to MLflow") == 2

    server = project.start(
        f"mkdir ../server; cd ../server; mlflow server --port {port} --workers 1 >log 2>&1",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        MLFLOW_TRACKING_URI="",
    )
    try:
        wait_until(lambda: is_listening(port))
        urllib.request.urlopen(f"{server_uri}/api/2.0/mlflow/experiments/get?experiment_id=0")  # a slow first request
        proxy_port = find_free_port()
        proxy = start_delaying_proxy(proxy_port, upstream_port=port)
        output += project.run("dvc repro", MLFLOW_TRACKING_URI=f"http://me:{SECRET}@127.0.0.1:{proxy_port}")
        proxy.shutdown()
        assert proxy.has_delayed
        runs = assert_matches_workspace(project, server_uri)
        client = create_mlflow_client(project, server_uri)
        uploaded = {file.path for file in client.list_artifacts(runs["report"].info.run_id)}
        assert uploaded & {"index.html", "without_photos.html"} == {"without_photos.html"}
        [experiment_run] = [run for run in list_runs(client) if run.data.tags.get("dvc_experiment") == "hot"]
        assert (experiment_run.data.params["temperature"], experiment_run.data.tags["from.score"]) == (
            "9.0",
            runs["score"].info.run_id,
        )
        assert "metrics.json" in {file.path for file in client.list_artifacts(experiment_run.info.run_id)}

        client.delete_experiment(runs["report"].info.experiment_id)
        project.set({"distill_kl.temperature": 3.0})
        output += run_forked(project, "dvc repro")
        assert assert_matches_workspace(project, server_uri)["distill_kl"].data.params["temperature"] == "3.0"
        assert len(list_runs(client)) == 13
    finally:
        os.killpg(server.pid, signal.SIGKILL)
    assert output.count("could not log to MLflow") == 2
    assert not (project.root / "mlflow.db").exists()
    assert SECRET not in output
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
