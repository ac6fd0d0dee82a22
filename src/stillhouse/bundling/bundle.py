"""`stillhouse.bundle`: package an exported ONNX file for another runtime."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Literal

from stillhouse.errors import UserError
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.inference.predictor import FilePath

logger = logging.getLogger(__name__)

TARGETS = ("web", "litert")


def bundle(
    model: FilePath, target: Literal["web", "litert"], output: FilePath, calibration: FilePath | None = None
) -> Path:
    """Write a bundle, and return its directory. No file is written there unless the bundle passes its check.

    Args:
        model: An exported ONNX file.
        target: `web`, for browsers and Node.js, or `litert`, for Android and small boards.
        output: A new or empty directory.
        calibration: For `litert`, a directory of typical images, on which the integer model is calibrated. The default
            is the training images of the project that contains `model`.
    """
    model_path, output_directory = Path(model).expanduser(), Path(output).expanduser()
    if target not in TARGETS:
        raise UserError(f"`target` must be {' or '.join(TARGETS)}, got target={target!r}.")
    if calibration is not None and target != "litert":
        raise UserError(f"`calibration` (--calibration) applies only to litert, got target={target!r}.")
    OnnxModel(model_path)  # rejects any other file
    create_empty_directory(output_directory)

    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory, "bundle")
        template_directory = Path(__file__).parent / target / "files"
        shutil.copytree(template_directory, staging_directory, ignore=shutil.ignore_patterns("__*"))
        if target == "web":
            from stillhouse.bundling.web.writer import write_web_files

            write_web_files(model_path, staging_directory)
        else:
            from stillhouse.bundling.litert.writer import write_litert_files

            calibration_directory = None if calibration is None else Path(calibration).expanduser()
            write_litert_files(model_path, staging_directory, calibration_directory)
        for path in staging_directory.iterdir():
            shutil.move(path, output_directory / path.name)
    logger.info("Wrote %s. Its README.md says how to use it.", output_directory)
    return output_directory


def create_empty_directory(directory: Path) -> None:
    """Called before the long work, so that a path that cannot be written fails at once."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"the output directory {directory} cannot be created: {error.strerror}.") from None
    if any(directory.iterdir()):
        raise UserError(f"the output directory {directory} is not empty. Delete it, or choose another --output.")
