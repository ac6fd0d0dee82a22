"""Export candidate students in every registered format, measure the artifacts, and select one within the limits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.config import ExportConfig
from stillhouse.evaluation.calibration import Calibration
from stillhouse.evaluation.model_selection import MIN_INT8_AGREEMENT
from stillhouse.export.benchmark import BenchmarkResult, benchmark_models
from stillhouse.export.exporter import ExportedArtifact, ExportRequest, ExportResult
from stillhouse.export.onnx_exporter import FLOAT_ARTIFACT, INT8_ARTIFACT
from stillhouse.export.registry import EXPORTERS, get_exporter, list_artifacts
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import load_model


@dataclass
class Candidate:
    """A student whose artifacts are in `directory`."""

    name: str
    directory: Path
    calibration: Calibration
    results: dict[ExportedArtifact, ExportResult]
    speeds: dict[ExportedArtifact, BenchmarkResult] = field(default_factory=dict)  # set by benchmark_candidates

    @property
    def details(self) -> dict[str, Any]:
        """The exporters' entries for choice.json."""
        details: dict[str, Any] = {}
        for artifact in list_artifacts():
            details |= {artifact.metric_prefix + key: value for key, value in self.results[artifact].details.items()}
        return details

    def get_path(self, artifact: ExportedArtifact) -> Path:
        return self.directory / artifact.file_name


def iter_distinct_models(ranked_names: Iterable[str], dataset_directory: Path) -> Iterator[tuple[str, Classifier]]:
    """The first of `ranked_names` for each stored model config: the others have the same size and latency."""
    model_configs = []
    for name in ranked_names:
        model = load_model(dataset_directory / name / "model.safetensors")
        if model.settings not in model_configs:
            model_configs.append(model.settings)
            yield name, model


def export_candidate(name: str, request: ExportRequest, directory: Path) -> Candidate:
    """Write every registered artifact of the student `name` into `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    results: dict[ExportedArtifact, ExportResult] = {}
    for exporter in EXPORTERS:
        results |= exporter.write_artifacts(request, directory)
    return Candidate(name, directory, request.calibration, results)


def benchmark_candidates(candidates: Sequence[Candidate], images: np.ndarray) -> None:
    """Set each candidate's `speeds` on prepared `images`. All are timed together, so under the same system load."""
    models = {}
    for candidate in candidates:
        for artifact in list_artifacts():
            path = candidate.get_path(artifact)
            models[path] = get_exporter(artifact).open_artifact(path, thread_count=1)
    speeds = benchmark_models(models, images)
    for candidate in candidates:
        candidate.speeds = {artifact: speeds[candidate.get_path(artifact)] for artifact in list_artifacts()}


def select_artifact(candidates: Sequence[Candidate], limits: ExportConfig) -> tuple[Candidate, ExportedArtifact | None]:
    """The first of `candidates` with an eligible artifact within `limits`, and its most preferred such artifact.

    If there is none, the first candidate and None.
    """
    artifacts = list_artifacts()
    if limits.prefer == "int8":
        artifacts.sort(key=lambda artifact: artifact != INT8_ARTIFACT)
    for candidate in candidates:
        for artifact in artifacts:
            if candidate.results[artifact].is_eligible and not describe_excess(candidate.speeds[artifact], limits):
                return candidate, artifact
    return candidates[0], None


def describe_excess(speed: BenchmarkResult, limits: ExportConfig) -> str:
    """The `limits` that `speed` exceeds, such as "max_ms=2 (it takes 2.6 ms)". Empty if there are none."""
    excesses = []
    if limits.max_mb and speed["bytes"] > 1e6 * limits.max_mb:
        excesses.append(f"max_mb={limits.max_mb:g} (it has {speed['bytes'] / 1e6:.3g} MB)")
    if limits.max_ms and speed["latency_ms"] > limits.max_ms:
        excesses.append(f"max_ms={limits.max_ms:g} (it takes {speed['latency_ms']:.3g} ms)")
    return " and ".join(excesses)


def describe_int8_choice(candidate: Candidate, limits: ExportConfig) -> str:
    """Why `select_artifact` does or does not choose the int8 file of `candidate`."""
    float_speed, int8_speed = candidate.speeds[FLOAT_ARTIFACT], candidate.speeds[INT8_ARTIFACT]
    result = candidate.results[INT8_ARTIFACT]
    float_excess, int8_excess = describe_excess(float_speed, limits), describe_excess(int8_speed, limits)
    comparison = (
        f"It has {int8_speed['bytes'] / float_speed['bytes']:.0%} of the float file's size and "
        f"{int8_speed['latency_ms'] / float_speed['latency_ms']:.0%} of its latency here, and shares "
        f"{result.details['float_agreement']:.1%} of its labels for unseen images."
    )
    if not result.is_eligible:
        reason = f"its agreement with the float file is under {MIN_INT8_AGREEMENT:.0%}"
    elif int8_excess:
        reason = f"it exceeds {int8_excess}"
    elif float_excess:
        return f"Deploy {INT8_ARTIFACT.file_name}: the float file exceeds {float_excess}. {comparison}"
    elif limits.prefer == "int8":
        return f"Deploy {INT8_ARTIFACT.file_name}: `export.prefer` is int8. {comparison}"
    else:
        reason = "the float file is more exact, and exceeds no limit under `export`"
    return f"{INT8_ARTIFACT.file_name} is not the file to deploy: {reason}. {comparison}"
