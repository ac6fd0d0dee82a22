"""Detect the bit depth of 16-bit image files, and convert them to 8 bits.

Cameras and scanners often fill only the lowest 8 to 14 bits, and the file does not record that. The bit depth is one
setting for a whole data set, since an estimate for each file would brighten the dark ones.
"""

import statistics
import sys
from collections.abc import Iterable

import numpy as np
from PIL import ExifTags, Image

from stillhouse.errors import UserError
from stillhouse.inference.image_headers import open_image
from stillhouse.inference.resizing import FULL_BIT_DEPTH

COMMON_BIT_DEPTHS = (8, 10, 12, 14, FULL_BIT_DEPTH)
MAX_CLIPPED_FRACTION = 0.01  # hot pixels may lie above the range
BIT_DEPTH_OPTION = "`prepare.bit_depth` (--bit-depth)"
WHITE_IS_ZERO = 0
OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def convert_to_8_bits(image: Image.Image, bit_depth: int) -> Image.Image:
    """Scale a 16-bit `image` whose values have `bit_depth` significant bits. Other images are returned unchanged."""
    if image.mode in ("I", "F") and not _is_16_bit_gray(image):
        raise ValueError("signed and 32-bit pixels have no fixed range; save it with 8 or 16 bits, unsigned")
    if _is_16_bit_gray(image):  # Pillow would clip these at 255
        depth = _get_declared_bit_depth(image) or bit_depth  # before the pixels are loaded, which discards the raw mode
        levels = _scale_to_8_bits(np.asarray(image), depth)
        tags = getattr(image, "tag_v2", {})
        is_negative = tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
        return Image.fromarray(255 - levels if is_negative else levels)
    if bit_depth < FULL_BIT_DEPTH and _is_16_bit_color(image):
        levels = _scale_to_8_bits(_read_16_bit_color(image), bit_depth)
        return Image.fromarray(np.dstack([levels, np.asarray(image)[..., 3]]) if image.mode == "RGBA" else levels)
    return image


def find_bit_depth(paths: Iterable[str]) -> int:
    """The number of significant bits in the 16-bit files among `paths`, or 16 if there are none."""
    example_paths = {}
    depths = []
    for path in paths:
        if depth := _measure_bit_depth(path):
            example_paths[depth] = path
            depths.append(depth)
    if not depths:
        return FULL_BIT_DEPTH
    median_depth = statistics.median_low(depths)
    max_depth = max(depths)
    if max_depth - median_depth > 4 or (max_depth == FULL_BIT_DEPTH and median_depth <= 12):
        raise UserError(
            f"many 16-bit files use only {median_depth} bits, such as {example_paths[median_depth]}, and would be "
            f"nearly black beside {example_paths[max_depth]}, which uses {max_depth}. "
            f"Set {BIT_DEPTH_OPTION} to the bit depth that the camera records."
        )
    return max_depth


def _measure_bit_depth(path: str) -> int | None:
    try:
        with open_image(path) as file:
            if _is_16_bit_gray(file) and not _get_declared_bit_depth(file):
                max_value = int(np.asarray(file).max())
            elif _is_16_bit_color(file):
                max_value = int(_read_16_bit_color(file).max())
            else:
                return None
    except Exception:  # decoding reports it, with the other unreadable files
        return None
    return next(depth for depth in COMMON_BIT_DEPTHS if max_value < 2**depth)


def _scale_to_8_bits(values: np.ndarray, bit_depth: int) -> np.ndarray:
    levels = values >> (bit_depth - 8)
    if np.mean(levels > 255) > MAX_CLIPPED_FRACTION:
        raise ValueError(
            f"its values reach {values.max()}, which is more than {bit_depth} bits; raise {BIT_DEPTH_OPTION}"
        )
    return levels.clip(0, 255).astype(np.uint8)


def _is_16_bit_gray(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def _get_declared_bit_depth(image: Image.Image) -> int | None:
    """The bit depth of Pillow's values, for the few files whose header specifies it."""
    if image.format == "PPM" and _get_raw_mode(image) not in ("I;16B", ""):
        return FULL_BIT_DEPTH  # Pillow stretches these from the maximum in their header
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
        return 12
    return None


def _is_16_bit_color(image: Image.Image) -> bool:
    if image.format == "PPM":
        if image.mode != "RGB":
            return False
        codecs = [(tile.codec_name, tile.args[-1]) for tile in image.tile]  # type: ignore[attr-defined]
        return codecs == [("ppm", 65535)]
    return _get_raw_mode(image).startswith(("RGB;16", "RGBA;16", "RGBX;16")) and image.format in ("PNG", "TIFF")


def _get_raw_mode(image: Image.Image) -> str:
    """The file's pixel layout, or an empty string once Pillow has loaded the pixels."""
    tiles = getattr(image, "tile", None)
    if not tiles:
        return ""
    arguments = tiles[0].args
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _read_16_bit_color(image: Image.Image) -> np.ndarray:
    """Pillow keeps only the high byte of each sample. Decoding with the opposite byte order gives the low byte."""
    if image.format == "PPM":
        image.fp.seek(image.tile[0].offset)  # type: ignore[attr-defined]
        content = image.fp.read(6 * image.width * image.height)  # type: ignore[attr-defined]
        return np.frombuffer(content, ">u2").reshape(image.height, image.width, 3)
    mode = _get_raw_mode(image)
    swapped_mode = mode[:-1] + OPPOSITE_BYTE_ORDER[mode[-1]]
    image.fp.seek(0)  # type: ignore[attr-defined]
    with open_image(image.fp.read()) as reopened:  # type: ignore[attr-defined]
        for index, tile in enumerate(reopened.tile):
            arguments = (swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode
            reopened.tile[index] = tile._replace(args=arguments)
        low_bytes = np.asarray(reopened)[..., :3]
    high_bytes = np.asarray(image)[..., :3]
    return high_bytes.astype(np.uint16) * 256 + low_bytes
