"""The decoding pass over an ImageTable: write the pixels to disk, hash them, and find near-duplicates."""

import math
import os
import tempfile
from array import array
from pathlib import Path
from typing import IO

import numpy as np

from stillhouse.data.arrays import GrowingArray
from stillhouse.data.deduplication import SIGNATURE, compute_signature, find_near_duplicates
from stillhouse.data.image_table import ImageHashes, ImageTable
from stillhouse.data.prepared import PreparedDataset
from stillhouse.errors import UserError, format_error_list
from stillhouse.files import hash_file
from stillhouse.inference.image_io import hash_pixels, map_image_files, read_image, read_image_size
from stillhouse.inference.resizing import ResizeTransform, resize_to_array
from stillhouse.progress import track_progress

HASH_BYTES = 16
MATCHING_SHAPE = (3, 256, 256)  # JPEGs are decoded at twice this or more
MAX_LISTED_ERRORS = 1000


def decode_to_disk(
    table: ImageTable, shape: list[int], bit_depth: int, resize_transform: ResizeTransform, data: PreparedDataset
) -> ImageHashes:
    """Write every image of `table` to its source subset in `data`, hash it, and find near-duplicates.

    `shape` is (channels, height, width). Only near-duplicate candidates are decoded a second time.
    """
    data.directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=data.directory) as signature_file:  # unnamed, so a crash leaves nothing
        digests, pixel_counts = _decode_images(table, shape, bit_depth, resize_transform, data, signature_file)
        signature_file.flush()
        file_hashes, pixel_hashes = np.frombuffer(digests, f"S{HASH_BYTES}").reshape(-1, 2).T
        # Sorted by content, so that file names cannot change which pairs are compared.
        _, unique_rows = np.unique(pixel_hashes, return_index=True)
        near_duplicates = find_near_duplicates(
            np.memmap(signature_file, SIGNATURE, "r"),
            unique_rows,
            lambda row: read_image(table.locate_file(row), MATCHING_SHAPE, bit_depth),
        )
    return ImageHashes(file_hashes, pixel_hashes, pixel_counts, near_duplicates)


def _decode_images(
    table: ImageTable,
    shape: list[int],
    bit_depth: int,
    resize_transform: ResizeTransform,
    data: PreparedDataset,
    signature_file: IO[bytes],
) -> tuple[bytearray, np.ndarray]:
    """Write the pixels and signatures. Returns each row's file hash and pixel hash, packed, and the pixel counts."""

    def decode_file(path: str) -> tuple[np.ndarray, np.ndarray, bytes, int]:
        image = read_image(path, shape, bit_depth)
        digest_pair = bytes.fromhex(hash_file(Path(path)) + hash_pixels(image))
        pixels = resize_to_array(image, shape, resize_transform)
        return pixels, compute_signature(image), digest_pair, math.prod(read_image_size(path))

    digests = bytearray()
    pixel_counts = array("q")
    errors = []
    with track_progress("decoding", len(table)) as advance:
        for subset, files in table.subset_files.items():
            images = GrowingArray(data.get_images_path(subset), shape, np.uint8)
            for path, result in map_image_files(files.iter_paths(), decode_file):
                advance(1)
                if isinstance(result, str):
                    errors.append(f"{os.path.normpath(path)}: {result}")
                    continue
                pixels, signature, digest_pair, pixel_count = result
                images.append(pixels[None])
                signature_file.write(signature.tobytes())
                digests += digest_pair
                pixel_counts.append(pixel_count)
            images.finish()
    if errors:
        heading = f"{len(errors)} images cannot be read. Repair or remove them:"
        raise UserError(format_error_list(heading, errors, MAX_LISTED_ERRORS))
    return digests, np.array(pixel_counts)
