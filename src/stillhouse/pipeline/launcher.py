"""The process that DVC starts for a stage. It imports little, since a worker of the fork server runs most stages."""

import os
from functools import partial

from stillhouse.errors import exit_on_user_error
from stillhouse.layout import get_project_layout
from stillhouse.pipeline import process_settings
from stillhouse.pipeline.fork_client import call_in_worker, export_server_address


def main(name: str, dataset: str | None = None) -> None:
    """Run the stage `name` of `dataset`, and exit. `check` and `publish` have no `dataset`, and run in this process."""
    process_settings.exit_with_parent()  # before the slow imports: an earlier exit of the parent goes unnoticed
    process_settings.export_run_pid()
    process_settings.raise_gc_threshold()
    process_settings.limit_thread_spinning()
    process_settings.reuse_freed_memory()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    export_server_address()
    with exit_on_user_error():
        if dataset:
            call_in_worker(partial(import_and_run_stage, name, dataset), needs_libraries=name != "prepare")
        else:
            import_and_run_stage(name, dataset)
    process_settings.exit_without_cleanup()


def import_and_run_stage(name: str, dataset: str | None = None) -> None:
    from stillhouse.pipeline.stage_runner import run_stage

    run_stage(get_project_layout(), name, dataset)
