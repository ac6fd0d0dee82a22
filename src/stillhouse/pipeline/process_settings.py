"""Process-level settings of a stage: the allocator, thread pools, garbage collection and exit."""

import ctypes
import gc
import os
import platform
import sys
import threading
import time
from typing import NoReturn

# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
RUN_PID_VARIABLE = "STILLHOUSE_RUN_PID"


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, which causes page faults in every training step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**29)


def limit_thread_spinning() -> None:
    """Shorten the busy-waiting of thread pools. Call this before torch and NumPy are imported.

    A thread that spins at a barrier occupies a core that the thread it waits for may need.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # GNU OpenMP, in PyPI's torch; its default is 300,000
    os.environ.setdefault("KMP_BLOCKTIME", "0")  # LLVM OpenMP, in conda-forge's torch
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # 2**16 cycles, in NumPy


def raise_gc_threshold() -> None:
    """Collect garbage less often: importing torch or MLflow triggers many collections that free nothing."""
    gc.set_threshold(100_000)


def export_run_pid() -> None:
    """Store the process id for `get_run_pid`: that of DVC if it started this stage, and otherwise this process's."""
    os.environ[RUN_PID_VARIABLE] = str(os.getppid() if "DVC_STAGE" in os.environ else os.getpid())


def get_run_pid() -> int:
    """Return the id of the process whose exit ends the run, and with it the publisher and the fork server."""
    return int(os.environ.get(RUN_PID_VARIABLE, os.getpid()))


def exit_with_parent() -> None:
    """Exit when the parent process does. A stage that outlived a killed DVC would overwrite the next run's outputs."""
    parent_pid = os.getppid()

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def exit_without_cleanup() -> NoReturn:
    """Exit with status 0 and skip the interpreter's shutdown, which takes over a second with torch loaded."""
    sys.stdout.flush()
    os._exit(0)
