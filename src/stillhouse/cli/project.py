"""The subcommands that create, run and maintain a project."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import stillhouse
from stillhouse.cli.grouped_help import GroupedHelpCommand
from stillhouse.layout import get_project_layout
from stillhouse.logs import log_messages

logger = logging.getLogger(__name__)
app = typer.Typer()

# The sections of `init --help`.
ImageOption = partial(Option, rich_help_panel="Images")
LayoutOption = partial(Option, rich_help_panel="Layout, if it is not detected")
StudentOption = partial(Option, rich_help_panel="Student and training")
TeacherOption = partial(Option, rich_help_panel="Your own teacher")


@app.command("init", cls=GroupedHelpCommand)
def init_project(
    context: typer.Context,
    directory: Annotated[Path, Argument(help="The directory of the new project.")],
    labeled: Annotated[
        Path | None,
        ImageOption(help="Class directories, a label file (CSV, xlsx or JSON), or COCO, VOC or YOLO annotations."),
    ] = None,
    unlabeled: Annotated[Path | None, ImageOption(help="A directory tree of images.")] = None,
    val: Annotated[
        Path | None, ImageOption(help="Like --labeled. Without it, validation images are split off.")
    ] = None,
    test: Annotated[Path | None, ImageOption(help="Like --labeled. Without it, test images are split off.")] = None,
    classes: Annotated[
        str | None, ImageOption(help="Comma-separated class names. Without labels, they prompt a zero-shot teacher.")
    ] = None,
    multi_label: Annotated[
        bool, ImageOption("--multi-label", help="An image may have several classes, or none.")
    ] = False,
    flip: Annotated[bool, ImageOption("--flip", help="A horizontal flip preserves an image's class.")] = False,
    effort: Annotated[str | None, StudentOption(help="quick, standard (the default) or best.")] = None,
    size: Annotated[
        int | None, StudentOption(help="The models see whole images with the pixels of a square of this side.")
    ] = None,
    student: Annotated[
        list[str] | None, StudentOption(help="A student architecture, such as timm:NAME. Repeat for more.")
    ] = None,
    max_mb: Annotated[float | None, StudentOption(help="The maximum size of the exported file.")] = None,
    max_ms: Annotated[
        float | None, StudentOption(help="The maximum latency for one image, on one thread here.")
    ] = None,
    teacher: Annotated[
        str | None, TeacherOption(help="hf:NAME, timm:NAME, onnx:FILE, torchvision:NAME, MODULE:CLASS.")
    ] = None,
    weights: Annotated[Path | None, TeacherOption(help="Its checkpoint, if it needs one.")] = None,
    teacher_size: Annotated[int | None, TeacherOption(help="The side in pixels that it was trained at.")] = None,
    teacher_crop_from: Annotated[
        int | None, TeacherOption(help="The shorter side before its centre crop; 0: none.")
    ] = None,
    teacher_interpolation: Annotated[str | None, TeacherOption(help="Its resampling filter, such as bicubic.")] = None,
    teacher_mean: Annotated[
        str | None, TeacherOption(help="Its mean for pixels from 0 to 1: one value, or R,G,B.")
    ] = None,
    teacher_std: Annotated[str | None, TeacherOption(help="Its standard deviation, like --teacher-mean.")] = None,
    teacher_channels: Annotated[str | None, TeacherOption(help="Its channel order: rgb or bgr.")] = None,
    image_folder: Annotated[
        Path | None, LayoutOption(help="The directory that a label file's paths start from.")
    ] = None,
    path_column: Annotated[str | None, LayoutOption(help="The label file's column of image paths.")] = None,
    label_column: Annotated[str | None, LayoutOption(help="The label file's column of labels.")] = None,
    label_delimiter: Annotated[
        str | None, LayoutOption(help="What separates several labels in a cell: a character, space or none.")
    ] = None,
    split_column: Annotated[
        str | None, LayoutOption(help="The label file's column of train, val and test; none ignores it.")
    ] = None,
    class_level: Annotated[
        str | None, LayoutOption(help="Which nested directories are the classes: top or leaf.")
    ] = None,
    bit_depth: Annotated[int | None, LayoutOption(help="The number of bits that 16-bit files use.")] = None,
) -> None:
    """Create a project for your images or, without options, for the two demos."""
    stillhouse.init(**{name: value for name, value in context.params.items() if value is not None})


@app.command("run")
def run_stages(
    stages: Annotated[list[str] | None, Argument(help="DVC stage names, such as teacher@images. Default: all.")] = None,
) -> None:
    """Rebuild what has changed, as `dvc repro` does, with overall progress and the answer last."""
    stillhouse.Project().run(*stages or ())


@app.command("label")
def label_images(
    dataset: Annotated[str | None, Argument(help="A name under `datasets`, if there are several.")] = None,
    suspects: Annotated[bool, Option("--suspects", help="Review the labels that are probably wrong instead.")] = False,
    count: Annotated[int, Option(min=1, help="The number of images to queue, from the top of the ranking.")] = 500,
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 5050,
) -> None:
    """Serve a page on loopback for labelling the most informative images."""
    from stillhouse.labeling.server import serve_labeling_page
    from stillhouse.labeling.session import open_session

    project = stillhouse.Project()
    dataset = project.resolve_dataset_name(dataset)
    serve_labeling_page(open_session(project.layout, project.params, dataset, suspects, count), port)


@app.command("tune")
def tune_hyperparameters(
    dataset: Annotated[str, Argument(help="A name under `datasets` in params.yaml.")],
    trials: Annotated[int, Option(min=1, help="The total number of trials, including those of earlier calls.")] = 30,
    stage: Annotated[str, Option(help="Any of the data set's students.")] = "distill_hybrid",
    workers: Annotated[int, Option(min=1, max=256, help="The number of parallel trials. They divide the cores.")] = 1,
    apply: Annotated[bool, Option("--apply", help="Write the best settings into params.yaml.")] = False,
) -> None:
    """Search a student's hyperparameters on validation data."""
    from stillhouse.tuning import tune_student

    tune_student(stillhouse.Project(), dataset, stage, trials, workers, apply)


