"""Compatibility checks and HTTP timeouts for remote tracking servers."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stillhouse.environment import override_environment_variable
from stillhouse.errors import UserError

DATABRICKS_URI = re.compile(
    r"databricks|uc:|https?://[^/]*\.(databricks\.com|azuredatabricks\.net)([:/]|$)", re.IGNORECASE
)
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
MIN_UPLOAD_BYTES_PER_SECOND = 500_000


def reject_databricks() -> None:
    """Raise UserError if the tracking or the registry URI names Databricks or Unity Catalog."""
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        if DATABRICKS_URI.match(os.environ.get(variable, "")):
            raise UserError(
                f"{variable} names Databricks or Unity Catalog, which Stillhouse does not support. "
                "Unset it, or name an open-source MLflow server."
            )


def reject_old_server() -> None:
    """Raise UserError if the tracking server predates MLflow 3. One that is unreachable passes: results are queued."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if not uri.startswith("http"):
        return
    import requests

    try:
        version = requests.get(f"{uri.rstrip('/')}/version", timeout=2).text.strip()
    except requests.RequestException:
        return
    if re.fullmatch(r"[012]\.\d+\.\w+", version):
        raise UserError(
            f"MLFLOW_TRACKING_URI names a server of MLflow {version}, which cannot store logged models. "
            "Upgrade it to MLflow 3, or unset the variable."
        )


def configure_http_timeout() -> None:
    """Fail fast, since by default MLflow retries an unreachable server for four minutes."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault(TIMEOUT_VARIABLE, "7")


@contextmanager
def extend_upload_timeout(files: Iterable[Path]) -> Iterator[None]:
    """Extend the timeout by the size of `files`: a server responds only after copying an upload to its own store."""
    byte_count = sum(file.stat().st_size for file in files)
    timeout_seconds = int(os.environ[TIMEOUT_VARIABLE]) + 60 + byte_count // MIN_UPLOAD_BYTES_PER_SECOND
    with override_environment_variable(TIMEOUT_VARIABLE, str(timeout_seconds)):
        yield
