"""Decode image files to pixel arrays, in the same way for `prepare` and `predict`."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

from stillhouse.errors import UserError
from stillhouse.inference.bit_depth import convert_to_8_bits
from stillhouse.inference.color_profiles import convert_to_srgb
from stillhouse.inference.image_headers import (
    MAX_PIXELS,
    ImageSource,
    PixelLimitError,
    get_exif_orientation,
    open_image,
    register_image_formats,
)
from stillhouse.inference.resizing import FULL_BIT_DEPTH, PLAIN_RESIZE, ResizeTransform, resize_to_array

CHUNK_SIZE = 16
MAX_WORKERS = 16
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ROTATED_ORIENTATIONS = (5, 6, 7, 8)
MIN_DRAFT_SIDE = 128  # near-duplicate detection needs this much detail, even if the prepared image is smaller


class UnreadableImageError(UserError):
    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


class ImageTooLargeError(UnreadableImageError):
    """The image has more pixels than the limit. None of them was decoded."""


def decode_image(
    source: ImageSource,
    shape: Sequence[int],
    bit_depth: int = FULL_BIT_DEPTH,
    resize_transform: ResizeTransform = PLAIN_RESIZE,
    max_pixels: int = MAX_PIXELS,
) -> np.ndarray:
    """Decode an image as a viewer shows it: oriented, in sRGB, and composited on white.

    Args:
        source: A file's path or content.
        shape: (channels, height, width) of the result, which is uint8.
        bit_depth: The number of significant bits, if it is a 16-bit file.
        resize_transform: How the image is brought to `shape`.
        max_pixels: The size above which ImageTooLargeError is raised.
    """
    return resize_to_array(read_image(source, shape, bit_depth, max_pixels), shape, resize_transform)


def decode_images(
    paths: Iterable[str],
    shape: Sequence[int],
    bit_depth: int = FULL_BIT_DEPTH,
    resize_transform: ResizeTransform = PLAIN_RESIZE,
) -> Iterator[tuple[str, np.ndarray | str]]:
    """Yield each of `paths` with the result of `decode_image`, or with the reason why it is unreadable."""
    return map_image_files(paths, lambda path: decode_image(path, shape, bit_depth, resize_transform))


def convert_pil_image(
    image: Image.Image,
    shape: Sequence[int],
    bit_depth: int = FULL_BIT_DEPTH,
    resize_transform: ResizeTransform = PLAIN_RESIZE,
) -> np.ndarray:
    """`decode_image` for an `image` that is already open."""
    return resize_to_array(_render_image(image, bit_depth), shape, resize_transform)


def compute_draft_side(shape: Sequence[int]) -> int:
    """The smallest side to which a JPEG is reduced while it is decoded, for images of `shape`."""
    return max(2 * max(shape[1:]), MIN_DRAFT_SIDE)


def read_image(source: ImageSource, shape: Sequence[int], bit_depth: int, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """The image in mode RGB or L, at a resolution that suffices for resizing to `shape`: (channels, height, width)."""
    draft_side = compute_draft_side(shape)

    def render_draft(file: Image.Image) -> Image.Image:
        file.draft(None, (draft_side, draft_side))  # a large JPEG decodes much faster at a reduced scale
        return _render_image(file, bit_depth)

    return _apply_to_file(source, render_draft, max_pixels)


def read_image_size(path: str | Path) -> tuple[int, int]:
    """The height and width of the image at `path`, after EXIF orientation."""

    def get_oriented_size(file: Image.Image) -> tuple[int, int]:
        if get_exif_orientation(file) in ROTATED_ORIENTATIONS:
            return file.width, file.height
        return file.height, file.width

    return _apply_to_file(path, get_oriented_size)


def hash_pixels(image: Image.Image) -> str:
    """A hash of `image` that does not depend on its file's metadata or lossless format."""
    return hashlib.sha256(f"{image.mode}{image.size}".encode() + image.tobytes()).hexdigest()[:32]


def map_image_files[Result](paths: Iterable[str], read: Callable[[str], Result]) -> Iterator[tuple[str, Result | str]]:
    """Yield each of `paths` with the result of `read`, or with the reason why it is unreadable.

    Files are read in parallel, in bounded memory, and yielded in order.
    """

    def try_read_file(path: str) -> Result | str:
        try:
            return read(path)
        except UnreadableImageError as error:
            return error.reason

    def read_chunk(chunk: tuple[str, ...]) -> list[tuple[str, Result | str]]:
        return [(path, try_read_file(path)) for path in chunk]

    worker_count = min(os.process_cpu_count() or 1, MAX_WORKERS)
    with ThreadPoolExecutor(worker_count) as pool:
        for results in pool.map(read_chunk, batched(paths, CHUNK_SIZE, strict=False), buffersize=2 * worker_count):
            yield from results


def _apply_to_file[Result](
    source: ImageSource, function: Callable[[Image.Image], Result], max_pixels: int = MAX_PIXELS
) -> Result:
    """Call `function` on the open file. On failure, retry without the metadata, which may be the only corrupt part."""
    name = f"{len(source):,} bytes" if isinstance(source, bytes) else source
    errors = []
    for skip_metadata in (False, True):
        try:
            with open_image(source, skip_metadata, max_pixels) as file:
                return function(file)
        except MemoryError:
            raise
        except PixelLimitError as error:
            raise ImageTooLargeError(name, str(error)) from None
        except Image.UnidentifiedImageError:
            errors.append(f"not an image in one of the formats {', '.join(register_image_formats())}")
        except Exception as error:  # Pillow's readers raise many exception types for corrupt data
            errors.append(str(error) or type(error).__name__)
    raise UnreadableImageError(name, errors[0])


def _render_image(file: Image.Image, bit_depth: int) -> Image.Image:
    image = convert_to_8_bits(file, bit_depth)
    image.load()
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGBA").convert("RGB") if alpha else image.convert("RGB")
    image = convert_to_srgb(image, file.info.get("icc_profile"))
    if alpha:
        image = image.convert("RGB")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("L" if image.mode == "L" else "RGB")
    transposition = EXIF_TRANSPOSES.get(get_exif_orientation(file))
    return image if transposition is None else image.transpose(transposition)
