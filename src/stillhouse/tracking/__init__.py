"""Mirror the workspace's records in MLflow. No other package imports MLflow."""

import os
from functools import cache

from filelock import FileLock

from stillhouse.layout import ProjectLayout

# MLflow reads these on import. By default it sends telemetry.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # MLflow imports ONNX Runtime by itself
os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"  # or every model includes uv.lock, which names registry hosts
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")  # failures arrive as exceptions
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # the URL may hold a password
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

LOCK_TIMEOUT_SECONDS = 300


@cache
def get_remote_uri() -> str:
    """Return MLFLOW_TRACKING_URI, or "" for the project's store. Cached, since `mlflow.set_tracking_uri` sets it."""
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def get_publisher_lock(layout: ProjectLayout) -> FileLock:
    """Return the lock that serialises access to the store among a project's processes and temporary copies."""
    return FileLock(layout.cache_directory / "locks" / "mlflow", LOCK_TIMEOUT_SECONDS)
