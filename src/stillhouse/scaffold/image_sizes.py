"""Scale and round image sizes, [height, width], which are compared by the side of the square of equal area."""

import math
from collections.abc import Sequence

import numpy as np

from stillhouse.config.base import MAX_SIDE, MAX_THUMBNAIL_AREA

AREA_WEIGHT = 0.8  # lost area matters a little less than a distorted aspect ratio
MAX_ASPECT_RATIO = 4
MAX_UPSCALING = 1.25  # of a side; more costs time and adds no information


def get_equivalent_side(size: Sequence[int]) -> float:
    """The side of the square with the area of `size`."""
    return math.sqrt(math.prod(size))


def is_thumbnail(size: Sequence[int]) -> bool:
    """Whether an image has so few pixels that a small crop of it shows little."""
    return math.prod(size) <= MAX_THUMBNAIL_AREA


def scale_size(size: Sequence[int], side: float) -> list[int]:
    """The size with the aspect ratio of `size` and an area of `side`²."""
    return [int(np.clip(round(length * side / get_equivalent_side(size)), 4, MAX_SIDE)) for length in size]


def round_to_stride(size: Sequence[int], side: float, stride: int) -> list[int]:
    """The size in multiples of `stride` that is closest to the aspect ratio of `size`, within an area of `side`²."""
    max_cells = max(1, int((side / stride) ** 2))
    aspect_ratio = np.clip(size[0] / size[1], 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO)

    def compute_penalty(grid: tuple[int, int]) -> float:
        row_count, column_count = grid
        distortion = abs(math.log(row_count / column_count / aspect_ratio))
        lost_area = math.log(max_cells / (row_count * column_count))
        return distortion + AREA_WEIGHT * lost_area

    grids = []
    for row_count in range(1, max_cells + 1):
        grids += [(row_count, column_count) for column_count in range(1, max_cells // row_count + 1)]
    return [cell_count * stride for cell_count in min(grids, key=compute_penalty)]
