"""The tags that distinguish runs in MLflow's UI: the `current` flag, the name and the chart colour."""

from mlflow import MlflowClient
from mlflow.entities import Run

NAME_TAG = "mlflow.runName"
BEST_TRIAL_TAG = "best_trial"  # of a search's parent run
COLOR_TAG = "mlflow.runColor"
# By default MLflow assigns random colours, which are often hard to distinguish.
PALETTE = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")


def mark_current_runs(client: MlflowClient, experiment_id: str, runs: list[Run]) -> None:
    """Make `runs` the only current runs of the experiment."""
    current_ids = {run.info.run_id for run in runs}
    for run in client.search_runs([experiment_id], "tags.current = 'true'"):
        if run.info.run_id not in current_ids:
            mark_run(client, run, is_current=False)
    for run in runs:
        mark_run(client, run, is_current=True)


def mark_run(client: MlflowClient, run: Run, is_current: bool) -> None:
    """Set the `current` tag. Only a current run is named just after its stage, and a name that a user set is kept."""
    stage = run.data.tags.get("stage", run.info.run_name)  # earlier releases wrote no such tag
    tags = {"stage": stage}
    qualified_name = format_run_name(stage, run.data.tags)
    if run.info.run_name in (stage, qualified_name):
        tags[NAME_TAG] = stage if is_current else qualified_name
    set_tags(client, run, tags | {"current": str(is_current).lower()})


def format_run_name(stage: str, tags: dict[str, str]) -> str:
    """Return the name of a run that is not current: its stage, its DVC experiment and a prefix of its result id."""
    return " ".join(filter(None, [stage, tags.get("dvc_experiment"), tags["result"][:6]]))


def assign_color(client: MlflowClient, run: Run) -> None:
    """Give `run` a colour that differs from those it is likely to be charted with: current runs, then the latest."""
    if COLOR_TAG in run.data.tags:
        return
    colored_runs = client.search_runs(
        [run.info.experiment_id],
        f"tags.`{COLOR_TAG}` LIKE '%'",
        max_results=len(PALETTE) - 1,
        order_by=["tags.current DESC", "attributes.start_time DESC"],
    )
    used_colors = {other.data.tags[COLOR_TAG] for other in colored_runs}
    set_tags(client, run, {COLOR_TAG: next(color for color in PALETTE if color not in used_colors)})


def set_tags(client: MlflowClient, run: Run, tags: dict[str, str]) -> None:
    """Write the `tags` whose values differ from those of `run`."""
    for key, value in tags.items():
        if run.data.tags.get(key) != value:
            client.set_tag(run.info.run_id, key, value)
