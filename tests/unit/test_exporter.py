import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from stillhouse.config import ComputeConfig, DatasetConfig, ExportConfig, ModelConfig, ShapesConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.data.sources import shapes
from stillhouse.errors import UserError
from stillhouse.evaluation.logits import EVALUATION_SUBSETS, save_logits
from stillhouse.export import benchmark, quantization
from stillhouse.export.candidates import Candidate, select_artifact
from stillhouse.export.exporter import ExportedArtifact, Exporter, ExportResult
from stillhouse.export.onnx_exporter import FLOAT_ARTIFACT, INT8_ARTIFACT
from stillhouse.export.registry import EXPORTERS, get_artifact
from stillhouse.files import read_json, write_json
from stillhouse.inference import InferenceModel, ModelMetadata
from stillhouse.layout import ProjectLayout
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import save_model
from stillhouse.models.torch_inference import TorchModel
from stillhouse.pipeline.stage_context import StageContext

STAGE_SCRIPT = Path(__file__).parents[2] / "stages/export.py"
MODEL_CONFIG = ModelConfig(architecture="mlp", hidden=[256])  # 0.27 MB in float, and 0.08 MB in int8
TOY_ARTIFACT = ExportedArtifact("student.toy", metric_prefix="toy_", speed_name="student_toy")


class ToyModel(InferenceModel):
    """Always predicts the first class."""

    def prepare_inputs(self, images):
        return images

    def run_batch(self, inputs):
        return np.eye(len(self.classes))[np.zeros(len(inputs), int)]


class ToyExporter(Exporter):
    artifacts = (TOY_ARTIFACT,)

    def write_artifacts(self, request, directory):
        metadata = ModelMetadata.create(request.model.classes, request.model.shape)
        write_json(directory / TOY_ARTIFACT.file_name, metadata.to_onnx_properties())
        return {TOY_ARTIFACT: ExportResult(details={"version": 1})}

    def open_artifact(self, path, thread_count=None):
        return ToyModel(ModelMetadata.from_onnx_properties(read_json(path), path), batch_size=8)


def create_export_stage(root, limits):
    """The export stage of a project in `root` with an untrained teacher and student."""
    student = {"model": MODEL_CONFIG, "subsets": ["labeled"], "loss": {"labels": 1}, "steps": 1}
    prepare = ShapesConfig(source="shapes", test=60)
    settings = DatasetConfig.model_validate(
        {"prepare": prepare, "teacher": {"model": MODEL_CONFIG}, "small": student, "export": limits}
    )
    stage = StageContext(ProjectLayout(root, root), "export", "shapes", settings, ComputeConfig(), "", "")
    data = PreparedDataset(stage.prepared_directory)
    shapes.prepare_dataset(prepare, data, root)
    for seed, name in enumerate(["teacher", "small"]):
        directory = stage.dataset_directory / name
        save_model(Classifier(MODEL_CONFIG, data.shape, data.classes, seed), directory / "model.safetensors")
        model = TorchModel(directory / "model.safetensors")
        save_logits(
            directory, [{subset: model.compute_logits(data.get_images(subset)) for subset in EVALUATION_SUBSETS}]
        )
        write_json(directory / "metrics.json", {})
    stage.layout.state_directory.mkdir(exist_ok=True)
    stage.output_directory.mkdir()
    return stage


@pytest.fixture
def run_export(working_directory, monkeypatch):
    monkeypatch.setattr(benchmark, "BENCHMARK_SECONDS", 0)
    monkeypatch.setattr(benchmark, "MIN_ROUNDS", 1)

    def run_stage(max_mb, prefer="float"):
        stage = create_export_stage(working_directory, ExportConfig(max_mb=max_mb, prefer=prefer))
        return stage, runpy.run_path(str(STAGE_SCRIPT))["run"](stage)

    return run_stage


