"""Decode whatever `predict` accepts: paths, directories, videos, bytes, file objects, Pillow images and arrays."""

import io
import math
import os
from collections.abc import Buffer, Iterable, Iterator, Sequence
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from stillhouse.errors import UserError, format_error_list
from stillhouse.inference.image_files import is_image, walk_files
from stillhouse.inference.image_headers import open_image
from stillhouse.inference.image_io import UnreadableImageError, convert_pil_image, decode_image, decode_images
from stillhouse.inference.metadata import ModelMetadata
from stillhouse.inference.resizing import resize_to_array
from stillhouse.inference.video import UnreadableVideoError, has_video_extension, has_video_signature, read_frames

DEFAULT_FRAME_INTERVAL = 1.0  # seconds

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | bytes | bytearray | memoryview | BinaryIO


class Origin(NamedTuple):
    """Where an image came from."""

    path: str | None
    time: float | None = None  # seconds from the start of a video


type DecodeResult = tuple[Origin, np.ndarray | str]  # the pixels, or a message that names the file and its fault


def resolve_frame_interval(sources: Sequence[ImageInput], every: float | None) -> float | None:
    """Validate `every`, or choose its default for `sources`. None means that videos are not read."""
    if every is None:
        names_video = any(is_path(source) and has_video_extension(str(source)) for source in sources)
        return DEFAULT_FRAME_INTERVAL if names_video else None
    if not isinstance(every, Real) or not 0 < every < math.inf:
        raise UserError(f"`every` (--every) must be a positive number of seconds, got every={every!r}.")
    return float(every)


def decode_sources(
    sources: Sequence[ImageInput], metadata: ModelMetadata, every: float | None
) -> Iterator[DecodeResult]:
    """Yield each image of `sources` in `metadata.decode_shape`, and a frame of each video for each `every` seconds."""
    missing_paths = [str(source) for source in sources if is_path(source) and not Path(str(source)).exists()]
    if missing_paths:
        raise UserError(format_error_list("these paths do not exist:", missing_paths))

    is_empty = True
    for are_paths, group in groupby(sources, is_path):
        for result in (decode_paths if are_paths else decode_objects)(group, metadata, every):
            is_empty = False
            yield result
    if sources and is_empty:
        heading = "there are no images in these directories" + (":" if every else " (videos need --every):")
        raise UserError(format_error_list(heading, list(map(str, sources))))


def decode_paths(paths: Iterable[ImageInput], metadata: ModelMetadata, every: float | None) -> Iterator[DecodeResult]:
    files = (file for path in paths for file in list_files(Path(str(path)), include_videos=every is not None))
    for are_videos, group in groupby(files, has_video_extension):
        if are_videos and every:
            for path in group:
                yield from decode_video(path, path, metadata, every)
            continue
        for path, result in decode_images(group, metadata.decode_shape, metadata.bit_depth, metadata.resize_transform):
            yield Origin(path), f"{path}: {result}" if isinstance(result, str) else result


def decode_objects(
    sources: Iterable[ImageInput], metadata: ModelMetadata, every: float | None
) -> Iterator[DecodeResult]:
    decoding = (metadata.decode_shape, metadata.bit_depth, metadata.resize_transform)
    for source in sources:
        if is_encoded(source):
            yield from decode_stream(source, metadata, every)  # type: ignore[arg-type]
        elif not isinstance(source, Image.Image):
            yield Origin(None), convert_pil_image(convert_array_to_image(np.asarray(source)), *decoding)
        elif (path := getattr(source, "filename", "")) and is_unedited_jpeg(source, path):
            yield Origin(path), decode_image(path, *decoding)  # at a reduced scale, as in training
        else:
            yield Origin(path or None), convert_pil_image(source, *decoding)


def decode_stream(source: bytes | BinaryIO, metadata: ModelMetadata, every: float | None) -> Iterator[DecodeResult]:
    """Decode the content of one image or video file."""
    name = getattr(source, "name", None)
    path = name if isinstance(name, str) else None  # a temporary file's name is its descriptor
    stream = convert_to_seekable(source)
    is_video = has_video_signature(stream.read(256))
    stream.seek(0)
    if is_video and every:
        yield from decode_video(stream, path, metadata, every)
        return
    if is_video:
        yield Origin(path), f"{path or 'the input'}: a video, which needs `every` (--every SECONDS)"
        return
    try:
        pixels = decode_image(stream.read(), metadata.decode_shape, metadata.bit_depth, metadata.resize_transform)
    except UnreadableImageError as error:
        yield Origin(path), f"{path}: {error.reason}" if path else str(error)
    else:
        yield Origin(path), pixels


def decode_video(
    source: str | BinaryIO, path: str | None, metadata: ModelMetadata, every: float
) -> Iterator[DecodeResult]:
    try:
        for time, frame in read_frames(source, every):
            yield Origin(path, time), resize_to_array(frame, metadata.decode_shape, metadata.resize_transform)
    except UnreadableVideoError as error:
        yield Origin(path), f"{path or 'the video'}: {error}"


def convert_to_seekable(source: Buffer | BinaryIO) -> BinaryIO:
    """A binary stream at the start of `source`. A file object is rewound, as Pillow does; a pipe is read whole."""
    if isinstance(source, io.TextIOBase):
        raise UserError('a file object must be open in binary mode: use open(path, "rb").')
    if isinstance(source, Buffer):
        return io.BytesIO(source)
    if not getattr(source, "seekable", lambda: False)():
        return io.BytesIO(source.read())
    source.seek(0)
    return source


def list_sources(images: ImageInput | Iterable[ImageInput], channel_count: int) -> list[ImageInput]:
    """Split `images` into single inputs. The model's `channel_count` decides which array shapes are ambiguous."""
    if isinstance(images, str | os.PathLike | Image.Image | bytes | bytearray | memoryview) or hasattr(images, "read"):
        return [images]  # type: ignore[list-item]
    if not hasattr(images, "__array__"):
        return list(images)
    array = np.asarray(images)
    if array.ndim < 2:  # such as a column of paths
        return list(images)
    if is_single_image(array):
        return [array]
    if array.ndim == 3 and (len(array) == 3 or (len(array) == 4 and channel_count == 3)):
        raise UserError(
            f"an array of shape {array.shape} could be one image with its channels first, or {len(array)} grey images. "
            "Put channels last with `array.transpose(1, 2, 0)`, or pass `list(array)`."
        )
    return list(array)


def list_files(path: Path, include_videos: bool) -> Iterable[str]:
    if not path.is_dir():
        return [str(path)]
    names = walk_files(path)
    return (str(path / name) for name in names if is_image(name) or (include_videos and has_video_extension(name)))


def convert_array_to_image(array: np.ndarray) -> Image.Image:
    if not is_single_image(array):
        raise UserError(f"an image array must be height × width (× channels), not {array.shape}. Put channels last.")
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        actual = f"{array.dtype} from {array.min()} to {array.max()}"
        raise UserError(f"an image array must be uint8, or floats from 0 to 1, not {actual}.")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_encoded(source: object) -> bool:
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")


def is_single_image(array: np.ndarray) -> bool:
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)


def is_unedited_jpeg(image: Image.Image, path: str) -> bool:
    """Whether `image` is a JPEG that still equals its file at `path`."""
    if image.format not in ("JPEG", "MPO") or not Path(path).is_file():
        return False
    with open_image(path) as file:
        if pending_tiles := getattr(image, "tile", None):  # its pixels are not loaded yet
            return pending_tiles == file.tile
        return image.size == file.size and image.tobytes() == file.tobytes()
