import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sample_images import create_scene, save_image

import stillhouse
from stillhouse.cli.predict import print_predictions
from stillhouse.config import DatasetConfig, ModelConfig
from stillhouse.errors import UserError
from stillhouse.evaluation.calibration import Calibration
from stillhouse.evaluation.metrics import compute_probabilities
from stillhouse.export.onnx_conversion import write_verified_onnx
from stillhouse.inference.image_io import decode_image
from stillhouse.inference.onnx_model import OnnxModel
from stillhouse.models.classifier import Classifier
from stillhouse.models.serialization import load_model, save_model

SHAPE, STUDENT = [3, 24, 32], ModelConfig(architecture="mlp", hidden=[8], size=[12, 16])
SETTINGS = DatasetConfig.model_validate(
    {
        "prepare": {"source": "images", "labeled": "labeled", "size": SHAPE[1:], "bit_depth": 12},
        "teacher": {"model": STUDENT},
        "one": {"model": STUDENT, "subsets": ["labeled"], "loss": {"labels": 1}, "steps": 1},
        "export": {"resize_inside": False},
    }
)
pytestmark = pytest.mark.slow
IDENTITY_CALIBRATION = Calibration(temperature=1, unsure_below=0)


@pytest.fixture
def image_paths(working_directory):
    paths = [working_directory / f"new/{index}.png" for index in range(5)]
    for index, path in enumerate(paths):
        save_image(create_scene(index), path)
    model = Classifier(STUDENT, SHAPE, ["a", "=b", "c"])
    model.net.head.weight.data *= 20
    write_verified_onnx(
        model,
        working_directory / "m.onnx",
        np.stack([decode_image(path, SHAPE) for path in paths]),
        SETTINGS,
        IDENTITY_CALIBRATION,
    )
    save_model(model, working_directory / "m.safetensors", {"bit_depth": 12})
    return paths


def test_every_form_of_an_image_gets_the_same_prediction(image_paths):
    model, arrays = stillhouse.load("m.onnx"), np.stack([Image.open(file) for file in image_paths])
    expected = model.predict(image_paths)
    assert list(expected.columns) == ["path", "label", "confidence"]
    assert expected["path"].tolist() == list(map(str, image_paths))
    assert expected["confidence"].nunique() == 5
    mixed = [image_paths[0], Image.open(image_paths[1]), arrays[2], str(image_paths[3]), arrays[4] / 255]
    encoded = [image_paths[0].read_bytes(), *(io.BytesIO(file.read_bytes()) for file in image_paths[1:])]
    for images in ("new", arrays, mixed, encoded, pd.Series(map(str, image_paths)), torch.tensor(arrays)):
        predictions = model.predict(images)
        assert predictions["label"].tolist() == expected["label"].tolist()
        np.testing.assert_allclose(predictions["confidence"], expected["confidence"], atol=1e-6)
    assert len(model.predict(arrays[0])) == len(model.predict(arrays[0, ..., 0])) == 1


def test_file_objects_are_rewound_and_named(image_paths):
    model = stillhouse.load("m.onnx")
    Image.open(image_paths[0]).save(just_written := io.BytesIO(), "PNG")
    with image_paths[0].open("rb") as file:
        predictions = model.predict([file, just_written, bytearray(just_written.getvalue())])
    assert predictions["path"].fillna("").tolist() == [str(image_paths[0]), "", ""]
    np.testing.assert_allclose(predictions["confidence"], model.predict(image_paths[0])["confidence"][0], atol=1e-6)
    with image_paths[0].open() as file, pytest.raises(UserError, match="binary mode"):
        model.predict(file)


def test_a_file_at_the_students_own_size_matches_the_stored_model(image_paths):
    assert OnnxModel("m.onnx").shape == [3, 12, 16]
    random_state = torch.get_rng_state()
    exported, stored = (stillhouse.load(file).predict(image_paths) for file in ("m.onnx", "m.safetensors"))
    np.testing.assert_allclose(exported["confidence"], stored["confidence"], atol=0.01)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("file", ["m.onnx", "m.safetensors"])
def test_16_bit_files_are_decoded_at_the_training_bit_depth(image_paths, working_directory, file):
    gray = np.asarray(create_scene(0).convert("L"))
    save_image(Image.fromarray(gray.astype(np.uint16) * 16), working_directory / "16_bit.png")
    from_16_bits, from_8_bits = stillhouse.load(file).predict(["16_bit.png", gray])["confidence"]
    assert from_16_bits == pytest.approx(from_8_bits)


def test_bad_input_raises(image_paths, working_directory):
    (working_directory / "new/broken.jpg").write_text("not pixels")
    for images, message in (
        ("new", "broken.jpg"),
        ("nowhere", "do not exist"),
        (np.zeros((2, 3, 24, 32), np.uint8), "channels last"),
        (np.zeros((3, 24, 32), np.uint8), "channels first, or 3 grey images"),
        (b"not pixels", "10 bytes: not an image"),
        (np.full((24, 32), 200.0), "floats from 0 to 1"),
    ):
        with pytest.raises(UserError, match=message):
            stillhouse.load("m.onnx").predict(images)


def test_an_onnx_student_needs_neither_torch_nor_mlflow(image_paths):
    code = "import sys, stillhouse; rows = stillhouse.load('m.onnx').predict('new')\n"
    code += "print(len(rows), {'torch', 'mlflow'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "5 set()\n"


def test_the_file_is_calibrated_and_omits_labels_below_the_confidence_threshold(image_paths, working_directory, capsys):
    images = np.stack([decode_image(path, SHAPE) for path in image_paths])
    expected = compute_probabilities(OnnxModel("m.onnx").compute_logits(images) / 2)
    threshold = float(np.sort(expected.max(1))[1:3].mean())
    write_verified_onnx(
        load_model(working_directory / "m.safetensors"),
        working_directory / "c.onnx",
        images,
        SETTINGS,
        Calibration(2, threshold),
    )

    predictions = stillhouse.load("c.onnx").predict(image_paths, top=9, unsure=True)
    np.testing.assert_allclose(
        predictions[["confidence", "confidence_2", "confidence_3"]], -np.sort(-expected), atol=1e-5
    )
    assert predictions["guess"].tolist() == [["a", "=b", "c"][label] for label in expected.argmax(1)]
    assert predictions["label"].isna().tolist() == (expected.max(1) < threshold).tolist()

    print_predictions(working_directory / "c.onnx", image_paths, top=3, unsure=True)
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(printed) == list(predictions)
    assert printed["label"].isna().sum() == 2
    assert set(printed.loc[0, ["guess", "label_2", "label_3"]]) == {"a", "'=b", "c"}
    with pytest.raises(UserError, match="no threshold"):
        stillhouse.load("m.safetensors").predict(image_paths, unsure=True)


def test_an_open_jpeg_is_decoded_from_its_file_unless_it_was_edited(image_paths):
    Image.effect_noise((1200, 900), 90).convert("RGB").save("large.jpg")
    loaded, edited = Image.open("large.jpg"), Image.open("large.jpg")
    loaded.load()
    edited.paste("red", (0, 0, 600, 900))
    predictions = stillhouse.load("m.onnx").predict(["large.jpg", Image.open("large.jpg"), loaded, edited])[
        "confidence"
    ]
    assert predictions[0] == predictions[1] == predictions[2] != predictions[3]
