"""Decode labelled images again from their files, with more pixels than `prepare` kept."""

import csv
import math
from pathlib import Path

import numpy as np

from stillhouse.config import ImagesConfig
from stillhouse.csv_escaping import unescape_text
from stillhouse.data.arrays import take_sample
from stillhouse.errors import UserError
from stillhouse.inference.image_io import decode_images, read_image_size
from stillhouse.inference.resizing import FULL_BIT_DEPTH
from stillhouse.layout import ProjectLayout

MIN_SCALE = 1.3  # of each side; fewer added pixels make no measurable difference
MAX_SCALE = 2
MAX_AREA = 768**2
STRIDE = 32
SIZE_SAMPLE_COUNT = 20


def list_labeled_paths(layout: ProjectLayout, files_csv: Path) -> list[str]:
    """The file of each row of the labelled subset."""
    with files_csv.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["subset"] == "labeled"]
    return [str(layout.resolve_path(unescape_text(row["path"]))) for row in rows]


def choose_larger_size(size: list[int], paths: list[str]) -> list[int] | None:
    """A multiple of `size` for which the files at `paths` have the pixels, or None if they have few more."""
    source_area = np.median(
        [math.prod(read_image_size(path)) for path in take_sample(np.array(paths), SIZE_SAMPLE_COUNT)]
    )
    scale = min(MAX_SCALE, math.sqrt(min(source_area, MAX_AREA) / math.prod(size)))
    return [STRIDE * round(scale * side / STRIDE) for side in size] if scale >= MIN_SCALE else None


def decode_at_size(paths: list[str], size: list[int], settings: ImagesConfig) -> np.ndarray:
    """Whole images of shape (len(paths), channels, *size)."""
    images = np.empty((len(paths), settings.shape[0], *size), np.uint8)
    for index, (path, pixels) in enumerate(
        decode_images(paths, images.shape[1:], settings.bit_depth or FULL_BIT_DEPTH)
    ):
        if isinstance(pixels, str):
            raise UserError(f"{path}: {pixels}")
        images[index] = pixels
    return images
