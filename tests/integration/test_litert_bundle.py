"""`stillhouse bundle --target litert`, in the LiteRT interpreter."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter
from bundled_models import PHOTO_STUDENT, STORED_MODELS, create_prepared_images, write_guarded_model
from multilabel_models import write_stripe_images, write_stripe_model
from PIL import ExifTags, Image
from sample_images import create_scene, write_images
from typer.testing import CliRunner

import stillhouse
from stillhouse import UserError
from stillhouse.bundling.litert import operators
from stillhouse.bundling.litert.files.predict import Classifier, preprocess_image
from stillhouse.bundling.litert.writer import find_float_model
from stillhouse.cli import app
from stillhouse.data.prepared import PreparedDataset
from stillhouse.export.quantization import write_int8
from stillhouse.files import read_json
from stillhouse.inference.image_io import decode_image
from stillhouse.inference.onnx_model import OnnxModel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """The exported file of a project that has prepared images."""
    root = tmp_path_factory.mktemp("project")
    path = write_guarded_model(root / "outputs/images/export")
    data = PreparedDataset(root / "data/prepared/images")
    data.write_classes(OnnxModel(path).classes)
    data.write_subset("unlabeled", create_prepared_images(64))
    data.write_subset("labeled", create_prepared_images(3))
    data.write_subset("val", create_prepared_images(3))
    return path


@pytest.fixture(scope="module")
def directory(model_path, tmp_path_factory):
    output = tmp_path_factory.mktemp("litert")
    result = CliRunner().invoke(app, ["bundle", str(model_path), "--target", "litert", "--output", str(output)])
    assert result.exit_code == 0, result.exception
    return output


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    photos = tmp_path_factory.mktemp("photos")
    write_images(photos, 8, first_seed=5000)
    return photos


# These images hardly vary within a class, so 8-bit weights move their unfamiliarity by up to 0.3.
@pytest.mark.parametrize(
    ("file_name", "tolerance", "score_margin"), [("model.tflite", 1e-4, 0.02), ("model.int8.tflite", 0.02, 0.35)]
)
def test_answers_equal_those_of_predict_for_familiar_and_unfamiliar_images(
    model_path, directory, photos, file_name, tolerance, score_margin
):
    familiar = sorted(photos.rglob("*.png"))
    unfamiliar = [create_scene(seed) for seed in range(6)] + [Image.new("RGB", (20, 20), "red")]
    images = familiar + unfamiliar
    expected = [prediction for _, prediction in stillhouse.load(model_path).stream_predictions(images)]
    assert {item.unsure_reason for item in expected[len(familiar) :]} == {"unfamiliar"}
    actual = list(map(Classifier(directory / file_name).predict, images))
    for item, prediction in zip(actual, expected, strict=True):
        if prediction.unfamiliarity > 1 + score_margin:
            assert item["reason"] == "unfamiliar" and item["confidence"] < 0.51
        elif prediction.unfamiliarity < 1 - score_margin:
            assert (item["label"], item["reason"]) == (prediction.label, None)
            assert item["confidence"] == pytest.approx(prediction.confidence, abs=tolerance)
    assert sum(prediction.unfamiliarity < 1 - score_margin for prediction in expected) > 5


def test_a_multi_label_model_gives_the_answers_of_predict(tmp_path):
    model_path = write_stripe_model(tmp_path / "m.onnx", thresholds=[0.001, 0.5, 0.999])
    paths, _ = write_stripe_images(tmp_path / "photos", 32)
    directory = stillhouse.bundle(model_path, "litert", tmp_path / "bundle", tmp_path / "photos")
    expected = stillhouse.load(model_path).predict(paths)
    for file_name, tolerance in (("model.tflite", 1e-4), ("model.int8.tflite", 0.02)):
        classifier = Classifier(directory / file_name)
        actual = pd.DataFrame(map(classifier.predict, paths))
        pd.testing.assert_frame_equal(actual[expected.columns[1:]], expected.drop(columns="path"), atol=tolerance)
        assert actual["labels"].str.join(";").tolist() == expected["label"].tolist()
        assert classifier.predict(create_scene(0))["reason"] == "unfamiliar"


def test_the_integer_file_has_no_float_tensor_and_is_described(directory):
    interpreter = Interpreter(str(directory / "model.int8.tflite"))
    assert {tensor["dtype"] for tensor in interpreter.get_tensor_details()} <= {np.int8, np.int16, np.int32, np.int64}
    metadata = read_json(directory / "model.json")
    description = metadata["files"]["model.int8.tflite"]
    assert description["input"]["scale"] == 1 / 255 and description["input"]["zero_point"] == -128
    for output, details in zip(description["outputs"], interpreter.get_output_details(), strict=True):
        assert (output["name"], output["scale"]) == (details["name"], pytest.approx(details["quantization"][0]))
    assert (directory / "labels.txt").read_text().splitlines() == metadata["classes"]


def test_the_script_runs_without_stillhouse_and_gives_the_sample_answer(directory):
    script = "import runpy, sys; sys.modules['stillhouse'] = None; runpy.run_path('predict.py', run_name='__main__')"
    command = [sys.executable, "-c", script, "missing.jpg", "sample.png"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    actual, expected = json.loads(result.stdout), read_json(directory / "sample.json")
    assert (actual["label"], actual["confidence"]) == (expected["label"], pytest.approx(expected["confidence"], 1e-3))
    assert result.returncode == 1 and "missing.jpg" in result.stderr


def test_a_large_rotated_jpeg_is_decoded_as_predict_decodes_it(model_path, directory, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    create_scene(0).resize((803, 601)).save(tmp_path / "photo.jpg", exif=exif)
    model = OnnxModel(model_path)
    pixels = decode_image(tmp_path / "photo.jpg", model.decode_shape, resize_transform=model.framing)
    actual = preprocess_image(tmp_path / "photo.jpg", read_json(directory / "model.json"))
    np.testing.assert_array_equal(actual.transpose(2, 0, 1), model.prepare_inputs(pixels[None])[0])


@pytest.mark.parametrize(
    "path", sorted(STORED_MODELS.rglob("*.onnx")), ids=lambda path: str(path.relative_to(STORED_MODELS))
)
def test_every_stored_file_is_bundled(path, photos, tmp_path):
    stillhouse.bundle(path, "litert", tmp_path, calibration=photos)
    photo = photos / "red/red0.png"
    [expected] = stillhouse.load(find_float_model(path)).predict(photo)["confidence"]
    assert Classifier(tmp_path / "model.tflite").predict(photo)["confidence"] == pytest.approx(expected, abs=1e-5)
    assert Classifier(tmp_path / "model.int8.tflite").predict(photo)["confidence"] == pytest.approx(expected, abs=0.03)


def test_a_file_with_integer_activations_is_converted_from_its_float_original(photos, tmp_path):
    float_path = Path(shutil.copy(STORED_MODELS / "photo_models/format4/student/student.onnx", tmp_path))
    images = create_prepared_images(30)
    assert write_int8(float_path, tmp_path / "student.int8.onnx", images, images).scheme == "static"
    stillhouse.bundle(tmp_path / "student.int8.onnx", "litert", tmp_path / "bundle", photos)
    assert (tmp_path / "bundle/model.int8.tflite").exists()
    float_path.unlink()
    with pytest.raises(UserError, match=r"Pass the student\.onnx"):
        stillhouse.bundle(tmp_path / "student.int8.onnx", "litert", tmp_path / "second", photos)


def test_a_wrong_conversion_is_caught_and_nothing_is_written(model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(operators, "FUSABLE_BOUNDS", {(0, np.inf): operators.ActivationFunctionType.RELU_N1_TO_1})
    with pytest.raises(UserError, match="does not convert correctly"):
        stillhouse.bundle(model_path, "litert", tmp_path)
    assert not any(tmp_path.iterdir())


def test_an_unsupported_operator_is_named(photos, tmp_path):
    model = onnx.load(PHOTO_STUDENT)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Softsign"
    onnx.save(model, tmp_path / "student.onnx")
    with pytest.raises(UserError, match="cannot be converted to LiteRT: Softsign"):
        stillhouse.bundle(tmp_path / "student.onnx", "litert", tmp_path / "bundle", photos)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": None}, "not in a project with its prepared images. Pass --calibration"),
        ({"calibration": "missing"}, "must be a directory of images"),
        ({"calibration": "used"}, "at least 16 images, and used has 0"),
        ({"output": "used"}, "is not empty"),
        ({"output": "used/notes.txt"}, "cannot be created"),
        ({"model": "used/notes.txt"}, "not a student.onnx"),
        ({"target": "coreml"}, "must be web or litert"),
        ({"target": "web"}, "applies only to litert"),
    ],
)
def test_bad_arguments_are_named(working_directory, photos, arguments, message):
    Path("used").mkdir()
    Path("used/notes.txt").write_text("mine")
    defaults = {"model": PHOTO_STUDENT, "target": "litert", "output": "bundle", "calibration": photos}
    with pytest.raises(UserError, match=message):
        stillhouse.bundle(**defaults | arguments)
    assert Path("used/notes.txt").read_text() == "mine"
