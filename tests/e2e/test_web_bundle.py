"""`stillhouse bundle --target web`, in Node.js and in Chromium."""

import json
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
from bundled_models import MARKUP, PHOTO_STUDENT, STORED_MODELS, write_guarded_model
from multilabel_models import write_stripe_images, write_stripe_model
from PIL import ExifTags, Image, ImageCms
from playwright.sync_api import expect
from sample_images import COLORS, create_color_image, create_scene
from web_bundles import call_in_node, call_in_page, install_packages, serve_directory

import stillhouse
from stillhouse.bundling.common_files import write_common_files
from stillhouse.bundling.web import writer
from stillhouse.files import read_json, write_json
from stillhouse.inference.image_io import decode_image
from stillhouse.inference.onnx_model import OnnxModel, expose_unfamiliarity

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_guarded_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def directory(model_path, tmp_path_factory):
    return stillhouse.bundle(model_path, "web", tmp_path_factory.mktemp("web") / "my bundle")


@pytest.fixture(scope="module")
def node_directory(directory, tmp_path_factory):
    """A copy, so that the browser is served a bundle that has no node_modules."""
    copy = shutil.copytree(directory, tmp_path_factory.mktemp("node") / "my bundle")
    install_packages(copy)
    return copy


@pytest.fixture(scope="module")
def page(browser, directory):
    with serve_directory(directory) as url:
        page = browser.new_page()
        page.route(lambda request_url: not request_url.startswith((url, "blob:")), lambda route: route.abort())
        page.goto(url)
        expect(page.get_by_text("Choose a photo")).to_be_enabled(timeout=60_000)
        yield page
        page.close()


@pytest.fixture(params=["node", pytest.param("chromium", marks=pytest.mark.browser)])
def runtime(request):
    """The bundle's directory, and a function that calls a method of its classifier there."""
    if request.param == "node":
        directory = request.getfixturevalue("node_directory")
        return directory, partial(call_in_node, directory)
    return request.getfixturevalue("directory"), partial(call_in_page, request.getfixturevalue("page"))


def write_awkward_files(directory):
    scene = create_scene(0, 200).crop((0, 0, 200, 150))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tmp!").replace(b"gXYZ", b"rXYZ").replace(b"tmp!", b"gXYZ")
    transparent = scene.copy()
    transparent.putalpha(create_scene(1).convert("L").resize(scene.size))
    files = {
        "transparent.png": (transparent, {}),
        "palette.png": (scene.quantize(), {"transparency": 0}),
        "gray.jpg": (scene.convert("L"), {}),
        "gray16.png": (Image.fromarray(np.asarray(scene.convert("L")).astype(np.uint16) * 257), {}),
        "profile.jpg": (
            scene,
            {"icc_profile": swapped.replace("sRGB".encode("utf-16-be"), "test".encode("utf-16-be"))},
        ),
        "lossless.webp": (scene, {"lossless": True}),
    }
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        files[f"orientation{orientation}.jpg"] = (scene, {"exif": exif})
    files["large.jpg"] = (scene.resize((2560, 1920)), {"exif": exif})  # more than one strip of the canvas
    for name, (image, options) in files.items():
        image.save(directory / name, **options)
    return list(files)


def test_files_are_decoded_as_predict_decodes_them(runtime, model_path):
    directory, call = runtime
    model = OnnxModel(model_path)
    names = write_awkward_files(directory)
    for name, actual in zip(names, call("preprocess", names), strict=True):
        pixels = decode_image(directory / name, model.decode_shape, resize_transform=model.framing)
        np.testing.assert_allclose(actual, model.prepare_inputs(pixels[None]).ravel(), atol=2.1 / 255, err_msg=name)


def test_predictions_and_reasons_equal_those_of_predict(runtime, model_path):
    directory, call = runtime
    names = ["sample.png"]
    for seed, color in enumerate(COLORS, 5000):
        names.append(f"{color}.png")
        create_color_image(color, seed).save(directory / names[-1])
    (directory / "damaged.jpg").write_bytes(b"\xff\xd8 not a JPEG")
    error, *actual = call("predict", ["damaged.jpg", *names])
    assert isinstance(error, str)

    expected = [
        item for _, item in stillhouse.load(model_path).stream_predictions([directory / name for name in names])
    ]
    assert expected[0].unsure_reason == "unfamiliar" != expected[1].unsure_reason
    assert [(item["label"], item["reason"]) for item in actual] == [
        (item.label, item.unsure_reason) for item in expected
    ]
    np.testing.assert_allclose([item["confidence"] for item in actual], [item.confidence for item in expected], 1e-3)


