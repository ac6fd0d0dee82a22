"""The Python API of a project: create it, run it, and read its results."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stillhouse.config import ProjectConfig, load_params
from stillhouse.config.params_file import edit_params
from stillhouse.csv_escaping import unescape_text
from stillhouse.errors import UserError
from stillhouse.files import read_json
from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.dvc_file import refresh_dvc_yaml
from stillhouse.pipeline.dvc_repro import run_pipeline
from stillhouse.pipeline.repair import repair_dvc_files
from stillhouse.scaffold.creation import create_project
from stillhouse.scaffold.options import InitOptions
from stillhouse.scaffold.project_files import link_environment
from stillhouse.scaffold.relocation import relocate_data
from stillhouse.scaffold.upgrade import upgrade_project

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

PathInput = str | os.PathLike[str]
# A class or a student may be called NA or None, which pandas would parse as a missing value.
CSV_OPTIONS: dict[str, Any] = {"keep_default_na": False, "na_values": [""]}


@dataclass(frozen=True)
class Results:
    """The tables and files of one data set's last run."""

    models: pd.DataFrame  # a row for the teacher and each student
    differences: pd.DataFrame  # a row for each verdict
    recall: pd.DataFrame  # a row for each class
    source: str  # the student that ships
    file: Path | None  # to deploy; None if no file meets the limits
    report: Path

    @property
    def class_metrics(self) -> pd.DataFrame:
        """The exported file's test figures for each class. With several labels, its thresholds too."""
        return read_class_table(self.report.with_name("class_metrics.csv"))

    @property
    def predictions(self) -> pd.DataFrame:
        """The exported file's prediction for every image."""
        return self._read_image_list("predictions.csv")

    @property
    def label_next(self) -> pd.DataFrame:
        """The unlabelled images, ranked by how informative their labels would be."""
        return self._read_image_list("label_next.csv")

    @property
    def suspect_labels(self) -> pd.DataFrame:
        """The labelled images outside the test subset, ranked by how likely their labels are to be wrong."""
        return self._read_image_list("suspect_labels.csv")

    def _read_image_list(self, name: str) -> pd.DataFrame:
        from stillhouse.labeling.image_table_csv import read_list

        return read_list(self.report.with_name(name))


def read_class_table(path: Path) -> pd.DataFrame:
    """Read a CSV file of the report whose first column has the class names."""
    import pandas as pd

    if not path.exists():
        raise UserError(f"{path} does not exist yet. Run the project first.")
    table = pd.read_csv(path, dtype={0: str}, **CSV_OPTIONS)
    return table.set_index(table.columns[0]).rename(index=unescape_text)


class Project:
    """The project in the directory `root`. No method depends on the working directory."""

    def __init__(self, root: PathInput = ".") -> None:
        self.root = Path(root).expanduser().resolve()
        self.layout = ProjectLayout(self.root, self.root)
        if not self.layout.params_path.exists():
            raise UserError(f"there is no params.yaml in {self.root}. Create a project with `stillhouse init`.")

    def __repr__(self) -> str:
        return f"Project({str(self.root)!r})"

    @property
    def params(self) -> ProjectConfig:
        return load_params(self.layout.params_path)

    def set(self, changes: dict[str, Any]) -> Project:
        """Edit params.yaml, keeping its comments. Keys are dotted paths, such as `datasets.images.repeats`."""
        edit_params(changes, self.layout.params_path)
        return self

    def run(self, *stages: str, quiet: bool = False) -> Project:
        """Rebuild what has changed, as `dvc repro` does: everything, or the stages named and what they need."""
        for message in self.repair():
            if not quiet:
                logger.info(message)
        run_pipeline(self.layout, self.params, stages, quiet)
        return self

    def results(self, dataset: str | None = None) -> Results:
        """Read the results of the last run. `dataset` may be omitted if there is only one."""
        import pandas as pd

        dataset = self.resolve_dataset_name(dataset)
        report_directory = self.layout.get_output_directory(dataset) / "report"
        export_directory = self.layout.get_output_directory(dataset) / "export"
        export_metrics = read_json(export_directory / "metrics.json")
        if not (export_metrics and (report_directory / "recall.csv").exists()):
            raise UserError(f"{dataset} has no results yet. Run the project first.")
        return Results(
            models=pd.read_csv(report_directory / "comparison.csv", index_col="model", **CSV_OPTIONS),
            differences=pd.read_csv(report_directory / "differences.csv", **CSV_OPTIONS),
            recall=read_class_table(report_directory / "recall.csv"),
            source=export_metrics["source"],
            file=export_metrics["file"] and export_directory / export_metrics["file"],
            report=report_directory / "index.html",
        )

    def resolve_dataset_name(self, dataset: str | None) -> str:
        """Validate `dataset` or, if it is None, return the name of the only data set."""
        datasets = list(self.params.datasets)
        if dataset is None and len(datasets) == 1:
            return datasets[0]
        if dataset is None or dataset not in datasets:
            raise UserError(f"dataset={dataset!r}: name one of the data sets: {', '.join(datasets)}.")
        return dataset

    def promote(self, dataset: str | None = None) -> str:
        """Make the exported model the registry's `current` one, even if it is worse. Returns a message."""
        from stillhouse.tracking.promotion import promote_model

        return promote_model(self.layout, self.params, self.resolve_dataset_name(dataset))

    def repair(self) -> list[str]:
        """Fix incomplete DVC files, a stale dvc.yaml and a stale `.venv` link. Returns messages for the user."""
        messages = repair_dvc_files(self.layout) + link_environment(self.layout)
        refresh_dvc_yaml(self.layout, self.params)
        return messages

    def relocate(self, directory: PathInput) -> list[str]:
        """Read the data that params.yaml names from `directory`, in this copy of the project only."""
        return relocate_data(self.layout, self.params, Path(directory))

    def upgrade(self) -> list[str]:
        """Migrate what an earlier release stored, and return the changes. It is safe to interrupt and to repeat."""
        return upgrade_project(self.layout)


def init(
    directory: PathInput,
    *,
    labeled: PathInput | None = None,
    unlabeled: PathInput | None = None,
    classes: str | Sequence[str] | None = None,
    student: str | Sequence[str] = (),
    **options: Any,
) -> Project:
    """Create a project for your images or, without any, for the two demos. Takes `stillhouse init`'s options."""
    if isinstance(classes, str):
        classes = [name.strip() for name in classes.split(",")]
    students = [student] if isinstance(student, str) else list(student)
    init_options = InitOptions.from_arguments(
        labeled=labeled, unlabeled=unlabeled, classes=classes, student=students, **options
    )
    create_project(Path(directory).expanduser(), init_options)
    return Project(directory)
