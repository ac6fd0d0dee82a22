"""`stillhouse evaluate`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import stillhouse
from stillhouse.errors import FAILED_CHECK_STATUS, UserError

app = typer.Typer()


@app.command("evaluate")
def print_evaluations(
    models: Annotated[list[Path], Argument(help="Model files. Each later one is compared with the first.")],
    labeled: Annotated[
        Path, Option(help="A directory with a subdirectory for each class, or a label file: CSV, xlsx or JSON.")
    ],
    as_json: Annotated[bool, Option("--json", help="Print a JSON list, with every class and changed image.")] = False,
    fail_if_worse: Annotated[
        bool, Option("--fail-if-worse", help="Exit with status 3 if a model is significantly worse than the first.")
    ] = False,
    subset: Annotated[
        str | None, Option(help="train, val or test, if the images are already split. Default: test, or else val.")
    ] = None,
    image_folder: Annotated[Path | None, Option(help="The directory that a label file's paths start from.")] = None,
    path_column: Annotated[str | None, Option(help="The label file's column of image paths.")] = None,
    label_column: Annotated[str | None, Option(help="The label file's column of labels.")] = None,
    label_delimiter: Annotated[
        str | None, Option(help="What separates several labels in a cell: a character, space or none.")
    ] = None,
    split_column: Annotated[
        str | None, Option(help="The label file's column of train, val and test; none ignores it.")
    ] = None,
) -> None:
    """Measure model files on labelled images, and compare them."""
    from stillhouse.monitoring.evaluation_text import format_evaluations

    if fail_if_worse and len(models) < 2:
        raise UserError("--fail-if-worse needs two or more models: the deployed one first, and then the new one.")
    evaluations = stillhouse.evaluate(
        models,
        labeled,
        subset=subset,
        image_folder=image_folder,
        path_column=path_column,
        label_column=label_column,
        label_delimiter=label_delimiter,
        split_column=split_column,
    )
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    print(json.dumps(list(map(asdict, evaluations)), indent=2) if as_json else format_evaluations(evaluations))
    if fail_if_worse and any(item.comparison and item.comparison.verdict == "worse" for item in evaluations):
        raise typer.Exit(FAILED_CHECK_STATUS)
