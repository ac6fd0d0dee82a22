"""Distributed training and scoring, with two nodes or two processes on loopback."""

import ipaddress

import numpy as np
import pytest
from checks import find_free_port, suspend_processes, wait_until
from forking import run_forked
from safetensors.numpy import load_file

# Odd sizes, so that the two ranks get slices of different sizes.
ODD_SIZES = {"repeats": 1, "distill_hybrid.batch_size": 31, "prepare.train": 61, "prepare.test": 301}
FREQUENT_CHECKPOINTS = {"STILLHOUSE_CHECKPOINT_SECONDS": "0.05"}
MODEL_WITH_BATCH_NORM_AND_UNUSED_HEAD = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        self.unused_head = nn.Linear(8, 3)

    def forward(self, images):
        return self.layers(images)
"""


def start_nodes(project, stage):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    commands = f"dvc repro -s {stage}@shapes", f"stillhouse join {stage}@shapes --node 1"
    return [project.start(command, **address, **FREQUENT_CHECKPOINTS) for command in commands]


def wait_for_nodes(nodes):
    output = "".join(node.communicate(timeout=120)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], output
    assert "Error" not in output
    return output


def has_checkpoint(project):
    return any(project.root.glob(".stillhouse/checkpoints/**/seed0"))


@pytest.mark.usefixtures("offline_tracking")
def test_two_nodes_match_one_process(project, tmp_path):
    project.set({"precision": "fp32"}, "compute.")
    project.set(ODD_SIZES)
    run_forked(project, "dvc repro distill_hybrid@shapes")
    cluster = project.copy_to(tmp_path / "cluster")
    cluster.set({"nodes": 2}, "compute.")
    for stage in ("score", "distill_hybrid"):
        wait_for_nodes(start_nodes(cluster, stage))

    single_outputs = project.root / "outputs/shapes"
    cluster_outputs = cluster.root / "outputs/shapes"
    for name in ("images", "logits", "features"):
        expected = np.load(single_outputs / f"score/{name}.npy")
        np.testing.assert_allclose(np.load(cluster_outputs / f"score/{name}.npy"), expected, atol=1e-2)
    for file in ("model", "logits"):
        expected = load_file(single_outputs / f"distill_hybrid/{file}.safetensors")
        for name, value in load_file(cluster_outputs / f"distill_hybrid/{file}.safetensors").items():
            np.testing.assert_allclose(value, expected[name], atol=1e-3)


@pytest.mark.usefixtures("offline_tracking")
def test_a_killed_node_ends_the_job_and_the_next_run_resumes_to_the_same_bytes(project, tmp_path):
    (project.root / "mine.py").write_text(MODEL_WITH_BATCH_NORM_AND_UNUSED_HEAD)
    project.set({"teacher.model": {"architecture": "mine:Net"}, "teacher.epochs": 600})
    uninterrupted = project.copy_to(tmp_path / "unbroken")
    uninterrupted.set({"processes": 2}, "compute.")
    job = uninterrupted.start("dvc repro teacher@shapes", **FREQUENT_CHECKPOINTS)
    wait_until(lambda: has_checkpoint(uninterrupted))
    with suspend_processes(job) as processes:
        connections = [connection for process in processes for connection in process.net_connections()]
    listening_addresses = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
    assert listening_addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in listening_addresses)
    assert "Warning" not in job.communicate()[0]

    project.set({"nodes": 2}, "compute.")
    first, second = start_nodes(project, "teacher")
    wait_until(lambda: has_checkpoint(project))
    with suspend_processes(second) as processes:
        next(process for process in processes if process.environ().get("RANK") == "1").kill()
    assert "error: process 1 of teacher@shapes was killed by SIGKILL" in second.communicate()[0]
    assert "error: process 0 of teacher@shapes lost contact" in first.communicate()[0]
    assert first.returncode

    assert "resuming at step" in wait_for_nodes(start_nodes(project, "teacher"))
    assert project.results("outputs/shapes/teacher") == uninterrupted.results("outputs/shapes/teacher")
