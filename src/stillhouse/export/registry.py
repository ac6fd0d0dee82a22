"""The registry of export formats. Importing it loads neither torch nor any format's libraries."""

from stillhouse.errors import UserError
from stillhouse.export.exporter import ExportedArtifact, Exporter
from stillhouse.export.onnx_exporter import OnnxExporter

EXPORTERS: list[Exporter] = [OnnxExporter()]


def list_artifacts() -> list[ExportedArtifact]:
    """Every artifact, in order of preference: the first that is eligible and within the limits ships."""
    return [artifact for exporter in EXPORTERS for artifact in exporter.artifacts]


def get_default_artifact() -> ExportedArtifact:
    """The float ONNX file, which represents a student when no artifact is within the limits."""
    return list_artifacts()[0]


def get_artifact(file_name: str | None) -> ExportedArtifact:
    """The artifact for the `file` of the export stage's metrics.json. None gives the default artifact."""
    if file_name is None:
        return get_default_artifact()
    artifacts = {artifact.file_name: artifact for artifact in list_artifacts()}
    if file_name not in artifacts:
        raise UserError(f"file={file_name!r} must be one of: {', '.join(artifacts)}. Run the export stage again.")
    return artifacts[file_name]


def get_exporter(artifact: ExportedArtifact) -> Exporter:
    return next(exporter for exporter in EXPORTERS if artifact in exporter.artifacts)
