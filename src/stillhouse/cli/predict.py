"""`stillhouse predict`."""

import csv
import sys
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, BinaryIO

import typer
from typer import Argument, Option

import stillhouse
from stillhouse.csv_escaping import escape_path, escape_text

app = typer.Typer()

PathsArgument = Annotated[list[Path], Argument(help="Image files, videos and directories; - is standard input.")]
EveryOption = Annotated[
    float | None,
    Option(metavar="SECONDS", help="Read videos too, with a frame at this interval. 1 if a path names a video."),
]


@app.command("predict")
def print_predictions(
    model: Annotated[
        Path, Argument(help="An exported ONNX file, or the model.safetensors of the teacher or a student.")
    ],
    paths: PathsArgument,
    top: Annotated[int, Option(min=1, help="The number of most probable classes to print.")] = 1,
    unsure: Annotated[
        bool, Option("--unsure", help="Withhold the label for unfamiliar images and low confidences, and say which.")
    ] = False,
    every: EveryOption = None,
) -> None:
    """Print path, label and confidence for each image, as CSV.

    A multi-label model joins its labels with ; and adds each class's probability.
    """
    from stillhouse.inference.inputs import resolve_frame_interval
    from stillhouse.inference.predictor import PredictionColumns

    predictor = stillhouse.load(model)
    sources = resolve_standard_input(paths)
    every = resolve_frame_interval(sources, every)
    columns = PredictionColumns(predictor.model.metadata, top, unsure, every is not None)
    predictions = predictor.stream_predictions(sources, every)
    first_predictions = list(islice(predictions, 1))  # invalid `paths` raise here, before the header is printed
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", line_buffering=True)  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns.names)
    for origin, prediction in chain(first_predictions, predictions):
        _, *cells = columns.format_row(origin, prediction)
        writer.writerow([escape_path(str(origin.path)), *map(format_cell, cells)])


def resolve_standard_input(paths: list[Path]) -> list[Path | BinaryIO]:
    return [sys.stdin.buffer if str(path) == "-" else path for path in paths]


def format_cell(value: str | float | None) -> str:
    return f"{value:.4f}" if isinstance(value, float) else escape_text(value or "")
