"""Near-duplicate detection: its recall on edited test images, and how many of a data set's own images it groups.

Each directory holds `labeled`, `test` and perhaps `unlabeled`; labels are not used. Each edit is made from a different
test image, so that none is detected transitively.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.tables import print_table
from stillhouse.data.decoding import decode_to_disk
from stillhouse.data.exact_duplicates import find_first_equal
from stillhouse.data.image_listing import ImageFiles
from stillhouse.data.image_table import TEST, ImageTable
from stillhouse.data.prepared import PreparedDataset
from stillhouse.data.splitting import find_duplicate_groups, sort_by_priority
from stillhouse.inference.image_files import walk_images
from stillhouse.inference.resizing import ResizeTransform


def crop_sides(image: Image.Image, fraction: float) -> Image.Image:
    left, top = round(fraction * image.width), round(fraction * image.height)
    return image.crop((left, top, image.width - left, image.height - top))


def shift_hue(image: Image.Image) -> Image.Image:
    hue, saturation, value = image.convert("HSV").split()
    return Image.merge("HSV", (hue.point(lambda level: (level + 18) % 256), saturation, value)).convert("RGB")


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "mirrored": ImageOps.mirror,
    "quarter turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "5% cropped": lambda image: crop_sides(image, 0.05),
    "grey": ImageOps.grayscale,
    "3/4 size": lambda image: ImageOps.scale(image, 0.75),
    "hue +25°": shift_hue,
    "turned 10°": lambda image: image.rotate(10, Image.Resampling.BILINEAR),
}


def measure_duplicates(directory: Path, copy_count: int, temporary_directory: Path) -> dict[str, object]:
    test_names = list(walk_images(directory / "test"))
    copy_count = min(copy_count, len(test_names) // len(EDITS))
    originals = np.random.default_rng(0).permutation(len(test_names))[: copy_count * len(EDITS)]
    copy_names = [f"{index}.jpg" for index in range(len(originals))]
    for index, edit in enumerate(edit for edit in EDITS.values() for _ in range(copy_count)):
        image = Image.open(directory / "test" / test_names[originals[index]]).convert("RGB")
        edit(image).save(temporary_directory / copy_names[index], quality=90)

    subset_files = {"test": list_files(directory / "test", test_names)}
    for subset in ("labeled", "unlabeled"):
        if (directory / subset).exists():
            subset_files[subset] = list_files(directory / subset, list(walk_images(directory / subset)))
    image_count = sum(map(len, subset_files.values()))
    subset_files["held_out"] = list_files(temporary_directory, copy_names)

    start_time, table = time.perf_counter(), ImageTable(subset_files, [], directory)
    hashes = decode_to_disk(
        table, [3, 128, 128], 16, ResizeTransform(), PreparedDataset(temporary_directory / "prepared")
    )
    priority_order = sort_by_priority(table, hashes)
    exact_duplicates = find_first_equal(hashes.pixel_hashes, priority_order)
    duplicate_groups = find_duplicate_groups(table, hashes.near_duplicates, exact_duplicates, priority_order)
    merged_count = len(np.unique(exact_duplicates[:image_count])) - len(np.unique(duplicate_groups[:image_count]))
    test_groups = duplicate_groups[table.sources == TEST]
    is_detected = np.isin(duplicate_groups[image_count:], test_groups).reshape(len(EDITS), -1)
    return {
        "set": directory.name,
        "photos": f"{image_count:,}",
        "merged": f"{merged_count} ({merged_count / image_count:.2%})",
        "copies of each kind": copy_count,
        **{name: f"{detections.mean():.0%}" for name, detections in zip(EDITS, is_detected, strict=True)},
        "ms for a photo": f"{1000 * (time.perf_counter() - start_time) / len(table):.1f}",
    }


def list_files(directory: Path, names: list[str]) -> ImageFiles:
    return ImageFiles(directory, names, [""] * len(names), [""] * len(names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, default=100, help="of each kind")
    options = parser.parse_args()
    rows = []
    for directory in options.directories:
        with tempfile.TemporaryDirectory() as temporary_directory:
            rows.append(measure_duplicates(directory.resolve(), options.copies, Path(temporary_directory)))
    print_table(rows)
