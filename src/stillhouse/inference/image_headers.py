"""Open an image file and read its EXIF orientation, even if its metadata is corrupt."""

import io
import math
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, TiffTags

MAX_PIXELS = 250_000_000
MAX_HEADER_READS = 2**17
PIXEL_LIMIT_LOCK = threading.Lock()
# An allowlist, since some of Pillow's other readers start external programs.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000", "QOI", "PCX", "TGA")
JPEG_SIGNATURE = b"\xff\xd8\xff"
JPEG_EXIF_MARKER = 0xE1
JPEG_SCAN_MARKER = 0xDA
JPEG_METADATA_MARKERS = {*range(0xE1, 0xEE), 0xEF}  # without E0 and EE, which specify the colour encoding
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}

type ImageSource = str | Path | bytes  # a file's path, or its content


class PixelLimitError(ValueError):
    """A header declares more pixels than `open_image` accepts."""


class HeaderStream(io.BytesIO):
    """Limits the reads while a header is parsed: Pillow would scan a zero-filled JPEG bytewise, for seconds."""

    remaining_reads: float = MAX_HEADER_READS

    def read(self, size: int | None = -1) -> bytes:
        self.remaining_reads -= 1
        if self.remaining_reads < 0:
            raise ValueError("its header is corrupt: no image data follows it")
        return super().read(size)


def open_image(source: ImageSource, skip_metadata: bool = False, max_pixels: int = MAX_PIXELS) -> ImageFile.ImageFile:
    """Parse the header of `source` without decoding its pixels. `skip_metadata` ignores all but the orientation."""
    content = b""
    if skip_metadata:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
    with _suspend_pixel_limit():
        if content.startswith(JPEG_SIGNATURE):
            file = _strip_jpeg_metadata(content)
        elif content.startswith(PNG_SIGNATURE):
            file = _strip_png_metadata(content)
        else:
            path_or_stream = HeaderStream(source) if isinstance(source, bytes) else source
            file = Image.open(path_or_stream, formats=register_image_formats())
    if isinstance(file.fp, HeaderStream):
        file.fp.remaining_reads = math.inf  # some decoders read the pixels bytewise
    if file.width * file.height > max_pixels:
        file.close()
        raise PixelLimitError(f"{file.width}×{file.height} exceeds limit of {max_pixels} pixels")
    if skip_metadata and isinstance(file, TiffImagePlugin.TiffImageFile):
        file.info.pop("xmp", None)
        file.tag_v2.pop(TiffImagePlugin.XMP, None)
        for directory in TiffTags.TAGS_V2_GROUPS:
            file.getexif().pop(directory, None)
    return file


@cache
def register_image_formats() -> tuple[str, ...]:
    """Register the HEIF reader with Pillow if pi-heif is installed, and return the names of the readable formats."""
    try:
        import pi_heif
    except ModuleNotFoundError:
        return PILLOW_FORMATS
    pi_heif.register_heif_opener()
    return (*PILLOW_FORMATS, "HEIF")


@contextmanager
def _suspend_pixel_limit() -> Iterator[None]:
    """Pillow's limit is a global, and too low for 200-megapixel phones. It is lifted only while a header is parsed."""
    with PIXEL_LIMIT_LOCK:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def get_exif_orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied: 1 for none."""
    if image.format == "TIFF":  # Pillow applies their orientation itself
        return 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
        if value is not None:
            return value[0] if isinstance(value, bytes) else int(value)
    except Exception:  # Pillow's parser raises many exception types for corrupt data
        pass
    return _parse_orientation_entry(image.info.get("exif") or b"")


def _parse_orientation_entry(exif: bytes) -> int:
    """Scan the raw `exif` table: Pillow stops at the first corrupt entry, though later ones may be valid."""
    try:
        exif = exif.removeprefix(b"Exif\0\0")
        byte_order = "<" if exif.startswith(b"II") else ">"
        [start] = struct.unpack_from(f"{byte_order}I", exif, 4)
        [entry_count] = struct.unpack_from(f"{byte_order}H", exif, start)
        for index in range(entry_count):
            tag, _, _, value = struct.unpack_from(f"{byte_order}HHIH", exif, start + 2 + 12 * index)
            if tag == ExifTags.Base.Orientation:
                return value
    except struct.error, TypeError:
        pass
    return 1


def _strip_jpeg_metadata(content: bytes) -> ImageFile.ImageFile:
    parts = [content[:2]]
    exif = b""
    start = 2
    while content[start] == 0xFF and content[start + 1] != JPEG_SCAN_MARKER:
        marker = content[start + 1]
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        if marker not in JPEG_METADATA_MARKERS:
            parts.append(content[start:end])
        elif marker == JPEG_EXIF_MARKER and content.startswith(b"Exif", start + 4):
            exif = exif or content[start + 4 : end]
        start = end
    file = JpegImagePlugin.JpegImageFile(HeaderStream(b"".join(parts) + content[start:]))
    file.info["exif"] = exif
    return file


def _strip_png_metadata(content: bytes) -> ImageFile.ImageFile:
    parts = [PNG_SIGNATURE]
    exif = b""
    start = len(PNG_SIGNATURE)
    while any(content[start : start + 8]):  # until the end of the file, or a zero-filled tail
        chunk_type = content[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(content[start : start + 4])
        if chunk_type in PNG_PIXEL_CHUNKS:
            parts.append(content[start:end])
        elif chunk_type == b"eXIf":
            exif = content[start + 8 : end - 4]
        start = end
    file = PngImagePlugin.PngImageFile(HeaderStream(b"".join(parts)))
    file.info["exif"] = exif
    return file
