"""Read and encode the JSON header of a model.safetensors. Loads no torch, so that the MLflow publisher can use it."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from stillhouse.errors import UserError
from stillhouse.inference.metadata import ModelMetadata

BACKBONES_FILE = "backbones.safetensors"
HEADER_KEY = "stillhouse"  # the only key: safetensors writes several in random order


def encode_header(header: dict[str, Any]) -> dict[str, str]:
    """`header` as the `metadata` argument of safetensors' `save`."""
    return {HEADER_KEY: json.dumps(header)}


def read_header(path: Path) -> tuple[dict[str, Any], ModelMetadata]:
    """The header of the model at `path`, and the metadata parsed from it."""
    try:
        with safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})[HEADER_KEY])
    except SafetensorError, OSError, KeyError, ValueError:
        raise UserError(
            f"{path} is missing, damaged or not a Stillhouse model. `dvc repro` restores outputs."
        ) from None
    return header, ModelMetadata.from_safetensors_header(header, path)
