"""Run a stage's script in several processes under torchrun. This module is also each worker's entry point."""

import os
import sys
from datetime import timedelta
from pathlib import Path

from stillhouse.config import load_params
from stillhouse.errors import UserError, exit_on_user_error
from stillhouse.files import hash_value, read_json, write_json
from stillhouse.layout import ProjectLayout, get_project_layout
from stillhouse.pipeline.process_settings import (
    exit_with_parent,
    exit_without_cleanup,
    raise_gc_threshold,
    reuse_freed_memory,
)
from stillhouse.pipeline.stage_context import Metrics, StageContext
from stillhouse.pipeline.stage_runner import find_node, load_script, resolve_stage

DEFAULT_MASTER_PORT = 29500
PROCESS_GROUP_TIMEOUT = timedelta(minutes=10)
# References that keep node 0's store open. torchrun closes it before the other nodes exit, and they report a crash.
OPEN_STORES: list[object] = []


def run_on_cluster(stage: StageContext, node_rank: int = 0) -> Metrics:
    """Run this node's workers for `stage`. `dvc repro` is node 0, and the other nodes call `join_cluster`."""
    import torch
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    compute = stage.compute
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // compute.processes)))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP warns when it finds no unused parameter
    if compute.nodes == 1:
        rendezvous_options, init_method = configure_file_rendezvous(stage.checkpoint_directory)
    else:
        rendezvous_options, init_method = configure_tcp_rendezvous(compute.nodes, node_rank)
    size_options = [f"--nnodes={compute.nodes}", f"--nproc-per-node={compute.processes}"]
    worker_command = ["-m", __name__, stage.name, stage.dataset, stage.key, init_method]
    try:
        torchrun([*size_options, *rendezvous_options, *worker_command])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        cause = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed (see above)"
        raise UserError(f"process {rank} of {stage.title} {cause}. Run again to resume from the checkpoint.") from None
    return read_json(stage.checkpoint_directory / "metrics.json", {})


def configure_file_rendezvous(directory: Path) -> tuple[list[str], str]:
    """Return torchrun's options and the workers' `init_method` for a single node.

    torchrun's TCP store listens on every interface, so a single node uses files in `directory` and loopback instead.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for stale_file in directory.glob("meeting*"):
        stale_file.unlink()
    store_path = (directory / "meeting").resolve()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    options = ["--rdzv-backend=c10d", f"--rdzv-endpoint={store_path}", "--rdzv-conf=store_type=file"]
    return options, f"file://{store_path}-workers"


def configure_tcp_rendezvous(node_count: int, node_rank: int) -> tuple[list[str], str]:
    """Return torchrun's options and the workers' `init_method` for several nodes. Node 0 opens the store."""
    from torch.distributed import TCPStore

    address = os.environ.get("MASTER_ADDR")
    if not address:
        raise UserError(f"compute.nodes={node_count}, so MASTER_ADDR must be set to the address of node 0.")
    port = int(os.environ.get("MASTER_PORT", DEFAULT_MASTER_PORT))
    if node_rank == 0:
        OPEN_STORES.append(TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True))
    return [f"--node-rank={node_rank}", f"--master-addr={address}", f"--master-port={port}"], "env://"


def join_cluster(layout: ProjectLayout, name: str, dataset: str, node_rank: int) -> None:
    """Run the workers of node `node_rank` for the stage `name` of `dataset`, as `stillhouse join` does."""
    params = load_params(layout.params_path)
    if not find_node(params, name, dataset).uses_compute:
        raise UserError(f"{name} is not a stage that trains or scores.")
    if node_rank >= params.compute.nodes:
        raise UserError(f"--node must be less than compute.nodes={params.compute.nodes}, got {node_rank}.")
    # The inputs may not exist yet, so the key is a placeholder. The workers verify them once node 0 reaches this stage.
    settings = params.get_dataset(dataset)
    stage = StageContext(layout, name, dataset, settings, params.compute, key=hash_value(None), user_code_hash="")
    run_on_cluster(stage, node_rank)


def run_worker(name: str, dataset: str, key: str, init_method: str) -> None:
    """Run the stage as one rank. Every rank's own key must equal the `key` that rank 0 was given."""
    import torch
    from torch import distributed

    layout = get_project_layout()
    params = load_params(layout.params_path)
    node = find_node(params, name, dataset)
    run = load_script(node.script, node.modules)  # first, so that the key below covers the code as it was imported
    stage = resolve_stage(layout, params, name, dataset).stage
    rank = int(os.environ["RANK"])
    uses_gpu = torch.cuda.is_available() and stage.compute.device != "cpu"
    backend = "cpu:gloo,cuda:nccl" if uses_gpu else "gloo"
    distributed.init_process_group(backend, init_method, PROCESS_GROUP_TIMEOUT, stage.compute.world_size, rank)
    try:
        main_key = torch.tensor(list(key.encode()))
        distributed.broadcast(main_key, 0)
        if bytes(main_key.tolist()).decode() != stage.key:
            raise UserError(f"process {rank} has other settings, code or data than node 0. Pull them with git and DVC.")
        metrics = run(stage)
        distributed.all_reduce(torch.zeros(1))  # a barrier: no rank exits before the outputs are written
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error):
            raise UserError(
                f"process {rank} of {stage.title} lost contact with another, which may have died."
            ) from None
        raise
    if rank == 0:
        write_json(stage.checkpoint_directory / "metrics.json", metrics)
    distributed.destroy_process_group()


if __name__ == "__main__":
    exit_with_parent()
    raise_gc_threshold()
    reuse_freed_memory()
    with exit_on_user_error():
        run_worker(*sys.argv[1:])
    exit_without_cleanup()
