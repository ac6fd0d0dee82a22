"""Start the fork server of a `dvc repro`, and call functions in its workers. See `fork_server.py` for the protocol."""

import io
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from stillhouse.errors import exit_on_user_error
from stillhouse.files import hash_value
from stillhouse.pipeline import fork_server, process_settings

ADDRESS_VARIABLE = "STILLHOUSE_FORK_ADDRESS"
ENABLED_VARIABLE = "STILLHOUSE_FORK_SERVER"


def export_server_address() -> None:
    """Set ADDRESS_VARIABLE, if this platform can fork. macOS cannot: its system libraries crash in a forked process.

    Libraries read the environment and the CPU affinity as they are imported. The address is a hash of both, so a stage
    that was started differently from `check` finds no server, and imports them itself.
    """
    os.environ.pop(ADDRESS_VARIABLE, None)
    has_streams = sys.stdin and sys.stdout and sys.stderr
    if sys.platform == "linux" and has_streams and os.environ.get(ENABLED_VARIABLE) != "0":
        environment = {name: value for name, value in os.environ.items() if name != "DVC_STAGE"}
        namespace = Path("/proc/self/ns/pid").resolve().name  # containers can share a network, and repeat process ids
        process_state = [namespace, str(Path.cwd()), sys.path, sorted(os.sched_getaffinity(0))]
        os.environ[ADDRESS_VARIABLE] = f"stillhouse-{hash_value([environment, process_state])}"


def start_fork_server(required: Sequence[str], deferred: Sequence[str]) -> None:
    """Start a server that ends with this run. It imports `deferred` modules while workers run, after `required`."""
    if ADDRESS_VARIABLE not in os.environ:
        return
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(f"\0{os.environ[ADDRESS_VARIABLE]}")  # an abstract address, which leaves no file
        except OSError:  # one Python process has called DVC twice, and still has its server
            return
        listener.listen()
        arguments = [listener.fileno(), process_settings.get_run_pid(), required, deferred]
        subprocess.Popen(
            [sys.executable, "-P", fork_server.__file__, json.dumps(arguments)],
            env=os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},  # so that torch counts GPUs without CUDA
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )


def call_in_worker(function: Callable[[], object], needs_libraries: bool = True) -> None:
    """Call `function` in a worker of this run's server, or in this process if there is none.

    A worker that fails reports its own error, and this process then exits with the same status or signal.

    Args:
        function: A picklable callable. Its return value is discarded.
        needs_libraries: Whether to wait until the server has imported its required libraries.
    """
    connection = request_worker(needs_libraries)
    if not connection:
        function()
        return
    # The inner pickle is loaded after the whole request has arrived, since loading it imports modules.
    request = pickle.dumps(partial(run_in_worker, function, dict(os.environ)))
    interrupt_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the worker is in this process group
    try:
        with connection:
            connection.sendall(pickle.dumps(request))
            exit_status = int(connection.recv(16) or 1)
    finally:
        signal.signal(signal.SIGINT, interrupt_handler)
    if exit_status < 0:
        signal.raise_signal(-exit_status)
    if exit_status:
        sys.exit(exit_status)


def request_worker(needs_libraries: bool) -> socket.socket | None:
    """Return the connection to a new worker, or None if the server is missing or has exited."""
    if ADDRESS_VARIABLE not in os.environ:
        return None
    connection = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        connection.connect(f"\0{os.environ[ADDRESS_VARIABLE]}")
        if fork_server.is_same_user(connection):
            socket.send_fds(connection, [bytes([needs_libraries])], fork_server.STANDARD_DESCRIPTORS)
            if connection.recv(1) == b"\1":
                return connection
    connection.close()
    return None


def run_in_worker(function: Callable[[], object], environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(line_buffering=True)  # it was opened on /dev/null
    process_settings.raise_gc_threshold()
    process_settings.reuse_freed_memory()
    with exit_on_user_error():
        function()
    process_settings.exit_without_cleanup()