def test_a_multi_label_model_gives_the_answers_of_predict(runtime, tmp_path):
    directory, call = runtime
    model_path = write_stripe_model(tmp_path / "m.onnx", thresholds=[0.018, 0.5, 0.982])  # amid the probabilities
    write_common_files(OnnxModel(model_path), directory / "stripes")
    (directory / "stripes/model.onnx").write_bytes(expose_unfamiliarity(model_path.read_bytes()))
    paths = [directory / "sample.png", *write_stripe_images(directory / "stripes", 20)[0]]
    names = [str(path.relative_to(directory)) for path in paths]
    results = call("predict", names, model="stripes/model.onnx", metadata="stripes/model.json")
    predictions = [item for _, item in stillhouse.load(model_path).stream_predictions(paths)]
    assert {item.unsure_reason for item in predictions} == {None, "unfamiliar", "low_confidence"}
    for actual, expected in zip(results, predictions, strict=True):
        assert (actual["labels"], actual["label"]) == (expected.labels, expected.label)
        assert (actual["confidence"], actual["reason"]) == (
            pytest.approx(expected.confidence, 1e-3),
            expected.unsure_reason,
        )
        probabilities = {score["label"]: score["confidence"] for score in actual["ranking"]}
        assert probabilities == pytest.approx(dict(zip(COLORS, expected.probabilities, strict=True)), abs=1e-4)


def test_12_bit_files_are_scaled_in_node_and_refused_in_a_browser(runtime, request):
    directory, call = runtime
    write_json(directory / "12-bit.json", read_json(directory / "model.json") | {"bit_depth": 12})
    Image.fromarray(np.full((20, 20), 1600, np.uint16)).save(directory / "12-bit.png")
    [result] = call("preprocess", ["12-bit.png"], metadata="12-bit.json")
    if request.node.callspec.id == "node":
        np.testing.assert_allclose(result, 100 / 255, rtol=1e-6)
    else:
        assert "bit_depth=12" in result


@pytest.mark.parametrize(
    "stored_path", [STORED_MODELS / "format1-cnn/student.onnx", PHOTO_STUDENT], ids=["gray", "int8"]
)
def test_files_of_earlier_formats_give_the_expected_answer(page, directory, stored_path):
    write_common_files(OnnxModel(stored_path), directory / "stored")
    shutil.copy(stored_path, directory / "stored/model.onnx")
    [actual] = call_in_page(page, "predict", ["sample.png"], model="stored/model.onnx", metadata="stored/model.json")
    expected = read_json(directory / "stored/sample.json")
    assert (actual["label"], actual["reason"]) == (expected["label"], expected["reason"])
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=1e-4)


def test_the_check_fails_for_other_preprocessing(node_directory, monkeypatch):
    metadata_path = node_directory / "model.json"
    metadata = read_json(metadata_path)
    write_json(metadata_path, metadata | {"framing": metadata["framing"] | {"crop_from": 200}})
    try:
        with pytest.raises(stillhouse.UserError, match="above logit_tolerance"):
            writer.run_program(["node", "check.js"], node_directory, "mismatch:")
    finally:
        write_json(metadata_path, metadata)


def test_the_script_prints_json_and_lists_unreadable_files(node_directory):
    command = ["node", "predict.js", "missing.jpg", "sample.png"]
    result = subprocess.run(command, cwd=node_directory, capture_output=True, text=True)
    assert json.loads(result.stdout)["label"] == read_json(node_directory / "sample.json")["label"]
    assert result.returncode == 1 and "missing.jpg" in result.stderr


def test_the_demo_classifies_photos_and_the_camera(page, model_path, tmp_path):
    answer = page.locator("#answer")
    expect(page.get_by_text("unlike the training images")).to_be_visible()  # the sample image

    (tmp_path / "notes.jpg").write_text("not an image")
    page.locator("#file").set_input_files(tmp_path / "notes.jpg")
    expect(answer).to_have_text("This file cannot be read")
    create_color_image("red", 1).save(tmp_path / "photo.png")
    page.locator("#file").set_input_files(tmp_path / "photo.png")
    expect(answer).to_have_text(f"red{MARKUP}")

    # The camera is a real video stream, from a canvas.
    page.evaluate("""() => {
        const canvas = document.createElement("canvas");
        window.paint = (fillStyle) => Object.assign(canvas.getContext("2d"), { fillStyle }).fillRect(0, 0, 300, 150);
        window.stream = canvas.captureStream();
        navigator.mediaDevices.getUserMedia = async () => stream;
        window.color = "rgb(40 60 200)";
        setInterval(() => paint(color), 100);
    }""")
    page.get_by_text("Start the camera").click()
    expect(answer).to_have_text(f"blue{MARKUP}")
    page.evaluate("color = 'rgb(40 190 60)'")
    expect(answer).to_have_text(f"green{MARKUP}")
    page.get_by_text("Stop the camera").click()
    assert not page.evaluate("stream.active")
    assert page.title() == "Image classifier"


def test_a_missing_npm_is_named_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(stillhouse.UserError, match="`npm` is not on PATH"):
        stillhouse.bundle(PHOTO_STUDENT, "web", tmp_path / "bundle")
    assert not any((tmp_path / "bundle").iterdir())