@pytest.fixture
def toy_exporter():
    EXPORTERS.append(ToyExporter())
    yield
    EXPORTERS.pop()


@pytest.mark.slow
def test_a_registered_exporters_artifact_is_written_measured_and_eligible(toy_exporter, run_export):
    stage, metrics = run_export(max_mb=0.001)
    directory = stage.output_directory
    speeds = read_json(directory / "speed.json")
    assert list(speeds) == ["teacher", "student", "student_int8", "student_toy"]
    assert speeds["student_toy"]["bytes"] == (directory / "student.toy").stat().st_size
    assert metrics["student_toy_images_per_second"] > 0
    assert read_json(directory / "metrics.json")["file"] == "student.toy"
    expected_accuracy = np.mean(PreparedDataset(stage.prepared_directory).get_labels("test") == 0)
    assert metrics["shipped_test_accuracy"] == metrics["toy_test_accuracy"] == expected_accuracy
    assert list(read_json(directory / "choice.json")) == [
        *("why", "limits", "ranking", "temperature", "unsure_below"),
        *("int8_scheme", "int8_float_agreement", "toy_version", "int8_why", "candidates"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("max_mb", "prefer", "agreement", "expected_file", "expected_reason"),
    [
        (1, "int8", 0.99, "student.int8.onnx", "Deploy student.int8.onnx: `export.prefer` is int8"),
        (1, "int8", 0.9, "student.onnx", "not the file to deploy: its agreement"),
        (1, "float", 0.99, "student.onnx", "not the file to deploy: the float file is more exact"),
        (0.2, "float", 0.99, "student.int8.onnx", "Deploy student.int8.onnx: the float file exceeds max_mb=0.2"),
        (0.2, "float", 0.9, None, "not the file to deploy: its agreement with the float file is under 92%"),
        (0.01, "float", 0.99, None, "not the file to deploy: it exceeds max_mb=0.01"),
    ],
)
def test_int8_ships_only_if_it_agrees_with_float_and_is_preferred_or_alone_within_the_limits(
    run_export, monkeypatch, max_mb, prefer, agreement, expected_file, expected_reason
):
    write_int8 = quantization.write_int8
    monkeypatch.setattr(quantization, "write_int8", lambda *args: replace(write_int8(*args), agreement=agreement))
    stage, _ = run_export(max_mb, prefer)
    assert read_json(stage.output_directory / "metrics.json")["file"] == expected_file
    assert expected_reason in read_json(stage.output_directory / "choice.json")["int8_why"]


@pytest.mark.parametrize(("max_ms", "expected_artifact"), [(3, FLOAT_ARTIFACT), (1.5, INT8_ARTIFACT), (0.5, None)])
def test_the_best_students_int8_file_is_preferred_to_the_runner_ups_float_file(tmp_path, max_ms, expected_artifact):
    def create_candidate(name, float_ms, int8_ms):
        latencies = {FLOAT_ARTIFACT: float_ms, INT8_ARTIFACT: int8_ms}
        speeds = {artifact: {"bytes": 1, "latency_ms": latency} for artifact, latency in latencies.items()}
        return Candidate(name, tmp_path, None, dict.fromkeys(latencies, ExportResult()), speeds)

    candidates = [create_candidate("best", 2, 1.2), create_candidate("runner_up", 1, 1)]
    assert select_artifact(candidates, ExportConfig(max_ms=max_ms)) == (candidates[0], expected_artifact)


def test_get_artifact_defaults_to_the_float_file_and_rejects_unknown_names():
    assert get_artifact(None).file_name == "student.onnx"
    assert get_artifact("student.int8.onnx").metric_prefix == "int8_"
    with pytest.raises(UserError, match="file='other'"):
        get_artifact("other")


def test_listing_artifacts_loads_no_runtime():
    code = """
import sys
from stillhouse.export.registry import list_artifacts
assert list_artifacts()
assert not {"torch", "onnx", "onnxruntime", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
