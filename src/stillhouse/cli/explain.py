"""`stillhouse explain`."""

import csv
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from stillhouse.cli.predict import format_cell
from stillhouse.csv_escaping import escape_path

app = typer.Typer()


@app.command("explain")
def write_heat_maps(
    model: Annotated[Path, Argument(help="An exported ONNX file.")],
    images: Annotated[list[Path], Argument(help="Image files and directories.")],
    output: Annotated[Path, Option(help="The directory for the PNG files. No file is overwritten.")],
    label: Annotated[str | None, Option(help="The class to explain. Default: each predicted class.")] = None,
) -> None:
    """Draw a heat map of the evidence for each predicted class, beside the pixels that the model got."""
    from stillhouse.monitoring.explanation import stream_explanations

    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", line_buffering=True)  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for index, result in enumerate(stream_explanations(model, images, output, label)):
        if index == 0:  # invalid arguments raise before the header is printed
            writer.writerow(["path", "label", "confidence", "heat_map"])
        cells = format_cell(result.label), format_cell(result.confidence)
        writer.writerow([escape_path(str(result.path)), *cells, escape_path(str(result.output_path))])
