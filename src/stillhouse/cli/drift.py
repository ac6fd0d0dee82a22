"""`stillhouse drift`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from stillhouse.cli.predict import EveryOption, PathsArgument, resolve_standard_input
from stillhouse.errors import FAILED_CHECK_STATUS, format_error_list

if TYPE_CHECKING:
    from stillhouse.monitoring.drift import DriftReport

app = typer.Typer()


@app.command("drift")
def print_drift(
    model: Annotated[Path, Argument(help="An exported ONNX file.")],
    paths: PathsArgument,
    top: Annotated[int, Option(min=0, help="The number of most unfamiliar images to list.")] = 10,
    every: EveryOption = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    fail_if_drifted: Annotated[bool, Option("--fail-if-drifted", help="Exit with status 3 if there is drift.")] = False,
) -> None:
    """Test whether images differ from the training images, and list the most unfamiliar ones."""
    from stillhouse.monitoring.drift import drift

    report = drift(model, resolve_standard_input(paths), top, every)
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    print(json.dumps(asdict(report), indent=2) if as_json else format_report(report))
    if report.unreadable:
        heading = f"warning: {len(report.unreadable)} unreadable files were skipped:"
        print(format_error_list(heading, report.unreadable), file=sys.stderr)
    if fail_if_drifted and report.has_drifted:
        raise typer.Exit(FAILED_CHECK_STATUS)


def format_report(report: DriftReport) -> str:
    p_value = "p < 0.0001" if report.p_value < 0.0001 else f"p = {report.p_value:.2g}"
    verdict = "Drift: these images differ from" if report.has_drifted else "No drift: no significant difference from"
    lines = [
        f"{verdict} the training images ({p_value}).",
        "",
        "            images  unfamiliar  median unfamiliarity",
        f"this batch {report.image_count:7,} {report.unfamiliar_share:11.1%} {report.median_unfamiliarity:21.2f}",
        f"held out   {report.reference_image_count:7,} {report.reference_unfamiliar_share:11.1%} "
        f"{report.reference_median_unfamiliarity:21.2f}",
    ]
    if report.most_unfamiliar:
        lines += ["", "Highest unfamiliarity (above 1 is unfamiliar):"]
    for image in report.most_unfamiliar:
        time = "" if image.time is None else f" at {image.time:g} s"
        lines.append(f"{image.unfamiliarity:6.2f}  {image.path}{time}  ({image.guess or 'no class'}?)")
    return "\n".join(lines)