@app.command("ui")
def serve_mlflow_ui(port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Synchronize MLflow with the outputs, serve it on loopback, and print links to the runs."""
    from stillhouse.tracking.ui import serve_ui

    serve_ui(get_project_layout(), port)


@app.command("join")
def join_stage(
    stage: Annotated[str, Argument(help="A DVC stage name, such as teacher@fashion.")],
    node: Annotated[int, Option(min=1, help="This machine's node rank. Node 0 runs `dvc repro`.")],
) -> None:
    """Add this machine to a distributed stage that node 0 is running."""
    from stillhouse.pipeline.distributed import join_cluster

    name, _, dataset = stage.partition("@")
    join_cluster(get_project_layout(), name, dataset, node)


@app.command("promote")
def promote_model(
    dataset: Annotated[str | None, Argument(help="A name under `datasets`, if there are several.")] = None,
) -> None:
    """Make the exported model the registry's `current` one, even if it is worse."""
    logger.info(stillhouse.Project().promote(dataset))


@app.command("repair")
def repair_project() -> None:
    """Move aside DVC's own files that a kill or a full disk left incomplete, and regenerate dvc.yaml."""
    log_messages(logger, stillhouse.Project().repair())


@app.command("relocate")
def relocate_images(
    directory: Annotated[Path, Argument(help="The directory that holds your copy of the images.")],
) -> None:
    """Point this copy of the project at your copy of its data. params.yaml is not changed."""
    log_messages(logger, stillhouse.Project().relocate(directory))


@app.command("upgrade")
def upgrade_project() -> None:
    """Migrate a project that an earlier release created. It is safe to interrupt and to repeat."""
    log_messages(logger, stillhouse.Project().upgrade() or ["The project is up to date."])
