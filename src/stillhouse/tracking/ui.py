"""Serve the MLflow UI on loopback, with links to its chart view and to its runs table with metric columns."""

import json
import logging
import os
import socket
from contextlib import redirect_stderr, suppress

import uvicorn
from mlflow import MlflowClient

from stillhouse.config import load_params
from stillhouse.errors import UserError
from stillhouse.layout import ProjectLayout
from stillhouse.tracking import get_publisher_lock, get_remote_uri
from stillhouse.tracking.database import format_sqlite_uri
from stillhouse.tracking.publisher import Publisher
from stillhouse.tracking.run_tags import BEST_TRIAL_TAG
from stillhouse.tracking.server_compatibility import reject_databricks
from stillhouse.tracking.sync import remove_credentials, reset_offline_flag, sync_tracking_store

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
VIEW_NAME = "stillhouse"
# By default, MLflow's runs table shows no metrics.
COLUMNS = [
    "tags.`current`",
    f"tags.`{BEST_TRIAL_TAG}`",  # MLflow hides a column until a run has logged it
    *(f"metrics.`{subset}_mean_average_precision`" for subset in ("test", "val")),
    *(f"metrics.`{name}`" for name in ("test_accuracy", "val_accuracy", "val_score")),
    *(f"metrics.`{name}`" for name in ("test_accuracy_mean", "teacher_agreement", "parameters")),
    *(f"params.`{name}`" for name in ("temperature", "alpha")),
]
PINNED_COLUMNS = ["0", "attributes.`Run Name`", "runDateAndNestInfo"]  # the checkboxes, the name and the date
TABLE_STATE = {"selectedColumns": COLUMNS, "columnOrder": PINNED_COLUMNS + COLUMNS}
VIEW_MODES = {"charts": "CHART", "runs": "TABLE"}  # the first component of a local link, and its `compareRunsMode`
REDIRECT_PAGE = """<!doctype html><title>MLflow</title><script>
const key = 'MLflowLocalStorage-1.1-ExperimentPage-["%(experiment)d"]-ReactComponentState';
const presetKey = "stillhouse-columns-%(experiment)d";
const columns = %(columns)s;
try {
  // Each column is added only once, so that the user's own selection and order persist.
  const state = JSON.parse(localStorage[key] ?? "{}");
  const selected = state.selectedColumns ?? [];
  const known = [...selected, ...JSON.parse(localStorage[presetKey] ?? "[]")];
  const added = columns.filter((column) => !known.includes(column));
  if (added.length) {
    const order = (state.columnOrder ?? []).filter((column) => selected.includes(column));
    state.selectedColumns = [...selected, ...added];
    state.columnOrder = [...new Set([...%(pinned_columns)s, ...order, ...added])];
    localStorage[key] = JSON.stringify(state);
  }
  localStorage[presetKey] = JSON.stringify(columns);
  // Otherwise MLflow's assistant opens by itself, over a third of the table.
  localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
} finally {
  location.replace("%(runs)s");
}
</script>"""


def serve_ui(layout: ProjectLayout, port: int) -> None:
    """Print links for each data set, and serve the UI on `port` until Ctrl-C. An HTTP store has its own UI."""
    params = load_params(layout.params_path)
    reject_databricks()
    reset_offline_flag(layout)
    sync_tracking_store(layout)
    try:
        with get_publisher_lock(layout):
            publisher = Publisher(layout, params.tracking)
            experiment_ids = {dataset: publisher.get_experiment_id(dataset) for dataset in params.datasets}
            for experiment_id in experiment_ids.values():
                save_shared_view(publisher.client, experiment_id)
    except Exception as error:
        raise UserError(f"cannot open the MLflow store: {remove_credentials(str(error))[:200]}") from None
    if get_remote_uri().startswith("http"):
        print_remote_links(experiment_ids)
    else:
        run_local_server(layout, port, experiment_ids)


def save_shared_view(client: MlflowClient, experiment_id: str) -> None:
    """Store the columns as a shared view, since a remote server cannot serve the redirect page."""
    client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{VIEW_NAME}", json.dumps(TABLE_STATE))


def print_remote_links(experiment_ids: dict[str, str]) -> None:
    address = remove_credentials(get_remote_uri()).rstrip("/")
    for dataset, experiment_id in experiment_ids.items():
        table_url = f"{address}{format_runs_path(experiment_id, 'runs')}&viewStateShareKey={VIEW_NAME}"
        print_links(dataset, f"{address}{format_runs_path(experiment_id, 'charts')}", table_url)
    logger.info("MLflow drops a link's columns on reload, unless you press `Override saved view` there.")


def print_links(dataset: str, chart_url: str, table_url: str) -> None:
    """The chart view comes first: unlike MLflow's Compare page, it uses the runs' colours."""
    print(f"{dataset}: {chart_url} (as a table: {table_url} )", flush=True)


def run_local_server(layout: ProjectLayout, port: int, experiment_ids: dict[str, str]) -> None:
    with (
        bind_socket(port) as listener,
        (layout.state_directory / "ui.log").open("w", buffering=1) as log_file,
        redirect_stderr(log_file),
    ):
        server = create_server(layout)
        logger.info(f"Ctrl-C stops the server. MLflow's own messages go to {log_file.name}.")
        for dataset, experiment_id in experiment_ids.items():
            address = f"http://{HOST}:{port}"
            print_links(dataset, f"{address}/charts/{experiment_id}", f"{address}/runs/{experiment_id}")
        with suppress(KeyboardInterrupt):
            server.run([listener])


def bind_socket(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise UserError(
            f"cannot listen on port {port} ({os.strerror(error.errno or 0)}). "
            "Choose another with `make ui PORT=...` or `stillhouse ui --port ...`."
        ) from None


def create_server(layout: ProjectLayout) -> uvicorn.Server:
    """Create the server in this process. `mlflow server` starts a child, which can survive a kill and keep the port."""
    from mlflow.server import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR, app
    from mlflow.server.fastapi_app import create_fastapi_app

    os.environ[BACKEND_STORE_URI_ENV_VAR] = get_remote_uri() or format_sqlite_uri(layout.database_path)
    os.environ[ARTIFACT_ROOT_ENV_VAR] = layout.artifact_directory.as_uri()
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    app.add_url_rule("/<any(charts, runs):view>/<int:experiment_id>", view_func=render_redirect_page)
    return uvicorn.Server(uvicorn.Config(create_fastapi_app(app), log_config=None, timeout_graceful_shutdown=2))


def render_redirect_page(view: str, experiment_id: int) -> str:
    """Return a page that adds the columns to localStorage, where they survive a reload, and opens `view`."""
    return REDIRECT_PAGE % {
        "experiment": experiment_id,
        "columns": json.dumps(COLUMNS),
        "pinned_columns": json.dumps(PINNED_COLUMNS),
        "runs": format_runs_path(experiment_id, view),
    }


def format_runs_path(experiment_id: str | int, view: str) -> str:
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&compareRunsMode={VIEW_MODES[view]}"
