"""Run an HTTP server in a process of its own, and make bad uploads for it, for the tests and the benchmarks."""

import io
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from PIL import Image

STILLHOUSE = Path(sys.executable).with_name("stillhouse")


class RunningServer(NamedTuple):
    process: subprocess.Popen[str]
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def run_server(*command: object, **options: object) -> Iterator[RunningServer]:
    """Run `command`, whose first line of output has the URL that it listens on. `options` go to Popen."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:  # type: ignore[call-overload]
        try:
            [port] = re.findall(r"http://127\.0\.0\.1:(\d+)", process.stdout.readline())
            yield RunningServer(process, int(port))
        finally:
            process.terminate()


def encode_image(image: Image.Image, image_format: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def create_damaged_uploads(jpeg: bytes) -> dict[str, bytes]:
    """Unreadable files, some of them derived from the valid `jpeg`, by name."""
    png = encode_image(Image.effect_noise((64, 64), 50), "PNG")
    return {
        "empty": b"",
        "text": b"<html>404 Not Found</html>",
        "truncated JPEG": jpeg[: len(jpeg) * 3 // 4],
        "truncated PNG": png[: len(png) // 2],
        "zero-filled JPEG": jpeg[:20] + bytes(500_000),
        "zero-filled PNG": png[:8] + bytes(500_000),
    }
