"""Find the images on which the integer model is calibrated and checked."""

import logging
from pathlib import Path

import numpy as np

from stillhouse.data.arrays import take_sample
from stillhouse.data.prepared import PreparedDataset
from stillhouse.errors import UserError, format_error_list
from stillhouse.inference.image_files import walk_images
from stillhouse.inference.image_io import decode_images
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.layout import ProjectLayout

logger = logging.getLogger(__name__)

MIN_IMAGE_COUNT = 16
MAX_IMAGE_COUNT = 256


def load_calibration_images(model_path: Path, metadata: ModelMetadata, directory: Path | None) -> np.ndarray:
    """Prepared images, shape (image_count, *decode_shape), from `directory` or from the project of `model_path`."""
    images = decode_directory(directory, metadata) if directory else load_project_images(model_path, metadata)
    if len(images) < MIN_IMAGE_COUNT:
        raise UserError(
            f"calibration needs at least {MIN_IMAGE_COUNT} images, and {directory or 'the project'} has {len(images)}. "
            f"Pass --calibration with a directory of typical images; up to {MAX_IMAGE_COUNT} are used."
        )
    return images


def load_project_images(model_path: Path, metadata: ModelMetadata) -> np.ndarray:
    # In a project, it is <root>/outputs/<dataset>/export/<file>. The file itself may be a link into DVC's cache.
    dataset_directory = model_path.parent.resolve().parent
    layout = ProjectLayout(dataset_directory.parent.parent)
    data = PreparedDataset(layout.get_prepared_directory(dataset_directory.name))
    if data.classes != metadata.classes or data.shape != metadata.decode_shape:
        raise UserError(
            f"the integer model is calibrated on real images, and {model_path} is not in a project with its prepared "
            "images. Pass --calibration DIRECTORY with typical images. They need no labels."
        )
    return data.sample_training_images(MAX_IMAGE_COUNT)


def decode_directory(directory: Path, metadata: ModelMetadata) -> np.ndarray:
    if not directory.is_dir():
        raise UserError(f"`calibration` (--calibration) must be a directory of images, got {directory}.")
    names = take_sample(np.array(list(walk_images(directory))), MAX_IMAGE_COUNT)
    paths = [str(directory / name) for name in names]
    results = dict(decode_images(paths, metadata.decode_shape, metadata.bit_depth, metadata.resize_transform))
    if errors := [f"{path}: {result}" for path, result in results.items() if isinstance(result, str)]:
        logger.warning(format_error_list("these calibration images could not be read, and are skipped:", errors, 5))
    return np.array([result for result in results.values() if not isinstance(result, str)])
