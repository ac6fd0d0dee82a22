"""The first stage of every run: validate the settings, protect the data, and fingerprint what DVC does not track."""

import logging

from stillhouse.config import ImagesConfig, load_params
from stillhouse.data.label_store import LabelStore
from stillhouse.errors import UserError
from stillhouse.layout import ProjectLayout
from stillhouse.logs import log_messages
from stillhouse.pipeline.data_protection import protect_data
from stillhouse.pipeline.dvc_file import refresh_dvc_yaml
from stillhouse.pipeline.fingerprints import compute_fingerprint, save_fingerprint
from stillhouse.pipeline.fork_client import start_fork_server
from stillhouse.pipeline.graph import build_stage_graph
from stillhouse.pipeline.hub_revisions import lock_hub_revisions
from stillhouse.pipeline.libraries import DEFERRED_MODULES, list_required_modules
from stillhouse.pipeline.publisher_client import PublisherClient
from stillhouse.pipeline.repair import cache_metrics
from stillhouse.preflight import run_preflight
from stillhouse.tracking.server_compatibility import reject_databricks, reject_old_server
from stillhouse.tracking.sync import reset_offline_flag

logger = logging.getLogger("stillhouse.stages.check")


def run(layout: ProjectLayout) -> None:
    params = load_params(layout.params_path)
    reject_databricks()
    reject_old_server()
    protect_data(layout, params)
    start_fork_server(list_required_modules(params), DEFERRED_MODULES)
    reset_offline_flag(layout)
    # Started here because DVC may restore a result from its cache and exit without running another stage.
    PublisherClient.from_current_run(layout).start_publisher()
    cache_metrics(layout)
    lock_hub_revisions(layout, params)

    for dataset, settings in params.datasets.items():
        if isinstance(settings.prepare, ImagesConfig) and settings.prepare.added_labels:
            log_messages(logger, LabelStore(layout, settings.prepare).synchronize())
        fingerprints = {
            name: compute_fingerprint(layout, params, dataset, node)
            for name, node in build_stage_graph(dataset, settings).items()
        }
        run_preflight(layout, params, dataset, fingerprints)
        for name, fingerprint in fingerprints.items():
            save_fingerprint(layout, fingerprint, dataset, name)

    if refresh_dvc_yaml(layout, params):
        cause = "params.yaml defines other stages than DVC had read, so dvc.yaml was rewritten."
        if layout.is_temporary_copy:
            raise UserError(f"{cause} Run `dvc repro check` in the project first.")
        raise UserError(f"{cause} Run the same command again.")
