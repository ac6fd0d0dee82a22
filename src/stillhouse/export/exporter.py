"""The interface of an export format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stillhouse.config import DatasetConfig
    from stillhouse.data.prepared import PreparedDataset
    from stillhouse.evaluation.calibration import Calibration
    from stillhouse.inference.model import InferenceModel
    from stillhouse.models.classifier import Classifier


@dataclass(frozen=True)
class ExportedArtifact:
    """A file that the export stage writes. Each field is unique among the registered artifacts."""

    file_name: str
    metric_prefix: str  # of its keys in metrics.json and choice.json
    speed_name: str  # its key in speed.json


@dataclass(frozen=True)
class ExportRequest:
    """A student to export. An exporter may calibrate and verify on any subset of `data` except test."""

    model: Classifier
    calibration: Calibration
    data: PreparedDataset
    settings: DatasetConfig


@dataclass(frozen=True)
class ExportResult:
    """The outcome of writing one artifact."""

    is_eligible: bool = True  # whether it matches the student closely enough to ship
    details: dict[str, Any] = field(default_factory=dict)  # for choice.json, where the keys get its `metric_prefix`


class Exporter(ABC):
    """Writes a student in one format, and opens the files for measurement.

    The stage graph imports every exporter to list its `artifacts`. So an exporter's module imports torch and the
    format's libraries inside its methods, with import statements, which the stage's code hash follows.
    """

    artifacts: tuple[ExportedArtifact, ...]  # in order of preference

    @abstractmethod
    def write_artifacts(self, request: ExportRequest, directory: Path) -> dict[ExportedArtifact, ExportResult]:
        """Write each of `artifacts` into `directory`, which holds the files of the exporters registered earlier."""

    @abstractmethod
    def open_artifact(self, path: Path, thread_count: int | None = None) -> InferenceModel:
        """Open a written artifact on `thread_count` CPU threads, or on all available cores."""
