"""`stillhouse bundle`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import stillhouse

app = typer.Typer()


@app.command("bundle")
def write_bundle(
    model: Annotated[Path, Argument(help="An exported ONNX file.")],
    target: Annotated[
        Literal["web", "litert"], Option(help="web: browsers and Node.js. litert: Android and small boards.")
    ],
    output: Annotated[Path, Option(help="A new or empty directory for the bundle.")],
    calibration: Annotated[
        Path | None,
        Option(
            help="For litert: a directory of typical images, on which the integer model is calibrated. They need no "
            "labels. The default is the training images of the project that contains MODEL."
        ),
    ] = None,
) -> None:
    """Package a model for another runtime, and check the package against the ONNX file."""
    stillhouse.bundle(model, target, output, calibration)
