import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import stillhouse
from stillhouse.config import ModelConfig
from stillhouse.errors import UserError
from stillhouse.export.onnx_conversion import write_onnx
from stillhouse.files import FORMAT_VERSION
from stillhouse.inference import ModelMetadata, ResizeTransform
from stillhouse.models.classifier import Classifier
from stillhouse.models.safetensors_header import read_header
from stillhouse.models.serialization import load_model, save_model
from stillhouse.tasks import DEFAULT_TASK, TASKS
from stillhouse.tasks.multiclass import MulticlassTask

STORED = Path(__file__).parents[1] / "stored"
PATH = Path("model.onnx")
METADATA = ModelMetadata.create(["a", "b"], [3, 4, 4])


class ConstantTask(MulticlassTask):
    name = "constant"

    def compute_probabilities(self, logits):
        return np.full(logits.shape, 0.125)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_older_formats_get_the_defaults(version):
    directory = STORED / f"format{version}"
    properties = {entry.key: entry.value for entry in onnx.load(directory / "student.onnx").metadata_props}
    from_onnx = ModelMetadata.from_onnx_properties(properties, PATH)
    _, from_header = read_header(directory / "model.safetensors")
    for metadata in (from_onnx, from_header):
        assert (metadata.format_version, metadata.task) == (version, DEFAULT_TASK)
        assert metadata.decode_shape == metadata.input_shape == [1, 16, 16]
        assert (metadata.bit_depth, metadata.resize_transform) == (16, ResizeTransform())
    assert from_onnx.unsure_below == (0.782 if version == 3 else None)
    assert list(from_onnx.to_onnx_properties().items()) == list(properties.items())


def test_onnx_properties_have_fixed_keys_and_order():
    metadata = METADATA.add_decoding([3, 8, 8], None, {"crop_from": 9}).add_calibration(1.5, 0.25)
    assert list(metadata.to_onnx_properties().items()) == [
        ("format", str(FORMAT_VERSION)),
        ("classes", '["a", "b"]'),
        ("input_shape", "[3, 4, 4]"),
        ("decode_shape", "[3, 8, 8]"),
        ("bit_depth", "16"),
        ("framing", '{"crop_from": 9}'),
        ("temperature", "1.5"),
        ("unsure_below", "0.25"),
    ]


def test_the_safetensors_header_has_fixed_keys_and_order():
    metadata = ModelMetadata.create(["a"], [1, 2, 2], extra_fields={"code": "", "bit_depth": None})
    expected = {
        "format": FORMAT_VERSION,
        "model": {},
        "shape": [1, 2, 2],
        "classes": ["a"],
        "code": "",
        "bit_depth": None,
    }
    assert json.dumps(metadata.to_safetensors_header({})) == json.dumps(expected)


def test_properties_of_other_tools_are_ignored():
    properties = METADATA.to_onnx_properties() | {"onnx.infer": "onnxruntime.quant"}
    assert ModelMetadata.from_onnx_properties(properties, PATH).classes == ["a", "b"]


@pytest.mark.parametrize(
    ("key", "value", "message"), [("format", "99", "Upgrade"), ("task", '"other"', "task='other'")]
)
def test_an_unknown_format_or_task_is_rejected(key, value, message):
    with pytest.raises(UserError, match=message):
        ModelMetadata.from_onnx_properties(METADATA.to_onnx_properties() | {key: value}, PATH)


@pytest.mark.slow
def test_the_task_is_stored_and_computes_the_probabilities(tmp_path, monkeypatch):
    task = ConstantTask()
    monkeypatch.setitem(TASKS, task.name, task)
    model = Classifier(ModelConfig(architecture="mlp"), [1, 4, 4], ["a", "b"], task=task)
    save_model(model, tmp_path / "model.safetensors")
    write_onnx(model, tmp_path / "model.onnx")
    assert load_model(tmp_path / "model.safetensors").task is task
    for name in ("model.safetensors", "model.onnx"):
        predictions = stillhouse.load(tmp_path / name).predict(np.zeros((8, 8), np.uint8))
        assert predictions["confidence"].tolist() == [0.125]
