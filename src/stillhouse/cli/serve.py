"""`stillhouse serve`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import stillhouse
from stillhouse.local_http import LOOPBACK_ADDRESS
from stillhouse.serving.limits import Limits

app = typer.Typer()


@app.command("serve")
def serve_model(
    context: typer.Context,
    model: Annotated[Path, Argument(help="An exported ONNX file.")],
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 admits other machines.")] = LOOPBACK_ADDRESS,
    allow_host: Annotated[
        list[str] | None, Option(help="A further name for the Host header, such as a proxy's. Repeat for more.")
    ] = None,
    max_mb: Annotated[float, Option(help="The maximum size of a request.")] = Limits.max_mb,
    max_megapixels: Annotated[float, Option(help="The maximum size of an image.")] = Limits.max_megapixels,
    max_queue: Annotated[int, Option(help="The maximum number of images in the queue.")] = Limits.max_queue,
    threads: Annotated[int | None, Option(help="The number of threads. Default: one for each core, up to 16.")] = None,
) -> None:
    """Serve a model over HTTP: POST an image to /predict, and get its label and confidence as JSON."""
    stillhouse.serve(**{name: value for name, value in context.params.items() if value is not None})
