"""The fork server of one `dvc repro`: it imports third-party libraries once, and forks a process for each request.

This file runs as a script and must not import `stillhouse`. Each worker imports the package and the user's code anew,
so the code that runs is the code that its fingerprint hashes. `fork_client.py` is the other side of the protocol:

1. The client sends one byte, which is 1 if it needs the required libraries, with its three standard descriptors.
2. The worker sends one byte once it handles SIGINT. The client then sends a pickled callable, which the worker calls.
3. The worker's parent sends its exit status as text. If the client closes the connection first, the worker exits.
"""

import ctypes
import gc
import json
import os
import pickle
import select
import signal
import socket
import struct
import sys
import threading
import time
from importlib import import_module

import psutil

STANDARD_DESCRIPTORS = (0, 1, 2)
PEER_CREDENTIALS = struct.Struct("iII")  # struct ucred: the process, user and group ids


def serve_requests(listener: socket.socket, required: list[str], deferred: list[str]) -> socket.socket:
    """Fork a worker for each request. This returns only in a worker, with the connection to its client.

    Nothing is imported before the first request, so a run in which no stage is stale imports no library.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    while True:
        connection, _ = listener.accept()
        if is_same_user(connection):
            needs_libraries, descriptors, _, _ = socket.recv_fds(connection, 1, len(STANDARD_DESCRIPTORS))
            while needs_libraries == b"\1" and required:
                import_library(required.pop(0))
            gc.freeze()  # or a worker's collections would copy every page of the libraries' objects
            if descriptors and not os.fork():
                listener.close()
                fork_worker(connection, descriptors)
                return connection
            for descriptor in descriptors:
                os.close(descriptor)
        connection.close()
        while (required or deferred) and not select.select([listener], [], [], 0)[0]:
            import_library((required or deferred).pop(0))


def fork_worker(connection: socket.socket, descriptors: list[int]) -> None:
    """Return in a new process, whose standard streams are `descriptors`. This one reports its exit status and exits."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor, target in zip(descriptors, STANDARD_DESCRIPTORS, strict=True):
        os.dup2(descriptor, target)
        os.close(descriptor)
    if worker_pid := os.fork():
        try:
            exit_status = os.waitstatus_to_exitcode(os.waitpid(worker_pid, 0)[1])
            connection.sendall(str(exit_status).encode())
        finally:
            os._exit(0)


def import_library(name: str) -> None:
    """Import `name`. If that fails or initialises CUDA, the server exits, and each stage runs in its own process."""
    import_module(name)
    if is_cuda_initialized():
        sys.exit(f"importing {name} initialised CUDA, which a forked process cannot use.")


def is_cuda_initialized() -> bool:
    """Ask the driver, since `torch.cuda.is_initialized` is false after a library has only counted the devices."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0  # an error code until cuInit has been called


def is_same_user(connection: socket.socket) -> bool:
    """An abstract socket has no file permissions, so both sides check the user id of their peer."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER_CREDENTIALS.size)
    return PEER_CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def is_running(process_id: int) -> bool:
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def exit_with_process(process_id: int) -> None:
    while is_running(process_id):
        time.sleep(0.1)
    os._exit(0)


def exit_with_client(connection: socket.socket) -> None:
    try:
        connection.recv(1)
    finally:
        os._exit(1)


def main(listener_descriptor: int, run_pid: int, required: list[str], deferred: list[str]) -> None:
    gc.disable()
    interrupt_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group
    threading.Thread(target=exit_with_process, args=[run_pid], daemon=True).start()

    connection = serve_requests(socket.socket(fileno=listener_descriptor), required, deferred)

    gc.enable()
    signal.signal(signal.SIGINT, interrupt_handler)
    try:
        connection.sendall(b"\1")
        with connection.makefile("rb") as stream:
            request = pickle.load(stream)
    except ConnectionError, EOFError, KeyboardInterrupt:  # the client was interrupted, and has reported it
        os._exit(130)
    threading.Thread(target=exit_with_client, args=[connection], daemon=True).start()
    pickle.loads(request)()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
