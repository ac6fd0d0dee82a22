"""The last stage of every run: synchronise MLflow, since DVC can restore a result without running its stage."""

from stillhouse.layout import ProjectLayout
from stillhouse.tracking.registry_warnings import log_registry_warnings
from stillhouse.tracking.sync import sync_tracking_store


def run(layout: ProjectLayout) -> None:
    sync_tracking_store(layout)
    log_registry_warnings(layout)
