"""The publisher process of one `dvc repro`: it publishes after each stage, and once more after DVC has exited."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

from stillhouse.errors import exit_on_user_error
from stillhouse.layout import get_project_layout
from stillhouse.pipeline.fork_server import is_running
from stillhouse.pipeline.process_settings import exit_without_cleanup, raise_gc_threshold
from stillhouse.pipeline.publisher_client import PublisherClient
from stillhouse.tracking.sync import create_missing_store, publish_result, sync_tracking_store

HEARTBEAT_SECONDS = 0.5


def send_heartbeats(client: PublisherClient) -> None:
    while True:
        with suppress(FileNotFoundError):
            os.utime(client.lock_path)
        time.sleep(HEARTBEAT_SECONDS)


signal.signal(signal.SIGINT, signal.SIG_DFL)
raise_gc_threshold()
layout = get_project_layout()
client = PublisherClient(layout, parent_pid=int(sys.argv[1]))
threading.Thread(target=send_heartbeats, args=[client], daemon=True).start()
with exit_on_user_error():
    create_missing_store(layout)
    for directory in client.iter_requests(lambda: is_running(client.parent_pid)):
        publish_result(layout, directory)
    client.remove_files()
    if not layout.is_temporary_copy:
        # DVC may have restored results from its cache, and exited before the `publish` stage.
        sync_tracking_store(layout)
exit_without_cleanup()
