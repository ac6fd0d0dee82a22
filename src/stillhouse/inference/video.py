"""Sample the frames of a video at a fixed interval, as a player shows them."""

import math
import re
from collections.abc import Iterator
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from PIL import Image

from stillhouse.errors import UserError
from stillhouse.installation import require_library

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

VIDEO_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".wmv", ".flv", ".ogv"),
)
# An allowlist, since FFmpeg detects the format from the content, and its playlist formats open other files and URLs.
CONTAINER_FORMATS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg"
VIDEO_SIGNATURE = re.compile(
    rb".{4}(ftyp(?!avi[fs]|he[iv].|m[is]f1)|moov|mdat|wide)"  # MP4 and QuickTime, but not AVIF or HEIF
    rb"|\x1aE\xdf\xa3|RIFF.{4}AVI |\0\0\x01\xba|(.{4})?G@.{186}(.{4})?G|0&\xb2u|FLV|OggS",
    re.DOTALL,
)
MAX_FRAME_PIXELS = 2**26  # twice an 8K frame
MAX_MISSING_SECONDS = 1  # of the duration that the header states


class UnreadableVideoError(UserError):
    pass


def has_video_extension(name: str) -> bool:
    return name.lower().endswith(VIDEO_EXTENSIONS)


def has_video_signature(header: bytes) -> bool:
    """Whether `header`, the first 256 bytes of a file, begins one of CONTAINER_FORMATS."""
    return VIDEO_SIGNATURE.match(header) is not None


def read_frames(source: str | BinaryIO, every: float) -> Iterator[tuple[float, Image.Image]]:
    """Yield each multiple of `every` seconds with the frame that is displayed then, but no frame twice.

    For a damaged file, UnreadableVideoError follows the frames that precede the damage.
    """
    require_library("av", "reading a video")
    import av

    interval = Fraction(str(every))  # exact, so that 3 × 0.1 falls on the frame at 0.3 seconds
    sample_time = end_time = Fraction(0)
    try:
        with (
            Path(source).open("rb") if isinstance(source, str) else nullcontext(source) as file,  # never as a URL
            av.open(file, "r", container_options={"format_whitelist": CONTAINER_FORMATS}) as container,
        ):
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or not stream.codec_context:
                raise EOFError("it has no video stream in a supported codec")
            for frame, end_time in pair_with_end_times(decode_frames(container, stream)):
                if sample_time < end_time:
                    yield float(sample_time), render_frame(frame, float(stream.sample_aspect_ratio or 1))
                    sample_time = math.ceil(end_time / interval) * interval
    except (av.FFmpegError, OSError, EOFError) as error:
        fault = f"damaged after {float(end_time):.2f} seconds" if end_time else "not a readable video"
        raise UnreadableVideoError(f"{fault} ({getattr(error, 'strerror', None) or error})") from None


def decode_frames(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
    """The frames of `stream` in display order. Raises EOFError at the end of a truncated file."""
    stream.codec_context.options["max_pixels"] = str(MAX_FRAME_PIXELS)
    last_time = 0.0
    for packet in container.demux():  # of all streams, since the stated duration is that of the longest
        if timestamp := packet.pts or packet.dts:
            last_time = max(last_time, (timestamp + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream is stream:
            yield from stream.decode(packet)
    duration = (container.duration or 0) / 1e6
    if last_time < duration - MAX_MISSING_SECONDS:
        raise EOFError(f"its header states {duration:.2f} seconds")


def pair_with_end_times(frames: Iterator[VideoFrame]) -> Iterator[tuple[VideoFrame, Fraction]]:
    """Yield each frame with the time at which the next one replaces it, in seconds from the first frame."""
    frame = next(frames, None)
    if not frame:
        raise EOFError("it has no frames")
    time_base = Fraction(frame.time_base.numerator, frame.time_base.denominator)
    tick_count = 0
    while frame:
        next_frame = next(frames, None)
        # A timestamp may be absent, or restart where two recordings were joined.
        if next_frame and next_frame.pts is not None and frame.pts is not None and next_frame.pts > frame.pts:
            tick_count += next_frame.pts - frame.pts
        else:
            tick_count += frame.duration or 1
        yield frame, tick_count * time_base
        frame = next_frame


def render_frame(frame: VideoFrame, pixel_aspect_ratio: float) -> Image.Image:
    """`frame` in RGB, with square pixels, and rotated as its metadata specifies."""
    width = math.ceil(frame.width * min(pixel_aspect_ratio, 1))
    height = math.ceil(frame.height / max(pixel_aspect_ratio, 1))
    return frame.to_image(width=width, height=height).rotate(frame.rotation, expand=True)
