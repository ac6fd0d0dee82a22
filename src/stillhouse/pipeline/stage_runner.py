"""Run one stage: check its inputs, run its script, record the result, and publish it."""

import importlib
import logging
import runpy
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from filelock import FileLock

from stillhouse.config import ProjectConfig, load_params
from stillhouse.errors import UserError
from stillhouse.files import hash_value, write_json
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.code_hash import get_script_path
from stillhouse.pipeline.fingerprints import Fingerprint, compute_fingerprint, get_declared_settings, save_fingerprint
from stillhouse.pipeline.graph import StageNode, build_stage_graph
from stillhouse.pipeline.publisher_client import PublisherClient
from stillhouse.pipeline.records import create_record, hash_paths, verify_inputs
from stillhouse.pipeline.stage_context import Metrics, StageContext

logger = logging.getLogger(__name__)

SUMMARY_METRICS = (
    "val_mean_average_precision",
    "val_accuracy",
    "test_mean_average_precision",
    "test_accuracy",
    "teacher_agreement",
)


@dataclass(frozen=True)
class ResolvedStage:
    """A stage whose fingerprint has been computed and whose inputs have been verified."""

    stage: StageContext
    node: StageNode
    fingerprint: Fingerprint
    inputs: dict[str, str]  # hashes by path


def run_stage(layout: ProjectLayout, name: str, dataset: str | None = None) -> None:
    """Run the stage `name` of `dataset`. `check` and `publish` apply to the whole project, and have no `dataset`."""
    if dataset:
        launch_stage(layout, name, dataset)
    else:
        load_script(name)(layout)


def launch_stage(layout: ProjectLayout, name: str, dataset: str) -> None:
    start_time = time.time()
    params = load_params(layout.params_path)
    publisher_client = PublisherClient.from_current_run(layout)
    resolved = resolve_stage(layout, params, name, dataset)
    stage = resolved.stage
    with FileLock(layout.state_directory / "locks" / stage.title):
        save_fingerprint(layout, resolved.fingerprint, dataset, name)
        remove_stale_checkpoints(stage)
        stage.output_directory.mkdir(parents=True, exist_ok=True)

        metrics = run_script(resolved)

        check_fingerprint_unchanged(resolved)
        result = {
            "dataset": dataset,
            "stage": name,
            "script": resolved.node.script,
            "settings": get_declared_settings(params, dataset, resolved.node),
            "fingerprint": resolved.fingerprint,
            "inputs": resolved.inputs,
            "outputs": hash_paths(layout, resolved.node.outputs),
            "metrics": metrics,
        }
        write_json(stage.output_directory / "record.json", create_record(result, start_time, time.time()))
        shutil.rmtree(stage.checkpoint_directory.parent, ignore_errors=True)
    logger.info(format_stage_summary(stage.title, metrics, time.time() - start_time))
    publisher_client.publish_directory(stage.output_directory)
    check_fingerprint_unchanged(resolved)


def resolve_stage(layout: ProjectLayout, params: ProjectConfig, name: str, dataset: str) -> ResolvedStage:
    """Compute the fingerprint of the stage `name` of `dataset`, verify its inputs, and build its context."""
    node = find_node(params, name, dataset)
    fingerprint = compute_fingerprint(layout, params, dataset, node)
    inputs = verify_inputs(layout, node.inputs, dataset)
    key = hash_value([fingerprint, inputs])
    user_code_hash = fingerprint.get("model code", "")
    stage = StageContext(layout, name, dataset, params.get_dataset(dataset), params.compute, key, user_code_hash)
    return ResolvedStage(stage, node, fingerprint, inputs)


def find_node(params: ProjectConfig, name: str, dataset: str) -> StageNode:
    """Return the node of the stage `name`, or raise UserError if `dataset` has no such stage."""
    graph = build_stage_graph(dataset, params.get_dataset(dataset))
    if name not in graph:
        raise UserError(f"{dataset} has no stage {name!r}. It has: {', '.join(graph)}.")
    return graph[name]


def remove_stale_checkpoints(stage: StageContext) -> None:
    """Remove the checkpoints that this stage saved under other keys."""
    for directory in stage.checkpoint_directory.parent.glob("*"):
        if directory != stage.checkpoint_directory:
            shutil.rmtree(directory)


def run_script(resolved: ResolvedStage) -> Metrics:
    if resolved.node.uses_compute and resolved.stage.compute.world_size > 1:
        from stillhouse.pipeline.distributed import run_on_cluster

        return run_on_cluster(resolved.stage)
    run = load_script(resolved.node.script, resolved.node.modules)
    check_fingerprint_unchanged(resolved)  # code edited during its import would save checkpoints under the old key
    return run(resolved.stage)


def load_script(script: str, modules: Iterable[str] = ()) -> Callable[..., Metrics]:
    """Import `modules` and the `script` in stages/, and return the script's `run` function."""
    for module in modules:
        importlib.import_module(module)
    return runpy.run_path(str(get_script_path(script)))["run"]


def check_fingerprint_unchanged(resolved: ResolvedStage) -> None:
    """Raise UserError if the fingerprint has changed, since DVC would record the edited values for this result."""
    stage = resolved.stage
    params = load_params(stage.layout.params_path)
    settings = params.datasets.get(stage.dataset)
    node = build_stage_graph(stage.dataset, settings).get(stage.name) if settings else None
    current_fingerprint = compute_fingerprint(stage.layout, params, stage.dataset, node) if node else {}
    for part, expected in resolved.fingerprint.items():
        if current_fingerprint.get(part) != expected:
            raise UserError(f"the {part} of {stage.title} changed while it ran. Run `dvc repro` again.")


def format_stage_summary(title: str, metrics: Metrics, seconds: float) -> str:
    """Return one line with the exported file's metrics if there are any, or else with SUMMARY_METRICS."""
    names = [name for name in metrics if name.startswith("shipped_")]
    if not names:
        names = [name for name in SUMMARY_METRICS if name in metrics]
    values = "".join(f"{name} {metrics[name]:.2%}, " for name in names)
    return f"{title}: {values}done in {seconds:.1f} s"
