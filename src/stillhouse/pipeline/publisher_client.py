"""The file-based protocol between the stages of one `dvc repro` and their shared MLflow publisher process.

With a separate process, MLflow is imported once, and the tracking code is not part of any training stage's code hash.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from stillhouse.files import read_json, write_json
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.process_settings import get_run_pid

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.02
# In polls and not in seconds, so that suspending the whole run does not cause a timeout.
HEARTBEAT_TIMEOUT_POLLS = 500


@dataclass(frozen=True)
class PublisherClient:
    layout: ProjectLayout
    parent_pid: int  # the publisher exits when this process does

    @classmethod
    def from_current_run(cls, layout: ProjectLayout) -> PublisherClient:
        return cls(layout, get_run_pid())

    @property
    def request_path(self) -> Path:
        return self.layout.state_directory / "mailboxes" / f"{self.parent_pid}.json"

    @property
    def lock_path(self) -> Path:
        """The lock file. It contains the publisher's process id, and its modification time is the heartbeat."""
        return self.request_path.with_suffix(".lock")

    def start_publisher(self) -> None:
        """Start the publisher unless one is running. It inherits the lock, which is released only when it exits."""
        if lock := self.try_lock():
            with lock:
                self.request_path.unlink(missing_ok=True)  # left by a killed publisher
                command = [sys.executable, "-P", "-m", "stillhouse.tracking", str(self.parent_pid)]
                publisher = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[lock.fileno()])
                lock.truncate(0)
                lock.write(str(publisher.pid))

    def publish_directory(self, directory: Path) -> None:
        """Block until the result in `directory` is published or queued. A publisher that dies is restarted once."""
        for _ in range(2):
            if self.send_request(directory):
                return
        logger.warning("logging to MLflow stopped. Results are safe: run `dvc repro` to log them.")

    def send_request(self, directory: Path) -> bool:
        """Return True once the publisher has handled `directory`, or False if it exits first."""
        self.start_publisher()
        write_json(self.request_path, str(directory))
        last_heartbeat = 0
        polls_since_heartbeat = 0
        while self.request_path.exists():
            heartbeat = self.lock_path.stat().st_mtime_ns
            polls_since_heartbeat = polls_since_heartbeat + 1 if heartbeat == last_heartbeat else 0
            last_heartbeat = heartbeat
            if polls_since_heartbeat == HEARTBEAT_TIMEOUT_POLLS:
                logger.warning("the process that logs to MLflow does not respond, and is restarted.")
                with suppress(ProcessLookupError):
                    os.kill(int(self.lock_path.read_text()), signal.SIGKILL)
            if lock := self.try_lock():
                lock.close()
                return False
            time.sleep(POLL_SECONDS)
        return True

    def try_lock(self) -> IO[str] | None:
        """Return the locked file, or None if a publisher holds the lock."""
        self.request_path.parent.mkdir(parents=True, exist_ok=True)
        lock = self.lock_path.open("a")
        # Not FileLock: its release unlocks explicitly, which would also release the lock that the publisher inherits.
        if lock_descriptor(lock.fileno(), blocking=False):
            return lock
        lock.close()
        return None

    def iter_requests(self, should_continue: Callable[[], bool]) -> Iterator[Path]:
        """In the publisher, yield each requested directory. Resuming the generator unblocks the requesting stage."""
        while should_continue():
            if directory := read_json(self.request_path):
                yield Path(directory)
                self.request_path.unlink(missing_ok=True)
            time.sleep(POLL_SECONDS)

    def remove_files(self) -> None:
        for file in (self.request_path, self.lock_path):
            file.unlink(missing_ok=True)
